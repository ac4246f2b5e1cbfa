"""NumPy's masked arrays and netCDF4's variables. Both give masked arrays."""

from typing import Any

import numpy as np

from poolsmith.api import effects, intake
from poolsmith.api.carriers import Runner, cannot_skip
from poolsmith.api.marking import Marking
from poolsmith.core.dtypes import Array, held_by


def pooled(run: Runner, definition: Any, x: Any, *others: Any) -> list[Any]:
    x = _as_masked(x)
    for other in others:
        if np.ma.is_masked(other):
            raise cannot_skip(definition, "indices")
    others = tuple(np.ma.getdata(o) if np.ma.isMaskedArray(o) else o for o in others)
    cells = intake.as_array(x.data, "x")
    (values, *indices), gaps = without(run, definition, cells, np.ma.getmaskarray(x), *others)
    same = values.dtype == x.dtype and not effects.may_give_any_value(definition)
    # An unset fill value is a default that a narrow type cannot hold.
    fill = x._fill_value if same and np.can_cast(x.fill_value.dtype, x.dtype) else None
    values = np.ma.MaskedArray(values, gaps, fill_value=fill)
    return [values, *(np.ma.MaskedArray(array, gaps.copy()) for array in indices)]


def without(
    run: Runner, definition: Any, cells: Array, gaps: Array, *others: Any
) -> tuple[tuple[Array, ...], Array]:
    """The results with those cells left out, and which results are missing."""
    counts = getattr(definition, "min_count", None) is not None
    if not run.can_skip(definition):
        if gaps.any():
            raise cannot_skip(definition, "x")
    elif definition.nodata is not None:
        gaps, counts = gaps | (cells == held_by(cells.dtype, "nodata", definition.nodata)), True
    if not run.can_skip(definition) or not (counts or definition.skipna or gaps.any()):
        results = run(definition, cells, *others)
        return results, np.zeros(results[0].shape, bool)
    marking = Marking.of(effects.outline(definition, cells.shape, cells.dtype))
    marked, *indices = run(marking.applied_to(definition), marking.marked(cells, gaps), *others)
    values, missing = marking.unmarked(marked)
    return (values, *indices), missing


def _as_masked(x: Any) -> Any:
    return x if np.ma.isMaskedArray(x) else np.ma.asarray(x[...])
