"""Carries the state of users' modules (dropout, counters, `sow`) out of a JAX transform.

A transform works on a copy of a module, so changes to the copy are returned and made again on the
original. `nnx.jit` does that too, but it walks the modules at every call and writes every weight
back, which fails for a model that an outer transform closes over.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Concatenate

import jax
from flax import nnx

from gatework.layers.adapter import without_dropout
from gatework.ops import checks

type Path = tuple[Hashable, ...]

_VALUE = ""  # in place of an attribute's name: a variable's value


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    value: Hashable


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Change:
    path: Path = dataclasses.field(metadata={"static": True})
    name: str = dataclasses.field(metadata={"static": True})
    value: Any  # arrays, a `_Static`, or None for an attribute that was deleted


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Flat[M]:
    """A module as a pytree in which whatever stands in two places stays one object."""

    leaves: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})
    graph: nnx.GraphDef[M] | None = dataclasses.field(metadata={"static": True})

    def module(self) -> M:
        tree = self.structure.unflatten(self.leaves)
        return tree if self.graph is None else nnx.merge(self.graph, tree)


def flat[M](module: M) -> Flat[M]:
    leaves, structure = jax.tree.flatten(module)
    if len(set(map(id, leaves))) == len(leaves):
        return Flat(leaves, structure, None)
    graph, state = nnx.split(module)  # slower, so only where something may be shared
    return Flat(*jax.tree.flatten(state), graph)


def tracked[M, **P, R](
    function: Callable[Concatenate[M, P], R], parts: Flat[M], /, *args: P.args, **kwargs: P.kwargs
) -> tuple[R, list[Change]]:
    """Inside a transform: calls `function` on the module, and also gives what that changed."""
    module = parts.module()
    changes = _watch(module)
    return function(module, *args, **kwargs), changes()


def carried[R](module: object, outcome: tuple[R, list[Change]]) -> R:
    """Outside the transform: makes the changes that `tracked` found, and gives its result."""
    result, changes = outcome
    nodes = _nodes(module) if changes else {}
    for change in changes:
        if (node := nodes.get(change.path)) is None:
            raise ValueError(
                f"{_dotted(change)} changes, and its module stands in several places with no "
                "array to tell that by. Give each place a module of its own."
            )
        if change.name == _VALUE:
            node.set_raw_value(change.value)
        elif change.value is None:
            delattr(node, change.name)
        elif isinstance(change.value, _Static):
            setattr(node, change.name, change.value.value)
        else:
            setattr(node, change.name, nnx.data(change.value))
    return result


@contextlib.contextmanager
def refusing_state(op: str, module: object) -> Iterator[None]:
    """Inside a trace that cannot carry state: raises if the block changes any in `module`."""
    changes = _watch(module)
    with without_dropout(True):
        yield
    if changed := changes():
        raise ValueError(
            f"{op}: {_dotted(changed[0])} changes as the model runs, and {op} cannot carry that "
            "state. Switch it off (model.eval() does so for dropout), or call model(...), "
            "model.extend or gw.capture, which carry it."
        )


def _dotted(change: Change) -> str:
    return ".".join(map(str, (*change.path, change.name))).strip(".")


def _is_node(value: object) -> bool:
    return isinstance(value, nnx.Variable | nnx.Pytree)


def _nodes(module: object) -> dict[Path, Any]:
    return {path: node for path, node in nnx.iter_graph(module) if _is_node(node)}


def _contents(node: Any) -> dict[str, Any]:
    if isinstance(node, nnx.Variable):
        return {_VALUE: node.get_raw_value()}
    return {name: value for name, value in vars(node).items() if not name.startswith("_pytree__")}


def _watch(module: object) -> Callable[[], list[Change]]:
    def snapshot(node: Any) -> dict[str, Any]:  # flattened, as a container may change in place
        return {name: jax.tree.flatten(x, _is_node) for name, x in _contents(node).items()}

    def same(old: Any, new: Any) -> bool:
        return old is not None and old[1] == new[1] and [*map(id, old[0])] == [*map(id, new[0])]

    watched = [(path, node, snapshot(node)) for path, node in _nodes(module).items()]

    def changes() -> list[Change]:
        found = []
        for path, node, before in watched:
            now = snapshot(node)
            found += [Change(path, name, None) for name in before if name not in now]
            for name, value in _contents(node).items():
                if not same(before.get(name), now[name]):
                    is_data = name == _VALUE or checks.is_traced(value) or nnx.is_data(value)
                    found.append(Change(path, name, value if is_data else _Static(value)))
        return found

    return changes
