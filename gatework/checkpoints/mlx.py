"""How a folder that MLX wrote differs from a Hugging Face one."""

from collections.abc import Mapping
from typing import Any

from gatework.checkpoints.checkpoint import Packed
from gatework.checkpoints.matching import FLOATS, Tensor
from gatework.checkpoints.shards import unwrapped
from gatework.formats.quantized import AFFINE_BITS, GROUP_SIZES
from gatework.formats.schemes import Scheme
from gatework.models.config import Config

_ENTRIES = "quantization", "quantization_config"  # the second is a copy


def split_config(entries: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, int]]:
    """The config without MLX's entries, and the group size for each module. "" is the default."""
    Config(entries).choice("model_file", (None,))
    Config(entries).choice("quantize_activations", (None, False))
    if not isinstance(stated := entries.get("quantization"), dict):
        return dict(entries), {}
    groups: dict[str, int] = {}
    for module, settings in {"": stated, **stated}.items():
        if isinstance(settings, dict):
            named = Config({f"quantization.{name}": value for name, value in settings.items()})
            named.choice("quantization.mode", (None, "affine"))
            named.choice("quantization.bits", (None, *AFFINE_BITS))
            group = named.choice("quantization.group_size", (None, *GROUP_SIZES))
            groups[unwrapped(module)] = int(group or groups.get("", 64))
    plain = {name: value for name, value in entries.items() if name not in _ENTRIES}
    if isinstance(text := plain.get("text_config"), dict):
        plain["text_config"] = {name: text[name] for name in text if name not in _ENTRIES}
    return plain, groups


def with_packed(tensors: Mapping[str, Tensor], groups: Mapping[str, int]) -> dict[str, Tensor]:
    """Each quantized weight takes in its scales and biases."""
    result = dict(tensors)
    for module in (name.removesuffix(".scales") for name in tensors if name.endswith(".scales")):
        names = [f"{module}.{leaf}" for leaf in ("weight", "scales", "biases")]
        if groups and all(name in tensors for name in names):
            result[names[0]] = _packed(groups.get(module, groups[""]), *map(result.pop, names))
    return result


def _packed(group_size: int, weight: Tensor, scales: Tensor, biases: Tensor) -> Tensor:
    # The shapes give the bits, so a config that leaves out a module's own width does no harm.
    rows, columns = scales.shape[:-1], group_size * sum(scales.shape[-1:])
    fitting = [bits for bits in AFFINE_BITS if weight.shape == (*rows, columns * bits // 32)]
    alike = (scales.shape, scales.dtype) == (biases.shape, biases.dtype)
    if not (fitting and alike and weight.dtype == "U32" and scales.dtype in FLOATS):
        found = ", ".join(f"{t.name} {t.dtype} {t.shape}" for t in (weight, scales, biases))
        raise ValueError(
            f"These tensors are not an affine weight in groups of {group_size}: {found}. Check "
            "the quantization entry of config.json."
        )
    scheme = Scheme(f"affine{fitting[0]}", group_size)

    def read() -> Packed:
        return Packed((weight.read(), scales.read(), biases.read()), scheme)

    return Tensor(weight.name, (*rows, columns), scales.dtype, read, scheme)


def has_summed_norms(tensors: Mapping[str, Tensor]) -> bool:
    """mlx-lm adds a norm's offset to its weight in the step that moves the convolutions' axes."""
    shapes = [tensor.shape for name, tensor in tensors.items() if name.endswith("conv1d.weight")]
    return any(len(shape) == 3 and shape[1] != 1 for shape in shapes)
