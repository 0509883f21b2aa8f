"""What a gated delta layer makes of its projection, before the rule itself."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from gatework.formats.floats import wide
from gatework.ops.backends import AMPERE, Backend, if_able, kernels
from gatework.ops.convolution import History, convolve
from gatework.ops.dispatch import Implementations, Kernel, Plain, dispatch, with_gradient_of
from gatework.pallas_kernels.arrays import pad_last

_EXPLAINED_AS = "delta_inputs"  # the name that `explain` gives its users
UNIT_EPS = 1e-6
_KERNEL_SIZES = 32, 64, 128, 256
_KERNEL_TOKENS = 32  # for each block


class Inputs(NamedTuple):
    q: Float[Array, "B T Hk K"]
    k: Float[Array, "B T Hk K"]
    v: Float[Array, "B T Hv V"]
    g: Float[Array, "B T Hv"]
    beta: Float[Array, "B T Hv"]

    def without_padding(self, counts: Int32[Array, " B"] | None) -> "Inputs":
        """Tokens past each row's count leave the state as it is, provided that they are finite."""
        if counts is None:
            return self
        real = jnp.arange(self.g.shape[1]) < counts[:, None]
        g, beta = (jnp.where(real[..., None], gate, 0) for gate in (self.g, self.beta))
        return self._replace(g=g, beta=beta)


def prepare_delta(
    projected: Float[Array, "B T columns"],
    history: History,
    taps: Float[Array, "channels 1 width"],
    a_log: Float[Array, " Hv"],
    dt_bias: Float[Array, " Hv"],
    *,
    keys: tuple[int, int],
    counts: Int32[Array, " B"] | None = None,
    constrain: Callable[[Array], Array] | None = None,
    backend: Backend = "auto",
) -> tuple[Inputs, History]:
    """Convolves the first channels, and gives `from_convolved` and the next history.

    The kernel is for a model with no mesh.
    """
    arrays = projected, history, taps, a_log, dt_bias, counts
    if constrain is not None:
        return _xla(keys, *arrays, constrain)
    backend = if_able(backend, gpu=gpu_limit(keys, *arrays))
    return dispatch(_EXPLAINED_AS, _IMPLEMENTATIONS, backend, keys, *arrays)


def from_convolved(
    convolved: Float[Array, "B T channels"],
    projected: Float[Array, "B T columns"],
    a_log: Float[Array, " Hv"],
    dt_bias: Float[Array, " Hv"],
    keys: tuple[int, int],
    counts: Int32[Array, " B"] | None,
    constrain: Callable[[Array], Array] | None,
) -> Inputs:
    """SiLU, unit queries and keys, and the gates.

    Args:
        projected: ends with beta and dt.
        keys: their heads and head size.
        counts: the real tokens in each row.
        constrain: on a mesh, sets the sharding of q, k and v before they are split.
    """
    a_log, dt_bias = (x.astype(wide(projected.dtype)) for x in (a_log, dt_bias))
    qkv = jax.nn.silu(convolved)
    qkv = qkv if constrain is None else constrain(qkv)
    tokens, key_width, heads = qkv.shape[:2], keys[0] * keys[1], len(a_log)
    q, k, v = jnp.split(qkv, [key_width, 2 * key_width], axis=-1)
    q, k = (_unit(x.reshape(*tokens, *keys)).astype(projected.dtype) for x in (q, k))
    v = v.reshape(*tokens, heads, -1).astype(projected.dtype)
    strength, step = projected[..., -2 * heads : -heads], projected[..., -heads:]
    g = -jnp.exp(a_log) * jax.nn.softplus(step + dt_bias)
    beta = jax.nn.sigmoid(strength.astype(wide(strength.dtype)))
    return Inputs(q, k, v, g, beta).without_padding(counts)


def gpu_limit(keys: tuple[int, int], *arrays: Any) -> str | None:
    (key_heads, size), taps, heads = keys, arrays[2], len(arrays[3])
    if size not in _KERNEL_SIZES or len(taps) != (2 * key_heads + heads) * size:
        return f"the kernel takes keys and values of one size among {_KERNEL_SIZES}"
    if key_heads % 4 or heads % 4:
        return "the kernel takes heads in fours"
    return "the convolution has no history" if taps.shape[2] == 1 else None


def _xla(
    keys: tuple[int, int],
    projected: Array,
    history: Array,
    taps: Array,
    a_log: Array,
    dt_bias: Array,
    counts: Array | None = None,
    constrain: Callable[[Array], Array] | None = None,
) -> tuple[Inputs, History]:
    convolved, history = convolve(projected[..., : len(taps)], history, taps, counts=counts)
    return from_convolved(convolved, projected, a_log, dt_bias, keys, counts, constrain), history


@with_gradient_of(_xla)
def _gpu(
    keys: tuple[int, int], projected: Array, history: Array, taps: Array, *rest: Any
) -> tuple[Inputs, History]:
    """A sequence goes as rows of a few tokens, each with the inputs before it as its history."""
    size, (*tables, counts), (batch, length, _) = keys[1], rest, projected.shape
    channels, _, width = taps.shape
    rows, past = projected, history
    if length > (tile := max(_KERNEL_TOKENS, width)):
        rows = pad_last(projected, tile, 1).reshape(batch, -1, tile, projected.shape[2])
        past = jnp.concatenate([history[:, None], rows[:, :-1, 1 - width :, :channels]], axis=1)
        rows = rows.reshape(-1, *rows.shape[2:])
    past, by_head = past.reshape(len(rows), width - 1, -1, size), taps.reshape(-1, size, width)
    few_tokens = kernels("gpu", "prepare_delta").few_tokens
    *results, past = few_tokens(rows, past, by_head, *tables, eps=UNIT_EPS)
    inputs = Inputs(*(x.reshape(batch, -1, *x.shape[2:])[:, :length] for x in results))
    if length > tile or counts is not None:
        past = convolve(projected[..., :channels], history, taps, counts=counts)[1]
    return inputs.without_padding(counts), past.reshape(history.shape)


def _unit(x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
    return x * lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + UNIT_EPS)


_IMPLEMENTATIONS: Implementations[
    tuple[int, int], Array, Array, Array, Array, Array, Array | None, tuple[Inputs, History]
] = [Kernel(AMPERE, _gpu, gpu_limit, invariant=True), Plain(_xla, invariant=True)]
