"""The gradients of causal attention. Unlike cuDNN's, they use no atomics, and so repeat exactly.

One kernel runs twice. A block owns a tile of queries and streams the keys that they see, or owns a
tile of keys and streams the queries that see them. Each time it makes the weights again.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from gatework.pallas_kernels.arrays import pad_last, quotient_and_rest
from gatework.pallas_kernels.gpu import copies
from gatework.pallas_kernels.gpu.hardware import interpreting, kernel, move_registers
from gatework.pallas_kernels.gpu.registers import (
    Ref,
    along,
    iota,
    load,
    options,
    store,
    swizzled,
    zeros,
)
from gatework.pallas_kernels.gpu.tensor_cores import Product, multiply
from gatework.pallas_kernels.launch import launcher

_WGMMA = plgpu.Layout.WGMMA
_TOKENS, _STAGES = 64, 2
_TILE = _TOKENS, _TOKENS


class _Side(NamedTuple):
    """Queries and the result's cotangent; or keys and values."""

    scored: Ref
    mixed: Ref


@launcher(by_row=6)
def gradients(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B T Hk D"],
    v: Float[Array, "B T Hk D"],
    out: Float[Array, "B T H D"],
    logsumexp: Float[Array, "B H T"],
    d_out: Float[Array, "B T H D"],
    *,
    scale: float,
    window: int | None,
) -> tuple[Array, ...]:
    """Of q, k and v."""
    _, length, _, size = q.shape
    means = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(axis=-1).swapaxes(1, 2)
    by_query = pad_last(jnp.stack([logsumexp, means], axis=2), _TOKENS)
    q, k, v, d_out = (pad_last(x, _TOKENS, 1, _TOKENS) for x in (q, k, v, d_out))
    run = functools.partial(_of_one_side, _Side(q, d_out), _Side(k, v), by_query, scale, window)
    return tuple(x[:, :length, :, :size] for x in (*run(of_keys=False), *run(of_keys=True)))


def _of_one_side(
    queries: _Side,
    keys: _Side,
    by_query: Float[Array, "B H 2 T"],
    scale: float,
    window: int | None,
    of_keys: bool,
) -> list[Array]:
    """The gradient of the queries; or those of the keys and the values, with a worker for each."""
    owned, streamed = (keys, queries) if of_keys else (queries, keys)
    (batch, length, heads, size), dtype = owned.scored.shape, owned.scored.dtype
    group, tiles = queries.scored.shape[2] // keys.scored.shape[2], length // _TOKENS
    reach = tiles if window is None else pl.cdiv(window - 1, _TOKENS) + 1  # tiles
    workers, sharing = (2, group) if of_keys else (1, 1)

    def attention_gradients_kernel(
        own: _Side, others: _Side, by_query_ref: Ref, *refs: Ref
    ) -> None:
        *out_refs, held, ring, arrived, loaded, consumed = refs
        turn, row, head = (lax.axis_index(name) for name in ("tile", "batch", "head"))
        tile = turn if of_keys else tiles - 1 - turn  # the longest first
        steps = jnp.minimum(tiles - turn, reach) * sharing

        def place(step: Array) -> tuple[Array, Array]:
            """The tile and the head that are streamed."""
            if not of_keys:
                return tile - step, quotient_and_rest(head, group)[0]
            apart, within = quotient_and_rest(step, group)
            return tile + apart, head * group + within

        def window_of(tile: Array, head: Array) -> tuple[Array, pl.Slice, pl.Slice]:
            return row, pl.ds(tile * _TOKENS, _TOKENS), pl.ds(head * size, size)

        def fetch(step: Array) -> None:
            pl.when(step >= _STAGES)(lambda: plgpu.barrier_wait(consumed.at[step & 1]))
            for ref, buffer in zip(others, ring, strict=True):
                copies.fetch(ref, window_of(*place(step)), buffer.at[step & 1], loaded.at[step & 1])

        def add(of_values: bool, step: Array, sums: Array) -> Array:
            other, theirs = place(step), _Side(*(buffer.at[step & 1] for buffer in ring))
            (query_tile, query_head), axis = other if of_keys else (tile, head), int(of_keys)

            def of_each_query(index: int) -> Array:
                tokens = pl.ds(query_tile * _TOKENS, _TOKENS)
                values = load(
                    by_query_ref.at[row, query_head, index, tokens], _WGMMA.reduce(1 - axis)
                )
                return along(axis, values, _TILE, _WGMMA)

            logsumexp = of_each_query(0)
            plgpu.barrier_wait(loaded.at[step & 1])
            pairs = [*zip(held, theirs, strict=True)][: 1 if of_values else 2]
            scores, *pulls = multiply(*(Product(*pair, transpose_right=True) for pair in pairs))
            age = iota(_TILE, axis, _WGMMA) - iota(_TILE, 1 - axis, _WGMMA)
            age += jnp.abs(other[0] - tile) * _TOKENS
            seen = age >= 0 if window is None else (age >= 0) & (age < window)
            weights = jnp.where(seen, jnp.exp(scores * scale - logsumexp), 0.0)
            left = weights if of_values else weights * (pulls[0] - of_each_query(1))
            [sums] = multiply(Product(left.astype(dtype), theirs[of_values], plus=sums))
            if interpreting():  # its products make plain loads, which TMA does not wait for
                copies.commit()
            pl.when(step + _STAGES < steps)(lambda: plgpu.barrier_arrive(consumed.at[step & 1]))
            return sums

        for worker, out_ref in enumerate(out_refs):

            @pl.when(lax.axis_index("worker") == worker)
            def _(of_values: bool = worker == 1, out_ref: Ref = out_ref) -> None:
                if workers > 1:
                    move_registers("increase")
                plgpu.barrier_wait(arrived)
                step = functools.partial(add, of_values)
                sums = lax.fori_loop(0, steps, step, zeros((_TOKENS, size)))
                sums = sums if of_values else sums * scale
                store(out_ref.at[window_of(tile, head)], sums.astype(dtype))

        @pl.when(lax.axis_index("worker") == workers)
        def _() -> None:
            if workers > 1:
                move_registers("decrease")
            for ref, buffer in zip(own, held, strict=True):
                copies.fetch(ref, window_of(tile, head), buffer, arrived)
            pl.loop(0, steps)(fetch)
            copies.finish_fetching()

    owned, streamed = jax.tree.map(lambda x: x.reshape(batch, length, -1), (owned, streamed))
    results = kernel(
        attention_gradients_kernel,
        out_type=[jax.ShapeDtypeStruct(owned.scored.shape, dtype)] * workers,
        scratch_types=(
            _Side(*[swizzled((_TOKENS, size), dtype)] * 2),
            _Side(*[swizzled((_STAGES, _TOKENS, size), dtype)] * 2),
            plgpu.Barrier(num_arrivals=2),
            plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
            plgpu.Barrier(num_arrivals=workers, num_barriers=_STAGES),
        ),
        grid=(tiles, batch, heads),
        grid_names=("tile", "batch", "head"),
        num_threads=workers + 1,
        thread_name="worker",
        compiler_params=options(approx_math=True),
    )(owned, streamed, by_query)
    return [x.reshape(batch, length, heads, size) for x in results]
