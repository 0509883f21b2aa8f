"""The compiled programs of generation, and the few shapes that they are compiled for."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from gatework import ops
from gatework.generation.sampling import Draws
from gatework.layers import Cache
from gatework.ops.backends import default_device

_CPU_PIECES, _ACCELERATOR_PIECES = (16, 64, 256), (64, 512, 4096)
_TOKENS_IN_A_PIECE = 16384
# Tuning its own products takes XLA most of its compile time on a GPU, and cuBLAS is as fast.
COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}


class Programs(NamedTuple):
    """Each takes the model's weights as a flat list, so a step does not walk the modules."""

    start: Any
    prefill: Any
    decode: Any


@functools.lru_cache(maxsize=16)
def programs_for(structure: Any) -> Programs:
    def start(weights: list[Array], batch: int, capacity: int) -> Cache:
        return structure.unflatten(weights).init_cache(batch, capacity)

    def prefill(weights: list[Array], cache: Cache, tokens: Array, counts: Array) -> Cache:
        return structure.unflatten(weights).advance(tokens, counts, cache)[1]

    def decode(
        weights: list[Array],
        cache: Cache,
        last: Int32[Array, " B"],
        draws: Draws | None,
        top_k: int,
    ) -> tuple[Int32[Array, " B"], Cache]:
        model = structure.unflatten(weights)
        x, cache = model.advance(last[:, None], None, cache)
        logits = model.logits(x[:, 0])
        if draws is None:
            return ops.sample(logits, temperature=0, backend=model.backend), cache
        keys = jax.random.wrap_key_data(jnp.asarray(draws.keys), impl="threefry2x32")
        tokens = ops.sample(
            logits,
            jax.vmap(jax.random.fold_in)(keys, cache.lengths),
            temperature=draws.temperature,
            top_k=top_k,
            top_p=draws.top_p,
            min_p=draws.min_p,
            backend=model.backend,
        )
        return tokens, cache

    jit = functools.partial(jax.jit, compiler_options=COMPILER_OPTIONS)
    return Programs(
        jit(start, static_argnums=(1, 2)),
        jit(prefill, donate_argnums=1),
        jit(decode, donate_argnums=1, static_argnums=4),
    )


def capacity_for(batch: int, length: int, context: int) -> int:
    """A power of two. A small batch can afford spare room, and so skips the sizes in between."""
    least = 256 if batch > 4 else 1024 if length <= 1024 else 4096
    return min(max(least, 1 << (length - 1).bit_length()), context)


def pieces(batch: int, length: int, capacity: int) -> Iterator[slice]:
    """Covers `length` tokens with pieces of three sizes. Only the last is padded."""
    smallest, *larger = _CPU_PIECES if default_device().platform == "cpu" else _ACCELERATOR_PIECES
    larger = [size for size in larger if size <= min(capacity, _TOKENS_IN_A_PIECE // batch)]
    start = 0
    while start < length:
        size = max([smallest, *(size for size in larger if size < 2 * (length - start))])
        yield slice(start, start + size)
        start += size
