"""A call's prompts and options, checked, and laid out for each sample."""

import collections
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from gatework.generation import defaults, sampling
from gatework.generation.drafts import drafted_for
from gatework.generation.lengths import most_new_tokens
from gatework.generation.options import Options, Settings
from gatework.generation.programs import RowArrays
from gatework.generation.prompt_cache import Ids, PromptCache
from gatework.generation.rules import history_for, rules_for
from gatework.layers.decoder import Decoder
from gatework.layers.patching import checked_patch
from gatework.ops import checks
from gatework.ops.backends import check_runnable


class Request:
    """Prompt p has the samples from p * n to p * n + n - 1."""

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
        self.op, self.model, self.ends = op, model, ends
        self.prompts = [self._checked(index, prompt) for index, prompt in enumerate(prompts)]
        lengths = [*map(len, self.prompts)]
        settings = Settings(op, model, len(lengths), options)
        self.n = checks.count(op, "n", settings.given.get("n", 1), minimum=1)
        self.grouped = "n" in settings.given  # even n=1 gives a list for each prompt
        if (batch_size := settings.given.get("batch_size")) is not None:
            batch_size = checks.count(op, "batch_size", batch_size, minimum=1)
        if logprobs is not None and checks.count(op, "logprobs", logprobs, 0) > model.vocabulary:
            raise ValueError(f"{op}: logprobs={logprobs} must be at most {model.vocabulary}.")
        if not isinstance(cache := settings.given.get("cache"), PromptCache | None):
            raise TypeError(f"{op}: cache is a {type(cache).__name__}; pass a gw.PromptCache.")
        self.batch_size, self.logprobs, self.cache = batch_size, logprobs, cache
        self.patches = checked_patch(op, model, settings.given.get("patch"))
        self.drafted = drafted_for(settings, self.patches)
        self.draws, self.top_k = sampling.resolve(settings, self.n)
        self.limits: list[int] = np.repeat(most_new_tokens(settings, lengths), self.n).tolist()
        self.rules = rules_for(settings, lengths, ends)
        self.cached_tokens = [0] * len(self.limits)
        # With a draft, for each new token: how many drafted ones it accepted, and rejected.
        self.verdicts: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
        if model.mesh is not None and model.mesh.is_multi_process and self.prompts:
            self.draws = multihost_utils.broadcast_one_to_all(self.draws)  # each drew its own seed
        defaults.warn_of_the_rest(model)

    def prompt_of(self, sample: int) -> Ids:
        return self.prompts[sample // self.n]

    @property
    def places(self) -> int:
        """The tokens of a row that one step takes."""
        return 1 + (self.drafted.tokens if self.drafted else 0)

    def need_of(self, sample: int) -> int:
        """The most tokens that its row may come to, with drafts that pass its limit."""
        most = len(self.prompt_of(sample)) + self.limits[sample] + self.places - 1
        return min(most, self.model.context)

    def arrays_of(self, samples: Sequence[int], capacity: int) -> RowArrays:
        """What rows start with, as NumPy arrays."""
        prompts, places = [*map(self.prompt_of, samples)], np.array(samples)
        last: Any = np.array([prompt[-1] for prompt in prompts], np.int32)
        by_prompt = tuple(ban.until for ban in self.rules.bans), self.rules.penalties
        lookup = self.drafted is not None and self.drafted.draft is None
        return RowArrays(
            last,
            history_for(self.rules, prompts, self.model.vocabulary, capacity, lookup),
            jax.tree.map(lambda x: x[places], self.draws),
            *jax.tree.map(lambda x: x[places // self.n], by_prompt),
        )

    def _checked(self, index: int, prompt: Any) -> Ids:
        ids, name = np.asarray(prompt), f"prompt {index}"
        if ids.size == 0:
            raise ValueError(f"{self.op}: {name} is empty; it needs at least one token.")
        if ids.ndim != 1 or not np.issubdtype(ids.dtype, np.integer):
            raise TypeError(f"{self.op}: {name} is not a list of ids; pass a list of such lists.")
        if len(ids) >= self.model.context:
            what = f"{self.op}: {name}, of {len(ids)} tokens, with one new token"
            raise ValueError(f"{self.model.past_context(what)} Shorten it.")
        self.model.check_ids(self.op, f"{name}'s token", ids)
        return ids.astype(np.int32)
