"""Sums and means of integers over a sliding box, at one cost for any size.

Integers subtract exactly, even where they wrap. So each column's sum takes the row that enters and
drops the one that leaves, and a window is the difference of two running totals along those sums.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from poolsmith.core.pool import Pool
from poolsmith.core.reductions import Mean
from poolsmith.core.windows import ceil_div
from poolsmith.kernels.codegen.arithmetic import Arithmetic, WindowBounds, arithmetic_for
from poolsmith.kernels.codegen.code import Code, State
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.reducer import Reducer
from poolsmith.kernels.codegen.vector import F64, I32, I64, U8, U16, U64, Int, Kind, Value
from poolsmith.kernels.cpu.direct.staging import Block, Staging
from poolsmith.kernels.cpu.direct.tile import Tile

_ABREAST = 4
_LONG_ROW = 4096
_SMALL_TOTAL = 2**50


class RunningSums(NamedTuple):
    arithmetic: Arithmetic
    cell: Kind
    total: Kind
    divisor: int | None
    """None if two tables give one for each row of outputs, and one for each element of a row."""
    is_odd_mean: bool
    """Whether it is the nearest integer to the mean of an odd count of cells."""
    largest: int
    """If not 0, it takes only cells of a smaller magnitude."""

    @classmethod
    def of(cls, pool: Pool) -> "RunningSums":
        cells, cell = math.prod(w.longest for w in pool.windows), Element(pool.dtype).kind
        chosen, largest = arithmetic_for(pool, WindowBounds(cells, cells)), 0
        if cell.bits == 64:
            quotient, largest = chosen.quotient and F64, _SMALL_TOTAL >> cells.bit_length()
            chosen = Arithmetic(pool.reduction, I64, quotient, ties=chosen.ties, is_small=True)
        whole = all(w.constant_divisor() == w.longest for w in pool.windows)
        divisor = (pool.divisor or (cells if whole else None)) if pool.reduction.divides else 1
        is_rounded = isinstance(pool.reduction, Mean) and chosen.ties != "truncate"
        total = U16 if cell == U8 and cells <= 256 else chosen.total
        is_odd_mean = is_rounded and divisor == cells and cells % 2 == 1
        return cls(chosen, cell, total, divisor, is_odd_mean, largest)

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return (self.cell,)

    def staged(self, code: Code, cell: Value) -> State:
        return (cell,)

    def absent(self, code: Code, lanes: int) -> State:
        return (code.value(0, self.cell, lanes),)

    def is_unfit(self, cell: Value) -> Value | None:
        if not self.largest:
            return None
        moved = cell + self.largest if self.cell == I64 else cell
        return (moved.cast(U64) >> self.largest.bit_length()) > 0

    def block(self, staging: Staging) -> Block:
        return Block(1, row=_LONG_ROW, reach=self._step(staging), sweeps=True)

    def scratch_bytes(self, staging: Staging) -> int:
        return 2 * self._room(staging)

    def _lanes(self, staging: Staging) -> int:
        """Of a vector of totals."""
        return max(staging.lanes * self.cell.bits // self.total.bits, 1)

    def _step(self, staging: Staging) -> int:
        return _ABREAST * self._lanes(staging)

    def _room(self, staging: Staging) -> int:
        return (staging.pitch + 2 * self._step(staging)) * self.total.size

    def emit(self, tile: Tile) -> None:
        code, staging, kind = tile.code, tile.staging, self.total
        lanes, step, pixel = self._lanes(staging), self._step(staging), staging.pixel
        last, shifts = staging.form.kernel - 1, _shifts(pixel, lanes)
        reducer, zeros = Reducer(code, self.arithmetic), code.value(0, kind, lanes)
        sums, totals = tile.own, tile.own + self._room(staging) + step * kind.size
        vectors = range(0, step, lanes)

        def cells(row: Int, column: Int) -> list[Value]:
            origin = tile.origin(0, row, column)
            return [tile.load(origin, n, self.cell, lanes).cast(kind) for n in vectors]

        def places(start: Int, column: Int) -> list[Int]:
            return [start + column * kind.size + n * kind.size for n in vectors]

        def with_row(row: Int, column: Int) -> list[Value]:
            pairs = zip(places(sums, column), cells(row, column), strict=True)
            grown = [code.load(place, kind, lanes) + entering for place, entering in pairs]
            tile.check(tile.width - tile.spare - column)
            return grown

        def keep(start: Int, column: Int, values: Iterable[Value]) -> None:
            for place, value in zip(places(start, column), values, strict=True):
                code.store(place, value)

        def finished(total: Value, divisors: State) -> Value:
            if kind == U16 and self.divisor and self.is_odd_mean:  # so there are no ties
                return (total + self.divisor // 2) // self.divisor
            return reducer.finish((total.cast(self.arithmetic.total),), divisors, tile.result.kind)

        code.store(totals - lanes * kind.size, zeros)
        for column in code.loop(0, tile.width, step):
            keep(sums, column, [zeros] * len(vectors))
        for early in code.loop(0, last):
            for column in tile.steps(0, tile.width, step):
                keep(sums, column, with_row(early, column))
        divisors = (
            reducer.divisor([self.divisor]) if self.divisor and self.arithmetic.quotient else ()
        )
        for row in code.loop(0, tile.rows):
            state = [zeros] * sum(ceil_div(shift, lanes) for shift in shifts)
            for column in tile.steps(0, tile.width, step, state):
                grown = with_row(row + last, column)
                keep(sums, column, map(Value.__sub__, grown, cells(row, column)))
                tile.check(0)  # that row was checked as it entered
                keep(totals, column, (_scanned(vector, state, shifts) for vector in grown))
            for column in tile.columns():
                ends = (totals + (column + n) * kind.size for n in (staging.across[-1], -pixel))
                end, begin = (code.load(address, kind, tile.lanes) for address in ends)
                if self.divisor is None:
                    divisors = reducer.divisor(self._counts(tile, row, column))
                tile.store(row, column, finished(end - begin, divisors))

    def _counts(self, tile: Tile, row: Int, column: Int) -> list[Int]:
        (down, along), (top, left) = tile.arrays, tile.corner
        return [
            tile.code.load(
                along + (left * tile.staging.pixel + column) * I32.size, I32, tile.lanes
            ),
            tile.code.load(down + (top + row) * I32.size, I32),
        ]


def _shifts(pixel: int, lanes: int) -> list[int]:
    """The pixel, doubled until a total no longer waits for a shift of the vector before."""
    shifts = [pixel]
    while shifts[-1] % lanes and shifts[-1] < 2 * lanes:
        shifts.append(2 * shifts[-1])
    return shifts


def _scanned(vector: Value, state: list[Value], shifts: list[int]) -> Value:
    """Running totals of each channel, by sums of 2, 4, ... neighbours, which need only shifts.

    For each shift, `state` holds the last few vectors that it reads. The last reads the totals.
    """
    lanes, start = vector.lanes, 0
    for shift in shifts:
        stop, skipped = start + ceil_div(shift, lanes), -shift % lanes
        held = [*state[start:stop], vector]
        vector += held[0].pick(range(skipped, skipped + lanes), held[1])
        state[start:stop], start = held[1:], stop
    state[-1] = vector
    return vector
