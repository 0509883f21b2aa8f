"""The lab's tap, which records sites and can force their values."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from gatework.formats.policy import is_inner


@dataclasses.dataclass(frozen=True, eq=False)
class Probe:
    """For one trace. It sees every outer site, and those in `inner`.

    Values have the axes [B, T, ...]: a pattern's queries come second, and a state has T = 1.

    Attributes:
        values: what replaces a site where `chosen` is true. So forcing needs no other program.
        sites: what was computed, before any replacement.
    """

    inner: Collection[str]
    values: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    chosen: Mapping[str, Bool[Array, ""]] = dataclasses.field(default_factory=dict)
    sites: dict[str, Any] = dataclasses.field(default_factory=dict)

    def wants(self, site: str) -> bool:
        return site in self.inner or not is_inner(site)

    def __call__(self, site: str, value: Any, token_axes: tuple[int, ...]) -> Any:
        def swapped(x: Array) -> Array:
            return x.swapaxes(1, 2) if 2 in token_axes else x

        # The barrier keeps what follows a site from changing how the site is compiled.
        value = lax.optimization_barrier(value)
        self.sites[site] = jax.tree.map(swapped, value) if token_axes else value[:, None]
        if site not in self.values:
            return value
        forced = jax.tree.map(swapped, self.values[site]) if token_axes else self.values[site][:, 0]
        return jax.tree.map(functools.partial(jnp.where, self.chosen[site]), forced, value)
