"""Models on 8 virtual CPU devices."""

import math
import re

import jax
import numpy as np
import pytest

import gatework as gw
from gatework.layers.weights import named_weights
from tests.checkpoints import FIXTURES, assert_logits, expected, model_of
from tests.models.conftest import drawn, tiny, watching_decode

pytestmark = pytest.mark.filterwarnings("ignore:quantize. the group size")

PROMPTS = [[5, 17, 3, 99, 41, 8, 200, 13, 7, 64, 2], [9, 250, 31]]
# For each family: a mesh, a format, and whether the quick suite runs it dense or quantized.
FAMILIES = {
    "llama": ({"data": 2, "model": 4}, "affine3", "dense"),
    "qwen3": ({"model": 8}, "affine8", None),
    "granitemoe": ({"expert": 8}, "q8_0", None),
    "qwen3.5": ({"data": 4, "model": 2}, "q8_0", None),
    "qwen3.5-moe": ({"data": 2, "model": 2, "expert": 2}, "affine4", None),
    "gemma4": ({"data": 2, "model": 2, "expert": 2}, "affine4", None),
    "lfm2": ({"model": 2, "expert": 4}, "affine6", None),
    "lfm2-moe": ({"data": 2, "expert": 4}, "q8_0", None),
}
ONE_KIND_OF_LAYER = "llama", "qwen3", "granitemoe"


def mesh_of(**axes):
    return jax.make_mesh(tuple(axes.values()), tuple(axes), devices=jax.devices("cpu"))


def share(tree):
    leaves = jax.tree.leaves(tree)
    return sum(x.addressable_shards[0].data.nbytes for x in leaves) / sum(x.nbytes for x in leaves)


def dequantized(model, config):
    """The same values, in a model that shares the program of the dense one."""
    plain = gw.from_config(config, dtype="float32")
    for (_, ours), (_, theirs) in zip(named_weights(plain), named_weights(model), strict=True):
        value = theirs.get_value()
        ours.set_value(value.dequantize() if isinstance(value, gw.Quantized) else value)
    return plain


def exchanged(text):
    """The most values that one collective of a compiled program gives a device."""
    results = re.findall(r"= (.*) (?:all-gather|all-to-all|all-reduce|collective-permute)\(", text)
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(results))
    return max(math.prod(map(int, shape.split(","))) for shape in shapes)


@pytest.mark.parametrize(
    ("family", "weights"),
    [
        pytest.param(family, weights, marks=() if weights == quick else pytest.mark.exhaustive)
        for family, (_, _, quick) in FAMILIES.items()
        for weights in ("dense", "quantized")
    ],
)
def test_a_mesh_changes_no_result(monkeypatch, family, weights):
    axes, format, _ = FAMILIES[family]
    settings = {"dtype": "float32", "quantize": format if weights == "quantized" else None}
    config = tiny(family, num_hidden_layers=1 if family in ONE_KIND_OF_LAYER else 2)
    whole = dequantized(gw.from_config(config, **settings), config)
    split = gw.from_config(config, **settings, mesh=mesh_of(**axes))
    steps = []

    def watch(decode, *arguments):
        if not steps:
            steps.append(decode.lower(*arguments).compile().as_text())
        return decode(*arguments)

    watching_decode(monkeypatch, split, watch)
    new = gw.generate_tokens(split, PROMPTS, max_new_tokens=6, eos=())
    rows = np.array([(p + n + [0] * 16)[:16] for p, n in zip(PROMPTS, new, strict=True)])
    logits = np.asarray(whole(rows))
    assert_logits(split(rows), logits)
    for prompt, tokens, row in zip(PROMPTS, new, logits, strict=True):
        assert row[len(prompt) - 1 :][:6].argmax(axis=-1).tolist() == tokens

    # Norms and routers are whole on every device, and weigh more in a tiny model.
    assert share(split) < axes.get("data", 1) / 8 + 0.04
    # Nothing larger than the batch's logits moves: no weight, and no cache.
    assert exchanged(steps[0]) <= 2 * 256


@pytest.mark.exhaustive
def test_odd_sizes_load_into_shards_under_the_callers_mesh():
    """Vocabulary 67 and 5 experts: the other axis of each weight is split."""
    mesh, (tokens, logits) = mesh_of(data=2, model=2, expert=2), expected("granitemoe")
    with jax.set_mesh(mesh):
        model, _ = gw.load(FIXTURES / "granitemoe", mesh=mesh)
        rows = jax.device_put(tokens[:, :9], jax.P("data"))
        first, cache = model.extend(rows, model.init_cache(2, 16))
        assert_logits(first + 0 * rows[..., None], logits[:, :9])
        scores = gw.log_probs(model, rows)
    assert_logits(scores, gw.log_probs(model_of("granitemoe"), tokens[:, :9]))
    assert share(model) < 0.3 and share(cache.layers) == 0.25


@pytest.mark.exhaustive
def test_a_sharded_model_is_quantized_and_moved():
    whole = drawn(tiny("granitemoe"), "bfloat16")
    split = gw.quantize(gw.replace(whole, mesh=mesh_of(model=8)), "affine4")
    moved = gw.replace(split, mesh=mesh_of(data=4, expert=2))
    assert share(split) < 0.17 and 0.5 < share(moved) < 0.53
    for ours, theirs in zip(
        *map(jax.tree.leaves, (moved, gw.quantize(whole, "affine4"))), strict=True
    ):
        np.testing.assert_array_equal(ours, theirs)


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match=r"axis 'tensor'.*'data', 'model', 'expert'"):
        gw.from_config("tiny-llama", mesh=mesh_of(tensor=8))
    with pytest.raises(TypeError, match=r"jax\.make_mesh"):
        gw.from_config("tiny-llama", mesh={"model": 8})
