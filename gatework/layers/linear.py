"""Linear maps and embeddings."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, DTypeLike, Float, Int32

from gatework import ops
from gatework.formats import Quantized
from gatework.formats.floats import wide
from gatework.formats.rounding import round_rows
from gatework.layers.mesh import Split, columns_of
from gatework.layers.placement import placement
from gatework.layers.weights import Blank, matrix, named_modules, parts_of, shape_of
from gatework.ops.fp8_linear import fp8_linear
from gatework.ops.linear import backend_for

type Projection = Callable[[Array], Array]
type SplitBy = Literal["outputs", "inputs", None]


class Matrix(nnx.Module):
    """A weight [out, in], dense or quantized, and how to multiply by it.

    Attributes:
        split_by: the axis that a mesh splits first. With None every device holds the whole.
    """

    weight: nnx.Variable
    split_by: SplitBy = "outputs"

    @property
    def in_features(self) -> int:
        return shape_of(self.weight.get_value())[1]

    @property
    def out_features(self) -> int:
        return shape_of(self.weight.get_value())[0]

    def sharding_of(self, name: str, part: Any, mesh: Mesh | None) -> NamedSharding | None:
        return self._split(mesh, part).sharding("outputs inputs") if name == "weight" else None

    def times(self, x: Float[Array, "*batch in"], dtype: DTypeLike) -> Float[Array, "*batch out"]:
        here = placement.value
        weight = here.as_used(self.weight.get_value(), x.dtype)
        if here.accumulator:  # a mesh must not split the sum, or the blocks of its format
            return here.accumulated(x, weight).astype(dtype)
        return jnp.concatenate([self._times(x, part, dtype) for part in parts_of(weight)], axis=-1)

    def _times(self, x: Array, weight: Any, dtype: DTypeLike) -> Array:
        split = self._split(placement.value.mesh, weight, x.shape[:-1])
        backend, format = backend_for(placement.value.backend, weight), placement.value.input_format
        if format is not None and split.axes["inputs"]:  # a scale may span the shards
            x, format = round_rows(x, format), None

        def product(x: Array, weight: Any) -> Array:
            if format is not None:
                return fp8_linear(x, weight, format, out_dtype=dtype, backend=backend)
            if not split.axes["inputs"]:
                return ops.linear(x, weight, out_dtype=dtype, backend=backend)
            partial = ops.linear(x, weight, out_dtype=wide(x.dtype), backend=backend)
            return split.total("inputs")(partial).astype(dtype)

        rows = _rows(x.ndim - 1)
        return split.map(product, (f"{rows} inputs", "outputs inputs"), f"{rows} outputs")(
            x, weight
        )

    def _split(self, mesh: Mesh | None, weight: Any, batch: tuple[int, ...] = ()) -> Split:
        sizes = {"outputs": weight.shape[0], "inputs": columns_of(weight)}
        if self.split_by is None:
            sizes = dict.fromkeys(sizes, 1)
        elif self.split_by == "inputs":
            sizes = dict(reversed(sizes.items()))
        return Split(mesh, batch=batch[0] if batch else 1, **sizes)


def _rows(rank: int) -> str:
    return " ".join(["batch", *"-" * rank][:rank])


class Linear(Matrix):
    """Several `outputs` make a fused projection. With `wide`, the result stays float32.

    Attributes:
        adapters: if `gw.lora` gave it any, an `Adapter` or None for each of `parts`.
    """

    def __init__(
        self,
        inputs: int,
        *outputs: int,
        bias: bool = False,
        wide: bool = False,
        split_by: SplitBy = "outputs",
    ) -> None:
        self.weight = matrix(sum(outputs), inputs, parts=outputs)
        self.bias = nnx.Param(Blank((sum(outputs),), parts=outputs)) if bias else None
        self.parts, self.wide, self.split_by = outputs, wide, split_by
        self.adapters: Any = nnx.data(None)

    def __call__(self, x: Float[Array, "*batch in"]) -> Float[Array, "*batch out"]:
        dtype = wide(x.dtype) if self.wide else x.dtype
        if self.bias is None and self.adapters is None:
            return self.times(x, dtype)
        out = self.times(x, wide(x.dtype))
        if self.bias is not None:
            out += self.bias[...]
        if self.adapters is not None:
            changes = [
                adapter(x) if adapter else jnp.zeros((*x.shape[:-1], outputs), out.dtype)
                for adapter, outputs in zip(self.adapters, self.parts, strict=True)
            ]
            out += jnp.concatenate(changes, axis=-1)
        return out.astype(dtype)


def require_matrix(path: str, layer: Projection) -> None:
    """A policy reaches through a stand-in only to a layer of ours that it holds."""
    inside = named_modules(layer) if isinstance(layer, nnx.Module) else ()
    if not any(isinstance(module, Matrix) for _, module in inside):
        raise TypeError(
            f"Precision: weights and accumulator cannot reach {path}, which is a "
            f"{type(layer).__name__}. Wrap the model's own layer, as nnx.LoRA(base_module=layer)."
        )


class Embedding(Matrix):
    def __init__(self, vocabulary: int, size: int, scale: float = 1.0) -> None:
        self.weight = matrix(vocabulary, size)
        self.scale = scale

    def __call__(
        self, tokens: Int32[Array, "*batch"], dtype: DTypeLike = "float32"
    ) -> Float[Array, "*batch size"]:
        """A quantized table gives `dtype`. An id outside the vocabulary gives NaN."""
        table, tokens = placement.value.as_used(self.weight.get_value(), dtype), jnp.asarray(tokens)
        split, rows = self._split(placement.value.mesh, table, tokens.shape), _rows(tokens.ndim)

        def look_up(tokens: Array, table: Any) -> Array:
            places = tokens - split.start("outputs", table.shape[0])
            found = jax.tree.map(lambda leaf: leaf.at[places].get(mode="clip"), table)
            found = found.dequantize(dtype) if isinstance(found, Quantized) else found
            return split.total("outputs")(_where_within(places, table.shape[0], found, 0))

        found = split.map(look_up, (rows, "outputs inputs"), f"{rows} inputs")(tokens, table)
        found = split.constrain(found, rows)
        return _where_within(tokens, table.shape[0], found, jnp.nan) * self.scale


def _where_within(places: Array, count: int, rows: Array, otherwise: float) -> Array:
    return jnp.where(((places >= 0) & (places < count))[..., None], rows, otherwise)
