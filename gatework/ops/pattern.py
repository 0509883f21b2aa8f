"""Attention in two halves, in plain JAX, for one who wants the weights between them."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from gatework.formats.floats import wide

type Pattern = Float[Array, "B H T S"]
type Seen = Bool[Array, "B 1 T S"]

_HIDDEN = -1e30  # finite, so that padding which sees no key gives no NaN


@jax.named_scope("attention_pattern")
def pattern_of(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B S Hk D"],
    offsets: Int32[Array, " B"] | None,
    pages: Int32[Array, "B pages"] | None,
    *,
    scale: float,
    window: int | None,
) -> tuple[Pattern, Seen]:
    """The weights, and which keys each query sees. The arguments are those of `attention`."""
    k, (batch, length, heads, size) = _own(k, pages), q.shape
    starts = jnp.zeros(batch, jnp.int32) if offsets is None else offsets
    age = (starts[:, None] + jnp.arange(length))[:, None, :, None] - jnp.arange(k.shape[1])
    seen = age >= 0 if window is None else (age >= 0) & (age < window)
    grouped = q.reshape(batch, length, k.shape[2], -1, size)
    scores = _einsum("bthgd,bshd->bhgts", grouped, k).reshape(batch, heads, length, -1)
    return jax.nn.softmax(jnp.where(seen, scores * scale, _HIDDEN)), seen


def mixed_by(
    pattern: Pattern, seen: Seen, v: Float[Array, "B S Hk D"], pages: Int32[Array, "B pages"] | None
) -> Float[Array, "B T H D"]:
    """A key that a query does not see gets no weight, whatever the pattern says."""
    batch, heads, length, keys = pattern.shape
    # A slot that no query sees may hold another row's NaN, which a weight of 0 would keep.
    v = jnp.where(seen.any(axis=(1, 2))[..., None, None], _own(v, pages), 0)
    weights = jnp.where(seen, pattern, 0).astype(v.dtype)
    out = _einsum("bhgts,bshd->bthgd", weights.reshape(batch, v.shape[2], -1, length, keys), v)
    return out.reshape(batch, length, heads, -1).astype(v.dtype)


def _own(x: Array, pages: Array | None) -> Float[Array, "B S Hk D"]:
    return x if pages is None else x[pages % len(x)].reshape(len(pages), -1, *x.shape[2:])


def _einsum(formula: str, a: Array, b: Array) -> Array:
    return jnp.einsum(formula, a, b, precision="highest", preferred_element_type=wide(a.dtype))
