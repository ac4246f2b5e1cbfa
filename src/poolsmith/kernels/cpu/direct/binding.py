"""Ranks, spreads, footprints and weights, each bound to its combiner.

Absent cells make a combiner several times as slow. So a plain one goes first, and takes the windows
that hold no padding. A careful one takes the strips around those, and starts again if the plain one
meets a missing cell.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from poolsmith.core.borders import Bordered
from poolsmith.core.boxes import Box, subscript, whole_box
from poolsmith.core.dtypes import Array, is_float
from poolsmith.core.footprints import Footprint
from poolsmith.core.pool import Pool, Windowed
from poolsmith.core.reductions import Missing, Mode, Quantile, Skipping, Variance
from poolsmith.core.weights import Area, Weighted
from poolsmith.core.windows import Sliding, ceil_div
from poolsmith.kernels.codegen.arithmetic import Arithmetic, WindowBounds, arithmetic_for, avoided
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.vector import F32, F64, I16, I128
from poolsmith.kernels.cpu.direct.areas import bind_area
from poolsmith.kernels.cpu.direct.chords import Chords
from poolsmith.kernels.cpu.direct.histograms import Histograms
from poolsmith.kernels.cpu.direct.kernel import Fill
from poolsmith.kernels.cpu.direct.plan import Arrangement
from poolsmith.kernels.cpu.direct.ranks import Ranks
from poolsmith.kernels.cpu.direct.running import RunningSums
from poolsmith.kernels.cpu.direct.spreads import WIDEST_PATCH, Spreads
from poolsmith.kernels.cpu.direct.weighing import WeightedSums, working_kind
from poolsmith.kernels.cpu.runtime.host import host
from poolsmith.kernels.cpu.runtime.launch import Launch
from poolsmith.kernels.cpu.separable.pooling import BoundKernel
from poolsmith.kernels.cpu.tuning import tuning_for
from poolsmith.kernels.layout import Layout

_LONGEST_UPRIGHT = 12  # of a lone row's overlap: beyond it, sharing work repays a transposition
_LEAST_SPLIT = 1 << 18  # taps in all; fewer are not worth a second kernel
_MOST_RUNNING_CELLS = 1 << 19  # with more, the rows that a tile stages outgrow its scratch
_LONGEST_NARROW_SUM = 1024


def bind_direct(operation: Windowed, layouts: Sequence[Layout]) -> BoundKernel | None:
    """None where the separable kernel is quicker."""
    inner = operation.inner if isinstance(operation, Bordered) else operation
    if isinstance(inner, Area):
        return bind_area(inner, layouts)
    if isinstance(inner, Weighted):
        return _bind_weighted(operation, inner, layouts)
    if isinstance(inner, Pool) and inner.reduction.linear:
        return _bind_running_sums(operation, layouts)
    if (
        isinstance(inner, Pool)
        and inner.reduction.merges
        and not _suits_spreads(operation, layouts)
    ):
        return None
    return _bind_reduction(operation, layouts)


def _bind_weighted(operation: Windowed, inner: Weighted, layouts: Sequence[Layout]) -> BoundKernel:
    """`operation` is `inner`, perhaps with a border."""
    weights, fill = [np.array(axis, float) for axis in inner.weights], _fill(operation)
    sums = WeightedSums.of(weights, inner.dtype, inner.result)
    if inner.in_order:
        sums = WeightedSums(F64, inner.result, terms=inner.terms())
    arranged = Arrangement.of(operation, layouts, sums.kind, _LONGEST_UPRIGHT)
    ordered = [np.ones(1) if a.number is None else weights[a.number] for a in arranged.axes]
    # An axis of one tap is no dimension of the kernel's, but it has a weight.
    taken = {axis.number for axis in arranged.axes}
    lone = [axis for number, axis in enumerate(weights) if number not in taken]
    table = sums.table(arranged.staging, ordered, lone)
    launch = arranged.launch(sums, fill, sum(map(len, weights)), tables=1)

    def step(x: Array, out: Array) -> None:
        launch(x, out, table)
        inner.blank_short_windows(out)

    return step


def _bind_running_sums(operation: Windowed, layouts: Sequence[Layout]) -> BoundKernel | None:
    """If it is a plain sum or mean of integers, over a box that is large enough to gain."""
    pool, cell, tuning = _pool_of(operation), Element(operation.dtype).kind, tuning_for(host())
    sides = [
        w.kernel for w in pool.windows if isinstance(w, Sliding) and w.stride == w.dilation == 1
    ]
    if cell.bits == 64 or not pool.reduction.linear or pool.reduction.missing:
        return None
    if len(sides) != len(pool.axes) or len(sides) < 2 or not pool.rounding.keeps_codes:
        return None
    if pool.rounding.reciprocal or math.prod(sides) > _MOST_RUNNING_CELLS:
        return None
    arranged, sums = Arrangement.of(operation, layouts, cell, math.inf), RunningSums.of(pool)
    staging, (*_, down, row) = arranged.staging, arranged.axes
    pixel_fits = staging.pixel * sums.total.bits <= arranged.machine.vector_bits
    large = min(form.kernel for form in staging.forms[-2:]) >= tuning.least_running
    if not (
        large and pixel_fits and staging.slabs == 1 and row.count * staging.pixel >= staging.lanes
    ):
        return None
    launch = arranged.launch(sums, _fill(operation), 8, 2 * (sums.divisor is None))
    if sums.divisor is not None:
        return launch
    # With room for the blocks that run past the last output.
    pairs = (down.windows, 1), (row.windows, staging.pixel)
    tables = [
        np.append(w.divisors().repeat(n), [1] * 64).clip(1).astype("int32") for w, n in pairs if w
    ]
    return lambda x, out: launch(x, out, *tables)


def _suits_spreads(operation: Windowed, layouts: Sequence[Layout]) -> bool:
    """Whether a variance is quicker here than in the separable kernel."""
    if not all(isinstance(w, Sliding) and w.span <= Quantile.MOST_TAPS for w in operation.windows):
        return False
    staging = Arrangement.of(operation, layouts, F32, _LONGEST_UPRIGHT).staging
    dilated = staging.form.dilation > 1 and staging.form.kernel > WIDEST_PATCH
    return staging.slabs * len(staging.across) <= WIDEST_PATCH and not dilated


def _bind_reduction(operation: Windowed, layouts: Sequence[Layout]) -> BoundKernel:
    pieces = list(_pieces(_pool_of(operation)))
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
    if (
        tuple(inner) == whole
        or outputs * taps < _LEAST_SPLIT
        or 2 * math.prod(map(len, inner)) < outputs
    ):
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
    launch, pool = cache(partial(_launch, operation, layouts, tile)), _pool_of(tile)
    first, missing = launch(careful), pool.reduction.missing
    if careful or not (is_float(pool.dtype) or (missing and missing.value is not None)):
        return first
    return lambda x, out: first(x, out) and launch(True)(x, out)


def _pool_of(operation: Windowed) -> Pool:
    inner = operation.inner if isinstance(operation, Bordered) else operation
    pool = inner.box if isinstance(inner, Footprint) else inner
    assert isinstance(pool, Pool)
    return pool


def _fill(operation: Windowed) -> float | None:
    is_constant = isinstance(operation, Bordered) and operation.borders[0].mode == "constant"
    return operation.fill if isinstance(operation, Bordered) and is_constant else None


def _launch(
    operation: Windowed, layouts: Sequence[Layout], tile: Windowed, careful: bool
) -> Launch:
    """Each tile is arranged as the whole is, so that they share their kernels."""
    pool = _pool_of(operation)
    whole = operation.inner if isinstance(operation, Bordered) else operation
    reduction = pool.reduction.plain
    missing = pool.reduction.missing
    cell = Element(pool.dtype).kind
    shape = whole.mask if isinstance(whole, Footprint) else None
    cells = math.prod(w.longest for w in pool.windows) if shape is None else int(shape.sum())
    make: Callable[[bytes | None], Ranks | Spreads | Chords]
    if isinstance(reduction, Quantile | Mode):
        make = partial(
            _with_mask, Ranks(reduction, missing, cell, pool.result_type, cells, None, careful)
        )
    elif isinstance(reduction, Variance):
        narrow = is_float(pool.result_type) and working_kind(pool.dtype, pool.result_type, 1) == F32
        kind = F32 if narrow or cell.bits == 8 else F64
        make = partial(
            _with_mask, Spreads(reduction, missing, kind, pool.result_type, None, careful)
        )
    else:
        unfit = (
            None
            if careful
            else Missing(
                is_float(pool.dtype) and (reduction.selects or pool.reduction.skips_nan),
                missing and missing.value,
            )
        )
        unfit = unfit if unfit and (unfit.nan or unfit.value is not None) else None
        make = partial(
            _with_mask, Chords(_arithmetic(pool, cells, careful), b"", pool.divisor or cells, unfit)
        )
    combiner = make(None)
    widest = (
        I128
        if isinstance(combiner, Chords) and combiner.arithmetic.quotient == I128
        else combiner.kinds[0]
    )
    arranged = Arrangement.of(
        operation, layouts, widest, _LONGEST_UPRIGHT if shape is None else math.inf
    ).over(tile)
    if shape is not None:
        order = [axis.number for axis in arranged.axes if axis.number is not None]
        combiner = make(shape.transpose([*order, *set(range(shape.ndim)) - set(order)]).tobytes())
    fill: Fill = _fill(operation)
    if fill is None and isinstance(combiner, Chords) and careful and reduction.divides:
        fill = "counted"
    if not isinstance(combiner, Chords):
        arranged = arranged.in_place(combiner)
    if not isinstance(combiner, Ranks):
        return arranged.launch(combiner, fill, math.sqrt(cells) * 4)
    if Histograms.suits(combiner, arranged.staging):
        arranged = Arrangement.of(operation, layouts, I16, math.inf).over(tile)
        return arranged.launch(Histograms(combiner), fill, 100)
    return arranged.launch(combiner, fill, cells.bit_length() ** 2 if shape is None else 4 * cells)


def _with_mask(combiner: Ranks | Spreads | Chords, mask: bytes | None) -> Ranks | Spreads | Chords:
    return combiner._replace(mask=mask)  # type: ignore[arg-type]


def _arithmetic(pool: Pool, cells: int, careful: bool) -> Arithmetic:
    """A careful average takes from its divisor each tap that is missing, or is not counted."""
    reduction = pool.reduction if careful else pool.reduction.plain
    if careful and reduction.divides:
        never = Missing(nan=False, fewest=0)
        reduction = Skipping(reduction.plain, reduction.missing or never)
    padded = tuple(replace(w, counted=(-1, w.size)) for w in pool.windows)
    chosen = arithmetic_for(
        replace(pool, reduction=reduction, windows=padded, empty=0), WindowBounds(cells, cells)
    )
    if chosen.nans:
        chosen = chosen._replace(total=F32, nans=0)
    if chosen.total == F32 and reduction.linear and cells > _LONGEST_NARROW_SUM:
        chosen = chosen._replace(total=F64, quotient=F64)
    return chosen._replace(
        nan_safe=careful,
        avoided=avoided(missing, pool.result_type)
        if (missing := pool.reduction.missing) and reduction.is_average
        else None,
    )
