"""Long windows down the rows: suffixes climb from a group's pivot, and prefixes descend from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from poolsmith.core.windows import ceil_div
from poolsmith.kernels.codegen.code import State
from poolsmith.kernels.codegen.vector import Int, every, known
from poolsmith.kernels.cpu.separable.dimensions import Dim
from poolsmith.kernels.cpu.separable.passes import Pass
from poolsmith.kernels.cpu.separable.rows import Input
from poolsmith.kernels.cpu.separable.sizes import Form
from poolsmith.kernels.cpu.separable.stage import Room, TileDraft, Traits, power_of_two
from poolsmith.kernels.cpu.separable.stages.pivots import Drift, Group, Pivoted, each_group
from poolsmith.kernels.cpu.tuning import PAGE


@dataclass(frozen=True)
class DownPivot(Pivoted):
    @classmethod
    def suiting(cls, number: int, dim: Dim, traits: Traits) -> Self | None:
        suits = dim.overlap >= traits.tuning.heavy_overlap and dim.count > 3
        return cls((number,), traits.lanes, dim.period) if suits else None

    def windows_in_group(self, kernel: Any, pace: Any) -> Any:
        return (kernel - 1) // pace + 1

    def streams(self, dims: Sequence[Dim], forms: Sequence[Form]) -> int:
        return 1

    def reads_whole_pixels(self, traits: Traits) -> bool:
        return traits.pixel <= traits.tuning.most_channels  # with more, `kept` could be too little

    def fitted(self, room: Room, forms: Sequence[Form]) -> Self:
        if room.mirrored:
            return self.in_whole_pixels(room)
        few = room.shortest == room.tile <= 2 * self.pixels and room.dense
        if few and not forms[-1].pooled:  # a table's columns, in one visit to each row
            return self.with_pixels(room.shortest)
        return super().fitted(room, forms).with_chains(room)

    def least_outputs(self, number: int, draft: TileDraft, least: int) -> int:
        block = self.planned_group(draft) * self.period
        return block * ceil_div(least, 2 * block)

    def kept(self, draft: TileDraft) -> int:
        most = max(draft.outputs[self.dims[0]], draft.tuning.held_suffixes)
        return min(self.planned_group(draft), most) * self.pixels * draft.tuning.far_chains

    def emit(self, step: "Pass[DownPivot]") -> None:
        _each_column(step)


def _each_column(step: Pass[DownPivot]) -> None:
    tile, (number,) = step.tile, step.stage.dims
    start, length = (bound * tile.pixel for bound in step.runs[-1])
    size = step.stage.group_size(tile.axes[number])
    small = isinstance(size, int) and size * len(tile.reducer.kinds) <= tile.tuning.held_suffixes
    held = small and isinstance(length, int) and length <= tile.tuning.longest_held_row
    lanes = step.stage.pixels if held else step.widened(length, _column_vectors(step))
    for at in step.rows({number: None}):
        for group in each_group(step, size, unroll=3 if held else 1):
            for position in tile.code.cover(start, length, lanes):
                column = _Column(step, group, at, position, lanes, held)
                emit = partial(column.emit, size if small else group.count)
                # Testing each row is much of the work of a narrow table.
                narrow = known(length, lanes) and not small and step.stage.pixels == lanes
                tile.code.branch(narrow and group.is_inside(), partial(emit, True), emit, True)


def _column_vectors(step: Pass[DownPivot]) -> int:
    """Rows that lie pages apart, or evict each other, should be visited as seldom as can be."""
    tile, axis = step.tile, step.tile.axes[step.stage.dims[0]]
    pitch, doubled = axis.extent.strides[0], Drift(tile.reducer, axis.form.kernel).matters
    if not (isinstance(step.source, Input) and isinstance(pitch, int)):
        return tile.tuning.chains
    far = abs(pitch) >= PAGE or pitch % (PAGE // 2) == 0
    most = min(tile.tuning.far_chains, tile.code.machine.registers // 2) >> doubled
    return most if far else tile.tuning.chains


class _Column:
    """One vector's worth of columns, down the windows of one group."""

    def __init__(
        self,
        step: Pass[DownPivot],
        group: Group,
        at: Sequence[Int],
        position: Int,
        lanes: int,
        held: bool,
    ) -> None:
        self._step, self._group, self._at = step, group, at
        self._position, self._lanes, self._held = position, lanes, held
        self._tile, self._reducer, self._number = step.tile, step.tile.reducer, step.stage.dims[0]
        self._form = step.tile.axes[self._number].form
        self._drift = Drift(self._reducer, self._form.kernel)
        is_part = lanes * self._reducer.kinds[0].bits < step.tile.code.machine.vector_bits
        self._room = power_of_two(2 * lanes - 1) if is_part else lanes
        """For a suffix in scratch memory, where a whole vector is quicker to store than a part."""
        self._suffixes: dict[int, State] = {}
        self._inside = False

    def emit(self, windows: Int, inside: bool = False) -> None:
        """`windows` is at least the group's count. If suffixes are held, it is a number.

        `inside` promises that it is the count, and that every row is a cell.
        """
        self._inside = inside
        code, group, reducer, drift = self._tile.code, self._group, self._reducer, self._drift
        blank, last = drift.widened(reducer.identity(self._lanes)), windows - 1

        def climb(window: Int, rows: Int, suffix: State) -> State:
            suffix = self._seen_from(suffix, group.origin(window + 1), group.origin(window))
            suffix = self._with_rows(suffix, group.start(window), rows, group.origin(window), False)
            self._keep(window, drift.narrowed(suffix))
            return suffix

        def descend(window: Int, prefix: State) -> State:
            first = group.pivot + (window - 1) * group.pace
            prefix = self._with_rows(prefix, first, group.pace, group.clipped(group.pivot), True)
            origin = group.clipped(group.pivot), group.origin(window)
            later = self._seen_from(drift.narrowed(prefix), *origin)
            self._write(window, reducer.merge(self._kept(window), later))
            return prefix

        suffix = climb(last, group.kernel - last * group.pace, blank)
        unroll = self._tile.tuning.held_suffixes if self._held else 1
        suffix = code.fold(
            0, last, suffix, lambda n, so_far: climb(last - 1 - n, group.pace, so_far), 1, unroll
        )
        self._write(0, drift.narrowed(suffix))
        if not self._held:
            code.fold(1, group.count, blank, descend)
            return
        prefix = blank
        for window in code.loop(1, windows, unroll=unroll):
            arms = partial(descend, window, prefix), partial(tuple, prefix)
            prefix = code.branch(group.count > window, *arms, likely=True)

    def _seen_from(self, partial: State, origin: Int, earlier: Int) -> State:
        if self._reducer.arithmetic.key is None:
            return partial
        return self._reducer.at_tap(partial, origin - earlier, self._form.key_shift)

    def _with_rows(
        self, so_far: State, first: Int, rows: Int, origin: Int, prefetches: bool
    ) -> State:
        group, reducer, drift = self._group, self._reducer, self._drift

        def read(row: Int) -> State:
            source, near = (
                self._step.source,
                0 < self._form.kernel <= self._tile.tuning.longest_prefetched,
            )
            if (
                prefetches and near and isinstance(source, Input)
            ):  # the row that the next group adds
                source.prefetch(
                    self._moved(group.cell(row + group.kernel)), self._position, self._lanes
                )
            reader = source.reader(self._moved(group.cell(row)), prefetches and not near)
            return self._seen_from(reader(self._position, self._lanes), row, origin)

        def with_row(row: Int, so_far: State) -> State:
            return reducer.merge(so_far, drift.widened(read(row)))

        if not (isinstance(rows, int) and rows <= self._tile.tuning.few_rows):
            bounds = group.clipped(first), group.clipped(first + rows)
            short = self._form.kernel > 0 and not drift.matters
            merged = reducer.over(*bounds, self._lanes, read, short)
            return reducer.merge(so_far, drift.widened(merged))
        for row in (first + offset for offset in range(rows)):
            arms = partial(with_row, row, so_far), partial(tuple, so_far)
            is_cell = self._inside or every(row >= group.low, row < group.high)
            so_far = self._tile.code.branch(is_cell, *arms, True)
        return so_far

    def _moved(self, position: Int) -> list[Int]:
        return [*self._at[: self._number], position, *self._at[self._number + 1 :]]

    def _write(self, window: Int, partial: State) -> None:
        self._step.sink.writer(self._moved(self._group.output(window)))(self._position, partial)

    def _keep(self, window: Int, suffix: State) -> None:
        if self._held and isinstance(window, int):
            self._suffixes[window] = suffix
        else:
            padded = tuple(field.with_lanes(self._room) for field in suffix)
            self._tile.store(self._tile.sizes.tiling.kept + window * self._room, padded)

    def _kept(self, window: Int) -> State:
        if self._held and isinstance(window, int):
            return self._suffixes[window]
        padded = self._tile.load(self._tile.sizes.tiling.kept + window * self._room, self._room)
        return tuple(field.with_lanes(self._lanes) for field in padded)
