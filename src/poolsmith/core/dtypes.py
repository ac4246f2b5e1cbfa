"""The element types that can be pooled."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from poolsmith.core.errors import PoolingError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOATS: tuple[DType, ...] = (*map(np.dtype, ("float32", "float64", "float16")), BFLOAT16)
INTEGERS: tuple[DType, ...] = tuple(
    np.dtype(f"{sign}int{bits}") for bits in (8, 16, 32, 64) for sign in ("", "u")
)
SUPPORTED: tuple[DType, ...] = (*FLOATS, *INTEGERS, np.dtype(bool))


def element_type(dtype: Any) -> DType:
    """The supported type that `dtype` names, in this machine's byte order."""
    try:
        named: DType = np.dtype(dtype)
        return SUPPORTED[SUPPORTED.index(named if named.isnative else named.newbyteorder())]
    except (TypeError, ValueError):
        names = ", ".join(supported.name for supported in SUPPORTED)
        raise PoolingError(f"dtype {dtype} is not supported: use one of {names}") from None


def is_float(dtype: DType) -> bool:
    return dtype in FLOATS


def finite_range(dtype: DType) -> tuple[float, float]:
    """The lowest and highest finite values; Python integers for an integer type."""
    if is_float(dtype):
        highest = float(ml_dtypes.finfo(dtype).max)
        return -highest, highest
    if dtype.kind == "b":
        return 0, 1
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def working_float(dtype: DType) -> DType:
    """The type in which fractions of `dtype` are computed."""
    return np.dtype("float32" if is_float(dtype) and dtype.itemsize <= 4 else "float64")
