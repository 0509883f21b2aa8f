"""Keys and values of past tokens: all of them, or a ring of the latest window."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from gatework.layers.run import Run


class KVCache(NamedTuple):
    """A token at position p is in slot p % slots. Only a ring ever wraps."""

    keys: Float[Array, "B slots Hk D"]
    values: Float[Array, "B slots Hk D"]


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
        return Visible(*new, None, window), None
    slots = cache.keys.shape[1]
    is_ring = slots == window
    steps, counts = (
        jnp.arange(run.length),
        run.length if run.counts is None else run.counts[:, None],
    )
    places = run.positions % slots if is_ring else run.positions
    places = jnp.where((steps < counts) & (steps >= counts - slots), places, slots)
    updated = KVCache(*(_write(old, places, x) for old, x in zip(cache, new, strict=True)))
    if not is_ring:
        return Visible(*updated, run.offsets, None), updated
    if run.length == 1:
        # The ring now holds exactly this token's window, and attention ignores its order.
        return Visible(*updated, jnp.minimum(run.offsets, slots - 1), None), updated

    # Early queries need entries that the piece has overwritten: line up the old ring, then it.
    held = jnp.minimum(run.offsets, slots)
    from_piece = jnp.arange(slots + run.length) - held[:, None]
    sources = jnp.where(
        from_piece < 0, (run.offsets[:, None] + from_piece) % slots, slots + from_piece
    )
    keys, values = (
        _read(jnp.concatenate(pair, axis=1), sources) for pair in zip(cache, new, strict=True)
    )
    return Visible(keys, values, held, window), updated


# Mapped over the rows, so that XLA sees that a row never leaves its device.
@jax.vmap
def _write(old: Array, places: Array, new: Array) -> Array:
    return old.at[places].set(new, mode="drop")


@jax.vmap
def _read(row: Array, places: Array) -> Array:
    return row.at[places].get(mode="clip")
