"""The bytes that each token stands for, and which tokens are left out of text."""

import re
from collections.abc import Collection
from typing import Any

# Special tokens that mark reasoning or a tool call. Without them, thought would run into answer.
_MARKS = re.compile(
    r'think|thought|reason|channel|tool|function_call|python_tag|<\|"\|>|'
    r"<\|(message|constrain)\|>|\[(ARGS|CALL_ID)\]",
    re.IGNORECASE,
)
# Control tokens that one format does not call special: some of Qwen's, and older GGUF padding.
_CONTROLS = re.compile(r"<\|(fim_[a-z]+|repo_name|file_sep)\|>|\[PAD\d+\]")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# A byte-level vocabulary writes a printable byte as itself, and the others as letters from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Spelling:
    """With no tokenizer, no token has any bytes.

    Attributes:
        controls: the ids that are left out of any text.
        hidden: those, and the end tokens that are left out of new text.
    """

    def __init__(self, tokenizer: Any, ends: Collection[int], special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._known: dict[tuple[int, bool], bytes] = {}
        special = {} if tokenizer is None else _special_tokens(tokenizer)
        self.controls = {token for token, name in special.items() if not _MARKS.search(name)}
        self.hidden = self.controls | set(ends)
        if special_tokens:
            self.controls, self.hidden = set(), self.hidden - special.keys()

    def of(self, token: int, first: bool = False) -> bytes:
        """SentencePiece drops the space of a text's `first` token, and of no other."""
        if self._tokenizer is None:
            return b""
        if (token, first) not in self._known:
            self._known[token, first] = self._spelled(token, first)
        return self._known[token, first]

    def _spelled(self, token: int, first: bool) -> bytes:
        name, alone = self._tokenizer.convert_ids_to_tokens(token) or "", self._decoded(token)
        # `decode` gives text, so it cannot give part of a character.
        if alone != name and (byte := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        if "\N{REPLACEMENT CHARACTER}" in alone and _BYTE_OF.keys() >= set(name):
            return bytes(_BYTE_OF[letter] for letter in name)
        return (alone if first else self._decoded(token, token)[len(alone) :]).encode()

    def _decoded(self, *ids: int) -> str:
        return self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)


def _special_tokens(tokenizer: Any) -> dict[int, str]:
    named = set(tokenizer.all_special_tokens)
    return {
        token: added.content
        for token, added in tokenizer.added_tokens_decoder.items()
        if added.special or added.content in named or _CONTROLS.fullmatch(added.content)
    }
