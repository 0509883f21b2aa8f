import json
import os
import subprocess
import sys
import warnings

import jax
import numpy as np
import pytest
from flax import nnx

import gatework as gw
from gatework.generation import bursts, programs, sampling
from gatework.generation.options import Settings
from gatework.models.config import Config
from gatework.models.registry import resolve
from gatework.ops.backends import ANY_DEVICE
from tests.checkpoints import config_of, expected, model_of, quick_for, tensors_of, write
from tests.conftest import counting_compiles, in_all_versions
from tests.models.conftest import BOS, EOS, configured, drawn, stand_in, tiny


@pytest.mark.parametrize(
    "name", [*quick_for(["qwen3_5_moe", "gemma4_e_multimodal"]), in_all_versions("lfm2_moe")]
)
def test_greedy_batches_follow_the_forward_pass(name):
    model, (tokens, logits) = model_of(name), expected(name)
    prompts = [tokens[0, :1], tokens[1, :20]]
    rows = gw.generate_tokens(model, prompts, max_new_tokens=12, eos=())
    assert [row[0] for row in rows] == [logits[0, 0].argmax(), logits[1, 19].argmax()]
    for index, (prompt, row) in enumerate(zip(prompts, rows, strict=True)):
        tokens[index, len(prompt) : len(prompt) + 12] = row
    best = np.asarray(model(tokens)).argmax(axis=-1)
    assert rows == [best[0, :12].tolist(), best[1, 19:31].tolist()]


@pytest.mark.exhaustive
def test_a_hundred_lengths_compile_few_programs():
    model = drawn(tiny("llama", num_hidden_layers=1), "bfloat16")
    lengths = np.unique(np.geomspace(1, 2048, 140).astype(int))
    assert len(lengths) >= 100
    with counting_compiles() as compiles:
        for length in lengths:
            gw.generate_tokens(model, [[5] * length], max_new_tokens=3, temperature=0.8, top_p=0.9)
        assert 0 < len(compiles) <= 12
        compiles.clear()
        settings = {"temperature": 0.5, "top_p": 0.7, "min_p": 0.1, "seed": 3}
        gw.generate_tokens(gw.replace(model), [[9] * 77], max_new_tokens=40, **settings)
        assert not compiles


@pytest.mark.parametrize(
    "preset", quick_for(["tiny-llama", "tiny-qwen3.5-moe", "tiny-gemma4"], "tiny-llama")
)
def test_tokens_do_not_depend_on_the_length_of_a_burst(burst_of, preset):
    """The longer burst runs past the end of the context."""
    sizes = {"max_position_embeddings": 12}
    if preset == "tiny-llama":
        model = drawn(gw.models.PRESETS[preset] | sizes | {"num_hidden_layers": 1})
    else:
        model = drawn(gw.models.PRESETS[preset] | sizes, "bfloat16")

    def tokens(steps):
        burst_of(steps)
        return gw.generate_tokens(model, [[5, 6, 7], [8]], eos=(), temperature=1.0, seed=0)

    one_by_one = tokens(1)
    assert tokens(4) == one_by_one and np.shape(one_by_one) == (2, 9)


@pytest.mark.exhaustive
def test_single_steps_move_no_buffer(monkeypatch):
    monkeypatch.setattr(programs, "burst_length", lambda *_: 1)
    model, seen = drawn(tiny("qwen3.5", vocab_size=99), "bfloat16"), []
    own = programs.programs_for(jax.tree.structure(model))

    def decode(*arguments):
        seen.append([x.unsafe_buffer_pointer() for x in jax.tree.leaves(arguments[:4])])
        results = own.decode(*arguments)
        assert len(jax.tree.leaves(results)) == len(jax.tree.leaves(arguments[1:3]))
        return results

    watched = own._replace(decode=decode)
    stand_in(monkeypatch, watched)
    gw.generate_tokens(model, [[5]], max_new_tokens=4, temperature=1.0)
    assert len(seen) == 4 and seen[1] == seen[2] == seen[3]


@pytest.mark.exhaustive
def test_bursts_are_long_only_where_a_step_is_short(monkeypatch):
    def abstract(preset):
        family, config = resolve(gw.models.PRESETS[preset])
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, "bfloat16"), family.build(config)
        )

    monkeypatch.setattr(bursts, "AMPERE", ANY_DEVICE)
    dense, sparse = abstract("qwen3.5-9b"), abstract("qwen3.5-35b-a3b")
    assert bursts.active_bytes(sparse) == pytest.approx(2 * 3e9, rel=0.03)  # "a3b", in bfloat16
    assert bursts.burst_length(dense) == 1 < bursts.burst_length(sparse)


@pytest.mark.exhaustive
def test_seeds_do_not_depend_on_batch_position(model):
    def rows(prompts, seed):
        return gw.generate_tokens(model, prompts, max_new_tokens=8, temperature=1.0, seed=seed)

    first, other, third = rows([[1, 2, 3]] * 3, [7, 8, 7])
    assert (
        first == third == rows([[1, 2, 3]], 7)[0] == rows([[4] * 9, [5], [1, 2, 3]], [0, 1, 7])[2]
    )
    assert first != other and len(set(first)) > 4
    assert len({tuple(row) for row in rows([[1, 2, 3]] * 3, 7)}) == 3


