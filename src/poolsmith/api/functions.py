"""The array functions. Each is the `array` dialect's operator of the same name."""

import marshal
from typing import Any, Literal, Unpack, overload

from poolsmith.api import intake
from poolsmith.api.hints import (
    AnArray,
    AverageOptions,
    Axes,
    Input,
    Options,
    OutputSize,
    Padding,
    PerAxis,
    WindowOptions,
)
from poolsmith.api.operator import Operator, call_on
from poolsmith.core.cache import BoundedCache
from poolsmith.core.dtypes import Array
from poolsmith.dialects.registry import define, operators

operators("array")  # loaded with the package, so that a first call need not wait for it

_operators: BoundedCache[tuple[str, bytes | str], Operator] = BoundedCache(1024)


def _operator(name: str, names: str, values: tuple[Any, ...]) -> Operator:
    """`names` are those of the attributes, with spaces between. A dict would be slower.

    A tiny pool spends much of its time here. `marshal` is the quickest key that takes lists, and
    tells 2 from 2.0 and 1 from True inside them.
    """
    try:
        return _operators[name, marshal.dumps(values, 2)]
    except (KeyError, ValueError):
        pass
    # It takes no dtype, and would take NumPy's numbers for mere bytes.
    key = name, marshal.dumps(values, 2) if _is_literal(values) else _in_full(values)
    if (op := _operators.get(key)) is None:
        attributes = dict(zip(names.split(), map(intake.type_name, values), strict=True))
        op = _operators.add(key, Operator(define("array", name, (), attributes)))
    return op


def _in_full(values: tuple[Any, ...]) -> str:
    """An array's own `repr` rounds its numbers."""
    return repr([value.tolist() if hasattr(type(value), "tolist") else value for value in values])


def _is_literal(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_literal, value))
    return value is None or type(value) in (int, bool, float, str)


@overload
def max_pool(
    x: Input[AnArray],
    kernel: PerAxis,
    stride: PerAxis | None = ...,
    padding: Padding = ...,
    *,
    return_indices: Literal[False] = ...,
    **options: Unpack[WindowOptions],
) -> AnArray: ...
@overload
def max_pool(
    x: Input[AnArray],
    kernel: PerAxis,
    stride: PerAxis | None = ...,
    padding: Padding = ...,
    *,
    return_indices: Literal[True],
    **options: Unpack[WindowOptions],
) -> tuple[AnArray, AnArray]: ...
@overload
def max_pool(
    x: Input[AnArray],
    kernel: PerAxis,
    stride: PerAxis | None = ...,
    padding: Padding = ...,
    *,
    return_indices: bool,
    **options: Unpack[WindowOptions],
) -> AnArray | tuple[AnArray, AnArray]: ...
def max_pool(
    x: Input[AnArray],
    kernel: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    skipna: bool = False,
    nodata: float | None = None,
    layout: str | None = None,
    axis: Axes | None = None,
    out: Any = None,
) -> Any:
    """`max_pool(x, 3, 2, 1)`: the maximum of each window. NaN propagates; padding never wins.

    `stride` defaults to `kernel`. `padding` is an int, "same", "valid", or one entry per axis,
    each an int or a (before, after) pair. `axis` lists the pooled axes; or `layout` names them
    all, as in "NHWC" or "TCZYX". `skipna` leaves out NaN, and `nodata` the cells of that value.
    With `return_indices` the result is (values, int64 indices within one plane).
    """
    op = _operator(
        "max_pool",
        "kernel stride padding dilation ceil_mode skipna nodata layout axis",
        (kernel, stride, padding, dilation, ceil_mode, skipna, nodata, layout, axis),
    )
    return call_on(op, x, out, return_indices)


