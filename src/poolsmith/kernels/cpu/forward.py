"""Windows of every kind, bound to the kernel that suits them."""

from collections.abc import Sequence
from dataclasses import replace

from poolsmith.core.borders import Bordered
from poolsmith.core.dtypes import Array
from poolsmith.core.finish import blanks, fill_blanks
from poolsmith.core.footprints import Footprint
from poolsmith.core.pool import Pool, Windowed
from poolsmith.core.reductions import Mode, Quantile, Skipping, Variance
from poolsmith.core.weights import Area, Weighted
from poolsmith.core.windows import Sliding
from poolsmith.kernels.codegen.arithmetic import require_offered
from poolsmith.kernels.cpu.direct.areas import bind_area
from poolsmith.kernels.cpu.direct.binding import (
    bind_reduction,
    bind_running_sums,
    bind_weighted,
    suits_spreads,
)
from poolsmith.kernels.cpu.separable.pooling import BoundKernel, bind_windows
from poolsmith.kernels.layout import Layout


def bind_forward(operation: Windowed, layouts: Sequence[Layout]) -> BoundKernel:
    require_kernel(operation)
    if isinstance(operation, Bordered):
        operation = _without_needless_border(operation)
    reduce = _bind(operation, layouts) if layouts[0].nbytes else None
    pool = operation if isinstance(operation, Pool) else None
    if reduce and not (pool and blanks(pool)):
        return reduce

    def step(x: Array, *outputs: Array) -> None:
        if reduce:
            reduce(x, *outputs)
        for output, instead in zip(outputs, (None, 0), strict=False):
            if pool:
                fill_blanks(pool, output, instead)
            else:
                output.fill(0)

    return step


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


def _bind(operation: Windowed, layouts: Sequence[Layout]) -> BoundKernel:
    inner = operation.inner if isinstance(operation, Bordered) else operation
    if isinstance(inner, Area):
        return bind_area(inner, layouts)
    if isinstance(inner, Weighted):
        return bind_weighted(operation, inner, layouts)
    if not isinstance(inner, Pool) or not inner.reduction.merges:
        return bind_reduction(operation, layouts)
    if isinstance(inner.reduction.plain, Variance) and suits_spreads(operation, layouts):
        return bind_reduction(operation, layouts)
    if inner.dtype.kind in "iub" and (running := bind_running_sums(operation, layouts)):
        return running
    if not isinstance(operation, Bordered):
        return _bind_separable(inner, layouts)
    if operation.borders[0].mode != "constant":
        return _bind_separable(inner, layouts, operation)
    copy = Layout.packed(inner.shape, layouts[0].dtype, range(len(inner.shape)))
    pool = _bind_separable(inner, [copy, *layouts[1:]])
    return lambda x, *outputs: pool(operation.padded(x), *outputs)


def _bind_separable(
    pool: Pool, layouts: Sequence[Layout], bordered: Bordered | None = None
) -> BoundKernel:
    borders, reduction = bordered.borders if bordered else (), pool.reduction
    if not (pool.numbering and isinstance(reduction, Skipping) and len(reduction.merges) > 1):
        return bind_windows(pool, layouts, borders=borders)
    # A partial result has a key or a count, so indices and min_count take a pass each.
    uncounted = replace(reduction, left_out=reduction.left_out._replace(fewest=1))
    select = bind_windows(replace(pool, reduction=uncounted), layouts, borders=borders)
    count = bind_windows(replace(pool, numbering=None), layouts[:2], borders=borders)
    return lambda x, values, indices: (select(x, values, indices), count(x, values))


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
