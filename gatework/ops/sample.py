"""Sampling a token by temperature, top-k, top-p and min-p, from one uniform number."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, Int32, PRNGKeyArray

from gatework.ops import checks
from gatework.ops.backends import AMPERE, HOPPER, TPU, Backend, kernels
from gatework.ops.dispatch import Implementations, Kernel, Plain, dispatch
from gatework.pallas_kernels.arrays import in_sorting_order, round_up
from gatework.pallas_kernels.varying import varying_like

type PerRow = float | Float[ArrayLike, "*#batch"]

_KERNEL_VOCABULARY = 2**18
_ONE_BLOCK_TOKENS, _FEWEST_STREAMED = 8192, 16
_TILE_TOKENS = 1024  # a TPU pads rows to this, and a GPU to a divisor of it
# Targets shrink by a few ulps, so a mass that reaches one exactly still does after rounding.
_SLACK = 1 - 2.0**-21

_RANGES: dict[str, tuple[Callable[[Any], Any], str]] = {
    "uniform": (lambda x: (x >= 0) & (x <= 1), "from 0 to 1"),
    "temperature": (lambda x: (x >= 0) & (x < np.inf), "finite and 0 or more (0 is greedy)"),
    "top_p": (lambda x: (x > 0) & (x <= 1), "above 0 and at most 1 (1 keeps every token)"),
    "min_p": (lambda x: (x >= 0) & (x <= 1), "from 0 to 1 (0 keeps every token)"),
}


class _Settings(NamedTuple):
    top_k: int
    cuts_nucleus: bool
    greedy: bool


def sample(
    logits: Float[ArrayLike, "*batch vocabulary"],
    key: PRNGKeyArray | None = None,
    *,
    uniform: PerRow | None = None,
    temperature: PerRow = 1.0,
    top_k: int = 0,
    top_p: PerRow = 1.0,
    min_p: PerRow = 0.0,
    backend: Backend = "auto",
) -> Int32[Array, "*batch"]:
    """Draws one token for each row.

    The token is the one that `sample_sorted` gives on the stably sorted row cut to `top_k`
    (0: all), with the nucleus then cut to tokens at least `min_p` times as likely as the best.
    NaN counts as -inf, and the first +inf wins. A row gives -1 if it has nothing to choose,
    or if a traced setting is out of range.

    Args:
        key: one key, from which each row gets its own draw, or one key for each row.
        uniform: the draws themselves, in place of `key`.
    """
    logits = checks.floats("sample", "logits", logits, min_rank=1)
    top_k = checks.count("sample", "top_k", top_k, minimum=0)
    if key is not None and uniform is not None:
        raise ValueError("sample: pass key or uniform, not both.")
    if uniform is None:
        if key is None and not _is_all(temperature, 0):
            raise ValueError("sample: pass key or uniform, or temperature=0 for the best token.")
        uniform = 0.0 if key is None else _draws(key, logits.shape[:-1])
    return _choose("sample", logits, None, (uniform, temperature, top_p, min_p), top_k, backend)


def sample_sorted(
    values: Float[ArrayLike, "*batch candidates"],
    indices: Int[ArrayLike, "*batch candidates"],
    uniform: PerRow,
    *,
    temperature: PerRow = 1.0,
    top_p: PerRow = 1.0,
    backend: Backend = "auto",
) -> Int32[Array, "*batch"]:
    """Draws one of `indices` for each row, from candidates that come best first.

    A candidate weighs exp((value - best) / temperature). The nucleus is the shortest prefix whose
    mass reaches `top_p` of the total. The token is the first whose running mass reaches
    `uniform` times the nucleus's mass.
    """
    op = "sample_sorted"
    values = checks.floats(op, "values", values, min_rank=1)
    indices = checks.integers(op, "indices", indices)
    checks.shape(op, "indices", indices, values.shape, "the shape of values")
    return _choose(op, values, indices, (uniform, temperature, top_p, 0.0), 0, backend)


def check_setting(op: str, name: str, value: PerRow) -> None:
    checks.within(op, name, value, *_RANGES[name])


def _is_all(value: PerRow, number: float) -> bool:
    return not checks.is_traced(value) and bool(np.all(np.asarray(value) == number))


def _draws(key: PRNGKeyArray, batch: tuple[int, ...]) -> Float[Array, "*batch"]:
    dtype = getattr(key, "dtype", np.dtype(object))
    if dtype == jnp.uint32:
        key = jax.random.wrap_key_data(key)
    elif not jnp.issubdtype(dtype, jax.dtypes.prng_key):
        raise TypeError(f"sample: key={key!r} is not a random key; use jax.random.key(seed).")
    if not key.ndim:
        return jax.random.uniform(key, batch, jnp.float32)
    checks.shape("sample", "key", key, batch, "one key, or one for each row")
    return jax.vmap(lambda key: jax.random.uniform(key, (), jnp.float32))(key.ravel()).reshape(
        batch
    )


def _choose(
    op: str,
    logits: Array,
    labels: Array | None,
    values: tuple[PerRow, ...],
    top_k: int,
    backend: Backend,
) -> Array:
    *batch, vocabulary = logits.shape
    if vocabulary == 0:
        raise ValueError(f"{op}: the last axis of shape {logits.shape} holds no token.")
    per_row = []
    for name, value in zip(_RANGES, values, strict=True):
        check_setting(op, name, value)
        array = jnp.asarray(value, jnp.float32)
        sizes = zip(array.shape[::-1], batch[::-1], strict=False)
        if array.ndim > len(batch) or any(size not in (1, rows) for size, rows in sizes):
            checks.shape(op, name, array, batch, "a scalar, or one for each row")
        if not checks.is_traced(value) and name == "top_p":
            array = jnp.maximum(array, np.finfo(np.float32).tiny)  # 1e-50 is valid, but casts to 0
        per_row.append(lax.stop_gradient(array))

    if not jax.export.is_symbolic_dim(vocabulary) and top_k >= vocabulary:
        top_k = 0
    settings = _Settings(top_k, not _is_all(values[2], 1), _is_all(values[1], 0))
    uniform, temperature, top_p, min_p = per_row
    arrays = lax.stop_gradient(logits), labels, uniform, temperature, top_p, min_p
    return dispatch(op, _IMPLEMENTATIONS, backend, settings, *arrays)


def _in_range(values: tuple[Array, ...]) -> Array:
    valid = jnp.bool_(True)
    for (allowed, _), value in zip(_RANGES.values(), values, strict=True):
        valid &= allowed(value)
    return valid


def _xla(settings: _Settings, logits: Array, labels: Array | None, *values: Array) -> Array:
    x = in_sorting_order(logits)
    if settings.greedy:
        place = x.argmax(axis=-1)
    else:
        if labels is None:
            x, labels = lax.top_k(x, settings.top_k or x.shape[-1])
        place = _place_in_sorted(x, *(value[..., None] for value in values))
    if labels is not None:
        place = jnp.take_along_axis(labels, place[..., None], axis=-1)[..., 0]
    return jnp.where((x.max(axis=-1) > -jnp.inf) & _in_range(values), place, -1).astype(jnp.int32)


def _place_in_sorted(
    x: Array, uniform: Array, temperature: Array, top_p: Array, min_p: Array
) -> Array:
    tiny = np.finfo(np.float32).tiny
    best = x.max(axis=-1, keepdims=True)
    weights = jnp.where(x == best, 1.0, jnp.exp((x - best) / jnp.maximum(temperature, tiny)))
    # A parallel sum is not monotonic, so it is read only where a token adds to it.
    running = jnp.where(weights > 0, jnp.cumsum(weights, axis=-1), 0.0)

    def first_reaching(target: Array) -> Array:
        return (running >= jnp.maximum(target * _SLACK, 0.5)).argmax(axis=-1, keepdims=True)

    total = running.max(axis=-1, keepdims=True)
    nucleus = jnp.take_along_axis(running, first_reaching(top_p * total), axis=-1)
    heavy_enough = jnp.where(weights >= min_p, running, 0.0).max(axis=-1, keepdims=True)
    place = first_reaching(uniform * jnp.minimum(nucleus, heavy_enough))
    greedy = (temperature < tiny) | jnp.isinf(best)
    return jnp.where(greedy, x.argmax(axis=-1, keepdims=True), place)[..., 0]


def _kernel(
    backend: str, settings: _Settings, logits: Array, labels: Array | None, *values: Array
) -> Array:
    *batch, vocabulary = logits.shape
    # The kernel answers -1 to a NaN uniform.
    values = jnp.where(_in_range(values), values[0], jnp.nan), *values[1:]
    per_row = [jnp.broadcast_to(value, batch).ravel() for value in values]
    tokens = kernels(backend, "sample").sample(
        logits.reshape(-1, vocabulary),
        jnp.stack(per_row, axis=0 if backend == "gpu" else 1),
        None if labels is None else labels.reshape(-1, vocabulary),
        top_k=settings.top_k,
        cuts_nucleus=settings.cuts_nucleus,
        slack=_SLACK,
    )
    return varying_like(tokens.reshape(batch), logits)


def _limit(_: _Settings, logits: Array, *rest: Array | None) -> str | None:
    fits = logits.shape[-1] <= _KERNEL_VOCABULARY
    return None if fits else f"the kernel holds rows of up to {_KERNEL_VOCABULARY} tokens"


def _drawback(settings: _Settings, *_: Array | None) -> str | None:
    return "temperature 0 needs only an argmax" if settings.greedy else None


def _gpu_drawback(settings: _Settings, logits: Array, *_: Array | None) -> str | None:
    searched = min(_TILE_TOKENS * settings.top_k or math.inf, logits.shape[-1])
    few_long_rows = searched > _ONE_BLOCK_TOKENS and math.prod(logits.shape[:-1]) < _FEWEST_STREAMED
    if few_long_rows and HOPPER.why_absent() and not settings.greedy:
        return f"without clusters, fewer than {_FEWEST_STREAMED} long rows are quicker to sort"
    return _drawback(settings)


def _padded_size(_: _Settings, logits: Array, *rest: Array | None) -> int:
    return logits.size // logits.shape[-1] * round_up(logits.shape[-1], _TILE_TOKENS)


_gpu, _tpu = functools.partial(_kernel, "gpu"), functools.partial(_kernel, "tpu")
_IMPLEMENTATIONS: Implementations[
    _Settings, Array, Array | None, Array, Array, Array, Array, Array
] = [
    # Each row has blocks of its own, whose shape follows the vocabulary and top_k alone.
    Kernel(AMPERE, _gpu, _limit, drawback=_gpu_drawback, largest=_padded_size, invariant=True),
    Kernel(TPU, _tpu, _limit, drawback=_drawback, largest=_padded_size),
    Plain(_xla),
]
