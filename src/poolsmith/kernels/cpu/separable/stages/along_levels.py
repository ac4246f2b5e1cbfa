"""Regular windows along the row that are too long for registers: each tap is a shifted load."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

from poolsmith.core.windows import Sliding
from poolsmith.kernels.codegen.code import State
from poolsmith.kernels.codegen.vector import Int, join
from poolsmith.kernels.cpu.separable.dimensions import Dim
from poolsmith.kernels.cpu.separable.passes import Pass
from poolsmith.kernels.cpu.separable.rows import Partials, RowReader, Tile, regular_columns
from poolsmith.kernels.cpu.separable.sizes import Form
from poolsmith.kernels.cpu.separable.stage import Stage, Traits

RADIX = 4
"""Each level merges this many partial results of the level below."""


@dataclass(frozen=True)
class AlongLevels(Stage):
    levels: int = 0

    @classmethod
    def suiting(
        cls, row: int, dim: Dim, form: Form, traits: Traits, has_rival: bool
    ) -> Self | None:
        """`has_rival` says that the windows could be taken from a pivot."""
        kernel, stride, tuning = form.kernel, form.stride, traits.tuning
        # A dilated scan takes a cell at a time, which levels beat at any length.
        wins = form.dilation > 1 or (stride > 1 and kernel < tuning.longest_strided_levels)
        if (has_rival and not wins) or not 0 < stride <= tuning.longest_levels_stride:
            return None
        if dim.count <= 3 and kernel >= tuning.shortest_fold:
            return None
        levels = 0
        if kernel > 9 and kernel > 2 * stride:
            while kernel // RADIX**levels > tuning.most_top_taps:
                levels += 1
        fits = kernel // RADIX**levels * stride <= tuning.most_taps
        return cls((row,), traits.pixels, levels) if fits else None

    def needs_scratch_source(self, row: Dim) -> bool:
        windows = row.windows
        padded = isinstance(windows, Sliding) and (windows.before > 0 or windows.after > 0)
        return padded or self.levels > 0

    @property
    def source_copies(self) -> int:
        return self.levels

    @property
    def margin(self) -> int:
        return 0

    def prepare_columns(self, tile: Tile) -> None:
        tile.blank_margins()

    def emit(self, step: "Pass[AlongLevels]") -> None:
        _reduce_rows(step)


def _reduce_rows(step: Pass[AlongLevels]) -> None:
    tile, (start, length) = step.tile, step.runs[-1]
    levels = _build_levels(step) if step.stage.levels else []
    taps = _taps(tile.row.form.kernel, step.stage.levels, overlap=tile.reducer.reduction.idempotent)

    pixels, unroll = step.stage.pixels, tile.tuning.most_loads // (len(taps) * tile.row.form.stride)
    for at in step.rows():
        readers, write = [rows.reader(at) for rows in (step.source, *levels)], step.sink.writer(at)
        for output in tile.code.cover(start, length, pixels, unroll):
            reduced = _Windows(tile, pixels, output, readers, taps).reduced()
            write(output * tile.pixel, reduced, regular_columns(tile, output, pixels))


def _taps(kernel: int, levels: int, overlap: bool) -> list[tuple[int, int]]:
    """A window as (level, first tap) pairs; level r holds partial results of RADIX**r taps."""
    if overlap:
        width = RADIX**levels
        return [(levels, min(tap, kernel - width)) for tap in range(0, kernel, width)]
    taps, done = [], 0
    for level in reversed(range(levels + 1)):
        while done + RADIX**level <= kernel:
            taps.append((level, done))
            done += RADIX**level
    return taps


def _build_levels(step: Pass[AlongLevels]) -> list[Partials]:
    """Build each level from the one below, over the tile's rows as if they were one."""
    tile, below = step.tile, step.source
    assert isinstance(below, Partials)
    reducer, form, tiling = tile.reducer, tile.row.form, tile.sizes.tiling
    lanes = tile.code.machine.vector_bits // reducer.kinds[0].bits
    spacing = (tiling.kept - tiling.spare) // step.stage.levels
    length = step.runs[0].length * below.buffer.strides[0]
    levels = []
    for level in range(step.stage.levels):
        buffer = below.buffer._replace(start=tiling.spare + spacing * level)
        taps = range(0, RADIX ** (level + 1), RADIX**level)
        length -= taps[-1] * form.dilation * tile.pixel
        for place in tile.code.loop(0, length, lanes):
            first = below.buffer.start + place
            parts = [tile.load(first + tap * form.dilation * tile.pixel, lanes) for tap in taps]
            keyed = [reducer.at_tap(p, t, form.key_shift) for p, t in zip(parts, taps, strict=True)]
            tile.store(buffer.start + place, reducer.merge_all(keyed))
        below = Partials(tile, buffer, below.corner)
        levels.append(below)
    return levels


class _Windows:
    """One vector of neighbouring windows. No load reaches beyond their last cell."""

    def __init__(
        self,
        tile: Tile,
        pixels: int,
        output: Int,
        readers: Sequence[RowReader],
        taps: Sequence[tuple[int, int]],
    ) -> None:
        self._tile, self._form, self._pixels, self._taps = tile, tile.row.form, pixels, taps
        first = tile.row.start(output) * tile.pixel
        self._read = cache(
            lambda level, cell: readers[level](first + cell * tile.pixel, pixels * tile.pixel)
        )

    def reduced(self) -> State:
        form, pixels, pixel = self._form, self._pixels, self._tile.pixel
        # Reduce at every position, then keep those at which a window starts.
        span = (pixels - 1) * form.stride + 1
        starts = [min(cell, span - pixels) for cell in range(0, span, pixels)]
        chunks = [
            self._merged(
                [self._read(level, cell + tap * form.dilation) for level, tap in self._taps]
            )
            for cell in starts
        ]
        kept: list[int] = []
        for cell in range(0, span, form.stride):
            chunk = cell // pixels
            first = (chunk * pixels + cell - starts[chunk]) * pixel
            kept += range(first, first + pixel)
        return tuple(join(fields).pick(kept) for fields in zip(*chunks, strict=True))

    def _merged(self, parts: Sequence[State]) -> State:
        reducer, taps = self._tile.reducer, (tap for _, tap in self._taps)
        keyed = zip(parts, taps, strict=True)
        return reducer.merge_all([reducer.at_tap(p, t, self._form.key_shift) for p, t in keyed])
