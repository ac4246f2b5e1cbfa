"""Quantiles and modes, from each window's cells in order.

Cells are sorted as integers in the same order. Where some may be absent, the wanted rank differs
from lane to lane. So down each column, absent cells become the lowest key and the highest in turn,
in the proportion q: they then push the wanted cell only a few places from where it would be.

    column   5 . 2 . . 7          median of 5 2 7
    keys     5 H 2 L H 7          L 2 5 7 H H     rank 1 of those present, after 1 low

A second field holds running totals down the column, whose differences count a window's absent
cells, its low ones, and the NaNs that it must pass on.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from poolsmith.core.dtypes import DType
from poolsmith.core.reductions import Missing, Mode, Quantile
from poolsmith.kernels.codegen import numerics
from poolsmith.kernels.codegen.code import Code, State
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.missing import is_absent
from poolsmith.kernels.codegen.vector import (
    F64,
    I16,
    I32,
    I64,
    U64,
    Int,
    Kind,
    Operand,
    Value,
    known,
    larger,
    select,
    smaller,
)
from poolsmith.kernels.cpu.direct.networks import Merger, Sorted, Wanted
from poolsmith.kernels.cpu.direct.results import as_result, marked
from poolsmith.kernels.cpu.direct.sorting import Sorting, each_window
from poolsmith.kernels.cpu.direct.staging import Staging
from poolsmith.kernels.cpu.direct.tile import Tile

_MOST_WRITTEN_OUT = 32


class Ranks(NamedTuple):
    reduction: Quantile | Mode
    missing: Missing | None
    cell: Kind
    result: DType
    cells: int
    mask: bytes | None
    careful: bool
    """Whether it takes absent cells, and NaN."""

    @property
    def kinds(self) -> tuple[Kind, ...]:
        key = Kind("i", self.cell.bits) if self.cell.family == "f" else self.cell
        bits = self.count_bits * (2 + self.passes_nan) + 1
        tally = next(kind for kind in (I16, I32, I64) if kind.bits >= max(bits, key.bits))
        return (key, tally) if self.careful else (key,)

    @property
    def count_bits(self) -> int:
        return self.cells.bit_length()

    @property
    def passes_nan(self) -> bool:
        return self.cell.family == "f" and not (self.missing and self.missing.nan)

    @property
    def low_share(self) -> Fraction:
        """Of absent cells, those that sort lowest: q, as nearly as the tally's kind can add it."""
        unit = 1 << min(self.kinds[1].bits - 2, 30)
        return Fraction(round(getattr(self.reduction, "q", 0) * unit), unit)

    def staged(self, code: Code, cell: Value) -> State:
        key = numerics.mirrored(cell.bits_as(self.kinds[0])) if self.cell.family == "f" else cell
        if not self.careful:
            return (key,)
        absent = is_absent(self.missing or Missing(nan=False), cell).cast(self.kinds[1])
        nan = cell.is_nan().cast(absent.kind) << 2 * self.count_bits if self.passes_nan else 0
        return key, absent + nan

    def absent(self, code: Code, lanes: int) -> State:
        return tuple(code.value(1, kind, lanes) for kind in self.kinds)

    def is_unfit(self, cell: Value) -> Value | None:
        nan, value = self.cell.family == "f", self.missing and self.missing.value
        return (
            None
            if self.careful or not (nan or value is not None)
            else is_absent(Missing(nan, value), cell)
        )

    def sorting(self, staging: Staging) -> Sorting:
        reduction, last = self.reduction, self.cells - 1
        if isinstance(reduction, Mode):
            low, high = 0, last
        elif self.careful:
            # Each run down a column has its share of lows, but for less than one.
            share, runs = self.low_share, len(staging.chords(self.mask))
            drift = (
                runs * (1 - Fraction(1, share.denominator))
                + abs(share - Fraction(reduction.q)) * last
            )
            middle = Fraction(reduction.q) * last
            rounding = 0 if share.denominator <= 2 and share == reduction.q else 1e-6
            low = math.floor(middle - drift - Fraction(rounding))
            high = math.ceil(middle + drift + Fraction(rounding))
        else:
            low, fraction = reduction.place(self.cells)
            high = low + (fraction > 0)
        return Sorting.of(staging, Wanted(self.cells, max(low, 0), min(high, last)), self.mask)

    def group(self, staging: Staging) -> int:
        return self.sorting(staging).group

    def scratch_bytes(self, staging: Staging) -> int:
        return sum(self.sorting(staging).lengths(staging)) * staging.lanes * self.kinds[0].size

    def emit(self, tile: Tile) -> None:
        if self.careful:
            _place_absent_cells(self, tile)

        def finish(row: Int, column: Int, merger: Merger, items: Sorted) -> None:
            tile.store(row, column, _Window(self, tile, row, column, merger, items).result())

        each_window(tile, self.sorting(tile.staging), finish)


