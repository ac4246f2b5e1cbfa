"""Tiles whose partial results stay in cache, and where those lie in scratch memory.

The tiling depends on the shapes alone, never on the thread count: that keeps sums bit-identical.
"""

import math
from collections.abc import Sequence
from typing import Any

from poolsmith.core.windows import ceil_div
from poolsmith.kernels.codegen.machine import Caches
from poolsmith.kernels.codegen.vector import select
from poolsmith.kernels.cpu.separable.recipe import (
    LARGEST_FOLD_GROUP,
    Extent,
    Form,
    ScratchBuffer,
    Stage,
    Tiling,
)

CACHED_BYTES = 16 << 10
"""The most partial results of one tile. They share the level-1 cache with its input and output."""
TILE_CELLS = 1 << 15
"""Input of one tile, where scratch does not limit it: small enough to share among threads."""
SHORTEST_ROW = 4096
"""Rows are not cut into pieces of fewer elements, which would not stream well."""
STREAMS = 4
"""Planes that are read together from main memory."""
SLACK = 256
"""Accumulators after each buffer, for vectors that run over its end."""
LEAST_SHARE = 8
"""Where a row is cut, even its last tile has one in this many of a whole tile's outputs."""
SMALL_GROUP = 13
"""Windows whose suffixes fit in registers."""
WIDEST = 4
"""Vectors that one step of a kernel may handle together."""
WIDEST_COLUMN = 8
"""The same for blocks, whose rows may share a set of the cache and so evict each other."""


def halo(extent: Extent[int], outputs: int) -> int:
    """No run of this many outputs spans more positions."""
    return max(ceil_div((outputs - 1) * extent.pace + extent.stop - extent.start, extent.scale), 1)


