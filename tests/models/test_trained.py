import json

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import gatework as gw
from tests.checkpoints import FIXTURES

GREEDY = json.loads((FIXTURES / "trained.json").read_text())


@pytest.mark.trained
@pytest.mark.parametrize("name", GREEDY)
def test_greedy_tokens_are_those_of_transformers(name):
    model, tokenizer = gw.load(name, dtype="float32")
    text = "Steps:\n\n1. Mix  250 g"
    own = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    assert tokenizer.encode(text) == own.encode(text).ids
    cases = GREEDY[name]
    results = gw.generate(model, tokenizer, [case["prompt"] for case in cases], max_new_tokens=32)
    assert [(r.tokens, r.text) for r in results] == [
        (case["tokens"], case["text"]) for case in cases
    ]
