"""Each op at the sizes of a published model, for `gw.info` and `gatework check`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from gatework import graphs, ops
from gatework.formats.scaled import Scaled
from gatework.formats.schemes import quantize_array, scheme
from gatework.ops import delta_layer, prepare_attention
from gatework.ops.attention import attention
from gatework.ops.backends import Backend
from gatework.ops.delta_journal import empty_journal, journaled_step
from gatework.ops.fp8_linear import fp8_linear
from gatework.ops.fusion import fused
from gatework.ops.norm import rms_norm
from gatework.ops.prepare_delta import prepare_delta


class Workload(NamedTuple):
    call: Callable[..., Any]  # of the arrays, and `backend`
    arrays: Callable[[], tuple[Any, ...]]


def _normal(seed: int, *shape: int, dtype: str = "bfloat16") -> Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def _weight(seed: int, format: str, *shape: int) -> Any:
    return quantize_array(_normal(seed, *shape) * shape[-1] ** -0.5, scheme(format, None))


def _logits(rows: int, size: int) -> tuple[Array]:
    return (3 * _normal(0, rows, size, dtype="float32"),)


def _sample(logits: Array, **options: Any) -> Array:
    return ops.sample(logits, uniform=jnp.linspace(0.01, 0.99, len(logits)), top_p=0.9, **options)


def _delta(*tokens: int) -> tuple[Array, ...]:
    q, k = (_normal(seed, *tokens, 16, 128) * 128**-0.5 for seed in (0, 1))
    decay, beta = (jax.nn.sigmoid(_normal(seed, *tokens, 32, dtype="float32")) for seed in (2, 3))
    return q, k, _normal(4, *tokens, 32, 128), -0.1 * decay, beta


def _delta_step() -> tuple[Array, ...]:
    return *_delta(8), _normal(5, 8, 32, 128, 128, dtype="float32")


def _delta_inputs() -> tuple[Array, ...]:
    tables = (_normal(seed, 32, dtype="float32") for seed in (3, 4))
    return _normal(0, 8, 1, 12352), _normal(1, 8, 3, 8192), _normal(2, 8192, 1, 4), *tables


def _delta_layer() -> tuple[Any, ...]:
    projected, history, *weights = _delta_inputs()
    memory = delta_layer.Memory(history, _delta_step()[5])
    return projected, memory, delta_layer.Weights._make((*weights, _normal(6, 128)))


def _attention_inputs() -> tuple[Any, ...]:
    cache, weights = (_normal(n, 8, 16, 4, 256) for n in (1, 2)), (_normal(3, 256), _normal(4, 256))
    return _normal(0, 8, 1, 40, 256), *cache, 5 * jnp.arange(8), weights


def _attention(queries: int, keys: int) -> tuple[Array | None, ...]:
    offsets = None if queries == keys else jnp.array([keys - queries, keys // 3])
    return _normal(0, 2, queries, 16, 128), *(_normal(n, 2, keys, 4, 128) for n in (1, 2)), offsets


def _linear(format: str, rows: int) -> tuple[Any, ...]:
    return _normal(0, rows, 4096), _weight(1, format, 12288, 4096)


def _experts(tokens: int) -> tuple[Any, ...]:
    weights = _weight(1, "q8_0", 64, 1024, 2048), _weight(2, "q8_0", 64, 2048, 512)
    return _normal(0, tokens, 2048), ops.route(*_logits(tokens, 64), 8, backend="xla"), *weights


def _journaled(*arrays: Array, backend: Backend = "auto") -> Any:
    """The second step replays the first."""
    state, places, outs = arrays[5], jnp.arange(len(arrays[5])), []
    journal = empty_journal(state, 16, arrays[0].dtype)
    assert journal is not None
    for step in 0, 1:
        out, state, journal = journaled_step(arrays[:5], state, journal, places + step, backend)
        outs.append(out)
    return outs, state


def _attention_gradient(q: Array, k: Array, v: Array, _: None, backend: Backend = "auto") -> Any:
    return jax.vjp(_with(_attend, offsets=None, backend=backend), q, k, v)[1](q)


def _gated_product(x: Array, weight: Any, backend: Backend = "auto") -> Array:
    def step() -> Array:
        both = ops.linear(rms_norm(x, 1e-6).astype(x.dtype), weight, backend=backend)
        return graphs.swiglu(*jnp.split(both, 2, axis=-1))

    return fused(backend, step)


def _normed_in_fp8(x: Array, weight: Any, backend: Backend = "auto") -> Array:
    def step() -> Array:
        return _in_fp8(rms_norm(x[None], 1e-6).astype(x.dtype), weight, backend=backend)

    return fused(backend, step)


_with = functools.partial
_in_fp8 = _with(fp8_linear, format=Scaled("float8_e4m3fn"), out_dtype="bfloat16", backend="auto")
_attend = _with(attention, scale=128**-0.5)
_mix = _with(ops.experts, activation=graphs.swiglu)
_layer_step = _with(delta_layer.layer_step, delta_layer.Settings((16, 128), 1e-6, 0.0))
_NORM, _FREQUENCIES = (1e-6, 1.0), tuple(1e7 ** (-n / 32) for n in range(32))
_HEADS = prepare_attention.Settings(16, True, _NORM, _NORM, None, _FREQUENCIES, 1.0)
WORKLOADS = {
    "route": Workload(_with(ops.route, k=8), _with(_logits, 512, 256)),
    "sample": Workload(_with(_sample, top_k=50), _with(_logits, 64, 248320)),
    "sample, top-p alone": Workload(_sample, _with(_logits, 64, 248320)),
    "gated_delta": Workload(ops.gated_delta, _with(_delta, 1, 2048)),
    "gated_delta, a batch": Workload(ops.gated_delta, _with(_delta, 4, 512)),
    "gated_delta_step": Workload(ops.gated_delta_step, _delta_step),
    "gated_delta_step, with a journal": Workload(_journaled, _delta_step),
    "gated_delta_step, a whole layer": Workload(_layer_step, _delta_layer),
    "delta_inputs": Workload(_with(prepare_delta, keys=(16, 128)), _delta_inputs),
    "attention": Workload(_attend, _with(_attention, 2048, 2048)),
    "attention, its gradient": Workload(_attention_gradient, _with(_attention, 2048, 2048)),
    "attention, one query": Workload(_attend, _with(_attention, 1, 8192)),
    "attention_inputs": Workload(
        _with(prepare_attention.prepare_attention, _HEADS), _attention_inputs
    ),
    "linear": Workload(ops.linear, _with(_linear, "q8_0", 16)),
    "linear, one row": Workload(ops.linear, _with(_linear, "q8_0", 1)),
    "linear, affine4": Workload(ops.linear, _with(_linear, "affine4", 16)),
    "linear, affine4, one row": Workload(ops.linear, _with(_linear, "affine4", 1)),
    "linear, in a fused step": Workload(_gated_product, _with(_linear, "q8_0", 1)),
    "linear, fp8 inputs": Workload(_in_fp8, _with(_linear, "fp8", 512)),
    "linear, fp8 inputs from a norm": Workload(_normed_in_fp8, _with(_linear, "fp8", 512)),
    "experts": Workload(_mix, _with(_experts, 64)),
    "experts, one token": Workload(_mix, _with(_experts, 1)),
}
