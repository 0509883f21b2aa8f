"""How MLX stores quantized weights. The tensors' shapes give each one's format and group size."""

from collections.abc import Callable, Iterator

import numpy as np

from gatework.checkpoints.checkpoint import Packed
from gatework.checkpoints.matching import FLOATS, Tensor
from gatework.checkpoints.safetensors.grids import Gathered, Settings
from gatework.formats.packed.affine import AFFINE_BITS, GROUP_SIZES
from gatework.formats.schemes import Scheme

_AFFINE = [Scheme(f"affine{bits}", size) for size in GROUP_SIZES for bits in AFFINE_BITS]
_FLOATS = [Scheme("mxfp4", 32), Scheme("nvfp4", 16)]


def affine_and_floats(settings: Settings) -> Callable[[Gathered], None]:
    by_module = [name for name in settings.names() if isinstance(settings.get(name), dict)]
    for own in settings, *map(settings.section, by_module):
        mode = own.choice("mode", (None, "affine", "mxfp4", "nvfp4"))
        schemes = [scheme for scheme in _FLOATS if scheme.format == mode] or _AFFINE
        own.choice("bits", (None, *dict.fromkeys(s.packed_format.bits for s in schemes)))
        own.choice("group_size", (None, *dict.fromkeys(s.group_size for s in schemes)))
    return gather


def gather(found: Gathered) -> None:
    for module in found.modules_with("scales"):
        names = [module + leaf for leaf in ("weight", "scales", "biases")]
        stored = {name: found.tensors[name] for name in names if name in found.tensors}
        if names[0] in stored and (readings := list(_readings(*stored.values()))):
            for name in stored:
                del found.tensors[name]
            found.tensors[names[0]] = readings[0]._replace(others=tuple(readings[1:]))


def _readings(weight: Tensor, scales: Tensor, *biases: Tensor) -> Iterator[Tensor]:
    """4 bits in groups of 64 look like 8 bits in groups of 32, but for the weight's width."""
    alike = all((scales.shape, scales.dtype) == (each.shape, each.dtype) for each in biases)
    typed = weight.dtype == "U32" and scales.dtype in (FLOATS if biases else ["U8"])
    if not (alike and typed and scales.shape):
        return
    *rows, groups = scales.shape
    for scheme in _AFFINE if biases else _FLOATS:
        columns = groups * scheme.group_size
        if weight.shape == (*rows, columns * scheme.packed_format.bits // 32) and not columns % 32:

            def read(rows: slice = slice(None), scheme: Scheme = scheme) -> Packed:
                arrays = [
                    part.read_rows(rows) for part in (weight, scales, *biases) if part.read_rows
                ]
                if scheme.packed_format.two_levels:  # MLX has no unit for the whole weight
                    arrays.append(np.ones((*arrays[0].shape[:-1], 1), np.float32))
                return Packed(tuple(arrays), scheme)

            dtype = scales.dtype if biases else "F32"
            yield Tensor(weight.name, (*rows, columns), dtype, read, scheme, read)
