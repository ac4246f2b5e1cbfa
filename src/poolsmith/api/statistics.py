"""The array functions for modes, ranks and spreads. Their windows are those of `max_pool`."""

from typing import Any

from poolsmith.api.hints import AnArray, Axes, Input, Kernel, Padding, PadMode, PerAxis
from poolsmith.api.named import array_operator
from poolsmith.api.operator import call_on
from poolsmith.core.reductions import QuantileMethod


def mode_pool(
    x: Input[AnArray],
    kernel: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    ceil_mode: bool = False,
    pad_mode: PadMode | None = None,
    min_count: int | None = None,
    skipna: bool = False,
    nodata: float | None = None,
    layout: str | None = None,
    axis: Axes | None = None,
    out: Any = None,
) -> AnArray:
    """`mode_pool(labels, 2)`: the most frequent integer of each window; the smallest wins a tie.

    A window may have up to 4096 cells.
    """
    op = array_operator(
        "mode_pool",
        "kernel stride padding ceil_mode pad_mode min_count skipna nodata layout axis",
        (kernel, stride, padding, ceil_mode, pad_mode, min_count, skipna, nodata, layout, axis),
    )
    return call_on(op, x, out)


def median_pool(
    x: Input[AnArray],
    kernel: Kernel,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    ceil_mode: bool = False,
    pad_mode: PadMode | None = None,
    min_count: int | None = None,
    dtype: object = None,
    skipna: bool = False,
    nodata: float | None = None,
    layout: str | None = None,
    axis: Axes | None = None,
    out: Any = None,
) -> AnArray:
    """`median_pool(x, 5, 1, "same", pad_mode="edge")`: NumPy's median of each window.

    The result has the input's type, or `dtype`; an integer one rounds ties to even.
    """
    op = array_operator(
        "median_pool",
        "kernel stride padding ceil_mode pad_mode min_count dtype skipna nodata layout axis",
        (
            kernel,
            stride,
            padding,
            ceil_mode,
            pad_mode,
            min_count,
            dtype,
            skipna,
            nodata,
            layout,
            axis,
        ),
    )
    return call_on(op, x, out)


def quantile_pool(
    x: Input[AnArray],
    q: float,
    kernel: Kernel,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    method: QuantileMethod = "linear",
    ceil_mode: bool = False,
    pad_mode: PadMode | None = None,
    min_count: int | None = None,
    dtype: object = None,
    skipna: bool = False,
    nodata: float | None = None,
    layout: str | None = None,
    axis: Axes | None = None,
    out: Any = None,
) -> AnArray:
    """`quantile_pool(x, 0.9, 101, 1, "causal")`: NumPy's quantile of each window.

    `q` is from 0 to 1. `method` is "linear", "lower", "higher", "nearest" or "midpoint".
    """
    op = array_operator(
        "quantile_pool",
        "q kernel stride padding method ceil_mode pad_mode min_count "
        "dtype skipna nodata layout axis",
        (
            q,
            kernel,
            stride,
            padding,
            method,
            ceil_mode,
            pad_mode,
            min_count,
            dtype,
            skipna,
            nodata,
            layout,
            axis,
        ),
    )
    return call_on(op, x, out)


def var_pool(
    x: Input[AnArray],
    kernel: Kernel,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    ddof: int = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    pad_mode: PadMode | None = None,
    min_count: int | None = None,
    dtype: object = None,
    skipna: bool = False,
    nodata: float | None = None,
    layout: str | None = None,
    axis: Axes | None = None,
    out: Any = None,
) -> AnArray:
    """`var_pool(x, 7, 1, "same")`: the variance of each window, accurate however large its mean.

    It is NaN for no more cells than `ddof`. Integers give float64.
    """
    op = array_operator(
        "var_pool",
        "kernel stride padding ddof dilation ceil_mode pad_mode min_count "
        "dtype skipna nodata layout axis",
        (
            kernel,
            stride,
            padding,
            ddof,
            dilation,
            ceil_mode,
            pad_mode,
            min_count,
            dtype,
            skipna,
            nodata,
            layout,
            axis,
        ),
    )
    return call_on(op, x, out)


def std_pool(
    x: Input[AnArray],
    kernel: Kernel,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    ddof: int = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    pad_mode: PadMode | None = None,
    min_count: int | None = None,
    dtype: object = None,
    skipna: bool = False,
    nodata: float | None = None,
    layout: str | None = None,
    axis: Axes | None = None,
    out: Any = None,
) -> AnArray:
    """`std_pool(x, 20, 1, "causal", ddof=1)`: the square root of `var_pool`."""
    op = array_operator(
        "std_pool",
        "kernel stride padding ddof dilation ceil_mode pad_mode min_count "
        "dtype skipna nodata layout axis",
        (
            kernel,
            stride,
            padding,
            ddof,
            dilation,
            ceil_mode,
            pad_mode,
            min_count,
            dtype,
            skipna,
            nodata,
            layout,
            axis,
        ),
    )
    return call_on(op, x, out)
