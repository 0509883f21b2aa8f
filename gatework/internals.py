"""Every private name of JAX that gatework uses. It uses none of Flax.

Each is looked up when it is called, so one that JAX changes breaks only what needs it.
The ops' plain forms need none.
"""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

import jax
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


def gpu_architecture() -> tuple[int, int]:
    """The compute capability that Mosaic GPU lowers for. With no GPU, it is a Hopper's."""
    from jax.experimental.mosaic.gpu import utils

    return utils._infer_arch()


@functools.cache
def ask_ptxas_once() -> None:
    """Mosaic GPU would start ptxas for its version at each branch: a third of its lowering."""
    from jax.experimental.mosaic.gpu import fragmented_array

    bindings = getattr(getattr(fragmented_array, "mgpu_lib", None), "_mosaic_gpu_ext", None)
    if ask := getattr(bindings, "_get_ptxas_isa_version", None):
        setattr(bindings, "_get_ptxas_isa_version", functools.cache(ask))  # noqa: B010


def address_of(ref: Any) -> Array:
    """Of a Mosaic GPU barrier, or a contiguous array, as an int64 for `inline_mgpu`.

    That takes no barrier, and counts every reference as written, which an input may not be.
    """
    from jax._src.state.primitives import get_ref_and_transforms

    leaves, tree = jax.tree.flatten(get_ref_and_transforms(ref, None, "address_of"))
    return _address_primitive().bind(*leaves, tree=tree)


@functools.cache
def _address_primitive() -> Any:
    from jax._src.pallas.mosaic_gpu import lowering, primitives
    from jax._src.state import ReadEffect
    from jax.experimental.mosaic import gpu as mgpu
    from jax.experimental.pallas.mosaic_gpu import LoweringSemantics
    from jax.extend.core import Primitive
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import llvm

    primitive, result = Primitive("address_of"), jax.core.ShapedArray((), np.dtype("int64"))
    primitive.def_effectful_abstract_eval(lambda *_, **__: (result, {ReadEffect(0)}))

    @lowering.register_lowering_rule(primitive, LoweringSemantics.Lane)
    def _(context: Any, *leaves: Any, tree: Any) -> Any:
        ref, transforms = tree.unflatten(leaves)
        if isinstance(ref, ir.Value):
            aval, indexers = tree.unflatten(context.avals_in)  # `vmap` adds one
            ref = lowering._handle_transforms(context, aval, ref, indexers, transforms)[0]
            if not mgpu.utils._is_contiguous_shape_slice(ir.MemRefType(ref.type)):
                raise NotImplementedError("address_of takes a contiguous array.")
            pointer = mgpu.utils.memref_ptr(ref)
        else:
            index = primitives._get_barrier_base_index(context.avals_in[0], transforms)
            pointer = (ref if index is None else ref[index]).get_ptr()
        address = llvm.ptrtoint(ir.IntegerType.get_signless(64), pointer)
        return mgpu.FragmentedArray.splat(address, (), is_signed=True)

    return primitive


def use_compilation_store(store: Any) -> None:
    """Keeps JAX's compilation cache in `store`, which has `get`, `put` and a `_path`."""
    from jax._src import compilation_cache

    compilation_cache._cache = store


def decompress_executable(entry: bytes) -> bytes:
    """Opens an entry of the compilation cache. It raises if the entry is damaged."""
    from jax._src import compilation_cache

    return compilation_cache.decompress_executable(entry)
