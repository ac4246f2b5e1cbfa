"""The most frequent cell of each window, a vector of neighbouring windows at a time.

A task copies the rows that a run of windows reads into scratch memory, with the type's highest
value as padding. Each tap is then one vector. A sorting network orders the taps lane by lane, which
leaves the padding last, and one pass finds the first of the longest runs of equal cells.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from poolsmith.core.dtypes import Array, finite_range
from poolsmith.core.pool import Pool
from poolsmith.core.windows import Sliding, ceil_div
from poolsmith.kernels.codegen.code import State
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.vector import (
    I64,
    U64,
    Int,
    Kind,
    Predicate,
    Value,
    clamp,
    every,
    join,
    larger,
    llvm_type,
    select,
    smaller,
)
from poolsmith.kernels.cpu.runtime.host import host
from poolsmith.kernels.cpu.runtime.launch import Frame, Launch, Work
from poolsmith.kernels.layout import Layout

_N = TypeVar("_N")

_MOST_HELD = 27  # taps that are sorted in registers
_LONGEST_SHUFFLED_STRIDE = 4
_STAGED_BYTES = 16 << 10  # half of a small level-1 cache
_SHORTEST_ROW = 8
_MOST_UNANIMOUS_LANES = 8  # so few windows often lie within one label, which needs no sorting


class _Axis(NamedTuple, Generic[_N]):
    """An axis that is not pooled has windows of one cell."""

    size: _N
    windows: _N
    step: _N
    before: _N
    source_stride: _N
    result_stride: _N


class _ModeKernel(NamedTuple):
    """Axes run from the outermost to the *row*, along which vectors lie."""

    source: Element
    result: Element
    kernel: tuple[int, ...]
    spacing: int
    """Between neighbouring windows in a staged row; 0 if each tap is staged as a row of its own."""
    lanes: int
    run: int
    """The most windows in a task, a multiple of the lanes."""
    padded: bool

    @property
    def array_count(self) -> int:
        return 3  # the last is the sorting network

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def row_cells(self) -> int:
        """The room that one row takes in scratch memory."""
        width = self.kernel[-1]
        cells = self.run * self.spacing + width + self.lanes if self.spacing else self.run * width
        return ceil_div(cells, self.lanes) * self.lanes

    @property
    def staged_cells(self) -> int:
        return self.taps // self.kernel[-1] * self.row_cells

    def emit(self, frame: Frame) -> None:
        frame.tasks(lambda task: _Task(self, frame, task).emit())


class _Task:
    """One run of windows along the row."""

    def __init__(self, kernel: _ModeKernel, frame: Frame, task: Int) -> None:
        self._kernel, self._frame, self._code = kernel, frame, frame.code
        self._axes: Sequence[_Axis[Int]] = frame.sizes
        self._kind, self._row = kernel.source.kind, self._axes[-1]
        # Few processors compare unsigned 64-bit lanes, so those have their top bit flipped.
        self._flip = 1 << 63 if self._kind == U64 else 0
        self._kind = I64 if self._flip else self._kind
        self._highest = finite_range(kernel.source.dtype)[1] - self._flip
        self._counter = Kind("i", max(self._kind.bits, 16 if kernel.taps > 127 else 8))
        self._at = _first_window(kernel, self._axes, task)
        self._length = smaller(self._row.windows - self._at[-1], kernel.run)
        self._starts = [o * a.step - a.before for o, a in zip(self._at, self._axes, strict=True)]

    def emit(self) -> None:
        code, kernel = self._code, self._kernel
        self._stage(0, self._frame.arrays[0], 0, True)
        target: Int = self._frame.arrays[1]
        for output, axis in zip(self._at, self._axes, strict=True):
            target += output * axis.result_stride
        step = self._row.result_stride
        for offset in code.cover(0, self._length, kernel.lanes):
            modes = (self._in_registers if kernel.taps <= _MOST_HELD else self._in_memory)(offset)
            kernel.result.store(code, target + offset * step, self._flipped(modes), step)

    def _stage(self, depth: int, address: Int, row: Int, inside: Predicate) -> None:
        """Copy the rows at each tap of the axes from `depth` on."""
        kernel = self._kernel
        if depth == len(self._axes) - 1:
            copy = self._copy_row if kernel.spacing else self._gather_row
            copy(address, row * kernel.row_cells, select(inside, self._row.size, 0))
            return
        axis, width = self._axes[depth], kernel.kernel[depth]
        for tap in self._code.loop(0, width):
            cell = self._starts[depth] + tap
            within = not kernel.padded or every(inside, cell >= 0, cell < axis.size)
            self._stage(depth + 1, address + cell * axis.source_stride, row * width + tap, within)

    def _copy_row(self, address: Int, place: Int, size: Int) -> None:
        code, kernel, start = self._code, self._kernel, self._starts[-1]
        span = (self._length - 1) * kernel.spacing + kernel.kernel[-1]
        first, cells = start, span
        if kernel.padded:
            padding = code.value(self._highest, self._kind, kernel.lanes)
            for offset in code.loop(0, span, kernel.lanes):
                self._store(place + offset, padding)
            first = clamp(start, 0, size)
            cells = clamp(start + span, first, size) - first

        def copy(lanes: int) -> None:
            for cell in code.cover(first, cells, lanes):
                value = kernel.source.load(code, address + cell * self._kind.size, lanes)
                self._store(place + cell - start, self._flipped(value))

        whole = not kernel.padded or cells >= kernel.lanes
        code.branch(whole, lambda: copy(kernel.lanes), lambda: copy(1), likely=True)

    def _gather_row(self, address: Int, place: Int, size: Int) -> None:
        code, kernel, row = self._code, self._kernel, self._row

        def read(cell: Int) -> State:
            return code.branch(
                not kernel.padded or every(cell >= 0, cell < size),
                lambda: (
                    self._flipped(kernel.source.load(code, address + cell * row.source_stride)),
                ),
                lambda: (code.value(self._highest, self._kind),),
            )

        for offset in code.loop(0, self._length):
            for tap in code.loop(0, kernel.kernel[-1], unroll=8):
                cell = self._starts[-1] + offset * row.step + tap
                self._store(place + tap * kernel.run + offset, *read(cell))

    def _tap(self, row: Int, tap: Int, offset: Int) -> Value:
        """One tap of a staged row, for the vector of windows at `offset`."""
        kernel, spacing = self._kernel, self._kernel.spacing
        if not spacing:
            return self._load(row * kernel.row_cells + tap * kernel.run + offset)
        # Taps less than one spacing apart load the same vectors, which LLVM then shares.
        phase = tap % spacing if isinstance(tap, int) else 0
        place = row * kernel.row_cells + (tap - phase) + offset * spacing
        cells = join([self._load(place + number * kernel.lanes) for number in range(spacing)])
        return cells.pick(range(phase, cells.lanes, spacing))

    def _in_registers(self, offset: Int) -> Value:
        kernel, width = self._kernel, self._kernel.kernel[-1]
        taps = [self._tap(*divmod(number, width), offset) for number in range(kernel.taps)]

        def vote() -> Value:
            cells = list(taps)
            for low, high in sorting_network(len(cells)).tolist():
                cells[low], cells[high] = _ordered(cells[low], cells[high])
            return self._most_frequent(offset, cells.__getitem__, len(cells))

        return self._unless_unanimous(taps.__getitem__, len(taps), vote)

    def _in_memory(self, offset: Int) -> Value:
        code, kernel, width = self._code, self._kernel, self._kernel.kernel[-1]

        def place(number: Int) -> Int:
            return kernel.staged_cells + number * kernel.lanes

        def tap_at(number: Int) -> Value:
            return self._load(place(number))

        def vote() -> Value:
            network = self._frame.arrays[2]
            for entry in code.loop(network, network + sorting_network(kernel.taps).nbytes, 16):
                low, high = code.load(entry), code.load(entry + 8)
                least, greatest = _ordered(tap_at(low), tap_at(high))
                self._store(place(low), least)
                self._store(place(high), greatest)
            return self._most_frequent(offset, tap_at, 1)

        for row in code.loop(0, kernel.taps // width):
            for tap in code.loop(0, width, unroll=8):
                self._store(place(row * width + tap), self._tap(row, tap, offset))
        return self._unless_unanimous(tap_at, 1, vote)

    def _unless_unanimous(
        self, tap_at: Callable[..., Value], unroll: int, vote: Callable[[], Value]
    ) -> Value:
        code, kernel, first = self._code, self._kernel, tap_at(0)
        if kernel.lanes > _MOST_UNANIMOUS_LANES:
            return vote()

        def compare(number: Int, state: State) -> State:
            return (state[0] | tap_at(number) ^ first,)

        (differing,) = code.fold(1, kernel.taps, (first.like(0),), compare, unroll=unroll)
        return code.branch(_any(differing), lambda: (vote(),), lambda: (first,))[0]

    def _most_frequent(self, offset: Int, ordered: Callable[..., Value], unroll: int) -> Value:
        code, kernel = self._code, self._kernel
        cells = self._cell_counts(offset) if kernel.padded else None

        def extend(number: Int, state: State) -> State:
            (last, repeats, best, most), cell = state, ordered(number)
            repeats = select(cell.equals(last), repeats + 1, 0)
            longer = repeats > most
            if cells is not None:
                longer &= cells > code.value(number, self._counter)
            return cell, repeats, select(longer, cell, best), larger(most, repeats)

        first, none = ordered(0), code.value(0, self._counter, kernel.lanes)
        return code.fold(1, kernel.taps, (first, none, first, none), extend, unroll=unroll)[2]

    def _cell_counts(self, offset: Int) -> Value:
        """How many of each window's taps are not padding."""
        code, kernel, row = self._code, self._kernel, self._row
        count: Int = 1
        for start, width, axis in zip(self._starts, kernel.kernel[:-1], self._axes, strict=False):
            count *= larger(smaller(start + width, axis.size) - larger(start, 0), 0)
        width, start = kernel.kernel[-1], self._starts[-1] + offset * row.step

        def at_border() -> State:
            starts = code.vector(range(kernel.lanes), I64) * row.step + start
            along = smaller(starts + width, row.size) - larger(starts, 0)
            return (code.value(along * count, self._counter),)

        inside = every(start >= 0, start + (kernel.lanes - 1) * row.step + width <= row.size)
        whole = code.value(count * width, self._counter, kernel.lanes)
        return code.branch(inside, lambda: (whole,), at_border, likely=True)[0]

    def _flipped(self, cells: Value) -> Value:
        return (cells ^ self._flip).bits_as(I64) if self._flip else cells

    def _load(self, place: Int) -> Value:
        address = self._frame.scratch + place * self._kind.size
        return self._code.load(address, self._kind, self._kernel.lanes)

    def _store(self, place: Int, value: Value) -> None:
        self._code.store(self._frame.scratch + place * self._kind.size, value)


