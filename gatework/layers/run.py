"""What the layers need to know about one pass over some tokens."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int32

from gatework.formats import Precision
from gatework.formats.floats import FormatLike
from gatework.formats.rounding import round_rows
from gatework.layers.placement import Placement
from gatework.ops.backends import Backend

type Tap = Callable[[str, Any], Any]


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["offsets", "counts", "shared"],
    meta_fields=["length", "precision", "backend", "tap", "mesh", "prefix"],
)
@dataclasses.dataclass(frozen=True)
class Run:
    """Each row's real tokens come first and its padding last, so no layer needs a mask."""

    length: int
    offsets: Int32[Array, " B"] | None  # tokens already in the cache; None with no cache
    counts: Int32[Array, " B"] | None  # real tokens in each row; None if there is no padding
    precision: Precision
    backend: Backend
    tap: Tap | None = None
    mesh: Mesh | None = None
    prefix: str = ""
    # What an attention layer leaves for the later ones that share its keys and values.
    shared: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def positions(self) -> Int32[Array, "#B T"]:
        steps = jnp.arange(self.length)[None]
        return steps if self.offsets is None else self.offsets[:, None] + steps

    @property
    def real(self) -> Bool[Array, "B T"] | None:
        return None if self.counts is None else jnp.arange(self.length) < self.counts[:, None]

    @property
    def placement(self) -> Placement:
        return Placement(self.backend, self.mesh)

    def in_layer(self, index: int) -> "Run":
        return dataclasses.replace(self, prefix=f"layers.{index}.")

    def site[T](self, name: str, value: T) -> T:
        """A named point where the policy may round a value and `capture` may see or patch it."""
        name = self.prefix + name
        if (format := self.precision.format_at(name)) is not None:
            value = round_site(value, format)
        return value if self.tap is None else self.tap(name, value)


def round_site[T](value: T, format: FormatLike) -> T:
    """Each token by itself. A routing's indices stay as they are."""
    return jax.tree.map(
        lambda x: round_rows(x, format) if jnp.issubdtype(x.dtype, jnp.floating) else x, value
    )


def site_kinds(layer: Any) -> tuple[str, ...]:
    return "mixer", *["routing"] * hasattr(layer.ffn, "experts"), "ffn", "residual"


def site_names(model: Any) -> list[str]:
    inner = (f"layers.{n}.{k}" for n, layer in enumerate(model.layers) for k in site_kinds(layer))
    return ["embed", *inner, "logits"]
