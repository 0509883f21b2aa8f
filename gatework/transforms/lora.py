"""Adds low-rank adapters to a model, and merges them into its weights."""

import itertools
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, DTypeLike, Float

from gatework.formats.floats import wide
from gatework.formats.policy import weight_matches
from gatework.layers.adapter import Adapter, Settings
from gatework.layers.decoder import Decoder, require_model
from gatework.layers.experts import Experts
from gatework.layers.linear import Linear
from gatework.layers.weights import dense, named_modules, shape_of
from gatework.ops import checks
from gatework.transforms.filling import Filling
from gatework.transforms.replace import replace


class Slot(NamedTuple):
    """A place for one adapter: a part of a linear layer, or one of the experts' two weights.

    Attributes:
        path, position: the adapter is `adapters[position]` of the module at `path`.
        weight, start: it changes `shape` of the weight at this path, from this row on.
    """

    module: Linear | Experts
    path: str
    position: int
    weight: str
    start: int
    shape: tuple[int, ...]

    @property
    def adapter(self) -> Adapter | None:
        return self.module.adapters and self.module.adapters[self.position]


class Factors(NamedTuple):
    settings: Settings
    a: Float[np.ndarray, "*experts rank in"]
    b: Float[np.ndarray, "*experts out rank"]


def add(
    model: Decoder,
    *,
    rank: int,
    alpha: float | None = None,
    names: str | Iterable[str] | None = None,
    dropout: float = 0.0,
    seed: int = 0,
) -> Decoder:
    """A new model with adapters that change nothing yet. It shares the old one's weights.

    Each adds alpha / rank * b @ a to a weight, and holds `a` and `b` as float32 `nnx.LoRAParam`s.

    Args:
        alpha: `rank` by default.
        names: globs over the paths of linear layers and of the experts' weights. The parts of a
            fused projection are numbered, so "*.qkv.[02]" is the queries and the values. By
            default, every linear layer but the head and the routers.
        dropout: the share of an adapter's inputs that is dropped, until `model.eval()`.
            Generation drops none.
    """
    op = "lora.add"
    require_model(op, model)
    rank, seed = checks.count(op, "rank", rank, minimum=1), checks.count(op, "seed", seed, 0)
    alpha = rank if alpha is None else alpha
    checks.within(op, "alpha", alpha, lambda x: (x > 0) & (x < math.inf), "positive and finite")
    checks.within(op, "dropout", dropout, lambda x: (x >= 0) & (x < 1), "at least 0 and below 1")
    model, factors = replace(model), {}
    for name, slot in _chosen(slots(model), names).items():
        *experts, outputs, inputs = slot.shape
        draws, bound = np.random.default_rng([seed, zlib.crc32(name.encode())]), inputs**-0.5
        factors[name] = Factors(
            Settings(rank, float(alpha), float(dropout)),
            draws.uniform(-bound, bound, (*experts, rank, inputs)).astype(np.float32),
            np.zeros((*experts, outputs, rank), np.float32),
        )
    for adapter in install(model, factors, seed):
        adapter.deterministic = not dropout
    return model


def merge(model: Decoder) -> Decoder:
    """A new model whose weights hold what its adapters added, and which has none.

    A quantized weight with an adapter becomes dense, since packing it again would round much of the
    change away. `gw.quantize` packs the result, if that is wanted.
    """
    require_model("lora.merge", model)
    model = replace(model)
    adapted = [slot for slot in slots(model).values() if slot.adapter]
    if not adapted:
        raise ValueError("lora.merge: the model has no adapters from gw.lora.add or adapter=.")
    filling = Filling(model, None)
    for path, parts in itertools.groupby(adapted, lambda slot: slot.weight):
        adapters = {slot.start: slot.adapter for slot in parts}
        filling.put(path, _merged(filling.weights[path].get_value(), adapters, model.dtype))
    for slot in adapted:
        slot.module.adapters = nnx.data(None)
    return model


@jax.jit(static_argnames="dtype")
def _merged(weight: Any, adapters: Mapping[int, Adapter], dtype: DTypeLike) -> Array:
    total = dense(weight, wide(dtype)).astype(wide(dtype))
    for start, adapter in adapters.items():
        change = adapter.change()
        total = total.at[..., start : start + change.shape[-2], :].add(change)
    return total.astype(dtype)


def slots(model: nnx.Module) -> dict[str, Slot]:
    """Every place for an adapter, by the name that `add` knows it by."""
    return {name: slot for pair in named_modules(model) for name, slot in _slots_of(*pair)}


def _slots_of(path: str, module: nnx.Module) -> Iterator[tuple[str, Slot]]:
    if isinstance(module, Linear):
        for n, outputs in enumerate(module.parts):
            start, shape = sum(module.parts[:n]), (outputs, module.in_features)
            name = f"{path}.{n}" if len(module.parts) > 1 else path
            yield name, Slot(module, path, n, f"{path}.weight", start, shape)
    elif isinstance(module, Experts):
        for n, name in enumerate(("gate_up", "down")):
            shape = shape_of(getattr(module, name).get_value())  # type: ignore[assignment]
            yield f"{path}.{name}", Slot(module, path, n, f"{path}.{name}", 0, shape)


def _chosen(known: dict[str, Slot], names: str | Iterable[str] | None) -> dict[str, Slot]:
    if names is None:
        return {
            name: slot
            for name, slot in known.items()
            if isinstance(slot.module, Linear) and name.split(".")[-1] not in ("head", "router")
        }

    def matches(name: str, glob: str) -> bool:
        return weight_matches(name, glob) or weight_matches(known[name].weight, glob)

    several = isinstance(names, Iterable) and not isinstance(names, str)
    globs: list[Any] = (list(names) if several else []) or [names]
    for glob in globs:
        if not (isinstance(glob, str) and any(matches(name, glob) for name in known)):
            examples = [name for name in known if name.startswith("layers.0.")]
            raise ValueError(
                f"lora.add: names={glob!r} matches no linear layer or experts of this model. Their "
                f"paths are such as {', '.join(examples)}."
            )
    return {name: known[name] for name in known if any(matches(name, glob) for glob in globs)}


def attach(model: nnx.Module, settings: Mapping[str, Settings]) -> list[Adapter]:
    """Gives the named slots adapters with blank weights, and dropout off."""
    known, attached = slots(model), []
    for name, own in settings.items():
        slot = known[name]
        if slot.adapter:
            raise ValueError(f"{name} has an adapter already. Call gw.lora.merge first.")
        attached.append(Adapter(slot.shape, own))
        adapters = [other.adapter for _, other in _slots_of(slot.path, slot.module)]
        adapters[slot.position] = attached[-1]
        slot.module.adapters = nnx.List(adapters)
    return attached


def install(model: Decoder, factors: Mapping[str, Factors], seed: int = 0) -> list[Adapter]:
    """`attach`, with these weights. `seed` is dropout's."""
    attached = attach(model, {name: own.settings for name, own in factors.items()})
    known, filling = slots(model), Filling(model, None)
    for name, (settings, a, b) in factors.items():
        path = f"{known[name].path}.adapters.{known[name].position}"
        filling.put(f"{path}.a", a)
        filling.put(f"{path}.b", b)
        if settings.dropout:
            key = np.random.SeedSequence([seed, zlib.crc32(path.encode())]).generate_state(2)
            filling.put(f"{path}.key", key)
    return attached


def settings_of(model: nnx.Module) -> dict[str, Settings]:
    """What `attach` needs to give a blank model the same adapters."""
    return {name: slot.adapter.settings for name, slot in slots(model).items() if slot.adapter}
