"""A `Formula` of whole vectors, which one warpgroup holds in its registers.

Their size is a multiple of 128.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Shaped

from gatework.pallas_kernels.formula import Formula, Read
from gatework.pallas_kernels.gpu import pairs
from gatework.pallas_kernels.gpu.hardware import kernel
from gatework.pallas_kernels.gpu.registers import (
    LANES,
    WARPS,
    Layout,
    Ref,
    load,
    options,
    store,
    tiled,
)

type Vectors = list[Shaped[Array, " size"]]


def result_types(formula: Formula, size: int) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((size,), dtype) for dtype in formula.dtypes]


def loaded(formula: Formula, refs: list[Ref]) -> dict[Read, Array]:
    def one(read: Read) -> Array:
        if read.size == 1:
            return refs[read.array][read.first]
        return load(refs[read.array].at[pl.ds(read.first, read.size)], _layout(read.size))

    return {read: one(read) for read in formula.reads}


def results(formula: Formula, reads: dict[Read, Array], size: int) -> Vectors:
    def as_vector(x: Array) -> Array:
        return plgpu.layout_cast(jnp.broadcast_to(x, (size,)), _layout(size))

    if size % (2 * WARPS * LANES):
        return formula.evaluated(reads, as_vector)
    return formula.evaluated(reads, as_vector, functools.partial(pairs.widened, _layout(size)))


def _layout(size: int) -> Layout:
    """As `WG_STRIDED`, whose sums Mosaic refuses in a block of several warpgroups."""
    vector = math.gcd(size // (WARPS * LANES), 8)
    return tiled(((WARPS * LANES * vector,), (LANES * vector,), (vector,)), warps=-3, lanes=(-2,))


@functools.partial(jax.jit, static_argnums=(0, 1))
def evaluate(formula: Formula, size: int, arrays: list[Shaped[Array, " _"]]) -> Vectors:
    def formula_kernel(refs: list[Ref], *out_refs: Ref) -> None:
        for pair in zip(out_refs, results(formula, loaded(formula, refs), size), strict=True):
            store(*pair)

    return kernel(
        formula_kernel,
        out_type=result_types(formula, size),
        # Safe: the inputs are only read, and the outputs only written. A sum has its own barriers.
        compiler_params=options(unsafe_no_auto_barriers=True),
    )(arrays)
