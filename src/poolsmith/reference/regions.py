"""Pools over boxes, one box at a time."""

import math
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from poolsmith.core.dtypes import Array
from poolsmith.core.finish import stored
from poolsmith.core.regions import FLOOR, INDEX_TYPE, Regions, RegionsGradient


def forward(regions: Regions, x: Array, *boxes: Array) -> tuple[Array, ...]:
    shape = regions.outputs[0].shape
    values, indices = np.zeros(shape), np.full(shape, -1, INDEX_TYPE)
    for box, (image, place) in enumerate(zip(*regions.placed(*boxes), strict=True)):
        for (i, j), (cells, weights) in _bins(regions, place).items():
            taps = x[image].reshape(shape[1], math.prod(x.shape[2:]))[:, cells].astype(float)
            if not cells.size:
                continue
            if regions.sampling is None:
                taps = np.where(taps > FLOOR, taps, FLOOR)
                values[box, :, i, j] = taps.max(1)
                indices[box, :, i, j] = np.where(taps.max(1) > FLOOR, cells[taps.argmax(1)], -1)
                continue
            terms = np.where(weights > 0, weights * taps, 0)
            mean = terms.sum(1) / (len(cells) // 4)
            values[box, :, i, j] = terms.max(1) if regions.sampling.maximum else mean
    return (stored(values, regions.dtype), indices)[: len(regions.outputs)]


def backward(gradient: RegionsGradient, x: Array, *others: Array) -> Array:
    regions = gradient.forward
    boxes, (grad, *found) = others[: len(regions.boxes)], others[len(regions.boxes) :]
    if regions.sampling is None:
        (indices,) = found or forward(replace(regions, indexed=True), x, *boxes)[1:]
        gradient.check_indices(indices)
    totals, grad = np.zeros((*x.shape[:2], math.prod(x.shape[2:]))), grad.astype(float)
    for box, (image, place) in enumerate(zip(*regions.placed(*boxes), strict=True)):
        if regions.sampling is None:
            won = indices[box] >= 0
            np.add.at(totals[image], (np.nonzero(won)[0], indices[box][won]), grad[box][won])
            continue
        for (i, j), (cells, weights) in _bins(regions, place).items():
            shares = weights[weights > 0] / (len(cells) // 4)
            np.add.at(totals[image].T, cells[weights > 0], np.outer(shares, grad[box, :, i, j]))
    return stored(totals.reshape(x.shape), regions.dtype)


def _bins(regions: Regions, place: Array) -> dict[tuple[int, int], tuple[Array, Array]]:
    """Each bin's taps: their indices in the plane, and their weights."""
    rows, columns = (
        [_taps(regions, size, start, length / bins, number) for number in range(bins)]
        for size, bins, start, length in zip(
            regions.shape[2:], regions.bins, place[:2], place[2:], strict=True
        )
    )
    return {
        (i, j): (np.add.outer(y * regions.shape[3], x).ravel(), np.outer(down, across).ravel())
        for (i, (y, down)), (j, (x, across)) in product(enumerate(rows), enumerate(columns))
    }


def _taps(regions: Regions, size: int, start: Any, step: Any, number: int) -> tuple[Array, Array]:
    """One bin's cells and weights along one axis. `start` and `step` are NumPy's floats."""
    if regions.sampling is None:
        ends = math.floor(number * step), math.ceil((number + 1) * step)
        cells = np.arange(*np.clip(np.add(ends, int(start)), 0, size))
        return cells, np.ones(len(cells))
    grid = regions.sampling.ratio or max(math.ceil(step), 0)
    points = start + number * step + (np.arange(grid, dtype=step.dtype) + 0.5) * step / grid
    inside = (points >= -1) & (points <= size)
    far, low = np.modf(np.clip(points, 0, size - 1).astype(float))
    cells = np.concatenate([low, np.minimum(low + 1, size - 1)]).astype(int)
    return cells, np.concatenate([(1 - far) * inside, far * inside])
