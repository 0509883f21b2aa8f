"""What proposes the next few tokens: a row's own text, or a second model."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int32

from gatework.formats import Precision
from gatework.generation.options import Settings
from gatework.layers import Cache, Decoder, caches
from gatework.layers.patching import Patches, Tap
from gatework.layers.sites import changes_states
from gatework.ops import checks

_USUAL_TOKENS, _MOST_TOKENS = 4, 15  # the attention kernel for decoding takes 16 queries
_LONGEST_MATCH = 8  # tokens


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Drafted:
    """A model and its draft, which the programs that start, prefill and move rows take as one.

    One cache holds the layers of both, with room to go back by `tokens`. So pages, the schedule
    and a `PromptCache` need not know of a draft.
    """

    model: Decoder
    draft: Decoder | None  # None looks in the row's own text
    tokens: int = dataclasses.field(metadata={"static": True})

    @property
    def members(self) -> tuple[Decoder, ...]:
        return (self.model,) if self.draft is None else (self.model, self.draft)

    @property
    def mesh(self) -> Mesh | None:
        return self.model.mesh

    @property
    def precision(self) -> Precision:
        return self.model.precision

    def parts(self, cache: Cache) -> list[Cache]:
        """Each member's own cache."""
        cut = len(self.model.layers)
        layers = (cache.layers[:cut], cache.layers[cut:])[: len(self.members)]
        return [dataclasses.replace(cache, layers=own) for own in layers]

    def init_cache(self, batch: int, max_length: int, *, narrow: bool) -> Cache:
        cache = joined([each.init_cache(batch, max_length, narrow=narrow) for each in self.members])
        return self.placed(caches.with_spare(cache, self.tokens))

    def placed(self, cache: Cache) -> Cache:
        pairs = zip(self.members, self.parts(cache), strict=True)
        return joined([member.placed(own) for member, own in pairs])

    def advance(
        self,
        tokens: Int32[Array, "B T"],
        counts: Int32[Array, " B"],
        cache: Cache,
        tap: Tap | None,
        packed: int | None,
    ) -> tuple[Float[Array, "B T hidden"], Cache]:
        """A patch is for the model alone."""
        parts = self.parts(cache)
        x, parts[0] = self.model.advance(tokens, counts, parts[0], tap, packed)
        if self.draft is not None:
            parts[1] = self.draft.advance(tokens, counts, parts[1], None, packed)[1]
        return x, joined(parts)


def joined(parts: list[Cache]) -> Cache:
    return dataclasses.replace(parts[0], layers=sum((part.layers for part in parts), ()))


def drafted_for(settings: Settings, patches: Patches | None) -> Drafted | None:
    op, model, draft = settings.op, settings.model, settings.given.get("draft")
    if draft is None:
        if "draft_tokens" in settings.given:
            raise ValueError(f"{op}: draft_tokens needs a draft. Pass draft='lookup' or a model.")
        return None
    tokens = checks.count(op, "draft_tokens", settings.given.get("draft_tokens", _USUAL_TOKENS), 1)
    if tokens > _MOST_TOKENS:
        raise ValueError(f"{op}: draft_tokens={tokens} must be at most {_MOST_TOKENS}.")
    if changes_states(model, patches.sites if patches else ()):
        raise ValueError(
            f"{op}: a draft would change the tokens, since the policy or the patch acts on delta "
            "states once for each step, and a step would take several tokens. Leave out draft."
        )
    if isinstance(draft, str) and draft == "lookup":
        return Drafted(model, None, tokens)
    _require_alike(op, model, draft)
    return Drafted(model, draft, tokens)


def _require_alike(op: str, model: Decoder, draft: Any) -> None:
    if not isinstance(draft, Decoder):
        what = repr(draft) if isinstance(draft, str) else f"a {type(draft).__name__}"
        raise TypeError(f"{op}: draft is {what}; pass 'lookup' or a model, as gw.load(...)[0] is.")
    if draft.vocabulary != model.vocabulary:
        raise ValueError(
            f"{op}: draft has a vocabulary of {draft.vocabulary}, and the model of "
            f"{model.vocabulary}. Pass a draft with the same tokens, or draft='lookup'."
        )
    for name in "mesh", "backend":
        if getattr(draft, name) != getattr(model, name):
            raise ValueError(
                f"{op}: draft has another {name} than the model. Pass "
                f"gw.replace(draft, {name}=model.{name})."
            )


def looked_up(
    text: Int32[Array, " capacity"], length: Int32[Array, ""], tokens: int
) -> tuple[Int32[Array, " tokens"], Int32[Array, ""]]:
    """What followed the longest earlier match of the row's end, and that match's length.

    Of equal matches the latest wins. What reaches the row's end goes on as a cycle.
    """
    places, capacity = jnp.arange(len(text)), len(text)
    matching, matched = places < length - 1, jnp.zeros_like(places)
    padded = jnp.pad(text, (_LONGEST_MATCH, 0), constant_values=-1)
    for back in range(_LONGEST_MATCH):
        earlier = padded[_LONGEST_MATCH - back :][:capacity]
        matching &= earlier == text.at[length - 1 - back].get(mode="clip")
        matched += matching
    longest, end = jnp.divmod((matched * capacity + places).max(), capacity)
    following = end + 1 + jnp.arange(tokens) % jnp.maximum(length - 1 - end, 1)
    return text.at[following].get(mode="clip"), longest
