"""Windows of every kind, bound to the kernel that suits them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from poolsmith.core.borders import Bordered
from poolsmith.core.boxes import subscript, whole_box
from poolsmith.core.dtypes import Array, is_float
from poolsmith.core.finish import blanks, fill_blanks
from poolsmith.core.footprints import Footprint
from poolsmith.core.pool import Pool, Windowed
from poolsmith.core.reductions import Mode, Quantile, Skipping, Variance
from poolsmith.core.weights import Area, Weighted
from poolsmith.core.windows import Sliding, ceil_div
from poolsmith.kernels.codegen.arithmetic import require_offered
from poolsmith.kernels.cpu.runtime.host import host
from poolsmith.kernels.cpu.separable.dimensions import is_whole
from poolsmith.kernels.cpu.separable.pooling import BoundKernel, bind_windows
from poolsmith.kernels.cpu.tuning import tuning_for
from poolsmith.kernels.layout import Layout

_LEAST_CUT = 32 << 10  # bytes of results: fewer do not repay the slicing


def bind_forward(operation: Windowed, layouts: Sequence[Layout]) -> BoundKernel:
    require_kernel(operation)
    if isinstance(operation, Bordered):
        operation = _without_needless_border(operation)
    if isinstance(operation, Pool) and (step := _bind_full_enough(operation, layouts)):
        return step
    reduce = _bind(operation, layouts) if layouts[0].nbytes else None
    pool = operation if isinstance(operation, Pool) else None
    if reduce and not (pool and blanks(pool)):
        return reduce

    def with_blanks(x: Array, *outputs: Array) -> None:
        if reduce:
            reduce(x, *outputs)
        for output, instead in zip(outputs, (None, 0), strict=False):
            if pool:
                fill_blanks(pool, output, instead)
            else:
                output.fill(0)

    return with_blanks


def require_kernel(operation: Windowed) -> None:
    """Refuse by name what no kernel computes."""
    inner = operation.inner if isinstance(operation, Bordered) else operation
    if not isinstance(inner, Pool | Footprint | Weighted | Area):
        raise inner.refused_by("the compiled kernels")
    if isinstance(inner, Pool) and not isinstance(inner.reduction.plain, Mode | Quantile):
        require_offered(inner.reduction)
    elif isinstance(inner, Pool) and not all(
        isinstance(w, Sliding) and w.dilation == 1 for w in inner.windows
    ):
        raise inner.refused_by("the compiled kernels for adaptive or dilated windows")


def _bind_full_enough(pool: Pool, layouts: Sequence[Layout]) -> BoundKernel | None:
    """Windows that overhang too far for `min_count` are not computed, and no others count cells."""
    missing, windows = pool.reduction.missing, [w for w in pool.windows if isinstance(w, Sliding)]
    if not missing or missing.fewest < 2 or pool.numbering or layouts[1].nbytes < _LEAST_CUT:
        return None
    taps, whole = math.prod(w.kernel for w in windows), whole_box(pool.output_shape)
    if any(w.dilation > 1 for w in windows) or not (len(windows) == 1 or missing.fewest == taps):
        return None
    box = list(whole)
    for axis, w in zip(pool.axes, windows, strict=True):
        if (fewest := min(missing.fewest, w.kernel)) > w.size:
            return None
        first = max(ceil_div(w.before + fewest - w.kernel, w.stride), 0)
        box[axis] = range(first, min((w.size - fewest + w.before) // w.stride + 1, w.count))
    skips = missing.nan or missing.value is not None
    if not all(box) or (skips and tuple(box) == whole):
        return None
    tile, cells, outputs = pool.tile(box), subscript(pool.halo(box)), subscript(box)
    tile = tile if skips else replace(tile, reduction=pool.reduction.plain)
    reduce = bind_forward(tile, [layouts[0].sliced(cells), layouts[1].sliced(outputs)])
    ends = [
        (*[slice(None)] * a, end)
        for a in pool.axes
        for end in (slice(box[a].start), slice(box[a].stop, None))
    ]

    def step(x: Array, out: Array) -> None:
        reduce(x[cells], out[outputs])
        for end in ends:
            out[end] = missing.blank

    return step


def _bind(operation: Windowed, layouts: Sequence[Layout]) -> BoundKernel:
    inner = operation.inner if isinstance(operation, Bordered) else operation
    if not isinstance(inner, Pool) or _may_suit_direct(inner):
        from poolsmith.kernels.cpu.direct.binding import bind_direct  # slow to import, and rarer

        direct = bind_direct(operation, layouts)
        if (
            direct
            and isinstance(inner, Pool)
            and inner.reduction.linear
            and inner.dtype.itemsize > 4
        ):
            wide = cache(partial(_bind_merging, operation, layouts))
            return lambda x, out: direct(x, out) and wide()(x, out)
        if direct:
            return direct
    return _bind_merging(operation, layouts)


def _bind_merging(operation: Windowed, layouts: Sequence[Layout]) -> BoundKernel:
    inner = operation.inner if isinstance(operation, Bordered) else operation
    assert isinstance(inner, Pool)
    if not isinstance(operation, Bordered):
        return _bind_separable(inner, layouts)
    if operation.borders[0].mode != "constant":
        return _bind_separable(inner, layouts, operation)
    copy = Layout.packed(inner.shape, layouts[0].dtype, range(len(inner.shape)))
    pool = _bind_separable(inner, [copy, *layouts[1:]])
    return lambda x, *outputs: pool(operation.padded(x), *outputs)


def _may_suit_direct(pool: Pool) -> bool:
    reduction = pool.reduction
    if reduction.linear and not is_float(pool.dtype):
        return min((w.longest for w in pool.windows), default=0) >= tuning_for(host()).least_running
    return not reduction.merges or isinstance(reduction.plain, Variance)


def _bind_separable(
    pool: Pool, layouts: Sequence[Layout], bordered: Bordered | None = None
) -> BoundKernel:
    borders, reduction = bordered.borders if bordered else (), pool.reduction
    if not (borders or pool.numbering) and (flips := _needless_flips(pool, layouts[0])):
        forwards = _bind_separable(pool, [layouts[0].sliced(flips), *layouts[1:]])
        return lambda x, out: forwards(x[flips], out)
    if not (pool.numbering and isinstance(reduction, Skipping) and len(reduction.merges) > 1):
        return bind_windows(pool, layouts, borders=borders)
    # A partial result has a key or a count, so indices and min_count take a pass each.
    uncounted = replace(reduction, left_out=reduction.left_out._replace(fewest=1))
    select = bind_windows(replace(pool, reduction=uncounted), layouts, borders=borders)
    count = bind_windows(replace(pool, numbering=None), layouts[:2], borders=borders)
    return lambda x, values, indices: (select(x, values, indices), count(x, values))


def _needless_flips(pool: Pool, source: Layout) -> tuple[slice, ...]:
    """Undoes the reversal of axes that are one window, which then merge into one long row."""
    if min(source.strides, default=0) >= 0:
        return ()
    pairs = zip(pool.axes, pool.windows, strict=True)
    axes = [a for a, w in pairs if source.strides[a] < 0 and is_whole(w)]
    flips = (slice(None, None, -1 if axis in axes else 1) for axis in range(len(pool.shape)))
    return tuple(flips) if axes else ()


def _without_needless_border(operation: Bordered) -> Windowed:
    """The same pool over plain padding, where the border adds nothing to any window."""
    inner, mode = operation.inner, operation.borders[0].mode
    if not isinstance(inner, Pool) or inner.numbering:
        return operation
    windows = [w for w in operation.windows if isinstance(w, Sliding)]
    if mode == "constant":
        if operation.fill or inner.reduction.missing or not inner.reduction.linear:
            return operation
        pairs = zip(windows, operation.borders, strict=True)
        windows = [replace(w, counted=(-b.before, b.size + b.after)) for w, b in pairs]
    elif not inner.reduction.idempotent or not all(_holds_its_border(w, mode) for w in windows):
        return operation
    return replace(inner, shape=operation.shape, windows=tuple(windows), empty=0)


def _holds_its_border(windows: Sliding, mode: str) -> bool:
    """Whether each cell that the border gives a window is in that window anyway."""
    overhang = max(windows.before, windows.after)
    mirrored = {"edge": 1, "reflect": overhang + 1, "symmetric": overhang}.get(mode)
    if overhang <= 0 or mirrored is None:
        return overhang <= 0
    return windows.dilation == 1 and overhang + mirrored <= windows.kernel
