"""Maxima, minima and sums over a footprint, at a cost that grows with its outline.

A footprint is runs down its columns, its *chords*. Chords that nest form a chain, in which each is
the one before and a few more rows. A row of partial results is kept for each distinct chord, and a
window then takes one shifted load for each of its own:

    . x .     chain: row 1, then rows 0 to 2
    x x x     window: short[0], long[1], short[2]
    . x .
"""

from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from poolsmith.core.dtypes import is_float
from poolsmith.core.pool import Pool
from poolsmith.core.reductions import Missing, Skipping
from poolsmith.kernels.codegen.arithmetic import Arithmetic, WindowBounds, arithmetic_for, avoided
from poolsmith.kernels.codegen.code import Code, State
from poolsmith.kernels.codegen.missing import avoiding, is_absent
from poolsmith.kernels.codegen.reducer import Reducer
from poolsmith.kernels.codegen.vector import F32, F64, Int, Kind, Value, known, select, smaller
from poolsmith.kernels.cpu.direct.staging import Block, Staging
from poolsmith.kernels.cpu.direct.tile import Tile

_MOST_WRITTEN_OUT = 160
_LONGEST_NARROW_SUM = 1024
_CHAINS = 4
_OFFSET_BITS = 32


class Chords(NamedTuple):
    arithmetic: Arithmetic
    mask: bytes
    divisor: int
    unfit: Missing | None
    """Cells that it leaves to a careful kernel."""

    @classmethod
    def of(cls, pool: Pool, cells: int, mask: bytes, careful: bool) -> "Chords":
        """A careful average takes from its divisor each tap that is missing, or is not counted."""
        reduction = pool.reduction if careful else pool.reduction.plain
        missing = pool.reduction.missing
        if careful and reduction.divides:
            reduction = Skipping(reduction.plain, missing or Missing(nan=False, fewest=0))
        padded = tuple(replace(w, counted=(-1, w.size)) for w in pool.windows)
        stand_in = replace(pool, reduction=reduction, windows=padded, empty=0)
        chosen = arithmetic_for(stand_in, WindowBounds(cells, cells))._replace(nan_safe=careful)
        if chosen.nans:
            chosen = chosen._replace(total=F32, nans=0)
        if chosen.total == F32 and reduction.linear and cells > _LONGEST_NARROW_SUM:
            chosen = chosen._replace(total=F64, quotient=F64)
        if missing and reduction.is_average:
            chosen = chosen._replace(avoided=avoided(missing, pool.result_type))
        minds_nan = is_float(pool.dtype) and (reduction.selects or pool.reduction.skips_nan)
        unfit = Missing(minds_nan, missing and missing.value)
        reports = not careful and (unfit.nan or unfit.value is not None)
        return cls(chosen, mask, pool.divisor or cells, unfit if reports else None)

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return self.arithmetic.kinds

    def staged(self, code: Code, cell: Value) -> State:
        return Reducer(code, self.arithmetic).lift(cell)

    def absent(self, code: Code, lanes: int) -> State:
        fields, tally = Reducer(code, self.arithmetic).identity(lanes), self.arithmetic.tally
        if tally and tally.missing_shift:
            return fields[0], fields[1].like(1 << tally.missing_shift)
        return fields

    def is_unfit(self, cell: Value) -> Value | None:
        return self.unfit and is_absent(self.unfit, cell)

    def block(self, staging: Staging) -> Block:
        return Block(1, shifts=True)

    def scratch_bytes(self, staging: Staging) -> int:
        size = sum(kind.size for kind in self.kinds)
        return (_program(staging, self.mask).chords + 2) * (staging.pitch + staging.lanes) * size

    def emit(self, tile: Tile) -> None:
        code, staging, reducer = tile.code, tile.staging, Reducer(tile.code, self.arithmetic)
        program, lanes = _program(staging, self.mask), tile.lanes
        room = (program.chords + 2) * (staging.pitch + lanes)
        kept = [
            (tile.own + room * sum(k.size for k in self.kinds[:n]), kind)
            for n, kind in enumerate(self.kinds)
        ]
        divides = self.arithmetic.quotient and reducer.reduction.divides
        divisors = reducer.divisor([self.divisor]) if divides else ()

        def grow(first: Int, column: Int, step: Int, so_far: State) -> State:
            offset = step & (1 << _OFFSET_BITS) - 1
            opens = step >> _OFFSET_BITS & 1
            slot = step >> _OFFSET_BITS + 1
            places = (
                plane + (first + offset) * k.size
                for plane, k in zip(tile.planes, self.kinds, strict=True)
            )
            cells = tuple(
                code.load(place, kind, lanes)
                for place, kind in zip(places, self.kinds, strict=True)
            )
            if not known(opens, 1):
                pairs = zip(cells, reducer.merge(so_far, cells), strict=True)
                cells = tuple(select(opens > 0, *pair) for pair in pairs)
            for (base, kind), field in () if known(slot, 0) else zip(kept, cells, strict=True):
                code.store(base + (slot * staging.pitch + column) * kind.size, field)
            return cells

        def gather(column: Int, offset: Int, chains: State) -> State:
            cells = tuple(
                tile.tap(base + column * (tile.spacing * k.size), offset, k) for base, k in kept
            )
            is_full = len(chains) == _CHAINS * len(cells) or not isinstance(offset, int)
            return (
                (*chains[len(cells) :], *reducer.merge(chains[: len(cells)], cells))
                if is_full
                else (*chains, *cells)
            )

        blank = reducer.identity(lanes)
        for row in code.loop(0, tile.rows):
            for column in code.loop(0, smaller(tile.width, staging.width), lanes):
                first = row * (staging.form.stride * staging.pitch) + column
                tile.each(program.steps, blank, partial(grow, first, column), _MOST_WRITTEN_OUT)
            for column in tile.columns():
                start = blank if len(program.taps) > _MOST_WRITTEN_OUT else ()
                add = partial(gather, column)
                chains = tile.each(program.taps, start, add, _MOST_WRITTEN_OUT)
                window = reducer.merge_all(
                    [chains[n : n + len(blank)] for n in range(0, len(chains), len(blank))]
                )
                result = reducer.finish(window, divisors, tile.result.kind).cast(tile.result.kind)
                if not reducer.reduction.missing:  # though no cell was, the result may look so
                    result = avoiding(self.arithmetic.avoided, result)
                tile.store(row, column, result)


