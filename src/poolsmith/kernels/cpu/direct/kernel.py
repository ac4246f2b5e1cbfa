"""The direct kernel: for each tile, stage its cells, combine them, and hand over the results."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

from poolsmith.core.windows import ceil_div
from poolsmith.kernels.codegen.code import State
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.transposes import block_cells, into_lanes, out_of_lanes
from poolsmith.kernels.codegen.vector import (
    Int,
    Kind,
    Predicate,
    clamp,
    every,
    larger,
    select,
    smaller,
)
from poolsmith.kernels.cpu.direct.axes import Extent
from poolsmith.kernels.cpu.direct.staging import Staging
from poolsmith.kernels.cpu.direct.tile import Cells, Combiner, Places, Sink, Tile, TileInPlace
from poolsmith.kernels.cpu.runtime.launch import Frame
from poolsmith.kernels.cpu.runtime.memory import LINE
from poolsmith.kernels.cpu.sources import each_piece, each_vector

Fill: TypeAlias = float | Literal["counted"] | None
"""What filled positions hold: a cell, or zeros in every field, or there are none."""
_MOST_PREFETCHES = 16  # for one vector of results
_COPIED = 4  # vectors in one turn of a loop that only moves them
RUN = 272  # cells of each lane that are transposed in one go: whole blocks, and no power of two


class DirectSizes(NamedTuple):
    extents: tuple[Extent[Any], ...]
    tiles: tuple[Any, ...]
    """How many there are along each axis."""
    total: Any
    rows: Any
    """Of a tile: at most the staging's."""


class DirectKernel(NamedTuple):
    staging: Staging
    combiner: Combiner
    source: Element
    result: Element
    fill: Fill
    tables: int = 0
    """Further arrays, which the combiner reads."""

    @property
    def array_count(self) -> int:
        return 2 + self.tables

    @property
    def places(self) -> Places:
        return Places.of(self.staging, self.combiner.kinds, self.result, RUN)

    def emit(self, frame: Frame) -> None:
        upright = _InPlace if self.staging.in_place else _Upright
        frame.tasks((_Transposed if self.staging.transposed else upright)(self, frame).emit)


def digits(number: Int, bases: Sequence[Int]) -> list[Int]:
    """A task's place along each axis. The last changes fastest."""
    places: list[Int] = []
    for base in reversed(bases[1:]):
        rest = number // base
        places.insert(0, number - rest * base)
        number = rest
    return [number, *places]


class _Row(NamedTuple):
    """A row of the input."""

    address: Int
    held: Predicate = True
    filled: Predicate = True


