"""The known families. Finds a config's, and fills in its defaults."""

import importlib
import pkgutil
from collections.abc import Iterable, Mapping
from typing import Any

from gatework.models import families
from gatework.models.config import Config
from gatework.models.family import Family
from gatework.models.rope import warn_of_overridden

FAMILIES: list[Family] = []  # where two have a name, the later one counts
PRESETS: dict[str, dict[str, Any]] = {}


def register(family: Family, *, replace: bool = False) -> None:
    """From now on in this process, `load`, `from_config` and `save` know the family.

    Args:
        replace: it takes over any `model_type`, preset or GGUF architecture that is known already.
    """
    if not isinstance(family, Family):
        raise TypeError(f"register: family is a {type(family).__name__}; pass a gw.models.Family.")
    taken = [name for other in FAMILIES for name in _names(other) if name in _names(family)]
    if taken and not replace:
        raise ValueError(
            f"register: the {taken[0]} is registered already. Choose another name, or pass "
            "replace=True."
        )
    FAMILIES.append(family)
    PRESETS.update(family.presets)


def _names(family: Family) -> list[str]:
    kinds: dict[str, Iterable[str]] = {
        "model_type": family.defaults,
        "preset": family.presets,
        "GGUF architecture": family.gguf.architectures if family.gguf else (),
    }
    return [f"{kind} {name!r}" for kind, names in kinds.items() for name in names]


for _module in pkgutil.iter_modules(families.__path__):
    register(importlib.import_module(f"{families.__name__}.{_module.name}").FAMILY)


def family_of(entries: Mapping[str, Any]) -> Family:
    model_type = str(entries.get("model_type")).removesuffix("_text")
    known = {model_type: family for family in FAMILIES for model_type in family.defaults}
    if model_type not in known:
        raise ValueError(
            f"config: model_type={entries.get('model_type')!r} is not supported; "
            f"gatework runs {', '.join(sorted(known))}. gw.models.register adds others."
        )
    return known[model_type]


def resolve(entries: Mapping[str, Any]) -> tuple[Family, Config]:
    """The family, and the text model's config with its defaults."""
    family, text = family_of(entries), _text_entries(Config(entries))
    model_type = entries["model_type"].removesuffix("_text")
    text |= {new: text.pop(old) for old, new in family.spellings.items() if old in text}
    config = Config({**family.defaults[model_type], **text, "model_type": model_type})
    config.choice("is_causal", (None, True))
    _check_per_layer(config, family)
    warn_of_overridden(config, family.defaults[model_type])
    return family, config


def _text_entries(outer: Config) -> dict[str, Any]:
    """A multimodal wrapper may tie the head, or name end tokens, where its text config does not."""
    inner = outer.section("text_config")
    for name in "quantization_config", "quantization":
        if outer.get(name) or inner.get(name):
            raise ValueError(
                f"config: this {name} is not supported. Use the unquantized model, with quantize=."
            )
    ends = inner.integers("eos_token_id") + outer.integers("eos_token_id")
    if not inner:
        return dict(outer)
    # PEFT's names for a model's layers depend on whether it has a wrapper.
    text = {**inner, "eos_token_id": list(dict.fromkeys(ends)), "wrapper": outer["model_type"]}
    if "tie_word_embeddings" in outer and not inner.get("tie_word_embeddings"):
        text["tie_word_embeddings"] = outer["tie_word_embeddings"]
    return text


def _check_per_layer(config: Config, family: Family) -> None:
    listed = config.section("per_layer_config")
    for layer, entries in listed.items():
        if not (layer.isdecimal() and isinstance(entries, dict)):
            raise ValueError("config: per_layer_config must map layers' numbers to objects.")
        for name in entries.keys() - family.per_layer:
            raise ValueError(
                f"config: per_layer_config={name!r} is not supported; in this family, layers may "
                f"differ in {', '.join(family.per_layer) or 'nothing'}."
            )
