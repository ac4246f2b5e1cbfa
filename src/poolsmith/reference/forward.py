"""Pooling, one axis and one window at a time."""

from collections.abc import Iterator

import numpy as np

from poolsmith.core.dtypes import Array, is_float, working_float
from poolsmith.core.finish import along, fill_blanks, finish
from poolsmith.core.operations import Fractional, Totals
from poolsmith.core.pool import Pool, resized
from poolsmith.core.reductions import NUMPY, SUM, Max, Merge, Mode, Quantile, Reduction, Variance
from poolsmith.core.windows import Windows
from poolsmith.reference import gathered


def pool(description: Pool, x: Array) -> tuple[Array, ...]:
    reduction = description.reduction
    if not reduction.merges and not isinstance(reduction.plain, Mode | Quantile):
        raise reduction.refused_by("the reference")
    if not reduction.merges or isinstance(reduction.plain, Variance):
        return (gathered.pool(description, x),)
    if not reduction.selects:
        return (finish(description, *totals(description, x)),)
    if is_float(x.dtype):
        x = x.astype(working_float(x.dtype))
        if reduction.skips_nan and not reduction.missing:
            x = np.where(x != x, reduction.identity(x.dtype), x)
    selected, indices = _selected(description, x)
    counts = [_count(description, x)] if len(reduction.merges) > 1 else []
    values = finish(description, selected, *counts)
    if description.numbering is None:
        return (values,)
    fill_blanks(description, indices, 0)
    return values, indices.astype(description.numbering.dtype)


def totals(description: Pool, x: Array) -> tuple[Array, ...]:
    reduction, dtype = description.reduction, Totals(description).outputs[0].dtype
    if reduction.is_joint:
        return gathered.fields(description, gathered.taps_of(description, x))
    plain, cells = reduction.plain, x.astype(dtype) - description.rounding.input_zero
    absent = reduction.missing.among(x) if reduction.missing else reduction.skips_nan & (x != x)
    fields = []
    for terms, merge in zip(plain.lift(cells, NUMPY), plain.merges, strict=True):
        if not plain.linear and len(plain.merges) == 1:
            terms = terms.astype(working_float(x.dtype)).astype(dtype)
        terms = np.where(absent, merge.identity(dtype), terms).astype(dtype)
        fields.append(_merged(description, terms, merge))
    return (*fields, _count(description, x)) if reduction.missing else tuple(fields)


def _count(description: Pool, x: Array) -> Array:
    assert description.reduction.missing
    return _merged(description, (~description.reduction.missing.among(x)).astype(np.int64), SUM)


def _merged(description: Pool, terms: Array, merge: Merge) -> Array:
    for axis, windows in zip(description.axes, description.windows, strict=True):
        shape = resized(terms.shape, [axis], [windows.count])
        merged = np.full(shape, merge.identity(terms.dtype), terms.dtype)
        for _, output, cells in each_window(axis, windows):
            merged[output] = merge.ufunc.reduce(terms[cells], axis, keepdims=True)
        terms = merged
    return np.asarray(terms)


def fractional(operation: Fractional, x: Array) -> tuple[Array, ...]:
    values = np.empty(*operation.outputs[0])
    indices = np.empty(values.shape, np.int64)
    last = range(-len(operation.axes), 0)
    x, y, at = (np.moveaxis(array, operation.axes, last) for array in (x, values, indices))
    for number, plane in enumerate(np.ndindex(x.shape[: -len(last)])):
        places = np.arange(x[plane].size).reshape(x[plane].shape)
        for output in np.ndindex(y[plane].shape):
            box = tuple(
                slice(windows.starts[number, o], windows.starts[number, o] + windows.kernel)
                for windows, o in zip(operation.windows, output, strict=True)
            )
            cells = x[plane][box].ravel()
            (winner,) = _winner(cells, 0, Max())
            y[plane][output], at[plane][output] = cells[winner], places[box].ravel()[winner]
    return (values, indices)[: len(operation.outputs)]


def each_window(
    axis: int, windows: Windows
) -> Iterator[tuple[int, tuple[slice, ...], tuple[slice, ...]]]:
    """Each window that holds cells: its number, and subscripts for its output and its cells."""
    leading = (slice(None),) * axis
    for o in range(windows.count):
        if cells := windows.cells(o):
            read = slice(cells.start, cells.stop, cells.step)
            yield o, (*leading, slice(o, o + 1)), (*leading, read)


def _winner(cells: Array, axis: int, reduction: Reduction) -> Array:
    """The place of the last NaN, or else of the first best cell. Missing cells are passed over."""
    merge, missing = reduction.merges[0], reduction.missing
    present = ~missing.among(cells) if missing else np.True_
    identity = merge.identity(cells.dtype)
    best = merge.ufunc.reduce(cells, axis, keepdims=True, where=present, initial=identity)
    first = ((cells == best) & present).argmax(axis, keepdims=True)
    nan = (cells != cells) & present
    if not nan.any():
        return np.asarray(first)
    last_nan = cells.shape[axis] - 1 - np.flip(nan, axis).argmax(axis, keepdims=True)
    return np.asarray(np.where(nan.any(axis, keepdims=True), last_nan, first))


def _selected(description: Pool, x: Array) -> tuple[Array, Array]:
    numbering, reduction = description.numbering, description.reduction
    weights, offset = description.index_weights() if numbering else ((0,) * x.ndim, 0)
    indices = np.broadcast_to(np.int64(offset), x.shape)
    # Innermost first, so that a tie goes to the first in scan order.
    for axis, windows in reversed(list(zip(description.axes, description.windows, strict=True))):
        shape = resized(x.shape, [axis], [windows.count])
        best, at = np.zeros(shape, x.dtype), np.zeros(shape, np.int64)
        for o, output, cells in each_window(axis, windows):
            if numbering is None and not reduction.missing:
                best[output] = reduction.merges[0].ufunc.reduce(x[cells], axis, keepdims=True)
                continue
            winner = _winner(x[cells], axis, reduction)
            place = cells[axis].start + winner * cells[axis].step
            if numbering and numbering.scope == "window":
                place = (place - windows.taps(o).start) // cells[axis].step
            best[output] = np.take_along_axis(x[cells], winner, axis)
            at[output] = np.take_along_axis(indices[cells], winner, axis) + place * weights[axis]
        x, indices = best, at
    for axis in set(range(x.ndim)) - set(description.axes):
        indices += along(axis, x.ndim, np.arange(x.shape[axis])) * weights[axis]
    return x, indices
