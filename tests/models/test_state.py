"""A model is an NNX module like any other: state is carried, and it runs without jit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import gatework as gw
from tests.checkpoints import NAMES, assert_logits, expected, model_of, quick_for

TOKENS = np.array([[1, 2, 3]])


class Count(nnx.Variable):
    pass


class Counting(nnx.Module):
    def __init__(self, layer, count=None):
        self.layer, self.count = layer, Count(jnp.int32(0)) if count is None else count

    def __call__(self, x):
        self.count[...] += 1
        return self.layer(x)


class Sowing(nnx.Module):
    def __init__(self, layer):
        self.layer = layer

    def __call__(self, x):
        self.sow(nnx.Intermediate, "seen", out := self.layer(x))
        return out


def wrapped(wrap, *places, **settings):
    model = gw.replace(model_of("llama"), **settings)
    for place in places:
        model.layers[place].ffn.down = wrap(model.layers[place].ffn.down)
    return model


def with_dropout(**settings):
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    return wrapped(lambda layer: nnx.Sequential(layer, dropout), 0, **settings)


CALLS = {
    "call": lambda model: model(TOKENS),
    "extend": lambda model: model.extend(TOKENS, model.init_cache(1, 4)),
    "log_probs": lambda model: gw.log_probs(model, TOKENS),
    "capture": lambda model: gw.capture(model, TOKENS, "embed"),
    "nnx.jit": nnx.jit(lambda model: model(TOKENS)),
    "remat": nnx.grad(lambda model: model(TOKENS).sum()),
}


@pytest.mark.parametrize("call", quick_for(CALLS, "extend"))
def test_a_counter_that_two_layers_share_counts_every_call(call):
    count = Count(jnp.int32(0))
    model = wrapped(lambda layer: Counting(layer, count), 0, 1, remat=call == "remat")
    for calls in 2, 4:
        CALLS[call](model)
        assert count[...] == calls


def test_dropout_draws_the_masks_that_it_would_alone():
    model, alone = with_dropout(), nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    for _ in range(2):
        branch = gw.capture(model, TOKENS, "layers.0.ffn")[1]["layers.0.ffn"]
        np.testing.assert_array_equal(branch == 0, alone(jnp.ones(branch.shape)) == 0)


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
def test_sown_values_reach_the_caller():
    model = wrapped(Sowing, 1)
    sites = gw.capture(model, TOKENS, "layers.1.ffn")[1]
    [seen] = model.layers[1].ffn.down.seen.get_value()
    np.testing.assert_array_equal(seen, sites["layers.1.ffn"])


@pytest.mark.exhaustive
@pytest.mark.skipif(not hasattr(nnx, "capture"), reason="this Flax has no capture")
def test_flax_captures_sown_values():
    _, found = nnx.capture(lambda model: model(TOKENS), nnx.Intermediate)(wrapped(Sowing, 1))
    [seen] = jax.tree.leaves(found)
    assert_logits(seen, gw.capture(model_of("llama"), TOKENS, "*.1.ffn")[1]["layers.1.ffn"])


@pytest.mark.parametrize(
    "call",
    [
        lambda model: gw.generate_tokens(model, TOKENS, max_new_tokens=2),
        lambda model: gw.precision.compare(model, model, TOKENS),
        lambda model: gw.precision.audit(model, TOKENS),
    ],
)
def test_state_that_cannot_be_carried_is_refused(call):
    with pytest.raises(ValueError, match=r"ffn\.down\..*count changes.*model\.eval"):
        call(with_dropout())


def test_an_export_or_a_looping_head_refuses_state(tmp_path):
    with pytest.raises(ValueError, match=r"export: .*count changes"):
        gw.export(tmp_path / "model.bin", with_dropout())
    model = gw.replace(model_of("llama"))
    model.norm = Counting(model.norm)
    model.norm.weight = model.norm.layer.weight
    with pytest.raises(ValueError, match=r"log_probs: norm\.count changes"):
        gw.log_probs(model, TOKENS)


def test_dropout_that_is_switched_off_changes_nothing():
    model, (tokens, logits) = with_dropout(), expected("llama")
    model.eval()
    assert_logits(jax.jit(lambda: model(tokens))(), logits)


def test_the_backend_is_one_setting():
    model = gw.replace(model_of("qwen3_5_moe"))
    assert {call.reason for call in gw.explain(model, TOKENS)} != {"requested"}
    model.backend = "xla"
    calls = gw.explain(model, TOKENS)
    assert {call.reason for call in calls} == {"requested"} and "linear" in {c.op for c in calls}
    model.backend = "metal"
    with pytest.raises(ValueError, match=r"model\.backend='metal'"):
        model(TOKENS)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NAMES)
def test_a_model_runs_without_jit(name):
    model, (tokens, logits) = model_of(name), expected(name)
    with jax.disable_jit():
        assert_logits(model(tokens[:, :2]), logits[:, :2])
        if name != "llama":
            assert_logits(model.extend(tokens[:, :1], model.init_cache(2, 2))[0], logits[:, :1])
            assert np.isfinite(gw.log_probs(model, tokens[:, :2])).all()
