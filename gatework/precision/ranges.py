"""How large the values at each site are, and which channels stand out."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import ArrayLike, Bool, Int

from gatework.formats import Precision, Scaled
from gatework.formats.policy import site_matches
from gatework.formats.vocabulary import FormatLike
from gatework.layers import Decoder, sites
from gatework.ops import checks
from gatework.precision.limits import floats_of, joined, losses
from gatework.precision.reports import Report, Table, logarithmic, panels
from gatework.precision.round_weights import Globs, matching
from gatework.precision.sensitivity import plot_by_layer
from gatework.tables import progress
from gatework.transforms.walk import Walk, batch_of, experiment

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BY_HEAD = ".queries", ".keys", ".values", ".heads"
_OUTLIER_COLUMNS = {"site": str, "channel": int, "largest": float, "ratio": float}


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Ranges(Report):
    """A channel is a place on a site's last axis, or for heads a place in all of them end to end.

    Its peak is its largest magnitude over the tokens.

    Attributes:
        largest: the greatest magnitude anywhere, which is at `largest_site`.
        sites: site, least, greatest, largest, the channel of that, the `typical` (median) peak of
            a channel, and the count of outliers. With a format also the shares of values that it
            would have `saturated`, and `flushed` to zero; they are NaN where that is not known.
        outliers: site, channel, largest, and its ratio to the typical peak. The worst come first.
    """

    largest: float
    largest_site: str
    sites: Table
    outliers: Table = dataclasses.field(repr=False)

    def calibrated(self, format: Scaled, names: Globs | None = None) -> dict[str, Scaled]:
        """For `Precision.sites`: the format with each site's own bounds, and so a fixed scale.

        Args:
            format: a `Scaled` with block="tensor".
            names: globs that choose among the measured sites. By default, all of them.
        """
        if not isinstance(format, Scaled) or format.block != "tensor":
            raise ValueError(
                f"calibrated: format={format!r} must be such as Scaled('int8', 'tensor'). No other "
                "has a fixed scale."
            )
        bounds = {row.site: (row.least, row.greatest) for row in self.sites}
        known = list(bounds)
        chosen = known if names is None else matching("calibrated", known, names, site_matches)
        if broken := [site for site in chosen if not np.isfinite(bounds[site]).all()]:
            raise ValueError(f"calibrated: {broken[0]} held NaN or infinity, so it has no bounds.")
        return {site: dataclasses.replace(format, bounds=bounds[site]) for site in chosen}

    def plot(self) -> "Figure":
        table = self.sites
        with np.errstate(divide="ignore", invalid="ignore"):
            columns = {
                "largest magnitude": table.largest,
                "largest / typical channel": table.largest / table.typical,
            }
        shares = (name for name in ("saturated", "flushed") if name in table.columns)
        columns |= {f"{name}, %": 100 * table[name] for name in shares}
        figure, axes = panels(len(columns) // 2, 2)
        for panel, (label, values) in zip(axes, columns.items(), strict=True):
            plot_by_layer(panel, table.site, values)
            logarithmic(panel, values)
            panel.set_ylabel(label)
            panel.get_legend().remove()  # type: ignore[union-attr]
        lines = axes[0].get_legend_handles_labels()
        figure.legend(*lines, loc="outside lower center", ncols=5, fontsize="small")
        return figure


@experiment
def ranges(
    model: Decoder,
    tokens: Int[ArrayLike, "B T"],
    format: FormatLike | Mapping[str, FormatLike | None] | None = None,
    *,
    names: Globs = ("*", "*.input"),
    mask: Bool[ArrayLike, "B T"] | None = None,
    outlier_ratio: float = 6.0,
) -> Ranges:
    """Measures the values at each site, as `capture` gives them, in one pass a layer at a time.

    Args:
        format: the one whose losses to count, or a mapping as in `Precision.sites`. It is not
            applied, so each site is judged on the model's own values.
        names: globs that choose the sites.
        outlier_ratio: a channel is an outlier if its peak is this many times the typical one.
    """
    op = "ranges"
    batch = batch_of(op, tokens, mask, model=model)
    checks.within(op, "outlier_ratio", outlier_ratio, lambda x: x > 1, "above 1")
    chosen = matching(op, sites.site_names(model), names, site_matches)
    for glob in format if isinstance(format, Mapping) else ():
        matching(op, chosen, glob, site_matches, argument="format")
    by_glob = format if isinstance(format, Mapping) else dict.fromkeys(chosen, format)
    policy = Precision(sites=by_glob)

    rows, outliers = [], []
    for site, pieces in _values(Walk(model, batch, model.dtype, opened=frozenset(chosen))):
        if site not in chosen:
            continue
        lows, highs, shares = _measured(site, pieces, policy.format_at(site))
        peaks = np.maximum(-lows, highs)
        typical = float(np.median(peaks))
        standing_out = np.flatnonzero((peaks > outlier_ratio * typical) & (typical > 0))
        outliers += [(site, n, peaks[n], peaks[n] / typical) for n in standing_out]
        row = {"site": site, "least": lows.min(), "greatest": highs.max(), "largest": peaks.max()}
        row |= {"channel": peaks.argmax(), "typical": typical, "outliers": len(standing_out)}
        rows.append(row if format is None else row | shares)
    table = Table.of_rows(rows)
    outliers.sort(key=lambda row: -row[3])
    kinds = enumerate(_OUTLIER_COLUMNS.items())
    columns: Any = {name: np.array([row[n] for row in outliers], kind) for n, (name, kind) in kinds}
    top = table[table.largest.argmax()]
    return Ranges(top.largest, top.site, table, Table(**columns))


def _values(walk: Walk) -> Iterator[tuple[str, Iterable[Any]]]:
    """Each site, with its values at the real tokens. Logits come in pieces, and only if read."""
    real, stream = walk.batch.of_real, walk.start(walk.embed())
    yield from ((site, [real(x)]) for site, x in ({"embed": stream.x} | stream.sites).items())
    for index in progress(range(len(walk.model.layers)), "Measuring", "layers"):
        step = walk.layer(index, stream)
        yield from ((f"layers.{index}.{k}", [real(floats_of(x))]) for k, x in step.sites.items())
        stream = step.stream
    if "head.input" in walk.opened:
        yield "head.input", [real(walk.head_input(stream.x))]
    yield "logits", walk.logits(stream.x)


def _measured(
    site: str, pieces: Iterable[Any], format: FormatLike | None
) -> tuple[np.ndarray, np.ndarray, dict[str, float]]:
    """Each channel's least and greatest value, and the shares that the format would lose."""
    lows, highs, parts, sizes = [], [], [], []
    for piece in map(np.asarray, pieces):
        width = piece[0].size if site.endswith(_BY_HEAD) else piece.shape[-1]
        channels = piece.reshape(-1, width).astype(np.promote_types(piece.dtype, np.float32))
        lows.append(channels.min(axis=0))
        highs.append(channels.max(axis=0))
        sizes.append(piece.size)
        parts += [] if format is None else [losses(site, piece, format)]
    saturated, flushed = joined(parts, sizes)[:2] if parts else (np.nan, np.nan)
    low, high = np.min(lows, axis=0).astype(float), np.max(highs, axis=0).astype(float)
    return low, high, {"saturated": saturated, "flushed": flushed}
