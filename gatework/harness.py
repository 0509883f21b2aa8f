"""gatework as a model of lm-evaluation-harness, which the extra `harness` installs.

python -m gatework.harness run --model gatework --model_args pretrained=MODEL --tasks TASK
"""

import collections
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gatework.checkpoints import load
from gatework.generation import generate, score
from gatework.generation.prompts import encode, encode_pair, opening_token, rendered
from gatework.layers.decoder import Decoder
from gatework.ops import checks

try:
    from lm_eval import utils
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.model import LM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
except ModuleNotFoundError as error:
    error.add_note("gatework.harness needs lm-evaluation-harness: install the extra `harness`.")
    raise

__all__ = ["GateworkLM"]

_OP = "GateworkLM"


@register_model("gatework")
class GateworkLM(LM):
    """
    Args:
        pretrained: a model, or what `gw.load` takes.
        tokenizer: goes with a model.
        max_length: the most tokens that the model sees at once. By default, its context.
        batch_size: the most rows in flight. With "auto", or the harness's default of 1, that is
            what memory allows, up to `max_batch_size`.
        chat_options: variables for the chat template, such as `enable_thinking`.
        device: the harness always passes one. It is not used, since JAX chooses.
        loading: keywords of `gw.load`, such as `dtype` and `quantize`.
    """

    def __init__(
        self,
        pretrained: Any,
        tokenizer: Any = None,
        *,
        max_length: int | None = None,
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        chat_options: Mapping[str, Any] | None = None,
        device: str | None = None,
        **loading: Any,
    ) -> None:
        super().__init__()
        if not isinstance(pretrained, Decoder):
            pretrained, stored = load(pretrained, **loading)
            tokenizer = stored if tokenizer is None else tokenizer
        elif loading:
            raise TypeError(f"{_OP}: {min(loading)} is for gw.load, and this model is loaded.")
        if not hasattr(tokenizer, "eos_token_id"):
            raise TypeError(f"{_OP}: tokenizer={tokenizer!r:.60}; pass a transformers one.")
        self.model, self.tokenizer, self.chat_options = pretrained, tokenizer, chat_options or {}
        max_length = pretrained.context if max_length is None else max_length
        self.max_length = checks.count(_OP, "max_length", max_length, minimum=1)
        if self.max_length > pretrained.context:
            raise ValueError(pretrained.past_context(f"{_OP}: max_length={max_length}"))
        is_free = str(batch_size).partition(":")[0] in ("auto", "1")
        self.batch_size = max_batch_size if is_free else int(batch_size)

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        texts = (request.args for request in requests)
        pairs = [encode_pair(_OP, self.tokenizer, start, rest, {}) for start, rest in texts]
        for index, (_, continuation) in enumerate(pairs):
            if len(continuation) > self.max_length:
                raise ValueError(
                    f"{_OP}: the continuation of request {index} has {len(continuation)} tokens, "
                    f"and max_length is {self.max_length}."
                )
        rooms = [self.max_length + 1 - len(continuation) for _, continuation in pairs]
        contexts = _cut([context for context, _ in pairs], rooms)
        return self._scores(contexts, [continuation for _, continuation in pairs])

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        owners, contexts, continuations = [], [], []
        opening = opening_token(_OP, self.tokenizer)
        for index, request in enumerate(requests):
            ids = encode(_OP, self.tokenizer, request.args[0], {})
            for window in utils.get_rolling_token_windows(ids, opening, self.max_length, 1):
                context, continuation = utils.make_disjoint_window(window)
                owners.append(index)
                contexts.append(context)
                continuations.append(continuation)
        logprobs = [logprob for logprob, _ in self._scores(contexts, continuations)]
        return np.bincount(np.array(owners, int), logprobs, len(requests)).tolist()

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        alike = collections.defaultdict(list)
        for index, request in enumerate(requests):
            alike[json.dumps(request.args[1], sort_keys=True)].append(index)
        texts: dict[int, str] = {}
        for members in alike.values():
            prompts = [requests[index].args[0] for index in members]
            answers = self._answers(prompts, requests[members[0]].args[1])
            texts.update(zip(members, answers, strict=True))
        return [texts[index] for index in range(len(requests))]

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        options = {**self.chat_options, "continue_final_message": not add_generation_prompt}
        return rendered(_OP, self.tokenizer, chat_history, options)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """The harness stores it with the results, and passes a name here alone."""
        if isinstance(chat_template, str) and chat_template:
            self.chat_options = {**self.chat_options, "chat_template": chat_template}
        name = self.chat_options.get("chat_template")
        return self.tokenizer.get_chat_template(name) if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        """The harness keeps prompts in its cache under this name."""
        template = json.dumps([self.tokenizer.chat_template, self.chat_options], default=str)
        return f"gatework-{utils.hash_string(template)[:16]}"

    def _scores(self, contexts: list[list[int]], continuations: list[list[int]]) -> list[Any]:
        scores = score(self.model, None, contexts, continuations, batch_size=self.batch_size)
        return [*map(tuple, scores)]

    def _answers(self, prompts: list[str], settings: dict[str, Any]) -> list[str]:
        options = dict(normalize_gen_kwargs(settings))
        stop, limit = [text for text in options.pop("until") if text], options.pop("max_gen_toks")
        if limit >= self.max_length:
            raise ValueError(f"{_OP}: max_gen_toks={limit} leaves no room in {self.max_length=}.")
        if options.pop("do_sample"):
            # The harness seeds NumPy's global generator.
            options = {"temperature": 1.0, "seed": np.random.randint(2**31)} | options
        else:
            options["temperature"] = 0.0
        if options.get("num_beams") == 1:
            del options["num_beams"]
        ids = [encode(_OP, self.tokenizer, prompt, {}) for prompt in prompts]
        ids = _cut(ids, [self.max_length - limit] * len(ids))
        options |= {"stop": stop, "max_new_tokens": limit, "batch_size": self.batch_size}
        return [result.text for result in generate(self.model, self.tokenizer, ids, **options)]


def _cut(contexts: list[list[int]], rooms: list[int]) -> list[list[int]]:
    """From the left, as the harness's own models do."""
    pairs = list(zip(contexts, rooms, strict=True))
    if count := sum(len(context) > room for context, room in pairs):
        warnings.warn(f"{_OP}: {count} contexts lose their start to max_length.", stacklevel=3)
    return [context[-room:] for context, room in pairs]


if __name__ == "__main__":
    cli_evaluate()
