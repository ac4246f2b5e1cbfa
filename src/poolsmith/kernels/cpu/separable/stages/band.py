"""A few neighbouring output rows, whose windows share the input rows that they load."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

from poolsmith.core.windows import ceil_div
from poolsmith.kernels.codegen.code import State
from poolsmith.kernels.codegen.vector import Int, Predicate, every, known, larger, select, smaller
from poolsmith.kernels.cpu.separable.dimensions import Dim
from poolsmith.kernels.cpu.separable.passes import Pass
from poolsmith.kernels.cpu.separable.rows import Input
from poolsmith.kernels.cpu.separable.sizes import Form
from poolsmith.kernels.cpu.separable.stage import Stage, Traits, power_of_two
from poolsmith.kernels.cpu.tuning import Tuning


@dataclass(frozen=True)
class Banded(Stage):
    """A stage that moves along its last dimension, and merges short windows along the others."""

    band: int = 1
    """The output rows that are computed together."""
    before: int = 0
    """The padding ahead of the row's first cell."""

    def taking(
        self,
        outer: Sequence[int],
        tallest: int,
        forms: Sequence[Form],
        traits: Traits,
        heavy: bool = False,
    ) -> Self:
        """The same stage, with as many of the last `outer` dimensions as have short windows.

        Those that overlap heavily are left to a pivot, unless `heavy`.
        """
        tuning, fused, taps = traits.tuning, list[int](), 1
        for number in reversed(outer):
            form = forms[number]
            taps *= form.kernel
            if not 0 < taps <= tuning.most_band_taps:
                break
            if form.kernel >= tuning.heavy_overlap * form.stride and not heavy:
                break
            fused.insert(0, number)
        band = 1
        if fused and not traits.has_keys and forms[fused[-1]].dilation == 1:
            last = forms[fused[-1]]
            # Windows that share only some of their rows gain little, unless a row costs much.
            dear = traits.converts or len(fused) > 1
            sharing = ceil_div(last.kernel, last.stride) if dear else last.kernel // last.stride
            band = power_of_two(min(sharing, tallest, tuning.tallest_band))
        return replace(self, dims=(*fused, *self.dims), band=band)

    def streams(self, dims: Sequence[Dim], forms: Sequence[Form]) -> int:
        rows = super().streams(dims, forms)
        return rows + self.band - 1 if rows > 1 else 1

    def whole_bands(self, outputs: int) -> int:
        return ceil_div(outputs, self.band) * self.band

    def widest_step(self, tuning: Tuning) -> int:
        return self.pixels


class _Tap(NamedTuple):
    """Where one tap lies along one dimension."""

    position: Int
    """Moved onto the nearest cell if it is padding, so that it can always be loaded."""
    is_cell: Predicate
    key: Int
    prefetches: int


def each_band(
    step: Pass[Banded],
    across: Sequence[int],
    steps: dict[int, int | None],
    emit: Callable[["Band"], None],
    unroll: int = 1,
) -> None:
    """Loop over a tile's bands, and over its other dimensions by `steps`."""
    tile = step.tile

    def emit_at(at: Sequence[Int], inner: bool) -> None:
        emit(Band(step, across, at, inner))

    # Borders cost a sum masks and divisors, so once sizes are hot they get code of their own.
    apart = isinstance(tile.row.extent.size, int) and not tile.reducer.reduction.idempotent
    for at in step.rows(steps | dict.fromkeys(across[-1:], step.stage.band), (), unroll):
        arms = partial(emit_at, at, True), partial(emit_at, at, False)
        tile.code.branch(apart and _is_inner(step, across, at), *arms, likely=True)


def _is_inner(step: Pass[Banded], across: Sequence[int], at: Sequence[Int]) -> Predicate:
    """Whether a band lies within its tile, and its windows have no padding and whole divisors."""
    tests = []
    for number in across:
        axis, rows = step.tile.axes[number], step.stage.band if number == across[-1] else 1
        (start, length), first, last = step.runs[number], at[number], at[number] + (rows - 1)
        tests += [rows == 1 or last < start + length, axis.is_inside(first), axis.is_inside(last)]
        tests.append(not axis.form.divides or axis.is_counted(first, rows))
    return every(*tests)


