"""A pool's axes as the few dimensions that a kernel loops over."""

import math
from collections.abc import Sequence

from poolsmith.core.borders import Border
from poolsmith.core.dtypes import Shape
from poolsmith.core.pool import Pool
from poolsmith.core.windows import Proportional, Sliding, Windows, whole
from poolsmith.kernels.cpu.separable.sizes import Extent
from poolsmith.kernels.cpu.tuning import Tuning
from poolsmith.kernels.layout import Layout

_SMALLEST_VECTOR = 16


class Dim:
    """Each new size builds a few of these, so what is asked of them is worked out once."""

    __slots__ = (
        "axis",
        "border",
        "cells",
        "count",
        "dilation",
        "size",
        "strides",
        "weight",
        "windows",
    )

    def __init__(
        self,
        axis: int,
        size: int,
        strides: Shape,
        weight: int = 0,
        windows: Windows | None = None,
        border: Border | None = None,
    ) -> None:
        self.axis, self.size, self.windows, self.border = axis, size, windows, border
        self.strides = strides
        """In bytes, for the input and each output."""
        self.weight = weight
        """What a step adds to an index."""
        self.count = size if windows is None else windows.count
        self.cells = 1 if windows is None else max(min(windows.longest, size), 1)
        """No window holds more."""
        self.dilation = windows.dilation if isinstance(windows, Sliding) else 1

    @property
    def overlap(self) -> int:
        """How many sliding windows share a cell, away from the ends."""
        windows = self.windows
        if not isinstance(windows, Sliding):
            return 0
        return windows.kernel * math.gcd(windows.stride, self.dilation) // windows.stride

    @property
    def period(self) -> int:
        """Every so many sliding windows share their cells."""
        assert isinstance(self.windows, Sliding)
        return self.dilation // math.gcd(self.windows.stride, self.dilation)

    def extent(self, factors: int = 0) -> Extent[int]:
        windows = self.windows
        if windows is None:
            table = (1, 0, 1, 1, (0, self.size))
        elif isinstance(windows, Sliding):
            start = -windows.before
            table = (windows.stride, start, start + windows.span, 1, windows.counted)
        else:
            assert isinstance(windows, Proportional)
            table = (windows.pace, windows.start, windows.stop, windows.scale, windows.counted)
        border = (self.border.size, self.border.before) if self.border else ()
        return Extent(self.size, self.count, *table, self.strides, self.weight, factors, border)


def is_whole(windows: Windows) -> bool:
    return windows.count == 1 and windows.taps(0) == range(windows.size) == windows.cells(0)


def _is_identity(windows: Windows) -> bool:
    regular = isinstance(windows, Sliding) and windows.kernel == windows.stride == 1
    return regular and windows.count == windows.size and windows.taps(0).start == 0


def _merged(outer: Dim, inner: Dim, ordered: bool) -> Dim | None:
    """One dimension that does the work of two, if there is one."""
    if outer.weight != inner.weight * inner.size or outer.border or inner.border:
        return None
    size = outer.size * inner.size
    if outer.windows is None and inner.windows is None:
        if all(a == b * inner.size for a, b in zip(outer.strides, inner.strides, strict=True)):
            return Dim(inner.axis, size, inner.strides, inner.weight)
    elif (
        outer.count == inner.count == 1
        and outer.strides[0] == inner.strides[0] * inner.size
        and all(
            w and is_whole(w) and w.divisor(0) == w.size for w in (outer.windows, inner.windows)
        )
        and not (ordered and outer.axis + 1 != inner.axis)
    ):
        return Dim(inner.axis, size, inner.strides, inner.weight, whole(size))
    return None


