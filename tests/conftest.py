import contextlib
import os

import pytest

# On a GPU, tuning the products of tiny tests would take most of the time.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

# Tests neither read nor fill the user's cache of compiled programs.
jax.config.update("jax_enable_compilation_cache", "JAX_COMPILATION_CACHE_DIR" in os.environ)

from gatework.ops.backends import why_not_hopper

ON_HOPPER = why_not_hopper() is None
race_verdicts = []


@pytest.fixture(autouse=True)
def quick_compiles(request):
    """On a CPU, optimising machine code for tiny programs would take most of the suite's time."""
    quick = not ON_HOPPER and not request.node.get_closest_marker("trained")
    jax.config.update("jax_disable_most_optimizations", quick)


@contextlib.contextmanager
def kernels_runnable():
    """Kernels run on the GPU if there is one. Otherwise they are interpreted, and must not race."""
    if ON_HOPPER:
        yield
        return
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
    from jax.experimental.pallas import mosaic_gpu as plgpu

    # The interpreter keeps the verdict of its latest kernel alone, so collect each one.
    clean_up = gpu_callbacks._clean_up_shared_memory
    race_verdicts.clear()

    def record(*args, **kwargs):
        race_verdicts.append(gpu_callbacks.get_races().races_found)
        return clean_up(*args, **kwargs)

    gpu_callbacks.reset_gpu_interpret_mode_state()
    with (
        pytest.MonkeyPatch.context() as patch,
        plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)),
    ):
        patch.setattr(gpu_callbacks, "_clean_up_shared_memory", record)
        yield
        jax.effects_barrier()
    assert not any(race_verdicts), "a kernel has a race"


@pytest.fixture(params=["xla", "gpu"])
def backend(request):
    with kernels_runnable() if request.param == "gpu" else contextlib.nullcontext():
        yield request.param
