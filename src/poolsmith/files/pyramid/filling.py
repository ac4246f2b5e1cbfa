"""Making a pyramid's levels. Each block of the input is read once, and gives its part of them all.

A mean is always made from level 0 or from sums of it, so that it is rounded once and weighs every
cell alike. Any other level is made from the one above it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from poolsmith import kernels
from poolsmith.api import effects
from poolsmith.core.boxes import Box, subscript
from poolsmith.core.dtypes import Array, DType, Shape, element_type, is_float
from poolsmith.dialects.definition import Call
from poolsmith.dialects.registry import define
from poolsmith.files import blocks, streaming
from poolsmith.files.arrays import BoxReader, BoxWriter, Stored
from poolsmith.files.coding import Coding
from poolsmith.files.pyramid.levels import Level, pool_of, step_between
from poolsmith.files.workers import Workers

_WORKING_BYTES = 128 * 2**20
"""Local threads hold at most this much of the input between them, or one block."""
_SUMMED_TYPES = ("uint8", "int8", "uint16", "int16", "float32")  # float64 has digits to spare
_SUMMED_CELLS = 64
"""From windows of this size on, keeping their sums costs less than reading level 0 again."""


class Target(NamedTuple):
    """Where a level goes."""

    read: BoxReader
    write: BoxWriter | None
    """None for a level 0 that its format copies for itself."""
    chunks: Shape | None = None


@dataclass(frozen=True)
class Recipe:
    """An opened input, and how its levels are made."""

    source: Stored
    levels: Sequence[Level]
    method: str
    template: Any
    """The reduction and its attributes, for windows of any size."""
    coding: Coding

    def pool(self, shape: Shape, factors: Shape) -> Any:
        return self.described(pool_of(self.template, shape, factors), shape)

    def described(self, definition: Any, shape: Shape) -> Any:
        return self.coding.applied_to(definition).describe(Call.checked(shape, self.coding.working))


class _Step(NamedTuple):
    pool: Any
    factors: Sequence[Fraction]
    """From level 0."""
    write: Any
    follows: bool
    """Whether it pools what the step before it made, and not level 0."""
    sums_of: Shape | None = None
    """The shape of level 0, if the pool gives sums that are yet to be divided."""


@dataclass(frozen=True)
class _Task:
    read: BoxReader
    write_copy: BoxWriter | None
    coding: Coding
    steps: Sequence[_Step]

    def __call__(self, box: Box) -> None:
        """Makes the outputs whose windows start in the box. An exact area's may end beyond it."""
        parts = [(step, _starting_in(box, step.factors)) for step in self.steps]
        made = [(step, part, step.pool.halo(part)) for step, part in parts if all(part)]
        runs = zip(box, *(halo for step, _, halo in made if not step.follows), strict=True)
        reach = tuple(range(run.start, max(r.stop for r in (run, *more))) for run, *more in runs)
        cells = self.read(reach)
        if self.write_copy:
            self.write_copy(box, cells[subscript(box, reach)])
        if made:
            first = last = np.asarray(self.coding.encoded(cells), self.coding.working)
        for (pool, factors, write, follows, sums_of), outputs, halo in made:
            if follows and not sums_of:
                last = np.asarray(self.coding.encoded(cells), pool.dtype)
            tile = pool.tile(outputs)
            # Without its place in the array, a block shares its kernel with those like it.
            tile = replace(tile, windows=tuple(windows.placeless() for windows in tile.windows))
            with kernels.threading_as(1):
                held = last[subscript(halo, halo)] if follows else first[subscript(halo, reach)]
                (last,) = kernels.run(tile, held)
            if sums_of:
                cells = _means(last, outputs, factors, sums_of, self.coding.result)
            else:
                cells = self.coding.decoded(last)
            write(outputs, cells)


def _means(sums: Array, box: Box, factors: Sequence[Fraction], shape: Shape, dtype: DType) -> Array:
    axes = zip(box, map(int, factors), shape, strict=True)
    sides = [np.minimum(n - f * np.arange(run.start, run.stop), f) for run, f, n in axes]
    means = sums / reduce(np.multiply.outer, sides)
    return np.asarray(means if is_float(dtype) else np.rint(means, out=means), dtype)


def _starting_in(box: Box, factors: Sequence[Fraction]) -> Box:
    pairs = zip(box, factors, strict=True)
    return tuple(range(math.ceil(run.start / n), math.ceil(run.stop / n)) for run, n in pairs)


