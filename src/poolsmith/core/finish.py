"""The last step of a reduction: from a window's partial result to the stored result."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from poolsmith.core.dtypes import Array, DType, finite_range, is_float, working_float
from poolsmith.core.pool import Pool
from poolsmith.core.quant import Ties, by_inverse, by_reciprocal, tie_goes_up
from poolsmith.core.reductions import NUMPY, Missing


def along(axis: int, rank: int, values: Array) -> Array:
    """A vector shaped to broadcast along one axis."""
    return values.reshape([-1 if a == axis else 1 for a in range(rank)])


def divisors(pool: Pool, dtype: type = float) -> Array:
    """Each window's divisor, shaped to broadcast over the output; 1 where it would be 0."""
    if not pool.reduction.divides:
        return np.array(1).astype(dtype)
    if pool.divisor is not None:
        return np.array(pool.divisor).astype(dtype)
    rank = len(pool.shape)
    pairs = zip(pool.axes, pool.windows, strict=True)
    tables = [along(axis, rank, np.maximum(w.divisors(), 1).astype(dtype)) for axis, w in pairs]
    return np.asarray(math.prod(tables))


def blanks(pool: Pool) -> list[tuple[int, range, float]]:
    """The results that come from no cell: an axis, a run of outputs along it, and their value."""
    if pool.empty is None:
        return []
    pairs = list(zip(pool.axes, pool.windows, strict=True))
    runs = [(axis, run, pool.empty) for axis, windows in pairs for run in windows.empty()]
    if pool.empty_at_end is not None:
        runs += [(axis, windows.starting_at_end(), pool.empty_at_end) for axis, windows in pairs]
    return runs


def fill_blanks(pool: Pool, result: Array, instead: float | None = None) -> None:
    """Write the results of windows without cells, or `instead` in each one's place."""
    for axis, run, value in blanks(pool):
        result.swapaxes(0, axis)[run.start : run.stop] = value if instead is None else instead


def finish(pool: Pool, *fields: Array, divisor: Array | None = None) -> Array:
    """The pool's values, given each window's selected cell or its `Totals`.

    `divisor` stands in for the tables', less the missing cells.
    """
    reduction, dtype, missing = pool.reduction, pool.result_type, pool.reduction.missing
    if divisor is None or not reduction.divides or pool.divisor is not None:
        divisor = _divisors_left(pool, fields, object if _is_huge(pool) else int)
    with np.errstate(all="ignore"):
        if is_float(dtype):
            values = np.clip(_real_values(pool, fields, divisor), *pool.bounds)
        else:
            values = _integer_values(pool, fields, divisor)
        counted = len(fields) > len(reduction.plain.merges)
        count = None if missing is None else fields[-1] if counted else ~missing.among(fields[0])
        result = _marked(_converted(values, dtype), missing, count, reduction.is_average)
    fill_blanks(pool, result)
    return result


def stored(
    values: Array,
    dtype: DType,
    missing: Missing | None = None,
    count: Array | None = None,
    is_average: bool = False,
) -> Array:
    """Real values as results. Integers are rounded to even, and saturate."""
    if not is_float(dtype):
        whole = _nearest(values, "even", dtype) if values.dtype.kind == "f" else values
        values = np.clip(whole.astype(object), *finite_range(dtype))
    return _marked(_converted(values, dtype), missing, count, is_average)


def truncated(values: Array, dtype: DType) -> Array:
    """Real values as C stores them. Integers lose their fraction and wrap around; NaN gives 0."""
    if is_float(dtype):
        return _converted(values, dtype)
    reach = 2.0**30 if dtype.itemsize < 4 else math.nextafter(2**64, 0)
    whole = np.minimum(abs(np.nan_to_num(values.astype(float))), reach).astype(np.uint64)
    return np.asarray(np.where(values < 0, -whole, whole).astype(dtype))


def _converted(values: Array, dtype: DType) -> Array:
    return (values.astype(working_float(dtype)) if is_float(dtype) else values).astype(dtype)


