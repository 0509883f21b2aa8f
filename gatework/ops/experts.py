"""The feed-forward networks of a mixture of experts, at the cost of the experts chosen."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int32

from gatework.formats import Quantized
from gatework.ops import checks
from gatework.ops.backends import Backend, dispatch
from gatework.ops.linear import Weight, multiply_and_sum, product
from gatework.ops.route import Routing

type Activation = Callable[[Array, Array], Array]

_FEW_PAIRS, _LARGEST_TILE = 64, 512
# An accelerator takes many tiles at once, each with a gathered copy of its expert.
_GATHERED_BYTES = 2**28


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
    checks.within(
        op, "routing.indices", indices, lambda i: (i >= 0) & (i < count), f"below {count}"
    )
    if not callable(activation):
        raise TypeError(
            f"{op}: activation must be a function of (gate, up), such as graphs.swiglu."
        )
    return dispatch(op, backend, (x, indices, weights, gate_up, down), activation, xla=_xla)


def _xla(
    activation: Activation, x: Array, indices: Array, weights: Array, gate_up: Weight, down: Weight
) -> Array:
    if indices.size == 0:
        return jnp.zeros_like(x)
    count, k, width = down.shape[0], indices.shape[-1], x.shape[-1]
    chosen = jnp.clip(indices.reshape(-1, k), 0, count - 1)
    run = _pair_by_pair if chosen.size <= min(count, _FEW_PAIRS) else _in_tiles
    outputs = run(activation, x.reshape(-1, width), chosen, gate_up, down)
    weights = jnp.where((indices >= 0) & (indices < count), weights, jnp.nan)
    return (
        (outputs.reshape(*indices.shape, width) * weights[..., None]).sum(axis=-2).astype(x.dtype)
    )


def _pair_by_pair(
    activation: Activation,
    rows: Array,
    chosen: Int32[Array, "tokens k"],
    gate_up: Weight,
    down: Weight,
) -> Float[Array, "pairs D"]:
    """For decoding: each (token, expert) pair reads its expert in place."""
    inputs, experts = jnp.repeat(rows, chosen.shape[1], axis=0), chosen.ravel()
    gate, up = jnp.split(multiply_and_sum(inputs, gate_up, experts).astype(rows.dtype), 2, axis=-1)
    return multiply_and_sum(activation(gate, up), down, experts)


def _in_tiles(
    activation: Activation,
    rows: Array,
    chosen: Int32[Array, "tokens k"],
    gate_up: Weight,
    down: Weight,
) -> Float[Array, "pairs D"]:
    """For many tokens: pairs are sorted into tiles of rows that share an expert."""
    count, width = down.shape[:2]
    # Half-empty tiles cost arithmetic and small ones cost weight reads: the mean load suits both.
    tile_rows = min(2 ** max(chosen.size // count, 1).bit_length() // 2, _LARGEST_TILE)
    most_tiles = (chosen.size + count * (tile_rows - 1)) // tile_rows

    def run_tile(inputs: Float[Array, "rows D"], expert: Int32[Array, ""]) -> Array:
        gate, up = jnp.split(product(rows.dtype, inputs, gate_up[expert]), 2, axis=-1)
        return product(rows.dtype, activation(gate, up), down[expert])

    def run(steps: int) -> Array:
        at_once = -(-most_tiles // steps)
        slots, experts = _group_by_expert(chosen.ravel(), count, steps * at_once, tile_rows)
        tokens = jnp.arange(chosen.size, dtype=jnp.int32) // chosen.shape[1]
        sources = jnp.zeros(experts.size * tile_rows, jnp.int32).at[slots].set(tokens)
        shape = (steps,) if at_once == 1 else (steps, at_once)
        run_step = run_tile if at_once == 1 else jax.vmap(run_tile)

        # Results overwrite their inputs. XLA would allocate a separate output for every layer
        # at the start of the program, since it depends on nothing.
        def overwrite(step: Array, tiles: Array) -> Array:
            results = run_step(tiles[step], experts.reshape(shape)[step])
            return lax.dynamic_update_index_in_dim(tiles, results, step, axis=0)

        tiles = lax.fori_loop(0, steps, overwrite, rows[sources].reshape(*shape, tile_rows, width))
        return tiles.reshape(-1, width)[slots].astype(jnp.float32)

    gathered = most_tiles * (gate_up.size // count) * rows.dtype.itemsize
    few_steps = min(-(-gathered // _GATHERED_BYTES), most_tiles)
    return lax.platform_dependent(cpu=lambda: run(most_tiles), default=lambda: run(few_steps))


def _group_by_expert(
    chosen: Int32[Array, " pairs"], count: int, tiles: int, tile_rows: int
) -> tuple[Int32[Array, " pairs"], Int32[Array, " tiles"]]:
    """Each (token, expert) pair's row among tiles that hold one expert each, and those experts."""
    order = jnp.argsort(chosen)
    sizes = jnp.bincount(chosen, length=count)
    padded = -(-sizes // tile_rows) * tile_rows
    padding_before = jnp.cumsum(padded - sizes) - (padded - sizes)
    in_order = jnp.arange(chosen.size) + padding_before[chosen[order]]
    slots = jnp.zeros_like(chosen).at[order].set(in_order.astype(jnp.int32), unique_indices=True)
    starts = jnp.arange(tiles) * tile_rows
    tile_experts = jnp.searchsorted(jnp.cumsum(padded), starts, "right", method="compare_all")
    return slots, jnp.minimum(tile_experts, count - 1)
