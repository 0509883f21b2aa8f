"""Whether another tool's files can say all that a model is."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from gatework.atomic import Location
from gatework.checkpoints.matching import FLOATS
from gatework.checkpoints.native import structure
from gatework.checkpoints.native.reading import faults_of
from gatework.checkpoints.native.saving import is_spread
from gatework.formats import Precision, Quantized
from gatework.layers import Decoder
from gatework.layers.rotary import Rotary
from gatework.layers.weights import named_modules, named_weights, parts_of
from gatework.models.registry import resolve
from gatework.transforms import lora

type Write = Callable[[Location], None]  # of a model that has passed every check

_ROUNDING = 1e-6  # a header holds its numbers in float32


def blank_of(model: Decoder, format: str) -> Decoder:
    """What the model's config builds. It refuses a model that is more than that and its weights."""
    op, own = f"save: format={format!r}", "or keep it with format='gatework'"
    if lora.settings_of(model):
        raise ValueError(
            f"{op} cannot hold adapters. Call gw.lora.merge first, save them alone with "
            f"format='peft', {own}."
        )
    if model.precision != Precision():
        raise ValueError(
            f"{op} cannot hold the model's precision policy, so the file would give other "
            f"results. Drop it with gw.replace(model, precision=gw.Precision()), {own}."
        )
    if is_spread(model):
        raise ValueError(
            f"{op} cannot gather a model from several processes. Save it with format='gatework', "
            "and pass that to `gatework convert --format`."
        )
    modules, blank = structure.describe(model)
    if stand_ins := modules["stand_ins"]:
        path, record = next(iter(stand_ins.items()))
        raise TypeError(
            f"{op} cannot hold the nnx.{record['module']} at {path}. Put the model's own layer "
            f"back, with the weight that you want, {own}."
        )
    weights = {path: parts_of(weight.get_value()) for path, weight in named_weights(model)}
    if faults := faults_of(blank, weights):
        raise ValueError(f"save: the weights do not fit model.config: {'; '.join(faults[:5])}.")
    for path, parts in weights.items():
        for part in parts:
            if not isinstance(part, Quantized) and part.dtype.name not in FLOATS.values():
                raise TypeError(
                    f"{op}: {path} has dtype {part.dtype}; cast it to float32, bfloat16 or float16."
                )
    return blank


def check_same(blank: Decoder, entries: Mapping[str, Any], format: str, tool: str) -> None:
    """Refuses a model that is not the one that `tool` would build, which `entries` describe."""
    try:
        family, config = resolve(entries)
        difference = next(_differences(blank, family.build(config)), None)
    except ValueError as error:
        difference = str(error).rstrip(".")
    if difference:
        raise unsupported(format, tool, difference)


def unsupported(format: str, tool: str, reason: str) -> ValueError:
    return ValueError(
        f"save: format={format!r} cannot describe this model to {tool}: {reason}. Choose another "
        "format."
    )


def _differences(ours: Decoder, theirs: Decoder) -> Iterator[str]:
    a, b = _facts(ours), _facts(theirs)
    for name in a | b:
        x, y = a.get(name), b.get(name)
        if isinstance(x, Rotary) and isinstance(y, Rotary):
            left, right = ([rope.gain, *rope.frequencies] for rope in (x, y))
            if len(left) != len(right) or not np.allclose(left, right, _ROUNDING, 1e-20):
                yield f"{name} would lose its scaling, {dict(x.settings)!r:.200}"
        elif x != y and not (type(x) is type(y) is float and math.isclose(x, y, rel_tol=_ROUNDING)):
            yield f"{name} is {x!r:.80}, and would be {y!r:.80}"


def _facts(blank: Decoder) -> dict[str, Any]:
    """Each module's type and settings, and each weight's shape."""
    facts = {
        f"{path}.{name}".lstrip("."): value
        for path, module in named_modules(blank)
        for name, value in vars(module).items()
        if not name.startswith("_") and name not in ("config", "generation_config")
    }
    facts |= {path: type(module).__name__ for path, module in named_modules(blank)}
    return facts | {path: weight.get_value().shape for path, weight in named_weights(blank)}
