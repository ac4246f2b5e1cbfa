"""One tile of the direct kernel: its cells staged, and what a combiner may do with them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, Protocol

from poolsmith.core.windows import ceil_div
from poolsmith.kernels.codegen.code import Code, State
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.vector import Int, Kind, Value, join, select, smaller
from poolsmith.kernels.cpu.direct.staging import Staging
from poolsmith.kernels.cpu.runtime.memory import LINE
from poolsmith.kernels.cpu.tuning import tuning_for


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

    def group(self, staging: Staging) -> int:
        """The rows that it makes together, whatever the size of the tile."""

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
            staging.width if staging.transposed else staging.columns * staging.pixel + staging.lanes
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
    """The elements of a row: at least a vector."""
    ahead: Callable[[Int, Int], None] = lambda row, column: None
    """Asks for the cells that the next tile will read at this place."""


class Tile:
    def __init__(
        self,
        code: Code,
        staging: Staging,
        kinds: Sequence[Kind],
        result: Element,
        scratch: Int,
        places: Places,
        sink: Sink,
        arrays: Sequence[Value] = (),
    ) -> None:
        self.code, self.staging, self.kinds, self.result = code, staging, kinds, result
        self.lanes, self.rows, self.arrays = staging.lanes, sink.rows, arrays
        self.planes = [scratch + place for place in places.planes]
        self.own, self.tuning = scratch + places.own, tuning_for(code.machine)
        self._sink = sink
        self._nowhere = scratch + places.results + staging.rows * places.result_pitch
        self.spacing = 1 if staging.transposed else staging.forms[-1].stride
        """Staged pixels from one lane's window to the next."""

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
        """Loops over the vectors of an output row. The last may overlap the one before."""
        length, step = self._sink.length, self.staging.step
        for column in self.code.loop(0, length, step):
            yield smaller(column, length - step) if step == self.lanes else column

    def origin(self, field: int, row: Int, column: Int) -> Int:
        """The address of the first tap of a vector of windows, if the rows had a stride of 1."""
        offset = row * self.staging.pitch + column * self.spacing
        return self.planes[field] + offset * self.kinds[field].size

    def tap(self, code: Code, origin: Int, offset: Int, kind: Kind) -> Value:
        """One tap of those windows. `code` may be a routine's."""
        lanes, pixel, spacing = self.lanes, self.staging.pixel, self.spacing
        if spacing == 1:
            return code.load(origin + offset * kind.size, kind, lanes)
        # Taps less than one spacing apart load the same vectors, which LLVM then shares.
        phase = (
            offset % lanes % (spacing * pixel) // pixel * pixel if isinstance(offset, int) else 0
        )
        first, last = origin + (offset - phase) * kind.size, self.staging.step - 1
        places = [n // pixel * pixel * spacing + n % pixel + phase for n in range(last + 1)]
        vectors = range(0, places[-1] + 1, lanes)
        cells = join([code.load(first + n * kind.size, kind, lanes) for n in vectors])
        return cells.pick(places + places[-1:] * (lanes - len(places)))

    def store(self, row: Int, column: Int, value: Value) -> None:
        """A vector of results. Rows beyond the tile's are dropped."""
        sink, result = self._sink, self.result
        sink.ahead(row, column)
        address = sink.address + row * sink.pitch + column * result.size
        result.store(self.code, select(row < sink.rows, address, self._nowhere), value)

    def each(
        self,
        code: Code,
        table: Sequence[int],
        state: State,
        body: Callable[[Int, State], State],
        most: int,
    ) -> State:
        """`code.fold` over some numbers. No more than `most` are written out."""
        if len(table) <= most:
            for number in table:
                state = body(number, state)
            return state
        address = code.table(table)
        return code.fold(0, len(table), state, lambda n, s: body(code.load(address + 8 * n), s))
