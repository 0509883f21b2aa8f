"""Every private name of JAX that gatework uses. It uses none of Flax.

Each is looked up when it is called, so one that JAX changes breaks only what needs it.
The ops' plain forms need none.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

import numpy as np
from jaxtyping import Array


def interpreter_parameters() -> object:
    """What `force_gpu_interpret_mode` or `force_tpu_interpret_mode` was given, or None."""
    from jax._src import config

    return config.pallas_tpu_interpret_mode_context_manager.value


def without_shard_map_checks() -> AbstractContextManager[None]:
    """Traces as under `shard_map(check_vma=False)`."""
    from jax._src import config

    return config._check_vma(False)


def cudnn_attention(
    q: Array, k: Array, v: Array, *, mask: Literal["CAUSAL", "PADDING"], **options: Any
) -> Any:
    """cuDNN's attention, with a float32 logsumexp. `jax.nn`'s wrapper rounds that to 16 bits."""
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    return dot_product_attention(q, k, v, mask_type=MaskType[mask], **options)


def canonical_layout(tiles: Sequence[tuple[int, ...]], warps: int, lanes: tuple[int, ...]) -> Any:
    """Mosaic GPU's tiled layout, without the axes of size 1 that its constructor refuses."""
    from jax.experimental.mosaic import gpu as mgpu
    from jax.experimental.pallas import mosaic_gpu as plgpu

    tiling = plgpu.Tiling(tuple(tiles))
    return mgpu.TiledLayout(tiling, (warps,), lanes, -1, _check_canonical=False).canonicalize()


def from_registers(registers: np.ndarray, layout: Any) -> Any:
    """A Mosaic GPU array of floats, from the MLIR values that each thread holds."""
    from jax.experimental.mosaic import gpu as mgpu

    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)


def use_compilation_store(store: Any) -> None:
    """Keeps JAX's compilation cache in `store`, which has `get`, `put` and a `_path`."""
    from jax._src import compilation_cache

    compilation_cache._cache = store


def decompress_executable(entry: bytes) -> bytes:
    """Opens an entry of the compilation cache. It raises if the entry is damaged."""
    from jax._src import compilation_cache

    return compilation_cache.decompress_executable(entry)
