"""Where a model rounds."""

import dataclasses
import fnmatch
import numbers
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NoReturn

from gatework.formats.floats import plain
from gatework.formats.functions import Function
from gatework.formats.scaled import Scaled
from gatework.formats.vocabulary import FormatLike, frozen, number_format

type Rounding = Literal["once", "activation", "stepwise"]
type ByGlob = Mapping[str, FormatLike | None]

ROUNDINGS = ("once", "activation", "stepwise")
_OUTER_SITES = "embed", "mixer", "routing", "ffn", "residual", "logits"


class _Frozen(dict[str, FormatLike | None]):
    """A policy is a key in jit's cache, so a change would bring back a stale program."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "A Precision cannot change. Make another, as dataclasses.replace(policy, sites=...)."
        )

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type, tuple[dict[str, FormatLike | None]]]:
        return type(self), (dict(self),)


@dataclasses.dataclass(frozen=True)
class Precision:
    """A model's rounding policy, which cannot change. Formats are those that `round_to` takes.

    Attributes:
        rounding: how the gated activations round.
        state: the format of the delta state, applied whenever it is stored.
        kv_cache: the format of keys and values; None keeps the model's dtype.
        router: the format of the router's logits.
        sites: formats for the sites that match each glob. The last match wins, and may be None.
        weights: the same for matrices, which are rounded as they are used.
        accumulator: (format, every). The running sum of each product with a matrix is rounded
            after each `every` terms, and at its end.
        seed: makes every format here round stochastically.
        invariant: a token's logits have the same bits however it is batched, padded, prefilled
            or decoded.
    """

    rounding: Rounding = "once"
    state: FormatLike = "float32"
    kv_cache: FormatLike | None = None
    router: FormatLike = "float32"
    sites: ByGlob = dataclasses.field(default_factory=dict)
    weights: ByGlob = dataclasses.field(default_factory=dict)
    accumulator: tuple[FormatLike, int] | None = None
    seed: int | None = None
    invariant: bool = False

    def __post_init__(self) -> None:
        if self.rounding not in ROUNDINGS:
            raise ValueError(f"Precision: rounding={self.rounding!r} must be one of {ROUNDINGS}.")
        if self.seed is not None and not _is_count(self.seed, 0):
            raise ValueError(f"Precision: seed={self.seed!r} must be an int of 0 or more, or None.")
        fields = {
            "state": self._checked("state", self.state),
            "kv_cache": None if self.kv_cache is None else self._checked("kv_cache", self.kv_cache),
            "router": self._checked("router", self.router),
            "sites": self._by_glob("sites"),
            "weights": self._by_glob("weights"),
            "accumulator": self._accumulator(),
            "seed": plain(self.seed),
        }
        for name, value in fields.items():
            object.__setattr__(self, name, value)
        if not isinstance(self.invariant, bool):
            raise TypeError(f"Precision: invariant={self.invariant!r} must be True or False.")
        if self.invariant and (obstacle := self._against_invariance()):
            raise ValueError(
                f"Precision: invariant=True cannot hold, since {obstacle}. Leave one out."
            )

    def _against_invariance(self) -> str | None:
        rounded = {glob.rstrip("*").rpartition(".")[2] for glob, f in self.sites.items() if f}
        if self.state != "float32" or any(word.endswith("state") for word in rounded):
            return "a state's format rounds after each call, and so after each decoded token"
        if any(word.endswith("pattern") for word in rounded):
            return "a rounded pattern is summed in an order that XLA chooses"
        return (
            "an accumulator's runs are summed in an order that XLA chooses"
            if self.accumulator
            else None
        )

    def _checked(self, field: str, format: Any, glob: str = "") -> FormatLike:
        format = frozen(format)
        if isinstance(format, Function) and self.seed is not None and not format.takes_key:
            raise ValueError(
                f"Precision: with a seed, the function {format!r} in {field} must take a `key`."
            )
        if field != "weights":
            is_state = field == "state" or glob.endswith("state")
            _require_causal(f"Precision: {field}", format, is_state)
        return format

    def _by_glob(self, field: str) -> _Frozen:
        given = getattr(self, field)
        if not isinstance(given, Mapping) or not all(isinstance(glob, str) for glob in given):
            raise TypeError(
                f"Precision: {field}={given!r} must map globs to formats, such as "
                "{'layers.*': 'mxfp8'}."
            )
        return _Frozen(
            {glob: f if f is None else self._checked(field, f, glob) for glob, f in given.items()}
        )

    def _accumulator(self) -> tuple[FormatLike, int] | None:
        if (pair := self.accumulator) is None:
            return None
        paired = isinstance(pair, tuple | list) and len(pair) == 2
        if not paired or isinstance(pair[0], numbers.Number) or not _is_count(pair[1], 1):
            raise ValueError(
                f"Precision: accumulator={pair!r} must be (format, every), such as ('float16', 32)."
            )
        return self._checked("accumulator", pair[0]), int(pair[1])

    def __hash__(self) -> int:
        return hash((self.rounding, *self.sites, *self.weights))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Precision) or vars(self) != vars(other):
            return False
        # Equal dicts may differ in order, and here the order decides.
        return [*self.sites, *self.weights] == [*other.sites, *other.weights]

    def format_at(self, site: str) -> FormatLike | None:
        matches = [f for glob, f in self.sites.items() if site_matches(site, glob)]
        return matches[-1] if matches else None


def is_inner(site: str) -> bool:
    return site.rpartition(".")[2] not in _OUTER_SITES


def site_matches(site: str, glob: str) -> bool:
    """A glob reaches an inner site only if it spells the last word, so "*" leaves kernels fused."""
    spelled = not is_inner(site) or glob.rstrip("*").endswith(site.rpartition(".")[2])
    return spelled and fnmatch.fnmatchcase(site, glob)


def weight_matches(path: str, glob: str) -> bool:
    """The glob may leave out ".weight"."""
    return any(fnmatch.fnmatchcase(name, glob) for name in (path, path.removesuffix(".weight")))


def weight_format(policy: Precision, path: str) -> FormatLike | None:
    matches = [f for glob, f in policy.weights.items() if weight_matches(path, glob)]
    return matches[-1] if matches else None


def seed_of(policy: Precision, name: str) -> int | None:
    """A seed for each named place, so that no two share their noise."""
    return None if policy.seed is None else zlib.crc32(f"{policy.seed} {name}".encode()) >> 1


def within(
    policy: Precision, prefix: str, sites: Iterable[str], weights: Iterable[str]
) -> Precision:
    """The policy of one layer, in its own names. Layers that round alike then share a program."""
    at_sites = {name: policy.format_at(prefix + name) for name in sites}
    of_weights = {name: weight_format(policy, prefix + name) for name in weights}
    return dataclasses.replace(
        policy,
        sites={name: f for name, f in at_sites.items() if f is not None},
        weights={name: f for name, f in of_weights.items() if f is not None},
        seed=seed_of(policy, prefix),
    )


def _require_causal(where: str, format: FormatLike, is_state: bool) -> None:
    """Refuses a scale that several tokens would set. A state's tiles lie within one row's head."""
    if not isinstance(format, Scaled) or not number_format(format).spans_rows:
        return
    if format.block == "tensor":
        raise ValueError(
            f"{where}: {format!r} would let later tokens and other rows set a token's scale. Use "
            "block='row', or fix the scale: gw.precision.ranges(model, tokens).calibrated(format)."
        )
    if not is_state:
        raise ValueError(
            f"{where}: the tiles of {format!r} would span several tokens. Use a group size."
        )


def _is_count(value: Any, least: int) -> bool:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return whole and value >= least
