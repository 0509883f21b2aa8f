"""The programs of generation pass the real compiler, with abstract weights."""

import re

import numpy as np
import pytest
from jax.sharding import Mesh

import gatework as gw
from tests.compiling import compile_generation, peak_bytes
from tests.tpu.conftest import devices_of, one_chip

pytestmark = pytest.mark.tpu_compiler

V6E_BYTES = 31.25 * 2**30
EXPERTS, DELTA = {"route", "experts"}, {"gated_delta", "gated_delta_step"}
KERNELS = {
    "tiny-llama": set(),
    "tiny-qwen3": set(),
    "tiny-granitemoe": EXPERTS,
    "tiny-qwen3.5": DELTA,
    "tiny-qwen3.5-moe": DELTA | EXPERTS,
    "tiny-gemma4": EXPERTS,
    "tiny-lfm2": set(),
    "tiny-lfm2-moe": EXPERTS,
}


def mesh_of(chip, **sizes):
    return Mesh(np.reshape(devices_of(chip), list(sizes.values())), tuple(sizes))


def ops_with_kernels(programs):
    text = "".join(program.as_text() for program in programs)
    return set(re.findall(r'jit\((\w+)\.tpu\.[^"]*/pallas_call"', text))


@pytest.mark.parametrize("preset", [name for name in gw.models.PRESETS if name.startswith("tiny")])
def test_every_family(preset, chip):
    config = gw.models.PRESETS[preset]
    # A prefill only fills the cache, so it skips the last layer's mixer. Attention goes first.
    if "layer_types" in config and "gemma" not in preset:
        config = config | {"num_hidden_layers": 3}
        config["layer_types"] = ["full_attention", *config["layer_types"]]
    programs = compile_generation(config, one_chip(chip))
    assert ops_with_kernels(programs) == {"attention", "sample"} | KERNELS[preset]


def test_quantized_on_a_mesh():
    mesh = mesh_of("v6e", data=2, model=2)
    programs = compile_generation("tiny-gemma4", None, mesh, batch=2, quantize="q8_0")
    assert ops_with_kernels(programs) == {"attention", "sample", "linear"} | EXPERTS


def test_qwen_35b_fits_four_v6e_chips():
    mesh = mesh_of("v6e", model=2, expert=2)
    programs = compile_generation("qwen3.5-35b-a3b", None, mesh, piece=4096, capacity=32768)
    assert ops_with_kernels(programs) == {"attention", "sample"} | EXPERTS | DELTA
    for program in programs:
        memory = program.memory_analysis()
        # Each chip holds about a quarter of 35 billion bfloat16 weights.
        assert memory.argument_size_in_bytes == pytest.approx(35e9 * 2 / 4, rel=0.05)
        assert peak_bytes(program) < V6E_BYTES
