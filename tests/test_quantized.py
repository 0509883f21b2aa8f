import dataclasses
import operator
import pickle
from pathlib import Path

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gatework import ops
from gatework.formats import Quantized, Scaled, bitwise, division, round_to, schemes
from gatework.formats.packed import FORMATS
from gatework.formats.packed.protocol import Fields, PackedFormat
from gatework.formats.quantized import from_file, to_file
from tests.ops import combination

MLX = np.load(Path(__file__).parent / "fixtures" / "affine.npz")
Q8_0 = gguf.GGMLQuantizationType.Q8_0
BITS, GROUPS, DTYPES = (2, 3, 4, 5, 6, 8), (32, 64, 128), ("float32", "bfloat16", "float16")


def quantize(weight, format, group_size=None):
    """`gw.quantize` for arrays, without Flax."""
    return schemes.quantize_array(weight, schemes.scheme(format, group_size))


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("group", [combination(32), 64, combination(128)])
def test_affine_codes_are_those_of_mlx(bits, group):
    # Each width meets each dtype, and so does each group size.
    dtype = DTYPES[(BITS.index(bits) + GROUPS.index(group)) % 3]
    words, factors, values = (
        MLX[f"{dtype}.{bits}.{group}.{name}"] for name in ("words", "factors", "values")
    )
    ours = quantize(MLX["weight"].astype(dtype), f"affine{bits}", group)
    our_words, *our_factors = ours.to_mlx()
    np.testing.assert_array_equal(our_words, words)
    np.testing.assert_array_equal(np.float32(our_factors), factors)
    assert ours.scales.dtype == ours.biases.dtype == dtype
    assert (ours.shape, ours.nbytes) == ((16, 256), words.nbytes + factors.astype(dtype).nbytes)

    theirs = Quantized.from_mlx(words, *factors.astype(dtype), bits=bits, group_size=group)
    np.testing.assert_allclose(np.asarray(theirs.dequantize())[8], values, atol=3e-7)
    np.testing.assert_array_equal(theirs.codes, ours.codes)


def uneven(*shape):
    """Rows of very different sizes, with a few outliers and a row of zeros."""
    rng = np.random.default_rng(0)
    weight = rng.standard_t(3, shape) * 10.0 ** rng.integers(-3, 2, (*shape[:-1], 1))
    weight[..., 0, :] = 0
    return np.float32(weight)


@pytest.mark.parametrize("format", ["q4_0", "q5_1", combination("q4_1"), combination("q5_0")])
def test_other_bytes_are_those_of_gguf(format):
    weight, kind = uneven(2, 300, 544).astype("bfloat16"), gguf.GGMLQuantizationType[format.upper()]
    ours, blocks = quantize(weight, format), gguf.quantize(np.float32(weight), kind)
    np.testing.assert_array_equal(to_file(ours)[0], blocks)
    values = from_file([blocks], FORMATS[format], 32).dequantize()
    np.testing.assert_array_equal(values, gguf.dequantize(blocks, kind))


@pytest.mark.parametrize("format", ["q4_k", "q6_k", combination("q5_k")])
def test_any_block_of_a_k_format_has_the_values_of_gguf(format):
    kind, packed = gguf.GGMLQuantizationType[format.upper()], FORMATS[format]
    blocks = np.random.default_rng(0).integers(0, 256, (2, 9, 3, packed.block_bytes), np.uint8)
    blocks[..., [1, 3, -1]] &= 0xBF  # finite scales
    blocks = blocks.reshape(2, 9, -1)
    weight = from_file([blocks], packed, packed.default_group_size)
    np.testing.assert_array_equal(weight.dequantize(), gguf.dequantize(blocks, kind))
    np.testing.assert_array_equal(to_file(weight)[0], blocks)
    assert weight.nbytes <= 1.03 * blocks.nbytes


@pytest.mark.exhaustive
@pytest.mark.parametrize(("format", "peer"), [("q4_k", "Q4_1"), ("q5_k", "Q5_1"), ("q6_k", "Q5_0")])
def test_k_formats_round_as_well_as_their_width_allows(format, peer):
    weight = np.random.default_rng(0).standard_normal((40, 512), np.float32) / 50
    weight[0], weight[1] = 0, weight[1] + 0.1
    (blocks,), peer = to_file(quantize(weight, format)), gguf.GGMLQuantizationType[peer]
    values = gguf.dequantize(np.asarray(blocks), gguf.GGMLQuantizationType[format.upper()])
    theirs = gguf.dequantize(gguf.quantize(weight, peer), peer)
    assert np.std(values - weight) < (0.5 if format == "q6_k" else 1.05) * np.std(theirs - weight)
    np.testing.assert_array_equal(round_to(weight, format), values)


