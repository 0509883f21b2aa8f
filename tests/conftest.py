import collections
import contextlib
import gc
import os
import zlib
from pathlib import Path

import pytest

# Tracing makes millions of small objects, and looking for cycles after every 700 is slow.
gc.set_threshold(50_000)

# On a GPU, tuning the products of tiny tests would take most of the time.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Idle BLAS threads spin, and take the core of the other worker.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import numpy as np

# Tests neither read nor fill the user's cache of compiled programs.
jax.config.update("jax_enable_compilation_cache", "JAX_COMPILATION_CACHE_DIR" in os.environ)

from benchmarks.other_card import SHARED_KIB, lower_as
from gatework.ops.backends import why_not_ampere, why_not_tpu

ON_GPU = why_not_ampere() is None
ON_TPU = why_not_tpu() is None
INTERPRETED = {"auto": False, "xla": False, "gpu": not ON_GPU, "tpu": not ON_TPU}
MAPPINGS = Path("/proc/self/maps")
MOST_MAPPINGS = 40_000  # Linux allows 65,530, and a tiny model's program takes about 300
PARTS = 4
race_verdicts = []
on_gpu = pytest.mark.skipif(not ON_GPU, reason="too slow to interpret")


def further(*values):
    """A case that the quick suite leaves out where a kernel would be interpreted."""
    return pytest.param(*values, marks=pytest.mark.exhaustive_if_interpreted)


def in_all_versions(*values):
    """A case that CI also runs under the oldest and the newest dependencies."""
    return pytest.param(*values, marks=pytest.mark.versions)


def pytest_configure(config):
    if card := config.getoption("card"):
        lower_as(card)


def pytest_addoption(parser):
    parser.addoption("--card", choices=SHARED_KIB, help="takes the kernels of another kind of GPU")
    text = "of a test's exhaustive cases, runs one in four, and at least one"
    parser.addoption("--part", type=int, choices=range(PARTS), help=text)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        marked = item.get_closest_marker("exhaustive_if_interpreted")
        if marked and INTERPRETED[item.callspec.params["backend"]]:
            item.add_marker(pytest.mark.exhaustive)
    if (part := config.getoption("part")) is not None:
        left_out = set(_other_parts(items, part))
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def _other_parts(items, part):
    """By a checksum of the name, so that families and backends are spread over the parts."""
    cases = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("exhaustive"):
            cases[item.path, item.originalname].append(item)
    for own in cases.values():
        own.sort(key=lambda item: zlib.crc32(item.name.encode()))
        kept = own[part % len(own) :: PARTS]
        yield from (item for item in own if item not in kept)


def pytest_collection_finish():
    gc.freeze()  # what was imported stays, so no collection need look at it


@contextlib.contextmanager
def counting_compiles():
    compiles = []

    def listen(event, duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            compiles.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield compiles
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(scope="session")
def unchecked_compiles():
    with counting_compiles() as compiles:
        yield compiles


@pytest.fixture(autouse=True)
def room_to_compile(unchecked_compiles):
    """XLA maps memory for each CPU kernel, and fails once a process may map no more."""
    if len(unchecked_compiles) >= 10 and MAPPINGS.exists():
        unchecked_compiles.clear()
        if MAPPINGS.read_bytes().count(b"\n") > MOST_MAPPINGS:
            jax.clear_caches()
            gc.collect()


@pytest.fixture(autouse=True)
def quick_compiles(request):
    """On a CPU, optimising machine code for tiny programs would take most of the suite's time."""
    quick = not (ON_GPU or ON_TPU) and not request.node.get_closest_marker("trained")
    jax.config.update("jax_disable_most_optimizations", quick)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(quick)  # for the processes that tests start


def _call_back_with_numpy(patch):
    """An interpreter calls back for each load and store. JAX would put each number on a device."""
    from jax._src.pallas.mosaic_gpu.interpret import shared_memory

    cpu, to_int = jax.local_devices(backend="cpu")[0], shared_memory._to_int

    def call(*arrays, callback, **_):
        with jax.default_device(cpu):
            return [np.asarray(x) for x in callback(*map(np.array, arrays))]

    patch.setattr("jax._src.callback.io_callback_impl", call)
    patch.setattr(
        shared_memory, "_to_int", lambda x: x.item() if isinstance(x, np.ndarray) else to_int(x)
    )


@contextlib.contextmanager
def kernels_runnable(backend="gpu", tpu_cores=2):
    """Kernels run on their device if it is here. Otherwise they are interpreted: none may race."""
    if not INTERPRETED[backend]:
        yield
        return
    if backend == "gpu":
        from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks as interpreter
        from jax.experimental.pallas import mosaic_gpu as plgpu

        interpreter.reset_gpu_interpret_mode_state()
        mode = plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True))
    else:
        from jax._src.pallas.mosaic.interpret import interpret_pallas_call as interpreter
        from jax.experimental.pallas import tpu as pltpu

        interpreter.reset_tpu_interpret_mode_state()
        # Two cores split a grid's parallel axes, as on a v5p. One would have nothing to race with.
        parameters = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=tpu_cores)
        mode = pltpu.force_tpu_interpret_mode(parameters)

    # An interpreter keeps the verdict of its latest kernel alone, so collect each one.
    clean_up = interpreter._clean_up_shared_memory
    race_verdicts.clear()

    def record(*args, **kwargs):
        races = interpreter.get_races() if backend == "gpu" else interpreter.races
        race_verdicts.append(races.races_found)
        return clean_up(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, mode:
        patch.setattr(interpreter, "_clean_up_shared_memory", record)
        _call_back_with_numpy(patch)
        yield
        jax.effects_barrier()
    assert not any(race_verdicts), "a kernel has a race"


@pytest.fixture(params=["xla", "gpu", "tpu"])
def backend(request):
    with kernels_runnable(request.param):
        yield request.param
