"""The gated delta rule: argument checks, masks and segments, and the choice of kernel."""

import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from gatework.formats.floats import wide
from gatework.ops import checks, delta_rule
from gatework.ops.backends import AMPERE, TPU, Backend, invariant, kernels
from gatework.ops.dispatch import (
    TOO_MANY_ELEMENTS,
    Form,
    Implementations,
    Kernel,
    Plain,
    dispatch,
    with_gradient_of,
)
from gatework.pallas_kernels.arrays import round_up

type HeadOrder = Literal["grouped", "tiled"]
_Arrays = tuple[Array, Array, Array, Array, Array, Array]  # q, k, v, g, beta and the state

# exp of this is 0 in float32: the strongest decay, and a restart, with no infinity to subtract.
_FORGET = -105.0
_KERNEL_CHUNK, _TPU_CHUNK = 64, 128  # tokens: exactly on the tensor cores; at most on a TPU
_TENSOR_CORE_SIZE, _KERNEL_KEY_SIZE = 128, 256  # the largest heads
_RECURRENT_TILE = 8, 32  # keys and values: the token-by-token kernel pads a state to these


class _Settings(NamedTuple):
    scale: float
    tiled: bool
    chunk_size: int = 1
    trace: bool = False


def gated_delta(
    q: Float[ArrayLike, "*#B T Hk K"],
    k: Float[ArrayLike, "*#B T Hk K"],
    v: Float[ArrayLike, "*B T Hv V"],
    g: Float[ArrayLike, "*B T Hv"],
    beta: Float[ArrayLike, "*B T Hv"],
    *,
    initial_state: Float[ArrayLike, "*B Hv K V"] | None = None,
    mask: Bool[ArrayLike, "*B T"] | None = None,
    segment_ids: Int[ArrayLike, "*B T"] | None = None,
    scale: float | None = None,
    head_order: HeadOrder = "grouped",
    chunk_size: int = 64,
    backend: Backend = "auto",
) -> tuple[Float[Array, "*B T Hv V"], Float[Array, "*B Hv K V"]]:
    """Runs the gated delta rule over a sequence. Gives the outputs and the float32 final state.

    For each token: S <- exp(g) S; S <- S + k (beta (v - k^T S)); out = scale q^T S.

    Args:
        g: the log of the decay, 0 or less.
        mask: a false token leaves the state untouched and gives zeros.
        segment_ids: the state restarts at zero where the id changes between unmasked tokens.
        scale: K**-0.5 by default.
        head_order: value head h reads key head h // (Hv / Hk) if "grouped", h % Hk if "tiled".
    """
    arrays = q, k, v, g, beta, initial_state
    return _run("gated_delta", arrays, (mask, segment_ids), scale, head_order, chunk_size, backend)


def gated_delta_chunks(
    q: Float[ArrayLike, "*#B T Hk K"],
    k: Float[ArrayLike, "*#B T Hk K"],
    v: Float[ArrayLike, "*B T Hv V"],
    g: Float[ArrayLike, "*B T Hv"],
    beta: Float[ArrayLike, "*B T Hv"],
    *,
    initial_state: Float[ArrayLike, "*B Hv K V"] | None = None,
    mask: Bool[ArrayLike, "*B T"] | None = None,
    segment_ids: Int[ArrayLike, "*B T"] | None = None,
    scale: float | None = None,
    head_order: HeadOrder = "grouped",
    chunk_size: int = 64,
    backend: Backend = "auto",
) -> tuple[Float[Array, "*B chunks Hv K V"], Float[Array, "*B T Hv V"], Float[Array, "*B Hv K V"]]:
    """The inside of `gated_delta`, which takes the same arguments.

    Gives the state before each chunk, the values beta (v - k^T S) that each token writes, and
    the final state.
    """
    arrays, marks = (q, k, v, g, beta, initial_state), (mask, segment_ids)
    return _run("gated_delta_chunks", arrays, marks, scale, head_order, chunk_size, backend)


