"""Finds in a step's dataflow what a product can compute before it, and what after."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from gatework.ops.dataflow import Call, Value
from gatework.pallas_kernels.formula import OPERANDS, Constant, Formula, Read, Step, can_take

_SAME_ORDER = "reshape", "squeeze", "broadcast_in_dim", "copy", "stop_gradient"
_PARTS = "slice", "split"
_THREADS, _ALIGNMENT = 128, 8  # elements
_LONGEST = 8192, 16384  # a single row, beside the weights in a block's registers; and one of many


class Prologue(NamedTuple):
    formula: Formula  # its results are x, and then `kept`
    arrays: list[Value]
    kept: list[Value]  # that later calls use, such as the residual stream


def is_simple(equation: Any) -> bool:
    """Whether a formula could stand in for it, if its shapes suit."""
    name, parameters = equation.primitive.name, equation.params
    if name in _SAME_ORDER:
        axes = list(parameters.get("broadcast_dimensions", ()))
        return axes == sorted(axes) and not (name == "reshape" and parameters["dimensions"])
    return name in _PARTS or can_take(equation)


def prologue_of(x: Value) -> Prologue | None:
    """If a norm makes this row, or rows [B, T], with all that feeds it and is not computed yet.

    Arithmetic with no sum is left to XLA, which fuses it with what comes before. Many rows take
    it along if nothing does.
    """
    size, arrays = x.type.shape[-1], dict[Value, int]()
    rows = _Rows(x.type.shape[:-1] if x.type.size > size else ())
    if len(rows.shape) == 1 or size % _THREADS or size > _LONGEST[bool(rows.shape)]:
        return None

    def read(value: Value) -> Read | None:
        pending = value.array is None or value.type.dtype == bool  # a kernel loads no bool
        if pending and value.maker and _is_on_vectors(value.maker, rows, size):
            return None
        whole, first = rows.within(value)
        index = arrays.setdefault(whole, len(arrays))
        return Read(index, first, rows.width(value), value.type.dtype)

    writer = _Writer(read)
    has_sum = writer.formula(x).has_sum
    is_ready = all(within(value)[0].array is not None for value in arrays)
    pays = has_sum or (rows.shape and is_ready and len(writer.terms) > 1)
    if not pays or any(value.type.dtype == bool for value in arrays):
        return None

    def is_kept(value: Value) -> bool:
        like_x = value.type.size == x.type.size and jnp.issubdtype(value.type.dtype, jnp.floating)
        others = len(set(value.users) - writer.calls) - (value is x)
        return value.maker in writer.calls and like_x and others > 0

    kept = [*filter(is_kept, writer.places)]
    return Prologue(writer.formula(x, *kept), [*arrays], kept)


def epilogue_of(product: Value, order: Mapping[Call | None, int]) -> tuple[Formula, Value] | None:
    """The last value, no wider than the product, through which alone later calls depend on it."""
    parts, live, done, found = [product], {product}, set[Call | None](), None
    while call := min((u for x in live for u in x.users if u not in done), key=order.__getitem__):
        done.add(call)
        others = {value for value in live if not done.issuperset(value.users)}
        if call.name == "split" and not others and _halves(call, product):
            parts = call.outputs
        elif not _is_on_elements(call, live):
            break
        live, result = others | {value for value in call.outputs if value.users}, call.outputs[0]
        narrow = result.type.dtype.itemsize <= product.type.dtype.itemsize
        is_float = jnp.issubdtype(result.type.dtype, jnp.floating)
        if not others and call.name in OPERANDS and narrow and is_float:
            found = parts, result
    if found is None:
        return None
    reads = {part: Read(index, 0, 0, part.type.dtype) for index, part in enumerate(found[0])}
    formula = _Writer(reads.get).formula(found[1])
    return (formula, found[1]) if len(formula.reads) == len(reads) else None


class _Writer:
    """Writes the formula of some values, back to those that `read` gives a term for."""

    def __init__(self, read: Callable[[Value], Read | None]) -> None:
        self.read, self.places, self.calls = read, dict[Value, int](), set[Call | None]()
        self.terms: dict[Read | Constant | Step, int] = {}

    def place_of(self, value: Value) -> int:
        if value not in self.places:
            self.places[value] = self._written(value)
        return self.places[value]

    def formula(self, *results: Value) -> Formula:
        places = tuple(map(self.place_of, results))
        return Formula(tuple(self.terms), places)

    def _written(self, value: Value) -> int:
        term: Read | Constant | Step | None
        dtype, call = value.type.dtype, value.maker
        if value.is_literal:
            term = Constant(np.asarray(value.array, dtype).tobytes(), dtype)
        elif (term := self.read(value)) is None:
            assert call is not None
            self.calls.add(call)
            inputs = tuple(map(self.place_of, call.inputs))
            if call.name in _SAME_ORDER:
                return inputs[0]
            term = Step(call.equation.primitive, tuple(call.equation.params.items()), inputs, dtype)
        return self.terms.setdefault(term, len(self.terms))


class _Rows(NamedTuple):
    """A value has these leading axes, or all rows share it. A single row needs none."""

    shape: tuple[int, ...]

    def hold(self, value: Value) -> bool:
        return value.type.shape[: len(self.shape)] == self.shape

    def width(self, value: Value) -> int:
        """Its elements for one row. 0 if it is shared, and no vector or scalar."""
        if self.hold(value):
            return value.type.size // math.prod(self.shape)
        return value.type.size * (math.prod(value.type.shape[:-1]) == 1)

    def within(self, value: Value) -> tuple[Value, int]:
        """As the function `within`, for each row."""
        if not self.shape:
            return within(value)
        if value.array is None and (call := value.maker) and call.name == "split":
            [whole], sizes = call.inputs, call.equation.params["sizes"]
            by_columns = call.equation.params["axis"] == len(self.shape) == whole.type.ndim - 1
            if by_columns and self.hold(whole) and not any(size % _ALIGNMENT for size in sizes):
                return whole, int(sum(sizes[: call.outputs.index(value)]))
        return value, 0

    def stay_apart(self, call: Call) -> bool:
        """Shapes alone do not tell, where there are as many tokens as a row has elements."""
        source, result, rank = call.inputs[0], call.outputs[0], len(self.shape)
        if call.name == "reduce_sum":
            return min(call.equation.params["axes"], default=rank) >= rank or not self.hold(source)
        if axes := tuple(call.equation.params.get("broadcast_dimensions", ())):
            if self.hold(source):
                return axes[:rank] == tuple(range(rank)) and self.hold(result)
            if source.type.size > 1 and axes[-1] != result.type.ndim - 1:
                return False
        narrows = any(self.width(value) > self.width(result) for value in call.inputs)
        return not narrows and (self.hold(result) or not any(map(self.hold, call.inputs)))


def _is_on_vectors(call: Call, rows: _Rows, size: int) -> bool:
    if call.name in _PARTS or not is_simple(call.equation) or not rows.stay_apart(call):
        return False
    sizes = [*map(rows.width, (*call.inputs, *call.outputs))]
    return sizes == [size, 1] if call.name == "reduce_sum" else set(sizes) <= {1, size}


def _is_on_elements(call: Call, live: set[Value]) -> bool:
    """Whether each element of its result follows from that element of `live` values alone."""
    if call.name in (*_PARTS, "reduce_sum") or not is_simple(call.equation):
        return False

    def suits(value: Value) -> bool:
        if value in live:
            return value.type.size == call.outputs[0].type.size
        return value.is_literal or bool(value.maker and _is_on_elements(value.maker, set()))

    return all(map(suits, call.inputs))


def _halves(split: Call, product: Value) -> bool:
    whole, sizes = split.inputs[0], [2 * half.type.shape[-1] for half in split.outputs]
    along_outputs = split.equation.params["axis"] == whole.type.ndim - 1
    return along_outputs and sizes == [product.type.shape[-1]] * 2 and within(whole)[0] is product


def within(value: Value) -> tuple[Value, int]:
    """The array that holds these elements side by side, and where they begin."""
    if value.array is not None or not (call := value.maker) or not is_simple(call.equation):
        return value, 0
    source, parameters = call.inputs[0], call.equation.params
    if call.name in _SAME_ORDER and source.type.size == value.type.size:
        return within(source)
    if call.name != "slice" or set(parameters["strides"] or ()) - {1}:
        return value, 0
    corners = parameters["start_indices"], [end - 1 for end in parameters["limit_indices"]]
    whole, start = within(source)
    first, last = (start + int(np.ravel_multi_index(at, source.type.shape)) for at in corners)
    aligned = first == last or first % _ALIGNMENT == 0
    return (whole, first) if aligned and last - first + 1 == value.type.size else (value, 0)
