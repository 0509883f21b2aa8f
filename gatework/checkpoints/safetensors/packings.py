"""The packed weights that mlx-lm can hold."""

import collections
from collections.abc import Callable

import numpy as np

from gatework.checkpoints import repacking
from gatework.checkpoints.checkpoint import Packed
from gatework.checkpoints.splitting import Output
from gatework.formats import Quantized
from gatework.formats.packed.affine import AFFINE
from gatework.formats.schemes import Scheme
from gatework.models.gguf import Entries

_MLX_MODES = {format.name: "affine" for format in AFFINE.values()}
_MLX_MODES |= {"mxfp4": "mxfp4", "nvfp4": "nvfp4"}


def for_mlx(dtype: np.dtype) -> Callable[[str, str, Quantized], Packed | None]:
    def pack(path: str, name: str, weight: Quantized) -> Packed | None:
        if weight.format == "nvfp4":  # MLX has no unit for the whole weight
            stored = repacking.packed(weight)
            *arrays, units = stored.arrays
            return Packed(tuple(arrays), stored.scheme) if (units == 1).all() else None
        if weight.format in _MLX_MODES:
            return repacking.packed(weight)
        # mlx-lm computes in the dtype of the scales, so the model's own comes first.
        scheme = Scheme(AFFINE[weight.bits].name, 32)
        dtypes = dict.fromkeys((dtype.name, "float16", "float32"))
        return repacking.repacked(weight, [(scheme, np.dtype(name)) for name in dtypes])

    return pack


def mlx_entries(outputs: list[Output]) -> Entries:
    """The commonest settings, and each module that has others."""
    schemes = {
        output.name.removesuffix(".weight"): output.like.scheme
        for output in outputs
        if isinstance(output.like, Packed)
    }
    if not schemes:
        return {}

    def settings(scheme: Scheme) -> Entries:
        bits, mode = scheme.packed_format.bits, _MLX_MODES[scheme.format]
        return {"group_size": scheme.group_size, "bits": bits, "mode": mode}

    [(usual, _)] = collections.Counter(schemes.values()).most_common(1)
    others = {module: settings(scheme) for module, scheme in schemes.items() if scheme != usual}
    return dict.fromkeys(("quantization", "quantization_config"), settings(usual) | others)
