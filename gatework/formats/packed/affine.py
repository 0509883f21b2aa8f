"""MLX's affine formats: code * scale + bias, code for code as `mlx.core.quantize` makes them."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gatework.formats import packing
from gatework.formats.division import divide
from gatework.formats.packed.protocol import Fields, Groups, PerGroup

AFFINE_BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)
_LEAST_SCALE = 1e-7


@dataclasses.dataclass(frozen=True)
class Affine:
    bits: int

    group_sizes, default_group_size = GROUP_SIZES, 64
    has_biases, zero_code = True, 0
    for_routers = "affine8"
    file_arrays = "codes", "scales", "biases"

    @property
    def name(self) -> str:
        return f"affine{self.bits}"

    @property
    def fusable(self) -> bool:
        return self.bits in packing.PLANAR_BITS

    def scale_dtype(self, weight: np.dtype) -> np.dtype:
        return weight

    def encode(self, groups: Groups) -> tuple[Groups, PerGroup, PerGroup]:
        """Code 0 is the group's end of larger magnitude. The scale is nudged so that 0 is exact."""
        top = 2**self.bits - 1
        low, high = groups.min(axis=-1, keepdims=True), groups.max(axis=-1, keepdims=True)
        step, from_low = jnp.maximum(divide(high - low, top), _LEAST_SCALE), abs(low) > abs(high)
        step, anchor = jnp.where(from_low, step, -step), jnp.where(from_low, low, high)
        steps_to_zero = jnp.rint(divide(anchor, step))
        scales = jnp.where(steps_to_zero == 0, step, divide(anchor, steps_to_zero))
        biases = jnp.where(steps_to_zero == 0, 0, anchor)
        return jnp.clip(jnp.rint(divide(groups - biases, scales)), 0, top), scales, biases

    def decode(self, codes: Groups, scales: PerGroup, biases: PerGroup | None) -> Groups:
        assert biases is not None
        return codes * scales + biases

    def to_file(self, fields: Fields) -> tuple[Array, Array, Array]:
        assert fields.biases is not None
        return _to_stream(fields.codes, self.bits), fields.scales, fields.biases

    def from_file(self, arrays: Sequence[Array | np.ndarray], group_size: int) -> Fields:
        op, (weight, scales, biases) = "Quantized.from_mlx", arrays
        if weight.dtype != np.uint32:
            raise TypeError(f"{op}: weight has dtype {weight.dtype}; pass the packed uint32 words.")
        for name, array in ("scales", scales), ("biases", biases):
            if not jnp.issubdtype(array.dtype, jnp.floating):
                raise TypeError(f"{op}: {name} has dtype {array.dtype}; pass floats.")
            words = tuple(groups * group_size * self.bits // 32 for groups in array.shape[-1:])
            if not words or weight.shape != array.shape[:-1] + words:
                raise ValueError(
                    f"{op}: {name} of shape {array.shape} and weight of shape {weight.shape} do "
                    f"not fit bits={self.bits} and group_size={group_size}. Check those two."
                )
        return Fields(_from_stream(weight, self.bits), jnp.array(scales), jnp.array(biases))

    def groups_in_file(self, arrays: Sequence[Array | np.ndarray]) -> tuple[int, ...]:
        return arrays[1].shape


AFFINE = {bits: Affine(bits) for bits in AFFINE_BITS}


@functools.partial(jax.jit, static_argnums=1)
def _from_stream(words: Array, bits: int) -> Array:
    return packing.pack(packing.from_stream(words, bits), bits)


@functools.partial(jax.jit, static_argnums=1)
def _to_stream(words: Array, bits: int) -> Array:
    return packing.to_stream(packing.unpack(words, bits), bits)
