"""An op is an ordered list of implementations. `dispatch` runs the first that fits."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax import lax

from gatework.ops import checks
from gatework.ops.backends import (
    ANY_DEVICE,
    BACKENDS,
    TPU,
    Backend,
    Devices,
    check_runnable,
    compiled_apart,
    invariant,
    portable,
)
from gatework.pallas_kernels.varying import varying_like

type Form = Callable[..., Any]

# Kernels compute offsets in int32.
TOO_MANY_ELEMENTS = 2**31
_TOO_LARGE = "has 2**31 elements or more, past 32-bit offsets; split the batch"
INVARIANT = "invariant: "  # begins a reason
# Compiled apart, an op that updates an argument would first copy it.
_ONLY_READING = "linear", "attention"


class Implementation[Settings, *Arrays, Result](Protocol):
    """One way to run an op. Each method takes the op's hashable settings, then its arrays."""

    @property
    def name(self) -> str:
        """What `explain` calls it."""

    @property
    def devices(self) -> Devices: ...

    @property
    def invariant(self) -> bool:
        """Whether, while `invariant` is set, a token's result has the same bits in any call."""

    def limit(self, settings: Settings, /, *arrays: *Arrays) -> str | None:
        """Why it cannot take these arguments, or None if it can."""

    def drawback(self, settings: Settings, /, *arrays: *Arrays) -> str | None:
        """Why a later implementation is better for arguments that this one can take."""

    def run(self, settings: Settings, /, *arrays: *Arrays) -> Result: ...


type Implementations[Settings, *Arrays, Result] = Sequence[
    Implementation[Settings, *Arrays, Result]
]


def _no_reason(*_: object) -> None:
    return None


@dataclasses.dataclass(frozen=True)
class Plain[Settings, *Arrays, Result]:
    """The form in plain JAX, which takes anything anywhere. It ends every list."""

    run: Callable[[Settings, *Arrays], Result]
    invariant: bool = False
    name, devices = "xla", ANY_DEVICE
    limit = drawback = staticmethod(_no_reason)


@dataclasses.dataclass(frozen=True)
class Kernel[Settings, *Arrays, Result]:
    """A form for some devices, which needs concrete sizes and 32-bit offsets.

    Attributes:
        own_limit: why it cannot take these arguments, apart from the limits of every kernel.
        largest: the elements in the largest array that it makes, be that a result, a padded copy
            or an intermediate. It can be left out if none is larger than an argument.
        library: its name, if it is not one of our Pallas kernels.
    """

    devices: Devices
    run: Callable[[Settings, *Arrays], Result]
    own_limit: Callable[[Settings, *Arrays], str | None] = _no_reason
    _: dataclasses.KW_ONLY
    drawback: Callable[[Settings, *Arrays], str | None] = _no_reason
    largest: Callable[[Settings, *Arrays], int] = lambda *_: 0
    invariant: bool = False
    library: str | None = None

    @property
    def name(self) -> str:
        return self.library or self.devices.backend

    def limit(self, settings: Settings, /, *arrays: *Arrays) -> str | None:
        types = [jax.typeof(array) for array in jax.tree.leaves(arrays)]
        sizes = [size for array in types for size in array.shape]
        if portable.value or any(map(jax.export.is_symbolic_dim, sizes)):
            return "shapeless and exported graphs cannot hold a kernel"
        if any(array.dtype == "float64" for array in types):
            return "no kernel takes float64"
        if 0 in sizes:
            return "an argument is empty"
        if any(array.size >= TOO_MANY_ELEMENTS for array in types):
            return f"an argument {_TOO_LARGE}"
        if reason := self.own_limit(settings, *arrays):
            return reason
        if self.largest(settings, *arrays) >= TOO_MANY_ELEMENTS:
            return f"a result or an intermediate {_TOO_LARGE}"
        return None


class Choice(NamedTuple):
    op: str
    backend: str
    reason: str

    @property
    def label(self) -> str:
        """The call's name in a jaxpr and a profile; alike in every process, for the disk cache."""
        return f"{self.op}.{self.backend}.{zlib.crc32(self.reason.encode()):08x}"


choices_by_label: dict[str, Choice] = {}