@pytest.mark.parametrize(
    ("format", "simulated", "bits"),
    [
        combination("fp8", Scaled("float8_e4m3fn"), 8.25),
        combination("mxfp4", "mxfp4", 4.25),
        ("nvfp4", "nvfp4", 4.75),
    ],
)
def test_small_floats_hold_the_values_that_are_simulated(format, simulated, bits):
    weight = uneven(2, 30, 384)
    ours = quantize(weight, format)
    again = from_file(to_file(ours), ours.packed_format, ours.group_size)
    for values in ours.dequantize(), again.dequantize(), round_to(weight, format):
        np.testing.assert_array_equal(values, round_to(weight, simulated))
    assert 8 * ours.nbytes == bits * weight.size


@pytest.mark.parametrize("dtype", ["float4_e2m1fn", "float8_e4m3fn", "float8_e8m0fnu", "float16"])
def test_every_bit_pattern_of_a_narrow_float(dtype):
    bits = np.arange(dtype == "float8_e8m0fnu", 2 ** jnp.finfo(dtype).bits, dtype=np.int32)
    values = bits.astype(f"u{np.dtype(dtype).itemsize}").view(dtype).astype(np.float32)
    np.testing.assert_array_equal(jax.jit(bitwise.from_bits, static_argnums=1)(bits, dtype), values)


@pytest.mark.parametrize("dtype", DTYPES)
def test_q8_0_bytes_are_those_of_gguf(dtype):
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((2, 300, 544)) * 10.0 ** rng.integers(-7, 4, (2, 300, 1))
    weight[0, 0] = np.tile([127, *np.arange(31) - 15.5], 17)  # halves round away from zero
    weight = weight.astype(dtype)
    blocks = gguf.quants.quantize(weight.astype(np.float32), Q8_0)
    ours = quantize(weight, "q8_0")
    np.testing.assert_array_equal(ours.to_q8_0(), blocks)
    assert (ours.shape, ours.nbytes) == (weight.shape, blocks.nbytes)
    values = Quantized.from_q8_0(blocks).dequantize()
    np.testing.assert_array_equal(values, gguf.quants.dequantize(blocks, Q8_0))


@pytest.mark.parametrize("seed", range(6))
def test_any_bits_survive_a_round_trip(seed):
    rng = np.random.default_rng(seed)
    leading = tuple(rng.integers(1, 4, rng.integers(0, 3)))
    bits, group, groups = BITS[seed], int(rng.choice(GROUPS)), int(rng.integers(1, 4))
    words = rng.integers(0, 2**32, (*leading, groups * group * bits // 32), np.uint32)
    factors = rng.standard_normal((2, *leading, groups)).astype(rng.choice(DTYPES))
    back = Quantized.from_mlx(words, *factors, bits=bits, group_size=group).to_mlx()
    assert [np.asarray(x).tobytes() for x in back] == [x.tobytes() for x in (words, *factors)]
    blocks = rng.integers(0, 256, (*leading, groups * 34), np.uint8)
    blocks[..., 1::34] &= 0xBF  # finite scales
    np.testing.assert_array_equal(Quantized.from_q8_0(blocks).to_q8_0(), blocks)


@pytest.mark.parametrize("format", ["q8_0", "affine4"])
@pytest.mark.parametrize("first", [0, 1e-37])
def test_a_zero_scale_gives_zeros(format, first):
    weight = np.float32([first] + [0] * 63)
    assert (quantize(weight, format).dequantize() == 0).all()


def test_division_is_corrected_where_hardware_approximates():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 100_000), np.float32)
    off = ((a / b).view(np.int32) + rng.integers(-2, 3, a.size, np.int32)).view(np.float32)
    np.testing.assert_array_equal(jax.jit(division.corrected)(off, a, b), a / b)


def test_it_is_a_pytree_with_leading_axes():
    weight = np.random.default_rng(0).standard_normal((3, 2, 64), np.float32)
    whole = quantize(weight, "affine4")
    mapped = jax.jit(jax.vmap(lambda rows: quantize(rows, "affine4")))(weight)
    joined = Quantized.concatenate([whole[:1], whole[1:]])
    for other in mapped, joined:
        np.testing.assert_array_equal(other.dequantize(), whole.dequantize())
    assert repr(whole[0]) == "Quantized(affine4, shape=(2, 64), group_size=64)"


