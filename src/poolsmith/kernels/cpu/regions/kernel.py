"""The kernels. A task is a group of boxes of one image, and some blocks of its channels."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from poolsmith.core.regions import FLOOR
from poolsmith.kernels.codegen.code import State
from poolsmith.kernels.codegen.numerics import add_product
from poolsmith.kernels.codegen.vector import I32, I64, U64, Int, Value, larger, select, smaller
from poolsmith.kernels.cpu.regions.planes import Form, Place, Planes
from poolsmith.kernels.cpu.regions.taps import ENTRY, WEIGHT, Axis, Span, Taps
from poolsmith.kernels.cpu.runtime.launch import Frame


class Sizes(NamedTuple):
    channels: Int
    blocks: Int
    ratio: Int
    staged: Int
    """1 if a task takes an image's boxes and one block, which it holds in scratch. 0 if it takes
    one box and every block, and reads the map where it lies."""
    axes: tuple[Axis, ...]
    places: tuple[Place, ...]
    rooms: tuple[Int, ...]
    """Where the scratch holds a block of each array."""


class Kernel(NamedTuple):
    """Its arrays are the map, the pooled values and any indices, and then four of the boxes: their
    images, their places, the order to take them in, and where each image's start in that."""

    method: str
    """How a bin is pooled: as its "cells", or as the "mean" or "maximum" of its points."""
    backward: bool
    forms: tuple[Form, ...]
    lanes: int
    vectors: int
    stages: bool
    """Whether `Sizes.staged` may be 1."""

    @property
    def array_count(self) -> int:
        return len(self.forms) + 4

    def emit(self, frame: Frame) -> None:
        frame.tasks(_Task(self, frame).emit)


