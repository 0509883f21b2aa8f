"""Compiles a program in the background, and its GPU kernels side by side."""

import gc
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

_KERNEL_CALL = "mosaic_gpu_v2"
_BUSY_CORES = 3  # with Python and two programs


def in_background(lower: Callable[[], Any]) -> Future:
    """Lowers it here. Once the future is done, no thread is at work for it."""
    collects = gc.isenabled()
    gc.disable()  # tracing makes many objects that last, and looking for cycles takes a sixth of it
    try:
        lowered = lower()
    finally:
        if collects:
            gc.enable()
    spare = (os.cpu_count() or 0) - _BUSY_CORES
    kernels = _kernels_of(lowered) if spare > 0 else []

    def compile() -> None:
        # XLA compiles a program's kernels one by one, but keeps them by their hash. So it finds
        # these ready. It also meets again, and reports, any error that they have.
        with ThreadPoolExecutor(max(spare, 1)) as helpers:
            for kernel in kernels:
                helpers.submit(_compile_alone, kernel)
            lowered.compile()
            helpers.shutdown(cancel_futures=True)

    pool = ThreadPoolExecutor(1)
    future = pool.submit(compile)
    pool.shutdown(wait=False)
    return future


def _kernels_of(lowered: Any) -> list[dict[str, Any]]:
    """The attributes of each distinct kernel's call."""
    from jaxlib.mlir import ir

    found = {}

    def visit(op: Any) -> Any:
        if op.name == "stablehlo.custom_call" and op.opview.call_target_name.value == _KERNEL_CALL:
            named = op.attributes["mhlo.backend_config"]
            own = {x.name: getattr(x.attr, "value_bytes", None) or x.attr.value for x in named}
            found[own["kernel_hash"]] = own
        return ir.WalkResult.ADVANCE

    lowered.compiler_ir().operation.walk(visit)
    return [*found.values()]


def _compile_alone(attributes: dict[str, Any]) -> None:
    """As a program that never runs, and so needs none of the kernel's arrays."""
    call = jax.ffi.ffi_call(_KERNEL_CALL, jax.ShapeDtypeStruct((), "int32"))
    jax.jit(lambda: call(**attributes)).lower().compile()
