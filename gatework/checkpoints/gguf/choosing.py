"""Which of a folder's or a repository's GGUF files to read."""

import re
from pathlib import PurePosixPath

from gatework.checkpoints.sources import Source

_SPLIT = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
# Vision towers, calibration data and drafts for speculative decoding are published beside models.
_COMPANION = re.compile(r"mmproj|imatrix|^mtp-|eagle3|dflash|dspark", re.IGNORECASE)
# Some whole models that include their draft layers are named like this too.
_LIKELY_DRAFT = re.compile(r"mtp-[^/]*$|(?i:^mtp/|mtp\.gguf$)")
_PREFERRED = "Q8_0", "BF16", "F16", "F32"  # those that load as they are


def chosen_files(source: Source) -> list[str]:
    """The file that holds one model, or all its parts in order."""
    name = source.choice if source.choice in source.files else _choose(source)
    if not (split := _SPLIT.search(name)):
        return [name]
    numbers = range(1, max(int(split[1]), 1) + 1)
    return [_SPLIT.sub(rf"-{number:05}-of-\1", name) for number in numbers]


def _choose(source: Source) -> str:
    published = [name for name in source.files if name.endswith(".gguf")]
    files = [name for name in published if not _COMPANION.search(PurePosixPath(name).name)]
    files = [name for name in files if not _LIKELY_DRAFT.search(name)] or files
    models = {_SPLIT.sub("", name): name for name in reversed(files)}
    names = sorted(models.values())
    if published and not names:
        raise FileNotFoundError(
            f"{source.name} holds no GGUF model: by their names, {', '.join(published)} are "
            "drafts, vision towers or calibration data. To load one, add its name after a slash."
        )
    if source.choice is None and len(names) == 1:
        return names[0]
    for tag in [source.choice] if source.choice else _PREFERRED:
        ending = re.compile(rf"(^|[-._/]){re.escape(tag)}\.gguf$", re.IGNORECASE)
        if len(tagged := [models[whole] for whole in models if ending.search(whole)]) == 1:
            return tagged[0]
        if tagged:
            break
    raise FileNotFoundError(
        f"{source.name} does not name one GGUF model. Add the name of a file after a slash: "
        f"{', '.join(names) or 'it has none'}."
    )
