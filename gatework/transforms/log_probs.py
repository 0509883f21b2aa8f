"""The log probability of each token of a text."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from gatework.layers.calls import patched_program
from gatework.layers.decoder import Decoder, require_model
from gatework.layers.padding import Packing
from gatework.layers.patching import Patches, PatchLike, checked_patch, tap_for
from gatework.layers.state import refusing_state
from gatework.ops.backends import default_device

# Each slab reads the whole head, so an accelerator needs hundreds of tokens in one to stay busy.
_CPU_LOGITS, _ACCELERATOR_LOGITS = 2**24, 2**27


def log_probs(
    model: Decoder,
    tokens: Int[ArrayLike, "B T"],
    *,
    mask: Bool[ArrayLike, "B T"] | None = None,
    patch: PatchLike | None = None,
) -> Float[Array, "B T-1"]:
    """Entry t is the log probability of token t + 1, given the unmasked tokens before it.

    It is 0 where that token is masked, or is its row's first. All logits never exist at once,
    unless `patch`, which is as in `capture`, names "logits" or "head.input".
    """
    require_model("log_probs", model)
    inputs = model.checked("log_probs", tokens, mask)
    return _log_probs(model, checked_patch("log_probs", model, patch), *inputs)


@patched_program
def _log_probs(model: Decoder, patches: Patches | None, tokens: Array, mask: Array | None) -> Array:
    packing = Packing.of(mask)
    tokens, tap = packing.pack(tokens), tap_for(patches, packing)
    x = model.advance(tokens, packing.counts, tap=tap)[0]
    has_logits = tap is not None and (tap.wants("head.input") or tap.wants("logits"))
    x = jnp.roll(model.logits(x, tap) if has_logits else x, 1, axis=1)

    @jax.checkpoint
    def score(position: tuple[Array, Array]) -> Array:
        x, token = position
        own = jax.tree.map(lambda weight: weight, model)
        with refusing_state("log_probs", own):  # the head runs many times, in a loop
            return jax.nn.log_softmax(x if has_logits else own.logits(x)).at[token].get(mode="fill")

    places = jnp.arange(tokens.shape[1])
    scored = (places > 0) & (True if packing.counts is None else places < packing.counts[:, None])
    positions = x.reshape(tokens.size, -1), jnp.where(scored, tokens, 0).ravel()
    most = _CPU_LOGITS if default_device().platform == "cpu" else _ACCELERATOR_LOGITS
    at_once = min(1 << max(most // model.vocabulary, 2).bit_length() - 1, tokens.size)
    scores = lax.map(score, positions, batch_size=at_once).reshape(tokens.shape)
    return packing.unpack(jnp.where(scored, scores, 0))[:, 1:]
