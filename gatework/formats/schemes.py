"""Quantizes an array by a scheme: a packed format, and a group size."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from gatework.formats import packing
from gatework.formats.packed import FORMATS
from gatework.formats.packed.protocol import Fields, PackedFormat
from gatework.formats.packing import in_runs, joined_runs
from gatework.formats.quantized import Quantized, from_fields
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
    block = scheme.packed_format.block
    if weight.ndim and block > scheme.group_size and weight.shape[-1] % block:
        raise ValueError(
            f"quantize: {name} has shape {weight.shape}, and {scheme.format} needs a last axis "
            f"that is a multiple of {block}. Pad that axis, or choose another format."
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
    narrow = (result.scales, *result.outer)[-1].dtype
    raise ValueError(
        f"quantize: {name} reaches {float(jnp.abs(weight).max()):g}, so a scale of {scheme.format} "
        f"overflows {narrow}. Scale it down, or quantize a float32 copy to affine8."
    )


@functools.partial(jax.jit, static_argnums=1)
def _quantize(weight: Array, scheme: Scheme) -> tuple[Quantized, Array]:
    groups = in_runs(widen(lax.stop_gradient(weight)), scheme.group_size)
    format = scheme.packed_format
    codes, scales, biases, outer = format.encode(groups)
    finite, dtype = jnp.isfinite(groups).all(axis=-1), format.scale_dtype(weight.dtype)
    scales, biases = jax.tree.map(
        lambda x: jnp.where(finite, x, jnp.nan).astype(dtype), (scales, biases)
    )
    fields = Fields(packing.pack(joined_runs(codes), format.bits), scales, biases, outer)
    floats = [x for x in jax.tree.leaves(fields[1:]) if x.dtype.itemsize > 1]
    storable = jnp.array([finite.all(), *(jnp.isfinite(widen(x)).all() for x in floats)]).all()
    return from_fields(fields, format, scheme.group_size), storable
