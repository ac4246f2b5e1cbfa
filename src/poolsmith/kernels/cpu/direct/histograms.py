"""Quantiles of bytes in large windows, at a cost that does not grow with the window.

After Perreault and Hébert (2007). Each column keeps running totals of its cells over 16 coarse
bins, and over the 16 fine bins of each. A window adds the column that enters and drops the one that
leaves. Only the fine bins that hold a wanted rank are brought up to date.
"""

from typing import NamedTuple

from poolsmith.core.reductions import Missing, Quantile
from poolsmith.kernels.codegen.code import Code, State
from poolsmith.kernels.codegen.missing import is_absent
from poolsmith.kernels.codegen.vector import I16, I64, Int, Kind, Value, known, larger, select
from poolsmith.kernels.cpu.direct.ranks import Ranks, place_among
from poolsmith.kernels.cpu.direct.staging import Block, Staging
from poolsmith.kernels.cpu.direct.tile import Tile

_CELLS_PER_LANE = 10  # in the largest window that is quicker to sort
_BINS = 16
_TOTALS = _BINS * I16.size
_ABSENT = _BINS * _BINS  # a key whose coarse bin counts nowhere
_COARSE = _BINS + 1  # its row of columns follows those of the fine bins


class Histograms(NamedTuple):
    ranks: Ranks

    @staticmethod
    def suits(ranks: Ranks, staging: Staging) -> bool:
        """Sorting gains from wide vectors, which this does not."""
        slides = staging.form.stride == staging.forms[-1].stride == 1 and not staging.transposed
        plain = (
            isinstance(ranks.reduction, Quantile) and ranks.mask is None and ranks.cell.bits == 8
        )
        large = (
            _CELLS_PER_LANE * staging.lanes < ranks.cells // staging.slabs and ranks.cells < 2**15
        )
        return slides and plain and large

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return (I16,)

    @property
    def lowest(self) -> int:
        return -128 * (self.ranks.cell.family == "i")

    def staged(self, code: Code, cell: Value) -> State:
        absent = is_absent(self.ranks.missing or Missing(nan=False), cell)
        return (select(absent, _ABSENT, cell.cast(I16) - self.lowest),)

    def absent(self, code: Code, lanes: int) -> State:
        return (code.value(_ABSENT, I16, lanes),)

    def is_unfit(self, cell: Value) -> Value | None:
        return self.ranks.is_unfit(cell)

    def block(self, staging: Staging) -> Block:
        return Block(1, 1)

    def scratch_bytes(self, staging: Staging) -> int:
        return ((_COARSE + 1) * _pitch(staging) + 4 * _COARSE) * _TOTALS

    def emit(self, tile: Tile) -> None:
        for channel in tile.code.loop(0, tile.staging.pixel):
            _Channel(self, tile, channel).emit()


def _pitch(staging: Staging) -> int:
    """The columns of one bin. The first stays empty."""
    return staging.width // staging.pixel + 1 | 1


class _Channel:
    def __init__(self, histograms: Histograms, tile: Tile, channel: Int) -> None:
        self._ranks, self._lowest = histograms.ranks, histograms.lowest
        self._tile, self._code, self._channel = tile, tile.code, channel
        self._side, self._pitch = tile.staging.forms[-1].kernel, _pitch(tile.staging)
        self._count = (tile.length - tile.spare) // tile.staging.pixel
        # What a cell adds to totals; the window's fine totals, and their places; its coarse ones.
        self._steps, self._fine, self._reached, self._coarse, self._columns = (
            tile.own + n * _COARSE * _TOTALS for n in range(5)
        )

    def emit(self) -> None:
        code, tile, kernel = self._code, self._tile, self._tile.staging.form.kernel
        for place in code.loop(self._coarse, self._column(_COARSE + 1, -1), _TOTALS):
            code.store(place, code.value(0, I16, _BINS))
        for number in code.loop(0, _COARSE):
            reached = code.vector(range(_BINS), I16) >= code.value(number, I16)
            code.store(self._steps + number * _TOTALS, reached.cast(I16))
        for row in code.loop(0, tile.height):
            self._count_row(row, 1)
            code.branch(row >= kernel - 1, lambda row=row: self._slide(row - (kernel - 1)))  # type: ignore[misc]

    def _column(self, bin_: Int, column: Int) -> Int:
        return self._columns + (bin_ * self._pitch + column + 1) * _TOTALS

    def _totals(self, address: Int) -> Value:
        return self._code.load(address, I16, _BINS)

    def _count_row(self, row: Int, sign: int) -> None:
        code, staging = self._code, self._tile.staging
        for slab in code.loop(0, staging.slabs * staging.slab, staging.slab):
            first = self._tile.origin(0, row, slab + self._channel)
            for column in code.loop(0, self._count + (self._side - 1)):
                key = self._tile.load(first, column * staging.pixel, I16, 1).cast(I64)
                for bin_, number in ((_COARSE, key >> 4), (key >> 4, key & _BINS - 1)):
                    place = self._column(bin_, column)
                    totals, step = self._totals(place), self._totals(self._steps + number * _TOTALS)
                    code.store(place, totals + step if sign > 0 else totals - step)

    def _sum(self, bin_: Int, start: Int, stop: Int) -> State:
        def add(column: Int, state: State) -> State:
            return (state[0] + self._totals(self._column(bin_, column)),)

        return self._code.fold(start, stop, (self._code.value(0, I16, _BINS),), add)

    def _moved(self, bin_: Int, column: Int, state: State) -> State:
        """The totals of the window at a column, from those of the one before."""
        entering, leaving = (self._column(bin_, column + n) for n in (self._side - 1, -1))
        return (state[0] + (self._totals(entering) - self._totals(leaving)),)

    def _slide(self, row: Int) -> None:
        code, ranks = self._code, self._ranks
        quantile = ranks.reduction
        assert isinstance(quantile, Quantile)
        code.store(self._reached, code.value(-self._side, I64, _BINS))

        def window(column: Int, state: State) -> State:
            (coarse,) = state = self._moved(_COARSE, column, state)
            code.store(self._coarse + _TOTALS, coarse)
            present = coarse.pick([_BINS - 1]) if ranks.careful else ranks.cells
            rank, has_next, share = place_among(quantile, present)
            low = high = self._cell(column, coarse, rank)
            if not known(share, 0):
                (high,) = code.branch(
                    has_next, lambda: (self._cell(column, coarse, rank + 1),), lambda: (low,)
                )
            place = column * self._tile.staging.pixel + self._channel
            self._tile.store_in_order(row, place, ranks.finished(low, high, share, present))
            return state

        code.fold(0, self._count, self._sum(_COARSE, 0, self._side - 1), window)
        self._count_row(row, -1)

    def _cell(self, column: Int, coarse: Value, rank: Int) -> Value:
        code, side = self._code, self._side
        bin_ = (coarse <= rank).true_lanes() & _BINS - 1  # a window of no cells has no such bin
        below = code.load(self._coarse + _TOTALS + (bin_ - 1) * I16.size, I16)
        kept, reached = self._fine + bin_ * _TOTALS, self._reached + bin_ * I64.size
        done = code.load(reached)

        def catch_up() -> State:
            start = (self._totals(kept),)
            return code.fold(done + 1, column + 1, start, lambda n, s: self._moved(bin_, n, s))

        near = column - done < larger(side // 2, 1)
        (fine,) = code.branch(near, catch_up, lambda: self._sum(bin_, column, column + side), True)
        code.store(kept, fine)
        code.store(reached, column)
        key = bin_ * _BINS + (fine <= rank - below).true_lanes()
        return (key + self._lowest).cast(self._ranks.cell)
