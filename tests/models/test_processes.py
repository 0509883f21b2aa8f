"""One model on a mesh that spans two processes."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import gatework as gw
from gatework.generation import sizing
from tests.checkpoints import FIXTURES, model_of
from tests.models.test_scheduler import LIMITS, SMALL_SHAPES, uneven

START = f"""
import sys, jax
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_disable_most_optimizations", True)
address = "127.0.0.1:" + sys.argv[1]
jax.distributed.initialize(
    address, 2, int(sys.argv[2]), coordinator_bind_address=address,
    cluster_detection_method="deactivate",
)
from {__name__} import host
host()
"""


def answers(model, seed):
    """Through pages, packed prefill, refilled rows and a prompt cache."""
    options = {"max_new_tokens": LIMITS, "eos": (), "top_k": 9, "repetition_penalty": 1.3}
    options |= {"seed": seed, "logprobs": 0, "cache": gw.PromptCache()}
    results = [r for _ in range(2) for r in gw.generate(model, None, uneven(60), **options)]
    assert results[-1].cached_tokens == 40
    return [r.tokens for r in results], np.concatenate([r.logprobs for r in results]).tolist()


def host():
    vars(sizing).update(SMALL_SHAPES)
    model, _ = gw.load(FIXTURES / "granitemoe", mesh=jax.make_mesh((2, 2), ("model", "data")))
    print(json.dumps([answers(model, 0), answers(model, None)]))


@pytest.mark.exhaustive
def test_two_processes_generate_the_tokens_of_one(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = str(spare.getsockname()[1])
    options = {"stdout": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[2]}
    hosts = [subprocess.Popen([sys.executable, "-c", START, port, n], **options) for n in "01"]
    try:
        first, second = (json.loads(h.communicate(timeout=400)[0].splitlines()[-1]) for h in hosts)
    finally:
        for process in hosts:
            process.kill()
    for name, value in SMALL_SHAPES.items():
        monkeypatch.setattr(sizing, name, value)
    tokens, logprobs = answers(model_of("granitemoe"), 0)
    assert first[0][0] == tokens
    np.testing.assert_allclose(first[0][1], logprobs, atol=1e-4)
    assert first == second  # with no seed given, the hosts still agree