def fill(
    team: Workers, recipe: Recipe, block: Shape, targets: Sequence[Target], stretches: bool = False
) -> None:
    """`stretches` makes every level cover just the extent of level 0, whatever its size."""
    source, levels, cascades = recipe.source, recipe.levels, recipe.method != "mean"

    def origin(number: int) -> int:
        return number - 1 if cascades else 0

    has_gaps = recipe.template.nodata is not None or recipe.template.skipna
    adds = not (cascades or has_gaps) and type(recipe.coding) is Coding
    adds = adds and source.dtype.name in _SUMMED_TYPES
    steps: list[_Step] = []
    for number, level in list(enumerate(levels))[1:]:
        axes = list(zip(source.shape, block, level.factors, strict=True))
        above, scales = levels[origin(number)], list(map(Fraction, level.factors))
        is_uneven = stretches and any(n > f and n % f for n, _, f in axes)
        if any(b < n and b % f for n, b, f in axes) or (is_uneven and cascades):
            break
        follows, sums_of = cascades and number > 1, None
        if is_uneven:
            scales = list(map(Fraction, source.shape, level.shape))
            pool = recipe.described(_by_area(recipe.template, level.shape), source.shape)
        elif adds and math.prod(level.factors) >= _SUMMED_CELLS:
            follows, sums_of = bool(steps and steps[-1].sums_of), source.shape
            above = levels[number - 1] if follows else above
            dtype = np.dtype("float64") if follows else recipe.coding.working
            adding = define(
                "array", "sum_pool", (1,), {"axis": recipe.template.axis, "dtype": "float64"}
            )
            adding = pool_of(adding, above.shape, step_between(above, level))
            pool = adding.describe(Call.checked(above.shape, dtype))
        else:
            pool = recipe.pool(above.shape, step_between(above, level))
        steps.append(_Step(pool, scales, targets[number].write, follows, sums_of))
    task = _Task(source.read, targets[0].write, recipe.coding, steps)
    threads = _WORKING_BYTES // (math.prod(block) * recipe.coding.working.itemsize)
    team.each(task, blocks.boxes(source.shape, block), max(threads, 1))
    # The windows of the other levels cross the blocks, so what they pool is read back.
    for number in range(len(steps) + 1, len(levels)):
        above, (read, _, chunks) = levels[origin(number)], targets[origin(number)]
        stored = Stored(above.shape, element_type(source.dtype), read, above.meaning, chunks)
        factors = step_between(above, levels[number])
        if not stretches:
            pool = recipe.pool(above.shape, factors)
        elif cascades:
            stored = _stretched(stored, tuple(np.multiply(levels[number].shape, factors).tolist()))
            pool = recipe.pool(stored.shape, factors)
        else:
            pool = recipe.described(_by_area(recipe.template, levels[number].shape), above.shape)
        (values,) = streaming.pooled(pool, recipe.coding.view(stored))
        values = streaming.decoded(values, recipe.coding)
        write: Any = targets[number].write
        team.compute(streaming.stored_in([values], [write]))


def copy(team: Workers, stored: Stored, write: BoxWriter, unit: Shape) -> None:
    """In blocks that hold whole units."""
    threads = _WORKING_BYTES // max(math.prod(unit) * stored.dtype.itemsize, blocks.BLOCK_BYTES)
    task = _Task(stored.read, write, Coding(stored.dtype, stored.dtype), ())
    team.each(task, blocks.covering(stored, unit), max(threads, 1))


def _by_area(template: Any, shape: Shape) -> Any:
    area = define(
        "array", "area_pool", ([shape[a] for a in template.axis],), {"axis": template.axis}
    )
    return effects.with_those(area, nodata=template.nodata, skipna=template.skipna)


def _stretched(stored: Stored, shape: Shape) -> Stored:
    """A view in which a few cells, evenly spread, come twice."""
    return replace(stored, shape=shape, read=partial(_read_stretched, stored, shape))


def _read_stretched(stored: Stored, shape: Shape, box: Box) -> Array:
    places = [
        (2 * np.arange(run.start, run.stop) + 1) * old // (2 * new)
        for run, old, new in zip(box, stored.shape, shape, strict=True)
    ]
    cells = stored.read(tuple(range(p[0], p[-1] + 1) for p in places))
    for axis, place in enumerate(places):
        cells = cells if len(place) == cells.shape[axis] else cells.take(place - place[0], axis)
    return cells
