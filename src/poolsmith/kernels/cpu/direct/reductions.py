"""Ranks, spreads and footprints, which must mind the cells that are absent.

Those make a combiner several times as slow. So a plain one goes first, and takes the windows that
hold no padding. A careful one takes the strips around those, and starts again if the plain one
meets a missing cell.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache, partial

from poolsmith.core.borders import Bordered
from poolsmith.core.boxes import Box, subscript, whole_box
from poolsmith.core.dtypes import Array, is_float
from poolsmith.core.footprints import Footprint
from poolsmith.core.pool import Pool, Windowed
from poolsmith.core.reductions import Mode, Quantile, Variance
from poolsmith.core.windows import Sliding, ceil_div
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.vector import F32, F64, I16, I128, Kind
from poolsmith.kernels.cpu.direct.axes import order_of
from poolsmith.kernels.cpu.direct.chords import Chords
from poolsmith.kernels.cpu.direct.histograms import Histograms
from poolsmith.kernels.cpu.direct.plan import LONGEST_UPRIGHT, Arrangement, fill_of
from poolsmith.kernels.cpu.direct.ranks import Ranks
from poolsmith.kernels.cpu.direct.spreads import Spreads
from poolsmith.kernels.cpu.direct.weighing import working_kind
from poolsmith.kernels.cpu.runtime.launch import Launch
from poolsmith.kernels.cpu.separable.pooling import BoundKernel
from poolsmith.kernels.layout import Layout

_LEAST_SPLIT = 1 << 18  # taps in all; fewer are not worth a second kernel
_HISTOGRAM_COST = 100


def bind_reduction(operation: Windowed, layouts: Sequence[Layout]) -> BoundKernel:
    pieces = list(_pieces(pool_of(operation)))
    if len(pieces) == 1:
        return _bind_piece(operation, layouts, operation, pieces[0][1])
    parts = [
        (
            _bind_piece(operation, layouts, operation.tile(box), careful),
            subscript(operation.halo(box)),
            subscript(box),
        )
        for box, careful in pieces
    ]

    def step(x: Array, out: Array) -> None:
        for part, cells, outputs in parts:
            part(x[cells], out[outputs])

    return step


def _pieces(pool: Pool) -> Iterator[tuple[Box, bool]]:
    """Boxes that cover the output, and whether each has windows with absent taps that matter."""
    whole, reduction = whole_box(pool.output_shape), pool.reduction
    zeros_serve = (reduction.selects or reduction.linear) and not reduction.missing
    inner = list(whole)
    for axis, w in zip(pool.axes, pool.windows, strict=True):
        assert isinstance(w, Sliding)
        low, high = w.counted if zeros_serve else (0, w.size)
        if not zeros_serve or (reduction.divides and pool.divisor is None):
            first = min(max(ceil_div(low + w.before, w.stride), 0), w.count)
            inner[axis] = range(first, min((high + w.before - w.span) // w.stride + 1, w.count))
    outputs, taps = math.prod(pool.output_shape), math.prod(w.longest for w in pool.windows)
    repays = outputs * taps >= _LEAST_SPLIT and 2 * math.prod(map(len, inner)) >= outputs
    if tuple(inner) == whole or not repays:
        yield whole, tuple(inner) != whole
        return
    yield tuple(inner), False
    for axis in pool.axes:
        for strip in (range(inner[axis].start), range(inner[axis].stop, len(whole[axis]))):
            if strip:
                yield (*inner[:axis], strip, *whole[axis + 1 :]), True


def _bind_piece(
    operation: Windowed, layouts: Sequence[Layout], tile: Windowed, careful: bool
) -> BoundKernel:
    launch, pool = cache(partial(_launch, operation, layouts, tile)), pool_of(tile)
    first, missing = launch(careful), pool.reduction.missing
    if careful or not (is_float(pool.dtype) or (missing and missing.value is not None)):
        return first
    return lambda x, out: first(x, out) and launch(True)(x, out)


def pool_of(operation: Windowed) -> Pool:
    inner = operation.inner if isinstance(operation, Bordered) else operation
    pool = inner.box if isinstance(inner, Footprint) else inner
    assert isinstance(pool, Pool)
    return pool


def _launch(
    operation: Windowed, layouts: Sequence[Layout], tile: Windowed, careful: bool
) -> Launch:
    """Each tile is arranged as the whole is, so that they share their kernels."""
    pool, fill = pool_of(operation), fill_of(operation)
    reduction = pool.reduction.plain
    missing = pool.reduction.missing
    cell = Element(pool.dtype).kind
    mask = _mask_of(operation, layouts)
    cells = math.prod(w.longest for w in pool.windows) if mask is None else mask.count(1)

    def arranged(kind: Kind) -> Arrangement:
        return Arrangement.of(operation, layouts, kind, math.inf if mask else LONGEST_UPRIGHT).over(
            tile
        )

    if isinstance(reduction, Quantile | Mode):
        ranks = Ranks(reduction, missing, cell, pool.result_type, cells, mask, careful)
        sorting = arranged(ranks.kinds[0])
        if Histograms.suits(ranks, sorting.staging):
            return arranged(I16).launch(Histograms(ranks), fill, _HISTOGRAM_COST)
        return sorting.launch(ranks, fill, 4 * cells if mask else cells.bit_length() ** 2)
    cost = 4 * math.sqrt(cells)
    if isinstance(reduction, Variance):
        narrow = is_float(pool.result_type) and working_kind(pool.dtype, pool.result_type, 1) == F32
        kind = F32 if narrow or cell.bits == 8 else F64
        spreads = Spreads(reduction, missing, kind, pool.result_type, mask, careful)
        return arranged(kind).launch(spreads, fill, cost)
    assert mask is not None
    chords = Chords.of(pool, cells, mask, careful)
    counts = fill is None and careful and reduction.divides
    widest = I128 if chords.arithmetic.quotient == I128 else chords.kinds[0]
    return arranged(widest).launch(chords, "counted" if counts else fill, cost)


def _mask_of(operation: Windowed, layouts: Sequence[Layout]) -> bytes | None:
    """A footprint's, with its axes as they lie in memory."""
    inner = operation.inner if isinstance(operation, Bordered) else operation
    if not isinstance(inner, Footprint):
        return None
    order = [inner.axes.index(axis) for axis in order_of(layouts) if axis in inner.axes]
    return inner.mask.transpose(order).tobytes()