@overload
def min_pool(
    x: Input[AnArray],
    kernel: PerAxis,
    stride: PerAxis | None = ...,
    padding: Padding = ...,
    *,
    return_indices: Literal[False] = ...,
    **options: Unpack[WindowOptions],
) -> AnArray: ...
@overload
def min_pool(
    x: Input[AnArray],
    kernel: PerAxis,
    stride: PerAxis | None = ...,
    padding: Padding = ...,
    *,
    return_indices: Literal[True],
    **options: Unpack[WindowOptions],
) -> tuple[AnArray, AnArray]: ...
@overload
def min_pool(
    x: Input[AnArray],
    kernel: PerAxis,
    stride: PerAxis | None = ...,
    padding: Padding = ...,
    *,
    return_indices: bool,
    **options: Unpack[WindowOptions],
) -> AnArray | tuple[AnArray, AnArray]: ...
def min_pool(
    x: Input[AnArray],
    kernel: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    skipna: bool = False,
    nodata: float | None = None,
    layout: str | None = None,
    axis: Axes | None = None,
    out: Any = None,
) -> Any:
    """`min_pool(x, 3, 1, 1)`: the minimum of each window, by the rules of `max_pool`."""
    op = _operator(
        "min_pool",
        "kernel stride padding dilation ceil_mode skipna nodata layout axis",
        (kernel, stride, padding, dilation, ceil_mode, skipna, nodata, layout, axis),
    )
    return call_on(op, x, out, return_indices)


@overload
def avg_pool(
    x: Array,
    kernel: PerAxis,
    stride: PerAxis | None = ...,
    padding: Padding = ...,
    *,
    dtype: object,
    **options: Unpack[AverageOptions],
) -> Array: ...
@overload
def avg_pool(
    x: Input[AnArray],
    kernel: PerAxis,
    stride: PerAxis | None = ...,
    padding: Padding = ...,
    *,
    dtype: object = ...,
    **options: Unpack[AverageOptions],
) -> AnArray: ...
def avg_pool(
    x: Input[AnArray],
    kernel: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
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
    op = _operator(
        "avg_pool",
        "kernel stride padding dilation ceil_mode count_include_pad divisor "
        "dtype skipna nodata layout axis",
        (
            kernel,
            stride,
            padding,
            dilation,
            ceil_mode,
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
    kernel: PerAxis,
    stride: PerAxis | None = ...,
    padding: Padding = ...,
    *,
    dtype: object = ...,
    **options: Unpack[WindowOptions],
) -> Array: ...
@overload
def sum_pool(
    x: Input[AnArray],
    kernel: PerAxis,
    stride: PerAxis | None = ...,
    padding: Padding = ...,
    *,
    dtype: object = ...,
    **options: Unpack[WindowOptions],
) -> AnArray: ...
def sum_pool(
    x: Input[AnArray],
    kernel: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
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
    op = _operator(
        "sum_pool",
        "kernel stride padding dilation ceil_mode dtype skipna nodata layout axis",
        (kernel, stride, padding, dilation, ceil_mode, dtype, skipna, nodata, layout, axis),
    )
    return call_on(op, x, out)


def mode_pool(
    x: Input[AnArray],
    kernel: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    ceil_mode: bool = False,
    layout: str | None = None,
    axis: Axes | None = None,
    out: Any = None,
) -> AnArray:
    """`mode_pool(labels, 2)`: the most frequent integer of each window; the smallest wins a tie.

    Padding never counts. A window may have up to 4096 cells.
    """
    op = _operator(
        "mode_pool",
        "kernel stride padding ceil_mode layout axis",
        (kernel, stride, padding, ceil_mode, layout, axis),
    )
    return call_on(op, x, out)


def lp_pool(
    x: Input[AnArray],
    p: float,
    kernel: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
    axis: Axes | None = None,
    out: Any = None,
) -> AnArray:
    """`lp_pool(x, 2, 3)`: `sum(abs(x) ** p) ** (1 / p)` over each window."""
    op = _operator(
        "lp_pool",
        "p kernel stride padding dilation ceil_mode layout axis",
        (p, kernel, stride, padding, dilation, ceil_mode, layout, axis),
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
    op = _operator(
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
    op = _operator(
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
    op = _operator("global_max_pool", "skipna nodata layout axis", (skipna, nodata, layout, axis))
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
    op = _operator(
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
    return _operator("max_unpool", "size layout axis", (size, layout, axis))(
        values, indices, out=out
    )
