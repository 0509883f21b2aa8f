"""A gated delta layer between its two products, for a token or a draft's few."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gatework.formats.rounding import narrow, widen
from gatework.ops.backends import AMPERE, HOPPER, Backend, invariant, kernels
from gatework.ops.dispatch import Implementations, Kernel, Plain, dispatch, with_gradient_of
from gatework.ops.gated_delta import gated_delta
from gatework.ops.norm import scaled_norm
from gatework.ops.prepare_delta import UNIT_EPS, gpu_limit, prepare_delta

_KERNEL_SIZE, _KERNEL_GROUP, _KERNEL_TOKENS = 128, 4, 8


class Memory(NamedTuple):
    """With `pending` tokens, which are as many as a call has, the state lags by them."""

    history: Float[Array, "B earlier channels"]  # the convolution's latest inputs
    state: Float[Array, "B Hv K V"]
    pending: tuple[Array, ...] = ()  # k, v, g and beta


class Weights(NamedTuple):
    taps: Float[Array, "channels 1 width"]
    a_log: Float[Array, " Hv"]
    dt_bias: Float[Array, " Hv"]
    norm: Float[Array, " V"]


class Settings(NamedTuple):
    keys: tuple[int, int]  # heads, and their size
    eps: float  # of the norm, as is the offset
    offset: float


type Results = tuple[Float[Array, "B T Hv V"], Memory]


def layer_step(
    settings: Settings,
    projected: Float[Array, "B T columns"],
    memory: Memory,
    weights: Weights,
    backend: Backend = "auto",
) -> Results:
    """`prepare_delta`, the rule token by token, and the gated norm."""
    arrays = projected, memory, weights
    return dispatch("gated_delta_step", _IMPLEMENTATIONS, backend, settings, *arrays)


def has_kernel(settings: Settings, *arrays: Any) -> bool:
    """Without one, the separate ops may still have theirs."""
    return not _IMPLEMENTATIONS[0].limit(settings, *arrays)


def _gated(projected: Array, weights: Weights, out: Array) -> Array:
    gate = projected[..., len(weights.taps) : -2 * len(weights.a_log)].reshape(out.shape)
    return narrow(jax.nn.silu(widen(gate)) * widen(out), out.dtype)


def _xla(settings: Settings, projected: Array, memory: Memory, weights: Weights) -> Results:
    def rule(tokens: Sequence[Array], state: Array) -> tuple[Array, Array]:
        return gated_delta(*tokens, initial_state=state, chunk_size=1, backend="xla")

    (keys, eps, offset), (history, state, pending) = settings, memory
    recent = history[:, history.shape[1] + 1 - weights.taps.shape[2] :]
    inputs = prepare_delta(projected, recent, *weights[:3], keys=keys, backend="xla")[0]
    history = jnp.concatenate([history, projected[..., : len(weights.taps)]], axis=1)
    state = rule((pending[0], *pending), state)[1] if pending else state
    out, latest = rule(inputs, state)
    out = _gated(projected, weights, scaled_norm(out, weights.norm, eps, offset, "xla"))
    kept = (state, inputs[1:]) if pending else (latest, ())
    return out, Memory(history[:, projected.shape[1] :], *kept)


@with_gradient_of(_xla)
def _gpu(settings: Settings, projected: Array, memory: Memory, weights: Weights) -> Results:
    numbers = {"unit_eps": UNIT_EPS, "eps": settings.eps, "offset": settings.offset}
    # Longer calls are gated by XLA, whose sigmoid has other bits.
    step, gated = kernels("gpu", "gated_delta.layer_step").step, not invariant.value
    out, *kept = step(projected, *memory, weights.taps[:, 0], *weights[1:], **numbers, gated=gated)
    return out if gated else _gated(projected, weights, out), Memory(*kept)


def _limit(settings: Settings, projected: Array, memory: Memory, weights: Weights) -> str | None:
    if HOPPER.why_absent() and not AMPERE.why_absent():
        return "the kernel needs a Hopper"
    if projected.shape[1] > _KERNEL_TOKENS:
        return f"the kernel takes up to {_KERNEL_TOKENS} tokens"
    if memory.state.shape[2:] != (_KERNEL_SIZE, _KERNEL_SIZE):
        return f"the kernel takes keys and values of size {_KERNEL_SIZE}"
    if memory.state.shape[1] > _KERNEL_GROUP * settings.keys[0]:
        return f"the kernel takes up to {_KERNEL_GROUP} value heads for a key head"
    # Its bits are those of the kernel for longer calls, so they must take that one.
    arrays = projected, memory.history, *weights
    return gpu_limit(settings.keys, *arrays) if invariant.value else None


_IMPLEMENTATIONS: Implementations[Settings, Array, Memory, Weights, Results] = [
    Kernel(HOPPER, _gpu, _limit, invariant=True),
    Plain(_xla),
]
