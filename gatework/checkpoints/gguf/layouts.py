"""llama.cpp's names for tensors, and how to undo what its converter does to them."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from gatework.checkpoints.checkpoint import Part
from gatework.checkpoints.gguf.configs import ROPE_DIVISORS
from gatework.checkpoints.joining import dequantized
from gatework.checkpoints.matching import Tensor
from gatework.layers import Decoder
from gatework.layers.delta import GatedDelta
from gatework.models.config import Config

LAYERS = "blk"
# The same for every family. See `Family.tensors` for the notation.
TENSORS = {
    "embed": "token_embd",
    "norm": "output_norm | token_embd_norm",
    "head": "output",
    "mixer_norm": "attn_norm",
    "mixer.qkv": "attn_q + attn_k + attn_v | attn_qkv",
    "mixer.q_norm": "attn_q_norm",
    "mixer.k_norm": "attn_k_norm",
    "mixer.in_proj": "attn_qkv + attn_gate + ssm_beta + ssm_alpha | shortconv.in_proj",
    "mixer.conv": "ssm_conv1d | shortconv.conv",
    "mixer.a_log": "ssm_a",
    "mixer.dt_bias": "ssm_dt.bias",
    "mixer.norm": "ssm_norm",
    "mixer.out": "attn_output | ssm_out | shortconv.out_proj",
    "mixer_out_norm": "post_attention_norm",
    "ffn_norm": "ffn_norm | post_attention_norm",
    "ffn.gate_up": "ffn_gate + ffn_up",
    "ffn.down": "ffn_down",
    "ffn.router": "ffn_gate_inp",
    "ffn.router_scale": "ffn_gate_inp.scale",
    "ffn.selection_bias": "exp_probs_b.bias",
    "ffn.expert_scale": "ffn_down_exps.scale",
    "ffn.experts.gate_up": "ffn_gate_exps.weight + ffn_up_exps.weight | ffn_gate_up_exps.weight",
    "ffn.experts.down": "ffn_down_exps.weight",
    "ffn.experts_norm": "pre_ffw_norm_2",
    "ffn.experts_out_norm": "post_ffw_norm_2",
    "ffn.shared.gate_up": "ffn_gate_shexp + ffn_up_shexp | ffn_gate + ffn_up",
    "ffn.shared.down": "ffn_down_shexp | ffn_down",
    "ffn.shared_gate": "ffn_gate_inp_shexp",
    "ffn.shared_out_norm": "post_ffw_norm_1",
    "ffn_out_norm": "post_ffw_norm",
    "scale": "layer_output_scale.weight",
    "per_layer.gate": "inp_gate",
    "per_layer.out": "proj",
    "per_layer.norm": "post_norm",
    "per_layer_embed": "per_layer_token_embd",
    "per_layer_proj": "per_layer_model_proj",
    "per_layer_norm": "per_layer_proj_norm",
}


def unused(config: Config, blocks: int) -> str:
    """Qwen3.5's draft layers follow the model's own, and Gemma's last layers borrow their keys."""
    layers, borrowers = config["num_hidden_layers"], config.get("num_kv_shared_layers", 0)
    drafts = "|".join(map(str, range(layers, min(blocks, 2 * layers))))
    borrowing = "|".join(map(str, range(layers - borrowers, layers)))
    return rf"{ROPE_DIVISORS}|blk\.({drafts})\..*|blk\.({borrowing})\.attn_[kv](_norm)?\..*"


def restored(model: Decoder, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tensors that read as Hugging Face's do. Their shapes are checked later, before they do."""
    result = dict(tensors)
    for index, layer in enumerate(model.layers):
        prefix = f"{LAYERS}.{index}."
        if model.config["model_type"] in ("llama", "granitemoe"):
            _unpair(result, prefix, *model.config.heads())
        elif isinstance(layer.mixer, GatedDelta):
            _unmerge(result, prefix, layer.mixer.parts)
            _group_heads(result, prefix, layer.mixer)
    return result


def _unpair(tensors: dict[str, Tensor], prefix: str, heads: int, key_heads: int, size: int) -> None:
    """llama.cpp turns neighbouring rows of a head together, where we turn its two halves."""

    def halves(count: int, rows: np.ndarray) -> np.ndarray:
        turned, values = np.split(rows, [count * size])
        pairs = turned.reshape(count, size // 2, 2, -1)
        return np.concatenate([pairs.swapaxes(1, 2).reshape(turned.shape), values])

    for name, count in ("attn_q", heads), ("attn_k", key_heads), ("attn_qkv", heads + key_heads):
        for leaf in "weight", "bias":
            _change(tensors, f"{prefix}{name}.{leaf}", functools.partial(halves, count))


def _unmerge(tensors: dict[str, Tensor], prefix: str, parts: tuple[int, ...]) -> None:
    """Newer converters join the four input projections of a delta layer into two."""
    for merged, first, second, cut in [
        ("attn_qkv_gate", "attn_qkv", "attn_gate", parts[0]),
        ("ssm_beta_alpha", "ssm_beta", "ssm_alpha", parts[2]),
    ]:
        if whole := tensors.pop(f"{prefix}{merged}.weight", None):
            for part, rows in (first, slice(cut)), (second, slice(cut, None)):
                name, count = f"{prefix}{part}.weight", len(range(whole.shape[0])[rows])
                tensors[name] = whole._replace(shape=(count, *whole.shape[1:]))
                _change(tensors, name, functools.partial(lambda rows, x: x[rows], rows))


def _group_heads(tensors: dict[str, Tensor], prefix: str, mixer: GatedDelta) -> None:
    """In a file, value head h reads key head h % Hk. Ours reads h // (Hv / Hk)."""
    (key_heads, key_size), (heads, size) = mixer.keys, mixer.values

    def grouped(x: np.ndarray) -> np.ndarray:
        return x.reshape(heads // key_heads, key_heads, -1).swapaxes(0, 1).reshape(x.shape)

    def after_keys(x: np.ndarray) -> np.ndarray:
        keys, values = np.split(x, [2 * key_heads * key_size])
        return np.concatenate([keys, grouped(values)])

    def columns(x: np.ndarray) -> np.ndarray:
        return x.reshape(len(x), heads // key_heads, key_heads, -1).swapaxes(1, 2).reshape(x.shape)

    out = tensors.get(f"{prefix}ssm_out.weight")
    if out and out.scheme and size % out.scheme.group_size:  # a block would straddle two heads
        tensors[out.name] = dequantized(out)
    for name in "attn_gate.weight", "ssm_beta.weight", "ssm_alpha.weight", "ssm_dt.bias":
        _change(tensors, prefix + name, grouped)
    _change(tensors, f"{prefix}attn_qkv.weight", after_keys)
    _change(tensors, f"{prefix}ssm_conv1d.weight", after_keys)
    _change(tensors, f"{prefix}ssm_out.weight", columns)
    _change(tensors, f"{prefix}ssm_a", lambda x: np.log(-grouped(x).astype(np.float64)))


def _change(
    tensors: dict[str, Tensor], name: str, change: Callable[[np.ndarray], np.ndarray]
) -> None:
    """A Q8_0 tensor's `change` gets its rows as bytes."""
    if (tensor := tensors.get(name)) is not None:

        def read() -> Part:
            return jax.tree.map(change, tensor.read())

        tensors[name] = tensor._replace(read=read, read_rows=None)
