"""Every op on seeded random shapes and dtypes: any leading axes, and sizes around a tile's."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gatework import ops
from tests import references
from tests.conftest import kernels_runnable
from tests.ops.test_products import quantized, swiglu
from tests.references import f64

BAR = {"float32": 5e-6, "bfloat16": 1e-2, "float16": 2e-3}


class Draw:
    def __init__(self, seed, empty=False):
        self.rng = np.random.default_rng(seed)
        self.dtype = self.one_of(*BAR)
        self.batch = tuple(self.one_of(1, 2, 3) for _ in range(self.one_of(0, 1, 2)))
        if empty:
            self.batch = tuple(self.rng.permutation([0, *self.batch]).tolist())

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def size(self, most):
        """A power of two, or a neighbour of one."""
        return max(2 ** self.one_of(*range(most.bit_length())) + self.one_of(-1, 0, 1), 1)

    def normal(self, *shape):
        return self.rng.standard_normal(shape).astype(jnp.dtype(self.dtype))

    def weight(self, format, *shape):
        """A weight, and its values."""
        dense = (self.normal(*shape) / math.sqrt(shape[-1])).astype(jnp.dtype(self.dtype))
        if format is None:
            return dense, dense
        weight = jax.jit(quantized, static_argnums=(1, 2))(dense, format, 32)
        return weight, jax.jit(type(weight).dequantize)(weight)

    def assert_close(self, actual, expected, dtype=None, axis=-1):
        assert (actual.shape, actual.dtype) == (expected.shape, dtype or self.dtype)
        references.assert_close(actual, expected, BAR[self.dtype], axis)


# Each case gives a call, its arrays, and a check of its result.


def route(draw):
    logits = draw.normal(*draw.batch, draw.size(256))
    options = {"k": min(draw.size(8), logits.shape[-1]), "score": draw.one_of("softmax", "sigmoid")}

    def check(routing):
        indices, weights = references.route(logits, **options)
        np.testing.assert_array_equal(routing.indices, indices.astype(np.int32), strict=True)
        np.testing.assert_allclose(routing.weights, np.float32(weights), rtol=1e-5, strict=True)

    return functools.partial(ops.route, **options), [logits], check


def sample(draw):
    logits, uniform = draw.normal(*draw.batch, draw.size(2048)), draw.rng.random(draw.batch, "f")
    cuts = {"top_k": draw.one_of(0, draw.size(64)), "top_p": draw.one_of(0.7, 1)}

    def call(logits, uniform, backend):
        return ops.sample(logits, uniform=uniform, backend=backend, **cuts)

    def check(tokens):
        assert (tokens.shape, tokens.dtype) == (draw.batch, "int32")
        for row, token in np.ndenumerate(tokens):
            assert token in references.allowed_tokens(logits[row], uniform[row], **cuts)

    return call, [logits, uniform], check


def sample_sorted(draw):
    values = -np.sort(draw.normal(*draw.batch, draw.size(256)).astype("f"))
    indices, uniform = draw.rng.integers(10**6, size=values.shape), draw.rng.random(draw.batch, "f")

    def check(tokens):
        assert (tokens.shape, tokens.dtype) == (draw.batch, "int32")
        for row, token in np.ndenumerate(tokens):
            assert token in indices[row][list(references.allowed_tokens(values[row], uniform[row]))]

    return ops.sample_sorted, [values.astype(jnp.dtype(draw.dtype)), indices, uniform], check


def gated_delta(draw, step=False):
    key_heads, order = draw.one_of(1, 2), draw.one_of("grouped", "tiled")
    rows, length = math.prod(draw.batch), 1 if step else draw.size(64)
    sizes = key_heads * draw.one_of(1, 2, 3), draw.size(128), draw.size(128)
    q, k, v, g, beta = references.delta_inputs(draw.rng, rows, length, key_heads, *sizes)
    flat = *(x.astype(jnp.dtype(draw.dtype)) for x in (q, k, v)), g, beta
    start = draw.rng.standard_normal((rows, *sizes), "f")

    def shaped(*per_token, state):
        arrays = *(x[:, 0] if step else x for x in per_token), state
        return [x.reshape(*draw.batch, *x.shape[1:]) for x in arrays]

    def call(*arrays, backend):
        if step:
            return ops.gated_delta_step(*arrays, head_order=order, backend=backend)
        return ops.gated_delta(
            *arrays[:5], initial_state=arrays[5], head_order=order, backend=backend
        )

    def check(results):
        out, state, _, _ = references.gated_delta(*flat, start, head_order=order, keep_every=999)
        out, state = shaped(out, state=state)
        draw.assert_close(results[0], out)
        draw.assert_close(results[1], state, "float32", axis=(-2, -1))

    return call, shaped(*flat, state=start), check


def gated_delta_step(draw):
    return gated_delta(draw, step=True)


def linear(draw):
    x = draw.normal(*draw.batch, 32 * draw.size(16))
    format = draw.one_of("q8_0", "affine4", "affine8")
    weight, values = draw.weight(format, draw.size(256) + 7, x.shape[-1])
    return ops.linear, [x, weight], lambda out: draw.assert_close(out, f64(x) @ f64(values).T)


def experts(draw):
    format, count = draw.one_of(None, None, "q8_0", "affine4"), draw.size(16)
    width, inner = (32 * draw.size(2) if format else draw.size(64) + 7 for _ in range(2))
    x, logits = draw.normal(*draw.batch, width), draw.normal(*draw.batch, count)
    routing = references.route(logits, min(draw.size(4), count))
    gate_up, down = (
        draw.weight(format, count, 2 * inner, width),
        draw.weight(format, count, width, inner),
    )

    def check(out):
        draw.assert_close(out, references.experts(x, *routing, gate_up[1], down[1]))

    return (
        functools.partial(ops.experts, activation=swiglu),
        [x, routing, gate_up[0], down[0]],
        check,
    )


OPS = [route, sample, sample_sorted, gated_delta, gated_delta_step, linear, experts]


def case(op, seed, **options):
    return op(Draw([OPS.index(op), seed], **options))


def assert_correct(backend, call, arrays, check):
    with kernels_runnable(backend):
        check(jax.device_get(jax.jit(functools.partial(call, backend=backend))(*arrays)))


def seeds(backend, quick, count):
    """Each backend has seeds of its own."""
    first = 100 * ["xla", "gpu", "tpu"].index(backend)
    return [
        pytest.param(backend, first + n, marks=() if n < quick else pytest.mark.exhaustive)
        for n in range(count)
    ]


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("backend_name", "seed"), [*seeds("xla", 1, 5), *seeds("gpu", 0, 1), *seeds("tpu", 0, 1)]
)
def test_any_shape_matches_float64(op, backend_name, seed):
    assert_correct(backend_name, *case(op, seed))


@pytest.mark.parametrize("op", OPS)
def test_an_empty_batch_gives_empty_results(op):
    assert_correct("auto", *case(op, 0, empty=True))


@pytest.mark.exhaustive
@pytest.mark.parametrize("op", OPS)
def test_ops_run_with_jit_disabled(op):
    call, arrays, check = case(op, 0)
    with jax.disable_jit():
        check(jax.device_get(call(*arrays, backend="auto")))
