"""The gradient of a global sum or average: each plane is filled with its share."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from poolsmith.core.pool import Pool
from poolsmith.core.windows import ceil_div
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.vector import U8, Int, smaller
from poolsmith.kernels.cpu.runtime.host import host
from poolsmith.kernels.cpu.runtime.launch import Frame, Launch, Work
from poolsmith.kernels.layout import Layout

_TASK_CELLS = 1 << 15


class _Sizes(NamedTuple):
    planes: Int
    cells: Int
    channels: Int
    """Those that lie within each cell."""
    task_planes: Int
    divisor: Int
    strides: tuple[Int, ...]
    """The gradient's, from plane to plane and from channel to channel."""


class _Fill(NamedTuple):
    elements: tuple[Element, ...]
    lanes: int
    has_channels: bool

    @property
    def array_count(self) -> int:
        return 2

    def emit(self, frame: Frame) -> None:
        code, sizes, (grad, result), lanes = frame.code, frame.sizes, self.elements, self.lanes
        divisor, pixel = code.value(sizes.divisor).cast(grad.kind), sizes.channels * result.size

        def fill(plane: Int) -> None:
            source = frame.arrays[0] + plane * sizes.strides[0]
            target = frame.arrays[1] + plane * sizes.cells * pixel
            if not self.has_channels:
                share = (grad.load(code, source) / divisor).spread(lanes)
                for cell in code.cover(0, sizes.cells, lanes, unroll=16):
                    result.store(code, target + cell * result.size, share)
                return
            for channel in code.cover(0, sizes.channels, lanes):
                values = grad.load(
                    code, source + channel * sizes.strides[1], lanes, sizes.strides[1]
                )
                result.store(code, frame.scratch + channel * result.size, values / divisor)
            for cell in code.loop(0, sizes.cells):
                for offset in code.cover(0, pixel, width := lanes * result.size, unroll=16):
                    code.store(
                        target + cell * pixel + offset, code.load(frame.scratch + offset, U8, width)
                    )

        def task(number: Int) -> None:
            first = number * sizes.task_planes
            for plane in code.loop(first, smaller(first + sizes.task_planes, sizes.planes)):
                fill(plane)

        frame.tasks(task)


def bind_whole(pool: Pool, divisor: int | None, layouts: Sequence[Layout]) -> Launch | None:
    """None unless each window is a whole plane, whose cells lie together, bar any channels."""
    grad, out = layouts
    whole = all(w.count == 1 and w.cells(0) == range(w.size) for w in pool.windows)
    order = [axis for axis in out.order() if out.shape[axis] > 1]
    pooled = [number for number, axis in enumerate(order) if axis in pool.axes]
    if not (whole and divisor and pooled and pooled[-1] - pooled[0] < len(pooled)):
        return None
    groups = order[: pooled[0]], order[pooled[0] : pooled[-1] + 1], order[pooled[-1] + 1 :]
    planes, cells, channels = (math.prod(out.shape[axis] for axis in group) for group in groups)
    strides = [_stride(grad, group) for group in groups[::2]]
    if strides[0] is None or strides[1] is None or not out.is_packed(order):
        return None
    machine, dense = host(), channels == 1 or strides[1] == grad.dtype.itemsize
    elements = Element(grad.dtype, dense), Element(out.dtype)
    run = channels if channels > 1 else cells
    lanes = min(machine.vector_bits // elements[0].kind.bits, 1 << run.bit_length() - 1)
    task_planes = ceil_div(_TASK_CELLS, cells * channels)
    sizes = _Sizes(planes, cells, channels, task_planes, divisor, (strides[0], strides[1]))
    work = Work(sizes, ceil_div(planes, task_planes), channels * out.dtype.itemsize, out.nbytes)
    return Launch(_Fill(elements, lanes, channels > 1), machine, work)


def _stride(layout: Layout, axes: Sequence[int]) -> int | None:
    """Of these axes taken as one, if they can be."""
    even = all(layout.strides[a] == layout.strides[b] * layout.shape[b] for a, b in pairwise(axes))
    return (layout.strides[axes[-1]] if axes else 0) if even else None
