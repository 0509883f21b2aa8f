"""The perplexity of a text that may be longer than the model's context."""

import numpy as np
from jaxtyping import ArrayLike, Int

from gatework.layers.decoder import Decoder, require_model
from gatework.ops import checks
from gatework.transforms.log_probs import log_probs


def perplexity(
    model: Decoder,
    tokens: Int[ArrayLike, " T"] | Int[ArrayLike, "1 T"],
    *,
    window: int | None = None,
    stride: int | None = None,
) -> float:
    """Scores every token of one row once, but the first.

    All of the first window is scored, and then the last `stride` tokens of each later one. The
    last window ends with the row, and scores what is left. All share one compiled program.

    Args:
        window: the tokens that the model sees at once. By default, its context.
        stride: how far each window moves, below `window`. By default, half of it.
    """
    op = "perplexity"
    require_model(op, model)
    if checks.is_traced((model, tokens)):
        raise TypeError(f"{op} needs concrete values; under jit, use gw.log_probs.")
    row = np.asarray(tokens)
    if row.dtype.kind not in "iu" or row.size < 2 or row.shape[:-1] not in ((), (1,)):
        raise ValueError(
            f"{op}: tokens is {row.dtype} of shape {row.shape}; pass one row of two or more ids, "
            "as tokenizer.encode(text) gives."
        )
    row = row.ravel()
    model.check_ids(op, "tokens", row)
    window = model.context if window is None else checks.count(op, "window", window, minimum=2)
    if window > model.context:
        raise ValueError(model.past_context(f"{op}: window={window}"))
    stride = window // 2 if stride is None else checks.count(op, "stride", stride, minimum=1)
    if stride >= window:
        raise ValueError(
            f"{op}: stride={stride} must be below window={window}, since nothing predicts a "
            f"window's first token. The least overlap is stride={window - 1}."
        )
    total, done = 0.0, 1
    for end in *range(window, len(row), stride), len(row):
        scores = np.asarray(log_probs(model, row[None, max(end - window, 0) : end]))
        total, done = total + scores[0, done - end :].sum(dtype=float), end
    with np.errstate(over="ignore"):
        return float(np.exp(-total / (len(row) - 1)))