class _Task:
    def __init__(self, kernel: DirectKernel, frame: Frame) -> None:
        self._kernel, self._frame, self._code = kernel, frame, frame.code
        self._staging, self._combiner, self._places = kernel.staging, kernel.combiner, kernel.places
        self._sizes: DirectSizes = frame.sizes
        self._extents, self._pixel = self._sizes.extents, kernel.staging.pixel
        self._word = Kind("u", 8 * kernel.result.size)

    def _first_outputs(self, number: Int) -> list[Int]:
        staging, outputs = self._staging, digits(number, self._sizes.tiles)
        band = outputs[staging.down] // staging.period
        outputs[staging.down] += band * staging.period * (self._sizes.rows - 1)
        if not staging.transposed:
            outputs[-1] *= staging.columns
        return outputs

    def _moved(self, row: _Row, axis: int, output: Int, tap: Int) -> _Row:
        """To one tap of a window along an outer axis."""
        form, extent = self._staging.forms[axis], self._extents[axis]
        position = self._start(axis, output) + tap * form.dilation
        cell = form.edge.cell(position, extent.size) if form.edge else position
        held, filled = (
            every(so_far, position >= low, position < high)
            for so_far, (low, high) in ((row.held, extent.held), (row.filled, extent.filled))
        )
        return _Row(row.address + cell * extent.strides[0], held, filled)

    def _start(self, axis: int, output: Int) -> Int:
        start: Int = self._extents[axis].start + output * self._staging.forms[axis].stride
        return start

    def _slab_row(self, outputs: Sequence[Int], slab: Int) -> _Row:
        row, forms = _Row(self._frame.arrays[0]), self._staging.forms[: self._staging.down]
        for axis, tap in zip(
            range(len(forms)), digits(slab, [f.kernel for f in forms]), strict=False
        ):
            row = self._moved(row, axis, outputs[axis], tap)
        return row

    def _result_address(self, outputs: Sequence[Int]) -> Int:
        pairs = zip(outputs, self._extents, strict=True)
        address: Int = self._frame.arrays[1] + sum(o * extent.strides[1] for o, extent in pairs)
        return address

    def _bounds(self, first: Int, length: Int) -> list[Int]:
        """Within a run of a row's elements: where its constants, and then its cells, lie."""
        extent, pixel = self._extents[-1], self._pixel
        ends = (extent.filled[0], *extent.held, extent.filled[1])
        return [clamp(end * pixel - first, 0, length) for end in ends]

    def _stage_run(
        self, row: _Row, first: Int, length: Int, bounds: Sequence[Int], targets: Sequence[Int]
    ) -> None:
        """`length` elements of a row from `first` on, to an address for each field."""
        code = self._code
        combiner = self._combiner
        source = self._kernel.source
        extent = self._extents[-1]
        lanes, step = self._staging.lanes, source.size if source.dense else extent.strides[0]
        low, high = (select(row.held, bound, 0) for bound in bounds[1:3])

        def put(offset: Int, fields: State) -> None:
            for target, field in zip(targets, fields, strict=True):
                code.store(target + offset * field.kind.size, field)

        def pad() -> None:
            for begin, end in ((0, low), (high, length)):
                each_vector(
                    code, begin, end, lanes, lambda at, n: put(at, combiner.absent(code, n))
                )
            if self._kernel.fill is not None:
                begin, end = (select(row.filled, bound, 0) for bound in bounds[::3])
                each_vector(code, begin, end, lanes, lambda at, width: put(at, self._filled(width)))

        def copy(offset: Int, element: Int, width: int) -> None:
            cells = source.load(code, row.address + element * step, width, step)
            if (unfit := combiner.is_unfit(cells)) is not None:
                code.branch(unfit.any() if width > 1 else unfit, self._frame.report, likely=False)
            put(low + offset, combiner.staged(code, cells))

        code.branch(high - low < length, pad, likely=False)
        edge = self._staging.forms[-1].edge
        width = _COPIED * lanes if source.dense or source.mirror else min(lanes, 4)
        each_piece(code, edge, first + low, high - low, extent.size, self._pixel, width, copy)

    def _filled(self, lanes: int) -> State:
        code, fill = self._code, self._kernel.fill
        if isinstance(fill, float | int):
            return self._combiner.staged(code, code.value(fill, self._kernel.source.kind, lanes))
        return tuple(code.value(0, kind, lanes) for kind in self._combiner.kinds)

    def _combine(self, sink: Sink, make: Callable[..., Tile] = Tile) -> None:
        frame, result = self._frame, Element(self._kernel.result.dtype)
        tile = make(
            self._code,
            self._staging,
            self._combiner,
            result,
            frame.scratch,
            self._places,
            sink,
            frame.arrays[2:],
        )
        self._combiner.emit(tile)

    def _copy_out(self, source: Int, target: Int, length: Int) -> None:
        code, word, dense = self._code, self._word, self._kernel.result.dense
        step = word.size if dense else self._extents[-1].strides[1]

        def copy(offset: Int, lanes: int) -> None:
            code.store(target + offset * step, code.load(source + offset * word.size, word, lanes))

        lanes = _COPIED * code.machine.vector_bits // word.bits
        each_vector(code, 0, length, lanes if dense else 1, copy)


