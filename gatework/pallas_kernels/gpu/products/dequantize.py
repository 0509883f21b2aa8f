"""Turns planes of codes into floats, without leaving the registers.

Converting an integer is slow, so a code is written into the mantissa of a power of two, which is
then subtracted. Results are exact because the compiler fuses each product with its sum. The
interpreter does not, so it takes the plain float32 route to the same values.
"""

import functools
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxtyping import Array, DTypeLike, Float, UInt16, UInt32

from gatework import internals
from gatework.formats.packed.protocol import PackedFormat
from gatework.formats.packing import TILE_WORDS, slots_of, slots_of_run
from gatework.pallas_kernels.gpu import ptx
from gatework.pallas_kernels.gpu.hardware import interpreting
from gatework.pallas_kernels.gpu.pairs import applied, by_pairs
from gatework.pallas_kernels.gpu.registers import Layout, along, iota

_WGMMA = plgpu.Layout.WGMMA
# (x & mask) | pattern in one instruction, where ptxas would use two.
_MASK_AND_SET = "lop3.b32 $0, $1, {}, {}, 0xEA;"
_FROM_FP8 = (
    "{{ .reg .b16 w0, w1, c0, c1; .reg .b32 both; mov.b32 {{w0, w1}}, $1; "
    "cvt.rn.f16x2.e4m3x2 both, w{}; mov.b32 {{c0, c1}}, both; cvt.f32.f16 $0, c{}; }}"
)
# From each word's top four bits. Three bits lower, the magnitude is a float16 over 2**14.
_FP4_TO_HALVES = (
    "{ .reg .b32 x, power; shr.b32 x, $1, 3; and.b32 x, x, 0x0E000E00; "
    "lop3.b32 x, $1, 0x80008000, x, 0xEA; mov.b32 power, 0x74007400; mul.f16x2 $0, x, power; }"
)
# A product copies each code to its word's top and middle. What the mask leaves is a bfloat16 with
# the code's sign, exponent and mantissa.
_FP4_SPREAD = "and.b32 $0, $1, {}; mul.lo.u32 $0, $0, {}; and.b32 $0, $0, 0x81C081C0;"
_FROM_HALVES = "{{ .reg .b16 c0, c1; mov.b32 {{c0, c1}}, $1; cvt.f32.f16 $0, c{}; }}"


def group_values(
    words: UInt16[Array, "out words"],
    format: PackedFormat,
    scale_and_bias: Sequence[Float[Array, " out"]],
    dtype: DTypeLike,
) -> Float[Array, "out group"]:
    """One group of columns from planes of integers, each rounded once to `dtype`."""
    bits, zero = format.bits, format.zero_code
    # Where 16 bits hold the codes and the scales, one fused instruction rounds two values.
    paired = bits == 4 and format.has_biases and all(x.dtype == dtype for x in scale_and_bias)
    working = jnp.dtype(dtype if paired and not interpreting() else jnp.float32)
    scale, *bias = (values.astype(working) for values in scale_and_bias)
    shifts = range(0, 16, bits)
    raised = [plus_power(words, shift, bits, working, _WGMMA) for shift in shifts]
    if format.has_biases or bits == 4 or interpreting():
        slots = [slot - power for slot, power in raised]
        offset = bias[0] if format.has_biases else scale * -zero
    else:
        slots, offset = [slot for slot, _ in raised], scale * -(raised[0][1] + zero)
    tiles = range(0, words.shape[1], TILE_WORDS)
    codes = jnp.concatenate([slot[:, at : at + TILE_WORDS] for at in tiles for slot in slots], 1)
    scale, offset = (along(0, values, codes.shape, _WGMMA) for values in (scale, offset))
    return (codes * scale + offset).astype(dtype)


def elements(
    words: UInt16[Array, "*shape"] | list[UInt32[Array, "*shape"]],
    format: PackedFormat,
    layout: Layout,
) -> Iterator[Float[Array, "*shape"]]:
    """Each slot's elements in float32: of tiles of planes, or of the words of a run of slices."""
    if isinstance(words, list):
        places = iota(words[0].shape, words[0].ndim - 1, layout)
        yield from map(format.element, slots_of_run([x.astype(jnp.int32) for x in words], places))
    elif not format.integers:
        yield from _small_floats(words, format, layout)
    else:
        for shift in range(0, 16, format.bits):
            raised, power = plus_power(words, shift, format.bits, "float32", layout)
            yield raised - (power + format.zero_code)


