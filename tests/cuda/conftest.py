import functools

import jax
import pytest
from jax.experimental import topologies

from gatework.generation import bursts
from gatework.ops import backends

# What XLA would ask the card.
H100 = """
platform_name: "CUDA"
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  runtime_version: "13.0.0" driver_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000
}
"""


@functools.cache
def h100():
    """A device that programs can be compiled for, and not run on."""
    jax.devices()  # loads the plugin
    topology = topologies.get_topology_desc("", "cuda", target_config=H100, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


@pytest.fixture(autouse=True)
def quick_compiles(monkeypatch):
    """Replaces the suite's fixture: here "auto" chooses, and XLA optimises, as on a Hopper."""
    monkeypatch.setattr(backends, "why_not_hopper", lambda: None)
    monkeypatch.setattr(bursts, "why_not_hopper", lambda: None)
    jax.config.update("jax_disable_most_optimizations", False)
