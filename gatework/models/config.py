"""A `config.json`, read with errors that name the entry."""

import copy
import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from gatework.layers.feed_forward import Gating

SLIDING, FULL = "sliding_attention", "full_attention"

_GATINGS: dict[str, Gating] = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu_pytorch_tanh": "geglu",
    "gelu_new": "geglu",
}

# Far above any model's. A blank model costs memory and time in proportion to these, so a config
# must be refused before its tensors can contradict it.
_MAXIMA = {"num_hidden_layers": 2**10, "head_dim": 2**14}
_MAXIMUM = 2**31 - 1


def _as_json(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else str(value)


class Config(Mapping[str, Any]):
    """Read-only and hashable, so that it can be a static part of a model."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self._text = json.dumps(dict(entries), sort_keys=True, default=_as_json)
        self._entries = json.loads(self._text)

    def __getitem__(self, name: str) -> Any:
        return copy.deepcopy(self._entries[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return f"Config({self._entries})"

    def updated(self, entries: Mapping[str, Any]) -> "Config":
        return Config({**self._entries, **entries})

    def for_layer(self, index: int) -> "Config":
        """With the entries that `per_layer_config` lists for this layer."""
        listed = self.section("per_layer_config")
        key = next((key for key in listed if int(key) == index), "")  # which may be "05"
        return self.updated(listed.section(key))

    def size(self, name: str, default: int | None = None, minimum: int = 1) -> int:
        value = default if self.get(name) is None else self[name]
        if type(value) is not int or value < minimum:
            raise ValueError(f"config: {name}={value!r} must be an integer, {minimum} or more.")
        if value > (most := _MAXIMA.get(name, _MAXIMUM)):
            raise ValueError(f"config: {name}={value} is impossible; the most is {most}.")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value: Any = default if self.get(name) is None else self[name]
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise ValueError(f"config: {name}={value!r} must be a positive number.")
        return float(value)

    def flag(self, name: str) -> bool:
        return bool(self.choice(name, (True, False, None)))

    def section(self, name: str) -> "Config":
        """An entry that is itself an object. It is empty if it is left out."""
        if not isinstance(value := self.get(name) or {}, dict):
            raise ValueError(f"config: {name}={value!r:.60} must be a JSON object, in braces.")
        return Config(value)

    def integers(self, name: str) -> list[int]:
        """An entry that is a list of integers, or one alone. It is empty if it is left out."""
        value = self.get(name)
        values = value if isinstance(value, list) else [] if value is None else [value]
        if not all(type(each) in (int, float) and each % 1 == 0 for each in values):
            raise ValueError(f"config: {name}={value!r:.60} must be an integer, or a list of them.")
        return list(map(int, values))

    def choice(self, name: str, supported: Collection[Any]) -> Any:
        """An option that changes the arithmetic: any value but these is refused."""
        if (value := self.get(name)) not in list(supported):
            options = ", ".join(map(repr, supported))
            raise ValueError(f"config: {name}={value!r} is not supported; gatework runs {options}.")
        return value

    def gating(self, name: str = "hidden_act") -> Gating:
        return _GATINGS[self.choice(name, _GATINGS)]

    def heads(self) -> tuple[int, int, int]:
        """Query heads, key heads, and their size."""
        heads = self.size("num_attention_heads")
        key_heads = self.size("num_key_value_heads", heads)
        if heads % key_heads:
            raise ValueError(
                f"config: num_attention_heads={heads} must be a multiple of "
                f"num_key_value_heads={key_heads}."
            )
        return heads, key_heads, self.size("head_dim", self.size("hidden_size") // heads)

    def experts(self, count_name: str, chosen_name: str) -> tuple[int, int]:
        count, chosen = self.size(count_name), self.size(chosen_name)
        if chosen > count:
            raise ValueError(f"config: {chosen_name}={chosen} is more than {count_name}={count}.")
        return count, chosen

    def layer_types(self, supported: Collection[str], default: list[str] | None) -> list[str]:
        kinds, count = self.get("layer_types") or default, self.size("num_hidden_layers")
        if not isinstance(kinds, list) or len(kinds) != count:
            raise ValueError(f"config: layer_types must list num_hidden_layers={count} layers.")
        return [Config({"layer_types": kind}).choice("layer_types", supported) for kind in kinds]

    def windows(self, slides: Callable[[int], bool]) -> list[int | None]:
        """Each layer's `sliding_window`, or None. With no `layer_types`, `slides(index)` says."""
        default = [SLIDING if slides(n) else FULL for n in range(self.size("num_hidden_layers"))]
        kinds = self.layer_types((FULL, SLIDING), default)
        return [self.size("sliding_window") if kind == SLIDING else None for kind in kinds]

    def later_windows(self) -> list[int | None]:
        """`windows`, if `use_sliding_window` gives one to the layers from `max_window_layers`."""
        if self.flag("use_sliding_window") and self.get("sliding_window") is not None:
            return self.windows(lambda index: index >= self.size("max_window_layers", minimum=0))
        return [None for _ in self.layer_types((FULL,), [FULL] * self.size("num_hidden_layers"))]
