"""The compiled programs of generation, and the few shapes that they are compiled for."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from gatework import ops
from gatework.generation.bursts import burst_length
from gatework.generation.sampling import Draws
from gatework.generation.scores import Scores, scored
from gatework.generation.steering import History, Rules, extended, steered
from gatework.layers import Cache, Decoder
from gatework.layers.mesh import Split, on_mesh
from gatework.layers.state import refusing_state
from gatework.ops.backends import Backend, default_device
from gatework.pallas_kernels.arrays import in_sorting_order

_CPU_PIECES, _ACCELERATOR_PIECES = (16, 64, 256), (64, 512, 4096)
_TOKENS_IN_A_PIECE = 16384
COMPILER_OPTIONS = {
    # Tuning its own products takes XLA most of its compile time on a GPU, and cuBLAS is as fast.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_autotune_level": 0,
    "xla_cpu_prefer_vector_width": 512,  # the sums of `ops.row_sums` are 16 lanes wide
}

type Carry = tuple[Cache, Int32[Array, " B"], History, Scores | None]
type Burst = tuple[Int32[Array, "*steps B"], Scores | None]


class Programs(NamedTuple):
    """Each takes the model's weights as a flat list, so a step does not walk the modules."""

    start: Any
    prefill: Any
    decode: Any


@functools.lru_cache(maxsize=16)
def programs_for(structure: Any) -> Programs:
    def jit(step: Callable[..., Any], **settings: Any) -> Any:
        def program(weights: list[Array], *arguments: Any) -> Any:
            model = structure.unflatten(weights)
            return on_mesh(model.mesh, step, model, *arguments)

        program.__name__ = step.__name__
        return jax.jit(program, compiler_options=COMPILER_OPTIONS, **settings)

    return Programs(
        jit(Decoder.init_cache, static_argnums=(1, 2)),
        jit(prefill, donate_argnums=1),
        jit(decode, donate_argnums=(1, 2, 6, 7), static_argnums=4),
    )


def prefill(
    model: Decoder, cache: Cache, tokens: Int32[Array, "B T"], counts: Int32[Array, " B"]
) -> Cache:
    with refusing_state("generate", model):
        return model.advance(tokens, counts, cache)[1]


def decode(
    model: Decoder,
    cache: Cache,
    last: Int32[Array, " B"],
    draws: Draws | None,
    top_k: int,
    rules: Rules = Rules(),  # noqa: B008 - a tuple
    history: History = History(),  # noqa: B008
    scores: Scores | None = None,
) -> tuple[Carry, Burst | None]:
    """Gives what the next call takes, in the same memory, and a burst if it is of several steps."""
    split = Split(model.mesh, batch=len(last))
    choose = split.map(functools.partial(_choose, model.backend, top_k), ("batch",) * 3, "batch")

    def step(carry: Carry, _: None) -> tuple[Carry, Burst]:
        cache, last, history, scores = carry
        logits, cache = _next_logits(model, cache, last)
        tokens = choose(steered(logits, cache.lengths, rules, history), cache.lengths, draws)
        tokens = split.constrain(tokens, "")  # every host reads every row
        if scores is not None:
            score = functools.partial(scored, scores.top_tokens.shape[-1])
            new = split.map(score, ("batch",) * 2, "batch")(logits, tokens)
            scores = split.constrain(jax.tree.map(_in_place_of, scores, new), "")
        history = split.constrain(extended(history, cache.lengths, tokens), "")
        return (cache, tokens, history, scores), (tokens, scores)

    if (steps := burst_length(model)) == 1:
        return step((cache, last, history, scores), None)[0], None
    carry, burst = lax.scan(step, (cache, last, history, scores), length=steps)
    return (model.placed(carry[0]), *split.constrain(carry[1:], "")), split.constrain(burst, "")


@functools.partial(jax.jit, donate_argnums=0, keep_unused=True)
def overwritten(spare: Burst, step: Burst) -> Burst:
    """One step's results as a burst of one, in the memory of `spare`."""
    return jax.tree.map(lambda old, new: new + jnp.zeros_like(old), spare, step)


def _in_place_of(old: Array, new: Array) -> Array:
    """jit drops an argument that is never read, and would then allocate a buffer for `new`."""
    return lax.dynamic_update_slice(old, new, (0,) * old.ndim)


def _next_logits(
    model: Decoder, cache: Cache, last: Int32[Array, " B"]
) -> tuple[Float[Array, "B vocabulary"], Cache]:
    # A copy of this trace's own. In a burst, Flax would refuse a change first, and less clearly.
    model = jax.tree.map(lambda weight: weight, model)
    with refusing_state("generate", model):
        x, cache = model.advance(last[:, None], None, cache)
        return model.logits(x[:, 0]), cache


def _choose(
    backend: Backend, top_k: int, logits: Array, lengths: Array, draws: Draws | None
) -> Int32[Array, " B"]:
    if draws is None:
        return ops.sample(logits, temperature=0, backend=backend)
    keys = jax.random.wrap_key_data(jnp.asarray(draws.keys), impl="threefry2x32")
    sample = functools.partial(
        ops.sample,
        key=jax.vmap(jax.random.fold_in)(keys, lengths),
        temperature=draws.temperature,
        top_p=draws.top_p,
        min_p=draws.min_p,
        backend=backend,
    )
    if draws.top_k is None:
        return sample(logits, top_k=top_k)
    values, tokens = lax.top_k(in_sorting_order(logits), top_k)
    places = sample(jnp.where(jnp.arange(top_k) < draws.top_k[:, None], values, -jnp.inf))
    return jnp.where(places < 0, -1, jnp.take_along_axis(tokens, places[:, None], axis=1)[:, 0])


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
