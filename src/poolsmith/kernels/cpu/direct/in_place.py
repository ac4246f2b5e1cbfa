"""Tiles whose taps load from the input itself, and are staged only once they are in registers.

A step that would leave the input loads from a copy of its rows' ends, which has the border:

    input        a b c d e f g h i j k l
    staged   c b a b c d         i j k l k j
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

from poolsmith.kernels.codegen.code import Code
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.ragged import first_lanes
from poolsmith.kernels.codegen.vector import Int, Value, every, join, known, select
from poolsmith.kernels.cpu.direct.staging import Staging
from poolsmith.kernels.cpu.direct.tile import Combiner, Origin, Tile


class Inside(NamedTuple):
    """The rows of a tile that never leaves the input."""

    corners: Sequence[Int]
    """One for each slab."""
    pitch: Int


class Listed(NamedTuple):
    """The rows of any other tile."""

    tables: tuple[Int, Int]
    """Their addresses, slab by slab: in the input, and where their ends are staged."""
    inside: tuple[Int, Int]
    """The range of columns from which a step can load in place."""


class TileInPlace(Tile):
    """For a combiner of one field, whose offsets are all known."""

    def __init__(
        self,
        rows: Inside | Listed,
        source: Element,
        report: Callable[[], None],
        code: Code,
        staging: Staging,
        combiner: Combiner,
        *rest: Any,
    ) -> None:
        super().__init__(code, staging, combiner, *rest)
        self._rows, self._source, self._report, self._combiner = rows, source, report, combiner
        self._unchecked = list[Value]()
        self._table: Int = 0

    def steps(
        self, start: Int, stop: Int, step: int, state: list[Value] | None = None
    ) -> Iterator[Int]:
        if isinstance(self._rows, Inside):
            return super().steps(start, stop, step, state)
        tables, (low, high) = self._rows

        def end_of_run(first: Value) -> Int:
            inside = every(first >= low, first < high)
            self._table = select(inside, *tables)
            end: Int = select(inside, high, select(first < low, low, stop))
            return end

        return self.code.loop_in_runs(start, stop, step, end_of_run, state or [])

    def origin(self, field: int, row: Int, column: Int) -> Origin:
        code, staging, source, rows = self.code, self.staging, self._source, self._rows
        first = column * (self.spacing * source.size)

        @cache
        def start(slab: int, below: int) -> Int:
            if isinstance(rows, Inside):
                return rows.corners[slab] + below * rows.pitch + (row * rows.pitch + first)
            return code.load(self._table + row * 8 + (slab * staging.height + below) * 8) + first

        @cache
        def load(offset: int, lanes: int) -> Value:
            slab, rest = divmod(offset, staging.slab)
            below, along = divmod(rest, staging.pitch)
            cells = source.load(code, start(slab, below) + along * source.size, lanes)
            self._unchecked.append(cells)
            return self._combiner.staged(code, cells)[0]

        return load

    def check(self, count: "Int | None" = None) -> None:
        code, unfit = self.code, map(self._combiner.is_unfit, self._unchecked)
        tests = [] if count is not None and known(count, 0) else [t for t in unfit if t is not None]

        def report_if_counted() -> None:
            assert count is not None
            lanes = join(tests)
            code.branch((lanes & first_lanes(code, count, lanes.lanes)).any(), self._report)

        if tests:
            then = self._report if count is None else report_if_counted
            code.branch(reduce(Value.__or__, tests).any(), then, likely=False)
        self._unchecked.clear()
