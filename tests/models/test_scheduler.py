"""However prompts are scheduled, each gets the tokens that the forward pass gives it alone."""

import gc
import json

import jax
import numpy as np
import psutil
import pytest

import gatework as gw
from gatework.generation import programs, sizing
from gatework.generation import tokens as engine
from gatework.ops import attention, backends
from tests.checkpoints import FIXTURES, assert_logits, model_of, quick_for
from tests.conftest import counting_compiles
from tests.models.conftest import drawn, stand_in
from tests.models.test_families import MODELS
from tests.models.test_sharding import mesh_of

# Every path of the scheduler, within 200 tokens: packing, a prompt alone, and pages.
SMALL_SHAPES = {
    "_shapes": lambda: sizing._Shapes((32, 32, 32), (sizing.Group(4, 8, 64, 2),) * 2, 4),
    "_FEWEST_ROWS_TO_PACK": 4,
    "_LEAST_TOKENS_TO_PAGE": 0,
}


@pytest.fixture
def small_shapes(monkeypatch):
    for name, value in SMALL_SHAPES.items():
        monkeypatch.setattr(sizing, name, value)
    chosen = []
    monkeypatch.setattr(
        engine, "sizes_for", lambda *a: chosen.append(s := sizing.sizes_for(*a)) or s
    )
    return chosen


def uneven(vocabulary, lengths=(1, 30, 9, 70, 2, 60, 17, 8, 41)):
    rng = np.random.default_rng(0)
    return [rng.integers(vocabulary, size=length).tolist() for length in lengths]


def assert_follows_the_forward_pass(model, prompts, results, greedy=True, **patch):
    """Each token's log probability, so that a small error shows as well as a wrong token."""
    rows = [prompt + result.tokens for prompt, result in zip(prompts, results, strict=True)]
    padded = np.array([row + [0] * (96 - len(row)) for row in rows])
    logits = gw.capture(model, padded, [], **patch)[0] if patch else model(padded)
    logits = np.float64(logits)
    exact = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    for prompt, result, row in zip(prompts, results, exact, strict=True):
        own = row[len(prompt) - 1 :][: len(result.tokens)]
        assert_logits(result.logprobs, own[np.arange(len(own)), result.tokens])
        assert not greedy or result.tokens == own.argmax(axis=-1).tolist()


LIMITS = [3, 9, 0, 5, 12, 7, 1, 4, 6]


@pytest.mark.parametrize("name", quick_for(MODELS, "lfm2"))
def test_uneven_prompts_flow_through_four_rows(small_shapes, name):
    model, prompts = model_of(name), uneven(60)
    results = gw.generate(model, None, prompts, max_new_tokens=LIMITS, eos=(), logprobs=0)
    assert [len(result.tokens) for result in results] == LIMITS
    assert_follows_the_forward_pass(model, prompts, results)
    [sizes] = small_shapes
    assert sizes.rows == 4 and sizes.pool == 8 and sizes.group.packed == 2


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:quantize. the group size")
@pytest.mark.parametrize(("preset", "burst"), [("tiny-qwen3.5", 1), ("tiny-gemma4", 3)])
def test_quantized_on_a_mesh_with_a_prompt_cache(small_shapes, burst_of, preset, burst):
    burst_of(burst)
    whole, prompts = gw.from_config(preset, dtype="float32", quantize="q8_0"), uneven(256)
    model, cache = gw.replace(whole, mesh=mesh_of(data=2, model=2)), gw.PromptCache()
    options = {"max_new_tokens": LIMITS, "eos": (), "logprobs": 0, "cache": cache}
    for _ in range(2):
        results = gw.generate(model, None, prompts, **options)
        assert_follows_the_forward_pass(whole, prompts, results)
    assert results[3].cached_tokens == 69 and small_shapes[0].shards == 2 and small_shapes[0].pool


@pytest.mark.exhaustive
def test_a_sample_depends_on_its_seed_and_not_on_the_schedule(small_shapes, model):
    prompts = uneven(256)
    options = {"max_new_tokens": 12, "temperature": 1.0, "seed": range(9), "eos": range(20)}
    options |= {"repetition_penalty": np.linspace(1, 2, 9), "min_new_tokens": 2}
    together = gw.generate_tokens(model, prompts, n=3, **options)
    assert len({len(row) for rows in together for row in rows}) > 4  # rows end at their own times
    assert len({tuple(row) for rows in together for row in rows}) == 27
    assert gw.generate_tokens(model, prompts, n=3, batch_size=1, **options) == together
    assert gw.generate_tokens(model, prompts, batch_size=3, **options) == [r[0] for r in together]


@pytest.mark.exhaustive
def test_a_row_waits_for_pages(small_shapes, monkeypatch):
    monkeypatch.setattr(sizing, "_pool", lambda *_: 2)
    model, prompts = model_of("llama"), uneven(60)
    results = gw.generate(model, None, prompts, max_new_tokens=LIMITS, eos=(), logprobs=0)
    assert_follows_the_forward_pass(model, prompts, results)


@pytest.mark.exhaustive
def test_a_rounded_state_does_not_depend_on_the_other_prompts(small_shapes):
    model = gw.replace(model_of("qwen3_5"), precision=gw.Precision(state="float8_e4m3fn"))
    prompts, options = uneven(60, (30, 9, 41, 17)), {"max_new_tokens": 1, "logprobs": 0}
    for prompt, result in zip(prompts, gw.generate(model, None, prompts, **options), strict=True):
        assert_logits(result.logprobs, gw.generate(model, None, prompt, **options).logprobs)


