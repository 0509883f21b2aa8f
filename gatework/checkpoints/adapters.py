"""LoRA adapters from PEFT or mlx-lm, which `load` finds and does not apply."""

import re

from gatework.checkpoints.files import read_json, warn
from gatework.checkpoints.sources import PICKLES, Source

_CONFIG = "adapter_config.json"
_FILES = re.compile(rf"{_CONFIG}|(adapter_model|(\d+_)?adapters)\.(safetensors|bin)")
_MERGE = "merge it into the weights first, with PEFT's merge_and_unload or mlx_lm.fuse"


def report(source: Source) -> None:
    """Warns of an adapter beside a model's weights, and refuses one that is alone."""
    found = list(filter(_FILES.fullmatch, source.files))
    if not found:
        return
    others = set(source.files) - {*found, "training_args.bin"}
    if any(name.endswith((".safetensors", ".gguf", "gatework.json", *PICKLES)) for name in others):
        warn(
            f"{source.name} also holds an adapter ({', '.join(found)}), which is not applied: "
            f"this is the base model. To use the adapter, {_MERGE}."
        )
        return
    entries = read_json(source.file(_CONFIG)) if _CONFIG in found else {}
    base = entries.get("base_model_name_or_path") or entries.get("model") or "another model"
    raise FileNotFoundError(
        f"{source.name} holds only an adapter ({', '.join(found)}) for {base}, and no model. "
        f"gatework does not apply adapters; {_MERGE}."
    )
