"""The feed-forward networks of a mixture of experts, at the cost of the experts chosen."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.export import is_symbolic_dim
from jaxtyping import Array, ArrayLike, Bool, Float, Int32

from gatework.formats import Quantized
from gatework.formats.floats import wide
from gatework.ops import checks
from gatework.ops.backends import AMPERE, TPU, Backend, invariant, kernels, order_of_sums
from gatework.ops.dispatch import Implementations, Kernel, Plain, dispatch, with_gradient_of
from gatework.ops.fusable import each_row, mixed_rows
from gatework.ops.linear import MOST_PADDING, product, tpu_limit
from gatework.ops.route import Routing
from gatework.ops.row_sums import Weight, multiply_and_sum
from gatework.ops.tiles import Chosen, by_expert, for_kernel, kernel_tiling, tiling, worth_sorting
from gatework.pallas_kernels.arrays import round_up

type Activation = Callable[[Array, Array], Array]

_FEW_PAIRS = 64  # of token and expert: up to this many are not sorted into tiles
_MOST_TILE_ROWS = 512
# An accelerator takes many tiles at once, each with a gathered copy of its expert.
_GATHERED_BYTES = 2**28


class _Settings(NamedTuple):
    activation: Activation
    shard: bool  # whether an index out of range names an expert on another device


def experts(
    x: Float[ArrayLike, "*batch D"],
    routing: Routing,
    gate_up: Float[ArrayLike, "E 2*I D"] | Quantized,
    down: Float[ArrayLike, "E D I"] | Quantized,
    *,
    activation: Activation,
    backend: Backend = "auto",
) -> Float[Array, "*batch D"]:
    """Sums weight * down[e] @ activation(gate, up) over each token's experts e.

    `gate_up[e] @ x` gives gate, then up. No token is dropped, however uneven the routing.
    A traced index that is out of range makes its token NaN.
    """
    return run_experts(x, routing, gate_up, down, activation, backend, shard=False)


def run_experts(
    x: ArrayLike,
    routing: Routing,
    gate_up: ArrayLike | Quantized,
    down: ArrayLike | Quantized,
    activation: Activation,
    backend: Backend,
    *,
    shard: bool,
) -> Float[Array, "*batch D"]:
    """`experts`. With `shard`, a pair whose index is out of range is skipped, and adds nothing."""
    op = "experts"
    x = checks.floats(op, "x", x, 1)
    gate_up, down = checks.weight(op, "gate_up", gate_up, 3), checks.weight(op, "down", down, 3)
    indices = checks.integers(op, "routing.indices", routing[0])
    weights = checks.floats(op, "routing.weights", routing[1], 1)
    count, width, inner = down.shape[0], x.shape[-1], down.shape[-1]
    checks.shape(op, "down", down, (count, width, inner), "[E, D, I]")
    checks.shape(op, "gate_up", gate_up, (count, 2 * inner, width), "[E, 2I, D]")
    for name, array in ("routing.indices", indices), ("routing.weights", weights):
        checks.shape(op, name, array, (*x.shape[:-1], weights.shape[-1]), "[..., k]")
    if not shard:
        checks.within(
            op, "routing.indices", indices, lambda i: (i >= 0) & (i < count), f"below {count}"
        )
    if not callable(activation):
        raise TypeError(
            f"{op}: activation must be a function of (gate, up), such as graphs.swiglu."
        )
    settings = _Settings(activation, shard)
    return dispatch(op, _IMPLEMENTATIONS, backend, settings, x, indices, weights, gate_up, down)


@jax.named_scope("each_pair")
def each_pair(
    multiply: Callable[[Array, Weight], Array],
    x: Float[Array, "*pairs in"],
    indices: Int32[Array, "*pairs"],
    weight: Weight,
) -> Float[Array, "*pairs out"]:
    """`multiply(rows, weight[e])` for the rows of each expert e. An index out of range gives 0."""
    count, present = weight.shape[0], (indices >= 0) & (indices < weight.shape[0])
    tile_rows, most_tiles = tiling(indices.size, count, 1, _MOST_TILE_ROWS)
    chosen = jnp.where(present, indices, count).reshape(-1, 1)
    tiles = by_expert(chosen, count, most_tiles, tile_rows)
    inputs = x.reshape(-1, x.shape[-1])[tiles.tokens].reshape(most_tiles, tile_rows, -1)
    run_tile = _recomputed(lambda tile: multiply(tile[0], weight[tile[1]]))
    outputs = lax.map(run_tile, (inputs, tiles.experts)).reshape(-1, weight.shape[1])
    return jnp.where(present[..., None], tiles.of_pairs(outputs).reshape(*indices.shape, -1), 0)


def _xla(
    settings: _Settings, x: Array, indices: Array, weights: Array, gate_up: Weight, down: Weight
) -> Array:
    if indices.size == 0:
        return jnp.zeros_like(x)
    pairs, count, arrays = indices.size, down.shape[0], (x, indices, weights, gate_up, down)
    by_pair, in_tiles = (
        functools.partial(_weighted_sum, form, settings) for form in (_pair_by_pair, _in_tiles)
    )
    if is_symbolic_dim(pairs) or invariant.value or pairs > min(2 * count, _FEW_PAIRS):
        return in_tiles(*arrays)
    if pairs <= count:
        return by_pair(*arrays)
    # A CPU sooner reads an expert twice than copies it for a tile.
    return lax.platform_dependent(*arrays, cpu=by_pair, default=in_tiles)


@with_gradient_of(_xla)
def _gpu(settings: _Settings, *arrays: Any) -> Array:
    indices, count = arrays[1], arrays[4].shape[0]
    if invariant.value or worth_sorting(indices.size, indices.shape[-1], count):
        return _weighted_sum(functools.partial(_through_kernel, "gpu"), settings, *arrays)
    return _unsorted(settings, *arrays)


def _unsorted(
    settings: _Settings, x: Array, indices: Array, weights: Array, gate_up: Weight, down: Weight
) -> Array:
    """A kernel reads each pair's expert, and a second sums over a token's pairs."""
    rows, k = x.reshape(-1, x.shape[-1]), indices.shape[-1]
    indices, shares = indices.reshape(-1, k), weights.reshape(-1, k).astype(jnp.float32)
    both = each_row(rows, gate_up, indices, x.dtype).reshape(indices.size, -1)
    hidden = settings.activation(*jnp.split(both, 2, axis=-1)).astype(x.dtype)
    absent = 0.0 if settings.shard else jnp.nan
    return mixed_rows(hidden, down, indices, shares, absent).reshape(x.shape)


@with_gradient_of(_xla)
def _tpu(settings: _Settings, *arrays: Any) -> Array:
    return _weighted_sum(functools.partial(_through_kernel, "tpu"), settings, *arrays)


def _weighted_sum(run: Callable[..., Array], settings: _Settings, *arrays: Any) -> Array:
    """`run` gives each pair's float32 output. That of an absent pair may be anything."""
    x, indices, weights, gate_up, down = arrays
    count, k, width = down.shape[0], indices.shape[-1], x.shape[-1]
    present = (indices >= 0) & (indices < count)
    chosen = jnp.where(present, indices, count).reshape(-1, k)
    outputs = run(settings, x.reshape(-1, width), chosen, gate_up, down)
    outputs = jnp.where(present[..., None], outputs.reshape(*indices.shape, width), 0.0)
    weights = jnp.where(present, weights, 0.0 if settings.shard else jnp.nan)
    return (outputs * weights[..., None]).sum(axis=-2).astype(x.dtype)