def dispatch[Settings: Hashable, *Arrays, Result](
    op: str,
    implementations: Implementations[Settings, *Arrays, Result],
    backend: Backend,
    settings: Settings,
    *arrays: *Arrays,
) -> Result:
    """Runs the first implementation that fits. The last must be a `Plain`.

    "auto" takes one for the default device that has no limit and no drawback. A named backend
    takes only its own: it accepts a drawback if it must, and raises if each has a limit.
    While `invariant` is set, a kernel that is not is passed over. Drawbacks depend on the batch,
    so they then count for nothing.
    """
    checks.one_of(op, "backend", backend, BACKENDS)

    def limit(each: Implementation[Settings, *Arrays, Result]) -> str | None:
        varies = invariant.value and not each.invariant and each.devices is not ANY_DEVICE
        return f"{each.name} is not invariant" if varies else each.limit(settings, *arrays)

    def drawback(each: Implementation[Settings, *Arrays, Result]) -> str | None:
        return None if invariant.value else each.drawback(settings, *arrays)

    def choice(each: Implementation[Settings, *Arrays, Result], reason: str) -> Choice:
        return Choice(op, each.name, INVARIANT * (invariant.value and each.invariant) + reason)

    if backend != "auto":
        own = [each for each in implementations if each.devices.backend == backend]
        limits = [*map(limit, own)]
        able = [each for each, reason in zip(own, limits, strict=True) if not reason]
        if not able:
            reason = _joined(limits) or f"it has no {backend.upper()} kernel"
            raise ValueError(f"{op} cannot use backend={backend!r}: {reason}. Use 'auto' or 'xla'.")
        here = [each for each in able if not each.devices.why_absent()]
        chosen = min(here or able, key=lambda each: bool(drawback(each)))
        check_runnable(op, backend, arrays, chosen.devices)
        return _labelled(choice(chosen, "requested"), chosen.run, settings)(*arrays)

    *kernels, plain = implementations
    reasons = []
    for kernel in kernels:
        if kernel.devices.why_absent():
            continue
        if obstacle := limit(kernel) or drawback(kernel):
            if invariant.value and obstacle.endswith(_TOO_LARGE):  # plain JAX gives other bits
                raise ValueError(f"{op} cannot stay invariant: {obstacle}.")
            reasons.append(obstacle)
            continue
        suits = f"{kernel.devices.description}, and the shapes and dtypes suit"
        form = _by_platform(kernel.devices.platform, kernel.run, plain.run)
        return _labelled(choice(kernel, suits), form, settings)(*arrays)
    reason = _joined(reasons) or _why_none_is_here([kernel.devices for kernel in kernels])
    apart = compiled_apart.value and op in _ONLY_READING and not portable.value
    return _labelled(choice(plain, reason), plain.run, settings, apart)(*arrays)


def _joined(reasons: Iterable[str | None]) -> str:
    return "; ".join(dict.fromkeys(filter(None, reasons)))


def _why_none_is_here(wanted: Sequence[Devices]) -> str:
    if not TPU.why_absent():
        return "it has no TPU kernel"
    reasons = (devices.why_absent() for devices in wanted if devices.backend == "gpu")
    return _joined(reasons) or "it has no GPU kernel"


@functools.cache
def _by_platform(platform: str, kernel: Form, plain: Form) -> Form:
    """Arrays can sit on the CPU of a machine whose default device is an accelerator."""

    def form(settings: Hashable, *arrays: Any) -> Any:
        forms = {platform: kernel, "default": plain}
        return lax.platform_dependent(
            *arrays, **{name: functools.partial(form, settings) for name, form in forms.items()}
        )

    return form


@functools.lru_cache(maxsize=1024)
def _labelled(choice: Choice, form: Form, settings: Hashable, apart: bool = False) -> Form:
    """Under its own jit a call is lowered once for each shape, and `explain` can find it."""

    def call(*arrays: Any) -> Any:
        # Under shard_map all arguments then vary alike, so a loop's carry keeps its type.
        return form(settings, *varying_like(arrays, arrays))

    call.__name__ = choice.label
    choices_by_label[choice.label] = choice
    return jax.jit(call, inline=jax.Inline.XLA_LATE) if apart else jax.jit(call)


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
