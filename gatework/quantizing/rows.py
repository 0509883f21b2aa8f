"""Calibration tokens, checked and cut into rows of one length."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Int, Int32

from gatework.layers import Decoder
from gatework.ops import checks
from gatework.quantizing.sampling import sampled_rows

type Calibration = Literal["self"] | Iterable[Sequence[int]] | Int[ArrayLike, "B T"]

_SAMPLED_TOKENS = 16384
_LONGEST_ROW = 512


class Rows(NamedTuple):
    tokens: Int32[np.ndarray, "rows length"]
    counts: Int32[np.ndarray, " rows"]  # of real tokens, which come first


def rows_of(op: str, model: Decoder, calibration: Calibration, size: int | None, seed: int) -> Rows:
    """`size` is the number of tokens to sample for "self"."""
    seed = checks.count(op, "seed", seed, minimum=0)
    if isinstance(calibration, str) and calibration == "self":
        size = _SAMPLED_TOKENS if size is None else size
        size = checks.count(op, "calibration_tokens", size, minimum=2)
        return _cut(list(sampled_rows(model, size, seed)), model.context)
    if size is not None:
        raise ValueError(f"{op}: calibration_tokens is for calibration='self'; leave it out.")
    return _cut(_checked(op, model, calibration), model.context)


def _checked(op: str, model: Decoder, calibration: Any) -> list[np.ndarray]:
    wanted = "pass 'self', or rows of ids, as [tokenizer.encode(text) for text in texts]"
    if isinstance(calibration, str | Mapping) or not isinstance(calibration, Iterable):
        raise TypeError(f"{op}: calibration is a {type(calibration).__name__}; {wanted}.")
    rows = [np.asarray(row) for row in calibration]
    for number, row in enumerate(rows):
        if row.ndim != 1 or (row.size and row.dtype.kind not in "iu"):
            found = f"{row.dtype} of shape {row.shape}"
            raise TypeError(f"{op}: row {number} of calibration is {found}; {wanted}.")
    if not (rows := [row for row in rows if row.size]):
        raise ValueError(f"{op}: calibration has no tokens; {wanted}.")
    model.check_ids(op, "calibration", np.concatenate(rows))
    return rows


def _cut(rows: list[np.ndarray], context: int) -> Rows:
    """Rows stay under twice the mean length, so that uneven ones are not mostly padding."""
    lengths = [len(row) for row in rows]
    length = min(_LONGEST_ROW, context, max(lengths), 2 * sum(lengths) // len(rows))
    pieces = [row[start : start + length] for row in rows for start in range(0, len(row), length)]
    tokens = np.array([np.pad(piece, (0, length - len(piece))) for piece in pieces], np.int32)
    return Rows(tokens, np.array([len(piece) for piece in pieces], np.int32))
