"""A call's keywords, over the checkpoint's defaults."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np
from jaxtyping import Array, Float, Int32

from gatework.generation import defaults
from gatework.generation.prompt_cache import PromptCache
from gatework.layers import Decoder
from gatework.layers.patching import PatchLike
from gatework.ops import checks

type Processor = Callable[
    [Int32[Array, " capacity"], Int32[Array, ""], Float[Array, " vocabulary"]],
    Float[Array, " vocabulary"],
]


class Options(TypedDict, total=False):
    """The keywords that `generate`, `stream` and `generate_tokens` share. None is the default."""

    max_new_tokens: int | Sequence[int] | None
    min_new_tokens: int | Sequence[int] | None
    temperature: float | Sequence[float] | None
    top_k: int | None
    top_p: float | Sequence[float] | None
    min_p: float | Sequence[float] | None
    seed: int | Sequence[int] | None
    repetition_penalty: float | Sequence[float] | None
    presence_penalty: float | Sequence[float] | None
    frequency_penalty: float | Sequence[float] | None
    logit_bias: Mapping[int, float] | None
    suppress_tokens: Iterable[int] | None
    processor: Processor | None
    n: int | None
    batch_size: int | None
    cache: PromptCache | None
    patch: PatchLike | None
    draft: Literal["lookup"] | Decoder | None
    draft_tokens: int | None


class Settings:
    """Reads each option from the call or else the checkpoint. An error says which of the two."""

    def __init__(self, op: str, model: Decoder, batch: int, options: Options) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            hint = f"see {list(Options.__annotations__)}"
            hint = "generate gives them, for ids too" if min(unknown) == "logprobs" else hint
            raise TypeError(f"{op}: unknown keyword {min(unknown)!r}; {hint}.")
        self.op, self.model, self.batch = op, model, batch
        self.given: dict[str, Any] = {name: x for name, x in options.items() if x is not None}
        self.stored = defaults.stored(model)

    def get(self, name: str, default: Any) -> Any:
        return self.given.get(name, self.stored.get(name, default))

    def source(self, name: str) -> str:
        """The start of an error about `name`."""
        return self.op if name in self.given else f"{self.op}: {defaults.FILE}"

    def floats(
        self, name: str, default: float, check: Callable[[str, str, Any], None]
    ) -> Float[np.ndarray, " B"]:
        check(self.source(name), name, self.get(name, default))
        return self._for_rows(name, np.asarray(self.get(name, default), np.float32))

    def counts(self, name: str, default: int) -> list[int]:
        values = self.get(name, default)
        values = np.array(values.tolist() if hasattr(values, "tolist") else values, object)
        rows = self._for_rows(name, values)
        for value in values.flat:
            checks.count(self.source(name), name, value, minimum=0)
        return list(map(int, rows))

    def _for_rows(self, name: str, values: np.ndarray) -> np.ndarray:
        if values.ndim:
            meaning = "one value, or one for each prompt"
            checks.shape(self.source(name), name, values, (self.batch,), meaning)
        return np.full(self.batch, values)
