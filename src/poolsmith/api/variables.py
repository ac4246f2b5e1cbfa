"""One of xarray's variables, pooled as its attributes and its encoding declare."""

import math
import sys
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from poolsmith.api import conventions, effects
from poolsmith.api.carriers import Runner, cannot_skip, cellwise
from poolsmith.api.conventions import MISSING, PACKING, RANGES, Declared
from poolsmith.api.effects import Effect
from poolsmith.api.marking import Marking, clear_of, filled
from poolsmith.core.dtypes import Array, DType, finite_range, held_by, is_float
from poolsmith.core.errors import PoolingError
from poolsmith.core.windows import Sliding
from poolsmith.dialects.registry import define

_NOT_A_TIME = -(2**63)
_OF_VALUES = (*MISSING, *PACKING, "dtype", "_Unsigned", "fill_value")
_OF_SHAPE = ("chunks", "chunksizes", "preferred_chunks", "original_shape", "shards", "source")


def pooled(
    run: Runner, definition: Any, name: Hashable, variable: Any, others: list[Any], among: bool
) -> list[Any]:
    """`among` says that it is one of a Dataset's, which the user did not single out."""
    try:
        return _pooled(run, definition, conventions.with_flags(variable), others, among)
    except PoolingError as error:
        if not among:
            raise
        raise PoolingError(f"the variable {name!r}: {error}") from error


def _pooled(
    run: Runner, definition: Any, variable: Any, others: list[Any], among: bool
) -> list[Any]:
    label = partial(sys.modules["xarray"].Variable, variable.dims)
    if variable.dtype.kind in "mM":
        stamps = label(variable.data.astype(np.int64), {"_FillValue": _NOT_A_TIME})
        values, *indices = _pooled(run, definition, stamps, others, among)
        if values.dtype != np.int64 or values.attrs["_FillValue"] != _NOT_A_TIME:
            raise PoolingError(f"{definition.name} gives no times of dtype {variable.dtype}")
        return [label(values.data.astype(variable.dtype), variable.attrs), *indices]
    if conventions.holds_classes(variable.attrs) or (among and variable.dtype == bool):
        definition = for_classes(definition, variable.shape)
    # Missing cells make xarray decode classes as floats.
    were_whole = np.dtype(variable.encoding.get("dtype", float)).kind in "iu"
    were_whole = conventions.holds_classes(variable.attrs) or (
        were_whole and not set(PACKING) & set(variable.encoding)
    )
    if definition.name == "mode_pool" and is_float(variable.dtype) and were_whole:
        return [_mode_of_floats(run, definition, variable)]
    effect = effects.effect_of(
        definition, effects.outline(definition, variable.shape, variable.dtype)
    )
    if not effect.keeps_packing(*conventions.packing_of(variable.attrs)):
        variable = decoded(variable)
    cells, declared = _declared(variable)
    attributes = conventions.after(effect, variable.attrs)
    (values, *indices), nodata = _without(run, definition, effect, cells, declared, others)
    if cells.dtype != variable.dtype and values.dtype == cells.dtype:
        values = values.astype(variable.dtype)  # it is still marked _Unsigned
        nodata = None if nodata is None else int(np.array(nodata, cells.dtype).astype(values.dtype))
    elif cells.dtype != variable.dtype:
        attributes = {k: v for k, v in attributes.items() if k not in ("_Unsigned", *RANGES)}
    encoding = _encoding(variable, effect, values.dtype)
    is_declared = set(MISSING) & set(attributes)
    if nodata is None:
        attributes = {key: value for key, value in attributes.items() if key not in MISSING}
    elif is_declared or (declared.has_range and not math.isnan(nodata)):
        attributes |= dict.fromkeys(is_declared or MISSING[:1], values.dtype.type(nodata))
        encoding = {key: value for key, value in encoding.items() if key not in MISSING}
    return [label(values, attributes, encoding), *map(label, indices)]


def decoded(variable: Any) -> Any:
    """Unpacked, with NaN for its missing values."""
    if not {*MISSING, *PACKING} & set(variable.attrs):
        return variable
    xr = sys.modules["xarray"]
    options = dict.fromkeys(("decode_times", "decode_timedelta", "decode_coords"), False)
    return xr.decode_cf(xr.Dataset({"": variable.to_base_variable()}), **options)[""].variable


def _declared(variable: Any) -> tuple[Any, Declared]:
    """Its cells, and which of them are missing."""
    attributes, encoding, cells = variable.attrs, variable.encoding, variable.data
    dtype = conventions.cell_type(variable.dtype, attributes)
    try:
        declared = Declared.of(attributes, dtype)
        if set(PACKING) & set(encoding) or "_Unsigned" in encoding:  # the range is still as stored
            stored = conventions.cell_type(np.dtype(encoding.get("dtype", dtype)), encoding)
            _, low, high = Declared.of({**encoding, **attributes}, stored)
            if not is_float(stored):  # half a step allows for the rounding of unpacking
                low, high = np.ceil(low) - 0.5, np.floor(high) + 0.5
            scale, offset = conventions.packing_of(encoding)
            declared = Declared(declared.values, *sorted(n * scale + offset for n in (low, high)))
    except (ValueError, TypeError) as error:
        raise PoolingError(f"its missing value or valid range is no number: {error}") from error
    says_so = any(encoding.get(key) is not None for key in MISSING) or declared != Declared()
    if says_so and is_float(dtype) and not any(map(math.isnan, declared.values)):
        declared = declared._replace(values=(*declared.values, math.nan))
    return cells if dtype == variable.dtype else cells.astype(dtype), declared


