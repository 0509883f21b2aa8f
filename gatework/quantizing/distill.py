"""Trains a quantized model's scales and biases toward the original's logits. Codes stay fixed."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int32

from gatework.formats import Quantized
from gatework.formats.packed import FORMATS
from gatework.formats.schemes import Scheme
from gatework.layers import Decoder, calls
from gatework.quantizing.calibrate import warn
from gatework.quantizing.rows import Rows
from gatework.tables import progress
from gatework.transforms.filling import Filling
from gatework.transforms.schemes import matrices

# Adam's first learning rate in a run of one step, in quantization steps. It falls as 1 / √steps.
_LEARNING_RATE = 0.04
_ENOUGH_STEPS = 256  # more rows than this make larger batches
_MOST_TOKENS_IN_A_STEP = 2048
_ROWS_FOR_EACH_HELD_OUT = 32

_ADAM = optax.scale_by_adam(b1=0.8, b2=0.99, eps=1e-12)


class _Change(NamedTuple):
    """For each group. A unit of either moves a typical weight by about one quantization step."""

    stretch: Float[Array, "*batch groups"]
    shift: Float[Array, "*batch groups"] | None


class _Examples(NamedTuple):
    tokens: Int32[np.ndarray, "B T"]
    counts: Int32[np.ndarray, " B"]
    stream: Float[np.ndarray, "B T hidden"]  # the original's, after its last layer


type _Changes = dict[str, _Change]


def check_trainable(schemes: Mapping[str, Scheme]) -> None:
    if fixed := {s.format for s in schemes.values() if not s.packed_format.trainable}:
        trainable = ", ".join(name for name, format in FORMATS.items() if format.trainable)
        raise ValueError(
            f"quantize: method='distill' cannot train the scales of {', '.join(sorted(fixed))}. "
            f"Use method='gptq', or one of {trainable}."
        )


def check_enough(rows: Rows) -> None:
    if len(rows.counts) < 2:
        raise ValueError(
            f"quantize: calibration is one row of {rows.counts[0]} tokens, and method='distill' "
            "holds a row out. Pass more rows, or use method='gptq'."
        )


def distill(
    filling: Filling,
    paths: Collection[str],
    original: Decoder,
    rows: Rows,
    stream: Float[np.ndarray, "rows length hidden"],
    epochs: int,
    seed: int,
) -> None:
    """Changes the weights at `paths` of `filling.model`, unless held-out rows get worse."""
    rng, (count, length) = np.random.default_rng(seed), rows.tokens.shape
    size = max(min(count // _ENOUGH_STEPS, _MOST_TOKENS_IN_A_STEP // length), 1)
    batches = rng.permutation(count)[: count - count % size].reshape(-1, size)
    held_out, training = np.split(batches, [-(-len(batches) // _ROWS_FOR_EACH_HELD_OUT)])
    steps = np.concatenate([rng.permutation(training) for _ in range(epochs)])
    rates = _LEARNING_RATE / np.sqrt(len(steps)) * np.linspace(1, 0, len(steps), endpoint=False)

    weights = {path: filling.weights[path].get_value() for path in paths}
    state = _initial(weights)

    def step(state: Any, batch: np.ndarray, rate: float) -> tuple[Any, Array]:
        examples = _Examples(rows.tokens[batch], rows.counts[batch], stream[batch])
        return _step(filling.model, original, state, examples, np.float32(rate))

    def held_out_kl() -> float:
        """With the scales as they are stored."""
        return sum(float(step(_initial(weights), batch, 0)[1]) for batch in held_out)

    before = held_out_kl()
    for batch, rate in zip(progress(steps, "Distilling", "steps"), rates, strict=True):
        state = jax.block_until_ready(step(state, batch, rate)[0])
    for path, weight in weights.items():
        filling.put(path, _stored(weight, state[0][path]))
    if not held_out_kl() < before:  # also if it is NaN
        warn(
            "distillation did not lower the KL of the calibration rows that were held out, so the "
            "model keeps GPTQ's scales. More calibration tokens may help."
        )
        for path, weight in weights.items():
            filling.put(path, weight)


@jax.jit
def _initial(weights: Mapping[str, Quantized]) -> tuple[_Changes, Any]:
    changes = {p: _Change(*jax.tree.map(jnp.zeros_like, w.factors())) for p, w in weights.items()}
    return changes, _ADAM.init(changes)


def _changed(weight: Quantized, change: _Change) -> Quantized:
    """In float32. A group stretches about its middle, so the two changes do not interact."""
    (scales, biases), levels = weight.factors(), 2**weight.bits
    stretch = change.stretch * (4 / levels)  # codes lie about levels / 4 from their middle
    if biases is not None:
        biases += scales * (change.shift - stretch * (levels - 1) / 2)
    return dataclasses.replace(weight, scales=scales * (1 + stretch), biases=biases)


@jax.jit
def _stored(weight: Quantized, change: _Change) -> Quantized:
    return jax.tree.map(lambda new, old: new.astype(old.dtype), _changed(weight, change), weight)


@functools.partial(calls.program, compiler_options=calls.COMPILER_OPTIONS)
def _step(
    model: Decoder, original: Decoder, state: tuple[_Changes, Any], examples: _Examples, rate: Array
) -> tuple[tuple[_Changes, Any], Float[Array, ""]]:
    """The new state, and the sum of the tokens' KL under the old one."""
    wanted = jax.nn.log_softmax(original.logits(jnp.asarray(examples.stream)))
    real = jnp.arange(examples.tokens.shape[1]) < examples.counts[:, None]

    def total_kl(changes: _Changes) -> Array:
        own = jax.tree.map(lambda weight: weight, model)
        for path, weight in matrices(own):
            if path in changes:
                weight.set_value(_changed(weight.get_value(), changes[path]))
        # Padding comes last, where no real token reads it.
        found = jax.nn.log_softmax(own.logits(own.advance(examples.tokens)[0]))
        return jnp.where(real, (jnp.exp(wanted) * (wanted - found)).sum(axis=-1), 0).sum()

    changes, moments = state
    kl, gradients = jax.value_and_grad(total_kl)(changes)
    directions, moments = _ADAM.update(gradients, moments)
    return (jax.tree.map(lambda x, d: x - rate * d, changes, directions), moments), kl
