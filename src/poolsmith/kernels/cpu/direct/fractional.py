"""Max pooling over windows that start elsewhere in each plane, one window at a time."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from poolsmith.core.dtypes import Array, Shape
from poolsmith.core.operations import Fractional
from poolsmith.kernels.codegen.code import State
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.vector import Int, select
from poolsmith.kernels.cpu.runtime.host import host
from poolsmith.kernels.cpu.runtime.launch import Frame, Launch, Work
from poolsmith.kernels.cpu.separable.pooling import BoundKernel
from poolsmith.kernels.layout import Layout

_UNROLL = 3


class _Fractional(NamedTuple):
    elements: tuple[Element, ...]
    planes: int
    kernel: Shape

    @property
    def array_count(self) -> int:
        return len(self.elements) + 1

    def emit(self, frame: Frame) -> None:
        code, (planes, axes) = frame.code, frame.sizes
        source, *results = self.elements

        def best(address: Int, index: Int, depth: int, winner: State) -> State:
            if depth == len(axes):
                value = source.load(code, address)
                wins = value > winner[0]
                if value.kind.family == "f":
                    wins |= value.is_nan()
                return select(wins, value, winner[0]), select(wins, index, winner[1])
            _, strides, weight, _ = axes[depth]

            def tap(t: Int, winner: State) -> State:
                return best(address + t * strides[0], index + t * weight, depth + 1, winner)

            return code.fold(0, self.kernel[depth], winner, tap, unroll=_UNROLL)

        def windows(plane: Int, addresses: Sequence[Int], index: Int, depth: int) -> None:
            if depth == len(axes):
                first = (source.load(code, addresses[0]), code.value(index))
                winner = best(addresses[0], index, 0, first)
                for element, address, value in zip(results, addresses[1:], winner, strict=False):
                    element.store(code, address, value)
                return
            count, strides, weight, table = axes[depth]
            for output in code.loop(0, count):
                start = code.load(frame.arrays[-1] + (table + plane * count + output) * 8)
                steps = zip(addresses, (start, output, output), strides, strict=False)
                windows(plane, [a + n * s for a, n, s in steps], index + start * weight, depth + 1)

        def run(plane: Int) -> None:
            addresses: Sequence[Int] = frame.arrays[:-1]
            rest = plane
            for length, strides in reversed(planes):
                position, rest = rest - rest // length * length, rest // length
                addresses = [a + position * s for a, s in zip(addresses, strides, strict=True)]
            windows(plane, addresses, 0, 0)

        frame.tasks(run)


def bind_fractional(operation: Fractional, layouts: Sequence[Layout]) -> BoundKernel:
    shape, tables = operation.shape, [windows.starts.ravel() for windows in operation.windows]
    strides = list(zip(*(layout.strides for layout in layouts), strict=True))
    planes = tuple((shape[a], strides[a]) for a in range(len(shape)) if a not in operation.axes)
    sizes = [windows.size for windows in operation.windows]
    offsets = [0, *itertools.accumulate(map(len, tables))]
    axes = tuple(
        (windows.count, strides[axis], math.prod(sizes[number + 1 :]), offsets[number])
        for number, (axis, windows) in enumerate(
            zip(operation.axes, operation.windows, strict=True)
        )
    )
    kernel = _Fractional(
        tuple(Element(layout.dtype) for layout in layouts),
        len(planes),
        tuple(windows.kernel for windows in operation.windows),
    )
    tasks, moved = math.prod(n for n, _ in planes), sum(layout.nbytes for layout in layouts)
    # Each window is read whole, however much they overlap.
    moved = max(moved, layouts[1].nbytes * math.prod(w.kernel for w in operation.windows))
    launch = Launch(kernel, host(), Work((planes, axes), tasks, 0, moved))
    starts: Array = np.concatenate(tables).astype(np.int64)
    return lambda *arrays: launch(*arrays, starts)
