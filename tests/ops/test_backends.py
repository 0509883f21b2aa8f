import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from gatework import graphs, ops
from gatework.formats.schemes import quantize_array, scheme
from gatework.ops.attention import attention
from gatework.ops.explain import explain
from gatework.pallas_kernels.gpu.hardware import shared_bytes
from tests import references
from tests.conftest import ON_GPU, ON_TPU, in_all_versions, kernels_runnable
from tests.ops import combination


def spec(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def delta(*leading, dtype="bfloat16", key_size=128):
    keys, gates = spec(*leading, 16, key_size, dtype=dtype), spec(*leading, 32)
    return keys, keys, spec(*leading, 32, 128, dtype=dtype), gates, gates


def packed(format, *shape):
    dense = spec(*shape, dtype="bfloat16")
    return jax.eval_shape(lambda weight: quantize_array(weight, scheme(format)), dense)


EXPERTS = [
    spec(900, 2048, dtype="bfloat16"),
    (spec(900, 8, dtype="int32"), spec(900, 8)),
    spec(64, 1024, 2048, dtype="bfloat16"),
    packed("affine4", 64, 2048, 512),
]


@pytest.mark.parametrize(
    ("op", "arrays", "options"),
    [
        in_all_versions(
            ops.route, [spec(8192, 256)], {"k": 8, "score": "sigmoid", "bias": np.zeros(256)}
        ),
        combination(
            ops.route, [spec(1, 33, dtype="bfloat16")], {"k": 3, "expert_scale": np.ones(33)}
        ),
        combination(ops.sample, [spec(64, 248320)], {"uniform": 0.5, "top_k": 50, "top_p": 0.9}),
        combination(ops.sample, [spec(1, 49155, dtype="bfloat16")], {"uniform": 0.5}),
        in_all_versions(
            ops.sample_sorted, [spec(3, 50), spec(3, 50, dtype="int32"), spec(3)], {"top_p": 0.9}
        ),
        in_all_versions(ops.gated_delta, delta(1, 8192), {}),
        combination(ops.gated_delta, delta(4, 4096), {}),
        combination(ops.gated_delta, delta(2, 99, dtype="float32", key_size=21), {}),
        combination(ops.gated_delta_chunks, delta(1, 100, dtype="float16", key_size=24), {}),
        combination(ops.gated_delta_chunks, delta(1, 100), {"chunk_size": 16}),
        in_all_versions(ops.gated_delta_step, [*delta(64), spec(64, 32, 128, 128)], {}),
        in_all_versions(
            ops.linear, [spec(1, 4096, dtype="bfloat16"), packed("q8_0", 12288, 4096)], {}
        ),
        combination(ops.linear, [spec(1, 2048, dtype="bfloat16"), packed("q8_0", 1, 2048)], {}),
        combination(ops.linear, [spec(3, 192), packed("affine4", 77, 192)], {}),
        in_all_versions(ops.experts, EXPERTS, {"activation": graphs.swiglu}),
    ],
)
def test_kernels_lower_for_cuda(op, arrays, options):
    traced = jax.jit(functools.partial(op, backend="gpu", **options)).trace(*arrays)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


QUERIES, KEYS = (spec(1, length, 4, 128, dtype="bfloat16") for length in (1, 4096))


@pytest.mark.versions
@pytest.mark.exhaustive
def test_attention_lowers_for_cuda():
    arrays = QUERIES, KEYS, KEYS, spec(1, dtype="int32")
    test_kernels_lower_for_cuda(attention, arrays, {"scale": 0.1})


@pytest.mark.versions
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("op", "arrays", "options"),
    [
        (ops.route, [spec(8, 256)], {"k": 8}),
        (ops.sample, [spec(1, 4096)], {"uniform": 0.5, "top_p": 0.9}),
        (ops.gated_delta, delta(1, 128), {}),
        (ops.gated_delta_step, [*delta(1), spec(1, 32, 128, 128)], {}),
        (ops.experts, EXPERTS, {"activation": graphs.swiglu}),
        (attention, [QUERIES, KEYS, KEYS, spec(1, dtype="int32")], {"scale": 0.1}),
    ],
)
def test_kernels_lower_for_a_tpu(op, arrays, options):
    traced = jax.jit(functools.partial(op, backend="tpu", **options)).trace(*arrays)
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.versions
@pytest.mark.skipif(shared_bytes() < 177 * 1024, reason="it has no room on this card")
def test_the_gradient_of_the_delta_rule_lowers_to_its_own_kernel():
    def pulled_back(*arrays, backend):
        results, pullback = jax.vjp(functools.partial(ops.gated_delta, backend=backend), *arrays)
        return pullback(results)

    mesh, rows = jax.make_mesh((1,), ("data",)), PartitionSpec("data")
    own_rows = functools.partial(pulled_back, backend="gpu")
    program = jax.shard_map(own_rows, mesh=mesh, in_specs=rows, out_specs=rows)
    traced = jax.jit(program).trace(
        *(x.update(sharding=jax.NamedSharding(mesh, rows)) for x in delta(1, 200))
    )
    assert "delta_gradients_kernel" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.exhaustive
