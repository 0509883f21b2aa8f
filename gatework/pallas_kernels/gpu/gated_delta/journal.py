"""A step of the gated delta rule that seldom writes its state: see `ops.delta_journal`.

Replaying an entry takes the instructions that its token took, so the bits are the plain step's.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int32

from gatework.pallas_kernels.gpu.gated_delta import one_token
from gatework.pallas_kernels.gpu.gated_delta.one_token import Token, along_keys, key_head
from gatework.pallas_kernels.gpu.hardware import in_place, kernel, synchronize
from gatework.pallas_kernels.gpu.registers import LANES, Ref, in_every_warp, load, options, store
from gatework.pallas_kernels.launch import launcher

_MOST_COLUMNS = 128  # of a head's state, for each block


@launcher(by_row=4)
def step(
    token: tuple[Array, ...],
    state: Float[Array, "B Hv K V"],
    journal: Any,
    entries: Int32[Array, " B"],
    *,
    scale: float,
) -> tuple[Float[Array, "B Hv V"], Float[Array, "B Hv K V"], Any]:
    """`token` is q, k, v, g and beta. K is a multiple of 32, and V of 64."""
    (batch, heads, key_size, value_size), (key_heads, slots) = state.shape, journal.keys.shape[1:3]
    state_ref, journal_refs = jax.tree.map(in_place, (state, journal))
    layout, columns = one_token.state_layout(vector=4), math.gcd(value_size, _MOST_COLUMNS)

    def journaled_delta_kernel(
        inputs: Token, entries_ref: Ref, out_ref: Ref, *buffers: Ref
    ) -> None:
        row, head = lax.axis_index("batch"), lax.axis_index("head")
        part = pl.ds(lax.axis_index("part") * columns, columns)
        source, count = key_head(head, key_heads, heads, tiled=False), entries_ref[row]
        own = journal_refs.keys.at[row, source], journal_refs.values.at[row, head, :, part]
        # No block may load the slot that is being written, and none ever writes the last.
        places = [jnp.where(slot < count, slot, slots - 1) for slot in range(slots - 1)]
        layouts = [in_every_warp(math.gcd(ref.shape[1] // LANES, 4)) for ref in own]
        held = [
            [load(ref.at[at], each) for at in places]
            for ref, each in zip(own, layouts, strict=True)
        ]
        decays = [journal_refs.g[row, head, at] for at in places]
        state = load(state_ref.at[row, head, :, part], layout)
        q, k = (ref.at[row, source] for ref in inputs[:2])
        now = Token(q, k, inputs.v.at[row, head, part], inputs.g[row, head], inputs.beta[row, head])
        # The entries come through shared memory, so that the block waits for them all at once.
        for buffer, entries in zip(buffers, held, strict=True):
            for slot, entry in enumerate(entries):
                store(buffer.at[slot], entry)
        synchronize()

        def replayed(slot: Array, state: Array) -> Array:
            g = decays[0]
            for index, other in enumerate(decays[1:], 1):
                g = jnp.where(slot == index, other, g)
            key = along_keys(load(buffers[0].at[slot], layout.reduce(1)), state, layout)
            new_value = load(buffers[1].at[slot], layout.reduce(0))
            return one_token.written(one_token.decayed(state, g), key, new_value, layout)

        state = lax.fori_loop(0, count, replayed, state)
        token = now.loaded(layout)
        state, new_value = one_token.advanced(state, token, layout)
        out = one_token.recalled(state, along_keys(token.q, state, layout), layout) * scale
        store(out_ref.at[row, head, part], out.astype(out_ref.dtype))
        pl.when(count == slots - 1)(lambda: store(state_ref.at[row, head, :, part], state))

        @pl.when(count < slots - 1)
        def _() -> None:
            store(own[1].at[count], new_value)

            @pl.when(part.start == 0)
            def _() -> None:
                journal_refs.g[row, head, count] = now.g
                first = head == source * (heads // key_heads)
                pl.when(first)(lambda: store(own[0].at[count], load(now.k, layouts[0])))

    out = kernel(
        journaled_delta_kernel,
        out_type=jax.ShapeDtypeStruct(token[2].shape, token[2].dtype),
        scratch_types=(
            plgpu.SMEM((slots, key_size), journal.keys.dtype),
            plgpu.SMEM((slots, columns), jnp.float32),
        ),
        grid=(batch, heads, value_size // columns),
        grid_names=("batch", "head", "part"),
        # Safe: an element of the state belongs to one thread, and no slot is read and written.
        compiler_params=options(unsafe_no_auto_barriers=True),
    )(Token(*token), entries)
    return out, *jax.tree.map(jax.freeze, (state_ref, journal_refs))
