"""Cells that a mask hides, as cells of a value that `nodata` leaves out.

Every value of a narrow type may be in use, so the cells are pooled in a wider one.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from poolsmith.api import effects
from poolsmith.core.dtypes import Array, DType, finite_range, is_float
from poolsmith.core.errors import PoolingError
from poolsmith.core.reductions import Missing


def wider(dtype: DType) -> DType:
    """A type with a value to spare for each cell of this one, where there is such a type."""
    if is_float(dtype):
        return np.dtype("float32") if dtype.itemsize < 4 else dtype
    return np.dtype(f"i{2 * dtype.itemsize}") if dtype.itemsize < 8 else dtype


def narrowed(values: Array, dtype: DType) -> Array:
    """As the kernels store a result: integers round to even and saturate, and NaN is 0."""
    if values.dtype == dtype or is_float(dtype):
        with np.errstate(over="ignore"):
            return values.astype(dtype, copy=False)
    low, high = finite_range(dtype)
    if is_float(values.dtype):
        values = np.nan_to_num(np.rint(values, dtype=np.float64))
        high = high if float(high) == high else np.nextafter(float(high), 0)
    return np.asarray(np.clip(values, low, high).astype(dtype))


def clear_of(blank: float, values: Array) -> Array:
    """A value that equals `blank` steps to the next one, as the kernels' averages do."""
    cell, step = values.dtype.type, Missing(False, blank).beside(values.dtype)
    return np.where(values == cell(blank), cell(step), values)


def filled(values: Array, gaps: Array, blank: float) -> Array:
    """`blank` in the gaps, and nowhere else."""
    return np.where(gaps, values.dtype.type(blank), clear_of(blank, values))


@dataclass(frozen=True)
class Marking:
    working: DType
    """The type of the marked cells, and of their results."""
    result: DType

    @classmethod
    def of(cls, operation: Any) -> "Marking":
        dtype, result = operation.dtype, operation.result_type
        both = dtype if dtype == result else np.promote_types(dtype, result)
        return cls(wider(both), result)

    @property
    def mark(self) -> float:
        """Just inside the type's range, since data often holds its very ends."""
        low, high = finite_range(self.working)
        if is_float(self.working):
            return float(np.nextafter(self.working.type(low), self.working.type(0)))
        return low + 1 if low else high - 1

    def applied_to(self, definition: Any) -> Any:
        if ddof := getattr(definition, "ddof", 0):  # or a window with too few would give NaN
            definition = replace(definition, min_count=max(definition.min_count or 1, ddof + 1))
        return effects.with_those(definition, nodata=self.mark, dtype=self.working.name)

    def marked(self, cells: Array, gaps: Array) -> Array:
        marked = cells.astype(self.working)
        if marked.itemsize == cells.itemsize and ((marked == self.mark) & ~gaps).any():
            raise PoolingError(
                f"a cell holds {self.mark}, which stands for the masked ones: "
                "fill those with a value of your own, and give it as nodata"
            )
        np.copyto(marked, self.mark, where=gaps)
        return marked

    def unmarked(self, values: Array) -> tuple[Array, Array]:
        """The results in their own type, and which of them are missing. Those hold 0, or NaN."""
        gaps = values == self.mark
        blank = np.nan if is_float(self.result) else 0
        return narrowed(np.where(gaps, blank, values), self.result), gaps
