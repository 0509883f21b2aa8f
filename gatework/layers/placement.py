"""Where the model that is being traced runs.

A linear layer is called with its input alone, since a user's module may wrap it. It finds the
model's backend and mesh here, so that the model is the only one to hold them.
"""

from typing import NamedTuple

import jax
from jax.sharding import Mesh

from gatework.ops.backends import Backend


class Placement(NamedTuple):
    backend: Backend = "auto"
    mesh: Mesh | None = None


# Set by `with placement(...)`, and read as `placement.value`. It is part of jit's cache key.
placement = jax.make_user_context(Placement())
