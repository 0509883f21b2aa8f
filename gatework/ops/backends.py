"""Chooses between an op's plain JAX form and its kernel, and records why."""

import functools
import importlib
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal, NamedTuple

import jax
from jax import lax
from jax._src import config as jax_config

from gatework.ops import checks
from gatework.pallas_kernels.varying import varying_like

type Backend = Literal["auto", "xla", "gpu", "tpu"]
type Form = Callable[..., Any]

BACKENDS = ("auto", "xla", "gpu", "tpu")
_INTERPRETERS = {"gpu": "jax.experimental.pallas.mosaic_gpu", "tpu": "jax.experimental.pallas.tpu"}

# True while tracing a program that must run on any platform. It is part of jit's cache key.
portable = jax.make_user_context(False)


class Choice(NamedTuple):
    op: str
    backend: str
    reason: str

    @property
    def label(self) -> str:
        """The name of the call in a jaxpr; the same in every process, for the disk cache."""
        return f"{self.op}.{self.backend}.{zlib.crc32(self.reason.encode()):08x}"


choices_by_label: dict[str, Choice] = {}


def default_device() -> Any:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def why_not_hopper() -> str | None:
    device = default_device()
    if device.platform != "gpu":
        return f"the device is a {device.platform.upper()}"
    if getattr(device, "compute_capability", None) != "9.0":
        return f"{device.device_kind} is not a Hopper GPU"
    return None


def why_not_tpu() -> str | None:
    platform = default_device().platform
    return None if platform == "tpu" else f"the device is a {platform.upper()}"


def unless_plain(backend: Backend) -> Backend:
    """What a composite passes to an op that has no Pallas kernel to name."""
    return "xla" if backend == "xla" else "auto"


def dispatch(
    op: str,
    backend: Backend,
    arrays: tuple[Any, ...],
    settings: Any,
    *,
    xla: Form,
    gpu: Form | None = None,
    limit: Callable[[], str | None] = lambda: None,
    drawback: str | None = None,
    library: str = "gpu",
    tpu: Form | None = None,
    tpu_limit: Callable[[], str | None] = lambda: None,
    tpu_drawback: str | None = None,
) -> Any:
    """Runs `form(settings, *arrays)` for the chosen form. `settings` must be hashable.

    Args:
        limit: says why the GPU kernel cannot take these arguments, if it cannot.
        drawback: why "auto" should pass over a GPU kernel that could take them.
        library: what to call the GPU form, if it is not a Pallas kernel.
        tpu_limit, tpu_drawback: the same, for the TPU kernel.
    """
    checks.one_of(op, "backend", backend, BACKENDS)
    if backend == "xla":
        return _labelled(Choice(op, "xla", "requested"), xla, settings)(*arrays)
    if backend == "tpu" or (backend == "auto" and not why_not_tpu()):
        kernel, limit, drawback, library = tpu, tpu_limit, tpu_drawback, "tpu"
        target, platform, device, absent = "TPU", "tpu", "a TPU", None
    else:
        kernel = gpu
        target, platform, device, absent = "GPU", "cuda", "a Hopper GPU", why_not_hopper()
    obstacle = f"it has no {target} kernel" if kernel is None else _untraceable(arrays) or limit()
    if backend != "auto":
        if obstacle:
            raise ValueError(
                f"{op} cannot use backend={backend!r}: {obstacle}. Use 'auto' or 'xla'."
            )
        check_runnable(op, backend, arrays)
        return _labelled(Choice(op, library, "requested"), kernel, settings)(*arrays)
    if obstacle := absent or obstacle or drawback:
        return _labelled(Choice(op, "xla", obstacle), xla, settings)(*arrays)
    choice = Choice(op, library, f"{device}, and the shapes and dtypes suit")
    return _labelled(choice, _by_platform(platform, kernel, xla), settings)(*arrays)


def kernels(backend: str, name: str) -> ModuleType:
    """A file of kernels, imported on first use: Pallas is slow to import."""
    return importlib.import_module(f"gatework.pallas_kernels.{backend}.{name}")


def _untraceable(arrays: tuple[Any, ...]) -> str | None:
    sizes = [size for array in jax.tree.leaves(arrays) for size in jax.typeof(array).shape]
    if portable.value or any(jax.export.is_symbolic_dim(size) for size in sizes):
        return "shapeless and exported graphs cannot hold a kernel"
    if 0 in sizes:
        return "an argument is empty"
    if any(jax.typeof(array).size >= 2**31 for array in jax.tree.leaves(arrays)):
        return "an argument has 2**31 elements or more, past 32-bit offsets; split the batch"
    return None


def check_runnable(op: str, backend: Backend, arguments: object) -> None:
    """Refuses to run a named kernel where it cannot run. Lowering one needs no device."""
    if backend not in _INTERPRETERS or checks.is_traced(arguments):
        return
    module = importlib.import_module(_INTERPRETERS[backend])
    parameters = module.InterpretParams if backend == "tpu" else module.InterpretGPUParams
    absent = why_not_tpu() if backend == "tpu" else why_not_hopper()
    if absent and not isinstance(
        jax_config.pallas_tpu_interpret_mode_context_manager.value, parameters
    ):
        raise ValueError(
            f"{op} cannot use backend={backend!r}: {absent}. Use 'auto' or 'xla', or run it "
            f"under {module.__name__}.force_{backend}_interpret_mode()."
        )


@functools.cache
def _by_platform(platform: str, kernel: Form, xla: Form) -> Form:
    """Arrays can sit on the CPU of a machine whose default device is an accelerator."""

    def form(settings: Any, *arrays: Any) -> Any:
        forms = {platform: kernel, "default": xla}
        return lax.platform_dependent(
            *arrays, **{name: functools.partial(form, settings) for name, form in forms.items()}
        )

    return form


@functools.lru_cache(maxsize=1024)
def _labelled(choice: Choice, form: Form, settings: Any) -> Form:
    """Under its own jit a call is lowered once for each shape, and `explain` can find it."""

    def call(*arrays: Any) -> Any:
        # Under shard_map, no loop's carry then changes its type.
        return form(settings, *varying_like(arrays, arrays))

    call.__name__ = choice.label
    choices_by_label[choice.label] = choice
    return jax.jit(call)


def with_gradient_of(reference: Form) -> Callable[[Form], Form]:
    """Gives a kernel the reverse-mode derivative of its plain JAX form."""

    def typed(form: Form, settings: Any, *arrays: Any) -> Any:
        return varying_like(form(settings, *arrays), arrays)

    def decorate(kernel: Form) -> Form:
        def primal(settings: Any, *arrays: Any) -> Any:
            return typed(kernel, settings, *arrays)

        def forward(settings: Any, *arrays: Any) -> Any:
            return primal(settings, *arrays), arrays

        def backward(settings: Any, arrays: tuple[Any, ...], cotangent: Any) -> Any:
            return jax.vjp(functools.partial(typed, reference, settings), *arrays)[1](cotangent)

        differentiable = jax.custom_vjp(primal, nondiff_argnums=(0,))
        differentiable.defvjp(forward, backward)
        return differentiable

    return decorate
