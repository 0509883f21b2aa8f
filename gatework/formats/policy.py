"""Where a model rounds."""

import dataclasses
import fnmatch
from collections.abc import Mapping
from typing import Literal

from gatework.formats.blocks import number_format
from gatework.formats.floats import FormatLike

type Rounding = Literal["once", "activation", "stepwise"]

ROUNDINGS = ("once", "activation", "stepwise")


@dataclasses.dataclass(frozen=True)
class Precision:
    """A model's rounding policy. Formats are those that `round_to` takes.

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
        object.__setattr__(self, "sites", dict(self.sites))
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
