"""The RMS norm layer."""

from flax import nnx
from jaxtyping import Array, Float

from gatework.formats.floats import wide
from gatework.layers.weights import Blank
from gatework.ops.norm import rms_norm


class RMSNorm(nnx.Module):
    """Scales by `offset` + weight, in float32."""

    def __init__(self, size: int, eps: float, offset: float = 0.0) -> None:
        self.weight = nnx.Param(Blank((size,), mean=1 - offset))
        self.eps, self.offset = eps, offset

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        scale = self.offset + self.weight[...].astype(wide(x.dtype))
        return (rms_norm(x, self.eps) * scale).astype(x.dtype)
