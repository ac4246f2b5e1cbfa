"""Turning runs of cells into lanes, and back, within registers."""

import itertools
from collections.abc import Callable, Sequence

from poolsmith.kernels.codegen.code import Code
from poolsmith.kernels.codegen.vector import Int, Kind, Value, join

_SHUFFLED_BYTES = 16  # every processor shuffles cheaply within so many


def block_cells(kind: Kind, lanes: int) -> int:
    """The cells of each lane that are transposed at once."""
    return min(max(_SHUFFLED_BYTES // kind.size, 1), lanes)


def into_lanes(code: Code, kind: Kind, lanes: int, run_at: Callable[[int], Int]) -> list[Value]:
    """A vector for each of a block's cells, given the address of each lane's run of them."""
    cells = block_cells(kind, lanes)
    return as_lanes([code.load(run_at(lane), kind, cells) for lane in range(lanes)])


def out_of_lanes(code: Code, block: Sequence[Value], run_at: Callable[[int], Int]) -> None:
    for lane, run in enumerate(as_runs(block)):
        code.store(run_at(lane), run)


def as_lanes(runs: Sequence[Value]) -> list[Value]:
    """From each lane's run of cells, a vector for each cell."""
    cells = runs[0].lanes
    return _transposed([join(runs[first::cells]) for first in range(cells)])


def as_runs(block: Sequence[Value]) -> list[Value]:
    cells, turned = len(block), _transposed(block)
    starts = range(0, block[0].lanes, cells)
    return [vector.pick(range(lane, lane + cells)) for lane in starts for vector in turned]


def _transposed(vectors: Sequence[Value]) -> list[Value]:
    """Each square of lanes, by interleaving the vectors' first half with the second, log times."""
    side, lanes, half = len(vectors), vectors[0].lanes, len(vectors) // 2
    squares = list(itertools.product(range(0, lanes, side), range(half), (0, lanes)))
    for _ in range(side.bit_length() - 1):
        vectors = [
            a.pick([square + part + lane + which for square, lane, which in squares], b)
            for a, b in zip(vectors[:half], vectors[half:], strict=True)
            for part in (0, half)
        ]
    return list(vectors)
