"""What a gated delta layer makes of its projection, before the rule itself."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gatework.ops.backends import HOPPER, Backend, kernels, unless_plain
from gatework.ops.convolution import History, convolve
from gatework.ops.dispatch import Implementations, Kernel, Plain, dispatch, with_gradient_of

_UNIT_EPS = 1e-6
_KERNEL_SIZES = 32, 64, 128, 256


class Inputs(NamedTuple):
    q: Float[Array, "B T Hk K"]
    k: Float[Array, "B T Hk K"]
    v: Float[Array, "B T Hv V"]
    g: Float[Array, "B T Hv"]
    beta: Float[Array, "B T Hv"]


def heads_and_gates(
    qkv: Float[Array, "B T channels"],
    projected: Float[Array, "B T columns"],
    a_log: Float[Array, " Hv"],
    dt_bias: Float[Array, " Hv"],
    keys: tuple[int, int],
) -> Inputs:
    """`qkv` has passed the convolution and SiLU. `projected` ends with beta and dt."""
    tokens, key_width, heads = qkv.shape[:2], keys[0] * keys[1], len(a_log)
    q, k, v = jnp.split(qkv, [key_width, 2 * key_width], axis=-1)
    q, k = (_unit(x.reshape(*tokens, *keys)).astype(projected.dtype) for x in (q, k))
    v = v.reshape(*tokens, heads, -1).astype(projected.dtype)
    strength, step = projected[..., -2 * heads : -heads], projected[..., -heads:]
    g = -jnp.exp(a_log) * jax.nn.softplus(step + dt_bias)
    return Inputs(q, k, v, g, jax.nn.sigmoid(strength.astype(jnp.float32)))


def delta_inputs(
    projected: Float[Array, "B 1 columns"],
    history: History,
    taps: Float[Array, "channels 1 width"],
    a_log: Float[Array, " Hv"],
    dt_bias: Float[Array, " Hv"],
    *,
    keys: tuple[int, int],
    backend: Backend = "auto",
) -> tuple[Inputs, History]:
    """For one token: the convolution of the first channels, SiLU, and `heads_and_gates`."""
    arrays = projected, history, taps, a_log, dt_bias
    # Only models call this, and a model's backend names a kernel only where there is one.
    backend = backend if backend == "gpu" and not _limit(keys, *arrays) else unless_plain(backend)
    return dispatch("delta_inputs", _IMPLEMENTATIONS, backend, keys, *arrays)


def _limit(keys: tuple[int, int], *arrays: Array) -> str | None:
    (key_heads, size), taps, heads = keys, arrays[2], len(arrays[3])
    if size not in _KERNEL_SIZES or len(taps) != (2 * key_heads + heads) * size:
        return f"the kernel takes keys and values of one size among {_KERNEL_SIZES}"
    if key_heads % 2 or heads % 4:
        return "the kernel takes key heads in twos, and value heads in fours"
    return "the convolution has no history" if taps.shape[2] == 1 else None


def _xla(
    keys: tuple[int, int], projected: Array, history: Array, taps: Array, *tables: Array
) -> tuple[Inputs, History]:
    qkv, history = convolve(projected[..., : len(taps)], history, taps)
    a_log, dt_bias = (table.astype(jnp.float32) for table in tables)
    return heads_and_gates(jax.nn.silu(qkv), projected, a_log, dt_bias, keys), history


@with_gradient_of(_xla)
def _gpu(
    keys: tuple[int, int], projected: Array, history: Array, taps: Array, *tables: Array
) -> tuple[Inputs, History]:
    key_heads, size = keys
    past, taps = (
        history.reshape(*history.shape[:2], -1, size),
        taps.reshape(-1, size, taps.shape[2]),
    )
    one_token = kernels("gpu", "delta_inputs").one_token
    qkv, g, beta, past = one_token(projected[:, 0], past, taps, *tables, eps=_UNIT_EPS)
    q, k, v = jnp.split(qkv[:, None], [key_heads, 2 * key_heads], axis=2)
    return Inputs(q, k, v, g[:, None], beta[:, None]), past.reshape(history.shape)


def _unit(x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
    return x * lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + _UNIT_EPS)


# The kernel is invariant: each row has blocks of its own, whose code ignores the batch's size.
_IMPLEMENTATIONS: Implementations[
    tuple[int, int], Array, Array, Array, Array, Array, tuple[Inputs, History]
] = [Kernel(HOPPER, _gpu, _limit, invariant=True), Plain(_xla)]
