"""The kernel of `sample` and `sample_sorted`."""

from gatework.pallas_kernels.gpu.sample.cluster import sample

__all__ = ["sample"]