def _place_absent_cells(ranks: Ranks, tile: Tile) -> None:
    """Give each absent cell its key, and turn the marks into totals of the rows above."""
    code, staging, lanes, (key, tally) = tile.code, tile.staging, tile.lanes, tile.kinds
    share, signed = ranks.low_share, key.family == "i"
    lowest, highest = -(signed << key.bits - 1), (1 << key.bits - signed) - 1
    for slab in code.loop(0, staging.slabs * staging.slab, staging.slab):
        for column in code.loop(slab, slab + smaller(tile.width, staging.width), lanes):

            def place(row: Int, state: State, column: Int = column) -> State:
                total, owed = state
                offset = column + row * staging.pitch
                keys, marks = (
                    plane + offset * k.size
                    for plane, k in zip(tile.planes, tile.kinds, strict=True)
                )
                mark = code.load(marks, tally, lanes)
                absent = (mark & 1).equals(1)
                owed += select(absent, owed.like(share.numerator), 0)
                is_low = owed >= share.denominator
                instead = select(is_low, code.value(lowest, key), highest)
                code.store(keys, select(absent, instead, code.load(keys, key, lanes)))
                code.store(marks, total)
                total += select(is_low, mark + (1 << ranks.count_bits), mark)
                return total, owed & share.denominator - 1

            zero = code.value(0, tally, lanes)
            total, _ = code.fold(0, tile.height, (zero, zero), place)
            code.store(tile.planes[1] + (column + tile.height * staging.pitch) * tally.size, total)


class _Window:
    """A vector of windows, whose wanted ranks are in order."""

    def __init__(
        self, ranks: Ranks, tile: Tile, row: Int, column: Int, merger: Merger, items: Sorted
    ) -> None:
        self._ranks, self._code, self._merger, self._items = ranks, tile.code, merger, items
        self._lanes, self._length = tile.lanes, merger.length(items.cells)
        self._totals = self._tally(tile, row, column) if ranks.careful else None

    def result(self) -> Value:
        ranks, totals, bits = self._ranks, self._totals, self._ranks.count_bits
        present = ranks.cells if totals is None else ranks.cells - (totals & (1 << bits) - 1)
        if isinstance(ranks.reduction, Mode):
            value = self._mode(present)
        else:
            value = self._quantile(ranks.reduction, present)
            if totals is not None and ranks.passes_nan:
                value = select(totals >= 1 << 2 * bits, math.nan, value)
        result = as_result(value, ranks.result, may_be_nan=ranks.cell.family == "f")
        too_few = ranks.missing is not None and present < ranks.missing.fewest
        # A cell that is passed on as it is cannot be the missing value.
        is_new = ranks.reduction.is_average and (
            self._is_between or result.kind != ranks.cell or ranks.result.itemsize < ranks.cell.size
        )
        return marked(result, ranks.result, ranks.missing, too_few, is_new)

    _is_between = False

    def _tally(self, tile: Tile, row: Int, column: Int) -> Value:
        code, staging, kind = self._code, tile.staging, tile.kinds[1]
        origin = tile.origin(1, row * staging.form.stride, column)
        chords = staging.chords(self._ranks.mask)

        def add(offset: Int, state: State) -> State:
            return (state[0] + tile.tap(code, origin, offset, kind),)

        ends = ([chord[0] + chord[end] * staging.pitch for chord in chords] for end in (1, 2))
        above, below = (
            tile.each(code, e, (code.value(0, kind, self._lanes),), add, _MOST_WRITTEN_OUT)[0]
            for e in ends
        )
        return below - above

    def _over_ranks(self, state: State, body: Callable[[Int, Value, State], State]) -> State:
        """`body(place, key, state)` for every place but the first."""
        held = isinstance(self._items.where, tuple)
        unroll = self._length if held else _MOST_WRITTEN_OUT
        return self._code.fold(
            1, self._length, state, lambda n, s: body(n, self._key(n), s), unroll=unroll
        )

    def _key(self, place: Int) -> Value:
        where = self._items.where
        if isinstance(where, tuple):
            assert isinstance(place, int)
            return where[place]
        return self._merger.load(self._code, where, place)

    def _counter(self) -> Kind:
        """As wide as a key, so that one comparison masks both."""
        return Kind(
            "i",
            max(
                self._ranks.kinds[0].bits,
                8 if self._length < 128 else 32 if self._length >> 15 else 16,
            ),
        )

    def _mode(self, present: Int) -> Value:
        code, counter = self._code, self._counter()
        cells = present.cast(counter) if isinstance(present, Value) else None

        def extend(place: Int, key: Value, state: State) -> State:
            last, repeats, best, most = state
            repeats = select(key.equals(last), repeats + 1, 0)
            longer = repeats > most
            if cells is not None:
                longer &= cells > code.value(place, counter)
            return key, repeats, select(longer, key, best), larger(most, repeats)

        first, none = self._key(0), code.value(0, counter, self._lanes)
        return self._over_ranks((first, none, first, none), extend)[2]

    def _quantile(self, quantile: Quantile, present: Int) -> Value:
        share: Operand
        halves = quantile.method == "midpoint" or (quantile.q, quantile.method) == (0.5, "linear")
        if isinstance(present, Value):
            rank, has_next, share = _place(quantile, larger(present - 1, 0))
            low, high = self._picked(rank, has_next)
        else:
            low, high, share = self._key(0), self._key(self._length - 1), quantile.place(present)[1]
        cell = self._ranks.cell
        a, b = (
            numerics.mirrored(key).bits_as(cell) if cell.family == "f" else key
            for key in (low, high)
        )
        if known(share, 0):
            return a
        self._is_between = True
        return _between(a, b, 0.5 if halves else share, Element(self._ranks.result).kind)

    def _picked(self, rank: Value, has_next: Value | None) -> tuple[Value, Value]:
        """Each lane's own rank among the cells that are present, and the next if it is wanted."""
        assert self._totals is not None
        code, counter, bits = self._code, self._counter(), self._ranks.count_bits
        lows = self._totals >> bits & (1 << bits) - 1
        place = (rank + lows - self._merger.wanted.low).cast(counter)
        places = [place] if has_next is None else [place, place + has_next.cast(counter)]

        def pick(number: Int, key: Value, state: State) -> State:
            reached = (own >= code.value(number, counter) for own in places)
            return tuple(select(r, key, so_far) for r, so_far in zip(reached, state, strict=True))

        picked = self._over_ranks((self._key(0),) * len(places), pick)
        return picked[0], picked[-1]


