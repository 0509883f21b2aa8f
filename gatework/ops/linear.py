"""A matrix product with a weight stored [out, in]."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike, DTypeLike, Float, Int32

from gatework.formats import Quantized
from gatework.formats.packing import PLANAR_BITS, TILE_WORDS, in_runs
from gatework.formats.quantized import Q8_0_ZERO
from gatework.ops import checks
from gatework.ops.backends import Backend, dispatch, kernels, unless_plain, with_gradient_of

type Weight = Float[Array, "*batch out in"] | Quantized

_TPU_WIDTH = 2**15


def linear(
    x: Float[ArrayLike, "*batch in"],
    weight: Float[ArrayLike, "out in"] | Quantized,
    *,
    out_dtype: DTypeLike | None = None,
    backend: Backend = "auto",
) -> Float[Array, "*batch out"]:
    """x @ weight.T, accumulated in float32 and rounded to `out_dtype` (default: x's dtype).

    Under a 16-bit x, quantized weights may be rounded to x's dtype first.
    """
    x, weight = checks.floats("linear", "x", x, 1), checks.weight("linear", "weight", weight, 2)
    checks.shape("linear", "weight", weight, (weight.shape[0], x.shape[-1]), "[out, in]")
    dtype = jnp.dtype(x.dtype if out_dtype is None else out_dtype)
    if dtype not in checks.FLOATS:
        raise TypeError(f"linear: out_dtype={dtype} must be float32, bfloat16 or float16.")
    return dispatch(
        "linear",
        backend,
        (x, weight),
        dtype,
        xla=product,
        gpu=_gpu,
        limit=functools.partial(gpu_limit, weight),
        tpu=_tpu,
        tpu_limit=functools.partial(tpu_limit, weight),
    )


def backend_for(backend: Backend, *weights: Weight) -> Backend:
    """What a composite passes on. It names a kernel only for a format that has one."""
    limit = {"gpu": gpu_limit, "tpu": tpu_limit}.get(backend)
    return backend if limit and not limit(*weights) else unless_plain(backend)


def gpu_limit(*weights: Weight) -> str | None:
    """Why the kernels cannot take a matrix, or stacks of experts."""
    for weight in weights:
        if not isinstance(weight, Quantized):
            if weight.ndim == 2:
                return "a dense weight needs no kernel"
        elif weight.bits not in PLANAR_BITS:
            return f"the kernel reads q8_0, affine8 and affine4, not {weight.format}"
    return None


def tpu_limit(*weights: Weight) -> str | None:
    if any(weight.shape[-1] > _TPU_WIDTH for weight in weights):
        return f"the kernel holds rows of up to {_TPU_WIDTH} columns"
    return gpu_limit(*weights)


def product(
    dtype: DTypeLike, x: Float[Array, "*batch in"], weight: Weight
) -> Float[Array, "*batch out"]:
    if math.prod(x.shape[:-1]) == 1:
        return _one_row(x, weight).astype(dtype)
    direct = dtype == x.dtype and (isinstance(weight, Quantized) or dtype == weight.dtype)
    return _dot(x, weight, dtype if direct else jnp.float32).astype(dtype)


def _kernel(backend: str, dtype: DTypeLike, x: Array, weight: Quantized) -> Array:
    out = kernels(backend, "products").linear(x.reshape(-1, x.shape[-1]), weight, dtype=dtype)
    return out.reshape(*x.shape[:-1], -1)


_gpu, _tpu = (with_gradient_of(product)(functools.partial(_kernel, b)) for b in ("gpu", "tpu"))


def multiply_and_sum(
    x: Float[Array, "*batch in"], weight: Weight, experts: Int32[Array, "*batch"] | None = None
) -> Float[Array, "*batch out"]:
    """Each row times its own weight, which is read once and as it is stored.

    Given one row, XLA's dot first copies the whole weight to float32. With `experts`, the weight
    is [E, out, in], and each row takes the expert that it names.
    """

    def select(array: Array, part: slice = slice(None)) -> Array:
        return array[:, part] if experts is None else array.at[experts, :, part].get(mode="clip")

    if isinstance(weight, Quantized):
        weight = weight if experts is None else _apart_on_cpu(jax.tree.map(select, weight))
        return _packed_multiply_and_sum(x.astype(jnp.float32), weight)
    width = x.shape[-1]
    slices = 16 if not jax.export.is_symbolic_dim(width) and width >= 512 and width % 16 == 0 else 8

    def terms(part: slice) -> Array:
        return x[..., None, part].astype(jnp.float32) * select(weight, part).astype(jnp.float32)

    def whole() -> Array:
        return terms(slice(None)).sum(axis=-1)

    def in_slices() -> Array:
        # On a CPU a plain sum makes that copy as well. Adding slices is one vectorised loop.
        # More of them leave less to sum afterwards, but take longer to compile.
        step = width // slices
        partial_sums = sum(terms(slice(n * step, (n + 1) * step)) for n in range(slices))
        return lax.optimization_barrier(partial_sums).sum(axis=-1)

    return whole() if width % slices != 0 else lax.platform_dependent(cpu=in_slices, default=whole)


def _packed_multiply_and_sum(x: Array, weight: Quantized) -> Array:
    if weight.bits not in PLANAR_BITS:
        return (x[..., None, :] * weight.dequantize()).sum(axis=-1)
    # Each group is summed to 8 values before it is scaled, in one vectorised loop.
    slots = 16 // weight.bits
    x = in_runs(x, weight.group_size)[..., None, :, :]
    words = in_runs(weight.codes, weight.group_size // slots)
    zero, mask = Q8_0_ZERO if weight.biases is None else 0, 2**weight.bits - 1
    sums = jnp.zeros((), jnp.float32)
    for index, columns in enumerate(jnp.unstack(in_runs(x, TILE_WORDS), axis=-2)):
        tile, slot = divmod(index, slots)
        tile_words = words[..., tile * TILE_WORDS : (tile + 1) * TILE_WORDS].astype(jnp.int32)
        sums += ((tile_words >> slot * weight.bits & mask) - zero).astype(jnp.float32) * columns
    sums *= weight.scales.astype(jnp.float32)[..., None]
    if weight.biases is not None:
        totals = _apart_on_cpu(in_runs(x, TILE_WORDS).sum(axis=-2))
        sums += weight.biases.astype(jnp.float32)[..., None] * totals
    return _apart_on_cpu(sums).sum(axis=(-2, -1))


def _apart_on_cpu[T](tree: T) -> T:
    """A CPU's fused sums and gathers draw in the loop beside them, and undo its vectorising."""
    return lax.platform_dependent(tree, cpu=lax.optimization_barrier, default=lambda same: same)


def _dot(x: Array, weight: Weight, result: DTypeLike = jnp.float32) -> Array:
    if isinstance(weight, Quantized):
        # The dense copy is made only once x is ready, and is not kept for the gradient.
        x, weight = lax.optimization_barrier((x, weight))
        return jax.checkpoint(lambda x, w: _dot(x, w.dequantize(x.dtype), result))(x, weight)
    common = jnp.promote_types(x.dtype, weight.dtype)
    return jnp.einsum(
        "...i,oi->...o",
        x.astype(common),
        weight.astype(common),
        precision="highest" if common == jnp.float32 else "default",
        preferred_element_type=result,
    )


# Under vmap or a derivative, one row is many again, and a dot is the better form.
@jax.custom_batching.custom_vmap
def _unbatched_row(x: Array, weight: Weight) -> Array:
    return multiply_and_sum(x, weight)


@_unbatched_row.def_vmap
def _many_rows(_: int, batched: list[Any], x: Array, weight: Weight) -> tuple[Array, bool]:
    axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(batched))
    return jax.vmap(_dot, axes)(x, weight), True


@jax.custom_jvp
def _one_row(x: Array, weight: Weight) -> Array:
    return _unbatched_row(x, weight)


@functools.partial(_one_row.defjvp, symbolic_zeros=True)
def _derivative(primals: Any, tangents: Any) -> tuple[Array, Array]:
    leaves, structure = jax.tree.flatten(primals)
    moving = {n: t for n, t in enumerate(jax.tree.leaves(tangents)) if type(t) is not SymbolicZero}

    def dot(moved: dict[int, Array]) -> Array:
        return _dot(
            *jax.tree.unflatten(structure, [moved.get(*leaf) for leaf in enumerate(leaves)])
        )

    return jax.jvp(dot, ({n: leaves[n] for n in moving},), (moving,))
