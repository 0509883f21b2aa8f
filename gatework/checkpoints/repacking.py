"""A packed weight in another packed format, if that changes none of its values."""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import DTypeLike

from gatework.checkpoints.checkpoint import Packed
from gatework.checkpoints.slabs import Slabs
from gatework.formats import Quantized, packing
from gatework.formats.packing import in_runs, joined_runs
from gatework.formats.rounding import narrow, widen
from gatework.formats.schemes import Scheme

type Choice = tuple[Scheme, np.dtype]  # with the dtype of its scales


class _Inexact(Exception):
    pass


def packed(weight: Quantized) -> Packed:
    """In its own format, on the host."""
    return Slabs(weight.shape, weight.__getitem__).joined(Packed.of)


def repacked(weight: Quantized, choices: Iterable[Choice]) -> Packed | None:
    """In the first of these formats of integer codes that gives every value again."""
    source = weight.packed_format
    if not source.integers:
        return None
    first_scales = np.asarray(weight[:1].factors()[0])
    for scheme, dtype in choices:
        if scheme.packed_format.bits < source.bits or weight.group_size % scheme.group_size:
            continue
        if not holds(dtype, first_scales):  # which spares compiling what cannot succeed
            continue
        try:
            convert = functools.partial(_exactly, scheme, dtype)
            return Slabs(weight.shape, weight.__getitem__).joined(convert)
        except _Inexact:
            continue
    return None


def holds(dtype: DTypeLike, values: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(values.astype(dtype), values)


def _exactly(scheme: Scheme, dtype: np.dtype, weight: Quantized) -> Packed:
    result = _nearest(weight, scheme, dtype)
    if not np.array_equal(result.dequantize(), weight.dequantize()):
        raise _Inexact
    return Packed.of(result)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _nearest(weight: Quantized, scheme: Scheme, dtype: np.dtype) -> Quantized:
    """With the same step, and if the format has biases, the same value at code 0."""
    format, (scales, biases) = scheme.packed_format, weight.factors()
    lowest = weight.packed_format.decode(jnp.int32(0), scales, biases)
    scales, biases = jax.tree.map(
        lambda x: narrow(jnp.repeat(x, weight.group_size // scheme.group_size, axis=-1), dtype),
        (scales, lowest if format.has_biases else None),
    )
    factors = jax.tree.map(lambda x: widen(x)[..., None], (scales, biases))
    codes = format.nearest(in_runs(weight.dequantize(), scheme.group_size), *factors)
    words = packing.pack(joined_runs(codes), format.bits)
    return Quantized(words, scales, biases, format.bits, scheme.group_size, format=format.name)