def _without(
    run: Runner, definition: Any, effect: Effect, cells: Any, declared: Declared, others: list[Any]
) -> tuple[tuple[Any, ...], float | None]:
    """The results, and the value of those that are missing."""
    dtype = cells.dtype
    if declared == Declared():
        return run(definition, cells, *others), None
    nodata = declared.nodata(dtype)
    assert nodata is not None
    if not run.can_skip(definition):
        if not effects.refuses_gaps(definition):  # any other treats NaN as it always does
            declared = declared._replace(values=tuple(v for v in declared.values if v == v))
        if declared != Declared():
            cells = cellwise(partial(_whole, definition, declared), cells, dtype)
        values, *indices = run(definition, cells, *others)
        spare = effects.spare_value(effect, dtype, values.dtype, nodata)
        if spare is not None and effects.blends(definition):
            values = cellwise(partial(clear_of, spare), values, values.dtype)
        return (values, *indices), spare
    if definition.nodata is not None:
        nodata = held_by(dtype, "nodata", definition.nodata)
        declared = declared._replace(values=(nodata, *(v for v in declared.values if v != nodata)))
    if effects.may_give_any_value(definition) and not math.isnan(nodata):
        operation = effects.outline(definition, cells.shape, dtype)
        marking, blank = Marking.of(operation), effects.blank_of(operation)
        marked = cellwise(partial(_marked, marking, declared), cells, marking.working)
        (values,) = run(marking.applied_to(definition), marked)
        blank = _NOT_A_TIME if nodata == _NOT_A_TIME and marking.result == np.int64 else blank
        return (cellwise(partial(_unmarked, marking, blank), values, marking.result),), blank
    if not declared.is_one_value:
        cells = cellwise(partial(_as_one_value, declared, nodata), cells, dtype)
    value = None if math.isnan(nodata) else nodata
    skipping = replace(definition, nodata=value, skipna=is_float(dtype))
    return run(skipping, cells, *others), nodata


def _whole(definition: Any, declared: Declared, cells: Array) -> Array:
    if declared.among(cells).any():
        raise cannot_skip(definition, "x")
    return cells


def _as_one_value(declared: Declared, nodata: float, cells: Array) -> Array:
    return np.where(declared.among(cells), cells.dtype.type(nodata), cells)


def _marked(marking: Marking, declared: Declared, cells: Array) -> Array:
    return marking.marked(cells, declared.among(cells))


def _unmarked(marking: Marking, blank: float, values: Array) -> Array:
    return filled(*marking.unmarked(values), blank)


def _encoding(variable: Any, effect: Effect, dtype: DType) -> dict[Any, Any]:
    """How the results would be stored, where they still fit in what stored the cells."""
    old = variable.encoding
    kept = {key: value for key, value in old.items() if key not in _OF_SHAPE}
    fills = [n for key in MISSING for n in conventions.numbers(old.get(key)) if n == n]
    stored = np.dtype(old.get("dtype", dtype))
    # A mean could round to a fill value that has cells on both sides of it.
    is_clear = effect in (Effect.MOVES, Effect.PICKS) or set(fills) <= set(finite_range(stored))
    if effect.keeps_range and dtype == variable.dtype and is_clear:
        return kept
    kept = {key: value for key, value in kept.items() if key not in _OF_VALUES}
    declares = is_float(dtype) and any(old.get(key) is not None for key in MISSING)
    return kept | ({"_FillValue": dtype.type("nan")} if declares else {})


def for_classes(definition: Any, shape: tuple[int, ...]) -> Any:
    """A mean or a median of classes would be a class that no cell has, so they get their mode."""
    blends = effects.averages(definition) or definition.name in ("median_pool", "quantile_pool")
    if not blends or getattr(definition, "dtype", None):
        return definition
    windows = effects.outline(definition, shape, "float32").windows
    if not all(isinstance(w, Sliding) for w in windows):
        raise PoolingError(
            f"it holds classes, which have no mean, and {definition.name} has windows that "
            "mode_pool has not: give a size that divides its own, or a dtype to average them"
        )
    shared = "kernel stride padding dilation ceil_mode pad_mode min_count skipna nodata axis"
    attributes = {k: v for k, v in definition.attributes.items() if k in shared.split()}
    axes = definition.axes(shape)
    attributes.setdefault("kernel", [windows[sorted(axes).index(a)].kernel for a in axes])
    return define("array", "mode_pool", (), attributes)


def _mode_of_floats(run: Runner, definition: Any, variable: Any) -> Any:
    cells, declared = _declared(variable)
    marking = Marking(np.dtype("int64"), cells.dtype)
    declared = declared._replace(values=(*declared.values, math.nan))
    marked = cellwise(partial(_marked_classes, marking, declared), cells, marking.working)
    (modes,) = run(marking.applied_to(definition), marked)
    values = cellwise(partial(_unmarked, marking, declared.values[0]), modes, cells.dtype)
    encoding = _encoding(variable, Effect.MOVES, cells.dtype)
    return sys.modules["xarray"].Variable(variable.dims, values, variable.attrs, encoding)


def _marked_classes(marking: Marking, declared: Declared, cells: Array) -> Array:
    gaps = declared.among(cells)
    return marking.marked(np.where(gaps, 0, cells), gaps)
