"""Reductions that look at a whole window at once, whose taps lie along one new last axis."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from poolsmith.core.dtypes import Array, is_float, working_float
from poolsmith.core.finish import along, fill_blanks, finish, stored
from poolsmith.core.operations import Totals
from poolsmith.core.pool import Pool
from poolsmith.core.reductions import NUMPY, Mode, Quantile, Variance


class Taps(NamedTuple):
    cells: Array
    present: Array
    divisor: Array
    """The taps that count in it, less the missing cells."""


def taps_of(pool: Pool, x: Array, mask: Array | None = None) -> Taps:
    rank, pooled = x.ndim, len(pool.axes)
    places = [along(axis, rank + pooled, np.arange(n)) for axis, n in enumerate(x.shape)]
    inside = counted = np.ones([*pool.output_shape, *(w.longest for w in pool.windows)], bool)
    for index, (axis, w) in enumerate(zip(pool.axes, pool.windows, strict=True)):
        runs = np.array([(t.start, len(t), t.step) for t in map(w.taps, range(w.count))])
        start, length, step = (along(axis, rank + pooled, column) for column in runs.T)
        tap = along(rank + index, rank + pooled, np.arange(w.longest))
        at = start + tap * step
        inside = inside & (tap < length) & (at >= 0) & (at < w.size)
        counted = counted & (tap < length) & (at >= w.counted[0]) & (at < w.counted[1])
        places[axis] = np.clip(at, 0, w.size - 1)
    kept = np.ones(inside.shape[rank:], bool) if mask is None else mask
    cells = np.broadcast_to(x[tuple(places)], inside.shape)[..., kept]
    inside, missing = inside[..., kept], pool.reduction.missing
    absent = missing.among(cells) & inside if missing else np.False_
    return Taps(cells, inside & ~absent, (counted[..., kept] & ~absent).sum(-1))


def pool(description: Pool, x: Array, mask: Array | None = None) -> Array:
    reduction, plain = description.reduction, description.reduction.plain
    if not x.size:
        result = np.zeros(*description.outputs[0])
        fill_blanks(description, result)
        return result
    taps = taps_of(description, x.astype(working_float(x.dtype)) if is_float(x.dtype) else x, mask)
    count = taps.present.sum(-1)
    if isinstance(plain, Mode):
        values = _modes(taps)
    elif isinstance(plain, Quantile):
        values = _quantiles(plain, taps, count, is_float(description.result_type))
    elif isinstance(plain, Variance):
        values = _spreads(plain, taps, count)
    else:
        return finish(description, *fields(description, taps), divisor=np.maximum(taps.divisor, 1))
    result = stored(values, description.result_type, reduction.missing, count, reduction.is_average)
    fill_blanks(description, result)
    return result


def fields(description: Pool, taps: Taps) -> tuple[Array, ...]:
    """Each window's partial result, merged a tap at a time."""
    reduction, plain, cells = description.reduction, description.reduction.plain, taps.cells
    if not plain.selects:
        cells = cells.astype(Totals(description).outputs[0].dtype)
    blanks = [np.array(merge.identity(cells.dtype)).astype(cells.dtype) for merge in plain.merges]
    merged = tuple(np.broadcast_to(blank, cells.shape[:-1]) for blank in blanks)
    for tap in range(cells.shape[-1]):
        pairs = zip(plain.lift(cells[..., tap], NUMPY), blanks, strict=True)
        merged = plain.merge(merged, [np.where(taps.present[..., tap], *p) for p in pairs], NUMPY)
    return (*merged, taps.present.sum(-1)) if reduction.missing else merged


def _rising(taps: Taps) -> Array:
    """The present cells in order, and then the others."""
    order = np.lexsort((taps.cells, ~taps.present))
    return np.take_along_axis(taps.cells, order, -1)


def _modes(taps: Taps) -> Array:
    rising, places = _rising(taps), np.arange(taps.cells.shape[-1])
    changes = np.insert(rising[..., 1:] != rising[..., :-1], 0, True, -1)
    repeats = places - np.maximum.accumulate(places * changes, -1)
    repeats[places >= taps.present.sum(-1, keepdims=True)] = -1
    return np.take_along_axis(rising, repeats.argmax(-1, keepdims=True), -1)[..., 0]


def _quantiles(quantile: Quantile, taps: Taps, count: Array, as_floats: bool) -> Array:
    rank, share = np.vectorize(quantile.place, otypes=(int, float))(np.maximum(count, 1))
    rising = _rising(taps)
    low, high = (
        np.take_along_axis(rising, r[..., None], -1)[..., 0] for r in (rank, rank + (share > 0))
    )
    a, b = low.astype(float), high.astype(float)
    near = np.where(share < 0.5, a + (b - a) * share, b - (b - a) * (1 - share))
    values = np.where(a == b, a, np.where(np.isfinite(b - a), near, a * (1 - share) + b * share))
    if is_float(low.dtype):
        return np.where(((taps.cells != taps.cells) & taps.present).any(-1), np.nan, values)
    if as_floats or max(abs(a).max(), abs(b).max()) < 2**51:
        return values
    exact = np.frompyfunc(lambda a, b, t: round(a + (b - a) * Fraction(t)), 3, 1)
    return np.asarray(exact(low.astype(object), high.astype(object), share))


def _spreads(variance: Variance, taps: Taps, count: Array) -> Array:
    cells = taps.cells.astype(float)
    cells -= np.take_along_axis(cells, taps.present.argmax(-1, keepdims=True), -1)
    mean = cells.sum(-1, where=taps.present) / count
    squares = ((cells - mean[..., None]) ** 2).sum(-1, where=taps.present)
    spread = np.where(count > variance.ddof, squares / (count - variance.ddof), np.nan)
    return np.asarray(spread**0.5 if variance.root else spread)
