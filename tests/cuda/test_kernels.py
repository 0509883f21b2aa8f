"""The GPU kernels pass the real compiler, and its machine code is what they rely on."""

import functools
import itertools
import re

import jax
import pytest

import gatework as gw
from gatework import ops
from gatework.formats.stored import store
from gatework.generation.programs import logits_of
from gatework.layers.calls import COMPILER_OPTIONS
from gatework.ops.attention import attention
from gatework.ops.fusion import fused
from gatework.ops.prepare_delta import prepare_delta
from gatework.pallas_kernels.gpu.attention_gradients import gradients
from gatework.workloads import WORKLOADS
from tests.compiling import placed
from tests.cuda.conftest import h100
from tests.ops.test_backends import spec
from tests.ops.test_delta_gradients import whole
from tests.tpu.test_kernels import CASES as TPU_CASES
from tests.tpu.test_kernels import attend, linear

pytestmark = pytest.mark.cuda_compiler

QUERIES, POOL = spec(128, 1, 16, 256, dtype="bfloat16"), spec(512, 64, 4, 256, dtype="bfloat16")
FP8 = jax.eval_shape(lambda x: store(x, "float8_e4m3fn"), spec(128, 256, 4, 256, dtype="bfloat16"))


def attention_gradients(size):
    def call(*arrays, backend):
        return gradients(*arrays, scale=0.1, window=None)

    q, k = (spec(1, 512, heads, size, dtype="bfloat16") for heads in (8, 2))
    return call, [q, k, k, q, spec(1, 8, 512), q], {}


def after_a_long_formula(xs, weight, backend):
    return fused(backend, lambda: ops.linear(sum(xs) / xs[0].sum(), weight, backend=backend))


def before_a_large_product(x, small, large, backend):
    def step():
        return ops.linear(ops.linear(x, small, backend=backend), large, backend=backend)

    return fused(backend, step)


def workload(name):
    return WORKLOADS[name].call, jax.eval_shape(WORKLOADS[name].arrays), {}


OF_WORKLOADS = (
    *("gated_delta_step, with a journal", "gated_delta_step, a whole layer", "attention_inputs"),
    *("linear, in a fused step", "linear, fp8 inputs", "linear, fp8 inputs from a norm"),
)
SPILLED = {"delta 4x4096": 48, "attention gradients of 256": 64}  # bytes
CASES = {name: case for name, case in TPU_CASES.items() if "attention" not in name} | {
    **{f"linear {format} 1": linear(format, 1) for format in ("affine3", "q4_k", "q6_k", "nvfp4")},
    "linear q4_k 16": linear("q4_k", 16),
    "linear affine3 2048": linear("affine3", 2048),
    "linear fp8 2048": linear("fp8", 2048),
    **{name: workload(name) for name in OF_WORKLOADS},
    "formula": (
        after_a_long_formula,
        [[spec(1, 2048)] * 6, linear("q8_0", 1, 2048, 256)[1][1]],
        {},
    ),
    "prefetch": (before_a_large_product, [spec(1, 64), spec(2, 64), spec(2**20, 2)], {}),
    "attention gradients": attention_gradients(128),
    "attention gradients of 256": attention_gradients(256),
    "attention in splits": attend(1, 1, 32768, 16, 4, 256),
    "attention of a batch": attend(128, 1, 1024, 32, 8, 64),
    "attention largest": attend(1, 16, 4096, 16, 2, 512, 1024),
    "attention in fp8": (attention, [QUERIES, FP8, FP8, spec(128, dtype="int32")], {"scale": 0.1}),
    "attention over pages": (
        attention,
        [QUERIES, POOL, POOL, spec(128, dtype="int32"), spec(128, 64, dtype="int32")],
        {"scale": 0.1},
    ),
}


