"""How likely a model finds each continuation of a context."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gatework.generation import disk_cache, progress
from gatework.generation.prefill import Prefill
from gatework.generation.programs import LAUNCHING, Bound, programs_for
from gatework.generation.prompts import Prompt, encode_pair, is_one_prompt, require_tokenizer
from gatework.generation.readout import Readout, ScoredJob, ScoringStage, Target
from gatework.generation.sizing import sizes_for
from gatework.layers.decoder import Decoder, require_model
from gatework.layers.patching import PatchLike, checked_patch
from gatework.ops import checks
from gatework.ops.backends import check_runnable

type Continuation = str | Sequence[int]

_OP = "score"


class Score(NamedTuple):
    """
    Attributes:
        logprob: the sum of the log probabilities of the continuation's tokens.
        is_greedy: whether each of those tokens is the model's likeliest.
    """

    logprob: float
    is_greedy: bool


def score(
    model: Decoder,
    tokenizer: Any,
    contexts: Prompt | Sequence[Prompt],
    continuations: Continuation | Sequence[Continuation],
    *,
    chat_options: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    patch: PatchLike | None = None,
) -> Any:
    """Gives a `Score` for each pair, in order. One context and one continuation give one.

    Args:
        tokenizer: may be None if all are lists of ids.
        contexts: strings, chats or lists of ids. A single one serves every continuation.
        continuations: strings or lists of ids. A single one follows every context.
        chat_options, batch_size, patch: as in `generate`.
    """
    require_model(_OP, model)
    require_tokenizer(_OP, tokenizer, "contexts, continuations")
    check_runnable(_OP, model.backend, ())
    if batch_size is not None:
        batch_size = checks.count(_OP, "batch_size", batch_size, minimum=1)
    patches, pairs = checked_patch(_OP, model, patch), _pairs(contexts, continuations)
    encoded = [encode_pair(_OP, tokenizer, *pair, chat_options or {}) for pair in pairs]
    if not (jobs := _jobs(model, encoded)):
        return []

    disk_cache.enable()
    weights, structure = jax.tree.flatten(model if patches is None else (model, patches))
    bound = Bound(model, programs_for(structure), weights)
    lengths = [len(job.ids) for job in jobs]
    sizes = sizes_for(_OP, bound, lengths, lengths, batch_size, patches)
    readout = Readout(bound, structure, len(pairs))
    prefill = Prefill(functools.partial(ScoringStage, readout), sizes, model.context, jobs)
    with progress.bar("Scoring", len(pairs), "pairs") as bar:
        while finished := _finish_some(prefill):
            bar.update(finished)
    logprobs, greedy = readout.totals()
    if np.isnan(logprobs).any():
        raise FloatingPointError(
            f"{_OP}: the logits of pair {np.isnan(logprobs).argmax()} hold NaN. The weights may be "
            "damaged, or overflow float16: try dtype='bfloat16' or 'float32'."
        )
    scores = [*map(Score, logprobs.tolist(), greedy.tolist())]
    return scores[0] if is_one_prompt(contexts) and is_one_prompt(continuations) else scores


def _pairs(contexts: Any, continuations: Any) -> list[tuple[Any, Any]]:
    if is_one_prompt(continuations):
        return [
            (own, continuations) for own in ([contexts] if is_one_prompt(contexts) else contexts)
        ]
    if is_one_prompt(contexts):
        return [(contexts, own) for own in continuations]
    contexts, continuations = list(contexts), list(continuations)
    if len(contexts) != len(continuations):
        raise ValueError(
            f"{_OP}: there are {len(contexts)} contexts and {len(continuations)} continuations. "
            "Pass as many of each, or a single one of either."
        )
    return list(zip(contexts, continuations, strict=True))


def _jobs(model: Decoder, pairs: list[tuple[list[int], list[int]]]) -> list[ScoredJob]:
    """Pairs that differ only in their last token, as the letters of a choice do, share a job."""
    jobs: dict[bytes, ScoredJob] = {}
    for index, (context, continuation) in enumerate(pairs):
        if not context or not continuation:
            raise ValueError(
                f"{_OP}: the {'continuation' if context else 'context'} of pair {index} has no "
                "token of its own. Cut the text between two tokens, or pass ids."
            )
        model.check_ids(_OP, f"pair {index}'s token", whole := np.array(context + continuation))
        if len(ids := whole[:-1].astype(np.int32)) > model.context:
            what = f"{_OP}: pair {index}, of {len(ids)} tokens before its last,"
            raise ValueError(f"{model.past_context(what)} Shorten it.")
        job = jobs.setdefault(ids.tobytes(), ScoredJob(ids, collections.deque()))
        job.samples.append(index)
        job.targets.append(Target(index, len(context) - 1, whole[len(context) :]))
    return list(jobs.values())


def _finish_some(prefill: Prefill) -> int:
    """Runs until some pairs are through, and gives their number. 0 once all are."""
    with LAUNCHING, progress.compiling:
        stage = prefill.ready()
    finished = 0
    for _, job in stage.ready if stage else ():
        finished += len(job.samples)
        job.samples.clear()  # which frees its row
    return finished