ONES = np.ones((2, 64), np.float32)
WORDS = np.zeros((2, 8), np.uint32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize(ONES * 1e7, "q8_0"), r"reaches 1e\+07.*overflows float16"),
        (lambda: quantize(ONES * np.nan, "q8_0"), "NaN or infinity"),
        (lambda: quantize(ONES * np.inf, "affine4"), "NaN or infinity"),
        (lambda: quantize(ONES, "affine7"), "format='affine7' must be one of affine2"),
        (lambda: quantize(ONES, "affine4", 48), "group_size=48"),
        (lambda: quantize(ONES, "q8_0", 64), "group_size=64"),
        (lambda: quantize(ONES, "affine4", 128), r"shape \(2, 64\)"),
        (lambda: quantize(ONES, "q4_k"), "q4_k needs a last axis that is a multiple of 256"),
        (lambda: quantize(np.full(256, np.nan, "f"), "q6_k"), "NaN or infinity"),
        (lambda: quantize(jnp.ones(64, int), "q8_0"), "dtype int32"),
        (lambda: quantize(ONES, "q8_0").to_mlx(), "use to_q8_0"),
        (lambda: quantize(ONES, "affine4").to_q8_0(), "use to_mlx"),
        (lambda: quantize(ONES, "q8_0")[0, :32], "last axis"),
        (lambda: Quantized(WORDS, ONES, None, 3, 64), "no format has bits=3 and no biases"),
        (lambda: Quantized(WORDS, ONES, ONES, 4, 64, format="q4"), "format='q4'"),
        (lambda: Quantized.from_q8_0(np.zeros(33, np.uint8)), "34 bytes"),
        (lambda: Quantized.from_mlx(WORDS, ONES, ONES, bits=4, group_size=64), "scales of shape"),
        (lambda: Quantized.from_mlx(ONES, ONES, ONES, bits=4, group_size=64), "uint32"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call()


@pytest.mark.parametrize("format", ["q8_0", "affine4", "affine8"])
def test_the_constructor_and_replace_need_no_format(format):
    weight = quantize(ONES, format, 32)
    fields = weight.codes, weight.scales, weight.biases
    again = Quantized(*fields, weight.bits, 32)
    assert again.format == format and jax.tree.structure(again) == jax.tree.structure(weight)
    assert all(map(operator.is_, jax.tree.leaves(again), fields))
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(again)]
    assert paths == [".codes", ".scales", ".biases"][: 2 if format == "q8_0" else 3]
    assert dataclasses.replace(weight, scales=weight.scales * 2).format == format
    assert dataclasses.replace(weight, bits=8, biases=None).format == "q8_0"
    assert dataclasses.replace(weight, bits=2, biases=weight.scales).format == "affine2"
    assert jax.tree.map(lambda _: None, weight).format == format
    assert pickle.loads(pickle.dumps(weight)).format == format


class Squares(PackedFormat):
    """Four bits and no biases, and not linear: a value is (code / 15)**2 * scale."""

    name, bits, group_sizes, default_group_size = "squares", 4, (32,), 32
    has_biases = integers = False

    def scale_dtype(self, weight):
        return weight

    def encode(self, groups):
        scales = groups.max(axis=-1)
        return Fields(jnp.rint(15 * jnp.sqrt(groups / scales[..., None])).astype(int), scales)

    def element(self, codes):
        return (codes / 15) ** 2

    to_file = from_file = None


def test_a_new_format_needs_no_change_to_an_op(monkeypatch):
    monkeypatch.setitem(FORMATS, "squares", Squares())
    dense = np.float32((np.arange(32) // 2) ** 2 * [[1], [3]])
    weight = quantize(dense, "squares")
    for rows in 1, 2:
        np.testing.assert_allclose(
            ops.linear(ONES[:rows, :32], weight), [[2480, 7440]] * rows, 1e-6
        )
    with pytest.raises(ValueError, match="not squares"):
        ops.linear(ONES[:, :32], weight, backend="tpu")


def test_no_gradient_passes_through_quantizing():
    gradient = jax.jit(jax.grad(lambda w: quantize(w, "affine4").dequantize().sum()))(ONES)
    assert not gradient.any()
