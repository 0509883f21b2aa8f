"""A delta layer's token, or a draft's few, from the projection to the gated norm in one kernel.

Value heads that share a key head share its convolution's history, which is shifted in place. So
their blocks form a cluster. Every result has the bits that the separate kernels give.
"""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, DTypeLike, Float

from gatework.pallas_kernels.arrays import quotient_and_rest
from gatework.pallas_kernels.formula import widened
from gatework.pallas_kernels.gpu.gated_delta.one_token import (
    Token,
    advanced,
    along_keys,
    recalled,
    state_layout,
)
from gatework.pallas_kernels.gpu.gather import barrier_for, gather
from gatework.pallas_kernels.gpu.hardware import fused, in_place, interpreting, kernel, synchronize
from gatework.pallas_kernels.gpu.prepare_delta import activated, gates
from gatework.pallas_kernels.gpu.registers import Ref, in_every_warp, load, options, store, zeros
from gatework.pallas_kernels.launch import launcher

SIZE = 128  # of a head: a channel for each thread
_PARTS = 2  # blocks for a head. One SM would take a microsecond longer over all of its state
_BY_THREAD = plgpu.Layout.WG_STRIDED((SIZE,), vec_size=1)
_STATE = state_layout(4)


type Pending = tuple[Array, ...]  # k, v, g and beta of as many tokens as the call has


@launcher(by_row=4)
def step(
    projected: Float[Array, "B T columns"],
    history: Float[Array, "B earlier channels"],
    state: Float[Array, "B Hv 128 128"],
    pending: Pending,
    taps: Float[Array, "channels width"],
    a_log: Float[Array, " Hv"],
    dt_bias: Float[Array, " Hv"],
    weight: Float[Array, " 128"],
    *,
    unit_eps: float,
    eps: float,
    offset: float,
    gated: bool,
) -> tuple[Float[Array, "B T Hv 128"], Array, Array, Pending]:
    """`ops.delta_layer.layer_step`."""
    (batch, length, _), (channels, width), heads = projected.shape, taps.shape, len(a_log)
    key_heads, dtype = (channels // SIZE - heads) // 2, projected.dtype
    group, parts = heads // key_heads, 1 if interpreting() else _PARTS
    columns, waiting = SIZE // parts, length if pending else 0
    # After a draft the history is moved back, which could not be done in its own memory.
    apart, state_ref = [history, *pending] if pending else [], in_place(state)
    updated = [] if pending else [in_place(history)]

    def delta_layer_kernel(projected_ref: Ref, old: list[Ref], *refs: Any) -> None:
        taps_ref, *tables, weight_ref, out_ref, new, mixed_smem, tokens, out_smem, barrier = refs
        (history_ref, *pending_refs), new = old or updated, new or updated
        row, key_head, block = (lax.axis_index(name) for name in ("batch", "key_head", "block"))
        member, part = quotient_and_rest(block, parts)
        head, own = key_head * group + member, pl.ds(part * columns, columns)
        firsts = key_head, key_heads + key_head, 2 * key_heads + head, channels // SIZE + head
        *spans, gate_span = (pl.ds(first * SIZE, SIZE) for first in firsts)
        places = key_head, head, head, head  # of what is pending
        by_token = functools.partial(_by_token, row)

        # Every load comes before the first store, so the block waits for memory once.
        inputs = [by_token(history_ref, span) + by_token(projected_ref, span) for span in spans]
        weights = [[load(taps_ref.at[span, n], _BY_THREAD) for n in range(width)] for span in spans]
        ends = (by_token(projected_ref, projected.shape[2] - n * heads + head) for n in (2, 1))
        pairs = [gates(*x, *(ref[head] for ref in tables)) for x in zip(*ends, strict=True)]
        openings, scale = by_token(projected_ref, gate_span), load(weight_ref, _BY_THREAD)
        before = [*map(by_token, pending_refs, places)] or [[]] * len(places)
        state = load(state_ref.at[row, head, :, own], _STATE)

        q, k, v = (_convolved(*pair, length) for pair in zip(inputs, weights, strict=True))
        unit = [_rounded(x, dtype) for x in _unit(q + k, mixed_smem, unit_eps)]
        after = unit[length:], [_rounded(x, dtype) for x in v], *map(list, zip(*pairs, strict=True))
        _share(tokens, unit[:length], *map(operator.add, before, after))
        absorb = functools.partial(_absorbed, tokens, own)

        def answer(t: Any, state: Array) -> Array:
            state, query = absorb(waiting + t, state), load(tokens.q.at[t], _STATE.reduce(1))
            out = recalled(state, along_keys(query, state, _STATE), _STATE) * SIZE**-0.5
            store(out_smem.at[t, pl.ds(block * columns, columns)], out)
            return state

        if pending:
            state = lax.fori_loop(0, waiting, absorb, state)
            store(state_ref.at[row, head, :, own], state)
        state = answer(0, state) if length == 1 else lax.fori_loop(0, length, answer, state)
        gather(out_smem, columns, barrier, "block")
        if not pending:
            store(state_ref.at[row, head, :, own], state)
        wide = (x.astype(jnp.float32) for x in openings)
        factors = [x * lax.logistic(x) if gated else 1.0 for x in wide]
        plgpu.barrier_wait(barrier)

        @pl.when(part == 0)
        def _() -> None:
            for t, factor in enumerate(factors):
                x = _normed(out_smem.at[t, pl.ds(member * SIZE, SIZE)], dtype, eps)
                x = factor * _rounded(x * (scale.astype(jnp.float32) + offset), dtype)
                store(out_ref.at[row, t, head], x.astype(dtype))

        # A head's last block writes the cache. What heads share, the first of them writes.
        channels_kept = [(new[0], *pair) for pair in zip(spans, inputs, strict=True)]
        tokens_kept: list[Any] = [*zip(new[1:], places, after, strict=False)]
        pl.when(block == parts - 1)(lambda: _keep(row, *channels_kept[:2], *tokens_kept[:1]))
        pl.when(part == parts - 1)(lambda: _keep(row, channels_kept[2], *tokens_kept[1:]))

    def shared(*shape: int) -> Ref:
        return plgpu.SMEM(shape, jnp.float32)

    count, copies = waiting + length, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in apart]
    out, written = kernel(
        delta_layer_kernel,
        out_type=(jax.ShapeDtypeStruct((batch, length, heads, SIZE), dtype), copies),
        scratch_types=(
            shared(2 * length, SIZE),
            Token(shared(length, SIZE), *[shared(count, SIZE)] * 2, *[shared(count)] * 2),
            shared(length, group * SIZE),
            barrier_for("block"),
        ),
        grid=(batch, key_heads),
        grid_names=("batch", "key_head"),
        cluster=(group * parts,),
        cluster_names=("block",),
        # Safe: a state's element belongs to one thread, shared memory has its barriers, and the
        # history is shifted once every block that reads it has sent a result.
        compiler_params=options(unsafe_no_auto_barriers=True),
    )(projected, apart, taps, a_log, dt_bias, weight)
    history, *latest = written or map(jax.freeze, updated)
    return out, history, jax.freeze(state_ref), tuple(latest)