@pytest.mark.exhaustive
@pytest.mark.parametrize("top_k", [1, 7, 257])
def test_any_top_k_draws_by_the_rule(model, top_k):
    """At this temperature the tokens that are kept are equally likely."""
    settings = {"temperature": 1e9, "top_k": top_k, "seed": 0}
    drawn = gw.generate_tokens(model, [[3]] * 64, max_new_tokens=1, **settings)
    logits = np.asarray(model([[3]]))[0, 0]
    ranks = np.argsort(np.argsort(-logits))[np.ravel(drawn)]
    every = gw.generate_tokens(model, [[3]] * 64, max_new_tokens=1, **settings | {"top_k": 0})
    shares = np.argsort(np.argsort(-logits))[np.ravel(every)] + np.array([[0], [1]])
    least, most = shares * top_k // 258  # the same draws, over the whole row, bound the ranks
    assert ((least <= ranks) & (ranks <= most)).all() and ranks.max() < top_k


@pytest.mark.exhaustive
def test_sampling_defaults_come_from_the_checkpoint(tmp_path):
    write(tmp_path, config_of("llama"), tensors_of("llama"))
    defaults = {"do_sample": True, "temperature": 5.0, "top_k": 9, "max_new_tokens": 6}
    (tmp_path / "generation_config.json").write_text(json.dumps(defaults))

    def row(model, **options):
        return gw.generate_tokens(model, [[3]], seed=0, eos=(), **options)

    stored = row(gw.load(tmp_path)[0])
    assert stored == row(model_of("llama"), temperature=5.0, top_k=9, max_new_tokens=6)
    assert stored != row(model_of("llama"), max_new_tokens=6)


def test_stored_numbers_are_read_as_meant(model, script):
    def row(model):
        return gw.generate_tokens(model, [[3]], eos=())[0]

    script(range(9))
    assert row(configured(model, max_new_tokens=6.0)) == [0, 1, 2, 3, 4, 5]
    for stored, meant in (50.0, 50), (-1, 0):
        loose = configured(model, do_sample=True, top_k=stored)
        assert sampling.resolve(Settings("test", loose, 1, {}))[1] == meant
    for name, value in {"top_k": 2.5, "max_new_tokens": "9", "top_p": 2, "do_sample": "no"}.items():
        with pytest.raises((TypeError, ValueError), match=rf"generation_config\.json: {name}="):
            row(configured(model, **{name: value}))


def test_stored_lengths_and_stop_strings_are_applied(model, tokenizer, script):
    def texts(stored, prompts=("x", "xyz"), **options):
        results = gw.generate(configured(model, **stored), tokenizer, prompts, **options)
        return [result.text for result in results]

    script(b"abcdef", b"abcdef")
    assert texts({"max_length": 6}) == ["abcd", "ab"]  # with BOS and the prompt
    assert texts({"max_length": 6, "max_new_tokens": 3}) == ["abc"] * 2
    assert texts({"max_length": 3}, max_new_tokens=5) == ["abcde"] * 2
    with pytest.raises(ValueError, match=r"max_length=4 leaves no room.*Pass max_new_tokens"):
        texts({"max_length": 4})
    assert texts({"stop_strings": ["e", "cd"]}) == texts({"stop_strings": "cd"}) == ["ab"] * 2
    assert texts({"stop_strings": "cd"}, stop=()) == ["abcdef"] * 2
    with pytest.warns(UserWarning, match=r"stop_strings .* is not applied"):
        gw.generate_tokens(configured(model, stop_strings="cd"), [[1], [1]])


def test_every_stored_setting_that_is_not_applied_is_named(model, script):
    from transformers import GenerationConfig

    def named(**entries):
        with warnings.catch_warnings(record=True, action="always") as caught:
            gw.generate_tokens(configured(model, **entries), [[1]])
        assert all(warning.filename == __file__ for warning in caught)
        return {str(warning.message).split()[0] for warning in caught}

    script([1])
    assert not named(
        **GenerationConfig().to_dict() | GenerationConfig._get_default_generation_params()
    )
    matter = {"num_beams": 4, "forced_bos_token_id": 0, "bad_words_ids": [[1, 2]], "new_cut": 0}
    assert named(**matter, use_cache=False, pad_token_id=0) == matter.keys()


@pytest.mark.exhaustive
def test_generation_runs_eagerly_without_jit(model):
    options = {"max_new_tokens": 2, "eos": (), "temperature": 5.0, "seed": 0, "presence_penalty": 1}
    compiled = gw.generate_tokens(model, [[1, 2, 3]], **options)
    with jax.disable_jit():
        assert gw.generate_tokens(model, [[1, 2, 3]], **options) == compiled


