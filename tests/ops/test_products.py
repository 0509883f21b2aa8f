import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from gatework import graphs, ops
from gatework.formats.packed import FORMATS
from gatework.formats.schemes import quantize_array, scheme
from gatework.ops.experts import run_experts
from gatework.pallas_kernels.gpu.hardware import interpreting
from tests import references
from tests.conftest import further, in_all_versions, on_gpu
from tests.ops import combination
from tests.references import assert_close, f64

BAR = {"float32": 1e-6, "bfloat16": 6e-3, "float16": 1e-3}
swiglu = functools.partial(graphs.swiglu, rounding="once")


@pytest.mark.parametrize("batch", [(), (1, 1), (50,), (0,)])
@pytest.mark.parametrize(
    ("dtype", "stored"),
    [
        ("float32", "float32"),
        ("bfloat16", "bfloat16"),
        ("float16", "bfloat16"),
        ("float32", "float16"),
    ],
)
def test_linear(batch, dtype, stored):
    rng = np.random.default_rng(0)
    x = jnp.asarray(rng.standard_normal((*batch, 72)), dtype)
    weight = jnp.asarray(rng.standard_normal((33, 72)), stored)
    assert ops.linear(x, weight).dtype == dtype
    wide = ops.linear(x, weight, out_dtype="float32")
    np.testing.assert_allclose(wide, f64(x) @ f64(weight).T, atol=2e-5)


@pytest.mark.parametrize("rows", [1, 50])
@pytest.mark.parametrize("outputs", [32, 96])
def test_partial_tiles(rows, outputs):
    ones = functools.partial(jnp.ones, dtype="bfloat16")
    assert (ops.linear(ones((rows, 544)), ones((outputs, 544))) == 544).all()


def quantized(weight, format, group_size=None):
    return quantize_array(weight, scheme(format, group_size))


@pytest.mark.parametrize(
    ("format", "group", "dtype", "batch"),
    [
        in_all_versions("q8_0", 32, "bfloat16", (1,)),
        combination("q8_0", 32, "float32", (2, 9)),
        further("affine8", 64, "float16", (3,)),
        combination("affine8", 128, "float32", ()),
        in_all_versions("affine4", 64, "bfloat16", (70,)),
        combination("affine4", 32, "float32", (1, 1)),
        combination("q4_0", 32, "float32", (2,)),
    ],
)
def test_quantized_linear(backend, format, group, dtype, batch):
    rng = np.random.default_rng(0)
    x = jnp.asarray(rng.standard_normal((*batch, 5 * group)), dtype)
    weight = quantized(jnp.asarray(rng.standard_normal((77, 5 * group)), "bfloat16"), format, group)
    out = ops.linear(x, weight, backend=backend)
    assert out.dtype == dtype
    assert_close(out, f64(x) @ f64(weight.dequantize()).T, BAR[dtype])


@pytest.mark.parametrize(
    ("format", "rows", "outputs", "width"),
    [
        further("q8_0", 2, 640, 2144),
        pytest.param("affine4", 520, 130, 1024, marks=pytest.mark.exhaustive),
    ],
)
def test_quantized_linear_over_several_blocks(backend, format, rows, outputs, width):
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal((size, width), np.float32) for size in (rows, outputs))
    # The smallest rows have scales that are subnormal in float16.
    weight = quantized(weight * np.geomspace(1e-5, 1e4, outputs, dtype="f")[:, None], format)
    exact = x @ f64(weight.dequantize()).T
    errors = np.abs(ops.linear(x, weight, backend=backend) - exact)
    assert (errors < 1e-5 * np.abs(f64(weight.dequantize())).sum(axis=1)).all()


@pytest.mark.parametrize(
    ("format", "rows", "outputs", "width"),
    [
        combination("q8_0", 1, 9, 4096),
        combination("affine4", 1, 40, 2112),
        combination("affine8", 1, 1, 64),
        combination("q8_0", 1, 1, 2048),
        combination("q8_0", 16, 8, 1312),
        combination("affine4", 300, 8, 192),
        *(
            pytest.param(format, rows, *sizes, marks=on_gpu)
            for format, sizes in (("q8_0", (2816, 704)), ("affine4", (1027, 12288)))
            for rows in (1, 5, 32, 64, 128, 600)
        ),
    ],
)
def test_every_way_of_cutting_up_a_product(backend, format, rows, outputs, width):
    rng = np.random.default_rng(0)
    x, weight = (jnp.asarray(rng.standard_normal((n, width)), "bfloat16") for n in (rows, outputs))
    weight = quantized(weight, format)
    out = ops.linear(x, weight, backend=backend)
    assert_close(out, f64(x) @ f64(weight.dequantize()).T, BAR["bfloat16"])


