"""How a model is split over a mesh: one table of rules, and the means to follow it.

Every op runs on its shard under `shard_map`, so kernels need no rule of their own and no weight is
gathered. XLA places what lies between the ops.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gatework.formats import Quantized

# The mesh axes that each logical axis may use. It takes the most devices that divide its size.
RULES = {
    "batch": ("data",),
    "heads": ("model", "expert"),
    "outputs": ("model", "expert"),
    "inputs": ("model", "expert"),
    "experts": ("expert", "model"),
    "hidden": ("model", "expert"),
}
MESH_AXES = ("data", "model", "expert")


class Split:
    """The mesh axes that one op gives to each logical axis. Earlier keywords choose first.

    A pattern names an array's leading axes, with "-" for one that is whole: "batch - heads".
    With no mesh, nothing is split.
    """

    def __init__(self, mesh: Mesh | None, **sizes: int) -> None:
        self.mesh = mesh
        self.axes: dict[str, tuple[str, ...]] = {"-": ()}
        free = {} if mesh is None else {axis: n for axis, n in mesh.shape.items() if n > 1}
        for name, size in sizes.items():
            allowed = [axis for axis in RULES[name] if axis in free]
            choices = {
                axes: math.prod(free[axis] for axis in axes)
                for count in range(len(allowed) + 1)
                for axes in itertools.combinations(allowed, count)
            }
            fitting = {axes: ways for axes, ways in choices.items() if size % ways == 0}
            self.axes[name] = max(fitting, key=fitting.__getitem__)
            free = {axis: n for axis, n in free.items() if axis not in self.axes[name]}

    def spec(self, pattern: str) -> PartitionSpec:
        return PartitionSpec(*(self.axes[name] or None for name in pattern.split()))

    def sharding(self, pattern: str) -> NamedSharding | None:
        return None if self.mesh is None else NamedSharding(self.mesh, self.spec(pattern))

    def map[F: Callable[..., Any]](self, function: F, inputs: tuple[str, ...], outputs: Any) -> F:
        """`function` on each device's shards. A pattern covers every array of its argument."""
        if self.mesh is None:
            return function
        in_specs, out_specs = jax.tree.map(self.spec, (inputs, outputs))
        return jax.shard_map(  # type: ignore[return-value]
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    def constrain[T](self, tree: T, patterns: Any) -> T:
        if self.mesh is None or tree is None:
            return tree
        return lax.with_sharding_constraint(tree, jax.tree.map(self.sharding, patterns))

    def total(self, name: str) -> Callable[[Any], Any]:
        """Inside `map`: sums partial results over the devices that share a logical axis."""
        return functools.partial(lax.psum, axis_name=self.axes[name])

    def start(self, name: str, local_size: int) -> Any:
        """Inside `map`: where this device's shard begins."""
        return lax.axis_index(self.axes[name]) * local_size if self.axes[name] else 0


def columns_of(weight: Any) -> int:
    """The pieces that a weight's inputs can be cut into: a group stays on one device."""
    return weight.shape[-1] // (weight.block if isinstance(weight, Quantized) else 1)


def on_mesh[T](mesh: Mesh | None, function: Callable[..., T], *arguments: Any) -> T:
    """Traces `function` under the model's mesh, whatever the caller's `jax.set_mesh` says.

    The mesh of `jax.make_mesh` has explicit axes, and its arrays do not mix with the model's.
    """
    if mesh is None:
        return function(*arguments)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return function(*jax.tree.map(_retyped, arguments))


def for_caller[T](tree: T) -> T:
    """Results of `on_mesh` that the caller may compute with, under its own mesh."""
    return jax.tree.map(_retyped, tree)


def _retyped(x: Any) -> Any:
    current = jax.sharding.get_abstract_mesh()
    if current.empty or not isinstance(x, jax.Array):
        return x
    own = jax.typeof(x).sharding.mesh
    return x if own.empty or own == current else jax.sharding.reshard(x, PartitionSpec())
