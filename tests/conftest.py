import contextlib
import os

import pytest

# On a GPU, tuning the products of tiny tests would take most of the time.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

# Tests neither read nor fill the user's cache of compiled programs.
jax.config.update("jax_enable_compilation_cache", "JAX_COMPILATION_CACHE_DIR" in os.environ)

from gatework.ops.backends import why_not_hopper, why_not_tpu

ON_HOPPER = why_not_hopper() is None
ON_TPU = why_not_tpu() is None
INTERPRETED = {"auto": False, "xla": False, "gpu": not ON_HOPPER, "tpu": not ON_TPU}
race_verdicts = []
on_hopper = pytest.mark.skipif(not ON_HOPPER, reason="too slow to interpret")


def further(*values):
    """A case that the quick suite leaves out where a kernel would be interpreted."""
    return pytest.param(*values, marks=pytest.mark.exhaustive_if_interpreted)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        marked = item.get_closest_marker("exhaustive_if_interpreted")
        if marked and INTERPRETED[item.callspec.params["backend"]]:
            item.add_marker(pytest.mark.exhaustive)


@pytest.fixture(autouse=True)
def quick_compiles(request):
    """On a CPU, optimising machine code for tiny programs would take most of the suite's time."""
    quick = not (ON_HOPPER or ON_TPU) and not request.node.get_closest_marker("trained")
    jax.config.update("jax_disable_most_optimizations", quick)


@contextlib.contextmanager
def kernels_runnable(backend="gpu"):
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
        parameters = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2)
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
        yield
        jax.effects_barrier()
    assert not any(race_verdicts), "a kernel has a race"


@pytest.fixture(params=["xla", "gpu", "tpu"])
def backend(request):
    with kernels_runnable(request.param):
        yield request.param
