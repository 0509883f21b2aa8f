"""Where each of a model's weights lies on its mesh."""

from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from gatework.layers.decoder import Decoder
from gatework.layers.experts import Experts
from gatework.layers.linear import Matrix
from gatework.layers.mesh import MESH_AXES, Split
from gatework.layers.weights import owner_of


def checked_mesh(mesh: object) -> Mesh:
    """The same devices and axes, with placement between the ops left to XLA."""
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh={mesh!r} must come from jax.make_mesh.")
    if unknown := set(mesh.axis_names) - set(MESH_AXES):
        raise ValueError(f"mesh has the axis {unknown.pop()!r}; name its axes among {MESH_AXES}.")
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def sharding_of(model: Decoder, path: str, part: Any) -> NamedSharding | None:
    """Where a weight lies. Whatever is not a matrix is whole on every device."""
    owner, name = owner_of(model, path)
    split = (
        owner.sharding_of(name, part, model.mesh) if isinstance(owner, Matrix | Experts) else None
    )
    return split or Split(model.mesh).sharding("")


def placed(part: Any, sharding: NamedSharding | None) -> Any:
    def place(leaf: Any) -> jax.Array:
        spread = isinstance(leaf, jax.core.Tracer) or not getattr(
            leaf, "is_fully_addressable", True
        )
        if sharding is None or sharding.is_fully_addressable or spread:
            return jax.device_put(leaf, sharding, may_alias=True)
        # Each process sends its own shards, where device_put would compare every host's copy.
        return jax.make_array_from_callback(leaf.shape, sharding, np.asarray(leaf).__getitem__)

    return jax.tree.map(place, part)
