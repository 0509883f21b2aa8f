"""GPTQ: rounds a column at a time, and lets the later columns make up for each error.

With H = L Lᵀ, errors E cost |E L|². Column j of E L holds only the errors of columns j and up. So
going from the last column down, each has a target that cancels what the others left there. This
form, known as LDLQ, needs no inverse.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from gatework.formats import Quantized
from gatework.formats.packing import RUN
from gatework.quantizing.hessians import Hessian
from gatework.quantizing.search import searched

_LEAST_DAMPING = 0.01
_LOOKUP_DAMPING = 0.1
_PRIOR_TOKENS = 0.25  # for each column

_times = functools.partial(jnp.matmul, precision="highest")


@functools.partial(jax.jit, static_argnames="looked_up")
def gptq(
    weight: Float[Array, "*experts out in"], nearest: Quantized, hessian: Hessian, looked_up: bool
) -> tuple[Quantized, Bool[Array, " experts"]]:
    """Also gives the experts that keep `nearest`: unreached, or with a result that is not finite.

    Args:
        looked_up: whether the rows are embeddings too, where no error cancels another.
    """
    rows, width = weight.shape[-2:]
    # What fits a CPU's cache. An accelerator wants few, large steps.
    at_once = 2**20 if jax.default_backend() == "cpu" else 2**27

    def one_expert(weight: Array, nearest: Quantized, hessian: Hessian) -> tuple[Quantized, Array]:
        order, factor = _factored(hessian, looked_up)
        rounded = functools.partial(_rounded, order, factor)
        result = _in_slabs(rounded, (weight, nearest), at_once // width)
        finite = [jnp.isfinite(x).all() for x in jax.tree.leaves((factor, result.factors()))]
        usable = (hessian.tokens > 0) & jnp.array(finite).all()
        return jax.tree.map(functools.partial(jnp.where, usable), result, nearest), ~usable

    stacked = jax.tree.map(lambda x: x.reshape(-1, *x.shape[-2:]), (weight, nearest))
    experts = at_once // (width * max(rows, width))
    result, kept = _in_slabs(jax.vmap(one_expert), (*stacked, hessian), experts)
    return jax.tree.map(lambda new, old: new.reshape(old.shape), result, nearest), kept


@functools.partial(jax.jit, static_argnames="looked_up")
def share_left(hessian: Hessian, looked_up: bool) -> Float[Array, ""]:
    """The share of nearest's cost that GPTQ should leave, if all columns' errors are alike."""

    def costs(hessian: Hessian) -> Array:
        factor = _factored(hessian, looked_up)[1]
        share = jnp.square(jnp.diagonal(factor)).sum() / jnp.square(factor).sum()
        return jnp.trace(hessian.total) * jnp.array([jnp.nan_to_num(share, nan=1), 1])

    left, whole = lax.map(costs, hessian).sum(axis=0)
    return jnp.where(whole > 0, left / whole, 1)


def _in_slabs(function: Callable[..., Any], arrays: tuple[Any, ...], most: int) -> Any:
    """Applies `function` to slabs of the first axis, all of one size, to bound its memory."""
    length = jax.tree.leaves(arrays)[0].shape[0]
    count = -(-length // max(most, 1))

    def cut(x: Array) -> Array:
        padded = jnp.pad(x, [(0, -length % count), *[(0, 0)] * (x.ndim - 1)])
        return padded.reshape(count, -1, *x.shape[1:])

    results = lax.map(lambda slab: function(*slab), jax.tree.map(cut, arrays))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:length], results)


def _factored(
    hessian: Hessian, looked_up: bool
) -> tuple[Int32[Array, " in"], Float[Array, "in in"]]:
    """The columns from least to most active, and the Cholesky factor in that order."""
    energy = jnp.diagonal(hessian.total)
    order, width = jnp.argsort(energy), len(energy)
    # The fewer tokens, the less their correlations are trusted. Each column is damped by its own
    # energy and the median: a few huge activations would make the mean drown all the others.
    least = _LOOKUP_DAMPING if looked_up else _LEAST_DAMPING
    share = least + _PRIOR_TOKENS * width / jnp.maximum(hessian.tokens, 1)
    typical = jnp.maximum(energy[order[width // 2]], 1e-6 * energy.mean())
    damped = hessian.total + jnp.diag(share * (energy + typical) / 2)
    return order, jnp.linalg.cholesky(damped[order][:, order] / typical, symmetrize_input=False)


def _rounded(
    order: Int32[Array, " in"], factor: Float[Array, "in in"], weight: Array, nearest: Quantized
) -> Quantized:
    """Scales are chosen first, so the order of the columns leaves no trace in the format."""
    pivots, back = jnp.diagonal(factor), jnp.argsort(order)
    weight, format = weight.astype(jnp.float32), nearest.packed_format
    grid = searched(weight, nearest, jnp.square(pivots)[back])
    factors = jax.tree.map(jnp.transpose, grid.factors())
    columns, groups = weight.T[order], order // grid.group_size
    feedback = (jnp.tril(factor, -1) / pivots).T

    def one_run(errors: Array, start: Array) -> tuple[Array, Array]:
        own, places, shares = (
            lax.dynamic_slice_in_dim(x, start, RUN) for x in (columns, groups, feedback)
        )

        def one_column(errors: Array, column: tuple[Array, ...]) -> tuple[Array, Array]:
            index, exact, target, group, shares = column
            scales, biases = jax.tree.map(lambda x: x[group], factors)
            codes = format.nearest(target + _times(shares, errors), scales, biases)
            error = exact - format.decode(codes, scales, biases)
            return lax.dynamic_update_index_in_dim(errors, error, index, 0), codes

        within = lax.dynamic_slice_in_dim(shares, start, RUN, axis=1)
        run = jnp.arange(RUN), own, own + _times(shares, errors), places, within
        made, codes = lax.scan(one_column, jnp.zeros_like(own), run, reverse=True)
        return lax.dynamic_update_slice_in_dim(errors, made, start, 0), codes

    starts = jnp.arange(0, len(order), RUN)
    codes = lax.scan(one_run, jnp.zeros_like(columns), starts, reverse=True)[1]
    return grid.with_codes(codes.reshape(columns.shape)[back].T)
