"""Reads a tokenizer's files into a transformers tokenizer that follows `tokenizer.json`."""

import fnmatch
import json
import os
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from gatework.checkpoints.files import check_present, damaged, read_json, warn
from gatework.models.registry import FAMILIES

_WHOLE, _SETTINGS, _CONFIG = "tokenizer.json", "tokenizer_config.json", "config.json"
_SENTENCEPIECE, _IDS, _MERGES = "tokenizer.model", "vocab.json", "merges.txt"
_VOCABULARIES = _WHOLE, _SENTENCEPIECE, _IDS  # the first that is there is used
_BESIDE = (
    _CONFIG,
    _SETTINGS,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
# transformers' named classes put their own splitting in the place of the file's, and save it too.
_FAITHFUL_CLASSES = "TokenizersBackend", "PreTrainedTokenizerFast", "GemmaTokenizer"


def needs(name: str) -> bool:
    return name in (*_VOCABULARIES, _MERGES) or _is_beside(name)


def transformers() -> ModuleType:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that PyTorch is absent
    import transformers

    return transformers


def read(folder: Path, names: Collection[str]) -> Any:
    """None if `names` has no vocabulary."""
    vocabulary = next((name for name in _VOCABULARIES if name in names), None)
    if vocabulary is None:
        return None
    used = [vocabulary, *filter(_is_beside, names), *[_MERGES] * (vocabulary == _IDS)]
    files = {name: _contents(folder / name) for name in used}
    if vocabulary == _IDS:
        _check_merges(folder / _MERGES, files[_MERGES], files[_IDS])
    # transformers refuses a byte-order mark and does not name a damaged file, so it gets copies.
    with tempfile.TemporaryDirectory() as copies:
        for name, contents in files.items():
            _write(Path(copies, name), contents)
        try:
            if vocabulary != _WHOLE:  # only the named class knows how to split text
                auto = transformers().AutoTokenizer
                auto.from_pretrained(copies, trust_remote_code=False).save_pretrained(copies)
            tokenizer = transformers().PreTrainedTokenizerFast.from_pretrained(copies)
        except Exception as error:  # the tokenizers library raises no narrower kind
            others = ", ".join(
                name for name in used[1:] if name.endswith(".json") and name != _CONFIG
            )
            reason = str(error).replace(copies, str(folder))
            fault = f"{others and f'with {others} '}does not give a tokenizer ({reason})"
            raise damaged(folder / vocabulary, fault) from error
    tokenizer.name_or_path = str(folder)
    templates = {text: name for name, text in files.items() if name.endswith(".jinja")}
    note_template_files(tokenizer, str(folder / _SETTINGS))
    tokenizer.template_files |= {text: str(folder / name) for text, name in templates.items()}
    _settle_ends(tokenizer, files.get(_SETTINGS, {}), files.get(_CONFIG, {}), folder)
    named = files.get(_SETTINGS, {}).get("tokenizer_class") or _FAITHFUL_CLASSES[0]
    if _CONFIG not in files and named not in _FAITHFUL_CLASSES:  # so `save` wrote these files
        warn(
            f"{folder / _WHOLE} was saved by transformers' {named}, which may split text otherwise "
            "than the model's own tokenizer.json does. Save again, with the tokenizer that "
            "gatework.load gives for the original model."
        )
    return tokenizer


def files_of(tokenizer: Any) -> dict[str, bytes]:
    if tokenizer is None:
        return {}
    with tempfile.TemporaryDirectory() as plain:  # tokenizers cannot write to every path
        tokenizer.save_pretrained(plain)
        files = sorted(file for file in Path(plain).rglob("*") if file.is_file())
        return {file.relative_to(plain).as_posix(): file.read_bytes() for file in files}


def note_template_files(tokenizer: Any, file: str) -> None:
    """Maps each chat template's text to its file, for an error that shows only when it is used."""
    stored = tokenizer.chat_template
    texts = stored.values() if isinstance(stored, Mapping) else [stored]
    tokenizer.template_files = {str(text): file for text in texts}


def _is_beside(name: str) -> bool:
    hidden = Path(name).name.startswith(".")  # macOS leaves a binary `._name` beside each file
    return not hidden and any(fnmatch.fnmatchcase(name, pattern) for pattern in _BESIDE)


def _contents(file: Path) -> Any:
    check_present(file)
    if file.suffix == ".json":
        return read_json(file)
    if file.name == _SENTENCEPIECE:
        return file.read_bytes()
    text = file.read_text("utf-8-sig", "surrogateescape")
    if any(letter == "\0" or "\udc80" <= letter <= "\udcff" for letter in text):
        raise damaged(file, "is not UTF-8 text; save it as UTF-8")
    if not text.strip() or text.startswith("version https://git-lfs"):
        raise damaged(file, "is empty")  # which says so if it is a pointer
    return text


def _write(file: Path, contents: Any) -> None:
    file.parent.mkdir(exist_ok=True)
    contents = json.dumps(contents) if isinstance(contents, dict) else contents
    file.write_bytes(contents.encode() if isinstance(contents, str) else contents)


def _check_merges(file: Path, text: str, ids: Collection[str]) -> None:
    """A token that two others spell comes from a merge, but for a few that were added by hand."""
    merged = {line.replace(" ", "") for line in text.split("\n")}
    lost = [
        token
        for token in ids
        if token not in merged
        and any(token[:cut] in ids and token[cut:] in ids for cut in range(1, len(token)))
    ]
    if len(lost) > len(merged) // 100:
        raise damaged(file, f"lacks the merges of {len(lost)} tokens in {_IDS}")


def _settle_ends(
    tokenizer: Any, settings: Mapping[str, Any], config: Mapping[str, Any], folder: Path
) -> None:
    """Names BOS and EOS where only the model's config does, and decides whether to add them."""
    for role in "bos_token", "eos_token":
        token = config.get(f"{role}_id")
        unnamed = role not in settings and getattr(tokenizer, role) is None
        if unnamed and isinstance(token, int) and token in tokenizer.added_tokens_decoder:
            setattr(tokenizer, role, tokenizer.convert_ids_to_tokens(token))
    kind = str(config.get("model_type") or settings.get("tokenizer_class")).lower()
    needs_bos = any(kind.startswith(family.bos_for) for family in FAMILIES)
    if needs_bos and tokenizer.bos_token_id not in tokenizer.encode(""):
        tokenizer.add_bos_token = True
    for role in "bos", "eos":
        token, key = getattr(tokenizer, f"{role}_token_id"), f"add_{role}_token"
        if settings.get(key) and token is not None and token not in tokenizer.encode(""):
            warn(
                f"{folder / _SETTINGS} sets {key}, but {_WHOLE} adds no such token, and gatework "
                f"follows it. To add one, set tokenizer.{key} = True."
            )
