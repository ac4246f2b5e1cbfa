"""One tile of the direct kernel: its cells staged, and what a combiner may do with them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from poolsmith.core.windows import ceil_div
from poolsmith.kernels.codegen.code import Code, State
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.vector import Int, Kind, Value, join, known, select
from poolsmith.kernels.cpu.direct.spacing import Spacing
from poolsmith.kernels.cpu.direct.staging import Block, Staging
from poolsmith.kernels.cpu.runtime.memory import LINE

Origin: TypeAlias = "Int | Callable[[int, int], Value]"
"""An address; or for a tile in place, what loads so many lanes at an offset."""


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
    rows: int
    """For a tile in place, the address of each row in the input, and then among the planes."""
    own: int
    """The combiner's."""

    @classmethod
    def of(cls, staging: Staging, combiner: Combiner, result: Element, run: int) -> "Places":
        ends, kinds, block = [0], combiner.kinds, combiner.block(staging)
        for kind in kinds:
            ends.append(ends[-1] + _in_lines(staging.plane * kind.size))
        only_short = result.dense and staging.step == staging.lanes and block.rows == 1
        longest = staging.lanes * block.vectors if only_short else staging.columns * staging.pixel
        pitch = staging.width if staging.transposed else longest + 4 * staging.lanes
        runs = ends[-1] + _in_lines((staging.rows + 16) * pitch * result.size)
        sizes = max(sum(kind.size for kind in kinds), result.size)
        rows = runs + staging.transposed * _in_lines(staging.lanes * run * sizes)
        own = rows + staging.in_place * _in_lines(2 * 8 * staging.slabs * staging.height)
        return cls(tuple(ends[:-1]), ends[-1], pitch * result.size, runs, rows, own)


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
    """Asks for the cells that will be read next below this place."""
    corner: Sequence[Int] = ()
    """Of an upright tile: its first output, down the rows and along them."""
    spare: Int = 0
    """The last elements of a row, which only fill a block. Their cells may hold anything."""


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
        self._sink, self.length, self._block = sink, sink.length, combiner.block(staging)
        self.corner, self.spare = sink.corner, sink.spare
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
        code, step = self.code, self.staging.step * self._block.vectors
        if self.staging.step < self.lanes or known(self.length, step):
            yield from self.steps(0, self.length, step)
            return
        # As a second pass, so that the first needs no test.
        last = self.length - step
        for again in code.loop(0, 1 + select(self.length & step - 1 > 0, 1, 0)):
            yield from self.steps(last * again, last + 1, step)

    def steps(
        self, start: Int, stop: Int, step: int, state: list[Value] | None = None
    ) -> Iterator[Int]:
        """Loops over columns, as `loop_in_runs`. A tile in place has an `origin` only there."""
        if state is None:
            return self.code.loop(start, stop, step)
        return self.code.loop_in_runs(start, stop, step, lambda _: stop, state)

    def origin(self, field: int, row: Int, column: Int) -> Origin:
        """Where the first tap of a vector of windows lies, if the rows had a stride of 1."""
        offset = row * self.staging.pitch + column * self.spacing
        return self.planes[field] + offset * self.kinds[field].size

    def tap(self, origin: Origin, offset: Int, kind: Kind) -> Value:
        """One tap of those windows. Where they are spaced, their lanes may be out of order."""
        if self.spacing == 1:
            return self.load(origin, offset, kind)
        place = offset if isinstance(offset, int) else 0
        vectors = self.spacer.loads(place)
        cells = join([self.load(origin, offset + (n - place), kind) for n in vectors])
        return self.spacer.picked(cells, place - vectors.start)

    def load(self, origin: Origin, offset: Int, kind: Kind, lanes: int = 0) -> Value:
        """Neighbouring elements: by default one vector of them."""
        lanes = lanes or self.lanes
        if not isinstance(origin, int | Value):
            assert isinstance(offset, int)
            return origin(offset, lanes)
        # A vector that straddles two cache lines costs two loads, so shifts take half of them.
        shifts = self._block.shifts and lanes * kind.size == LINE
        if shifts and isinstance(offset, int) and offset // self.staging.pixel % 2:
            skipped = offset % lanes
            first = origin + (offset - skipped) * kind.size
            low, high = (self.code.load(first + n, kind, lanes) for n in (0, LINE))
            return low.pick(range(skipped, skipped + lanes), high)
        return self.code.load(origin + offset * kind.size, kind, lanes)

    def check(self, count: "Int | None" = None) -> None:
        """Reports if a cell that was loaded since the last check is unfit. A store does so too.

        With a `count`, only so many of them matter, from the first.
        """

    def store(self, row: Int, column: Int, value: Value) -> None:
        """Results that are made of `tap`s."""
        self.store_in_order(row, column, self.spacer.in_order(value))

    def store_in_order(self, row: Int, column: Int, value: Value) -> None:
        sink, result = self._sink, self.result
        sink.ahead(row, column, value.lanes)
        result.store(self.code, sink.address + row * sink.pitch + column * result.size, value)
        self.check()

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
