"""One token of a gated delta layer, between its two products."""

from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float

from gatework.formats.rounding import narrow, widen
from gatework.ops.backends import AMPERE, HOPPER, Backend, invariant, kernels
from gatework.ops.convolution import History
from gatework.ops.dispatch import Implementations, Kernel, Plain, dispatch, with_gradient_of
from gatework.ops.gated_delta import gated_delta_step
from gatework.ops.norm import scaled_norm
from gatework.ops.prepare_delta import UNIT_EPS, gpu_limit, prepare_delta

_KERNEL_SIZE, _KERNEL_GROUP = 128, 4

type Results = tuple[Float[Array, "B 1 Hv V"], History, Float[Array, "B Hv K V"]]


class Weights(NamedTuple):
    taps: Float[Array, "channels 1 width"]
    a_log: Float[Array, " Hv"]
    dt_bias: Float[Array, " Hv"]
    norm: Float[Array, " V"]


class Settings(NamedTuple):
    keys: tuple[int, int]  # heads, and their size
    eps: float  # of the norm, as is the offset
    offset: float


def layer_step(
    settings: Settings,
    projected: Float[Array, "B 1 columns"],
    history: History,
    state: Float[Array, "B Hv K V"],
    weights: Weights,
    backend: Backend = "auto",
) -> Results:
    """`prepare_delta`, `gated_delta_step` and the gated norm. Gives the history and state too."""
    arrays = projected, history, state, weights
    return dispatch("gated_delta_step", _IMPLEMENTATIONS, backend, settings, *arrays)


def has_kernel(settings: Settings, *arrays: Any) -> bool:
    """Without one, the separate ops may still have theirs."""
    return not _IMPLEMENTATIONS[0].limit(settings, *arrays)


def _gated(projected: Array, weights: Weights, out: Array) -> Array:
    gate = projected[..., len(weights.taps) : -2 * len(weights.a_log)].reshape(out.shape)
    return narrow(jax.nn.silu(widen(gate)) * widen(out), out.dtype)


def _xla(
    settings: Settings, projected: Array, history: Array, state: Array, weights: Weights
) -> Results:
    keys, eps, offset = settings
    inputs, history = prepare_delta(projected, history, *weights[:3], keys=keys, backend="xla")
    q, k, v, g, beta = (x[:, 0] for x in inputs)
    out, state = gated_delta_step(q, k, v, g, beta, state, backend="xla")
    out = scaled_norm(out[:, None], weights.norm, eps, offset, "xla")
    return _gated(projected, weights, out), history, state


@with_gradient_of(_xla)
def _gpu(
    settings: Settings, projected: Array, history: Array, state: Array, weights: Weights
) -> Results:
    arrays = projected[:, 0], history, state, weights.taps[:, 0], *weights[1:]
    numbers = {"unit_eps": UNIT_EPS, "eps": settings.eps, "offset": settings.offset}
    # Longer calls are gated by XLA, whose sigmoid has other bits.
    step, gated = kernels("gpu", "gated_delta.layer_step").step, not invariant.value
    out, history, state = step(*arrays, **numbers, gated=gated)
    return out[:, None] if gated else _gated(projected, weights, out[:, None]), history, state


def _limit(
    settings: Settings, projected: Array, history: Array, state: Array, weights: Weights
) -> str | None:
    if HOPPER.why_absent() and not AMPERE.why_absent():
        return "the kernel needs a Hopper"
    if state.shape[2:] != (_KERNEL_SIZE, _KERNEL_SIZE):
        return f"the kernel takes keys and values of size {_KERNEL_SIZE}"
    if state.shape[1] > _KERNEL_GROUP * settings.keys[0]:
        return f"the kernel takes up to {_KERNEL_GROUP} value heads for a key head"
    # Its bits are those of the kernel for longer calls, so they must take that one.
    return gpu_limit(settings.keys, projected, history, *weights) if invariant.value else None


_IMPLEMENTATIONS: Implementations[Settings, Array, Array, Array, Weights, Results] = [
    Kernel(HOPPER, _gpu, _limit, invariant=True),
    Plain(_xla),
]
