"""Keys and values of past tokens: all of them, or a ring of the latest window."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from gatework.layers.caches import ByRow
from gatework.layers.run import Run


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache(ByRow):
    """A token at position p is in slot p % slots. Only a ring ever wraps."""

    keys: Float[Array, "B slots Hk D"]
    values: Float[Array, "B slots Hk D"]

    def with_spare(self, tokens: int) -> "KVCache":
        """A ring with more slots than its window still holds the window of an earlier token."""
        return jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, tokens), (0, 0), (0, 0))), self)

    def rewind(self, tokens: Int32[Array, " B"]) -> "KVCache":
        return self  # a row's length says which slots count


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Visible:
    """The arguments that attention takes besides the queries."""

    keys: Float[Array, "B S Hk D"]
    values: Float[Array, "B S Hk D"]
    offsets: Int32[Array, " B"] | None
    window: int | None = dataclasses.field(metadata={"static": True})


def append(
    cache: KVCache | None, new: KVCache, run: Run, window: int | None
) -> tuple[Visible, KVCache | None]:
    if cache is None or run.offsets is None:
        return Visible(new.keys, new.values, None, window), None
    slots = cache.keys.shape[1]
    is_ring = window is not None and slots >= window
    steps, counts = (
        jnp.arange(run.length),
        run.length if run.counts is None else run.counts[:, None],
    )
    places = run.positions % slots if is_ring else run.positions
    places = jnp.where((steps < counts) & (steps >= counts - slots), places, slots)
    updated = jax.tree.map(lambda old, x: _write(old, places, x), cache, new)
    if not is_ring:
        return Visible(updated.keys, updated.values, run.offsets, None), updated
    if run.length == 1 and slots == window:
        # The ring now holds exactly this token's window, and attention ignores its order.
        offsets = jnp.minimum(run.offsets, slots - 1)
        return Visible(updated.keys, updated.values, offsets, None), updated

    # Early queries need entries that this piece overwrote, so put the old ring in order, and the
    # piece after it.
    held = jnp.minimum(run.offsets, slots)
    from_piece = jnp.arange(slots + run.length) - held[:, None]
    sources = jnp.where(
        from_piece < 0, (run.offsets[:, None] + from_piece) % slots, slots + from_piece
    )
    lined_up = jax.tree.map(lambda *both: _read(jnp.concatenate(both, axis=1), sources), cache, new)
    return Visible(lined_up.keys, lined_up.values, held, window), updated


# Mapped over the rows, so that XLA sees that a row never leaves its device.
@jax.vmap
def _write(old: Array, places: Array, new: Array) -> Array:
    return old.at[places].set(new, mode="drop")


@jax.vmap
def _read(row: Array, places: Array) -> Array:
    return row.at[places].get(mode="clip")
