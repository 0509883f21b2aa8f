"""Keeps what a model made of earlier prompts, so that a later one need not be prefilled again."""

import bisect
import collections
import dataclasses
import hashlib
import itertools
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from gatework.formats.sizes import bytes_of
from gatework.layers import caches
from gatework.layers.caches import Cache
from gatework.ops import checks

type Ids = Int[np.ndarray, " tokens"]

_ID = np.dtype(np.int32)
# A template often drops the last few tokens of a prompt, such as an opening of thought, once the
# turn is history. So a state that cannot go back is also kept this many tokens earlier.
_REWRITTEN_TOKENS = 8
_LEAST_WORTH_A_FORK = 16  # tokens
_MOST_TO_PREFILL_TWICE = 256  # tokens, which take about as long as one


class PromptCache:
    """Pass it to generation as `cache=`. A prompt then resumes from its longest stored prefix.

    One cache may serve several models, policies and patches, and keeps them apart.

    Args:
        max_bytes: the most that it holds on the devices. The least recently used entry goes first.
    """

    def __init__(self, max_bytes: int = 2**31) -> None:
        whole = isinstance(max_bytes, float) and max_bytes.is_integer()
        self.max_bytes = checks.count(
            "PromptCache", "max_bytes", int(max_bytes) if whole else max_bytes, minimum=1
        )
        # A key is its owner's number and then the ids, as bytes. A value is a cache of one row.
        self._entries: collections.OrderedDict[bytes, Cache] = collections.OrderedDict()
        self._keys: list[bytes] = []  # sorted, so a key's neighbours share the most with it
        self._uses: collections.Counter[int] = collections.Counter()  # of each array, by its id
        self._nbytes = 0
        self._owners: dict[int, tuple[Any, list[Any]]] = {}
        self._numbers = itertools.count()

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        held = f"{self.nbytes / 1e6:,.1f} of {self.max_bytes / 1e6:,.1f} MB"
        return f"PromptCache({len(self)} entries, {held})"

    def clear(self) -> None:
        for key in list(self._entries):
            self._drop(key)

    def _owner(self, structure: Any, leaves: Sequence[Any]) -> int:
        """The same number only for the same modules, settings, patch and very arrays."""
        marks = [weakref.ref(x) if isinstance(x, jax.Array) else _digest(x) for x in leaves]
        for number, (known, others) in list(self._owners.items()):
            if any(isinstance(mark, weakref.ref) and mark() is None for mark in others):
                del self._owners[number]
            elif known == structure and all(map(_same, marks, others)):
                return number
        self._owners[number := next(self._numbers)] = structure, marks
        return number

    def _nearest(self, key: bytes) -> tuple[int, bytes]:
        """The stored key that shares the most leading bytes with this one, and how many."""
        place = bisect.bisect(self._keys, key)
        neighbours = self._keys[max(place - 1, 0) : place + 1]
        return max(((_shared(key, other), other) for other in neighbours), default=(0, b""))

    def _prefixes(self, key: bytes) -> list[bytes]:
        """The stored keys that this one starts with, longest first."""
        found = []
        while place := bisect.bisect(self._keys, key):
            shared = _shared(key, before := self._keys[place - 1])
            if shared == len(before):
                found.append(before)
                shared -= _ID.itemsize
            key = key[:shared]
        return found

    def _hold(self, key: bytes, entry: Cache) -> None:
        if (old := self._entries.get(key)) is None:
            bisect.insort(self._keys, key)
        self._entries[key] = entry
        self._count(entry, 1)
        self._count(old, -1)

    def _drop(self, key: bytes) -> None:
        del self._keys[bisect.bisect_left(self._keys, key)]
        self._count(self._entries.pop(key), -1)

    def _count(self, entry: Cache | None, change: int) -> None:
        for array in jax.tree.leaves(entry):
            before = self._uses.pop(id(array), 0)
            if before + change:
                self._uses[id(array)] = before + change
            if not (before and before + change):  # its first use, or its last
                self._nbytes += change * array.nbytes


class Shelf:
    """The entries of one model, with one patch.

    Args:
        is_turn: the call has one prompt, so an entry that would delay its first token may wait.
    """

    def __init__(
        self, cache: PromptCache, structure: Any, leaves: Sequence[Any], is_turn: bool
    ) -> None:
        self._cache, self._number, self._is_turn = cache, cache._owner(structure, leaves), is_turn
        self.postponed: list[Ids] = []  # to prefill and store after the answer

    def longest(self, ids: Ids) -> tuple[int, Cache | None]:
        """How many of the ids need no prefill, and a cache of one row that holds just those."""
        cache, key = self._cache, self._key(ids)
        shared, found = cache._nearest(key)
        if _tokens(shared) > 0 and not caches.holds_all(cache._entries[found]):
            found = next(iter(cache._prefixes(key)), b"")
            shared = len(found)
        if (length := _tokens(shared)) <= 0:
            return 0, None
        cache._entries.move_to_end(found)
        lengths: Any = np.array([length], np.int32)
        return length, dataclasses.replace(cache._entries[found], lengths=lengths)

    def marks(self, ids: Ids, start: int, holds_all: bool, is_prompt: bool) -> list[int]:
        """After how many tokens a prefill from `start` should `store` its row."""
        places = {len(ids)}
        if is_prompt and not holds_all:
            early = len(ids) - _REWRITTEN_TOKENS
            if self._is_turn and start < early <= start + _MOST_TO_PREFILL_TWICE:
                self.postponed.append(ids[:early])
            else:
                places.add(early)
            # Where two prompts part, as after a system message, a third is likely to part too.
            fork = _tokens(self._cache._nearest(self._key(ids))[0])
            places |= {fork} if fork >= start + _LEAST_WORTH_A_FORK else set()
        return sorted(place for place in places if place > start)

    def store(self, ids: Ids, row: Cache) -> None:
        cache, key = self._cache, self._key(ids)
        if (size := bytes_of(row)) > cache.max_bytes:
            warnings.warn(
                f"PromptCache: an entry needs {size} bytes, and max_bytes={cache.max_bytes} has no "
                "room for it.",
                stacklevel=2,
            )
            return
        for prefix in cache._prefixes(key):
            if caches.holds_all(row):
                cache._drop(prefix)  # this row can be cut back to it
            else:
                cache._hold(prefix, caches.sharing(cache._entries[prefix], row))
        cache._hold(key, row)
        cache._entries.move_to_end(key)
        while cache.nbytes > cache.max_bytes:
            cache._drop(next(iter(cache._entries)))

    def _key(self, ids: Ids) -> bytes:
        return np.concatenate([[self._number], ids]).astype(_ID).tobytes()


def _tokens(key_bytes: int) -> int:
    return key_bytes // _ID.itemsize - 1


def _shared(first: bytes, second: bytes) -> int:
    """The leading bytes that are alike, in whole ids."""
    count = min(len(first), len(second)) // _ID.itemsize
    differs = np.frombuffer(first, _ID, count) != np.frombuffer(second, _ID, count)
    return (int(differs.argmax()) if differs.any() else count) * _ID.itemsize


def _digest(value: Any) -> object:
    """A number or a NumPy array can change in place, so it is known by its value."""
    array = np.asarray(value)
    return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, weakref.ref) and isinstance(second, weakref.ref):
        return first() is second()
    return bool(first == second)
