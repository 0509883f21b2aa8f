"""A prefill that also scores given tokens. The head runs only at the places that predict them."""

import collections
import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Int32

from gatework.generation.prefill import Job, Stage
from gatework.generation.programs import Bound, program_of
from gatework.generation.sizing import power_of_two
from gatework.layers import Cache, Decoder, caches
from gatework.layers.mesh import Split
from gatework.layers.patching import Tap
from gatework.layers.state import refusing_state

type Stream = Float[Array, "rows T hidden"]

_LOGITS_AT_ONCE = 2**25
_FEW_PLACES = 16
_CALLS_AHEAD = 4  # of the head, that the device may have before the host waits for the first


class Target(NamedTuple):
    pair: int
    start: int  # the place that predicts the first of the tokens
    tokens: Int[np.ndarray, " tokens"]


@dataclasses.dataclass(eq=False)
class ScoredJob(Job):
    targets: list[Target] = dataclasses.field(default_factory=list)


class Readout:
    """Each pair's sum so far."""

    def __init__(self, bound: Bound, structure: Any, pairs: int) -> None:
        self.bound = bound
        self.prefill, self._head = (
            functools.partial(program, bound.weights) for program in _programs_for(structure)
        )
        self._logprobs, self._greedy = np.zeros(pairs), np.ones(pairs, bool)
        self._coming: collections.deque[tuple[np.ndarray, Any]] = collections.deque()

    def add(self, x: Stream, wanted: Int32[np.ndarray, "3 N"]) -> None:
        """`wanted` holds pairs, the places in `x` that predict their tokens, and those tokens."""
        most = power_of_two(_LOGITS_AT_ONCE // self.bound.model.vocabulary + 1) // 2
        most = max(min(most, x.shape[0] * x.shape[1]), _FEW_PLACES)
        while left := wanted.shape[1]:
            size = most if 4 * left > most else _FEW_PLACES
            now, wanted = np.split(wanted, [size], axis=1)
            places, tokens = np.pad(now[1:], ((0, 0), (0, size - now.shape[1])))
            self._coming.append((now[0], self._head(x, places, tokens)))
            self._read(leaving=_CALLS_AHEAD)

    def totals(self) -> tuple[Float[np.ndarray, " pairs"], Bool[np.ndarray, " pairs"]]:
        self._read(leaving=0)
        return self._logprobs, self._greedy

    def _read(self, leaving: int) -> None:
        while len(self._coming) > leaving:
            pairs, results = self._coming.popleft()
            logprobs, greedy = (np.asarray(x)[: len(pairs)] for x in results)
            np.add.at(self._logprobs, pairs, logprobs)
            self._greedy[pairs[~greedy]] = False


class ScoringStage(Stage):
    def __init__(self, readout: Readout, rows: int, capacity: int) -> None:
        super().__init__(readout.bound, None, rows, capacity)
        self.readout = readout

    def advance(
        self,
        tokens: Int32[np.ndarray, "B T"],
        counts: Int32[np.ndarray, " B"],
        stale: Bool[np.ndarray, " B"] | None,
        packed: int | None,
    ) -> None:
        x, self.cache = self.readout.prefill(self.cache, tokens, counts, stale, packed)
        widths = counts if packed else np.full_like(counts, tokens.shape[1])
        firsts, wanted = np.cumsum(widths) - widths, [np.zeros((3, 0), np.int32)]
        for row, job in self.working:
            assert isinstance(job, ScoredJob)
            for pair, start, ids in job.targets:
                places = np.arange(max(start, job.done), job.done + counts[row])
                in_x = firsts[row] + places - job.done
                wanted.append(np.stack([np.full_like(places, pair), in_x, ids[places - start]]))
        self.readout.add(x, np.concatenate(wanted, axis=1, dtype=np.int32))


@functools.lru_cache(maxsize=16)
def _programs_for(structure: Any) -> tuple[Any, Any]:
    jit = functools.partial(program_of, structure)
    return jit(prefill_for_scores, donate_argnums=1, static_argnums=5), jit(read_scores)


def prefill_for_scores(
    model: Decoder,
    cache: Cache,
    tokens: Int32[Array, "B T"],
    counts: Int32[Array, " B"],
    stale: Bool[Array, " B"] | None,
    packed: int | None,
    *,
    tap: Tap | None,
) -> tuple[Stream, Cache]:
    cache = cache if stale is None else caches.clear_rows(cache, stale)
    with refusing_state("score", model):
        return model.advance(tokens, counts, cache, tap, packed)


def read_scores(
    model: Decoder,
    x: Stream,
    places: Int32[Array, " N"],
    tokens: Int32[Array, " N"],
    *,
    tap: Tap | None,
) -> tuple[Float[Array, " N"], Bool[Array, " N"]]:
    with refusing_state("score", model):
        logits = model.logits(x.reshape(-1, 1, x.shape[-1])[places], tap)[:, 0]
    logprobs = jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, None], axis=1)[:, 0]
    return Split(model.mesh).constrain((logprobs, logits.argmax(axis=-1) == tokens), "")
