"""Packed weights for transformers, as compressed-tensors stores them: (code - zero) * scale."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, UInt, UInt32

from gatework.checkpoints import repacking
from gatework.checkpoints.safetensors.by_tile import PACKED_BITS
from gatework.checkpoints.slabs import Slabs
from gatework.checkpoints.splitting import Output
from gatework.formats import Quantized, packing
from gatework.layers import Decoder, Linear
from gatework.layers.weights import named_modules, named_weights, parts_of
from gatework.models.family import Tensors
from gatework.models.gguf import Entries


class _Settings(NamedTuple):
    """In the words of a config."""

    type: str
    num_bits: int
    symmetric: bool
    strategy: str
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Compressed:
    arrays: dict[str, Any]  # by what follows the weight's name
    settings: _Settings = dataclasses.field(metadata={"static": True})


def packable(model: Decoder) -> list[str]:
    """transformers packs only an `nn.Linear`, which its routers and experts are not."""
    return [
        f"{path}.weight"
        for path, module in named_modules(model)
        if isinstance(module, Linear) and module.split_by
    ]


def has_packed(model: Decoder) -> bool:
    parts = (part for _, weight in named_weights(model) for part in parts_of(weight.get_value()))
    return any(isinstance(part, Quantized) for part in parts)


def with_stacked_experts(table: Tensors) -> Tensors:
    """In such a folder, transformers takes any tensor of a single expert to be packed."""
    return {
        key: " | ".join(sorted(forms.split(" | "), key=lambda form: "{e}" in form))
        for key, forms in table.items()
    }


def packer(blank: Decoder, dtype: np.dtype) -> Callable[[str, str, Quantized], Compressed | None]:
    linear = set(packable(blank))

    def pack(path: str, name: str, weight: Quantized) -> Compressed | None:
        if path in linear and weight.format == "fp8":
            return _floats(weight, dtype)
        return (
            _integers(weight, dtype) if path in linear and weight.packed_format.integers else None
        )

    return pack


def entries(outputs: list[Output]) -> Entries:
    modules: dict[_Settings, list[str]] = {}
    for output in outputs:
        if isinstance(output.like, Compressed):
            modules.setdefault(output.like.settings, []).append(output.name.removesuffix(".weight"))
    if not modules:
        return {}
    layouts = ["pack-quantized" if each.type == "int" else "float-quantized" for each in modules]
    groups = [
        {"format": layout, "targets": names, "weights": settings._asdict()}
        for layout, (settings, names) in zip(layouts, modules.items(), strict=True)
    ]
    config = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layouts[0] if len(set(layouts)) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": [],
    }
    return {"quantization_config": config}


def _floats(weight: Quantized, dtype: np.dtype) -> Compressed:
    (codes, scales), size = repacking.packed(weight).arrays, weight.group_size
    settings, tiles = _Settings("float", 8, True, "group", size), scales[::size]
    if (scales == scales[:, :1]).all():
        scales, settings = scales[:, :1], _Settings("float", 8, True, "channel")
    elif np.array_equal(tiles.repeat(size, axis=0)[: len(scales)], scales):
        scales, settings = tiles, _Settings("float", 8, True, "block", None, (size, size))
    return Compressed({"": codes, "_scale": _narrowed(scales, dtype)}, settings)


def _integers(weight: Quantized, dtype: np.dtype) -> Compressed | None:
    """None unless each bias is a whole number of steps. Codes may move into a wider range."""
    bits = next(bits for bits in PACKED_BITS if bits >= weight.bits)
    middle, (scales, biases) = 2 ** (bits - 1), jax.tree.map(np.asarray, weight.factors())
    shift = middle - 2 ** (weight.bits - 1)
    zeros = np.full(scales.shape, weight.packed_format.zero_code + shift, np.float64)
    if biases is not None:
        steps = np.rint(np.divide(biases, scales, out=np.zeros(scales.shape), where=scales != 0))
        if not np.array_equal(steps * scales, biases):
            return None
        zeros = np.where(scales == 0, middle, zeros - steps)
    if zeros.min() < 0 or zeros.max() >= 2**bits:
        return None
    settings = _Settings("int", bits, bool((zeros == middle).all()), "group", weight.group_size)
    if (scales == scales[:, :1]).all() and (zeros == zeros[:, :1]).all():
        scales, zeros = scales[:, :1], zeros[:, :1]
        settings = settings._replace(strategy="channel", group_size=None)
    widened = functools.partial(_stream, stored=weight.bits, bits=bits, shift=shift)
    words = Slabs(weight.shape, weight.codes.__getitem__).joined(widened)
    arrays = {
        "_packed": words.view(np.int32),
        "_scale": _narrowed(scales, dtype),
        "_shape": np.array(weight.shape, np.int64),
    }
    if not settings.symmetric:  # zeros are packed along the outputs
        padded = np.pad(zeros.T.astype(np.uint32), [(0, 0), (0, -len(zeros) % packing.RUN)])
        words = np.asarray(packing.to_stream(jax.device_put(padded), bits)).view(np.int32)
        arrays["_zero_point"] = words.T[: -(-len(zeros) * bits // 32)]
    return Compressed(arrays, settings)


@functools.partial(jax.jit, static_argnames=("stored", "bits", "shift"))
def _stream(
    words: UInt[Array, "rows _"], stored: int, bits: int, shift: int
) -> UInt32[Array, "rows words"]:
    return packing.to_stream(packing.unpack(words, stored) + shift, bits)


def _narrowed(scales: Float[np.ndarray, "rows groups"], dtype: np.dtype) -> np.ndarray:
    """In the narrowest dtype that holds them; at a tie, the model's."""
    dtypes = sorted((dtype, np.dtype("float16")), key=lambda each: each.itemsize)
    return next((scales.astype(each) for each in dtypes if repacking.holds(each, scales)), scales)
