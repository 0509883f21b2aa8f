"""How far one run's values are from another's, token by token."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from gatework.formats.rounding import widen
from gatework.ops import Routing


@jax.jit
def relative_error(reference: Array | Routing, value: Array | Routing) -> Float[Array, "*tokens"]:
    """|value - reference| / |reference| for each token of [B, T, ...] or [N, size].

    A routing counts as the vector of every expert's weight, with 0 for those not chosen.
    """
    if isinstance(reference, Routing) and isinstance(value, Routing):
        same = reference.indices[..., :, None] == value.indices[..., None, :]
        kept = jnp.where(same, value.weights[..., None, :], 0).sum(axis=-1)
        gained = jnp.where(same.any(axis=-2), 0, value.weights)
        difference = jnp.concatenate([kept - reference.weights, gained], axis=-1)
        reference = reference.weights
    else:
        reference = widen(jnp.asarray(reference))
        difference = widen(jnp.asarray(value)) - reference
    if reference.ndim > 3:
        reference, difference = (x.reshape(*x.shape[:2], -1) for x in (reference, difference))
    size = jnp.linalg.norm(difference, axis=-1)
    return jnp.where(size == 0, 0, size / jnp.linalg.norm(reference, axis=-1))


@jax.jit
def kl_divergence(
    reference: Float[Array, "*tokens vocabulary"], logits: Float[Array, "*tokens vocabulary"]
) -> Float[Array, "*tokens"]:
    """KL(p || q) in nats, as the sum of p (q/p - 1 - log(q/p)).

    No term is negative, and errors in the two normalisers cancel to first order. The usual sum
    of p log(p/q) is all noise below about 1e-6 in float32.
    """
    log_p, log_q = jax.nn.log_softmax(reference), jax.nn.log_softmax(logits)
    p, gap = jnp.exp(log_p), log_q - log_p
    terms = jnp.where(gap < 1, p * (jnp.expm1(gap) - gap), jnp.exp(log_q) - p * (1 + gap))
    return jnp.maximum(terms, 0).sum(axis=-1)


class Prediction(NamedTuple):
    top1: Int32[Array, " tokens"]  # -1 if a logit is NaN
    log_prob: Float[Array, " tokens"]


@jax.jit
def prediction(
    logits: Float[Array, "tokens vocabulary"], targets: Int32[Array, " tokens"]
) -> Prediction:
    scores = jnp.take_along_axis(jax.nn.log_softmax(logits), targets[:, None], axis=-1)
    top1 = jnp.where(jnp.isnan(logits).any(axis=-1), -1, logits.argmax(axis=-1))
    return Prediction(top1, scores[:, 0])
