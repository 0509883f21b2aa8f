"""Presets, the registry of families, and configs that no model can have."""

import re
from pathlib import Path

import jax
import pytest

import gatework as gw
from gatework.models import families
from gatework.models.registry import FAMILIES, resolve
from tests.checkpoints import NAMES, config_of, quick_for


def test_the_gemma_preset_has_the_published_context():
    assert resolve(gw.models.PRESETS["gemma-4-26b-a4b"])[1]["max_position_embeddings"] == 262144


@pytest.mark.parametrize(
    ("preset", "sizes"),
    [
        ("tiny-llama", {"vocab_size": 2**31 - 1, "hidden_size": 2**20}),
        ("tiny-granitemoe", {"num_local_experts": 2**30}),
        ("tiny-qwen3.5", {"linear_value_head_dim": 2**31 - 1}),
    ],
)
def test_a_model_that_cannot_fit_is_refused_before_it_is_drawn(preset, sizes):
    with pytest.raises(MemoryError, match=r"this config need .* GiB on .* room for"):
        gw.from_config(gw.models.PRESETS[preset] | sizes)


def test_a_model_that_cannot_fit_can_still_be_traced():
    config = gw.models.PRESETS["tiny-llama"] | {"vocab_size": 2**30, "hidden_size": 2**14}
    assert jax.eval_shape(lambda: gw.from_config(config)).embed.weight.shape == (2**30, 2**14)


@pytest.mark.filterwarnings("ignore:config")
@pytest.mark.parametrize("name", quick_for(NAMES, "llama_biased"))
def test_any_entry_of_the_wrong_type_is_harmless_or_named(name):
    config = config_of(name).get("text_config", config_of(name))

    def spoiled(entries):
        for key, value in entries.items():
            inner = spoiled(value) if isinstance(value, dict) else ()
            yield from (entries | {key: wrong} for wrong in ("x", [[1]], {"x": 1}, -0.5, *inner))

    for entries in spoiled(config):
        try:
            family, resolved = resolve(entries)
            family.build(resolved)
        except ValueError as error:
            assert str(error).startswith("config: ")


def test_only_its_own_file_names_a_family():
    """In code, that is. Comments may give examples."""
    names = "|".join(name for family in FAMILIES for name in family.defaults)
    quoted = re.compile(rf"""["']({names})["']""")
    folder = Path(families.__file__).parent
    sources = [path for path in folder.parents[1].rglob("*.py") if path.parent != folder]
    # A GGUF file's kinds of tokenizer have some of the same names.
    named = [p.name for p in sources if p.name != "vocabulary.py" and quoted.search(p.read_text())]
    assert named == []
