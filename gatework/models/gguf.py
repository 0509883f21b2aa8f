"""How a family says what llama.cpp's converter makes of it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, Protocol

import numpy as np
from flax import nnx

from gatework.layers import Decoder
from gatework.models.config import Config

type Entries = dict[str, Any]
type Shapes = Mapping[str, tuple[int, ...]]

# The names that most architectures use. See `Family.tensors` for the notation.
GGUF_TENSORS = {
    "embed": "token_embd",
    "norm": "output_norm",
    "head": "output",
    "mixer_norm": "attn_norm",
    "mixer.qkv": "attn_q + attn_k + attn_v | attn_qkv",
    "mixer.q_norm": "attn_q_norm",
    "mixer.k_norm": "attn_k_norm",
    "mixer.out": "attn_output",
    "ffn_norm": "ffn_norm",
    "ffn.gate_up": "ffn_gate + ffn_up",
    "ffn.down": "ffn_down",
    "ffn.router": "ffn_gate_inp",
    "ffn.experts.gate_up": "ffn_gate_exps.weight + ffn_up_exps.weight | ffn_gate_up_exps.weight",
    "ffn.experts.down": "ffn_down_exps.weight",
}

EXPERT_KEYS = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}


class Header:
    """A file's keys, without their architecture's prefix, and the shapes of its tensors.

    Attributes:
        unread: the keys that nothing has asked for, which the reader then warns of or refuses.
    """

    def __init__(self, metadata: Mapping[str, Any], architecture: str, shapes: Shapes) -> None:
        self.prefix, self.shapes = f"{architecture}.", shapes
        self.stated = Config({k: v for k, v in metadata.items() if k.startswith(self.prefix)})
        self.unread = {key.removeprefix(self.prefix) for key in self.stated}

    def _key(self, name: str) -> str:
        self.unread.discard(name)
        return self.prefix + name

    def get(self, name: str, default: Any = None) -> Any:
        return self.stated.get(self._key(name), default)

    def size(self, name: str, default: int | None = None, minimum: int = 1) -> int:
        return self.stated.size(self._key(name), default, minimum)

    def choice(self, name: str, supported: tuple[Any, ...]) -> Any:
        return self.stated.choice(self._key(name), supported)

    def for_layers(self, name: str, layers: int, default: int | None = None) -> list[int]:
        """A key holds one value for all layers, or one for each."""
        value = self.get(name, default)
        values = value[:layers] if isinstance(value, list) else [value] * layers
        if len(values) != layers or not all(isinstance(each, int) for each in values):
            raise ValueError(f"config: {self.prefix}{name} must give an integer for each layer.")
        return values

    def renamed(self, **names: str) -> Entries:
        return {new: value for new, old in names.items() if (value := self.get(old)) is not None}

    def rows(self, tensor: str) -> int:
        """1 if the tensor is missing, which is reported later, with any others."""
        return self.shapes.get(tensor, (1,))[0]

    def has(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.shapes)


class Edits(Protocol):
    """Edits to one layer's tensors, made as each is read. A tensor that is absent is skipped.

    A writer undoes them, last first.
    """

    def change(self, name: str, change: Callable[[np.ndarray], np.ndarray], run: int = 0) -> None:
        """`change` reorders rows, or is a `Recoding`. It gets a packed tensor's rows as bytes. It
        may instead reorder runs of `run` columns, and a tensor whose blocks those would cut is
        dequantized first."""

    def split(self, name: str, first: str, second: str, rows: int) -> None:
        """Makes two tensors of one. The first gets `rows` rows. A writer leaves them apart."""


@dataclasses.dataclass(frozen=True)
class Recoding:
    """A change of a float vector's values, in both directions."""

    read: Callable[[np.ndarray], np.ndarray]
    write: Callable[[np.ndarray], np.ndarray]

    def __call__(self, stored: np.ndarray) -> np.ndarray:
        return self.read(stored)


@dataclasses.dataclass(frozen=True)
class Gguf:
    """A writer reads its header back, and refuses a model that the header does not give again.

    Attributes:
        architectures: the `model_type` for each `general.architecture`.
        tensors: as `Family.tensors`, without `blk.N.`.
        keys: the key for each of the family's own entries of `config.json`, in both directions.
            A file must state an entry that the `model_type` has a default for, unless a pair
            gives the key and what llama.cpp assumes without it.
        entries: the entries that are worked out from a file's keys, given those read so far.
        stated: the keys that are worked out from a blank model. None removes one.
        restore: given a blank layer, undoes the converter's changes to its tensors.
        unused: as `Family.unused`.
        rope_divisors: whether llama.cpp reads a divisor for each frequency, `rope_freqs`.
        lacks: the entries of a config for which llama.cpp would not open the file.
        written_as: the architecture, perhaps another family's, for a `model_type` that has none.
    """

    architectures: Mapping[str, str]
    tensors: Mapping[str, str] = dataclasses.field(default_factory=GGUF_TENSORS.copy)
    _: dataclasses.KW_ONLY
    keys: Mapping[str, str | tuple[str, Any]] = dataclasses.field(default_factory=dict)
    entries: Callable[[Header, Entries], Entries] = lambda header, common: {}
    stated: Callable[[Decoder], Entries] = lambda model: {}
    restore: Callable[[Config, nnx.Module, Edits], None] = lambda config, layer, edits: None
    unused: Callable[[Config], str] = lambda config: ""
    rope_divisors: Literal["none", "optional", "required"] = "none"
    lacks: Callable[[Config], list[str]] = lambda config: []
    written_as: str | None = None


def lacks_biases(config: Config) -> list[str]:
    return [name for name in ("attention_bias", "conv_bias") if config.flag(name)]


def unpair_rope(config: Config, layer: nnx.Module, edits: Edits) -> None:
    """A `restore` for files whose rope turns neighbouring rows of a head, not its two halves."""
    heads, key_heads, size = config.heads()

    def halves(count: int, rows: np.ndarray) -> np.ndarray:
        turned, values = np.split(rows, [count * size])
        pairs = turned.reshape(count, size // 2, 2, -1)
        return np.concatenate([pairs.swapaxes(1, 2).reshape(turned.shape), values])

    for name, count in ("attn_q", heads), ("attn_k", key_heads), ("attn_qkv", heads + key_heads):
        for leaf in "weight", "bias":
            edits.change(f"{name}.{leaf}", functools.partial(halves, count))
