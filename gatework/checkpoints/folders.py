"""A checkpoint's folder, on disk or on the Hugging Face Hub, and its JSON files."""

import json
import os
from pathlib import Path
from typing import Any

type Source = str | os.PathLike[str]

CONFIG_FILES = ["config.json"]
MODEL_FILES = [
    "model*.safetensors",
    "model.safetensors.index.json",
    "generation_config.json",
    "tokenizer*",
    "chat_template.*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
]


def locate(source: Source, revision: str | None, files: list[str]) -> Path:
    """The folder, after downloading `files` into it if `source` is a Hub id."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise ValueError(f"revision={revision!r} applies to Hub ids, and {source} is a folder.")
        return folder
    if folder.exists():
        raise ValueError(f"{source} is a file; pass the folder that holds config.json.")

    from huggingface_hub import errors, snapshot_download

    if not isinstance(source, str):
        raise FileNotFoundError(f"There is no folder {source}.")
    try:
        return Path(snapshot_download(source, revision=revision, allow_patterns=files))
    except errors.HFValidationError:
        raise FileNotFoundError(f"There is no folder {source}, and it is not a Hub id.") from None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        raise FileNotFoundError(
            f"{source} is not a folder, and could not be fetched from the Hugging Face Hub. Check "
            "the name, the revision and the network; for a gated model, run `hf auth login`."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        entries = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(entries, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    return entries
