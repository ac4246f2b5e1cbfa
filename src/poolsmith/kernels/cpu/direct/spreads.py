"""Variances. Each row's patch is reduced as it is loaded, and long windows share rows by van Herk's
method: the windows of a group all hold one row, the *pivot*, whose anchor then serves them all.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from poolsmith.core.dtypes import DType, is_float
from poolsmith.core.reductions import Maths, Missing, Variance
from poolsmith.kernels.codegen import numerics
from poolsmith.kernels.codegen.code import Code, State
from poolsmith.kernels.codegen.missing import is_absent
from poolsmith.kernels.codegen.vector import (
    F32,
    F64,
    Int,
    Kind,
    Value,
    clamp,
    larger,
    select,
    smaller,
)
from poolsmith.kernels.cpu.direct.results import as_result, marked
from poolsmith.kernels.cpu.direct.spacing import Spacing
from poolsmith.kernels.cpu.direct.staging import Block, Staging
from poolsmith.kernels.cpu.direct.tile import Tile

WIDEST_PATCH = 48
"""Beyond it, the separable kernel's constant cost is lower."""
_MOST_NARROW = 32  # terms that float32 adds to within 1e-5, however far their anchor lies out
_MOST_IN_ONE = 16  # cells of a window that shares nothing with its neighbours
_LARGEST_NARROW = 2.0**58  # whose squares it can add up
_FEWEST_SHARED = 3
_MATHS = Maths(numerics.power, select, numerics.add_product, lambda _, a, b: a + b)

_Partial = tuple[Any, ...]


class Spreads(NamedTuple):
    reduction: Variance
    missing: Missing | None
    kind: Kind
    """Of a staged cell: float32 if that holds the cells and the result, or bytes' exact sums."""
    result: DType
    mask: bytes | None
    careful: bool
    """Whether it takes absent cells, and works in float64 throughout."""

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return (self.kind,) * (1 + self.careful)

    @property
    def is_narrow(self) -> bool:
        """Whether float32's rounding is good enough."""
        return self.kind == F32 and is_float(self.result) and self.result.itemsize <= 4

    def staged(self, code: Code, cell: Value) -> State:
        if not self.careful:
            return (cell.cast(self.kind),)
        absent, value = is_absent(self.missing or Missing(nan=False), cell), cell.cast(self.kind)
        return select(absent, 0, value), select(absent, 0, value.like(1))

    def absent(self, code: Code, lanes: int) -> State:
        return (code.value(0, self.kind, lanes),) * len(self.kinds)

    def is_unfit(self, cell: Value) -> Value | None:
        tests = [is_absent(self.missing, cell)] if self.missing else []
        if cell.kind == self.kind == F32:
            tests.append(abs(cell) > _LARGEST_NARROW)
        return reduce(Value.__or__, tests) if tests and not self.careful else None

    def is_one_patch(self, staging: Staging) -> bool:
        form, patch = staging.form, staging.slabs * len(staging.across)
        return self.mask is not None or form.dilation > 1 or form.kernel * patch <= _MOST_IN_ONE

    def group(self, staging: Staging) -> int:
        windows = (staging.form.kernel - 1) // staging.form.stride + 1
        return 1 if self.is_one_patch(staging) or windows < _FEWEST_SHARED else windows

    def block(self, staging: Staging) -> Block:
        in_place = not (self.careful or staging.overlaps or staging.transposed)
        in_place = in_place and len(staging.taps(self.mask)) <= _MOST_IN_ONE
        return Block(
            self.group(staging), reach=Spacing(staging, self.kind).reach if in_place else 0
        )

    def scratch_bytes(self, staging: Staging) -> int:
        if self.group(staging) == 1:
            return 0
        has_patches = staging.slabs * len(staging.across) > 1
        return (self.group(staging) + has_patches * staging.height) * 4 * staging.lanes * F64.size

    def emit(self, tile: Tile) -> None:
        by_rows = self.is_one_patch(tile.staging)
        for row in tile.code.loop(0, tile.rows) if by_rows else ():
            for column in tile.columns():
                _Column(self, tile, column).emit_patch(row)
        for column in () if by_rows else tile.columns():
            _Column(self, tile, column).emit()


