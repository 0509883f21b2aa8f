"""Linear maps, embeddings and norms."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32

from gatework import ops
from gatework.layers.weights import Blank, matrix
from gatework.ops.norm import rms_norm

type Projection = Callable[[Array], Array]


class Linear(nnx.Module):
    """Several `outputs` make a fused projection. With `wide`, the result stays float32."""

    def __init__(self, inputs: int, *outputs: int, bias: bool = False, wide: bool = False) -> None:
        self.weight = matrix(sum(outputs), inputs, parts=outputs)
        self.bias = nnx.Param(Blank((sum(outputs),), parts=outputs)) if bias else None
        self.wide = wide

    def __call__(self, x: Float[Array, "*batch in"]) -> Float[Array, "*batch out"]:
        dtype = jnp.float32 if self.wide else x.dtype
        if self.bias is None:
            return ops.linear(x, self.weight[...], out_dtype=dtype)
        return (ops.linear(x, self.weight[...], out_dtype="float32") + self.bias[...]).astype(dtype)


def project(layer: Projection, x: Array) -> Array:
    """Calls a linear layer, or a stand-in for one whose own dtype may be wider than x's."""
    return layer(x).astype(x.dtype)


class Embedding(nnx.Module):
    def __init__(self, vocabulary: int, size: int, scale: float = 1.0) -> None:
        self.weight = matrix(vocabulary, size)
        self.scale = scale

    def __call__(self, tokens: Int32[Array, "*batch"]) -> Float[Array, "*batch size"]:
        """An id outside the vocabulary gives NaN."""
        rows = self.weight[...].at[tokens].get(mode="fill", wrap_negative_indices=False)
        return rows * self.scale


class RMSNorm(nnx.Module):
    """Scales by `offset` + weight, in float32."""

    def __init__(self, size: int, eps: float, offset: float = 0.0) -> None:
        self.weight = nnx.Param(Blank((size,), mean=1 - offset))
        self.eps, self.offset = eps, offset

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        scale = self.offset + self.weight[...].astype(jnp.float32)
        return (rms_norm(x, self.eps) * scale).astype(x.dtype)
