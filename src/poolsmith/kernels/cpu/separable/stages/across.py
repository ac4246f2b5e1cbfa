"""Stages that combine whole rows, lane by lane."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from poolsmith.core.windows import ceil_div
from poolsmith.kernels.codegen.code import State
from poolsmith.kernels.codegen.vector import Int, Value, every
from poolsmith.kernels.cpu.separable.geometry import Run
from poolsmith.kernels.cpu.separable.recipe import Stage
from poolsmith.kernels.cpu.separable.rows import Readable, RowReader, RowWriter, Tile, Writable
from poolsmith.kernels.cpu.separable.tiling import LEAST_SHARE, WIDEST, widest_cover

_MOST_TAPS = 32  # written out in one loop body
_MOST_LOADS = 48  # written out for one row
SHORT_SUM = 256
"""Terms that a float sum may add in a row."""
_UNBLOCKED_SUM = 64  # terms that `Reducer.over` adds in one run
_SPARE_REGISTERS = 4
_FEW_ROWS = 8
_FEW_TAPS = 3


@dataclass
class Pass:
    """One stage at work on one tile."""

    tile: Tile
    stage: Stage
    runs: list[Run]
    """For each dimension, the positions that it writes."""
    source: Readable
    sink: Writable

    @property
    def outer(self) -> list[int]:
        """The dimensions that it reduces, but for the row."""
        return [number for number in self.stage.dims if number < len(self.runs) - 1]

    def rows(
        self, leaps: Mapping[int, int | None] = {}, at: tuple[Int, ...] = ()
    ) -> Iterator[tuple[Int, ...]]:
        """Loops over the rows to write. A dimension with a leap of None stays at its start."""
        if len(at) == len(self.runs) - 1:
            if self.tile.interleaved:
                yield from (
                    (at[0] + n, *at[1:]) for n in self.tile.code.loop(0, self.runs[0].length)
                )
            else:
                yield at
            return
        if not at and self.tile.interleaved:
            leaps = {**leaps, 0: None}
        (start, length), leap = self.runs[len(at)], leaps.get(len(at), 1)
        # A few irregular windows are written out, which turns their bounds into numbers.
        form = self.tile.axes[len(at)].form
        unroll = (
            _FEW_ROWS if form.pooled and not form.kernel and len(at) == len(self.runs) - 2 else 1
        )
        for offset in self.tile.code.loop(0, length, leap, unroll) if leap else (0,):
            yield from self.rows(leaps, (*at, start + offset))

    def cover(
        self, start: Int, length: Int, lanes: int, unroll: int = 1
    ) -> Iterator[tuple[Int, "Int | None"]]:
        """Where the vectors along a run start, and for a narrow stage where its only one ends."""
        if self.stage.narrow:
            yield start, length
            return
        for position in self.tile.code.cover(start, length, lanes, unroll):
            yield position, None

    def with_rows(self, at: Sequence[Int], use: Callable[[RowReader, int], None]) -> None:
        """Call `use` with a reader of the merged rows of the window at `at`.

        Its second argument is the number of rows if they are written out, and else 0. It is
        called once for windows without padding, and once more for all others.
        """
        axes = [self.tile.axes[number] for number in self.outer]
        taps = math.prod(axis.form.kernel for axis in axes)
        inside = 0 < taps <= _MOST_TAPS and every(
            *(axis.is_inside(at[number]) for number, axis in zip(self.outer, axes, strict=True))
        )
        self.tile.code.branch(
            inside,
            lambda: use(self._inner_reader(at), taps),
            lambda: use(self._clipped_reader(at), 0),
            likely=True,
        )

    def widened(self, length: Int, vectors: int = WIDEST) -> int:
        """Lanes for a loop that gains from independent chains, where the row is known to allow."""
        lanes, cut = self.stage.pixels, self.tile.sizes.tiling.tiles[-1]
        if isinstance(length, Value) and isinstance(cut, int) and not self.tile.row.form.pooled:
            length = cut // LEAST_SHARE
        dense = all(element.dense for element in self.tile.recipe.elements)
        if isinstance(length, int) and dense and len(self.tile.reducer.kinds) == 1 and lanes > 1:
            native = self.tile.code.machine.vector_bits // self.tile.reducer.kinds[0].bits
            return widest_cover(length, lanes, min(length, native * vectors))
        return self.stage.wide or lanes

    def _inner_reader(self, at: Sequence[Int]) -> RowReader:
        tile, readers = self.tile, []
        axes = [tile.axes[number] for number in self.outer]
        starts = [axis.start(at[number]) for number, axis in zip(self.outer, axes, strict=True)]
        for taps in itertools.product(*(range(axis.form.kernel) for axis in axes)):
            row, key, leads = list(at), 0, True
            for number, axis, start, tap in zip(self.outer, axes, starts, taps, strict=True):
                row[number] = start + tap * axis.form.dilation
                key += tap << axis.form.key_shift
                leads &= tap >= axis.form.kernel - axis.form.stride
            readers.append((self.source.reader(row, leads), key))
        reducer = tile.reducer
        return lambda position, lanes, count=None: reducer.merge_all(
            [reducer.at_tap(read(position, lanes, count), key, 0) for read, key in readers]
        )

    def _clipped_reader(self, at: Sequence[Int]) -> RowReader:
        tile, reducer = self.tile, self.tile.reducer
        windows = [(number, tile.axes[number].window(at[number])) for number in self.outer]

        def merged(
            row: Sequence[Int], depth: int, load: Callable[[RowReader], State], lanes: int
        ) -> State:
            if depth == len(windows):
                return load(self.source.reader(row))
            number, window = windows[depth]
            form = tile.axes[number].form

            def term(tap: Int) -> State:
                moved = [*row[:number], window.origin + tap * form.dilation, *row[number + 1 :]]
                return reducer.at_tap(merged(moved, depth + 1, load, lanes), tap, form.key_shift)

            short = 0 < form.kernel <= SHORT_SUM
            return reducer.over(window.begin, window.end, lanes, term, short, _FEW_TAPS)

        return lambda position, lanes, count=None: merged(
            at, 0, lambda read: read(position, lanes, count), lanes
        )


def across(step: Pass) -> None:
    start, length = (bound * step.tile.pixel for bound in step.runs[-1])
    leaps: dict[int, int | None] = {}
    if step.stage.flat:
        start, length = 0, step.runs[-2].length * step.tile.row.extent.size * step.tile.pixel
        leaps[len(step.runs) - 2] = None
    elif _fits_registers(step, length):
        _whole_rows(step, list(step.tile.code.cover(start, length, step.stage.pixels, unroll=99)))
        return
    for at in step.rows(leaps):
        write = step.sink.writer(at)

        def combine(read: RowReader, taps: int, write: RowWriter = write) -> None:
            lanes = step.stage.pixels if taps else step.widened(length)
            for position, count in step.cover(start, length, lanes, _MOST_LOADS // (taps or 99)):
                write(position, read(position, lanes, count), None, count)

        step.with_rows(at, combine)


def _fits_registers(step: Pass, length: Int) -> bool:
    """Whether a row is known to be a few vectors, under short windows that are read in a loop."""
    tile, lanes = step.tile, step.stage.pixels
    if not isinstance(length, int) or step.stage.narrow or len(step.outer) != 1:
        return False
    axis, machine = tile.axes[step.outer[0]], tile.code.machine
    taps = (axis.extent.stop - axis.extent.start) // axis.extent.scale + 1
    vectors = ceil_div(length, lanes) * len(tile.reducer.kinds)
    plain = not axis.form.kernel and tile.recipe.arithmetic.key is None
    return (
        plain
        and (taps <= _UNBLOCKED_SUM) is True
        and vectors <= machine.registers - _SPARE_REGISTERS
    )


def _whole_rows(step: Pass, starts: Sequence[Int]) -> None:
    """One pass down each window, in memory order."""
    tile, lanes, (number,) = step.tile, step.stage.pixels, step.outer
    axis, blank = tile.axes[number], tile.reducer.identity(lanes)

    def with_row(at: Sequence[Int], origin: Int, tap: Int, so_far: State) -> State:
        read = step.source.reader(
            [*at[:number], origin + tap * axis.form.dilation, *at[number + 1 :]]
        )
        return tile.reducer.merge(so_far, sum((read(start, lanes) for start in starts), ()))

    for at in step.rows():
        window, write = axis.window(at[number]), step.sink.writer(at)
        add = partial(with_row, at, window.origin)
        row = tile.code.fold(window.begin, window.end, blank * len(starts), add)
        for first, start in zip(range(0, len(row), len(blank)), starts, strict=True):
            write(start, row[first : first + len(blank)])
