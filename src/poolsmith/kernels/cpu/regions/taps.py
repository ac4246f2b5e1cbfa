"""A box's taps along one axis: for each bin, a list of cells with their weights.

Interpolation is separable, so a bin's taps are the product of its two lists. No list holds a zero
weight, which would turn an infinity into NaN.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from poolsmith.core.regions import MOST_SAMPLES, Sampling
from poolsmith.kernels.codegen.code import Code, State
from poolsmith.kernels.codegen.vector import I64, Int, Kind, Value, clamp, larger, select

ENTRY = 16
"""A tap's bytes: its cell's offset, then its weight, or for whole cells the cell's number."""
WEIGHT = 8

Span: TypeAlias = tuple[Value, Value]
"""Where a bin's taps start and end."""


class Axis(NamedTuple):
    size: Int
    bins: Int
    table: Int
    """Its place in the scratch: where each bin's taps start, and then the taps."""


def table_bytes(size: int, bins: int, sampling: Sampling | None) -> int:
    """Points that follow the bin's size lie over half a cell apart, so few fall on the map."""
    taps = size if sampling is None else 2 * (sampling.ratio or min(3 * size + 6, MOST_SAMPLES + 1))
    return 8 * (bins + 1) + ENTRY * (bins * taps + 1)


class Taps:
    """Emits the code that lists a box's taps. `stride` is the bytes from a cell to the next."""

    def __init__(self, code: Code, axis: Axis, scratch: Value, stride: Int) -> None:
        self._code, self._axis, self._stride = code, axis, stride
        self._table = scratch + axis.table

    def span(self, number: Int) -> Span:
        place = self._table + 8 * number
        return self._code.load(place), self._code.load(place + 8)

    def of_cells(self, start: Value, length: Value, numbering: Int) -> None:
        """`numbering` is what a step along this axis adds to a cell's number."""
        code, step = self._code, length / self._real(self._axis.bins, length.kind)

        def each_bin(number: Value, entry: Value) -> Value:
            ends = (number * step).cast(I64), _ceil((number + 1) * step)
            first, stop = (clamp(start.cast(I64) + end, 0, self._axis.size) for end in ends)

            def each_cell(cell: Int, state: State) -> State:
                return (self._add(state[0], cell, code.value(cell * numbering)),)

            return code.fold(first, stop, (entry,), each_cell)[0]

        self._each_bin(length.kind, each_bin)

    def of_points(self, start: Value, length: Value, ratio: Int, merged: bool) -> Value:
        """The result is a bin's count of points. `merged` lists a cell once, for their mean.

        The order of the arithmetic is the frameworks', and nothing in it is fused.
        """
        code, real, size = self._code, length.kind, self._axis.size
        step, last = length / self._real(self._axis.bins, real), self._real(size - 1, real)
        count: Value = select(code.value(ratio) > 0, ratio, larger(_ceil(step), 0))
        share, zero = 1 / count.cast(real), code.value(0, real)

        def each_bin(number: Value, entry: Value) -> Value:
            def each_point(turn: Int, state: State) -> State:
                rising = select(step < 0, count - 1 - turn, turn).cast(real)
                point = start + number * step + (rising + 0.5) * step / count.cast(real)
                held = clamp(point, zero, last)
                cell = held.cast(I64)
                far = held - cell.cast(real)
                inside = (point >= -1) & (point <= last + 1)
                near, far = (select(inside, weight, zero) for weight in (1 - far, far))
                if not merged:
                    return (self._add(self._add(state[0], cell, near), cell + 1, far),)
                # The last point's two cells stay open, since this one may add to them.
                entry, previous, first, second = state
                same, adjacent = cell.equals(previous), cell.equals(previous + 1)
                entry = self._add(entry, previous, select(same, zero, first))
                entry = self._add(entry, previous + 1, select(same | adjacent, zero, second))
                first = select(same, first, select(adjacent, second, zero)) + near * share
                return entry, cell, first, select(same, second, zero) + far * share

            if not merged:
                return code.fold(0, count, (entry,), each_point)[0]
            entry, cell, *open_ = code.fold(
                0, count, (entry, code.value(0), zero, zero), each_point
            )
            return self._add(self._add(entry, cell, open_[0]), cell + 1, open_[1])

        self._each_bin(real, each_bin)
        return count

    def _each_bin(self, real: Kind, listing: Callable[[Value, Value], Value]) -> None:
        def turn(number: Int, state: State) -> State:
            end = listing(self._real(number, real), state[0])
            self._code.store(self._table + 8 * (number + 1), end)
            return (end,)

        first = self._table + 8 * (self._axis.bins + 1)
        self._code.store(self._table, first)
        self._code.fold(0, self._axis.bins, (first,), turn)

    def _add(self, entry: Value, cell: Int, weight: Value) -> Value:
        """The next free entry. A tap without weight is written, and then written over."""
        self._code.store(entry, cell * self._stride)
        self._code.store(entry + WEIGHT, weight)
        following: Value = entry + (select(weight > 0, ENTRY, 0) if weight.kind != I64 else ENTRY)
        return following

    def _real(self, number: Int, kind: Kind) -> Value:
        return self._code.value(number).cast(kind)


def _ceil(number: Value) -> Value:
    """LLVM's own calls a library where the processor lacks the instruction."""
    whole = number.cast(I64)
    return whole + (whole.cast(number.kind) < number).cast(I64)
