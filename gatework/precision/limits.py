"""What a format cannot hold of a site's values."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gatework.formats.rounding import round_to, widen
from gatework.formats.vocabulary import FormatLike, number_format
from gatework.ops import Routing


class Losses(NamedTuple):
    saturated: float  # the share of values; NaN for a function, whose limit is not known
    flushed: float  # the share that are not zero, and become zero
    largest: float  # the largest magnitude that saturates, or 0
    becomes: float  # and what that is rounded to


def floats_of(value: Any) -> Any:
    return value.weights if isinstance(value, Routing) else value


def losses(site: str, values: Float[np.ndarray, "tokens *rest"], format: FormatLike) -> Losses:
    """Each row is rounded by itself, as in a model. `format` is from a `Precision`."""
    rows = values.reshape(-1, *values.shape[-3 if site.endswith("state") else -1 :])
    saturated, flushed, largest, becomes = jax.device_get(_losses(rows, format))
    share = math.nan if saturated is None else saturated.sum(dtype=float) / rows.size
    return Losses(share, flushed.sum(dtype=float) / rows.size, float(largest), float(becomes))


def joined(parts: Sequence[Losses], sizes: Sequence[int]) -> Losses:
    saturated, flushed = np.average([part[:2] for part in parts], axis=0, weights=sizes)
    return Losses(saturated, flushed, *max(part[2:] for part in parts))


@functools.partial(jax.jit, static_argnums=1)
def _losses(rows: Array, format: FormatLike) -> tuple[Array | None, Array, Array, Array]:
    rounded = jax.vmap(lambda row: round_to(row, format))(rows)
    saturated = jax.vmap(number_format(format).saturated)(widen(rows))
    flushed = ((rows != 0) & (rounded == 0)).sum(axis=-1)
    if saturated is None:
        return None, flushed, jnp.zeros(()), jnp.zeros(())
    sizes = jnp.where(saturated, jnp.abs(rows), 0).ravel()
    becomes = jnp.abs(rounded.ravel()[sizes.argmax()])
    return saturated.sum(axis=-1), flushed, sizes.max(), becomes
