import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import gatework as gw
from gatework.transforms.filling import Filling
from gatework.transforms.schemes import matrices
from tests.checkpoints import assert_logits
from tests.models.conftest import drawn, tiny

pytestmark = pytest.mark.filterwarnings("ignore:quantize. the group size")

TOKENS = np.arange(3, 15)[None]


def formats(model):
    values = {path: weight.get_value() for path, weight in matrices(model)}
    return {p: (v.format, v.group_size) for p, v in values.items() if isinstance(v, gw.Quantized)}


@pytest.mark.parametrize(("family", "format"), [("gemma4", "affine4"), ("qwen3.5-moe", "q8_0")])
@pytest.mark.exhaustive
def test_a_quantized_model_computes_with_the_dequantized_weights(family, format):
    dense = drawn(tiny(family))
    small = gw.quantize(dense, format)
    assert not formats(dense) and len(formats(small)) == len(list(matrices(dense)))
    for (_, ours), (_, packed) in zip(matrices(dense), matrices(small), strict=True):
        ours.set_value(packed.get_value().dequantize())
    logits = dense(TOKENS)
    assert_logits(small(TOKENS), logits)
    assert_logits(small.extend(TOKENS[:, :1], small.init_cache(1, 4))[0], logits[:, :1])


@pytest.mark.exhaustive
def test_defaults():
    with pytest.warns(match=r"layers\.0\.ffn\.experts\.down \(width 32\) has groups of 32") as seen:
        model = gw.from_config("tiny-qwen3.5-moe", quantize="affine4")
    assert len(seen) == 1 and seen[0].filename == __file__
    chosen = formats(model)
    assert chosen["embed.weight"] == chosen["head.weight"] == ("affine4", 64)
    assert chosen["layers.0.ffn.router.weight"] == ("affine8", 64)
    assert chosen["layers.0.ffn.experts.down"] == ("affine4", 32)
    trained = jax.tree.leaves(nnx.state(model, nnx.Param))
    assert max(leaf.size for leaf in trained) == model.layers[0].mixer.conv.weight.size
    assert model.embed(TOKENS, model.dtype).dtype == jnp.bfloat16


@pytest.mark.exhaustive
def test_a_width_that_no_group_divides_stays_dense():
    model = drawn(tiny("llama", intermediate_size=40))
    with pytest.warns(match=r"layers\.1\.ffn\.down\.weight \(width 40\) stays dense"):
        assert "layers.1.ffn.down.weight" not in formats(gw.quantize(model, "q8_0"))


@pytest.mark.parametrize("order", [list, reversed])
def test_the_narrowest_glob_wins(order):
    plan = {"layers.*": "affine4", "*.down": ("affine6", 128), "layers.1.mixer.*": None}
    chosen = formats(gw.quantize(drawn(tiny("llama")), dict(order(plan.items()))))
    assert chosen == {
        **{f"layers.0.mixer.{name}.weight": ("affine4", 64) for name in ("qkv", "out")},
        **{f"layers.{n}.ffn.gate_up.weight": ("affine4", 64) for n in (0, 1)},
        **{f"layers.{n}.ffn.down.weight": ("affine6", 128) for n in (0, 1)},
    }


def test_a_fused_projection_may_mix_formats():
    model = drawn(tiny("llama"))
    q, k, v = jax.device_put(np.split(np.asarray(model.layers[0].mixer.qkv.weight[...]), [64, 96]))
    q, k = (gw.quantize(part, "affine4") for part in (q, k))
    Filling(model, "float32").put("layers.0.mixer.qkv.weight", (q, k, v))
    x = np.random.default_rng(0).standard_normal((3, 64), np.float32)
    joined = np.concatenate([q.dequantize(), k.dequantize(), v])
    assert_logits(model.layers[0].mixer.qkv(x), x @ joined.T)
    assert formats(gw.quantize(model, {"*.0.*.qkv": "q8_0"}))["layers.0.mixer.qkv.weight"] == (
        "q8_0",
        32,
    )


def test_errors_name_the_cause():
    model = drawn(tiny("llama"), "bfloat16")
    with pytest.raises(ValueError, match=r"'layer\.0\.\*' matches no matrix"):
        gw.quantize(model, {"layer.0.*": "q8_0"})
    with pytest.raises(ValueError, match="format='int4' must be one of"):
        gw.from_config("qwen3.5-35b-a3b", quantize="int4")
    model.head.weight[...] *= 1e9
    with pytest.raises(ValueError, match=r"head\.weight reaches"):
        gw.quantize(model, {"head": "q8_0"})
