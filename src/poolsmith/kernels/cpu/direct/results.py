"""The last step of a combiner: from a window's value to what its output stores."""

import math

from poolsmith.core.dtypes import DType, finite_range
from poolsmith.core.reductions import Missing
from poolsmith.kernels.codegen import numerics
from poolsmith.kernels.codegen.arithmetic import avoided
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.missing import avoiding
from poolsmith.kernels.codegen.vector import (
    F32,
    F64,
    I32,
    U64,
    Predicate,
    Value,
    clamp,
    select,
    smaller,
)


def as_result(value: Value, dtype: DType, may_be_nan: bool = True) -> Value:
    """An integer result is rounded to even and saturates, and NaN gives 0."""
    kind, own = Element(dtype).kind, value.kind
    if kind.family == "f":
        return value.cast(kind)
    low, high = finite_range(dtype)
    if own.family != "f":
        least, most = (
            (-(1 << own.bits - 1), (1 << own.bits - 1) - 1)
            if own.family == "i"
            else (0, (1 << own.bits) - 1)
        )
        bounded: Value = (
            value
            if low <= least and most <= high
            else clamp(value, max(low, least), min(high, most))
        )
        return bounded.cast(kind)
    value = select(value.is_nan(), 0, value) if may_be_nan else value
    wide = value.cast(F64) if own == F32 and kind.bits > 16 else value
    return numerics.saturated(wide, "even", kind, low, high).cast(kind)


def truncated(value: Value, dtype: DType) -> Value:
    """As in `core.finish`."""
    kind = Element(dtype).kind
    if kind.family == "f":
        return value.cast(kind)
    value = select(value.is_nan(), 0, value)
    if kind.bits < 32:
        short: Value = clamp(value, -(2**30), 2**30).cast(I32)
        return short.cast(kind)
    whole = smaller(abs(value), math.nextafter(2**64, 0)).cast(U64)
    signed: Value = select(value < 0, -whole, whole)
    return signed.cast(kind)


def marked(
    result: Value, dtype: DType, missing: Missing | None, too_few: Predicate, is_average: bool
) -> Value:
    """Windows with too few cells look missing, and no average of enough does."""
    if missing is None:
        return result
    result = avoiding(avoided(missing, dtype), result) if is_average else result
    chosen: Value = select(too_few, missing.blank, result)
    return chosen
