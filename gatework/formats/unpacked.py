"""A packed format as a way to round: the values that its codes stand for, never packed."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gatework.formats.bitwise import round_bits
from gatework.formats.floats import float_format
from gatework.formats.packed.protocol import PackedFormat
from gatework.formats.packing import in_runs, joined_runs
from gatework.formats.protocol import Wide
from gatework.formats.scaled import in_blocks


@dataclasses.dataclass(frozen=True)
class Unpacked:
    format: PackedFormat
    group_size: int
    spans_rows = False

    def rounded(self, x: Wide, key: Array | None, dtype: np.dtype) -> Wide:
        format = self.format
        blocks, _, restore = in_blocks(x.astype(jnp.float32), max(self.group_size, format.block))
        groups = in_runs(joined_runs(blocks), self.group_size)
        fields, stored = format.encode(groups), format.scale_dtype(dtype)
        if stored.itemsize > 1:  # narrower scales are made exact
            to = functools.partial(round_bits, key=None, target=float_format(stored))
            scales, biases = jax.tree.map(lambda y: to(y, saturate=False), fields[1:3])
            fields = fields._replace(scales=scales, biases=biases)
        if key is not None:
            scales, biases = jax.tree.map(lambda y: y[..., None], fields.factors())
            fields = fields._replace(codes=format.nearest(groups, scales, biases, key))
        finite = jnp.isfinite(groups).all(axis=-1, keepdims=True)
        return restore(jnp.where(finite, format.values(fields), jnp.nan)).astype(x.dtype)

    def saturated(self, x: Wide) -> Array:
        return jnp.zeros(x.shape, bool)


def group_for(format: PackedFormat, wanted: int, width: int) -> int | None:
    """The largest group, up to `wanted`, that divides a weight's width."""
    fitting = (n for n in format.group_sizes if n <= wanted and width % max(n, format.block) == 0)
    return max(fitting, default=None)
