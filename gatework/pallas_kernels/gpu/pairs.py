"""Instructions on registers that hold two 16-bit values, which Mosaic would take apart."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector
from jaxtyping import Array, DTypeLike

from gatework import internals
from gatework.pallas_kernels import formula
from gatework.pallas_kernels.gpu.hardware import interpreting
from gatework.pallas_kernels.gpu.registers import Layout

_EACH_BFLOAT16 = "shl.b32 $0, $1, 16;", "and.b32 $0, $1, 0xFFFF0000;"


def applied(instruction: str, source: ir.Value) -> ir.Value:
    return llvm.inline_asm(source.type, [source], instruction, "=r,r")


def by_pairs(
    both_words: Callable[[ir.Value], list[ir.Value]], words: Array, dtype: DTypeLike, layout: Layout
) -> Array:
    """`both_words` takes a register of two words, and gives the registers of their values."""
    dtype = jnp.dtype(dtype)

    def converted(register: ir.Value) -> ir.Value:
        (count,), int32 = ir.VectorType(register.type).shape, ir.IntegerType.get_signless(32)
        pairs = vector.bitcast(ir.VectorType.get((count // 2,), int32), register)
        values = [
            v for at in range(count // 2) for v in both_words(vector.extract(pairs, [], [at]))
        ]
        joined = vector.from_elements(ir.VectorType.get((len(values),), int32), values)
        return vector.bitcast(ir.VectorType.get((count,), utils.dtype_to_ir_type(dtype)), joined)

    @plgpu.inline_mgpu(
        arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(words.shape, dtype, layout=layout)
    )
    def each_register(_: Any, words: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        registers = np.vectorize(converted, otypes=[object])(words.registers)
        return internals.from_registers(registers, words.layout)

    return each_register(words)


def widened(layout: Layout, x: Array) -> Array:
    """`formula.widened`. If x was just rounded, one instruction does that for each pair.

    The one for a single value runs at a quarter of its rate.
    """
    if interpreting() or x.dtype != jnp.bfloat16 or x.size == 1:
        return formula.widened(x)
    return by_pairs(lambda pair: [applied(each, pair) for each in _EACH_BFLOAT16], x, "f", layout)