def _first_window(kernel: _ModeKernel, axes: Sequence["_Axis[Int]"], task: Int) -> list[Int]:
    """Where a task starts along each axis. Tasks are numbered in the axes' order."""
    *counts, row = (axis.windows for axis in axes)
    places = []
    for count in reversed([*counts, (row + (kernel.run - 1)) // kernel.run][1:]):
        outer = task // count
        places.append(task - outer * count)
        task = outer
    *at, run = task, *reversed(places)
    # The last run starts early if need be, so that it holds a whole vector.
    return [*at, smaller(run * kernel.run, row - kernel.lanes)]


def _any(words: Value) -> Value:
    """Whether any lane is not zero."""
    mask, word = ~words.equals(0), Kind("u", words.lanes)
    return ~Value(mask.builder, mask.builder.bitcast(mask.node, llvm_type(word)), word).equals(0)


def _ordered(a: Value, b: Value) -> tuple[Value, Value]:
    swap = b < a
    return select(swap, b, a), select(swap, a, b)


@lru_cache(16)
def sorting_network(count: int) -> Array:
    """Pairs of places which, each put in order in turn, sort any list: Batcher's merge exchange."""
    pairs, places = [np.empty((0, 2), np.int64)], np.arange(count, dtype=np.int64)
    powers = [1 << bit for bit in reversed(range((count - 1).bit_length()))]
    for power in powers:
        rounds = [(power, 0), *((higher - power, power) for higher in powers if higher > power)]
        for distance, bit in rounds:
            low = places[(places & power == bit) & (places + distance < count)]
            pairs.append(np.stack([low, low + distance], axis=1))
    return np.concatenate(pairs)


def bind_mode(pool: Pool, layouts: Sequence[Layout]) -> Callable[..., object]:
    source, result = layouts
    axes, widths, padded = _axes(pool, source, result)
    row, size, machine = axes[-1], source.dtype.itemsize, host()
    lanes = min(machine.vector_bits // (8 * size), 1 << row.windows.bit_length() - 1)
    shuffled = row.source_stride == size and row.step <= _LONGEST_SHUFFLED_STRIDE
    taps = math.prod(widths)
    kernel = _ModeKernel(
        Element(source.dtype),
        Element(result.dtype, row.result_stride == size),
        tuple(widths),
        row.step if shuffled else 0,
        lanes,
        max(_STAGED_BYTES // (taps * size * lanes), 1) * lanes,
        padded,
    )
    tasks = math.prod(axis.windows for axis in axes[:-1]) * ceil_div(row.windows, kernel.run)
    scratch = (kernel.staged_cells + taps * lanes) * size
    launch = Launch(kernel, machine, Work(tuple(axes), tasks, scratch, result.nbytes * (taps + 1)))
    network = sorting_network(taps)
    return lambda x, out: launch(x, out, network)


def _axes(pool: Pool, source: Layout, result: Layout) -> tuple[list[_Axis[int]], list[int], bool]:
    """The axes in the kernel's order, their kernels, and whether any window holds padding."""
    order, counts = source.order(), pool.output_shape
    # A few channels would leave most lanes empty, so the row is the innermost long axis.
    row = max(reversed(order), key=lambda axis: min(counts[axis], _SHORTEST_ROW))
    pooled = dict(zip(pool.axes, pool.windows, strict=True))
    axes, widths, padded = [], [], False
    for axis in (*(axis for axis in order if axis != row), row):
        size = pool.shape[axis]
        windows = pooled.get(axis, Sliding(size, size, (0, size), 1))
        if not isinstance(windows, Sliding) or windows.dilation > 1:
            raise pool.reduction.refused_by("the compiled kernels for adaptive or dilated windows")
        strides = source.strides[axis], result.strides[axis]
        axes.append(_Axis(size, windows.count, windows.stride, windows.before, *strides))
        widths.append(windows.kernel)
        padded |= windows.before > 0 or windows.after > 0
    return axes, widths, padded
