"""How far the delta rule's state wanders from float64 when it is stored in a coarser format."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from gatework import ops
from gatework.formats import round_to
from gatework.formats.vocabulary import FormatLike, frozen, name_of, number_format
from gatework.ops import checks
from gatework.ops.backends import Backend, check_runnable
from gatework.precision.reports import Report, Table, logarithmic, panels
from gatework.tables import progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Variant = tuple[FormatLike, str]  # a format, and "nearest" or "stochastic"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Drift(Report):
    """An error is |state - exact| / |exact| for each head, averaged over heads and rows.

    Attributes:
        final: format, rounding, chunk_size and error, after all `length` tokens.
        errors: the same with a length column, after 1, 2, 4 ... chunks and at the end.
    """

    length: int
    final: Table
    errors: Table = dataclasses.field(repr=False)

    def plot(self) -> "Figure":
        sizes = list(dict.fromkeys(self.final.chunk_size.tolist()))
        formats = list(dict.fromkeys(self.final.format.tolist()))
        size = 2.5 + 3.2 * len(sizes), 3.8
        figure, axes = panels(1, len(sizes), figsize=size, sharex=True, sharey=True)
        for line in self.final:
            keys = "format", "rounding", "chunk_size"
            curve = self.errors[np.all([self.errors[k] == getattr(line, k) for k in keys], axis=0)]
            style = (
                f"C{formats.index(line.format) % 10}.{'-' if line.rounding == 'nearest' else ':'}"
            )
            label = f"{line.format}, {line.rounding}"
            axes[sizes.index(line.chunk_size)].plot(curve.length, curve.error, style, label=label)
        for panel, chunk_size in zip(axes, sizes, strict=True):
            title = f"Stored every {f'{chunk_size} tokens' if chunk_size > 1 else 'token'}"
            panel.set(title=title, xlabel="tokens", xscale="log")
        logarithmic(axes[0], self.errors.error)
        axes[0].set_ylabel("relative error of the state")
        axes[-1].legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
        return figure


def delta_inputs(
    length: int = 4096,
    *,
    heads: int = 2,
    size: int = 64,
    half_life: float = 1000.0,
    strength: float = 0.1,
    seed: int = 0,
) -> tuple[np.ndarray, ...]:
    """Random float32 q, k, v, g and beta for one row, with unit queries and keys.

    Args:
        half_life: the tokens over which the decay alone halves the state, on average.
        strength: the mean of beta, up to 0.5.
    """
    op = "delta_inputs"
    named = {"length": length, "heads": heads, "size": size}
    shape = 1, *(checks.count(op, name, value, minimum=1) for name, value in named.items())
    checks.within(op, "half_life", half_life, lambda x: x > 0, "above 0")
    checks.within(op, "strength", strength, lambda x: (x > 0) & (x <= 0.5), "in (0, 0.5]")
    rng = np.random.default_rng(seed)
    q, k, v = rng.standard_normal((3, *shape))
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    rate, beta = rng.uniform(0, 2, (2, *shape[:3]))
    g = -rate * np.log(2) / half_life
    return tuple(x.astype(np.float32) for x in (q, k, v, g, beta * strength))


def drift(
    inputs: Sequence[Float[ArrayLike, "B T heads ..."]] | None = None,
    *,
    formats: Sequence[FormatLike] = ("float32", "bfloat16", "float8_e4m3fn"),
    chunk_sizes: Sequence[int] = (1, 16, 64),
    seed: int = 0,
    backend: Backend = "auto",
) -> Drift:
    """Runs the gated delta rule, rounding its state after every chunk, beside a float64 recurrence.

    Each format is tried with nearest and with stochastic rounding. A chunk size of 1 is decoding.

    Args:
        inputs: q, k, v, g and beta, as `ops.gated_delta` takes them. By default, `delta_inputs()`.
        seed: for the stochastic rounding.
    """
    arrays = _checked(delta_inputs() if inputs is None else inputs)
    check_runnable("drift", backend, arrays)
    if isinstance(formats, str) or not formats or np.ndim(chunk_sizes) != 1 or not len(chunk_sizes):
        raise ValueError("drift: formats and chunk_sizes must be lists, and not empty.")
    sizes = [checks.count("drift", "chunk_sizes", size, minimum=1) for size in chunk_sizes]
    variants = tuple(
        (frozen(format), rounding)
        for format in formats
        for rounding in ("nearest", "stochastic")
        if rounding == "nearest" or _may_be_stochastic(format)
    )
    length = arrays[0].shape[1]
    marks = {
        n: {min(n << power, length) for power in range(length.bit_length() + 1)} for n in sizes
    }
    exact, key, rows = _exact_states(arrays, set().union(*marks.values())), jax.random.key(seed), []
    for size, ends in marks.items():
        states = jnp.zeros((len(variants), *exact[length].shape), jnp.float32)
        for start in progress(range(0, length, size), f"Chunks of {size}", "chunks"):
            chunk = [x[:, start : start + size] for x in arrays]
            states = _advance(states, chunk, key, start, variants, backend)
            if (end := min(start + size, length)) in ends:
                errors = _errors(np.asarray(states), exact[end])
                rows += [
                    {
                        "format": name_of(f),
                        "rounding": r,
                        "chunk_size": size,
                        "length": end,
                        "error": e,
                    }
                    for (f, r), e in zip(variants, errors, strict=True)
                ]
    table = Table.of_rows(rows)
    final = table[table.length == length].columns
    return Drift(length, Table(**{k: v for k, v in final.items() if k != "length"}), table)


def _checked(inputs: Sequence[Any]) -> list[np.ndarray]:
    if not isinstance(inputs, tuple | list) or len(inputs) != 5:
        raise TypeError("drift: inputs must be (q, k, v, g, beta), such as delta_inputs() gives.")
    # Through JAX first, so that the float64 run starts from the values that the op gets.
    arrays = [np.asarray(jnp.asarray(x)) for x in inputs]
    jax.eval_shape(ops.gated_delta, *arrays)
    if arrays[2].ndim != 4 or not arrays[2].size:
        raise ValueError(
            f"drift: v has shape {arrays[2].shape}; expected [B, T, Hv, V], not empty."
        )
    return arrays


def _may_be_stochastic(format: FormatLike) -> bool:
    target = number_format(format)
    return getattr(target, "takes_key", True) and target != number_format("float32")


def _exact_states(arrays: list[np.ndarray], lengths: Collection[int]) -> dict[int, np.ndarray]:
    _, k, v, g, beta = (x.astype(np.float64) for x in arrays)
    k = np.repeat(k, v.shape[2] // k.shape[2], axis=2)[..., None]
    state, kept = np.zeros((len(v), v.shape[2], k.shape[3], v.shape[3])), {}
    for t in progress(range(v.shape[1]), "In float64", "tokens"):
        state *= np.exp(g[:, t, :, None, None])
        state += k[:, t] * (beta[:, t, :, None, None] * (v[:, t, :, None] - k[:, t].mT @ state))
        if t + 1 in lengths:
            kept[t + 1] = state.copy()
    return kept


def _errors(states: np.ndarray, exact: np.ndarray) -> np.ndarray:
    sizes = np.linalg.norm(states - exact, axis=(-2, -1))
    scales = np.maximum(np.linalg.norm(exact, axis=(-2, -1)), np.finfo(float).tiny)
    return (sizes / scales).mean(axis=(1, 2))


@functools.partial(jax.jit, static_argnums=(4, 5))
def _advance(
    states: Float[Array, "variants B Hv K V"],
    chunk: list[Array],
    key: Array,
    start: Array,
    variants: tuple[Variant, ...],
    backend: Backend,
) -> Float[Array, "variants B Hv K V"]:
    size = chunk[0].shape[1]
    q, k, v, g, beta = (jnp.broadcast_to(x, (*states.shape[:2], *x.shape[1:])) for x in chunk)
    if size == 1:
        q, k, v, g, beta = (x[:, :, 0] for x in (q, k, v, g, beta))
        states = ops.gated_delta_step(q, k, v, g, beta, states, backend=backend)[1]
    else:
        options: dict[str, Any] = {"initial_state": states, "chunk_size": size, "backend": backend}
        states = ops.gated_delta(q, k, v, g, beta, **options)[1]
    key = jax.random.fold_in(key, start)
    return jnp.stack(
        [
            round_to(state, format, key=key if rounding == "stochastic" else None)
            for state, (format, rounding) in zip(states, variants, strict=True)
        ]
    )
