"""The few shapes that generation is compiled for, and the ones that a request gets."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax

from gatework.formats.sizes import bytes_of
from gatework.generation.programs import Bound
from gatework.layers.mesh import Split
from gatework.layers.patching import Patches
from gatework.layers.sites import changes_states
from gatework.models.room import free_bytes
from gatework.ops.attention import PAGE
from gatework.ops.backends import default_device


class Group(NamedTuple):
    """Prompts that are prefilled together, a piece of each in every call."""

    rows: int
    piece: int  # the most tokens of one row in a call
    capacity: int  # the longest prompt
    packed: int | None  # a call's real tokens fill at most this many pieces; None is all rows


class _Shapes(NamedTuple):
    pieces: tuple[int, int, int]  # for a prompt that is prefilled alone
    groups: tuple[Group, Group]  # for short prompts, and for others
    rows: int  # in flight, at most, unless the caller says otherwise


_CPU = _Shapes((16, 64, 256), (Group(16, 16, 256, 8), Group(8, 64, 2048, 4)), 32)
_ACCELERATOR = _Shapes((64, 512, 4096), (Group(64, 64, 256, 32), Group(16, 256, 2048, 8)), 256)
_FEWEST_ROWS_TO_PACK = 8
_LEAST_TOKENS_TO_PAGE = 8192  # below this, whole rows are too small to matter
_STEP_BYTES_FOR_A_LOGIT = 24  # the logits, the sampler's copies and the penalties' counts
_SHARE_FOR_CACHES = 0.75  # of the free memory. The rest is for a call's activations


class Sizes(NamedTuple):
    rows: int  # that decode together
    capacity: int  # the most tokens in a row
    pool: int | None  # pages; None gives every row its whole capacity
    shards: int  # that a mesh cuts the rows and the pool into
    group: Group | None


def sizes_for(
    op: str,
    bound: Bound,
    lengths: Sequence[int],
    needs: Sequence[int],
    batch_size: int | None,
    patches: Patches | None,
    places: int = 1,
) -> Sizes:
    """
    Args:
        lengths: of each prompt.
        needs: the most tokens that each sample may come to.
        patches: rule out pages and packing, whose layouts a patch should not see.
        places: the tokens of a row that one step takes.
    """
    model, needs = bound.model, sorted(needs, reverse=True)
    cache = bound.row_shapes(capacity := capacity_for(1, needs[0], model.context))
    growing = bytes_of([layer for layer in cache.layers if layer and layer.holds_all])
    for_token, for_row = growing / capacity, bytes_of(cache) - growing
    plain, patched = patches is not None, patches.sites if patches else ()
    # In a group, where a prompt's pieces end depends on the other prompts.
    alone = changes_states(model, patched)
    pages = growing and not plain and model.backend != "tpu"  # whose kernel reads whole rows

    def with_rows(rows: int) -> Sizes:
        capacity = capacity_for(rows, needs[0], model.context)
        axes = Split(model.mesh, batch=rows).axes["batch"]
        shards = math.prod(model.mesh.shape[axis] for axis in axes) if model.mesh else 1
        pool = _pool(needs, rows, capacity, shards) if pages else None
        group = None if alone else _group(lengths, rows, model.context, plain)
        return Sizes(rows, capacity, pool, shards, group)

    def cache_bytes(sizes: Sizes) -> float:
        rows, tokens = sizes.rows, sizes.pool * PAGE if sizes.pool else sizes.rows * sizes.capacity
        if sizes.group:
            rows, tokens = rows + sizes.group.rows, tokens + sizes.group.rows * sizes.group.capacity
        if sizes.rows > 1 and max(lengths) > (sizes.group.capacity if sizes.group else 0):
            rows, tokens = rows + 1, tokens + capacity_for(1, max(lengths), model.context)
        step = sizes.rows * places * model.vocabulary * _STEP_BYTES_FOR_A_LOGIT
        return rows * for_row + tokens * for_token + step

    free, devices = _free_bytes(bound), model.mesh.size if model.mesh else 1
    most = min(next(n for n in _row_counts() if n >= len(needs)), batch_size or _shapes().rows)
    fewer = [n for n in _row_counts(most) if n < most]
    options = (with_rows(rows) for rows in [most, *reversed(fewer)])
    # Rows are always split. Heads may be too, so only a size that cannot fit at all is refused.
    roomy = (s for s in options if cache_bytes(s) / s.shards <= _SHARE_FOR_CACHES * free)
    fitting = next(roomy, None) or with_rows(1)
    if batch_size is None and cache_bytes(fitting) <= free * devices:
        return fitting
    if (needed := cache_bytes(asked := with_rows(most))) <= free * devices:
        return asked
    if cache_bytes(fitting) <= free * devices:
        cure = f"Pass batch_size={fitting.rows} or less."
    else:
        needed = cache_bytes(fitting)
        room = int(max(_SHARE_FOR_CACHES * free * devices - for_row, 0) / max(for_token, 1))
        cure = f"A prompt and its new tokens can come to {(1 << room.bit_length()) // 2} at most."
    raise MemoryError(
        f"{op}: the caches need {needed / 2**30:.3g} GiB, and {free * devices / 2**30:.3g} GiB "
        f"is free. {cure}"
    )


def capacity_for(batch: int, length: int, context: int) -> int:
    """A power of two. A small batch can afford spare room, and so skips the sizes in between."""
    least = 256 if batch > 4 else 1024 if length <= 1024 else 4096
    return min(max(least, power_of_two(length)), context)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def piece_for(tokens: int, capacity: int) -> int:
    """The size of the next piece of a prompt that is prefilled alone, with `tokens` to go."""
    smallest, *larger = _shapes().pieces
    return max([smallest, *(size for size in larger if size <= capacity and size < 2 * tokens)])


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def _shapes() -> _Shapes:
    return _CPU if default_device().platform == "cpu" else _ACCELERATOR


def _row_counts(most: float = math.inf) -> Iterator[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on."""
    rows = 1
    while rows <= most:
        yield rows
        rows += max(1 << rows.bit_length() >> 2, 1)