def _pair_by_pair(
    settings: _Settings, rows: Array, chosen: Chosen, gate_up: Weight, down: Weight
) -> Float[Array, "pairs D"]:
    """For decoding: each pair reads its expert in place."""
    pairs = jnp.repeat(rows, chosen.shape[1], axis=0).astype(wide(rows.dtype)), chosen.ravel()

    def run(inputs: Array, experts: Array) -> Array:
        both = multiply_and_sum(inputs, gate_up, experts).astype(rows.dtype)
        return multiply_and_sum(settings.activation(*jnp.split(both, 2, axis=-1)), down, experts)

    def if_present(pair: tuple[Array, Array]) -> Array:
        return _only_if(pair[1] < down.shape[0], run, pair[0][None], pair[1][None])[0]

    if not settings.shard:
        return run(*pairs)
    # On an accelerator a branch costs more than a pair. There the absent ones all read the last
    # expert, which stays in the cache.
    return lax.platform_dependent(*pairs, cpu=lambda *x: lax.map(if_present, x), default=run)


def _in_tiles(
    settings: _Settings, rows: Array, chosen: Chosen, gate_up: Weight, down: Weight
) -> Float[Array, "pairs D"]:
    """For many tokens: a loop over tiles."""
    count, width = down.shape[:2]
    tile_rows, most_tiles = tiling(chosen.size, count, 1, _MOST_TILE_ROWS)

    def run_tile(inputs: Float[Array, "rows D"], expert: Int32[Array, ""]) -> Array:
        gate, up = jnp.split(product(rows.dtype, inputs, gate_up[expert]), 2, axis=-1)
        return product(rows.dtype, settings.activation(gate, up), down[expert])

    def run(steps: Any) -> Array:
        at_once = 1 if steps == most_tiles else -(-most_tiles // steps)
        tiles = by_expert(chosen, count, steps * at_once, tile_rows)
        shape = (steps,) if at_once == 1 else (steps, at_once)
        # The gradient would otherwise keep a copy of an expert for every tile.
        run_step = _recomputed(run_tile if at_once == 1 else jax.vmap(run_tile))

        # Results overwrite their inputs. XLA would allocate a separate output for every layer
        # at the start of the program, since it depends on nothing.
        def overwrite(step: Array, values: Array) -> Array:
            arguments = values[step], tiles.experts.reshape(shape)[step]
            if settings.shard:
                results = _only_if(step * at_once < tiles.used, run_step, *arguments)
            else:
                results = run_step(*arguments)
            return lax.dynamic_update_index_in_dim(values, results, step, axis=0)

        inputs = rows[tiles.tokens].reshape(*shape, tile_rows, width)
        return tiles.of_pairs(lax.fori_loop(0, steps, overwrite, inputs).reshape(-1, width))

    if is_symbolic_dim(most_tiles) or invariant.value:
        return run(most_tiles)
    gathered = most_tiles * (gate_up.size // count) * rows.dtype.itemsize
    few_steps = min(-(-gathered // _GATHERED_BYTES), most_tiles)
    return lax.platform_dependent(cpu=lambda: run(most_tiles), default=lambda: run(few_steps))


def _recomputed(function: Callable[..., Array]) -> Callable[..., Array]:
    return jax.checkpoint(function, prevent_cse=False)


def _only_if(
    needed: Bool[Array, ""], run: Callable[..., Array], inputs: Array, experts: Array
) -> Array:
    """Only for a shard: under `vmap` a branch copies the weights for every row."""
    return _recomputed(lambda *x: lax.cond(needed, run, lambda same, _: same, *x))(inputs, experts)


def _through_kernel(
    backend: str, settings: _Settings, rows: Array, chosen: Chosen, gate_up: Weight, down: Weight
) -> Float[Array, "pairs D"]:
    grouped = functools.partial(kernels(backend, "products").grouped, **order_of_sums())
    tiles = for_kernel(backend, chosen, rows.dtype, gate_up, down)
    both = grouped(rows[tiles.tokens], gate_up, tiles.experts, tiles.used)
    hidden = settings.activation(*jnp.split(both, 2, axis=-1)).astype(rows.dtype)
    return tiles.of_pairs(grouped(hidden, down, tiles.experts, tiles.used))


def _largest(backend: str, _: _Settings, *arrays: Any) -> int:
    """The rows that are gathered into tiles, or their products."""
    x, indices, _, gate_up, down = arrays
    tile_rows, tiles = kernel_tiling(backend, indices.size, x.dtype, gate_up, down)
    return tiles * tile_rows * round_up(max(gate_up.shape[1:]), MOST_PADDING)


def _tpu_drawback(_: _Settings, *arrays: Any) -> str | None:
    widens = any(getattr(weight, "dtype", None) == jnp.float16 for weight in arrays[3:])
    return "the kernel would copy every float16 expert to float32" if widens else None


_IMPLEMENTATIONS: Implementations[_Settings, Array, Array, Array, Weight, Weight, Array] = [
    Kernel(AMPERE, _gpu, largest=functools.partial(_largest, "gpu"), invariant=True),
    Kernel(
        TPU,
        _tpu,
        lambda _, *arrays: tpu_limit(*arrays[3:]),
        drawback=_tpu_drawback,
        largest=functools.partial(_largest, "tpu"),
    ),
    Plain(_xla, invariant=True),
]
