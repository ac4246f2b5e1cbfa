"""One tile of the direct kernel: its cells staged, and what a combiner may do with them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple, Protocol

from poolsmith.core.windows import ceil_div
from poolsmith.kernels.codegen.code import Code, State
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.vector import Int, Kind, Value, join, known, select
from poolsmith.kernels.cpu.direct.spacing import Spacing
from poolsmith.kernels.cpu.direct.staging import Block, Staging
from poolsmith.kernels.cpu.runtime.memory import LINE


class Combiner(Hashable, Protocol):
    """What becomes of a window's taps. It is plain data, and with the staging it fixes the code."""

    @property
    def kinds(self) -> tuple[Kind, ...]:
        """The fields that a cell is staged as. The first decides how many lanes a vector has."""

    def staged(self, code: Code, cell: Value) -> State:
        """A cell's fields."""

    def absent(self, code: Code, lanes: int) -> State:
        """The fields of a position that holds nothing."""

    def is_unfit(self, cell: Value) -> Value | None:
        """The lanes that it cannot take. The kernel then reports, and a careful one must run."""

    def block(self, staging: Staging) -> Block: ...

    def scratch_bytes(self, staging: Staging) -> int: ...

    def emit(self, tile: "Tile") -> None: ...


class Places(NamedTuple):
    """Where things lie in scratch memory, in bytes."""

    planes: tuple[int, ...]
    results: int
    """Rows of results, where they cannot be stored in the output at once."""
    result_pitch: int
    runs: int
    """Each lane's run of cells, on its way into a transposed tile or out of it."""
    own: int
    """The combiner's."""

    @classmethod
    def of(cls, staging: Staging, kinds: Sequence[Kind], result: Element, run: int) -> "Places":
        ends = [0]
        for kind in kinds:
            ends.append(ends[-1] + _in_lines(staging.plane * kind.size))
        pitch = (
            staging.width
            if staging.transposed
            else staging.columns * staging.pixel + 4 * staging.lanes
        )
        runs = ends[-1] + _in_lines((staging.rows + 16) * pitch * result.size)
        sizes = max(sum(kind.size for kind in kinds), result.size)
        own = runs + staging.transposed * _in_lines(staging.lanes * run * sizes)
        return cls(tuple(ends[:-1]), ends[-1], pitch * result.size, runs, own)


def _in_lines(size: int) -> int:
    return (ceil_div(size, LINE) + 1) * LINE


class Sink(NamedTuple):
    """Where a tile's results go."""

    address: Int
    pitch: Int
    rows: Int
    length: Int
    """The elements of a row. It has room for whole blocks, and so have the rows."""
    ahead: Callable[[Int, Int, int], None] = lambda row, column, lanes: None
    """Asks for the cells that the next tile will read at this place."""
    corner: Sequence[Int] = ()
    """Of an upright tile: its first output, down the rows and along them."""


