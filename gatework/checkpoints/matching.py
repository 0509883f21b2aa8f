"""Matches a model's blank weights with a checkpoint's tensors, before any is read."""

import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from flax import nnx

from gatework.checkpoints.checkpoint import Part, Shape
from gatework.formats.schemes import Scheme
from gatework.layers import Decoder
from gatework.layers.weights import Blank, named_weights, owner_of
from gatework.models.family import Tensors

FLOATS = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float32"}
_SHOWN = 5


class Tensor(NamedTuple):
    """If it has a `scheme`, `read` gives it packed, and `dtype` is that of its scales.

    Attributes:
        read_rows: reads a range of the first axis alone, if that is possible.
        others: further ways to read the same bytes, each with another shape.
    """

    name: str
    shape: Shape
    dtype: str
    read: Callable[[], Part]
    scheme: Scheme | None = None
    read_rows: Callable[[slice], Part] | None = None
    others: tuple["Tensor", ...] = ()


class Piece(NamedTuple):
    name: str
    shape: Shape
    place: tuple[Any, ...]  # its index in the weight


class Match(NamedTuple):
    shape: Shape
    pieces: list[Piece]
    tensors: list[Tensor]


class _Form(NamedTuple):
    conditions: Collection[str]
    names: list[str]


def match(
    model: nnx.Module,
    table: Tensors,
    tensors: Mapping[str, Tensor],
    unused: str,
    source: str,
    layers: str = "layers",
) -> dict[str, Match]:
    """For each weight's path, the tensors that make it up. `layers` begins a layer's names."""
    matches, faults, left = {}, [], dict(tensors)
    for path, weight in named_weights(model):
        blank = weight.get_value()
        # More pieces than there are tensors cannot all be there, however many a config asks for.
        most = len(tensors) + 1
        options = [
            list(itertools.islice(_pieces(form.names, blank), most))
            for form in forms(path, table, layers)
        ]
        pieces = max(options, key=lambda form: sum(p.name in tensors for p in form) / len(form))
        if not any(piece.name in tensors for piece in pieces):
            names = dict.fromkeys(form[0].name for form in options)
            faults.append(f"{' or '.join(names)} is missing")
            continue
        found = []
        for name, shape, _ in pieces:
            if (tensor := left.pop(name, None)) is None:
                faults.append(f"{name} is missing")
                continue
            found.append(next((other for other in tensor.others if _fits(other, shape)), tensor))
            if tensor.dtype not in FLOATS:
                faults.append(f"{tensor.name} has dtype {tensor.dtype}, which is not supported")
            elif not _fits(found[-1], shape):
                faults.append(f"{tensor.name} has shape {tensor.shape}, where {shape} is expected")
        matches[path] = Match(blank.shape, pieces, found)
    faults += [
        f"{t.name} is unexpected" for name, t in left.items() if not re.fullmatch(unused, name)
    ]
    refuse(faults, source)
    return matches


def written_pieces(
    blank: Decoder, path: str, table: Tensors, format: str = "", layers: str = "layers"
) -> list[Piece]:
    """The tensors that a writer makes of a weight.

    Of the table's alternatives whose conditions hold, it is the first of those with the most.
    """
    owners = [owner_of(blank, path[: dot.end()])[0] for dot in re.finditer(r"\.", path)]
    facts = {format, blank.config["model_type"], *(type(owner).__name__ for owner in owners)}
    fitting = [form for form in forms(path, table, layers) if facts.issuperset(form.conditions)]
    names = max(fitting, key=lambda form: len(form.conditions)).names
    return list(_pieces(names, getattr(*owner_of(blank, path)).get_value()))


def refuse(faults: list[str], source: str) -> None:
    if faults:
        raise ValueError(
            f"The tensors in {source} do not fit its config: {listed(faults)}. "
            "Check that the config and every weight file come from the same model."
        )


def listed(faults: list[str]) -> str:
    more = f"; and {len(faults) - _SHOWN} more" if len(faults) > _SHOWN else ""
    return "; ".join(faults[:_SHOWN]) + more


def _fits(tensor: Tensor, shape: Shape) -> bool:
    """Formats disagree on axes of size 1, such as a convolution's."""
    stored, wanted = ([size for size in sizes if size != 1] for sizes in (tensor.shape, shape))
    return stored == wanted and (tensor.scheme is None or tensor.shape[-1] == shape[-1])


def forms(path: str, table: Tensors, layers: str = "layers") -> Iterator[_Form]:
    """Each way in which a checkpoint may store the weight."""
    layer = found[0] if (found := re.match(r"layers\.\d+\.", path)) else ""
    key, suffix = path.removeprefix(layer), ""
    layer = layer.replace("layers", layers)
    if key not in table:
        key, leaf = key.rsplit(".", 1)
        suffix = f".{leaf}"
    if key not in table:
        raise ValueError(f"The family has no name for {key}. Add one to its table of tensors.")
    for form in table[key].split(" | "):
        conditions, _, names = form.removeprefix("[").rpartition("] ")
        yield _Form(conditions.split(), [f"{layer}{name}{suffix}" for name in names.split(" + ")])


def _pieces(names: list[str], blank: Blank) -> Iterator[Piece]:
    if len(names) == 1 and "{e}" not in names[0]:
        yield Piece(names[0], blank.shape, ())
        return
    axis = max(len(blank.shape) - 2, 0)
    experts, inputs = blank.shape[:axis], blank.shape[axis + 1 :]
    ends = itertools.accumulate(blank.parts)
    # A layer may lack the last parts of a fused projection, as one with no values does.
    for name, rows, end in zip(names, blank.parts, ends, strict=False):
        place = slice(end - rows, end)
        if "{e}" in name:
            for expert in range(experts[0]):
                yield Piece(name.format(e=expert), (rows, *inputs), (expert, place))
        else:
            yield Piece(name, (*experts, rows, *inputs), (*[slice(None)] * axis, place))
