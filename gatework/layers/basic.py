"""Linear maps, embeddings and norms."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, DTypeLike, Float, Int32

from gatework import ops
from gatework.formats import Quantized
from gatework.layers.weights import Blank, matrix, parts_of
from gatework.ops.backends import Backend
from gatework.ops.linear import backend_for
from gatework.ops.norm import rms_norm

type Projection = Callable[[Array], Array]


class Matrix(nnx.Module):
    """A weight [out, in], dense or quantized, and how to multiply by it."""

    weight: nnx.Variable
    backend: Backend = "auto"

    def times(self, x: Float[Array, "*batch in"], dtype: DTypeLike) -> Float[Array, "*batch out"]:
        products = [
            ops.linear(x, part, out_dtype=dtype, backend=backend_for(self.backend, part))
            for part in parts_of(self.weight.get_value())
        ]
        return jnp.concatenate(products, axis=-1)


class Linear(Matrix):
    """Several `outputs` make a fused projection. With `wide`, the result stays float32."""

    def __init__(self, inputs: int, *outputs: int, bias: bool = False, wide: bool = False) -> None:
        self.weight = matrix(sum(outputs), inputs, parts=outputs)
        self.bias = nnx.Param(Blank((sum(outputs),), parts=outputs)) if bias else None
        self.wide = wide

    def __call__(self, x: Float[Array, "*batch in"]) -> Float[Array, "*batch out"]:
        dtype = jnp.float32 if self.wide else x.dtype
        if self.bias is None:
            return self.times(x, dtype)
        return (self.times(x, "float32") + self.bias[...]).astype(dtype)


def project(layer: Projection, x: Array) -> Array:
    """Calls a linear layer, or a stand-in for one whose own dtype may be wider than x's."""
    return layer(x).astype(x.dtype)


class Embedding(Matrix):
    def __init__(self, vocabulary: int, size: int, scale: float = 1.0) -> None:
        self.weight = matrix(vocabulary, size)
        self.scale = scale

    def __call__(
        self, tokens: Int32[Array, "*batch"], dtype: DTypeLike = "float32"
    ) -> Float[Array, "*batch size"]:
        """A quantized table gives `dtype`. An id outside the vocabulary gives NaN."""
        rows = jax.tree.map(
            lambda table: table.at[tokens].get(mode="fill", wrap_negative_indices=False),
            self.weight.get_value(),
        )
        return (rows.dequantize(dtype) if isinstance(rows, Quantized) else rows) * self.scale


class RMSNorm(nnx.Module):
    """Scales by `offset` + weight, in float32."""

    def __init__(self, size: int, eps: float, offset: float = 0.0) -> None:
        self.weight = nnx.Param(Blank((size,), mean=1 - offset))
        self.eps, self.offset = eps, offset

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        scale = self.offset + self.weight[...].astype(jnp.float32)
        return (rms_norm(x, self.eps) * scale).astype(x.dtype)
