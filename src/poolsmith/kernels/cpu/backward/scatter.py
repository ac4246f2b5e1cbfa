"""Unpooling: each value goes to the cell that its index names, after a check of that index."""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Generic, NamedTuple

import numpy as np

from poolsmith.core.dtypes import Array, working_float
from poolsmith.core.operations import Unpool
from poolsmith.core.windows import Proportional, Sliding, Windows
from poolsmith.kernels.codegen.code import State
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.vector import I64, U64, Int, Value, every, smaller
from poolsmith.kernels.cpu.backward.abutting import Route
from poolsmith.kernels.cpu.backward.elementwise import convert
from poolsmith.kernels.cpu.backward.plan import bind_gather, likely_windows
from poolsmith.kernels.cpu.runtime.host import host
from poolsmith.kernels.cpu.runtime.launch import Frame, Launch, Work
from poolsmith.kernels.cpu.runtime.memory import LINE, allocator
from poolsmith.kernels.cpu.separable.pooling import BoundKernel
from poolsmith.kernels.cpu.separable.sizes import N
from poolsmith.kernels.layout import Layout

_CLEAR_AHEAD = 1024  # bytes cleared at a time, so that they are still cached when values land
_READ_AHEAD = 256  # values
_SCATTERED_CALLS = 32  # after a stray index, calls that do not try to gather
_MOST_TABLED = 4096  # taps
_BURST = 4  # values placed in one turn of the loop


class _Loop(NamedTuple, Generic[N]):
    length: N
    strides: tuple[N, N, N]
    """Of the values, the indices and the output; 0 for the output where the index decides."""


class _Digit(NamedTuple, Generic[N]):
    """One axis of an index. The cell is `(output * pace - before) // scale + place * step`."""

    places: N
    pace: N
    step: N
    before: N
    scale: N
    size: N
    stride: N


class _Sizes(NamedTuple, Generic[N]):
    outer: tuple[_Loop[N], ...]
    """One task for each position: no two write the same cell."""
    inner: tuple[_Loop[N], ...]
    digits: tuple[_Digit[N], ...]
    places: N
    unit: N
    """Bytes from one index's cell to the next; with digits, along the outermost of them."""
    fill: N
    lengths: N
    """For a table: the digits' sizes, packed as its taps are."""


class _Scatter(NamedTuple):
    elements: tuple[Element, ...]
    add: bool
    outer: int
    inner: int
    digit_loops: tuple[int, ...]
    """The inner loop of each digit, fastest first; none if an index is a plain offset."""
    tabled: bool
    """Whether a last array holds two words for each tap: its offset, and its packed steps."""
    scaled: bool
    """Whether any digit's scale is not 1."""
    clears: bool
    """Whether a task's part of the output is one run, which it clears as it goes."""

    @property
    def array_count(self) -> int:
        return 3 + self.tabled

    def emit(self, frame: Frame) -> None:
        frame.tasks(lambda task: _Task(self, frame, task).emit())


