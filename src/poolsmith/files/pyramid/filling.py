"""Making a pyramid's levels. Each block of the input is read once, and gives its part of them all.

A mean is always made from level 0, so that it is rounded once and weighs every cell alike. Any
other level is made from the one above it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from poolsmith import kernels
from poolsmith.api import effects
from poolsmith.core.boxes import Box
from poolsmith.core.dtypes import Array, Shape, element_type
from poolsmith.core.windows import ceil_div
from poolsmith.dialects.definition import Call
from poolsmith.dialects.registry import define
from poolsmith.files import blocks, streaming
from poolsmith.files.arrays import BoxReader, BoxWriter, Stored
from poolsmith.files.coding import Coding
from poolsmith.files.pyramid.levels import Level, pool_of, step_between
from poolsmith.files.workers import Workers

_WORKING_BYTES = 128 * 2**20
"""Local threads hold at most this much of the input between them, or one block."""


class Target(NamedTuple):
    """Where a level goes."""

    read: BoxReader
    write: BoxWriter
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
    factors: Shape
    """From level 0."""
    write: BoxWriter


@dataclass(frozen=True)
class _Task:
    read: BoxReader
    write_copy: BoxWriter
    coding: Coding
    steps: Sequence[_Step]
    cascades: bool

    def __call__(self, box: Box) -> None:
        cells = self.read(box)
        self.write_copy(box, cells)
        coded = None
        for pool, factors, write in self.steps:
            if coded is None or self.cascades:
                coded = np.asarray(self.coding.encoded(cells), pool.dtype)
            pairs = zip(box, factors, strict=True)
            outputs = tuple(range(run.start // n, ceil_div(run.stop, n)) for run, n in pairs)
            tile = pool.tile(outputs)
            # Without its place in the array, a block shares its kernel with those like it.
            tile = replace(tile, windows=tuple(windows.placeless() for windows in tile.windows))
            with kernels.threading_as(1):
                cells = self.coding.decoded(*kernels.run(tile, coded))
            write(outputs, cells)


def fill(
    team: Workers, recipe: Recipe, block: Shape, targets: Sequence[Target], stretches: bool = False
) -> None:
    """`stretches` makes every level cover just the extent of level 0, whatever its size."""
    source, levels, cascades = recipe.source, recipe.levels, recipe.method != "mean"

    def origin(number: int) -> int:
        return number - 1 if cascades else 0

    steps = []
    for number, level in list(enumerate(levels))[1:]:
        axes = list(zip(source.shape, block, level.factors, strict=True))
        if any((b < n and b % f) or (stretches and n > f and n % f) for n, b, f in axes):
            break
        above = levels[origin(number)]
        pool = recipe.pool(above.shape, step_between(above, level))
        steps.append(_Step(pool, level.factors, targets[number].write))
    task = _Task(source.read, targets[0].write, recipe.coding, steps, cascades)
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
        team.compute(streaming.stored_in([values], [targets[number].write]))


def copy(team: Workers, stored: Stored, write: BoxWriter, unit: Shape) -> None:
    """In blocks that hold whole units."""
    threads = _WORKING_BYTES // max(math.prod(unit) * stored.dtype.itemsize, blocks.BLOCK_BYTES)
    task = _Task(stored.read, write, Coding(stored.dtype, stored.dtype), (), False)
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
