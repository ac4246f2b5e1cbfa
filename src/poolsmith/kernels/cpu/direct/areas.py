"""Means over exact areas. Weights follow from where a window's ends fall, so there is no table.

A task makes as many output rows as a vector has lanes. Each is first summed down its columns,
straight from the input. The rows are then transposed into lanes, so that along them every weight is
one number for a whole vector, and the results are transposed back.
"""

import math
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from poolsmith.core.reductions import Missing
from poolsmith.core.weights import Area
from poolsmith.core.windows import Proportional, ceil_div
from poolsmith.kernels.codegen.code import State
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.missing import is_absent
from poolsmith.kernels.codegen.numerics import add_product, round_to_integer
from poolsmith.kernels.codegen.transposes import block_cells, into_lanes, out_of_lanes
from poolsmith.kernels.codegen.vector import F64, I32, Int, Kind, Value, select, smaller
from poolsmith.kernels.cpu.direct.axes import Axis, axes_of, elements_of
from poolsmith.kernels.cpu.direct.kernel import digits
from poolsmith.kernels.cpu.direct.results import as_result, marked
from poolsmith.kernels.cpu.direct.weighing import working_kind
from poolsmith.kernels.cpu.runtime.host import host
from poolsmith.kernels.cpu.runtime.launch import Frame, Launch, Work
from poolsmith.kernels.cpu.sources import each_vector
from poolsmith.kernels.cpu.tuning import tuning_for
from poolsmith.kernels.layout import Layout

_AHEAD = 512  # bytes along each row that are asked for early
_SUMS = 8  # vectors that share the work of finding a row's weight
_SPARE = 48  # elements after a run: a block, and so that no pitch is a power of two


class _Extent(NamedTuple):
    """Window o covers `pace` units from `o * pace + start` on, where a cell is `scale` units."""

    count: Any
    pace: Any
    start: Any
    scale: Any
    unit_bits: Any
    """The float64 power of two that a unit weighs, so that no sum exceeds its cells."""
    strides: tuple[Any, ...]


class _Sizes(NamedTuple):
    extents: tuple[_Extent, ...]
    rows: Any
    columns: Any
    """The outputs along the row in one task."""
    pieces: Any
    pitch: Any
    """The room for one lane's cells or results, in elements."""
    divisor_bits: Any


class AreaKernel(NamedTuple):
    source: Element
    result: Element
    kind: Kind
    lanes: int
    pixel: int
    pooled: tuple[bool, ...]
    missing: Missing | None

    @property
    def array_count(self) -> int:
        return 2

    def emit(self, frame: Frame) -> None:
        frame.tasks(_Task(self, frame).emit)


