"""The blocks in which a file is read and its result is written."""

import math
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

from poolsmith.core.boxes import Box
from poolsmith.core.dtypes import Shape
from poolsmith.core.errors import PoolingError
from poolsmith.core.pool import Spec
from poolsmith.core.windows import Sliding, ceil_div
from poolsmith.files.arrays import Stored

# Large enough to hide the cost of a task, and small enough for many threads to hold a few each.
BLOCK_BYTES = 16 * 2**20
_SMALL_CHUNK_BYTES = 2**20
_LARGEST_CHUNK_BYTES = 2**31 - 1  # a task holds a whole one, and Blosc and LZ4 stop here
_LARGEST_SHARD_BYTES = 2**27  # a task holds a whole one
_MOST_BLOCKS = 2**20  # beyond this, their tasks would themselves exhaust memory
_SMALL_WINDOW = 64
_CELLS_PER_SHARED_CELL = 8


def input_block(pool: Any, chunk: Shape, fastest_first: Sequence[int]) -> Shape:
    """Whole chunks and whole strides, thick beside the halo, and then long in the file's order."""
    output_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in pool.outputs)
    cell_bytes = max(pool.dtype.itemsize, output_bytes / math.prod(pool.shape))
    most = int(BLOCK_BYTES / cell_bytes)
    block = tuple(map(min, chunk, pool.shape))
    windows = dict(zip(pool.axes, pool.windows, strict=True))
    for axis in fastest_first:
        table = windows.get(axis)
        if isinstance(table, Sliding) and table.count > 1 and table.span <= _SMALL_WINDOW:
            unit = math.lcm(block[axis], table.stride)
            thick = max(_CELLS_PER_SHARED_CELL * (table.span - table.stride), unit)
            for length in (unit, ceil_div(thick, unit) * unit):
                block = _stretched(block, axis, min(length, pool.shape[axis]), most)
    return grown(block, pool.shape, fastest_first, most)


def output_grid(
    spec: Spec, block: Shape, wanted: Shape | None, inherited: Shape | None, shards: Shape | None
) -> tuple[Shape, Shape | None, Shape]:
    """A Zarr output's chunk and shard, and a block near the given one that holds whole ones."""
    if wanted and (size := math.prod(wanted) * spec.dtype.itemsize) > _LARGEST_CHUNK_BYTES:
        raise PoolingError(
            f"--chunks {','.join(map(str, wanted))}: a chunk of {spec.dtype} would take "
            f"{size:,} bytes, and must take under 2 GiB"
        )
    if shards and inherited and not wanted:
        wanted = tuple(max(min(pair), 1) for pair in zip(inherited, spec.shape, strict=True))
    if wanted:
        shard = shards and shard_for(spec, wanted, shards)
        return (
            wanted,
            shard,
            tuple(ceil_div(b, n) * n for b, n in zip(block, shard or wanted, strict=True)),
        )
    most = _SMALL_CHUNK_BYTES // spec.dtype.itemsize
    block = grown(block, spec.shape, reversed(range(len(block))), most)
    axes = zip(inherited or block, block, spec.shape, strict=True)
    return tuple(min(c, b) if b % c == 0 or b == size else b for c, b, size in axes), None, block


def shard_for(spec: Spec, chunk: Shape, inherited: Shape) -> Shape:
    """Whole chunks, about as many as the input's shards have."""
    counts = list(map(ceil_div, map(min, inherited, spec.shape), chunk))
    chunk_bytes = math.prod(chunk) * spec.dtype.itemsize
    while max(counts) > 1 and math.prod(counts) * chunk_bytes > _LARGEST_SHARD_BYTES:
        counts[counts.index(max(counts))] = ceil_div(max(counts), 2)
    return tuple(max(count, 1) * n for count, n in zip(counts, chunk, strict=True))


def plain_block(stored: Stored, least: Shape | None = None) -> Shape:
    """Whole chunks, or whole multiples of `least`, long in the file's order."""
    least = tuple(map(min, least or stored.chunks or (1,) * len(stored.shape), stored.shape))
    most = BLOCK_BYTES // stored.dtype.itemsize
    block = grown(least, stored.shape, stored.axes_by_speed, most)
    require_few_enough(stored.shape, block)
    return block


def covering(stored: Stored, least: Shape | None = None) -> list[Box]:
    return [] if 0 in stored.shape else boxes(stored.shape, plain_block(stored, least))


def require_few_enough(shape: Shape, block: Shape) -> None:
    if (count := math.prod(map(ceil_div, shape, block))) > _MOST_BLOCKS:
        raise PoolingError(
            f"an input of shape {shape} needs {count:,} blocks, and one run takes at most "
            f"{_MOST_BLOCKS:,}: pool it in parts"
        )


def boxes(shape: Shape, block: Shape) -> list[Box]:
    axes = zip(shape, block, strict=True)
    return list(product(*([range(n)[i : i + b] for i in range(0, n, b)] for n, b in axes)))


def _stretched(block: Shape, axis: int, length: int, most: int) -> Shape:
    longer = (*block[:axis], length, *block[axis + 1 :])
    return longer if length > block[axis] and math.prod(longer) <= most else block


def grown(block: Shape, shape: Shape, axes: Iterable[int], most: int) -> Shape:
    for axis in axes:
        while (longer := _stretched(block, axis, min(2 * block[axis], shape[axis]), most)) != block:
            block = longer
    return block
