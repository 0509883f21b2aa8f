"""Where a checkpoint's files are: on disk, or on the Hugging Face Hub."""

import dataclasses
import glob
import os
from collections.abc import Callable, Iterable
from pathlib import Path

type Location = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Source:
    """
    Attributes:
        files: the names in the folder or repository.
        fetch: gives the folder, after downloading the named files if it is on the Hub.
        choice: the GGUF file or quantization that was asked for.
        unreachable: why the Hub could not be asked, if `files` are only those in its cache.
    """

    name: str
    files: list[str]
    fetch: Callable[[Iterable[str]], Path]
    choice: str | None = None
    on_hub: bool = False
    unreachable: OSError | None = None

    def file(self, name: str) -> Path:
        return self.fetch([name]) / name


def locate(location: Location, revision: str | None) -> Source:
    if not isinstance(location, str | os.PathLike) or location == "":
        raise TypeError(f"source={location!r:.60} must be a Hub id, a folder or a .gguf file.")
    path = Path(location).expanduser()
    if not path.exists():
        if not isinstance(location, str):
            raise FileNotFoundError(f"There is no folder or file {location}.")
        return _on_hub(location, revision)
    if revision is not None:
        raise ValueError(f"revision={revision!r} applies to Hub ids, and {location} is on disk.")
    if path.is_dir():
        return Source(str(location), _names(path), lambda names: path)
    if path.suffix in (".json", ".safetensors"):
        raise ValueError(f"{location} is one file of a checkpoint; pass its folder.")
    return Source(str(location), [path.name], lambda names: path.parent, path.name)


def _names(folder: Path) -> list[str]:
    paths = [path for depth in ("*", "*/*.gguf", "*/*.jinja") for path in folder.glob(depth)]
    return sorted(path.relative_to(folder).as_posix() for path in paths if not path.is_dir())


def _on_hub(location: str, revision: str | None) -> Source:
    """`location` is owner/name, owner/name:quantization or owner/name/file.gguf."""
    import huggingface_hub as hub
    from huggingface_hub import constants, errors, utils

    repository, _, choice = location.partition(":")
    if location.count("/") > 1 and location.endswith(".gguf"):
        owner, name, choice = location.split("/", 2)
        repository = f"{owner}/{name}"
    failures = OSError, errors.HTTPError
    unreachable = None

    def fetch(names: Iterable[str]) -> Path:
        patterns, offline = list(map(glob.escape, names)), unreachable is not None
        try:
            return Path(
                hub.snapshot_download(
                    repository, revision=revision, allow_patterns=patterns, local_files_only=offline
                )
            )
        except failures as error:
            raise unreachable or _explained(location, revision, error) from error

    try:
        utils.validate_repo_id(repository)
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        listing = hub.HfApi().model_info(repository, revision=revision, timeout=timeout)
        files = [file.rfilename for file in listing.siblings or []]
    except errors.HFValidationError:
        raise FileNotFoundError(
            f"There is no folder or file {location}, and it is not a Hub id."
        ) from None
    except failures as error:
        unreachable = _explained(location, revision, error)
        files = _names(fetch([]))  # whatever is in the cache
    return Source(location, sorted(files), fetch, choice or None, True, unreachable)


def _explained(location: str, revision: str | None, error: Exception) -> OSError:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return PermissionError(
            f"{location} is gated. Accept its terms on its page on the Hugging Face Hub, and run "
            "`hf auth login`."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return FileNotFoundError(f"{location} has no branch, tag or commit revision={revision!r}.")
    if isinstance(error, errors.RepositoryNotFoundError):
        return FileNotFoundError(
            f"There is no folder or file {location}, and no such model on the Hugging Face Hub. "
            "Check the spelling; for a private model, run `hf auth login`."
        )
    if type(error) in (OSError, PermissionError):  # the cache's disk, not the Hub
        return OSError(f"{location} could not be downloaded: {error}")
    return ConnectionError(
        f"{location} is not on disk or in the cache, and could not be fetched from the Hugging "
        f"Face Hub ({str(error).strip().partition('\n')[0]}). Check the name and the network."
    )
