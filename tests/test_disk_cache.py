import os

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from gatework.generation import disk_cache

pytestmark = pytest.mark.filterwarnings("error")  # JAX warns when it cannot read or write an entry


@pytest.fixture
def enable(tmp_path, monkeypatch):
    """Starts the cache as a new process would, and gives its folder."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a[1]"))
    earlier = jax.config.values
    settings = {
        "jax_compilation_cache_dir": None,
        "jax_enable_compilation_cache": True,
        "jax_persistent_cache_min_compile_time_secs": 0,
    }

    def start(most_bytes=-1):
        for name, value in (settings | {"jax_compilation_cache_max_size": most_bytes}).items():
            jax.config.update(name, value)
        disk_cache.enable.__wrapped__()
        return tmp_path / "a[1]" / "gatework" / "programs"

    yield start
    for name in *settings, "jax_compilation_cache_max_size":
        jax.config.update(name, earlier[name])
    compilation_cache.reset_cache()


def is_read_from_disk(factor):
    events = []

    def listen(event, **_):
        events.append(event)

    jax.monitoring.register_event_listener(listen)
    try:
        assert np.asarray(jax.jit(lambda x: x * factor)(np.float32(2))) == 2 * factor
    finally:
        jax.monitoring.unregister_event_listener(listen)
    return "/jax/compilation_cache/cache_hits" in events


def test_a_damaged_entry_heals(enable):
    folder = enable()
    assert [is_read_from_disk(3), is_read_from_disk(3)] == [False, True]
    [entry] = folder.iterdir()
    for size in entry.stat().st_size // 2, 0:
        os.truncate(entry, size)
        assert [is_read_from_disk(3), is_read_from_disk(3)] == [False, True]


def test_the_entry_unused_for_longest_makes_room(enable):
    folder = enable()
    assert jax.config.jax_compilation_cache_max_size == 2 * 2**30
    assert [is_read_from_disk(3), is_read_from_disk(5)] == [False, False]
    for entry in folder.iterdir():
        os.utime(entry, (0, 0))
    limit = sum(entry.stat().st_size for entry in folder.iterdir()) * 5 // 4  # room for two
    enable(limit)
    assert [is_read_from_disk(factor) for factor in (3, 7, 3, 7)] == [True, False, True, True]
    assert sum(entry.stat().st_size for entry in folder.iterdir()) <= limit
    assert not is_read_from_disk(5)