def gated_delta_step(
    q: Float[ArrayLike, "*#B Hk K"],
    k: Float[ArrayLike, "*#B Hk K"],
    v: Float[ArrayLike, "*B Hv V"],
    g: Float[ArrayLike, "*B Hv"],
    beta: Float[ArrayLike, "*B Hv"],
    state: Float[ArrayLike, "*B Hv K V"],
    *,
    scale: float | None = None,
    head_order: HeadOrder = "grouped",
    backend: Backend = "auto",
) -> tuple[Float[Array, "*B Hv V"], Float[Array, "*B Hv K V"]]:
    """One token of `gated_delta`. Gives its output and the next state."""
    op = "gated_delta_step"
    batch, arrays = _checked(op, (q, k, v, g, beta, state), has_time=False)
    settings, arrays = _with_settings(op, arrays, scale, head_order)
    return _unflatten(dispatch(op, _STEP, backend, settings, *arrays), batch)


def _run(
    op: str,
    arguments: tuple[Any, ...],
    marks: tuple[ArrayLike | None, ArrayLike | None],
    scale: float | None,
    head_order: HeadOrder,
    chunk_size: int,
    backend: Backend,
) -> Any:
    batch, arrays = _checked(op, arguments, has_time=True)
    settings, arrays = _with_settings(op, arrays, scale, head_order)
    chunk_size = checks.count(op, "chunk_size", chunk_size, minimum=1)
    settings = settings._replace(chunk_size=chunk_size, trace=op == "gated_delta_chunks")
    rows, length = arrays[2].shape[:2]

    def per_token(name: str, value: ArrayLike | None, convert: Any) -> Array | None:
        if value is None:
            return None
        array = convert(op, name, value)
        checks.shape(op, name, array, (*batch, length), "[B, T]")
        return array.reshape(rows, length)

    mask = per_token("mask", marks[0], checks.booleans)
    segment_ids = per_token("segment_ids", marks[1], checks.integers)
    return _unflatten(dispatch(op, _SEQUENCE, backend, settings, *arrays, mask, segment_ids), batch)


def _checked(op: str, arguments: tuple[Any, ...], has_time: bool) -> tuple[Any, _Arrays]:
    """The batch shape, and q, k, v, g, beta and the state with that as one axis."""
    rank, axes = (3, "B, T") if has_time else (2, "B")
    q, k, v = (checks.floats(op, name, x, rank) for name, x in zip("qkv", arguments, strict=False))
    g, beta = checks.floats(op, "g", arguments[3]), checks.floats(op, "beta", arguments[4])
    batch, (key_heads, key_size), (heads, value_size) = v.shape[:-rank], k.shape[-2:], v.shape[-2:]
    for name, x in ("k", k), ("q", q):
        shared = x.ndim == v.ndim and all(size == 1 for size in x.shape[:-rank])
        expected = (*(x.shape[:-rank] if shared else batch), *v.shape[-rank:-2], *k.shape[-2:])
        checks.shape(op, name, x, expected, f"[{axes}, Hk, K]")
    if key_heads == 0 or heads % key_heads != 0:
        raise ValueError(f"{op}: v's {heads} heads must be a multiple of k's {key_heads} heads.")
    checks.shape(op, "g", g, v.shape[:-1], f"[{axes}, Hv]")
    checks.shape(op, "beta", beta, v.shape[:-1], f"[{axes}, Hv]")
    state_name, state_shape = (
        "initial_state" if has_time else "state",
        (heads, key_size, value_size),
    )
    if arguments[5] is None and has_time:
        state = jnp.zeros((*batch, *state_shape), wide(v.dtype))
    else:
        state = checks.floats(op, state_name, arguments[5])
        checks.shape(op, state_name, state, (*batch, *state_shape), "[B, Hv, K, V]")
    arrays = q, k, v, *(x.astype(wide(v.dtype)) for x in (g, beta, state))
    axis = len(batch)
    q, k, v, g, beta, state = (
        x.reshape(math.prod(x.shape[:axis]), *x.shape[axis:]) for x in arrays
    )
    return batch, (q, k, v, g, beta, state)


def _with_settings(
    op: str, arrays: _Arrays, scale: Any, head_order: HeadOrder
) -> tuple[_Settings, _Arrays]:
    checks.one_of(op, "head_order", head_order, ("grouped", "tiled"))
    q, key_size = arrays[0], arrays[0].shape[-1]
    if scale is None:
        symbolic = jax.export.is_symbolic_dim(key_size)
        scale = lax.rsqrt(jnp.float32(key_size)) if symbolic else key_size**-0.5
    if checks.is_traced(scale):
        q, scale = q.astype(jnp.float32) * scale, 1.0
    return _Settings(float(scale), head_order == "tiled"), (q, *arrays[1:])


