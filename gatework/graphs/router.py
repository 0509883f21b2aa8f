"""Gemma 4's router as one graph."""

from jaxtyping import Array, Float

from gatework import ops
from gatework.formats import Quantized
from gatework.formats.rounding import narrow
from gatework.graphs.graph import compiled
from gatework.ops import checks
from gatework.ops.backends import Backend
from gatework.ops.linear import backend_for
from gatework.ops.norm import rms_norm


@compiled(static_argnames=("k", "eps", "backend"))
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
