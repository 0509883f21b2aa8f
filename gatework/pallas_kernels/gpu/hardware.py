"""What the GPU offers a kernel, and stand-ins for what JAX's GPU interpreter lacks.

The stand-ins read and write the same data at the same points of the barrier protocol, so
race detection still covers the kernels that use them.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import math as mlir_math
from jaxtyping import Array

from gatework import internals
from gatework.pallas_kernels.gpu.registers import Layout, Ref, load, store

# With no GPU, kernels lower as for an H100.
_H100 = {"core_count": 132, "shared_memory_per_block_optin": 227 * 1024}
_REGISTERS = {"increase": 232, "decrease": 40}  # a thread's: of two workers, and of their fetcher
_MOSAIC_BYTES = 3 * 1024  # of shared memory, for barriers and for sums across warps


def interpreting() -> bool:
    """Whether kernels traced now will run under `force_gpu_interpret_mode`."""
    return isinstance(internals.interpreter_parameters(), plgpu.InterpretGPUParams)


def is_hopper() -> bool:
    """Whether kernels may use TMA, `wgmma` and clusters. Otherwise they keep to Ampere's."""
    return internals.gpu_architecture() == (9, 0)


def attribute(name: str) -> int:
    device = jax.local_devices()[0]
    return getattr(device, name) if device.platform == "gpu" else _H100[name]


def sm_count() -> int:
    return attribute("core_count")


def shared_bytes() -> int:
    """What a block may take for its own buffers."""
    return attribute("shared_memory_per_block_optin") - _MOSAIC_BYTES


def size_of(buffers: object) -> int:
    return sum(jnp.dtype(x.dtype).itemsize * math.prod(x.shape) for x in jax.tree.leaves(buffers))


def kernel(body: Callable[..., None], **settings: Any) -> Callable[..., Any]:
    """`plgpu.kernel`, on arrays with buffers of their own.

    XLA would hand a kernel a slice in place, at any offset, and Mosaic needs 256-byte alignment.
    """
    internals.ask_ptxas_once()
    apart = functools.partial(jax.tree.map, jax.lax.optimization_barrier)
    return lambda *arrays: apart(plgpu.kernel(body, **settings)(*apart(arrays)))


def in_place(x: Array) -> Ref:
    """For a kernel to update: in x's own memory, if the caller has no more use for that.

    XLA would hand over a slice in place: the kernel would write there, and not in its result.
    """
    return jax.new_ref(jax.lax.optimization_barrier(x))


def move_registers(action: Literal["increase", "decrease"], count: int = 0) -> None:
    """Between warpgroups. Without a Hopper, each keeps an equal share."""
    if is_hopper():
        plgpu.set_max_registers(count or _REGISTERS[action], action=action)


def fused(a: Array, b: Array, c: Array, layout: Layout) -> Array:
    """a * b + c, rounded once. Left to the compiler, what is fused depends on the code around."""
    if interpreting():
        return a * b + c
    result = plgpu.ShapeDtypeStruct(c.shape, c.dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout,) * 3, return_type=result)
    def each_register(_: Any, *arrays: Any) -> Any:
        registers = np.vectorize(mlir_math.fma, otypes=[object])(*(x.registers for x in arrays))
        return internals.from_registers(registers, arrays[0].layout)

    return each_register(a, b, c)


def store_transposed(ref: Ref, value: Array) -> None:
    """From the tensor cores' layout. Before Hopper no instruction does it, so lanes swap first."""
    value = value.astype(ref.dtype)
    if not (is_hopper() or interpreting()):
        value = plgpu.layout_cast(value, plgpu.Layout.WGMMA_TRANSPOSED)
    ref.T[...] = value


def load_as(ref: Ref, shape: tuple[int, ...], layout: Layout) -> Array:
    """`registers.load` in another shape. The interpreter cannot reshape a reference."""
    if interpreting():
        return ref[...].reshape(shape)
    return load(ref.reshape(shape), layout)


def store_as(ref: Ref, value: Array) -> None:
    """`registers.store` from another shape."""
    if interpreting():
        ref[...] = value.reshape(ref.shape)
    else:
        store(ref.reshape(value.shape), value)


def synchronize() -> None:
    """A warpgroup's threads wait for each other. In the interpreter they are one."""
    if not interpreting():
        plgpu.inline_mgpu()(lambda _: utils.warpgroup_barrier())()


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
