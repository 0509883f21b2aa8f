"""Where a checkpoint's files are: on disk, or on the Hugging Face Hub."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from gatework import atomic
from gatework.checkpoints.files import damaged, is_pointer

type Location = str | os.PathLike[str]

PICKLES = ".bin", ".pt", ".pth", ".ckpt", ".pkl"
NO_PICKLES = (
    "gatework reads no pickles, since one can run code. Load the model with transformers, and "
    "write it as safetensors with save_pretrained."
)
# An export's program is MLIR bytecode, which starts with these bytes, after a short header.
_MLIR, _HEADER_BYTES = b"ML\xefR", 2**20
_DOWNLOADS = 8  # files at once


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
    path = atomic.expanded(location)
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

    def fetch(names: Iterable[str]) -> Path:
        try:
            return snapshot.fetch(names)
        except failures as error:
            raise _explained(location, revision, error) from error

    try:
        utils.validate_repo_id(repository)
        snapshot = _Snapshot(repository, revision)
        return Source(location, snapshot.files, fetch, choice or None, True)
    except errors.HFValidationError:
        raise FileNotFoundError(
            f"There is no folder or file {location}, and it is not a Hub id."
        ) from None
    except failures as error:
        unreachable = _explained(location, revision, error)
    try:
        cached = Path(
            hub.snapshot_download(
                repository, revision=revision, allow_patterns=[], local_files_only=True
            )
        )
    except failures as error:
        raise unreachable from error
    return Source(location, _names(cached), lambda names: cached, choice or None, True, unreachable)


class _Snapshot:
    """The commit that `revision` names now. Every file comes from it, whatever is pushed later."""

    folder: Path  # in the cache, once a file is there

    def __init__(self, repository: str, revision: str | None) -> None:
        from huggingface_hub import HfApi, constants

        timeout = constants.HF_HUB_ETAG_TIMEOUT
        info = HfApi().model_info(repository, revision=revision, timeout=timeout)
        self.repository, self.revision, self.commit = repository, revision or "main", str(info.sha)
        self.files = _listed(file.rfilename for file in info.siblings or [])

    def fetch(self, names: Iterable[str]) -> Path:
        """File by file, since some mirrors cannot list a commit's tree for `snapshot_download`."""
        with ThreadPoolExecutor(_DOWNLOADS) as pool:  # a reader reports any name that is missing
            list(pool.map(self._download, [name for name in names if name in self.files]))
        # Offline, the cache finds a branch's commit here. A download by commit does not record it.
        ref = self.folder.parents[1] / "refs" / self.revision
        with contextlib.suppress(OSError):  # the cache may be read-only
            if self.revision != self.commit:
                ref.parent.mkdir(parents=True, exist_ok=True)
                with atomic.writing(ref) as file:
                    file.write(self.commit.encode())
        return self.folder

    def _download(self, name: str) -> None:
        from huggingface_hub import hf_hub_download

        path = Path(hf_hub_download(self.repository, name, revision=self.commit))
        self.folder = path.parents[name.count("/")]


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
