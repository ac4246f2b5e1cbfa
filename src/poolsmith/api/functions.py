"""The array functions. Each is the `array` dialect's operator of the same name."""

from typing import Any, Literal, Unpack, overload

from poolsmith.api.hints import (
    AnArray,
    AverageOptions,
    Axes,
    Input,
    Kernel,
    Options,
    OutputSize,
    Padding,
    PadMode,
    PerAxis,
    WindowOptions,
)
from poolsmith.api.named import array_operator
from poolsmith.api.operator import call_on
from poolsmith.core.dtypes import Array


@overload
def max_pool(
    x: Input[AnArray],
    kernel: Kernel,
    stride: PerAxis | None = ...,
    padding: Padding = ...,
    *,
    return_indices: Literal[False] = ...,
    **options: Unpack[WindowOptions],
) -> AnArray: ...
@overload
def max_pool(
    x: Input[AnArray],
    kernel: Kernel,
    stride: PerAxis | None = ...,
    padding: Padding = ...,
    *,
    return_indices: Literal[True],
    **options: Unpack[WindowOptions],
) -> tuple[AnArray, AnArray]: ...
@overload
def max_pool(
    x: Input[AnArray],
    kernel: Kernel,
    stride: PerAxis | None = ...,
    padding: Padding = ...,
    *,
    return_indices: bool,
    **options: Unpack[WindowOptions],
) -> AnArray | tuple[AnArray, AnArray]: ...
def max_pool(
    x: Input[AnArray],
    kernel: Kernel,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    pad_mode: PadMode | None = None,
    min_count: int | None = None,
    return_indices: bool = False,
    skipna: bool = False,
    nodata: float | None = None,
    layout: str | None = None,
    axis: Axes | None = None,
    out: Any = None,
) -> Any:
    """`max_pool(x, 3, 2, 1)`: the maximum of each window. NaN propagates; padding never wins.

    `kernel` is lengths, or a footprint of True and False; `stride` defaults to its size.
    `padding` is an int, "same", "valid", "causal", or one entry per axis, each an int or a
    (before, after) pair; `pad_mode` fills it as `numpy.pad` would. `axis` lists the pooled axes; or
    `layout` names them all, as in "NHWC" or "TCZYX". `skipna` leaves out NaN, and `nodata` the
    cells of that value; a window with fewer than `min_count` others is missing.
    With `return_indices` the result is (values, int64 indices within one plane).
    """
    op = array_operator(
        "max_pool",
        "kernel stride padding dilation ceil_mode pad_mode min_count skipna nodata layout axis",
        (
            kernel,
            stride,
            padding,
            dilation,
            ceil_mode,
            pad_mode,
            min_count,
            skipna,
            nodata,
            layout,
            axis,
        ),
    )
    return call_on(op, x, out, return_indices)


@overload
def min_pool(
    x: Input[AnArray],
    kernel: Kernel,
    stride: PerAxis | None = ...,
    padding: Padding = ...,
    *,
    return_indices: Literal[False] = ...,
    **options: Unpack[WindowOptions],
) -> AnArray: ...
@overload
def min_pool(
    x: Input[AnArray],
    kernel: Kernel,
    stride: PerAxis | None = ...,
    padding: Padding = ...,
    *,
    return_indices: Literal[True],
    **options: Unpack[WindowOptions],
) -> tuple[AnArray, AnArray]: ...
@overload
def min_pool(
    x: Input[AnArray],
    kernel: Kernel,
    stride: PerAxis | None = ...,
    padding: Padding = ...,
    *,
    return_indices: bool,
    **options: Unpack[WindowOptions],
) -> AnArray | tuple[AnArray, AnArray]: ...
def min_pool(
    x: Input[AnArray],
    kernel: Kernel,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    pad_mode: PadMode | None = None,
    min_count: int | None = None,
    return_indices: bool = False,
    skipna: bool = False,
    nodata: float | None = None,
    layout: str | None = None,
    axis: Axes | None = None,
    out: Any = None,
) -> Any:
    """`min_pool(x, 3, 1, 1)`: the minimum of each window, by the rules of `max_pool`."""
    op = array_operator(
        "min_pool",
        "kernel stride padding dilation ceil_mode pad_mode min_count skipna nodata layout axis",
        (
            kernel,
            stride,
            padding,
            dilation,
            ceil_mode,
            pad_mode,
            min_count,
            skipna,
            nodata,
            layout,
            axis,
        ),
    )
    return call_on(op, x, out, return_indices)


