"""Fills a model with the weights that GPTQ makes, as each layer's Hessians arrive."""

import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gatework.formats import Quantized
from gatework.formats.schemes import Scheme, quantize_array
from gatework.layers.weights import dense, parts_of
from gatework.quantizing.gptq import gptq
from gatework.quantizing.hessians import Hessians
from gatework.tables import progress
from gatework.transforms.filling import Filling


def warn(message: str) -> None:
    warnings.warn(f"quantize: {message}", skip_file_prefixes=(str(Path(__file__).parents[1]),))


def to_change(filling: Filling) -> dict[str, Scheme]:
    """A weight that has its scheme already keeps its codes."""

    def has(part: Any, scheme: Scheme) -> bool:
        return isinstance(part, Quantized) and (part.format, part.group_size) == scheme

    return {
        path: scheme
        for path, scheme in filling.schemes.items()
        if not all(has(part, scheme) for part in parts_of(filling.weights[path].get_value()))
    }


def calibrate(filling: Filling, hessians: Hessians) -> None:
    """Gives GPTQ's result to each weight that `hessians` watches."""
    model, unreached, singular, experts = filling.model, 0, [], 0
    for path, hessian in progress(hessians, "Calibrating", "weights"):
        weight = dense(filling.weights[path].get_value(), model.dtype)
        if model.mesh is not None:  # a row's columns depend on each other, so one device rounds
            weight = jax.device_get(weight)
        nearest = quantize_array(weight, filling.schemes[path], path)
        result, kept = gptq(weight, nearest, hessian, looked_up=path.startswith("embed."))
        filling.put(path, result)
        reached = np.asarray(hessian.tokens) > 0
        unreached += int((~reached).sum())
        experts += len(reached) if weight.ndim == 3 else 0
        if (np.asarray(kept) & reached).any():
            singular.append(path)
    if unreached:
        warn(
            f"no calibration token reached {unreached} of the experts' {experts} matrices, so "
            "those are rounded to nearest. Pass more tokens, or more varied ones."
        )
    if singular:
        warn(
            f"the inputs of {', '.join(singular)} are all zero on the calibration tokens, or "
            "overflow. Where they are, the weights are rounded to nearest."
        )
