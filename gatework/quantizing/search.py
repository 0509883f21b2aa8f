"""Chooses each group's scale and bias to lose least, where some columns matter more."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from gatework.formats import Quantized
from gatework.formats.packed.protocol import Fields, Groups, PerGroup
from gatework.formats.packing import in_runs

# Of the most that a range may shrink. A wider range helps where a scale is a power of two.
_SHRINKS = np.array([0, 0.15, 0.3, 0.45, 0.6, 0.8, 1, -1], np.float32)
_REFITS = 3


def searched(
    weight: Float[Array, "rows in"], nearest: Quantized, costs: Float[Array, " in"]
) -> Quantized:
    """`nearest` with other scales and biases. Its codes are then out of date."""
    format = nearest.packed_format
    if format.spans_rows:  # these rows alone cannot change what all share
        return nearest
    groups, costs = in_runs(weight, nearest.group_size), in_runs(costs, nearest.group_size)

    def stored(fields: Fields) -> Fields:
        factors = fields[1:3], (nearest.scales, nearest.biases)
        scales, biases = jax.tree.map(lambda new, old: new.astype(old.dtype), *factors)
        return Fields(nearest.codes, scales, biases, fields.outer)

    def rounded(fields: Fields) -> tuple[Groups, PerGroup]:
        scales, biases = jax.tree.map(lambda x: x[..., None], fields.factors())
        codes = format.nearest(groups, scales, biases)
        errors = format.decode(codes, scales, biases) - groups
        loss = (costs * jnp.square(errors)).sum(axis=-1)
        return format.element(codes), jnp.where(jnp.isnan(loss), jnp.inf, loss)

    # A group's scale and bias follow from its ends, and these are far fewer to encode.
    ends = jnp.stack([groups.min(axis=-1), groups.max(axis=-1)], axis=-1)
    ratios = 1 - jnp.asarray(_SHRINKS) * 4 / (2**format.bits + 4)
    losses = lax.map(lambda ratio: rounded(stored(format.encode(ends * ratio)))[1], ratios)
    best = stored(format.encode(ends * ratios[losses.argmin(axis=0), None]))

    def refit(_: Any, state: tuple[Fields, Fields, PerGroup]) -> tuple[Fields, Fields, PerGroup]:
        trial, best, least = state
        elements, loss = rounded(trial)
        chosen = jax.tree.map(lambda *x: jnp.where(loss < least, *x), trial[1:3], best[1:3])
        fitted = _least_squares(elements, groups, costs, format.has_biases)
        return stored(fitted), Fields(best.codes, *chosen), jnp.minimum(loss, least)

    if format.trainable:
        start = best, best, jnp.full_like(losses[0], jnp.inf)
        best = lax.fori_loop(0, _REFITS + 1, refit, start)[1]
    return dataclasses.replace(nearest, scales=best.scales, biases=best.biases, outer=best.outer)


def _least_squares(elements: Groups, groups: Groups, costs: Array, has_biases: bool) -> Fields:
    """NaN where a group's elements are all alike."""

    def mean(x: Array) -> PerGroup:
        return (costs * x).sum(axis=-1) / costs.sum(axis=-1)

    centred = elements - mean(elements)[..., None] if has_biases else elements
    scales = mean(centred * groups) / mean(jnp.square(centred))
    return Fields(elements, scales, mean(groups) - scales * mean(elements) if has_biases else None)