class _Program(NamedTuple):
    chords: int
    steps: list[int]
    """For each row that a chain adds: its offset, whether it opens the chain, and the slot that
    is then kept, or 0."""
    taps: list[int]
    """Each chord's offset among the kept rows."""


@lru_cache(16)
def _program(staging: Staging, mask: bytes) -> _Program:
    chords = [
        (*divmod(offset, staging.slab), start, stop) for offset, start, stop in staging.chords(mask)
    ]
    chains: dict[int, list[list[range]]] = {}
    for slab, rows in sorted(
        {(s, range(a, b)) for s, _, a, b in chords}, key=lambda c: (c[0], len(c[1]), c[1].start)
    ):
        inside = [
            c for c in chains.setdefault(slab, []) if c[-1].start in rows and c[-1][-1] in rows
        ]
        if not inside:
            chains[slab].append([])
        max(inside or chains[slab][-1:], key=lambda chain: len(chain and chain[-1])).append(rows)
    slots, steps, pitch = dict[tuple[int, range], int](), [], staging.pitch * staging.form.dilation
    for slab, chain in [(key, each) for key in chains for each in chains[key]]:
        for before, rows in zip([range(0), *chain], chain, strict=False):
            added = [slab * staging.slab + row * pitch for row in rows if row not in before]
            slots[slab, rows] = len(slots) + 1
            added[0] |= (not before) << _OFFSET_BITS
            added[-1] |= len(slots) << _OFFSET_BITS + 1
            steps += added
    taps = [slots[slab, range(a, b)] * staging.pitch + tap for slab, tap, a, b in chords]
    return _Program(len(slots), steps, taps)
