"""Which gather suits some windows and layouts, if any does, and with which sizes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from poolsmith.core.dtypes import is_float
from poolsmith.core.operations import Unpool
from poolsmith.core.windows import Sliding, Windows, ceil_div, sliding
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.machine import Machine
from poolsmith.kernels.codegen.vector import I32
from poolsmith.kernels.cpu.backward.abutting import Abutting, AbuttingSizes, Route
from poolsmith.kernels.cpu.backward.staged import (
    MARGIN,
    Staged,
    StagedAxis,
    StagedExtent,
    StagedSizes,
)
from poolsmith.kernels.cpu.runtime.host import host
from poolsmith.kernels.cpu.runtime.launch import Launch, Work
from poolsmith.kernels.layout import Layout

_MOST_WINDOWS = 9  # that hold one cell; with more, a scatter does less work
_MOST_MASKED_WINDOWS = 25  # the same, where comparing a tap and adding its term take one step each
_MOST_TAPS = 36
_LONGEST_STRIDE = 4  # twice that along a lone axis
_STAGED_BYTES = 8 << 10
_MOST_STAGED_BYTES = 4 << 20
_TASK_CELLS = 1 << 15


class _Job(NamedTuple):
    planes: int
    windows: list[Sliding]
    """Of the pooled axes, then windows of one cell over channels that are too many for a pixel."""
    pixel: int
    pooled: int
    elements: tuple[Element, ...]
    add: bool
    divisor: int | None
    machine: Machine
    bytes_moved: int


def bind_gather(
    axes: Sequence[int],
    windows: Sequence[Windows],
    layouts: Sequence[Layout],
    route: Route,
    *,
    add: bool = True,
    divisor: int | None = 1,
) -> Launch | None:
    """None if no gather suits. The layouts are of the values, any indices and the result.

    The launch reports an index that it cannot follow. A `divisor` of None is each window's own.
    """
    if not are_short(windows, route == "shares") or abs(divisor or 1) >= 2**24:
        return None
    shape = layouts[-1].shape
    order = [axis for axis in layouts[-1].order() if axis in axes or shape[axis] > 1]
    first = order.index(axes[0])
    if order[first:][: len(axes)] != list(axes) or not all(a.is_packed(order) for a in layouts):
        return None
    planes = math.prod(shape[axis] for axis in order[:first])
    channels = math.prod(shape[axis] for axis in order[first + len(axes) :])
    if math.prod(w.size + w.longest for w in windows) * channels >= 2**30:
        return None
    elements, machine = tuple(Element(layout.dtype) for layout in layouts), host()
    pixel = channels if 2 * channels * elements[0].kind.bits <= machine.vector_bits else 1
    tables = [w for w in windows if isinstance(w, Sliding)]
    tables += [sliding(channels, 1)] * (channels > pixel)
    moved = sum(layout.nbytes for layout in layouts)
    job = _Job(planes, tables, pixel, len(axes), elements, add, divisor, machine, moved)
    # Finding the tap that an index in the plane names would cost more than a scatter.
    return _abutting(job, route) or (None if route == "plane" else _staged(job))


def are_short(windows: Sequence[Windows], shares: bool = False) -> bool:
    """Whether windows are short and undilated, and each holds a cell.

    They may be longer for `shares`, which no scatter can hand out.
    """
    longest = _LONGEST_STRIDE << (shares or len(windows) == 1)
    most = _MOST_MASKED_WINDOWS if host().masks_loads(8) and not shares else _MOST_WINDOWS
    short = [w for w in windows if isinstance(w, Sliding) and w.stride <= longest]
    return (
        len(short) == len(windows) > 0
        and all(w.dilation == 1 and 0 <= w.before < w.kernel and w.after < w.kernel for w in short)
        and math.prod(ceil_div(w.kernel, w.stride) for w in short) <= most
        and math.prod(max(w.kernel, w.stride) for w in short) <= _MOST_TAPS << shares
    )


def _abutting(job: _Job, route: Route) -> Launch | None:
    windows, machine = job.windows, job.machine
    tiled = all(w.kernel == w.stride and w.before == w.after == 0 for w in windows)
    lanes = machine.vector_bits // job.elements[0].kind.bits
    if not tiled or job.pixel > 1 or job.divisor is None or windows[-1].count < lanes:
        return None
    places = [w.size if route == "plane" else w.kernel for w in windows[: job.pooled]]
    weights = [math.prod(places[n + 1 :]) if n < job.pooled else 0 for n in range(len(windows))]
    if len(windows) == 1:
        windows, weights = [sliding(1, 1), *windows], [0, *weights]
    slabs, slab = job.planes * windows[0].count, math.prod(w.size for w in windows[1:])
    task_slabs = max(_TASK_CELLS // (slab * windows[0].kernel), 1)
    counts, ahead = (w.count for w in windows), machine.caches.prefetch_distance(job.bytes_moved)
    sizes = AbuttingSizes(tuple(counts), tuple(weights), slabs, task_slabs, job.divisor, ahead)
    kernel = Abutting(tuple(w.kernel for w in windows), route, job.add, job.elements)
    return Launch(kernel, machine, Work(sizes, ceil_div(slabs, task_slabs), 0, job.bytes_moved))


def _staged(job: _Job) -> Launch | None:
    axes = tuple(StagedAxis(w.kernel, w.stride, w.before) for w in job.windows)
    halos = [axis.reach[1] - axis.reach[0] for axis in axes]
    runs = [ceil_div(w.size, w.stride) for w in job.windows]
    place_bytes = job.elements[0].kind.size + I32.size

    def lengths(piece: int) -> list[int]:
        """What is staged along each axis, with the margins of a row."""
        *outer, row = (count + halo for count, halo in zip((piece, *runs[1:]), halos, strict=True))
        return [*outer, (ceil_div(row, MARGIN) + 2) * MARGIN * job.pixel]

    cached = _STAGED_BYTES // (max(math.prod(lengths(1)[1:]), job.pixel) * place_bytes)
    piece = min(max(cached, 4 * halos[0], 1), runs[0])
    staged = lengths(piece)
    places = math.prod(staged)
    if places * place_bytes > _MOST_STAGED_BYTES:
        return None
    cells = math.prod(w.size for w in job.windows) * job.pixel
    task_runs = piece * max(ceil_div(runs[0], piece) * _TASK_CELLS // cells, 1)
    task_planes, tasks_in_plane = max(_TASK_CELLS // cells, 1), ceil_div(runs[0], task_runs)
    extents = tuple(
        StagedExtent(w.size, w.count, w.counted, pitch=math.prod(staged[number + 1 :]))
        for number, w in enumerate(job.windows)
    )
    sizes = StagedSizes(
        extents,
        job.planes,
        task_planes,
        piece,
        task_runs,
        tasks_in_plane,
        job.divisor or 1,
        places,
        job.machine.caches.prefetch_distance(job.bytes_moved),
    )
    tasks = ceil_div(job.planes, task_planes) * tasks_in_plane
    dividing = tuple(range(job.pooled)) if job.divisor is None else ()
    kernel = Staged(axes, job.pixel, job.add, dividing, job.elements)
    return Launch(kernel, job.machine, Work(sizes, tasks, places * place_bytes, job.bytes_moved))


def likely_windows(unpool: Unpool) -> Sequence[Windows]:
    """The windows that the indices probably came from; none if a gather cannot follow them."""
    numbering, shape = unpool.numbering, unpool.shape
    plain = numbering.scope in ("window", "plane") and not numbering.column_major
    # A half float that is only moved must keep its bits, which a conversion may not.
    floats = is_float(unpool.dtype) and (unpool.add or unpool.dtype.itemsize >= 4)
    if not (plain and floats) or unpool.fill or unpool.frame not in (None, unpool.size):
        return ()
    if len(unpool.windows) == len(unpool.axes):
        apart = (windows.kernel <= windows.stride for windows in unpool.windows)
        return unpool.windows if unpool.add or all(apart) else ()
    pairs = [(size, shape[axis]) for axis, size in zip(unpool.axes, unpool.size, strict=True)]
    if any(size < 2 * count for size, count in pairs):
        return ()
    return [sliding(size, size // count, size // count, count=count) for size, count in pairs]
