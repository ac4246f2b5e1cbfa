"""Gradients. A maximum's is an unpooling; a sum's is a pool over the transposed windows."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from poolsmith.core.dtypes import Array, working_float
from poolsmith.core.finish import fill_blanks
from poolsmith.core.operations import Gradient
from poolsmith.core.pool import Numbering, Pool
from poolsmith.core.reductions import Magnitude, Max, Mean, Norm
from poolsmith.core.windows import Sliding, Windows, ceil_div, transposed
from poolsmith.kernels.codegen import formulas
from poolsmith.kernels.cpu.backward.elementwise import elementwise
from poolsmith.kernels.cpu.backward.plan import are_short, bind_gather
from poolsmith.kernels.cpu.backward.scatter import bind_unpool
from poolsmith.kernels.cpu.backward.whole import bind_whole
from poolsmith.kernels.cpu.forward import bind_forward
from poolsmith.kernels.cpu.runtime.memory import allocator
from poolsmith.kernels.cpu.separable.pooling import BoundKernel, bind_windows
from poolsmith.kernels.layout import Layout

_LONG_OVERLAP = 6  # strided windows that hold one cell
_MANY_WINDOWS = 1024

_Phase = tuple[slice, slice, Windows]


def bind_gradient(gradient: Gradient, layouts: Sequence[Layout]) -> BoundKernel:
    pool, (_, grad, *_, out) = gradient.pool, layouts
    if not grad.nbytes:
        return lambda *arrays: arrays[-1].fill(0)
    if 2 * grad.nbytes <= out.nbytes and not grad.is_packed(out.order()):
        return _bind_repacked(gradient, layouts)
    if pool.limits is not None or any(windows.empty() for windows in pool.windows):
        return _bind_blocked(pool, layouts)
    return _bind_free(pool, layouts)


def _bind_repacked(gradient: Gradient, layouts: Sequence[Layout]) -> BoundKernel:
    """A copy in the result's order costs less than reading each value apart, for many cells."""
    x, grad, *others = layouts
    packed = Layout.packed(grad.shape, grad.dtype, others[-1].order())
    rest, new = bind_gradient(gradient, [x, packed, *others]), allocator(packed)

    def step(x_array: Array, grad_array: Array, *arrays: Array) -> None:
        np.copyto(copy := new(), grad_array)
        rest(x_array, copy, *arrays)

    return step


def _bind_free(pool: Pool, layouts: Sequence[Layout]) -> BoundKernel:
    x, grad, *_, out = layouts
    if pool.reduction.selects:
        return _bind_routed(pool, layouts)
    if isinstance(pool.reduction, Norm):
        return _bind_norm(pool, pool.reduction, x, out)
    if isinstance(pool.reduction, Magnitude):
        return _bind_magnitude(pool, pool.reduction, layouts)
    assert pool.reduction.linear  # `Gradient` refuses any other
    spread = _bind_spread(pool, grad, out)
    return lambda _, grad_array, result: spread(grad_array, result)


def _working(pool: Pool, shape: tuple[int, ...], like: Layout) -> Layout:
    return Layout.packed(shape, working_float(pool.dtype), like.order())


def _bind_blocked(pool: Pool, layouts: Sequence[Layout]) -> BoundKernel:
    """First drop the gradient of outputs that were clamped or hold no cell."""
    x, grad, *others = layouts
    free = replace(pool, limits=None)
    passed = Layout.packed(grad.shape, grad.dtype, x.order())
    forward = bind_forward(replace(free, numbering=None), [x, passed])
    rest, new_passed = _bind_free(free, [x, passed, *others]), allocator(passed)

    def step(x_array: Array, grad_array: Array, *arrays: Array) -> None:
        forward(x_array, kept := new_passed())
        elementwise(formulas.unless_clamped, pool.bounds, grad_array, kept, out=kept)
        fill_blanks(pool, kept, 0)
        rest(x_array, kept, *arrays)

    return step


def _bind_routed(pool: Pool, layouts: Sequence[Layout]) -> BoundKernel:
    x, grad, *others = layouts
    if pool.numbering is not None:
        # The scatter also follows the taps of adaptive windows, which no other reader does.
        routing = replace(Gradient(pool).routing(), windows=cast(Any, pool.windows))
        route = bind_unpool(routing, [grad, *others])
        return lambda _, *arrays: route(*arrays)
    narrow = math.prod(windows.size for windows in pool.windows) < 2**31
    numbering = Numbering("plane", np.dtype("int32" if narrow else "int64"))
    if are_short(pool.windows):
        numbering = Numbering("window", np.dtype("uint8"))
    pool = replace(pool, numbering=numbering)
    found = [Layout.packed(*spec, x.order()) for spec in pool.outputs]
    forward, makers = bind_forward(pool, [x, *found]), [allocator(layout) for layout in found]
    route = bind_unpool(Gradient(pool).routing(), [grad, found[1], *others])

    def step(x_array: Array, grad_array: Array, result: Array) -> None:
        values, indices = (make() for make in makers)
        forward(x_array, values, indices)
        route(grad_array, indices, result)

    return step


def _bind_norm(pool: Pool, norm: Norm, x: Layout, out: Layout) -> BoundKernel:
    shares, sums = _working(pool, pool.output_shape, x), _working(pool, pool.shape, out)
    forward, spread = bind_forward(pool, [x, shares]), _bind_spread(pool, shares, sums)
    new_shares, new_sums = allocator(shares), allocator(sums)

    def step(x_array: Array, grad_array: Array, result: Array) -> None:
        forward(x_array, y := new_shares())
        elementwise(formulas.norm_share, norm, grad_array, y, out=y)
        spread(y, gathered := new_sums())
        elementwise(formulas.times_slope, norm, gathered, x_array, out=result)

    return step


