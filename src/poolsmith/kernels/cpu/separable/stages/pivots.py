"""Long windows that overlap, at a cost for each cell that does not grow with them (van Herk).

Neighbouring windows all reach one position, their *pivot*. Each is then a suffix of the cells
before the pivot and a prefix of those after it, so nothing is ever subtracted from a sum.

    cells     0 1 2 3 | 4 5 6
    window 0  s s s s |
    window 1    s s s | p
    window 2      s s | p p
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from poolsmith.core.windows import ceil_div
from poolsmith.kernels.codegen.code import State
from poolsmith.kernels.codegen.reducer import Reducer
from poolsmith.kernels.codegen.vector import F32, F64, Int, Predicate, clamp, every, larger, smaller
from poolsmith.kernels.cpu.separable.geometry import TileAxis
from poolsmith.kernels.cpu.separable.passes import SHORT_SUM, Pass
from poolsmith.kernels.cpu.separable.stage import (
    Stage,
    TileDraft,
)


@dataclass(frozen=True)
class Pivoted(Stage):
    period: int = 1
    """Every so many windows share their cells."""

    def windows_in_group(self, kernel: Any, pace: Any) -> Any:
        """How many windows share a pivot, from numbers or run-time values. No suffix is empty."""
        raise NotImplementedError

    def planned_group(self, draft: TileDraft) -> int:
        extent, dilation = draft.extents[self.dims[0]], draft.forms[self.dims[0]].dilation
        kernel = ceil_div(extent.stop - extent.start, dilation)
        return int(self.windows_in_group(kernel, extent.pace * self.period // dilation))

    def group_size(self, axis: TileAxis) -> Int:
        size: Int = self.windows_in_group(*_taps_and_pace(axis, self.period))
        return size


class Group:
    """Windows with one pivot. Positions count their taps, from a cell below the dilation.

    Dilated windows share cells only with every `period`-th, so a group takes those.
    """

    def __init__(self, axis: TileAxis, period: int, first: Int, count: Int) -> None:
        self._axis, self._period, self._first, self.count = axis, period, first, count
        self._dilation = dilation = axis.form.dilation
        self.kernel, self.pace = _taps_and_pace(axis, period)
        self._top = axis.start(first) // dilation
        self._base = 0 if dilation == 1 else axis.start(first) - self._top * dilation
        start, length = axis.cells
        self.low, self.high = (
            (cell - self._base + (dilation - 1)) // dilation for cell in (start, start + length)
        )
        self.pivot = self.start(0) + self.kernel

    def output(self, window: Int) -> Int:
        return self._first + window * self._period

    def start(self, window: Int) -> Int:
        return self._top + window * self.pace

    def origin(self, window: Int) -> Int:
        """The position whose key is 0."""
        return self.start(window) if self._axis.form.kernel else larger(self.start(window), 0)

    def cell(self, position: Int) -> Int:
        return self._base + position * self._dilation

    def is_inside(self) -> Predicate:
        """Whether no window holds padding."""
        stop = self.start(self.count - 1) + self.kernel
        return every(self.start(0) >= self.low, stop <= self.high)

    def clipped(self, position: Int) -> Int:
        nearest: Int = clamp(position, self.low, self.high)
        return nearest


def _taps_and_pace(axis: TileAxis, period: int) -> tuple[Int, Int]:
    form, extent = axis.form, axis.extent
    kernel = form.kernel or (extent.stop - extent.start - 1) // form.dilation + 1
    return kernel, (form.stride or extent.pace) * period // form.dilation


def each_group(step: Pass[Pivoted], size: Int, unroll: int = 1) -> Iterator[Group]:
    """Loops over the groups of a tile, along the stage's dimension."""
    code, period, axis = step.tile.code, step.stage.period, step.tile.axes[step.stage.dims[0]]
    start, length = axis.outputs
    for first in code.loop(0, length, size * period, unroll):
        for phase in code.loop(0, 1 if period == 1 else smaller(length - first, period)):
            count = smaller((length - first - phase + (period - 1)) // period, size)
            yield Group(axis, period, start + first + phase, count)


class Drift:
    """Keeps the running part of a long float32 sum in float64, and leaves all else as it is."""

    def __init__(self, reducer: Reducer, kernel: int) -> None:
        summed = reducer.reduction.sums and reducer.arithmetic.total == F32
        self.matters = summed and not 0 < kernel <= SHORT_SUM

    def widened(self, partial: State) -> State:
        return (partial[0].cast(F64), *partial[1:]) if self.matters else partial

    def narrowed(self, partial: State) -> State:
        return (partial[0].cast(F32), *partial[1:]) if self.matters else partial
