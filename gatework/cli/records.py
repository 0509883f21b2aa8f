"""Prompts in JSON Lines."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

import gatework as gw
from gatework.cli.arguments import STDIN

_FOR_EACH_PROMPT = (
    *("max_new_tokens", "min_new_tokens", "temperature", "top_p", "min_p", "seed"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_FOR_THE_CALL = {
    *("top_k", "stop", "logit_bias", "suppress_tokens", "special_tokens", "n"),
    "draft_tokens",
}


class Record(NamedTuple):
    prompt: Any
    options: dict[str, Any]
    labels: dict[str, Any]  # the line's other entries, such as an id, which its results repeat
    place: str


def read(text: str, file: Path | None) -> list[Record]:
    source = "the input" if file in (None, STDIN) else file
    lines = enumerate(text.split("\n"), start=1)  # splitlines would cut a string at U+2028
    return [_record(line, f"{source}, line {number}") for number, line in lines if line.strip()]


def with_their_options(flags: dict[str, Any], records: list[Record]) -> dict[str, Any]:
    """An option that any line sets gets a value for each prompt: the line's, or else the flag's."""
    options = dict(flags)
    for name in {name for record in records for name in record.options}:
        options[name] = values = [record.options.get(name, flags[name]) for record in records]
        if None in values:
            raise ValueError(
                f"{records[values.index(None)].place} has no {name}, and another line has. Give "
                f"it one, or pass --{name.replace('_', '-')} for such lines."
            )
    return options


def _record(line: str, place: str) -> Record:
    try:
        value = json.loads(line)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # its results repeat it
    except ValueError as error:
        reason = getattr(error, "msg", error)
        raise ValueError(f"{place} is not JSON ({reason}). Write one prompt a line.") from None
    entries = value if isinstance(value, dict) else {"prompt": value}
    entries = {name: entry for name, entry in entries.items() if entry is not None}
    prompts = [entries.pop(name) for name in ("prompt", "messages") if name in entries]
    if len(prompts) != 1 or not isinstance(prompts[0], str | list) or not prompts[0]:
        raise ValueError(
            f'{place} needs one "prompt" or "messages": a string, a list of messages or a list '
            "of ids, and not empty."
        )
    if shared := _FOR_THE_CALL & entries.keys():
        raise ValueError(f"{place} sets {min(shared)}, which all lines share. Pass it as a flag.")
    if taken := entries.keys() & {field.name for field in dataclasses.fields(gw.Generation)}:
        raise ValueError(f'{place} has "{min(taken)}", which its result would replace. Rename it.')
    options = {name: entries.pop(name) for name in _FOR_EACH_PROMPT if name in entries}
    return Record(prompts[0], options, entries, place)