@pytest.mark.parametrize(
    ("group", "outputs", "width"),
    [
        further(64, 32, 4096),
        combination(32, 9, 96),
        pytest.param(64, 8192, 4096, marks=on_gpu),
        pytest.param(128, 8199, 1408, marks=on_gpu),
        *(
            pytest.param(group, 37, n * group, marks=on_gpu)
            for group in (32, 64)
            for n in (1, 2, 5, 77)
        ),
    ],
)
def test_one_row_rounds_no_weight(backend, group, outputs, width):
    rng = np.random.default_rng(0)
    x, weight = (jnp.asarray(rng.standard_normal((n, width)), "bfloat16") for n in (1, outputs))
    weight = quantized(weight, "affine4", group)
    out = ops.linear(x, weight, out_dtype="float32", backend=backend)
    bar = BAR["bfloat16"] if backend == "tpu" else 1e-4
    assert_close(out, f64(x) @ f64(weight.dequantize()).T, bar)


@pytest.mark.parametrize(("bits", "rows"), [combination(2, 1), (3, 4), (5, 1), (6, 0)])
def test_other_widths_in_plain_jax(bits, rows):
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal((size, 128), np.float32) for size in (rows, 9))
    weight = quantized(weight, f"affine{bits}")
    np.testing.assert_allclose(ops.linear(x, weight), x @ f64(weight.dequantize()).T, atol=2e-5)


OTHER_FORMATS = [name for name in FORMATS if name not in ("q8_0", "affine8", "affine4")]


@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
@pytest.mark.parametrize(
    ("format", "rows", "outputs", "width"),
    [
        *(combination(format, 1, 9, 768) for format in OTHER_FORMATS),
        *(combination(format, 3, 9, 256) for format in ("q4_0", "affine3", "q6_k", "nvfp4")),
        combination("q4_k", 40, 9, 2304),
        *(
            pytest.param(format, rows, 1027, 4352, marks=on_gpu)
            for format in OTHER_FORMATS
            for rows in (1, 3, 16, 600)
        ),
    ],
)
def test_the_gpu_kernels_read_every_format(backend, format, rows, outputs, width):
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal((n, width)) for n in (rows, outputs))
    # No two groups have scales alike, so a wrong one shows.
    weight *= np.repeat(rng.uniform(0.2, 2, (outputs, width // 16)), 16, axis=1)
    x, weight = jnp.asarray(x, "bfloat16"), quantized(jnp.asarray(weight, "bfloat16"), format)
    out = ops.linear(x, weight, out_dtype="float32", backend=backend)
    values = weight.dequantize("float32" if rows == 1 else "bfloat16")
    assert_close(out, f64(x) @ f64(values).T, 1e-4)
    if jax.default_backend() == "gpu":  # where a race would show
        assert np.array_equal(out, ops.linear(x, weight, out_dtype="float32", backend=backend))


@pytest.mark.parametrize(("rows", "outputs"), [further(1, 32), further(50, 96)])
def test_partial_tiles_of_q8_0(backend, rows, outputs):
    weight = quantized(jnp.ones((outputs, 544)), "q8_0")
    out = ops.linear(jnp.ones((rows, 544)), weight, backend=backend)
    np.testing.assert_allclose(out, np.full((rows, outputs), 543.967), atol=1e-3)


@pytest.mark.parametrize(
    ("format", "dtype"), [further("q8_0", "bfloat16"), further("affine4", "float16")]
)
def test_each_weight_is_rounded_once(backend, format, dtype):
    weight = np.random.default_rng(0).standard_normal((8, 128))
    weight = quantized(jnp.asarray(weight, dtype), format)
    out = ops.linear(jnp.eye(128, dtype=dtype), weight, backend=backend)
    np.testing.assert_array_equal(out.T, np.asarray(weight.dequantize()).astype(dtype))


@on_gpu
@pytest.mark.parametrize("rows", [3, 16])
def test_mapped_rows_meet_their_own_weights(rows):
    rng = np.random.default_rng(0)
    x, weight = (jnp.asarray(rng.standard_normal((4, n, 256)), "bfloat16") for n in (rows, 128))
    weight = quantized(weight, "q8_0")
    out = jax.vmap(lambda *own: ops.linear(*own, backend="gpu"), (1, 0))(x.swapaxes(0, 1), weight)
    assert_close(out, f64(x) @ f64(weight.dequantize()).mT, BAR["bfloat16"])


@pytest.mark.exhaustive_if_interpreted
def test_quantized_linear_under_vmap_and_grad(backend):
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal((rows, 64), np.float32) for rows in (3, 5))
    weight = quantized(weight, "affine4")
    dense, linear = f64(weight.dequantize()), functools.partial(ops.linear, backend=backend)
    np.testing.assert_allclose(jax.vmap(linear, (0, None))(x, weight), x @ dense.T, atol=1e-5)
    for rows in x[:1], x:
        gradient = jax.jit(jax.grad(lambda x, w: linear(x, w).sum()))(rows, weight)
        np.testing.assert_allclose(gradient[0], dense.sum(axis=0), atol=1e-5)


@pytest.mark.parametrize("rows", [1, 3])
def test_gradients_of_a_dense_linear(rows):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal((size, 24), np.float32) for size in (rows, 5)]
    gradients = jax.grad(lambda x, weight: (ops.linear(x, weight) ** 2).sum(), (0, 1))(*arrays)
    references.assert_gradients(gradients, lambda x, weight: ((x @ weight.T) ** 2).sum(), arrays)


@pytest.mark.parametrize("backend", [pytest.param("gpu", marks=on_gpu)])
def test_float32_sums_do_not_drift_in_a_wide_product(backend):
    rng = np.random.default_rng(0)
    x, weight = (1 + rng.random((rows, 8192), np.float32) for rows in (5, 64))
    weight = quantized(weight, "q8_0")
    exact = x @ f64(weight.dequantize()).T
    assert_close(ops.linear(x, weight, backend=backend), exact, BAR["float32"])


def test_float32_is_not_tf32():
    assert (ops.linear(jnp.full((64, 64), 1 + 2**-12), jnp.ones((64, 64))) == 64.015625).all()


@pytest.mark.parametrize("width", [1024, 67])
def test_one_row_under_vmap_and_grad(width):
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal((rows, width), np.float32) for rows in (3, 5))
    mapped = jax.vmap(ops.linear, (0, None))(x, weight)
    np.testing.assert_allclose(mapped, f64(x) @ f64(weight).T, atol=1e-4)
    np.testing.assert_allclose(ops.linear(x[0], weight), f64(weight) @ x[0], atol=1e-4)
    gradient = jax.grad(lambda row: ops.linear(row, weight).sum())(x[0])
    np.testing.assert_allclose(gradient, weight.sum(axis=0), atol=1e-5)


