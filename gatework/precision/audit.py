"""Whether a row's logits depend on how it is run."""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Int, Int32

from gatework.layers import Cache, Decoder
from gatework.layers.calls import program
from gatework.layers.padding import Packing
from gatework.layers.patching import Tap
from gatework.layers.sites import outer, site_names
from gatework.layers.state import refusing_state
from gatework.ops import checks
from gatework.ops.explain import explain
from gatework.precision.distances import kl_divergence, relative_error
from gatework.precision.reports import Report, Table, logarithmic, panels
from gatework.tables import progress
from gatework.transforms.capture import capture
from gatework.transforms.replace import replace
from gatework.transforms.walk import batch_of, experiment

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Tokens = Int32[np.ndarray, "B T"]
type Sites = OrderedDict[str, Any]  # each [B, T, ...]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Audit(Report):
    """Each check sets one way of running against `model(row)` for each row alone.

    Attributes:
        identical: whether every check gave exactly the same logits.
        skipped: why a check could not be made.
        checks: check, identical, max_difference (of any logit), kl, top1_agreement, and
            first_site: the first whose error is above the tolerance.
        sites: site, and a column for each check that differs: the worst token's relative error.
    """

    identical: bool
    skipped: str | None
    checks: Table
    sites: Table = dataclasses.field(repr=False)

    def plot(self) -> "Figure":
        figure, (panel,) = panels(1, 1, figsize=(8, 4.5))
        lines = {name: errors for name, errors in self.sites.columns.items() if name != "site"}
        for name, errors in lines.items():
            panel.plot(errors, ".-", alpha=0.8, label=name)
        if same := self.checks.check[self.checks.identical].tolist():
            lines["same"] = np.zeros(len(self.sites))
            panel.plot(lines["same"], "k:", label=f"identical logits: {', '.join(same)}")
        logarithmic(panel, *lines.values())
        ticks = np.unique(np.linspace(0, len(self.sites) - 1, 16).round().astype(int))
        panel.set_xticks(ticks, self.sites.site[ticks], rotation=45, ha="right", fontsize="small")
        panel.set(title="Against each row alone", xlabel="site", ylabel="worst relative error")
        panel.legend(fontsize="small")
        return figure


@experiment
def audit(model: Decoder, tokens: Int[ArrayLike, "B T"], *, tolerance: float = 0.0) -> Audit:
    """Runs each row again, in a batch, padded, through a cache, decoded, and on another backend.

    The logits come from the model's own entry points. Where they differ, both ways run once more
    with every site recorded. All logits are held at once, so keep `tokens` short.

    Args:
        tolerance: the relative error that a site may have before it counts as having parted.
            Set it above the rounding noise to look past that for a larger cause.
    """
    ids = batch_of("audit", tokens, None, model=model).tokens
    jax.eval_shape(_without_state, model, ids[:1])
    checks.within("audit", "tolerance", tolerance, lambda x: x >= 0, "0 or more")
    other = replace(model, backend="auto" if model.backend == "xla" else "xla")
    ways: dict[str, Callable[[bool], Sites]] = {
        "repeat": functools.partial(_alone, model, ids),
        "batch": functools.partial(_in_a_batch, model, ids),
        "padding": functools.partial(_padded, model, ids),
        "prefill": functools.partial(_through_a_cache, model, ids, 1),
        "decode": functools.partial(_through_a_cache, model, ids, ids.shape[1]),
    }
    skipped = None
    if _backends(model, ids) == _backends(other, ids):
        skipped = "backend: every op runs on 'xla' here, so there is no other to compare"
    else:
        ways["backend"] = functools.partial(_alone, other, ids)

    alone = functools.cache(functools.partial(_alone, model, ids))
    expected, names = alone(False)["logits"], outer(site_names(model))
    rows, columns = [], {}
    for check in progress(ways, "Auditing", "checks"):
        logits, first_site = ways[check](False)["logits"], None
        if not (identical := np.array_equal(logits, expected)):
            # Recording can change how a program is fused, so the logits stay the real ones.
            wanted, found = (
                alone(True) | {"logits": expected},
                ways[check](True) | {"logits": logits},
            )
            columns[check] = [
                np.max(np.asarray(relative_error(wanted[n], found[n]))) for n in names
            ]
            parted = (n for n, x in zip(names, columns[check], strict=True) if not x <= tolerance)
            first_site = next(parted, None)
        rows.append(
            {
                "check": check,
                "identical": identical,
                "max_difference": float(np.abs(logits - expected).max()),
                "kl": float(kl_divergence(expected, logits).mean()),
                "top1_agreement": np.mean(logits.argmax(axis=-1) == expected.argmax(axis=-1)),
                "first_site": first_site,
            }
        )
    return Audit(not columns, skipped, Table.of_rows(rows), Table(site=names, **columns))


def _without_state(model: Decoder, tokens: Tokens) -> None:
    with refusing_state("audit", model):
        model(tokens)


def _backends(model: Decoder, tokens: Tokens) -> list[str]:
    return [call.backend for call in explain(model, tokens[:1])]


def _joined(parts: Iterable[Sites], axis: int) -> Sites:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays, axis), *parts)


def _whole(model: Decoder, tokens: Tokens, mask: np.ndarray | None, record: bool) -> Sites:
    if record:
        return jax.device_get(OrderedDict(capture(model, tokens, "*", mask=mask)[1]))
    return OrderedDict(logits=np.asarray(model(tokens, mask=mask)))


def _alone(model: Decoder, tokens: Tokens, record: bool) -> Sites:
    return _joined((_whole(model, row[None], None, record) for row in tokens), 0)


def _in_a_batch(model: Decoder, tokens: Tokens, record: bool) -> Sites:
    """One more row makes a batch of a single row too. Its ids are not the others'."""
    stranger = (tokens[-1:] + 1) % model.vocabulary
    sites = _whole(model, np.concatenate([stranger, tokens]), None, record)
    return jax.tree.map(lambda x: x[1:], sites)


def _padded(model: Decoder, tokens: Tokens, record: bool) -> Sites:
    before = (0, 0), (tokens.shape[1] // 2 + 1, 0)
    mask = np.pad(np.ones_like(tokens[:1], bool), before)
    rows = (_whole(model, row[None], mask, record) for row in np.pad(tokens, before))
    return jax.tree.map(lambda x: x[:, mask[0]], _joined(rows, 0))


def _through_a_cache(model: Decoder, tokens: Tokens, pieces: int, record: bool) -> Sites:
    def run(row: Tokens) -> Iterable[Sites]:
        cache = model.init_cache(1, row.shape[1])
        for piece in np.split(row, pieces, axis=1):
            if record:
                sites, cache = _recorded_extend(model, piece, cache)
            else:
                logits, cache = model.extend(piece, cache)
                sites = OrderedDict(logits=logits)
            yield jax.device_get(sites)

    return _joined((_joined(run(row[None]), 1) for row in tokens), 0)


@program
def _recorded_extend(model: Decoder, tokens: Array, cache: Cache) -> tuple[Sites, Cache]:
    tap = Tap(None, Packing(), outer(site_names(model)))
    x, cache = model.advance(tokens, None, cache, tap)
    model.logits(x, tap)
    return OrderedDict(tap.values), cache
