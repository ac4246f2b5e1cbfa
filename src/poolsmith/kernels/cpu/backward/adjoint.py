"""Gradients of windows with a border or with weights."""

from collections.abc import Sequence

import numpy as np

from poolsmith.core.borders import Bordered
from poolsmith.core.dtypes import Array
from poolsmith.core.operations import Adjoint, Gradient
from poolsmith.core.pool import Pool
from poolsmith.kernels.cpu.backward.gradient import bind_gradient
from poolsmith.kernels.cpu.backward.scatter import bind_unpool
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
    assert isinstance(forward, Bordered)
    inner = forward.inner
    assert isinstance(inner, Pool)
    # Each position gets its gradient, and each cell then the sum over its positions.
    padded = Layout.packed(inner.shape, x.dtype, range(len(inner.shape)))
    spread, new = bind_gradient(Gradient(inner), [padded, grad, padded]), allocator(padded)

    def step(x_array: Array, grad_array: Array, result: Array) -> None:
        sums = new()
        cells = sums if inner.reduction.linear else np.ascontiguousarray(forward.padded(x_array))
        spread(cells, grad_array, sums)
        result[...] = forward.folded(sums)

    return step
