"""FP8 and compressed-tensors. Both keep a weight's own axes, with a scale for each tile."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from gatework.checkpoints.matching import Tensor
from gatework.checkpoints.safetensors.grids import (
    SCALE_DTYPES,
    Gathered,
    Grid,
    Inconsistent,
    Settings,
    Tile,
    from_words,
    require_shape,
    tile_of,
)

PACKED_BITS = 2, 4, 8  # other widths have had two layouts, and a file does not say which
_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    "mixed-precision",
)
_STRATEGIES = "tensor", "channel", "group", "block"
# The ranges that a maker's kernels round activations to.
_RANGES = r".*\.((input|output|activation|k|v|q|kv)_(scale|zero_point))"


def fp8(settings: Settings) -> Callable[[Gathered], None]:
    settings.choice("fmt", (None, "e4m3"))
    settings.choice("activation_scheme", (None, "dynamic", "static"))
    tiles = [_tile(settings, "weight_block_size")] if settings.get("weight_block_size") else []
    return functools.partial(_gather, tiles, True, ["each product's input"])


def compressed_tensors(settings: Settings) -> Callable[[Gathered], None]:
    settings.choice("format", _FORMATS)
    settings.choice("quantization_status", (None, "compressed", "frozen"))
    settings.section("sparsity_config").choice("format", (None, "dense"))
    for name in "transform_config", "moe_sparsity_config":
        settings.choice(name, (None, {}))
    tiles: list[Tile] = []
    symmetric = set()
    rounded = {"keys and values"} if settings.get("kv_cache_scheme") else set()
    groups = settings.section("config_groups")
    for group in map(groups.section, groups.names()):
        group.choice("format", (None, *_FORMATS))
        sides = [side for side in ("input", "output") if group.get(f"{side}_activations")]
        rounded |= {f"each product's {side}" for side in sides}
        if group.get("weights"):
            weights = group.section("weights")
            tiles += _tiles(weights)
            symmetric.add(weights.get("symmetric") is not False)
    return functools.partial(_gather, tiles, True in symmetric, sorted(rounded))


def _tiles(weights: Settings) -> Iterator[Tile]:
    integers = weights.choice("type", ("int", "float")) == "int"
    weights.choice("num_bits", PACKED_BITS if integers else (8,))
    if (strategy := weights.choice("strategy", _STRATEGIES)) == "group":
        yield 1, weights.size("group_size")
    elif strategy == "block":
        yield _tile(weights, "block_structure")


def _tile(settings: Settings, name: str) -> Tile:
    sizes = settings.integers(name)
    if len(sizes) != 2 or min(sizes) < 1:
        raise ValueError(f"config: {settings.prefix}{name} must be two sizes, such as [128, 128].")
    return sizes[0], sizes[1]


def _gather(tiles: list[Tile], symmetric: bool, rounded: list[str], found: Gathered) -> None:
    """`symmetric`: whether an integer weight may lack zeros."""
    found.spare.append(_RANGES)
    found.rounded += rounded
    weights = [name for name, x in found.tensors.items() if x.dtype in ("F8_E4M3", "I8")]
    weights = [name for name in weights if not name.endswith(("_scale", "_zero_point"))]
    for name in weights + [f"{module}weight" for module in found.modules_with("weight_packed")]:
        packed = name not in weights
        codes = found.take(f"{name}_packed", ["I32"], 2) if packed else found.tensors.pop(name)
        shape, bits = _stated_shape(found, name, codes) if packed else (codes.shape, 8)
        if len(shape) < 2:
            raise Inconsistent(f"{codes.name} has shape {shape}, and is no matrix")
        inverse = f"{name}_scale_inv"  # which also multiplies
        scales = found.take(inverse if inverse in found.tensors else f"{name}_scale", SCALE_DTYPES)
        floats, zeros = codes.dtype == "F8_E4M3", None
        if f"{name}_zero_point" in found.tensors or not (symmetric or floats):
            zeros = _zeros(found, f"{name}_zero_point", scales, bits, floats)
        grid = Grid(
            codes.name,
            shape,
            "fp8" if floats else f"affine{bits}",
            tile_of(shape, scales, tiles),
            codes=codes.read if floats or packed else functools.partial(_unsigned, codes),
            scales=scales.read,
            zeros=zeros or functools.partial(int, 0 if floats else 2 ** (bits - 1)),
            groups=found.take_groups(f"{name}_g_idx", shape[-1], (1, *scales.shape)[-1]),
        )
        found.put(name, grid)


def _stated_shape(found: Gathered, name: str, codes: Tensor) -> tuple[tuple[int, int], int]:
    """A packed weight's shape, and its bits."""
    stated = found.take(f"{name}_shape", ("I32", "I64"))
    require_shape(stated, (2,))
    rows, columns = np.asarray(stated.read()).tolist()
    for bits in PACKED_BITS:
        if codes.shape == (rows, -(-columns * bits // 32)):
            return (rows, columns), bits
    raise Inconsistent(f"{codes.name} has shape {codes.shape}, too few or many for {rows, columns}")


def _zeros(
    found: Gathered, name: str, scales: Tensor, bits: int, floats: bool
) -> Callable[[], np.ndarray] | None:
    zeros = found.take(name, ("F8_E4M3",) if floats else ("I8", "I32"))
    if floats:
        if np.asarray(zeros.read()).any():
            raise Inconsistent(f"{zeros.name} is not 0, as that of a float must be")
        return None
    if zeros.dtype == "I8":
        require_shape(zeros, scales.shape)
        return lambda: np.asarray(zeros.read(), np.int32) + 2 ** (bits - 1)
    rows, *groups = scales.shape
    require_shape(zeros, (-(-rows * bits // 32), *groups))  # packed along the outputs
    return lambda: from_words(np.asarray(zeros.read()).T, bits, rows).T


def _unsigned(codes: Tensor) -> np.ndarray:
    """int8 values as a stream of bytes, each 128 more."""
    stream = np.asarray(codes.read()).view(np.uint8) ^ 128
    padding = [(0, 0)] * (stream.ndim - 1) + [(0, -stream.shape[-1] % 4)]
    return np.pad(stream, padding).view(np.uint32)