def _marked(result: Array, missing: Missing | None, count: Array | None, is_average: bool) -> Array:
    """Windows with too few cells look missing, and no average of enough does."""
    if missing and count is not None:
        if is_average and missing.value is not None:
            result[result == missing.blank] = missing.beside(result.dtype)
        result[count < missing.fewest] = missing.blank
    return result


def _is_huge(pool: Pool) -> bool:
    """Whether a divisor may be beyond what int64 can double."""
    return max(abs(pool.divisor or 1), math.prod(w.longest for w in pool.windows)) >= 2**61


def _nearest(values: Array, ties: Ties, dtype: DType) -> Array:
    # Beyond 2**65 everything saturates, and NaN (a root of a negative total) gives 0.
    values = np.clip(np.nan_to_num(values), -(2.0**65), 2.0**65)
    floor = np.floor(values)
    rounded = floor + _rounds_up(ties, floor, 2 * (values - floor), 1)
    return np.asarray(np.frompyfunc(int, 1, 1)(rounded) if dtype.itemsize == 8 else rounded)


def _divisors_left(pool: Pool, fields: Sequence[Array], dtype: type = float) -> Array:
    """Each window's divisor, less its missing cells."""
    if not (pool.reduction.missing and pool.reduction.divides and pool.divisor is None):
        return divisors(pool, dtype)
    unpadded = tuple(replace(windows, counted=(0, windows.size)) for windows in pool.windows)
    padding = divisors(pool, dtype) - divisors(replace(pool, windows=unpadded), dtype)
    return np.asarray(np.maximum(padding + fields[-1].astype(dtype), 1))


def _real_values(pool: Pool, fields: Sequence[Array], divisor: Array) -> Array:
    reduction, rounding = pool.reduction.plain, pool.rounding
    values = [field.astype(float) for field in fields[: len(reduction.merges)]]
    if reduction.selects:  # a cell that was not lifted still has its zero point
        values = [values[0] - rounding.input_zero]
    elif not reduction.linear and len(values) == 1:
        # A total that the working type cannot hold overflows, as it does in the kernels.
        values = [total.astype(working_float(pool.dtype)).astype(float) for total in values]
    return np.asarray(reduction.finish(values, divisor.astype(float), rounding.ratio, NUMPY))


def _integer_values(pool: Pool, fields: Sequence[Array], divisor: Array) -> Array:
    rounding, reduced = pool.rounding, fields[0]
    if pool.reduction.selects and rounding.keeps_codes:
        return reduced if pool.limits is None else np.clip(reduced, *pool.bounds)
    small = reduced.dtype != object and pool.dtype.itemsize < 8
    if rounding.reciprocal:
        rounded = np.frompyfunc(by_reciprocal, 2, 1)(reduced, divisors(pool, int))
    elif rounding.inverse:
        mean = by_inverse(rounding.inverse, reduced, divisor)
        rounded = _nearest(mean, rounding.ties, pool.result_type)
    elif not pool.reduction.linear or rounding.ratio != 1 or is_float(pool.dtype):
        rounded = _nearest(_real_values(pool, fields, divisor), rounding.ties, pool.result_type)
    else:
        divisor = divisor if small else divisor.astype(object)
        total = np.where(divisor < 0, -reduced, reduced).astype(divisor.dtype)
        floor = total // abs(divisor)
        excess = 2 * (total % abs(divisor))
        rounded = floor + _rounds_up(rounding.ties, floor, excess, abs(divisor))
    rounded = rounded + rounding.output_zero
    if then := rounding.then:
        scaled = (np.asarray(rounded, float) - then.input_zero) * then.ratio
        rounded = _nearest(scaled, then.ties, pool.result_type) + then.output_zero
    low, high = pool.bounds
    if np.result_type(rounded) == np.int64:  # NumPy 2.0 refuses a bound beyond the array's type
        high = min(high, 2**63 - 1)
    return np.asarray(np.clip(rounded, low, high))


def _rounds_up(ties: Ties, floor: Array, twice_rest: Array, unit: Array | int) -> Array:
    if ties == "truncate":
        return np.asarray((floor < 0) & (twice_rest > 0))
    return np.asarray((twice_rest > unit) | ((twice_rest == unit) & tie_goes_up(ties, floor)))
