"""The delta rule's step for a large batch, where writing the states is a fifth of all traffic.

So a state is written only at every `SLOTS`-th token. In between, a journal keeps what each token
would have written, and a step replays that. An entry of zeros changes nothing.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, DTypeLike, Float, Int32

from gatework.ops import delta_rule
from gatework.ops.backends import AMPERE, Backend, kernels
from gatework.ops.dispatch import Implementations, Kernel, Plain, dispatch

SLOTS = 8
_KERNEL_KEYS, _KERNEL_VALUES = (32, 64, 96, 128), 64


class Journal(NamedTuple):
    keys: Float[Array, "B Hk slots K"]
    values: Float[Array, "B Hv slots V"]  # beta (v - k^T S)
    g: Float[Array, "B Hv slots"]


type Results = tuple[Float[Array, "B Hv V"], Float[Array, "B Hv K V"], Journal]


def empty_journal(
    state: Float[Array, "B Hv K V"], key_heads: int, dtype: DTypeLike
) -> Journal | None:
    """None if the kernel could not take it."""
    batch, heads, key_size, value_size = state.shape
    if key_size not in _KERNEL_KEYS or value_size % _KERNEL_VALUES or state.dtype != jnp.float32:
        return None
    values = jnp.zeros((batch, heads, SLOTS, value_size), state.dtype)
    return Journal(jnp.zeros((batch, key_heads, SLOTS, key_size), dtype), values, values[..., 0])


def journaled_step(
    token: Sequence[Array],
    state: Float[Array, "B Hv K V"],
    journal: Journal,
    positions: Int32[Array, " B"],
    backend: Backend,
) -> Results:
    """`gated_delta_step` of q, k, v, g and beta. A row's position says which slot is its next."""
    arrays: tuple[Any, Array, Journal, Array]
    arrays = tuple(token), state, journal, positions & SLOTS - 1
    return dispatch("gated_delta_step", _IMPLEMENTATIONS, backend, state.shape[2] ** -0.5, *arrays)


def _xla(scale: float, token: Any, state: Array, journal: Journal, entries: Array) -> Results:
    def by_head(keys: Array) -> Array:
        return delta_rule.for_value_heads(keys.astype(state.dtype), state.shape[1], False)[
            ..., None
        ]

    def where(rows: Array, new: Array, old: Array) -> Array:
        return jnp.where(rows.reshape(-1, 1, 1, 1), new, old)

    now, (q, k, v, g, beta) = state, token
    for slot in range(SLOTS - 1):
        key, value, decay = (x[:, :, slot] for x in journal)
        replayed = now * jnp.exp(decay)[..., None, None] + by_head(key) * value[:, :, None]
        now = where(slot < entries, replayed, now)
    value = beta[..., None] * (v - jnp.exp(g)[..., None] * (by_head(k) * now).sum(axis=2))
    out, now = delta_rule.step(q, k, v, g, beta, now, scale=scale, tiled=False)
    rows = jnp.arange(len(state))
    journal = jax.tree.map(
        lambda old, x: old.at[rows, :, entries].set(x), journal, Journal(k, value, g)
    )
    return out, where(entries == SLOTS - 1, now, state), journal


def _gpu(scale: float, *arrays: Any) -> Results:
    return kernels("gpu", "gated_delta.journal").step(*arrays, scale=scale)


_IMPLEMENTATIONS: Implementations[float, Any, Array, Journal, Array, Results] = [
    Kernel(AMPERE, _gpu, invariant=True),
    Plain(_xla),
]
