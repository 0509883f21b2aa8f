"""The kernels of `linear` and `experts`."""

from gatework.pallas_kernels.gpu.products.by_row import fused_rows
from gatework.pallas_kernels.gpu.products.in_tiles import grouped, linear
from gatework.pallas_kernels.gpu.products.tiling import FEWEST_ROWS, most_rows

__all__ = ["FEWEST_ROWS", "fused_rows", "grouped", "linear", "most_rows"]
