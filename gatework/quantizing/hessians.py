"""What calibration tokens feed each matrix, gathered a layer at a time."""

import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from gatework.layers import Decoder
from gatework.layers.sites import site_names
from gatework.ops import Routing
from gatework.ops.tiles import by_expert, tiling
from gatework.quantizing.rows import Rows
from gatework.transforms.walk import Batch, Walk

_TOKENS_AT_ONCE = 4096
_MOST_TILE_ROWS = 512


class Hessian(NamedTuple):
    """The sum of x xᵀ over a matrix's inputs x. Rounding errors E cost it tr(E H Eᵀ)."""

    total: Float[Array, "experts in in"]  # a linear layer counts as one expert
    tokens: Int32[Array, " experts"]


class Hessians:
    """Iterating runs the model, and gives (path, Hessian) for those of `paths` that take an input.

    Only one layer's Hessians exist at once, beside the residual stream of every token.
    """

    def __init__(self, op: str, model: Decoder, rows: Rows, paths: Collection[str]) -> None:
        self.op, self.model, self.rows = op, model, rows
        self.sites = input_sites(model, paths)
        self.opened = frozenset(self.sites.values())
        self.walks = [
            Walk(model, batch, model.dtype, opened=self.opened, forces=False)
            for batch in _in_batches(rows)
        ]
        self.streams = [walk.start(walk.embed()) for walk in self.walks]

    def __len__(self) -> int:
        return len(self.sites)

    def __iter__(self) -> Iterator[tuple[str, Hessian]]:
        yield from self._gathered("", (stream.sites for stream in self.streams))
        for index in range(len(self.model.layers)):
            yield from self._gathered(f"layers.{index}.", self._through_layer(index), index)
        pairs = zip(self.walks, self.streams, strict=True)
        yield from self._gathered("", ({"head.input": w.head_input(s.x)} for w, s in pairs))

    def final_stream(self) -> Float[np.ndarray, "rows length hidden"]:
        """After iterating: what `model.logits` takes."""
        return np.concatenate([stream.x for stream in self.streams])[: len(self.rows.counts)]

    def _through_layer(self, index: int) -> Iterator[Mapping[str, Any]]:
        for number, walk in enumerate(self.walks):
            step = walk.layer(index, self.streams[number])
            self.streams[number] = step.stream
            yield step.sites

    def _gathered(
        self, prefix: str, batches: Iterator[Mapping[str, Any]], layer: int = 0
    ) -> Iterator[tuple[str, Hessian]]:
        sums: dict[str, Hessian] = {}
        for walk, values in zip(self.walks, batches, strict=True):
            for name, x in values.items():
                if (site := prefix + name) not in self.opened:
                    continue
                routing = values["routing"] if ".experts." in site else None
                if site not in sums:
                    count = 1 if routing is None else self.model.layers[layer].ffn.experts.count
                    sums[site] = _empty(count, x.shape[-1])
                sums[site] = _added(sums[site], x, walk.batch.real, routing)
            jax.block_until_ready(sums)  # or every batch's inputs would wait in memory
        for site, hessian in sums.items():
            if not _is_finite(hessian):
                raise FloatingPointError(
                    f"{self.op}: on the calibration tokens, {site} holds NaN or infinity. The "
                    "weights may be damaged, or overflow float16: try dtype='bfloat16'."
                )
            yield from ((path, hessian) for path, own in self.sites.items() if own == site)


def input_sites(model: Decoder, paths: Collection[str]) -> dict[str, str]:
    """The site that feeds each matrix, even inside a module that wraps it. A table has none."""
    names = (site for site in site_names(model) if site.endswith(".input"))
    owners = {site.removesuffix("input"): site for site in names}
    if model.head is None:
        owners["embed."] = "head.input"
    return {
        path: site
        for path in paths
        for owner, site in owners.items()
        if f"{path}.".startswith(owner)
    }


def _in_batches(rows: Rows) -> Iterator[Batch]:
    """All of one shape, so that each kind of layer is compiled once."""
    count, length = rows.tokens.shape
    batches = -(-count // max(_TOKENS_AT_ONCE // length, 1))
    spare = -count % batches
    tokens, counts = np.pad(rows.tokens, [(0, spare), (0, 0)]), np.pad(rows.counts, (0, spare))
    for ids, own in zip(np.split(tokens, batches), np.split(counts, batches), strict=True):
        real = np.arange(length) < own[:, None]
        yield Batch(ids, own, real, *np.nonzero(real))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _empty(experts: int, width: int) -> Hessian:
    return Hessian(jnp.zeros((experts, width, width), jnp.float32), jnp.zeros(experts, jnp.int32))


@jax.jit
def _is_finite(hessian: Hessian) -> Bool[Array, ""]:
    return jnp.isfinite(jnp.diagonal(hessian.total, axis1=1, axis2=2)).all()


@functools.partial(jax.jit, donate_argnums=0)
def _added(
    hessian: Hessian,
    x: Float[Array, "B T *k in"],
    real: Bool[Array, "B T"],
    routing: Routing | None,
) -> Hessian:
    count, width, _ = hessian.total.shape
    if routing is None:
        rows = jnp.where(real[..., None], x, 0).reshape(-1, width)
        return Hessian(hessian.total + _gram(rows), hessian.tokens + real.sum(dtype=jnp.int32))

    # An expert's error reaches the stream times its routing weight.
    pairs = (x.reshape(*real.shape, -1, width) * routing.weights[..., None]).astype(x.dtype)
    chosen = jnp.where(real[..., None], routing.indices, count).reshape(-1, 1)
    tile_rows, most_tiles = tiling(chosen.size, count, 1, _MOST_TILE_ROWS)
    tiles = by_expert(chosen, count, most_tiles, tile_rows)
    rows = jnp.zeros((most_tiles * tile_rows, width), x.dtype)
    rows = rows.at[tiles.slots].set(pairs.reshape(-1, width), mode="drop")
    rows = rows.reshape(most_tiles, tile_rows, width)

    def add_tile(tile: Array, total: Array) -> Array:
        expert = tiles.experts[tile]
        return lax.dynamic_update_index_in_dim(total, total[expert] + _gram(rows[tile]), expert, 0)

    reached = jnp.bincount(chosen.ravel(), length=count).astype(jnp.int32)
    return Hessian(lax.fori_loop(0, tiles.used, add_tile, hessian.total), hessian.tokens + reached)


def _gram(rows: Float[Array, "tokens in"]) -> Float[Array, "in in"]:
    precision = "highest" if rows.dtype == jnp.float32 else "default"
    return jnp.matmul(rows.T, rows, precision=precision, preferred_element_type=jnp.float32)
