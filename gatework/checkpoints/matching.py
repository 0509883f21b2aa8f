"""Matches a model's blank weights with a checkpoint's tensors, before any is read."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from flax import nnx

from gatework.checkpoints.shards import DTYPES, Tensor
from gatework.layers.weights import Blank, named_weights
from gatework.models.family import Tensors

_SHOWN = 5


class Piece(NamedTuple):
    name: str
    shape: tuple[int, ...]


def match(
    model: nnx.Module, table: Tensors, tensors: Mapping[str, Tensor], unused: str, source: object
) -> list[tuple[nnx.Variable, list[Tensor]]]:
    """Each weight, with the tensors whose values laid end to end are its own."""
    matches, faults, left = [], [], dict(tensors)
    for path, weight in named_weights(model):
        forms = list(_forms(path, weight.get_value(), table))
        pieces = next((form for form in forms if any(p.name in tensors for p in form)), None)
        if pieces is None:
            faults.append(f"{' or '.join(form[0].name for form in forms)} is missing")
            continue
        for name, shape in pieces:
            if (tensor := left.pop(name, None)) is None:
                faults.append(f"{name} is missing")
            elif tensor.shape != shape:
                faults.append(f"{tensor.name} has shape {tensor.shape}, where {shape} is expected")
            elif tensor.dtype not in DTYPES:
                faults.append(f"{tensor.name} has dtype {tensor.dtype}, which is not supported")
        matches.append((weight, [tensors[name] for name, _ in pieces if name in tensors]))
    faults += [
        f"{t.name} is unexpected" for name, t in left.items() if not re.fullmatch(unused, name)
    ]
    if faults:
        more = f"; and {len(faults) - _SHOWN} more" if len(faults) > _SHOWN else ""
        raise ValueError(
            f"The tensors in {source} do not fit its config.json: {'; '.join(faults[:_SHOWN])}"
            f"{more}. Check that the config and every weight file come from the same model."
        )
    return matches


def _forms(path: str, blank: Blank, table: Tensors) -> Iterator[list[Piece]]:
    """Each way in which a checkpoint may store the weight."""
    layer = found[0] if (found := re.match(r"layers\.\d+\.", path)) else ""
    key, suffix = path.removeprefix(layer), ""
    if key not in table:
        key, leaf = key.rsplit(".", 1)
        suffix = f".{leaf}"
    for form in table[key].split(" | "):
        names = [f"{layer}{name}{suffix}" for name in form.split(" + ")]
        if "{e}" in form:
            yield [
                Piece(name.format(e=expert), (rows, *blank.shape[2:]))
                for expert in range(blank.shape[0])
                for name, rows in zip(names, blank.parts, strict=True)
            ]
        elif len(names) == 1:
            yield [Piece(names[0], blank.shape)]
        else:
            # A layer may lack the last parts of a fused projection, as one with no values does.
            parts = zip(names, blank.parts, strict=False)
            yield [Piece(name, (rows, *blank.shape[1:])) for name, rows in parts]
