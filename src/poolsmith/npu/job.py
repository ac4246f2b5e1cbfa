"""An operation as the planner sees it: (batch, channels, pooled axes...), whatever its layout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from poolsmith.core.dtypes import Shape
from poolsmith.core.errors import PoolingError
from poolsmith.core.operations import Fractional, Mask, Operation, Unmask, require_plain_windows
from poolsmith.core.pool import Pool, Spec
from poolsmith.core.reductions import Max, Mean
from poolsmith.core.windows import Sliding, Windows, ceil_div, sliding
from poolsmith.npu.chip import Chip
from poolsmith.npu.masks import check_ranks, write_mask, write_unmask
from poolsmith.npu.pools import write_pool
from poolsmith.npu.routine import Routine, RoutineWriter

_INSTEAD = "use cvitek.PoolMask and cvitek.UnPooling"


class Stream(NamedTuple):
    """An input or the output in global memory, in C order."""

    spec: Spec
    address: int
    strides: Shape
    """In bytes, along the job's axes."""
    windows: tuple[Windows, ...]
    """Along each pooled axis, the cells that belong to each of the job's windows."""


@dataclass(frozen=True)
class Job:
    operation: Pool | Mask | Unmask
    streams: tuple[Stream, ...]
    """The inputs, then the output."""
    extent: Shape
    """The batch, the channels, and the windows along each of two or more pooled axes."""

    @property
    def itemsize(self) -> int:
        return self.streams[0].spec.dtype.itemsize

    def minimum_dma_bytes(self) -> int:
        """Each input byte that some window reads, and each output byte, once."""
        planes = self.extent[0] * self.extent[1]
        cells = sum(math.prod(map(_cells_read, stream.windows)) for stream in self.streams)
        return planes * cells * self.itemsize

    def cut(self, axis: int, outputs: range) -> tuple[Windows, ...]:
        """Each stream's windows in a tile along a pooled axis; equal for tiles that are alike."""
        return tuple(_plain(stream.windows[axis].tile(outputs)) for stream in self.streams)

    def routine(self, cuts: Sequence[tuple[Windows, ...]], chip: Chip) -> Routine:
        """The routine of a tile, given its `cut` along each pooled axis."""
        writer, operation, dtype = RoutineWriter(chip), self.operation, self.streams[0].spec.dtype
        *sources, _ = zip(*cuts, strict=True)
        inputs = [writer.new((1, 1, *(w.size for w in windows)), dtype) for windows in sources]
        if isinstance(operation, Unmask):
            kernel = tuple(windows.longest for windows in sources[1])
            return writer.finish(inputs, write_unmask(writer, kernel, *inputs))
        (x,) = inputs
        pool = operation if isinstance(operation, Pool) else operation.pool
        pool = replace(pool, shape=x.shape, axes=tuple(range(2, x.ndim)), windows=sources[0])
        if isinstance(operation, Mask):
            return writer.finish(inputs, write_mask(writer, pool, x))
        return writer.finish(inputs, *write_pool(writer, pool, x))


def job_of(operation: Operation, chip: Chip) -> Job:
    operation = _supported(operation)
    axes = operation.pool.axes if isinstance(operation, Mask) else operation.axes
    specs = (*operation.inputs, *operation.outputs)
    shape = specs[0].shape
    (batch, batch_axis), (channels, channel_axis) = _planes(shape, axes)
    added = (sliding(1, 1),) * max(2 - len(axes), 0)
    streams, address = [], 0
    for spec, windows in zip(specs, _tables(operation), strict=True):
        steps = [math.prod(spec.shape[a + 1 :]) * spec.dtype.itemsize for a in range(len(shape))]
        order = (batch_axis, channel_axis, *[None] * len(added), *axes)
        strides = tuple(0 if axis is None else steps[axis] for axis in order)
        streams.append(Stream(spec, address, strides, (*added, *windows)))
        address += chip.aligned(math.prod(spec.shape) * spec.dtype.itemsize)
    counts = (windows.count for windows in streams[-1].windows)
    return Job(operation, tuple(streams), (batch, channels, *counts))


def _supported(operation: Operation) -> Pool | Mask | Unmask:
    require_plain_windows(operation, "the chip")
    if isinstance(operation, Mask):
        check_ranks(operation.pool)
    elif isinstance(operation, Pool):
        operation.reduction.require("the chip, which has only max and average pooling", Max, Mean)
        if operation.numbering is not None:
            raise PoolingError(f"indices need an argmax, and the chip has none: {_INSTEAD}")
    elif isinstance(operation, Fractional):
        raise PoolingError(
            "fractional windows differ from plane to plane, and every lane runs the same command"
        )
    elif not isinstance(operation, Unmask):
        raise PoolingError(f"this operator needs indices, and the chip has only masks: {_INSTEAD}")
    return operation


def _planes(shape: Shape, axes: Sequence[int]) -> list[tuple[int, int | None]]:
    """The length and innermost axis of the batch, then of the channels.

    Neighbours merge, so that an NCHW batch fills the lanes too; the longer run takes the lanes.
    """
    runs: list[tuple[int, int | None]] = []
    for axis, length in enumerate(shape):
        if axis not in axes:
            joins = bool(runs) and runs[-1][1] == axis - 1
            runs.append((length * (runs.pop()[0] if joins else 1), axis))
    *rest, batch, channels = sorted([(1, None), (1, None), *runs], key=lambda run: run[0] or 2)
    if any(length != 1 for length, _ in rest):
        raise PoolingError(
            f"pooling axes {list(axes)} of shape {shape} leaves {len(runs)} separate runs of other "
            "axes, and a transfer has only a batch and channels: move two of them together"
        )
    return [batch, channels]


def _tables(operation: Pool | Mask | Unmask) -> list[Sequence[Windows]]:
    if isinstance(operation, Unmask):
        blocks = list(map(_blocks, operation.size, operation.kernel))
        return [[_blocks(w.count, 1) for w in blocks], blocks, blocks]
    if isinstance(operation, Mask):
        windows = operation.pool.windows
        return [windows, [_blocks(w.count * w.longest, w.longest) for w in windows]]
    return [operation.windows, [_blocks(w.count, 1) for w in operation.windows]]


def _blocks(size: int, length: int) -> Sliding:
    return Sliding(size, ceil_div(size, length), (0, size), length, length)


def _plain(windows: Windows) -> Windows:
    """Placeless windows. A lone one has no stride either, and is a sliding one."""
    windows, first = windows.placeless(), windows.taps(0)
    if windows.count > 1:
        return windows
    step = first.step if len(first) > 1 else 1
    return Sliding(windows.size, 1, windows.counted, len(first), 1, -first.start, step)


def _cells_read(windows: Windows) -> int:
    if not isinstance(windows, Sliding):
        return windows.size
    if windows.dilation == 1 and windows.stride <= windows.kernel and windows.count:
        return len(windows.halo(range(windows.count)))
    return len({cell for output in range(windows.count) for cell in windows.cells(output)})
