"""Rules for a pool over all the channels of planes, as in CBAM."""

from collections.abc import Iterator
from dataclasses import replace

from poolsmith.core.pool import Pool
from poolsmith.core.reductions import Max, Mean
from poolsmith.rewrite.graph import Graph
from poolsmith.rewrite.rules.proposal import BrokenLimits, Sketch, is_tight, slidings, unpooled
from poolsmith.rewrite.steps import ChannelMean, Maximum

_MOST_WEIGHED = 2**14  # float16 holds no smaller weight in full


def are_pooled(pool: Pool) -> bool:
    """Whether one window holds the first or the last axis after the batch."""
    whole = any(w.count == 1 and is_tight(w) for w in slidings(pool))
    outer = pool.axes in ((1,), (len(pool.shape) - 1,))
    return whole and outer and len(pool.shape) > 3 and pool.numbering is None


def as_rows(pool: Pool, broken: BrokenLimits) -> Iterator[Graph]:
    """Swap the channels with the axis next to them, which keeps the input's layout."""
    if len(pool.shape) != 4:
        return
    sketch, first = Sketch(pool), pool.axes == (1,)
    order, axes = ((0, 2, 1, 3), (2, 3)) if first else ((0, 1, 3, 2), (1, 2))
    x = sketch.transpose(0, order)
    (w,), idle = pool.windows, unpooled(pool.shape[3 if first else 1])
    windows = (w, idle) if first else (idle, w)
    like = replace(pool, shape=sketch.shape(x), axes=axes, windows=windows)
    yield sketch.graph(sketch.transpose(sketch.pool(x, like, windows)[0], order))


def as_convolution(pool: Pool, broken: BrokenLimits) -> Iterator[Graph]:
    """Weigh every channel alike."""
    count, plain = pool.shape[1], isinstance(pool.reduction, Mean) and pool.divisor is None
    if plain and pool.axes == (1,) and count <= _MOST_WEIGHED:
        sketch = Sketch(pool)
        window = (count,), (1,), ((0, 0),), (1,)
        step = ChannelMean((1,), *window, pool.reduction, "valid", pool.rounding, pool.limits)
        yield sketch.graph(sketch.add(step, 0))


def by_halves(pool: Pool, broken: BrokenLimits) -> Iterator[Graph]:
    """Merge one half of the channels into the other, until one is left: it takes no transpose."""
    (axis,), sketch, x = pool.axes, Sketch(pool), 0
    if not isinstance(pool.reduction, Max) or axis != 1:
        return
    while (count := sketch.shape(x)[axis]) > 1:
        halves = range((count + 1) // 2), range(count // 2, count)
        x = sketch.add(Maximum(pool.reduction), *(sketch.slice(x, {axis: run}) for run in halves))
    sides, axes = sketch.shape(x)[2:], tuple(range(2, len(pool.shape)))
    like = replace(pool, shape=sketch.shape(x), axes=axes, windows=tuple(map(unpooled, sides)))
    x = sketch.finished(x, like, like.windows) if x else sketch.pool(x, like, like.windows)[0]
    yield sketch.graph(x)
