"""Which of a model's weights get which format."""

import fnmatch
import warnings
from collections.abc import Iterator, Mapping

from flax import nnx

from gatework.formats.schemes import Scheme, scheme
from gatework.layers.experts import Experts
from gatework.layers.linear import Matrix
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
    widths = {path: shape_of(weight.get_value())[-1] for path, weight in matrices(model)}
    if isinstance(formats, Mapping):
        wanted = _by_globs(list(widths), formats, group_size)
    else:
        usual = scheme(formats, group_size)
        routers = usual._replace(format=usual.packed_format.for_routers)
        wanted = {path: routers if path.endswith(_ROUTERS) else usual for path in widths}

    schemes, changes = {}, []
    for path, (format, group) in wanted.items():
        sizes = scheme(format).packed_format.group_sizes
        fitting = [size for size in sizes if size <= group and widths[path] % size == 0]
        if fitting:
            schemes[path] = Scheme(format, max(fitting))
        if group not in fitting:
            outcome = f"has groups of {max(fitting)}" if fitting else "stays dense"
            changes.append(f"{path} (width {widths[path]}) {outcome}")
    if changes:
        message = f"quantize: the group size does not divide every width, so {'; '.join(changes)}."
        warnings.warn(message, stacklevel=4)
    return schemes


def _by_globs(
    paths: list[str], formats: Mapping[str, Choice], group_size: int | None
) -> dict[str, Scheme]:
    matched = {glob: [path for path in paths if _matches(path, glob)] for glob in formats}
    chosen: dict[str, Scheme | None] = {}
    for glob in sorted(formats, key=lambda glob: -len(matched[glob])):  # the narrowest wins
        if not matched[glob]:
            raise ValueError(
                f"quantize: {glob!r} matches no matrix of this model. Their paths are such as "
                f"{', '.join(paths[:4])}."
            )
        chosen |= dict.fromkeys(matched[glob], _resolved(formats[glob], group_size))
    return {path: choice for path in paths if (choice := chosen.get(path))}


def _matches(path: str, glob: str) -> bool:
    return any(fnmatch.fnmatchcase(name, glob) for name in (path, path.removesuffix(".weight")))


def _resolved(choice: Choice, group_size: int | None) -> Scheme | None:
    if choice is None:
        return None
    if isinstance(choice, tuple | list):
        return scheme(*choice)
    one_size = len(scheme(choice).packed_format.group_sizes) == 1
    return scheme(choice, None if one_size else group_size)
