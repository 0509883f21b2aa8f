"""One token of the gated delta rule in float32, on a state that a warpgroup's registers hold."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from gatework.pallas_kernels.gpu.hardware import fused
from gatework.pallas_kernels.gpu.registers import Layout, along, load, zeros

KEY_LANES = 8  # lanes of a warp that share the key axis

_SERIES_BELOW = 0.125  # |g| under which six terms of exp's series reach float32's precision

type State = Float[Array, "K columns"]


class Token(NamedTuple):
    """The arrays of a sequence, their buffers, or one token's part of them."""

    q: Any
    k: Any
    v: Any
    g: Any
    beta: Any

    def loaded(self, layout: Layout) -> "Token":
        """Of one token, whose gates are values already."""
        q, k = (load(ref, layout.reduce(1)) for ref in (self.q, self.k))
        return self._replace(q=q, k=k, v=load(self.v, layout.reduce(0)))


def key_head(value_head: Array, key_heads: int, value_heads: int, tiled: bool) -> Array:
    if tiled:
        return lax.rem(value_head, jnp.int32(key_heads))
    return lax.div(value_head, jnp.int32(value_heads // key_heads))


def state_layout(vector: int) -> Layout:
    """Warps split the columns, so sums over the key axis stay inside a warp."""
    return plgpu.Layout.TILED(
        plgpu.Tiling(((KEY_LANES, 16 * vector), (KEY_LANES, 4 * vector), (vector,))),
        warp_dims=(-4,),
        lane_dims=(-3, -2),
        vector_dim=-1,
    )


def along_keys(vector: Float[Array, " K"], state: State, layout: Layout) -> State:
    return along(0, vector.astype(jnp.float32), state.shape, layout)


def decayed(state: State, g: Float[Array, ""]) -> State:
    """The hardware's exp is biased near g = 0, and a slow head compounds that bias."""
    series = jnp.float32(1)
    for order in range(6, 0, -1):
        series = 1.0 + series * g * (1 / order)
    return state * jnp.where(jnp.abs(g) < _SERIES_BELOW, series, jnp.exp(g))


def written(state: State, key: State, new_value: Float[Array, " columns"], layout: Layout) -> State:
    return fused(key, along(1, new_value, state.shape, layout), state, layout)


def recalled(state: State, keys: State, layout: Layout) -> Float[Array, " columns"]:
    """Each lane adds its products in two chains, and then the lanes add theirs."""
    rows = [slice(first, first + KEY_LANES) for first in range(0, len(state), KEY_LANES)]
    chains = [zeros((KEY_LANES, state.shape[1]), layout)] * 2
    for index, own in enumerate(rows):
        chains[index % 2] = fused(keys[own], state[own], chains[index % 2], layout)
    return (chains[0] + chains[1]).sum(axis=0)


def advanced(state: State, token: Token, layout: Layout) -> tuple[State, Float[Array, " columns"]]:
    """For a `loaded` token. Also gives the new value that it wrote."""
    key, state = along_keys(token.k, state, layout), decayed(state, token.g)
    new_value = (token.v.astype(jnp.float32) - recalled(state, key, layout)) * token.beta
    return written(state, key, new_value, layout), new_value