def _unflatten(results: tuple[Array, ...], batch: tuple[int, ...]) -> Any:
    return tuple(x.reshape(*batch, *x.shape[1:]) for x in results)


def _fold_marks(*arrays: Any, by_token: bool = False) -> tuple[Array, ...]:
    """Expresses the mask and the segments in the rule's own inputs."""
    q, k, v, g, beta, state, mask, segment_ids = arrays
    if not by_token:  # where -inf does no harm
        g = jnp.maximum(g, _FORGET)
    if segment_ids is not None:
        places = jnp.broadcast_to(jnp.arange(g.shape[1]), g.shape[:2])
        latest = lax.cummax(places if mask is None else jnp.where(mask, places, -1), axis=1)
        previous = jnp.pad(latest, ((0, 0), (1, 0)), constant_values=-1)[:, :-1]
        changes = segment_ids != jnp.take_along_axis(segment_ids, previous, axis=1)
        g = jnp.where((changes & (previous >= 0))[..., None], _FORGET, g)
    if mask is not None:
        q, k, v = (jnp.where(mask[..., None, None], x, 0) for x in (q, k, v))
        g, beta = (jnp.where(mask[..., None], x, 0) for x in (g, beta))
    return q, k, v, g, beta, state


def _sequence(fastest: Form, by_token: Form, is_kernel: bool = False) -> Form:
    """Where bits must not vary, it goes token by token. Its gradient still goes in chunks."""

    def in_chunks(settings: _Settings, *arrays: Array) -> tuple[Array, ...]:
        return fastest(settings, *_fold_marks(*arrays, None, None))

    in_order = with_gradient_of(in_chunks)(by_token)

    def run(settings: _Settings, *arrays: Any) -> tuple[Array, ...]:
        if (invariant.value or (is_kernel and settings.chunk_size == 1)) and not settings.trace:
            return in_order(settings, *_fold_marks(*arrays, by_token=True))
        return fastest(settings, *_fold_marks(*arrays))

    return run


def _forward_xla(settings: _Settings, *arrays: Any) -> tuple[Array, ...]:
    return delta_rule.chunked(*arrays, **settings._asdict())


def _by_token_xla(settings: _Settings, *arrays: Array) -> tuple[Array, ...]:
    def step(state: Array, token: list[Array]) -> tuple[Array, Array]:
        return _step_xla(settings, *token, state)[::-1]

    state, out = lax.scan(step, arrays[5], [x.swapaxes(0, 1) for x in arrays[:5]])
    return out.swapaxes(0, 1), state


def _fastest_gpu(settings: _Settings, *arrays: Array) -> tuple[Array, ...]:
    q, k, v, *_ = arrays
    # float16 has too little range for the gradient of a state.
    suits = v.dtype == jnp.bfloat16 and v.shape[-1] <= _TENSOR_CORE_SIZE and not settings.trace
    # The backward kernels keep each chunk's state, as a trace does.
    fits = _sequence_largest(settings._replace(trace=True), q, k, v) < TOO_MANY_ELEMENTS
    backward = kernels("gpu", "gated_delta.backward")
    if suits and fits and _on_tensor_cores(settings, q, k, v) and backward.has_room(k, v):
        return backward.differentiable(settings.scale, settings.tiled, *arrays)
    return _forward_gpu(settings, *arrays)


def _by_token_gpu(settings: _Settings, *arrays: Array) -> tuple[Array, ...]:
    recurrent = kernels("gpu", "gated_delta.recurrent").recurrent
    return recurrent(*arrays, scale=settings.scale, tiled=settings.tiled)


def _on_tensor_cores(settings: _Settings, q: Array, k: Array, v: Array) -> bool:
    fits = settings.chunk_size == _KERNEL_CHUNK and k.shape[-1] <= _TENSOR_CORE_SIZE
    return fits and q.dtype == k.dtype == v.dtype != jnp.float32


@with_gradient_of(_forward_xla)
def _forward_gpu(settings: _Settings, *arrays: Array) -> tuple[Array, ...]:
    scale, tiled, chunk_size, trace = settings
    if _on_tensor_cores(settings, *arrays[:3]):
        chunked = kernels("gpu", "gated_delta.chunked").chunked
        return chunked(*arrays, scale=scale, tiled=tiled, trace=trace)[0]
    recurrent = kernels("gpu", "gated_delta.recurrent").recurrent
    return recurrent(*arrays, scale=scale, tiled=tiled, trace_every=chunk_size if trace else None)


