"""One token of a delta layer, from its projection to its gated norm, in one kernel.

Value heads that share a key head share its convolution's history, which is shifted in place. So
their blocks form a cluster. Every result has the bits that the separate kernels give.
"""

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


@launcher(by_row=3)
def step(
    projected: Float[Array, "B columns"],
    history: Float[Array, "B width-1 channels"],
    state: Float[Array, "B Hv 128 128"],
    taps: Float[Array, "channels width"],
    a_log: Float[Array, " Hv"],
    dt_bias: Float[Array, " Hv"],
    weight: Float[Array, " 128"],
    *,
    unit_eps: float,
    eps: float,
    offset: float,
    gated: bool,
) -> tuple[Float[Array, "B Hv 128"], Array, Array]:
    """Gives the heads, the history and the state."""
    (batch, heads), (channels, width), dtype = state.shape[:2], taps.shape, projected.dtype
    key_heads = (channels // SIZE - heads) // 2
    group, parts = heads // key_heads, 1 if interpreting() else _PARTS
    columns, layout = SIZE // parts, state_layout(4)
    history_ref, state_ref = in_place(history), in_place(state)

    def delta_layer_kernel(projected_ref: Ref, taps_ref: Ref, *refs: Ref) -> None:
        a_log_ref, dt_bias_ref, weight_ref, out_ref, mixed_smem, unit_smem, out_smem, barrier = refs
        row, key_head = lax.axis_index("batch"), lax.axis_index("key_head")
        member, part = quotient_and_rest(lax.axis_index("block"), parts)
        head, own = key_head * group + member, pl.ds(part * columns, columns)
        sources = key_head, key_heads + key_head, 2 * key_heads + head
        spans = [pl.ds(source * SIZE, SIZE) for source in sources]

        # Every load comes before the first store, so the block waits for memory once.
        past = [[history_ref.at[row, age, span] for age in range(width - 1)] for span in spans]
        windows = [
            [load(ref, _BY_THREAD) for ref in (*refs, projected_ref.at[row, span])]
            for refs, span in zip(past, spans, strict=True)
        ]
        weights = [[load(taps_ref.at[span, n], _BY_THREAD) for n in range(width)] for span in spans]
        strength, dt = (projected_ref[row, projected.shape[1] - n * heads + head] for n in (2, 1))
        g, beta = gates(strength, dt, a_log_ref[head], dt_bias_ref[head])
        gate_ref = projected_ref.at[row, pl.ds(channels + head * SIZE, SIZE)]
        gate, scale = (load(ref, _BY_THREAD).astype(jnp.float32) for ref in (gate_ref, weight_ref))
        state = load(state_ref.at[row, head, :, own], layout)

        q, k, v = (activated(*pair, _BY_THREAD) for pair in zip(windows, weights, strict=True))
        for index, x in enumerate((q, k, _rounded(v, dtype))):
            store(mixed_smem.at[index], x)
        synchronize()
        for index, x in enumerate((q, k)):
            squares = _squares(load(mixed_smem.at[index], in_every_warp()), 1)
            store(unit_smem.at[index], _rounded(x * lax.rsqrt(squares + unit_eps), dtype))
        synchronize()

        token = Token(unit_smem.at[0], unit_smem.at[1], mixed_smem.at[2, own], g, beta).loaded(
            layout
        )
        state = advanced(state, token, layout)[0]
        out = recalled(state, along_keys(token.q, state, layout), layout) * SIZE**-0.5
        gather(out, out_smem, barrier, "block")
        store(state_ref.at[row, head, :, own], state)
        opening = gate * lax.logistic(gate) if gated else 1.0
        plgpu.barrier_wait(barrier)

        @pl.when(part == 0)
        def _() -> None:
            head_ref = out_smem.at[pl.ds(member * SIZE, SIZE)]
            whole, x = (_rounded(load(head_ref, y), dtype) for y in (in_every_warp(4), _BY_THREAD))
            x *= lax.rsqrt(_squares(whole, 4) * (1 / SIZE) + eps)
            store(
                out_ref.at[row, head],
                (opening * _rounded(x * (scale + offset), dtype)).astype(dtype),
            )
            pl.when(member == 0)(lambda: _shift(past[:2], windows[:2]))
            _shift(past[2:], windows[2:])

    out = kernel(
        delta_layer_kernel,
        out_type=jax.ShapeDtypeStruct((batch, heads, SIZE), dtype),
        scratch_types=(
            plgpu.SMEM((3, SIZE), jnp.float32),
            plgpu.SMEM((2, SIZE), jnp.float32),
            plgpu.SMEM((group * SIZE,), jnp.float32),
            barrier_for("block"),
        ),
        grid=(batch, key_heads),
        grid_names=("batch", "key_head"),
        cluster=(group * parts,),
        cluster_names=("block",),
        # Safe: a state's element belongs to one thread, shared memory has its barriers, and the
        # history is shifted once every block that reads it has sent a result.
        compiler_params=options(unsafe_no_auto_barriers=True),
    )(projected, taps, a_log, dt_bias, weight)
    return out, jax.freeze(history_ref), jax.freeze(state_ref)


def _shift(past: list[list[Ref]], windows: list[list[Array]]) -> None:
    for refs, window in zip(past, windows, strict=True):
        for ref, inputs in zip(refs, window[1:], strict=True):
            store(ref, inputs)


def _squares(x: Float[Array, " size"], vector: int) -> Float[Array, ""]:
    """In the order of the kernel that has this many neighbours in a lane."""
    layout = in_every_warp(vector)
    return fused(x, x, zeros(x.shape, layout), layout).sum()


def _rounded(x: Array, dtype: DTypeLike) -> Array:
    return widened(x.astype(dtype))
