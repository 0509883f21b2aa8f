"""Runs a module with the kernels that another NVIDIA GPU would get, on the one that is here.

python -m benchmarks.other_card 8.0 benchmarks.models qwen3.5-9b

Its instructions, shared memory and choices of "auto" are the other card's. Its speeds are not.
"""

import runpy
import sys
import types

import jax

SHARED_KIB = {"8.0": 163, "8.6": 99, "8.9": 99, "9.0": 227, "10.0": 227, "12.0": 99}


def lower_as(capability, patch=setattr):
    """Call it before any kernel is traced."""
    from jax.experimental.mosaic.gpu import core, utils

    from gatework.ops import backends
    from gatework.pallas_kernels.gpu import hardware

    card = types.SimpleNamespace(
        platform="gpu",
        device_kind=f"A GPU of capability {capability}",
        compute_capability=capability,
    )
    attribute, shared = hardware.attribute, 1024 * SHARED_KIB[capability]
    patch(utils, "_infer_arch", lambda: tuple(map(int, capability.split("."))))
    patch(core, "_SMEM_SIZE_BOUND", shared)
    patch(backends, "default_device", lambda: jax.config.jax_default_device or card)
    patch(hardware, "attribute", lambda name: shared if "shared" in name else attribute(name))


if __name__ == "__main__":
    lower_as(sys.argv[1])
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
