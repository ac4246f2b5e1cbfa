"""A pool of a chunked array, as a Dask graph. Imported only once there is such an array.

Each block of the result is made in one of two ways. Where windows are small beside the chunks,
one task gathers the block's halo and pools it. Where they span many chunks, each chunk is
reduced on its own, and the partial results are merged in a tree.

What a block reads is worked out for each axis alone. A task holds one shared entry for each axis,
and makes its boxes from them when it runs, so that a graph costs little more than its edges.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise, product
from operator import getitem
from typing import Any, TypeGuard

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from dask.tokenize import tokenize

from poolsmith import kernels
from poolsmith.chunked import pieces
from poolsmith.chunked.pieces import FedPool, Read, Sharing, Span
from poolsmith.core.dtypes import Array, Shape
from poolsmith.core.pool import Pool, Windowed
from poolsmith.core.windows import Sliding, Windows, ceil_div

__all__ = ["Chunked", "pooled"]

_MOST_GATHERED = 4
"""The most chunks' worth of one window that a task may hold."""
_STRONG_SHRINKING = 64
"""From this many cells to an output, partial results are cheaper to move than the cells."""
_FAN_IN = 8


def _as_it_is(chunk: Any, name: str) -> Any:
    return np.asarray(chunk)


@dataclass(frozen=True)
class Chunked:
    """An input in chunks: a Dask array, or a function that reads any box of one."""

    chunks: tuple[tuple[int, ...], ...]
    name: str
    data: Any
    """A function is called inside each task that needs a chunk, so no chunk waits in memory."""
    any_box_is_cheap: bool = False
    """Whether the function reads a box across chunks for no more than its size."""
    intake: pieces.Intake = _as_it_is


def pooled(pool: Windowed, source: Chunked) -> tuple[Any, ...]:
    """The pool's outputs, as Dask arrays in this machine's byte order."""
    kernels.require_kernel(pool)  # now, not once the graph runs
    if 0 in pool.output_shape:
        return tuple(da.empty(shape, dtype=dtype, chunks=-1) for shape, dtype in pool.outputs)
    token = tokenize(source.name, source.chunks, repr(pool))
    name = f"pool-{token}"
    builder = _Builder(pool, source, name)
    tasks = builder.tree(pool) if _wants_tree(pool, source) else builder.gathering()
    upstream = [] if callable(source.data) else [source.data]
    graph = HighLevelGraph.from_collections(name, {t.key: t for t in tasks}, upstream)
    chunks = tuple(tuple(len(span.outputs) for span in spans) for spans in builder.spans)
    result = da.Array(graph, name, chunks, dtype=pool.result_type)
    if len(pool.outputs) == 1:
        return (result,)
    return tuple(
        result.map_blocks(getitem, which, meta=np.empty((0,) * len(shape), dtype))
        for which, (shape, dtype) in enumerate(pool.outputs)
    )


def _output_runs(windows: Windows | None, edges: list[int]) -> list[range]:
    """Along one axis, the outputs of each block: about those whose windows start in one chunk."""
    if windows is None:
        return [range(start, stop) for start, stop in pairwise(edges) if stop > start]
    # Counting from the first window, not the first cell, keeps even chunks even under padding.
    outputs, first = range(windows.count), windows.taps(0).start
    inner = [
        min(ceil_div(edge, windows.stride), windows.count)
        if isinstance(windows, Sliding)
        else bisect_left(outputs, first + edge, key=lambda output: windows.taps(output).start)
        for edge in edges[1:-1]
    ]
    return [range(*ends) for ends in pairwise(sorted({0, *inner, windows.count}))]


def _spans(pool: Windowed, axis: int, lengths: Sequence[int]) -> list[Span]:
    """Along one axis, what each block reads from each chunk."""
    edges = [0, *accumulate(lengths)]
    held = [range(*ends) for ends in pairwise(edges)]
    spans = []
    for outputs in _output_runs(dict(zip(pool.axes, pool.windows, strict=True)).get(axis), edges):
        reads = (
            Read(i, held[i], range(max(cells.start, edges[i]), min(cells.stop, edges[i + 1])))
            for cells in pool.runs(axis, outputs)
            for i in range(bisect_right(edges, cells.start) - 1, bisect_left(edges, cells.stop))
        )
        filled = tuple(read for read in reads if read.wanted)
        main = max(range(len(filled)), key=lambda place: len(filled[place].wanted), default=0)
        spans.append(Span(outputs, filled, main))
    return spans


