"""Quantiles and modes, from each window's cells in order.

Where some cells may be absent, the wanted rank differs from lane to lane. So down each column,
absent cells become the lowest key and the highest in turn, in the proportion q: they then push the
wanted cell only a few places from where it would be.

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
    F32,
    F64,
    I16,
    I32,
    I64,
    U64,
    Int,
    Kind,
    Operand,
    Predicate,
    Value,
    known,
    larger,
    select,
    smaller,
)
from poolsmith.kernels.cpu.direct.networks import Merger, Sorted, Wanted, highest
from poolsmith.kernels.cpu.direct.results import as_result, marked
from poolsmith.kernels.cpu.direct.sorting import Sorting, each_window
from poolsmith.kernels.cpu.direct.spacing import Spacing
from poolsmith.kernels.cpu.direct.staging import Block, Staging
from poolsmith.kernels.cpu.direct.tile import Tile
from poolsmith.kernels.cpu.runtime.memory import LINE

_MOST_WRITTEN_OUT = 32
_MOST_AS_FLOATS = 5  # more cells repay turning them into integers, which compare faster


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
        key = I32 if self.cell == F32 and self.cells > _MOST_AS_FLOATS else self.cell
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
        key = numerics.mirrored(cell.bits_as(I32)) if self.kinds[0] != self.cell else cell
        if not self.careful:
            return (key,)
        absent, tally = is_absent(self.missing or Missing(nan=False), cell), self.kinds[1]
        nan = cell.is_nan().cast(tally) << 2 * self.count_bits if self.passes_nan else 0
        return select(absent, highest(key.kind), key), absent.cast(tally) + nan

    def absent(self, code: Code, lanes: int) -> State:
        fields = zip((highest(self.kinds[0]), 1), self.kinds, strict=False)
        return tuple(code.value(field, kind, lanes) for field, kind in fields)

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

    def block(self, staging: Staging) -> Block:
        sorting, as_it_is = self.sorting(staging), self.cell.family != "f" and not self.missing
        straddles = staging.lanes * self.cell.size >= LINE  # as then every load in place would
        gains = sorting.is_held and ((as_it_is and not straddles) or not staging.overlaps)
        in_place = gains and not (self.careful or staging.transposed)
        return Block(sorting.group, reach=Spacing(staging, self.kinds[0]).reach if in_place else 0)

    def scratch_bytes(self, staging: Staging) -> int:
        return sum(self.sorting(staging).lengths(staging)) * staging.lanes * self.kinds[0].size

    def emit(self, tile: Tile) -> None:
        if self.careful:
            _place_absent_cells(self, tile)

        def finish(row: Int, column: Int, merger: Merger, items: Sorted) -> None:
            tile.store(row, column, _Window(self, tile, row, column, merger, items).result())

        each_window(tile, self.sorting(tile.staging), finish)

    def finished(
        self, low: Value, high: Value, share: Operand, present: Int, has_nan: Predicate = False
    ) -> Value:
        """What is stored for a share of the way from one cell to the next."""
        value = low if known(share, 0) else _between(low, high, share, Element(self.result).kind)
        value = select(has_nan, math.nan, value)
        result = as_result(value, self.result, may_be_nan=self.cell.family == "f")
        too_few = self.missing is not None and present < self.missing.fewest
        # A cell that is passed on as it is cannot be the missing value.
        is_new = (
            not known(share, 0) or result.kind != self.cell or self.result.itemsize < self.cell.size
        )
        return marked(
            result, self.result, self.missing, too_few, is_new and self.reduction.is_average
        )


def _place_absent_cells(ranks: Ranks, tile: Tile) -> None:
    """Give each absent cell its key, and turn the marks into totals of the rows above."""
    code, staging, (key, tally) = tile.code, tile.staging, tile.kinds
    lanes = tile.lanes * (1 if staging.transposed else 2)  # two chains, and whole lines
    share, word = ranks.low_share, Kind("i", key.bits)
    highest_to_lowest = 1 << key.bits - 1 if key.family == "f" else -1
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
                owed += -(mark & 1) & share.numerator
                low = owed >> share.denominator.bit_length() - 1
                code.store(keys, code.load(keys, word, lanes) ^ -low.cast(word) & highest_to_lowest)
                code.store(marks, total)
                total += mark + (low << ranks.count_bits)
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
            mode = self._mode(present)
            return ranks.finished(mode, mode, 0, present)
        rank, has_next, share = place_among(ranks.reduction, present)
        keys = self._key(0), self._key(self._length - 1)
        if isinstance(rank, Value):
            keys = self._picked(rank, has_next)
        is_real = keys[0].kind != ranks.cell
        low, high = (numerics.mirrored(k).bits_as(ranks.cell) if is_real else k for k in keys)
        has_nan = totals is not None and ranks.passes_nan and totals >= 1 << 2 * bits
        return ranks.finished(low, high, share, present, has_nan)

    def _tally(self, tile: Tile, row: Int, column: Int) -> Value:
        code, staging, kind = self._code, tile.staging, tile.kinds[1]
        origin = tile.origin(1, row * staging.form.stride, column)
        chords = staging.chords(self._ranks.mask)

        def add(offset: Int, state: State) -> State:
            return (state[0] + tile.tap(origin, offset, kind),)

        ends = ([chord[0] + chord[end] * staging.pitch for chord in chords] for end in (1, 2))
        above, below = (
            tile.each(e, (code.value(0, kind, self._lanes),), add, _MOST_WRITTEN_OUT)[0]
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

    def _picked(self, rank: Value, has_next: Predicate) -> tuple[Value, Value]:
        """Each lane's own rank among the cells that are present, and the next if it is wanted."""
        assert self._totals is not None
        code, counter, bits = self._code, self._counter(), self._ranks.count_bits
        lows = self._totals >> bits & (1 << bits) - 1
        place = (rank + lows - self._merger.wanted.low).cast(counter)
        places = [place, place + has_next.cast(counter)] if isinstance(has_next, Value) else [place]

        def pick(number: Int, key: Value, state: State) -> State:
            reached = (own >= code.value(number, counter) for own in places)
            return tuple(select(r, key, so_far) for r, so_far in zip(reached, state, strict=True))

        picked = self._over_ranks((self._key(0),) * len(places), pick)
        return picked[0], picked[-1]


def place_among(quantile: Quantile, present: Int) -> tuple[Int, Predicate, Operand]:
    """`Quantile.place` for each lane, with whether it needs the next rank."""
    if isinstance(present, int):
        rank, known_share = quantile.place(present)
        return rank, known_share > 0, known_share
    last = larger(present - 1, 0)
    if (quantile.q, quantile.method) == (0.5, "linear"):
        return last >> 1, (last & 1).equals(1), 0.5
    exact = last.cast(I32).cast(F64) * quantile.q
    whole = exact.cast(I32)
    share = exact - whole.cast(F64)
    if quantile.method == "nearest":
        whole = numerics.round_to_integer(exact, "even", I32)
    elif quantile.method == "higher":
        whole += (share > 0).cast(I32)
    shares: dict[str, Operand] = {"linear": share, "midpoint": 0.5}
    return (
        whole.cast(last.kind),
        quantile.method in shares and share > 0,
        shares.get(quantile.method, 0),
    )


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
