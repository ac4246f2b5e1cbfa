"""What stages read and write, a row at a time: the input, scratch buffers and the outputs.

A row is chosen by its position along every other dimension. Within it, positions count elements
from the start of the whole row, not of the tile.
"""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple, Protocol

from poolsmith.kernels.codegen.code import State
from poolsmith.kernels.codegen.reducer import Reducer
from poolsmith.kernels.codegen.vector import (
    I32,
    I64,
    I128,
    Int,
    Predicate,
    Value,
    clamp,
    every,
    known,
)
from poolsmith.kernels.cpu.runtime.launch import Frame
from poolsmith.kernels.cpu.runtime.memory import LINE
from poolsmith.kernels.cpu.separable.bordered import BorderedRow
from poolsmith.kernels.cpu.separable.geometry import TileAxis
from poolsmith.kernels.cpu.separable.recipe import Recipe
from poolsmith.kernels.cpu.separable.sizes import KernelSizes, ScratchBuffer
from poolsmith.kernels.cpu.tuning import tuning_for


class Columns(NamedTuple):
    """What a stage that reduces the row knows of the windows in a vector, lane by lane."""

    divisor: Callable[[], Int]
    place: Callable[[], Value]
    """The coordinate that an index gives to the tap with key 0."""
    whole: Callable[[], Predicate] = bool
    """Whether every divisor is known to be the kernel's length."""


class RowReader(Protocol):
    def __call__(self, position: Int, lanes: int, count: "Int | None" = None) -> State:
        """A partial result. Lanes from `count` on lie beyond the row, and hold anything."""


class RowWriter(Protocol):
    def __call__(
        self,
        position: Int,
        partial: State,
        columns: Columns | None = None,
        count: "Int | None" = None,
    ) -> None: ...


class Readable(Protocol):
    def reader(self, at: Sequence[Int], prefetches: int = 1, inside: bool = False) -> RowReader:
        """`prefetches` is how many adjoining rows, which no earlier window has read, to ask for.

        `inside` promises that no read meets a border of the row.
        """


class Writable(Protocol):
    def writer(self, at: Sequence[Int], whole: Container[int] = ()) -> RowWriter:
        """Along the `whole` dimensions, the row's divisor is known to be the kernel's length."""


class Tile:
    """Everything that the stages of one tile share."""

    def __init__(
        self, frame: Frame, recipe: Recipe, reducer: Reducer, axes: list[TileAxis]
    ) -> None:
        self.frame, self.recipe, self.reducer, self.axes = frame, recipe, reducer, axes
        self.code, self.pixel, self.row = frame.code, recipe.pixel, axes[-1]
        self.tuning = tuning_for(frame.code.machine)
        self.sizes: KernelSizes[Int] = frame.sizes
        # With its distance unknown, each prefetch would take a register that the loop needs.
        self.ahead = self.sizes.ahead if isinstance(self.sizes.ahead, int) else 0
        # Left to specialised kernels too, so that a larger input costs no compile.
        self.interleaved = known(self.sizes.interleaved, 1)
        self.index_kind = recipe.arithmetic.index_kind or I64

    def array_row(self, number: int, at: Sequence[Int]) -> tuple[Int, Int]:
        """The address of a row of one of the arrays, and the bytes between its elements."""
        address: Int = self.frame.arrays[number]
        for position, axis in zip(at, self.axes, strict=False):
            address += (position if number else axis.cell(position)) * axis.extent.strides[number]
        element = self.recipe.elements[number]
        if element.mirror:
            return address, element.mirror[1] * element.size
        return address, element.size if element.dense else self.row.extent.strides[number]

    def load(self, place: Int, lanes: int) -> State:
        """Accumulators from scratch memory, which holds each field in a plane of its own."""
        fields = zip(self._fields(place), self.reducer.kinds, strict=True)
        return tuple(self.code.load(address, kind, lanes) for address, kind in fields)

    def store(self, place: Int, partial: State) -> None:
        for address, value in zip(self._fields(place), partial, strict=True):
            self.code.store(address, value)

    def blank_margins(self) -> None:
        """Stages write only cells, so whatever else the last buffer holds stays padding."""
        lanes, tiling = (
            self.code.machine.vector_bits // self.reducer.kinds[0].bits,
            self.sizes.tiling,
        )
        # A network's first vector starts early, and a stale NaN there would raise a false alarm.
        for place in self.code.loop(tiling.buffers[-1].start - lanes, tiling.kept, lanes):
            self.store(place, self.reducer.identity(lanes))

    @property
    def table(self) -> Int:
        """The address of the scratch memory after the accumulators."""
        size = sum(kind.size for kind in self.reducer.kinds)
        return self.frame.scratch + self.sizes.tiling.capacity * size

    def _fields(self, place: Int) -> list[Int]:
        addresses, earlier = list[Int](), 0
        for kind in self.reducer.kinds:
            plane = (
                self.frame.scratch + self.sizes.tiling.capacity * earlier
                if earlier
                else self.frame.scratch
            )
            addresses.append(plane + place * kind.size)
            earlier += kind.size
        return addresses


