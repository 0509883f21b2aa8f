"""Mosaic GPU kernels for NVIDIA GPUs. Those that use TMA, `wgmma` or clusters need a Hopper."""