def _by_token(row: Any, ref: Ref, place: Any) -> list[Array]:
    each = (ref.at[row, t, place] for t in range(ref.shape[1]))
    return [load(x, _BY_THREAD) if x.ndim else x[...] for x in each]


def _keep(row: Any, *kept: tuple[Ref, Any, list[Array]]) -> None:
    """Writes as many of the latest tokens as each ref holds."""
    for ref, place, values in kept:
        for t, x in enumerate(values[-ref.shape[1] :]):
            store(ref.at[row, t, place], x.astype(ref.dtype))


def _convolved(inputs: list[Array], taps: list[Array], length: int) -> list[Array]:
    ends = range(len(inputs) - length + 1, len(inputs) + 1)
    return [activated(inputs[end - len(taps) : end], taps, _BY_THREAD) for end in ends]


def _share(smem: Token, *fields: list[Array]) -> None:
    for ref, values in zip(smem, fields, strict=True):
        for t, x in enumerate(values):
            store(ref.at[t], x.astype(jnp.float32))
    synchronize()


def _absorbed(smem: Token, columns: Any, t: Any, state: Array) -> Array:
    key, value = smem.k.at[t], smem.v.at[t, columns]
    token = Token(key, key, value, smem.g[t], smem.beta[t]).loaded(_STATE)
    return advanced(state, token, _STATE)[0]


def _normed(smem: Ref, dtype: DTypeLike, eps: float) -> Array:
    whole, x = (_rounded(load(smem, layout), dtype) for layout in (in_every_warp(4), _BY_THREAD))
    return x * lax.rsqrt(_squares(whole, 4) * (1 / SIZE) + eps)


def _unit(heads: list[Array], smem: Ref, eps: float) -> list[Array]:
    """Each warp sums a whole head, which it gets through shared memory."""
    for index, x in enumerate(heads):
        store(smem.at[index], x)
    synchronize()
    squares = (_squares(load(smem.at[n], in_every_warp()), 1) for n in range(len(heads)))
    return [x * lax.rsqrt(total + eps) for x, total in zip(heads, squares, strict=True)]


def _squares(x: Float[Array, " size"], vector: int) -> Float[Array, ""]:
    """In the order of the kernel that has this many neighbours in a lane."""
    layout = in_every_warp(vector)
    return fused(x, x, zeros(x.shape, layout), layout).sum()


def _rounded(x: Array, dtype: DTypeLike) -> Array:
    return widened(x.astype(dtype))