class _Task:
    def __init__(self, kernel: AreaKernel, frame: Frame) -> None:
        self._kernel, self._frame, self._code, self._kind = kernel, frame, frame.code, kernel.kind
        self._sizes: _Sizes = frame.sizes
        self._row, self._fields = self._sizes.extents[-1], range(1 + bool(kernel.missing))
        self._room = self._sizes.pitch * (kernel.lanes * max(kernel.kind.size, kernel.result.size))
        self._result_step = kernel.result.size if kernel.result.dense else self._row.strides[1]
        self._divisor = self._real(self._sizes.divisor_bits)

    def emit(self, task: Int) -> None:
        code, kernel, sizes, row = self._code, self._kernel, self._sizes, self._row
        band, piece = digits(task, [0, sizes.pieces])
        first, used = piece * sizes.columns, smaller(sizes.rows - band * kernel.lanes, kernel.lanes)
        columns = smaller(row.count - first, sizes.columns)
        begin = (first * row.pace + row.start) // row.scale
        cells = ((first + columns) * row.pace + row.start + row.scale - 1) // row.scale - begin
        source = self._frame.arrays[0] + begin * row.strides[0]
        targets = code.stack(kernel.lanes)
        for lane in code.loop(0, used):
            outputs = digits(band * kernel.lanes + lane, [e.count for e in sizes.extents[:-1]])
            pairs = zip([*outputs, first], sizes.extents, strict=True)
            target = self._frame.arrays[1] + sum(output * e.strides[1] for output, e in pairs)
            code.store(targets + 8 * lane, target)
            self._sum_down(source, outputs, cells * kernel.pixel, lane, target)
        if kernel.pooled[-1]:
            self._along(first, columns, begin, cells)
            for lane in code.loop(0, used):
                self._copy_out(lane, code.load(targets + 8 * lane), columns * kernel.pixel)

    def _sum_down(
        self, source: Int, outputs: Sequence[Int], length: Int, lane: Int, target: Int
    ) -> None:
        """Into a lane's run; or straight to the output, if the row is not pooled."""
        code, kernel, step = self._code, self._kernel, self._result_step

        def down(offset: Int, lanes: int) -> None:
            sums = self._down(source, outputs, offset, lanes)
            if not kernel.pooled[-1]:
                kernel.result.store(code, target + offset * step, self._finished(sums), step)
            for field, total in enumerate(sums) if kernel.pooled[-1] else ():
                code.store(self._run(field, offset, self._kind, lane), total)

        dense = (kernel.source.dense or kernel.source.mirror) and kernel.result.dense
        lanes = _SUMS // len(self._fields) * kernel.lanes if dense else 4
        each_vector(code, 0, length, lanes, down, kernel.source.unit)

    def _copy_out(self, lane: Int, target: Int, length: Int) -> None:
        code, word = self._code, Kind("u", 8 * self._kernel.result.size)

        def copy(offset: Int, lanes: int) -> None:
            results = code.load(self._run(len(self._fields), offset, word, lane), word, lanes)
            code.store(target + offset * self._result_step, results)

        lanes = code.machine.vector_bits // word.bits if self._kernel.result.dense else 1
        each_vector(code, 0, length, lanes, copy)

    def _real(self, bits: Int) -> Value:
        return self._code.value(bits).bits_as(F64).cast(self._kind)

    def _run(self, room: int, offset: Int, kind: Kind, lane: Int) -> Any:
        return (
            self._frame.scratch
            + room * self._room
            + (lane * self._sizes.pitch + offset) * kind.size
        )

    def _vector(self, room: int, number: Int, kind: Kind) -> Any:
        return self._frame.scratch + room * self._room + number * (self._kernel.lanes * kind.size)

    def _weighed(
        self, extent: _Extent, output: Int, sums: State, term: Callable[[Int], State]
    ) -> State:
        """`sums`, and `term(cell)` times its share for each cell of a window."""
        begin, unit = output * extent.pace + extent.start, self._real(extent.unit_bits)
        end = begin + extent.pace

        def add(state: State) -> tuple[Value, State]:
            cell, reached, *totals = state
            edge = smaller((cell + 1) * extent.scale, end)
            weight = (edge - reached).cast(self._kind) * unit
            return edge < end, (
                cell + 1,
                edge,
                *(add_product(t, part, weight) for t, part in zip(totals, term(cell), strict=True)),
            )

        return self._code.repeat(
            (self._code.value(begin // extent.scale), self._code.value(begin), *sums), add
        )[2:]

    def _down(
        self, address: Int, outputs: Sequence[Int], offset: Int, lanes: int, axis: int = 0
    ) -> State:
        code, kernel = self._code, self._kernel
        if axis == len(outputs):
            step = kernel.source.size if kernel.source.dense else self._row.strides[0]
            cells = kernel.source.load(
                code, address + kernel.source.offset(offset, step), lanes, step
            )
            for line in range(0, lanes * step, 64) if isinstance(step, int) else ():
                code.prefetch(address + offset * step + _AHEAD + line)
            if kernel.missing is None:
                return (cells.cast(self._kind),)
            absent, one = is_absent(kernel.missing, cells), code.value(1, self._kind)
            return select(absent, 0, cells.cast(self._kind)), select(absent, 0, one)
        extent = self._sizes.extents[axis]

        def term(cell: Int) -> State:
            return self._down(address + cell * extent.strides[0], outputs, offset, lanes, axis + 1)

        zeros = (code.value(0, self._kind, lanes),) * len(self._fields)
        return (
            self._weighed(extent, outputs[axis], zeros, term)
            if kernel.pooled[axis]
            else term(outputs[axis])
        )

    def _along(self, first: Int, columns: Int, begin: Int, cells: Int) -> None:
        """From the lanes' runs in the first rooms to runs of results in the next."""
        code, kernel, kind, fields = self._code, self._kernel, self._kind, len(self._fields)
        lanes, pixel, word = kernel.lanes, kernel.pixel, Kind("u", 8 * kernel.result.size)
        for field in self._fields:
            for cell in code.loop(0, cells * pixel, block_cells(kind, lanes)):
                for n, vector in enumerate(
                    into_lanes(code, kind, lanes, partial(self._run, field, cell, kind))
                ):
                    code.store(self._vector(fields + field, cell + n, kind), vector)

        def term(cell: Int) -> State:
            places = (
                self._vector(fields + f, (cell - begin) * pixel + n, kind)
                for n in range(pixel)
                for f in self._fields
            )
            return tuple(code.load(place, kind, lanes) for place in places)

        for column in code.loop(0, columns):
            sums = self._weighed(
                self._row, first + column, (code.value(0, kind, lanes),) * (pixel * fields), term
            )
            for n in range(pixel):
                result = self._finished(sums[n * fields :][:fields])
                Element(kernel.result.dtype).store(
                    code, self._vector(0, column * pixel + n, word), result
                )
        for cell in code.loop(0, columns * pixel, block_cells(word, lanes)):
            block = [
                code.load(self._vector(0, cell + n, word), word, lanes)
                for n in range(block_cells(word, lanes))
            ]
            out_of_lanes(code, block, partial(self._run, fields, cell, word))

    def _finished(self, sums: State) -> Value:
        kernel, divisor = self._kernel, sums[1] if self._kernel.missing else self._divisor
        may_be_nan = kernel.source.kind.family == "f" or kernel.missing is not None
        mean = sums[0] / divisor
        if kernel.source.kind == kernel.result.kind and kernel.result.size <= 2 and not may_be_nan:
            return round_to_integer(mean, "even", I32)  # it lies between cells
        result = as_result(mean, kernel.result.dtype, may_be_nan)
        return marked(
            result, kernel.result.dtype, kernel.missing, divisor.equals(0), is_average=True
        )


def bind_area(area: Area, layouts: Sequence[Layout], divisor: int | None = None) -> Launch:
    """`divisor` stands in for the area of a window."""
    machine, (source, result) = host(), layouts
    longest = max(windows.longest for windows in area.windows)
    kind, fields = working_kind(area.dtype, area.result, longest), 1 + bool(area.missing)
    lanes, tuning = machine.vector_bits // kind.bits, tuning_for(machine)
    axes, pixel = axes_of(area, layouts, lanes, lanes // 2)
    *outer, row = extents = tuple(map(_extent, axes))
    rows, ratio = math.prod(extent.count for extent in outer), max(row.pace / row.scale, 1)
    columns = min(max(int(tuning.area_run / (ratio * pixel)), 1), row.count)
    pitch = ceil_div(int(columns * ratio + 2) * pixel, _SPARE) * _SPARE + _SPARE
    while lanes > 1 and (lanes >= 2 * rows or lanes * pitch * fields * 16 > tuning.most_staged):
        lanes //= 2
    lanes = lanes if axes[-1].windows else machine.vector_bits // kind.bits
    units = math.prod(_unit(extent.pace) for extent in extents)
    sizes = _Sizes(
        extents,
        rows,
        columns,
        ceil_div(row.count, columns),
        pitch,
        _bits((divisor or area.divisor) * units),
    )
    cells, results = elements_of(axes[-1], pixel, layouts)
    pooled = tuple(axis.windows is not None for axis in axes)
    kernel = AreaKernel(cells, results, kind, lanes, pixel, pooled, area.missing)
    scratch = 2 * fields * pitch * lanes * max(kind.size, result.dtype.itemsize)
    return Launch(
        kernel,
        machine,
        Work(sizes, ceil_div(rows, lanes) * sizes.pieces, scratch, source.nbytes + result.nbytes),
    )


def _extent(axis: Axis) -> _Extent:
    w = axis.windows
    pace, start, scale = (w.pace, w.start, w.scale) if isinstance(w, Proportional) else (1, 0, 1)
    return _Extent(axis.count, pace, start, scale, _bits(_unit(pace)), axis.strides)


def _unit(pace: int) -> float:
    return 0.5 ** (pace - 1).bit_length()


def _bits(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])
