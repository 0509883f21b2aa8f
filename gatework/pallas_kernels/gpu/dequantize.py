"""Turns planes of codes into the tensor cores' left operand, without leaving the registers.

Converting an integer is slow, so a code is written into the mantissa of a power of two, which is
then subtracted. Results are exact because the compiler fuses each product with its sum. The
interpreter does not, so it takes the plain float32 route to the same values.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector
from jaxtyping import Array, DTypeLike, Float, UInt16

from gatework.formats.packing import TILE_WORDS
from gatework.formats.quantized import Q8_0_ZERO
from gatework.pallas_kernels.gpu.hardware import interpreting
from gatework.pallas_kernels.gpu.registers import along

_WGMMA = plgpu.Layout.WGMMA
# In float32 a code is the second byte. That leaves the power short enough that its product with
# a float16 scale is exact.
_POWERS = {"float32": 2**15, "float16": 2**10, "bfloat16": 2**7}


def group_values(
    words: UInt16[Array, "out words"],
    bits: int,
    scale_and_bias: Sequence[Float[Array, " out"]],
    dtype: DTypeLike,
) -> Float[Array, "out group"]:
    """One group of columns, each rounded once to `dtype`. Q8_0 has a scale alone."""
    # Where 16 bits hold the codes and the scales, one fused instruction rounds two values.
    paired = bits == 4 and all(values.dtype == dtype for values in scale_and_bias)
    working = jnp.dtype(dtype if paired and not interpreting() else jnp.float32)
    slots = [_plus_power(words, shift, bits, working) for shift in range(0, 16, bits)]
    tiles = range(0, words.shape[1], TILE_WORDS)
    codes = jnp.concatenate([slot[:, at : at + TILE_WORDS] for at in tiles for slot in slots], 1)
    scale, *bias = (values.astype(working) for values in scale_and_bias)
    power = float(_POWERS[working.name])
    if bias or interpreting():
        codes, offset = codes - power, bias[0] if bias else scale * -Q8_0_ZERO
    else:
        offset = scale * -(power + Q8_0_ZERO)
    scale, offset = (along(0, values, codes.shape, _WGMMA) for values in (scale, offset))
    return (codes * scale + offset).astype(dtype)


def _plus_power(words: Array, shift: int, bits: int, dtype: np.dtype) -> Array:
    """The power of two for `dtype`, plus the code that starts at bit `shift` of each word."""
    mask = 2**bits - 1
    if interpreting():
        return ((words >> shift & mask).astype(jnp.float32) + _POWERS[dtype.name]).astype(dtype)
    power = int(np.array(_POWERS[dtype.name], dtype).view(f"u{dtype.itemsize}"))

    # Mosaic would take a register's two words apart to shift them, at twice the instructions.
    def both_words(register: ir.Value) -> ir.Value:
        int32, element = ir.IntegerType.get_signless(32), utils.dtype_to_ir_type(dtype)
        number, pair = functools.partial(mgpu.c, ty=int32), utils.bitcast(register, int32)
        if bits == 4:
            masked = arith.andi(arith.shrui(pair, number(shift)), number(mask * 0x10001))
            pair = masked if dtype.itemsize == 4 else arith.ori(masked, number(power * 0x10001))
        if dtype.itemsize == 2:
            return utils.bitcast(pair, ir.VectorType.get((2,), element))
        byte = shift // 8 if bits == 8 else 0
        picks = (f"prmt.b32 $0, $1, {power}, 0x76{byte + 2 * word}4;" for word in range(2))
        values = [llvm.inline_asm(element, [pair], pick, "=f,r") for pick in picks]
        return vector.from_elements(ir.VectorType.get((2,), element), values)

    @plgpu.inline_mgpu(
        arg_types=(_WGMMA,), return_type=plgpu.ShapeDtypeStruct(words.shape, dtype, layout=_WGMMA)
    )
    def each_register(_: Any, words: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        registers = np.vectorize(both_words, otypes=[object])(words.registers)
        return mgpu.FragmentedArray(_registers=registers, _layout=words.layout, _is_signed=None)

    return each_register(words)


def in_pieces(x: Float[Array, "*shape"]) -> list[Float[Array, "*shape"]]:
    """Three bfloat16 arrays that add up to x, largest first."""
    rest, pieces = x.astype(jnp.float32), []
    for _ in range(2):
        rounded = lax.bitcast_convert_type(rest, jnp.int32) + 2**15 & -(2**16)
        pieces.append(lax.bitcast_convert_type(rounded, jnp.float32))
        rest -= pieces[-1]
    return [piece.astype(jnp.bfloat16) for piece in (*pieces, rest)]
