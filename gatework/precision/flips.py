"""Where two runs chose different experts, and how close each choice was."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from gatework.precision.reports import Table
from gatework.transforms.walk import Batch, Step

_MARGIN_BINS = 10


class Choices(NamedTuple):
    indices: Int[np.ndarray, "tokens k"]
    merits: Float[np.ndarray, "tokens experts"]

    @classmethod
    def of(cls, step: Step, batch: Batch) -> "Choices":
        indices, merits = np.asarray(step.sites["routing"].indices), np.asarray(step.merits)
        return cls(indices[batch.real], merits[batch.real].astype(np.float64))

    def missing_from(self, other: "Choices") -> Bool[np.ndarray, "tokens k"]:
        return (self.indices[:, :, None] != other.indices[:, None, :]).all(axis=-1)


class Flips:
    """Collects the flips of each layer in turn."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        whole = dict.fromkeys(("layer", "row", "position", "dropped", "gained"), np.zeros(0, int))
        self.parts = [whole | dict.fromkeys(("margin", "model_margin"), np.zeros(0))]
        self.gaps, self.flipped = [np.zeros(0)], [np.zeros(0, bool)]

    def add(self, layer: int, reference_step: Step, step: Step) -> float:
        """Gives the share of tokens whose set of experts changed."""
        reference, model = Choices.of(reference_step, self.batch), Choices.of(step, self.batch)
        lost, new = reference.missing_from(model), model.missing_from(reference)
        # Where a token has several flips, the best expert dropped pairs with the best gained.
        tokens, dropped, gained = np.nonzero(lost)[0], reference.indices[lost], model.indices[new]
        self.parts.append(
            {
                "layer": np.full(len(tokens), layer),
                "row": self.batch.rows[tokens],
                "position": self.batch.positions[tokens],
                "dropped": dropped,
                "gained": gained,
                "margin": reference.merits[tokens, dropped] - reference.merits[tokens, gained],
                "model_margin": model.merits[tokens, gained] - model.merits[tokens, dropped],
            }
        )
        ranked, k = -np.sort(-reference.merits, axis=-1), lost.shape[1]
        if k < ranked.shape[1]:
            self.gaps.append(ranked[:, k - 1] - ranked[:, k])
            self.flipped.append(lost.any(axis=-1))
        return float(lost.any(axis=-1).mean())

    def table(self) -> Table:
        return Table(**{k: np.concatenate([part[k] for part in self.parts]) for k in self.parts[0]})

    def by_margin(self) -> Table:
        """Tenths of all choices, by the lead of the last expert chosen over the first left out."""
        gaps, flipped = np.concatenate(self.gaps), np.concatenate(self.flipped)
        bins = [part for part in np.array_split(np.argsort(gaps), _MARGIN_BINS) if part.size]
        return Table(
            margin=[np.median(gaps[part]) for part in bins],
            flipped=[flipped[part].mean() for part in bins],
        )
