"""Reads and patches the values at a model's sites."""

from collections.abc import Iterable, Mapping
from typing import Any

from jaxtyping import Array, ArrayLike, Bool, Float

from gatework.layers import sites
from gatework.layers.calls import patched_program
from gatework.layers.decoder import Decoder, TokensLike, require_model
from gatework.layers.padding import Packing
from gatework.layers.patching import Patches, PatchLike, Tap, checked_patch


def capture(
    model: Decoder,
    tokens: TokensLike,
    names: str | Iterable[str],
    *,
    patch: PatchLike | None = None,
    mask: Bool[ArrayLike, "B T"] | None = None,
) -> tuple[Float[Array, "B T vocabulary"], dict[str, Any]]:
    """Gives the logits, and the value at each site that matches a glob in `names`.

    Args:
        names: a glob reaches an inner site only if it spells the last word, as "*.input" does.
        patch: maps globs to what replaces a site's value: a function of it, or an array. What is
            captured at a patched site is the replacement. A new array, alone or as an argument of
            a `jax.tree_util.Partial`, compiles nothing.
    """
    require_model("capture", model)
    inputs = model.checked("capture", tokens, mask, embedded=True)
    globs = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f"capture: names={names!r} must be globs, such as '*.ffn', or [] for none.")
    kept = frozenset(site for glob in globs for site in sites.matching("capture", model, glob))
    logits, values = _run(model, checked_patch("capture", model, patch), *inputs, kept=kept)
    return logits, dict(values)


def _capture(
    model: Decoder, patches: Patches | None, tokens: Array, mask: Array | None, kept: frozenset[str]
) -> tuple[Array, Mapping[str, Any]]:
    packing = Packing.of(mask)
    tap = Tap(patches, packing, kept)
    logits = model.logits(model.advance(packing.pack(tokens), packing.counts, tap=tap)[0], tap)
    return packing.unpack(logits), tap.values


_run = patched_program(_capture, static_argnames="kept")
