"""What a model remembers between calls, and the operations on its rows."""

import dataclasses
from typing import Protocol, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32, Shaped

type Rows = Int32[Array, " N"]


class MixerCache(Protocol):
    """One mixer's memory of a batch of rows, as a pytree. `Mixer.init_cache` starts it."""

    def take(self, rows: Rows) -> Self:
        """These rows, in this order. A row may repeat."""

    def put(self, rows: Rows, source: Self) -> Self:
        """With these rows replaced by those of `source`, whose `max_length` may be smaller.

        A row past the last is dropped.
        """

    def with_spare(self, tokens: int) -> Self:
        """Of an empty cache: one that keeps enough to go back by this many tokens."""

    def rewind(self, tokens: Int32[Array, " B"]) -> Self:
        """Forgets each row's latest tokens. Those use up the spare, and new ones restore it."""


class ByRow:
    """`take` and `put` for a cache whose arrays all have the rows as their first axis."""

    def take(self, rows: Rows) -> Self:
        return jax.tree.map(lambda array: array[rows], self)

    def put(self, rows: Rows, source: Self) -> Self:
        def put(old: Array, new: Array) -> Array:
            return old.at[rows, : new.shape[1]].set(new, mode="drop")

        return jax.tree.map(put, self, source)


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
@dataclasses.dataclass(frozen=True)
class Cache:
    """What a model remembers of the tokens so far. A layer that keeps nothing has None."""

    lengths: Int32[Array, " B"]  # unmasked tokens in each row
    layers: tuple[MixerCache | None, ...]
    max_length: int = dataclasses.field(metadata={"static": True})


def take_rows(cache: Cache, rows: Rows) -> Cache:
    layers = tuple(layer and layer.take(rows) for layer in cache.layers)
    return Cache(cache.lengths[rows], layers, cache.max_length)


def put_rows(cache: Cache, rows: Rows, source: Cache) -> Cache:
    pairs = zip(cache.layers, source.layers, strict=True)
    layers = tuple(old and new and old.put(rows, new) for old, new in pairs)
    return Cache(cache.lengths.at[rows].set(source.lengths, mode="drop"), layers, cache.max_length)


def with_spare(cache: Cache, tokens: int) -> Cache:
    layers = tuple(layer and layer.with_spare(tokens) for layer in cache.layers)
    return dataclasses.replace(cache, layers=layers)


def rewind(cache: Cache, tokens: Int32[Array, " B"]) -> Cache:
    layers = tuple(layer and layer.rewind(tokens) for layer in cache.layers)
    return Cache(cache.lengths - tokens, layers, cache.max_length)
