"""Fewer arguments for a program. Each costs the host some 10 µs a call, however small it is."""

import collections
from typing import Any

import jax
import jax.numpy as jnp

type Places = tuple[tuple[int, int | None], ...]  # each leaf's argument, and its row there


def stacked(leaves: list[Any]) -> tuple[list[Any], Places]:
    """Vectors of one shape, such as norms' weights, become the rows of one array."""
    groups = collections.defaultdict(list)
    for index, x in enumerate(leaves):
        small = isinstance(x, jax.Array) and x.ndim == 1 and len(x.devices()) == 1
        groups[(x.shape, x.dtype, x.sharding) if small else index].append(index)
    arguments: list[Any] = []
    places: dict[int, tuple[int, int | None]] = {}
    for group in groups.values():
        alone, members = len(group) == 1, [leaves[index] for index in group]
        places |= {leaf: (len(arguments), None if alone else n) for n, leaf in enumerate(group)}
        arguments.append(members[0] if alone else jnp.stack(members))
    return arguments, tuple(places[index] for index in range(len(leaves)))


def unstacked(arguments: list[Any], places: Places) -> list[Any]:
    return [arguments[which] if row is None else arguments[which][row] for which, row in places]
