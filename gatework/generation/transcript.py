"""Turns tokens into text as they come."""

import codecs
from collections.abc import Collection, Sequence
from typing import NamedTuple

from gatework.generation.spelling import Spelling

_CHARACTER_BYTES = 4  # the most, in UTF-8


class _Letter(NamedTuple):
    text: str
    shown: bool


class Transcript:
    """Releases only text that is final: whole characters, and nothing of a stop string."""

    def __init__(
        self, spelling: Spelling, prompt: Sequence[int], ends: Collection[int], stops: Sequence[str]
    ) -> None:
        self.tokens: list[int] = []
        self.text = ""
        self.stopped = False
        self._spelling, self._ends, self._stops = spelling, ends, stops
        self._held: list[_Letter] = []
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        # The text continues the prompt's, which may end inside a character.
        shown = [token for token in prompt if token not in spelling.controls]
        self._utf8.decode(b"".join(map(spelling.of, shown[-_CHARACTER_BYTES:])))
        self._first = not shown

    def add(self, token: int) -> str:
        self.tokens.append(token)
        self.stopped = ends = token in self._ends
        if token in self._spelling.hidden:
            self._hold(self._utf8.decode(b"", final=True) if ends else "", shown=True)
            self._hold(self._spelling.of(token).decode(errors="replace"), shown=False)
        else:
            self._hold(self._utf8.decode(self._spelling.of(token, self._first), ends), shown=True)
            self._first = False
        return self._release(final=ends)

    def close(self) -> str:
        if self.stopped:
            return ""
        self._hold(self._utf8.decode(b"", final=True), shown=True)
        return self._release(final=True)

    def _hold(self, text: str, shown: bool) -> None:
        self._held += [_Letter(letter, shown) for letter in text]

    def _release(self, final: bool) -> str:
        held = self._held
        found, opened = [], [len(held)]
        # A stop string may hold a hidden token, or have one fall inside it.
        for places in range(len(held)), [at for at, letter in enumerate(held) if letter.shown]:
            text = "".join(held[at].text for at in places)
            found += [places[text.index(stop)] for stop in self._stops if stop in text]
            opened += [at for start, at in enumerate(places) if self._opens_a_stop(text[start:])]
        self.stopped |= bool(found)
        end = min(found) if found else len(held) if final else min(opened)
        text, self._held = "".join(letter.text for letter in held[:end] if letter.shown), held[end:]
        self.text += text
        return text

    def _opens_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
