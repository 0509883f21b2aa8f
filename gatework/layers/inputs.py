"""Checks of what a model is called with."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int32

from gatework.ops import checks
from gatework.ops.backends import BACKENDS, check_runnable

if TYPE_CHECKING:
    from gatework.layers.decoder import Decoder


def checked(
    model: "Decoder",
    op: str,
    tokens: Any,
    mask: Any,
    *,
    wait: bool = True,
    embedded: bool = False,
) -> tuple[Int32[Array, "B T"], Bool[Array, "B T"] | None]:
    """Tokens and mask as arrays, or an error that says what is wrong with them.

    Without `wait`, ids that are on a device are not read. With `embedded`, floats of three axes
    are taken as the embeddings of tokens.
    """
    unread = checks.is_traced(tokens) or (not wait and isinstance(tokens, jax.Array))
    checks.one_of(op, "model.backend", model.backend, BACKENDS)
    if jax.dtypes.canonicalize_dtype(model.dtype) != model.dtype:
        raise ValueError(f"{op}: run a float64 model inside `with jax.enable_x64(True):`.")
    if isinstance(tokens, Mapping):
        raise TypeError(
            f"{op}: tokens is a mapping, as a tokenizer gives. Pass its 'input_ids' as tokens, and "
            "its 'attention_mask' as mask=."
        )
    check_runnable(op, model.backend, (tokens, mask, model.norm))
    if not unread:
        tokens = _rectangular(op, "tokens", tokens)  # before a cast to int32 can wrap an id
        if tokens.dtype.kind == "U":
            raise TypeError(f"{op}: tokens is text; pass ids, as [tokenizer.encode(text)].")
        if tokens.dtype.kind == "O":
            raise TypeError(f"{op}: tokens must be rows of ids, as [tokenizer.encode(text)].")
    if embedded := embedded and np.ndim(tokens) == 3:
        ids = _embeddings(model, op, tokens)
    else:
        ids = checks.integers(op, "tokens", tokens)
    if ids.ndim != 2 + embedded or ids.size == 0:
        raise ValueError(f"{op}: tokens has shape {ids.shape}; expected [B, T], not empty.")
    if mask is not None:
        mask = mask if checks.is_traced(mask) else _rectangular(op, "mask", mask)
        mask = checks.booleans(op, "mask", mask)
        checks.shape(op, "mask", mask, ids.shape[:2], "the shape of tokens")
    if not checks.is_traced(mask):
        real: Any = slice(None) if mask is None else np.asarray(mask)
        longest = ids.shape[1] if mask is None else real.sum(axis=1).max()
        if not jax.export.is_symbolic_dim(longest) and longest > model.context:
            raise ValueError(past_context(model, f"{op}: a row of {longest} tokens"))
        if not (unread or embedded):
            check_ids(model, op, "tokens", np.asarray(tokens)[real])
    return ids, mask


def _embeddings(model: "Decoder", op: str, x: Any) -> Array:
    x, hidden = jnp.asarray(x), model.config.size("hidden_size")
    if not jnp.issubdtype(x.dtype, jnp.floating) or x.shape[2] != hidden:
        raise ValueError(
            f"{op}: tokens is {x.dtype} of shape {x.shape}; expected [B, T] ids, or float "
            f"embeddings [B, T, {hidden}]."
        )
    return x


def check_ids(model: "Decoder", op: str, name: str, ids: ArrayLike) -> None:
    meaning = f"an id from 0 to {model.vocabulary - 1}"
    checks.within(op, name, ids, lambda i: (i >= 0) & (i < model.vocabulary), meaning)


def past_context(model: "Decoder", what: str) -> str:
    return f"{what} is past the model's context of {model.context} (max_position_embeddings)."


def _rectangular(op: str, name: str, rows: Any) -> np.ndarray:
    try:
        return np.asarray(rows)
    except ValueError:
        raise ValueError(
            f"{op}: the rows of {name} differ in length. Pad them, with mask false on the padding."
        ) from None
