"""Folders of `config.json` and safetensors, as transformers and MLX write them."""
