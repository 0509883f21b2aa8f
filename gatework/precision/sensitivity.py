"""Lowers one weight or one site at a time, and ranks them by what that costs."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from gatework.formats import Precision
from gatework.formats.floats import plain, wide
from gatework.formats.policy import is_inner, site_matches
from gatework.formats.vocabulary import name_of
from gatework.layers import Decoder
from gatework.layers.run import Run
from gatework.layers.sites import site_names
from gatework.ops import checks
from gatework.precision.distances import kl_divergence
from gatework.precision.reports import Report, Table, logarithmic, panels
from gatework.precision.round_weights import (
    Globs,
    WeightFormat,
    chosen_weights,
    lower,
    matching,
)
from gatework.tables import progress
from gatework.transforms.replace import replace
from gatework.transforms.walk import Stream, Walk, batch_of, experiment

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Sensitivity(Report):
    """`ranking` has name and kl, worst first: the mean KL(model || that one lowered)."""

    of: str
    format: WeightFormat
    ranking: Table

    def plot(self) -> "Figure":
        figure, (panel,) = panels(1, 1)
        plot_by_layer(panel, self.ranking.name, self.ranking.kl)
        logarithmic(panel, self.ranking.kl)
        panel.set(title=f"One at a time in {name_of(self.format)}", ylabel="KL, nats")
        return figure


def plot_by_layer(panel: "Axes", names: Iterable[str], values: Iterable[float]) -> None:
    """A line for each role that recurs in the layers, and a level for each name outside them."""
    roles: dict[str, list[tuple[int | None, float]]] = {}
    for name, value in zip(names, values, strict=True):
        layer, role = _place(name)
        roles.setdefault(role.removesuffix(".weight"), []).append((layer, value))
    for number, (role, points) in enumerate(sorted(roles.items())):
        if points[0][0] is None:
            panel.axhline(points[0][1], color=f"C{number}", linestyle="--", label=role)
        else:
            panel.plot(*zip(*sorted(points), strict=True), ".-", color=f"C{number}", label=role)
    panel.locator_params(axis="x", integer=True)
    panel.set_xlabel("layer")
    panel.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))


def _place(name: str) -> tuple[int | None, str]:
    """A name's layer, if it is in one, and the rest of it."""
    if not name.startswith("layers."):
        return None, name
    _, layer, role = name.split(".", 2)
    return int(layer), role


@experiment
def sensitivity(
    model: Decoder,
    tokens: Int[ArrayLike, "B T"],
    format: WeightFormat,
    *,
    of: Literal["weights", "sites"] = "weights",
    names: Globs = "*",
    mask: Bool[ArrayLike, "B T"] | None = None,
    decode: bool = False,
) -> Sensitivity:
    """Gives `format` to each weight or site in turn, and measures the KL that it alone causes.

    Each trial resumes at the layer that changed, and compiles nothing new. Activations are
    float32, since a 16-bit model's own rounding would drown the smaller effects.

    Args:
        format: one that `round_to` takes. For weights, also a mapping as in `round_weights`.
        names: globs that choose the weights or sites to try. Each kind of inner site, as in
            "*.input", compiles one layer.
        decode: feeds one token at a time through a cache. A ".state" has no effect without it.
    """
    op = "sensitivity"
    batch = batch_of(op, tokens, mask, model=model)
    checks.one_of(op, "of", of, ("weights", "sites"))
    scan = _of_weights if of == "weights" else _of_sites
    costs = scan(Walk(replace(model), batch, wide(model.dtype), bool(decode)), format, names)
    ranking = Table(name=list(costs), kl=list(costs.values()))
    order = np.argsort(-np.nan_to_num(ranking.kl, nan=np.inf), kind="stable")
    return Sensitivity(of, plain(format), ranking[order])


class _Baseline:
    """The unchanged model's input to every layer, and its logits."""

    def __init__(self, walk: Walk) -> None:
        self.walk, self.depth = walk, len(walk.model.layers)
        self.streams = [self.walk.start(self.walk.embed())]
        for index in range(self.depth):
            self.streams.append(self.walk.layer(index, self.streams[-1]).stream)
        self.logits = list(self.walk.logits(self.streams[-1].x))

    def cost_from(self, first: int, stream: Stream, walk: Walk | None = None) -> float:
        for index in range(first, self.depth):
            stream = (walk or self.walk).layer(index, stream).stream
        return self.cost_of(self.walk.logits(stream.x))

    def cost_of(self, logits: Iterable[Array]) -> float:
        pieces = [np.asarray(kl_divergence(*p)) for p in zip(self.logits, logits, strict=True)]
        return float(np.concatenate(pieces).mean(dtype=float))


def _of_weights(walk: Walk, format: Any, names: Globs) -> dict[str, float]:
    weights, lowerers = chosen_weights("sensitivity", walk.model, format, names)
    if not lowerers:
        raise ValueError(f"sensitivity: no weight in names={names!r} is wide enough for {format}.")
    baseline, costs = _Baseline(walk), {}
    for path in progress(lowerers, "Scanning", "weights"):
        original, layer = weights[path].get_value(), _place(path)[0]
        lower(weights[path], lowerers[path])
        if layer is None:
            costs[path] = baseline.cost_from(0, baseline.walk.start(baseline.walk.embed()))
        else:
            costs[path] = baseline.cost_from(layer, baseline.streams[layer])
        weights[path].set_value(original)
    return costs


def _of_sites(walk: Walk, format: Any, names: Globs) -> dict[str, float]:
    sites = matching("sensitivity", site_names(walk.model), names, site_matches)
    if format is None:
        raise ValueError("sensitivity: format=None must be a format, such as 'mxfp8'.")
    policy = Precision(sites=dict.fromkeys(sites, format))
    if not walk.decode and (states := [site for site in sites if site.endswith(".state")]):
        raise ValueError(f"sensitivity: {states[0]} affects only later calls; pass decode=True.")
    baseline, costs = _Baseline(walk), {}
    run = Run(0, None, None, policy, walk.model.backend)

    for site in progress(sites, "Scanning", "sites"):
        layer, kind = _place(site)
        lowered = functools.partial(run.rounded, site, format=policy.sites[site])
        if is_inner(site):
            costs[site] = _cost_under_policy(baseline, site, policy.sites[site])
        elif layer is not None:
            stream = baseline.streams[layer]
            forced = {kind: lowered(walk.layer(layer, stream).sites[kind])}
            costs[site] = baseline.cost_from(layer + 1, walk.layer(layer, stream, forced).stream)
        elif site == "embed":
            costs[site] = baseline.cost_from(0, walk.start(lowered(baseline.streams[0].x)))
        else:
            costs[site] = baseline.cost_of(jax.tree.map(lowered, baseline.logits))
    return costs


def _cost_under_policy(baseline: _Baseline, site: str, format: Any) -> float:
    """An inner site may be read by later layers or tokens too, so it is rounded where it lies."""
    model, layer = baseline.walk.model, _place(site)[0]
    others = {glob: f for glob, f in model.precision.sites.items() if glob != site}
    policy = dataclasses.replace(model.precision, sites=others | {site: format})
    trial = dataclasses.replace(baseline.walk, model=replace(model, precision=policy))
    if site == "head.input":
        return baseline.cost_of(trial.logits(baseline.streams[-1].x))
    stream = trial.start(baseline.streams[0].x) if layer is None else baseline.streams[layer]
    return baseline.cost_from(layer or 0, stream, trial)
