"""Short irregular windows along the row, through a table that all of a tile's rows share."""

from collections.abc import Callable
from functools import partial

from poolsmith.kernels.codegen.code import State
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
from poolsmith.kernels.window.across import Pass
from poolsmith.kernels.window.rows import Columns, Reader, Tile, place_of

# The table's columns: a window's first cell (within the tile), its cells, its divisor, and the
# key of that first cell.
_FIRST, _CELLS, _DIVISOR, _BEGIN = range(4)
_PERMUTED = 8  # lanes that one AVX2 instruction can reorder at will
_UNROLL = 4


def _entry(tile: Tile, column: int, offset: Int) -> Int:
    return tile.table + (tile.sizes.tiling.tiles[-1] * column + offset) * 4


def fill_table(tile: Tile) -> None:
    code, row = tile.code, tile.row
    for offset in code.loop(0, row.outputs.length):
        output = row.outputs.start + offset
        window = row.window(output)
        first = window.origin + window.begin * row.form.dilation - row.cells.start
        first = clamp(first, 0, row.cells.length)
        words = [first, window.end - window.begin, row.divisor(output), window.begin]
        for column, word in enumerate(words):
            code.store(_entry(tile, column, offset), code.value(word, I32))


def lookup(step: Pass) -> None:
    tile, (start, length), pixels = step.tile, step.runs[-1], step.stage.pixels
    for at in step.rows():
        read, write = step.source.reader(at), step.sink.writer(at)
        for offset in tile.code.cover(0, length, pixels):
            windows = _Windows(tile, read, offset, pixels)
            columns = Columns(partial(windows.column, _DIVISOR), windows.place)
            write((start + offset) * tile.pixel, windows.reduced(), columns)


class _Windows:
    """One vector of neighbouring windows."""

    def __init__(self, tile: Tile, read: Reader, offset: Int, pixels: int) -> None:
        self._tile, self._read, self._offset, self._pixels = tile, read, offset, pixels

    def column(self, column: int) -> Value:
        tile = self._tile
        words = tile.code.load(_entry(tile, column, self._offset), I32, self._pixels)
        return self._per_channel(words)

    def place(self) -> Value:
        tile, kind = self._tile, self._tile.recipe.arithmetic.index or I64
        outputs = tile.code.vector(range(self._pixels), I64) + tile.row.outputs.start + self._offset
        if tile.row.form.kernel or tile.recipe.arithmetic.counts_taps:
            return self._per_channel(
                tile.code.value(place_of(tile, tile.row, outputs), kind, self._pixels)
            )
        return self.column(_FIRST).cast(kind) + tile.code.value(tile.row.cells.start, kind)

    def reduced(self) -> State:
        tile, reducer, form = self._tile, self._tile.reducer, self._tile.row.form
        cells = self.column(_CELLS)
        begin = self.column(_BEGIN) if reducer.arithmetic.key and form.kernel else 0
        permutes = (
            tile.code.machine.has("avx2")
            and (self._pixels, tile.pixel, form.dilation) == (_PERMUTED, 1, 1)
            and all(kind.bits == 32 for kind in reducer.kinds)
        )
        fetch = self._permuting() if permutes else self._gathering()

        def term(tap: Int) -> State:
            number = tile.code.value(tap, I32)
            partial = reducer.at_tap(fetch(tap), number + begin, form.key_shift)
            return reducer.where(cells > number, partial)

        return reducer.over(0, tile.sizes.row_taps, cells.lanes, term, form.dilation == 1, _UNROLL)

    def _per_channel(self, words: Value) -> Value:
        pixel = self._tile.pixel
        return words.pick([lane // pixel for lane in range(self._pixels * pixel)])

    def _first(self, lane: int) -> Value:
        return self._tile.code.load(_entry(self._tile, _FIRST, self._offset + lane), I32).cast(I64)

    def _gathering(self) -> Callable[[Int], State]:
        tile, (start, length) = self._tile, self._tile.row.cells
        firsts, last = [self._first(lane) for lane in range(self._pixels)], larger(length - 1, 0)

        def fetch(tap: Int) -> State:
            cells = (smaller(first + tap * tile.row.form.dilation, last) for first in firsts)
            pixels = [self._read((start + cell) * tile.pixel, tile.pixel) for cell in cells]
            return tuple(map(join, zip(*pixels, strict=True)))

        return fetch

    def _permuting(self) -> Callable[[Int], State]:
        """Load the vectors that span the windows' first cells, and move each into its lane."""
        tile, extent, first = self._tile, self._tile.row.extent, self._first(0)
        lanes = self.column(_FIRST) - first.cast(I32)
        span = ((_PERMUTED - 1) * extent.pace + extent.scale - 1) // extent.scale + 1
        span = smaller(span, extent.size + 1)

        def permuted(position: Int) -> State:
            fields = []
            for field in self._read(tile.row.cells.start + first + position, _PERMUTED):
                floats = field.bits_as(F32).node
                node = call(
                    field.builder, "llvm.x86.avx2.permps", floats.type, [floats, lanes.node]
                )
                fields.append(Value(field.builder, node, F32, _PERMUTED).bits_as(field.kind))
            return tuple(fields)

        def fetch(tap: Int) -> State:
            def blend(cell: Int, nearer: State) -> State:
                beyond = lanes >= tile.code.value(cell, I32)
                pairs = zip(permuted(tap + cell), nearer, strict=True)
                return tuple(select(beyond, a, b) for a, b in pairs)

            return tile.code.fold(_PERMUTED, span, permuted(tap), blend, _PERMUTED, _UNROLL)

        return fetch
