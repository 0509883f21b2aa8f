"""Reads an adapter's config and tensors, before anything is known of its model."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from gatework.checkpoints.files import damaged, naming, read_json, warn
from gatework.checkpoints.matching import FLOATS
from gatework.checkpoints.sources import Source
from gatework.layers.adapter import Settings
from gatework.models.config import Config

CONFIG, WEIGHTS, MLX_WEIGHTS = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "adapters.safetensors",
)
PREFIX = "base_model.model."
_WRAPPERS = re.compile(r"^(base_model\.)?(model\.|language_model\.)*")

# Any other start, such as PiSSA's, changes the base weights too, and the file does not hold those.
_STARTS = None, True, False, "gaussian", "eva", "orthogonal"
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens"),
    *("modules_to_save", "trainable_token_indices", "layer_replication"),
    *("arrow_config", "kasa_config", "monteclora_config"),
)
# These are read, or say what the tensors' names repeat, or concern training alone.
_KNOWN = re.compile(
    r"r|lora_(alpha|dropout)|use_rslora|(rank|alpha|layers)_pattern|layers_to_transform|bias|"
    r"(target|exclude)_modules|target_parameters|(peft|task)_type|peft_version|revision|"
    r"base_model_name_or_path|auto_mapping|inference_mode|init_lora_weights|ensure_weight_tying|"
    r"fan_in_fan_out|qalora_group_size|megatron_core|"
    r"(megatron|runtime|loftq|eva|corda|astra|lora_ga|velora)_config"
)


class Tensor(NamedTuple):
    name: str  # as the file has it
    values: np.ndarray


class Stored(NamedTuple):
    """
    Attributes:
        tensors: in PEFT's form, by names without the prefixes of wrapper models.
        settings: those of the module or parameter that has this name in the file.
    """

    source: str
    tensors: dict[str, Tensor]
    settings: Callable[[str], Settings]


def read(source: Source) -> Stored:
    name = next((name for name in (WEIGHTS, MLX_WEIGHTS) if name in source.files), None)
    if name is None and "adapter_model.bin" in source.files:
        raise ValueError(
            f"{source.name} holds its adapter as a pickle, which can run code. Load it with PEFT, "
            "and write it as safetensors with save_pretrained."
        )
    if name is None or CONFIG not in source.files:
        raise FileNotFoundError(
            f"adapter={source.name!r} must hold {CONFIG}, with PEFT's {WEIGHTS} or mlx-lm's "
            f"{MLX_WEIGHTS}."
        )
    with naming(path := source.file(CONFIG)):
        entries = read_json(path)
        settings = _of_peft(entries, path) if name == WEIGHTS else _of_mlx(Config(entries))
    tensors = _tensors(source.file(name))
    if name == MLX_WEIGHTS:
        tensors = dict(_from_mlx(*pair) for pair in tensors.items())
    return Stored(source.name, tensors, settings)


def _of_peft(entries: dict[str, Any], path: Path) -> Callable[[str], Settings]:
    config = Config(entries)
    config.choice("peft_type", ("LORA",))
    config.choice("task_type", (None, "CAUSAL_LM"))
    config.choice("bias", (None, "none"))
    config.choice("init_lora_weights", _STARTS)
    for name in filter(config.get, _UNSUPPORTED):
        raise ValueError(
            f"config: {name}={config[name]!r:.60} is not supported. Merge the adapter into its "
            "model with PEFT's merge_and_unload, and load that."
        )
    if unknown := [name for name in config if config[name] and not _KNOWN.fullmatch(name)]:
        warn(f"{path}: gatework does not know, and ignores: {', '.join(unknown)}.")
    rank_of = _by_pattern(entries, "rank_pattern", Config.size, config.size("r", 8))
    alpha_of = _by_pattern(entries, "alpha_pattern", Config.number, config.number("lora_alpha", 8))
    stabilized, dropout = config.flag("use_rslora"), _share(config, "lora_dropout")

    def settings(name: str) -> Settings:
        rank, alpha = (of(name.removeprefix(PREFIX)) for of in (rank_of, alpha_of))
        return Settings(int(rank), alpha * math.sqrt(rank) if stabilized else alpha, dropout)

    return settings


def _by_pattern(
    entries: dict[str, Any], entry: str, value_of: Callable[[Config, str], float], default: float
) -> Callable[[str], float]:
    """The first pattern that matches the end of a name counts, in the order of the file."""
    try:
        listed, keys = Config(entries).section(entry), entries.get(entry) or ()
        rules = [(re.compile(rf"(.*\.)?({key})"), value_of(listed, key)) for key in keys]
    except re.error as error:
        raise ValueError(f"config: {entry} holds a faulty regular expression ({error}).") from None
    return lambda name: next((value for rule, value in rules if rule.fullmatch(name)), default)


def _of_mlx(config: Config) -> Callable[[str], Settings]:
    config.choice("fine_tune_type", (None, "lora"))
    stated = config.section("lora_parameters")
    rank = stated.size("rank")
    settings = Settings(rank, stated.number("scale") * rank, _share(stated, "dropout"))
    return lambda name: settings


def _share(config: Config, name: str) -> float:
    share = config.number(name) if config.get(name) else 0.0
    if share >= 1:
        raise ValueError(f"config: {name}={share} must be below 1.")
    return share


def _tensors(path: Path) -> dict[str, Tensor]:
    try:
        file = safe_open(path, framework="numpy")
    except SafetensorError as error:
        raise damaged(path, f"is not a whole safetensors file ({error})") from None
    tensors: dict[str, Tensor] = {}
    with file:
        for name in file.keys():  # noqa: SIM118 - it is not a dict
            if (dtype := file.get_slice(name).get_dtype()) not in FLOATS:
                raise ValueError(f"{name} in {path} has dtype {dtype}, which is not supported.")
            if (key := _WRAPPERS.sub("", name)) in tensors:
                raise ValueError(f"{name} in {path} repeats the tensor {tensors[key].name}.")
            tensors[key] = Tensor(name, file.get_tensor(name))
    return tensors


def _from_mlx(key: str, tensor: Tensor) -> tuple[str, Tensor]:
    """It stores a linear layer's factors transposed, and the experts' with an axis for them."""
    key = key.replace(".lora_a", ".lora_A.weight").replace(".lora_b", ".lora_B.weight")
    return key, tensor._replace(values=tensor.values.T) if tensor.values.ndim == 2 else tensor
