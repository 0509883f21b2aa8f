import functools

import jax
import pytest
from jax.experimental import topologies

from benchmarks.other_card import SHARED_KIB
from gatework.ops import backends

# What XLA would ask the card.
CARD = """
platform_name: "CUDA"
gpu_device_info {
  cuda_compute_capability { CAPABILITY }
  runtime_version: "13.0.0" driver_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: SHARED
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000
}
"""


def h100():
    return card("9.0")


@functools.cache
def card(capability):
    """A device that programs can be compiled for, and not run on."""
    jax.devices()  # loads the plugin
    major, minor = map(int, capability.split("."))
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    config = CARD.replace("CAPABILITY", f"major: {major} minor: {minor} {features}")
    config = config.replace("SHARED", str(1024 * SHARED_KIB[capability]))
    topology = topologies.get_topology_desc("", "cuda", target_config=config, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


@pytest.fixture(autouse=True)
def quick_compiles(monkeypatch):
    """Replaces the suite's fixture: here "auto" chooses, and XLA optimises, as on a Hopper."""
    monkeypatch.setattr(backends, "why_not_hopper", lambda: None)
    jax.config.update("jax_disable_most_optimizations", False)
