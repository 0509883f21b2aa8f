"""A trace as one flat list of calls, in which each value knows what makes it and what uses it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import core, source_info_util

# They only say how to compile or to differentiate what they hold.
_WRAPPERS = "jit", "custom_jvp_call", "custom_vjp_call", "remat2"


@dataclasses.dataclass(eq=False)
class Value:
    type: Any
    maker: "Call | None" = None
    array: Any = None  # once it exists in the new trace
    is_literal: bool = False
    users: list["Call | None"] = dataclasses.field(default_factory=list)  # None is the caller

    def computed(self) -> Any:
        """Runs the calls that it still needs."""
        if self.array is None and self.maker:
            self.maker.run()
        return self.array


@dataclasses.dataclass(eq=False)
class Call:
    equation: Any
    inputs: list[Value]
    scopes: Any
    outputs: list[Value] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    def in_scope(self) -> Any:
        return source_info_util.set_name_stack(self.scopes)

    def run(self) -> None:
        primitive, inputs = self.equation.primitive, [value.computed() for value in self.inputs]
        with self.in_scope(), self.equation.ctx.manager:
            results = primitive.bind(*inputs, **primitive.get_bind_params(self.equation.params))
        results = results if primitive.multiple_results else [results]
        for value, result in zip(self.outputs, results, strict=True):
            value.array = result


def inside(equation: Any) -> Any:
    """The jaxpr that an equation comes down to on a GPU, if it only wraps one."""
    if equation.primitive.name in _WRAPPERS:
        return next(core.jaxprs_in_params(equation.params))
    platforms = equation.params.get("branches_platforms") or ()
    own = [index for index, names in enumerate(platforms) if names and "cuda" in names]
    return equation.params["branches"][own[0]] if own else None


def flattened(
    jaxpr: Any, constants: Sequence[Any], opens: Callable[[Any], bool]
) -> tuple[list[Call], list[Value]]:
    """The live calls and the results of a jaxpr with no arguments. `opens` picks what to inline."""
    calls: list[Call] = []

    def inline(
        jaxpr: Any, constants: Sequence[Any], arguments: list[Value], scopes: Any
    ) -> list[Value]:
        values = {
            v: Value(v.aval, array=x) for v, x in zip(jaxpr.constvars, constants, strict=True)
        }
        values.update(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Any) -> Value:
            literal = isinstance(atom, core.Literal)
            return Value(atom.aval, array=atom.val, is_literal=True) if literal else values[atom]

        for equation in jaxpr.eqns:
            inputs, own = [*map(read, equation.invars)], scopes + equation.source_info.name_stack
            if (inner := inside(equation)) is not None and opens(equation):
                arguments = inputs[1:] if equation.primitive.name == "cond" else inputs
                outputs = inline(inner, inner.consts, arguments, own)
            else:
                calls.append(call := Call(equation, inputs, own))
                outputs = call.outputs = [Value(v.aval, call) for v in equation.outvars]
            values.update(zip(equation.outvars, outputs, strict=True))
        return [*map(read, jaxpr.outvars)]

    results, live = inline(jaxpr, constants, [], source_info_util.current_name_stack()), []
    for value in results:
        value.users.append(None)
    for call in reversed(calls):
        if call.equation.effects or any(value.users for value in call.outputs):
            live.append(call)
            for value in call.inputs:
                value.users.append(call)
    return live[::-1], results
