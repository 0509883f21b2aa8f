"""The options that run inside the decode step, against NumPy on the model's own logits."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import gatework as gw
from gatework.generation import programs, rules, steering
from gatework.generation.options import Settings
from tests.checkpoints import NAMES, model_of
from tests.conftest import counting_compiles
from tests.models.conftest import BOS, EOS, configured, drawn, watching_decode

PROMPTS = [[5, 17, 5, 9], [30]]


def favour(weight, tokens, length, logits):
    """Depends on every token so far, and on the length."""
    total = jnp.where(jnp.arange(len(tokens)) < length, tokens, 0).sum()
    return (2 * logits).at[(total + tokens[length - 1]) % 32].add(weight)


def every_option(weight=2.0, **changes):
    return {
        "max_new_tokens": [10, 7],
        "min_new_tokens": [8, 2],
        "eos": [11],
        "logit_bias": {11: 40.0, 5: 3.0, 30: 2.5, 9: -1.0, 2: 50.0},
        "suppress_tokens": [2],
        "repetition_penalty": [1.3, 0.8],
        "presence_penalty": [0.4, -0.2],
        "frequency_penalty": [0.3, 0.5],
        "processor": Partial(favour, np.float32(weight)),
        "logprobs": 3,
    } | changes


def reference(logits, prompt, new, row, options):
    """transformers' repetition penalty, then vLLM's other two."""

    def own(name, default):
        return np.broadcast_to(options.get(name, default), 2)[row]

    logits = np.array(logits, np.float64)
    for token, bias in options.get("logit_bias", {}).items():
        logits[token] += bias
    logits[options.get("suppress_tokens", [])] = -np.inf
    if len(new) < own("min_new_tokens", 0):
        logits[options["eos"]] = -np.inf
    for token in {*prompt, *new}:
        logits[token] *= own("repetition_penalty", 1.0) ** (1 if logits[token] < 0 else -1)
    for token in set(new):
        logits[token] -= own("presence_penalty", 0) + own("frequency_penalty", 0) * new.count(token)
    if "processor" in options:
        logits *= 2
        logits[(sum(prompt + new) + (prompt + new)[-1]) % 32] += options["processor"].args[0]
    return logits


def assert_follows_numpy(model, results, options):
    rows = [prompt + result.tokens for prompt, result in zip(PROMPTS, results, strict=True)]
    logits = np.float64(model([row + [0] * (16 - len(row)) for row in rows]))
    for row, (prompt, result) in enumerate(zip(PROMPTS, results, strict=True)):
        new, own = result.tokens, logits[row, len(prompt) - 1 : len(rows[row]) - 1]
        assert new == [
            reference(x, prompt, new[:n], row, options).argmax() for n, x in enumerate(own)
        ]
        assert new[-1] in options["eos"] or len(new) == options["max_new_tokens"][row]
        wanted = own - np.log(np.exp(own).sum(axis=-1, keepdims=True))
        best = np.argsort(-wanted)[:, : options["logprobs"]]
        close = functools.partial(np.testing.assert_allclose, atol=1e-4)
        close(result.logprobs, wanted[np.arange(len(new)), new])
        close(result.top_logprobs, np.take_along_axis(wanted, best, axis=-1))
        np.testing.assert_array_equal(result.top_tokens, best)


def test_options_follow_numpy_and_new_values_compile_nothing(model):
    results = gw.generate(model, None, PROMPTS, **every_option())
    assert_follows_numpy(model, results, every_option())
    assert [(len(r.tokens), r.finish_reason, r.text) for r in results] == [
        (9, "stop", None),
        (3, "stop", None),
    ]
    others = every_option(
        -1.0,
        min_new_tokens=9,
        logit_bias={7: 4.0, 8: 3.5, 17: 4.0},
        suppress_tokens=[],
        repetition_penalty=1.1,
        presence_penalty=0,
        logprobs=16,
    )
    with counting_compiles() as compiles:
        results = gw.generate(model, None, PROMPTS, **others)
    assert not compiles
    assert_follows_numpy(model, results, others)
    assert len(results[1].tokens) == 7 > len(set(results[1].tokens)) > 1


def test_every_steered_logit_is_numpys(model):
    """Greedy tokens alone would hide a small error."""
    options = every_option()
    own = {name: options[name] for name in options.keys() - {"eos", "logprobs"}}
    found = rules.rules_for(Settings("test", model, 2, own), [4, 1], options["eos"])
    history = rules.history_for(found, list(map(np.array, PROMPTS)), 258, 12)
    new = np.array([[5, 7, 7, 7], [30, 9, 30, 4]], np.int32)
    logits = np.random.default_rng(0).normal(0, 3, (4, 2, 258)).astype(np.float32)

    @jax.jit
    def step(logits, lengths, history, tokens):
        result = steering.steered(logits, lengths, found, history)
        return result, steering.extended(history, lengths, tokens)

    for n in range(4):
        actual, history = step(logits[n], np.int32([4 + n, 1 + n]), history, new[:, n])
        for row, prompt in enumerate(PROMPTS):
            wanted = reference(logits[n, row], prompt, new[row, :n].tolist(), row, options)
            np.testing.assert_allclose(actual[row], wanted, atol=1e-5, rtol=1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NAMES)
def test_every_family(name):
    results = gw.generate(model_of(name), None, PROMPTS, **every_option())
    assert_follows_numpy(model_of(name), results, every_option())


@pytest.mark.exhaustive
@pytest.mark.parametrize(("burst", "meshed"), [(4, False), (1, True), (4, True)])
def test_in_bursts_and_on_a_mesh(model, burst_of, burst, meshed):
    burst_of(burst)
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu")[:4])
    placed = gw.replace(model, mesh=mesh) if meshed else model
    gw.generate(placed, None, PROMPTS, **every_option(1.0, max_new_tokens=1))
    with counting_compiles() as compiles:
        results = gw.generate(placed, None, PROMPTS, **every_option())
    assert not compiles
    assert_follows_numpy(model, results, every_option())


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", sorted(every_option().keys() - {"eos", "logprobs", "max_new_tokens"})
)
def test_each_option_alone(model, name):
    options = {key: every_option()[key] for key in (name, "eos", "max_new_tokens")} | {
        "logprobs": 0
    }
    assert_follows_numpy(model, gw.generate(model, None, PROMPTS, **options), options)


@pytest.mark.exhaustive
def test_the_sampler_draws_from_steered_logits_with_the_same_keys(model):
    def rows(**options):
        options |= {"max_new_tokens": 8, "eos": (), "seed": 4}
        return [result.tokens for result in gw.generate(model, None, PROMPTS, **options)]

    doubled = rows(temperature=2.0, processor=lambda tokens, length, logits: 2 * logits, logprobs=1)
    assert doubled == rows(temperature=1.0) != rows(temperature=2.0)
    assert set(np.ravel(rows(temperature=9.0, suppress_tokens=range(3, 258)))) == {0, 1, 2}


@pytest.mark.exhaustive
@pytest.mark.parametrize("preset", ["tiny-qwen3.5-moe", "tiny-gemma4"])
def test_a_finished_row_may_run_past_the_context(preset):
    entries = gw.models.PRESETS[preset] | {"max_position_embeddings": 16}
    model, prompts = drawn(entries), [[7] * 14, [8]]
    rows = gw.generate_tokens(model, prompts, max_new_tokens=[2, 15], eos=())
    assert rows[0] == gw.generate_tokens(model, prompts[:1], eos=())[0]
    assert rows[1] == gw.generate_tokens(model, prompts[1:], eos=())[0]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("backend", "platform"), [("tpu", "tpu"), ("gpu", "cuda")])
def test_the_step_lowers_for_other_devices(model, monkeypatch, backend, platform):
    def lower(decode, _, *arguments):
        weights, structure = jax.tree.flatten(gw.replace(model, backend=backend))
        traced = programs.programs_for(structure).decode.trace(weights, *arguments)
        assert "custom_call" in traced.lower(lowering_platforms=(platform,)).as_text()
        raise InterruptedError

    watching_decode(monkeypatch, model, lower)
    with pytest.raises(InterruptedError):
        gw.generate(model, None, PROMPTS, **every_option(top_k=20))


def test_single_steps_move_no_buffer(model, monkeypatch):
    seen = []

    def watch(decode, *arguments):
        arrays = [x for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array)]
        seen.append([x.unsafe_buffer_pointer() for x in arrays])
        donated = jax.tree.leaves([arguments[n] for n in (1, 2, 6, 7)])
        results = decode(*arguments)
        assert len(jax.tree.leaves(results)) == len(donated)
        assert all(x.is_deleted() for x in donated)
        return results

    if programs.burst_length(model) > 1:
        pytest.skip("this device decodes so small a model in bursts")
    watching_decode(monkeypatch, model, watch)
    gw.generate(model, None, PROMPTS, **every_option(max_new_tokens=4))
    assert len(seen) == 4 and seen[1] == seen[2] == seen[3]


def test_an_option_that_changes_nothing_adds_nothing(model):
    idle = {"repetition_penalty": 1, "presence_penalty": 0.0, "frequency_penalty": [0, 0]}
    idle |= {"logit_bias": {3: 0}, "suppress_tokens": [], "min_new_tokens": 0}
    plain = gw.generate_tokens(model, PROMPTS, max_new_tokens=3)
    with counting_compiles() as compiles:
        assert gw.generate_tokens(model, PROMPTS, max_new_tokens=3, **idle) == plain
    assert not compiles


BIAS = {11: 90, 2: 80, 3: 70, 4: 60, 5: 50}  # far above the model's logits, and 11 ends a row


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("stored", "given", "wanted"),
    [
        ({"min_new_tokens": 2, "frequency_penalty": 25}, {}, [[4, 5, 11]] * 2),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ({"min_new_tokens": 2, "repetition_penalty": 2}, {}, [[4, 5, 11]] * 2),
                (
                    {"min_new_tokens": 5},
                    {"min_new_tokens": 1, "suppress_tokens": []},
                    [[2, 11]] * 2,
                ),
                ({"min_length": 4}, {}, [[4, 11], [4, 4, 4, 11]]),
                ({"begin_suppress_tokens": [11]}, {}, [[4, 11]] * 2),
            ]
        ),
    ],
)
def test_the_checkpoint_supplies_defaults(model, stored, given, wanted):
    always = {"logit_bias": BIAS, "suppress_tokens": [2, 999], "bad_words_ids": [[3], [11]]}
    model = configured(model, eos_token_id=11, **always, **stored)
    assert gw.generate_tokens(model, [[7, 8, 9], [7]], **given) == wanted


def test_prompts_may_be_ids(model, tokenizer, script):
    prompts = script(b"\xaca")
    for ids in [0xE2, 0x82], np.array([0xE2, 0x82]), (np.int32(0xE2), 0x82):
        assert gw.generate(model, tokenizer, ids).text == "€a"  # the prompt began that character
    assert list(gw.stream(model, tokenizer, [0xE2, 0x82])) == ["€", "a"]
    [result] = gw.generate(model, None, np.array([[0xE2, 0x82]]), eos=97)
    assert dataclasses.astuple(result)[:4] == (None, [0xAC, 97], "stop", 2)
    assert result.logprobs is None and prompts == [[0xE2, 0x82]] * 5
    assert gw.generate(model, None, []) == []


def test_each_prompt_may_have_its_own_length(model, tokenizer, script):
    script(b"abc", b"abc", b"abc")
    results = gw.generate(model, tokenizer, ["x", [1], "x" * 4000], max_new_tokens=[3, 0, 1])
    assert [(r.text, r.finish_reason) for r in results] == [(t, "length") for t in ("abc", "", "a")]
    [empty] = gw.generate(model, None, [[1]], max_new_tokens=0, logprobs=2)
    assert (empty.logprobs.shape, empty.top_tokens.shape) == ((0,), (0, 2))


def test_special_tokens_can_be_kept(model, tokenizer, script):
    script([97, BOS, 98, EOS])
    assert gw.generate(model, tokenizer, "x", special_tokens=True).text == "a<s>b</s>"
    assert list(gw.stream(model, tokenizer, "x", special_tokens=True, eos=98)) == ["a", "<s>"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repetition_penalty": 0}, "repetition_penalty=0 must be finite and above 0"),
        ({"presence_penalty": np.nan}, "presence_penalty=nan must be finite"),
        ({"frequency_penalty": [1, 2, 3]}, "one for each prompt"),
        ({"max_new_tokens": [1]}, "one for each prompt"),
        ({"max_new_tokens": [1, 4096]}, "max_new_tokens=4096 after a prompt of 1 tokens"),
        ({"min_new_tokens": 1.5}, "min_new_tokens=1.5"),
        ({"logit_bias": {258: 1}}, "logit_bias's token=258"),
        ({"logit_bias": {"the": 1}}, "token ids"),
        ({"logit_bias": {1: np.inf}}, "finite or -inf"),
        ({"logit_bias": [1]}, "must map ids to numbers"),
        ({"suppress_tokens": [-1]}, "suppress_tokens=-1"),
        ({"suppress_tokens": 5}, "list of token ids"),
        ({"suppress_tokens": range(258)}, "leave no token"),
        ({"logprobs": 259}, "at most 258"),
        ({"logprobs": True}, "logprobs=True"),
        ({"stop": "a"}, "stop needs a tokenizer"),
        ({"processor": [favour]}, "must be one function"),
        ({"processor": lambda tokens, length, logits: logits[:5]}, r"logits of shape \(258,\)"),
        ({"processor": lambda tokens, length, logits: tokens[:length]}, "processor is traced"),
        ({"processor": lambda tokens, length, logits: length or logits}, "processor is traced"),
    ],
)
def test_errors_name_the_option(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gw.generate(model, None, PROMPTS, **options)
