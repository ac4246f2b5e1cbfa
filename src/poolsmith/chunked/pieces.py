"""What the tasks of a chunked pool do. Each runs the kernels on one thread: Dask has the others."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import product
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from poolsmith import kernels
from poolsmith.core.borders import Bordered
from poolsmith.core.boxes import Box, subscript
from poolsmith.core.dtypes import Array
from poolsmith.core.finish import along, fill_blanks, finish
from poolsmith.core.operations import Operation, Totals
from poolsmith.core.pool import Numbering, Pool, Spec, Windowed, check_specs
from poolsmith.core.quant import Rounding
from poolsmith.core.reductions import NUMPY, Reduction

Partial: TypeAlias = tuple[Array, ...]
"""Of part of each window: its totals, or its selected cell and perhaps that cell's place."""
Intake: TypeAlias = Callable[[Any, str], Array]
"""Gives a chunk as a NumPy array, or refuses it by the name that it is given."""

_NOWHERE = -1


class Read(NamedTuple):
    """Along one axis: a chunk's number, its cells, and those of them that a block reads."""

    chunk: int
    held: range
    wanted: range


class Span(NamedTuple):
    """Along one axis: a block's outputs, what it reads, and which of those reads is the longest."""

    outputs: range
    reads: tuple[Read, ...]
    main: int


class Sharing(NamedTuple):
    """Along one axis: a chunk's cells, and the runs of them that are blocks' main reads or not."""

    held: range
    main: list[range]
    borrowed: list[range]


class Margins(dict[Box, Array]):
    """Copies of what a chunk's neighbours read, so that the chunk itself can be released."""


class FedPool(NamedTuple):
    """A pool, and how its tasks come by its input."""

    pool: Windowed
    intake: Intake
    read: Callable[[Box], Array] | None
    """If there is none, tasks are given chunks."""

    def piece(self, given: Any, held: Box, wanted: Box) -> Array:
        """A box of a chunk, once that is known to be what its Dask array said it would be."""
        if isinstance(given, Margins):
            return given[wanted]
        if self.read is not None:
            return self.read(wanted)
        name = f"the chunk at {tuple(run.start for run in held)}"
        array = self.intake(given, name)
        promised = Spec(tuple(map(len, held)), self.pool.dtype)
        check_specs([name], [Spec(array.shape, array.dtype)], [promised])
        return array[subscript(wanted, held)]


def margins(source: FedPool, sharings: Sequence[Sharing], given: Any) -> Margins:
    held = tuple(sharing.held for sharing in sharings)
    chunk = source.piece(given, held, held)
    runs = [
        [*((run, True) for run in sharing.main), *((run, False) for run in sharing.borrowed)]
        for sharing in sharings
    ]
    copies = Margins()
    for choice in product(*runs):
        box, is_main = zip(*choice, strict=True)
        if not all(is_main):
            copies[box] = chunk[subscript(box, held)].copy("K")
    return copies


def read_block(source: FedPool, spans: Sequence[Span]) -> Any:
    """A block of the result, from one read of each run of its halo."""
    runs = [source.pool.runs(axis, span.outputs) for axis, span in enumerate(spans)]
    return _pool_pieces(
        source.pool, spans, runs, [source.piece(None, box, box) for box in product(*runs)]
    )


def pool_block(source: FedPool, spans: Sequence[Span], *given: Any) -> Any:
    """A block of the result, from the chunks or margins that make up its halo."""
    pairs = zip(product(*(span.reads for span in spans)), given, strict=True)
    runs = [[read.wanted for read in span.reads] for span in spans]
    return _pool_pieces(source.pool, spans, runs, [_piece(source, *pair)[1] for pair in pairs])


def _pool_pieces(
    pool: Windowed, spans: Sequence[Span], runs: Sequence[Sequence[range]], pieces: Sequence[Array]
) -> Any:
    """There is a piece for each choice of one run along every axis."""
    outputs = tuple(span.outputs for span in spans)
    if len(pieces) == 1:
        (x,) = pieces
    else:
        edges = [list(itertools.accumulate(map(len, axis), initial=0)) for axis in runs]
        model = max(pieces, key=np.size, default=np.empty(0))
        x = np.empty_like(model, pool.dtype, shape=[axis[-1] for axis in edges])
        places = product(*([slice(*ends) for ends in itertools.pairwise(axis)] for axis in edges))
        for place, piece in zip(places, pieces, strict=True):
            x[place] = piece
    if isinstance(pool, Pool):
        return _block(_run(_tile(pool, outputs), x))
    tile = pool.tile(outputs, apart=True) if isinstance(pool, Bordered) else pool.tile(outputs)
    return _block(_run(tile, x))


