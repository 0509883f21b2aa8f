"""A model as a file that JAX alone can run."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from gatework.atomic import Location
from gatework.formats.sizes import bytes_of
from gatework.graphs import files
from gatework.layers.calls import empty_cache
from gatework.layers.decoder import Decoder
from gatework.layers.extending import continued
from gatework.layers.state import refusing_state
from gatework.ops.backends import portable
from gatework.transforms.replace import replace

_MOST_BUILT_IN = 2**31 - 2**27  # a FlatBuffer holds 2 GiB, and the program needs some


def export(
    path: Location, model: Decoder, *, mask: bool = False, weights: bool = True, cache: bool = False
) -> None:
    """Writes `model(tokens)` as one file for CPU, CUDA and TPU, for any batch and length.

    The file takes int32 tokens [B, T] and gives float32 logits. `graphs.load` reads it.

    Args:
        mask: the file takes a boolean mask [B, T] after the tokens.
        weights: builds the weights in. With False, the file takes the list
            `jax.tree.leaves(model)` before the tokens.
        cache: writes `extend(..., last_only=True)` instead. The file takes a list of arrays last,
            all zeros for an empty cache, and gives the logits and the next such list.
    """
    if not isinstance(model, Decoder):
        raise TypeError(f"export: model is a {type(model).__name__}; call export(path, model).")
    if model.mesh is not None:
        raise ValueError("export: the model is split over a mesh; load it without mesh=.")
    leaves, structure = jax.tree.flatten(replace(model, backend="xla"))
    if weights and (size := bytes_of(leaves)) > _MOST_BUILT_IN:
        raise ValueError(
            f"export: the weights take {size / 1e9:.1f} GB, and a file holds "
            f"{_MOST_BUILT_IN / 1e9:.1f} GB. Pass weights=False, or quantize the model."
        )

    sizes: Any = jax.export.symbolic_shape(
        "batch, length, max_length", constraints=[f"length <= {model.context}"]
    )
    batch, length, max_length = sizes
    inputs: list[Any] = [jax.ShapeDtypeStruct((batch, length), jnp.int32)]
    inputs += [jax.ShapeDtypeStruct((batch, length), jnp.bool_)] if mask else []
    if cache:
        empty = jax.eval_shape(lambda: empty_cache(model, batch=batch, max_length=max_length))
        held, layout = jax.tree.flatten(empty)
        inputs.append(held)
    if not weights:
        inputs.insert(0, [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves])

    def forward(leaves: list[Array], tokens: Array, *rest: Any) -> Any:
        own, given = jax.tree.unflatten(structure, leaves), rest[0] if mask else None
        with refusing_state("export", own):
            if not cache:
                return own(tokens, mask=given)
            before = jax.tree.unflatten(layout, rest[-1])
            if not any(layer and layer.holds_all for layer in before.layers):
                before = dataclasses.replace(before, max_length=model.context)  # no array has it
            logits, after = continued(own, tokens, before, given, last_only=True, check=False)
        return logits, jax.tree.leaves(after)

    function = (lambda *rest: forward(leaves, *rest)) if weights else forward
    exporter = jax.export.export(jax.jit(function), platforms=files.EXPORT_PLATFORMS)
    with portable(True):
        files.write(path, lambda: exporter(*inputs))
