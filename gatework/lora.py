"""Low-rank adapters over dense or quantized weights."""

from gatework.transforms.lora import add, merge

__all__ = ["add", "merge"]
