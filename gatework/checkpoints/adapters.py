"""The `adapter=` of `load`, and the adapters that it finds without being asked to apply them."""

import os
import re

from gatework.checkpoints.files import read_json, warn
from gatework.checkpoints.peft import reading
from gatework.checkpoints.peft.matching import Matched
from gatework.checkpoints.peft.reading import CONFIG
from gatework.checkpoints.sources import PICKLES, Location, Source, locate
from gatework.transforms import lora
from gatework.transforms.filling import Filling

_FILES = re.compile(rf"{CONFIG}|(adapter_model|(\d+_)?adapters)\.(safetensors|bin)")


def read(adapter: Location) -> reading.Stored:
    if not isinstance(adapter, str | os.PathLike) or adapter == "":
        raise TypeError(f"load: adapter={adapter!r:.60} must be one folder or Hub id.")
    return reading.read(locate(adapter, None))


def apply(matched: Matched, filling: Filling) -> None:
    if matched.head is not None:
        filling.put("head.weight", matched.head.astype(filling.model.dtype))
    lora.install(filling.model, matched.factors)


def report(source: Source, chosen: bool) -> None:
    """Refuses an adapter that is alone. Warns of one beside weights, unless one was `chosen`."""
    found = list(filter(_FILES.fullmatch, source.files))
    if not found:
        return
    others = set(source.files) - {*found, "training_args.bin"}
    if any(name.endswith((".safetensors", ".gguf", "gatework.json", *PICKLES)) for name in others):
        if not chosen:
            warn(
                f"{source.name} also holds an adapter ({', '.join(found)}), which is not applied: "
                f"this is the base model. To apply it, pass adapter={source.name!r}."
            )
        return
    entries = read_json(source.file(CONFIG)) if CONFIG in found else {}
    base = entries.get("base_model_name_or_path") or entries.get("model") or "another model"
    raise FileNotFoundError(
        f"{source.name} holds only an adapter ({', '.join(found)}) for {base}, and no model. Load "
        f"that model, with adapter={source.name!r}."
    )
