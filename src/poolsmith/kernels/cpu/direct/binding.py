"""Which operations the direct kernel takes, and with which combiner."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from poolsmith.core.borders import Bordered
from poolsmith.core.dtypes import Array, DType, element_type
from poolsmith.core.pool import Pool, Windowed, resized
from poolsmith.core.reductions import Quantile
from poolsmith.core.weights import Area, Weighted
from poolsmith.core.windows import Sliding
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.vector import F32, F64
from poolsmith.kernels.cpu.direct.areas import bind_area
from poolsmith.kernels.cpu.direct.axes import order_of
from poolsmith.kernels.cpu.direct.plan import LONGEST_UPRIGHT, Arrangement, fill_of
from poolsmith.kernels.cpu.direct.reductions import bind_reduction, pool_of
from poolsmith.kernels.cpu.direct.running import RunningSums
from poolsmith.kernels.cpu.direct.spreads import WIDEST_PATCH
from poolsmith.kernels.cpu.direct.weighing import WeightedSums
from poolsmith.kernels.cpu.runtime.host import host
from poolsmith.kernels.cpu.runtime.memory import allocator
from poolsmith.kernels.cpu.separable.pooling import BoundKernel
from poolsmith.kernels.cpu.tuning import tuning_for
from poolsmith.kernels.layout import Layout

_MOST_RUNNING_CELLS = 1 << 19  # with more, the rows that a tile stages outgrow its scratch
_MOST_SLABS = 3


def bind_direct(operation: Windowed, layouts: Sequence[Layout]) -> BoundKernel | None:
    """None where the separable kernel is quicker. If sums report, that one must run after all."""
    inner = operation.inner if isinstance(operation, Bordered) else operation
    if isinstance(inner, Area):
        return bind_area(inner, layouts)
    if isinstance(inner, Weighted):
        return _bind_weighted(operation, inner, layouts)
    if isinstance(inner, Pool) and inner.reduction.linear:
        return _bind_running_sums(operation, layouts)
    merges = isinstance(inner, Pool) and inner.reduction.merges
    return (
        None
        if merges and not _suits_spreads(operation, layouts)
        else bind_reduction(operation, layouts)
    )


def _bind_weighted(operation: Windowed, inner: Weighted, layouts: Sequence[Layout]) -> BoundKernel:
    """`operation` is `inner`, perhaps with a border."""
    weights, fill = [np.array(axis, float) for axis in inner.weights], fill_of(operation)
    sums = WeightedSums.of(weights, inner.dtype, inner.result)
    if inner.in_order:
        sums = WeightedSums(F64, inner.result, terms=inner.terms())
    arranged = Arrangement.of(operation, layouts, sums.kind, LONGEST_UPRIGHT)
    # A tile stages every slab of its windows again, and all of a border that dwarfs its axis.
    long = [axis for axis in arranged.axes if axis.form().kernel > 1]
    dwarfed = any(axis.form().span > 2 * axis.size for axis in long)
    if len(long) > 1 and (dwarfed or arranged.staging.slabs > _MOST_SLABS):
        between = np.dtype("float64" if sums.kind == F64 else "float32")
        return _bind_in_turn(operation, inner, layouts, long[0].number or 0, between)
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


def _bind_in_turn(
    operation: Windowed, inner: Weighted, layouts: Sequence[Layout], first: int, between: DType
) -> BoundKernel:
    """One pooled axis into an array of the type `between`, and then the others."""

    def bind(numbers: Sequence[int], scale: float, source: Layout, result: Layout) -> BoundKernel:
        axes, windows, weights = (
            tuple[Any, ...](each[n] for n in numbers)
            for each in (inner.axes, inner.windows, inner.weights)
        )
        shape = resized(source.shape, axes, [w.size for w in windows])
        types = element_type(source.dtype), element_type(result.dtype)
        whole: Windowed
        whole = part = Weighted(shape, types[0], axes, windows, types[1], weights)
        if isinstance(operation, Bordered):
            borders = tuple(operation.borders[n] for n in numbers)
            whole = Bordered(part, borders, operation.fill * scale)
        return _bind_weighted(whole, part, [source, result])

    shape = resized(operation.shape, [inner.axes[first]], [inner.windows[first].count])
    middle = Layout.packed(shape, between, order_of(layouts))
    others = [number for number in range(len(inner.axes)) if number != first]
    one, new = bind([first], 1, layouts[0], middle), allocator(middle)
    rest = bind(others, sum(inner.weights[first]), middle, layouts[1])

    def step(x: Array, out: Array) -> None:
        one(x, sums := new())
        rest(sums, out)
        inner.blank_short_windows(out)

    return step


def _bind_running_sums(operation: Windowed, layouts: Sequence[Layout]) -> BoundKernel | None:
    """If it is a plain sum or mean of integers, over a box that is large enough to gain."""
    pool, cell, tuning = pool_of(operation), Element(operation.dtype).kind, tuning_for(host())
    sides = [
        w.kernel for w in pool.windows if isinstance(w, Sliding) and w.stride == w.dilation == 1
    ]
    plain = pool.result_type == pool.dtype and pool.divisor is None and pool.limits is None
    if pool.reduction.missing or (cell.bits == 64 and not plain):
        return None
    if len(sides) != len(pool.axes) or len(sides) < 2 or not pool.rounding.is_plain:
        return None
    if math.prod(sides) > _MOST_RUNNING_CELLS:
        return None
    arranged, sums = Arrangement.of(operation, layouts, cell, math.inf), RunningSums.of(pool)
    staging, (*_, down, row) = arranged.staging, arranged.axes
    pixel_fits = staging.pixel * sums.total.bits <= arranged.machine.vector_bits
    large = min(form.kernel for form in staging.forms[-2:]) >= tuning.least_running
    fills_a_vector = row.count * staging.pixel >= staging.lanes
    if not (large and pixel_fits and fills_a_vector and staging.slabs == 1):
        return None
    launch = arranged.launch(sums, fill_of(operation), 8, 2 * (sums.divisor is None))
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
    staging = Arrangement.of(operation, layouts, F32, LONGEST_UPRIGHT).staging
    dilated = staging.form.dilation > 1 and staging.form.kernel > WIDEST_PATCH
    return staging.slabs * len(staging.across) <= WIDEST_PATCH and not dilated
