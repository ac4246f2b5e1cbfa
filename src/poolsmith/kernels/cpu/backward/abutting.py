"""From windows that tile their axes back to the cells: each value is read once, and spread."""

import itertools
import math
from collections.abc import Sequence
from typing import Generic, Literal, NamedTuple, TypeAlias

from poolsmith.kernels.codegen.code import State
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.vector import I32, I64, Int, Value, known, select, smaller
from poolsmith.kernels.cpu.runtime.launch import Frame
from poolsmith.kernels.cpu.runtime.memory import LINE
from poolsmith.kernels.cpu.separable.sizes import N

Route: TypeAlias = Literal["shares", "window", "plane"]
"""Every cell gets a share of its window's value, or only the one with an index in this scope."""


class AbuttingSizes(NamedTuple, Generic[N]):
    counts: tuple[N, ...]
    """Windows along each axis."""
    weights: tuple[N, ...]
    """What a step from cell to cell adds to an index."""
    slabs: N
    """Windows along the first axis, in all planes together."""
    task_slabs: N
    divisor: N
    ahead: N


class Abutting(NamedTuple):
    """It reports an index outside its window. The last axis holds at least a vector of windows."""

    kernels: tuple[int, ...]
    route: Route
    add: bool
    elements: tuple[Element, ...]
    """Of the values, any indices and the result."""

    @property
    def array_count(self) -> int:
        return len(self.elements)

    def emit(self, frame: Frame) -> None:
        frame.tasks(_Task(self, frame).emit)


class _Task:
    """Its loops carry a count of the cells that were named, and every bit seen in an index."""

    def __init__(self, kernel: Abutting, frame: Frame) -> None:
        self._kernel, self._frame, self._code = kernel, frame, frame.code
        self._sizes: AbuttingSizes[Int] = frame.sizes
        self._lanes = frame.code.machine.vector_bits // kernel.elements[0].kind.bits

    def emit(self, task: Int) -> None:
        code, sizes, lanes = self._code, self._sizes, self._lanes
        first = task * sizes.task_slabs
        slabs = smaller(sizes.slabs - first, sizes.task_slabs)
        if self._kernel.route == "shares":
            code.fold(first, first + slabs, (), self._slab)
            return
        tallies = code.value(0, I32, lanes), code.value(0, self._kernel.elements[1].kind, lanes)
        named, bits = code.fold(first, first + slabs, tallies, self._slab)
        *between, row = sizes.counts[1:]
        vectors = slabs * math.prod(between) * ((row + (lanes - 1)) // lanes)
        total = sum((named.pick([lane]).cast(I64) for lane in range(lanes)), code.value(0))
        strays = ~total.equals(vectors * lanes)
        if bits.kind.bits > I32.bits:
            strays |= (bits >> I32.bits).any()
        code.branch(strays, self._frame.report, likely=False)

    def _slab(self, slab: Int, tallies: State) -> State:
        count = self._sizes.counts[0]
        return self._loops((slab,), self._moved(0, 0, slab - slab // count * count), tallies)

    def _loops(self, at: tuple[Int, ...], place: Int, tallies: State) -> State:
        code, number, lanes = self._code, len(at), self._lanes
        count = self._sizes.counts[number]
        whole = isinstance(count, int) and count % lanes == 0

        def enter(window: Int, tallies: State) -> State:
            return self._loops((*at, window), self._moved(place, number, window), tallies)

        def visit(offset: Int, tallies: State) -> State:
            window = offset if whole else smaller(offset, count - lanes)
            return self._spread((*at, window), self._moved(place, number, window), tallies)

        if number + 1 < len(self._sizes.counts):
            return code.fold(0, count, tallies, enter)
        return code.fold(0, count, tallies, visit, lanes, unroll=4)

    def _spread(self, at: Sequence[Int], place: Int, tallies: State) -> State:
        """One vector of windows."""
        code, kernel, lanes, sizes = self._code, self._kernel, self._lanes, self._sizes
        *outer, width = kernel.kernels
        values, *indices = self._loaded(_flat(at, sizes.counts))
        values = values / code.value(sizes.divisor, values.kind) if not indices else values
        values = values + 0.0 if kernel.add else values  # a sum from 0 has no -0
        if indices:
            places = indices[0].cast(I64).cast(I32) - code.value(place, I32)
            tallies = tallies[0], tallies[1] | indices[0]
        lengths = [count * taps for count, taps in zip(sizes.counts, kernel.kernels, strict=True)]
        result, element = self._frame.arrays[-1], kernel.elements[-1]
        for start in range(0, width * lanes, lanes):
            windows = [cell // width for cell in range(start, start + lanes)]
            spread = [
                vector.pick(windows) for vector in ([values, places] if indices else [values])
            ]
            for taps in itertools.product(*map(range, outer)):
                cells = spread[0]
                if indices:
                    is_named = spread[1].equals(self._places(taps, start))
                    cells = select(is_named, cells, 0)
                    tallies = tallies[0] + is_named.cast(I32), tallies[1]
                corner = [
                    o * k + t for o, k, t in zip(at, kernel.kernels, (*taps, start), strict=True)
                ]
                address = result + _flat(corner, lengths) * element.size
                if not known(sizes.ahead, 0) and start * element.size % LINE == 0:
                    code.prefetch(address + sizes.ahead)
                element.store(code, address, cells)
        return tallies

    def _loaded(self, first: Int) -> list[Value]:
        arrays = zip(self._kernel.elements[:-1], self._frame.arrays, strict=False)
        loaded = []
        for element, address in arrays:
            if not known(self._sizes.ahead, 0):
                self._code.prefetch(address + first * element.size + self._sizes.ahead)
            loaded.append(element.load(self._code, address + first * element.size, self._lanes))
        return loaded

    def _moved(self, place: Int, number: int, window: Int) -> Int:
        """The index of a window's first cell, from that of window 0 along one axis."""
        if self._kernel.route != "plane":
            return 0
        return place + window * (self._kernel.kernels[number] * self._sizes.weights[number])

    def _places(self, taps: Sequence[int], start: int) -> Value:
        """The indices of a vector of cells, counted from its first window's."""
        code, (*weights, step) = self._code, self._sizes.weights
        cells = list(range(start, start + self._lanes))
        if self._kernel.route == "window":
            cells = [cell % self._kernel.kernels[-1] for cell in cells]
        row = sum(tap * weight for tap, weight in zip(taps, weights, strict=True))
        return code.vector(cells, I32) * code.value(step, I32) + code.value(row, I32)


def _flat(at: Sequence[Int], lengths: Sequence[Int]) -> Int:
    place: Int = 0
    for position, length in zip(at, lengths, strict=True):
        place = place * length + position
    return place