def test_kernels_lower_in_64_bit_mode():
    with jax.enable_x64():
        test_kernels_lower_for_cuda(ops.route, [spec(8, 32)], {"k": 2})
        test_kernels_lower_for_cuda(ops.sample, [spec(1, 512)], {"uniform": 0.5, "top_k": 1})
        test_kernels_lower_for_cuda(ops.gated_delta, delta(1, 64), {})
        test_kernels_lower_for_cuda(ops.experts, EXPERTS, {"activation": graphs.swiglu})


def test_explain_lists_each_call_with_its_reason():
    inner = jax.jit(lambda x: ops.route(x, 2, backend="xla"))

    def program(logits, k):
        return (
            inner(logits),
            inner(logits),
            ops.route(logits, k, backend="gpu"),
            ops.route(logits, k),
        )

    calls = explain(program, spec(4, 8), 2)
    assert [call.op for call in calls] == ["route"] * 4
    auto, reason = ("gpu", "GPU") if ON_GPU else ("tpu", "TPU") if ON_TPU else ("xla", "CPU")
    assert [call.backend for call in calls] == ["xla", "xla", "gpu", auto]
    assert reason in calls[3].reason
    assert "2      route  xla      requested" in repr(calls)


def test_auto_follows_arrays_placed_on_the_cpu():
    logits = jax.device_put(np.float32([1, 3, 2]), jax.devices("cpu")[0])
    assert ops.route(logits, 2).indices.tolist() == [1, 2]


@pytest.mark.parametrize("name", ["gpu", "tpu"])
def test_a_named_backend_never_falls_back(name):
    with pytest.raises(ValueError, match=f"backend='{name}': .* covers 512 experts"):
        ops.route(np.zeros(513), 1, backend=name)
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(ValueError, match="is a CPU"):
        ops.route(np.zeros(4), 1, backend=name)


@pytest.mark.exhaustive_if_interpreted
def test_ops_under_shard_map(backend):
    mesh, rows = jax.make_mesh((1,), ("data",)), PartitionSpec("data")
    arrays = references.delta_inputs(0, 2, 3, 1, 1, 8, 8)

    @jax.shard_map(mesh=mesh, in_specs=rows, out_specs=rows)
    def program(*arrays):
        out = ops.gated_delta(*arrays, backend=backend)[0][:, -1, 0]
        token = ops.sample(out, uniform=0.0, backend=backend)
        return ops.route(out, 1, backend=backend).indices[:, 0], token

    expected = references.gated_delta(*arrays)[0][:, -1, 0].argmax(axis=-1).tolist()
    results = jax.jit(program)(*jax.device_put(arrays, jax.NamedSharding(mesh, rows)))
    assert [result.tolist() for result in results] == [expected, expected]


@pytest.mark.skipif(ON_GPU, reason="the interpreter finds races")
@pytest.mark.versions
def test_the_suite_notices_a_race():
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def both_write(out_ref):
        out_ref[0] = jax.lax.axis_index("group")

    # JAX 0.12 raises by itself, where 0.11 only records the race.
    with pytest.raises(Exception, match=r"has a race|RACE DETECTED"), kernels_runnable():
        plgpu.kernel(
            both_write, out_type=spec(1, dtype=jnp.int32), num_threads=2, thread_name="group"
        )()


@pytest.mark.skipif(ON_TPU, reason="the interpreter finds races")
@pytest.mark.versions
def test_the_suite_notices_a_race_between_tpu_cores():
    from jax.experimental import pallas as pl

    from gatework.pallas_kernels.tpu.tiles import options

    def both_write(out_ref):
        out_ref[...] = jnp.full(out_ref.shape, pl.program_id(0))

    with pytest.raises(Exception, match=r"has a race|RACE DETECTED"), kernels_runnable("tpu"):
        pl.pallas_call(
            both_write,
            out_shape=spec(8, 128, dtype=jnp.int32),
            grid=(2,),
            out_specs=pl.BlockSpec((8, 128), lambda _: (0, 0)),
            compiler_params=options("parallel"),
        )()
