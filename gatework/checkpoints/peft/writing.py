"""Writes a model's adapters alone, as PEFT reads them."""

import collections
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gatework.atomic import Location
from gatework.checkpoints import folders
from gatework.checkpoints.matching import forms, written_pieces
from gatework.checkpoints.native import structure
from gatework.checkpoints.native.saving import is_spread
from gatework.checkpoints.peft.factors import flattened, fused, is_parameter
from gatework.checkpoints.peft.reading import CONFIG, PREFIX, WEIGHTS
from gatework.checkpoints.safetensors import container
from gatework.checkpoints.tokenizer import files_of, needs
from gatework.layers import Decoder, Linear
from gatework.models.registry import family_of
from gatework.transforms.lora import Factors, Slot, slots

FOLDER = folders.Kind("an adapter", CONFIG, lambda name: name == WEIGHTS or needs(name))


class _Target(NamedTuple):
    """
    Attributes:
        module: the name that its tensors are stored under.
        parameter: its full name, if transformers holds the weight in no linear layer.
    """

    module: str
    parameter: str | None
    factors: Factors

    @property
    def name(self) -> str:
        return self.parameter or self.module


def write(path: Location, model: Decoder, tokenizer: Any = None) -> None:
    op = "save: format='peft'"
    if is_spread(model):
        raise ValueError(
            f"{op} cannot gather a model from several processes. Save it with format='gatework', "
            "and load that in one."
        )
    modules, blank = structure.describe(model)
    if stand_ins := modules["stand_ins"]:
        raise TypeError(
            f"{op} cannot hold the Flax module at {next(iter(stand_ins))}. Make adapters with "
            "gw.lora.add, or save with format='gatework'."
        )
    if not modules["adapters"]:
        raise ValueError(f"{op} holds adapters alone, and the model has none. See gw.lora.add.")
    targets = list(_targets(model, blank))
    tensors = {
        f"{PREFIX}{target.module}.lora_{letter}.weight": values
        for target in targets
        for letter, values in zip("AB", target.factors[1:], strict=True)
    }
    files = files_of(tokenizer) | {CONFIG: f"{json.dumps(_config(targets), indent=2)}\n".encode()}
    with folders.replacing(path, FOLDER) as draft:
        for name, contents in files.items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_bytes(contents)
        container.write(draft / WEIGHTS, tensors, tensors.values(), {"format": "pt"})


def _targets(model: Decoder, blank: Decoder) -> Iterator[_Target]:
    table = family_of(model.config).tensors
    inner = "model.language_model." if model.config.get("wrapper") else "model."
    for weight, group in itertools.groupby(slots(model).values(), lambda slot: slot.weight):
        parts = list(group)
        slot, factors = parts[0], list(map(_factors, parts))
        if not any(factors):
            continue
        prefix = "" if slot.path == "head" else inner
        if isinstance(slot.module, Linear):
            names = [prefix + piece.name for piece in written_pieces(blank, weight, table, "peft")]
            if len(names) == 1:
                factors = [fused(factors, slot.module.parts)]
            for name, own in zip(names, factors, strict=True):
                if own:
                    parameter = name if slot.path.endswith(".router") else None
                    yield _Target(name.removesuffix(".weight"), parameter, own)
            continue
        bare = [form.names[0] for form in forms(weight, table) if is_parameter(form.names)]
        if not bare:
            raise ValueError(f"save: the family has no name for {weight} as one array, for PEFT.")
        # PEFT wraps the experts' module for `gate_up`, and wraps that again for `down`.
        wrapped = slot.position == 0 and slot.module.adapters[1]
        module = prefix + bare[0].rpartition(".")[0] + (".base_layer" if wrapped else "")
        yield from (_Target(module, prefix + bare[0], flattened(own)) for own in factors if own)


def _factors(slot: Slot) -> Factors | None:
    if (adapter := slot.adapter) is None:
        return None
    return Factors(adapter.settings, np.asarray(adapter.a[...]), np.asarray(adapter.b[...]))


def _config(targets: list[_Target]) -> dict[str, Any]:
    settings = {re.escape(target.name): target.factors.settings for target in targets}
    (rank, alpha, dropout), _ = collections.Counter(settings.values()).most_common(1)[0]
    parameters = [target.parameter for target in targets if target.parameter]
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": None,
        "inference_mode": True,
        "bias": "none",
        "r": rank,
        "lora_alpha": int(alpha) if alpha % 1 == 0 else alpha,
        "lora_dropout": 0.0 if parameters else dropout,  # PEFT has none for a parameter
        "rank_pattern": {name: own.rank for name, own in settings.items() if own.rank != rank},
        "alpha_pattern": {name: own.alpha for name, own in settings.items() if own.alpha != alpha},
        "target_modules": [target.module for target in targets if not target.parameter],
        "target_parameters": parameters or None,
    }
