"""Gemma 4's router as one graph."""

from collections.abc import Callable
from typing import Any

from jaxtyping import Array, Float

from gatework import ops
from gatework.formats import Quantized
from gatework.formats.rounding import narrow
from gatework.graphs.graph import Graph
from gatework.graphs.symbolic import Shape
from gatework.ops import checks
from gatework.ops.backends import Backend, why_not_ampere, why_not_tpu
from gatework.ops.linear import backend_for
from gatework.ops.norm import rms_norm


class _RouterGraph[**P](Graph[P, ops.Routing]):
    """Shapeless in the tokens' axes. A kernel needs concrete sizes, so it gets a trace for each."""

    def __init__(self, body: Callable[P, ops.Routing]) -> None:
        super().__init__(body, shapeless=True, shapes=None, static_argnames=("k", "eps", "backend"))

    def _run_shapeless(self, *args: Any, **kwargs: Any) -> ops.Routing:
        backend = kwargs.get("backend", "auto")
        plain = backend == "xla" or (backend == "auto" and why_not_ampere() and why_not_tpu())
        return (super()._run_shapeless if plain else self._run)(*args, **kwargs)

    def _stated(self, shapes: list[Shape]) -> list[str]:
        tokens = ("...", *shapes[0][-1:])
        return [",".join(map(str, shape)) for shape in (tokens, *shapes[1:])]


@_RouterGraph
def affine_router(
    x: Float[Array, "*batch hidden"],
    norm_scale: Float[Array, " hidden"],
    weight: Float[Array, "experts hidden"] | Quantized,
    expert_scale: Float[Array, " experts"],
    *,
    k: int = 8,
    eps: float = 1e-6,
    backend: Backend = "auto",
) -> ops.Routing:
    """RMS norm, a product with `weight`, a softmax over the top k, times `expert_scale[index]`.

    The norm and the product are each rounded to x's dtype. The weights are not renormalised.
    """
    x = checks.floats("affine_router", "x", x, min_rank=1)
    norm_scale = checks.floats("affine_router", "norm_scale", norm_scale)
    checks.shape("affine_router", "norm_scale", norm_scale, x.shape[-1:], "[hidden]")
    normalized = narrow(rms_norm(x, eps) * norm_scale, x.dtype)
    product = backend_for(backend, weight)
    logits = ops.linear(normalized, weight, out_dtype="float32", backend=product)
    return ops.route(narrow(logits, x.dtype), k, expert_scale=expert_scale, backend=backend)
