"""Products with quantized weights, and with a weight for each tile of rows.

A block of packed words is transposed, so that 8 words make the sublanes of one tile. A shift and a
mask then give a whole tile of neighbouring columns, and a scale spreads down sublanes for free.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm
from jaxtyping import Array, DTypeLike, Float, Int32

from gatework.formats import Quantized
from gatework.formats.packed.protocol import PackedFormat
from gatework.formats.packing import TILE_WORDS
from gatework.pallas_kernels.launch import launcher
from gatework.pallas_kernels.tpu.tiles import LANES, SUBLANES, Ref, multiply, operand_dtype, options

FEWEST_ROWS = 2 * SUBLANES  # a tile of bfloat16
_MOST_ROWS, _ROWS_BYTES = 512, 8 * 2**20  # of x, in a block
_MOST_OUTPUTS, _CODES_BYTES = 512, 2 * 2**20  # of a packed weight, in a block
_COLUMNS = 1024  # unpacked at once
_DENSE_BLOCK_BYTES = 2 * 2**20


def most_rows(width: int, dtype: DTypeLike) -> int:
    """The largest tile of rows of this width, a power of two."""
    fitting = _ROWS_BYTES // (width * jnp.dtype(operand_dtype(dtype)).itemsize)
    return min(2 ** fitting.bit_length() // 2, _MOST_ROWS)


@launcher(by_row=1)
def linear(
    x: Float[Array, "rows in"], weight: Quantized, *, dtype: DTypeLike
) -> Float[Array, "rows out"]:
    rows = min(len(x), most_rows(x.shape[1], x.dtype))
    experts = jnp.zeros(pl.cdiv(len(x), rows), jnp.int32)
    return _quantized(x, weight[None], experts, len(experts), rows, dtype)


@launcher(by_row=0)
def grouped(
    x: Float[Array, "tiles*rows in"],
    weight: Float[Array, "E out in"] | Quantized,
    experts: Int32[Array, " tiles"],
    used: Int32[Array, ""],
) -> Float[Array, "tiles*rows out"]:
    """Each tile of rows times its own expert's weight. The experts must be in order.

    Tiles from `used` on are skipped, and their results are undefined.
    """
    rows, used = len(x) // len(experts), jnp.maximum(used, 1)  # no grid is empty
    if isinstance(weight, Quantized):
        return _quantized(x, weight, experts, used, rows, x.dtype)
    in_use = jnp.arange(len(experts)) < used
    sizes = jnp.zeros(len(weight), jnp.int32).at[experts].add(in_use * rows)
    left, right = (array.astype(operand_dtype(array.dtype)) for array in (x, weight))
    dtype, (outputs, width) = operand_dtype(x.dtype, weight.dtype), weight.shape[1:]
    columns = _DENSE_BLOCK_BYTES // (_MOST_OUTPUTS * jnp.dtype(dtype).itemsize)
    flipped = _is_stored_flipped(weight)
    with jax.default_matmul_precision("highest" if dtype == jnp.float32 else "default"):
        return gmm(
            left,
            right.mT if flipped else right,
            sizes,
            left.dtype,
            tiling=(rows, min(width, columns), min(outputs, _MOST_OUTPUTS)),
            transpose_rhs=not flipped,
        ).astype(x.dtype)


def _is_stored_flipped(array: Array) -> bool:
    """XLA puts a matrix's rows in the lanes if that pads less. Reading it so avoids a copy."""
    rows, columns = array.shape[-2:]

    def padded(sublanes: int, lanes: int) -> int:
        return pl.align_to(sublanes, SUBLANES) * pl.align_to(lanes, LANES)

    return padded(columns, rows) < padded(rows, columns)


