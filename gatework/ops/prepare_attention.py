"""What an attention layer makes of one token's projection: norms, rotation and the cache."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from gatework.formats.floats import wide
from gatework.ops.backends import AMPERE, Backend, kernels
from gatework.ops.dispatch import Implementations, Kernel, Plain, dispatch, with_gradient_of
from gatework.ops.norm import rms_norm, scaled_norm

type Slots = Float[Array, "B slots Hk D"]
type Norm = tuple[float, float] | None  # epsilon, and the weight's offset
type Weights = tuple[Float[Array, " D"] | None, Float[Array, " D"] | None]
type Results = tuple[Float[Array, "B 1 H D"], Slots, Slots]

_KERNEL_STEP, _KERNEL_SIZE = 32, 512


class Settings(NamedTuple):
    heads: int  # of queries
    gated: bool  # whether each is followed by a gate
    q_norm: Norm
    k_norm: Norm
    value_eps: float | None
    frequencies: tuple[float, ...]
    gain: float
    wraps: bool = False  # whether the cache is a ring. Otherwise a token past its end is dropped


def rotated(
    x: Float[Array, "B T H D"],
    positions: Int32[Array, "#B T"],
    frequencies: tuple[float, ...],
    gain: float,
) -> Float[Array, "B T H D"]:
    pairs, dtype = len(frequencies), wide(x.dtype)
    angles = positions[..., None, None].astype(dtype) * np.array(frequencies, dtype)
    cos, sin = gain * jnp.cos(angles), gain * jnp.sin(angles)
    first, second, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
    turned = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate([*(half.astype(x.dtype) for half in turned), rest], axis=-1)


def prepare_attention(
    settings: Settings,
    projected: Float[Array, "B 1 heads D"],
    keys: Slots,
    values: Slots,
    positions: Int32[Array, " B"],
    weights: Weights,
    *,
    backend: Backend = "auto",
) -> Results:
    """Gives the queries, and the cache with the token in its slot.

    Keys follow the queries in `projected`. Its last heads are the values, and may be the same.
    """
    arrays = projected, keys, values, positions, weights
    return dispatch("attention_inputs", _IMPLEMENTATIONS, backend, settings, *arrays)


def has_kernel(settings: Settings, *arrays: Any) -> bool:
    return not _IMPLEMENTATIONS[0].limit(settings, *arrays)


def _xla(settings: Settings, projected: Array, keys: Array, values: Array, *rest: Any) -> Results:
    def prepared(x: Array, norm: Norm, weight: Array) -> Array:
        x = scaled_norm(x, weight, *norm, "xla") if norm else x
        return rotated(x, positions[:, None], settings.frequencies, settings.gain)

    (positions, weights), (batch, slots, count, _) = rest, keys.shape
    queries, others = jnp.split(projected, [settings.heads * (1 + settings.gated)], axis=2)
    q = prepared(queries[:, :, :: 1 + settings.gated], settings.q_norm, weights[0])
    k, v = prepared(others[:, :, :count], settings.k_norm, weights[1]), others[:, :, -count:]
    v = v if settings.value_eps is None else rms_norm(v, settings.value_eps).astype(v.dtype)
    place = jnp.arange(batch), positions % slots if settings.wraps else positions
    return q, keys.at[place].set(k[:, 0], mode="drop"), values.at[place].set(v[:, 0], mode="drop")


@with_gradient_of(_xla)
def _gpu(settings: Settings, *arrays: Any) -> Results:
    return kernels("gpu", "prepare_attention").one_token(*arrays, **settings._asdict())


def _limit(settings: Settings, projected: Array, *_: Any) -> str | None:
    size, pairs = projected.shape[-1], len(settings.frequencies)
    if size % _KERNEL_STEP or pairs % _KERNEL_STEP or size > _KERNEL_SIZE:
        return f"the kernel takes heads up to {_KERNEL_SIZE}, in parts of {_KERNEL_STEP}"
    return None


_IMPLEMENTATIONS: Implementations[Settings, Array, Array, Array, Array, Weights, Results] = [
    Kernel(AMPERE, _gpu, _limit),
    Plain(_xla),
]
