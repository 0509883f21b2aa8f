"""Which of a model's weights get which format."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from flax import nnx

from gatework.formats.packing import RUN
from gatework.formats.policy import Precision, weight_format, weight_matches
from gatework.formats.schemes import Scheme, scheme
from gatework.formats.unpacked import Unpacked, group_for
from gatework.formats.vocabulary import number_format
from gatework.layers.experts import Experts
from gatework.layers.linear import Embedding, Matrix
from gatework.layers.sites import site_names, weights_behind
from gatework.layers.weights import named_modules, shape_of

type Choice = str | tuple[str, int] | None
type Formats = str | Mapping[str, Choice]

_ROUTERS = ".router.weight", ".shared_gate.weight"


def matrices(model: nnx.Module) -> Iterator[tuple[str, nnx.Variable]]:
    """The weights that can be quantized."""
    for path, module in named_modules(model):
        if isinstance(module, Matrix):
            yield f"{path}.weight", module.weight
        elif isinstance(module, Experts):
            yield from ((f"{path}.gate_up", module.gate_up), (f"{path}.down", module.down))


def schemes_for(
    model: nnx.Module, formats: Formats, group_size: int | None = None
) -> dict[str, Scheme]:
    """The scheme for each weight that gets one. It warns once of widths that groups do not fit."""
    paths = [path for path, _ in matrices(model)]
    if isinstance(formats, Mapping):
        resolved = {glob: _resolved(choice, group_size) for glob, choice in formats.items()}
        wanted = by_narrowest_glob("quantize", paths, resolved)
    else:
        usual = scheme(formats, group_size)
        routers = Scheme(usual.packed_format.for_routers, max(usual.group_size, RUN))
        wanted = {path: routers if path.endswith(_ROUTERS) else usual for path in paths}
    return fitted("quantize", model, wanted)


def fitted(op: str, model: nnx.Module, wanted: Mapping[str, Scheme]) -> dict[str, Scheme]:
    """With smaller groups where a width needs them, and without the weights that none fits."""
    weights, schemes, changes = dict(matrices(model)), {}, []
    for path, asked in wanted.items():
        width = shape_of(weights[path].get_value())[-1]
        if group := group_for(asked.packed_format, asked.group_size, width):
            schemes[path] = Scheme(asked.format, group)
        if group != asked.group_size:
            outcome = f"has groups of {group}" if group else "stays dense"
            changes.append(f"{path} (width {width}) {outcome}")
    if changes:
        message = f"{op}: the group size does not divide every width, so {'; '.join(changes)}."
        warnings.warn(message, stacklevel=5)
    return schemes


def by_narrowest_glob[T](
    op: str, paths: list[str], choices: Mapping[str, T | None]
) -> dict[str, T]:
    """Each path's choice, from the glob that matches the fewest. None leaves a path out."""
    matched = {glob: _matched(op, paths, glob) for glob in choices}
    chosen: dict[str, T | None] = {}
    for glob in sorted(choices, key=lambda glob: -len(matched[glob])):
        chosen |= dict.fromkeys(matched[glob], choices[glob])
    return {path: choice for path in paths if (choice := chosen.get(path)) is not None}


def as_schemes(formats: Mapping[str, Any]) -> dict[str, Scheme]:
    """Those of the formats that are packed."""
    targets = {path: number_format(f) for path, f in formats.items() if f is not None}
    packed = {path: target for path, target in targets.items() if isinstance(target, Unpacked)}
    return {path: Scheme(one.format.name, one.group_size) for path, one in packed.items()}


def check_weight_policy(model: nnx.Module, policy: Precision) -> None:
    """A policy names a matrix by its layer's path, even where a user's module wraps that layer."""
    tables = [f"{path}.weight" for path, m in named_modules(model) if isinstance(m, Embedding)]
    paths = tables + weights_behind(site_names(model))
    if getattr(model, "head", None) is None:
        paths.remove("head.weight")
    for glob in policy.weights:
        _matched("precision.weights", paths, glob)
    formats = {path: weight_format(policy, path) for path, _ in matrices(model) if path in paths}
    fitted("precision.weights", model, as_schemes(formats))


def _matched(op: str, paths: list[str], glob: str) -> list[str]:
    if not (matched := [path for path in paths if weight_matches(path, glob)]):
        raise ValueError(
            f"{op}: {glob!r} matches no matrix of this model. Their paths are such as "
            f"{', '.join(paths[:4])}."
        )
    return matched


def _resolved(choice: Choice, group_size: int | None) -> Scheme | None:
    if choice is None:
        return None
    if isinstance(choice, tuple | list):
        return scheme(*choice)
    one_size = len(scheme(choice).packed_format.group_sizes) == 1
    return scheme(choice, None if one_size else group_size)
