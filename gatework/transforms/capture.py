"""Reads and patches the values at a model's sites."""

import collections
import fnmatch
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from gatework.layers.calls import program
from gatework.layers.decoder import Decoder, require_model
from gatework.layers.mesh import for_caller
from gatework.layers.padding import Packing
from gatework.ops import Routing


def capture(
    model: Decoder,
    tokens: Int[ArrayLike, "B T"],
    names: str | Iterable[str],
    *,
    patch: Mapping[str, Callable[[Any], Any]] | None = None,
    mask: Bool[ArrayLike, "B T"] | None = None,
) -> tuple[Float[Array, "B T vocabulary"], dict[str, Any]]:
    """Gives the logits, and the value at each site that matches a glob in `names`.

    Args:
        patch: maps globs to functions that replace a site's value. What is captured at a patched
            site is the replacement.
    """
    require_model("capture", model)
    inputs = model.checked("capture", tokens, mask)
    globs = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f"capture: names={names!r} must be globs, such as '*.ffn', or [] for none.")
    patch = {} if patch is None else patch
    if not isinstance(patch, Mapping) or not all(map(callable, patch.values())):
        raise TypeError(
            "capture: patch must map globs to functions, such as {'embed': lambda x: 2 * x}."
        )
    patches = list(patch.items())
    if model.mesh is not None:
        outer = jax.sharding.get_abstract_mesh()
        patches = [(glob, functools.partial(_as_caller, outer, patch)) for glob, patch in patches]
    # A patch may close over arrays or be a new lambda at every call, so it is never cached.
    run = program(functools.partial(_capture, globs, patches)) if patches else _cached(globs)
    logits, values = run(model, *inputs)
    return logits, dict(values)


@functools.lru_cache(maxsize=32)
def _cached(globs: tuple[str, ...]) -> Callable[..., Any]:
    return program(functools.partial(_capture, globs, ()))


def _as_caller(mesh: AbstractMesh, patch: Callable[[Any], Any], value: Any) -> Any:
    """A patch may close over the caller's arrays, so it runs under the caller's mesh."""
    with jax.sharding.use_abstract_mesh(mesh):
        value = patch(for_caller(value))
    return for_caller(value)


def _capture(
    globs: tuple[str, ...], patches: Any, model: Decoder, tokens: Array, mask: Array | None
) -> tuple[Array, Mapping[str, Any]]:
    packing, sites = Packing.of(mask), []
    values: dict[str, Any] = collections.OrderedDict()  # jit would sort a plain dict

    def tap(name: str, value: Any) -> Any:
        sites.append(name)
        value = packing.unpack(value)
        for glob, function in patches:
            if fnmatch.fnmatchcase(name, glob):
                value = _like(name, value, function(value))
        if any(fnmatch.fnmatchcase(name, glob) for glob in globs):
            values[name] = value
        return packing.pack(value)

    logits = model.logits(model.advance(packing.pack(tokens), packing.counts, tap=tap)[0], tap)
    for glob in *globs, *(glob for glob, _ in patches):
        if not fnmatch.filter(sites, glob):
            raise ValueError(f"capture: {glob!r} matches no site. They are {', '.join(sites)}.")
    return packing.unpack(logits), values


def _like(name: str, old: Array | Routing, new: Any) -> Any:
    if new is None:
        raise TypeError(f"capture: the patch of {name} gave None; return the new value.")
    if isinstance(old, Routing):
        if not isinstance(new, tuple) or len(new) != 2:
            raise TypeError(f"capture: the patch of {name} must give (indices, weights).")
        return Routing(*(_like(name, *pair) for pair in zip(old, new, strict=True)))
    if jnp.shape(new) != old.shape:
        raise ValueError(f"capture: the patch of {name} gave {jnp.shape(new)}, not {old.shape}.")
    return jnp.asarray(new, old.dtype)