class _Upright(_Task):
    """Lanes are neighbouring columns."""

    def emit(self, task: Int) -> None:
        code, staging, places, pixel = self._code, self._staging, self._places, self._pixel
        outputs, down, form = self._first_outputs(task), staging.down, staging.forms[-1]
        left = self._extents[down].count - outputs[down]
        rows = smaller((left + (staging.period - 1)) // staging.period, staging.rows)
        columns = smaller(self._extents[-1].count - outputs[-1], staging.columns)
        first = self._start(down + 1, outputs[-1]) * pixel
        length = ((columns - 1) * form.stride + form.span) * pixel
        bounds = self._bounds(first, length)
        height = (rows - 1) * staging.form.stride + staging.form.span
        planes = [
            (self._frame.scratch + p, k.size)
            for p, k in zip(places.planes, self._combiner.kinds, strict=True)
        ]
        for slab in code.loop(0, staging.slabs):
            corner = self._slab_row(outputs, slab)
            for tap in code.loop(0, height):
                offset = slab * staging.slab + tap * staging.pitch
                row = self._moved(corner, down, outputs[down], tap)
                self._stage_run(
                    row, first, length, bounds, [p + offset * size for p, size in planes]
                )

        target = self._result_address(outputs)
        pitch = self._extents[down].strides[1] * staging.period
        length, buffer = columns * pixel, self._frame.scratch + places.results
        block = self._combiner.block(staging)
        at_once = every(
            self._kernel.result.dense and staging.step == staging.lanes,
            length >= staging.lanes * block.vectors,
            block.rows == 1 or rows // block.rows * block.rows >= rows,
        )
        address, step = select(at_once, target, buffer), select(at_once, pitch, places.result_pitch)
        self._combine(
            Sink(
                address,
                step,
                rows,
                larger(length, staging.step * block.vectors),
                self._ahead(outputs, first, height),
                outputs[-2:],
            )
        )

        def copy_rows() -> None:
            for row in code.loop(0, rows):
                self._copy_out(buffer + row * places.result_pitch, target + row * pitch, length)

        code.branch(at_once, tuple, copy_rows, likely=True)

    def _ahead(
        self, outputs: Sequence[Int], first: Int, height: Int
    ) -> Callable[[Int, Int, int], None]:
        """Staging waits for memory, unless its cells were asked for while the last tile ran."""
        code, staging, source = self._code, self._staging, self._kernel.source
        down, stride, spacing = staging.down, staging.form.stride, staging.forms[-1].stride
        lines = ceil_div(staging.lanes * spacing * source.size, LINE)
        if not source.dense or stride * lines > _MOST_PREFETCHES:
            return lambda row, column, lanes: None
        last = self._slab_row(outputs, staging.slabs - 1)
        pitch = self._extents[down].strides[0] * staging.forms[down].dilation
        start = self._start(down, outputs[down]) * self._extents[down].strides[0]
        corner = last.address + start + height * pitch + first * source.size

        def ahead(row: Int, column: Int, lanes: int) -> None:
            for number in range(stride):
                address = (
                    corner + (row * stride + number) * pitch + column * (spacing * source.size)
                )
                for line in range(0, lanes * spacing * source.size if lanes > 1 else 0, LINE):
                    code.prefetch(address + line, level=2)

        return ahead


class _InPlace(_Task):
    """Upright, with nothing staged. A row's last tile takes what is left over."""

    def emit(self, task: Int) -> None:
        staging, extent, outputs = self._staging, self._extents[-2], self._first_outputs(task)
        rows = smaller(extent.count - outputs[-2], staging.rows)
        left = self._extents[-1].count - outputs[-1]
        length = select(left < 2 * staging.columns, left, staging.columns) * self._pixel
        first = self._start(staging.down + 1, outputs[-1]) * self._extents[-1].strides[0]
        corners = [
            self._moved(self._slab_row(outputs, slab), staging.down, outputs[-2], 0).address + first
            for slab in range(staging.slabs)
        ]
        cells = Cells(self._kernel.source, corners, extent.strides[0], self._frame.report)
        sink = Sink(self._result_address(outputs), extent.strides[1], rows, length)
        self._combine(sink, partial(TileInPlace, cells))


class _Transposed(_Task):
    """Each lane is a tile of its own."""

    def emit(self, task: Int) -> None:
        code, staging, places, pixel = self._code, self._staging, self._places, self._pixel
        lanes, form, count = staging.lanes, staging.form, self._extents[-1].count
        used = smaller(self._sizes.total - task * lanes, lanes)
        rows = smaller(count, self._sizes.rows)
        corners = code.stack(lanes * len(self._extents))
        words = range(0, 8 * len(self._extents), 8)
        for lane in code.loop(0, used):
            for word, output in zip(words, self._first_outputs(task * lanes + lane), strict=True):
                code.store(corners + lane * words.stop + word, output)

        def each_lane(visit: Callable[[Int, list[Int]], None]) -> None:
            for lane in code.loop(0, used):
                visit(lane, [code.load(corners + lane * words.stop + word) for word in words])

        length = ((rows - 1) * form.stride + form.span) * pixel
        for slab in code.loop(0, staging.slabs):
            for done in code.loop(0, length, RUN):
                self._stage_runs(each_lane, slab, done, smaller(length - done, RUN))
        results = self._frame.scratch + places.results
        self._combine(Sink(results, places.result_pitch, rows, staging.width))
        for done in code.loop(0, rows * pixel, RUN):
            self._hand_over(each_lane, done, smaller(rows * pixel - done, RUN))

    def _stage_runs(self, each_lane: Any, slab: Int, done: Int, length: Int) -> None:
        code = self._code
        staging = self._staging
        kinds = self._combiner.kinds
        scratch = self._frame.scratch
        lanes, row = staging.lanes, len(self._extents) - 1
        runs = [
            scratch + self._places.runs + lanes * RUN * sum(k.size for k in kinds[:n])
            for n in range(len(kinds))
        ]

        def stage(lane: Int, outputs: Sequence[Int]) -> None:
            first = self._start(row, outputs[-1]) * self._pixel + done
            targets = [
                run + lane * (RUN * kind.size) for run, kind in zip(runs, kinds, strict=True)
            ]
            self._stage_run(
                self._slab_row(outputs, slab), first, length, self._bounds(first, length), targets
            )

        each_lane(stage)
        for run, plane, kind in zip(runs, self._places.planes, kinds, strict=True):
            target = scratch + plane + (slab * staging.slab + done * lanes) * kind.size
            for cell in code.loop(0, length, block_cells(kind, lanes)):
                block = into_lanes(
                    code, kind, lanes, partial(_in_run, run + cell * kind.size, kind)
                )
                for number, vector in enumerate(block):
                    code.store(target + (cell + number) * (lanes * kind.size), vector)

    def _hand_over(self, each_lane: Any, done: Int, length: Int) -> None:
        code = self._code
        word = self._word
        lanes = self._staging.lanes
        scratch = self._frame.scratch
        runs = scratch + self._places.runs
        cells = block_cells(word, lanes)
        extent = self._extents[-1]
        for cell in code.loop(0, length, cells):
            first = scratch + self._places.results + (done + cell) * (lanes * word.size)
            block = [code.load(first + n * lanes * word.size, word, lanes) for n in range(cells)]
            out_of_lanes(code, block, partial(_in_run, runs + cell * word.size, word))

        def copy(lane: Int, outputs: Sequence[Int]) -> None:
            left = smaller((extent.count - outputs[-1]) * self._pixel - done, length)
            step = word.size if self._kernel.result.dense else extent.strides[1]
            self._copy_out(
                runs + lane * (RUN * word.size), self._result_address(outputs) + done * step, left
            )

        each_lane(copy)


def _in_run(first: Int, kind: Kind, lane: int) -> Int:
    return first + lane * RUN * kind.size
