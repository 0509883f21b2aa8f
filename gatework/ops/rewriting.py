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
        inputs = primals[0]
        moving = {n: t for n, t in enumerate(tangents[0]) if type(t) is not SymbolicZero}

        def as_written(moved: dict[int, Array]) -> list[Array]:
            return jax.core.eval_jaxpr(traced.jaxpr, [moved.get(*x) for x in enumerate(inputs)])

        moved = {n: inputs[n] for n in moving}
        return derived(*primals), jax.jvp(as_written, (moved,), (moving,))[1]

    results = run(traced.jaxpr, lax.stop_gradient(list(traced.consts)))
    return jax.tree.unflatten(jax.tree.structure(shapes), derived(list(traced.consts), results))