class Input:
    def __init__(self, tile: Tile) -> None:
        self._tile, self._bordered, row = tile, None, tile.row
        if row.form.edge is not None:
            element = tile.recipe.elements[0]
            self._bordered = BorderedRow(
                tile.code, element, row.form.edge, tile.pixel, *row.extent.border
            )

    def reader(self, at: Sequence[Int], prefetches: int = 1, inside: bool = False) -> RowReader:
        tile = self._tile
        element = tile.recipe.elements[0]
        address, step = tile.array_row(0, at)
        factor: Value | int = 1
        if tile.recipe.scaled:
            for position, axis in zip(at, tile.axes, strict=False):
                factor *= self._factors(axis, position, 1)

        def read(position: Int, lanes: int, count: "Int | None" = None) -> State:
            if self._bordered:
                cells = self._bordered.load(address, step, position, lanes, count, inside)
            else:
                cells = element.load(tile.code, address + position * step, lanes, step, count)
            if prefetches and (element.dense or element.mirror) and tile.ahead:
                start = position * step * prefetches
                first = -start % LINE if isinstance(start, int) else 0  # once for each line
                for line in range(first, lanes * element.size * prefetches, LINE):
                    tile.code.prefetch(address + tile.ahead + start + line)
            if tile.recipe.scaled:
                cells *= factor
                if not self._weighs_one(position, lanes):
                    cells *= self._factors(tile.row, position, lanes)
            return tile.reducer.lift(cells)

        return read

    def prefetch(self, at: Sequence[Int], position: Int, lanes: int) -> None:
        tile, element = self._tile, self._tile.recipe.elements[0]
        address, step = tile.array_row(0, at)
        for line in range(0, lanes * element.size, LINE) if tile.ahead else ():
            tile.code.prefetch(address + position * step + line)

    def _weighs_one(self, position: Int, lanes: int) -> bool:
        low, high = self._tile.sizes.row_ones
        if isinstance(position, Value) or isinstance(low, Value) or isinstance(high, Value):
            return False
        return low <= position <= high - lanes

    def _factors(self, axis: TileAxis, position: Int, lanes: int) -> Value | int:
        if not axis.form.pooled:
            return 1
        tile, kind = self._tile, self._tile.recipe.arithmetic.total
        table = tile.frame.arrays[-1] + axis.extent.factors * kind.size
        return tile.code.load(table + position * kind.size, kind, lanes)


class Partials:
    """A scratch buffer that holds a box of partial results, from `corner` on."""

    def __init__(self, tile: Tile, buffer: ScratchBuffer[Int], corner: Sequence[Int]) -> None:
        self._tile, self.buffer, self.corner = tile, buffer, corner

    def place(self, at: Sequence[Int]) -> Int:
        """Where position 0 of a row would lie."""
        place = self.buffer.start - self.corner[-1] * self._tile.pixel
        for position, first, stride in zip(at, self.corner, self.buffer.strides, strict=False):
            if position is not first:
                place += (position - first) * stride
        return place

    def reader(self, at: Sequence[Int], prefetches: int = 1, inside: bool = False) -> RowReader:
        place = self.place(at)
        return lambda position, lanes, count=None: self._tile.load(place + position, lanes)

    def writer(self, at: Sequence[Int], whole: Container[int] = ()) -> RowWriter:
        place = self.place(at)
        return lambda position, partial, columns=None, count=None: self._tile.store(
            place + position, partial
        )


