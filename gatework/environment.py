"""What this machine offers: versions, devices, and the kernels that ops will use on them."""

import collections
import dataclasses
import importlib.metadata
import os
import platform
import subprocess

import jax

from gatework import tables
from gatework.ops import backends
from gatework.ops.backends import AMPERE, HOPPER, TPU
from gatework.ops.explain import explain
from gatework.workloads import WORKLOADS

_PACKAGES = "gatework", "jax", "jaxlib", "flax", "orbax-checkpoint", "transformers", "libtpu"
_COMPILED_FOR = "8.0", "8.6", "8.9", "10.0", "12.0"
_CUDA_PLUGINS = "jax-cuda13-plugin", "jax-cuda12-plugin"


@dataclasses.dataclass(frozen=True, repr=False)
class Info:
    """
    Attributes:
        devices: how many there are of each kind.
        kernels: for each op at a usual size, the `backend` that "auto" gives it, and the `reason`.
        problems: what keeps a device from use, each with its cure.
        checked: how far this kind of device's kernels were checked before their release.
    """

    versions: dict[str, str]
    devices: dict[str, int]
    kernels: dict[str, dict[str, str]]
    problems: list[str]
    checked: str = ""

    def __repr__(self) -> str:
        devices = ", ".join(f"{count} x {kind}" for kind, count in self.devices.items())
        kernels = [(op, *choice.values()) for op, choice in self.kernels.items()]
        sections = [
            tables.aligned([*self.versions.items(), ("devices", devices or "none")]),
            tables.aligned([("op", "backend", "reason"), *kernels]) if kernels else "",
            self.checked,
            *self.problems,
        ]
        return "\n\n".join(filter(None, sections))


def info() -> Info:
    """Describes this machine. It starts JAX's backends, and runs nothing on them."""
    versions = {"python": platform.python_version()}
    for package in *_PACKAGES, *_CUDA_PLUGINS:
        if found := next(iter(importlib.metadata.distributions(name=package)), None):
            versions[package] = found.version
    try:
        devices, problems = jax.devices(), []
    except (RuntimeError, AssertionError) as error:
        asked = jax.config.values["jax_platforms"]
        devices, problems = [], [f"JAX cannot start; JAX_PLATFORMS is {asked!r}. {error}".strip()]
    if not any(device.platform == "gpu" for device in devices) and (card := _nvidia_card()):
        problems.append(f"This machine has an {card}, but JAX cannot see it. {_cure(versions)}")
    kinds = collections.Counter(device.device_kind for device in devices)
    return Info(
        versions,
        dict(kinds),
        _kernels() if devices else {},
        problems,
        _checked() if devices else "",
    )


def _checked() -> str:
    prove = "`gatework check` tests them on this one."
    if not TPU.why_absent():
        return f"The TPU kernels are checked by lowering and interpreting, not on a TPU. {prove}"
    if AMPERE.why_absent():
        return ""
    if not HOPPER.why_absent():
        return "Hopper's kernels are checked and timed on an H100 and an H200."
    capability = backends.default_device().compute_capability
    compiled = "compiled" if capability in _COMPILED_FOR else "not even compiled"
    return (
        f"This card takes the portable kernels. They are checked by running them on an H100, and "
        f"are {compiled} for capability {capability}, but not run on such a card. {prove}"
    )


def _nvidia_card() -> str | None:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return None
    if listing.returncode or not listing.stdout.strip():
        return None
    name = listing.stdout.splitlines()[0].split(": ", 1)[-1].partition(" (UUID")[0]
    return f"NVIDIA GPU ({name})"


def _cure(versions: dict[str, str]) -> str:
    if not versions.keys() & _CUDA_PLUGINS:
        return f"Install JAX's CUDA plugin: pip install 'jax[cuda13]=={versions['jax']}'."
    for name in "JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES":
        if name in os.environ:
            return f"{name} is {os.environ[name]!r}; unset it."
    return "Check that the driver supports the plugin's CUDA, and that its version is jaxlib's."


def _kernels() -> dict[str, dict[str, str]]:
    calls = {name: explain(call, *jax.eval_shape(make)) for name, (call, make) in WORKLOADS.items()}
    return {
        name: {"backend": own.backend, "reason": own.reason} for name, [own, *_] in calls.items()
    }
