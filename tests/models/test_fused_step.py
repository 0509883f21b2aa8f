"""On a GPU, one token's step is fused and a large batch keeps journals. Results stay right."""

import jax
import numpy as np
import pytest

import gatework as gw
from gatework.generation import programs
from gatework.layers import calls
from gatework.ops import backends, fusion
from tests import references
from tests.conftest import ON_GPU, kernels_runnable, on_gpu
from tests.ops.test_fusion import outside_kernels

TINY = [name for name in gw.models.PRESETS if name.startswith("tiny-")]
HEADS = {"linear_key_head_dim": 32, "linear_value_head_dim": 64}

pytestmark = pytest.mark.exhaustive


def two_steps(model, **options):
    cache = model.init_cache(1, 16)
    for token in 5, 7:
        logits, cache = model.extend([[token]], cache, **options)
    return logits


def widened(preset, **options):
    return gw.from_config(gw.models.PRESETS[preset] | {"hidden_size": 128}, **options)


@pytest.mark.parametrize("preset", TINY if ON_GPU else ["tiny-qwen3.5-moe", "tiny-gemma4"])
def test_a_fused_step_agrees_with_plain_jax(preset):
    model = widened(preset, dtype="float32", quantize="q8_0")
    with kernels_runnable():
        found = two_steps(gw.replace(model, backend="gpu"))
    references.assert_close(found, two_steps(gw.replace(model, backend="xla")), 1e-5)


WIDE_HEADS = {
    "tiny-qwen3.5": {"head_dim": 256} | dict.fromkeys(HEADS, 128),
    "tiny-gemma4": {"head_dim": 64, "global_head_dim": 128, "sliding_window": 3},
    "tiny-llama": {"head_dim": 64},
}


def with_wide_heads(preset, **options):
    return gw.from_config(gw.models.PRESETS[preset] | WIDE_HEADS[preset], **options)


def mixer_kernels(model, **options):
    def step(model):
        return model.extend(np.int32([[5]]), model.init_cache(1, 16), check=False, **options)

    counts = outside_kernels(step, model)
    return counts["delta_layer_kernel"], counts["attention_inputs_kernel"]


@pytest.mark.parametrize("preset", WIDE_HEADS)
@pytest.mark.parametrize("batch", [1, 3] if ON_GPU else [1])
def test_the_kernels_of_a_whole_mixer_agree_with_plain_jax(preset, batch):
    """The rows have their own lengths, and Gemma's ring wraps."""
    model = with_wide_heads(preset, dtype="float32", backend="xla")
    tokens = np.random.default_rng(0).integers(256, size=(batch, 7))
    mask = np.arange(5) < np.array([5, 1, 4])[:batch, None]
    cache = model.extend(tokens[:, :5], model.init_cache(batch, 16), mask=mask)[1]

    def steps(model):
        after = model.extend(tokens[:, 5:6], cache)[1]
        return jax.tree.leaves(model.extend(tokens[:, 6:], after))

    with kernels_runnable():
        found = steps(fast := gw.replace(model, backend="gpu"))
        assert mixer_kernels(fast)[1]
    for actual, expected in zip(found, steps(model), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, (1, 1)),
        ({"sites": {"layers.0.mixer.decay": "bfloat16"}}, (0, 1)),
        ({"sites": {"layers.*.mixer.keys": "mxfp4"}}, (0, 0)),
        ({"state": "bfloat16"}, (0, 1)),
        ({"kv_cache": "float8_e4m3fn"}, (1, 0)),
        ({"patch": {"layers.0.mixer.heads": lambda x: -x}}, (0, 1)),
        ({"patch": {"layers.1.mixer.queries": lambda x: -x}}, (1, 0)),
    ],
)
@pytest.mark.skipif(ON_GPU and bool(backends.why_not_hopper()), reason="needs a Hopper GPU")
def test_only_a_layer_with_a_site_inside_gives_up_its_kernel(change, expected):
    policy = gw.Precision(**{name: x for name, x in change.items() if name != "patch"})
    model = jax.eval_shape(lambda: with_wide_heads("tiny-qwen3.5", backend="xla", precision=policy))
    assert mixer_kernels(gw.replace(model, backend="gpu"), patch=change.get("patch")) == expected


def test_a_policy_and_a_patch_act_on_a_fused_step():
    policy = gw.Precision(sites={"layers.0.mixer": "bfloat16", "layers.1.ffn.down.input": "mxfp4"})
    model = widened("tiny-llama", dtype="float32", quantize="q8_0", precision=policy)
    patch, plain = (
        {"layers.0.residual": lambda x: x * 0.5 + x.max()},
        gw.replace(model, backend="xla"),
    )
    with kernels_runnable():
        found = two_steps(gw.replace(model, backend="gpu"), patch=patch)
    references.assert_close(found, two_steps(plain, patch=patch), 1e-5)
    assert references.relative_error(found, two_steps(plain)) > 0.1


@pytest.mark.skipif(bool(backends.why_not_hopper()), reason="needs a Hopper GPU")
@pytest.mark.parametrize("shape", [(1, 5), (3, 1), (2, 4)])
def test_a_step_of_a_few_tokens_agrees_with_plain_jax(shape):
    sizes = {"hidden_size": 320, "intermediate_size": 2100, "vocab_size": 4203}
    model = gw.from_config(gw.models.PRESETS["tiny-llama"] | sizes, dtype="bfloat16")
    tokens = np.random.default_rng(0).integers(4203, size=shape, dtype=np.int32)

    def step(model):
        return model.extend(tokens, model.init_cache(len(tokens), 16), check=False)[0]

    assert [call.backend for call in gw.explain(step, model)].count("gpu") >= 3
    references.assert_close(found := step(model), step(gw.replace(model, backend="xla")), 1e-2)
    np.testing.assert_array_equal(found, step(model))


