"""What the layers need to know about one pass over some tokens."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int32, Shaped

from gatework.formats import Precision
from gatework.formats.floats import FormatLike
from gatework.formats.rounding import round_rows
from gatework.layers.placement import Placement
from gatework.ops.backends import Backend

type Tap = Callable[[str, Any], Any]


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["offsets", "counts", "shared"],
    meta_fields=["length", "precision", "backend", "tap", "mesh", "prefix", "packed"],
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
    # If set, the residual stream holds the real tokens end to end, in this many rows of `length`.
    # A mixer spreads them into their own rows, and packs its result.
    packed: int | None = None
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

    def spread(self, x: Shaped[Array, "packed T *rest"]) -> Shaped[Array, "B T *rest"]:
        """Padding gets zeros."""
        if self.packed is None or self.counts is None:
            return x
        steps, tokens = jnp.arange(self.length), x.reshape(-1, *x.shape[2:])
        places = (jnp.cumsum(self.counts) - self.counts)[:, None] + steps
        places = jnp.where(steps < self.counts[:, None], places, len(tokens))
        return tokens.at[places].get(mode="fill", fill_value=0)

    def pack(self, x: Shaped[Array, "B T *rest"]) -> Shaped[Array, "packed T *rest"]:
        if self.packed is None or self.counts is None:
            return x
        places, ends = jnp.arange(self.packed * self.length), jnp.cumsum(self.counts)
        rows = jnp.searchsorted(ends[:-1], places, "right", method="compare_all")
        tokens = x.at[rows, places - (ends - self.counts)[rows]].get(mode="clip")
        return tokens.reshape(self.packed, self.length, *x.shape[2:])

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
