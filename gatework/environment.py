"""What this machine offers: versions, devices, and the kernels that ops will use on them."""

import collections
import dataclasses
import functools
import importlib.metadata
import os
import platform
import subprocess
from typing import Any

import jax
import jax.numpy as jnp

from gatework import graphs, ops, tables
from gatework.formats import Quantized
from gatework.ops.attention import attention
from gatework.ops.explain import explain

_PACKAGES = "gatework", "jax", "jaxlib", "flax", "orbax-checkpoint", "transformers", "libtpu"
_CUDA_PLUGINS = "jax-cuda13-plugin", "jax-cuda12-plugin"


@dataclasses.dataclass(frozen=True, repr=False)
class Info:
    """
    Attributes:
        devices: how many there are of each kind.
        kernels: for each op at a usual size, the `backend` that "auto" gives it, and the `reason`.
        problems: what keeps a device from use, each with its cure.
    """

    versions: dict[str, str]
    devices: dict[str, int]
    kernels: dict[str, dict[str, str]]
    problems: list[str]

    def __repr__(self) -> str:
        devices = ", ".join(f"{count} x {kind}" for kind, count in self.devices.items())
        kernels = [(op, *choice.values()) for op, choice in self.kernels.items()]
        sections = [
            tables.aligned([*self.versions.items(), ("devices", devices or "none")]),
            tables.aligned([("op", "backend", "reason"), *kernels]) if kernels else "",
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
    return Info(versions, dict(kinds), _kernels() if devices else {}, problems)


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
    def array(*shape: int, dtype: Any = jnp.bfloat16) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype)

    def q8_0(*shape: int) -> Quantized:
        blocks = array(*shape[:-1], shape[-1] // 32 * 34, dtype=jnp.uint8)
        return jax.eval_shape(Quantized.from_q8_0, blocks)

    wide = functools.partial(array, dtype=jnp.float32)

    def delta(*tokens: int) -> list[Any]:
        keys, gates = array(1, *tokens, 16, 128), wide(1, *tokens, 32)
        return [keys, keys, array(1, *tokens, 32, 128), gates, gates]

    def one_of_each(x: Any, logits: Any, heads: Any, chunk: Any, step: Any, weights: Any) -> None:
        routing = ops.route(logits[:, :256], 8)
        ops.sample(logits, uniform=jnp.zeros(len(logits)), top_k=50)
        step.append(ops.gated_delta(*chunk)[1])
        ops.gated_delta_step(*step)
        attention(heads, heads, heads, None, scale=1.0)
        ops.linear(x, weights[0])
        ops.experts(x, routing, *weights[1:], activation=graphs.swiglu)

    weights = q8_0(4096, 2048), q8_0(256, 1024, 2048), q8_0(256, 2048, 512)
    inputs = array(16, 2048), wide(16, 248320), array(1, 512, 16, 128), delta(512), delta()
    calls = explain(one_of_each, *inputs, weights)
    return {call.op: {"backend": call.backend, "reason": call.reason} for call in calls}
