"""Keys and values of past tokens: all of them, or a ring of the latest window."""

import dataclasses
import functools
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from gatework.formats import Precision
from gatework.formats.stored import Stored, can_store, store
from gatework.layers.caches import ByRow
from gatework.layers.mesh import Split
from gatework.layers.run import Run
from gatework.ops.attention import PAGE
from gatework.ops.backends import invariant

HEADS = "batch - heads"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Visible:
    """The arguments that attention takes besides the queries."""

    keys: Float[Array, "B S Hk D"] | Stored
    values: Float[Array, "B S Hk D"] | Stored
    offsets: Int32[Array, " B"] | None
    window: int | None = dataclasses.field(metadata={"static": True})
    pages: Int32[Array, "B pages"] | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache(ByRow):
    """A token at position p is in slot p. A row's length says which slots count."""

    keys: Float[Array, "B slots Hk D"] | Stored
    values: Float[Array, "B slots Hk D"] | Stored
    holds_all: ClassVar[bool] = True

    def cleared(self, rows: Bool[Array, " B"]) -> Self:
        return self

    def narrowed(self, policy: Precision) -> Self:
        format = policy.kv_cache
        rounded_again = any(policy.format_at(f"mixer.{x}") is not None for x in ("keys", "values"))
        if format is None or rounded_again or not can_store(format, self.keys.dtype):
            return self
        shapes = jax.eval_shape(lambda keys: store(keys, format), self.keys)
        keys, values = (jax.tree.map(jnp.zeros_like, shapes) for _ in "kv")
        return dataclasses.replace(self, keys=keys, values=values)

    def with_spare(self, tokens: int) -> Self:
        return self

    def rewind(self, tokens: Int32[Array, " B"]) -> Self:
        return self

    def placed(self, split: Split) -> Self:
        return split.constrain(self, HEADS)

    def append(self, new: "KVCache", run: Run, split: Split) -> tuple[Visible, Self]:
        updated = self._written(new, run.positions, run)
        return Visible(updated.keys, updated.values, run.offsets, None), updated

    def up_to(self, positions: Int32[Array, " B"]) -> Visible:
        """For one token, which the cache already holds."""
        return Visible(self.keys, self.values, positions, None)

    @property
    def wraps(self) -> bool:
        return False

    def visible_as_stored(self) -> bool:
        """Whether one more token needs only to be put in its slot, for `up_to`."""
        return not isinstance(self.keys, Stored)

    def _written(self, new: "KVCache", places: Int32[Array, "B T"], run: Run) -> Self:
        if run.counts is None and new.keys.shape[:2] == (1, 1):
            # A scatter would take three kernels. Only a row that has overflowed is out of range.
            put = functools.partial(
                lax.dynamic_update_slice_in_dim, start_index=places[0, 0], axis=1
            )
            keys, values = jax.tree.map(put, (self.keys, self.values), (new.keys, new.values))
            return dataclasses.replace(self, keys=keys, values=values)
        slots, steps = self.keys.shape[1], jnp.arange(run.length)
        counts = run.length if run.counts is None else run.counts[:, None]
        places = jnp.where((steps < counts) & (steps >= counts - slots), places, slots)
        keys, values = _write(self.keys, places, new.keys), _write(self.values, places, new.values)
        return dataclasses.replace(self, keys=keys, values=values)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ring(KVCache):
    """A token at position p is in slot p % slots. One shorter than `window` never wraps."""

    window: int = dataclasses.field(metadata={"static": True})
    holds_all: ClassVar[bool] = False

    def with_spare(self, tokens: int) -> Self:
        """A ring with more slots than its window still holds the window of an earlier token."""
        return jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, tokens), (0, 0), (0, 0))), self)

    def up_to(self, positions: Int32[Array, " B"]) -> Visible:
        """A full ring holds exactly that token's window, and attention ignores its order."""
        return super().up_to(jnp.minimum(positions, self.keys.shape[1] - 1))

    @property
    def wraps(self) -> bool:
        return self.keys.shape[1] >= self.window

    def visible_as_stored(self) -> bool:
        return super().visible_as_stored() and self.keys.shape[1] <= self.window

    def append(self, new: KVCache, run: Run, split: Split) -> tuple[Visible, Self]:
        slots, offsets = self.keys.shape[1], run.offsets
        if offsets is None or not self.wraps:
            return super().append(new, run, split)
        updated = self._written(new, run.positions % slots, run)
        if run.length == 1 and slots == self.window and not invariant.value:
            return updated.up_to(offsets), updated

        # Early queries need entries that this piece overwrote. So they get the old ring in order,
        # and the piece after it.
        # For one order of summation, a key keeps the place in its tile that it has with no cache.
        tile = PAGE if invariant.value else 1
        held = offsets - jnp.maximum(offsets - slots, 0) // tile * tile
        from_piece = jnp.arange(slots + tile - 1 + run.length) - held[:, None]
        sources = jnp.where(
            from_piece < 0, (offsets[:, None] + from_piece) % slots, slots + from_piece
        )
        keys, values = _read((self.keys, self.values), (new.keys, new.values), sources)
        return Visible(keys, values, held, self.window), updated


# Mapped over the rows, so that XLA sees that a row never leaves its device.
@jax.vmap
def _write[T](old: T, places: Array, new: T) -> T:
    return jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop"), old, new)


@jax.vmap
def _read[T](first: T, second: T, places: Array) -> T:
    return jax.tree.map(lambda *x: jnp.concatenate(x).at[places].get(mode="clip"), first, second)