def dimensions(
    pool: Pool, layouts: Sequence[Layout], scaled: bool, tuning: Tuning, borders: Sequence[Border]
) -> tuple[list[Dim], Dim]:
    """The dimensions in memory order, and the row's pixel as a dimension of its own.

    The first is never pooled, so that a batch of one needs no kernel of its own.
    """
    source, result = layouts[:2]
    lengths = zip(source.shape, source.strides, strict=True)
    broadcast = 0 in source.strides and any(n > 1 and not stride for n, stride in lengths)
    strides = list(zip(*[layout.strides for layout in layouts], strict=True))
    weights = pool.index_weights()[0] if pool.numbering else (0,) * len(pool.shape)
    windows_of = dict(zip(pool.axes, pool.windows, strict=True))
    border_of = {a: b for a, b in zip(pool.axes, borders, strict=False) if b.before or b.after}
    in_window = pool.numbering is not None and pool.numbering.scope == "window"
    dims: list[Dim] = []
    # Planes of one cell lie in any order, so the result's decides.
    open_order = all(w.size == 1 for w in pool.windows) and source.is_packed(result.order())
    for axis in (result if broadcast or open_order else source).order():
        windows, weight = windows_of.get(axis), weights[axis]
        if windows and not scaled and axis not in border_of and _is_identity(windows):
            windows, weight = None, 0 if in_window else weight
        if windows is None and pool.shape[axis] == 1:
            continue
        dim = Dim(axis, pool.shape[axis], strides[axis], weight, windows, border_of.get(axis))
        mergeable = dims and not (scaled and windows)
        merged = _merged(dims[-1], dim, pool.numbering is not None) if mergeable else None
        if merged:
            dims[-1] = merged
        else:
            dims.append(dim)

    sizes = tuple([layout.dtype.itemsize for layout in layouts])
    single = pixel = Dim(-1, 1, sizes)
    if len(dims) > 1 and dims[-1].windows is None and dims[-2].windows is not None:
        row, channels = dims[-2:]
        few = channels.size <= tuning.most_channels
        short = few or channels.size * sizes[0] < _SMALLEST_VECTOR
        if short and _interleaved(row, channels, sizes):
            pixel = dims.pop()
        elif few:
            dims.insert(0, dims.pop())
    is_signal = pixel is single and not any(dim.windows for dim in dims[:-1])
    if dims and is_signal and not (scaled or pool.numbering):
        dims = _as_rows(dims, tuning) or dims
    if len(dims) < 2 or dims[0].windows is not None:
        dims = [single, *(dims or [single])]
    return dims, pixel


def is_built_in(windows: Sliding, tuning: Tuning) -> bool:
    """Whether their kernel and stride should be constants of the code.

    Those that probably came from the input's size (global, adaptive) are not, or each new size
    would cost a compile.
    """
    is_usual = (
        windows.count >= tuning.few_windows and windows.stride <= tuning.longest_network_stride
    )
    return windows.count > 1 and (is_usual or not windows.kernel == windows.stride > 4)


def _as_rows(dims: Sequence[Dim], tuning: Tuning) -> list[Dim] | None:
    """Long windows that abut along a signal are rows, which are folded several at a time."""
    *outer, signal = dims
    w = signal.windows
    if not isinstance(w, Sliding) or signal.border or w.count == 1 or is_built_in(w, tuning):
        return None
    if w.span != w.kernel or not w.before == 0 >= w.after or w.constant_divisor() != w.kernel:
        return None
    step, *results = signal.strides
    rows = Dim(signal.axis, w.count, (step * w.kernel, *results))
    if outer and (merged := _merged(outer[-1], rows, False)):
        outer, rows = outer[:-1], merged
    row = Dim(signal.axis, w.kernel, signal.strides, windows=whole(w.kernel))
    return [*outer, rows, row] if rows.size >= tuning.fold_group else None


def _interleaved(row: Dim, channels: Dim, sizes: Shape) -> bool:
    """The input's pixels, or its channels, may run backwards."""
    outputs = channels.strides[1:] == sizes[1:] and all(is_dense(row, channels.size, sizes)[1:])
    pixels = row.size == 1 or abs(row.strides[0]) == channels.size * sizes[0]
    return (
        outputs
        and pixels
        and abs(channels.strides[0]) == sizes[0]
        and (row.size > 1 or channels.strides[0] > 0)
    )


def is_dense(row: Dim, pixel: int, sizes: Shape) -> list[bool]:
    """For each array, whether the row's elements are neighbours."""
    dense = [
        row.count == 1 or stride == pixel * n for stride, n in zip(row.strides, sizes, strict=True)
    ]
    dense[0] = row.size == 1 or row.strides[0] == pixel * sizes[0]
    return dense
