"""Where a checkpoint's files are: on disk, or on the Hugging Face Hub."""

import dataclasses
import glob
import os
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath

from gatework.checkpoints.files import damaged, is_pointer

type Location = str | os.PathLike[str]

PICKLES = ".bin", ".pt", ".pth", ".ckpt", ".pkl"
NO_PICKLES = (
    "gatework reads no pickles, since one can run code. Load the model with transformers, and "
    "write it as safetensors with save_pretrained."
)
# An export's program is MLIR bytecode, which starts with these bytes, after a short header.
_MLIR, _HEADER_BYTES = b"ML\xefR", 2**20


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
    if path.suffix != ".gguf":
        _check_is_gguf(path)
    return Source(str(location), [path.name], lambda names: path.parent, path.name)


def _check_is_gguf(path: Path) -> None:
    """Only a GGUF file is a whole checkpoint. The error says what any other file is."""
    if not path.is_file():
        raise ValueError(f"{path} is neither a folder nor a regular file.")
    with path.open("rb") as file:
        start = file.read(_HEADER_BYTES)
    if start.startswith(b"GGUF"):
        return
    if is_pointer(path):
        raise damaged(path, "")
    if path.suffix in (".json", ".safetensors"):
        raise ValueError(f"{path} is one file of a checkpoint; pass its folder.")
    if _MLIR in start:
        raise ValueError(f"{path} is an export, not a checkpoint. Open it with gw.graphs.load.")
    if path.suffix in PICKLES and start.startswith((b"PK", b"\x80")):  # a zip of pickles, or one
        raise ValueError(f"{path} is a PyTorch pickle. {NO_PICKLES}")
    raise ValueError(
        f"{path} is not a GGUF file, the only kind that loads alone. For safetensors or what "
        f"gw.save wrote, pass the folder. {NO_PICKLES if path.suffix in PICKLES else ''}".strip()
    )


def _names(folder: Path) -> list[str]:
    paths = [path for depth in ("*", "*/*.gguf", "*/*.jinja") for path in folder.glob(depth)]
    return _listed(path.relative_to(folder).as_posix() for path in paths if not path.is_dir())


def _listed(names: Iterable[str]) -> list[str]:
    """On a foreign disk, macOS keeps each file's attributes in a twin whose name starts "._"."""
    return sorted(name for name in names if not PurePosixPath(name).name.startswith("._"))


def _on_hub(location: str, revision: str | None) -> Source:
    """`location` is owner/name, owner/name:quantization or owner/name/file.gguf."""
    import huggingface_hub as hub
    from huggingface_hub import errors, utils

    repository, _, choice = location.partition(":")
    if location.count("/") > 1 and location.endswith(".gguf"):
        owner, name, choice = location.split("/", 2)
        repository = f"{owner}/{name}"
    failures = OSError, errors.HTTPError
    unreachable, commit = None, revision

    def fetch(names: Iterable[str]) -> Path:
        patterns, offline = list(map(glob.escape, names)), unreachable is not None
        try:
            return Path(
                hub.snapshot_download(
                    repository, revision=commit, allow_patterns=patterns, local_files_only=offline
                )
            )
        except failures as error:
            raise unreachable or _explained(location, revision, error) from error

    try:
        utils.validate_repo_id(repository)
        commit, files = _latest(repository, revision)
    except errors.HFValidationError:
        raise FileNotFoundError(
            f"There is no folder or file {location}, and it is not a Hub id."
        ) from None
    except failures as error:
        unreachable = _explained(location, revision, error)
        cached = fetch([])  # the cache names a folder for its commit
        commit, files = cached.name, _names(cached)
    return Source(location, files, fetch, choice or None, True, unreachable)


def _latest(repository: str, revision: str | None) -> tuple[str, list[str]]:
    """A commit and its files. All come from that commit, even if the branch then moves."""
    from huggingface_hub import HfApi, constants

    api, timeout = HfApi(), constants.HF_HUB_ETAG_TIMEOUT
    listing = api.model_info(repository, revision=revision, timeout=timeout)
    # This records the commit in the cache, for loads offline. It has no timeout, so it is second.
    commit = api.resolve_revision(repository, revision=revision).resolved
    if commit != listing.sha:
        listing = api.model_info(repository, revision=commit, timeout=timeout)
    return commit, _listed(file.rfilename for file in listing.siblings or [])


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
