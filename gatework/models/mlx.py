"""How a family says what mlx-lm needs of a folder."""

import dataclasses
from collections.abc import Callable, Collection

from gatework.layers import Decoder
from gatework.models.gguf import Entries


@dataclasses.dataclass(frozen=True)
class Mlx:
    """A writer refuses a model that its config would not give again, as mlx-lm reads it.

    Attributes:
        entries: for a blank model, what mlx-lm needs in `config.json` beyond transformers' entries.
        ignores: the entries that change the arithmetic, and that mlx-lm does not read.
        prefix: comes before `model.` and `lm_head.` in its names.
    """

    entries: Callable[[Decoder], Entries] = lambda model: {}
    ignores: Collection[str] = ()
    prefix: str = ""
