"""Rules that run one pool as a pool of pools. For an integer average each rounds twice."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction

from poolsmith.core.dtypes import is_float
from poolsmith.core.pool import Pool
from poolsmith.core.reductions import Mean
from poolsmith.core.windows import Sliding, Windows, sliding
from poolsmith.rewrite.graph import Graph
from poolsmith.rewrite.rules.proposal import (
    SIDES,
    BrokenLimits,
    Sketch,
    divisors_of,
    first_stage,
    is_padded,
    is_tight,
    is_unpooled,
    rounds,
    slidings,
    splits,
    unpooled,
)
from poolsmith.rewrite.steps import Add, Blend

_Stages = tuple[Windows, Windows]
_Join = Callable[[Sketch, Pool, int, list[int], list[Fraction]], int]


def per_axis(pool: Pool, broken: BrokenLimits) -> Iterator[Graph]:
    """Pool the outermost axis apart from the others: after them, or in a volume also before."""
    pooled = [n for n, w in enumerate(pool.windows) if not is_unpooled(w)]
    if (
        splits(pool)
        and len(pooled) > 1
        and broken.include("rank", "kernel_area", "adaptive", "dilation", "rknn_overrun")
    ):
        stages: list[tuple[_Stages, _Stages]] = [
            ((unpooled(w.size), w), (w, unpooled(w.count))) for w in pool.windows
        ]
        volume = len(pool.windows) > 2
        # Rockchip's compiler crashes on single cells picked from planes and then from the depth.
        if not (volume and all(w.longest == 1 for w in pool.windows)):
            yield _two_pools(pool, [pair[n != pooled[0]] for n, pair in enumerate(stages)])
        if volume:
            yield _two_pools(pool, [pair[n == pooled[0]] for n, pair in enumerate(stages)])


def cascade(pool: Pool, broken: BrokenLimits) -> Iterator[Graph]:
    """Pool small blocks, then pool the blocks."""
    windows, side = slidings(pool), broken.side()
    if not (splits(pool) and windows and side) or any(w.dilation > 1 for w in windows):
        return
    may_overlap = pool.reduction.idempotent
    ways = (_blocks, _overlapping_blocks, _halves) if may_overlap else (_blocks, _spaced_blocks)
    limited = broken.include(*SIDES, "kernel_area")
    past = [w.stride > side or (limited and w.kernel > side) for w in windows]
    for way in ways:
        stages = [way(w, side) if over else None for w, over in zip(windows, past, strict=True)]
        if any(stages):
            pairs = zip(windows, stages, strict=True)
            yield _two_pools(pool, [split or (w, unpooled(w.count)) for w, split in pairs])


def weighted_halves(pool: Pool, broken: BrokenLimits) -> Iterator[Graph]:
    """Average each window's two parts apart, then weigh them: for a kernel that is prime."""
    windows, side = slidings(pool), broken.side()
    if not (splits(pool) and isinstance(pool.reduction, Mean) and is_float(pool.dtype) and side):
        return
    for n, w in enumerate(windows):
        if w.kernel <= side or not is_tight(w) or _factor(w.kernel, side) > 1:
            continue
        head = (w.kernel + 1) // 2 if w.kernel <= 2 * side else w.kernel - 1
        yield _weighed(pool, n, head, _added)
        yield _weighed(pool, n, head, _paired)
        return


def blended_halves(pool: Pool, broken: BrokenLimits) -> Iterator[Graph]:
    """The same for integers. Odd counts make no ties, so three roundings are off by one step."""
    windows, side = slidings(pool), broken.most(*SIDES)
    if not (splits(pool) and rounds(pool) and side) or pool.limits:
        return
    long = [n for n, w in enumerate(windows) if side < w.kernel <= side**2 and is_tight(w)]
    if long:
        n = min(long, key=lambda n: windows[n].kernel % 2)
        kernel = windows[n].kernel
        head = kernel // 2 | 1 if kernel // 2 | 1 <= side else kernel // 2
        yield _weighed(pool, n, head, _blended)


def _blended(
    sketch: Sketch, pool: Pool, axis: int, parts: list[int], weights: list[Fraction]
) -> int:
    first, second = weights
    return sketch.add(Blend((first.numerator, second.numerator), pool.rounding), *parts)


