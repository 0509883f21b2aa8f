"""Where a model rounds."""

import dataclasses
import fnmatch
from collections.abc import Mapping
from typing import Literal, NoReturn

from gatework.formats.blocks import number_format
from gatework.formats.floats import FormatLike

type Rounding = Literal["once", "activation", "stepwise"]

ROUNDINGS = ("once", "activation", "stepwise")


class _FrozenSites(dict[str, FormatLike]):
    """A policy is a key in jit's cache, so a change would bring back a stale program."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "A Precision cannot change. Make another, as dataclasses.replace(policy, sites=...)."
        )

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type, tuple[dict[str, FormatLike]]]:
        return type(self), (dict(self),)


def _frozen(format: FormatLike) -> FormatLike:
    return tuple(format) if isinstance(format, list) else format


@dataclasses.dataclass(frozen=True)
class Precision:
    """A model's rounding policy, which cannot change. Formats are those that `round_to` takes.

    Attributes:
        rounding: how the gated activations round.
        state: the format of the delta state, applied whenever it is stored.
        kv_cache: the format of keys and values; None keeps the model's dtype.
        router: the format of the router's logits.
        sites: formats for the sites that match each glob. The last match wins.
    """

    rounding: Rounding = "once"
    state: FormatLike = "float32"
    kv_cache: FormatLike | None = None
    router: FormatLike = "float32"
    sites: Mapping[str, FormatLike] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.rounding not in ROUNDINGS:
            raise ValueError(f"Precision: rounding={self.rounding!r} must be one of {ROUNDINGS}.")
        if not isinstance(self.sites, Mapping) or not all(isinstance(g, str) for g in self.sites):
            raise TypeError(
                f"Precision: sites={self.sites!r} must map globs to formats, such as "
                "{'layers.*.ffn': 'mxfp8'}."
            )
        sites = _FrozenSites({glob: _frozen(format) for glob, format in self.sites.items()})
        object.__setattr__(self, "sites", sites)
        for name in "state", "kv_cache", "router":
            object.__setattr__(self, name, _frozen(getattr(self, name)))
        kv_cache = "float32" if self.kv_cache is None else self.kv_cache
        for format in self.state, kv_cache, self.router, *self.sites.values():
            number_format(format)

    def __hash__(self) -> int:
        return hash((self.rounding, *self.sites))

    def __eq__(self, other: object) -> bool:
        # Equal dicts may differ in order, and here the order decides.
        same = isinstance(other, Precision) and vars(self) == vars(other)
        return same and list(self.sites) == list(vars(other)["sites"])

    def format_at(self, site: str) -> FormatLike | None:
        matches = [f for glob, f in self.sites.items() if fnmatch.fnmatchcase(site, glob)]
        return matches[-1] if matches else None
