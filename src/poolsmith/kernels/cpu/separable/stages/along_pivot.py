"""Long windows along the row: scans store a group's suffixes and prefixes, which are then paired.

Suffixes lie below the middle of the stage's scratch memory and prefixes above it, each as far
from the middle as its cell is from the pivot.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeAlias

from poolsmith.core.windows import ceil_div
from poolsmith.kernels.codegen.code import State
from poolsmith.kernels.codegen.vector import Int, clamp, every, select, smaller
from poolsmith.kernels.cpu.separable.dimensions import Dim
from poolsmith.kernels.cpu.separable.passes import Pass
from poolsmith.kernels.cpu.separable.rows import regular_columns, single_column
from poolsmith.kernels.cpu.separable.sizes import Form
from poolsmith.kernels.cpu.separable.stage import (
    SLACK,
    Room,
    TileDraft,
    Traits,
    spaced,
)
from poolsmith.kernels.cpu.separable.stages.pivots import Drift, Group, Pivoted, each_group

_BLOCK = 64  # vectors that are added in a row before a float32 sum moves on to a wider total
_GAP = 128  # accumulators between the two, which hold the empty suffix and prefix

_Use: TypeAlias = Callable[[Int, State], None]
"""Takes the position of a vector's first cell, and its running results."""


@dataclass(frozen=True)
class AlongPivot(Pivoted):
    @classmethod
    def suiting(cls, row: int, dim: Dim, form: Form, traits: Traits) -> Self | None:
        tuning = traits.tuning
        if dim.overlap < tuning.heavy_overlap or dim.count <= 3 or dim.cells < tuning.shortest_scan:
            return None
        return cls((row,), traits.pixels if form.dilation == 1 else 1, dim.period)

    def windows_in_group(self, kernel: Any, pace: Any) -> Any:
        most = (kernel - 2) // pace + 1
        return select(most < self.pixels, most, most // self.pixels * self.pixels)

    def fitted(self, room: Room, forms: Sequence[Form]) -> Self:
        return self

    def least_outputs(self, number: int, draft: TileDraft, least: int) -> int:
        block = self.planned_group(draft) * self.period
        return block * ceil_div(max(least, draft.tuning.shortest_row), block)

    def kept(self, draft: TileDraft) -> int:
        row, dilation = draft.extents[-1], draft.forms[-1].dilation
        cells = min(row.stop - row.start, row.size) // dilation + 1 + self.pixels
        return 2 * spaced(cells * draft.pixel)

    def emit(self, step: "Pass[AlongPivot]") -> None:
        size = self.group_size(step.tile.row)
        for at in step.rows():
            for group in each_group(step, size):
                _Scan(step, group, at).emit()


class _Scan:
    """One group of windows in one row."""

    def __init__(self, step: Pass[AlongPivot], group: Group, at: Sequence[Int]) -> None:
        tile, self._group, self._pixels = step.tile, group, step.stage.pixels
        self._tile, self._code, self._reducer = tile, tile.code, tile.reducer
        self._form, self._drift = tile.row.form, Drift(tile.reducer, tile.row.form.kernel)
        self._readers = {forward: step.source.reader(at, forward) for forward in (False, True)}
        self._write = step.sink.writer(at)
        self._pivot = group.clipped(group.pivot - 1)
        self._is_unit = self._form.stride == self._form.dilation == 1
        tiling = tile.sizes.tiling
        self._middle = tiling.kept + (tiling.capacity - tiling.kept) // (2 * SLACK) * SLACK

    def emit(self) -> None:
        group, pixels, pivot = self._group, self._pixels, self._pivot
        for place in (self._suffix(pivot), self._prefix(pivot)):
            self._tile.store(place, self._reducer.identity(self._tile.pixel))
        needed = pivot - group.clipped(group.start(0))
        self._scan(False, needed, pivot - group.low, self._keep_suffixes)
        plain = self._is_unit and every(
            group.start(0) >= group.low,
            pivot + group.count <= group.high,
            (group.count & pixels - 1) <= 0,
        )
        self._code.branch(plain, self._pair_as_scanned, self._scan_then_pair, likely=True)

    def _pair_as_scanned(self) -> None:
        """Without stride or padding, the nth prefix belongs to the nth window."""

        def pair(first: Int, prefixes: State) -> None:
            self._pair_vectors(first - self._pivot, prefixes)

        self._in_vectors(True, self._group.count, pair)

    def _scan_then_pair(self) -> None:
        code, group, pixels, pivot = self._code, self._group, self._pixels, self._pivot
        stop = group.clipped(group.start(group.count - 1) + group.kernel)
        self._scan(True, stop - pivot, group.high - pivot, self._keep_prefixes)
        begin: Int = 0
        paired: Int = 0
        if self._is_unit:
            begin = clamp(group.low - group.start(0), 0, group.count)
            end = clamp(group.high - group.pivot + 1, begin, group.count)
            paired = (end - begin) // pixels * pixels
            for window in code.loop(begin, begin + paired, pixels):
                place = self._prefix(group.start(window) + group.kernel)
                self._pair_vectors(window, self._tile.load(place, pixels * self._tile.pixel))
        for number in code.loop(0, group.count - paired):
            self._pair(number + select(number < begin, 0, paired))

    def _suffix(self, start: Int) -> Int:
        return self._middle - (self._pivot - start) * self._tile.pixel

    def _prefix(self, stop: Int) -> Int:
        return self._middle + _GAP + (stop - self._pivot - 1) * self._tile.pixel

    def _keep_suffixes(self, first: Int, suffixes: State) -> None:
        self._tile.store(self._suffix(first), suffixes)

    def _keep_prefixes(self, first: Int, prefixes: State) -> None:
        self._tile.store(self._prefix(first + 1), prefixes)

    def _scan(self, forward: bool, needed: Int, available: Int, use: _Use) -> None:
        """Outward from the pivot. Whole vectors run past the cells needed, where there are more."""
        pixels = self._pixels
        done = smaller(needed + (pixels - 1), available) // pixels * pixels
        carry = self._in_vectors(forward, done, use)
        if pixels > 1:
            carry = tuple(field.pick(range(self._tile.pixel)) for field in carry)
            self._code.fold(done, needed, carry, partial(self._step_on, forward, use, 1, []))

    def _in_vectors(self, forward: bool, cells: Int, use: _Use) -> State:
        code, reducer, drift, pixels = self._code, self._reducer, self._drift, self._pixels
        blank = reducer.identity(pixels * self._tile.pixel)
        on = partial(self._step_on, forward, use, pixels)
        if not drift.matters:
            return code.fold(0, cells, blank, partial(on, []), pixels)

        def block(first: Int, wide: State) -> State:
            stop, base = smaller(first + _BLOCK * pixels, cells), drift.narrowed(wide)
            total = code.fold(first, stop, blank, partial(on, [base]), pixels)
            return reducer.merge(wide, drift.widened(total))

        return drift.narrowed(code.fold(0, cells, drift.widened(blank), block, _BLOCK * pixels))

    def _step_on(
        self, forward: bool, use: _Use, pixels: int, base: list[State], done: Int, carry: State
    ) -> State:
        """Use a vector's running results, and give back `carry` with the whole vector in it."""
        group, reducer, pixel = self._group, self._reducer, self._tile.pixel
        first = self._pivot + done if forward else self._pivot - done - pixels
        cells = self._readers[forward](group.cell(first) * pixel, pixels * pixel)
        origin = self._pivot if forward else group.origin(0)
        running = self._running(self._keyed(cells, first - origin, 1), pixels, forward)
        use(first, reducer.merge_all([*base, carry, running]))
        return reducer.merge(carry, self._picked(running, [(pixels - 1) * forward] * pixels))

    def _running(self, cells: State, pixels: int, forward: bool) -> State:
        """Each pixel merged with all before it, or all after it, in log steps (Sklansky)."""
        reducer, half = self._reducer, 1
        while half < pixels:
            # One half of every run takes the other's total. A maximum may take itself instead.
            givers = [n // (2 * half) * 2 * half + half - forward for n in range(pixels)]
            takes = [bool(n & half) == forward for n in range(pixels)]
            idle = 0 if reducer.reduction.idempotent else pixels
            picks = [givers[n] if takes[n] else n + idle for n in range(pixels)]
            cells, half = reducer.merge(cells, self._picked(cells, picks)), 2 * half
        return cells

    def _picked(self, cells: State, pixels: Sequence[int]) -> State:
        """Those beyond the vector are the identity."""
        pixel, blank = self._tile.pixel, self._reducer.identity(cells[0].lanes)
        if pixel == 3:  # zeros would give x86's expand, which can wait for its register's last use
            blank = tuple(map(self._code.hidden, blank))
        lanes = [n * pixel + part for n in pixels for part in range(pixel)]
        return tuple(a.pick(lanes, b) for a, b in zip(cells, blank, strict=True))

    def _keyed(self, cells: State, tap: Int, step: int) -> State:
        """With the first pixel's keys moved by `tap`, and each later one's by `step` more."""
        key, pixel = self._reducer.arithmetic.key, self._tile.pixel
        if key is None:
            return cells
        steps = self._code.vector([lane // pixel * step for lane in range(cells[0].lanes)], key)
        return self._reducer.at_tap(cells, steps + self._code.value(tap, key), self._form.key_shift)

    def _paired(self, window: Int, suffix: State, prefix: State) -> tuple[State, State]:
        """The two with keys that count from the window's own origin."""
        origin = self._group.origin(window)
        suffix = self._keyed(suffix, self._group.origin(0) - origin, -1)
        return suffix, self._keyed(prefix, self._pivot - origin, -1)

    def _pair_vectors(self, window: Int, prefixes: State) -> None:
        tile, pixels, output = self._tile, self._pixels, self._group.output(window)
        suffixes = tile.load(self._suffix(self._group.start(window)), pixels * tile.pixel)
        columns = regular_columns(tile, output, pixels)
        merged = self._reducer.merge(*self._paired(window, suffixes, prefixes))
        self._write(output * tile.pixel, merged, columns)

    def _pair(self, window: Int) -> None:
        tile, group, reducer = self._tile, self._group, self._reducer
        start, stop = (group.clipped(group.start(window) + taps) for taps in (0, group.kernel))
        parts = (tile.load(p, tile.pixel) for p in (self._suffix(start), self._prefix(stop)))
        suffix, prefix = self._paired(window, *parts)
        if reducer.arithmetic.key:  # the identity's key has moved, and might now win a tie
            suffix = reducer.only_if(start < self._pivot, suffix)
        output = group.output(window)
        self._write(output * tile.pixel, reducer.merge(suffix, prefix), single_column(tile, output))
