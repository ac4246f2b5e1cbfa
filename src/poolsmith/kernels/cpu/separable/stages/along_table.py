"""Short irregular windows along the row, through a table that all of a tile's rows share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from poolsmith.kernels.codegen.code import State
from poolsmith.kernels.codegen.machine import Machine
from poolsmith.kernels.codegen.vector import (
    F32,
    I32,
    I64,
    Int,
    Value,
    call,
    clamp,
    join,
    larger,
    select,
    smaller,
)
from poolsmith.kernels.cpu.separable.dimensions import Dim
from poolsmith.kernels.cpu.separable.passes import Pass
from poolsmith.kernels.cpu.separable.rows import Columns, RowReader, Tile, place_of
from poolsmith.kernels.cpu.separable.sizes import Form
from poolsmith.kernels.cpu.separable.stage import Room, Stage, Traits

# The table's columns: a window's first cell (within the tile), its cells, its divisor, and the
# key of that first cell.
_FIRST, _CELLS, _DIVISOR, _BEGIN = _COLUMNS = range(4)
# For each count of 32-bit lanes: the feature and the instruction that reorder them at will.
_PERMUTES = {8: ("avx2", "avx2.permps"), 16: ("avx512bw", "avx512.permvar.sf.512")}
_SPARE = 16  # entries after each column, for the lanes beyond a narrow row


@dataclass(frozen=True)
class AlongTable(Stage):
    @classmethod
    def over(cls, row: int, traits: Traits) -> Self:
        return cls((row,), min(traits.pixels, 16 if traits.pixel == 1 else 8))

    def needs_scratch_source(self, row: Dim) -> bool:
        return True

    def fitted(self, room: Room, forms: Sequence[Form]) -> Self:
        return self.masked_or_narrowed(room)

    def table_bytes(self, outputs: int) -> int:
        return I32.size * len(_COLUMNS) * (outputs + _SPARE)

    def prepare_columns(self, tile: Tile) -> None:
        tile.blank_margins()
        _fill_table(tile)

    def emit(self, step: "Pass[AlongTable]") -> None:
        _reduce_rows(step)


def _entry(tile: Tile, column: int, offset: Int) -> Int:
    return tile.table + ((tile.sizes.tiling.tiles[-1] + _SPARE) * column + offset) * 4


def _fill_table(tile: Tile) -> None:
    code, row = tile.code, tile.row
    # The spare lanes of a narrow row repeat its last window.
    for offset in code.loop(0, larger(row.outputs.length, tile.recipe.stages[-1].pixels)):
        output = row.outputs.start + smaller(offset, row.outputs.length - 1)
        window = row.window(output)
        first = window.origin + window.begin * row.form.dilation - row.cells.start
        first = clamp(first, 0, row.cells.length)
        words = [first, window.end - window.begin, row.divisor(output), window.begin]
        for column, word in enumerate(words):
            code.store(_entry(tile, column, offset), code.value(word, I32))


def _reduce_rows(step: Pass[AlongTable]) -> None:
    tile, (start, length), pixels = step.tile, step.runs[-1], step.stage.pixels
    for offset, count in step.cover(0, length, pixels):
        windows = _Windows(tile, offset, pixels)
        for at in step.rows():
            reduced = windows.reduced(step.source.reader(at))
            lanes = None if count is None else count * tile.pixel
            step.sink.writer(at)((start + offset) * tile.pixel, reduced, windows.columns, lanes)


def _can_permute(machine: Machine, pixels: int) -> bool:
    return pixels in _PERMUTES and machine.has(_PERMUTES[pixels][0])


class _Windows:
    """One vector of neighbouring windows, whose part of the table stays in registers."""

    def __init__(self, tile: Tile, offset: Int, pixels: int) -> None:
        self._tile, self._offset, self._pixels = tile, offset, pixels
        form, reducer = tile.row.form, tile.reducer
        self._cells = self._column(_CELLS)
        self._begin = self._column(_BEGIN) if reducer.arithmetic.key and form.kernel else 0
        divisor, place = self._column(_DIVISOR), self._place() if reducer.arithmetic.key else 0
        self.columns = Columns(lambda: divisor, lambda: tile.code.value(place, tile.index_kind))
        permutes = (
            _can_permute(tile.code.machine, pixels)
            and tile.pixel == form.dilation == 1
            and all(kind.bits == 32 for kind in reducer.kinds)
        )
        self._fetch = self._permuting() if permutes else self._gathering()

    def reduced(self, read: RowReader) -> State:
        tile, reducer, form = self._tile, self._tile.reducer, self._tile.row.form

        def term(tap: Int) -> State:
            number = tile.code.value(tap, I32)
            partial = reducer.at_tap(self._fetch(read, tap), number + self._begin, form.key_shift)
            return reducer.where(self._cells > number, partial)

        lanes = self._cells.lanes
        return reducer.over(
            0, tile.sizes.row_taps, lanes, term, form.dilation == 1, tile.tuning.chains
        )

    def _column(self, column: int) -> Value:
        tile = self._tile
        words = tile.code.load(_entry(tile, column, self._offset), I32, self._pixels)
        return self._per_channel(words)

    def _place(self) -> Value:
        tile, kind = self._tile, self._tile.index_kind
        outputs = tile.code.vector(range(self._pixels), I64) + tile.row.outputs.start + self._offset
        if tile.row.form.kernel or tile.recipe.arithmetic.counts_taps:
            return self._per_channel(
                tile.code.value(place_of(tile, tile.row, outputs), kind, self._pixels)
            )
        return self._column(_FIRST).cast(kind) + tile.code.value(tile.row.cells.start, kind)

    def _per_channel(self, words: Value) -> Value:
        pixel = self._tile.pixel
        return words.pick([lane // pixel for lane in range(self._pixels * pixel)])

    def _first(self, lane: int) -> Value:
        return self._tile.code.load(_entry(self._tile, _FIRST, self._offset + lane), I32).cast(I64)

    def _gathering(self) -> Callable[[RowReader, Int], State]:
        tile, (start, length) = self._tile, self._tile.row.cells
        firsts, last = [self._first(lane) for lane in range(self._pixels)], larger(length - 1, 0)

        def fetch(read: RowReader, tap: Int) -> State:
            cells = (smaller(first + tap * tile.row.form.dilation, last) for first in firsts)
            pixels = [read((start + cell) * tile.pixel, tile.pixel) for cell in cells]
            return tuple(map(join, zip(*pixels, strict=True)))

        return fetch

    def _permuting(self) -> Callable[[RowReader, Int], State]:
        """Load the vectors that span the windows' first cells, and move each into its lane."""
        tile, extent, pixels = self._tile, self._tile.row.extent, self._pixels
        first = self._first(0)
        lanes = self._column(_FIRST) - first.cast(I32)
        span = ((pixels - 1) * extent.pace + extent.scale - 1) // extent.scale + 1
        span = smaller(span, extent.size + 1)

        def permuted(read: RowReader, position: Int) -> State:
            fields = []
            for field in read(tile.row.cells.start + first + position, pixels):
                floats, name = field.bits_as(F32).node, f"llvm.x86.{_PERMUTES[pixels][1]}"
                node = call(field.builder, name, floats.type, [floats, lanes.node])
                fields.append(Value(field.builder, node, F32, pixels).bits_as(field.kind))
            return tuple(fields)

        def fetch(read: RowReader, tap: Int) -> State:
            def blend(cell: Int, nearer: State) -> State:
                beyond = lanes >= tile.code.value(cell, I32)
                pairs = zip(permuted(read, tap + cell), nearer, strict=True)
                return tuple(select(beyond, a, b) for a, b in pairs)

            return tile.code.fold(
                pixels, span, permuted(read, tap), blend, pixels, tile.tuning.chains
            )

        return fetch
