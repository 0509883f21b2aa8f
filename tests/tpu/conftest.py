import functools
import os

import jax
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gatework.ops import backends

SLICES = {"v5e": "v5e:2x2", "v5p": "v5p:2x2x1", "v6e": "v6e:2x2", "7x": "tpu7x:2x2x1"}


@functools.cache
def devices_of(chip):
    """Devices that programs can be compiled for, and not run on."""
    if not os.environ.get("TPU_SKIP_MDS_QUERY"):
        pytest.fail("run these tests through .ci/tpu, which keeps libtpu off the network")
    return topologies.get_topology_desc(SLICES[chip], "tpu").devices


def one_chip(chip):
    return NamedSharding(Mesh(devices_of(chip)[:1], ("chip",)), PartitionSpec())


def pytest_collection_modifyitems(items):
    """The longest test starts first, and the other worker takes the rest meanwhile."""
    items.sort(key=lambda item: item.name != "test_qwen_35b_fits_four_v6e_chips")


@pytest.fixture(params=SLICES)
def chip(request):
    return request.param


@pytest.fixture(autouse=True)
def quick_compiles(monkeypatch):
    """Replaces the suite's fixture: here "auto" chooses, and XLA optimises, as on a TPU."""
    monkeypatch.setattr(backends, "why_not_tpu", lambda: None)
    jax.config.update("jax_disable_most_optimizations", False)


def kernel_count(program):
    return program.as_text().count('custom_call_target="tpu_custom_call"')
