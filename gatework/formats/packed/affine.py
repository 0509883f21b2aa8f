"""MLX's affine formats: code * scale + bias, code for code as `mlx.core.quantize` makes them."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gatework.formats import packing
from gatework.formats.division import divide
from gatework.formats.packed.protocol import Fields, FileArrays, Groups, PackedFormat

AFFINE_BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)
_LEAST_SCALE = 1e-7


class Affine(PackedFormat):
    group_sizes, default_group_size = GROUP_SIZES, 64
    has_biases = trainable = True
    file_arrays = "codes", "scales", "biases"

    def __init__(self, bits: int) -> None:
        self.name, self.bits = f"affine{bits}", bits

    def scale_dtype(self, weight: np.dtype) -> np.dtype:
        return weight

    def encode(self, groups: Groups) -> Fields:
        """Code 0 is the group's end of larger magnitude. The scale is nudged so that 0 is exact."""
        top = 2**self.bits - 1
        low, high = groups.min(axis=-1, keepdims=True), groups.max(axis=-1, keepdims=True)
        step, from_low = jnp.maximum(divide(high - low, top), _LEAST_SCALE), abs(low) > abs(high)
        step, anchor = jnp.where(from_low, step, -step), jnp.where(from_low, low, high)
        steps_to_zero = jnp.rint(divide(anchor, step))
        scales = jnp.where(steps_to_zero == 0, step, divide(anchor, steps_to_zero))
        biases = jnp.where(steps_to_zero == 0, 0, anchor)
        return Fields(self.nearest(groups, scales, biases), scales[..., 0], biases[..., 0])

    def to_file(self, fields: Fields) -> tuple[Array, Array, Array]:
        assert fields.biases is not None
        return packing.as_stream(fields.codes, self.bits), fields.scales, fields.biases

    def from_file(self, arrays: FileArrays, group_size: int) -> Fields:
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
        return Fields(packing.pack_stream(weight, self.bits), jnp.array(scales), jnp.array(biases))


AFFINE = {bits: Affine(bits) for bits in AFFINE_BITS}
