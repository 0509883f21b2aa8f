"""Generation from text and chats to text."""

import dataclasses
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Unpack

import numpy as np
from jaxtyping import Float, Int32

from gatework.generation import defaults
from gatework.generation.lengths import Ends, end_tokens
from gatework.generation.options import Options
from gatework.generation.prompts import Prompt, encode, is_one_prompt, require_tokenizer
from gatework.generation.request import Request
from gatework.generation.spelling import Spelling
from gatework.generation.tokens import Decoding
from gatework.generation.transcript import Transcript
from gatework.layers.decoder import Decoder, require_model
from gatework.ops import checks

type Stops = str | Iterable[str] | None


@dataclasses.dataclass(frozen=True)
class Generation:
    """
    Attributes:
        text: the new text, without control tokens, up to any stop string. None if there is no
            tokenizer.
        tokens: the new ids, with the one that ended the row.
        finish_reason: "stop" at an end token or a stop string, "length" at `max_new_tokens`.
        first_token_seconds: the wait for the first token, with prefill and any compiling.
        tokens_per_second: this row's speed after its first token; None if it has only that.
        logprobs: with `logprobs=k`, each new token's log probability, by the model's own logits.
        top_tokens: the k likeliest tokens at each step, best first.
        top_logprobs: their log probabilities.
        cached_tokens: the prompt's tokens that came from a `PromptCache`.
        drafted_tokens: those that a draft proposed.
        accepted_share: the part of them that the model took; None if there were none.
    """

    text: str | None
    tokens: list[int]
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    first_token_seconds: float | None = dataclasses.field(compare=False)
    tokens_per_second: float | None = dataclasses.field(compare=False)
    logprobs: Float[np.ndarray, " tokens"] | None = dataclasses.field(default=None, compare=False)
    top_tokens: Int32[np.ndarray, "tokens k"] | None = dataclasses.field(
        default=None, compare=False
    )
    top_logprobs: Float[np.ndarray, "tokens k"] | None = dataclasses.field(
        default=None, compare=False
    )
    cached_tokens: int = dataclasses.field(default=0, compare=False)
    drafted_tokens: int = dataclasses.field(default=0, compare=False)
    accepted_share: float | None = dataclasses.field(default=None, compare=False)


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
        special_tokens: bool = False,
        logprobs: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        require_model(op, model)
        require_tokenizer(op, tokenizer, "prompt")
        checks.one_of(op, "special_tokens", special_tokens, (False, True))
        stops = _stop_strings(op, model, stop, tokenizer)
        ids = [encode(op, tokenizer, prompt, chat_options or {}) for prompt in prompts]
        ends = end_tokens(op, model, eos, tokenizer)
        self._decoding = Decoding(Request(op, model, ids, options, ends, logprobs))
        self._has_text, spelling = tokenizer is not None, Spelling(tokenizer, ends, special_tokens)
        samples = range(self._decoding.request.n)
        self._transcripts = [Transcript(spelling, p, ends, stops) for p in ids for _ in samples]
        self._times: dict[int, tuple[float, float]] = {}  # of a sample's first token, and its last

    def __iter__(self) -> Iterator[tuple[int, str]]:
        start = time.perf_counter()
        for row, token in self._decoding:
            now = time.perf_counter() - start
            self._times[row] = self._times.get(row, [now])[0], now
            text = (transcript := self._transcripts[row]).add(token)
            if transcript.stopped:
                self._decoding.finished.add(row)
            yield row, text + (transcript.close() if row in self._decoding.finished else "")

    def in_order(self) -> Iterator[Generation]:
        """Runs the request. Each sample's result comes once it and all before it have ended."""
        given = 0
        for _ in itertools.chain(self, [None]):
            while given in self._decoding.finished:
                yield self._result(given)
                given += 1

    def results(self) -> list[Any]:
        return self._decoding.by_prompt([*map(self._result, range(len(self._transcripts)))])

    def _result(self, row: int) -> Generation:
        transcript, times = self._transcripts[row], self._times.get(row)
        request, later = self._decoding.request, len(transcript.tokens) - 1
        scores: Any = self._decoding.scores_of(row) or (None,) * 3
        verdicts = request.verdicts.get(row, [])[: len(transcript.tokens)]
        accepted, drafted = sum(right for right, _ in verdicts), sum(map(sum, verdicts))
        return Generation(
            transcript.text if self._has_text else None,
            transcript.tokens,
            "stop" if transcript.stopped else "length",
            len(request.prompt_of(row)),
            times[0] if times else None,
            later / (times[1] - times[0]) if times and later else None,
            scores[0],
            scores[1],
            scores[2],
            request.cached_tokens[row],
            drafted,
            accepted / drafted if drafted else None,
        )