class _Column:
    def __init__(self, spreads: Spreads, tile: Tile, column: Int) -> None:
        self._spreads, self._tile, self._code, self._column = spreads, tile, tile.code, column
        self._form, self._group = tile.staging.form, spreads.group(tile.staging)
        self._merge = partial(spreads.reduction.merge, maths=_MATHS)
        self._patch, self._size = tile.staging.patch(), tile.lanes * F64.size
        self._cells = self._form.kernel * len(self._patch)
        # Without absent cells, every count is known and a group has one anchor.
        self._varying = (0, 1, 2, 3) if spreads.careful else (2, 3)
        by_rows = not (spreads.careful or spreads.is_one_patch(tile.staging))
        self._centres = by_rows and spreads.is_narrow and 1 < len(self._patch) <= _MOST_NARROW
        narrow = self._centres and self._form.kernel <= _MOST_NARROW // 2  # in one chain
        self._kind = spreads.kind if narrow else F64

    def emit_patch(self, row: Int) -> None:
        taps = self._tile.staging.taps(self._spreads.mask)
        self._write(row, self._over(row * self._form.stride, taps))

    def emit(self) -> None:
        code, tile, form = self._code, self._tile, self._form
        if self._group > 1:
            row_at = self._kept_rows()
            for first in code.loop(0, tile.rows, self._group):
                self._from_pivot(first, row_at)
            return
        for row in code.loop(0, tile.rows):
            first = row * form.stride
            head = self._row(first)

            def add(number: Int, so_far: State, head: _Partial = head) -> State:
                return self._added(head, so_far, self._row(number))

            rest = code.fold(
                first + 1, first + form.kernel, self._state(self._from(head, head)), add
            )
            self._write(row, self._whole(head, rest, self._cells))

    def _row(self, row: Int) -> _Partial:
        """Where it `_centres`: an anchor, a count, the mean less the anchor, and the squares about
        the mean. What cancels down the rows then grows with their number, not with the cells'."""
        anchor, count, total, squares = whole = self._over(row, self._patch)
        if not self._centres:
            return whole
        mean = total * (1 / count)
        return anchor, count, mean, numerics.add_product(squares, -mean, total)

    def _from(self, head: _Partial, row: _Partial) -> _Partial:
        """A row's partial result, in a group that is anchored at `head`."""
        head, row = (_cast(fields, self._kind) for fields in (head, row))
        if not self._centres:
            return row
        return (row[0] - head[0]) + (row[2] - head[2]), row[1], 0, row[3]

    def _over(self, row: Int, offsets: Sequence[int]) -> _Partial:
        """The partial result of some taps, which count from the start of a row."""
        tile, spreads = self._tile, self._spreads
        origins = [tile.origin(field, row, self._column) for field in range(len(tile.kinds))]

        def lifted(offset: Int) -> _Partial:
            cell, *count = (tile.tap(origin, offset, spreads.kind) for origin in origins)
            return cell, count[0] if count else 1, 0, 0

        if len(offsets) > WIDEST_PATCH:
            head = _cast(lifted(offsets[0]))
            rest = tile.each(
                offsets[1:], self._state(head), lambda n, s: self._added(head, s, lifted(n)), 0
            )
            return self._whole(head, rest, len(offsets))
        taps = [lifted(offset) for offset in offsets]
        if spreads.careful or spreads.kind == F64:
            return reduce(self._merge, map(_cast, taps))
        pieces = -(-len(taps) // _MOST_NARROW)
        parts = [self._narrow([tap[0] for tap in taps[n::pieces]]) for n in range(pieces)]
        return reduce(self._merge, map(_cast, parts)) if pieces > 1 else parts[0]

    def _narrow(self, cells: Sequence[Value]) -> _Partial:
        """In float32. The middle one of three cells is seldom an outlier, so little cancels."""
        if len(cells) <= 5:
            return reduce(self._merge, [(cell, 1, 0, 0) for cell in cells])
        first, last = cells[0], cells[-1]
        anchor = clamp(cells[len(cells) // 2], smaller(first, last), larger(first, last))
        halves = (
            reduce(self._merge, [(c, 1, 0, 0) for c in cells[n::2]], (anchor, 1, 0, 0))
            for n in (0, 1)
        )
        (*_, total, squares), (*_, rest, others) = halves
        return anchor, len(cells), total + rest, squares + others

    def _state(self, partial: _Partial) -> State:
        return tuple(
            self._code.value(partial[n], self._kind, self._tile.lanes) for n in self._varying
        )

    def _whole(self, head: _Partial, state: State, count: int) -> _Partial:
        if self._spreads.careful:
            return state
        return 0 if self._centres else head[0].cast(F64), count, *state

    def _added(self, head: _Partial, state: State, more: _Partial) -> State:
        return self._state(self._merge(self._whole(head, state, 1), self._from(head, more)))

    def _kept_rows(self) -> Callable[[Int], _Partial]:
        """Each row serves a suffix and a prefix, so a patch of several cells is reduced ahead."""
        if len(self._patch) == 1:
            return self._row
        code, first = self._code, self._tile.own + self._group * 4 * self._size

        def places(row: Int) -> dict[int, Int]:
            held = [n for n, field in enumerate(model) if isinstance(field, Value)]
            size = model[0].kind.size * self._tile.lanes
            return {n: first + (row * len(held) + place) * size for place, n in enumerate(held)}

        def kept(row: Int) -> _Partial:
            at = places(row)
            return tuple(
                code.load(at[n], f.kind, f.lanes) if n in at else f for n, f in enumerate(model)
            )

        for row in code.loop(0, self._tile.height):
            model = self._row(row)
            for number, place in places(row).items():
                code.store(place, model[number])
        return kept

    def _from_pivot(self, first: Int, row_at: Callable[[Int], _Partial]) -> None:
        code, tile, (kernel, stride, *_) = self._code, self._tile, self._form
        top, last = first * stride, self._group - 1
        head = _cast(row_at(top + (kernel - 1)), self._kind)

        def with_rows(start: Int, count: int, so_far: State) -> State:
            def add(offset: Int, state: State) -> State:
                return self._added(head, state, row_at(start + offset))

            return code.fold(0, count, so_far, add, unroll=2)

        def places(window: Int) -> list[Int]:
            return [
                tile.own + (window * len(self._varying) + n) * self._size
                for n in range(len(self._varying))
            ]

        def keep(window: Int, suffix: State) -> State:
            for place, field in zip(places(window), suffix, strict=True):
                code.store(place, field)
            return suffix

        def climb(number: Int, suffix: State) -> State:
            return keep(last - number, with_rows(top + (last - number) * stride, stride, suffix))

        def descend(window: Int, prefix: State) -> State:
            suffix = tuple(code.load(place, self._kind, tile.lanes) for place in places(window))
            if self._spreads.careful:
                self._write(first + window, self._merge(suffix, prefix))
            else:
                sums = tuple(map(Value.__add__, suffix, prefix))
                self._write(first + window, self._whole(head, sums, self._cells))
            # The last window's rows lie beyond the tile, and are never used.
            return with_rows(top + kernel + smaller(window, last - 1) * stride, stride, prefix)

        pivot = self._state(self._from(head, head))
        suffix = keep(last, with_rows(top + last * stride, kernel - 1 - last * stride, pivot))
        code.fold(1, self._group, suffix, climb, unroll=_MOST_IN_ONE)
        windows = (
            self._group if self._group <= _MOST_IN_ONE else smaller(tile.rows - first, self._group)
        )
        code.fold(0, windows, self._state((0, 0, 0, 0)), descend, unroll=_MOST_IN_ONE)

    def _write(self, row: Int, partial: _Partial) -> None:
        spreads, reduction = self._spreads, self._spreads.reduction
        value = Variance(reduction.ddof).finish(
            partial if spreads.is_narrow else _cast(partial), 1, 1, _MATHS
        )
        value = value.cast(F32) if spreads.is_narrow and not spreads.careful else value
        result = as_result(value.intrinsic("sqrt") if reduction.root else value, spreads.result)
        too_few = spreads.missing is not None and partial[1] < spreads.missing.fewest
        self._tile.store(
            row, self._column, marked(result, spreads.result, spreads.missing, too_few, False)
        )


def _cast(partial: _Partial, kind: Kind = F64) -> _Partial:
    return tuple(field.cast(kind) if isinstance(field, Value) else field for field in partial)