class Band:
    """The windows at `at` along the `across` dimensions, and the next few along the last."""

    def __init__(
        self, step: Pass[Banded], across: Sequence[int], at: Sequence[Int], inner: bool
    ) -> None:
        """`inner` promises what `_is_inner` tests."""
        self.inner = inner
        self._step, self._across, self._at = step, across, at
        self._rows, self._reducer = step.stage.band, step.tile.reducer
        self._taps = [self._along(number) for number in across]
        forms = [step.tile.axes[number].form for number in across]
        shifts = [form.key_shift for form in forms]
        self._in_order = (
            isinstance(step.source, Input)
            and shifts == sorted(shifts, reverse=True)
            and all(form.dilation == 1 for form in forms)
        )
        self.loads = math.prod(map(len, self._taps))

    def outputs(self) -> list[list[Int]]:
        """Each row's position. Those beyond the tile repeat its last, so write them first."""
        rows = [list(self._at) for _ in range(self._rows)]
        for offset, row in list(enumerate(rows))[1:]:
            number = self._across[-1]
            start, length = self._step.runs[number]
            row[number] += offset
            if not self.inner and (not isinstance(length, int) or length % self._rows):
                row[number] = smaller(row[number], start + (length - 1))
        return rows

    def read(
        self,
        moved: dict[int, Int],
        position: Int,
        lanes: int,
        count: "Int | None" = None,
        prefetches: bool = True,
        inside: bool = False,
    ) -> State:
        """One partial result for each row, end to end. Only the first read of each prefetches."""
        reducer = self._reducer

        def load(taps: Sequence[_Tap]) -> State:
            places = {n: tap.position for n, tap in zip(self._across, taps, strict=True)} | moved
            row = [places.get(number, place) for number, place in enumerate(self._at)]
            ahead = prefetches * math.prod(tap.prefetches for tap in taps)
            cells = self._step.source.reader(row, ahead, inside)(position, lanes, count)
            cells = reducer.at_tap(cells, sum(tap.key for tap in taps), 0)
            return reducer.only_if(every(*(tap.is_cell for tap in taps)), cells)

        if self._rows == 1:
            rows = [load(taps) for taps in itertools.product(*self._taps)]
            return reducer.merge_all(rows, self._in_order)
        *others, last = self._taps
        rows = [
            reducer.merge_all([load((*taps, tap)) for taps in itertools.product(*others)])
            for tap in last
        ]
        form = self._step.tile.axes[self._across[-1]].form
        group = min(power_of_two(ceil_div(form.kernel, form.stride)), self._rows)
        windows = []
        # A group's windows are an end of its first, and a start of the rows after that:
        #   rows      0 1 2 3 | 4 5
        #   window 0  e e e e |
        #   window 1    e e e | s
        #   window 2      e e | s s
        for first in range(0, self._rows * form.stride, group * form.stride):
            head, rest = rows[first:][: form.kernel], rows[first + form.kernel :]
            ends = list(itertools.accumulate(head[::-1], lambda b, a: reducer.merge(a, b)))
            starts = list(itertools.accumulate(rest[: (group - 1) * form.stride], reducer.merge))
            windows += [
                reducer.merge(ends[-1 - skipped], starts[skipped - 1]) if skipped else ends[-1]
                for skipped in range(0, group * form.stride, form.stride)
            ]
        return tuple(field for window in windows for field in window)

    def _rows_adjoin(self, number: int) -> bool:
        """Whether the stage reads whole rows that follow each other in memory along a dimension."""
        tile = self._step.tile
        axis, row = tile.axes[number], tile.row.extent
        return (
            self._step.stage.dims[-2:] == (number, len(tile.axes) - 1)
            and axis.form.dilation == 1
            and isinstance(row.size, int)
            and isinstance(row.count, int)
            and known(
                axis.extent.strides[0],
                (row.border or (row.size,))[0] * tile.pixel * tile.recipe.elements[0].size,
            )
            and known(tile.row.outputs.length, row.count)
        )

    def _along(self, number: int) -> list[_Tap]:
        axis, output = self._step.tile.axes[number], self._at[number]
        form, size = axis.form, axis.extent.size
        rows = self._rows if number == self._across[-1] else 1
        length = self._step.runs[number].length
        # Only a tile that ends inside a band reads beyond its halo.
        exact = rows == 1 or (isinstance(length, int) and length % rows == 0)
        stop = size if exact else axis.cells.start + axis.cells.length
        # A tile of nothing but padding has no cell in scratch memory, so its first row stands in.
        nearest = stop - 1
        if not isinstance(self._step.source, Input):
            nearest = larger(nearest, axis.cells.start)
        start, taps = axis.start(output), []
        fresh = range(max(form.kernel - form.stride, 0), form.kernel + (rows - 1) * form.stride)
        # Prefetches run best in address order, so one of a few short rows makes them for all.
        adjoin = self._rows_adjoin(number) and (
            len(fresh) * axis.extent.strides[0] <= self._step.tile.tuning.cached_bytes
        )
        for tap in range(fresh.stop):
            cell = tap * form.dilation
            prefetches = len(fresh) * (tap == fresh.start) if adjoin else int(tap in fresh)
            inner = self.inner or (form.unpadded and tap < form.kernel)
            low = inner or form.unpadded or (axis.start(0) + cell >= 0) is True or start + cell >= 0
            last = axis.start(axis.extent.count - (rows if exact else 1)) + cell
            always = (last < size) is True and (exact or tap < form.kernel)
            high = inner or always or start + cell < stop
            position = select(low, select(high, start + cell, nearest), 0)
            # The nearest cell is in the window anyway, and a maximum may see a cell twice.
            if self._reducer.reduction.idempotent and form.dilation == 1:
                key = tap if low is high is True else position - start
                taps.append(_Tap(position, True, key * (1 << form.key_shift), prefetches))
            else:
                taps.append(_Tap(position, every(low, high), tap << form.key_shift, prefetches))
        return taps
