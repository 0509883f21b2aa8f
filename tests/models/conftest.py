import contextlib

import jax
import numpy as np
import pytest
import tokenizers

from gatework.generation import tokens as engine
from tests.checkpoints import config_of, tensors_of, write

BOS, EOS = 256, 257


@contextlib.contextmanager
def counting_compiles():
    compiles = []

    def listen(event, duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            compiles.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield compiles
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(scope="module")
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
            prompts.extend(prompt.tolist() for prompt in decoding.prompts)
            yield from list(zip(*rows, strict=True))[: decoding.steps]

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
