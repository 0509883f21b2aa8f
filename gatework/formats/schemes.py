"""Quantizes an array by a scheme: a packed format, and a group size."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from gatework.formats import packing
from gatework.formats.packed import FORMATS
from gatework.formats.packed.protocol import PackedFormat
from gatework.formats.packing import in_runs, joined_runs
from gatework.formats.quantized import Quantized
from gatework.formats.rounding import widen


class Scheme(NamedTuple):
    format: str
    group_size: int

    @property
    def packed_format(self) -> PackedFormat:
        return FORMATS[self.format]


def scheme(format: object, group_size: int | None = None) -> Scheme:
    if not isinstance(format, str) or format.lower() not in FORMATS:
        raise ValueError(f"quantize: format={format!r} must be one of {', '.join(FORMATS)}.")
    chosen = FORMATS[format.lower()]
    if group_size is not None and group_size not in chosen.group_sizes:
        allowed = f"{chosen.group_sizes} for {chosen.name}"
        raise ValueError(f"quantize: group_size={group_size!r} must be in {allowed}.")
    return Scheme(chosen.name, int(group_size or chosen.default_group_size))


def quantize_array(
    weight: Float[ArrayLike, "*batch in"], scheme: Scheme, name: str = "the array"
) -> Quantized:
    """No gradient passes. Under jit, a weight that cannot be stored gives NaN or inf scales."""
    weight = jnp.asarray(weight)
    if weight.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        raise TypeError(
            f"quantize: {name} has dtype {weight.dtype}; cast it to float32, bfloat16 or float16."
        )
    if weight.ndim == 0 or weight.shape[-1] % scheme.group_size:
        raise ValueError(
            f"quantize: {name} has shape {weight.shape}, and group_size={scheme.group_size} must "
            "divide its last axis. Pad that axis, or choose a smaller group."
        )
    result, storable = _quantize(weight, scheme)
    if isinstance(storable, jax.core.Tracer) or storable:
        return result
    if not jnp.isfinite(weight).all():
        raise ValueError(f"quantize: {name} holds NaN or infinity; replace those values first.")
    raise ValueError(
        f"quantize: {name} reaches {float(jnp.abs(weight).max()):g}, so a scale of {scheme.format} "
        f"overflows {result.scales.dtype}. Scale it down, or quantize a float32 copy to affine8."
    )


@functools.partial(jax.jit, static_argnums=1)
def _quantize(weight: Array, scheme: Scheme) -> tuple[Quantized, Array]:
    groups = in_runs(widen(lax.stop_gradient(weight)), scheme.group_size)
    format = scheme.packed_format
    codes, *per_group = format.encode(groups)
    finite, dtype = (
        jnp.isfinite(groups).all(axis=-1, keepdims=True),
        format.scale_dtype(weight.dtype),
    )
    scales, biases = jax.tree.map(
        lambda x: jnp.where(finite, x, jnp.nan)[..., 0].astype(dtype), per_group
    )
    words = packing.pack(joined_runs(codes).astype(jnp.uint32), format.bits)
    result = Quantized(words, scales, biases, format.bits, scheme.group_size, format=format.name)
    return result, jnp.isfinite(widen(scales)).all()
