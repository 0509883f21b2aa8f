"""Weights held as small integer codes, with a scale for each group of columns."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, DTypeLike, Float, UInt, UInt8, UInt32

from gatework.formats import packing
from gatework.formats.packing import in_runs, joined_runs
from gatework.formats.rounding import narrow

AFFINE_BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)
Q8_0_GROUP, Q8_0_BYTES = 32, 34
Q8_0_ZERO = 128  # the stored code of 0, so that codes of every format are unsigned


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """A pytree that stands for a float array [..., in]. Indexing takes from the leading axes.

    An affine weight is code * scale + bias. A Q8_0 weight has no biases. The layout of `codes`
    is the kernels' and may change: use `to_mlx` and `to_q8_0` for the bits.
    """

    codes: UInt[Array, "*batch words"]
    scales: Float[Array, "*batch groups"]
    biases: Float[Array, "*batch groups"] | None
    bits: int = dataclasses.field(metadata={"static": True})
    group_size: int = dataclasses.field(metadata={"static": True})

    @property
    def format(self) -> str:
        return "q8_0" if self.biases is None else f"affine{self.bits}"

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.scales.shape[:-1], self.scales.shape[-1] * self.group_size

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def __repr__(self) -> str:
        shape = self.shape if hasattr(self.scales, "shape") else self.scales
        return f"Quantized({self.format}, shape={shape}, group_size={self.group_size})"

    def __getitem__(self, index: Any) -> "Quantized":
        leading = index if isinstance(index, tuple) else (index,)
        if index is Ellipsis:
            return self
        if len(leading) >= self.ndim or any(entry is Ellipsis for entry in leading):
            raise IndexError("The last axis of a Quantized is packed; dequantize() to index it.")
        return jax.tree.map(lambda leaf: leaf[index], self)

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> Float[Array, "*batch in"]:
        """The values, computed in float32 and rounded once to `dtype`."""
        return _dequantize(self, np.dtype(dtype))

    @staticmethod
    def concatenate(parts: Sequence["Quantized"], axis: int = 0) -> "Quantized":
        """Joins weights of one format and group size along a leading axis."""
        kinds = {(part.format, part.group_size, part.scales.dtype.name) for part in parts}
        if len(kinds) != 1 or axis in (-1, parts[0].ndim - 1):
            raise ValueError(
                "Quantized.concatenate joins one format, group size and scale dtype along a "
                f"leading axis; parts has {sorted(kinds)}, and axis={axis}."
            )
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis), *parts)

    @staticmethod
    def from_mlx(
        weight: UInt32[ArrayLike, "*batch words"],
        scales: Float[ArrayLike, "*batch groups"],
        biases: Float[ArrayLike, "*batch groups"],
        *,
        bits: int,
        group_size: int,
    ) -> "Quantized":
        """From the three arrays that `mlx.core.quantize` gives."""
        op = "Quantized.from_mlx"
        if bits not in AFFINE_BITS or group_size not in GROUP_SIZES:
            raise ValueError(
                f"{op}: bits={bits!r} must be one of {AFFINE_BITS}, and "
                f"group_size={group_size!r} one of {GROUP_SIZES}."
            )
        weight, scales, biases = (_as_array(x) for x in (weight, scales, biases))
        if weight.dtype != np.uint32:
            raise TypeError(f"{op}: weight has dtype {weight.dtype}; pass the packed uint32 words.")
        for name, array in ("scales", scales), ("biases", biases):
            if not jnp.issubdtype(array.dtype, jnp.floating):
                raise TypeError(f"{op}: {name} has dtype {array.dtype}; pass floats.")
            words = tuple(groups * group_size * bits // 32 for groups in array.shape[-1:])
            if not words or weight.shape != array.shape[:-1] + words:
                raise ValueError(
                    f"{op}: {name} of shape {array.shape} and weight of shape {weight.shape} do "
                    f"not fit bits={bits} and group_size={group_size}. Check those two."
                )
        codes = _from_stream(weight, int(bits))
        return Quantized(codes, jnp.array(scales), jnp.array(biases), int(bits), int(group_size))

    def to_mlx(self) -> tuple[UInt32[Array, "*batch words"], Array, Array]:
        """Weight, scales and biases, as `from_mlx` takes them."""
        if self.biases is None:
            raise ValueError("to_mlx: this weight is Q8_0, which MLX lacks; use to_q8_0().")
        return _to_stream(self.codes, self.bits), self.scales, self.biases

    @staticmethod
    def from_q8_0(blocks: UInt8[ArrayLike, "*batch bytes"]) -> "Quantized":
        """From GGUF's bytes: for each 32 columns, a float16 scale and then 32 int8."""
        blocks = _as_array(blocks)
        if blocks.dtype != np.uint8:
            raise TypeError(f"Quantized.from_q8_0: blocks has dtype {blocks.dtype}; pass uint8.")
        if blocks.ndim == 0 or blocks.shape[-1] % Q8_0_BYTES:
            raise ValueError(
                f"Quantized.from_q8_0: blocks has shape {blocks.shape}; its last axis must hold "
                f"whole blocks of {Q8_0_BYTES} bytes."
            )
        return _from_blocks(blocks)

    def to_q8_0(self) -> UInt8[Array, "*batch bytes"]:
        if self.biases is not None:
            raise ValueError(f"to_q8_0: this weight is {self.format}; use to_mlx().")
        return _to_blocks(self)


def _as_array(value: Any) -> Any:
    """Keeps a NumPy dtype that JAX would narrow, so that a wrong one is refused."""
    return value if isinstance(value, jax.Array) else np.asarray(value)


@functools.partial(jax.jit, static_argnums=1)
def _dequantize(weight: Quantized, dtype: np.dtype) -> Array:
    codes = in_runs(packing.unpack(weight.codes, weight.bits), weight.group_size)
    codes, scales = codes.astype(jnp.float32), weight.scales.astype(jnp.float32)[..., None]
    if weight.biases is None:
        values = (codes - Q8_0_ZERO) * scales
    else:
        values = codes * scales + weight.biases.astype(jnp.float32)[..., None]
    return narrow(joined_runs(values), dtype)


@functools.partial(jax.jit, static_argnums=1)
def _from_stream(words: Array, bits: int) -> Array:
    return packing.pack(packing.from_stream(words, bits), bits)


@functools.partial(jax.jit, static_argnums=1)
def _to_stream(words: Array, bits: int) -> Array:
    return packing.to_stream(packing.unpack(words, bits), bits)


@jax.jit
def _from_blocks(blocks: Array) -> Quantized:
    blocks = in_runs(blocks, Q8_0_BYTES)
    codes = packing.pack(joined_runs(blocks[..., 2:] ^ Q8_0_ZERO), 8)
    scales = lax.bitcast_convert_type(blocks[..., :2], jnp.float16)
    return Quantized(codes, scales, None, 8, Q8_0_GROUP)


@jax.jit
def _to_blocks(weight: Quantized) -> Array:
    codes = in_runs(packing.unpack(weight.codes, 8).astype(jnp.uint8) ^ Q8_0_ZERO, Q8_0_GROUP)
    scales = lax.bitcast_convert_type(weight.scales, jnp.uint8)
    return joined_runs(jnp.concatenate([scales, codes], axis=-1))
