"""One stage at work on one tile: the loops over its rows, and readers of their windows."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from poolsmith.kernels.codegen.code import State
from poolsmith.kernels.codegen.reducer import SUM_BLOCK
from poolsmith.kernels.codegen.vector import Int, Value, every
from poolsmith.kernels.cpu.separable.geometry import Run
from poolsmith.kernels.cpu.separable.rows import Readable, RowReader, Tile, Writable
from poolsmith.kernels.cpu.separable.stage import LEAST_SHARE, Stage, widest_cover

SHORT_SUM = 256
"""Terms that a float sum may add in a row."""

_Stage = TypeVar("_Stage", bound=Stage, covariant=True)


@dataclass(frozen=True)
class Pass(Generic[_Stage]):
    tile: Tile
    stage: _Stage
    runs: list[Run]
    """For each dimension, the positions that it writes."""
    source: Readable
    sink: Writable

    @property
    def outer(self) -> list[int]:
        """The dimensions that it reduces, but for the row."""
        return [number for number in self.stage.dims if number < len(self.runs) - 1]

    def rows(
        self, steps: Mapping[int, int | None] = {}, at: tuple[Int, ...] = (), unroll: int = 1
    ) -> Iterator[tuple[Int, ...]]:
        """Loops over the rows to write. A dimension with a step of None stays at its start."""
        if len(at) == len(self.runs) - 1:
            if self.tile.interleaved:
                yield from (
                    (at[0] + n, *at[1:]) for n in self.tile.code.loop(0, self.runs[0].length)
                )
            else:
                yield at
            return
        if not at and self.tile.interleaved:
            steps = {**steps, 0: None}
        (start, length), pace = self.runs[len(at)], steps.get(len(at), 1)
        form, most = self.tile.axes[len(at)].form, 1
        if form.pooled and len(at) == len(self.runs) - 2:
            # A few irregular windows are written out, which turns their bounds into numbers.
            most = unroll if form.kernel else self.tile.tuning.few_windows
        for offset in self.tile.code.loop(0, length, pace, most) if pace else (0,):
            yield from self.rows(steps, (*at, start + offset), unroll)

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
        inside = 0 < taps <= self.tile.tuning.most_taps and every(
            *(axis.is_inside(at[number]) for number, axis in zip(self.outer, axes, strict=True))
        )
        self.tile.code.branch(
            inside,
            lambda: use(self._inner_reader(at), taps),
            lambda: use(self._clipped_reader(at), 0),
            likely=True,
        )

    def widened(self, length: Int, vectors: int = 0) -> int:
        """Lanes for a loop that gains from independent chains, where the row is known to allow."""
        lanes, cut = self.stage.pixels, self.tile.sizes.tiling.tiles[-1]
        if isinstance(length, Value) and isinstance(cut, int) and not self.tile.row.form.pooled:
            length = cut // LEAST_SHARE
        kinds = self.tile.reducer.kinds
        dense = all(element.dense for element in self.tile.recipe.elements)
        keyed = self.tile.recipe.arithmetic.key is not None and not vectors
        if isinstance(length, int) and dense and lanes > 1 and (keyed or len(kinds) == 1):
            most = self.tile.code.machine.vector_bits // kinds[0].bits
            most *= vectors or self.tile.tuning.chains
            whole = keyed and lanes < length <= most  # a second pass would wait for its own chain
            return length if whole else widest_cover(length, lanes, min(length, most))
        return self.stage.wide or lanes

    def _leaps_gain_by_prefetch(self) -> bool:
        """If a window lies within the distance of one, or its plane comes from main memory."""
        if not (self.outer and self.tile.ahead):
            return True
        extent = self.tile.axes[self.outer[0]].extent
        reach = (extent.stop - extent.start) // extent.scale * extent.strides[0]
        plane, cache = extent.size * extent.strides[0], self.tile.code.machine.caches.last
        assert isinstance(reach, int)  # only a specialised kernel prefetches
        assert isinstance(plane, int)
        return abs(reach) <= abs(self.tile.ahead) or abs(plane) > cache // 2

    def _inner_reader(self, at: Sequence[Int]) -> RowReader:
        tile, readers = self.tile, []
        axes = [tile.axes[number] for number in self.outer]
        starts = [axis.start(at[number]) for number, axis in zip(self.outer, axes, strict=True)]
        for taps in itertools.product(*(range(axis.form.kernel) for axis in axes)):
            row, key, prefetches = list(at), 0, True
            for number, axis, start, tap in zip(self.outer, axes, starts, taps, strict=True):
                row[number] = start + tap * axis.form.dilation
                key += tap << axis.form.key_shift
                prefetches &= tap >= axis.form.kernel - axis.form.stride
            readers.append((self.source.reader(row, prefetches), key))
        reducer = tile.reducer
        return lambda position, lanes, count=None: reducer.merge_all(
            [reducer.at_tap(read(position, lanes, count), key, 0) for read, key in readers]
        )

    def _clipped_reader(self, at: Sequence[Int]) -> RowReader:
        merge = self.merger(at)
        return lambda position, lanes, count=None: merge([position], lanes, count)

    def merger(
        self, at: Sequence[Int], whole_rows: bool = False
    ) -> Callable[[Sequence[Int], int, "Int | None"], State]:
        """Merges the vectors at several positions, in one pass down the window at `at`."""
        tile, reducer = self.tile, self.tile.reducer
        windows = [(number, tile.axes[number].window(at[number])) for number in self.outer]
        # A pass that leaps about in a large window would ask for lines that it reads much later.
        prefetches = (whole_rows and len(windows) == 1) or self._leaps_gain_by_prefetch()

        def merged(
            row: Sequence[Int], depth: int, places: Sequence[Int], lanes: int, count: "Int | None"
        ) -> State:
            if depth == len(windows):
                read = self.source.reader(row, prefetches)
                return sum((read(place, lanes, count) for place in places), ())
            number, window = windows[depth]
            form, extent = tile.axes[number].form, tile.axes[number].extent

            def term(tap: Int) -> State:
                moved = [*row[:number], window.origin + tap * form.dilation, *row[number + 1 :]]
                state = merged(moved, depth + 1, places, lanes, count)
                return reducer.at_tap(state, tap, form.key_shift)

            short = 0 < form.kernel <= SHORT_SUM
            if all(isinstance(n, int) for n in (extent.start, extent.stop, extent.scale)):
                short |= ((extent.stop - extent.start) // extent.scale < SUM_BLOCK) is True
            unroll = max(tile.tuning.few_taps // len(places), 1)
            return reducer.over(window.begin, window.end, lanes, term, short, unroll, len(places))

        return partial(merged, at, 0)