def test_each_end_token_stops_its_own_row(model, tokenizer, script):
    model = gw.replace(model)
    model.generation_config = Config({"eos_token_id": [1, 106]})
    rows = [97, 1, 98, 98], [97, 98, 106, 99], [EOS, 97, 97, 97], [97, 98, 99, 100]
    script(*rows)
    results = gw.generate(model, tokenizer, ["x"] * 4, max_new_tokens=4)
    assert [result.text for result in results] == ["a", "ab", "", "abcd"]
    assert [result.tokens for result in results] == [[97, 1], [97, 98, 106], [EOS], rows[3]]
    assert [result.finish_reason for result in results] == ["stop"] * 3 + ["length"]
    assert gw.generate_tokens(model, [[0]] * 4)[:2] == [[97, 1], [97, 98, 106]]
    assert gw.generate_tokens(model, [[0]] * 4, eos=()) == list(rows)


def test_end_tokens_of_a_wrapper_and_its_text_config_both_count(script):
    text = gw.models.PRESETS["tiny-gemma4"] | {"eos_token_id": 1}
    model = drawn({"model_type": "gemma4", "text_config": text, "eos_token_id": [106]})
    script([1, 5], [106, 5], [7, 5])
    assert gw.generate_tokens(model, [[0]] * 3) == [[1], [106], [7, 5]]


def test_prompts_get_one_bos(model, tokenizer, script):
    prompts = script([EOS], [EOS], [EOS])
    chat = [{"role": "user", "content": "a"}]
    gw.generate(model, tokenizer, ["a", "<s>a", chat], chat_options={"ending": "!"})
    assert prompts == [[BOS, 97], [BOS, 97], [BOS, 97, 33]]


@pytest.mark.parametrize(
    ("written", "stop", "pieces"),
    [
        ("a😀b".encode(), None, ["a", "😀", "b"]),
        (b"ab\xf0\x9f", None, ["a", "b", "�"]),
        (b"a<b<end>c", ["<end>", "c"], ["a", "<b"]),
        (b"a<en", "<end>", ["a", "<en"]),
        ("aé😀b".encode(), "😀", ["a", "é"]),
    ],
)
def test_streams_whole_characters_and_no_stop_string(
    model, tokenizer, script, written, stop, pieces
):
    script(list(written))
    assert list(gw.stream(model, tokenizer, "x", stop=stop)) == pieces
    assert gw.generate(model, tokenizer, "x", stop=stop).text == "".join(pieces)


@pytest.mark.parametrize(("prompt", "burst"), [([1, 2], 1), ([1], 1), ([1], 3)])
def test_a_module_that_changes_its_state_is_refused(model, burst_of, prompt, burst):
    class Counting(nnx.Module):
        def __init__(self):
            self.calls = nnx.Variable(jax.numpy.zeros(()))

        def __call__(self, x):
            self.calls[...] += 1
            return x

    burst_of(burst)
    model = gw.replace(model)
    model.layers[0].ffn_norm = Counting()
    with pytest.raises(ValueError, match=r"layers\.0\.ffn_norm\.calls changes as the model runs"):
        gw.generate_tokens(model, [prompt])


def test_nan_logits_are_an_error(model):
    broken = jax.tree.map(lambda weight: np.nan * weight, model)
    with pytest.raises(FloatingPointError, match="prompt 0"):
        gw.generate_tokens(broken, [[1]])


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("x" * 4096, {}, "4097 tokens.*past the model's context of 4096"),
        ("x" * 4000, {"max_new_tokens": 99}, "Ask for 95 or fewer"),
        ("x", {"max_new_tokens": -1}, "max_new_tokens=-1"),
        ("x", {"temperature": -1}, "temperature=-1"),
        ("x", {"top_p": 1.5}, "top_p=1.5"),
        ("x", {"top_k": 0.5}, "top_k=0.5"),
        ("x", {"seed": [1, 2]}, "2 entries for 1 prompts"),
        ("x", {"stop": [""]}, "not empty"),
        ("x", {"temprature": 1}, "unknown keyword 'temprature'"),
        ([{"content": "x"}], {}, "role"),
        (["x", "y"], {}, "generate takes a batch"),
    ],
)
def test_errors_come_before_any_work(model, tokenizer, prompt, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gw.stream(model, tokenizer, prompt, **options)


@pytest.mark.parametrize(
    ("prompts", "message"), [([[]], "prompt 0 is empty"), ([1, 2], "list of ids"), ([[258]], "258")]
)
def test_bad_ids(model, prompts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gw.generate_tokens(model, prompts)


@pytest.mark.exhaustive
def test_a_second_process_reads_programs_from_disk(folder):
    script = f"""
import jax, gatework as gw
assert jax.config.jax_compilation_cache_dir is None
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
gw.generate_tokens(gw.load({str(folder)!r})[0], [[1]], max_new_tokens=1)
print(events.count("/jax/compilation_cache/cache_hits"))
"""
    environment = {k: v for k, v in os.environ.items() if "COMPILATION_CACHE" not in k}
    environment |= {
        "XDG_CACHE_HOME": str(folder),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    hits = [
        int(subprocess.check_output([sys.executable, "-c", script], env=environment)) for _ in "ab"
    ]
    assert hits == [0, 3]  # an empty cache, the step, and the copy of its token
