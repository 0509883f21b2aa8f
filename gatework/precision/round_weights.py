"""Weights that hold a coarser format's values in their own dtype, and so run the same program."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
from flax import nnx
from jaxtyping import Array

from gatework.formats import round_to
from gatework.formats.policy import weight_matches
from gatework.formats.schemes import Scheme, quantize_array
from gatework.formats.vocabulary import FormatLike
from gatework.layers import Decoder
from gatework.tables import progress
from gatework.transforms.replace import replace
from gatework.transforms.schemes import as_schemes, by_narrowest_glob, fitted, matrices
from gatework.transforms.walk import experiment, require_local_model

type WeightFormat = FormatLike | Mapping[str, FormatLike | None]
type Globs = str | Iterable[str]


@experiment
def round_weights(model: Decoder, format: WeightFormat, names: Globs = "*") -> Decoder:
    """A new model whose matrices hold the values of `format`, and are stored as before.

    Args:
        format: one that `round_to` takes, or a mapping from globs to those and None. As in
            `gw.quantize`, the glob that matches the fewest weights wins.
        names: globs over the paths of the matrices to round. Routers get no special care.
    """
    require_local_model("round_weights", "model", model)
    model = replace(model)
    weights, lowerers = chosen_weights("round_weights", model, format, names)
    for path in progress(lowerers, "Rounding", "weights"):
        lower(weights[path], lowerers[path])
    return model


def lower(weight: nnx.Variable, lowerer: Callable[[Array], Array]) -> None:
    """The new value lies where the old one did, or its programs would be compiled again."""
    old = weight.get_value()
    weight.set_value(jax.device_put(lowerer(old), old.sharding if old.committed else None))


def matching(
    op: str,
    known: Sequence[str],
    names: Globs,
    matches: Callable[[str, str], bool] = weight_matches,
    argument: str = "names",
) -> list[str]:
    """The known names that match a glob, in their own order."""
    chosen: set[str] = set()
    several = isinstance(names, Iterable) and not isinstance(names, str)
    for glob in (list(names) or [""]) if several else [names]:
        if not isinstance(glob, str) or not (found := [n for n in known if matches(n, glob)]):
            raise ValueError(
                f"{op}: {argument}={glob!r} matches nothing. Names are such as "
                f"{', '.join(known[:4])}."
            )
        chosen.update(found)
    return [name for name in known if name in chosen]


def chosen_weights(
    op: str, model: Decoder, format: WeightFormat, names: Globs
) -> tuple[dict[str, nnx.Variable], dict[str, Callable[[Array], Array]]]:
    """The weights that match `names` and get a format, and what gives it to each."""
    paths = matching(op, [path for path, _ in matrices(model)], names)
    lowerers = lowerers_for(op, model, format, paths)
    return dense_matrices(op, model, list(lowerers)) if lowerers else {}, lowerers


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
    by_glob = format if isinstance(format, Mapping) else {"*": format}
    if format is None:
        raise ValueError(f"{op}: format=None must be a format, such as 'mxfp4' or 'affine4'.")
    every = by_narrowest_glob(op, [path for path, _ in matrices(model)], by_glob)
    formats = {path: every[path] for path in paths if path in every}
    try:
        packed = as_schemes(formats)
    except ValueError as error:
        raise ValueError(f"{op}: {error}") from None
    schemes = fitted("quantize", model, packed)
    return {
        path: functools.partial(_through, schemes[path], path)
        if path in packed
        else functools.partial(round_to, format=own)
        for path, own in formats.items()
        if path in schemes or path not in packed
    }


def _through(scheme: Scheme, path: str, weight: Array) -> Array:
    return quantize_array(weight, scheme, path).dequantize(weight.dtype)
