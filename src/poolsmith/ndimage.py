"""SciPy's window filters on poolsmith's kernels: `from poolsmith import ndimage`."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, cast

import numpy as np

from poolsmith.api.intake import announce_write
from poolsmith.api.named import array_operator
from poolsmith.api.operator import Operator, definition_of
from poolsmith.core import checks
from poolsmith.core.dtypes import Array, DType, element_type, is_float
from poolsmith.core.errors import PoolingError
from poolsmith.core.finish import truncated
from poolsmith.dialects.frameworks.ndimage import Filter

__all__ = [
    "correlate1d",
    "gaussian_filter",
    "gaussian_filter1d",
    "maximum_filter",
    "maximum_filter1d",
    "median_filter",
    "minimum_filter",
    "minimum_filter1d",
    "percentile_filter",
    "rank_filter",
    "uniform_filter",
    "uniform_filter1d",
]


class _Refusal(PoolingError, RuntimeError, TypeError):
    """SciPy raises any of these, and a program's handlers must still work."""


def maximum_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
) -> Array:
    """The largest cell of each window."""
    return _filter("maximum_filter", **locals())


def minimum_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
) -> Array:
    """The smallest cell of each window."""
    return _filter("minimum_filter", **locals())


def uniform_filter(
    input: Any,
    size: Any = 3,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
) -> Array:
    """The mean of each box. Integers are truncated after each axis."""
    return _filter("uniform_filter", **locals())


def median_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
) -> Array:
    """The median of each window; of an even number of cells, the upper middle one."""
    return _filter("median_filter", **locals())


def rank_filter(
    input: Any,
    rank: int,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
) -> Array:
    """The cell of this rank in each window. A negative one counts from the largest."""
    return _filter("rank_filter", **locals())


def percentile_filter(
    input: Any,
    percentile: float,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
) -> Array:
    """The cell that this percentage of each window lies below."""
    return _filter("percentile_filter", **locals())


def gaussian_filter(
    input: Any,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    truncate: float = 4.0,
    *,
    radius: Any = None,
    axes: int | Sequence[int] | None = None,
) -> Array:
    """A Gaussian blur, or a derivative of it. Integers are truncated after each axis."""
    return _filter("gaussian_filter", **locals())


def correlate1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
) -> Array:
    """A weighted sum along one axis."""
    return _filter("correlate1d", **locals())


def maximum_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
) -> Array:
    """`maximum_filter` along one axis."""
    return maximum_filter(input, _length(size), None, output, mode, cval, origin, axes=axis)


def minimum_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
) -> Array:
    """`minimum_filter` along one axis."""
    return minimum_filter(input, _length(size), None, output, mode, cval, origin, axes=axis)


def uniform_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
) -> Array:
    """`uniform_filter` along one axis."""
    return uniform_filter(input, _length(size), output, mode, cval, origin, axes=axis)


def gaussian_filter1d(
    input: Any,
    sigma: Any,
    axis: int = -1,
    order: Any = 0,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    truncate: float = 4.0,
    *,
    radius: Any = None,
) -> Array:
    """`gaussian_filter` along one axis."""
    return gaussian_filter(
        input, sigma, order, output, mode, cval, truncate, radius=radius, axes=axis
    )


def _length(size: int) -> int:
    try:
        return checks.integer("size", size)
    except PoolingError as error:
        raise _Refusal(str(error)) from None


def _filter(name: str, input: Any, output: Any, **attributes: Any) -> Array:
    if attributes.get("footprint") is not None and attributes["size"] is not None:
        warnings.warn("size is ignored, since a footprint is given", stacklevel=3)
    try:
        if np.ma.is_masked(input):
            raise PoolingError(
                f"{name} would take masked cells for values: use the array functions, such as "
                "poolsmith.median_pool, which leave them out"
            )
        x = np.asarray(input)
        is_complex = x.dtype.kind == "c" or np.iscomplexobj(attributes.get("weights", ()))
        dtype, out = _output(output, x, is_complex)
        result = (_complex if is_complex else _real)(name, x, dtype, out, attributes)
    except PoolingError as error:
        if isinstance(error, MemoryError):
            raise
        raise _Refusal(str(error)) from None
    if out is not None and result is not out:
        out[...] = result
    announce_write(output)
    return result.astype(dtype, copy=False) if out is None else out


