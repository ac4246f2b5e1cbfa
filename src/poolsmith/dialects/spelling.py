"""Trying a pool's attributes in another dialect."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from poolsmith.core.dtypes import Shape
from poolsmith.core.errors import PoolingError
from poolsmith.core.pool import Pool
from poolsmith.core.windows import Sliding, Windows, ceil_div
from poolsmith.dialects.common import Axis
from poolsmith.dialects.definition import Call, Definition, Doubts
from poolsmith.dialects.registry import define, operators


class Attempt(NamedTuple):
    """An operator of the other dialect, and what it means in that dialect's default layout."""

    definition: Definition
    pool: Pool
    doubts: Doubts
    caveats: tuple[str, ...] = ()


def attempts(
    dialect: str, pool: Pool, call: Call, axes: Sequence[Axis]
) -> Iterator[Attempt | PoolingError]:
    """Every way in which a dialect takes these axes, or refuses them, in a fixed order."""
    for operator in operators(dialect).values():
        shape = _batched(pool, operator.channels_last)
        moved = replace(call, shape=shape, return_indices=pool.numbering is not None)
        for attributes in operator.spellings(pool, axes):
            try:
                definition = define(dialect, operator.name, (), attributes)
                described = definition.outline(moved)
                if obstacle := definition.obstacle(moved) or definition.fault(moved):
                    raise PoolingError(obstacle)
                if not isinstance(described, Pool):
                    raise PoolingError(f"{dialect} fills the padding from the input")
                yield Attempt(
                    definition, described, definition.doubts(moved), (*definition.caveats(moved),)
                )
            except PoolingError as refusal:
                yield refusal


def _batched(pool: Pool, channels_last: bool) -> Shape:
    """The pool's input with a batch and channels, as every dialect takes it."""
    *outer, channels = [n for axis, n in enumerate(pool.shape) if axis not in pool.axes] or [1]
    batch, sizes = math.prod(outer), [windows.size for windows in pool.windows]
    return (batch, *sizes, channels) if channels_last else (batch, channels, *sizes)


def as_given(windows: Windows) -> Axis:
    """The attributes that made these windows; for adaptive ones, the usual fixed window."""
    if isinstance(windows, Sliding):
        after = windows.asked.after if windows.asked else max(windows.after, 0)
        return Axis(windows.kernel, windows.stride, (windows.before, after), windows.dilation)
    count = max(windows.count, 1)
    stride = max(windows.size // count, 1)
    return Axis(max(windows.size - (count - 1) * stride, 1), stride)


def alternatives(windows: Windows) -> list[Axis]:
    """Attributes that may give the same cells as these windows, those given first."""
    given = as_given(windows)
    found = [given]
    for kernel, stride, before, dilation in _shapes(windows, given):
        span = (kernel - 1) * dilation + 1
        overhang = (windows.count - 1) * stride - before + span - windows.size
        for after in (given.pads[1], before, overhang, 0, overhang + stride):
            if min(before, after) >= 0 and kernel > 0:
                found.append(Axis(kernel, stride, (before, after), dilation))
    return list(dict.fromkeys([*found, given._replace(pads=(0, 0))]))


def _shapes(windows: Windows, given: Axis) -> Iterator[tuple[int, int, int, int]]:
    """Kernel, stride, leading pad and dilation. Clipped windows leave some of them free."""
    yield given.kernel, given.stride, given.pads[0], given.dilation
    if not windows.count:
        return
    size, last = windows.size, windows.count - 1
    first, final = windows.cells(0), windows.cells(last)
    if not first or not final:
        return
    if not last:  # one window's stride is free, and so is the side on which it counts padding
        yield given.kernel, size + given.kernel, given.pads[0], given.dilation
        yield windows.divisor(0), size + given.kernel, 0, given.dilation
    dilation = max((c.step for c in (first, final) if len(c) > 1), default=1)
    second, penult = windows.cells(min(1, last)), windows.cells(max(last - 1, 0))
    least = max(final[0], size - 1 - first[-1])
    # The shortest stride at which equal pads on both sides give this many windows.
    even = abs(size - 1 - first[-1] - final[0]) + 1
    seen = second.stop - first.stop, final.start - penult.start
    strides = [given.stride, *seen, least, even, ceil_div(size, windows.count), size, 1]
    for stride in dict.fromkeys(stride for stride in strides if stride > 0):
        before = last * stride - final[0]
        kernel = (first[-1] + before) // dilation + 1
        yield kernel, stride, before, dilation
        if first[-1] == size - 1:  # every window reaches the end, so it can be longer
            yield 2 * before + size - last * stride, stride, before, dilation
        if final[0] == 0:  # every window reaches the start, so it can begin earlier
            before = max(last * stride + first[-1] + 1 - size, before)
            yield first[-1] + 1 + before, stride, before, dilation
