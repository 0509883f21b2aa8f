"""Top-k, top-p and min-p sampling with no sort.

A cluster of blocks holds one row on the chip: logits in registers, weights in shared memory.
Each cut of the sorted row (the k-th place, the end of the nucleus, the drawn token) is found by
narrowing a bracket of values, three pivots a round, with one exchange of sums in each round.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int32

from gatework.pallas_kernels.arrays import INT_MIN, from_ordered_bits, ordered_bits
from gatework.pallas_kernels.gpu.hardware import ClusterMemory, Ref, interpreting
from gatework.pallas_kernels.gpu.registers import (
    LANES,
    WARPS,
    in_every_warp,
    iota,
    load,
    options,
    row_per_warp,
    store,
)

_THREADS = WARPS * LANES
_MAX_BLOCKS = 8
_TILES_FOR_ONE_BLOCK = 64
_PAST_EVERY_POSITION = 2**18

_FLOAT_MAX = float(jnp.finfo(jnp.float32).max)
_FLOAT_TINY = float(jnp.finfo(jnp.float32).tiny)
# All tokens lighter than exp(-30) together weigh under 3e-8 of the best one.
_NEGLIGIBLE = 30.0
# Pivots evenly spaced in value suit logits. Later ones, even in bits, bound the worst case.
_ROUNDS_BY_VALUE = 12


class _Bracket(NamedTuple):
    """Values [low, high) as ordered bits, with the total at or above each end."""

    low: Array
    high: Array
    from_low: Array
    from_high: Array


class _Exchange:
    """Reduces a few tiles to scalars over every warp of the cluster."""

    def __init__(self, mailbox: ClusterMemory, barrier: Ref, blocks: int, groups: int) -> None:
        self.mailbox, self.barrier, self.blocks, self.groups = mailbox, barrier, blocks, groups
        self.block, self.group = lax.axis_index("block"), lax.axis_index("group")

    def sum(self, turn: Array, tiles: Sequence[Array]) -> list[Array]:
        return self._reduce(turn, tiles, jnp.sum, jnp.add, 0.0)

    def max(self, turn: Array, tiles: Sequence[Array]) -> list[Array]:
        return self._reduce(turn, tiles, jnp.max, jnp.maximum, -jnp.inf)

    def synchronize(self) -> None:
        plgpu.barrier_arrive(self.barrier)
        plgpu.barrier_wait(self.barrier)

    def _reduce(
        self,
        turn: Array,
        tiles: Sequence[Array],
        reduce: Callable[..., Array],
        combine: Callable[[Array, Array], Array],
        neutral: float,
    ) -> list[Array]:
        # Turns alternate between two sides: a slow warp may still be reading the last one.
        side, warps = turn & 1, self.groups * WARPS
        partials = [reduce(reduce(tile, axis=0), axis=1) for tile in tiles]
        for slot, partial in enumerate(partials):
            own = pl.ds(slot * warps + self.group * WARPS, WARPS)
            store(self.mailbox.own(self.block).at[side, own], partial)
        self.synchronize()
        layout = in_every_warp(self.mailbox.shared.shape[1] // LANES)
        posted = [load(self.mailbox.of(block).at[side], layout) for block in range(self.blocks)]
        merged = functools.reduce(combine, posted)
        slots = lax.div(iota(merged.shape, 0, layout), jnp.int32(warps))
        return [reduce(jnp.where(slots == slot, merged, neutral)) for slot in range(len(tiles))]


def _narrow(
    exchange: _Exchange,
    turn: Array,
    bracket: _Bracket,
    target: Array | float,
    at_or_above: Callable[[Array], Array],
    settled: Callable[[_Bracket], Array],
    by_value: bool = True,
) -> tuple[Array, _Bracket]:
    """Shrinks the bracket, keeping from_high < target <= from_low, until it is settled."""
    last_by_value = turn + (_ROUNDS_BY_VALUE if by_value else 0)

    def unsettled(carry: tuple[Array, _Bracket]) -> Array:
        bracket = carry[1]
        return (bracket.high - 1 > bracket.low) & ~settled(bracket)

    def one_round(carry: tuple[Array, _Bracket]) -> tuple[Array, _Bracket]:
        turn, bracket = carry
        low, high = bracket.low, bracket.high
        pivots = []
        for quarter in (1, 2, 3):
            share = quarter / 4
            value = from_ordered_bits(low) * (1 - share) + from_ordered_bits(high) * share
            midway = low + ((high >> 2) - (low >> 2)) * quarter
            pivot = jnp.where(turn < last_by_value, ordered_bits(value), midway)
            pivots.append(jnp.minimum(jnp.maximum(pivot, low + 1), high - 1))
        totals = exchange.sum(turn, [at_or_above(pivot) for pivot in pivots])
        for pivot, total in zip(pivots, totals, strict=True):
            raises = (total >= target) & (pivot > bracket.low)
            lowers = ~(total >= target) & (pivot < bracket.high)  # NaN too, or it would never end
            bracket = _Bracket(
                jnp.where(raises, pivot, bracket.low),
                jnp.where(lowers, pivot, bracket.high),
                jnp.where(raises, total, bracket.from_low),
                jnp.where(lowers, total, bracket.from_high),
            )
        return turn + 1, bracket

    return lax.while_loop(unsettled, one_round, (turn, bracket))


def _ceil(x: Array) -> Array:
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.where(nearest < x, nearest + 1.0, nearest)


def _draw(
    exchange: _Exchange,
    values: Float[Array, "tiles 4 32"],
    positions: Callable[[], Array],
    weights_ref: Ref,
    settings: Sequence[Array],
    top_k: int,
    cuts_nucleus: bool,
    slack: float,
) -> Array:
    """The drawn position as a float32 scalar, or -1."""
    uniform, temperature, top_p, min_p = settings
    zero, turn = jnp.float32(0), jnp.int32(0)
    (best,) = exchange.max(turn, [values])
    greedy = (temperature < _FLOAT_TINY) | (jnp.abs(best) == jnp.inf)
    sharpness = 1.0 / jnp.maximum(temperature, _FLOAT_TINY)

    def weight(value: Array) -> Array:
        return jnp.where(value == best, 1.0, jnp.exp((value - best) * sharpness))

    def weights() -> Array:
        return load(weights_ref, row_per_warp())

    def count_from(pivot: Array) -> Array:
        # No value is subnormal, so neither need the pivot be: the interpreter would flush it.
        threshold = from_ordered_bits(pivot)
        threshold = jnp.where(pivot > 0, jnp.maximum(threshold, _FLOAT_TINY), threshold)
        return (values >= threshold).astype(jnp.float32)

    def mass_from(pivot: Array) -> Array:
        return count_from(pivot) * weights()  # a compare and a multiply-add, on separate pipes

    def one_token(bracket: _Bracket) -> Array:
        return bracket.from_low - bracket.from_high < 1.5 * weight(from_ordered_bits(bracket.low))

    def ties_needed(bracket: _Bracket, target: Array) -> Array:
        ties = _ceil((target - bracket.from_high) / weight(from_ordered_bits(bracket.low)))
        return jnp.where(one_token(bracket), 1.0, ties)

    store(weights_ref, weight(values))
    lightest = jnp.maximum(best - _NEGLIGIBLE * temperature, -_FLOAT_MAX)
    low, high = ordered_bits(jnp.where(greedy, best, lightest)), ordered_bits(best) + 1
    heavy_enough = jnp.where(weights() >= min_p, mass_from(low), 0.0)
    count, total, limit = exchange.sum(turn + 1, [count_from(low), mass_from(low), heavy_enough])
    turn, whole = turn + 2, _Bracket(low, high, total, zero)

    if top_k:
        counted = _Bracket(low, high, count, zero)
        turn, kept = _narrow(
            exchange, turn, counted, float(top_k), count_from, lambda b: b.from_low <= top_k
        )
        from_low, from_high = exchange.sum(turn, [mass_from(kept.low), mass_from(kept.high)])
        with_ties = from_high + (top_k - kept.from_high) * weight(from_ordered_bits(kept.low))
        total = jnp.where(kept.from_low <= top_k, from_low, jnp.minimum(with_ties, from_low))
        turn, whole = turn + 1, _Bracket(kept.low, high, from_low, zero)

    if cuts_nucleus:
        target = jnp.maximum(top_p * total * slack, 0.5)
        uncut = top_p >= 1.0
        turn, end = _narrow(
            exchange, turn, whole, target, mass_from, lambda b: one_token(b) | uncut
        )
        with_ties = end.from_high + ties_needed(end, target) * weight(from_ordered_bits(end.low))
        nucleus = jnp.where(one_token(end), end.from_low, jnp.minimum(with_ties, end.from_low))
        total = jnp.where(uncut, total, jnp.minimum(nucleus, total))
        whole = _Bracket(end.low, high, end.from_low, zero)

    # The best token weighs 1, so every target up to 1 means the same; 0.5 keeps it positive.
    target = jnp.maximum(uniform * jnp.minimum(total, limit) * slack, 0.5)
    turn, drawn = _narrow(exchange, turn, whole, target, mass_from, one_token)

    # Equal logits are in order of position: skip as many as the target passes over.
    skipped = jnp.where(greedy, 0.0, ties_needed(drawn, target) - 1.0)
    ranks = ordered_bits(values)
    tied = jnp.where((ranks >= drawn.low) & (ranks < drawn.high), -positions(), INT_MIN)
    everywhere = _Bracket(jnp.int32(-_PAST_EVERY_POSITION), jnp.int32(1), zero, zero)
    turn, rest = _narrow(
        exchange,
        turn,
        everywhere,
        skipped + 0.5,
        lambda pivot: (tied >= pivot).astype(jnp.float32),
        lambda b: b.from_high >= skipped,
        by_value=False,
    )
    later = jnp.where(tied < rest.high, tied, INT_MIN)
    first, chosen = exchange.max(turn, [tied.astype(jnp.float32), later.astype(jnp.float32)])
    # Rounding can ask for one more tie than there is, when each is far below the tolerance.
    chosen = jnp.where(chosen > INT_MIN, chosen, first)
    return jnp.where((best > -jnp.inf) & (uniform == uniform), -chosen, -1.0)


def _best_tiles(logits: Float[Array, "rows tiles 4 32"], count: int) -> Int32[Array, "rows count"]:
    """The tiles with the highest maxima, in order of position: they hold the best tokens."""
    maxima = jnp.where(jnp.isnan(logits), -jnp.inf, logits).max(axis=(2, 3)).astype(jnp.float32)
    best = lax.top_k(jnp.where(maxima == 0, 0.0, maxima), count)[1]  # top_k puts -0 below 0
    return jnp.sort(best, axis=1)


@functools.partial(jax.jit, static_argnames=("top_k", "cuts_nucleus", "slack"))
def sample(
    logits: Float[Array, "rows vocabulary"],
    settings: Float[Array, "4 rows"],
    labels: Int32[Array, "rows vocabulary"] | None,
    *,
    top_k: int,
    cuts_nucleus: bool,
    slack: float,
) -> Int32[Array, " rows"]:
    """`settings` is uniform, temperature, top_p and min_p. Gives positions, or their labels.

    A row with nothing to choose, or with a NaN uniform, gives -1.
    """
    logits = jnp.pad(logits, ((0, 0), (0, -logits.shape[1] % _THREADS)), constant_values=-jnp.inf)
    logits = logits.reshape(len(logits), -1, WARPS, LANES)
    kept = None
    if 0 < 4 * top_k <= logits.shape[1]:
        kept = _best_tiles(logits, top_k)
        logits = jnp.take_along_axis(logits, kept[..., None, None], axis=1, mode="clip")
    rows, tiles = logits.shape[:2]
    blocks = min(pl.next_power_of_2(pl.cdiv(tiles, _TILES_FOR_ONE_BLOCK)), _MAX_BLOCKS)
    groups = 4 if blocks > 1 else 2
    if interpreting() and blocks > 1:
        blocks, groups = 2, 1  # the interpreter deadlocks on many more warpgroups than cores
    span = pl.cdiv(tiles, blocks * groups)
    shape, layout = (span, WARPS, LANES), row_per_warp()
    mailbox_shape = (2, max(4 * groups * WARPS, LANES))  # up to four values from each warp

    def sample_kernel(
        logits_ref: Ref,
        settings_ref: Ref,
        kept_ref: Ref | None,
        labels_ref: Ref | None,
        out_ref: Ref,
        stand_in_ref: Ref,
        weights_smem: Ref,
        mailbox_smem: Ref,
        barrier: Ref,
    ) -> None:
        row = lax.axis_index("row")
        mailbox = ClusterMemory(mailbox_smem, stand_in_ref.at[row], "block")
        exchange = _Exchange(mailbox, barrier, blocks, groups)
        # A window past the end slides back, and drops the tiles that its neighbour owns.
        owned = (exchange.block * groups + exchange.group) * span
        start = jnp.minimum(owned, tiles - span)

        def positions() -> Array:
            tile, warp, lane = (iota(shape, axis, layout) for axis in range(3))
            return (start + tile) * _THREADS + warp * LANES + lane

        window = logits_ref.at[row, pl.ds(start, span)]
        x = load(window, layout).astype(jnp.float32)
        x = jnp.where(jnp.abs(x) < _FLOAT_TINY, 0.0, x)
        x = jnp.where((x == x) & (positions() >= owned * _THREADS), x, -jnp.inf)
        settings = [settings_ref[index, row] for index in range(4)]
        weights_ref = weights_smem.at[exchange.group]
        drawn = _draw(exchange, x, positions, weights_ref, settings, top_k, cuts_nucleus, slack)

        @pl.when(owned == 0)
        def _() -> None:
            token = jnp.maximum(drawn.astype(jnp.int32), 0)
            if kept_ref is not None:
                tile = lax.div(token, jnp.int32(_THREADS))
                token += (kept_ref[row, tile] - tile) * _THREADS
            if labels_ref is not None:
                token = labels_ref[row, token]
            out_ref[row] = jnp.where(drawn >= 0, token, -1)

        exchange.synchronize()  # a block's shared memory must outlive its readers

    tokens, _ = plgpu.kernel(
        sample_kernel,
        out_type=(
            jax.ShapeDtypeStruct((rows,), jnp.int32),
            jax.ShapeDtypeStruct((rows, blocks, *mailbox_shape), jnp.float32),
        ),
        scratch_types=(
            plgpu.SMEM((groups, *shape), jnp.float32),
            plgpu.SMEM(mailbox_shape, jnp.float32),
            plgpu.ClusterBarrier(collective_axes=("block",), num_arrivals=groups),
        ),
        grid=(rows,),
        grid_names=("row",),
        cluster=(blocks,),
        cluster_names=("block",),
        num_threads=groups,
        thread_name="group",
        compiler_params=options(),
    )(logits, settings, kept, labels)
    return tokens