def _small_floats(
    words: UInt16[Array, "*shape"], format: PackedFormat, layout: Layout
) -> Iterator[Float[Array, "*shape"]]:
    """Two at a time, by way of float16, where the card allows."""
    dtype, has_fp8 = getattr(format, "dtype", None), internals.gpu_architecture() >= (8, 9)
    if interpreting() or not (
        dtype == jnp.float4_e2m1fn or (dtype == jnp.float8_e4m3fn and has_fp8)
    ):
        yield from map(format.element, slots_of(words, format.bits))
        return

    def both_words(shift: int, pair: ir.Value) -> list[ir.Value]:
        if format.bits == 8:
            return [applied(_FROM_FP8.format(word, shift // 8), pair) for word in (0, 1)]
        nibble = arith.shli(pair, ptx.int32(12 - shift))
        halves = applied(_FP4_TO_HALVES, nibble)
        return [applied(_FROM_HALVES.format(word), halves) for word in (0, 1)]

    for shift in range(0, 16, format.bits):
        yield by_pairs(functools.partial(both_words, shift), words, "float32", layout)


def fp4_in_bfloat16(
    words: UInt16[Array, "*shape"], shift: int, layout: Layout
) -> Float[Array, "*shape"]:
    """The elements that start at bit `shift` of each word, over 2**126."""
    low = shift % 8

    def both_words(pair: ir.Value) -> list[ir.Value]:
        spread = _FP4_SPREAD.format(0x000F000F << low, 0x1040 >> low)
        return [applied(spread, arith.shrui(pair, ptx.int32(shift - low)))]

    return by_pairs(both_words, words, "bfloat16", layout)


def plus_power(
    words: UInt16[Array, "*shape"],
    shift: int,
    bits: int,
    dtype: DTypeLike,
    layout: Layout,
) -> tuple[Float[Array, "*shape"], float]:
    """The code that starts at bit `shift` of each word, plus a power of two; and that power."""
    dtype, mask = jnp.dtype(dtype), 2**bits - 1
    # Where the code lands. Eight bits become the second byte, which leaves the power short enough
    # that its product with a float16 scale is exact.
    place = 0 if dtype.itemsize == 2 else 8 if bits == 8 else shift
    power = 2.0 ** (jnp.finfo(dtype).nmant - place)
    if interpreting():
        return ((words >> shift & mask).astype(jnp.float32) + power).astype(dtype), power
    pattern = int(np.array(power, dtype).view(f"u{dtype.itemsize}"))

    # Mosaic would take a register's two words apart to shift them, at twice the instructions.
    def both_words(pair: ir.Value) -> list[ir.Value]:
        def run(instruction: str, right_by: int = 0) -> ir.Value:
            return applied(instruction, arith.shrui(pair, ptx.int32(right_by)))

        if bits == 8:
            return [run(f"prmt.b32 $0, $1, {pattern}, 0x76{shift // 8 + at}4;") for at in (0, 2)]
        if dtype.itemsize == 2:
            return [run(_MASK_AND_SET.format(mask * 0x10001, pattern * 0x10001), shift)]
        return [run(_MASK_AND_SET.format(mask << shift, pattern), at) for at in (0, 16)]

    return by_pairs(both_words, words, dtype, layout), power


def in_pieces(x: Float[Array, "*shape"]) -> list[Float[Array, "*shape"]]:
    """Three bfloat16 arrays that add up to x, largest first."""
    rest, pieces = x.astype(jnp.float32), []
    for _ in range(2):
        rounded = lax.bitcast_convert_type(rest, jnp.int32) + 2**15 & -(2**16)
        pieces.append(lax.bitcast_convert_type(rounded, jnp.float32))
        rest -= pieces[-1]
    return [piece.astype(jnp.bfloat16) for piece in (*pieces, rest)]
