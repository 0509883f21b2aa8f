"""A model's modules: those that its config builds, and Flax's in the place of linear layers."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from gatework.layers import Decoder
from gatework.layers.adapter import Settings
from gatework.layers.linear import Linear
from gatework.layers.weights import named_modules
from gatework.models.registry import resolve
from gatework.transforms import lora

_MODULES: dict[str, Any] = {"LoRA": nnx.LoRA, "LoRALinear": nnx.LoRALinear, "Linear": nnx.Linear}
_VARIABLES = {"LoRAParam": nnx.LoRAParam, "Param": nnx.Param}
_DTYPES = {name: getattr(jnp, name) for name in ("float32", "bfloat16", "float16")} | {None: None}
# These say where and how fast a model runs, and `load` and `replace` take them anew. A loaded
# adapter has its dropout off.
_SETTINGS = "backend", "mesh", "remat", "deterministic"
_IN_MANIFEST = "precision", "generation_config"


def build(
    config: Mapping[str, Any], stand_ins: Mapping[str, Any], adapters: Mapping[str, Any]
) -> Decoder:
    """A blank model. Nothing is allocated."""
    family, resolved = resolve(config)
    model = family.build(resolved)
    linears = _linears(model)
    for path, record in stand_ins.items():
        owner, _, name = path.rpartition(".")
        setattr(at(model, owner), name, _stand_in(record, linears[path]))
    lora.attach(model, {name: Settings(**settings) for name, settings in adapters.items()})
    return model


def describe(model: Decoder) -> tuple[dict[str, Any], Decoder]:
    """The arguments from which `build` makes this model again, and what it makes of them."""
    records = {path: _record(at(model, path)) for path in _linears(build(model.config, {}, {}))}
    stand_ins = {path: record for path, record in records.items() if record}
    adapters = {name: settings._asdict() for name, settings in lora.settings_of(model).items()}
    blank = build(model.config, stand_ins, adapters)
    if difference := next(_differences("model", model, blank), None):
        raise TypeError(
            f"save: {difference}, so the model would not load as it is. A checkpoint holds what "
            "the config builds, with gw.lora's adapters, and nnx.LoRA, nnx.LoRALinear or "
            "nnx.Linear in the place of linear layers. Undo the change, or store nnx.state(model) "
            "with Orbax yourself."
        )
    return {"stand_ins": stand_ins, "adapters": adapters}, blank


def at(module: Any, path: str) -> Any:
    return functools.reduce(
        lambda node, name: getattr(node, name, None), filter(None, path.split(".")), module
    )


def _linears(model: Decoder) -> dict[str, Linear]:
    return {path: module for path, module in named_modules(model) if isinstance(module, Linear)}


def _record(module: Any) -> dict[str, Any] | None:
    """None for our own layer, and for any module that `_differences` then refuses."""
    if type(module) not in _MODULES.values():
        return None
    record: dict[str, Any] = {"module": type(module).__name__}
    for name in "dtype", "param_dtype":
        dtype = getattr(module, name)
        record[name] = next((n for n in _DTYPES if n and dtype and np.dtype(dtype) == n), None)
    if isinstance(module, nnx.LoRA):
        return record | {
            "rank": module.lora_a.shape[-1],
            "variable": "Param" if module.lora_param_type is nnx.Param else "LoRAParam",
            "has_base": module.base_module is not None,
            "base": _record(module.base_module),
        }
    precision = module.precision if isinstance(module.precision, str) else None
    inner = _record(getattr(module, "lora", None))
    return record | {"use_bias": bool(module.use_bias), "precision": precision, "lora": inner}


def _stand_in(record: Mapping[str, Any] | None, layer: Linear) -> Any:
    if record is None:
        return layer
    outputs, inputs = layer.weight.get_value().shape
    options: dict[str, Any] = {name: _DTYPES[record[name]] for name in ("dtype", "param_dtype")}
    kind, sizes = _MODULES[record["module"]], [inputs, outputs]
    if kind is nnx.LoRA:
        sizes.insert(1, record["rank"])
        options["lora_param_type"] = _VARIABLES[record["variable"]]
    else:
        options |= {name: record[name] for name in ("use_bias", "precision")}
        options |= {"lora_rank": 1} if kind is nnx.LoRALinear else {}
    module = nnx.eval_shape(lambda: kind(*sizes, **options, rngs=nnx.Rngs(0)))
    if kind is nnx.LoRALinear:
        module.lora = _stand_in(record["lora"], layer)
    elif kind is nnx.LoRA and record["has_base"]:
        module.base_module = nnx.data(_stand_in(record["base"], layer))
    return module


def _differences(path: str, actual: Any, built: Any) -> Iterator[str]:
    if isinstance(built, nnx.Variable) and isinstance(actual, nnx.Variable):
        return
    if not isinstance(built, nnx.Module | nnx.Variable) and not isinstance(actual, nnx.Module):
        if not np.array_equal(actual == built, True):
            yield f"{path} is {actual!r:.60}, not {built!r:.60}"
    elif type(actual) is not type(built):
        yield f"{path} is a {type(actual).__module__}.{type(actual).__qualname__}"
    else:
        ignored = _SETTINGS + (_IN_MANIFEST if isinstance(built, Decoder) else ())
        for name in sorted(vars(actual).keys() | vars(built).keys()):
            if name in ignored or name.startswith("_pytree__"):
                continue
            if name in vars(actual) and name in vars(built):
                yield from _differences(f"{path}.{name}", vars(actual)[name], vars(built)[name])
            else:
                yield f"{path}.{name} was {'added' if name in vars(actual) else 'removed'}"