def _output(output: Any, x: Array, is_complex: bool) -> tuple[DType, Array | None]:
    """The result's dtype, and the caller's array for it."""
    is_type = isinstance(output, type | np.dtype | str)
    out = None if is_type or output is None else np.asarray(output)
    dtype = np.dtype(x.dtype.type if output is None else output if out is None else out.dtype)
    if out is not None and (out.shape != x.shape or not out.flags.writeable):
        raise PoolingError(f"output must be a writable array of shape {x.shape}, not {out.shape}")
    if is_complex and dtype.kind != "c":
        if out is not None or isinstance(output, str):
            raise PoolingError(f"output has dtype {dtype}, but the result is complex")
        if output is not None:
            warnings.warn(f"output={dtype} is widened, since the result is complex", stacklevel=4)
        dtype = np.promote_types(dtype, np.complex64)
    return dtype, out


def _complex(name: str, x: Array, dtype: DType, _: object, attributes: dict[str, Any]) -> Array:
    """The sum of the filters of each part. SciPy correlates with the conjugate of the weights."""
    if name not in ("uniform_filter", "gaussian_filter", "correlate1d"):
        raise PoolingError(f"complex numbers have no order, so {name} takes none")
    cval, result = complex(attributes["cval"]), np.zeros(x.shape, dtype)
    if cval.imag and x.dtype.kind != "c":
        raise PoolingError(f"cval={cval} is complex, but the input is real")
    factors: list[tuple[complex, dict[str, Any]]] = [(1, {})]
    if np.iscomplexobj(weights := attributes.get("weights", ())):
        factors = [(1, {"weights": np.real(weights)}), (-1j, {"weights": np.imag(weights)})]
    parts = [(1, x.real, cval.real), (1j, x.imag, cval.imag)][: 1 + (x.dtype.kind == "c")]
    for (unit, cells, fill), (factor, changed) in itertools.product(parts, factors):
        part = _real(name, cells, result.real.dtype, None, attributes | changed | {"cval": fill})
        result += unit * factor * part
    return result


def _real(
    name: str, x: Array, dtype: DType, out: Array | None, attributes: dict[str, Any]
) -> Array:
    op = array_operator(name, " ".join(attributes), tuple(attributes.values()), "ndimage")
    stored = element_type(dtype)
    if not x.size or not x.ndim:
        return x.astype(stored)
    *earlier, last = _passes(op, x.ndim, element_type(x.dtype), stored)
    for step in earlier:
        x = step(x, None)
    return last(x, None if out is None or np.may_share_memory(x, out) else out)


@lru_cache(256)
def _passes(
    op: Operator, rank: int, given: DType, stored: DType
) -> list[Callable[[Array, Array | None], Array]]:
    steps = []
    for definition in cast(Filter, definition_of(op)).passes(rank, stored):
        # SciPy works in float64, which shows wherever the cells' own type is too narrow.
        holds = definition.holds_border(rank, given)
        narrow = not holds or (definition.is_linear and (given != stored or stored.kind == "b"))
        both_fit = is_float(stored) and stored.itemsize == 4 and np.can_cast(given, stored)
        working = np.dtype("float32" if both_fit else "float64") if narrow else given
        steps.append(partial(_step, Operator(definition), working, stored))
        given = stored
    return list(steps)


def _step(op: Operator, working: DType, stored: DType, x: Array, out: Array | None) -> Array:
    x = x.astype(working, copy=False)
    if out is not None and out.dtype == working == stored:
        return np.asarray(op(x, out=out))
    result: Array = op(x)
    return (
        truncated(result, stored)
        if is_float(working) and not is_float(stored)
        else result.astype(stored, copy=False)
    )
