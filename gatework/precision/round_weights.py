"""Weights that hold a coarser format's values in their own dtype, and so run the same program."""

import fnmatch
import functools
from collections.abc import Callable, Iterable, Sequence

import jax
from flax import nnx
from jaxtyping import Array

from gatework.formats import round_to
from gatework.formats.blocks import number_format
from gatework.formats.floats import FormatLike
from gatework.formats.packed import FORMATS
from gatework.formats.schemes import Scheme, quantize_array
from gatework.layers import Decoder
from gatework.precision.reports import progress
from gatework.precision.walk import experiment, require_local_model
from gatework.transforms.replace import replace
from gatework.transforms.schemes import matrices, schemes_for

type WeightFormat = FormatLike | tuple[str, int]
type Globs = str | Iterable[str]


@experiment
def round_weights(model: Decoder, format: WeightFormat, names: Globs = "*") -> Decoder:
    """A new model whose matrices hold the values of `format`, and are stored as before.

    Args:
        format: one that `round_to` takes, or one that `gw.quantize` takes.
        names: globs over the paths of the matrices to round. Routers get no special care.
    """
    require_local_model("round_weights", "model", model)
    model = replace(model)
    weights = dense_matrices("round_weights", model, names)
    lowerers = lowerers_for("round_weights", model, format, weights)
    for path in progress(lowerers, "Rounding", "weights"):
        lower(weights[path], lowerers[path])
    return model


def lower(weight: nnx.Variable, lowerer: Callable[[Array], Array]) -> None:
    """The new value lies where the old one did, or its programs would be compiled again."""
    old = weight.get_value()
    weight.set_value(jax.device_put(lowerer(old), old.sharding if old.committed else None))


def matching(op: str, known: Sequence[str], names: Globs) -> list[str]:
    """The known names that match a glob. As in `gw.quantize`, ".weight" may be left out."""
    chosen: set[str] = set()
    for glob in [names] if isinstance(names, str) else list(names) or [""]:
        found = fnmatch.filter(known, glob) + fnmatch.filter(known, f"{glob}.weight")
        if not found:
            raise ValueError(
                f"{op}: names={glob!r} matches nothing. Names are such as {', '.join(known[:4])}."
            )
        chosen.update(found)
    return [name for name in known if name in chosen]


def dense_matrices(op: str, model: Decoder, names: Globs) -> dict[str, nnx.Variable]:
    weights = dict(matrices(model))
    chosen = {path: weights[path] for path in matching(op, list(weights), names)}
    for path, weight in chosen.items():
        if not isinstance(weight.get_value(), jax.Array):
            raise ValueError(f"{op}: {path} is quantized already; pass the dense model.")
    return chosen


def lowerers_for(
    op: str, model: Decoder, format: WeightFormat, paths: Iterable[str]
) -> dict[str, Callable[[Array], Array]]:
    """For each path that can take the format, what gives its weight the format's values."""
    name = format[0] if isinstance(format, tuple | list) and format else format
    if isinstance(name, str) and name.lower() in FORMATS:
        schemes = schemes_for(model, {"*": format})  # type: ignore[dict-item]
        return {p: functools.partial(_through, schemes[p], p) for p in paths if p in schemes}
    try:
        number_format(format)  # type: ignore[arg-type]
    except ValueError as error:
        raise ValueError(f"{op}: {error} Weights also take {', '.join(FORMATS)}.") from None
    return dict.fromkeys(paths, functools.partial(round_to, format=format))  # type: ignore[arg-type]


def _through(scheme: Scheme, path: str, weight: Array) -> Array:
    return quantize_array(weight, scheme, path).dequantize(weight.dtype)
