"""The data of format version 1: Orbax checkpoints, which are Zarr arrays in an OCDBT store."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from gatework.checkpoints.files import blaming, check_present, damaged
from gatework.checkpoints.native.arrays import names_of
from gatework.checkpoints.native.manifest import Manifest

_ZARR = {"driver": "zarr3", "fill_missing_data_reads": False}  # lost data is an error, not zeros


class Reader:
    """This version has no checksums, so only a missing or short file is found."""

    def __init__(self, data: Path, manifest: Manifest) -> None:
        import tensorstore

        for name, written in manifest.files.items():
            check_present(file := data / name)
            # Larger is no fault: Git on Windows adds to the ends of lines.
            if (size := file.stat().st_size) < written:
                raise damaged(file, f"is damaged: it has {size} of its {written} bytes")
        plain = self._plain_path(data)
        self._arrays = {}
        for index, formats in enumerate(manifest.weights):
            base = {"driver": "file", "path": f"{plain}/weights/{index}/"}
            with blaming(batch := data / "weights" / str(index)):
                store = tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result()
                for name in names_of(formats):
                    array = tensorstore.open(_ZARR, kvstore=store / f"{name}/", read=True).result()
                    self._arrays[name] = batch, array
        self.shapes = {
            name: jax.ShapeDtypeStruct(array.shape, array.dtype.numpy_dtype)
            for name, (_, array) in self._arrays.items()
        }

    def read(self, names: list[str]) -> Iterator[np.ndarray]:
        for batch, array in map(self._arrays.__getitem__, names):
            with blaming(batch):
                values = array.read().result()
            yield values

    def _plain_path(self, data: Path) -> Path:
        """TensorStore misreads some POSIX paths, such as one with a backslash. It gets a link."""
        if os.name != "posix":
            return data
        link = Path(tempfile.mkdtemp(), "data")
        weakref.finalize(self, shutil.rmtree, link.parent, ignore_errors=True)
        link.symlink_to(data)
        return link