def test_one_row_makes_no_float32_copy_of_the_weight():
    x, weight = (jax.ShapeDtypeStruct((rows, 4096), jnp.bfloat16) for rows in (1, 8192))
    program = jax.jit(functools.partial(ops.linear, out_dtype="float32")).lower(x, weight).compile()
    assert program.memory_analysis().temp_size_in_bytes < weight.size


def expert_inputs(tokens, count, dtype="float32", k=2, width=24, inner=10):
    rng = np.random.default_rng(0)
    shapes = (*tokens, width), (count, 2 * inner, width), (count, width, inner)
    x, gate_up, down = (jnp.asarray(rng.standard_normal(shape) / 2, dtype) for shape in shapes)
    # Skewed: the last experts get most tokens, and some get none.
    logits = rng.standard_normal((*tokens, count)) + np.linspace(0, 6, count)
    return x, ops.Routing(*references.route(logits, k)), gate_up, down


@pytest.mark.parametrize(
    ("tokens", "count", "dtype"),
    [
        further((), 8, "float32"),
        combination((2,), 16, "bfloat16"),
        combination((3, 37), 7, "float32"),
        in_all_versions((5,), 16, "bfloat16"),
        combination((6,), 7, "float32"),
        combination((40,), 64, "float16"),
        combination((700,), 3, "bfloat16"),
    ],
)
def test_experts(backend, tokens, count, dtype):
    x, routing, gate_up, down = expert_inputs(tokens, count, dtype)
    out = ops.experts(x, routing, gate_up, down, activation=swiglu, backend=backend)
    assert out.dtype == dtype
    assert_close(out, references.experts(x, *routing, gate_up, down), BAR[dtype])


