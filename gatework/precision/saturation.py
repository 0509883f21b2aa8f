"""Where a model's formats cannot reach its reference's values."""

import collections
from typing import Any

import numpy as np

from gatework.formats.vocabulary import FormatLike
from gatework.layers import Decoder
from gatework.layers.attention import Attention
from gatework.layers.sites import site_names
from gatework.precision.limits import Losses, floats_of, joined, losses
from gatework.precision.reports import Table
from gatework.transforms.walk import Batch


class Saturation:
    """Collects each site's values in turn."""

    def __init__(self, model: Decoder, batch: Batch) -> None:
        formats = {site: _format_at(model, site) for site in site_names(model)}
        self.formats = {site: format for site, format in formats.items() if format is not None}
        self.batch = batch
        self.parts: dict[str, list[tuple[Losses, int]]] = collections.defaultdict(list)

    def add(self, site: str, value: Any) -> None:
        if site in self.formats:
            self.add_real(site, self.batch.of_real(floats_of(value)))

    def add_real(self, site: str, values: Any) -> None:
        if site in self.formats:
            self.parts[site].append((losses(site, values, self.formats[site]), values.size))

    def table(self) -> Table:
        """The greatest cut comes first."""
        found = {site: joined(*zip(*parts, strict=True)) for site, parts in self.parts.items()}
        sites = [site for site, lost in found.items() if lost.saturated > 0]
        sites.sort(key=lambda site: found[site].becomes / found[site].largest)
        columns = "saturated", "largest", "becomes"
        values = {name: [getattr(found[site], name) for site in sites] for name in columns}
        return Table(site=np.array(sites, str), **values)


def _format_at(model: Decoder, site: str) -> FormatLike | None:
    """`kv_cache` and `state` act where those sites are."""
    policy = model.precision
    if (format := policy.format_at(site)) is not None:
        return format
    if site.endswith((".keys", ".values")):
        mixer = model.layers[int(site.split(".")[1])].mixer
        return policy.kv_cache if isinstance(mixer, Attention) else None
    return policy.state if site.endswith(".state") and policy.state != "float32" else None
