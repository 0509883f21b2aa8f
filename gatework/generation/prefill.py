"""Prefills prompts, several at a time where they are short, until rows are free to decode them."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable

import numpy as np
from jaxtyping import Bool, Int32

from gatework.generation.programs import Bound
from gatework.generation.prompt_cache import Ids, Shelf
from gatework.generation.sizing import Group, Sizes, capacity_for, piece_for, power_of_two
from gatework.layers import caches
from gatework.layers.caches import Cache

_LEAST_SNAPSHOT = 64  # tokens of capacity


@dataclasses.dataclass(eq=False)
class Job:
    """A prompt's last token is the first decode step, so prefill needs no head and no sampler."""

    ids: Ids  # all but that last token
    samples: collections.deque[int]  # that still wait for a row. With none, it only fills the shelf
    done: int = 0
    cached: int = 0  # of those that are done, the tokens that came from the shelf
    marks: list[int] = dataclasses.field(default_factory=list)  # where to store the row

    @property
    def stretch(self) -> int:
        """The tokens that can go in before the next stop."""
        return (self.marks[0] if self.marks else len(self.ids)) - self.done


class Stage:
    """A cache whose rows hold prompts from their first piece until they move on to decode."""

    def __init__(self, bound: Bound, shelf: Shelf | None, rows: int, capacity: int) -> None:
        self.bound, self.shelf = bound, shelf
        self.cache: Cache = bound.start(rows, capacity)
        self.jobs: list[Job | None] = [None] * rows
        self.stale = np.zeros(rows, bool)  # rows that still hold an earlier prompt

    @property
    def working(self) -> list[tuple[int, Job]]:
        return [(row, job) for row, job in enumerate(self.jobs) if job and job.stretch]

    @property
    def ready(self) -> list[tuple[int, Job]]:
        rows = enumerate(self.jobs)
        return [(row, job) for row, job in rows if job and not self.stale[row] and not job.stretch]

    def begin(self, job: Job) -> None:
        self.jobs[row := self.jobs.index(None)] = job
        if self.shelf is None:
            return
        job.done, stored = self.shelf.longest(job.ids)
        job.cached = job.done
        job.marks = self.shelf.marks(
            job.ids, job.done, caches.holds_all(self.cache), bool(job.samples)
        )
        if stored is not None:
            self.cache = self.bound.move(
                self.cache, np.array([row], np.int32), stored, np.array([0], np.int32)
            )[0]
            self.stale[row] = False

    def release(self) -> None:
        """Frees the rows that nothing waits for."""
        for row, job in self.ready:
            if not job.samples:
                self.jobs[row], self.stale[row] = None, True

    def feed(self, piece: int, counts: dict[int, int], packed: int | None) -> None:
        """One call, which takes `counts[row]` tokens of each row's prompt."""
        tokens, real = np.zeros((len(self.jobs), piece), np.int32), np.zeros_like(self.stale, "i4")
        working = [(row, job) for row, job in self.working if counts.get(row)]
        for row, job in working:
            real[row] = counts[row]
            tokens[row, : counts[row]] = job.ids[job.done :][: counts[row]]
        stale, self.stale = self.stale, np.zeros_like(self.stale)
        self.advance(tokens, real, stale if len(stale) > 1 else None, packed)
        for row, job in working:
            job.done += counts[row]
            if self.shelf and job.marks[:1] == [job.done]:
                size = max(power_of_two(job.marks.pop(0)), _LEAST_SNAPSHOT)
                copy = self.bound.copy_row(
                    self.cache, np.array([row], np.int32), min(size, self.cache.max_length)
                )
                self.shelf.store(job.ids[: job.done], copy)

    def advance(
        self,
        tokens: Int32[np.ndarray, "B T"],
        counts: Int32[np.ndarray, " B"],
        stale: Bool[np.ndarray, " B"] | None,
        packed: int | None,
    ) -> None:
        self.cache = self.bound.prefill(self.cache, tokens, counts, stale, packed)


class Prefill:
    """Takes jobs in order, a wave at a time. Within a wave it takes them as they pack best."""

    def __init__(
        self, stage: Callable[[int, int], Stage], sizes: Sizes, context: int, jobs: Iterable[Job]
    ) -> None:
        """`stage` makes one, of so many rows and such a capacity."""
        self.new_stage, self.sizes, self.context = stage, sizes, context
        self._waves = itertools.batched(jobs, sizes.rows)
        self._wave: collections.deque[Job] = collections.deque()  # shortest first
        self._together: Stage | None = None
        self._alone: Stage | None = None

    def ready(self) -> Stage | None:
        """A stage with prompts that wait to decode, after as many calls as that takes."""
        while True:
            for stage in filter(None, (self._alone, self._together)):
                stage.release()
                if stage.ready:
                    return stage
            self._alone, group = None, self.sizes.group
            if self._waiting() and (group is None or len(self._wave[-1].ids) > group.capacity):
                self._alone = self._by_itself(self._wave.pop())
            elif group is None or not self._one_call(group):
                self._together = None  # its memory is free for the rest of the request
                return None

    def _waiting(self) -> bool:
        if not self._wave:
            self._wave.extend(sorted(next(self._waves, ()), key=lambda job: len(job.ids)))
        return bool(self._wave)

    def _by_itself(self, job: Job) -> Stage:
        # With one row, this cache goes on to decode as it is.
        alone = capacity_for(1, len(job.ids), self.context)
        capacity = self.sizes.capacity if self.sizes.rows == 1 else alone
        stage = self.new_stage(1, capacity)
        stage.begin(job)
        while job.stretch:
            piece = piece_for(job.stretch, capacity)
            stage.feed(piece, {0: min(piece, job.stretch)}, None)
        return stage

    def _one_call(self, group: Group) -> bool:
        """Fills the free rows, and feeds them. False if no work is left."""
        if not (self._waiting() or self._together):
            return False
        stage = self._together or self.new_stage(group.rows, group.capacity)
        self._together, room = stage, (group.packed or group.rows) * group.piece
        while (free := stage.jobs.count(None)) and self._waiting():
            if len(self._wave[-1].ids) > group.capacity:
                break
            offered = sum(min(job.stretch, group.piece) for _, job in stage.working)
            # The longest prompts need many calls, so they start as soon as a call has room.
            has_room = offered + free * min(len(self._wave[0].ids), group.piece) < room
            stage.begin(self._wave.pop() if has_room else self._wave.popleft())
        if not any(stage.jobs):
            return self._waiting()

        def urgency(entry: tuple[int, Job]) -> tuple[bool, int]:
            """First those that can finish and free their rows, then those with the most to go."""
            left = len(entry[1].ids) - entry[1].done
            return (False, left) if left <= group.piece else (True, -left)

        counts = {}
        for row, job in sorted(stage.working, key=urgency):
            counts[row] = min(job.stretch, group.piece, room)
            room -= counts[row]
        if counts or not stage.ready:
            stage.feed(group.piece, counts, group.packed)
        return True
