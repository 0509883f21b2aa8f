"""Spends a size budget on the weights that need bits most."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from gatework.formats.packed import FORMATS
from gatework.formats.packed.affine import AFFINE_BITS, GROUP_SIZES
from gatework.formats.schemes import Scheme, quantize_array
from gatework.formats.sizes import bytes_of
from gatework.layers import Decoder
from gatework.ops import checks
from gatework.precision.distances import kl_divergence
from gatework.precision.reports import Report, Table, panels
from gatework.precision.round_weights import dense_matrices, lowerers_for
from gatework.precision.sensitivity import Sensitivity, plot_by_layer
from gatework.quantizing.calibrate import calibrate, is_looked_up
from gatework.quantizing.gptq import share_left
from gatework.quantizing.hessians import Hessians
from gatework.quantizing.rows import Calibration, Rows, rows_of
from gatework.tables import progress
from gatework.transforms.filling import Filling
from gatework.transforms.replace import replace
from gatework.transforms.schemes import Choice, schemes_for
from gatework.transforms.walk import experiment, require_local_model

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_AFFINE = tuple(f"affine{bits}" for bits in AFFINE_BITS)
_SAMPLED_VALUES = 2**16
_TRIED_TOKENS = 2048
_WIDEST_BLOCK = max(format.block for format in FORMATS.values())


def nbytes(model: Decoder) -> int:
    """The size of all of a model's weights."""
    require_local_model("nbytes", "model", model)
    return bytes_of(model)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Plan(Report, Mapping[str, Choice]):
    """A mapping from weight paths to formats, for `gw.quantize`. None leaves a weight dense.

    Attributes:
        nbytes: the size of the whole model under this plan.
        predicted_kl: the sum of each weight's estimate. Measure the real one with `compare`.
        kl, uniform_kl: with calibration, as measured on its first rows after GPTQ: the plan's, and
            that of the best single format that fits. Otherwise None.
        totals: format, and the count of weights and nbytes that have it.
        weights: name, format, group_size, bits (for each value, scales included), nbytes and
            predicted_kl.
    """

    max_bytes: int
    nbytes: int
    predicted_kl: float
    totals: Table
    weights: Table = dataclasses.field(repr=False)
    kl: float | None = None
    uniform_kl: float | None = None

    def __getitem__(self, path: str) -> Choice:
        for row in self.weights[self.weights.name == path]:
            return None if row.format == "dense" else (row.format, row.group_size)
        raise KeyError(path)

    def __iter__(self) -> Iterator[str]:
        return iter(self.weights.name.tolist())

    def __len__(self) -> int:
        return len(self.weights)

    def plot(self) -> "Figure":
        figure, (panel,) = panels(1, 1)
        plot_by_layer(panel, self.weights.name, self.weights.bits)
        panel.set(
            title=f"A plan for {self.nbytes / 1e6:.4g} MB", ylabel="bits a value, with scales"
        )
        return figure


class _Option(NamedTuple):
    format: str
    group_size: int | None
    bits: float
    nbytes: int
    predicted_kl: float


@experiment
def plan(
    model: Decoder,
    scan: Sensitivity,
    max_bytes: float,
    *,
    formats: Sequence[Choice] = _AFFINE,
    calibration: Calibration | None = None,
) -> Plan:
    """Chooses a format for each weight in `scan`, so that the model fits in `max_bytes`.

    A weight's KL in another format is estimated as its KL in the scan, times the ratio of the two
    formats' squared errors on that weight. Weights that the scan left out stay as they are.

    Args:
        formats: the candidates besides staying dense, as names or (name, group size) pairs.
        calibration: as `gw.quantize` will get it. The estimates then allow for GPTQ. The plan is
            also tried against the best single format that fits, and becomes that one if it loses.
    """
    require_local_model("plan", "model", model)
    if not isinstance(scan, Sensitivity) or scan.of != "weights":
        raise TypeError("plan: scan must come from sensitivity(model, tokens, format) on weights.")
    checks.within("plan", "max_bytes", max_bytes, lambda x: (x >= 1) & (x < np.inf), "1 or more")
    max_bytes = int(max_bytes)
    if isinstance(formats, str):
        raise TypeError(
            f"plan: formats={formats!r} must be a list, such as ['affine4', 'affine8']."
        )
    measured = dict(zip(scan.ranking.name.tolist(), scan.ranking.kl.tolist(), strict=True))
    weights = dense_matrices("plan", model, measured)
    with warnings.catch_warnings(action="ignore"):  # the plan states each weight's group size
        probes = lowerers_for("plan", model, scan.format, weights)
        candidates = [schemes_for(model, {"*": format}) for format in formats]
        singles = [schemes_for(model, *_pair(format)) for format in formats if format is not None]
    shares: dict[str, float] = {}
    if calibration is not None:
        rows = rows_of("plan", model, calibration, None, 0)
        hessians = Hessians("plan", model, rows, weights)
        for path, hessian in progress(hessians, "Calibrating", "weights"):
            shares[path] = float(share_left(hessian, is_looked_up(path)))

    options, uniform = {}, [dict[str, _Option]() for _ in singles]
    for path in progress(weights, "Planning", "weights"):
        weight, kl = weights[path].get_value(), measured[path]
        sample = _sample(weight)
        probed = _squared_error(sample, probes[path](sample))
        if not np.isfinite(kl) or (probed == 0 and sample.any()):
            raise ValueError(
                f"plan: the scan says nothing of {path}, which {scan.format} leaves "
                f"{'unchanged' if probed == 0 else 'broken'}. Scan with a format such as 'affine4'."
            )
        schemes = [candidate[path] for candidate in candidates if path in candidate]
        kl_per_error = shares.get(path, 1) * kl / probed if probed else 0.0
        options[path] = [_option(weight, sample, s, kl_per_error) for s in (None, *schemes)]
        for chosen, single in zip(uniform, singles if shares else (), strict=False):
            chosen[path] = _option(weight, sample, single.get(path), kl_per_error)

    fixed = nbytes(model) - sum(weight.get_value().nbytes for weight in weights.values())
    mixed = _as_plan(_spend(options, fixed, max_bytes), fixed, max_bytes)
    others = [_as_plan(chosen, fixed, max_bytes) for chosen in uniform if chosen]
    if not (fitting := [other for other in others if other.nbytes <= max_bytes]):
        return mixed
    single_format = min(fitting, key=lambda other: other.predicted_kl)
    kl, uniform_kl = _measured(model, rows, mixed, single_format)
    best, kl = (mixed, kl) if kl <= uniform_kl else (single_format, uniform_kl)
    return dataclasses.replace(best, kl=kl, uniform_kl=uniform_kl)


