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


def round_the_rest(filling: Filling) -> None:
    for path in to_change(filling):
        filling.put(path, filling.weights[path].get_value())


def calibrate(hessians: Hessians, *fillings: Filling) -> None:
    """Gives GPTQ's result to each weight that `hessians` watches, and nearest to the others."""
    model, unreached, singular, experts = hessians.model, 0, [], 0
    for path, hessian in progress(hessians, "Calibrating", "weights"):
        reached, failed = np.asarray(hessian.tokens) > 0, False
        for filling in (own for own in fillings if path in own.schemes):
            weight = dense(filling.weights[path].get_value(), model.dtype)
            if model.mesh is not None:  # a row's columns depend on each other, so one device rounds
                weight = jax.device_get(weight)
            nearest = quantize_array(weight, filling.schemes[path], path)
            result, kept = gptq(weight, nearest, hessian, looked_up=is_looked_up(path))
            filling.put(path, result)
            failed |= bool((np.asarray(kept) & reached).any())
        unreached += int((~reached).sum())
        experts += len(reached) if ".experts." in path else 0
        singular += [path] if failed else []
    for filling in fillings:
        round_the_rest(filling)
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


def is_looked_up(path: str) -> bool:
    return path.startswith("embed.")
