"""GPTQ and AWQ. Both store the transposed weight, and pack their zeros along the outputs."""

import functools
import re
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array, UInt32

from gatework.checkpoints.matching import FLOATS, Tensor
from gatework.checkpoints.safetensors.grids import (
    Gathered,
    Grid,
    Inconsistent,
    Settings,
    from_words,
    require_shape,
    tile_of,
)
from gatework.formats import packing

_GPTQ_BITS = 2, 3, 4, 8
_GPTQ_FORMATS = None, "gptq", "gptq_v2"
_AWQ_SLOTS = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight outputs lies


def gptq(settings: Settings) -> Callable[[Gathered], None]:
    bits, group_size = settings.choice("bits", _GPTQ_BITS), _group_size(settings)
    formats = [settings.choice(name, _GPTQ_FORMATS) for name in ("checkpoint_format", "format")]
    for name in "is_marlin_format", "adapter", "rotation":
        settings.choice(name, (None, False))
    less_one = "gptq_v2" not in formats
    varies = bool(settings.get("dynamic"))  # some modules then have other bits and groups

    def gather(found: Gathered) -> None:
        for module in found.modules_with("qweight"):
            codes, zeros, scales = _take(found, module)
            count, outputs = scales.shape
            own = 32 * zeros.shape[1] // outputs if varies else bits
            if own not in _GPTQ_BITS or 32 * codes.shape[0] % own or (own == 3 and outputs % 32):
                raise Inconsistent(f"{codes.name} of shape {codes.shape} is not whole codes")
            if own == 3 and less_one and settings.get("meta"):
                raise Inconsistent(
                    f"{zeros.name} has 3 bits in GPTQ's version 1, which releases of GPTQModel "
                    'pack in two ways; save it again with format="gptq_v2"'
                )
            shape = outputs, 32 * codes.shape[0] // own
            require_shape(codes, (codes.shape[0], outputs))
            require_shape(zeros, (count, -(-outputs * own // 32)))
            groups = found.take_groups(f"{module}g_idx", shape[1], count)
            if groups is None and (varies or settings.get("desc_act")):
                raise Inconsistent(f"{module}g_idx is missing")
            size = group_size if groups is None or not varies else int(np.bincount(groups).max())
            read = functools.partial(_gptq_zeros, zeros, own, outputs, less_one)
            grid = Grid(
                codes.name,
                shape,
                f"affine{own}",
                tile_of(shape, scales._replace(shape=(outputs, count)), [(1, size)]),
                codes=functools.partial(_transposed, codes),
                scales=functools.partial(_transposed, scales),
                zeros=read,
                groups=groups,
            )
            found.put(f"{module}weight", grid)
            # AutoGPTQ gives a bias of zeros to a layer that has none.
            if (bias := found.tensors.get(f"{module}bias")) and not np.asarray(bias.read()).any():
                found.spare.append(re.escape(f"{module}bias"))

    return gather


def awq(settings: Settings) -> Callable[[Gathered], None]:
    settings.choice("bits", (None, 4))
    settings.choice("zero_point", (None, True))
    settings.choice("backend", (None, "auto", "autoawq"))
    for name in "version", "format":
        settings.choice(name, (None, "gemm", "GEMM"))
    group_size = _group_size(settings)

    def gather(found: Gathered) -> None:
        for module in found.modules_with("qweight"):
            codes, zeros, scales = _take(found, module)
            shape, count = (8 * codes.shape[1], codes.shape[0]), scales.shape[0]
            require_shape(scales, (count, shape[0]))
            require_shape(zeros, (count, codes.shape[1]))
            if shape[1] % packing.RUN:
                raise Inconsistent(f"{codes.name} has {shape[1]} inputs, not a multiple of 32")
            grid = Grid(
                codes.name,
                shape,
                "affine4",
                tile_of(shape, scales._replace(shape=(shape[0], count)), [(1, group_size)]),
                codes=functools.partial(_awq_codes, codes),
                scales=functools.partial(_transposed, scales),
                zeros=functools.partial(_awq_zeros, zeros),
            )
            found.put(f"{module}weight", grid)

    return gather


def _group_size(settings: Settings) -> int:
    """-1 is a whole row."""
    return 2**31 if settings.get("group_size") == -1 else settings.size("group_size", 128)


def _take(found: Gathered, module: str) -> list[Tensor]:
    dtypes = {"qweight": ["I32"], "qzeros": ["I32"], "scales": list(FLOATS)}
    return [found.take(module + leaf, dtypes[leaf], rank=2) for leaf in dtypes]


def _transposed(tensor: Tensor) -> np.ndarray:
    return np.asarray(tensor.read()).T


def _gptq_zeros(tensor: Tensor, bits: int, outputs: int, less_one: bool) -> np.ndarray:
    words = np.asarray(tensor.read()).view(np.uint32)
    if not less_one:
        return from_words(words, bits, outputs).T
    if 32 % bits:
        return (from_words(words, bits, outputs).T + 1) % 2**bits
    # The ones were taken from whole words, so a zero of 0 borrowed from the next.
    return from_words(words + (2**32 - 1) // (2**bits - 1), bits, outputs).T


def _awq_codes(tensor: Tensor) -> Array:
    return _awq_stream(np.asarray(tensor.read()).view(np.uint32))


def _awq_zeros(tensor: Tensor) -> Array:
    return _by_output(np.asarray(tensor.read()).view(np.uint32))


@jax.jit
def _by_output(words: UInt32[Array, "n words"]) -> UInt32[Array, "out n"]:
    slots = packing.in_runs(packing.from_stream(words, 4), 8)
    return packing.joined_runs(slots[..., _AWQ_SLOTS]).T


@jax.jit
def _awq_stream(words: UInt32[Array, "in words"]) -> UInt32[Array, "out _"]:
    return packing.to_stream(_by_output(words), 4)
