"""Finds the place in a model for each of a stored adapter's tensors."""

import re
from typing import NamedTuple

import numpy as np

from gatework.checkpoints.matching import forms, listed
from gatework.checkpoints.native import structure
from gatework.checkpoints.peft.factors import fused, is_parameter, unflattened
from gatework.checkpoints.peft.reading import Stored
from gatework.layers import Decoder, Linear
from gatework.models.registry import family_of
from gatework.transforms.lora import Factors, Slot, slots

_A, _B = ".lora_A.weight", ".lora_B.weight"


class Matched(NamedTuple):
    """
    Attributes:
        head: PEFT stores a head that has an adapter, and puts it in the place of the model's.
    """

    factors: dict[str, Factors]
    head: np.ndarray | None


def match(stored: Stored, model: Decoder) -> Matched:
    """The model may be blank. Every tensor must have a place, but for those of unused towers."""
    if any(structure.describe(model)[0].values()):
        raise ValueError(
            "load: adapter= needs a base model, and this one has adapters or stand-ins of its own."
        )
    family, search, factors = family_of(model.config), _Search(stored), {}
    for name, slot in slots(model).items():
        find = search.for_linear if isinstance(slot.module, Linear) else search.for_experts
        tries = (find(slot, form.names) for form in forms(slot.weight, family.tensors))
        if found := next(filter(None, tries), None):
            factors[name] = found
    head = None
    if "head" in factors:
        module = next(forms("head.weight", family.tensors)).names[0].removesuffix(".weight")
        if (key := f"{module}.base_layer.weight") in stored.tensors:
            head = search.taken(key, (model.vocabulary, model.config["hidden_size"]))
    unused = re.compile(family.unused(model.config))
    left = [key for key in stored.tensors if key not in search.seen and not unused.fullmatch(key)]
    faults = search.faults + [f"{stored.tensors[key].name} has no place" for key in left]
    if faults or not factors:
        raise ValueError(
            f"The adapter {stored.source} does not fit its config or this model: "
            f"{listed(faults) or 'it changes no layer'}. Check that it was made for this model. "
            "Adapters go on linear layers and experts, not on an embedding or a tied head."
        )
    return Matched(factors, head)


class _Search:
    """`names` are one form of a weight's names. Each method gives None if the file lacks it."""

    def __init__(self, stored: Stored) -> None:
        self.stored, self.seen, self.faults = stored, set[str](), list[str]()

    def for_linear(self, slot: Slot, names: list[str]) -> Factors | None:
        if len(names) > 1:
            return self._pair(names[slot.position], slot.shape)
        assert isinstance(slot.module, Linear)
        whole = self._pair(names[0], (slot.module.out_features, slot.module.in_features))
        return whole and whole._replace(b=whole.b[slot.start :][: slot.shape[0]])

    def for_experts(self, slot: Slot, names: list[str]) -> Factors | None:
        experts, outputs, inputs = slot.shape
        if is_parameter(names):
            return self._parameter(names[0], slot.shape)
        rows = outputs // len(names)
        parts = [self._stack(name, (experts, rows, inputs)) for name in names]
        return fused(parts, [rows] * len(names)) if any(parts) else None

    def taken(self, key: str, shape: tuple[int, ...]) -> np.ndarray | None:
        self.seen.add(key)
        if (tensor := self.stored.tensors.get(key)) is None:
            self.faults.append(f"{key} is missing")
        elif (found := tensor.values.shape) != shape:
            self.faults.append(f"{tensor.name} has shape {found}, where {shape} is expected")
        else:
            return tensor.values
        return None

    def _pair(
        self, name: str, shape: tuple[int, ...], target: str = "", copies: int = 1
    ) -> Factors | None:
        """`target` is a parameter of the module, whose factors are `copies` times as wide."""
        module = name.removesuffix(".weight")
        if (tensor := self.stored.tensors.get(module + _A)) is None:
            return None
        stated = re.sub(r"(\.base_layer)?\.lora_[aA].*", "", tensor.name)
        settings = self.stored.settings(f"{stated}.{target}" if target else stated)
        (*experts, outputs, inputs), width = shape, settings.rank * copies
        a = self.taken(module + _A, (*experts, width, inputs))
        b = self.taken(module + _B, (*experts, outputs, width))
        if a is None or b is None:
            return None
        return Factors(settings, a.astype(np.float32), b.astype(np.float32))

    def _parameter(self, name: str, shape: tuple[int, ...]) -> Factors | None:
        """PEFT wraps the experts' module once for each parameter, and names none of them."""
        owner, _, target = name.rpartition(".")
        for module in f"{owner}.base_layer", owner:
            a, b = (self.stored.tensors.get(module + end) for end in (_A, _B))
            if a and b and (*b.values.shape[:1], *a.values.shape[1:]) == shape[1:]:
                found = self._pair(module, shape[1:], target, copies=shape[0])
                return found and unflattened(found, shape[0])
        return None

    def _stack(self, name: str, shape: tuple[int, ...]) -> Factors | None:
        """With transformers 4, each expert was a module and had its own adapter."""
        if "{e}" not in name:
            return self._pair(name, shape)
        each = [self._pair(name.format(e=expert), shape[1:]) for expert in range(shape[0])]
        if not (found := list(filter(None, each))):
            return None
        if len(found) < len(each) or len({one.settings for one in found}) > 1:
            self.faults.append(f"{name.format(e='N')} needs adapters alike for all experts")
            return None
        _, a, b = zip(*found, strict=True)
        return Factors(found[0].settings, np.stack(a), np.stack(b))
