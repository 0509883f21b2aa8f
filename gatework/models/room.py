"""Refuses a model that cannot fit its devices."""

import contextlib
import math
from collections.abc import Iterator, Mapping

import jax
import numpy as np
import psutil

from gatework.formats.schemes import Scheme
from gatework.transforms.filling import Filling

_CURE = 'Pass quantize="affine4", a narrower dtype, or a mesh of more devices.'
_NARROWEST = 2  # the bytes of a dense weight whose dtype is not known yet


def check(source: str, filling: Filling, stored_bytes: Mapping[str, int]) -> None:
    """Counts the least that the weights can take, so that no model that fits is refused."""
    width = _NARROWEST if filling.dtype is None else np.dtype(filling.dtype).itemsize
    needed = 0
    for path, weight in filling.weights.items():
        count = math.prod(weight.get_value().shape)
        scheme = filling.schemes.get(path)
        needed += packed_bytes(count, scheme) if scheme else stored_bytes.get(path, count * width)
    if mesh := filling.model.mesh:
        needed //= mesh.size // mesh.shape.get("data", 1)
    device = mesh.local_devices[0] if mesh else jax.device_put(0).addressable_shards[0].device
    if needed > (free := free_bytes(device)):
        raise MemoryError(
            f"The weights of {source} need {needed / 2**30:.3g} GiB on {device}, which has room "
            f"for {free / 2**30:.3g} GiB. {_CURE}"
        )


def packed_bytes(count: int, scheme: Scheme) -> int:
    """For `count` values, from a 16-bit weight."""
    format = scheme.packed_format
    each_group = format.scale_dtype(np.dtype("float16")).itemsize * (1 + format.has_biases)
    return count * format.bits // 8 + count // scheme.group_size * each_group


@contextlib.contextmanager
def exhaustion_explained(source: str) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises either
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise MemoryError(f"The device ran out of memory as {source} loaded. {_CURE}") from error


def free_bytes(device: jax.Device) -> int:
    stats = device.memory_stats() or {}
    if device.platform == "cpu" or "bytes_limit" not in stats:
        return psutil.virtual_memory().total + psutil.swap_memory().total
    return stats["bytes_limit"] - stats["bytes_in_use"]
