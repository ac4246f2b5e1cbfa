"""From a description and its arrays' layouts to a launch. Each call places its own boxes."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from poolsmith.core.dtypes import Array, working_float
from poolsmith.core.regions import INDEX_TYPE, Regions, RegionsGradient
from poolsmith.core.windows import ceil_div
from poolsmith.kernels.cpu.regions.kernel import Kernel, Sizes
from poolsmith.kernels.cpu.regions.planes import described
from poolsmith.kernels.cpu.regions.taps import Axis, table_bytes
from poolsmith.kernels.cpu.runtime.host import host
from poolsmith.kernels.cpu.runtime.launch import Launch, Work
from poolsmith.kernels.cpu.runtime.memory import LINE, allocator
from poolsmith.kernels.cpu.separable.pooling import BoundKernel
from poolsmith.kernels.layout import Layout

_BLOCK_BYTES = 128  # of each cell in scratch: boxes that overlap then meet in the second cache
_BAND = 32  # boxes are taken from left to right, within bands of so many rows
_USUAL_TAPS = 16  # of a bin
_STAGING_TAPS = 0.6  # a cell's copy to scratch, in taps whose channels are read one by one


def bind_regions(regions: Regions, layouts: Sequence[Layout]) -> BoundKernel:
    count = len(regions.inputs)
    launch = _launch(regions, [layouts[0], *layouts[count:]], backward=False)
    return lambda *arrays: launch(arrays[0], *arrays[count:], *_sorted(regions, arrays[1:count]))


def bind_regions_gradient(gradient: RegionsGradient, layouts: Sequence[Layout]) -> BoundKernel:
    regions, count = gradient.forward, len(gradient.forward.inputs)
    if regions.sampling is None and not regions.indexed:
        return _finding_indices(replace(regions, indexed=True), layouts)
    launch = _launch(regions, [layouts[-1], *layouts[count:-1]], backward=True)

    def run(*arrays: Array) -> None:
        if launch(arrays[-1], *arrays[count:-1], *_sorted(regions, arrays[1:count])):
            gradient.check_indices(arrays[-2])

    return run


def _finding_indices(regions: Regions, layouts: Sequence[Layout]) -> BoundKernel:
    *inputs, grad, result = layouts
    found = [Layout.packed(grad.shape, t, (0, 2, 3, 1)) for t in (regions.dtype, INDEX_TYPE)]
    forward = bind_regions(regions, [*inputs, *found])
    backward = bind_regions_gradient(RegionsGradient(regions), [*inputs, grad, found[1], result])
    makers = [allocator(layout) for layout in found]

    def run(*arrays: Array) -> None:
        values, indices = (make() for make in makers)
        if regions.count:
            forward(*arrays[:-2], values, indices)
        backward(*arrays[:-1], indices, arrays[-1])

    return run


def _sorted(regions: Regions, boxes: Sequence[Array]) -> tuple[Array, ...]:
    """The kernel's arrays of boxes. Their order fixes that of a gradient's additions."""
    images, places = regions.placed(*boxes)
    middles = places[:, :2] + places[:, 2:] / 2
    order = np.lexsort((middles[:, 1], middles[:, 0] // _BAND, images))
    return images, places, order, images[order].searchsorted(np.arange(regions.shape[0] + 1))


def _launch(regions: Regions, layouts: Sequence[Layout], backward: bool) -> Launch:
    machine, sampling = host(), regions.sampling
    (images, channels, *plane), size = regions.shape, working_float(regions.dtype).itemsize
    lanes = min(machine.vector_bits // 8 // size, 1 << channels.bit_length() - 1)
    forms, places = zip(*(described(layout, lanes) for layout in layouts), strict=True)
    stages = backward or not forms[0].element.dense
    most = _BLOCK_BYTES // (lanes * size) if stages else machine.registers // 2 // (len(forms) - 1)
    vectors = _vectors(channels, lanes, min(most, 8))
    blocks, cell = ceil_div(channels, lanes * vectors), lanes * vectors * size

    ratio, bins = sampling.ratio if sampling else 0, math.prod(regions.bins)
    taps = regions.count * bins * (4 * ratio**2 or _USUAL_TAPS)
    cells = images * math.prod(plane)
    staged = backward or (stages and taps > _STAGING_TAPS * cells)
    needs = [table_bytes(n, b, sampling) for n, b in zip(plane, regions.bins, strict=True)]
    needs += [staged * math.prod(plane) * cell]
    needs += [bins * cell * (1 if staged else blocks) * form.transposes for form in forms[1:]]
    *starts, scratch = itertools.accumulate((ceil_div(n, LINE) * LINE for n in needs), initial=0)
    axes = tuple(map(Axis, plane, regions.bins, starts))

    method = "cells" if sampling is None else "maximum" if sampling.maximum else "mean"
    sizes = Sizes(channels, blocks, ratio, int(staged), axes, places, tuple(starts[2:]))
    tasks = images * blocks if staged else regions.count
    work = Work(sizes, tasks, scratch, (taps // 4 + staged * cells) * channels * size)
    kernel = Kernel(method, backward, forms, lanes, vectors, stages)
    return Launch(kernel, machine, work, specialise=False)


def _vectors(channels: int, lanes: int, most: int) -> int:
    """The block that covers the channels soonest, if a tap costs two vectors beside its own."""
    fitting = range(1, min(most, channels // lanes) + 1)
    return min(fitting, key=lambda vectors: ceil_div(channels, lanes * vectors) * (vectors + 2))