@pytest.mark.parametrize(
    ("tokens", "format", "dtype"),
    [
        combination((2,), "q8_0", "float32"),
        combination((1,), "affine4", "float16"),
        further((41,), "affine4", "bfloat16"),
    ],
)
def test_quantized_experts(backend, tokens, format, dtype):
    x, routing, *weights = expert_inputs(tokens, 6, dtype, width=96, inner=32)
    weights = [quantized(weight, format, 32) for weight in weights]
    out = ops.experts(x, routing, *weights, activation=swiglu, backend=backend)
    exact = references.experts(x, *routing, *(weight.dequantize() for weight in weights))
    assert_close(out, exact, BAR[dtype])


@on_gpu
@pytest.mark.parametrize(
    ("format", "tokens", "k", "inner"),
    [(None, 1, 8, 704), (None, 2, 3, 5000), *((name, 1, 5, 1280) for name in FORMATS)],
)
def test_a_kernel_sums_a_tokens_experts(format, tokens, k, inner):
    x, routing, *weights = expert_inputs((tokens,), 24, "bfloat16", k=k, width=256, inner=inner)
    weights = [quantized(weight, format) if format else weight for weight in weights]
    run = jax.jit(functools.partial(ops.experts, activation=swiglu, backend="gpu"))
    dense = (weight.dequantize() if format else weight for weight in weights)
    out = run(x, routing, *weights)
    assert_close(out, references.experts(x, *routing, *dense), BAR["bfloat16"])
    np.testing.assert_array_equal(out, run(x, routing, *weights))


@pytest.mark.parametrize("gathered_bytes", [combination(1), 7000, combination(2**28)])
def test_experts_as_an_accelerator_runs_them(monkeypatch, gathered_bytes):
    monkeypatch.setattr(sys.modules[ops.experts.__module__], "_GATHERED_BYTES", gathered_bytes)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    x, routing, gate_up, down = expert_inputs((53,), 7)
    # A new function object, so that no earlier trace is reused.
    out = ops.experts(
        x, routing, gate_up, down, activation=functools.partial(swiglu), backend="xla"
    )
    assert_close(out, references.experts(x, *routing, gate_up, down), BAR["float32"])


@pytest.mark.exhaustive
def test_experts_under_vmap_and_grad(backend):
    x, (indices, weights), gate_up, down = expert_inputs((2, 5), 3)
    arrays = x, weights.astype(np.float32), gate_up, down

    def loss(x, weights, *matrices):
        def run(x, routing):
            return ops.experts(x, routing, *matrices, activation=swiglu, backend=backend)

        return (jax.vmap(run)(x, (indices, weights)) ** 2).sum()

    def exact(x, *rest):
        return (references.experts(x, indices, *rest) ** 2).sum()

    references.assert_gradients(jax.jit(jax.grad(loss, range(4)))(*arrays), exact, arrays)


@pytest.mark.parametrize(("tokens", "format"), [combination(1, "q8_0"), further(9, None)])
def test_shards_of_the_experts_add_up(backend, tokens, format):
    """Under shard_map's own checks. The first device's experts get no token."""
    x, (indices, weights), *dense = expert_inputs((tokens,), 4, width=32, inner=32)
    matrices = [jnp.concatenate([jnp.full_like(w, 9), w]) for w in dense]
    if format:
        matrices = [quantized(w, format) for w in matrices]
        dense = [w.dequantize()[4:] for w in matrices]

    def loss(x, *matrices):
        places = indices + 4 - 4 * jax.lax.axis_index("shard")
        out = run_experts(x, (places, weights), *matrices, swiglu, backend, shard=True)
        out = jax.lax.psum(out, "shard")
        return (out**2).sum(), out

    def exact(x):
        return (references.experts(x, indices, weights, *dense) ** 2).sum()

    gradient, out = with_split_weights(loss, x, *matrices)
    assert_close(out, references.experts(x, indices, weights, *dense), BAR["float32"])
    references.assert_gradients([gradient], exact, [x])


def with_split_weights(loss, x, *weights):
    """The gradient for x, and the second result, with the weights dealt to two devices."""
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    # The GPU interpreter keeps one set of barriers for all devices, so it gets a mesh of one.
    mesh = jax.sharding.Mesh(jax.devices()[: 1 if interpreting() else 2], ("shard",))
    specs = PartitionSpec(), *[PartitionSpec("shard")] * len(weights)
    mapped = jax.shard_map(loss, mesh=mesh, in_specs=specs, out_specs=PartitionSpec())
    return jax.jit(jax.grad(mapped, has_aux=True))(x, *weights)


