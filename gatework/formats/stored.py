"""Rounded rows that take only the memory of their format, for a cache of keys and values."""

import dataclasses
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, DTypeLike, Float, PRNGKeyArray, UInt

from gatework.formats.bitwise import round_bits
from gatework.formats.elements import Floats
from gatework.formats.protocol import Coded, Factors
from gatework.formats.rounding import by_rows, narrow, widen
from gatework.formats.vocabulary import FormatLike, number_format

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stored:
    """Every array has the rows' own leading axes, so `jax.tree.map` can move rows about.

    Codes of up to 4 bits share a byte: a row's first half is in the low bits.
    """

    codes: UInt[Array, "*rows words"]
    factors: Factors
    format: FormatLike = dataclasses.field(metadata=_STATIC)
    size: int = dataclasses.field(metadata=_STATIC)
    dtype: np.dtype = dataclasses.field(metadata=_STATIC)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.size

    def __len__(self) -> int:
        return len(self.codes)


type Rows = Float[Array, "*rows size"] | Stored


def can_store(format: FormatLike, dtype: DTypeLike) -> bool:
    """Whether the format has codes that are narrower than `dtype`, and a place for NaN."""
    target = number_format(format)
    if isinstance(target, Floats):
        bits = target.bits if target.format.has_nan else None
    else:
        bits = target.bits if isinstance(target, Coded) and (target.bits or 0) <= 8 else None
    return bits is not None and bits < jnp.finfo(dtype).bits <= 32


def store(
    x: Float[Array, "*rows size"], format: FormatLike, key: PRNGKeyArray | None = None
) -> Stored:
    """What `round_rows` gives, as codes."""
    return by_rows(_store, without_gradient(x), format, 1, key)


def values_of(rows: Rows) -> Float[Array, "*rows size"]:
    if not isinstance(rows, Stored):
        return rows
    target: Any = number_format(rows.format)
    codes = rows.codes.astype(jnp.int32)
    if target.bits <= 4:
        codes = jnp.concatenate([codes & 15, codes >> 4], axis=-1)[..., : rows.size]
    if isinstance(target, Floats):
        return target.value(codes).astype(rows.dtype)

    def repeated(x: Array) -> Array:
        return x if x.shape[-1] == 1 else x.repeat(target.group, axis=-1)[..., : rows.size]

    factors = tuple(repeated(x.astype(jnp.float32)) for x in rows.factors)
    return narrow(target.decoded(codes, factors, rows.dtype), rows.dtype)


def _store(x: Array, format: FormatLike, key: PRNGKeyArray | None) -> Stored:
    target: Any = number_format(format)
    if isinstance(target, Floats):
        codes, factors = target.code(round_bits(x, key, target.format)), ()
    else:
        codes, factors = target.encoded(widen(x), key, x.dtype)
    codes = jnp.clip(codes, 0, 2**target.bits - 1)  # a NaN's code must not spill into the next
    if target.bits <= 4:
        even = jnp.pad(codes, [(0, 0)] * (x.ndim - 1) + [(0, x.shape[-1] % 2)])
        low, high = jnp.split(even, 2, axis=-1)
        codes = low | high << 4
    codes = codes.astype(jnp.uint8 if target.bits <= 8 else jnp.uint16)
    return Stored(codes, factors, format, x.shape[-1], x.dtype)


@jax.custom_jvp
def without_gradient(x: Array) -> Array:
    return x


@without_gradient.defjvp
def _refuse_gradient(*_: object) -> NoReturn:
    raise ValueError(
        "No gradient passes through a narrow cache. Leave out init_cache's narrow=True."
    )
