"""A product whose input is first rounded to fp8, as its weight already is."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, DTypeLike, Float

from gatework.formats import Quantized
from gatework.formats.fp8 import GROUP, scaling
from gatework.formats.rounding import round_rows
from gatework.formats.vocabulary import FormatLike
from gatework.ops.backends import AMPERE, HOPPER, Backend, invariant, kernels
from gatework.ops.dispatch import Implementations, Kernel, Plain, dispatch, with_gradient_of
from gatework.ops.fusable import fusable
from gatework.ops.linear import largest_padded, linear, product
from gatework.ops.row_sums import Weight

_FEWEST_ROWS = 256  # fewer leave most SMs idle


class _Settings(NamedTuple):
    format: Any  # a `FormatLike`, as a policy holds it
    dtype: np.dtype


def fp8_linear(
    x: Float[Array, "*batch in"],
    weight: Weight,
    format: FormatLike,
    *,
    out_dtype: DTypeLike,
    backend: Backend,
) -> Float[Array, "*batch out"]:
    """`linear` of x rounded to a format that `is_fp8`, on the fp8 tensor cores where that pays."""
    settings = _Settings(format, jnp.dtype(out_dtype))
    able = backend == "gpu" or (backend == "auto" and not HOPPER.why_absent())
    if not able or invariant.value or _GPU.limit(settings, x, weight):
        return linear(round_rows(x, format), weight, out_dtype=out_dtype, backend=backend)
    return dispatch("fp8_linear", _IMPLEMENTATIONS, backend, settings, x, weight)


def _xla(settings: _Settings, x: Array, weight: Weight) -> Array:
    return product(settings.dtype, round_rows(x, settings.format), weight)


@with_gradient_of(_xla)
def _gpu(settings: _Settings, x: Array, weight: Weight) -> Array:
    size, peak = scaling(settings.format, x.shape[-1])
    options: Any = {"count": math.prod(x.shape[:-1]), "size": size, "peak": peak}
    if size < x.shape[-1]:  # a prologue gives whole rows
        [out] = kernels("gpu", "products.fp8").fused_rows([x], weight, **options)
    else:
        out = fusable("products.fp8", x, weight, by_row=False, **options)
    return out.reshape(*x.shape[:-1], -1)


def _limit(settings: _Settings, x: Array, weight: Weight) -> str | None:
    if not (isinstance(weight, Quantized) and (weight.format, weight.group_size) == ("fp8", GROUP)):
        return f"the kernel takes fp8 weights in groups of {GROUP}"
    if not x.dtype == settings.dtype != jnp.float32:
        return "the kernel gives 16-bit results"
    if HOPPER.why_absent() and not AMPERE.why_absent():
        return "the kernel needs a Hopper"
    few = math.prod(x.shape[:-1]) < _FEWEST_ROWS
    return f"the kernel is for {_FEWEST_ROWS} rows or more" if few else None


_GPU = Kernel(HOPPER, _gpu, _limit, largest=largest_padded)
_IMPLEMENTATIONS: Implementations[_Settings, Array, Weight, Array] = [_GPU, Plain(_xla)]
