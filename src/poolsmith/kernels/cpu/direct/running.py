"""Sums and means of integers over a sliding box, at one cost for any size.

Integers subtract exactly, even where they wrap. So each column's sum takes the row that enters and
drops the one that leaves, and a window is the difference of two running totals along those sums.
"""

import math
from functools import partial
from typing import NamedTuple

from poolsmith.core.pool import Pool
from poolsmith.core.reductions import Mean
from poolsmith.kernels.codegen.arithmetic import Arithmetic, WindowBounds, arithmetic_for
from poolsmith.kernels.codegen.code import Code, State
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.reducer import Reducer
from poolsmith.kernels.codegen.vector import F32, I32, U8, U16, Int, Kind, Value
from poolsmith.kernels.cpu.direct.staging import Block, Staging
from poolsmith.kernels.cpu.direct.tile import Tile

_ROWS = 4  # whose totals are made together, so that their chains overlap
_LONG_ROW = 4096


class RunningSums(NamedTuple):
    arithmetic: Arithmetic
    cell: Kind
    total: Kind
    divisor: int | None
    """None if two tables give one for each row of outputs, and one for each element of a row."""

    @classmethod
    def of(cls, pool: Pool) -> "RunningSums":
        cells, cell = math.prod(w.longest for w in pool.windows), Element(pool.dtype).kind
        chosen = arithmetic_for(pool, WindowBounds(cells, cells))
        whole = all(w.constant_divisor() == w.longest for w in pool.windows)
        divisor = (pool.divisor or (cells if whole else None)) if pool.reduction.divides else 1
        is_rounded = isinstance(pool.reduction, Mean) and chosen.ties != "truncate"
        if chosen.quotient == F32 and is_rounded and whole and cells % 2 and not pool.divisor:
            chosen = chosen._replace(total=I32, quotient=I32, is_small=True)  # so nothing divides
        return cls(chosen, cell, U16 if cell == U8 and cells <= 256 else chosen.total, divisor)

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return (self.cell,)

    def staged(self, code: Code, cell: Value) -> State:
        return (cell,)

    def absent(self, code: Code, lanes: int) -> State:
        return (code.value(0, self.cell, lanes),)

    def is_unfit(self, cell: Value) -> None:
        return None

    def block(self, staging: Staging) -> Block:
        return Block(_ROWS, row=_LONG_ROW)

    def scratch_bytes(self, staging: Staging) -> int:
        return (_ROWS + 1) * (staging.pitch + staging.lanes) * self.total.size

    def emit(self, tile: Tile) -> None:
        code, staging, kind = tile.code, tile.staging, self.total
        lanes = code.machine.vector_bits // kind.bits
        pixel = staging.pixel
        last = staging.form.kernel - 1
        reducer, zeros = Reducer(code, self.arithmetic), code.value(0, kind, lanes)

        def cells(row: Int, column: Int) -> Value:
            return code.load(tile.origin(0, row, column), self.cell, lanes).cast(kind)

        def place(row: int, column: Int) -> Int:
            """Row -1 has the columns' sums. Each of the others has zeros before its totals."""
            return (
                tile.own + ((row + 1) * (staging.pitch + tile.lanes) + lanes + column) * kind.size
            )

        def advance(first: Int, column: Int, before: State) -> State:
            sums, carried = code.load(place(-1, column), kind, lanes), []
            for row, carry in enumerate(before):
                totals = sums = sums + cells(first + (row + last), column)
                sums -= cells(first + row, column)
                for shift in (pixel << n for n in range(lanes) if pixel << n < lanes):
                    totals += zeros.pick([n + lanes - shift for n in range(lanes)], totals)
                totals += carry
                code.store(place(row, column), totals)
                carried.append(totals.pick([lanes - pixel + n % pixel for n in range(lanes)]))
            code.store(place(-1, column), sums)
            return tuple(carried)

        def finished(total: Value, divisors: State) -> Value:
            if kind == U16 and self.divisor and self.arithmetic.quotient == I32:  # odd: no ties
                return (total + self.divisor // 2) // self.divisor
            return reducer.finish((total.cast(self.arithmetic.total),), divisors, tile.result.kind)

        for row in range(_ROWS):
            code.store(place(row, -lanes), zeros)
        for column in code.loop(0, tile.width, lanes):
            code.store(place(-1, column), zeros)
        for early in code.loop(0, last):
            for column in code.loop(0, tile.width, lanes):
                code.store(
                    place(-1, column),
                    code.load(place(-1, column), kind, lanes) + cells(early, column),
                )
        divisors = (
            reducer.divisor([self.divisor]) if self.divisor and self.arithmetic.quotient else ()
        )
        for first in code.loop(0, tile.rows, _ROWS):
            code.fold(0, tile.width, (zeros,) * _ROWS, partial(advance, first), lanes)
            for row in range(_ROWS):
                for column in tile.columns():
                    ends = (place(row, column + n) for n in (staging.across[-1], -pixel))
                    end, start = (code.load(address, kind, tile.lanes) for address in ends)
                    if self.divisor is None:
                        divisors = reducer.divisor(self._counts(tile, first + row, column))
                    tile.store(first + row, column, finished(end - start, divisors))

    def _counts(self, tile: Tile, row: Int, column: Int) -> list[Int]:
        (down, along), (top, left) = tile.arrays, tile.corner
        return [
            tile.code.load(
                along + (left * tile.staging.pixel + column) * I32.size, I32, tile.lanes
            ),
            tile.code.load(down + (top + row) * I32.size, I32),
        ]