def generate(
    model: Decoder,
    tokenizer: Any,
    prompt: Prompt | Sequence[Prompt],
    *,
    stop: Stops = None,
    eos: Ends = None,
    chat_options: Mapping[str, Any] | None = None,
    special_tokens: bool = False,
    logprobs: int | None = None,
    **options: Unpack[Options],
) -> Any:
    """Continues a string or a list of ids, or answers a chat. A list of prompts gives a list.

    Args:
        tokenizer: may be None if every prompt is a list of ids.
        stop: strings that end a row, and are left out of its text.
        eos: the tokens that end a row, as ids or as text. None takes those of the configs and the
            tokenizer.
        chat_options: variables for the chat template, such as `enable_thinking`.
        special_tokens: keeps every special token in the text.
        logprobs: also gives each token's log probability, and this many of the likeliest tokens.
        options: `generation_config.json` supplies the defaults that it names.
            `max_new_tokens`, `min_new_tokens`: how long a row may be, and must be.
            `temperature`, `top_k`, `top_p`, `min_p`, `seed`: the sampler's settings.
            `logit_bias`, `suppress_tokens`: numbers to add to some ids' logits, and ids to ban.
            `repetition_penalty`: a factor against each token that is in the prompt or the answer.
            `presence_penalty`, `frequency_penalty`: taken from the logit of a token in the
            answer, once and for each time.
            `processor`: a JAX function from one row's tokens, length and logits to its logits.
            `n`: samples for each prompt, which then gives a list. `batch_size`: the most rows in
            flight. `cache`: a `PromptCache`. `patch`: as in `capture`, at every step.
            `draft`: "lookup" or a smaller model, which proposes `draft_tokens` (4) for each step
            to check. That changes the speed, and no token.
    """
    single = is_one_prompt(prompt)
    prompts: Any = [prompt] if single else prompt
    decoding = TextDecoding(
        "generate",
        model,
        tokenizer,
        prompts,
        stop,
        eos,
        chat_options,
        special_tokens,
        logprobs,
        **options,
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
    special_tokens: bool = False,
    **options: Unpack[Options],
) -> Iterator[str]:
    """Gives the text of `generate` for one prompt, piece by piece."""
    if not is_one_prompt(prompt):
        raise TypeError("stream: there must be one prompt; generate takes a batch.")
    if tokenizer is None:
        raise ValueError("stream: tokenizer is None. Pass one, or use generate with ids.")
    if options.get("n") is not None:
        raise TypeError("stream: it gives one answer, so pass n to generate.")
    if "logprobs" in options:
        raise TypeError("stream: it gives only text, so pass logprobs to generate.")
    decoding = TextDecoding(
        "stream", model, tokenizer, [prompt], stop, eos, chat_options, special_tokens, **options
    )
    return (text for _, text in decoding if text)


def _stop_strings(op: str, model: Decoder, stop: Any, tokenizer: Any) -> list[str]:
    name = "stop"
    if stop is None:
        name = f"{defaults.FILE}: stop_strings"
        stop = defaults.stored(model).get("stop_strings", ())
    stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if not all(isinstance(text, str) and text for text in stops):
        raise ValueError(f"{op}: {name}={stop!r} must hold strings that are not empty.")
    if stops and tokenizer is None:
        if name == "stop":
            raise ValueError(f"{op}: stop needs a tokenizer. Pass one, or end rows with eos.")
        defaults.not_applied("stop_strings", " without a tokenizer")
    return stops
