"""Codes with a grid of scales, which is what FP8, GPTQ, AWQ and compressed-tensors all store."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from gatework.checkpoints.checkpoint import Packed, Shape
from gatework.checkpoints.matching import FLOATS, Tensor
from gatework.formats import packing
from gatework.formats.packed import FORMATS
from gatework.formats.schemes import Scheme
from gatework.formats.unpacked import group_for
from gatework.models.config import Config

type Tile = tuple[int, int]  # the rows and columns that share a scale
type Read = Callable[[], Any]

SCALE_DTYPES = *FLOATS, "F8_E8M0"


class Settings:
    """An object in a config. Errors give the whole path of its entries."""

    def __init__(self, owner: Config, name: str) -> None:
        self.prefix = f"{name}."
        self._all = Config({self.prefix + key: x for key, x in owner.section(name).items()})

    def names(self) -> list[str]:
        return [key.removeprefix(self.prefix) for key in self._all]

    def get(self, name: str) -> Any:
        return self._all.get(self.prefix + name)

    def choice(self, name: str, supported: Collection[Any]) -> Any:
        return self._all.choice(self.prefix + name, supported)

    def size(self, name: str, default: int | None = None) -> int:
        return self._all.size(self.prefix + name, default)

    def integers(self, name: str) -> list[int]:
        return self._all.integers(self.prefix + name)

    def section(self, name: str) -> "Settings":
        return Settings(self._all, self.prefix + name)


class Inconsistent(ValueError):
    """The tensors of one weight do not fit each other."""


@dataclasses.dataclass(frozen=True)
class Grid:
    """A weight whose values are (code - zero) * scale.

    Attributes:
        format: "fp8", or the affine format of the codes' width.
        codes: reads e4m3 values, or a stream of unsigned codes along each row.
        scales, zeros: read a value for each tile.
        groups: each column's place in the grid, if that is not its tile's.
    """

    name: str
    shape: Shape
    format: str
    tile: Tile
    codes: Read
    scales: Read
    zeros: Read
    groups: np.ndarray | None = None

    def tensor(self) -> Tensor:
        """It is packed, unless its groups are scattered or fit no group of ours."""
        columns = math.gcd(self.tile[1], self.shape[-1])
        size = group_for(FORMATS[self.format], columns, columns)
        in_order = np.arange(self.shape[-1]) // self.tile[1]
        groups = in_order if self.groups is None else self.groups
        if size is None or not np.array_equal(groups, in_order):
            return Tensor(self.name, self.shape, "F32", lambda: self._dense(groups))
        scheme = Scheme(self.format, size)
        return Tensor(
            self.name, self.shape, "F32", lambda: self._packed(scheme, groups[::size]), scheme
        )

    def _factors(self, groups: np.ndarray) -> list[np.ndarray]:
        """The scales and zeros of each row at these columns. In float32, their product is exact."""
        rows = np.arange(self.shape[-2]) // self.tile[0]
        grid = *self.shape[:-2], *grid_of(self.shape, self.tile)
        arrays = np.broadcast_arrays(*(np.float32(x()) for x in (self.scales, self.zeros)))
        return [x.reshape(grid)[..., rows[:, None], groups] for x in arrays]

    def _packed(self, scheme: Scheme, groups: np.ndarray) -> Packed:
        scales, zeros = self._factors(groups)
        biases = [-zeros * scales] if scheme.packed_format.has_biases else []
        codes = np.asarray(self.codes())
        return Packed((codes.view(np.uint32) if biases else codes, scales, *biases), scheme)

    def _dense(self, groups: np.ndarray) -> np.ndarray:
        codes, (scales, zeros) = self.codes(), self._factors(groups)
        if self.format != "fp8":
            codes = from_words(codes, FORMATS[self.format].bits, self.shape[-1])
        return (codes.astype(np.float32) - zeros) * scales


@dataclasses.dataclass
class Gathered:
    """A folder's tensors, as each quantized weight takes in its scales and zeros.

    Attributes:
        spare: patterns for the tensors that a model need not use.
        dequantized: the weights that cannot stay packed.
        rounded: the activations that the maker's own kernels would round.
    """

    tensors: dict[str, Tensor]
    spare: list[str] = dataclasses.field(default_factory=list)
    dequantized: list[str] = dataclasses.field(default_factory=list)
    rounded: list[str] = dataclasses.field(default_factory=list)

    def modules_with(self, leaf: str) -> list[str]:
        return [name.removesuffix(leaf) for name in self.tensors if name.endswith(f".{leaf}")]

    def take(self, name: str, dtypes: Collection[str], rank: int | None = None) -> Tensor:
        if (tensor := self.tensors.pop(name, None)) is None:
            raise Inconsistent(f"{name} is missing")
        if tensor.dtype not in dtypes:
            raise Inconsistent(f"{tensor.name} has dtype {tensor.dtype}, not {'/'.join(dtypes)}")
        if 0 in tensor.shape or rank not in (None, len(tensor.shape)):
            raise Inconsistent(f"{tensor.name} has shape {tensor.shape}, which does not fit")
        return tensor

    def take_groups(self, name: str, width: int, count: int) -> np.ndarray | None:
        """Each column's group, if that is stored."""
        if name not in self.tensors:
            return None
        tensor = self.take(name, ("I32", "I64"))
        require_shape(tensor, (width,))
        groups = np.asarray(tensor.read())
        if (groups == -1).all():  # compressed-tensors never set it
            return None
        if groups.min() < 0 or groups.max() >= count:
            raise Inconsistent(f"{tensor.name} names a group that is not among the {count} stored")
        return groups

    def put(self, name: str, grid: Grid) -> None:
        if name in self.tensors:
            raise Inconsistent(f"{self.tensors[name].name} is stored both dense and quantized")
        self.tensors[name] = grid.tensor()
        if not self.tensors[name].scheme:
            self.dequantized.append(name)


def grid_of(shape: Shape, tile: Tile) -> tuple[int, int]:
    return -(-shape[-2] // tile[0]), -(-shape[-1] // tile[1])


def tile_of(shape: Shape, scales: Tensor, stated: Iterable[Tile]) -> Tile:
    """Among the config's tiles, a row and the whole, the one that gives so many scales."""
    *leading, rows, columns = shape
    tiles = {(min(a, rows), min(b, columns)) for a, b in (*stated, (1, columns), (rows, columns))}

    def fits(tile: Tile) -> bool:
        grid = *leading, *grid_of(shape, tile)
        # Axes of size 1 at the end may be left out.
        return scales.shape + (1,) * (len(grid) - len(scales.shape)) == grid

    if len(fitting := list(filter(fits, tiles))) != 1:
        raise Inconsistent(
            f"{scales.name} has shape {scales.shape}, which does not tell the tiles of a weight "
            f"of shape {shape}"
        )
    return fitting[0]


def require_shape(tensor: Tensor, shape: Shape) -> None:
    if tensor.shape != shape:
        raise Inconsistent(f"{tensor.name} has shape {tensor.shape}, where {shape} is expected")


def from_words(words: Any, bits: int, count: int) -> np.ndarray:
    """The first `count` codes of the stream along each row."""
    return np.asarray(packing.from_stream(words.view(np.uint32), bits))[..., :count]
