import functools

import jax
import numpy as np
import pytest
import tokenizers

import gatework as gw
from gatework.generation import programs
from gatework.generation import tokens as engine
from gatework.layers.weights import named_weights, stays_float32
from gatework.models.config import Config
from gatework.models.registry import resolve
from tests.checkpoints import config_of, tensors_of, write

BOS, EOS = 256, 257


def tiny(family, **entries):
    return gw.models.PRESETS[f"tiny-{family}"] | entries


def drawn(entries, dtype="float32"):
    """A model whose weights come from NumPy, so that making it compiles nothing."""
    family, config = resolve(entries)
    model, rng = family.build(config), np.random.default_rng(0)
    for _, weight in named_weights(model):
        shape = weight.get_value().shape
        values = rng.normal(0, shape[-1] ** -0.5, shape) + (len(shape) == 1)
        weight.set_value(jax.device_put(values.astype("f" if stays_float32(weight) else dtype)))
    return model


def configured(model, **entries):
    model = gw.replace(model)
    model.generation_config = Config(entries)
    return model


def stand_in(monkeypatch, others):
    """Generation runs these programs, which may be plain functions."""
    monkeypatch.setattr(engine, "programs_for", lambda _: others)
    monkeypatch.setattr(programs.Bound, "decode_ahead", lambda *_: None)


def watching_decode(monkeypatch, model, watch):
    """Each call of the decode program becomes `watch(program, *arguments)`."""
    own = programs.programs_for(jax.tree.structure(model))
    stand_in(monkeypatch, own._replace(decode=functools.partial(watch, own.decode)))


@pytest.fixture
def burst_of(monkeypatch):
    """Sets the steps in a burst. The decode step compiled for it is kept from other tests."""

    @functools.cache
    def for_bursts(steps, structure):
        fresh = programs.programs_for.__wrapped__(structure)
        return programs.programs_for(structure)._replace(decode=fresh.decode)

    def choose(steps):
        monkeypatch.setattr(programs, "burst_length", lambda *_: steps)
        monkeypatch.setattr(engine, "programs_for", functools.partial(for_bursts, steps))

    return choose


@pytest.fixture(scope="session")
def model():
    """One for all tests of generation, so that they share its programs."""
    return drawn(tiny("llama", vocab_size=258, num_hidden_layers=1))


@pytest.fixture(scope="session")
def tokenizer():
    """One token for each byte, then BOS and EOS. Both encoding and the chat template add BOS."""
    from transformers import PreTrainedTokenizerFast

    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"<s>": BOS, "</s>": EOS}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    inner.decoder = tokenizers.decoders.ByteFallback()
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    template = "<s>{% for m in messages %}{{ m.content }}{% endfor %}{{ ending or '>' }}"
    special = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    return PreTrainedTokenizerFast(tokenizer_object=inner, **special)


@pytest.fixture
def script(monkeypatch):
    """Replaces the model's choices with the given rows of ids, and gives the prompts it got."""

    def play(*rows):
        prompts = []

        def run(decoding):
            prompts.extend(prompt.tolist() for prompt in decoding.request.prompts)
            limits = decoding.request.limits
            limits[:] = np.minimum(limits, len(rows[0])).tolist()  # a row ends with its script
            for tokens in zip(*rows, strict=True):
                samples = range(len(decoding.tokens))
                yield [(sample, tokens[sample], None) for sample in samples]

        monkeypatch.setattr(engine.Decoding, "_run", run)
        return prompts

    return play


@pytest.fixture
def folder(tmp_path, tokenizer):
    tensors = tensors_of("llama")
    embed = np.random.default_rng(0).standard_normal((258, 32), np.float32)
    tensors["model.embed_tokens.weight"] = embed
    tokenizer.save_pretrained(tmp_path)
    return write(tmp_path, config_of("llama") | {"vocab_size": 258}, tensors)
