"""Weights as a sequence of named arrays."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax

from gatework.checkpoints.checkpoint import Packed, Part
from gatework.formats.schemes import Scheme, scheme

type Weights = dict[str, tuple[Part, ...]]
type Formats = dict[str, list[str]]
type Shapes = dict[str, jax.ShapeDtypeStruct]

_DENSE = "dense"


def formats_of(weights: Weights) -> Formats:
    """Each part's format: "dense", or such as "affine4/64" with a group size."""
    return {
        path: ["{}/{}".format(*p.scheme) if isinstance(p, Packed) else _DENSE for p in parts]
        for path, parts in weights.items()
    }


def names_of(formats: Formats) -> list[str]:
    """In the order of the weights, and of each one's leaves."""
    return [
        f"{path}.{index}.{leaf}"
        for path, parts in formats.items()
        for index, format in enumerate(parts)
        for leaf in _leaves(_scheme(format))
    ]


def gathered(arrays: Iterator[Any], formats: Formats) -> Iterator[tuple[str, tuple[Part, ...]]]:
    """Each path and its parts, from arrays that come in the order of `names_of`."""

    def part(packing: Scheme | None) -> Part:
        values = tuple(itertools.islice(arrays, len(_leaves(packing))))
        return Packed(values, packing) if packing else values[0]

    for path, parts in formats.items():
        yield path, tuple(part(_scheme(format)) for format in parts)


def _scheme(format: str) -> Scheme | None:
    name, _, group_size = format.partition("/")
    return None if format == _DENSE else scheme(name, int(group_size))


def _leaves(packing: Scheme | None) -> list[str]:
    return list(packing.packed_format.file_arrays) if packing else ["values"]