class Tile:
    def __init__(
        self,
        code: Code,
        staging: Staging,
        combiner: Combiner,
        result: Element,
        scratch: Int,
        places: Places,
        sink: Sink,
        arrays: Sequence[Value] = (),
    ) -> None:
        self.code, self.staging, self.kinds, self.result = code, staging, combiner.kinds, result
        self.lanes, self.rows, self.arrays = staging.lanes, sink.rows, arrays
        self.planes = [scratch + place for place in places.planes]
        self.own = scratch + places.own
        self._sink, self.length, self._vectors = sink, sink.length, combiner.block(staging).vectors
        self.corner = sink.corner
        self.spacer = Spacing(staging, self.kinds[0])
        self.spacing = self.spacer.pixels

    @property
    def height(self) -> Int:
        """The staged rows that hold this tile's cells."""
        form = self.staging.form
        return (self.rows - 1) * form.stride + form.span

    @property
    def width(self) -> Int:
        """The same, for the elements of a row."""
        return self._sink.length * self.spacing + self.staging.across[-1]

    def columns(self) -> Iterator[Int]:
        """Loops over the blocks of an output row. The last may overlap the one before."""
        code, step = self.code, self.staging.step * self._vectors
        if self.staging.step < self.lanes or known(self.length, step):
            yield from code.loop(0, self.length, step, unroll=1)
            return
        # As a second pass, so that the first needs no test.
        last = self.length - step
        for again in code.loop(0, 1 + select(self.length & step - 1 > 0, 1, 0)):
            yield from code.loop(last * again, last + 1, step)

    def origin(self, field: int, row: Int, column: Int) -> Int:
        """The address of the first tap of a vector of windows, if the rows had a stride of 1."""
        offset = row * self.staging.pitch + column * self.spacing
        return self.planes[field] + offset * self.kinds[field].size

    def tap(self, origin: Int, offset: Int, kind: Kind) -> Value:
        """One tap of those windows. Where they are spaced, their lanes may be out of order."""
        lanes, pixel, spacing = self.lanes, self.staging.pixel, self.spacing
        if spacing == 1:
            return self._load(origin, offset, kind)
        # Taps less than one spacing apart load the same vectors, which LLVM then shares.
        column = offset % lanes if isinstance(offset, int) else 0
        phase = column % (spacing * pixel) // pixel * pixel
        vectors = range(0, self.spacer.reach(phase), lanes)
        cells = join([self._load(origin, offset - phase + n, kind) for n in vectors])
        return self.spacer.picked(cells, phase)

    def _load(self, origin: Int, offset: Int, kind: Kind) -> Value:
        return self.code.load(origin + offset * kind.size, kind, self.lanes)

    def store(self, row: Int, column: Int, value: Value) -> None:
        """Results that are made of `tap`s."""
        self.store_in_order(row, column, self.spacer.in_order(value))

    def store_in_order(self, row: Int, column: Int, value: Value) -> None:
        sink, result = self._sink, self.result
        sink.ahead(row, column, value.lanes)
        result.store(self.code, sink.address + row * sink.pitch + column * result.size, value)

    def each(
        self, table: Sequence[int], state: State, body: Callable[[Int, State], State], most: int
    ) -> State:
        """`code.fold` over some numbers. No more than `most` are written out."""
        if len(table) <= most:
            for number in table:
                state = body(number, state)
            return state
        code, address = self.code, self.code.table(table)
        return code.fold(0, len(table), state, lambda n, s: body(code.load(address + 8 * n), s))


class Cells(NamedTuple):
    """Where a tile lies in the input."""

    element: Element
    corners: Sequence[Int]
    """One for each slab."""
    pitch: Int
    report: Callable[[], None]


class TileInPlace(Tile):
    """For a combiner whose offsets are all known, and which stores one vector after another."""

    def __init__(
        self, cells: Cells, code: Code, staging: Staging, combiner: Combiner, *rest: Any
    ) -> None:
        super().__init__(code, staging, combiner, *rest)
        self._cells, self._combiner, self._loaded = cells, combiner, dict[int, Value]()

    def origin(self, field: int, row: Int, column: Int) -> Int:
        return row * self._cells.pitch + column * (self.spacing * self._cells.element.size)

    def _load(self, origin: Int, offset: Int, kind: Kind) -> Value:
        assert isinstance(offset, int)
        element, corners, pitch, _ = self._cells
        if offset not in self._loaded:
            slab, rest = divmod(offset, self.staging.slab)
            row, column = divmod(rest, self.staging.pitch)
            address = corners[slab] + row * pitch + origin + column * element.size
            self._loaded[offset] = element.load(self.code, address, self.lanes)
            if column * element.size % LINE == 0:
                self.code.prefetch(address + pitch * self.staging.form.stride, level=2)
        return self._combiner.staged(self.code, self._loaded[offset])[0]

    def store(self, row: Int, column: Int, value: Value) -> None:
        super().store(row, column, value)
        unfit = map(self._combiner.is_unfit, self._loaded.values())
        if tests := [lanes for lanes in unfit if lanes is not None]:
            self.code.branch(reduce(Value.__or__, tests).any(), self._cells.report, likely=False)
        self._loaded.clear()