class _Task:
    def __init__(self, kernel: _Scatter, frame: Frame, task: Int) -> None:
        self._kernel, self._frame, self._code = kernel, frame, frame.code
        self._sizes: _Sizes[Int] = frame.sizes
        self._starts: Sequence[Int] = frame.arrays[:3]
        for loop in reversed(self._sizes.outer):
            rest = task // loop.length
            self._starts = _advanced(self._starts, loop, task - rest * loop.length)
            task = rest

    def emit(self) -> None:
        cleared = self._loops(self._starts, (), (self._code.value(0),))
        if self._kernel.clears:
            digit = self._kernel.digit_loops and self._digit(0)
            self._clear(cleared[0], digit.size if digit else self._sizes.places)

    def _loops(self, addresses: Sequence[Int], at: tuple[Int, ...], cleared: State) -> State:
        loop = self._sizes.inner[len(at)]

        def visit(position: Int, cleared: State, count: int = 1) -> State:
            first, starts = (
                _advanced(addresses, loop, position),
                (*at, self._start(len(at), position)),
            )
            if not at and self._kernel.clears and self._kernel.digit_loops:
                cleared = self._cleared_for(starts[0], cleared[0])
            if len(starts) < self._kernel.inner:
                return self._loops(first, starts, cleared)
            if self._kernel.digit_loops:
                (self._look_up if self._kernel.tabled else self._decode)(first, starts)
                return cleared
            for address, stride in zip(first[:2], loop.strides, strict=False):
                self._code.prefetch(address + stride * _READ_AHEAD)
            for number in range(count):
                cleared = self._place(_advanced(first, loop, number), cleared[0])
            return cleared

        done: Int = 0
        if len(at) + 1 == self._kernel.inner and not self._kernel.digit_loops:
            done = loop.length // _BURST * _BURST
            cleared = self._code.fold(0, done, cleared, lambda i, c: visit(i, c, _BURST), _BURST)
        return self._code.fold(done, loop.length, cleared, visit)

    def _start(self, loop: int, position: Int) -> Int:
        """The cell that a place of 0 names, along a loop that has a digit."""
        if loop not in self._kernel.digit_loops:
            return 0
        digit = self._digit(loop)
        start = position * digit.pace - digit.before
        return start // digit.scale if self._kernel.scaled else start

    def _digit(self, loop: int) -> _Digit[Int]:
        return self._sizes.digits[self._kernel.digit_loops.index(loop)]

    def _cleared_for(self, start: Int, cleared: Value) -> State:
        """Makes ready every cell that the outermost digit can name from this start."""
        digit = self._digit(0)
        last = start + (digit.places - 1) * digit.step

        def clear() -> State:
            ahead = smaller(last + 1 + _CLEAR_AHEAD // self._sizes.unit, digit.size)
            self._clear(cleared, ahead)
            return (self._code.value(ahead),)

        return self._code.branch(cleared <= last, clear, lambda: (cleared,))

    def _index(self, addresses: Sequence[Int]) -> Value:
        """As unsigned, so that one comparison also refuses a negative index."""
        return self._kernel.elements[1].load(self._code, addresses[1]).cast(I64).cast(U64)

    def _place(self, addresses: Sequence[Int], cleared: Value) -> State:
        """An index below `cleared` is in range and its cell is ready: one test serves both."""
        code, sizes, index = self._code, self._sizes, self._index(addresses)

        def put(reach: Value) -> State:
            self._put(addresses[0], addresses[2] + index.cast(I64) * sizes.unit)
            return (reach,)

        def clear_first() -> State:
            ahead = smaller(index.cast(I64) + 1 + _CLEAR_AHEAD // sizes.unit, sizes.places)
            self._clear(cleared, ahead)
            return put(ahead)

        def refuse() -> State:
            self._frame.report()
            return (cleared,)

        return code.branch(
            index < cleared,
            lambda: put(cleared),
            lambda: code.branch(index < sizes.places, clear_first, refuse),
            likely=True,
        )

    def _decode(self, addresses: Sequence[Int], at: Sequence[Int]) -> None:
        code, index = self._code, self._index(addresses)

        def place() -> None:
            rest, target, inside = index, addresses[2], []
            for digit, loop in zip(self._sizes.digits, self._kernel.digit_loops, strict=True):
                higher = rest // digit.places
                number = (rest - higher * digit.places).cast(I64)
                cell = number * digit.step + at[loop]
                inside.append(cell.cast(U64) < digit.size)
                rest, target = higher, target + cell * digit.stride
            code.branch(every(*inside), lambda: self._put(addresses[0], target), likely=True)

        code.branch(index < self._sizes.places, place, self._frame.report, likely=True)

    def _look_up(self, addresses: Sequence[Int], at: Sequence[Int]) -> None:
        """Each axis has a field of one word, whose guard bit stays set for a cell from 0 on."""
        code, index, loops = self._code, self._index(addresses), self._kernel.digit_loops
        bits = _field_bits(len(loops))
        guards = sum(1 << bits * (number + 1) - 2 for number in range(len(loops)))
        corner: Int = guards
        offset: Int = 0
        for number, digit in reversed(list(enumerate(self._sizes.digits))):
            start = at[loops[number]]
            corner, offset = corner + (start << bits * number), offset + start * digit.stride

        def place() -> None:
            entry = self._frame.arrays[-1] + index.cast(I64) * 16
            cell, target = code.load(entry + 8) + corner, addresses[2] + offset + code.load(entry)
            inside = ((~cell | cell - self._sizes.lengths) & guards).equals(0)
            code.branch(inside, lambda: self._put(addresses[0], target), likely=True)

        code.branch(index < self._sizes.places, place, self._frame.report, likely=True)

    def _put(self, source: Int, target: Int) -> None:
        values, _, result = self._kernel.elements
        value = values.load(self._code, source)
        if self._kernel.add:
            value = result.load(self._code, target) + value
        result.store(self._code, target, value)

    def _clear(self, start: Int, stop: Int) -> None:
        code, result = self._code, self._kernel.elements[2]
        first, last = (self._starts[2] + bound * self._sizes.unit for bound in (start, stop))
        bulk = first + (last - first) // LINE * LINE
        for begin, end, lanes in ((first, bulk, LINE // result.size), (bulk, last, 1)):
            fill = code.value(self._sizes.fill, result.kind, lanes)
            for address in code.loop(begin, end, lanes * result.size):
                code.prefetch(address + 2 * _CLEAR_AHEAD)
                result.store(code, address, fill)


def _field_bits(axes: int) -> int:
    return 63 // axes


def _tap_table(digits: Sequence[_Digit[int]]) -> Array:
    """See `_Scatter.tabled`."""
    table, bits = np.zeros((1, 2), np.int64), _field_bits(len(digits))
    for number, digit in enumerate(digits):
        moves = np.outer(np.arange(digit.places) * digit.step, (digit.stride, 1 << bits * number))
        table = (moves[:, None] + table).reshape(-1, 2)
    return table


def _advanced(addresses: Sequence[Int], loop: _Loop[Int], steps: Int) -> list[Int]:
    return [a + steps * stride for a, stride in zip(addresses, loop.strides, strict=True)]


def _merged(loops: Sequence[_Loop[int]]) -> tuple[_Loop[int], ...]:
    merged: list[_Loop[int]] = []
    for loop in loops:
        if merged and merged[-1].strides == tuple(s * loop.length for s in loop.strides):
            merged[-1] = loop._replace(length=merged[-1].length * loop.length)
        elif loop.length > 1:
            merged.append(loop)
    return tuple(merged) or (_Loop(1, (0, 0, 0)),)


def _placing(windows: Windows | None) -> tuple[int, int, int, int]:
    """A digit's pace, step, before and scale."""
    if isinstance(windows, Sliding):
        return windows.stride, windows.dilation, windows.before, 1
    if isinstance(windows, Proportional):
        return windows.pace, 1, -windows.start, windows.scale
    return 0, 1, 0, 1


def _plan(unpool: Unpool, layouts: Sequence[Layout]) -> tuple[_Scatter, Work]:
    values, indices, out = layouts
    rank, shape = len(unpool.shape), unpool.numbered_shape
    spanned = unpool.numbering.order(rank, unpool.axes)
    _, places = unpool.numbering.weights(shape, unpool.axes)
    order = out.order()
    first = min((n for n, a in enumerate(order) if a in spanned and out.shape[a] > 1), default=rank)
    outer = [axis for axis in order[:first] if axis not in spanned]
    # Spanned axes run in scan order, which decides the last of two equal indices.
    inner = [*sorted(spanned), *(axis for axis in order[first:] if axis not in spanned)]

    def loops(axes: Sequence[int]) -> list[_Loop[int]]:
        moves = [0 if axis in spanned else out.strides[axis] for axis in range(rank)]
        return [
            _Loop(unpool.shape[a], (values.strides[a], indices.strides[a], moves[a])) for a in axes
        ]

    unit = out.dtype.itemsize * math.prod(out.shape[axis] for axis in inner[len(spanned) :])
    plain = (
        unpool.numbering.scope != "window"
        and shape == out.shape
        and out.is_packed([*outer, *spanned, *inner[len(spanned) :]])
    )
    clears = plain or out.is_packed([*outer, *inner])
    unit = unit if plain else out.dtype.itemsize * math.prod(out.shape[a] for a in inner[1:])
    digits = []
    windows = dict(zip(unpool.axes, unpool.windows, strict=False))
    for axis in () if plain else reversed(spanned):
        w = windows[axis] if unpool.numbering.scope == "window" else None
        digits.append(_Digit(shape[axis], *_placing(w), out.shape[axis], out.strides[axis]))
    inner_loops = _merged(loops(inner)) if plain else tuple(loops(inner))
    bits = _field_bits(len(spanned))
    reaches = (w.size + abs(w.taps(0).start) + abs(w.taps(w.count).stop) for w in unpool.windows)
    in_window = unpool.numbering.scope == "window"
    tabled = in_window and places <= _MOST_TABLED and max(reaches) < 1 << bits - 2
    lengths = sum(digit.size << bits * number for number, digit in enumerate(digits)) * tabled
    sizes = _Sizes(
        _merged(loops(outer)), inner_loops, tuple(digits), places, unit, unpool.fill, lengths
    )
    digit_loops = () if plain else tuple(inner.index(axis) for axis in reversed(spanned))
    elements = tuple(Element(layout.dtype) for layout in layouts)
    depths, scaled = (len(sizes.outer), len(inner_loops)), any(d.scale > 1 for d in digits)
    kernel = _Scatter(elements, unpool.add, *depths, digit_loops, tabled, scaled, clears)
    tasks = math.prod(loop.length for loop in sizes.outer)
    return kernel, Work(sizes, tasks, 0, sum(layout.nbytes for layout in layouts))


def refuse_bad_indices(unpool: Unpool, indices: Array) -> None:
    if indices.size and (error := unpool.out_of_range(int(indices.min()), int(indices.max()))):
        raise error


def bind_unpool(unpool: Unpool, layouts: Sequence[Layout]) -> BoundKernel:
    """A gather is faster, and serves for as long as each index lies in a short window."""
    if not layouts[0].nbytes:
        return lambda _, __, result: result.fill(unpool.fill)
    scatter, windows = cache(partial(_bind_scatter, unpool, layouts)), likely_windows(unpool)
    route: Route = "window" if unpool.numbering.scope == "window" else "plane"
    gather = bind_gather(unpool.axes, windows, layouts, route, add=unpool.add)
    if gather is None:
        return scatter()
    scattered_calls_left = 0

    def step(*arrays: Array) -> None:
        nonlocal scattered_calls_left
        if scattered_calls_left > 0:
            scattered_calls_left -= 1
        elif gather(*arrays):
            scattered_calls_left = _SCATTERED_CALLS
        else:
            return
        scatter()(*arrays)

    return step


def _bind_scatter(unpool: Unpool, layouts: Sequence[Layout]) -> BoundKernel:
    values, indices, out = layouts
    if unpool.add and out.dtype.itemsize == 2:
        sums = Layout.packed(out.shape, working_float(unpool.dtype), out.order())
        into_sums, new_sums = _bind_scatter(unpool, [values, indices, sums]), allocator(sums)

        def widened(value_array: Array, index_array: Array, result: Array) -> None:
            into_sums(value_array, index_array, wide := new_sums())
            convert(wide, result)

        return widened
    kernel, work = _plan(unpool, layouts)
    launch = Launch(kernel, host(), work)
    tables = [_tap_table(work.sizes.digits)] if kernel.tabled else []

    def step(value_array: Array, index_array: Array, result: Array) -> None:
        if not kernel.clears:
            result.fill(unpool.fill)
        if launch(value_array, index_array, result, *tables):
            refuse_bad_indices(unpool, index_array)

    return step
