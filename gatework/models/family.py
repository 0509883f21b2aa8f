"""What a family tells the rest of the library."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

from gatework.layers import Decoder
from gatework.models.config import Config
from gatework.models.gguf import Gguf, Shapes
from gatework.models.mlx import Mlx

type Tensors = Mapping[str, str]

# The names that most Hugging Face checkpoints use.
COMMON_TENSORS = {
    "embed": "embed_tokens",
    "norm": "norm",
    "head": "lm_head",
    "mixer_norm": "input_layernorm",
    "mixer.qkv": "self_attn.q_proj + self_attn.k_proj + self_attn.v_proj",
    "mixer.out": "self_attn.o_proj",
    "mixer.q_norm": "self_attn.q_norm",
    "mixer.k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn.gate_up": "mlp.gate_proj + mlp.up_proj",
    "ffn.down": "mlp.down_proj",
}

# What the tiny presets share.
TINY = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 4096,
}
TINY_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def stacked(module: str) -> tuple[str, str]:
    """MLX's names for `gate_up` and `down`: a tensor for each projection holds all experts."""
    gate, up, down = (f"{module}.{name}_proj.weight" for name in ("gate", "up", "down"))
    return f"[mlx] {gate} + {up}", f"[mlx] {down}"


@dataclasses.dataclass(frozen=True)
class Family:
    """
    Attributes:
        defaults: for each `model_type`, what transformers assumes for an entry left out.
        build: makes the model, with blank weights.
        tensors: a checkpoint's names for each module or weight, both without `layers.N.`.
            "a + b" joins tensors along the output axis, "a | b" gives alternatives, and "{e}"
            stands for each expert. A writer takes the first alternative, or one whose
            "[conditions] " hold: each is a format, a `model_type` or the class of a module above
            the weight.
        unused: a pattern for the tensors that checkpoints hold and text generation does not need.
        presets: configs by name, for `from_config`. Entries left out take the defaults.
        gguf: how its GGUF files differ, or None if it has none.
        spellings: the current name for each older name of an entry.
        per_layer: the entries that `per_layer_config` may change. `Config.for_layer` applies them.
        summed_norms: whether safetensors of these shapes hold 1 + w for a norm that scales by that.
        bos_for: a tokenizer must add BOS if its `model_type`, or else its class, starts so.
        mlx: what mlx-lm needs of a folder, or None if it lacks the family.
    """

    defaults: Mapping[str, Mapping[str, Any]]
    build: Callable[[Config], Decoder]
    tensors: Tensors
    unused: Callable[[Config], str] = lambda config: r".*\.rotary_emb\.inv_freq"
    presets: Mapping[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    gguf: Gguf | None = None
    spellings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    per_layer: Collection[str] = ()
    summed_norms: Callable[[Shapes], bool] = lambda shapes: False
    bos_for: tuple[str, ...] = ()
    mlx: Mlx | None = None

    def __post_init__(self) -> None:
        if not (self.defaults and _maps_to(self.defaults, Mapping)):
            raise TypeError("Family: defaults must map each model_type to a dict of its entries.")
        for name in "build", "unused", "summed_norms":
            if not callable(getattr(self, name)):
                raise TypeError(f"Family: {name} must be a function.")
        if not _maps_to(self.tensors, str):
            raise TypeError("Family: tensors must map paths to names, as COMMON_TENSORS does.")
        if not _maps_to(self.presets, Mapping):
            raise TypeError("Family: presets must map each name to a dict in config.json form.")
        for name, kind in ("gguf", Gguf), ("mlx", Mlx):
            if not isinstance(getattr(self, name), kind | None):
                raise TypeError(f"Family: {name} must be a gw.models.{kind.__name__}, or None.")
        for name in self.defaults:
            if name.endswith("_text"):
                raise ValueError(f"Family: leave '_text' out of {name!r}; both forms then load.")
        used = [str(config.get("model_type")) for config in self.presets.values()]
        for name in *used, *(self.gguf.architectures.values() if self.gguf else ()):
            if name.removesuffix("_text") not in self.defaults:
                raise ValueError(
                    f"Family: a preset or GGUF architecture has model_type={name!r}, which is not "
                    f"among those of defaults: {', '.join(self.defaults)}."
                )


def _maps_to(table: object, kind: type) -> bool:
    return isinstance(table, Mapping) and all(
        isinstance(name, str) and isinstance(value, kind) for name, value in table.items()
    )
