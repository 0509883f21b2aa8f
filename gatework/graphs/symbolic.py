"""Gives a call's arrays symbolic shapes."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

type Shape = tuple[int, ...]


class Pattern(NamedTuple):
    """One expression for each axis of each array, and what is known of their variables."""

    shapes: tuple[tuple[str, ...], ...]
    constraints: tuple[str, ...]

    def symbolic_shapes(self) -> list[tuple[Any, ...]]:
        scope = jax.export.SymbolicScope(self.constraints)
        return [tuple(jax.export.symbolic_shape(",".join(s), scope=scope)) for s in self.shapes]


def pattern(shapes: Sequence[Shape], stated: Sequence[str | None], all_sizes: bool) -> Pattern:
    """Names the axes that `stated` leaves open.

    As in broadcasting, equal axes at the same distance from the end share a name. Axes of size
    0 and 1 stay as they are; with `all_sizes`, only a 1 that is broadcast does.
    """
    if len(stated) != len(shapes):
        raise ValueError(
            f"shapes has {len(stated)} entries, but the call has {len(shapes)} arrays."
        )
    expressions = [_expand(spec, shape) for spec, shape in zip(stated, shapes, strict=True)]
    axes = [
        (array, axis, size, expressions[array][axis])
        for array, shape in enumerate(shapes)
        for axis, size in zip(range(-len(shape), 0), shape, strict=True)
    ]
    _check_sizes([(text, size) for _, _, size, text in axes if text != "_"], shapes)
    broadcast = {axis for _, axis, size, _ in axes if size != 1}
    fixed = {text: size for _, _, size, text in axes if size <= 1 and not all_sizes}
    fixed.pop("_", None)
    names: dict[tuple[int, int], str] = {}
    for array, axis, size, text in axes:
        if text != "_":
            text = re.sub(r"[A-Za-z]\w*", lambda name: str(fixed.get(name[0], name[0])), text)
            text = str(fixed.get(text, text))
        elif (size == 1 and axis in broadcast) if all_sizes else size <= 1:
            text = str(size)
        else:
            text = names.setdefault((axis, size), f"axis{len(names)}")
        expressions[array][axis] = text
    variables = {text for shape in expressions for text in shape if text.isidentifier()}
    constraints = () if all_sizes else tuple(f"{name} >= 2" for name in sorted(variables))
    return Pattern(tuple(map(tuple, expressions)), constraints)


def _check_sizes(stated: list[tuple[str, int]], shapes: Sequence[Shape]) -> None:
    """Catches the common mismatches now. XLA catches any other, when it compiles."""
    sizes: dict[str, int] = {}
    for text, size in stated:
        multiple = re.fullmatch(r"(\d+)\s*\*\s*\w+", text)
        if sizes.setdefault(text, size) != size or (multiple and size % int(multiple[1])):
            raise ValueError(
                f"in shapes {list(shapes)}, an axis of size {size} cannot be {text!r}."
            )


def _expand(spec: str | None, shape: Shape) -> list[str]:
    """One expression for each axis, with "_" for those left open."""
    top_level_commas = r",(?![^(]*\))"
    parts = [part.strip() for part in re.split(top_level_commas, "..." if spec is None else spec)]
    parts = [part for part in parts if part]
    if "..." in parts and len(parts) - 1 <= len(shape):
        at = parts.index("...")
        parts[at : at + 1] = ["_"] * (len(shape) - len(parts) + 1)
    if len(parts) != len(shape) or "..." in parts:
        raise ValueError(f"an argument of shape {shape} does not have the axes of {spec!r}.")
    return parts
