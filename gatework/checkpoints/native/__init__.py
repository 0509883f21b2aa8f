"""Our own format: a manifest, and the weights in Orbax checkpoints."""
