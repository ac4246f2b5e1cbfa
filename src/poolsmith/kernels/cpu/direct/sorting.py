"""Each window's cells in order, as far as some ranks need, sharing merges down the rows.

After Adams (2021) and Sugy (2025). Each row's patch is sorted once. A group of windows merges the
rows that all of them hold; each half of the group then adds its own, and so on down to one:

    rows        0 1 2 3 4 5 6 7
    windows 0-3       x x
    windows 0-1   + + x x            windows 2-3   . . . x x + +
    window 0    + x x x x

After each merge, the ranks that the cells still unseen can no longer make wanted are dropped.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from poolsmith.kernels.codegen.code import State
from poolsmith.kernels.codegen.vector import Int, select
from poolsmith.kernels.cpu.direct.networks import BLOCK, Merger, Sorted, Wanted, spare_vectors
from poolsmith.kernels.cpu.direct.staging import Staging
from poolsmith.kernels.cpu.direct.tile import Origin, Tile

_LONGEST_HELD = 96  # vectors in two lists that are merged in registers: some 500 operations
_MOST_HELD_WORK = 520  # cells of all the windows that one run of straight code sorts
_LARGEST_GROUP = 1 << 14


class Sorting(NamedTuple):
    """The sizes of the method, for one shape of window."""

    wanted: Wanted
    kernel: int
    """Rows in a window. A footprint is one long patch."""
    stride: int
    mask: bytes | None

    @classmethod
    def of(cls, staging: Staging, wanted: Wanted, mask: bytes | None) -> "Sorting":
        return cls(wanted, staging.form.kernel if mask is None else 1, staging.form.stride, mask)

    @property
    def patch(self) -> int:
        return self.wanted.cells // self.kernel

    @property
    def sharing(self) -> int:
        """The windows of a group. With more than about half as many as rows, they share too few."""
        most = max((self.kernel + 1) * 2 // (3 * self.stride), 1)
        return min(1 << most.bit_length() - 1, _LARGEST_GROUP)

    @property
    def _held_work(self) -> int:
        """A window's, where a wider range of ranks counts for more."""
        return self.wanted.cells + 2 * (self.wanted.high - self.wanted.low)

    @property
    def is_held(self) -> bool:
        return self._held_work * max(self.sharing, 2) <= _MOST_HELD_WORK * 2 // 3

    @property
    def group(self) -> int:
        """In registers, several groups share the sorting of their rows."""
        if not self.is_held or self.kernel <= self.stride:
            return self.sharing
        most = max(min(_MOST_HELD_WORK // self._held_work, 8) // self.stride, 1)
        return max(1 << most.bit_length() - 1, self.sharing)

    def lengths(self, staging: Staging) -> list[int]:
        """Of the lists in scratch memory: the sorted rows; a patch; each depth's two; the spare."""
        if self.is_held:
            return []
        among, added = self.wanted.among, self.stride * self.patch
        halves = [self.sharing >> depth for depth in range(1, self.sharing.bit_length())]
        shared = self.wanted.cells - (self.sharing - 1) * added
        lists = [
            (self.patch > 1 or staging.pitch > staging.lanes)
            * (staging.height + 1)
            * len(among(self.patch))
            + self.patch,
            self.patch,
            shared,
        ]
        for half in halves:
            lists += [
                half * added,
                len(among(self.wanted.cells - (2 * half - 1) * added)) + half * added,
            ]
        return [length + BLOCK for length in (*lists, spare_vectors(max(lists[1:])))]


def each_window(
    tile: Tile, sorting: Sorting, use: Callable[[Int, Int, Merger, Sorted], None]
) -> None:
    """`use(row, column, merger, items)` for each vector of a tile's windows."""
    merger = Merger(tile.code, sorting.wanted, tile.kinds[0], tile.lanes, _LONGEST_HELD)
    for first in tile.code.loop(0, tile.rows, sorting.group) if sorting.is_held else ():
        for column in tile.columns():
            _Column(tile, sorting, merger, column, use).emit_held(first)
    for column in () if sorting.is_held else tile.columns():
        _Column(tile, sorting, merger, column, use).emit()


class _Column:
    def __init__(
        self, tile: Tile, sorting: Sorting, merger: Merger, column: Int, use: Callable[..., None]
    ) -> None:
        self._tile, self._code, self._sorting, self._merger = tile, tile.code, sorting, merger
        self._column, self._use, self._kind = column, use, tile.kinds[0]
        staging = tile.staging
        self._offsets = staging.patch() if sorting.mask is None else staging.taps(sorting.mask)
        rooms, place = list[Int](), tile.own
        for length in sorting.lengths(staging):
            rooms.append(place)
            place += length * merger.size
        self._rooms = rooms
        # Where a patch is one cell and the rows adjoin, the staged tile is its own list of rows.
        self._rows = rooms[0] if rooms else 0
        self._is_own_list = sorting.patch == 1 and staging.pitch == tile.lanes

    def emit_held(self, first: Int) -> None:
        sorting = self._sorting
        origin = self._tile.origin(0, first * sorting.stride, self._column)
        row = cache(partial(self._held_patch, origin))
        for offset in range(0, sorting.group, sorting.sharing):
            start = offset * sorting.stride
            rows = [row(start + n) for n in self._shared(sorting.sharing)]
            items = self._merger.in_registers(self._code, rows)
            self._descend_held(items, first + offset, sorting.sharing, row, start)

    def emit(self) -> None:
        code, tile, sorting = self._code, self._tile, self._sorting
        if self._is_own_list:
            self._rows = tile.planes[0]
        else:
            self._sort_rows()
        for first in code.loop(0, tile.rows, sorting.sharing):
            shared = self._shared(sorting.sharing)
            items = self._merged_rows(
                first * sorting.stride + shared.start, len(shared), self._rooms[2]
            )
            self._descend(items, first, sorting.sharing, 0)

    def _shared(self, windows: int) -> range:
        return range((windows - 1) * self._sorting.stride, self._sorting.kernel)

    def _added(self, side: Int, half: int) -> Int:
        """The first of the rows that the first or the second half of a group adds."""
        start: Int = select(side > 0, self._sorting.kernel, (half - 1) * self._sorting.stride)
        return start

    def _held_patch(self, origin: Origin, row: int) -> Sorted:
        tile, offset = self._tile, row * self._tile.staging.pitch
        taps = [tile.tap(origin, offset + n, self._kind) for n in self._offsets]
        return self._merger.in_registers(self._code, [Sorted(1, (tap,)) for tap in taps])

    def _descend_held(
        self, items: Sorted, first: Int, windows: int, row: Callable[[int], Sorted], top: int = 0
    ) -> None:
        """`row` gives the sorted patches, of which `top` is the first window's first."""
        if windows == 1:
            self._use(first, self._column, self._merger, items)
            return
        half, merger = windows // 2, self._merger
        count = half * self._sorting.stride
        for side in (0, 1):
            start = self._added(side, half)
            assert isinstance(start, int)
            more = merger.in_registers(self._code, [row(top + start + n) for n in range(count)])
            child = merger.in_registers(self._code, [items, more])
            self._descend_held(child, first + side * half, half, row, top + side * count)

    def _descend(self, items: Sorted, first: Int, windows: int, depth: int) -> None:
        code, sorting, merger = self._code, self._sorting, self._merger
        if (
            windows == 1
            or windows * (windows * sorting.stride * sorting.patch + merger.length(items.cells))
            <= 2 * _LONGEST_HELD
        ):
            start = self._row_address(first * sorting.stride)
            self._descend_held(
                items, first, windows, lambda n: Sorted(sorting.patch, start + n * self._row_bytes)
            )
            return
        half, (extra, target) = windows // 2, self._rooms[3 + 2 * depth :][:2]
        for side in code.loop(0, select(first + half < self._tile.rows, 2, 1)):
            start = first * sorting.stride + self._added(side, half)
            more = self._merged_rows(start, half * sorting.stride, extra)
            self._descend(
                merger.merged(code, items, more, target), first + side * half, half, depth + 1
            )

    @property
    def _row_bytes(self) -> int:
        return self._merger.length(self._sorting.patch) * self._merger.size

    def _row_address(self, row: Int) -> Int:
        return self._rows + row * self._row_bytes

    def _merged_rows(self, first: Int, count: int, target: Int) -> Sorted:
        first = self._row_address(first)
        return self._merger.merge_runs(
            self._code, first, count, self._sorting.patch, target, self._rooms[-1]
        )

    def _sort_rows(self) -> None:
        code, tile, sorting, merger = self._code, self._tile, self._sorting, self._merger
        # A footprint's one patch is needed only where a window starts.
        step, stop = (
            (1, tile.height) if sorting.kernel > 1 else (sorting.stride, tile.rows * sorting.stride)
        )
        for row in code.loop(0, stop, step):
            origin, target = tile.origin(0, row, self._column), self._row_address(row)
            if sorting.patch <= _LONGEST_HELD // 3:
                merger.stored(code, self._held_patch(origin, 0), target)
                continue

            def copy(offset: Int, state: State, origin: Origin = origin) -> State:
                code.store(state[0], tile.tap(origin, offset, self._kind))
                return (state[0] + merger.size,)

            tile.each(self._offsets, (code.value(self._rooms[1]),), copy, 0)
            merger.merge_runs(code, self._rooms[1], sorting.patch, 1, target, self._rooms[-1])
