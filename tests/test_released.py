"""A program that was written for a release keeps working."""

import json
from pathlib import Path

import gatework as gw
from tests.surface import surface

RELEASED = json.loads((Path(__file__).parent / "fixtures" / "released.json").read_text())


def breaks(released, now):
    """Parameters may only be added: with a default, and after the released positions."""
    positional = [p for p in released if p[0] != "*"]
    lost = [p for p in released if p not in now]
    required = [p for p in now if p not in released and "=" not in p and p[:2] not in ("**", "..")]
    return lost + required or now[: len(positional)] != positional


def test_every_released_name_signature_and_flag_stands():
    now = surface()
    assert not RELEASED.keys() - now.keys()
    assert not {path: found for path in RELEASED if (found := breaks(RELEASED[path], now[path]))}


def test_the_check_sees_a_break():
    released = ["a", "b=1", "*c=None"]
    assert not breaks(released, ["a", "b=1", "d=2", "*c=None", "*e=3"])
    for now in ["a", "b=2", "*c=None"], ["a", "d=0", "b=1", "*c=None"], [*released, "*d"]:
        assert breaks(released, now)


def test_released_presets_and_sampling_keywords_stand():
    tiny = "llama", "qwen3", "granitemoe", "qwen3.5", "qwen3.5-moe", "gemma4", "lfm2", "lfm2-moe"
    large = "qwen3.5-9b", "qwen3.5-35b-a3b", "gemma-4-26b-a4b", "lfm2-8b-a1b"
    assert {*large, *(f"tiny-{name}" for name in tiny)} <= gw.models.PRESETS.keys()
    options = {"temperature": 1.0, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "seed": 0, "eos": ()}
    model = gw.load(Path(__file__).parent / "fixtures" / "llama")[0]
    assert gw.generate_tokens(model, [[1]], max_new_tokens=0, **options) == [[]]