@pytest.mark.parametrize("rows", [further(1), combination(3)])
def test_quantized_linear_under_shard_map(backend, rows):
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal((size, 64), np.float32) for size in (rows, 6))
    weight = quantized(weight, "affine4")

    def loss(x, weight):
        return (jax.lax.psum((ops.linear(x, weight, backend=backend) ** 2).sum(), "shard"),) * 2

    gradient, total = with_split_weights(loss, x, weight)
    dense = f64(weight.dequantize())
    assert total == pytest.approx(((x @ dense.T) ** 2).sum(), rel=1e-5)
    assert_close(gradient, 2 * x @ dense.T @ dense, BAR["float32"])


@pytest.mark.parametrize(("tokens", "present"), [further(1, 1), combination(9, 9), further(9, 0)])
def test_absent_pairs_add_nothing(backend, tokens, present):
    x, (indices, weights), *matrices = expert_inputs((tokens,), 8)
    here = (np.arange(tokens)[:, None] < present) & [True, False]
    routing = np.where(here, indices, [-1, 8]), weights
    out = run_experts(x, routing, *matrices, swiglu, backend, shard=True)
    exact = references.experts(x, indices, weights * here, *matrices)
    np.testing.assert_allclose(out, exact, atol=1e-5)


@pytest.mark.parametrize(("tokens", "runs"), [(2, 1), (32, 2)])
def test_absent_pairs_are_not_computed(tokens, runs):
    x, routing, gate_up, down = jax.device_get(expert_inputs((tokens,), 8))
    indices, calls = np.tile([-1, 8], (tokens, 1)), []
    indices[: tokens // 2, 0] = 3  # one pair, or two tiles of 8

    def counted(gate, up):
        jax.debug.callback(lambda: calls.append(1))
        return swiglu(gate, up)

    with jax.default_device(jax.devices("cpu")[0]):
        out = run_experts(x, (indices, routing.weights), gate_up, down, counted, "xla", shard=True)
    assert out[: tokens // 2].all() and not out[tokens // 2 :].any()
    jax.effects_barrier()
    assert len(calls) == runs


def multiplications(jaxpr):
    total = 0
    for equation in jaxpr.eqns:
        inner = list(jax.extend.core.jaxprs_in_params(equation.params))
        if equation.primitive.name == "dot_general":
            contracted = equation.params["dimension_numbers"][0][0]
            sizes = [equation.invars[0].aval.shape[axis] for axis in contracted]
            total += equation.outvars[0].aval.size * np.prod(sizes)
        total += max(map(multiplications, inner), default=0) * equation.params.get("length", 1)
    return total


@pytest.mark.parametrize("count", [4, 64, 1024])
def test_cost_follows_the_experts_chosen(count):
    run = functools.partial(ops.experts, activation=swiglu)
    cost = multiplications(jax.make_jaxpr(run)(*expert_inputs((256,), count)).jaxpr)
    assert 1 <= cost / (256 * 2 * 3 * 24 * 10) <= 2


def test_errors_name_the_cause():
    x, routing, gate_up, down = expert_inputs((2,), 4)
    beyond = routing._replace(indices=np.array([[0, 4], [1, 2]]))
    with pytest.raises(ValueError, match=r"weight has shape \(3, 5\)"):
        ops.linear(np.zeros(4), np.zeros((3, 5)))
    with pytest.raises(ValueError, match="a dense weight needs no kernel"):
        ops.linear(np.zeros(4), np.zeros((3, 4)), backend="gpu")
    with pytest.raises(ValueError, match="not affine3"):
        ops.linear(np.zeros(64), quantized(jnp.ones((3, 64)), "affine3"), backend="tpu")
    with pytest.raises(ValueError, match="gate_up has shape"):
        ops.experts(x, routing, gate_up[:, :10], down, activation=swiglu)
    with pytest.raises(ValueError, match=r"routing\.indices=4"):
        ops.experts(x, beyond, gate_up, down, activation=swiglu)
    traced = jax.jit(functools.partial(ops.experts, activation=swiglu))(x, beyond, gate_up, down)
    assert np.isnan(traced[0]).all() and np.isfinite(traced[1]).all()


@pytest.mark.parametrize("width", [512, 520, 523])
def test_one_wide_row(width):
    x, weight = np.split(np.random.default_rng(0).standard_normal((4, width), np.float32), [1])
    assert_close(ops.linear(x, weight), f64(x) @ f64(weight).T, 1e-6)
