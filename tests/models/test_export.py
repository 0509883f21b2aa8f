import sys

import jax
import numpy as np
import pytest

import gatework as gw
from tests.checkpoints import FIXTURES, assert_logits, expected, model_of
from tests.exported import assert_names_no_folder, run_with_jax_alone
from tests.files import files_limited_to


@pytest.mark.parametrize(
    "names",
    [
        ["llama"],
        pytest.param(["qwen3_5_moe"], marks=[pytest.mark.exhaustive, pytest.mark.versions]),
        pytest.param(
            ["qwen3", "granitemoe", "gemma4_e_multimodal", "gemma4_moe", "lfm2_moe"],
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_jax_alone_runs_an_exported_model(tmp_path, names):
    for name in names:
        gw.export(tmp_path / name, model_of(name))
        assert_names_no_folder(tmp_path / name)
    calls = {tmp_path / name: [expected(name)[0].astype(np.int32)] for name in names}
    for name, [logits] in zip(names, run_with_jax_alone(calls), strict=True):
        assert_logits(logits, expected(name)[1])


@pytest.mark.filterwarnings("ignore:quantize. the group size")
@pytest.mark.exhaustive
def test_one_file_takes_weights_masks_and_every_size(tmp_path):
    config = gw.models.PRESETS["tiny-granitemoe"] | {"max_position_embeddings": 300}
    model = gw.from_config(config | {"num_hidden_layers": 1}, dtype="float32", quantize="affine4")
    gw.export(tmp_path / "model", model, mask=True, weights=False)
    loaded, weights = gw.graphs.load(tmp_path / "model"), jax.tree.leaves(model)
    random = np.random.default_rng(0)
    for shape in (1, 1), (2, 300):  # one token, and several blocks of attention
        tokens, mask = random.integers(256, size=shape, dtype=np.int32), random.random(shape) < 0.9
        assert mask.any()
        assert_logits(loaded(weights, tokens, mask)[mask], model(tokens, mask=mask)[mask])
    with pytest.raises(ValueError, match=r"\(1, 301\) for .* within its context"):
        loaded(weights, np.zeros((1, 301), np.int32), np.ones((1, 301), bool))


def test_weights_past_a_files_size_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules[gw.export.__module__], "_MOST_BUILT_IN", 1000)
    with pytest.raises(ValueError, match="Pass weights=False"):
        gw.export(tmp_path / "model", model_of("llama"))
    assert not (tmp_path / "model").exists()


def test_an_export_survives_a_full_disk(tmp_path):
    (tmp_path / "model").write_bytes(b"earlier")
    with pytest.raises(OSError, match="Could not write"), files_limited_to(5000), jax.disable_jit():
        gw.export(tmp_path / "model", model_of("llama"))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


@pytest.mark.versions
def test_a_model_that_the_first_release_exported_still_runs():
    """It was exported with weights=False, so the order of a model's leaves must hold too."""
    tokens, logits = expected("llama")
    loaded = gw.graphs.load(FIXTURES / "exported_llama.bin")
    assert_logits(loaded(jax.tree.leaves(model_of("llama")), tokens.astype(np.int32)), logits)
