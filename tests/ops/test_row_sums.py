import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gatework as gw
from gatework.ops.row_sums import multiply_and_sum
from tests.ops import combination
from tests.ops.test_backends import spec
from tests.ops.test_products import quantized
from tests.references import assert_close, f64


@pytest.mark.parametrize("experts", [None, np.array([2, 0, 2, 1])])
@pytest.mark.parametrize(
    ("format", "group", "runs"),
    [
        ("bfloat16", 16, 36),
        ("q8_0", 32, 18),
        combination("bfloat16", 16, 29),
        combination("float16", 16, 1),
        combination("float32", 16, 11),
        combination("q8_0", 32, 29),
        *(combination(f"affine{bits}", group, 6) for bits in (4, 8) for group in (32, 64, 128)),
        ("affine3", 64, 2),
        *(combination(f"affine{bits}", group, 3) for bits, group in ((2, 128), (5, 32), (6, 64))),
        *(combination(format, 32, 8) for format in ("q4_0", "q5_1", "q5_k", "fp8", "mxfp4")),
        *(combination(format, 16, 16) for format in ("q6_k", "nvfp4")),
    ],
)
def test_any_number_of_runs(format, group, runs, experts):
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal((*n, runs * group), np.float32) for n in ((4,), (3, 7)))
    weight = weight[0] if experts is None else weight
    if "float" in format:
        exact = f64(weight := jnp.asarray(weight, format))
    else:
        exact = f64((weight := quantized(weight, format, group)).dequantize())
    expected = (f64(x)[:, None] * (exact if experts is None else exact[experts])).sum(axis=-1)
    assert_close(jax.jit(multiply_and_sum)(x, weight, experts), expected, 1e-6)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU drops such a cast")
def test_a_row_that_was_cast_down_stays_rounded():
    x, weight = np.full((1, 32), 1 + 2**-10, np.float32), jnp.ones((1, 32), "bfloat16")
    assert jax.jit(lambda x: multiply_and_sum(x.astype("bfloat16"), weight))(x) == 32


@pytest.mark.parametrize("format", ["bfloat16", "q8_0", *map(combination, ["affine4", "fp8"])])
def test_chosen_experts_are_not_copied(format):
    weight = jnp.zeros((8, 512, 1024), "bfloat16")
    if format != "bfloat16":
        weight = jax.eval_shape(lambda dense: quantized(dense, format), weight)
    program = jax.jit(multiply_and_sum).lower(spec(8, 1024), weight, spec(8, dtype="int32"))
    assert program.compile().memory_analysis().temp_size_in_bytes < 0.6 * weight.nbytes


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it is a CPU's loop")
@pytest.mark.parametrize("format", ["affine3", *map(combination, ["affine5", "affine6", "q5_k"])])
def test_one_row_reads_sliced_codes_in_place(format):
    weight = jax.eval_shape(lambda dense: quantized(dense, format), jnp.zeros((512, 1024)))
    program = jax.jit(multiply_and_sum).lower(spec(1, 1, 1024), weight)
    assert program.compile().memory_analysis().temp_size_in_bytes < weight.nbytes


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it is a CPU's loop")
@pytest.mark.parametrize("format", ["affine4", *map(combination, ["q8_0", "q4_k", "nvfp4"])])
@pytest.mark.parametrize("rows", [(2, 1), combination((1, 5))])
def test_a_few_rows_make_no_dense_copy_of_a_weight(format, rows):
    weight = jax.eval_shape(lambda dense: quantized(dense, format), jnp.zeros((512, 1024)))
    program = jax.jit(gw.ops.linear).lower(spec(*rows, 1024), weight)
    assert program.compile().memory_analysis().temp_size_in_bytes < 4 * weight.size
