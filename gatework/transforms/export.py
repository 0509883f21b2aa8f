"""A model's forward pass as a file that JAX alone can run."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from gatework.atomic import Location
from gatework.formats.sizes import bytes_of
from gatework.graphs import files
from gatework.layers.decoder import Decoder
from gatework.ops.backends import portable
from gatework.transforms.replace import replace

_MOST_BUILT_IN = 2**31 - 2**27  # a FlatBuffer holds 2 GiB, and the program needs some


def export(path: Location, model: Decoder, *, mask: bool = False, weights: bool = True) -> None:
    """Writes `model(tokens)` as one file for CPU, CUDA and TPU, for any batch and length.

    The file takes int32 tokens [B, T] and gives float32 logits. `graphs.load` reads it.

    Args:
        mask: the file takes a boolean mask [B, T] after the tokens.
        weights: builds the weights in. With False, the file takes the list
            `jax.tree.leaves(model)` before the tokens.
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

    def forward(leaves: list[Array], tokens: Array, mask: Array | None = None) -> Array:
        return jax.tree.unflatten(structure, leaves)(tokens, mask=mask)

    shape = jax.export.symbolic_shape("batch, length", constraints=[f"length <= {model.context}"])
    inputs: list[Any] = [jax.ShapeDtypeStruct(shape, jnp.int32)]
    inputs += [jax.ShapeDtypeStruct(shape, jnp.bool_)] if mask else []
    if not weights:
        inputs.insert(0, [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves])
    function = (lambda *rest: forward(leaves, *rest)) if weights else forward
    exporter = jax.export.export(jax.jit(function), platforms=files.EXPORT_PLATFORMS)
    with portable(True):
        files.write(path, lambda: exporter(*inputs))
