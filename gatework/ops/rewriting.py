"""Runs a function's trace in another way, and keeps the derivative of the function as written."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array


def rewritten[T](
    function: Callable[[], T],
    while_tracing: AbstractContextManager[Any],
    run: Callable[[Any, list[Any]], list[Array]],
) -> T:
    """`run` takes a jaxpr with no arguments, and the arrays that it closes over."""
    with while_tracing, jax.disable_jit(False):
        traced, shapes = jax.make_jaxpr(function, return_shape=True)()

    @jax.custom_jvp
    def derived(inputs: list[Any], results: list[Array]) -> list[Array]:
        return results

    @functools.partial(derived.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
        as_written = functools.partial(jax.core.eval_jaxpr, traced.jaxpr)
        return derived(*primals), jvp_of_moving(as_written, primals[:1], tangents[:1])[1]

    results = run(traced.jaxpr, lax.stop_gradient(list(traced.consts)))
    return jax.tree.unflatten(jax.tree.structure(shapes), derived(list(traced.consts), results))


def jvp_of_moving[T](function: Callable[..., T], primals: Any, tangents: Any) -> tuple[T, T]:
    """`jax.jvp`, for a rule with symbolic zeros: an array that has one stays a constant."""
    leaves, structure = jax.tree.flatten(primals)
    moving = {n: t for n, t in enumerate(jax.tree.leaves(tangents)) if type(t) is not SymbolicZero}

    def of_moved(moved: dict[int, Array]) -> T:
        every = [moved.get(*leaf) for leaf in enumerate(leaves)]
        return function(*jax.tree.unflatten(structure, every))

    return jax.jvp(of_moved, ({n: leaves[n] for n in moving},), (moving,))
