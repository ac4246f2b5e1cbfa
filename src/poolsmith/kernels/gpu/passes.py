"""One gather as several kernels, where its windows are too large for one."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from poolsmith.core.windows import whole
from poolsmith.kernels.gpu import mapping as mappings
from poolsmith.kernels.gpu.dimensions import GridAxis, element_strides, unit_windows
from poolsmith.kernels.gpu.endings import Unfinished
from poolsmith.kernels.gpu.gather import Gather
from poolsmith.kernels.gpu.mapping import Mapping
from poolsmith.kernels.gpu.program import Draft
from poolsmith.kernels.gpu.readings import EarlierResults

_MOST_READS_OF_A_CELL = 16


def add_gather(draft: Draft, gather: Gather, pairwise: bool = False) -> None:
    """Choose the threads of a gather whose mapping is still plain, and add its kernels."""
    plain = gather.mapping._replace(merge_cost=gather.algebra.merge_cost)
    if not plain.threads:
        return
    chosen = mappings.choose(plain, pairwise)
    if not pairwise and _is_worth_separating(chosen):
        reduced = max((d for d in plain.dimensions if d.windows.longest > 1), key=lambda d: d.axis)
        first = [d if d is reduced else _left_alone(d, d.windows.size) for d in plain.dimensions]
        rest = [_left_alone(d, d.windows.count) if d is reduced else d for d in plain.dimensions]
        for part in _through_scratch(draft, gather, first, rest):
            add_gather(draft, part)
        return
    if (pieces := mappings.pieces_for(chosen)) == 1:
        draft.add(gather._replace(mapping=chosen))
        return
    unmoved = (0,) * len(plain.sources), (0,) * len(plain.targets)
    first = [GridAxis(unit_windows(pieces), *unmoved), *chosen.dimensions]
    rest = [GridAxis(whole(pieces), *unmoved)]
    rest += [_left_alone(d, d.windows.count) for d in plain.dimensions]
    dealt, merged = _through_scratch(draft, gather, first, rest)
    dealing = dealt.mapping._replace(
        lanes=chosen.lanes, pieces=pieces, merge_cost=chosen.merge_cost
    )
    draft.add(dealt._replace(mapping=dealing))
    add_gather(draft, merged)


def _is_worth_separating(chosen: Mapping) -> bool:
    """Whether threads would read each cell so often that a trip through memory costs less."""
    windowed = [d for d in chosen.dimensions if d.windows.longest > 1]
    reads = math.prod(d.tiles * d.turns * len(d.offsets) for d in windowed)
    cells = math.prod(max(d.windows.size, d.windows.count) for d in windowed)
    return len(windowed) > 1 and reads * min(chosen.merge_cost, 4) > _MOST_READS_OF_A_CELL * cells


def _left_alone(dimension: GridAxis, length: int) -> GridAxis:
    return replace(dimension, windows=unit_windows(length))


def _through_scratch(
    draft: Draft, gather: Gather, first: Sequence[GridAxis], rest: Sequence[GridAxis]
) -> tuple[Gather, Gather]:
    """Two gathers: the first leaves partial results, which the second merges and finishes."""
    plain, kinds = gather.mapping, gather.algebra.kinds
    shape = tuple(d.windows.count for d in first)
    fields = [
        draft.scratch(shape, np.dtype(f"{k.family}{k.size}"), range(len(shape))) for k in kinds
    ]
    buffers = tuple(field.buffer for field in fields)
    strides = [element_strides([f.layout for f in fields], axis) for axis in range(len(shape))]
    writing = tuple(replace(d, target_strides=s) for d, s in zip(first, strides, strict=True))
    reading = tuple(replace(d, source_strides=s) for d, s in zip(rest, strides, strict=True))
    return (
        gather._replace(mapping=Mapping(writing, plain.sources, buffers), ending=Unfinished()),
        gather._replace(mapping=Mapping(reading, buffers, plain.targets), reading=EarlierResults()),
    )