def _wants_tree(pool: Windowed, source: Chunked) -> TypeGuard[Pool]:
    if not isinstance(pool, Pool) or not pool.reduction.merges:
        return False
    if pool.reduction.selects and len(pool.reduction.merges) > 1:
        return False  # a piece's selected cell does not say how many were present
    spanned = 1
    for axis, windows in zip(pool.axes, pool.windows, strict=True):
        span = min((windows.longest - 1) * windows.taps(0).step + 1, windows.size)
        spanned *= ceil_div(span * len(source.chunks[axis]), max(windows.size, 1))
    shrinks = math.prod(pool.shape) >= _STRONG_SHRINKING * math.prod(pool.output_shape)
    return spanned > (1 if shrinks else _MOST_GATHERED)


class _Builder:
    """The tasks of one pool."""

    def __init__(self, pool: Windowed, chunked: Chunked, name: str) -> None:
        self.spans = [_spans(pool, axis, lengths) for axis, lengths in enumerate(chunked.chunks)]
        self._chunked, self._name = chunked, name
        read = chunked.data if callable(chunked.data) else None
        self._source = FedPool(pool, chunked.intake, read)
        self._pool_block = partial(pieces.pool_block, self._source)
        # For each chunk, a task's argument for it: None where the task reads for itself.
        self._chunks = {
            index: None if read else TaskRef((chunked.name, *index))
            for index in product(*(range(len(lengths)) for lengths in chunked.chunks))
        }

    def gathering(self) -> Iterator[Task]:
        if self._chunked.any_box_is_cheap:
            read_block = partial(pieces.read_block, self._source)
            for key, spans in self._blocks():
                yield Task(key, read_block, spans)
            return
        lenders = self._chunks.copy()
        for index, task in self._margins():
            lenders[index] = task.ref()
            yield task
        for key, spans in self._blocks():
            indices = product(*([read.chunk for read in span.reads] for span in spans))
            main = tuple(span.reads[span.main].chunk for span in spans if span.reads)
            given = [(self._chunks if index == main else lenders)[index] for index in indices]
            yield Task(key, self._pool_block, spans, *given)

    def tree(self, pool: Pool) -> Iterator[Task]:
        reduce_piece = partial(pieces.accumulate, self._source, pool)
        merge = partial(pieces.merge, pool)
        accumulating, merging = f"accumulate-{self._name}", f"merge-{self._name}"
        for key, spans in self._blocks():
            place, outputs = key[1:], tuple(span.outputs for span in spans)
            parts = [
                (reads, self._chunks[tuple(read.chunk for read in reads)])
                for reads in product(*(span.reads for span in spans))
            ]
            if len(parts) < 2:
                yield Task(key, self._pool_block, spans, *(chunk for _, chunk in parts))
                continue
            level = [
                Task((accumulating, *place, number), reduce_piece, outputs, *part)
                for number, part in enumerate(parts)
            ]
            while len(level) > _FAN_IN:
                yield from level
                refs = [task.ref() for task in level]
                level = [
                    Task((merging, *place, len(refs), i), merge, *refs[i : i + _FAN_IN])
                    for i in range(0, len(refs), _FAN_IN)
                ]
            yield from level
            last = partial(pieces.finish_block, pool, outputs)
            yield Task(key, last, *(task.ref() for task in level))

    def _blocks(self) -> Iterator[tuple[tuple[Any, ...], tuple[Span, ...]]]:
        keys = product([self._name], *(range(len(spans)) for spans in self.spans))
        return zip(keys, product(*self.spans), strict=True)

    def _margins(self) -> Iterator[tuple[Shape, Task]]:
        """Tasks that copy what blocks borrow from a chunk, where that is well under all of it."""
        sharings = list(map(_sharings, self.spans, self._chunked.chunks))
        # A box is borrowed unless it is its block's main one along every axis.
        held = _box_sizes(sharings, lambda sharing: [sharing.held])
        main = _box_sizes(sharings, lambda sharing: sharing.main)
        read = _box_sizes(sharings, lambda sharing: sharing.main + sharing.borrowed)
        thin = np.argwhere((read > main) & (2 * (read - main) <= held))
        copy, name = partial(pieces.margins, self._source), f"margins-{self._name}"
        for index in map(tuple, thin.tolist()):
            lent = tuple(map(getitem, sharings, index))
            yield index, Task((name, *index), copy, lent, self._chunks[index])


def _sharings(spans: Sequence[Span], lengths: Sequence[int]) -> list[Sharing]:
    """Along one axis, what the blocks read from each chunk."""
    sharings = [Sharing(range(*ends), [], []) for ends in pairwise([0, *accumulate(lengths)])]
    for span in spans:
        for place, read in enumerate(span.reads):
            sharing = sharings[read.chunk]
            (sharing.main if place == span.main else sharing.borrowed).append(read.wanted)
    return sharings


def _box_sizes(
    sharings: Sequence[Sequence[Sharing]], runs: Callable[[Sharing], list[range]]
) -> Array:
    """For each chunk, the cells in all the boxes that these runs make."""
    lengths = ([sum(map(len, runs(sharing))) for sharing in axis] for axis in sharings)
    return np.asarray(math.prod(np.ix_(*lengths)))
