"""What the tasks of a chunked pool do. Each runs the kernels on one thread: Dask has the others."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from poolsmith import kernels
from poolsmith.api import intake
from poolsmith.core.dtypes import Array, finite_range, is_float
from poolsmith.core.finish import along, fill_blanks, finish
from poolsmith.core.operations import Operation, Totals
from poolsmith.core.pool import Max, Numbering, Pool, Spec
from poolsmith.core.quant import Rounding
from poolsmith.core.windows import Windows

Box: TypeAlias = tuple[range, ...]
Partial: TypeAlias = tuple[Array, ...]
"""Of part of each window: its total, or its maximum and perhaps that cell's place in the plane."""

_NOWHERE = -1


def subscript(box: Box, within: Box | None = None) -> tuple[slice, ...]:
    """Slices that take `box` from the whole array, or from one that holds only `within`."""
    corner = [run.start for run in within] if within else [0] * len(box)
    return tuple(slice(run.start - c, run.stop - c) for run, c in zip(box, corner, strict=True))


def placeless(windows: Windows) -> Windows:
    """The same windows and divisors, without the distance to array ends that no tap reaches.

    Tiles that are alike then compare equal, and share what is built for the first.
    """
    (low, high), last = windows.counted, windows.taps(windows.count - 1)
    return replace(windows, counted=(max(low, windows.taps(0)[0]), min(high, last[-1] + 1)))


def cut(pool: Pool, held: Box, wanted: Box, chunk: Any) -> Array:
    """A view of a chunk, once it is known to be what its Dask array said it would be."""
    name = f"the chunk at {tuple(run.start for run in held)}"
    array = intake.as_array(chunk, name)
    promised = Spec(tuple(map(len, held)), pool.dtype)
    intake.check_specs([name], [Spec(array.shape, array.dtype)], [promised])
    return array[subscript(wanted, held)]


def margins(pool: Pool, held: Box, wanted: Sequence[Box], chunk: Any) -> list[Array]:
    """Copies of what a chunk's neighbours read, so that the chunk itself can be released."""
    return [cut(pool, held, box, chunk).copy("K") for box in wanted]


def pool_block(pool: Pool, outputs: Box, boxes: Sequence[Box], *pieces: Array) -> Any:
    """A block of the result, from the pieces that make up its halo."""
    tile = _tile(pool, outputs)
    if len(pieces) == 1:
        return _block(_run(tile, pieces[0]))
    halo = pool.halo(outputs)
    model = max(pieces, key=np.size, default=np.empty(0))
    x = np.empty_like(model, pool.dtype, shape=tuple(map(len, halo)))
    for box, piece in zip(boxes, pieces, strict=True):
        x[subscript(box, halo)] = piece
    return _block(_run(tile, x))


def accumulate(pool: Pool, outputs: Box, cells: Box, piece: Array) -> Partial:
    """What one piece of the input adds to the windows of a block."""
    if not isinstance(pool.reduction, Max):
        totals = Totals(replace(_tile(pool, outputs, cells), empty=0))
        return (_run(totals, piece)[0].astype(Totals(pool).outputs[0].dtype, copy=False),)
    # Places in a plane rise in scan order, so they settle ties whatever the final numbering is.
    numbering = pool.numbering and Numbering()
    raw = replace(pool, numbering=numbering, rounding=Rounding(), limits=None, empty=0)
    tile = _tile(raw, outputs, cells)
    partial = _run(tile, piece)
    lowest = -np.inf if is_float(pool.dtype) else finite_range(pool.dtype)[0]
    for array, never_wins in zip(partial, (lowest, _NOWHERE), strict=False):
        fill_blanks(tile, array, never_wins)
    return partial


def merge(pool: Pool, *partials: Partial) -> Partial:
    """Partial results of the same windows, as one. Their order does not matter."""
    with np.errstate(all="ignore"):
        if pool.numbering is not None:
            return reduce(_better, partials)
        combine = np.maximum if isinstance(pool.reduction, Max) else np.add
        return (reduce(combine, [values for (values,) in partials]),)


def finish_block(pool: Pool, outputs: Box, *partials: Partial) -> Any:
    """A block of the result, from partial results that between them cover its windows."""
    tile = pool.tile(outputs)
    reduced, *places = merge(pool, *partials)
    # Finishing writes over empty windows, and a task must leave its inputs as they are.
    values = finish(tile, reduced.copy())
    return _block((values, *(_numbered(pool, outputs, place) for place in places)))


def _tile(pool: Pool, outputs: Box, cells: Box | None = None) -> Pool:
    tile = pool.tile(outputs, cells)
    return replace(tile, windows=tuple(map(placeless, tile.windows)))


def _run(operation: Operation, x: Array) -> tuple[Array, ...]:
    with kernels.threading_as(1):
        return kernels.run(operation, x.astype(operation.inputs[0].dtype, copy=False))


def _block(results: tuple[Array, ...]) -> Any:
    return results if len(results) > 1 else results[0]


def _better(first: Partial, second: Partial) -> Partial:
    """Window by window: the last NaN, or else the first maximum."""
    (a, at_a), (b, at_b) = first, second
    earlier = (at_a == _NOWHERE) | ((at_b != _NOWHERE) & (at_b < at_a))
    b_wins = np.where(b != b, (a == a) | (at_b > at_a), (b > a) | ((b == a) & earlier))
    return np.where(b_wins, b, a), np.where(b_wins, at_b, at_a)


def _numbered(pool: Pool, outputs: Box, places: Array) -> Array:
    """Places in a plane, as the pool's own indices."""
    assert pool.numbering is not None
    rank = len(outputs)
    coordinates = [along(a, rank, np.arange(run.start, run.stop)) for a, run in enumerate(outputs)]
    for axis, windows in reversed(list(zip(pool.axes, pool.windows, strict=True))):
        places, cell = np.divmod(places, windows.size)
        if pool.numbering.scope == "window":
            starts = np.array([windows.taps(output).start for output in outputs[axis]])
            cell = (cell - along(axis, rank, starts)) // windows.taps(0).step
        coordinates[axis] = cell
    weights, offset = pool.index_weights()
    indices = np.asarray(offset + sum(w * c for w, c in zip(weights, coordinates, strict=True)))
    fill_blanks(pool.tile(outputs), indices, 0)
    return indices.astype(pool.numbering.dtype)