_sequence_xla = _sequence(_forward_xla, _by_token_xla)
_sequence_gpu = _sequence(_fastest_gpu, _by_token_gpu, is_kernel=True)


@with_gradient_of(_sequence_xla)
def _sequence_tpu(settings: _Settings, *arrays: Any) -> tuple[Array, ...]:
    from gatework.pallas_kernels.tpu.gated_delta.chunked import chunked

    return chunked(*_fold_marks(*arrays), **settings._asdict())


def _step_xla(settings: _Settings, *arrays: Array) -> tuple[Array, Array]:
    return delta_rule.step(*arrays, scale=settings.scale, tiled=settings.tiled)


@with_gradient_of(_step_xla)
def _step_gpu(settings: _Settings, *arrays: Array) -> tuple[Array, Array]:
    from gatework.pallas_kernels.gpu.gated_delta.recurrent import recurrent

    q, k, v, g, beta = (x[:, None] for x in arrays[:5])
    out, state = recurrent(q, k, v, g, beta, arrays[5], scale=settings.scale, tiled=settings.tiled)
    return out[:, 0], state


@with_gradient_of(_step_xla)
def _step_tpu(settings: _Settings, *arrays: Array) -> tuple[Array, Array]:
    from gatework.pallas_kernels.tpu.gated_delta.step import step

    batch, heads = arrays[3].shape
    q, k = (delta_rule.for_value_heads(x, heads, settings.tiled) for x in arrays[:2])
    q, k = (jnp.broadcast_to(x, (batch, *x.shape[1:])) for x in (q, k))
    return step(q, k, *arrays[2:], scale=settings.scale)


def _limit(_: _Settings, q: Array, *rest: Array | None) -> str | None:
    fits = q.shape[-1] <= _KERNEL_KEY_SIZE
    return None if fits else f"the kernels hold keys of size up to {_KERNEL_KEY_SIZE}"


def _tpu_limit(settings: _Settings, q: Array, *_: Array | None) -> str | None:
    if settings.chunk_size > _TPU_CHUNK:
        return f"the kernel holds chunks of up to {_TPU_CHUNK} tokens"
    return _limit(settings, q)


def _gpu_drawback(settings: _Settings, *_: Array | None) -> str | None:
    suits = settings.chunk_size in (1, _KERNEL_CHUNK)
    return None if suits else f"the tensor-core kernel works in chunks of {_KERNEL_CHUNK}"


def _sequence_largest(settings: _Settings, q: Array, k: Array, v: Array, *_: Array | None) -> int:
    """In the tensor cores' tiles, which are the largest that a kernel pads to."""
    batch, length, heads = v.shape[:3]
    key_size, value_size = (round_up(x.shape[-1], _KERNEL_CHUNK) for x in (k, v))
    tokens = round_up(length, settings.chunk_size)
    states = tokens // settings.chunk_size if settings.trace else 1
    for_a_token = max(key_size, value_size, 2 * _KERNEL_CHUNK)  # the last is a chunk's two matrices
    return batch * heads * max(tokens * for_a_token, states * key_size * value_size)


def _step_largest(_: _Settings, *arrays: Array) -> int:
    batch, heads, *sizes = arrays[5].shape
    return batch * heads * math.prod(map(round_up, sizes, _RECURRENT_TILE))


_SEQUENCE: Implementations[_Settings, *_Arrays, Array | None, Array | None, tuple[Array, ...]] = [
    Kernel(
        AMPERE,
        _sequence_gpu,
        _limit,
        drawback=_gpu_drawback,
        largest=_sequence_largest,
        invariant=True,
    ),
    Kernel(TPU, _sequence_tpu, _tpu_limit, largest=_sequence_largest),
    Plain(_sequence_xla, invariant=True),
]
_STEP: Implementations[_Settings, *_Arrays, tuple[Array, Array]] = [
    Kernel(AMPERE, _step_gpu, _limit, largest=_step_largest),
    Kernel(TPU, _step_tpu, _limit),
    Plain(_step_xla),
]
