"""Generation from ids to ids."""

import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Unpack

import jax
import numpy as np
from jax.experimental import multihost_utils

from gatework.generation import defaults, disk_cache, sampling
from gatework.generation.lengths import end_tokens, most_new_tokens
from gatework.generation.options import Options, Settings
from gatework.generation.programs import Burst, capacity_for, overwritten, pieces, programs_for
from gatework.generation.rules import history_for, rules_for
from gatework.generation.scores import Scores, blank_scores
from gatework.layers.decoder import Decoder, require_model
from gatework.layers.inputs import check_ids, past_context
from gatework.layers.mesh import Split
from gatework.ops import checks
from gatework.ops.backends import check_runnable

# Threads take turns, a call at a time. XLA's CUDA graphs have failed when two launched at once,
# and the devices of a mesh must all get their programs in one order.
_LAUNCHING = threading.Lock()


class Decoding:
    """A checked request. Iterating gives (row, token), until every row is in `finished`."""

    def __init__(
        self,
        op: str,
        model: Decoder,
        prompts: Any,
        options: Options,
        ends: Collection[int] = (),
        logprobs: int | None = None,
    ) -> None:
        check_runnable(op, model.backend, ())
        if not isinstance(prompts, Iterable):
            raise TypeError(f"{op}: prompts={prompts!r} must be a list of lists of ids.")
        self.op, self.model = op, model
        self.prompts = [self._checked(index, prompt) for index, prompt in enumerate(prompts)]
        settings = Settings(op, model, len(self.prompts), options)
        lengths = list(map(len, self.prompts))
        self.draws, self.top_k = sampling.resolve(settings)
        self.limits = most_new_tokens(settings, lengths)
        self.rules = rules_for(settings, lengths, ends)
        if logprobs is not None and checks.count(op, "logprobs", logprobs, 0) > model.vocabulary:
            raise ValueError(f"{op}: logprobs={logprobs} must be at most {model.vocabulary}.")
        self.logprobs = logprobs
        self._scores: list[Scores] = []  # of each step so far
        self.longest, self.steps = max(lengths, default=0), max(self.limits, default=0)
        self.finished = {row for row, limit in enumerate(self.limits) if not limit}
        defaults.warn_of_the_rest(model)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        steps = self._run()
        for step in range(self.steps):
            with _LAUNCHING:
                tokens = next(steps, None)
            if tokens is None:
                return
            for row, token in enumerate(tokens):
                if row in self.finished:
                    continue
                if token < 0:
                    raise self._no_token(row)
                yield row, token
            self.finished |= {row for row, limit in enumerate(self.limits) if step + 1 >= limit}
            if len(self.finished) == len(self.prompts):
                return

    def scores_of(self, row: int, count: int) -> Scores | None:
        """Of a row's first `count` tokens, as NumPy arrays."""
        if (k := self.logprobs) is None:
            return None
        scores = blank_scores(count, k, vocabulary=k)
        for place, step in enumerate(self._scores[:count]):
            scores.logprobs[place] = step.logprobs[row]
            scores.top_tokens[place] = step.top_tokens[row, :k]
            scores.top_logprobs[place] = step.top_logprobs[row, :k]
        return scores

    def _no_token(self, row: int) -> FloatingPointError:
        steers = self.rules.bias is not None or self.rules.bans or self.rules.processor is not None
        return FloatingPointError(
            f"{self.op}: the logits of prompt {row} are all NaN or -inf. "
            + "The processor or the suppressed tokens may leave nothing to choose. " * bool(steers)
            + "The weights may be damaged, or overflow float16: try dtype='bfloat16' or 'float32'."
        )

    def _checked(self, index: int, prompt: Any) -> np.ndarray:
        ids, name = np.asarray(prompt), f"prompt {index}"
        if ids.size == 0:
            raise ValueError(f"{self.op}: {name} is empty; it needs at least one token.")
        if ids.ndim != 1 or not np.issubdtype(ids.dtype, np.integer):
            raise TypeError(f"{self.op}: {name} is not a list of ids; pass a list of such lists.")
        if len(ids) >= self.model.context:
            what = f"{self.op}: {name}, of {len(ids)} tokens, with one new token"
            raise ValueError(f"{past_context(self.model, what)} Shorten it.")
        check_ids(self.op, self.model, f"{name}'s token", ids)
        return ids

    def _run(self) -> Iterator[list[int]]:
        disk_cache.enable()
        weights, structure = jax.tree.flatten(self.model)
        programs, batch = programs_for(structure), len(self.prompts)
        capacity = capacity_for(batch, self.longest + self.steps, self.model.context)
        # A prompt's last token is the first decode step, so prefill needs no head and no sampler.
        last, draws = np.array([prompt[-1] for prompt in self.prompts], np.int32), self.draws
        cache = programs.start(weights, batch, capacity)
        # Commit the inputs now, or the second call recompiles.
        place = Split(self.model.mesh).sharding("")
        if place is None and getattr(weights[0], "committed", False):
            place = weights[0].sharding
            cache = jax.device_put(cache, place)
        elif place is not None and not place.is_fully_addressable:
            draws = multihost_utils.broadcast_one_to_all(draws)  # each host drew its own seed
        vocabulary, k = self.model.vocabulary, self.logprobs
        history = history_for(self.rules, self.prompts, vocabulary, capacity)
        scores = None if k is None else blank_scores(batch, k, vocabulary)
        spare = jax.tree.map(lambda array: array[None], (last, scores))
        arrays = draws, self.rules, last, history, scores, spare, spare
        draws, rules, last, history, scores, *spares = jax.device_put(
            arrays, place, may_alias=False
        )
        for piece in pieces(batch, self.longest - 1, capacity):
            rows = [prompt[:-1][piece] for prompt in self.prompts]
            size, counts = piece.stop - piece.start, np.array([len(row) for row in rows], np.int32)
            tokens = np.array([np.pad(row, (0, size - len(row))) for row in rows], np.int32)
            cache = programs.prefill(weights, cache, tokens, counts)

        def start_next() -> Burst:
            nonlocal cache, last, history, scores
            (cache, last, history, scores), burst = programs.decode(
                weights, cache, last, draws, self.top_k, rules, history, scores
            )
            if burst is None:
                # A new buffer could move the others. XLA would then rebuild the step's CUDA
                # graph, which takes longer than one step.
                spares.append(burst := overwritten(spares.pop(0), (last, scores)))
            for array in jax.tree.leaves(burst):
                array.copy_to_host_async()
            return burst

        coming = start_next()
        for left in range(self.steps, 0, -len(coming[0])):
            chosen, scored = coming
            if left > len(chosen):  # the device starts on the next tokens before we read these
                coming = start_next()
            if scored is not None:  # copies, since the device writes over a spare
                self._scores += map(Scores, *map(np.array, scored))
            yield from np.asarray(chosen)[:left].tolist()


def generate_tokens(
    model: Decoder,
    prompts: Iterable[Sequence[int]],
    *,
    eos: int | Iterable[int] | None = None,
    **options: Unpack[Options],
) -> list[list[int]]:
    """Gives each prompt's new ids, with the end token if it met one.

    Args:
        eos: the ids that end a row. None takes the checkpoint's, and `()` never stops.
        options: as in `generate`.
    """
    require_model("generate_tokens", model)
    ends = end_tokens("generate_tokens", model, eos)
    decoding = Decoding("generate_tokens", model, prompts, options, ends)
    if "stop_strings" in defaults.stored(model):
        defaults.not_applied("stop_strings", " to ids; use generate")
    rows: list[list[int]] = [[] for _ in decoding.prompts]
    for row, token in decoding:
        rows[row].append(token)
        if token in ends:
            decoding.finished.add(row)
    return rows
