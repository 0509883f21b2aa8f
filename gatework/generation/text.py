"""Generation from text and chats to text."""

import dataclasses
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Unpack

from gatework.generation import defaults
from gatework.generation.lengths import Ends, end_tokens
from gatework.generation.prompts import Prompt, encode, is_one_prompt
from gatework.generation.sampling import Options
from gatework.generation.spelling import Spelling
from gatework.generation.tokens import Decoding
from gatework.generation.transcript import Transcript
from gatework.layers.decoder import Decoder, require_model

type Stops = str | Iterable[str] | None


@dataclasses.dataclass(frozen=True)
class Generation:
    """
    Attributes:
        text: the new text, without control tokens, up to any stop string.
        tokens: the new ids, with the one that ended the row.
        finish_reason: "stop" at an end token or a stop string, "length" at `max_new_tokens`.
        first_token_seconds: the wait for the first token, with prefill and any compiling.
        tokens_per_second: this row's speed after its first token; None if it has only that.
    """

    text: str
    tokens: list[int]
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    first_token_seconds: float | None = dataclasses.field(compare=False)
    tokens_per_second: float | None = dataclasses.field(compare=False)


class TextDecoding:
    """A checked request. Iterating gives (row, new text), and `results` then describes it."""

    def __init__(
        self,
        op: str,
        model: Decoder,
        tokenizer: Any,
        prompts: Iterable[Prompt],
        stop: Stops = None,
        eos: Ends = None,
        chat_options: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        require_model(op, model)
        if tokenizer is None:
            raise ValueError(f"{op}: tokenizer is None. Pass one, or use generate_tokens with ids.")
        if not hasattr(tokenizer, "eos_token_id"):
            raise TypeError(
                f"{op}: tokenizer is a {type(tokenizer).__name__}, not a transformers one. "
                f"Call {op}(model, tokenizer, prompt)."
            )
        stops = _stop_strings(op, model, stop)
        ids = [encode(op, tokenizer, prompt, chat_options or {}) for prompt in prompts]
        ends, spelling = end_tokens(op, model, eos, tokenizer), Spelling(tokenizer)
        self._decoding = Decoding(op, model, ids, options)
        self._transcripts = [Transcript(spelling, prompt, ends, stops) for prompt in ids]
        self._times: list[list[float]] = [[] for _ in ids]

    def __iter__(self) -> Iterator[tuple[int, str]]:
        start = time.perf_counter()
        for row, token in self._decoding:
            self._times[row].append(time.perf_counter() - start)
            yield row, self._transcripts[row].add(token)
            if self._transcripts[row].stopped:
                self._decoding.finished.add(row)
        yield from enumerate(transcript.close() for transcript in self._transcripts)

    def results(self) -> list[Generation]:
        rows = zip(self._transcripts, self._decoding.prompts, self._times, strict=True)
        return [
            Generation(
                transcript.text,
                transcript.tokens,
                "stop" if transcript.stopped else "length",
                len(prompt),
                times[0] if times else None,
                (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None,
            )
            for transcript, prompt, times in rows
        ]


def generate(
    model: Decoder,
    tokenizer: Any,
    prompt: Prompt | Sequence[Prompt],
    *,
    stop: Stops = None,
    eos: Ends = None,
    chat_options: Mapping[str, Any] | None = None,
    **options: Unpack[Options],
) -> Any:
    """Continues a string, or answers a list of chat messages. A list of prompts gives a list.

    Args:
        stop: strings that end a row, and are left out of its text.
        eos: the tokens that end a row, as ids or as text. None takes those of the configs and the
            tokenizer.
        chat_options: variables for the chat template, such as `enable_thinking`.
        options: `max_new_tokens`, `temperature`, `top_k`, `top_p` and `min_p`, whose defaults
            come from `generation_config.json`; and `seed`, one int or one for each prompt.
    """
    single = is_one_prompt(prompt)
    prompts: Any = [prompt] if single else prompt
    decoding = TextDecoding(
        "generate", model, tokenizer, prompts, stop, eos, chat_options, **options
    )
    for _ in decoding:
        pass
    return decoding.results()[0] if single else decoding.results()


def stream(
    model: Decoder,
    tokenizer: Any,
    prompt: Prompt,
    *,
    stop: Stops = None,
    eos: Ends = None,
    chat_options: Mapping[str, Any] | None = None,
    **options: Unpack[Options],
) -> Iterator[str]:
    """Gives the text of `generate` for one prompt, piece by piece."""
    if not is_one_prompt(prompt):
        raise TypeError("stream: prompt must be one string or one chat; generate takes a batch.")
    decoding = TextDecoding(
        "stream", model, tokenizer, [prompt], stop, eos, chat_options, **options
    )
    return (text for _, text in decoding if text)


def _stop_strings(op: str, model: Decoder, stop: Any) -> list[str]:
    name = "stop"
    if stop is None:
        name, stop = (
            f"{defaults.FILE}: stop_strings",
            defaults.stored(model).get("stop_strings", ()),
        )
    stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if not all(isinstance(text, str) and text for text in stops):
        raise ValueError(f"{op}: {name}={stop!r} must hold strings that are not empty.")
    return stops
