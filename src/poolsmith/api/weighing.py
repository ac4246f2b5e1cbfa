"""The array functions whose taps have weights."""

from collections.abc import Sequence
from typing import Any

from poolsmith.api.hints import AnArray, Axes, Input, OutputSize, Padding, PadMode, PerAxis
from poolsmith.api.named import array_operator
from poolsmith.api.operator import call_on
from poolsmith.core.dtypes import Array


def weighted_pool(
    x: Input[AnArray],
    weights: Sequence[Any] | Array,
    stride: PerAxis = 1,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    pad_mode: PadMode | None = None,
    min_count: int | None = None,
    dtype: object = None,
    layout: str | None = None,
    axis: Axes | None = None,
    out: Any = None,
) -> AnArray:
    """`weighted_pool(x, [0.25, 0.5, 0.25], 2, 1, pad_mode="reflect")`: each window's weighted sum.

    `weights` is one sequence for all pooled axes, or a list with one for each. They are neither
    flipped nor normalised. Padding is zeros, unless `pad_mode` fills it.
    """
    op = array_operator(
        "weighted_pool",
        "weights stride padding dilation pad_mode min_count dtype layout axis",
        (weights, stride, padding, dilation, pad_mode, min_count, dtype, layout, axis),
    )
    return call_on(op, x, out)


def area_pool(
    x: Input[AnArray],
    size: OutputSize,
    *,
    dtype: object = None,
    skipna: bool = False,
    nodata: float | None = None,
    layout: str | None = None,
    axis: Axes | None = None,
    out: Any = None,
) -> AnArray:
    """`area_pool(photo, (400, 711), layout="HWC")`: means over equal areas, to give that size.

    Each cell weighs by the share of it that the window covers.
    """
    op = array_operator(
        "area_pool",
        "size dtype skipna nodata layout axis",
        (size, dtype, skipna, nodata, layout, axis),
    )
    return call_on(op, x, out)