def _bind_magnitude(pool: Pool, magnitude: Magnitude, layouts: Sequence[Layout]) -> BoundKernel:
    """A maximum's gradient, over the cells' ranks, times their signs."""
    x, grad, out = layouts
    ranks = Layout.packed(x.shape, x.dtype, x.order())
    route = _bind_routed(replace(pool, reduction=Max()), [ranks, grad, out])
    new_ranks = allocator(ranks)

    def step(x_array: Array, grad_array: Array, result: Array) -> None:
        elementwise(formulas.rank_by_magnitude, magnitude, x_array, out=(ranked := new_ranks()))
        route(ranked, grad_array, result)
        elementwise(formulas.times_sign, None, result, x_array, out=result)

    return step


def _phases(windows: Windows) -> Iterator[_Phase]:
    """Slices of the outputs and of the cells, with undilated windows between them.

    Every `dilation`-th cell is read by every few outputs alone, as an ordinary strided pool.
    """
    if not isinstance(windows, Sliding) or 1 in (windows.stride, windows.dilation):
        yield slice(None), slice(None), windows
        return
    shared = math.gcd(windows.stride, windows.dilation)
    period = windows.dilation // shared
    for output in range(min(period, windows.count)):
        lead, cell = divmod(windows.taps(output).start, windows.dilation)
        if cell < windows.size:
            size = ceil_div(windows.size - cell, windows.dilation)
            count = ceil_div(windows.count - output, period)
            part = Sliding(size, count, (0, size), windows.kernel, windows.stride // shared, -lead)
            yield slice(output, None, period), slice(cell, None, windows.dilation), part


def _bind_spread(pool: Pool, grad: Layout, out: Layout) -> BoundKernel:
    """Give each cell the sum of its windows' gradients, each over its divisor."""
    strides = [windows.stride if isinstance(windows, Sliding) else 1 for windows in pool.windows]
    divisor = pool.divisor
    if divisor is None:
        shared = math.prod(windows.constant_divisor() or 0 for windows in pool.windows)
        divisor = shared if 0 < shared < 2**62 else None
    if fill := bind_whole(pool, divisor, [grad, out]):
        return fill
    if max(strides, default=1) > 1 and (
        gather := bind_gather(pool.axes, pool.windows, [grad, out], "shares", divisor=divisor)
    ):
        return gather
    # A lone long axis has no other rows to share its table of transposed windows with.
    lone = len(strides) == 1 and pool.windows[0].count >= _MANY_WINDOWS
    pairs = zip(pool.windows, strides, strict=True)
    gaps = [stride if lone or w.longest >= _LONG_OVERLAP * stride else 1 for w, stride in pairs]
    if max(gaps, default=1) > 1:
        return _bind_spaced(pool, gaps, grad, out)
    return _bind_transposed(pool, divisor, grad, out)


def _bind_spaced(pool: Pool, gaps: Sequence[int], grad: Layout, out: Layout) -> BoundKernel:
    """With zeros between the gradients, long strided windows have a stride of 1."""
    places, dense = [slice(None)] * len(pool.shape), []
    for axis, windows, gap in zip(pool.axes, pool.windows, gaps, strict=True):
        places[axis] = slice(None, None, gap)
        if isinstance(windows, Sliding) and gap > 1:
            windows = replace(windows, stride=1, count=(windows.count - 1) * gap + 1)
        dense.append(windows)
    pool = replace(pool, windows=tuple(dense), empty=0)
    spaced = Layout.packed(pool.output_shape, grad.dtype, out.order())
    spread, new_spaced = _bind_spread(pool, spaced, out), allocator(spaced)

    def step(grad_array: Array, result: Array) -> None:
        (zeros := new_spaced()).fill(0)
        zeros[tuple(places)] = grad_array
        spread(zeros, result)

    return step


def _bind_transposed(pool: Pool, divisor: int | None, grad: Layout, out: Layout) -> BoundKernel:
    """A pool over the transposed windows. A `divisor` of None is each window's own."""
    parts, inverses = [], None
    if divisor is None:
        divisor, inverses = 1, [1 / np.maximum(w.divisors(), 1) for w in pool.windows]
    for phases in itertools.product(*map(_phases, pool.windows)):
        outputs, cells = [slice(None)] * len(pool.shape), [slice(None)] * len(pool.shape)
        for axis, phase in zip(pool.axes, phases, strict=True):
            outputs[axis], cells[axis], _ = phase
        source, target = grad.sliced(outputs), out.sliced(cells)
        windows = tuple(transposed(phase[2]) for phase in phases)
        summing = Pool(source.shape, pool.dtype, pool.axes, windows, Mean(), divisor, empty=0)
        factors = inverses and {a: w[outputs[a]] for a, w in zip(pool.axes, inverses, strict=True)}
        kernel = bind_windows(summing, [source, target], scales=factors or None)
        if (source.shape, target.shape) == (grad.shape, out.shape):
            return kernel
        parts.append((kernel, tuple(outputs), tuple(cells)))

    def step(grad_array: Array, result: Array) -> None:
        result.fill(0)
        for kernel, outputs, cells in parts:
            kernel(grad_array[outputs], result[cells])

    return step
