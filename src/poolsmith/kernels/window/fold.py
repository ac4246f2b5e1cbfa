"""Long windows along the row: each is loaded as vectors, which are folded to one pixel."""

from collections.abc import Callable, Sequence
from functools import partial

from poolsmith.kernels.codegen.code import State
from poolsmith.kernels.codegen.vector import I32, Condition, Int
from poolsmith.kernels.window.across import Pass
from poolsmith.kernels.window.geometry import Window
from poolsmith.kernels.window.rows import Columns, Reader, Tile, Writer, place_of
from poolsmith.kernels.window.tiling import WIDEST

_UNROLL = 8


def fold(step: Pass) -> None:
    tile, (start, length) = step.tile, step.runs[-1]
    code, row, index = tile.code, tile.row, tile.index_kind

    def each_window(write: Writer, read: Reader, rows: int) -> None:
        for offset in code.loop(0, length, unroll=_UNROLL if rows == 1 else 1):
            output = start + offset
            folded = _Folding(tile, read, row.window(output), rows == 1).folded(step.stage.pixels)
            place = partial(lambda o: code.value(place_of(tile, row, o), index), output)
            write(output * tile.pixel, folded, Columns(partial(row.divisor, output), place))

    for at in step.rows():
        step.with_rows(at, partial(each_window, step.sink.writer(at)))


class _Folding:
    def __init__(self, tile: Tile, read: Reader, window: Window, cheap_loads: bool) -> None:
        self._tile, self._read, self._window = tile, read, window
        self._unroll = _UNROLL if cheap_loads else 1
        self._reducer = tile.reducer

    def folded(self, pixels: int) -> State:
        begin, end = self._window.begin, self._window.end
        if pixels == 1:
            return self._run(begin, end - begin, 1)
        return self._tile.code.branch(
            end - begin >= pixels,
            lambda: self._halved(self._vectors(pixels), 1),
            lambda: self._run(begin, end - begin, 1, short=True),
            likely=True,
        )

    def _vectors(self, pixels: int) -> State:
        """The window as one vector: several chains for its bulk, and a last load that overlaps."""
        code, reducer, pixel = self._tile.code, self._reducer, self._tile.pixel
        begin, end = self._window.begin, self._window.end
        wide = pixels * WIDEST
        bulk = (end - begin) // (2 * wide) * 2
        partial = code.branch(
            bulk > 0,
            lambda: self._halved(self._run(begin, bulk, wide), pixels),
            lambda: reducer.identity(pixels * pixel),
        )
        done = begin + bulk * wide
        count = (end - done) // pixels
        partial = self._with(partial, count > 0, lambda: self._run(done, count, pixels, short=True))
        left = end - done - count * pixels

        def last() -> State:
            cells = self._load(end - pixels, pixels)
            if reducer.is_max:
                return cells
            fresh = code.vector(self._numbers(pixels), I32) >= code.value(pixels - left, I32)
            return reducer.where(fresh, cells)

        return self._with(partial, left > 0, last)

    def _with(self, partial: State, condition: Condition, more: Callable[[], State]) -> State:
        merge = self._reducer.merge
        return self._tile.code.branch(condition, lambda: merge(partial, more()), lambda: partial)

    def _run(self, first: Int, count: Int, pixels: int, short: bool = False) -> State:
        def term(number: Int) -> State:
            return self._load(first + number * pixels, pixels)

        lanes = pixels * self._tile.pixel
        return self._reducer.over(0, count, lanes, term, short, self._unroll)

    def _load(self, tap: Int, pixels: int) -> State:
        tile, key = self._tile, self._tile.recipe.arithmetic.key
        form = tile.row.form
        position = (self._window.origin + tap * form.dilation) * tile.pixel
        cells = self._read(position, pixels * tile.pixel)
        if key is None:
            return cells
        taps = tile.code.vector(self._numbers(pixels), key) + tile.code.value(tap, key)
        return self._reducer.at_tap(cells, taps, form.key_shift)

    def _numbers(self, pixels: int) -> Sequence[int]:
        return [lane // self._tile.pixel for lane in range(pixels * self._tile.pixel)]

    def _halved(self, partial: State, pixels: int) -> State:
        while (lanes := partial[0].lanes) > pixels * self._tile.pixel:
            halves = range(lanes // 2), range(lanes // 2, lanes)
            low, high = (tuple(field.pick(half) for field in partial) for half in halves)
            partial = self._reducer.merge(low, high)
        return partial