def _pool(needs: Sequence[int], rows: int, capacity: int, shards: int) -> int | None:
    """Twice what rows of the mean size take. When longer ones meet, the later one waits."""
    pages = [pages_for(need) for need in needs]
    usual = 2 * rows * sum(pages) // len(pages) + pages[0]
    pool = shards * power_of_two(max(-(-min(sum(pages[:rows]), usual) // shards), pages[0]))
    whole = rows * capacity
    return pool if rows > 1 and whole > _LEAST_TOKENS_TO_PAGE and 2 * pool * PAGE <= whole else None


def _group(lengths: Sequence[int], rows: int, context: int, plain: bool) -> Group | None:
    short, other = _shapes().groups
    are_short = max(lengths) <= short.capacity and sum(lengths) <= short.piece * len(lengths)
    group = short if are_short else other
    members = sum(length <= group.capacity for length in lengths)
    if rows == 1 or members <= 1:
        return None
    count = min(power_of_two(members), group.rows, rows)
    packs = group.packed and count >= _FEWEST_ROWS_TO_PACK and not plain
    packed = count * (group.packed or 0) // group.rows if packs else None
    return Group(count, group.piece, min(group.capacity, context), packed)


def _free_bytes(bound: Bound) -> int:
    """On one device. Hosts must agree on every size, so there only the weights count as taken."""
    mesh, weights = bound.model.mesh, bound.weights
    on_device = [weight for weight in weights if isinstance(weight, jax.Array)]
    device = on_device[0].addressable_shards[0].device if on_device else default_device()
    if device.platform != "cpu" and not (mesh and mesh.is_multi_process):
        return free_bytes(device)
    whole = (device.memory_stats() or {}).get("bytes_limit") or free_bytes(device)
    if device.platform == "cpu":  # whose devices share their host's memory
        return (whole - bytes_of(on_device)) // (len(mesh.local_devices) if mesh else 1)
    return whole - sum(weight.addressable_shards[0].data.nbytes for weight in on_device)
