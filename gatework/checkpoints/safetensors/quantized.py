"""Finds which tool quantized a folder, and lets its reader gather each weight's tensors."""

from collections.abc import Callable, Mapping
from typing import Any

from gatework.checkpoints.safetensors import by_tile, gptq, mlx
from gatework.checkpoints.safetensors.grids import Gathered, Settings
from gatework.models.config import Config

type Gather = Callable[[Gathered], None]

_MLX, _TRANSFORMERS = _ENTRIES = "quantization", "quantization_config"  # MLX writes both
_METHODS: dict[str, Callable[[Settings], Gather]] = {
    "fp8": by_tile.fp8,
    "gptq": gptq.gptq,
    "awq": gptq.awq,
    "compressed-tensors": by_tile.compressed_tensors,
}


def split_config(entries: Mapping[str, Any]) -> tuple[dict[str, Any], Gather | None]:
    """The config without its quantization, and that one's reader. It refuses what has none."""
    config = Config(entries)
    config.choice("model_file", (None,))
    config.choice("quantize_activations", (None, False))
    text = config.section("text_config")
    plain = {name: value for name, value in entries.items() if name not in _ENTRIES}
    if text:
        plain["text_config"] = {name: text[name] for name in text if name not in _ENTRIES}
    for place in config, text:
        if place.get(_MLX):
            return plain, mlx.affine_and_floats(Settings(place, _MLX))
        if place.get(_TRANSFORMERS):
            settings = Settings(place, _TRANSFORMERS)
            return plain, _METHODS[settings.choice("quant_method", _METHODS)](settings)
    return plain, None
