"""How a folder that MLX wrote differs from a Hugging Face one."""

from collections.abc import Iterator, Mapping
from typing import Any

from gatework.checkpoints.checkpoint import Packed
from gatework.checkpoints.matching import FLOATS, Tensor
from gatework.formats.packed.affine import AFFINE_BITS, GROUP_SIZES
from gatework.formats.schemes import Scheme
from gatework.models.config import Config

_ENTRIES = "quantization", "quantization_config"  # the second is a copy


def is_quantized(entries: Mapping[str, Any]) -> bool:
    return isinstance(entries.get("quantization"), dict)


def plain_config(entries: Mapping[str, Any]) -> dict[str, Any]:
    """The config without MLX's entries. The tensors' shapes give each one's bits and group size."""
    Config(entries).choice("model_file", (None,))
    Config(entries).choice("quantize_activations", (None, False))
    if not is_quantized(entries):
        return dict(entries)
    for settings in entries["quantization"], *entries["quantization"].values():
        if isinstance(settings, dict):
            named = Config({f"quantization.{name}": value for name, value in settings.items()})
            named.choice("quantization.mode", (None, "affine"))
            named.choice("quantization.bits", (None, *AFFINE_BITS))
            named.choice("quantization.group_size", (None, *GROUP_SIZES))
    plain = {name: value for name, value in entries.items() if name not in _ENTRIES}
    if isinstance(text := plain.get("text_config"), dict):
        plain["text_config"] = {name: text[name] for name in text if name not in _ENTRIES}
    return plain


def with_packed(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each quantized weight takes in its scales and biases."""
    result = dict(tensors)
    for module in (name.removesuffix(".scales") for name in tensors if name.endswith(".scales")):
        weight, scales, biases = names = [f"{module}.{n}" for n in ("weight", "scales", "biases")]
        if weight in tensors and biases in tensors:
            readings = list(_readings(*(tensors[name] for name in names)))
            if readings:
                result[weight] = readings[0]._replace(others=tuple(readings[1:]))
                del result[scales], result[biases]
    return result


def _readings(weight: Tensor, scales: Tensor, biases: Tensor) -> Iterator[Tensor]:
    """4 bits in groups of 64 look like 8 bits in groups of 32, but for the weight's width."""
    alike = (scales.shape, scales.dtype) == (biases.shape, biases.dtype)
    if not (alike and scales.shape and weight.dtype == "U32" and scales.dtype in FLOATS):
        return
    *rows, groups = scales.shape
    for scheme in (Scheme(f"affine{bits}", size) for size in GROUP_SIZES for bits in AFFINE_BITS):
        columns = groups * scheme.group_size
        if weight.shape == (*rows, columns * scheme.packed_format.bits // 32):

            def read(scheme: Scheme = scheme) -> Packed:
                return Packed((weight.read(), scales.read(), biases.read()), scheme)

            def read_rows(rows: slice, scheme: Scheme = scheme) -> Packed:
                parts = (part.read_rows for part in (weight, scales, biases))
                return Packed(tuple(read(rows) for read in parts if read), scheme)

            yield Tensor(weight.name, (*rows, columns), scales.dtype, read, scheme, read_rows)