@pytest.mark.exhaustive
def test_a_patch_steers_every_step(small_shapes):
    model, prompts, cache = model_of("qwen3_5"), uneven(60), gw.PromptCache()
    options = {"max_new_tokens": LIMITS, "eos": (), "logprobs": 0, "cache": cache}
    for scale in 1.0, -2.0:
        vector = scale * np.ones(model.config["hidden_size"], np.float32)
        patch = {"layers.0.ffn": jax.tree_util.Partial(jax.numpy.add, vector)}
        with counting_compiles() as compiles:
            results = gw.generate(model, None, prompts, patch=patch, **options)
        assert not any(result.cached_tokens for result in results)
        assert_follows_the_forward_pass(model, prompts, results, patch=patch)
    assert not compiles


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("backend", "platform", "preset"),
    [("auto", "tpu", "tiny-qwen3.5"), ("tpu", "tpu", "tiny-gemma4"), ("gpu", "cuda", "tiny-lfm2")],
)
def test_every_program_lowers_for_other_devices(
    small_shapes, monkeypatch, backend, platform, preset
):
    def lowering(name, program):
        def call(*arguments):
            traced = program.trace(*arguments)
            texts[name] = traced.lower(lowering_platforms=(platform,)).as_text()
            return jax.tree.map(
                lambda x: jax.device_put(np.zeros(x.shape, x.dtype)), traced.out_info
            )

        call.eval_shape = program.eval_shape
        return call

    monkeypatch.setattr(
        backends, f"why_not_{'tpu' if platform == 'tpu' else 'hopper'}", lambda: None
    )
    monkeypatch.setattr(attention, "_CUDNN_HEAD_SIZE", 0)  # cuDNN is not here to lower for
    model = drawn(gw.models.PRESETS[preset] | {"head_dim": 64}, "bfloat16")
    model, texts = gw.replace(model, backend=backend), {}
    own = programs.programs_for.__wrapped__(jax.tree.structure(model))
    lowered = programs.Programs(*map(lowering, own._fields, own))
    stand_in(monkeypatch, lowered)
    gw.generate(model, None, uneven(60)[:4], max_new_tokens=1, logprobs=1, cache=gw.PromptCache())
    kernel = "tpu_custom_call" if platform == "tpu" else "attention_kernel"
    assert texts.keys() == set(own._fields) and kernel in texts["decode"]
    assert bool(small_shapes[0].pool) == (backend != "tpu") and small_shapes[0].group.packed


@pytest.mark.exhaustive
def test_ten_thousand_prompts_leave_memory_and_programs_flat(model):
    held = []

    def watch(tokens, length, logits):
        return logits

    def run(count):
        lengths = np.random.default_rng(0).lognormal(2, 1, 200).clip(1, 60).astype(int)
        prompts = uneven(256, [300, *np.resize(lengths, count)])
        decoding = engine.Decoding(engine.Request("test", model, prompts, options))
        for step, _ in enumerate(decoding):
            if step % 2000 == 1000:
                gc.collect()
                held.append((len(jax.live_arrays()), psutil.Process().memory_info().rss))
        assert {len(row) for row in decoding.tokens} == {2}

    options = {"max_new_tokens": 2, "processor": watch}
    run(200)
    with counting_compiles() as compiles:
        run(10_000)
    arrays, resident = np.array(held[1:]).T
    assert not compiles and np.ptp(arrays) < 10 and np.ptp(resident) < 32 * 2**20


def test_a_request_that_cannot_fit_is_refused_with_the_size_that_would(model, monkeypatch):
    def sizes(free, prompts, **options):
        chosen = []
        monkeypatch.setattr(sizing, "_free_bytes", lambda _: free)
        monkeypatch.setattr(engine.scheduler, "run", lambda *a: chosen.append(a[2]) or ())
        gw.generate_tokens(model, prompts, **options)
        return chosen[0]

    # The model keeps 256 bytes for a token, so a row of 1024 takes 0.25 MiB.
    many = [[1] * 500] * 30
    assert sizes(2**30, many).rows == 32 and sizes(2**23, many).rows == 6
    with pytest.raises(MemoryError, match="Pass batch_size=6 or less"):
        sizes(2**23, many, batch_size=30)
    with pytest.raises(MemoryError, match="can come to 1024 at most"):
        sizes(2**19, [[1] * 3000])
    assert sizes(2**19, [[1] * 1000], max_new_tokens=24).capacity == 1024


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "n=0 must be at least 1"),
        ({"batch_size": 2.5}, "batch_size=2.5 must be a Python int"),
        ({"cache": {}}, r"cache is a dict; pass a gw\.PromptCache"),
        ({"patch": {"nowhere": abs}}, "'nowhere' matches no site"),
    ],
)
def test_errors_name_the_cause(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gw.generate_tokens(model, [[1]], **options)


@pytest.mark.exhaustive
def test_a_released_seed_keeps_its_tokens():
    """The expected rows came from fdea64b, which ran the prompts as one padded batch."""
    prompts, options = uneven(60, (1, 5, 40)), {"max_new_tokens": 5, "temperature": 1.5, "seed": 3}
    rows = gw.generate_tokens(model_of("lfm2"), prompts, batch_size=2, **options)
    assert rows == [[55, 18, 8, 48, 9], [1, 14, 10, 59, 18], [55, 49, 47, 41, 29]]


@pytest.mark.exhaustive
def test_penalties_and_bans_give_the_tokens_of_transformers():
    stored = json.loads((FIXTURES / "steered.json").read_text())
    for case in stored["cases"]:
        options = case["options"] | {"max_new_tokens": stored["max_new_tokens"]}
        options["eos"] = options.pop("eos_token_id") or ()
        assert gw.generate_tokens(model_of("llama"), stored["prompts"], **options) == case["tokens"]
