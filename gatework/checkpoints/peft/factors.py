"""An adapter's factors in the arrangements that PEFT has them in."""

import itertools
from collections.abc import Sequence

import numpy as np

from gatework.layers.adapter import Settings
from gatework.transforms.lora import Factors


def fused(parts: Sequence[Factors | None], sizes: Sequence[int]) -> Factors:
    """One adapter that does what these do to the parts of a weight, which have `sizes` rows."""
    if len(parts) == 1 and parts[0]:
        return parts[0]
    present = list(filter(None, parts))
    edges, columns = [0, *itertools.accumulate(sizes)], []
    for part, (start, end) in zip(parts, itertools.pairwise(edges), strict=True):
        if part:
            padding = [*[(0, 0)] * (part.b.ndim - 2), (start, edges[-1] - end), (0, 0)]
            columns.append(np.pad(part.b * (part.settings.alpha / part.settings.rank), padding))
    rank = sum(part.settings.rank for part in present)
    return Factors(
        Settings(rank, float(rank), present[0].settings.dropout),
        np.concatenate([part.a for part in present], axis=-2),
        np.concatenate(columns, axis=-1),
    )


def flattened(factors: Factors) -> Factors:
    """PEFT keeps the experts' factors as [experts * rank, in] and [out, rank * experts]."""
    settings, a, b = factors
    return Factors(
        settings, a.reshape(-1, a.shape[-1]), np.moveaxis(b, 0, -1).reshape(len(b[0]), -1)
    )


def unflattened(factors: Factors, experts: int) -> Factors:
    settings, a, b = factors
    by_expert = np.moveaxis(b.reshape(len(b), -1, experts), -1, 0)
    return Factors(settings, a.reshape(experts, -1, a.shape[-1]), by_expert)


def is_parameter(names: Sequence[str]) -> bool:
    """Whether these are the names of experts that are one bare array, as transformers runs them."""
    return len(names) == 1 and not names[0].endswith(".weight")
