"""Unpooling, and a max pool's gradient, as a scatter between reshapes."""

import math
from dataclasses import replace

from poolsmith.core.errors import NoExactAnswerError
from poolsmith.core.operations import Gradient, Unpool
from poolsmith.core.pool import Numbering
from poolsmith.core.reductions import Max
from poolsmith.rewrite.graph import Graph
from poolsmith.rewrite.rules.proposal import Pending, Sketch
from poolsmith.rewrite.steps import Scatter


def unpooling(unpool: Unpool) -> Graph:
    if unpool.numbering.scope == "window" or unpool.frame not in (None, unpool.size):
        raise NoExactAnswerError(
            "no rule lowers an unpooling whose indices count within a window, or within "
            "another size than the output's"
        )
    sketch = Sketch(unpool)
    return sketch.graph(_scatter(sketch, unpool, 0, 1))


def max_gradient(gradient: Gradient, *, per_plane: bool) -> Graph:
    """Argmax, reshape, summing scatter, reshape."""
    pool = gradient.pool
    if not isinstance(pool.reduction, Max) or pool.limits or pool.numbering:
        raise NoExactAnswerError("no rule lowers the gradient of any pool but a plain max pool")
    sketch, rank = Sketch(gradient), len(pool.shape)
    # TIM-VX's argmax, like ONNX's, takes only channels first.
    order = [*(axis for axis in range(rank) if axis not in pool.axes), *pool.axes]
    x, dy = (sketch.transpose(value, order) for value in (0, 1))
    moved = tuple(pool.shape[axis] for axis in order)
    pool = replace(pool, shape=moved, axes=tuple(range(rank - len(pool.axes), rank)))
    full = [w.readers(range(w.size)) for w in pool.windows]
    windows = (w.tile(run, range(w.size)) for w, run in zip(pool.windows, full, strict=True))
    numbering = Numbering("plane" if per_plane else "tensor")
    argmax = replace(pool, windows=tuple(windows), numbering=numbering)
    _, indices = sketch.add_all(Pending(argmax), x)
    # Windows that hold no cell pass nothing back.
    grad = sketch.slice(dy, dict(zip(pool.axes, full, strict=True)))
    routed = _scatter(sketch, Gradient(argmax).routing(), grad, indices)
    return sketch.graph(sketch.transpose(routed, [order.index(axis) for axis in range(rank)]))


def _scatter(sketch: Sketch, unpool: Unpool, values: int, indices: int) -> int:
    rank, shape = len(unpool.shape), unpool.output_shape
    spanned = unpool.numbering.order(rank, unpool.axes)
    apart = [axis for axis in range(rank) if axis not in spanned]
    # The values keep their scan order, since the last of a repeated index wins.
    rows = (*(shape[axis] for axis in apart), math.prod(unpool.shape[axis] for axis in spanned))
    flat = (sketch.transpose(x, [*apart, *sorted(spanned)]) for x in (values, indices))
    step = Scatter(math.prod(shape[axis] for axis in spanned), unpool.add, unpool.fill)
    scattered = sketch.add(step, *(sketch.reshape(x, rows) for x in flat))
    order = [*apart, *spanned]
    restored = sketch.reshape(scattered, [shape[axis] for axis in order])
    return sketch.transpose(restored, [order.index(axis) for axis in range(rank)])
