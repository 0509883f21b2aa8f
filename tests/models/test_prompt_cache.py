import jax
import numpy as np
import pytest

import gatework as gw
from gatework.generation import tokens as engine
from tests.checkpoints import model_of, quick_for
from tests.models.conftest import stand_in
from tests.models.test_scheduler import assert_follows_the_forward_pass, uneven


def ask(model, cache, prompt, **options):
    options |= {"max_new_tokens": 5, "eos": (), "logprobs": 0}
    return gw.generate(model, None, prompt, cache=cache, **options)


@pytest.mark.parametrize("name", quick_for(["llama", "qwen3_5", "gemma4_e_multimodal", "lfm2"]))
def test_a_chat_resumes_from_the_longest_prefix(name):
    model, cache = model_of(name), gw.PromptCache()
    system, question, more = uneven(60, [20, 20, 6])
    prompts, results = [], []

    def cached(prompt):
        prompts.append(prompt)
        results.append(ask(model, cache, prompt))
        return results[-1].cached_tokens

    def rewritten(text):
        return [(token + 1) % 60 for token in text]

    cuts = name == "llama"  # keys and values go back to any token, and states do not
    assert cached(first := system + question) == 0
    answer = results[0].tokens
    assert cached(first) == 39
    assert cached(first + answer + more) == 44
    assert cached(first + rewritten(answer) + more) == (40 if cuts else 39)
    assert cached(first[:-4] + rewritten(first[-4:]) + more) == (36 if cuts else 31)
    assert cached(system + rewritten(question)) == (20 if cuts else 0)
    assert cached(system + rewritten(rewritten(question))) == 20  # the fork is known by now
    assert_follows_the_forward_pass(model, prompts, results)


def test_it_stays_within_its_bytes_and_drops_the_least_recently_used(model):
    prompts, one = [[first] * 9 for first in (1, 2, 3)], gw.PromptCache()
    ask(model, one, prompts[0])
    before = {id(array) for array in jax.live_arrays()}
    cache = gw.PromptCache(max_bytes=5 * one.nbytes // 2)
    found = [ask(model, cache, prompts[n]).cached_tokens for n in (0, 1, 0, 2, 0, 1)]
    assert found == [0, 0, 8, 0, 8, 0] and len(cache) == 2
    new = [array for array in jax.live_arrays() if id(array) not in before]
    assert cache.nbytes == sum(array.nbytes for array in new) <= cache.max_bytes
    cache.clear()
    assert cache.nbytes == len(cache) == 0
    with pytest.warns(match="max_bytes=10 has no room"):
        ask(model, gw.PromptCache(max_bytes=10), prompts[0])


@pytest.mark.exhaustive
def test_it_never_serves_another_model_or_policy(model):
    cache, prompt, changed = gw.PromptCache(), [4] * 9, gw.replace(model)
    ask(model, cache, prompt)
    assert ask(changed, cache, prompt).cached_tokens == 8
    changed.layers[0].ffn.down.weight[...] *= 2
    coarse = gw.replace(model, precision=gw.Precision(kv_cache="bfloat16"))
    assert [ask(m, cache, prompt).cached_tokens for m in (changed, coarse, model)] == [0, 0, 8]


def test_an_interrupt_loses_nothing(model, monkeypatch):
    cache, prompt = gw.PromptCache(), [7] * 9
    before, programs = ask(model, cache, prompt), engine.programs_for(jax.tree.structure(model))

    def interrupted(*arguments):
        programs.decode(*arguments)  # which takes the donated cache
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stand_in(patch, programs._replace(decode=interrupted))
        ask(model, cache, prompt + [8] * 4)
    again = ask(model, cache, prompt)
    assert again == before and again.cached_tokens == 8
    np.testing.assert_allclose(again.logprobs, before.logprobs, atol=1e-5)
    assert ask(model, cache, prompt + [8] * 4).cached_tokens == 12
