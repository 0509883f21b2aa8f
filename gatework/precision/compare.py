"""What a changed model loses against its reference, and where."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Bool, Int

from gatework.formats.policy import is_inner, site_matches
from gatework.layers import Decoder
from gatework.layers.sites import layer_sites, site_names
from gatework.precision.distances import kl_divergence, prediction, relative_error
from gatework.precision.flips import Flips
from gatework.precision.reports import Report, Table, logarithmic, panels
from gatework.precision.round_weights import Globs, matching
from gatework.precision.saturation import Saturation
from gatework.tables import progress
from gatework.transforms.walk import Hidden, Walk, batch_of, experiment

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_WORST_SHOWN = 5


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Comparison(Report):
    """An error is |model - reference| / |reference| for each token's vector, averaged over tokens.

    `added` is the error when the layer or site is fed the reference's values. `accumulated` is
    the error when the model runs by itself.

    Attributes:
        kl: the mean over positions of KL(reference || model), in nats.
        first_site: the first site that adds any error. `worst_site` adds the most.
        flipped: the share of (token, layer) choices of experts that changed; None with no experts.
        layers: layer, added, accumulated, and flipped if the model has experts.
        sites: site, added and accumulated, in the order of the computation.
        positions: row, position, kl, agrees, reference_top1, top1, and the log probability of
            the token there given those before: reference_log_prob and log_prob.
        expert_flips: layer, row, position, and the experts dropped and gained. `margin` is the
            dropped one's lead in the reference, and `model_margin` the gained one's in the model.
        flips_by_margin: the share of choices that flipped, by the reference's closest margin.
        saturation: each site whose format cannot reach the reference's values there, with the
            share that it `saturated`, the `largest` of those, and what that `becomes`.
        saturated_site: the one of them that cuts a value by the greatest factor, or None.
    """

    kl: float
    top1_agreement: float
    reference_perplexity: float
    perplexity: float
    perplexity_change: float
    first_site: str | None
    worst_site: str | None
    flipped: float | None
    layers: Table
    sites: Table = dataclasses.field(repr=False)
    positions: Table = dataclasses.field(repr=False)
    expert_flips: Table = dataclasses.field(repr=False)
    flips_by_margin: Table = dataclasses.field(repr=False)
    saturated_site: str | None = None
    saturation: Table | None = dataclasses.field(default=None, repr=False)

    def _shown(self) -> tuple[list[list[str]], list[Table]]:
        figures, tables = super()._shown()
        return figures, [self.saturation[:_WORST_SHOWN], *tables] if self.saturation else tables

    def plot(self) -> "Figure":
        figure, axes = panels(1 if self.flipped is None else 2, 2)
        self._plot_errors(axes[0])
        self._plot_positions(axes[1])
        if self.flipped is not None:
            axes[2].bar(self.layers.layer, 100 * self.layers.flipped, color="C3")
            axes[2].locator_params(axis="x", integer=True)
            axes[2].set(title="Expert flips", xlabel="layer", ylabel="tokens with a flip, %")
            axes[3].plot(self.flips_by_margin.margin, 100 * self.flips_by_margin.flipped, "C3o-")
            axes[3].set(
                title="Flips by margin",
                xlabel="reference's lead of the last expert chosen over the next",
                ylabel="tokens with a flip, %",
                ylim=(0, None),
            )
        return figure

    def _plot_errors(self, panel: "Axes") -> None:
        layers, inner = self.layers, self.sites[np.char.startswith(self.sites.site, "layers.")]
        _, indices, kinds = np.array([site.split(".", 2) for site in inner.site]).T
        lines = [layers.accumulated, layers.added]
        panel.plot(layers.layer, layers.accumulated, "k.-", label="accumulated")
        panel.plot(layers.layer, layers.added, ".-", color="gray", label="added by the layer")
        others = sorted(set(filter(is_inner, kinds)))
        colors = {"mixer": "C0", "routing": "C3", "ffn": "C1"}
        colors |= {kind: f"C{'245689'[n % 6]}" for n, kind in enumerate(others)}
        for kind, color in colors.items():
            if (here := kinds == kind).any():
                lines.append(inner.added[here])
                style = {"color": color, "marker": ".", "linewidth": 0.7, "label": f"at {kind}"}
                panel.plot(indices[here].astype(int), lines[-1], **style)  # type: ignore[arg-type]
        logarithmic(panel, *lines)
        panel.locator_params(axis="x", integer=True)
        panel.set(title="Error by layer", xlabel="layer", ylabel="relative error")
        panel.legend(fontsize="small", ncols=3, loc="upper center", bbox_to_anchor=(0.5, -0.18))

    def _plot_positions(self, panel: "Axes") -> None:
        for agrees, style, label in (True, "C0.", "same top token"), (False, "C3x", "changed"):
            chosen = self.positions[self.positions.agrees == agrees]
            panel.plot(chosen.position, chosen.kl, style, markersize=4, label=label)
        logarithmic(panel, self.positions.kl)
        title = f"KL {self.kl:.3g}, top-1 agreement {self.top1_agreement:.1%}"
        panel.set(title=title, xlabel="position", ylabel="KL, nats")
        panel.legend(fontsize="small", ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.18))


@experiment
def compare(
    reference: Decoder,
    model: Decoder,
    tokens: Int[ArrayLike, "B T"],
    *,
    mask: Bool[ArrayLike, "B T"] | None = None,
    decode: bool = False,
    names: Globs = "*",
) -> Comparison:
    """Runs two forms of one architecture side by side. It costs about four forward passes.

    Args:
        decode: feeds both models one token at a time through their caches, as generation does.
            `Precision.state` has no effect without it.
        names: globs for inner sites to list too. Those that `model` rounds are always listed.
    """
    batch = batch_of("compare", tokens, mask, reference=reference, model=model)
    if (expected := _architecture(reference)) != (found := _architecture(model)):
        what = next(name for name in expected if expected[name] != found[name])
        raise ValueError(
            f"compare: reference and model differ in {what}: {expected[what]} against "
            f"{found[what]}. Pass two forms of one architecture."
        )
    known = site_names(model)
    asked = set(matching("compare", known, names, site_matches))
    listed = {n for n in known if not is_inner(n) or n in asked or model.precision.format_at(n)}
    saturation = Saturation(model, batch)
    opened = frozenset(listed | saturation.formats.keys())
    exact, changed = (Walk(m, batch, m.dtype, bool(decode), opened) for m in (reference, model))
    sites: list[tuple[str, float, float]] = []

    def error(expected: Any, value: Any) -> float:
        return float(batch.of_real(relative_error(expected, value)).mean(dtype=float))

    def add(site: str, truth: Any, forced: Any, free: Any) -> None:
        saturation.add(site, truth)
        if site in listed:
            sites.append((site, error(truth, forced), error(truth, free)))

    wanted, stream = exact.start(exact.embed()), changed.start(changed.embed())
    fed_start, layers, flips, shares = changed.start(wanted.x), [], Flips(batch), {}
    add("embed", wanted.x, stream.x, stream.x)
    for site, value in wanted.sites.items():
        add(site, value, fed_start.sites[site], stream.sites[site])
    for index in progress(range(len(model.layers)), "Comparing", "layers"):
        fed, prefix = wanted._replace(extras=fed_start.extras), f"layers.{index}."
        truth, free = exact.layer(index, wanted), changed.layer(index, stream)
        given = {kind: value for kind, value in truth.sites.items() if prefix + kind in listed}
        whole, forced = changed.layer(index, fed), changed.layer(index, fed, given)
        for kind, value in truth.sites.items():
            add(prefix + kind, value, forced.sites[kind], free.sites[kind])
        added = error(truth.stream.x, whole.stream.x)
        layers.append({"layer": index, "added": added, "accumulated": sites[-1][2]})
        if truth.merits is not None:
            shares[index] = flips.add(index, truth, free)
        wanted, stream = truth.stream, free.stream
    if shares:
        layers = [row | {"flipped": shares.get(n, 0.0)} for n, row in enumerate(layers)]

    given_to_head = exact.head_input(wanted.x) if "head.input" in listed else None
    if given_to_head is not None:
        add("head.input", given_to_head, changed.head_input(wanted.x), changed.head_input(stream.x))
    positions, at_logits = _at_logits(exact, changed, wanted.x, stream.x, given_to_head, saturation)
    in_order, added_errors, accumulated = zip(*sites, ("logits", *at_logits), strict=True)
    saturated = saturation.table()
    by_site = Table(site=in_order, added=added_errors, accumulated=accumulated)
    faulty = by_site[by_site.added != 0]  # NaN is a fault too
    scored = positions[1:][np.diff(positions.row) == 0]  # a row's first token is not predicted
    before, after = (_perplexity(x) for x in (scored.reference_log_prob, scored.log_prob))
    return Comparison(
        kl=float(positions.kl.mean()),
        top1_agreement=float(positions.agrees.mean()),
        reference_perplexity=before,
        perplexity=after,
        perplexity_change=after - before,
        first_site=faulty[0].site if faulty else None,
        worst_site=faulty[faulty.added.argmax()].site if faulty else None,
        flipped=float(np.mean(list(shares.values()))) if shares else None,
        layers=Table.of_rows(layers),
        sites=by_site,
        positions=positions,
        expert_flips=flips.table(),
        flips_by_margin=flips.by_margin(),
        saturated_site=saturated[0].site if saturated else None,
        saturation=saturated,
    )


def _architecture(model: Decoder) -> dict[str, Any]:
    routed = {
        n: layer.ffn for n, layer in enumerate(model.layers) if "routing" in layer_sites(layer)
    }
    return {
        "vocabulary": model.vocabulary,
        "hidden size": model.norm.weight.get_value().shape[0],
        "layers": len(model.layers),
        "mixers": [_mixer(layer.mixer) for layer in model.layers],
        "experts (count, k) by layer": {n: (ffn.experts.count, ffn.k) for n, ffn in routed.items()},
    }


def _mixer(mixer: Any) -> str:
    traits = type(mixer).__name__, getattr(mixer, "kind", ""), getattr(mixer, "projects", "")
    return " ".join(filter(None, traits))


def _at_logits(
    exact: Walk,
    changed: Walk,
    wanted: Hidden,
    x: Hidden,
    head_input: Hidden | None,
    saturation: Saturation,
) -> tuple[Table, tuple[float, float]]:
    """The table of positions, and the logits' added and accumulated errors."""
    batch = exact.batch
    targets = exact.in_pieces(np.roll(batch.tokens, -1, axis=1)[batch.real])
    pieces = exact.logits(wanted), changed.logits(wanted, head_input), changed.logits(x)
    results = []
    for piece, truth, fed, free in zip(progress(targets, "Logits", "pieces"), *pieces, strict=True):
        saturation.add_real("logits", truth)
        errors = relative_error(truth, fed), relative_error(truth, free)
        predictions = *prediction(truth, piece), *prediction(free, piece)
        results.append(jax.device_get((*errors, kl_divergence(truth, free), *predictions)))
    added, accumulated, kl, reference_top1, reference_next, top1, model_next = (
        np.concatenate(column) for column in zip(*results, strict=True)
    )
    is_first = np.diff(batch.rows, prepend=-1) != 0
    positions = Table(
        row=batch.rows,
        position=batch.positions,
        kl=kl.astype(float),
        agrees=(top1 == reference_top1) & (top1 >= 0),
        reference_top1=reference_top1,
        top1=top1,
        reference_log_prob=np.where(is_first, 0, np.roll(reference_next, 1)).astype(float),
        log_prob=np.where(is_first, 0, np.roll(model_next, 1)).astype(float),
    )
    return positions, (float(added.mean(dtype=float)), float(accumulated.mean(dtype=float)))


def _perplexity(log_probs: np.ndarray) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(-log_probs.mean())) if log_probs.size else float("nan")
