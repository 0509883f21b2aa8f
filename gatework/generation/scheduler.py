"""Runs any number of prompts through a fixed set of rows, and refills each row as it finishes."""

import collections
import functools
import itertools
from collections.abc import Iterator, Set
from typing import Any

import jax
import numpy as np

from gatework.generation.batch import Batch, Seat
from gatework.generation.prefill import Job, Prefill, Stage
from gatework.generation.programs import Bound, Burst
from gatework.generation.prompt_cache import Shelf
from gatework.generation.request import Request
from gatework.generation.scores import Scores
from gatework.generation.sizing import Sizes

# One step of one sample: its number, its token, and that token's scores if they are asked for.
type Step = tuple[int, int, Scores | None]


def run(
    bound: Bound, request: Request, sizes: Sizes, shelf: Shelf | None, finished: Set[int]
) -> Iterator[list[Step]]:
    """Gives each burst's steps in order. The caller adds to `finished` the samples that end early.

    Every choice follows from the request and the tokens, so a call repeats, and hosts agree.
    """
    stages = functools.partial(Stage, bound, shelf)
    prefill = Prefill(stages, sizes, request.model.context, _jobs(request))
    batch = Batch(bound, request, sizes)
    coming: tuple[Burst, list[Seat]] | None = None
    while True:
        for row in [row for row, sample in batch.samples.items() if sample in finished]:
            batch.release(row)
        while not batch.is_full and (stage := prefill.ready()) and batch.admit(stage):
            pass
        # The device starts on the next tokens before we read these.
        ready, coming = coming, batch.step() if batch.samples else None
        if ready is not None:
            yield _checked_steps(request, *ready) if request.drafted else _steps(*ready)
        elif coming is None:
            return


def store_answers(
    bound: Bound, request: Request, sizes: Sizes, shelf: Shelf, answers: list[list[int]]
) -> None:
    """Decoding runs past an answer's end before the host sees it, and a state cannot go back.

    So each answer is prefilled, from its prompt's entry if the shelf still has that.
    """

    def jobs() -> Iterator[Job]:
        yield from (Job(ids, collections.deque()) for ids in shelf.postponed)
        for sample, answer in enumerate(answers):
            prompt = request.prompt_of(sample)
            if answer and shelf.longest(prompt[:-1])[0] == len(prompt) - 1:
                yield Job(np.concatenate([prompt, answer])[:-1], collections.deque())

    Prefill(functools.partial(Stage, bound, shelf), sizes, request.model.context, jobs()).ready()


def _jobs(request: Request) -> Iterator[Job]:
    """The longest answers go first, or one that started late would end alone."""
    firsts = sorted(range(0, len(request.limits), request.n), key=lambda s: -request.limits[s])
    for first in firsts:
        if request.limits[first]:
            samples = collections.deque(range(first, first + request.n))
            yield Job(request.prompt_of(first)[:-1], samples)


def _steps(burst: Burst, seats: list[Seat]) -> list[Step]:
    tokens = np.asarray(burst[0]).tolist()
    scores = jax.tree.map(np.array, burst[1])  # copies, since the device writes over a spare
    return [
        (sample, tokens[step][row], scores and Scores(*(x[step, row].copy() for x in scores)))
        for step in range(len(tokens))
        for row, sample, steps in seats
        if step < steps
    ]


def _checked_steps(request: Request, burst: Any, seats: list[Seat]) -> list[Step]:
    """With a draft, a step gives one token or more. The caller drops those past a row's end."""
    tokens, scores, proposed, accepted = jax.tree.map(np.array, burst[1])
    tokens, proposed, accepted = tokens.tolist(), proposed.tolist(), accepted.tolist()
    steps: list[Step] = []
    for step, (row, sample, counted) in itertools.product(range(len(tokens)), seats):
        if step >= counted:
            continue
        right = accepted[step][row]
        request.verdicts[sample] += [(1, 0)] * right + [(0, proposed[step][row] - right)]
        for place, token in enumerate(tokens[step][row][: right + 1]):
            own = scores and Scores(*(x[step, row, place].copy() for x in scores))
            steps.append((sample, token, own))
    return steps
