"""A draft changes no token."""

import jax
import numpy as np
import pytest

import gatework as gw
from gatework.generation import checking, programs
from gatework.generation import tokens as engine
from gatework.generation.drafts import looked_up
from gatework.ops import backends
from tests.checkpoints import assert_logits, model_of
from tests.conftest import on_gpu
from tests.models.conftest import drawn, tiny
from tests.models.test_scheduler import (
    assert_follows_the_forward_pass,
    small_shapes,  # noqa: F401 - a fixture
    uneven,
)
from tests.models.test_sharding import mesh_of

LIMITS = [23, 9, 0, 15, 42, 27, 1, 14, 26]
TWO_KINDS = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}


def blurred(model, noise=0.1):
    """A draft that is often right, and often wrong."""
    rng = np.random.default_rng(0)

    def blur(x):
        return jax.device_put((np.asarray(x) * rng.normal(1, noise, x.shape)).astype(x.dtype))

    return jax.tree.map(blur, model)


def assert_some_were_rejected(results):
    drafted = sum(result.drafted_tokens for result in results)
    accepted = sum(result.drafted_tokens * (result.accepted_share or 0) for result in results)
    assert 5 < accepted < drafted - 5


@pytest.mark.exhaustive
@pytest.mark.usefixtures("small_shapes")
@pytest.mark.parametrize("name", ["gemma4", "granitemoe", "lfm2", "qwen3_5"])
def test_every_kind_of_cache_goes_back_in_a_model_and_its_draft(name):
    model, prompts = model_of(name), uneven(60, (1, 30, 9, 60, 2, 60, 17, 8, 41))
    options = {"max_new_tokens": LIMITS, "eos": (), "logprobs": 0, "seed": 0}
    options["temperature"] = [0.0] * 4 + [1.0] * 5
    results = gw.generate(model, None, prompts, draft=blurred(model), **options)
    assert [len(result.tokens) for result in results] == LIMITS
    assert_follows_the_forward_pass(model, prompts, results, greedy=False)
    greedy = [*prompts[:4], *prompts[:4], prompts[0]], [*results[:4], *results[:4], results[0]]
    assert_follows_the_forward_pass(model, *greedy)
    assert_some_were_rejected(results)
    results = gw.generate(model, None, prompts, draft=model, **options)
    assert {result.accepted_share for result in results} == {1.0, None}


@on_gpu
@pytest.mark.parametrize("lengths", [(9,), (9, 30, 2)])
@pytest.mark.parametrize("size", [32, 128])
def test_a_draft_goes_back_in_heads_that_the_kernels_take(lengths, size):
    heads = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
    sizes = {"linear_key_head_dim": size, "linear_value_head_dim": size}
    model = gw.from_config(gw.models.PRESETS["tiny-qwen3.5"] | heads | sizes, dtype="float32")
    prompts, options = uneven(60, lengths), {"max_new_tokens": 50, "eos": (), "logprobs": 0}
    results = gw.generate(model, None, prompts, draft=blurred(model, 0.03), **options)
    assert_follows_the_forward_pass(model, prompts, results)
    assert_some_were_rejected(results)


@pytest.mark.parametrize(
    ("text", "drafts", "matched"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 7, 1, 2], [3, 4, 5], 2),
        ([1, 2, 3, 4, 1, 5, 6, 7, 1], [5, 6, 7], 1),
        ([9, 1, 2, 1], [2, 1, 2], 1),
        ([0, 0], [0, 0, 0], 1),
        ([1, 2, 0], None, 0),
        ([0], None, 0),
    ],
)
def test_lookup_takes_the_longest_match_and_then_the_latest(text, drafts, matched):
    found = jax.jit(looked_up, static_argnums=2)(np.pad(text, (0, 12 - len(text))), len(text), 3)
    assert found[1] == matched and drafts in (None, found[0].tolist())


def no_three_alike(tokens, length, logits):
    last, before = tokens[length - 1], tokens[length - 2]
    return logits.at[last].add(jax.numpy.where(last == before, -np.inf, 0.0))


