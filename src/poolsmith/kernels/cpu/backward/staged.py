"""From short windows back to their cells: each cell gathers what its windows hand it.

A task first *stages* its outputs in scratch memory, between blank margins: the values, and for a
maximum the tap that each one names. It then writes its cells in order, a vector at a time. Terms
are added in the outputs' scan order, so the bits are those of a scatter.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Generic, NamedTuple

from poolsmith.core.windows import ceil_div
from poolsmith.kernels.codegen.code import State
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.vector import (
    I32,
    I64,
    U8,
    U32,
    U64,
    Int,
    Value,
    every,
    join,
    known,
    larger,
    select,
    smaller,
)
from poolsmith.kernels.cpu.runtime.launch import Frame
from poolsmith.kernels.cpu.separable.sizes import N

MARGIN = 16  # staged pixels before each row, and at least as many after it
_UNROLL = 4  # vectors of a row


class StagedAxis(NamedTuple):
    """Cells come in *runs* of one stride. Run u takes from the outputs near u."""

    kernel: int = 1
    stride: int = 1
    before: int = 0

    def sources(self, phase: int) -> list[tuple[int, int]]:
        """For a cell of run u: each output that holds it, counted from u, and at which tap."""
        moves = ((phase + self.before - tap, tap) for tap in reversed(range(self.kernel)))
        return [(move // self.stride, tap) for move, tap in moves if move % self.stride == 0]

    @property
    def reach(self) -> tuple[int, int]:
        """The first and the last output that run 0 takes from."""
        return -((self.kernel - 1 - self.before) // self.stride), ceil_div(self.before, self.stride)


class StagedExtent(NamedTuple, Generic[N]):
    size: N
    outputs: N
    counted: tuple[N, N]
    pitch: N
    """Staged places from one output to the next."""


class StagedSizes(NamedTuple, Generic[N]):
    extents: tuple[StagedExtent[N], ...]
    planes: N
    task_planes: N
    piece: N
    """Runs along the first axis that are staged together."""
    task_runs: N
    tasks_in_plane: N
    divisor: N
    staged: N
    """Places in scratch memory."""
    ahead: N


class Staged(NamedTuple):
    """Indices count within the window. It reports one that is out of range."""

    axes: tuple[StagedAxis, ...]
    """The pooled axes, then any channels that are too many for a pixel."""
    pixel: int
    add: bool
    dividing: tuple[int, ...]
    """The axes along which divisors vary."""
    elements: tuple[Element, ...]
    """Of the values, any indices and the result."""

    @property
    def array_count(self) -> int:
        return len(self.elements)

    @property
    def indexed(self) -> bool:
        return len(self.elements) > 2

    def emit(self, frame: Frame) -> None:
        code, sizes = frame.code, frame.sizes
        runs = _runs(self.axes[0], sizes.extents[0])

        def run(task: Int) -> None:
            group = task // sizes.tasks_in_plane
            first = (task - group * sizes.tasks_in_plane) * sizes.task_runs
            plane, stop = group * sizes.task_planes, smaller(first + sizes.task_runs, runs)
            end = smaller(plane + sizes.task_planes, sizes.planes)
            for number in code.loop(plane, end):
                for start in code.loop(first, stop, sizes.piece):
                    piece = _Piece(self, frame, number, start, smaller(stop - start, sizes.piece))
                    piece.stage()
                    piece.gather(piece.cell_number(end - 1, stop))

        frame.tasks(run)


def _runs(axis: StagedAxis, extent: StagedExtent[Int]) -> Int:
    return (extent.size + (axis.stride - 1)) // axis.stride


class _Piece:
    """Some runs along the first axis of one plane, with all of the other axes."""

    def __init__(self, kernel: Staged, frame: Frame, plane: Int, first: Int, runs: Int) -> None:
        self._kernel, self._frame, self._code, self._plane = kernel, frame, frame.code, plane
        self._sizes: StagedSizes[Int] = frame.sizes
        self._axes, self._extents = kernel.axes, self._sizes.extents
        self._kind = kernel.elements[0].kind
        self._lanes = frame.code.machine.vector_bits // self._kind.bits
        self._pixel, self._step = kernel.pixel, self._lanes // kernel.pixel
        self._reach = ceil_div(self._lanes, kernel.pixel)
        """The pixels that a vector touches. It holds `step` whole ones."""
        # Comparisons that give masks take any width, and narrow loads split fewer cache lines.
        self._tap = U8 if frame.code.machine.masks_loads(8) else I32
        self._firsts = [first, *[0] * (len(self._axes) - 1)]
        self._runs = [runs, *map(_runs, self._axes[1:], self._extents[1:])]
        self._pitches = [*(extent.pitch for extent in self._extents[:-1]), kernel.pixel]
        self._numbers = frame.code.vector([n // kernel.pixel for n in range(self._lanes)], I32)

    def stage(self) -> None:
        code, row = self._code, len(self._axes) - 1

        def rows(at: tuple[Int, ...], faults: State) -> State:
            (low, high), first = self._axes[len(at)].reach, self._firsts[len(at)]
            start, stop = first + low, first + self._runs[len(at)] + high
            if len(at) == row:
                return self._stage_row(at, start, stop, faults)
            return code.fold(start, stop, faults, lambda o, so_far: rows((*at, o), so_far))

        for faults in rows((), (code.value(0, I32, self._lanes),) * self._kernel.indexed):
            code.branch(faults.any(), self._frame.report, likely=False)

    def _stage_row(self, at: Sequence[Int], start: Int, stop: Int, faults: State) -> State:
        code, lanes, count = self._code, self._lanes, self._extents[-1].outputs
        fields = code.value(0, self._kind, lanes), code.value(-1, self._tap, lanes)
        blank, step = fields[: 1 + len(faults)], self._step
        row, taps = self._plane, math.prod(axis.kernel for axis in self._axes)
        for output, extent in zip(at, self._extents, strict=False):
            row = row * extent.outputs + output
        row, origin = row * count, self._staged((*at, 0))

        def put(output: Int, staged: State) -> None:
            for address, value in zip(origin, staged, strict=False):
                code.store(address + output * (self._pixel * value.kind.size), value)

        def copy(output: Int, faults: State) -> State:
            values, *indices = self._loaded(row, output)
            left = count - output
            is_output = (left >= self._reach) is True or self._numbers < code.value(left, I32)
            if not indices:
                put(output, (select(is_output, values / self._divisors(at, output), 0),))
                return ()
            put(output, (values, select(is_output, indices[0].cast(self._tap), blank[-1])))
            wide = indices[0].cast(I64).cast(U64 if indices[0].kind.bits == 64 else U32)
            return (faults[0] | code.value(every(is_output, wide >= taps), I32),)

        def blanks(start: Int, stop: Int) -> State:
            for output in code.loop(start, stop, step, _UNROLL):
                put(output, blank)
            return faults

        def outputs() -> State:
            blanks(start, 0)
            blanks(count, stop)
            return code.fold(larger(start, 0), smaller(stop, count), faults, copy, step, _UNROLL)

        outer = zip(at, self._extents, strict=False)
        exists = every(*(every(o >= 0, o < extent.outputs) for o, extent in outer))
        return code.branch(exists, outputs, lambda: blanks(start, stop), likely=True)

    def _loaded(self, row: Int, output: Int) -> State:
        """Values and any indices. Lanes run on into the next row, but not beyond the array."""
        code, lanes, sizes = self._code, self._lanes, self._sizes
        total = sizes.planes * math.prod(extent.outputs for extent in self._extents)
        arrays = zip(self._kernel.elements[:-1], self._frame.arrays, strict=False)
        pixels = [(e, address, e.size * self._pixel) for e, address in arrays]
        starts = [(e, address + row * size + output * size) for e, address, size in pixels]

        def load(count: "Int | None" = None) -> State:
            return tuple(element.load(code, at, lanes, 0, count) for element, at in starts)

        for _, address in () if known(sizes.ahead, 0) else starts:
            code.prefetch(address + sizes.ahead)
        left, reach = total - row - output, self._reach
        whole = (self._extents[-1].outputs - output >= reach) is True or left >= reach
        return code.branch(whole, load, lambda: load(left * self._pixel), likely=True)

    def _divisors(self, at: Sequence[Int], output: Int) -> Value:
        code, divisors = self._code, self._code.value(self._sizes.divisor, I32)
        outputs = [*(code.value(o, I32) for o in at), self._numbers + code.value(output, I32)]
        for number in self._kernel.dividing:
            axis, counted = self._axes[number], self._extents[number].counted
            start = outputs[number] * axis.stride - axis.before
            low, high = (code.value(bound, I32) for bound in counted)
            divisors *= larger(smaller(start + axis.kernel, high) - larger(start, low), 1)
        return divisors.cast(self._kind)

    def _staged(self, at: Sequence[Int]) -> tuple[Int, Int]:
        """The addresses of an output's value and tap."""
        place: Int = MARGIN * self._pixel
        for number, (output, pitch) in enumerate(zip(at, self._pitches, strict=True)):
            lead = 0 if number == len(at) - 1 else self._axes[number].reach[0]
            place += (output - self._firsts[number] - lead) * pitch
        values = self._frame.scratch + self._sizes.staged * I32.size
        return values + place * self._kind.size, self._frame.scratch + place * self._tap.size

    def cell_number(self, plane: Int, run: Int) -> Int:
        """That of the first cell of a run along the first axis, in the whole result."""
        first, *others = (extent.size for extent in self._extents)
        slab = plane * first + smaller(run * self._axes[0].stride, first)
        number: Int = slab * math.prod(others)
        return number

    def gather(self, limit: Int) -> None:
        """Vectors run on into later rows, which are written afterwards, but never reach `limit`."""
        self._rows(self._plane, (), (), limit)

    def _rows(self, row: Int, runs: tuple[Int, ...], phases: tuple[int, ...], limit: Int) -> None:
        code, number = self._code, len(runs)
        axis, size, first = self._axes[number], self._extents[number].size, self._firsts[number]
        if number == len(self._axes) - 1:
            start = row * size + first * axis.stride
            self._row(start, self._staged((*runs, first)), phases, limit - start)
            return
        for run in code.loop(first, first + self._runs[number]):
            for phase in range(axis.stride):
                cell = run * axis.stride + phase
                more = partial(self._rows, row * size + cell, (*runs, run), (*phases, phase), limit)
                code.branch(phase == 0 or cell < size, more, likely=True)

    def _row(self, first: Int, staged: Sequence[Int], phases: Sequence[int], room: Int) -> None:
        code, step, element = self._code, self._step, self._kernel.elements[-1]
        stride, runs, size = self._axes[-1].stride, self._runs[-1], self._pixel * element.size
        address = self._frame.arrays[-1] + first * size

        def write(fits: bool) -> None:
            for run in code.loop(0, runs, step, _UNROLL if fits else 1):
                sums = [self._sum(staged, run, (*phases, phase)) for phase in range(stride)]
                for start in range(0, stride * step, step):
                    cell = run * stride + start
                    if (cell >= self._extents[-1].size) is not True:
                        cells, place = _interleaved(sums, start, self._pixel), address + cell * size
                        count = None if fits else smaller((room - cell) * self._pixel, self._lanes)
                        store = partial(element.store, code, place, cells, 0, count)
                        code.branch(fits or cell < room, store)

        fits = room >= (runs + (step - 1)) // step * step * stride + (self._reach - step)
        code.branch(fits, partial(write, True), partial(write, False), likely=True)

    def _sum(self, staged: Sequence[Int], run: Int, phases: Sequence[int]) -> Value:
        code, kernel, lanes = self._code, self._kernel, self._lanes
        total = code.value(0, self._kind, lanes)
        for sources in itertools.product(*map(StagedAxis.sources, self._axes, phases)):
            place: Int = 0
            wanted = 0
            for axis, pitch, (move, tap) in zip(self._axes, self._pitches, sources, strict=True):
                place, wanted = place + move * pitch, wanted * axis.kernel + tap
            values, taps = (
                at + place * k.size + run * (self._pixel * k.size)
                for at, k in zip(staged, (self._kind, self._tap), strict=True)
            )
            term = code.load(values, self._kind, lanes)
            if kernel.indexed:
                term = select(code.load(taps, self._tap, lanes).equals(wanted), term, 0)
            total = total + term if kernel.add else term
        return total


def _interleaved(phases: Sequence[Value], start: int, pixel: int) -> Value:
    """One vector, from the pixel `start`, of the pixels of the phases taken in turn."""
    stride, lanes = len(phases), phases[0].lanes
    cells = [(start + lane // pixel, lane % pixel) for lane in range(lanes)]
    picks = [n % stride * lanes + min(n // stride * pixel + part, lanes - 1) for n, part in cells]
    return phases[0].pick(picks, phases[1]) if stride == 2 else join(phases).pick(picks)
