"""Fuses the step of one token on a GPU, where even the smallest kernel takes over a microsecond.

The step is traced as it is written. Then a norm, with the arithmetic that feeds it, becomes the
prologue of the product that follows, and an activation the epilogue of the one before. So no layer
knows of this, and what a site, a patch or a user's module adds is either fused or left to XLA.
Many tokens gain from it where they are rounded to fp8: that takes a norm or an activation along.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gatework.ops import fusable
from gatework.ops.backends import (
    Backend,
    explaining,
    in_a_step,
    invariant,
    kernels,
    on_a_gpu,
    portable,
)
from gatework.ops.dataflow import Call, Value, flattened, inside
from gatework.ops.formulas import epilogue_of, is_simple, prologue_of, within
from gatework.ops.rewriting import rewritten

# For one row, every block computes the prologue. A larger one is better as a kernel of its own.
_MOST_VECTORS, _MOST_TERMS = 4, 64
_LARGE_BYTES = 2**22  # of a weight that is worth asking for ahead of time

_known_contents: MutableMapping[Any, tuple[bool, bool]] = weakref.WeakKeyDictionary()


def fuses(backend: Backend) -> bool:
    return on_a_gpu(backend) and not (invariant.value or portable.value)


def fused[T](backend: Backend, function: Callable[[], T]) -> T:
    """`function()`, fused if the backend `fuses`. Its derivative is that of it as written."""

    def run(jaxpr: Any, constants: list[Any]) -> list[Array]:
        on_gpu, as_written = (functools.partial(f, jaxpr) for f in (_run, jax.core.eval_jaxpr))
        if backend == "gpu":
            return on_gpu(constants)
        return lax.platform_dependent(constants, cuda=on_gpu, default=as_written)

    if not fuses(backend):
        return function()
    if explaining.value:
        with in_a_step(True):
            return function()
    return rewritten(function, in_a_step(True), run)


def _run(jaxpr: Any, constants: list[Any]) -> list[Array]:
    calls, results = flattened(jaxpr, constants, _opens)
    order = {call: index for index, call in enumerate([*calls, None])}
    following = dict(itertools.pairwise(call for call in calls if _is_product(call.equation)))
    for call in calls:  # a simple call runs only if something still needs its result
        if _is_product(call.equation):
            _run_product(call, order, following.get(call))
        elif not is_simple(call.equation):
            call.run()
    return [value.computed() for value in results]


def _run_product(call: Call, order: dict[Call | None, int], following: Call | None) -> None:
    kernel, (x, *others) = _arguments(call)
    others = jax.tree.map(Value.computed, others)
    before, sources, kept = prologue_of(x) or (None, [x], [])
    [product] = call.outputs
    after, result = (kernel.by_row and epilogue_of(product, order)) or (None, product)
    inputs, earlier = [value.computed() for value in sources], []
    with call.in_scope():
        if before:
            inputs, vectors = [*map(jnp.ravel, inputs)], sum(r.size > 1 for r in before.reads)
            is_large = vectors > _MOST_VECTORS or len(before.terms) > _MOST_TERMS
            if is_large and x.type.size == x.type.shape[-1]:
                row, *earlier = kernels("gpu", "vectors").evaluate(before, x.type.size, inputs)
                before, inputs = None, [row[None]]
        weight = _large_weight(following) if following and kernel.by_row else None
        given = {"before": before, "after": after, "following": weight}
        extras = {name: extra for name, extra in given.items() if extra is not None}
        arrays = *kernel.run(inputs, *others, **extras), *earlier
        for value, array in zip([result, *kept], arrays, strict=True):
            value.array = array.reshape(value.type.shape)


def _arguments(product: Call) -> tuple[fusable.Fusable, Any]:
    kernel = fusable.by_name[product.equation.params["name"]]
    return kernel, kernel.structure.unflatten(product.inputs)


def _large_weight(product: Call) -> Array | None:
    """Its matrix or codes, if they exist already. Which experts it will read is not known yet."""
    weight = jax.tree.leaves(_arguments(product)[1][1])[0]
    stored, size = within(weight)[0].array, weight.type.size * weight.type.dtype.itemsize
    suits = stored is not None and weight.type.shape[0] == 1 and size >= _LARGE_BYTES
    return weight.computed() if suits else None


def _is_product(equation: Any) -> bool:
    return equation.params.get("name") in fusable.by_name


def _opens(equation: Any) -> bool:
    return not _is_product(equation) and any(_contents(equation))


def _contents(equation: Any) -> tuple[bool, bool]:
    """Whether it holds a product, and whether all that it holds is simple."""
    if _is_product(equation) or (jaxpr := inside(equation)) is None:
        return _is_product(equation), is_simple(equation)
    if jaxpr not in _known_contents:
        each = [*map(_contents, jaxpr.eqns)]
        _known_contents[jaxpr] = any(x for x, _ in each), all(x for _, x in each)
    return _known_contents[jaxpr]
