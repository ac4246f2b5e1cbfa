"""Tiles whose partial results stay in cache, their places in scratch, and vectors that fit them.

The tiling depends on the shapes alone, never on the thread count: that keeps sums bit-identical.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

from poolsmith.core.windows import ceil_div
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.machine import Machine
from poolsmith.kernels.cpu.separable.sizes import Extent, Form, ScratchBuffer, Tiling
from poolsmith.kernels.cpu.separable.stage import (
    LEAST_SHARE,
    SLACK,
    Room,
    Stage,
    TileDraft,
    Traits,
    spaced,
)


def halo(extent: Extent[int], outputs: int) -> int:
    """No run of this many outputs spans more positions."""
    return max(ceil_div((outputs - 1) * extent.pace + extent.stop - extent.start, extent.scale), 1)


class Tiler:
    def __init__(
        self,
        extents: Sequence[Extent[int]],
        forms: Sequence[Form],
        stages: Sequence[Stage],
        traits: Traits,
        accumulator_bytes: int,
        interleaved: bool = False,
    ) -> None:
        self._extents, self._stages, self._pixel = extents, stages, traits.pixel
        self._tuning, self._size, self._interleaved = traits.tuning, accumulator_bytes, interleaved
        self._tiles = [extent.count for extent in extents]
        self._spans = [max(extent.size, extent.count) for extent in extents]
        """The cells or outputs of a tile along each dimension, whichever are more."""
        self._draft = TileDraft(traits.tuning, extents, forms, stages, traits.pixel, self._tiles)

    def tiling(self) -> Tiling[int]:
        stages, tuning, row = self._stages, self._tuning, len(self._tiles) - 1
        alone, room = len(stages) == 1, tuning.cached_bytes // self._size
        if alone:  # its ring then shares the cache with no other partial results
            pooled = row in stages[0].dims
            room = min(tuning.tile_cells, tuning.ring_bytes // self._size) if pooled else 2 * room
        ring = stages[-1].ring_rows(self._draft.forms) * self._tiles[row] * self._pixel
        if ring > room:
            self._cut(row, ring / room)
        for number in range(row if ring and alone else row + 1):
            if self._tiles[number] == 1:
                continue
            if (excess := self._excess()) <= 1:
                break
            self._cut(number, excess)
        tasks = math.prod(map(ceil_div, (e.count for e in self._extents), self._tiles))
        finer = math.prod(self._spans) * self._pixel / tuning.least_tile_cells
        if self._tiles[0] > 1 < tasks and (finer := min(finer, tuning.even_tasks / tasks)) > 1:
            self._cut(0, finer)
        buffers, start = [], SLACK
        for lengths in () if alone else self._buffer_shapes():
            strides = [math.prod(lengths[number + 1 :]) for number in range(len(lengths) - 1)]
            buffers.append(ScratchBuffer(start, math.prod(lengths), tuple(strides)))
            start += spaced(buffers[-1].length)
        copies = stages[-1].source_copies
        own = start + (copies * spaced(buffers[-1].length) if copies else 0)
        kept = max([stage.kept(self._draft) for stage in stages])
        counts = [-(-e.count // t) for e, t in zip(self._extents, self._tiles, strict=True)]
        capacity = 0 if alone and not kept else spaced(own + kept)
        return Tiling(tuple(self._tiles), tuple(counts), tuple(buffers), start, own, capacity)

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
        cells = math.prod(self._spans) * self._pixel / self._tuning.tile_cells
        if len(self._stages) == 1:
            return cells
        partials = sum(map(math.prod, self._buffer_shapes())) * (1 + self._stages[-1].source_copies)
        return max(cells, partials / (self._tuning.cached_bytes // self._size))

    def _smallest(self, number: int) -> int:
        """The fewest outputs worth a tile along a dimension; tiles are multiples of it."""
        stages, draft, row = self._stages, self._draft, len(self._tiles) - 1
        if number == 0 and self._interleaved:
            return self._tuning.streams
        if row - stages[-1].vector_dims < number < row:
            return LEAST_SHARE * self._tuning.fold_group
        for stage in stages:
            if number in stage.dims:
                # A later stage's halo is computed for each tile, so it must be a small part of one.
                least = 1 if stage is stages[0] else max(4 * draft.overlap(number), 1)
                return stage.least_outputs(number, draft, least)
        return draft.worthwhile(number, 1)

    def _buffer_shapes(self) -> list[list[int]]:
        shapes, reduced = [], set[int]()
        for stage, following in pairwise(self._stages):
            reduced.update(stage.dims)
            lengths = [
                tile if number in reduced else min(halo(extent, tile), extent.size)
                for number, (extent, tile) in enumerate(
                    zip(self._extents, self._tiles, strict=True)
                )
            ]
            if following.margin is not None:
                lengths[-1] = following.margin + halo(self._extents[-1], self._tiles[-1])
            lengths[-1] *= self._pixel
            if not stage.packs_rows:
                lengths[-1] = ceil_div(lengths[-1], stage.pixels) * stage.pixels
                # Rows of such lengths would crowd into a few sets of the cache.
                lengths[-1] += 32 * (lengths[-1] % 256 == 0)
            shapes.append(lengths)
        return shapes


def fitted(
    stages: Sequence[Stage],
    forms: Sequence[Form],
    row: Extent[int],
    tile: int,
    traits: Traits,
    elements: Sequence[Element],
    machine: Machine,
) -> list[Stage]:
    """Each stage, fitted to the runs in tiles of `tile` outputs along the row."""
    outputs = cells = max(tile // LEAST_SHARE, 1) if tile < row.count else row.count
    if forms[-1].pooled and (len(stages) > 1 or len(forms) - 1 not in stages[0].dims):
        cells = _fewest_cells(row, outputs)
    # A masked vector would spill into the padding beside a row of partial results.
    may_mask = tile >= row.count and stages[-1].margin is None
    result = []
    for stage in stages:
        reads, writes = stage is stages[0], stage is stages[-1]
        dense = (not reads or elements[0].dense) and (not writes or traits.dense_output)
        # Scratch memory needs no masks: its rows are padded.
        masks = (not reads or machine.masks_loads(8 * elements[0].size)) and (
            not writes or machine.masks_stores
        )
        shortest = outputs if len(forms) - 1 in stage.dims else cells * traits.pixel
        mirrored = reads and elements[0].mirror is not None
        room = Room(
            traits, shortest, tile * traits.pixel, dense, may_mask and dense and masks, mirrored
        )
        result.append(stage.fitted(room, forms))
    return result


def _fewest_cells(row: Extent[int], outputs: int) -> int:
    """In the halo of this many outputs. It is shortest at one end of the row or the other."""
    cells = row.size
    if outputs < row.count:
        cells = min(cells, ((outputs - 1) * row.pace + row.stop - row.start) // row.scale)
    for first in (0, row.count - outputs):
        start = max((first * row.pace + row.start) // row.scale, 0)
        stop = min(((first + outputs - 1) * row.pace + row.stop) // row.scale, row.size)
        cells = min(cells, max(stop - start, 0))
    return cells
