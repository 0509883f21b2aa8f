import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import gatework as gw
from tests.checkpoints import assert_logits, config_of, expected, model_of, quick_for
from tests.conftest import kernels_runnable
from tests.models.conftest import drawn, tiny

HYBRID = "qwen3_5_moe"


@pytest.mark.parametrize("name", quick_for(["llama", HYBRID], "llama"))
def test_mask_last_only_and_log_probs(name):
    model, (tokens, logits) = model_of(name), expected(name)
    mask = np.array([[0, 0, 1, 1, 0, 1], [1, 1, 1, 1, 0, 0]], bool)
    padded = np.full(mask.shape, 9999)
    padded[mask] = [*tokens[0, :3], *tokens[1, :4]]
    assert_logits(model(padded, mask=mask)[mask], np.concatenate([logits[0, :3], logits[1, :4]]))
    last, _ = model.extend(padded, model.init_cache(2, 4), mask=mask, last_only=True)
    assert_logits(last, np.stack([logits[0, 2:3], logits[1, 3:4]]))

    scores = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    scores = np.take_along_axis(scores[:, :-1], tokens[:, 1:, None], axis=-1)[..., 0]
    assert_logits(gw.log_probs(model, tokens), scores)
    masked = [[0, 0, scores[0, 0], 0, scores[0, 1]], [*scores[1, :3], 0, 0]]
    assert_logits(gw.log_probs(model, padded, mask=mask), masked)


