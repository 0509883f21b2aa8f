"""How a model prints: a headline, and a row for each kind of weight."""

import collections
import html
import re
from typing import Any

import jax

from gatework import tables
from gatework.formats import Precision, Quantized
from gatework.formats.sizes import bytes_of
from gatework.layers.weights import named_weights, parts_of, shape_of

_HEADER = "weight", "count", "shape", "format", "MB"


def as_text(model: Any) -> str:
    return f"{headline(model)}\n{tables.aligned([_HEADER, *_rows(model)])}"


def as_html(model: Any) -> str:
    summary = f"<summary><strong>{html.escape(headline(model))}</strong></summary>"
    return f"<details open>{summary}{tables.as_html(_rows(model), _HEADER)}</details>"


def headline(model: Any) -> str:
    weights = _weights(model).values()
    count = sum(part.size for weight in weights for part in parts_of(weight))
    facts = [
        f"{len(model.layers)} layers",
        f"{count / 1e6:,.1f} M weights in {bytes_of(list(weights)) / 1e6:,.1f} MB",
        f"context {model.context}",
        f"backend {model.backend}",
    ]
    facts += [f"mesh {dict(model.mesh.shape)}"] if model.mesh is not None else []
    facts += [repr(model.precision)] if model.precision != Precision() else []
    return f"{model.config.get('model_type')}: {', '.join(facts)}"


def holds_arrays(model: Any) -> bool:
    """False for a tree of other things in a model's form, such as its shardings."""
    leaves = jax.tree.leaves(model)
    return all(hasattr(leaf, "shape") and hasattr(leaf, "dtype") for leaf in leaves) and all(
        jax.tree.leaves(weight) for _, weight in named_weights(model)
    )


def _weights(model: Any) -> dict[str, Any]:
    return {path: weight.get_value() for path, weight in named_weights(model)}


def _rows(model: Any) -> list[tuple[str, ...]]:
    alike = collections.defaultdict(list)
    for path, weight in _weights(model).items():
        shape = " x ".join(map(str, shape_of(weight)))
        format = " + ".join(map(_format, parts_of(weight)))
        alike[re.sub(r"^layers\.\d+", "layers.N", path), shape, format].append(weight)
    return [
        (path, str(len(weights)), shape, format, f"{bytes_of(weights) / 1e6:,.2f}")
        for (path, shape, format), weights in sorted(alike.items())
    ]


def _format(part: Any) -> str:
    if not isinstance(part, Quantized):
        return str(part.dtype)
    one_size = len(part.packed_format.group_sizes) == 1
    return part.format if one_size else f"{part.format} in groups of {part.group_size}"
