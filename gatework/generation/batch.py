"""The rows that decode together: who is in each, their pages, and their arrays on the device."""

import collections
from typing import Any, NamedTuple

import jax
import numpy as np

from gatework.generation.checking import blank_checked
from gatework.generation.prefill import Stage
from gatework.generation.programs import Bound, Burst, RowArrays, overwritten
from gatework.generation.request import Request
from gatework.generation.scores import blank_scores
from gatework.generation.sizing import Sizes, pages_for
from gatework.layers import Cache

_MOVED_AT_ONCE = 4  # rows. More would slow the usual refill of one; fewer, the first filling


class Seat(NamedTuple):
    row: int
    sample: int
    steps: int  # of a burst, the ones that count


class Batch:
    def __init__(self, bound: Bound, request: Request, sizes: Sizes) -> None:
        self.bound, self.request, self.sizes = bound, request, sizes
        self.samples: dict[int, int] = {}  # by row
        self._left: dict[int, int] = {}  # steps that each row may still start
        self._table = np.full((sizes.rows, pages_for(sizes.capacity)), -1, np.int32)
        shards = np.arange(sizes.pool or 0).reshape(sizes.shards, -1 if sizes.pool else 0)
        self._free_pages = [collections.deque(pages) for pages in shards.tolist()]
        self._cache: Cache | None = None

        # A row that nobody is in still computes, so it starts with real settings.
        arrays = request.arrays_of([0] * sizes.rows, sizes.capacity)
        k, vocabulary = request.logprobs, request.model.vocabulary
        scores: Any = None if k is None else blank_scores(sizes.rows, k, vocabulary)
        if request.drafted:
            scores = blank_checked(sizes.rows, request.places, scores)
        spare = jax.tree.map(lambda array: array[None], (arrays.last, scores))
        shared = jax.tree.map(lambda _: None, arrays).in_rules(request.rules)
        self._arrays: RowArrays
        self._arrays, self._rules, self._scores, *self._spares = bound.placed(
            (arrays, shared, scores, spare, spare)
        )
        bound.decode_ahead((sizes.rows, sizes.capacity, sizes.pool), *self._inputs())

    @property
    def is_full(self) -> bool:
        return len(self.samples) == self.sizes.rows

    def admit(self, stage: Stage) -> bool:
        """Moves waiting samples into free rows. False if there are not the pages for any."""
        moves: list[tuple[int, int, int]] = []
        most = min(_MOVED_AT_ONCE, self.sizes.rows)
        for source, job in stage.ready:
            while job.samples and len(moves) < most and (row := self._seat(job.samples[0])) >= 0:
                self.request.cached_tokens[job.samples[0]] = job.cached
                moves.append((row, source, job.samples.popleft()))
        if not moves:
            return False
        moves += [(self.sizes.rows, *moves[0][1:])] * (most - len(moves))  # which are dropped
        rows, sources, samples = np.array(moves, np.int32).T
        new = self.request.arrays_of(samples.tolist(), self.sizes.capacity)
        if self.sizes.rows == 1 and not any(job.samples for _, job in stage.ready):
            self._cache, self._arrays = stage.cache, self.bound.placed(new)
            return True
        cache = self._cache or self.bound.start(
            self.sizes.rows, self.sizes.capacity, self.sizes.pool, batch=True
        )
        table = self._table.copy() if self.sizes.pool else None
        self._cache, self._arrays = self.bound.move(
            cache, rows, stage.cache, sources, self._arrays, new, table
        )
        return True

    def step(self) -> tuple[Burst, list[Seat]]:
        """Starts the next tokens. A row that reaches its limit with them is free at once."""
        carry, burst = self.bound.decode(self._cache, *self._inputs())
        self._cache, last, history, self._scores = carry
        self._arrays = self._arrays._replace(last=last, history=history)
        if burst is None:
            # A new buffer could move the others. XLA would then rebuild the step's CUDA graph,
            # which takes longer than one step.
            self._spares.append(burst := overwritten(self._spares.pop(0), (last, self._scores)))
        for array in jax.tree.leaves(burst):
            array.copy_to_host_async()
        steps = len(burst[0])
        seats = [
            Seat(row, sample, min(steps, self._left[row])) for row, sample in self.samples.items()
        ]
        for row, _, taken in seats:
            self._left[row] -= taken
            if not self._left[row]:
                self.release(row)
        return burst, seats

    def release(self, row: int) -> None:
        del self.samples[row]
        pages: Any = self._table[row]
        self._pages_of(row).extend(pages[pages >= 0].tolist())
        pages[:] = -1
        if self.sizes.rows == 1:
            self._cache = None  # the next prompt brings its own

    def _inputs(self) -> tuple[Any, ...]:
        """What a step takes besides its cache."""
        arrays, rules = self._arrays, self._arrays.in_rules(self._rules)
        return arrays.last, arrays.draws, self.request.top_k, rules, arrays.history, self._scores

    def _seat(self, sample: int) -> int:
        """Gives the sample a row and its pages, or gives -1."""
        limit = self.request.limits[sample]
        count = pages_for(self.request.need_of(sample)) if self.sizes.pool else 0
        rows = (row for row in range(self.sizes.rows) if row not in self.samples)
        if (row := next((row for row in rows if len(self._pages_of(row)) >= count), -1)) >= 0:
            self.samples[row], self._left[row] = sample, limit
            self._table[row, :count] = [self._pages_of(row).popleft() for _ in range(count)]
        return row

    def _pages_of(self, row: int) -> collections.deque[int]:
        return self._free_pages[row * self.sizes.shards // self.sizes.rows]
