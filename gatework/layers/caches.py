"""What a model remembers between calls, and the operations on its rows."""

import collections
import dataclasses
from typing import Any, ClassVar, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32, Shaped

from gatework.formats.sizes import bytes_of

type Rows = Int32[Array, " N"]


class MixerCache(Protocol):
    """One mixer's memory of a batch of rows, as a pytree. `Mixer.init_cache` starts it.

    It may also have `narrowed(policy)`, which gives an empty cache in the formats of the layer's
    policy, where those are narrower; and `for_decoding()`, which gives one that is quicker in a
    large batch, and from then on takes only `put` and single tokens.
    """

    @property
    def holds_all(self) -> bool:
        """Whether it keeps every token, and so can go back any way with no spare."""

    def take(self, rows: Rows) -> "MixerCache":
        """These rows, in this order, as `init_cache` lays them out. A row may repeat."""

    def put(self, rows: Rows, source: "MixerCache") -> Self:
        """With these rows replaced by what `take` gave, from a cache of any `max_length`.

        The tokens must fit. A row past the last is dropped.
        """

    def cleared(self, rows: Bool[Array, " B"]) -> Self:
        """Ready for these rows to start again."""

    def with_spare(self, tokens: int) -> Self:
        """Of an empty cache: one that keeps enough to go back by this many tokens."""

    def rewind(self, tokens: Int32[Array, " B"]) -> Self:
        """Forgets each row's latest tokens. Those use up the spare, and new ones restore it."""


class ByRow:
    """For a cache whose arrays all have the rows as their first axis, and start as zeros."""

    holds_all: ClassVar[bool] = False

    def take(self, rows: Rows) -> Self:
        return jax.tree.map(lambda array: array[rows], self)

    def put(self, rows: Rows, source: MixerCache) -> Self:
        def put(old: Array, new: Array) -> Array:
            return old.at[rows].set(fitted(new, old.shape[1]), mode="drop")

        return jax.tree.map(put, self, source)

    def cleared(self, rows: Bool[Array, " B"]) -> Self:
        return jax.tree.map(lambda x: jnp.where(rows.reshape(-1, *[1] * (x.ndim - 1)), 0, x), self)


def fitted(x: Shaped[Array, "B N *rest"], size: int) -> Shaped[Array, "B size *rest"]:
    """Cut, or padded with zeros: a NaN that an earlier row left would outlast a weight of 0."""
    return jnp.pad(x[:, :size], [(0, 0), (0, max(size - x.shape[1], 0))] + [(0, 0)] * (x.ndim - 2))


def shifted_in(
    latest: Shaped[Array, "B N *rest"],
    new: Shaped[Array, "B T *rest"],
    counts: Int32[Array, " B"] | None,
) -> Shaped[Array, "B N *rest"]:
    """The N latest entries of each row, after its first `counts` new ones (None: all)."""
    both = jnp.concatenate([latest, new], axis=1)
    if counts is None:
        return both[:, new.shape[1] :]
    return jax.vmap(lambda row, count: row[count + jnp.arange(latest.shape[1])])(both, counts)


def shifted_back(
    latest: Shaped[Array, "B N *rest"], tokens: Int32[Array, " B"]
) -> Shaped[Array, "B N *rest"]:
    """Drops each row's last entries. Zeros come in before the first."""
    return shifted_in(jnp.zeros_like(latest), latest, latest.shape[1] - tokens)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Cache:
    """What a model remembers of the tokens so far. A layer that keeps nothing has None."""

    lengths: Int32[Array, " B"]  # unmasked tokens in each row
    layers: tuple[MixerCache | None, ...]
    max_length: int = dataclasses.field(metadata={"static": True})

    def __repr__(self) -> str:
        """A line for each kind of layer. No value is read but the lengths."""
        if not all(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(self)):  # such as shardings
            return f"Cache({self.lengths!r}, {self.layers!r}, {self.max_length})"
        kinds = collections.Counter(
            f"{type(layer).__name__}: {', '.join(map(_described, jax.tree.leaves(layer)))}"
            for layer in self.layers
            if layer
        )
        head = f"Cache: lengths {_lengths(self.lengths)} of {self.max_length}"
        lines = (f"  {count} x {kind}" for kind, count in kinds.items())
        return "\n".join([f"{head}, {bytes_of(self.layers) / 1e6:,.2f} MB", *lines])


def _described(x: Array) -> str:
    return f"{x.dtype}{list(x.shape)}"


def _lengths(x: Array) -> str:
    concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    readable = concrete and not x.is_deleted() and x.is_fully_addressable
    return np.array2string(np.array(x), threshold=8, separator=", ") if readable else _described(x)


def take_rows(cache: Cache, rows: Rows) -> Cache:
    layers = tuple(layer and layer.take(rows) for layer in cache.layers)
    return Cache(cache.lengths[rows], layers, cache.max_length)


def put_rows(cache: Cache, rows: Rows, source: Cache) -> Cache:
    pairs = zip(cache.layers, source.layers, strict=True)
    layers = tuple(old and new and old.put(rows, new) for old, new in pairs)
    return Cache(cache.lengths.at[rows].set(source.lengths, mode="drop"), layers, cache.max_length)


def clear_rows(cache: Cache, rows: Bool[Array, " B"]) -> Cache:
    layers = tuple(layer and layer.cleared(rows) for layer in cache.layers)
    return Cache(jnp.where(rows, 0, cache.lengths), layers, cache.max_length)


def holds_all(cache: Cache) -> bool:
    return all(layer.holds_all for layer in cache.layers if layer)


def sharing(prefix: Cache, whole: Cache) -> Cache:
    """`prefix`, in the memory of `whole` wherever that still holds the earlier tokens."""
    pairs = zip(prefix.layers, whole.layers, strict=True)
    layers = tuple(other if own and own.holds_all else own for own, other in pairs)
    return dataclasses.replace(prefix, layers=layers)


def with_spare(cache: Cache, tokens: int) -> Cache:
    layers = tuple(layer and layer.with_spare(tokens) for layer in cache.layers)
    return dataclasses.replace(cache, layers=layers)


def for_decoding(cache: Cache) -> Cache:
    def prepared(layer: Any) -> MixerCache | None:
        return layer.for_decoding() if hasattr(layer, "for_decoding") else layer

    return dataclasses.replace(cache, layers=tuple(map(prepared, cache.layers)))


def rewind(cache: Cache, tokens: Int32[Array, " B"]) -> Cache:
    layers = tuple(layer and layer.rewind(tokens) for layer in cache.layers)
    return Cache(cache.lengths - tokens, layers, cache.max_length)
