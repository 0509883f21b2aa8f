"""A pre-norm residual layer: a mixer, then a feed-forward network."""

from collections.abc import Callable
from typing import Any

from flax import nnx
from jaxtyping import Array, Float

from gatework.layers.basic import RMSNorm
from gatework.layers.run import Run


class Block(nnx.Module):
    def __init__(
        self, mixer: Any, ffn: Any, norm: Callable[[], RMSNorm], branch_scale: float = 1.0
    ) -> None:
        self.mixer_norm, self.mixer = norm(), mixer
        self.ffn_norm, self.ffn = norm(), ffn
        self.branch_scale = branch_scale

    def __call__(
        self, x: Float[Array, "B T hidden"], cache: Any, run: Run
    ) -> tuple[Float[Array, "B T hidden"], Any]:
        mixed, cache = self.mixer(self.mixer_norm(x), cache, run)
        x = self._add(x, run.site("mixer", mixed))
        return self._add(x, run.site("ffn", self.ffn(self.ffn_norm(x), run))), cache

    def _add(self, x: Array, branch: Array) -> Array:
        return (x + self.branch_scale * branch.astype("float32")).astype(x.dtype)
