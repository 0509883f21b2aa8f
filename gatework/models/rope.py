"""Rotary frequencies from a config, in the spellings of older and current transformers."""

import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gatework.layers.rotary import Rotary
from gatework.models.config import Config

# "dynamic" differs from "default" only past max_position_embeddings, which a model refuses.
_KINDS = ("default", "dynamic", "linear", "llama3", "yarn", "proportional")
_TRAINED = "original_max_position_embeddings"


def rope_settings(config: Config, stated: Mapping[str, Any] | None = None) -> Config:
    """`stated`, or else the config's section on rope, with what it inherits from the top level."""
    stated = stated or config.section("rope_scaling") or config.section("rope_parameters")
    inherited = {
        "rope_type": stated.get("type", "default"),
        "rope_theta": config.get("rope_theta"),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        _TRAINED: config.get("max_position_embeddings"),
    }
    return Config({**inherited, **stated})


def rotary(
    config: Config, head_size: int, stated: Mapping[str, Any] | None = None, partial: bool = False
) -> Rotary:
    """`partial` says whether the family can turn just a part of each head."""
    rope = rope_settings(config, stated)
    kind, theta = rope.choice("rope_type", _KINDS), rope.number("rope_theta")
    config.choice("rope_interleaved", (None, False))
    if not partial and kind != "proportional":
        rope.choice("partial_rotary_factor", (None, 1))
    share = rope.number("partial_rotary_factor", 1.0)
    turned = int(head_size * share)
    if share > 1 or (turned % 2 and kind != "proportional"):
        raise ValueError(
            f"config: head_dim x partial_rotary_factor = {turned} must be even, and fit."
        )

    # In float32, as models are trained: at position 100,000 one ulp here is 0.01 radians.
    span = head_size if kind == "proportional" else turned
    exponents = np.arange(0, span, 2, dtype=np.float32) / np.float32(span)
    frequencies, gain = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32), 1.0
    if kind == "proportional":
        frequencies[turned // 2 :] = 0
    if kind in ("linear", "proportional"):
        frequencies /= rope.number("factor", 1.0 if kind == "proportional" else None)
    elif kind in ("llama3", "yarn"):
        trained = config.size(_TRAINED, rope.size(_TRAINED))
        factor = rope.number("factor", config.size("max_position_embeddings") / trained)
        if kind == "llama3":
            slowed = _llama3_share(rope, frequencies * trained / (2 * math.pi))
        else:
            slowed, gain = _yarn_share(rope, trained, turned), _yarn_gain(rope, factor)
        frequencies = frequencies * (1 - slowed) + frequencies / factor * slowed
    if (divisors := rope.get("frequency_divisors")) is not None:  # as GGUF files state a scaling
        if not isinstance(divisors, list) or len(divisors) != len(frequencies):
            raise ValueError(f"config: frequency_divisors must list {len(frequencies)} numbers.")
        checked = [Config({"frequency_divisors": d}).number("frequency_divisors") for d in divisors]
        frequencies = frequencies / np.array(checked, np.float32)
    return Rotary(tuple(frequencies.tolist()), gain, rope)


def warn_of_overridden(config: Config, defaults: Mapping[str, Any]) -> None:
    """A config may state one rope setting in three places. As in transformers, only one counts."""
    scaling, parameters = config.section("rope_scaling"), config.section("rope_parameters")
    used, name = (scaling, "rope_scaling") if scaling else (parameters, "rope_parameters")
    outer = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    kind = used.get("rope_type", used.get("type", "default"))
    applied = {**outer, "rope_type": kind, "type": kind, **used}
    flat = {k: v for k, v in parameters.items() if not isinstance(v, dict)}
    changed = {k: v for k, v in outer.items() if v not in (None, defaults.get(k))}
    for place, stated in ("rope_parameters", flat), ("the top level", changed):
        if lost := {key: value for key, value in stated.items() if applied.get(key) != value}:
            warnings.warn(
                f"config: {name} overrides {lost} from {place}, so the model runs with "
                f"rope_type={kind!r} and rope_theta={applied['rope_theta']!r}. State all rope "
                "settings in rope_parameters alone.",
                skip_file_prefixes=(str(Path(__file__).parents[1]),),
            )


def _llama3_share(rope: Config, turns: np.ndarray) -> np.ndarray:
    """How far each frequency is slowed, from its turns over the trained length."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    return np.interp(turns, [low, high], [1, 0]).astype(np.float32)


def _yarn_share(rope: Config, trained: int, turned: int) -> np.ndarray:
    def pair_with(turns: float) -> float:
        return turned / 2 * math.log(trained / (2 * math.pi * turns), rope.number("rope_theta"))

    first, last = pair_with(rope.number("beta_fast", 32)), pair_with(rope.number("beta_slow", 1))
    if "truncate" not in rope or rope.flag("truncate"):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, turned - 1)
    return np.clip(
        (np.arange(turned // 2, dtype=np.float32) - first) / (last - first or 1e-3), 0, 1
    )


def _yarn_gain(rope: Config, factor: float) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    default = gain(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        default = gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim"))
    return rope.number("attention_factor", default)
