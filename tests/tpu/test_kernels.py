"""Each kernel passes the real compiler, at the sizes of published models and at awkward ones."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gatework import graphs, ops
from gatework.formats.schemes import quantize_array, scheme
from gatework.ops.attention import attention
from tests.compiling import placed
from tests.ops.test_backends import delta, spec
from tests.tpu.conftest import devices_of, kernel_count, one_chip

pytestmark = pytest.mark.tpu_compiler


def weight(format, *shape):
    dense = spec(*shape, dtype="bfloat16")
    if format in ("bfloat16", "float32"):
        return spec(*shape, dtype=format)
    return jax.eval_shape(lambda w: quantize_array(w, scheme(format, None)), dense)


def linear(format, rows, inputs=4096, outputs=12288, dtype="bfloat16"):
    return ops.linear, [spec(rows, inputs, dtype=dtype), weight(format, outputs, inputs)], {}


def experts(format, tokens, count=256, hidden=2048, inner=512, dtype="bfloat16"):
    routing = ops.Routing(spec(tokens, 8, dtype="int32"), spec(tokens, 8))
    weights = weight(format, count, 2 * inner, hidden), weight(format, count, hidden, inner)
    arrays = spec(tokens, hidden, dtype=dtype), routing, *weights
    return ops.experts, arrays, {"activation": graphs.swiglu}


def attend(batch, length, keys, heads, key_heads, size, window=None, dtype="bfloat16"):
    q = spec(batch, length, heads, size, dtype=dtype)
    k = spec(batch, keys, key_heads, size, dtype=dtype)
    return attention, [q, k, k, spec(batch, dtype="int32")], {"scale": 0.1, "window": window}


def sample(rows, vocabulary=248320, dtype="float32", **cuts):
    return ops.sample, [spec(rows, vocabulary, dtype=dtype)], {"uniform": 0.5, **cuts}


def route(tokens, count=256, k=8, dtype="float32", score="sigmoid", table="bias"):
    options = {"k": k, "score": score, table: [1.0] * count}
    return ops.route, [spec(tokens, count, dtype=dtype)], options


def step(batch):
    return ops.gated_delta_step, [*delta(batch), spec(batch, 32, 128, 128)], {}


CASES = {
    "route 1": route(1),
    "route 8192": route(8192),
    "route odd": route(5, 33, 3, "float16", "softmax", "expert_scale"),
    "route largest": route(200, 512, 16, "bfloat16", "softmax"),
    "sample top_k 1": sample(1, top_k=50, top_p=0.9),
    "sample top_k 64": sample(64, top_k=50, top_p=0.9),
    "sample top_p 1": sample(1, top_p=0.9),
    "sample top_p 64": sample(64, top_p=0.9),
    "sample largest": sample(3, 262144, "bfloat16", top_k=5, top_p=0.9),
    "sample_sorted": (ops.sample_sorted, [spec(11, 50), spec(11, 50, dtype="int32"), spec(11)], {}),
    "delta 1x8192": (ops.gated_delta, delta(1, 8192), {}),
    "delta 4x4096": (ops.gated_delta, delta(4, 4096), {}),
    "delta odd": (ops.gated_delta, delta(2, 99, dtype="float16", key_size=21), {"chunk_size": 5}),
    "delta largest": (
        ops.gated_delta_chunks,
        delta(1, 300, dtype="float32", key_size=256),
        {"chunk_size": 128},
    ),
    "step 1": step(1),
    "step 64": step(64),
    **{
        f"linear {format} {rows}": linear(format, rows)
        for format in ("q8_0", "affine4")
        for rows in (1, 16, 2048)
    },
    "linear odd": linear("q8_0", 50, 544, 96, "float16"),
    "linear largest": linear("affine8", 600, 32768, 1000, "float32"),
    **{
        f"experts {format} {8 * tokens}": experts(format, tokens)
        for format in ("bfloat16", "affine4")
        for tokens in (1, 64, 8192)
    },
    "experts gemma": experts("q8_0", 512, 128, 2816, 704),
    "experts odd": experts("float32", 3, 9, 24, 10, "float32"),
    "attention prefill": attend(1, 8192, 8192, 16, 4, 256),
    "attention decode": attend(4, 1, 8192, 32, 8, 64),
    "attention window": attend(1, 4096, 5120, 16, 8, 256, 1024),
    "attention largest": attend(1, 512, 32768, 16, 2, 512),
    "attention odd": attend(2, 37, 77, 6, 2, 24, 40, "float32"),
}


def compiled(chip, function, *arrays):
    arrays = placed(arrays, one_chip(chip))
    return jax.jit(function).lower(*arrays).compile()


def call_of(name):
    op, arrays, options = CASES[name]
    return functools.partial(op, backend="tpu", **options), arrays


@pytest.mark.parametrize("name", CASES)
def test_compiles(name, chip):
    call, arrays = call_of(name)
    assert kernel_count(compiled(chip, call, *arrays)) == (2 if "experts" in name else 1)


@pytest.mark.parametrize("name", [name for name in CASES if name.endswith((" 1", " 8"))])
def test_decoding_copies_no_weight(name):
    call, arrays = call_of(name)
    memory = compiled("v6e", call, *arrays).memory_analysis()
    assert memory.temp_size_in_bytes < max(memory.argument_size_in_bytes / 100, 2**20)


@pytest.mark.parametrize("name", [name for name in CASES if "odd" in name] + ["sample_sorted"])
def test_compiles_under_every_transform_at_once(name):
    """grad of vmap, inside shard_map with its checks, in 64-bit mode."""
    call, arrays = call_of(name)
    mesh, rows = Mesh(devices_of("v6e"), ("data",)), PartitionSpec("data")

    def loss(first, *rest):
        results = jax.vmap(lambda first: call(first, *rest))(first)
        return sum(jnp.sum(x.astype(jnp.float32) ** 2) for x in jax.tree.leaves(results))

    @jax.shard_map(mesh=mesh, in_specs=(rows, PartitionSpec()), out_specs=rows)
    def program(first, rest):
        value, gradient = jax.value_and_grad(loss)(first, *rest)
        return value * gradient

    first = placed(spec(8, *arrays[0].shape, dtype=arrays[0].dtype), NamedSharding(mesh, rows))
    rest = placed(arrays[1:], NamedSharding(mesh, PartitionSpec()))
    with jax.enable_x64():
        assert kernel_count(jax.jit(program).lower(first, rest).compile())
