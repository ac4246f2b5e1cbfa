"""Gradients of windows with a border or with weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from poolsmith.core.borders import Bordered
from poolsmith.core.dtypes import Array
from poolsmith.core.operations import Adjoint, Gradient, gradient_of
from poolsmith.core.pool import Pool, resized
from poolsmith.core.weights import Area, Weighing, Weighted, exact_areas
from poolsmith.core.windows import Sliding, transposed
from poolsmith.kernels.cpu.backward.gradient import bind_gradient
from poolsmith.kernels.cpu.backward.scatter import bind_unpool
from poolsmith.kernels.cpu.forward import bind_forward
from poolsmith.kernels.cpu.runtime.memory import allocator
from poolsmith.kernels.cpu.separable.pooling import BoundKernel
from poolsmith.kernels.layout import Layout


def bind_adjoint(adjoint: Adjoint, layouts: Sequence[Layout]) -> BoundKernel:
    forward, (x, grad, *others) = adjoint.forward, layouts
    if not grad.nbytes:
        return lambda *arrays: arrays[-1].fill(0)
    if routing := adjoint.routing():
        route = bind_unpool(routing, [grad, *others])
        return lambda _, *arrays: route(*arrays)
    if not isinstance(forward, Bordered):
        spread = _bind_transposed(forward, grad, *others)
        return lambda _, *arrays: spread(*arrays)
    # Each position gets its gradient, and each cell then the sum over its positions.
    inner, order = forward.inner, range(len(x.shape))
    padded, gradient = Layout.packed(inner.shape, inner.dtype, order), gradient_of(inner)
    bind: Any = bind_gradient if isinstance(gradient, Gradient) else bind_adjoint
    spread, new = bind(gradient, [padded, grad, padded]), allocator(padded)
    reads_cells = isinstance(inner, Pool) and not inner.reduction.linear

    def step(x_array: Array, grad_array: Array, result: Array) -> None:
        sums = new()
        cells = np.ascontiguousarray(forward.padded(x_array), inner.dtype) if reads_cells else sums
        spread(cells, grad_array, sums)
        result[...] = forward.folded(sums)

    return step


def _bind_transposed(forward: Weighing, grad: Layout, out: Layout) -> BoundKernel:
    if isinstance(forward, Area):  # a window covers as much of a cell as the cell of it
        from poolsmith.kernels.cpu.direct.areas import bind_area

        areas = tuple(exact_areas(w.count, w.size) for w in forward.windows)
        return bind_area(
            replace(forward, shape=grad.shape, windows=areas), [grad, out], forward.divisor
        )
    assert isinstance(forward, Weighted)
    # With zeros between the gradients, the weights run backwards at a stride of 1.
    places, windows = [slice(None)] * len(grad.shape), []
    for axis, w in zip(forward.axes, forward.windows, strict=True):
        assert isinstance(w, Sliding)
        places[axis] = slice(None, None, w.stride)
        windows.append(transposed(replace(w, stride=1, count=(w.count - 1) * w.stride + 1)))
    shape = resized(grad.shape, forward.axes, [w.size for w in windows])
    flipped = tuple(weights[::-1] for weights in forward.weights)
    backward = replace(forward, shape=shape, windows=tuple(windows), weights=flipped)
    if shape == grad.shape:
        return bind_forward(backward, [grad, out])
    spaced = Layout.packed(shape, grad.dtype, out.order())
    spread, new = bind_forward(backward, [spaced, out]), allocator(spaced)

    def step(grad_array: Array, result: Array) -> None:
        (zeros := new()).fill(0)
        zeros[tuple(places)] = grad_array
        spread(zeros, result)

    return step