def _quantized(
    x: Array, weight: Quantized, experts: Array, used: Array | int, rows: int, dtype: DTypeLike
) -> Array:
    _, all_outputs, width = weight.shape
    bits, group = weight.bits, weight.group_size
    fitting = _CODES_BYTES // (width * bits // 8) // LANES * LANES
    outputs = min(max(fitting, LANES), _MOST_OUTPUTS, all_outputs)
    arrays = jax.tree.leaves(weight)  # codes, scales, and biases if there are any
    flipped = [_is_stored_flipped(array) for array in arrays]

    def product_kernel(_: Ref, x_ref: Ref, refs: list[Ref], out_ref: Ref, factors_ref: Ref) -> None:
        for index, (ref, is_flipped) in enumerate(zip(refs[1:], flipped[1:], strict=True)):
            factors = _widened(ref[...])
            factors_ref[index] = factors if is_flipped else factors.T

        def product_of(step: Array | int, columns: int) -> Array:
            def part(per_entry: int) -> pl.Slice:
                stride = _COLUMNS // per_entry
                start = step * stride
                aligned = start if isinstance(start, int) else pl.multiple_of(start, stride)
                return pl.ds(aligned, columns // per_entry)

            if flipped[0]:
                words = refs[0][part(16 // bits)].astype(jnp.int32)
            else:
                words = refs[0][:, part(16 // bits)].astype(jnp.int32).T
            values = _dequantized(words, factors_ref[:, part(group)], weight.packed_format)
            return multiply("ri,io->ro", x_ref[:, part(1)], values, x_ref.dtype)

        steps, rest = divmod(width, _COLUMNS)
        total = product_of(steps, rest) if rest else jnp.zeros(out_ref.shape, jnp.float32)
        if steps:
            total = lax.fori_loop(0, steps, lambda n, sums: sums + product_of(n, _COLUMNS), total)
        out_ref[...] = total.astype(out_ref.dtype)

    def of_expert(array: Array, is_flipped: bool) -> tuple[Array, pl.BlockSpec]:
        if array.dtype == jnp.float16:
            array = lax.bitcast_convert_type(array, jnp.uint16)
        entries = array.shape[2]
        if is_flipped:
            return array.mT, pl.BlockSpec((None, entries, outputs), lambda o, t, e: (e[t], 0, o))
        return array, pl.BlockSpec((None, outputs, entries), lambda o, t, e: (e[t], o, 0))

    operands, specs = map(list, zip(*map(of_expert, arrays, flipped), strict=True))
    return pl.pallas_call(
        product_kernel,
        out_shape=jax.ShapeDtypeStruct((len(x), all_outputs), operand_dtype(dtype)),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(pl.cdiv(all_outputs, outputs), used),
            in_specs=[pl.BlockSpec((rows, width), lambda o, t, _: (t, 0)), specs],
            out_specs=pl.BlockSpec((rows, outputs), lambda o, t, _: (t, o)),
            scratch_shapes=[pltpu.VMEM((len(arrays) - 1, width // group, outputs), jnp.float32)],
        ),
        compiler_params=options("parallel", "arbitrary"),
    )(experts, x.astype(operand_dtype(x.dtype)), operands).astype(dtype)


def _dequantized(
    words: Int32[Array, "words out"], factors: Float[Array, "1or2 groups out"], format: PackedFormat
) -> Float[Array, "in out"]:
    (_, groups, outputs), bits = factors.shape, format.bits
    tiles = words.reshape(-1, TILE_WORDS, outputs)
    slots = [tiles >> shift & 2**bits - 1 for shift in range(0, 16, bits)]
    codes = jnp.concatenate(slots, axis=1).reshape(groups, -1, outputs).astype(jnp.float32)
    if format.has_biases:
        values = codes * factors[0][:, None] + factors[1][:, None]
    else:
        values = (codes - format.zero_code) * factors[0][:, None]
    return values.reshape(-1, outputs)


def _widened(factors: Array) -> Float[Array, "..."]:
    """To float32. A float16 arrives as its bits."""
    if factors.dtype != jnp.uint16:
        return factors.astype(jnp.float32)
    bits = factors.astype(jnp.int32)
    magnitude = bits & 0x7FFF
    # The exponent's bias grows by 112, and by as much again for infinity and NaN.
    rebased = (magnitude << 13) + jnp.where(magnitude >= 0x7C00, 224 << 23, 112 << 23)
    subnormal = magnitude.astype(jnp.float32) * 2.0**-24
    value = jnp.where(magnitude < 0x400, subnormal, lax.bitcast_convert_type(rebased, jnp.float32))
    return jnp.where(bits > 0x7FFF, -value, value)