class _Task:
    def __init__(self, kernel: Kernel, frame: Frame) -> None:
        self.kernel, self.frame, self.code = kernel, frame, frame.code
        self.sizes: Sizes = frame.sizes
        self.images, self.boxes, self.order, self.starts = frame.arrays[-4:]
        self.real, self.vectors = kernel.forms[0].element.kind, range(kernel.vectors)

    def emit(self, task: Int) -> None:
        staged = self.kernel.backward or (self.kernel.stages and self.sizes.staged > 0)
        self.code.branch(staged, lambda: self._image(task), lambda: self._box(task))

    def _box(self, task: Int) -> None:
        box = self._ordered(task)
        image = self.code.load(self.images + 8 * box)
        self._pool(lambda block: self._planes(0, image, block), box, 0, self.sizes.blocks)

    def _image(self, task: Int) -> None:
        code, (down, across) = self.code, self.sizes.axes
        image = task // self.sizes.blocks
        block = task - image * self.sizes.blocks
        first, stop = (code.load(self.starts + 8 * (image + n)) for n in (0, 1))
        whole = self._planes(0, image, block)
        held = whole.packed(self.frame.scratch + self.sizes.rooms[0], across.size)
        if not self.kernel.backward:
            code.branch(first < stop, lambda: whole.copy(held, inwards=True))
            for number in code.loop(first, stop):
                self._pool(lambda _: held, self._ordered(number), block, 1)
            return
        for cell in code.loop(0, down.size * across.size):
            for vector in self.vectors:
                held.store(cell * held.place.column, vector, self._constant(0))
        add = self._route if self.kernel.method == "cells" else self._spread
        for number in code.loop(first, stop):
            add(held, self._ordered(number), block, self._ordered(smaller(number + 1, stop - 1)))
        whole.copy(held, inwards=False)

    def _ordered(self, number: Int) -> Value:
        return self.code.load(self.order + 8 * number)

    def _planes(self, array: int, image: Int, block: Int) -> Planes:
        """The last block may overlap the one before it, and then gives the same bits again."""
        kernel, place = self.kernel, self.sizes.places[array]
        width = kernel.lanes * kernel.vectors
        channel = smaller(block * width, self.sizes.channels - width)
        address = self.frame.arrays[array] + image * place.image + channel * place.channel
        return Planes(self.code, kernel.forms[array], place, address, kernel.lanes, kernel.vectors)

    def _room(self, array: int, planes: Planes, number: Int = 0) -> Planes:
        """Where a box's bins are worked on: in scratch, if they are quicker to transpose."""
        if not planes.form.transposes:
            return planes
        down, across = self.sizes.axes
        held = planes.packed(self.frame.scratch + self.sizes.rooms[array], across.bins)
        return held._replace(address=held.address + number * down.bins * held.place.row)

    def _taps(self, box: Int, place: Place) -> tuple[list[Taps], list[Value]]:
        """Each axis's taps, and its count of points in a bin."""
        code, real, sizes = self.code, self.real, self.sizes
        numbers = [code.load(self.boxes + (4 * box + n) * real.size, real) for n in range(4)]
        lists, counts = [], []
        for n, stride in enumerate((place.row, place.column)):
            lists.append(taps := Taps(code, sizes.axes[n], self.frame.scratch, stride))
            if self.kernel.method == "cells":
                taps.of_cells(numbers[n], numbers[n + 2], 1 if n else sizes.axes[1].size)
            else:
                merged = self.kernel.method == "mean"
                counts.append(taps.of_points(numbers[n], numbers[n + 2], sizes.ratio, merged))
        return lists, counts

    def _bins(self, soon: Sequence[Planes]) -> Iterator[tuple[Int, Int]]:
        """Each bin. On the way it prefetches `soon`, since boxes come in no order of memory."""
        down, across = self.sizes.axes
        for row in self.code.loop(0, down.bins):
            for column in self.code.loop(0, across.bins):
                for planes in soon:
                    in_runs = (row * across.bins + column) * planes.cell_bytes
                    dense = planes.form.element.dense
                    planes.prefetch(planes.offset(row, column) if dense else in_runs)
                yield row, column

    def _fold(
        self,
        planes: Planes,
        spans: Sequence[Span],
        state: State,
        body: Callable[[Planes, Value, State], State],
    ) -> State:
        """`body(cell, weight, state)` for each tap. For whole cells a number is the weight."""
        code, whole = self.code, self.kernel.method == "cells"

        def tap(entry: Int) -> tuple[Value, Value]:
            return code.load(entry), code.load(entry + WEIGHT, I32 if whole else self.real)

        def each_row(entry: Int, state: State) -> State:
            row, down = tap(entry)
            start, down = planes.address + row, down.spread(planes.lanes)

            def each_column(entry: Int, state: State) -> State:
                column, across = tap(entry)
                weight = down + across if whole else down * across
                return body(planes._replace(address=start + column), weight, state)

            return code.fold(*spans[1], state, each_column, ENTRY)

        return code.fold(*spans[0], state, each_row, ENTRY)

    def _pool(self, source: Callable[[Int], Planes], box: Int, first: Int, blocks: Int) -> None:
        """Blocks are the inner loop, so that a cell's channels are read together."""
        code, count, outputs = self.code, self.kernel.vectors, range(1, len(self.kernel.forms))
        taps, counts = self._taps(box, source(first).place)
        none = (code.value(-1, I32, self.kernel.lanes),) * count * (len(outputs) - 1)
        for row, column in self._bins([self._planes(n, box, first) for n in outputs]):
            spans = taps[0].span(row), taps[1].span(column)
            start = (self._start([stop - start for start, stop in spans], counts),) * count + none
            for block in code.loop(0, blocks):
                state = iter(self._fold(source(first + block), spans, start, self._merge))
                for n in outputs:
                    room = self._room(n, self._planes(n, box, first + block), block)
                    for vector in self.vectors:
                        room.store(room.offset(row, column), vector, next(state))
        for n in outputs:
            if self.kernel.forms[n].transposes:
                for block in code.loop(0, blocks):
                    planes = self._planes(n, box, first + block)
                    planes.copy(self._room(n, planes, block), inwards=False)

    def _merge(self, cell: Planes, weight: Value, state: State) -> State:
        pairs = [(state[vector], cell.load(0, vector)) for vector in self.vectors]
        if self.kernel.method == "mean":
            return tuple(add_product(total, weight, value) for total, value in pairs)
        if self.kernel.method == "maximum":
            terms = [(best, weight * value) for best, value in pairs]
            return tuple(select((term > best) | term.is_nan(), term, best) for best, term in terms)
        won = zip(pairs, state[len(pairs) :], strict=False)
        indices = [select(best < value, weight, index) for (best, value), index in won]
        return *(larger(best, value) for best, value in pairs), *indices

    def _start(self, listed: Sequence[Value], counts: Sequence[Value]) -> Value:
        """A bin's value before its taps, whose lists take `listed` bytes."""
        if self.kernel.method == "mean":
            return self._constant(0)
        full, lowest = (listed[0] > 0) & (listed[1] > 0), FLOOR
        for size, count in zip(listed, counts, strict=False):  # a tap that is not listed gave 0
            full, lowest = full & size.equals(2 * ENTRY * count), -float("inf")
        start: Value = select(full, self.code.value(lowest, self.real), 0)
        return start.spread(self.kernel.lanes)

    def _spread(self, totals: Planes, box: Int, block: Int, following: Int) -> None:
        """The gradient of a mean of points."""
        grad = self._room(1, planes := self._planes(1, box, block))
        if planes.form.transposes:
            planes.copy(grad, inwards=True)
        (down, across), _ = self._taps(box, totals.place)

        def add(values: list[Value], cell: Planes, weight: Value, _: State) -> State:
            for vector, value in enumerate(values):
                cell.store(0, vector, add_product(cell.load(0, vector), weight, value))
            return ()

        for row, column in self._bins([self._planes(1, following, block)]):
            values = [grad.load(grad.offset(row, column), vector) for vector in self.vectors]
            self._fold(totals, (down.span(row), across.span(column)), (), partial(add, values))

    def _route(self, totals: Planes, box: Int, block: Int, following: Int) -> None:
        """The gradient of a maximum of cells, a channel at a time. It reports a bad index."""
        code, (down, across) = self.code, self.sizes.axes
        cells, arrays = code.value(down.size * across.size, U64), (1, 2)
        grad, indices = (self._planes(n, box, block) for n in arrays)

        def add(channel: int, value: Value, index: Value) -> None:
            total = totals.address + index * totals.place.column + channel * self.real.size
            code.branch(
                index.cast(U64) < cells,
                lambda: code.store(total, code.load(total, self.real) + value),
                lambda: code.branch(~index.equals(-1), self.frame.report),
                likely=True,
            )

        for row, column in self._bins([self._planes(n, following, block) for n in arrays]):
            pairs = zip(grad.singly(row, column), indices.singly(row, column), strict=True)
            for channel, (value, index) in enumerate(pairs):
                add(channel, value, index.cast(I64))

    def _constant(self, number: float) -> Value:
        return self.code.value(number, self.real, self.kernel.lanes)