def test_no_norm_of_the_stream_is_left_to_xla(monkeypatch):
    monkeypatch.setattr("gatework.ops.backends.why_not_hopper", lambda: None)
    model = jax.eval_shape(
        lambda: widened("tiny-llama", dtype="bfloat16", backend="gpu", quantize="q8_0")
    )
    cache = jax.eval_shape(lambda model: model.init_cache(1, 16), model)

    def step(model, cache):
        return model.extend(np.int32([[5]]), cache, check=False)

    counts = outside_kernels(step, model, cache)
    assert (counts["row_product_kernel"], counts["rsqrt"], counts["logistic"]) == (9, 0, 0)
    assert [call.backend for call in gw.explain(step, model, cache) if call.op == "linear"] == [
        "gpu"
    ] * 9


@on_gpu
@pytest.mark.parametrize(
    ("preset", "quantize"),
    [
        ("qwen3.5-9b", None),
        ("qwen3.5-35b-a3b", "q8_0"),
        ("gemma-4-26b-a4b", None),
        ("lfm2-8b-a1b", "affine4"),
    ],
)
def test_a_fused_preset_is_as_close_to_float32(monkeypatch, preset, quantize):
    depth = {"num_hidden_layers": 2 if "gemma" in preset else 4, "vocab_size": 4096}
    model = gw.from_config(gw.models.PRESETS[preset] | depth, dtype="bfloat16", quantize=quantize)

    def first_steps(model):
        cache = model.init_cache(1, 16)
        return np.concatenate([model.extend([[token]], cache)[0][0] for token in range(33)])

    exact, found = (
        first_steps(gw.replace(model, dtype="float32", backend="xla")),
        first_steps(model),
    )
    monkeypatch.setattr(calls, "fuses", lambda _: False)
    jax.clear_caches()
    # The median, since a near tie in a router can send any one token another way.
    errors = [np.median(np.linalg.norm(x - exact, axis=1)) for x in (found, first_steps(model))]
    jax.clear_caches()
    assert 0 < errors[0] < 1.5 * errors[1]
    # Unfused, a random mixture is about 7% off. Far more would make the comparison empty.
    assert errors[1] < 0.1 * np.linalg.norm(exact[0])


def test_journals_change_no_token_as_rows_come_and_go(monkeypatch):
    model = gw.from_config(gw.models.PRESETS["tiny-qwen3.5"] | HEADS, dtype="float32")
    rng = np.random.default_rng(0)
    prompts = [rng.integers(256, size=length) for length in rng.integers(1, 30, 40)]
    options = {"max_new_tokens": rng.integers(1, 25, 40), "eos": (), "batch_size": 16}
    monkeypatch.setattr(programs, "on_a_gpu", lambda _: True)
    assert programs.start(model, 16, 8, None, True).layers[0].journal
    results = gw.generate(model, None, prompts, logprobs=0, **options)
    tokens = np.zeros((40, 60), np.int32)
    for row, prompt, result in zip(tokens, prompts, results, strict=True):
        row[: len(prompt) + len(result.tokens)] = [*prompt, *result.tokens]
    for row, prompt, result in zip(gw.log_probs(model, tokens), prompts, results, strict=True):
        expected = np.asarray(row)[len(prompt) - 1 :][: len(result.tokens)]
        np.testing.assert_allclose(result.logprobs, expected, atol=1e-4)


@pytest.mark.parametrize("preset", TINY if ON_GPU else ["tiny-qwen3.5"])
def test_a_prefill_with_fp8_inputs_is_fused(monkeypatch, preset):
    if ON_GPU and (reason := backends.why_not_hopper()):
        pytest.skip(reason)
    config = gw.models.PRESETS[preset] | {"hidden_size": 128, "intermediate_size": 128}
    model = gw.from_config(config, dtype="bfloat16", quantize={"layers.*": "fp8"})
    tokens = np.random.default_rng(0).integers(model.vocabulary, size=(4, 64))
    exact = np.asarray(gw.replace(model, dtype="float32", backend="xla")(tokens))
    policy = gw.Precision(sites={"layers.*.input": gw.formats.Scaled("float8_e4m3fn")})
    model = gw.replace(model, precision=policy, backend="gpu")

    def prefill(model):
        return model.extend(tokens, model.init_cache(4, 64), check=False)[0]

    # One other bit in bfloat16 can move an input by a whole step of fp8, so the two differ by
    # about as much as fp8 costs. What must hold is that it costs no more.
    errors, norms = [], []
    for fuses in True, False:
        monkeypatch.setattr(fusion, "fuses", lambda _, fuses=fuses: fuses)
        jax.clear_caches()
        with kernels_runnable():
            errors.append(np.median(np.linalg.norm(prefill(model) - exact, axis=-1)))
            norms.append(outside_kernels(prefill, model)["rsqrt"])
    jax.clear_caches()
    assert norms[0] < norms[1]
    assert errors[0] < 1.2 * errors[1] < 0.3 * np.linalg.norm(exact[0, 0])
