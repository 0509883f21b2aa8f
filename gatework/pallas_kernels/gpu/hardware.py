"""Hardware features that JAX's GPU interpreter lacks, each with a stand-in for it.

The stand-ins read and write the same data at the same points of the barrier protocol, so
race detection still covers the kernels that use them.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from gatework import internals
from gatework.pallas_kernels.gpu.registers import Layout, Ref, load, zeros

_H100_SMS = 132


def interpreting() -> bool:
    """Whether kernels traced now will run under `force_gpu_interpret_mode`."""
    return isinstance(internals.interpreter_parameters(), plgpu.InterpretGPUParams)


def sm_count() -> int:
    """The GPU's number of SMs. With no GPU, that of an H100, so that kernels still lower."""
    device = jax.local_devices()[0]
    return device.core_count if device.platform == "gpu" else _H100_SMS


def load_as(ref: Ref, shape: tuple[int, ...], layout: Layout) -> Array:
    """`registers.load` in another shape. The interpreter cannot reshape a reference."""
    if interpreting():
        return ref[...].reshape(shape)
    return load(ref.reshape(shape), layout)


class Product(NamedTuple):
    """`plus + left @ right`. `right` is in shared memory; `left` is there or in registers."""

    left: Ref | Float[Array, "m k"]
    right: Ref
    plus: Float[Array, "m n"] | None = None
    transpose_right: bool = False


def multiply(*products: Product) -> list[Float[Array, "m n"]]:
    """Issues the products together on the tensor cores and waits for their float32 results."""
    starts = [_initial_sums(product) for product in products]
    if interpreting():
        return [start + _dot(product) for start, product in zip(starts, products, strict=True)]

    def issue(accumulators: list[Ref]) -> None:
        for accumulator, (left, right, _, transpose) in zip(accumulators, products, strict=True):
            plgpu.wgmma(accumulator, left, right.transpose((1, 0)) if transpose else right)

    return pl.run_state(issue)([plgpu.ACC.init(start) for start in starts])


def accumulate(sums: Float[Array, "m n"], pairs: Iterable[tuple[Any, Ref]]) -> Float[Array, "m n"]:
    """Adds each `left @ right.T`. Each pair is prepared while the one before is multiplied."""
    if interpreting():
        return sum((_dot(Product(*pair, transpose_right=True)) for pair in pairs), sums)

    def issue(accumulator: Ref) -> None:
        for left, right in pairs:
            plgpu.wgmma(accumulator, left, right.transpose((1, 0)))
            plgpu.wgmma_wait(1)

    return pl.run_state(issue)(plgpu.ACC.init(sums))


def _initial_sums(product: Product) -> Float[Array, "m n"]:
    if product.plus is not None:
        return product.plus
    columns = product.right.shape[0 if product.transpose_right else 1]
    return zeros((product.left.shape[0], columns))


def _dot(product: Product) -> Float[Array, "m n"]:
    left, right = product.left[...].astype(jnp.float32), product.right[...].astype(jnp.float32)
    return jnp.dot(left, right.T if product.transpose_right else right, precision="highest")


class ClusterMemory(NamedTuple):
    """A buffer in each block's shared memory that the other blocks of its cluster can read."""

    shared: Ref
    stand_in: Ref  # [blocks, *shared.shape] in global memory; only the interpreter touches it
    axis: str

    def own(self, block: Array) -> Ref:
        return self.stand_in.at[block] if interpreting() else self.shared

    def of(self, block: int) -> Ref:
        if interpreting():
            return self.stand_in.at[block]
        if self.stand_in.shape[0] == 1:
            return self.shared
        return plgpu.cluster_ref(self.shared, {self.axis: jnp.int32(block)})