@pytest.mark.exhaustive
@pytest.mark.usefixtures("small_shapes")
def test_steered_samples_and_their_scores_stay_as_they_are(model, tokenizer):
    options = {"max_new_tokens": LIMITS, "n": 2, "logprobs": 2, "temperature": 0.4, "seed": 0}
    options |= {"logit_bias": dict.fromkeys(b"abcde", 9.0), "processor": no_three_alike}
    options |= {"frequency_penalty": 0.3, "repetition_penalty": 1.1, "min_new_tokens": 7}
    options |= {"eos": ord("e"), "stop": "dab", "top_k": 20}

    def samples(**draft):
        return [*np.ravel(gw.generate(model, tokenizer, uneven(256), **options, **draft))]

    plain = samples()
    assert {"stop", "length"} == {result.finish_reason for result in plain}
    for results in samples(draft="lookup", draft_tokens=2), samples(draft=blurred(model)):
        assert results == plain
        assert_some_were_rejected(results)
        for result, own in zip(results, plain, strict=True):
            assert_logits(result.logprobs, own.logprobs)
            assert_logits(result.top_logprobs, own.top_logprobs)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("small_shapes")
@pytest.mark.filterwarnings("ignore:quantize. the group size")
def test_bursts_on_a_mesh_with_a_prompt_cache_and_a_draft_of_another_family(monkeypatch):
    monkeypatch.setattr(programs, "burst_length", lambda *_: 3)
    whole, mesh = gw.quantize(drawn(tiny("lfm2", **TWO_KINDS)), "q8_0"), mesh_of(data=2, model=2)
    draft = gw.replace(drawn(tiny("llama", num_hidden_layers=1), "bfloat16"), mesh=mesh)
    model, prompts = gw.replace(whole, mesh=mesh), uneven(256, (1, 30, 9, 50, 2))
    options = {"max_new_tokens": 14, "eos": (), "logprobs": 0, "cache": gw.PromptCache()}
    options["suppress_tokens"] = range(2, 256)  # or the two would never agree
    for _ in range(2):
        results = gw.generate(model, None, prompts, draft=draft, **options)
        assert_follows_the_forward_pass(whole, prompts, results, greedy=False)
        prompts = [prompt + result.tokens for prompt, result in zip(prompts, results, strict=True)]
    assert results[3].cached_tokens == 63
    assert_some_were_rejected(results)


def test_a_patched_row_fills_the_whole_context():
    model = drawn(tiny("llama", num_hidden_layers=1, max_position_embeddings=96))
    patch = {"layers.0.ffn": jax.numpy.negative, "logits": jax.numpy.abs}
    result = gw.generate(model, None, [1, 2], draft="lookup", patch=patch, eos=(), logprobs=0)
    assert len(result.tokens) == 94 and result.accepted_share > 0
    assert_follows_the_forward_pass(model, [[1, 2]], [result], patch=patch)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("backend", "platform"), [("auto", "tpu"), ("gpu", "cuda")])
def test_the_step_lowers_for_other_devices(monkeypatch, backend, platform):
    def lowering(structure):
        def decode(*arguments):
            traced = own.decode.trace(*arguments)
            raise InterruptedError(traced.lower(lowering_platforms=(platform,)).as_text())

        return (own := checking.programs_with_drafts(structure))._replace(decode=decode)

    monkeypatch.setattr(engine, "programs_with_drafts", lowering)
    monkeypatch.setattr(engine.Bound, "decode_ahead", lambda *_: None)
    monkeypatch.setattr(
        backends, f"why_not_{'tpu' if platform == 'tpu' else 'hopper'}", lambda: None
    )
    model = gw.replace(drawn(tiny("qwen3.5", head_dim=64), "bfloat16"), backend=backend)
    kernel = "tpu_custom_call" if platform == "tpu" else "attention_kernel"
    with pytest.raises(InterruptedError, match=kernel):
        gw.generate(model, None, [1], draft="lookup", top_k=50, max_new_tokens=2)


def test_errors_name_the_cause(model):
    rounded = gw.replace(model_of("qwen3_5"), precision=gw.Precision(state="bfloat16"))
    for own, options, message in [
        (model, {"draft": "ngram"}, "draft is 'ngram'; pass 'lookup' or a model"),
        (model, {"draft": (model, None)}, "draft is a tuple"),
        (model, {"draft": model_of("llama")}, "vocabulary of"),
        (model, {"draft": gw.replace(model, backend="xla")}, "another backend"),
        (model, {"draft_tokens": 2}, "draft_tokens needs a draft"),
        (model, {"draft": "lookup", "draft_tokens": 0}, "draft_tokens=0 must be at least 1"),
        (model, {"draft": "lookup", "draft_tokens": 16}, "at most 15"),
        (rounded, {"draft": "lookup"}, "acts on delta states"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            gw.generate_tokens(own, [[1]], **options)
