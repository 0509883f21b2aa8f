"""Patches: a user's replacements for the values at sites, as an argument of a compiled program.

    patches = checked_patch("generate", model, patch)  # once, outside jit

    @jax.jit
    def step(model, patches, tokens, cache):
        tap = tap_for(patches)
        x, cache = model.advance(tokens, None, cache, tap)
        return model.logits(x, tap), cache

Sites have the axes [B, T, ...], so give `logits` [B, 1, hidden] for one token.

Both give None for no patch. A function that reads a list or an object gives a new structure at
every check, so keep jitted functions in a bounded cache, by `jax.tree.structure(patches)`.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Int32

from gatework.formats.fingerprints import Keyed
from gatework.layers import sites
from gatework.layers.mesh import for_caller
from gatework.layers.padding import Packing
from gatework.ops import Routing

if TYPE_CHECKING:
    from gatework.layers.decoder import Decoder

type PatchLike = Mapping[str, Callable[[Any], Any] | ArrayLike | Routing]

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Patch:
    """With `chosen`, only that one of `sites` is patched. So another layer needs no new program."""

    function: Keyed | None
    arguments: Any  # the function's (args, keywords), or with no function the new value
    chosen: Int32[ArrayLike, ""] | None
    sites: tuple[str, ...] = dataclasses.field(metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Patches:
    entries: tuple[Patch, ...]
    op: str = dataclasses.field(metadata=_STATIC)
    callers_mesh: AbstractMesh | None = dataclasses.field(metadata=_STATIC)

    @functools.cached_property
    def sites(self) -> set[str]:
        return {site for patch in self.entries for site in patch.sites}


def checked_patch(op: str, model: "Decoder", patch: PatchLike | None) -> Patches | None:
    """A pytree whose leaves are the patch's arrays and numbers. The rest is its structure."""
    if patch is None:
        return None
    if not isinstance(patch, Mapping) or not all(
        isinstance(glob, str) and (callable(new) or _is_value(new)) for glob, new in patch.items()
    ):
        raise TypeError(
            f"{op}: patch must map globs to functions or arrays, such as "
            "{'embed': lambda x: 2 * x}."
        )
    entries = tuple(_entry(op, model, glob, new) for glob, new in patch.items())
    mesh = None if model.mesh is None else jax.sharding.get_abstract_mesh()
    return Patches(entries, op, mesh) if entries else None


def _is_value(new: object) -> bool:
    parts = new if isinstance(new, tuple) and len(new) == 2 else [new]
    return all(isinstance(part, jax.Array | np.ndarray | np.number) for part in parts)


def _is_traced(leaf: object) -> bool:
    numeric = jax.Array, np.ndarray, np.number, int, float
    return isinstance(leaf, numeric) and not isinstance(leaf, bool)


def _entry(op: str, model: "Decoder", glob: str, new: Any) -> Patch:
    matched = sites.matching(op, model, glob)
    if isinstance(new, Partial):
        leaves = new.args, new.keywords
        arguments = jax.tree.map(lambda x: x if _is_traced(x) else Keyed.of(x), leaves)
        # Partial hides a functools.partial behind a wrapper of its own.
        function = Keyed.of(getattr(new.func, "fun", new.func))
    elif callable(new):
        return Patch(Keyed.of(new), ((), {}), None, matched)
    else:
        function, arguments = None, new
    if len(matched) > 1 or (function and not function.reusable):
        return Patch(function, arguments, None, matched)
    alike = sites.alike(model, matched[0])
    chosen = np.int32(alike.index(matched[0])) if len(alike) > 1 else None
    return Patch(function, arguments, chosen, alike)


@dataclasses.dataclass(frozen=True, eq=False)
class Tap:
    """For one trace: patches sites, and keeps the values of those in `kept`.

    A patch sees each token where the caller put it, which `packing` tells.
    """

    patches: Patches | None
    packing: Packing
    kept: Collection[str] = ()
    # In the order of the pass, which jit would not keep for a plain dict.
    values: dict[str, Any] = dataclasses.field(default_factory=collections.OrderedDict)

    def wants(self, site: str) -> bool:
        return site in self.kept or (self.patches is not None and site in self.patches.sites)

    def __call__(self, site: str, value: Any, token_axes: tuple[int, ...]) -> Any:
        value = self.packing.unpack(value, token_axes)
        if self.patches:
            for patch in self.patches.entries:
                value = _patched(self.patches, patch, site, value) if site in patch.sites else value
        if site in self.kept:
            self.values[site] = value
        return self.packing.pack(value, token_axes)


def tap_for(patches: Patches | None, packing: Packing | None = None) -> Tap | None:
    """Inside a trace: what `Decoder.advance` and `Decoder.logits` take."""
    return None if patches is None else Tap(patches, packing or Packing())


def _patched(patches: Patches, patch: Patch, site: str, old: Any) -> Any:
    name = site if patch.chosen is None else sites.in_any_layer(site)
    what = f"{patches.op}: the patch of {name}"
    here = None if patch.chosen is None else patch.chosen == patch.sites.index(site)
    if patch.function is None:
        new = _like(what, old, patch.arguments, broadcast=True)
        return new if here is None else jax.tree.map(functools.partial(jnp.where, here), new, old)
    function = functools.partial(_call, patches.callers_mesh, patch.function.value, patch.arguments)

    def replaced(old: Any) -> Any:
        return _like(what, old, function(old))

    return replaced(old) if here is None else lax.cond(here, replaced, lambda old: old, old)


def _call(mesh: AbstractMesh | None, function: Any, arguments: Any, value: Any) -> Any:
    args, keywords = jax.tree.map(
        lambda x: x.value if isinstance(x, Keyed) else x,
        arguments,
        is_leaf=lambda x: isinstance(x, Keyed),
    )
    if mesh is None:
        return function(*args, value, **keywords)
    # A patch may close over the caller's arrays, so it runs under the caller's mesh.
    with jax.sharding.use_abstract_mesh(mesh):
        args, value, keywords = for_caller((args, value, keywords))
        value = function(*args, value, **keywords)
    return for_caller(value)


def _like(what: str, old: Array | Routing, new: Any, broadcast: bool = False) -> Any:
    if new is None:
        raise TypeError(f"{what} gave None; return the new value.")
    if isinstance(old, Routing):
        if not isinstance(new, tuple) or len(new) != 2:
            raise TypeError(f"{what} must give (indices, weights).")
        return Routing(*(_like(what, a, b, broadcast) for a, b in zip(old, new, strict=True)))
    if isinstance(new, tuple):
        raise TypeError(f"{what} must give one array.")
    shape = jnp.shape(new)
    sizes = zip(shape[::-1], old.shape[::-1], strict=False)
    fits = len(shape) <= old.ndim and all(size in (1, wanted) for size, wanted in sizes)
    if shape != old.shape and not (broadcast and fits):
        raise ValueError(f"{what} gave {shape}, not {old.shape}.")
    return jnp.broadcast_to(jnp.asarray(new, old.dtype), old.shape)
