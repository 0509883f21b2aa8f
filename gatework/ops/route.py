"""Top-k routing of tokens to experts."""

import numbers
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int32

from gatework.formats.floats import wide
from gatework.ops import checks
from gatework.ops.backends import AMPERE, TPU, Backend, kernels
from gatework.ops.dispatch import Form, Implementations, Kernel, Plain, dispatch
from gatework.pallas_kernels.arrays import INT_MIN, ordered_bits, round_up
from gatework.pallas_kernels.varying import varying_like

_SIGMOID_CLAMP = 80.0
_SMALLEST_SUM = 2.0**-14
_KERNEL_EXPERTS, _KERNEL_K = 512, 16
_WARP_LANES = 32


class Routing(NamedTuple):
    """Each token's experts, best first, and their weights."""

    indices: Int32[Array, "*batch k"]
    weights: Float[Array, "*batch k"]


class _Settings(NamedTuple):
    k: int
    score: str
    divisor: tuple[float, float] | None  # (floor, eps) in max(sum, floor) + eps
    scale: float


def route(
    logits: Float[ArrayLike, "*batch experts"],
    k: int,
    *,
    score: Literal["softmax", "sigmoid"] = "softmax",
    bias: Float[ArrayLike, " experts"] | None = None,
    normalize: bool = True,
    scale: float | Float[Array, ""] = 1.0,
    expert_scale: Float[ArrayLike, " experts"] | None = None,
    eps: float | None = None,
    backend: Backend = "auto",
) -> Routing:
    """Chooses `k` experts for each token, in float32.

    Experts are chosen by score + `bias` (by logit if there is no bias) and weighted by the score
    alone. Ties go to the lower index. NaN ranks last, and a chosen NaN gives NaN weights.

    Args:
        normalize: divides the weights by max(sum, 2**-14), or by sum + `eps` if that is given.
        scale: multiplies the weights after that, as does `expert_scale[index]`.
    """
    logits = checks.floats("route", "logits", logits, min_rank=1)
    experts, k = logits.shape[-1], checks.count("route", "k", k, minimum=1)
    if not jax.export.is_symbolic_dim(experts) and k > experts:
        raise ValueError(f"route: k={k} is more than the {experts} experts in logits; lower k.")
    checks.one_of("route", "score", score, ("softmax", "sigmoid"))
    if eps is not None:
        checks.within("route", "eps", eps, lambda x: x >= 0, "0 or more")
    if jnp.ndim(scale):
        raise ValueError("route: scale must be a scalar; use expert_scale for one per expert.")

    def per_expert(name: str, value: ArrayLike | None) -> Array | None:
        if value is None:
            return None
        array = checks.floats("route", name, value)
        checks.shape("route", name, array, (experts,), "[experts]")
        return array.astype(wide(logits.dtype)) if array.itemsize > 2 else array

    divisor = (_SMALLEST_SUM, 0.0) if eps is None else (0.0, float(eps))
    static = isinstance(scale, numbers.Real)
    settings = _Settings(k, score, divisor if normalize else None, float(scale) if static else 1.0)
    arrays = logits, per_expert("bias", bias), per_expert("expert_scale", expert_scale)
    indices, weights = dispatch("route", _IMPLEMENTATIONS, backend, settings, *arrays)
    return Routing(indices, weights if static else weights * jnp.float32(scale))


def _scores(settings: _Settings, logits: Array) -> Array:
    x = logits.astype(wide(logits.dtype))
    missing = jnp.isnan(x)
    x = jnp.where(missing, -jnp.inf, x)
    if settings.score == "sigmoid":
        scores = jax.nn.sigmoid(jnp.clip(x, -_SIGMOID_CLAMP, _SIGMOID_CLAMP))
    else:
        best = lax.stop_gradient(x.max(axis=-1, keepdims=True))
        # An infinite best logit takes all the weight, where inf - inf would give NaN.
        scores = jnp.exp(jnp.where(jnp.isinf(best) & (x == best), 0.0, x - best))
        scores /= jnp.where(missing, 0.0, scores).sum(axis=-1, keepdims=True)
    return jnp.where(missing, jnp.nan, scores)


def _weights(settings: _Settings, indices: Array, logits: Array, gains: Array | None) -> Array:
    weights = jnp.take_along_axis(_scores(settings, logits), indices, axis=-1)
    if settings.divisor is not None:
        floor, eps = settings.divisor
        weights /= jnp.maximum(weights.sum(axis=-1, keepdims=True), floor) + eps
    weights *= settings.scale
    return weights if gains is None else weights * gains[indices]


def _xla(settings: _Settings, logits: Array, bias: Array | None, gains: Array | None) -> Any:
    merit = logits if bias is None else _scores(settings, logits) + bias
    merit = merit.astype(jnp.float32)
    # Ranked as integers, which puts NaN below -inf and makes -0 tie with 0.
    ranks = jnp.where(jnp.isnan(merit), INT_MIN, ordered_bits(lax.stop_gradient(merit)))
    indices = lax.top_k(ranks, settings.k)[1]
    return indices, _weights(settings, indices, logits, gains)


def _on(backend: str) -> Form:
    """The kernel for "gpu" or "tpu", with its derivative."""

    def run(settings: _Settings, logits: Array, bias: Array | None, gains: Array | None) -> Any:
        rows, kernel = logits.reshape(-1, logits.shape[-1]), kernels(backend, "route")
        results = kernel.route(rows, bias, gains, clamp=_SIGMOID_CLAMP, **settings._asdict())
        results = tuple(result.reshape(*logits.shape[:-1], settings.k) for result in results)
        return varying_like(results, (logits, bias, gains))

    def forward(settings: _Settings, logits: Array, bias: Array | None, gains: Array | None) -> Any:
        indices, weights = run(settings, logits, bias, gains)
        return (indices, weights), (indices, logits, gains)

    differentiable = jax.custom_vjp(run, nondiff_argnums=(0,))
    differentiable.defvjp(forward, _backward)
    return differentiable


def _backward(settings: _Settings, saved: Any, cotangents: Any) -> Any:
    # The kernel's own indices: plain JAX may break a near tie the other way.
    indices, *inputs = saved
    pullback = jax.vjp(lambda *inputs: _weights(settings, indices, *inputs), *inputs)[1]
    to_logits, to_gains = pullback(cotangents[1])
    return to_logits, None, to_gains


def _limit(settings: _Settings, logits: Array, *_: Array | None) -> str | None:
    if logits.shape[-1] > _KERNEL_EXPERTS or settings.k > _KERNEL_K:
        return f"the kernel covers {_KERNEL_EXPERTS} experts and k up to {_KERNEL_K}"
    return None


def _padded_size(_: _Settings, logits: Array, *rest: Array | None) -> int:
    return logits.size // logits.shape[-1] * round_up(logits.shape[-1], _WARP_LANES)


_IMPLEMENTATIONS: Implementations[
    _Settings, Array, Array | None, Array | None, tuple[Array, Array]
] = [
    Kernel(AMPERE, _on("gpu"), _limit, largest=_padded_size, invariant=True),
    # Each token has a lane of a block of fixed size, and no sum crosses lanes.
    Kernel(TPU, _on("tpu"), _limit, invariant=True),
    Plain(_xla, invariant=True),
]
