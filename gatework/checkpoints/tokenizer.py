"""Reads a tokenizer's files, through transformers."""

import fnmatch
import json
import os
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path
from types import ModuleType
from typing import Any

from gatework.checkpoints.files import damaged, read_json

_VOCABULARIES = "tokenizer.json", "tokenizer.model", "vocab.json"
_FILES = (
    *_VOCABULARIES,
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)


def needs(name: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in _FILES)


def transformers() -> ModuleType:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that PyTorch is absent
    import transformers

    return transformers


def read(folder: Path, names: Collection[str]) -> Any:
    """None if `names` has no vocabulary."""
    vocabulary = next((name for name in _VOCABULARIES if name in names), None)
    if vocabulary is None:
        return None
    # transformers refuses a byte-order mark and does not name a damaged file, so it gets copies.
    with tempfile.TemporaryDirectory() as copies:
        for name in filter(needs, names):
            _copy(folder / name, Path(copies, name))
        try:
            tokenizer = transformers().AutoTokenizer.from_pretrained(
                copies, trust_remote_code=False
            )
        except Exception as error:  # the tokenizers library raises no narrower kind
            reason = str(error).replace(copies, str(folder))
            raise damaged(folder / vocabulary, f"does not give a tokenizer ({reason})") from error
    tokenizer.name_or_path = str(folder)
    return tokenizer


def _copy(file: Path, copy: Path) -> None:
    copy.parent.mkdir(exist_ok=True)
    if file.suffix == ".json":
        copy.write_text(json.dumps(read_json(file)))
    elif file.suffix == ".model":
        shutil.copyfile(file, copy)
    else:
        copy.write_text(file.read_text("utf-8-sig"), "utf-8")
