"""Lowers one weight or one site at a time, and ranks them by what that costs."""

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from gatework.formats.blocks import number_format
from gatework.layers import Decoder
from gatework.layers.run import round_site, site_names
from gatework.ops import checks
from gatework.precision.distances import kl_divergence
from gatework.precision.reports import Report, Table, logarithmic, panels, progress
from gatework.precision.round_weights import (
    Globs,
    WeightFormat,
    dense_matrices,
    lower,
    lowerers_for,
    matching,
)
from gatework.precision.walk import Batch, Stream, Walk, batch_of, experiment
from gatework.transforms.replace import replace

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
        panel.set(title=f"One at a time in {self.format}", ylabel="KL, nats")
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
) -> Sensitivity:
    """Gives `format` to each weight or site in turn, and measures the KL that it alone causes.

    Each trial resumes at the layer that changed, and compiles nothing new. Activations are
    float32, since a 16-bit model's own rounding would drown the smaller effects.

    Args:
        format: one that `round_to` takes, or for weights one that `gw.quantize` takes.
        names: globs that choose the weights or sites to try.
    """
    op = "sensitivity"
    batch = batch_of(op, tokens, mask, model=model)
    checks.one_of(op, "of", of, ("weights", "sites"))
    scan = _of_weights if of == "weights" else _of_sites
    costs = scan(replace(model), batch, format, names)
    ranking = Table(name=list(costs), kl=list(costs.values()))
    order = np.argsort(-np.nan_to_num(ranking.kl, nan=np.inf), kind="stable")
    plain = format if isinstance(format, str | tuple | list) else np.dtype(format).name
    return Sensitivity(of, plain, ranking[order])


class _Baseline:
    """The unchanged model's input to every layer, and its logits."""

    def __init__(self, model: Decoder, batch: Batch) -> None:
        self.walk, self.depth = Walk(model, batch, jnp.float32), len(model.layers)
        self.streams = [self.walk.start(self.walk.embed())]
        for index in range(self.depth):
            self.streams.append(self.walk.layer(index, self.streams[-1]).stream)
        self.logits = list(self.walk.logits(self.streams[-1].x))

    def cost_from(self, first: int, stream: Stream) -> float:
        for index in range(first, self.depth):
            stream = self.walk.layer(index, stream).stream
        return self.cost_of(self.walk.logits(stream.x))

    def cost_of(self, logits: Iterable[Array]) -> float:
        pieces = [np.asarray(kl_divergence(*p)) for p in zip(self.logits, logits, strict=True)]
        return float(np.concatenate(pieces).mean(dtype=float))


def _of_weights(model: Decoder, batch: Batch, format: Any, names: Globs) -> dict[str, float]:
    weights = dense_matrices("sensitivity", model, names)
    lowerers = lowerers_for("sensitivity", model, format, weights)
    if not lowerers:
        raise ValueError(f"sensitivity: no weight in names={names!r} is wide enough for {format}.")
    baseline, costs = _Baseline(model, batch), {}
    for path in progress(lowerers, "Scanning", "weights"):
        original, layer = weights[path].get_value(), _place(path)[0]
        lower(weights[path], lowerers[path])
        if layer is None:
            costs[path] = baseline.cost_from(0, baseline.walk.start(baseline.walk.embed()))
        else:
            costs[path] = baseline.cost_from(layer, baseline.streams[layer])
        weights[path].set_value(original)
    return costs


def _of_sites(model: Decoder, batch: Batch, format: Any, names: Globs) -> dict[str, float]:
    sites = matching("sensitivity", site_names(model), names)
    number_format(format)
    baseline, costs = _Baseline(model, batch), {}
    walk = baseline.walk

    def lowered(value: Any) -> Any:
        return round_site(value, format)

    for site in progress(sites, "Scanning", "sites"):
        layer, kind = _place(site)
        if layer is not None:
            stream = baseline.streams[layer]
            forced = {kind: lowered(walk.layer(layer, stream).sites[kind])}
            costs[site] = baseline.cost_from(layer + 1, walk.layer(layer, stream, forced).stream)
        elif site == "embed":
            costs[site] = baseline.cost_from(0, walk.start(lowered(baseline.streams[0].x)))
        else:
            costs[site] = baseline.cost_of(jax.tree.map(lowered, baseline.logits))
    return costs