@pytest.mark.exhaustive
def test_log_probs_never_holds_all_logits():
    model = drawn(tiny("llama", vocab_size=2**16), "bfloat16")
    program = jax.jit(gw.log_probs).lower(model, np.zeros((1, 4096), np.int32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4096 * 2**16


@pytest.mark.parametrize("size", quick_for([1, 3, 8, 16], 3))
def test_a_ring_cache_keeps_its_window(size):
    model, (tokens, logits) = model_of("gemma4"), expected("gemma4")
    cache = model.init_cache(2, 1000)
    assert [layer.keys.shape[1] for layer in cache.layers] == [4, 1000]
    for start in range(0, 16, size):
        piece, cache = model.extend(tokens[:, start : start + size], cache)
        assert_logits(piece, logits[:, start : start + size])


def test_extend_leaves_the_cache_usable_and_refuses_to_overflow():
    model, (tokens, logits) = model_of("llama"), expected("llama")
    _, cache = model.extend(tokens[:, :3], model.init_cache(2, 6))
    for _ in range(2):
        piece, full = model.extend(tokens[:, 3:6], cache)
        assert_logits(piece, logits[:, 3:6])
    with pytest.raises(ValueError, match=r"9 tokens.*max_length"):
        model.extend(tokens[:, :3], full)
    with pytest.raises(Exception, match=r"9 tokens.*max_length"):
        jax.block_until_ready(jax.jit(lambda cache: model.extend(tokens[:, :3], cache))(full))
    unchecked = jax.jit(lambda cache: model.extend(tokens[:, :3], cache, check=False))
    assert np.isnan(unchecked(full)[0]).all()


@pytest.mark.exhaustive
def test_a_model_runs_through_the_kernels():
    model, (tokens, logits) = gw.replace(model_of(HYBRID), backend="gpu"), expected(HYBRID)
    cache = model.init_cache(1, 8)
    for length, delta in (3, "gated_delta"), (1, "gated_delta_step"):
        calls = gw.explain(model.extend, tokens[:1, :length], cache)
        assert {call.op for call in calls if call.backend == "gpu"} == {"route", "experts", delta}
    with kernels_runnable():
        first, cache = model.extend(tokens[:1, :3], cache)
        second, _ = model.extend(tokens[:1, 3:4], cache)
        assert_logits(np.concatenate([first, second], axis=1), logits[:1, :4])


@pytest.mark.exhaustive
def test_a_step_through_the_inputs_kernel_matches_the_forward_pass():
    heads = {"linear_num_key_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
    model = drawn(tiny("qwen3.5", **heads))
    tokens, named = np.arange(12).reshape(2, 6), gw.replace(model, backend="gpu")
    _, cache = model.extend(tokens[:, :4], model.init_cache(2, 8))
    assert ("delta_inputs", "gpu") in [
        c[:2] for c in gw.explain(named.extend, tokens[:, :1], cache)
    ]
    logits = np.asarray(model(tokens))
    with kernels_runnable():
        for place in 4, 5:
            step, cache = named.extend(tokens[:, place, None], cache)
            assert_logits(step, logits[:, place, None])


def test_a_named_backend_is_refused_where_it_cannot_run():
    model = gw.replace(model_of("llama"), backend="gpu")
    for call in model, lambda tokens: gw.generate_tokens(model, tokens):
        with jax.default_device(jax.devices("cpu")[0]), pytest.raises(ValueError, match="is a CPU"):
            call([[1]])
    with pytest.raises(ValueError, match=r"backend='tpu': the device is a [CG]PU"):
        gw.replace(model, backend="tpu")([[1]])


@pytest.mark.exhaustive
def test_sites_are_captured_patched_and_rounded():
    model, (tokens, logits) = model_of(HYBRID), expected(HYBRID)
    out, sites = gw.capture(model, tokens, "*")
    kinds = "mixer", "routing", "ffn", "residual"
    assert list(sites) == ["embed", *(f"layers.{n}.{k}" for n in range(2) for k in kinds), "logits"]
    assert_logits(out, logits)
    branches = sites["layers.0.mixer"] + sites["layers.0.ffn"]
    assert_logits(sites["embed"] + branches, sites["layers.0.residual"])

    swapped, _ = gw.capture(model, tokens, [], patch={"layers.0.residual": lambda x: x[::-1]})
    assert_logits(swapped, logits[::-1])

    coarse = gw.replace(model, precision=gw.Precision(sites={"layers.1.mix*": "float8_e5m2"}))
    rounded = gw.capture(coarse, tokens, "layers.1.mixer")[1]["layers.1.mixer"]
    cast = np.asarray(sites["layers.1.mixer"]).astype("float8_e5m2").astype(np.float32)
    assert np.mean(rounded == cast) > 0.99


@pytest.mark.exhaustive
def test_the_policy_rounds_what_is_stored():
    policy = gw.Precision(state="bfloat16", kv_cache="bfloat16")
    model = gw.replace(model_of("qwen3_5"), precision=policy)
    delta, attention = model.extend(expected("qwen3_5")[0], model.init_cache(2, 72))[1].layers
    for stored in map(np.asarray, (delta.state, attention.keys, attention.values)):
        assert stored.any() and (stored == stored.astype(jnp.bfloat16)).all()
    assert model_of("qwen3_5").precision == gw.Precision()


@pytest.mark.exhaustive
def test_selection_bias_stays_float32_in_a_bfloat16_model():
    model = gw.from_config("tiny-lfm2-moe")
    ffn = model.layers[1].ffn
    ffn.router.weight[...] = jnp.zeros_like(ffn.router.weight[...])
    ffn.selection_bias[...] = jnp.array([7, 7.004, 7.008, 7.012, 0, 0, 0, 0])
    _, sites = gw.capture(gw.replace(model, dtype="bfloat16"), [[1]], "*.routing")
    assert sites["layers.1.routing"].indices.tolist() == [[[3, 2]]]


@pytest.mark.exhaustive
def test_lora_stands_in_for_a_linear_layer():
    model, tokens = drawn(tiny("llama", num_hidden_layers=1), "bfloat16"), [[1, 2, 3]]
    before, mixer = model(tokens), model.layers[0].mixer
    mixer.qkv = nnx.LoRA(64, 2, 128, base_module=mixer.qkv, rngs=nnx.Rngs(0))
    np.testing.assert_allclose(model(tokens), before, atol=0.05)
    only_lora = nnx.DiffState(0, nnx.LoRAParam)
    gradient = nnx.grad(lambda model: gw.log_probs(model, tokens).sum(), argnums=only_lora)(model)
    assert gradient["layers"][0]["mixer"]["qkv"]["lora_b"][...].any()


@pytest.mark.parametrize(
    ("preset", "billions"),
    [
        ("qwen3.5-9b", 8.95),
        ("qwen3.5-35b-a3b", 34.7),
        ("gemma-4-26b-a4b", 25.2),
        ("lfm2-8b-a1b", 8.3),
    ],
)
def test_presets_have_the_published_sizes(preset, billions):
    family, config = gw.models.registry.resolve(gw.models.PRESETS[preset])
    weights = sum(np.prod(blank.shape) for blank in jax.tree.leaves(family.build(config)))
    assert weights / 1e9 == pytest.approx(billions, abs=0.06)


@pytest.mark.exhaustive
def test_tiny_presets_build_and_follow_their_seed():
    for preset in (name for name in gw.models.PRESETS if name.startswith("tiny")):
        assert jax.eval_shape(lambda m: m([[1, 2]]), gw.from_config(preset)).shape == (1, 2, 256)
    first, same, other = (gw.from_config("tiny-llama", seed=s).embed.weight[...] for s in (0, 0, 1))
    assert (first == same).all() and (first != other).any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m([1, 2]), r"shape \(2,\); expected \[B, T\]"),
        (lambda m: m([[1.0]]), "tokens has dtype float"),
        (lambda m: m([[67]]), "tokens=67 must be an id from 0 to 66"),
        (lambda m: m({"input_ids": [[1]]}), "a mapping.*input_ids"),
        (lambda m: m([[-1]]), "tokens=-1"),
        (lambda m: m([[1, 2]], mask=[[True]]), "mask has shape"),
        (lambda m: m([[1] * 4097]), "4097 tokens is past the model's context of 4096"),
        (lambda m: m.extend([[1]], m.init_cache(2, 4)), "the batch of tokens"),
        (lambda m: m.extend([[1]], None), "cache must come from"),
        (lambda m: m.extend([[1]], model_of("qwen3_5").init_cache(1, 4)), "cache must come from"),
        (lambda m: m.extend([[1]], gw.replace(m, dtype="float16").init_cache(1, 4)), "this dtype"),
        (lambda m: m([[1, 2], [3]]), "rows of tokens differ in length"),
        (lambda m: m([[1], [3]], mask=[[1], [1, 0]]), "rows of mask differ in length"),
        (lambda m: gw.replace((m, None)), "model is a tuple"),
        (lambda m: gw.quantize((m, None), "q8_0"), "array_or_model is a tuple"),
        (lambda m: gw.generate_tokens((m, None), [[1]]), "model is a tuple"),
        (lambda m: gw.generate(m, "a prompt", None), "tokenizer is a str"),
        (lambda m: m.init_cache(1, 0), "max_length=0"),
        (lambda m: gw.replace(m, dtype="int8"), "dtype='int8'"),
        (lambda m: gw.replace(m, backend="metal"), "backend='metal'"),
        (
            lambda m: gw.replace(m, precision=gw.Precision(sites={"*.routing": "float16"})),
            "no site",
        ),
        (lambda m: gw.capture(m, [[1]], "layer.0"), "'layer.0' matches no site"),
        (lambda m: gw.from_config("qwen9"), "not a dict or a preset"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(model_of("llama"))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("llama", {"model_type": "mamba"}, "model_type='mamba' is not supported.*llama"),
        ("llama", {"hidden_act": "relu"}, "hidden_act='relu'"),
        ("llama", {"rope_scaling": {"type": "longrope"}}, "rope_type='longrope'"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("llama", {"num_key_value_heads": 3}, "multiple of num_key_value_heads=3"),
        ("llama", {"hidden_size": "32"}, "hidden_size='32'"),
        ("llama", {"per_layer_config": {"0": {"head_dim": 4}}}, "per_layer_config"),
        ("granitemoe", {"num_experts_per_tok": 6}, "more than num_local_experts=5"),
        ("qwen3", {"layer_types": ["full_attention", "chunked"]}, "layer_types='chunked'"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5", {"layer_types": ["full_attention"]}, "layer_types must list"),
        ("qwen3_5_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention='all'"),
        ("gemma4", {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config='skip'"),
        ("gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("lfm2", {"block_use_swiglu": False}, "block_use_swiglu"),
    ],
)
def test_unimplemented_options_are_refused_by_name(name, change, message):
    with pytest.raises(ValueError, match=message):
        gw.from_config(config_of(name) | change)


def test_a_model_prints_its_weights_and_html_stays_text():
    config = gw.models.PRESETS["tiny-llama"] | {"num_hidden_layers": 3, "hidden_size": 64}
    model = gw.quantize(drawn(config, "bfloat16"), {"*.down": "q8_0"})
    lines = [" ".join(line.split()) for line in str(model).splitlines()]
    assert lines[0].startswith("llama: 3 layers") and repr(model) == str(model)
    assert f"layers.N.ffn.down.weight 3 64 x {config['intermediate_size']} q8_0" in "".join(lines)
    model.config = model.config.updated({"model_type": "<script>"})
    assert "&lt;script&gt;" in model._repr_html_() and "<script>" not in model._repr_html_()
    assert "Decoder" in repr(jax.tree.map(lambda weight: weight.nbytes, model))