class Output:
    """Finishes each window as it is written."""

    def __init__(self, tile: Tile) -> None:
        self._tile, self._arithmetic = tile, tile.recipe.arithmetic
        self._divides = self._arithmetic.quotient is not None and tile.reducer.reduction.divides
        kernels = [axis.form.kernel for axis in tile.axes if axis.form.divides]
        self._usual = self._divisor(kernels) if all(kernels) else ()

    def writer(self, at: Sequence[Int], whole: Container[int] = ()) -> RowWriter:
        tile, reducer = self._tile, self._tile.reducer
        rows = [tile.array_row(number, at) for number in range(1, len(tile.recipe.elements))]
        divisor_at = self._row_divisors(at, whole)
        first_index = self._row_index(at) if self._arithmetic.index_kind else 0

        def write(
            position: Int,
            partial: State,
            columns: Columns | None = None,
            count: "Int | None" = None,
        ) -> None:
            divisor = divisor_at(columns, partial[0].lanes)
            values = [reducer.finish(partial, divisor, tile.recipe.elements[1].kind)]
            if self._arithmetic.index_kind:
                values.append(self._index(at, first_index, position, partial[1], columns))
            elif self._arithmetic.unfinished:
                values += partial[1:]
            if len(rows) > len(values):  # the high word of a 128-bit total
                values.append(values[0].cast(I128) >> 64)
            for (address, step), element, value in zip(
                rows, tile.recipe.elements[1:], values, strict=True
            ):
                element.store(tile.code, address + position * step, value, step, count)

        return write

    def _divisor(self, counts: Sequence[Int]) -> State:
        if not self._divides:
            return ()
        return self._tile.reducer.divisor([self._tile.sizes.divisor, *counts])

    def _row_divisors(
        self, at: Sequence[Int], whole: Container[int]
    ) -> Callable[[Columns | None, int], State]:
        """Most windows share a divisor, which is prepared ahead of the loops."""
        code, form = self._tile.code, self._tile.row.form
        outer = enumerate(zip(self._tile.axes, at, strict=False))
        varying = [(n in whole, axis, output) for n, (axis, output) in outer if axis.form.divides]

        def outer_counts() -> list[Int]:
            return [a.form.kernel if full else a.divisor(o) for full, a, o in varying]

        if not form.divides:
            usual = bool(self._usual) and every(
                *(full or a.is_counted(o) for full, a, o in varying)
            )
            shared = code.branch(
                usual, lambda: self._usual, lambda: self._divisor(outer_counts()), likely=True
            )
            return lambda columns, lanes: shared
        counts = outer_counts()
        # As a value, so that even a kernel of 1 gives a divisor like those of the borders.
        inner = self._divisor([*counts, code.value(form.kernel or 1)])

        def divisor_at(columns: Columns | None, lanes: int) -> State:
            assert columns is not None
            return code.branch(
                columns.whole(),
                lambda: tuple(part.spread(lanes) for part in inner),
                lambda: tuple(p.spread(lanes) for p in self._divisor([*counts, columns.divisor()])),
                likely=True,
            )

        return divisor_at

    def _row_index(self, at: Sequence[Int]) -> Int:
        index = self._tile.sizes.index_offset
        for output, axis in zip(at, self._tile.axes, strict=False):
            if axis.form.edge is None:
                index += place_of(self._tile, axis, output) * axis.extent.index_weight
        return index

    def _index(
        self, at: Sequence[Int], first: Int, position: Int, key: Value, columns: Columns | None
    ) -> Value:
        tile, kind = self._tile, self._tile.index_kind
        code, lanes = tile.code, key.lanes

        def times(value: Value, weight: Int) -> Value:
            return value * (weight.cast(kind) if isinstance(weight, Value) else weight)

        if columns is None:
            place = code.vector(range(lanes), kind) + code.value(position, kind)
        else:
            place = columns.place()
        index = code.value(first, kind)
        if tile.row.form.edge is None:
            index = times(place, tile.row.extent.index_weight) + index
        if tile.pixel > 1:
            channels = code.vector([lane % tile.pixel for lane in range(lanes)], kind)
            index += times(channels, tile.sizes.channel_weight)
        for number, axis in enumerate(tile.axes):
            if not (axis.form.key_bits or axis.form.edge):
                continue
            tap = (key >> axis.form.key_shift & (1 << axis.form.key_bits) - 1).cast(kind)
            step = 1 if self._arithmetic.counts_taps else axis.form.dilation
            if axis.form.edge is not None:
                origin = place if axis is tile.row else place_of(tile, axis, at[number])
                tap, step = axis.cell(tap * step + code.value(origin, kind)), 1
            index += times(tap, axis.extent.index_weight * step)
        return index.spread(lanes)


def place_of(tile: Tile, axis: TileAxis, output: Int) -> Int:
    """The coordinate that an index gives to the tap with key 0 of a window."""
    if not axis.form.pooled:
        return output
    window = axis.window(output)
    return window.skipped if tile.recipe.arithmetic.counts_taps else window.origin


def single_column(tile: Tile, output: Int) -> Columns:
    row = tile.row
    return Columns(
        lambda: row.divisor(output),
        lambda: tile.code.value(place_of(tile, row, output), tile.index_kind),
    )


def regular_columns(tile: Tile, output: Int, pixels: int) -> Columns:
    """For a vector of neighbouring windows with a fixed kernel and stride."""
    return columns_at(tile, output, [lane // tile.pixel for lane in range(pixels * tile.pixel)])


def columns_at(tile: Tile, output: Int, numbers: Sequence[int]) -> Columns:
    """The same, given each lane's window as counted from `output`."""
    code, row = tile.code, tile.row
    offsets = [number * row.form.stride for number in numbers]
    start, span = row.start(output), (row.form.kernel - 1) * row.form.dilation + 1
    reach = offsets[-1] + span

    def divisor() -> Int:
        starts = code.vector(offsets, I32)
        near = (code.value(clamp(bound - start, 0, reach), I32) for bound in row.extent.counted)
        return row.count_taps(starts, starts + span, *near)

    def place() -> Value:
        if tile.recipe.arithmetic.counts_taps:
            return code.value(0, tile.index_kind)
        return code.vector(offsets, tile.index_kind) + code.value(start, tile.index_kind)

    return Columns(divisor, place, lambda: row.is_counted(output, numbers[-1] + 1))