@overload
def avg_pool(
    x: Array,
    kernel: Kernel,
    stride: PerAxis | None = ...,
    padding: Padding = ...,
    *,
    dtype: object,
    **options: Unpack[AverageOptions],
) -> Array: ...
@overload
def avg_pool(
    x: Input[AnArray],
    kernel: Kernel,
    stride: PerAxis | None = ...,
    padding: Padding = ...,
    *,
    dtype: object = ...,
    **options: Unpack[AverageOptions],
) -> AnArray: ...
def avg_pool(
    x: Input[AnArray],
    kernel: Kernel,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    pad_mode: PadMode | None = None,
    min_count: int | None = None,
    count_include_pad: bool | None = None,
    divisor: int | None = None,
    dtype: object = None,
    skipna: bool = False,
    nodata: float | None = None,
    layout: str | None = None,
    axis: Axes | None = None,
    out: Any = None,
) -> Any:
    """`avg_pool(x, 2)`: the mean of each window, with the geometry of `max_pool`.

    Padding that is a number counts as zeros, and "same" padding does not, unless
    `count_include_pad` says otherwise; `divisor` replaces the count.
    Cells that `skipna` or `nodata` leave out do not count. The result has the input's type, or
    `dtype`. Integer results round to nearest, ties to even, and saturate.
    """
    op = array_operator(
        "avg_pool",
        "kernel stride padding dilation ceil_mode pad_mode min_count count_include_pad divisor "
        "dtype skipna nodata layout axis",
        (
            kernel,
            stride,
            padding,
            dilation,
            ceil_mode,
            pad_mode,
            min_count,
            count_include_pad,
            divisor,
            dtype,
            skipna,
            nodata,
            layout,
            axis,
        ),
    )
    return call_on(op, x, out)