def windows_in_group(kernel: Any, pace: Any, stage: Stage) -> Any:
    """How many windows share a pivot, from numbers or run-time values. No suffix is empty."""
    if stage.method == "blocks":
        return (kernel - 1) // pace + 1
    most = (kernel - 2) // pace + 1
    return select(most < stage.pixels, most, most // stage.pixels * stage.pixels)


def widest_cover(length: int, lanes: int, most: int) -> int:
    """The best multiple of `lanes` to cover a row with. The last step repeats some work."""
    widths = range(lanes, max(most, lanes) + 1, lanes)
    return min(widths, key=lambda width: ceil_div(length, width) * (2 * width + lanes))


class WindowTiler:
    def __init__(
        self,
        extents: Sequence[Extent[int]],
        forms: Sequence[Form],
        stages: Sequence[Stage],
        pixel: int,
        accumulator_bytes: int,
        caches: Caches,
        interleaved: bool = False,
    ) -> None:
        self._extents, self._forms, self._stages, self._pixel = extents, forms, stages, pixel
        self._cached = min(CACHED_BYTES, caches.first // 4) // accumulator_bytes
        last = stages[-1]
        self._grouped = len(extents) - 2 if last.grouped else None
        self._interleaved = interleaved
        self._tiles = [extent.count for extent in extents]
        self._spans = [max(extent.size, extent.count) for extent in extents]
        """The cells or outputs of a tile along each dimension, whichever are more."""
        self._moving = last.dims if last.method in ("sweep", "slide") else ()
        """The last stage's dimensions, up to the one along which it sweeps or slides."""
        self._ring_rows = 0
        """The rows that a slide keeps from step to step."""
        self._ring_room = self._cached
        if last.method == "slide":
            self._moving = last.dims[:-1] if forms[-1].pooled else last.dims
            form = forms[self._moving[-1]]
            self._ring_rows = (form.kernel - form.stride) * last.band
            if forms[-1].pooled and len(stages) == 1:
                # Rows in pieces stream badly, which costs more than a ring in the level-2 cache.
                self._ring_room = min(TILE_CELLS, caches.second // 4 // accumulator_bytes)

    def tiling(self) -> Tiling[int]:
        row = len(self._tiles) - 1
        if (ring := self._ring_rows * self._tiles[row] * self._pixel) > self._ring_room:
            self._cut(row, ring / self._ring_room)
        for number in range(row if ring and len(self._stages) == 1 else row + 1):
            if self._tiles[number] == 1:
                continue
            if (excess := self._excess()) <= 1:
                break
            self._cut(number, excess)
        buffers, start = [], SLACK
        for lengths in self._buffer_shapes() if len(self._stages) > 1 else ():
            strides = [math.prod(lengths[number + 1 :]) for number in range(len(lengths) - 1)]
            buffers.append(ScratchBuffer(start, math.prod(lengths), tuple(strides)))
            start += _spaced(buffers[-1].length)
        levels = self._stages[-1].levels
        own = start + (levels * _spaced(buffers[-1].length) if levels else 0)
        kept = max(map(self._kept, self._stages))
        counts = [-(-e.count // t) for e, t in zip(self._extents, self._tiles, strict=True)]
        capacity = _spaced(own + kept)
        return Tiling(tuple(self._tiles), tuple(counts), tuple(buffers), start, own, capacity)

    def _kept(self, stage: Stage) -> int:
        """The accumulators that a stage keeps for its own later steps."""
        if stage.method == "slide":
            return self._ring_rows * (self._tiles[-1] * self._pixel + stage.pixels)
        if stage.method == "blocks":
            windows = min(self._group(stage), max(self._tiles[stage.dims[0]], SMALL_GROUP))
            return windows * stage.pixels * WIDEST_COLUMN
        if stage.method == "scan":
            row, dilation = self._extents[-1], self._forms[-1].dilation
            cells = min(row.stop - row.start, row.size) // dilation + 1 + stage.pixels
            return 2 * _spaced(cells * self._pixel)
        return 0

    def _group(self, stage: Stage) -> int:
        """The windows of blocks or a scan that share a pivot."""
        extent, dilation = self._extents[stage.dims[0]], self._forms[stage.dims[0]].dilation
        kernel = ceil_div(extent.stop - extent.start, dilation)
        return int(windows_in_group(kernel, extent.pace * stage.period // dilation, stage))

    def _cut(self, number: int, times: float) -> None:
        count, unit = self._tiles[number], self._smallest(number)
        tile = max(int(count / times) // unit, 1) * unit
        tile = self._tiles[number] = min(
            count, ceil_div(count, ceil_div(count, tile) * unit) * unit
        )
        extent = self._extents[number]
        self._spans[number] = max(min(halo(extent, tile), extent.size), tile)

    def _excess(self) -> float:
        """How many times too large the tile is."""
        cells = math.prod(self._spans) * self._pixel
        if len(self._stages) == 1:
            return cells / TILE_CELLS
        partials = sum(map(math.prod, self._buffer_shapes())) * (1 + self._stages[-1].levels)
        return max(cells / TILE_CELLS, partials / self._cached)

    def _smallest(self, number: int) -> int:
        """The fewest outputs worth a tile along a dimension; tiles are multiples of it."""
        if number == 0 and self._interleaved:
            return STREAMS
        extent, form = self._extents[number], self._forms[number]
        stage = self._stages[0]
        for later in self._stages[1:]:
            stage = later if number in later.dims else stage
        # A later stage's halo is computed once for each tile, so it must be a small part of one.
        overlap = max((extent.stop - extent.start - 1) // extent.pace, 0)
        smallest = 1 if stage is self._stages[0] else max(4 * overlap, 1)
        if stage.method == "blocks" and number in stage.dims:
            block = self._group(stage) * stage.period
            return block * ceil_div(smallest, 2 * block)
        if stage.method == "scan" and number in stage.dims:
            block = self._group(stage) * stage.period
            return block * ceil_div(max(smallest, SHORTEST_ROW), block)
        if number in self._moving[-2:-1]:
            return ceil_div(smallest, stage.band) * stage.band
        if stage.method == "sweep" and number == stage.dims[-1] == len(self._tiles) - 1:
            # It reaches back beyond its tile, which must not take it across the start of the row.
            smallest = max(16 * overlap, 2 * (extent.stop - extent.start))
        elif stage.method == "slide" and number == self._moving[-1]:
            if len(self._stages) == 1:
                smallest = max(16 * overlap, TILE_CELLS // self._tiles[-1], 1)
        elif stage.method == "slide" and number in stage.dims[-1:]:
            smallest = max(smallest, LEAST_SHARE * stage.pixels)
        if number < len(self._tiles) - 1:
            return LEAST_SHARE * LARGEST_FOLD_GROUP if number == self._grouped else smallest
        if stage.method == "fold":
            return max(smallest, SHORTEST_ROW * extent.scale // extent.pace)
        widest = max(
            s.pixels * (1 if s.method in ("sweep", "slide") else WIDEST) for s in self._stages
        )
        # A ring holds several rows, and each further stage multiplies those of the one before.
        share = self._pixel * (4 if self._ring_rows or len(self._stages) > 2 else 1)
        if not form.pooled and (len(self._stages) > 1 or self._ring_rows):
            share = 16  # channels multiply the partial results of every pooled dimension
        return ceil_div(max(smallest, SHORTEST_ROW // share, 2 * widest), widest) * widest

    def _buffer_shapes(self) -> list[list[int]]:
        shapes, reduced = [], set[int]()
        for stage, following in zip(self._stages, self._stages[1:], strict=False):
            reduced.update(stage.dims)
            lengths = [
                tile if number in reduced else min(halo(extent, tile), extent.size)
                for number, (extent, tile) in enumerate(
                    zip(self._extents, self._tiles, strict=True)
                )
            ]
            if following.reads_margins:
                lengths[-1] = following.lead + halo(self._extents[-1], self._tiles[-1])
            lengths[-1] *= self._pixel
            if not stage.flat:
                lengths[-1] = ceil_div(lengths[-1], stage.pixels) * stage.pixels
                # Rows of such lengths would crowd into a few sets of the cache.
                lengths[-1] += 32 * (lengths[-1] % 256 == 0)
            shapes.append(lengths)
        return shapes


def _spaced(length: int) -> int:
    return ceil_div(length, SLACK) * SLACK + SLACK
