"""Weights as the named arrays of an Orbax checkpoint."""

from collections.abc import Mapping
from typing import Any

import jax

from gatework.checkpoints.checkpoint import Q8_0, Packed, Part
from gatework.formats.schemes import Scheme, scheme

type Weights = dict[str, tuple[Part, ...]]
type Formats = dict[str, list[str]]

_DENSE = "dense"


def flattened(weights: Weights) -> tuple[dict[str, Any], Formats]:
    """The arrays, and each part's format: "dense", or such as "affine4/64" with a group size."""
    arrays: dict[str, Any] = {}
    formats: Formats = {path: [] for path in weights}
    for path, parts in weights.items():
        for index, part in enumerate(parts):
            packing = part.scheme if isinstance(part, Packed) else None
            formats[path].append("{}/{}".format(*packing) if packing else _DENSE)
            arrays.update(zip(_names(path, index, packing), jax.tree.leaves(part), strict=True))
    return arrays, formats


def gathered(arrays: Mapping[str, Any], formats: Formats) -> Weights:
    def part(path: str, index: int, format: str) -> Part:
        name, _, group_size = format.partition("/")
        packing = None if format == _DENSE else scheme(name, int(group_size))
        values = tuple(arrays[name] for name in _names(path, index, packing))
        return Packed(values, packing) if packing else values[0]

    return {
        path: tuple(part(path, *numbered) for numbered in enumerate(parts))
        for path, parts in formats.items()
    }


def _names(path: str, index: int, packing: Scheme | None) -> list[str]:
    leaves = {None: ["values"], Q8_0: ["blocks"]}.get(packing, ["codes", "scales", "biases"])
    return [f"{path}.{index}.{leaf}" for leaf in leaves]


def checkpointer() -> Any:
    """One for host arrays, which waits for no other process."""
    import orbax.checkpoint as orbax

    process = jax.process_index()
    alone = orbax.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    handler = orbax.PyTreeCheckpointHandler(
        use_ocdbt=True, use_zarr3=True, use_compression=False, multiprocessing_options=alone
    )
    return orbax.Checkpointer(handler, multiprocessing_options=alone)
