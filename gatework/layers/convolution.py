"""The short causal convolution, and LFM2's mixer built on it."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, DTypeLike, Float, Int32

from gatework.layers.caches import ByRow, shifted_back, shifted_in
from gatework.layers.linear import Linear
from gatework.layers.mesh import Split
from gatework.layers.run import Run
from gatework.layers.sites import inputs_of
from gatework.layers.weights import Blank, matrix
from gatework.ops.convolution import History, convolve


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ConvCache(ByRow):
    """A convolution's latest inputs: the spare ones, and then those that it reads."""

    inputs: Float[Array, "B spare+width-1 channels"]
    spare: int = dataclasses.field(default=0, metadata={"static": True})

    @property
    def history(self) -> History:
        return self.inputs[:, self.spare :] if self.spare else self.inputs

    def after(self, x: Float[Array, "B T channels"], history: History, run: Run) -> "ConvCache":
        """`history` is what the convolution gave for `x`."""
        inputs = shifted_in(self.inputs, x, run.counts) if self.spare else history
        return ConvCache(inputs, self.spare)

    def with_spare(self, tokens: int) -> "ConvCache":
        return ConvCache(jnp.pad(self.inputs, ((0, 0), (tokens, 0), (0, 0))), self.spare + tokens)

    def rewind(self, tokens: Int32[Array, " B"]) -> "ConvCache":
        return ConvCache(shifted_back(self.inputs, tokens), self.spare)


class Convolution(nnx.Module):
    """Each channel by itself, over the latest `width` tokens. Its cache is the inputs before."""

    def __init__(self, channels: int, width: int, bias: bool = False) -> None:
        self.weight = matrix(channels, 1, width)
        self.bias = nnx.Param(Blank((channels,))) if bias else None
        self.channels, self.width = channels, width

    def init_cache(self, batch: int, dtype: DTypeLike) -> History:
        return jnp.zeros((batch, self.width - 1, self.channels), dtype)

    def __call__(
        self, x: Float[Array, "B T channels"], history: History, run: Run
    ) -> tuple[Float[Array, "B T channels"], History]:
        """The result is float32."""
        bias = None if self.bias is None else self.bias[...]
        return convolve(x, history, self.weight[...], bias, run.counts)


class GatedConvolution(nnx.Module):
    """out(after * conv(before * x)), where `in_proj` gives before, after and x."""

    sites = inputs_of("mixer.in_proj", "mixer.out")

    def __init__(self, hidden: int, width: int, bias: bool) -> None:
        self.in_proj = Linear(hidden, 3 * hidden, bias=bias)
        self.conv = Convolution(hidden, width, bias)
        self.out = Linear(hidden, hidden, bias=bias, split_by="inputs")

    def init_cache(self, batch: int, max_length: int, dtype: DTypeLike) -> ConvCache:
        return ConvCache(self.conv.init_cache(batch, dtype))

    def placed(self, cache: ConvCache, mesh: Mesh | None, batch: int) -> ConvCache:
        return Split(mesh, batch=batch).constrain(cache, "batch")

    def __call__(
        self, x: Float[Array, "B T hidden"], cache: ConvCache | None, run: Run
    ) -> tuple[Float[Array, "B T hidden"], ConvCache]:
        cache = cache or self.init_cache(x.shape[0], 0, x.dtype)
        projected = run.project("mixer.in_proj", self.in_proj, x)
        projected = Split(run.mesh, batch=x.shape[0]).constrain(projected, "batch")
        before, after, x = jnp.split(projected, 3, axis=-1)
        gated = run.spread(before * x)
        mixed, history = self.conv(gated, cache.history, run)
        out = run.project("mixer.out", self.out, (after * run.pack(mixed)).astype(x.dtype))
        return out, cache.after(gated, history, run)