def _piece(source: FedPool, reads: Sequence[Read], given: Any) -> tuple[Box, Array]:
    _, held, wanted = zip(*reads, strict=True)
    return wanted, source.piece(given, held, wanted)


def accumulate(
    source: FedPool, pool: Pool, outputs: Box, reads: Sequence[Read], given: Any
) -> Partial:
    """What one piece of the input adds to the windows of a block."""
    cells, piece = _piece(source, reads, given)
    if not pool.reduction.selects:
        totals = Totals(replace(_tile(pool, outputs, cells), empty=0))
        fields = zip(_run(totals, piece), Totals(pool).outputs, strict=True)
        return tuple(field.astype(spec.dtype, copy=False) for field, spec in fields)
    # Places in a plane rise in scan order, so they settle ties whatever the final numbering is.
    numbering = pool.numbering and Numbering()
    raw = replace(pool, numbering=numbering, rounding=Rounding(), limits=None, empty=0)
    tile = _tile(raw, outputs, cells)
    selected, missing = _run(tile, piece), pool.reduction.missing
    nothing = missing.blank if missing else pool.reduction.identity(pool.dtype)
    for array, never_wins in zip(selected, (nothing, _NOWHERE), strict=False):
        fill_blanks(tile, array, never_wins)
    return selected


def merge(pool: Pool, *partials: Partial) -> Partial:
    """Partial results of the same windows, as one. Their order does not matter."""
    with np.errstate(all="ignore"):
        if pool.numbering is not None:
            return reduce(partial(_better, pool.reduction), partials)
        if pool.reduction.selects and pool.reduction.missing:
            return (reduce(partial(_better_present, pool.reduction), (p[0] for p in partials)),)
        return reduce(partial(pool.reduction.merge, maths=NUMPY), partials)


def finish_block(pool: Pool, outputs: Box, *partials: Partial) -> Any:
    """A block of the result, from partial results that between them cover its windows."""
    tile = pool.tile(outputs)
    merged, count = merge(pool, *partials), len(pool.reduction.merges)
    fields, places = merged[:count], merged[count:]
    # Finishing writes over empty windows, and a task must leave its inputs as they are.
    values = finish(tile, *(field.copy() for field in fields))
    return _block((values, *(_numbered(pool, outputs, place) for place in places)))


def _tile(pool: Pool, outputs: Box, cells: Box | None = None) -> Pool:
    tile = pool.tile(outputs, cells)
    return replace(tile, windows=tuple(windows.placeless() for windows in tile.windows))


def _run(operation: Operation, x: Array) -> tuple[Array, ...]:
    with kernels.threading_as(1):
        return kernels.run(operation, x.astype(operation.inputs[0].dtype, copy=False))


def _block(results: tuple[Array, ...]) -> Any:
    return results if len(results) > 1 else results[0]


def _better(reduction: Reduction, first: Partial, second: Partial) -> Partial:
    """Window by window: the last NaN, or else the first best cell. Missing cells lose."""
    (a, at_a), (b, at_b) = first, second
    earlier = (at_a == _NOWHERE) | ((at_b != _NOWHERE) & (at_b < at_a))
    beats = (reduction.merges[0].ufunc(a, b) != a) & (a == a)
    b_wins = np.where(b != b, (a == a) | (at_b > at_a), beats | ((b == a) & earlier))
    if reduction.missing:
        no_a, no_b = map(reduction.missing.among, (a, b))
        b_wins = np.where(no_b, no_a & earlier, no_a | b_wins)
    return np.where(b_wins, b, a), np.where(b_wins, at_b, at_a)


def _better_present(reduction: Reduction, a: Array, b: Array) -> Array:
    assert reduction.missing is not None
    no_a, no_b = map(reduction.missing.among, (a, b))
    return np.where(no_a, b, np.where(no_b, a, reduction.merges[0].ufunc(a, b)))


def _numbered(pool: Pool, outputs: Box, places: Array) -> Array:
    """Places in a plane, as the pool's own indices."""
    assert pool.numbering is not None
    rank = len(outputs)
    coordinates = [along(a, rank, np.arange(run.start, run.stop)) for a, run in enumerate(outputs)]
    for axis, windows in reversed(list(zip(pool.axes, pool.windows, strict=True))):
        places, cell = np.divmod(places, windows.size)
        if pool.numbering.scope == "window":
            starts = np.array([windows.taps(output).start for output in outputs[axis]])
            cell = (cell - along(axis, rank, starts)) // windows.taps(0).step
        coordinates[axis] = cell
    weights, offset = pool.index_weights()
    indices = np.asarray(offset + sum(w * c for w, c in zip(weights, coordinates, strict=True)))
    fill_blanks(pool.tile(outputs), indices, 0)
    return indices.astype(pool.numbering.dtype)
