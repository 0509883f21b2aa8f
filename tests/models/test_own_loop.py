"""A user's own decoding loop: in Python over `extend`, and from an exported file."""

import subprocess
import sys

import numpy as np
import pytest

import gatework as gw
from tests.checkpoints import NAMES, assert_logits, expected, model_of, quick_for
from tests.models.test_sharding import mesh_of
from tests.models.test_state import with_dropout


@pytest.mark.parametrize("how", quick_for(["frozen", "plain", "on a mesh"], "frozen"))
def test_a_donated_cache_is_written_in_place(how):
    model, (tokens, logits) = model_of("llama"), expected("llama")
    model = gw.replace(model, mesh=mesh_of(data=2, model=2)) if how == "on a mesh" else model
    extend = model.extend if how == "plain" else model.frozen_extend()
    cache, addresses = model.init_cache(2, 4), set()
    for place in range(4):
        out, cache = extend(tokens[:, place, None], old := cache, donate=True)
        assert_logits(out, logits[:, place, None])
        addresses.add(cache.layers[0].keys.addressable_data(0).unsafe_buffer_pointer())
    assert len(addresses) == 1
    with pytest.raises(ValueError, match="given up with donate=True"):
        extend(tokens[:, :1], old)
    with pytest.raises(ValueError, match=r"5 tokens.*max_length"):
        extend(tokens[:, :1], cache, donate=True)
    assert cache.lengths.tolist() == [4, 4]  # a call that is refused takes nothing


def test_a_frozen_extend_refuses_state():
    model = with_dropout()
    with pytest.raises(ValueError, match=r"frozen_extend: .*count changes"):
        model.frozen_extend()([[1]], model.init_cache(1, 4))


LOOP = """
import sys, jax, numpy as np
jax.config.update("jax_disable_most_optimizations", True)
exported = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read()))
sizes = {"batch": 2, "max_length": 16}
cache = [
    np.zeros([sizes.get(str(n), n) for n in x.shape], x.dtype) for x in exported.in_avals[1:]
]
tokens, step, found = np.load(sys.argv[2]), jax.jit(exported.call), []
for piece in np.split(tokens, [7, 8], axis=1):
    logits, cache = step(piece, cache)
    found.append(logits)
np.save(sys.argv[2], np.concatenate(found, axis=1))
assert "gatework" not in sys.modules
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [n for n in NAMES if n in ("gemma4", "lfm2", "qwen3_5_moe")])
def test_an_export_prefills_and_decodes_with_jax_alone(tmp_path, name):
    tokens, logits = expected(name)
    gw.export(tmp_path / "model.bin", model_of(name), cache=True)
    np.save(tmp_path / "data.npy", tokens[:, :9].astype(np.int32))
    command = [sys.executable, "-c", LOOP, "model.bin", "data.npy"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert_logits(np.load(tmp_path / "data.npy"), logits[:, 6:9])
