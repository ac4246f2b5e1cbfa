"""Long windows along the row: each is loaded as vectors, which are folded to one pixel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from poolsmith.kernels.codegen.code import State
from poolsmith.kernels.codegen.vector import I32, Int, Predicate
from poolsmith.kernels.cpu.separable.dimensions import Dim
from poolsmith.kernels.cpu.separable.geometry import Window
from poolsmith.kernels.cpu.separable.passes import Pass
from poolsmith.kernels.cpu.separable.rows import RowReader, RowWriter, Tile, single_column
from poolsmith.kernels.cpu.separable.sizes import Form
from poolsmith.kernels.cpu.separable.stage import Room, Stage, TileDraft, Traits, power_of_two


@dataclass(frozen=True)
class AlongFold(Stage):
    grouped: bool = False
    """Whether each row is one short window, and neighbouring rows' results adjoin."""

    @classmethod
    def suiting(cls, dims: Sequence[Dim], forms: Sequence[Form], traits: Traits) -> Self | None:
        row, shortest = dims[-1], traits.tuning.shortest_fold
        sparse = row.size > 2 * shortest * row.count
        if not (sparse or row.count == 1 or (row.cells >= shortest and row.dilation == 1)):
            return None
        stage = cls.over((len(dims) - 1,), row, traits)
        return replace(stage, grouped=True) if stage._suits_groups(dims, forms, traits) else stage

    @classmethod
    def over(cls, numbers: tuple[int, ...], row: Dim, traits: Traits) -> Self:
        return cls(numbers, 1 if row.dilation > 1 else min(traits.pixels, power_of_two(row.cells)))

    def _suits_groups(self, dims: Sequence[Dim], forms: Sequence[Form], traits: Traits) -> bool:
        (*_, rows, row), tuning = dims, traits.tuning
        if row.count > 1 or rows.count < tuning.fold_group or any(f.divides for f in forms):
            return False
        assert row.windows is not None
        plain = traits.pixel == traits.fields == 1 and rows.windows is None
        adjoin = rows.strides[1:] == (traits.result_size,)
        longest = tuning.longest_grouped_fold * self.pixels
        return plain and adjoin and 1 < self.pixels <= len(row.windows.cells(0)) <= longest

    def fitted(self, room: Room, forms: Sequence[Form]) -> Self:
        return super().fitted(room._replace(shortest=self.pixels), forms)

    def least_outputs(self, number: int, draft: TileDraft, least: int) -> int:
        if number != self.dims[-1]:
            return least
        row = draft.extents[-1]
        return max(least, draft.tuning.shortest_row * row.scale // row.pace)

    @property
    def vector_dims(self) -> int:
        return 1 + self.grouped

    def emit(self, step: "Pass[AlongFold]") -> None:
        (_in_groups if self.grouped else _one_by_one)(step)


def _in_groups(step: Pass[AlongFold]) -> None:
    """Rows share the loop over their cells and the shuffles that fold them."""
    tile, pixels, reducer = step.tile, step.stage.pixels, step.tile.reducer
    code, window, group = tile.code, tile.row.window(0), min(pixels, tile.tuning.fold_group)
    first, cells = window.origin + window.begin, window.end - window.begin
    last = first + cells - pixels
    whole = (cells - 1) // pixels * pixels
    fresh = code.vector(range(pixels), I32) >= code.value(whole + pixels - cells, I32)

    def read(readers: Sequence[RowReader], position: Int) -> State:
        return sum((reader(position, pixels) for reader in readers), ())

    def with_vector(readers: Sequence[RowReader], offset: Int, so_far: State) -> State:
        return reducer.merge(so_far, read(readers, first + offset))

    for *before, _ in step.rows({len(step.runs) - 2: None}):
        for row in code.cover(*step.runs[-2], group):
            readers = [step.source.reader([*before, row + number]) for number in range(group)]
            ends = read(readers, last)
            ends = ends if reducer.reduction.idempotent else reducer.where(fresh, ends)
            rows = code.fold(
                0, whole, ends, partial(with_vector, readers), pixels, tile.tuning.few_windows
            )
            step.sink.writer([*before, row])(0, _halved(tile, [(vector,) for vector in rows], 1))


def _halved(tile: Tile, windows: Sequence[State], pixels: int) -> State:
    """Each window's vector folded to `pixels`, end to end. The order of merges is fixed."""
    width, held = windows[0][0].lanes, 1
    while width > pixels * tile.pixel:
        held *= min(len(windows), 2)
        low = [number * width + lane for number in range(held) for lane in range(width // 2)]
        high = [lane + width // 2 for lane in low]
        pairs = [windows[number : number + 2] for number in range(0, len(windows), 2)]
        windows = [tile.reducer.merge(_picked(pair, low), _picked(pair, high)) for pair in pairs]
        width //= 2
    return windows[0]


def _picked(partials: Sequence[State], lanes: Sequence[int]) -> State:
    return tuple(first.pick(lanes, *others) for first, *others in zip(*partials, strict=True))


def _one_by_one(step: Pass[AlongFold]) -> None:
    tile, (start, length) = step.tile, step.runs[-1]
    code, row = tile.code, tile.row

    def each_window(write: RowWriter, read: RowReader, rows: int) -> None:
        for offset in code.loop(0, length, unroll=tile.tuning.few_windows if rows == 1 else 1):
            output = start + offset
            folded = _Folding(tile, read, row.window(output), rows == 1).folded(step.stage.pixels)
            write(output * tile.pixel, folded, single_column(tile, output))

    for at in step.rows():
        step.with_rows(at, partial(each_window, step.sink.writer(at)))


class _Folding:
    def __init__(self, tile: Tile, read: RowReader, window: Window, cheap_loads: bool) -> None:
        self._tile, self._read, self._window = tile, read, window
        self._unroll = tile.tuning.few_windows if cheap_loads else 1
        self._reducer = tile.reducer

    def folded(self, pixels: int) -> State:
        begin, end = self._window.begin, self._window.end
        if pixels == 1:
            return self._run(begin, end - begin, 1)
        return self._tile.code.branch(
            end - begin >= pixels,
            lambda: _halved(self._tile, [self.vector(pixels)], 1),
            lambda: self._run(begin, end - begin, 1, short=True),
            likely=True,
        )

    def vector(self, pixels: int) -> State:
        """The window as one vector: several chains for its bulk, and a last load that overlaps."""
        code, reducer, pixel = self._tile.code, self._reducer, self._tile.pixel
        begin, end = self._window.begin, self._window.end
        wide = pixels * self._tile.tuning.chains
        bulk = (end - begin) // (2 * wide) * 2
        partial = code.branch(
            bulk > 0,
            lambda: _halved(self._tile, [self._run(begin, bulk, wide)], pixels),
            lambda: reducer.identity(pixels * pixel),
        )
        done = begin + bulk * wide
        count = (end - done) // pixels
        partial = self._with(partial, count > 0, lambda: self._run(done, count, pixels, short=True))
        left = end - done - count * pixels

        def last() -> State:
            cells = self._load(end - pixels, pixels)
            if reducer.reduction.idempotent:
                return cells
            fresh = code.vector(self._numbers(pixels), I32) >= code.value(pixels - left, I32)
            return reducer.where(fresh, cells)

        return self._with(partial, left > 0, last)

    def _with(self, partial: State, condition: Predicate, more: Callable[[], State]) -> State:
        merge = self._reducer.merge
        return self._tile.code.branch(condition, lambda: merge(partial, more()), lambda: partial)

    def _run(self, first: Int, count: Int, pixels: int, short: bool = False) -> State:
        def term(number: Int) -> State:
            return self._load(first + number * pixels, pixels)

        lanes = pixels * self._tile.pixel
        return self._reducer.over(0, count, lanes, term, short, self._unroll)

    def _load(self, tap: Int, pixels: int) -> State:
        tile, key = self._tile, self._tile.recipe.arithmetic.key
        form = tile.row.form
        position = (self._window.origin + tap * form.dilation) * tile.pixel
        cells = self._read(position, pixels * tile.pixel)
        if key is None:
            return cells
        taps = tile.code.vector(self._numbers(pixels), key) + tile.code.value(tap, key)
        return self._reducer.at_tap(cells, taps, form.key_shift)

    def _numbers(self, pixels: int) -> Sequence[int]:
        return [lane // self._tile.pixel for lane in range(pixels * self._tile.pixel)]
