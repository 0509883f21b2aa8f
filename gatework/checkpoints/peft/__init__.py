"""Folders that hold LoRA adapters alone, as PEFT and mlx-lm write them."""
