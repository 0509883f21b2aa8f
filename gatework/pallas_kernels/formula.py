"""Arithmetic on vectors of one size and on scalars, in a form that a kernel can take along.

Formulas compare by value, so layers that compute alike share one kernel.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

type Change = Callable[[Array], Array]

_FLOATS = "float32", "bfloat16", "float16"
_OF_FLOATS = (
    *("add", "sub", "mul", "div", "neg", "abs", "max", "min", "square", "integer_pow"),
    *("exp", "tanh", "logistic", "rsqrt", "reduce_precision", "reduce_sum"),
)
# The dtypes that each primitive's first operand may have.
OPERANDS = {
    **dict.fromkeys(_OF_FLOATS, _FLOATS),
    **dict.fromkeys(("lt", "le", "gt", "ge", "eq", "convert_element_type"), (*_FLOATS, "int32")),
    **dict.fromkeys(("and", "select_n"), ("bool",)),
    "bitcast_convert_type": ("float32",),
    "shift_right_arithmetic": ("int32",),
}


class Read(NamedTuple):
    """Neighbouring elements of one of the formula's arrays."""

    array: int
    first: int
    size: int
    dtype: np.dtype


class Constant(NamedTuple):
    bits: bytes  # NaN would not equal itself
    dtype: np.dtype


class Step(NamedTuple):
    primitive: Any
    parameters: tuple[tuple[str, Any], ...]
    inputs: tuple[int, ...]  # earlier terms
    dtype: np.dtype


def widened(x: Array) -> Array:
    """Without the barrier LLVM would compute in 16 bits, and fuse a product with its sum."""
    if x.dtype.itemsize != 2:
        return x
    return lax.optimization_barrier(x.astype(jnp.float32)) if x.size > 1 else x.astype(jnp.float32)


class Formula(NamedTuple):
    terms: tuple[Read | Constant | Step, ...]
    results: tuple[int, ...]

    @property
    def reads(self) -> list[Read]:
        return [term for term in self.terms if isinstance(term, Read)]

    @property
    def dtypes(self) -> list[np.dtype]:
        return [self.terms[index].dtype for index in self.results]

    @property
    def has_sum(self) -> bool:
        return any(isinstance(x, Step) and x.primitive.name == "reduce_sum" for x in self.terms)

    def of_size(self, size: int) -> "Formula":
        """On the first elements of its vectors."""
        terms = (
            x._replace(size=min(x.size, size)) if isinstance(x, Read) else x for x in self.terms
        )
        return self._replace(terms=tuple(terms))

    def evaluated(
        self, loaded: Mapping[Read, Array], as_vector: Change = lambda x: x, widen: Change = widened
    ) -> list[Array]:
        """A scalar that was broadcast stays a scalar, until it is summed or is a result."""
        values: list[Array] = []
        for term in self.terms:
            if isinstance(term, Read):
                values.append(loaded[term])
            elif isinstance(term, Constant):
                values.append(jnp.asarray(np.frombuffer(term.bits, term.dtype)[0]))
            else:
                values.append(_applied(term, [values[n] for n in term.inputs], as_vector, widen))
        return [as_vector(values[index]) for index in self.results]


def can_take(equation: Any) -> bool:
    """Whether a jaxpr's equation could be a `Step`, if its shapes suit."""
    name, parameters = equation.primitive.name, equation.params
    if name not in OPERANDS or str(operand := equation.invars[0].aval.dtype) not in OPERANDS[name]:
        return False
    result = str(equation.outvars[0].aval.dtype)
    if name == "convert_element_type":
        return result == "bool" if operand == jnp.int32 else result in _FLOATS
    if name == "reduce_precision":
        return (parameters["exponent_bits"], parameters["mantissa_bits"]) == (8, 7)
    return result in (*_FLOATS, "int32", "bool") and parameters.get("y", 2) >= 2


def _applied(step: Step, inputs: list[Array], as_vector: Change, widen: Change) -> Array:
    name = step.primitive.name
    if name == "select_n":
        return jnp.where(inputs[0], inputs[2], inputs[1])
    first, *others = map(widen, inputs)
    if name == "convert_element_type":
        result = first != 0 if step.dtype == bool else first
    elif name == "reduce_precision":
        result = widen(first.astype(jnp.bfloat16))
    elif name == "reduce_sum":
        result = as_vector(first).sum()
    else:
        result = step.primitive.bind(first, *others, **dict(step.parameters))
    return result.astype(step.dtype)
