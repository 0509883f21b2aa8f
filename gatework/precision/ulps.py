"""Errors in units of the last place, for one array or for every input of a function."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, DTypeLike, Float, Float64

from gatework.formats.floats import float_format
from gatework.precision.reports import Report, Table, logarithmic, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WORST_SHOWN = 5


def ulp(
    actual: Float[ArrayLike, "*#shape"], exact: Float[ArrayLike, "*#shape"]
) -> Float64[np.ndarray, "*shape"]:
    """|actual - exact| over the spacing of actual's dtype at `exact`. Correct rounding is <= 0.5.

    The error is 0 where both are NaN, or where `actual` is the infinity or NaN that a cast of
    `exact` gives. It is infinite for any other infinity or NaN.
    """
    actual, exact = np.asarray(actual), np.asarray(exact, np.float64)
    if not jnp.issubdtype(actual.dtype, jnp.floating):
        raise TypeError(f"ulp: actual has dtype {actual.dtype}; its float dtype sets the unit.")
    format, wide = float_format(actual.dtype), actual.astype(np.float64)
    size = np.clip(np.abs(exact), 2.0**format.min_exponent, format.largest)
    with np.errstate(invalid="ignore", over="ignore"):
        error = np.abs(wide - exact) / np.ldexp(1.0, np.frexp(size)[1] - 1 - format.mantissa_bits)
        cast = exact.astype(actual.dtype).astype(np.float64)
    as_cast = ~np.isfinite(wide) & ((wide == cast) | (np.isnan(wide) & np.isnan(cast)))
    return np.where(as_cast, 0.0, np.where(np.isnan(error), np.inf, error))


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Sweep(Report):
    """Errors are in ulps of `output_dtype`.

    Attributes:
        correctly_rounded: the share of inputs whose error is at most half an ulp.
        worst_inputs: the few rows of `inputs` with the largest errors.
        inputs: input, actual, exact and error, in order of input.
    """

    input_dtype: str
    output_dtype: str
    worst: float
    worst_input: float
    mean: float
    correctly_rounded: float
    worst_inputs: Table
    inputs: Table = dataclasses.field(repr=False)

    def plot(self) -> "Figure":
        figure, (panel,) = panels(1, 1)
        x, error = self.inputs.input, self.inputs.error
        panel.plot(x, error, ".", markersize=2 if len(x) > 256 else 5, rasterized=True)
        panel.axhline(0.5, color="gray", linestyle="--", label="correct rounding")
        if np.isfinite(self.worst):
            panel.plot(self.worst_input, self.worst, "rx", label=f"worst, at {self.worst_input:g}")
        if (infinite := np.isinf(error)).any():
            on_top: dict[str, Any] = {"transform": panel.get_xaxis_transform(), "clip_on": False}
            panel.plot(x[infinite], np.ones(infinite.sum()), "r^", label="infinite", **on_top)
        if (reach := np.abs(x).max()) > 100:
            panel.set_xscale("symlog", linthresh=1, linscale=max(np.log10(reach) / 5, 1))
            panel.xaxis.get_major_locator().set_params(numticks=9)  # type: ignore[call-arg]
        if self.worst > 10:
            logarithmic(panel, np.array([0, 1]), error[error > 1])
        panel.set(xlabel=f"{self.input_dtype} input", ylabel=f"error, {self.output_dtype} ulps")
        panel.legend()
        return figure


def sweep(
    function: Callable[[jax.Array], Any],
    dtype: DTypeLike = "bfloat16",
    *,
    exact: Callable[[np.ndarray], Any] | None = None,
    within: tuple[float, float] = (-np.inf, np.inf),
) -> Sweep:
    """Runs an elementwise function on every finite value of a dtype of up to 16 bits.

    Args:
        exact: the same function for a float64 NumPy array. By default it is `function` itself,
            given float64, which is right only if no step inside it narrows.
        within: the lowest and highest input to try.
    """
    float_format(dtype)
    info = jnp.finfo(dtype)
    if info.bits > 16:
        raise ValueError(f"sweep: dtype={info.dtype} has too many values; use 16 bits or fewer.")
    inputs = np.arange(2**info.bits, dtype=f"u{info.dtype.itemsize}").view(info.dtype)
    with np.errstate(invalid="ignore"):
        wide = inputs.astype(np.float64)
    chosen = np.flatnonzero(np.isfinite(wide) & (wide >= within[0]) & (wide <= within[1]))
    if not chosen.size:
        raise ValueError(f"sweep: within={within} holds no {info.dtype}; give (lowest, highest).")
    chosen = chosen[np.argsort(wide[chosen], kind="stable")]
    inputs, wide = inputs[chosen], wide[chosen]

    actual = np.asarray(function(jnp.asarray(inputs)))
    with np.errstate(all="ignore"), jax.enable_x64(True):
        truth = np.asarray(function(jnp.asarray(wide)) if exact is None else exact(wide.copy()))
    if actual.shape != wide.shape or truth.shape != wide.shape:
        raise ValueError(
            f"sweep: inputs of shape {wide.shape} gave {actual.shape} from function and "
            f"{truth.shape} in float64. Both must be elementwise."
        )
    if truth.dtype != np.float64:
        raise TypeError(
            f"sweep: float64 inputs gave {truth.dtype}. Pass exact=, a function that keeps float64."
        )
    error = ulp(actual, truth)
    table = Table(input=wide, actual=actual.astype(np.float64), exact=truth, error=error)
    worst = table[np.argsort(-error, kind="stable")[:_WORST_SHOWN]]
    return Sweep(
        input_dtype=info.dtype.name,
        output_dtype=actual.dtype.name,
        worst=worst[0].error,
        worst_input=worst[0].input,
        mean=float(error.mean()),
        correctly_rounded=float(np.mean(error <= 0.5)),
        worst_inputs=worst,
        inputs=table,
    )