def _weighed(pool: Pool, n: int, head: int, join: _Join) -> Graph:
    """The weights add up to 1 and come before any sum, so nothing grows past the input."""
    sketch, windows, axis = Sketch(pool), slidings(pool), pool.axes[n]
    w, parts, weights = windows[n], list[int](), []
    for start, kernel in ((0, head), (head, w.kernel - head)):
        cells = range(start, start + (w.count - 1) * w.stride + kernel)
        part = [*windows[:n], sliding(len(cells), kernel, w.stride), *windows[n + 1 :]]
        parts += sketch.pool(sketch.slice(0, {axis: cells}), first_stage(pool), part)
        weights.append(Fraction(kernel, w.kernel))
    return sketch.graph(sketch.clamp(join(sketch, pool, axis, parts, weights), pool))


def _added(sketch: Sketch, pool: Pool, axis: int, parts: list[int], weights: list[Fraction]) -> int:
    return sketch.add(Add(), *(sketch.scale(x, {}, w) for x, w in zip(parts, weights, strict=True)))


def _paired(
    sketch: Sketch, pool: Pool, axis: int, parts: list[int], weights: list[Fraction]
) -> int:
    """Without an add: put the parts in turns, average each pair, and double it."""
    count = pool.output_shape[axis]
    pairs = sketch.scale(sketch.interleave(parts, axis), {axis: weights * count}, Fraction(1))
    last = [
        sliding(2 * count, 2, 2) if a == axis else unpooled(pool.output_shape[a]) for a in pool.axes
    ]
    return sketch.scale(sketch.pool(pairs, replace(pool, limits=None), last)[0], {}, Fraction(2))


def _two_pools(pool: Pool, stages: Sequence[_Stages]) -> Graph:
    sketch = Sketch(pool)
    (x,) = sketch.pool(0, first_stage(pool), [first for first, _ in stages])
    return sketch.graph(*sketch.pool(x, pool, [second for _, second in stages]))


def _factor(number: int, side: int) -> int:
    return max(d for d in divisors_of(number) if d <= side)


def _blocks(w: Sliding, side: int) -> _Stages | None:
    """Abutting blocks, whose length divides the kernel and the stride."""
    block = _factor(math.gcd(w.kernel, w.stride if w.count > 1 else 0), side)
    return _in_blocks(w, block, block)


def _overlapping_blocks(w: Sliding, side: int) -> _Stages | None:
    """A maximum may see a cell twice, so the blocks need not divide the kernel."""
    paces = divisors_of(w.stride) if w.count > 1 else range(1, side + 1)
    fitting = (p for p in paces if p <= w.kernel and p + w.kernel % p <= side)
    pace = max(fitting, default=1)
    return _in_blocks(w, pace + w.kernel % pace, pace)


def _in_blocks(w: Sliding, block: int, pace: int) -> _Stages | None:
    if pace == 1 or not is_tight(w):
        return None
    first = sliding(w.size, block, pace)
    kernel = (w.kernel - block) // pace + 1
    return first, sliding(first.count, kernel, w.stride // pace if w.count > 1 else 1)


def _halves(w: Sliding, side: int) -> _Stages | None:
    """A maximum at every position, then a maximum of those; they share the padding.

    The steps grow with the kernel, so a few huge windows are left to be pooled one by one.
    """
    if w.kernel <= max(side, 2) or w.before < 0 or 1 < w.count <= w.kernel // side**2:
        return None
    stages = -(-(w.kernel - 1) // max(side - 1, 1))
    reach = (w.kernel - 1) * (stages // 2) // stages
    before, after = (max(pad, 0) * reach // (w.kernel - 1) for pad in (w.before, w.after))
    # However short the axis, the first pool must have a window.
    after = max(after, reach + 1 - before - w.size)
    first = sliding(w.size, reach + 1, 1, (before, after))
    rest = replace(w, size=first.count, counted=(0, first.count), kernel=w.kernel - reach)
    return first, replace(rest, before=w.before - before)


def _spaced_blocks(w: Sliding, side: int) -> _Stages | None:
    """An average at every position, then a dilated average of those that abut."""
    block = _factor(w.kernel, side)
    if is_padded(w) or w.before or not 1 < block < w.kernel or w.stride % block == 0:
        return None
    first = sliding(w.size, block)
    return first, sliding(first.count, w.kernel // block, w.stride, dilation=block, count=w.count)
