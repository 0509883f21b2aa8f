"""Lists the op calls in a function and the backend that each gets."""

import collections
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from gatework import tables
from gatework.ops.backends import explaining
from gatework.ops.dispatch import INVARIANT, choices_by_label


class OpCall(NamedTuple):
    op: str
    backend: str
    reason: str
    operands: str

    @property
    def invariant(self) -> bool:
        """Whether it keeps one order of summation, as `Precision(invariant=True)` asks."""
        return self.reason.startswith(INVARIANT)


class Explanation(list[OpCall]):
    """The calls in program order. It prints as a table, with equal calls counted in one row."""

    def __repr__(self) -> str:
        rows = [("calls", *OpCall._fields)]
        rows += [(str(count), *call) for call, count in collections.Counter(self).items()]
        return tables.aligned(rows)


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Traces `fn(*args, **kwargs)` without running it, and lists its op calls.

    Arrays and `jax.ShapeDtypeStruct`s are traced. Other arguments are passed as they are.
    """
    leaves, structure = jax.tree.flatten((args, kwargs))
    kinds = jax.Array | np.ndarray | jax.ShapeDtypeStruct
    arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, kinds)}

    def call(traced: dict[int, Any]) -> None:
        args, kwargs = jax.tree.unflatten(
            structure, [traced.get(*item) for item in enumerate(leaves)]
        )
        fn(*args, **kwargs)

    with jax.disable_jit(False), explaining(True):  # a call is known by the name of its jit
        return Explanation(_calls(jax.make_jaxpr(call)(arrays).jaxpr))


def _calls(jaxpr: core.Jaxpr) -> Iterator[OpCall]:
    for equation in jaxpr.eqns:
        if choice := choices_by_label.get(equation.params.get("name", "")):
            yield OpCall(*choice, " ".join(x.aval.str_short(True) for x in equation.invars[:3]))
        else:
            for inner in core.jaxprs_in_params(equation.params):
                yield from _calls(inner)