@pytest.fixture
def compile_kernels(tmp_path, monkeypatch):
    """Gives the assembler's report and the machine code. A process compiles a kernel only once."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))

    def compile_kernels(op, arrays, options):
        call = jax.jit(functools.partial(op, backend="gpu", **options))
        call.lower(*placed(arrays, h100())).compile(COMPILER_OPTIONS)
        return ("".join(p.read_text() for p in tmp_path.glob(g)) for g in ("*.ptxas", "*.sass*"))

    return compile_kernels


@pytest.mark.parametrize("name", CASES)
def test_compiles(compile_kernels, tmp_path, name):
    report, _ = compile_kernels(*CASES[name])
    assert "sm_90a" in report
    # The assembler warns when it serialises tensor-core work, or ignores a register budget.
    assert not re.search(r"C75\d\d", report)
    if not name.endswith(("odd", "largest")):
        spilled = max(map(int, re.findall(r"(\d+) bytes spill", report)))
        assert spilled <= (
            16 if name.startswith(("sample top_p", "sample_sorted")) else SPILLED.get(name, 0)
        )
    if name == "sample top_p 1":
        assert_finished_reading_on_arrival(*(path.read_text() for path in tmp_path.glob("*.ptx")))


def assert_finished_reading_on_arrival(ptx):
    """One thread arrives at the cluster for all four warps, and a block that it frees may exit."""
    steps = re.findall(r"mbarrier\.arrive|\bbar(?:rier)?\.sync|\bld\.(?!param)", ptx)
    before = [first for first, then in itertools.pairwise(steps) if then == "mbarrier.arrive"]
    assert before and all(step.endswith("sync") for step in before)


def delta_gradient(batch, length, key_heads, heads, key_size, value_size):
    def pulled_back(arrays, cotangents, backend):
        return jax.vjp(functools.partial(whole, backend=backend), *arrays)[1](cotangents)

    keys = spec(1, length, key_heads, key_size, dtype="bfloat16")
    gates, state = spec(batch, length, heads), spec(batch, heads, key_size, value_size)
    values = spec(batch, length, heads, value_size, dtype="bfloat16")
    return pulled_back, ((keys, keys, values, gates, gates, state), (values, state)), {}


@pytest.mark.parametrize("sizes", [(2, 5, 1, 2, 16, 24), (1, 8192, 16, 32, 128, 128)])
def test_the_gradient_of_the_delta_rule_compiles(compile_kernels, sizes):
    assert "delta_gradients_kernel" in next(compile_kernels(*delta_gradient(*sizes)))


def test_a_decoding_delta_layer_is_two_kernels_that_write_in_place():
    def step(history, state, projected, *weights):
        inputs, history = prepare_delta(projected, history, *weights, keys=(16, 128))
        return history, *ops.gated_delta_step(*(x[:, 0] for x in inputs), state)

    history, taps = spec(1, 3, 8192, dtype="bfloat16"), spec(8192, 1, 4, dtype="bfloat16")
    arrays = spec(1, 32, 128, 128), spec(1, 1, 12352, dtype="bfloat16"), taps, spec(32), spec(32)
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(*placed((history, *arrays), h100()))
    code = lowered.compile(COMPILER_OPTIONS).as_text()
    assert code.count('custom_call_target="mosaic') == 2
    assert not re.search(r"kind=k(Loop|Input)| copy\(", code)


def test_a_token_takes_a_hybrid_model_no_kernel_of_xla_but_a_merge():
    config = gw.models.PRESETS["qwen3.5-9b"] | {"num_hidden_layers": 4, "vocab_size": 4096}
    model = jax.eval_shape(lambda: gw.from_config(config, dtype="bfloat16"))
    cache = jax.eval_shape(lambda model: model.init_cache(1, 1024), model)

    def step(model, cache, token):
        return logits_of(model, cache, token, None)

    arrays = placed((model, cache, spec(1, 1, dtype="int32")), h100())
    code = jax.jit(step, donate_argnums=1).lower(*arrays).compile(COMPILER_OPTIONS).as_text()
    code = code[code.index("\nENTRY") :]
    assert code.count('custom_call_target="mosaic') == 4 * 4 + 3 + 2 + 1
    assert len(re.findall(r" fusion\(.*layers\.\d", code)) == 1
    assert not re.search(r"= (f32|bf16)\S* copy\(", code)


def test_no_kernel_is_given_a_slice_in_place():
    def shifted(logits, out):
        return jax.lax.dynamic_update_slice(out, ops.route(logits[1:], 4)[1], (1, 0))

    arrays = placed((spec(65, 32), spec(65, 4)), h100())
    code = jax.jit(shifted, donate_argnums=1).lower(*arrays).compile().as_text()
    assert "mosaic" in code[code.index("ENTRY") :]


def test_no_kernel_updates_a_slice_in_place():
    def both(history, state, projected, *weights):
        inputs, history = prepare_delta(projected, history[:, 4:], *weights, keys=(16, 128))
        return history, *ops.gated_delta_step(*(x[:, 0] for x in inputs), state[1:])

    history, taps = spec(1, 7, 8192, dtype="bfloat16"), spec(8192, 1, 4, dtype="bfloat16")
    arrays = spec(2, 32, 128, 128), spec(1, 1, 12352, dtype="bfloat16"), taps, spec(32), spec(32)
    code = jax.jit(both).lower(*placed((history, *arrays), h100())).compile().as_text()
    assert code[code.index("ENTRY") :].count('custom_call_target="mosaic') == 2


def test_the_delta_step_updates_a_donated_state_in_place():
    op, arrays, _ = CASES["step 64"]
    program = jax.jit(op, donate_argnums=5).lower(*placed(arrays, h100())).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**20 and "mosaic" in program.as_text()


@pytest.mark.parametrize(
    ("format", "dtype", "fused", "separate"),
    [
        ("affine4", "bfloat16", "HFMA2", "HMUL2"),
        ("affine4", "float16", "HFMA2", "HMUL2"),
        ("q8_0", "float16", "FFMA", "FADD"),
    ],
)
def test_dequantizing_rounds_once(compile_kernels, format, dtype, fused, separate):
    op, (x, weight), options = linear(format, 8, 1024, 256, dtype)
    if format != "q8_0":
        weight = jax.tree.map(lambda a: a if a.dtype == "uint16" else a.update(dtype=dtype), weight)
    _, code = compile_kernels(op, (x, weight), options)
    assert fused in code and separate not in code
