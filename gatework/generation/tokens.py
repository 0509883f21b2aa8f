"""Generation from ids to ids."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Unpack

import jax

from gatework.generation import defaults, disk_cache, progress, scheduler
from gatework.generation.checking import programs_with_drafts
from gatework.generation.lengths import end_tokens
from gatework.generation.options import Options
from gatework.generation.programs import LAUNCHING, Bound, programs_for
from gatework.generation.prompt_cache import Shelf
from gatework.generation.request import Request
from gatework.generation.scores import Scores, blank_scores
from gatework.generation.sizing import sizes_for
from gatework.layers.decoder import Decoder, require_model


class Decoding:
    """Iterating gives (sample, token), until every sample is in `finished`."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.finished = {sample for sample, limit in enumerate(request.limits) if not limit}
        self.tokens: list[list[int]] = [[] for _ in request.limits]
        self._scores: list[list[Scores]] = [[] for _ in request.limits]

    def __iter__(self) -> Iterator[tuple[int, int]]:
        limits, bursts = self.request.limits, self._run()
        with progress.bar("Generating", len(limits), "answers") as bar:
            while True:
                with LAUNCHING, progress.compiling:
                    steps = next(bursts, None)
                if steps is None:
                    return
                for sample, token, scores in steps:
                    if sample in self.finished:
                        continue
                    if token < 0:
                        raise self._no_token(sample)
                    self.tokens[sample].append(token)
                    self._scores[sample] += [] if scores is None else [scores]
                    if token in self.request.ends or len(self.tokens[sample]) == limits[sample]:
                        self.finished.add(sample)
                    yield sample, token
                bar.update(len(self.finished) - bar.n)

    def by_prompt[T](self, results: list[T]) -> list[T] | list[list[T]]:
        """With `n`, a list for each prompt."""
        n, grouped = self.request.n, self.request.grouped
        return [results[s : s + n] for s in range(0, len(results), n)] if grouped else results

    def scores_of(self, sample: int) -> Scores | None:
        """As NumPy arrays."""
        if (k := self.request.logprobs) is None:
            return None
        scores: Any = blank_scores(len(self._scores[sample]), k, vocabulary=k)
        for place, step in enumerate(self._scores[sample]):
            scores.logprobs[place] = step.logprobs
            scores.top_tokens[place] = step.top_tokens[:k]
            scores.top_logprobs[place] = step.top_logprobs[:k]
        return scores

    def _no_token(self, sample: int) -> FloatingPointError:
        request, rules = self.request, self.request.rules
        steers = rules.bias is not None or rules.bans or rules.processor is not None
        return FloatingPointError(
            f"{request.op}: the logits of prompt {sample // request.n} are all NaN or -inf. "
            + "The processor or the suppressed tokens may leave nothing to choose. " * bool(steers)
            + "The weights may be damaged, or overflow float16: try dtype='bfloat16' or 'float32'."
        )

    def _run(self) -> Iterator[list[scheduler.Step]]:
        request = self.request
        if not any(request.limits):
            return
        disk_cache.enable()
        whole, patches = request.drafted or request.model, request.patches
        weights, structure = jax.tree.flatten(whole if patches is None else (whole, patches))
        programs = programs_with_drafts if request.drafted else programs_for
        bound = Bound(request.model, programs(structure), weights)
        samples = [sample for sample, limit in enumerate(request.limits) if limit]
        lengths = [len(request.prompt_of(sample)) for sample in samples[:: request.n]]
        needs, places = [*map(request.need_of, samples)], request.places
        sizes = sizes_for(request.op, bound, lengths, needs, request.batch_size, patches, places)
        cache, is_turn = request.cache, len(request.prompts) == 1
        shelf = None if cache is None else Shelf(cache, structure, weights, is_turn)
        yield from scheduler.run(bound, request, sizes, shelf, self.finished)
        if shelf is not None:
            scheduler.store_answers(bound, request, sizes, shelf, self.tokens)


def generate_tokens(
    model: Decoder,
    prompts: Iterable[Sequence[int]],
    *,
    eos: int | Iterable[int] | None = None,
    **options: Unpack[Options],
) -> list[Any]:
    """Gives each prompt's new ids, with the end token if it met one. With `n`, a list of those.

    Args:
        eos: the ids that end a row. None takes the checkpoint's, and `()` never stops.
        options: as in `generate`.
    """
    require_model("generate_tokens", model)
    ends = end_tokens("generate_tokens", model, eos)
    decoding = Decoding(Request("generate_tokens", model, prompts, options, ends))
    if "stop_strings" in defaults.stored(model):
        defaults.not_applied("stop_strings", " to ids; use generate")
    for _ in decoding:
        pass
    return decoding.by_prompt(decoding.tokens)
