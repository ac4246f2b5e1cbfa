"""Weighted sums and their transposes, one axis and one window at a time, in float64."""

from collections.abc import Iterator

import numpy as np

from poolsmith.core.dtypes import Array
from poolsmith.core.finish import stored, truncated
from poolsmith.core.pool import resized
from poolsmith.core.weights import Weighing, Weighted


def forward(operation: Weighing, x: Array) -> Array:
    missing, cells = operation.missing, x.astype(float)
    if isinstance(operation, Weighted) and operation.in_order:
        return truncated(_in_order(operation, cells), operation.result)
    if missing is None:
        result = stored(_summed(operation, cells) / operation.divisor, operation.result)
        if isinstance(operation, Weighted):
            operation.blank_short_windows(result)
        return result
    absent = missing.among(x)
    covered = _summed(operation, (~absent).astype(float))
    means = _summed(operation, np.where(absent, 0, cells)) / covered
    return stored(means, operation.result, missing, covered, is_average=True)


def backward(operation: Weighing, grad: Array) -> Array:
    shares = grad.astype(float) / operation.divisor
    for index, axis in enumerate(operation.axes):
        sums = np.zeros(resized(shares.shape, [axis], [operation.shape[axis]]))
        for output, cells, weights in _each_window(operation, index):
            np.moveaxis(sums, axis, -1)[..., cells] += (
                shares.take(output, axis)[..., None] * weights
            )
        shares = sums
    return np.asarray(shares)


def _in_order(operation: Weighted, x: Array) -> Array:
    """Its windows have a border, and so no padding."""
    (sign, (first, *others)), (weights,) = operation.terms(), operation.weights
    taps = np.lib.stride_tricks.sliding_window_view(x, len(weights), operation.axes[0])
    total: Array = taps[..., first] * weights[first]
    for tap in others:
        total += (taps[..., tap] + sign * taps[..., -1 - tap]) * weights[tap]
    return total


def _summed(operation: Weighing, x: Array) -> Array:
    for index, axis in enumerate(operation.axes):
        sums = np.zeros(resized(x.shape, [axis], [operation.windows[index].count]))
        for output, cells, weights in _each_window(operation, index):
            terms = np.moveaxis(x, axis, -1)[..., cells] * weights
            np.moveaxis(sums, axis, -1)[..., output] = terms.sum(-1)
        x = sums
    return x


def _each_window(operation: Weighing, index: int) -> Iterator[tuple[int, Array, Array]]:
    starts, counts, weights, step = operation.table(index)
    for output, (start, count) in enumerate(zip(starts, counts, strict=True)):
        cells = start + step * np.arange(count)
        inside = (cells >= 0) & (cells < operation.windows[index].size)
        yield output, cells[inside], weights[output, :count][inside]
