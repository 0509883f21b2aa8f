"""A process that generates for a long time, from several threads, and is interrupted."""

import gc
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import psutil
import pytest

import gatework as gw
from gatework.generation import progress
from gatework.generation import tokens as engine
from tests.conftest import counting_compiles
from tests.models.conftest import drawn, stand_in, tiny


def requests(seed, count):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        yield {
            "prompt": "".join(rng.choice(list("abc é"), rng.integers(1, 100))),
            "max_new_tokens": int(rng.integers(1, 5)),
            "temperature": rng.choice([0, rng.random()]),
            "top_k": int(rng.choice([0, 50, rng.integers(65, 256)])),
            "top_p": 1 - rng.random(),
            "min_p": rng.random() / 4,
            "seed": int(rng.integers(2**31)),
            "stop": str(rng.integers(1000)),
        }


@pytest.mark.exhaustive
def test_a_thousand_calls_leave_memory_and_programs_flat(model, tokenizer):
    def after(requests):
        for request in requests:
            gw.generate(model, tokenizer, **request)
        gc.collect()
        return len(jax.live_arrays()), len(gc.get_objects()), psutil.Process().memory_info().rss

    arrays, objects, resident = after(requests(0, 100))
    with counting_compiles() as compiles:
        later = after(requests(1, 1000))
    assert not compiles
    assert later[0] <= arrays and later[1] < objects + 500 and later[2] < resident + 16 * 2**20


@pytest.mark.exhaustive
def test_threads_get_what_they_get_alone(model, tokenizer):
    def answer(request):
        return gw.generate(model, tokenizer, **request | {"max_new_tokens": 12})

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(answer, requests(2, 48)))
    assert together == list(map(answer, requests(2, 48)))
    assert len({tuple(result.tokens) for result in together}) > 12


@pytest.mark.versions
def test_a_first_call_says_that_it_compiles_and_compiles_the_step_once(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    model, compiled = drawn(tiny("llama", num_hidden_layers=1, vocab_size=19)), []

    def listen(event, duration, fun_name="", **_):
        if event.endswith("backend_compile_duration") and "decode" in fun_name:
            compiled.append(threading.current_thread())

    jax.monitoring.register_event_duration_secs_listener(listen)
    for is_first in True, False:
        gw.generate_tokens(model, [[1, 2]], max_new_tokens=2)
        assert ("Compiling" in capsys.readouterr().err) == is_first
    jax.monitoring.unregister_event_duration_listener(listen)
    assert len(compiled) == 1 and compiled != [threading.current_thread()]


@pytest.mark.versions
def test_a_step_copies_no_keys_or_values():
    model = drawn(tiny("llama", num_hidden_layers=2))
    (weights, structure), cache = jax.tree.flatten(model), model.init_cache(1, 1024)
    step = engine.programs_for(structure).decode.lower(weights, cache, np.int32([0]), None, 0)
    shape = ",".join(map(str, cache.layers[0].keys.shape))
    makers = re.findall(rf"= f32\[{shape}\]\S* ([\w-]+)\(", step.compile().as_text())
    assert makers and "copy" not in makers


def test_a_paused_stream_holds_up_no_other_call(model):
    options = {"max_new_tokens": 20, "temperature": 2.0, "seed": 0}
    paused = iter(engine.Decoding(engine.Request("stream", model, [[1]], options)))
    start = next(paused)
    [whole] = gw.generate_tokens(model, [[1]], eos=(), **options)
    assert [token for _, token in (start, *paused)] == whole


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_an_interrupted_call_leaves_the_model_usable(model, monkeypatch, phase):
    def generate():
        return gw.generate_tokens(model, [[1, 2, 3]], max_new_tokens=4, eos=())

    before, programs = generate(), engine.programs_for(jax.tree.structure(model))

    def interrupted(*arguments):
        getattr(programs, phase)(*arguments)  # which takes the donated cache
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stand_in(patch, programs._replace(**{phase: interrupted}))
        generate()
    assert generate() == before
