"""Turns tokens into text as they come."""

from collections.abc import Collection, Sequence
from typing import Any

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Transcript:
    """Releases only text that is final: whole characters, and nothing of a stop string."""

    def __init__(self, tokenizer: Any, ends: Collection[int], stops: Sequence[str]) -> None:
        self.tokens: list[int] = []
        self.text = ""
        self.stopped = False
        self._tokenizer, self._ends, self._stops = tokenizer, ends, stops
        self._held = ""
        # A token's spacing can depend on the one before, so decoding starts a little earlier.
        self._context = self._decoded = 0

    def add(self, token: int) -> str:
        self.tokens.append(token)
        if token in self._ends:
            text, self.stopped = self._release(len(self.tokens) - 1, final=True), True
            return text
        return self._release(len(self.tokens), final=False)

    def close(self) -> str:
        return "" if self.stopped else self._release(len(self.tokens), final=True)

    def _release(self, count: int, final: bool) -> str:
        fresh = self._decode(count)[len(self._decode(self._decoded)) :]
        # Even before its last character is whole, a token may complete a stop string.
        pending = self._held + fresh
        if found := [pending.index(stop) for stop in self._stops if stop in pending]:
            self.stopped, end = True, min(found)
        elif final:
            end = len(pending)
        elif not fresh or fresh.endswith(_INCOMPLETE):
            return ""
        else:
            openings = (at for at in range(len(pending)) if self._opens_a_stop(pending[at:]))
            end = next(openings, len(pending))
        self._context, self._decoded, self._held = self._decoded, count, pending[end:]
        self.text += pending[:end]
        return pending[:end]

    def _opens_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)

    def _decode(self, end: int) -> str:
        ids = self.tokens[self._context : end]
        return self._tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