def _pair(format: str | tuple[str, int]) -> tuple[str, int | None]:
    return (format, None) if isinstance(format, str) else format


def _measured(model: Decoder, rows: Rows, *plans: Plan) -> list[float]:
    """The KL of each plan after GPTQ, on the first rows."""
    fillings = [Filling(replace(model), None, own) for own in plans]
    paths = {path for filling in fillings for path in filling.schemes}
    with warnings.catch_warnings(action="ignore"):  # `gw.quantize` will give them
        calibrate(Hessians("plan", model, rows, paths), *fillings)
    first = max(_TRIED_TOKENS // rows.tokens.shape[1], 1)
    totals = np.zeros(len(plans))
    for row, count in zip(rows.tokens[:first, None], rows.counts, strict=False):
        wanted = model(row)
        found = (kl_divergence(wanted, filling.model(row)) for filling in fillings)
        totals += [np.asarray(kls)[0, :count].sum() for kls in found]
    return (totals / rows.counts[:first].sum()).tolist()


def _as_plan(chosen: dict[str, _Option], fixed: int, max_bytes: int) -> Plan:
    table = Table.of_rows([{"name": path, **option._asdict()} for path, option in chosen.items()])
    groups = {name: table[table.format == name] for name in sorted(set(table.format.tolist()))}
    totals = Table(
        format=list(groups),
        weights=[len(group) for group in groups.values()],
        nbytes=[group.nbytes.sum() for group in groups.values()],
    )
    size = fixed + int(table.nbytes.sum())
    return Plan(max_bytes, size, float(table.predicted_kl.sum()), totals, table)


def _sample(weight: Array) -> Array:
    """Random runs of whole groups. Weights share a few sample shapes, so little is compiled."""
    runs = np.asarray(weight).reshape(-1, math.gcd(weight.shape[-1], max(GROUP_SIZES)))
    order = np.random.default_rng(0).permutation(len(runs))
    sample = runs[np.resize(order, _SAMPLED_VALUES // runs.shape[1])]
    return jax.device_put(sample.reshape(-1, math.gcd(weight.shape[-1], _WIDEST_BLOCK)))


def _squared_error(exact: Array, lowered: Array) -> float:
    return float(np.square(np.asarray(lowered, float) - np.asarray(exact, float)).sum())


def _option(weight: Array, sample: Array, scheme: Scheme | None, kl_per_error: float) -> _Option:
    if scheme is None:
        return _Option("dense", None, 8.0 * weight.itemsize, weight.nbytes, 0.0)
    small = quantize_array(sample, scheme)
    kl = kl_per_error * _squared_error(sample, small.dequantize(weight.dtype))
    size = jax.eval_shape(functools.partial(quantize_array, scheme=scheme), weight).nbytes
    return _Option(*scheme, 8 * size / weight.size, size, kl)


def _spend(options: dict[str, list[_Option]], fixed: int, max_bytes: int) -> dict[str, _Option]:
    """From the smallest model, takes the upgrade that saves most KL a byte, while any fits."""
    chosen = {
        path: min(choices, key=lambda option: (option.nbytes, option.predicted_kl))
        for path, choices in options.items()
    }
    size = fixed + sum(option.nbytes for option in chosen.values())
    if size > max_bytes:
        raise ValueError(
            f"plan: max_bytes={max_bytes} is below {size}, the smallest that these formats and "
            "the scanned weights allow."
        )
    while upgrades := [
        ((now.predicted_kl - option.predicted_kl) / (option.nbytes - now.nbytes), path, option)
        for path, now in chosen.items()
        for option in options[path]
        if 0 < option.nbytes - now.nbytes <= max_bytes - size
        and option.predicted_kl < now.predicted_kl
    ]:
        _, path, option = max(upgrades, key=lambda upgrade: upgrade[0])
        size += option.nbytes - chosen[path].nbytes
        chosen[path] = option
    return chosen