def _place(quantile: Quantile, last: Value) -> tuple[Value, Value | None, Operand]:
    """`Quantile.place` for each lane, with whether it needs the next rank."""
    if (quantile.q, quantile.method) == (0.5, "linear"):
        return last >> 1, (last & 1).equals(1), 0.5
    exact = last.cast(I32).cast(F64) * quantile.q
    whole = exact.cast(I32)
    share = exact - whole.cast(F64)
    if quantile.method == "nearest":
        whole = numerics.round_to_integer(exact, "even", I32)
    elif quantile.method == "higher":
        whole += (share > 0).cast(I32)
    between = quantile.method in ("linear", "midpoint")
    return whole.cast(last.kind), share > 0 if between else None, share if between else 0


def _between(a: Value, b: Value, share: Operand, result: Kind) -> Value:
    """A share of the way from one cell to a larger one."""
    whole = a.kind.family != "f" and result.family != "f"
    if whole and known(share, 0.5):
        below = (a & b) + ((a ^ b) >> 1)
        return below + ((a ^ b) & below & 1)
    if (
        known(share, 0.5)
        and a.kind.family == "f"
        and a.kind.bits >= result.bits >= 32
        and result.family == "f"
    ):
        middle: Value = select(abs(a + b) < math.inf, (a + b) * 0.5, a * 0.5 + b * 0.5)
        return middle
    if whole and a.kind.bits == 64:
        # Beyond a float's digits, only the way from an even integer below is a float.
        large = (abs(a.cast(F64)) >= 2.0**51) | (abs(b.cast(F64)) >= 2.0**51)
        base = select(large, a & ~1, 0)
        x, y = (select(large, (n - base).cast(U64).cast(F64), n.cast(F64)) for n in (a, b))
        way = _lerp(x, y, share)
        steps = [
            numerics.saturated(way, "even", k, *ends)
            for k, ends in ((U64, (0, 2**64 - 1)), (I64, (-(2**51), 2**51)))
        ]
        nearest: Value = select(
            large,
            base + smaller(steps[0], (b - base).cast(U64)).cast(a.kind),
            steps[1].cast(a.kind),
        )
        return nearest
    x, y = a.cast(F64), b.cast(F64)
    if a.kind.family != "f":
        return _lerp(x, y, share)
    value: Value = select(
        x.equals(y), x, select(y - x < math.inf, _lerp(x, y, share), x * (1 - share) + y * share)
    )
    return value


def _lerp(a: Value, b: Value, share: Operand) -> Value:
    """From the nearer end, as NumPy does it."""
    value: Value = select(share < 0.5, a + (b - a) * share, b - (b - a) * (1 - share))
    return value
