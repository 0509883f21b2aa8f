"""Our own format: a manifest with checksums, and the weights in safetensors files."""
