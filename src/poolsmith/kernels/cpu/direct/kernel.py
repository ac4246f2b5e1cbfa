"""The direct kernel: for each tile, stage its cells, combine them, and hand over the results."""

from collections.abc import Callable, Iterator, Sequence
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
    Value,
    clamp,
    every,
    larger,
    select,
    smaller,
)
from poolsmith.kernels.cpu.direct.axes import Extent
from poolsmith.kernels.cpu.direct.in_place import Inside, Listed, TileInPlace
from poolsmith.kernels.cpu.direct.staging import Staging
from poolsmith.kernels.cpu.direct.tile import Combiner, Places, Sink, Tile
from poolsmith.kernels.cpu.runtime.launch import Frame
from poolsmith.kernels.cpu.runtime.memory import LINE
from poolsmith.kernels.cpu.sources import each_piece, each_vector

Fill: TypeAlias = float | Literal["counted"] | None
"""What filled positions hold: a cell, or zeros in every field, or there are none."""
_MOST_PREFETCHES = 16  # for one vector of results
_COPIED = 4  # vectors in one turn of a loop that only moves them
_BORDER_GROUP = 8  # pixels of a long border that are moved together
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
        return Places.of(self.staging, self.combiner, self.result, RUN)

    def emit(self, frame: Frame) -> None:
        frame.tasks((_Transposed if self.staging.transposed else _Upright)(self, frame).emit)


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
                if self._staging.in_place:
                    source.store(code, target + offset * source.size, field)
                else:
                    code.store(target + offset * field.kind.size, field)

        def pad() -> None:
            for begin, end in ((0, low), (high, length)):
                each_vector(
                    code, begin, end, lanes, lambda at, n: put(at, combiner.absent(code, n))
                )
            if self._kernel.fill is not None:
                begin, end = (select(row.filled, bound, 0) for bound in bounds[::3])
                each_vector(code, begin, end, lanes, lambda at, width: put(at, self._filled(width)))

        def copy(offset: Int, element: Int, width: int, picks: Sequence[int] = ()) -> None:
            cells = source.load(code, row.address + source.offset(element, step), width, step)
            if not self._staging.in_place and (unfit := combiner.is_unfit(cells)) is not None:
                code.branch(unfit.any() if width > 1 else unfit, self._frame.report, likely=False)
            put(low + offset, self._staged(cells.pick(picks) if picks else cells))

        code.branch(high - low < length, pad, likely=False)
        edge = self._staging.forms[-1].edge
        width = _COPIED * lanes if source.dense or source.mirror else min(lanes, 4)
        width = lanes if self._staging.in_place else width
        run = first + low, high - low
        long = source.dense and self._staging.forms[-1].span > 2 * _BORDER_GROUP
        group = _BORDER_GROUP if long and self._pixel <= _COPIED else 1
        each_piece(code, edge, *run, extent.size, self._pixel, width, copy, source.unit, group)

    def _staged(self, cells: Value) -> State:
        return (cells,) if self._staging.in_place else self._combiner.staged(self._code, cells)

    def _filled(self, lanes: int) -> State:
        code, fill = self._code, self._kernel.fill
        if isinstance(fill, float | int):
            return self._staged(code.value(fill, self._kernel.source.kind, lanes))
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
        block, count = self._combiner.block(staging), self._extents[-1].count
        if staging.in_place:  # a last tile that is narrower than a block starts earlier
            last = count - ceil_div(staging.lanes * block.vectors, pixel)
            outputs[-1] = smaller(outputs[-1], larger(last, 0))
        left = self._extents[down].count - outputs[down]
        rows = smaller((left + (staging.period - 1)) // staging.period, staging.rows)
        columns = smaller(count - outputs[-1], staging.columns)
        first = self._start(down + 1, outputs[-1]) * pixel
        made_rows = (rows + (block.rows - 1)) // block.rows * block.rows
        length, buffer = columns * pixel, self._frame.scratch + places.results
        made = larger(length, staging.step * block.vectors)
        height = ((made_rows if staging.in_place else rows) - 1) * staging.form.stride
        height += staging.form.span
        make: Callable[..., Tile] = Tile
        if staging.in_place:
            found = self._find_rows(outputs, first, made, height)
            make = partial(TileInPlace, found, self._kernel.source, self._frame.report)
        else:
            cells = (columns - 1) * form.stride + form.span
            self._stage_rows(outputs, first, cells * pixel, height)

        target = self._result_address(outputs)
        pitch = self._extents[down].strides[1] * staging.period
        at_once = staging.inside or every(
            self._kernel.result.dense and staging.step == staging.lanes,
            length >= staging.lanes * block.vectors,
            block.rows == 1 or rows >= made_rows,
        )
        address, step = select(at_once, target, buffer), select(at_once, pitch, places.result_pitch)
        read = (block.rows - 1) * staging.form.stride + staging.form.span
        ahead = self._ahead(outputs, first, read if staging.in_place else height)
        self._combine(Sink(address, step, rows, made, ahead, outputs[-2:], made - length), make)

        def copy_rows() -> None:
            for row in code.loop(0, rows):
                self._copy_out(buffer + row * places.result_pitch, target + row * pitch, length)

        code.branch(at_once, tuple, copy_rows, likely=True)

    def _each_row(self, outputs: Sequence[Int], height: Int) -> Iterator[tuple[Int, Int, _Row]]:
        """A tile's rows, each with its slab and its place there."""
        down = self._staging.down
        for slab in self._code.loop(0, self._staging.slabs):
            corner = self._slab_row(outputs, slab)
            for tap in self._code.loop(0, height):
                yield slab, tap, self._moved(corner, down, outputs[down], tap)

    def _stage_rows(self, outputs: Sequence[Int], first: Int, length: Int, height: Int) -> None:
        staging, bounds = self._staging, self._bounds(first, length)
        planes = [self._frame.scratch + plane for plane in self._places.planes]
        for slab, tap, row in self._each_row(outputs, height):
            offset = slab * staging.slab + tap * staging.pitch
            pairs = zip(planes, self._combiner.kinds, strict=True)
            self._stage_run(row, first, length, bounds, [p + offset * k.size for p, k in pairs])

    def _find_rows(
        self, outputs: Sequence[Int], first: Int, made: Int, height: Int
    ) -> Inside | Listed:
        """Stages the ends of rows where a step would leave the input, and rows that lie outside."""
        code, staging, source = self._code, self._staging, self._kernel.source
        if staging.inside:
            slabs = (self._slab_row(outputs, slab) for slab in range(staging.slabs))
            tops = (self._moved(slab, staging.down, outputs[-2], 0) for slab in slabs)
            corners = [top.address + first * source.size for top in tops]
            return Inside(corners, self._extents[-2].strides[0])
        block, spacing = self._combiner.block(staging), staging.forms[-1].stride
        last = made * spacing + (staging.across[-1] if block.sweeps else -staging.step * spacing)
        end = last + block.reach
        low, high = (clamp(at - first, 0, end) for at in (0, self._extents[-1].size * self._pixel))
        needed = smaller(last if block.sweeps else end, staging.pitch)
        left = select(low > 0, smaller(low + block.reach, needed), 0)
        right = select(high < end, larger(high - block.reach, left), needed)
        table = self._frame.scratch + self._places.rows
        tables = table, table + 8 * staging.slabs * staging.height
        for slab, tap, row in self._each_row(outputs, height):
            staged = self._frame.scratch + (slab * staging.slab + tap * staging.pitch) * source.size
            own = select(row.held, row.address + first * source.size, staged)
            for table, address in zip(tables, (own, staged), strict=True):
                code.store(table + 8 * (slab * staging.height + tap), address)

            def stage_ends(row: _Row = row, staged: Int = staged) -> None:
                for side in code.loop(0, 2):
                    begin = select(side > 0, select(row.held, right, left), 0)
                    length = select(side > 0, needed, left) - begin
                    bounds = self._bounds(first + begin, length)
                    target = [staged + begin * source.size]
                    code.branch(
                        length > 0,
                        partial(self._stage_run, row, first + begin, length, bounds, target),
                    )

            code.branch(every(row.held, left + needed <= right), tuple, stage_ends)
        inside = (low + (spacing - 1)) // spacing, (high - block.reach) // spacing + 1
        return Listed(tables, inside)

    def _ahead(
        self, outputs: Sequence[Int], first: Int, height: Int
    ) -> Callable[[Int, Int, int], None]:
        """Loads wait for memory, unless their cells were asked for `height` rows earlier."""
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
        run = RUN - RUN % self._kernel.source.unit
        for slab in code.loop(0, staging.slabs):
            for done in code.loop(0, length, run):
                self._stage_runs(each_lane, slab, done, smaller(length - done, run))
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