@overload
def sum_pool(
    x: Array,
    kernel: Kernel,
    stride: PerAxis | None = ...,
    padding: Padding = ...,
    *,
    dtype: object = ...,
    **options: Unpack[WindowOptions],
) -> Array: ...
@overload
def sum_pool(
    x: Input[AnArray],
    kernel: Kernel,
    stride: PerAxis | None = ...,
    padding: Padding = ...,
    *,
    dtype: object = ...,
    **options: Unpack[WindowOptions],
) -> AnArray: ...
def sum_pool(
    x: Input[AnArray],
    kernel: Kernel,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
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
) -> Any:
    """`sum_pool(x, 2)`: the sum of each window, with the geometry of `max_pool`.

    The result has the type of NumPy's sum, or `dtype`. Integer results saturate.
    """
    op = array_operator(
        "sum_pool",
        "kernel stride padding dilation ceil_mode pad_mode min_count "
        "dtype skipna nodata layout axis",
        (
            kernel,
            stride,
            padding,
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


def lp_pool(
    x: Input[AnArray],
    p: float,
    kernel: Kernel,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    pad_mode: PadMode | None = None,
    min_count: int | None = None,
    layout: str | None = None,
    axis: Axes | None = None,
    out: Any = None,
) -> AnArray:
    """`lp_pool(x, 2, 3)`: `sum(abs(x) ** p) ** (1 / p)` over each window."""
    op = array_operator(
        "lp_pool",
        "p kernel stride padding dilation ceil_mode pad_mode min_count layout axis",
        (p, kernel, stride, padding, dilation, ceil_mode, pad_mode, min_count, layout, axis),
    )
    return call_on(op, x, out)


@overload
def adaptive_max_pool(
    x: Input[AnArray],
    size: OutputSize,
    *,
    return_indices: Literal[False] = ...,
    **options: Unpack[Options],
) -> AnArray: ...
@overload
def adaptive_max_pool(
    x: Input[AnArray],
    size: OutputSize,
    *,
    return_indices: Literal[True],
    **options: Unpack[Options],
) -> tuple[AnArray, AnArray]: ...
@overload
def adaptive_max_pool(
    x: Input[AnArray], size: OutputSize, *, return_indices: bool, **options: Unpack[Options]
) -> AnArray | tuple[AnArray, AnArray]: ...
def adaptive_max_pool(
    x: Input[AnArray],
    size: OutputSize,
    *,
    return_indices: bool = False,
    skipna: bool = False,
    nodata: float | None = None,
    layout: str | None = None,
    axis: Axes | None = None,
    out: Any = None,
) -> Any:
    """`adaptive_max_pool(x, (7, 7))`: maxima over windows chosen to give that size."""
    op = array_operator(
        "adaptive_max_pool", "size skipna nodata layout axis", (size, skipna, nodata, layout, axis)
    )
    return call_on(op, x, out, return_indices)


@overload
def adaptive_avg_pool(
    x: Array, size: OutputSize, *, dtype: object, **options: Unpack[Options]
) -> Array: ...
@overload
def adaptive_avg_pool(
    x: Input[AnArray], size: OutputSize, *, dtype: object = ..., **options: Unpack[Options]
) -> AnArray: ...
def adaptive_avg_pool(
    x: Input[AnArray],
    size: OutputSize,
    *,
    dtype: object = None,
    skipna: bool = False,
    nodata: float | None = None,
    layout: str | None = None,
    axis: Axes | None = None,
    out: Any = None,
) -> Any:
    """`adaptive_avg_pool(x, (7, 7))`: means over windows chosen to give that size."""
    op = array_operator(
        "adaptive_avg_pool",
        "size dtype skipna nodata layout axis",
        (size, dtype, skipna, nodata, layout, axis),
    )
    return call_on(op, x, out)


def global_max_pool(
    x: Input[AnArray],
    *,
    skipna: bool = False,
    nodata: float | None = None,
    layout: str | None = None,
    axis: Axes | None = None,
    out: Any = None,
) -> AnArray:
    """`global_max_pool(x)`: the maximum of each plane. Pooled axes stay, with length 1."""
    op = array_operator(
        "global_max_pool", "skipna nodata layout axis", (skipna, nodata, layout, axis)
    )
    return call_on(op, x, out)


@overload
def global_avg_pool(x: Array, *, dtype: object, **options: Unpack[Options]) -> Array: ...
@overload
def global_avg_pool(
    x: Input[AnArray], *, dtype: object = ..., **options: Unpack[Options]
) -> AnArray: ...
def global_avg_pool(
    x: Input[AnArray],
    *,
    dtype: object = None,
    skipna: bool = False,
    nodata: float | None = None,
    layout: str | None = None,
    axis: Axes | None = None,
    out: Any = None,
) -> Any:
    """`global_avg_pool(x)`: the mean of each plane. Pooled axes stay, with length 1."""
    op = array_operator(
        "global_avg_pool", "dtype skipna nodata layout axis", (dtype, skipna, nodata, layout, axis)
    )
    return call_on(op, x, out)


def max_unpool(
    values: Input[AnArray],
    indices: Any,
    size: PerAxis,
    *,
    layout: str | None = None,
    axis: Axes | None = None,
    out: Any = None,
) -> AnArray:
    """`max_unpool(values, indices, (8, 8))`: zeros of that size, with each value at its index.

    Where an index appears twice, the last value in scan order wins.
    """
    return array_operator("max_unpool", "size layout axis", (size, layout, axis))(
        values, indices, out=out
    )
