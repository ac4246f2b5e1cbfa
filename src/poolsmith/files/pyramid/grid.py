"""The blocks in which a pyramid's input is read, and the chunks of its levels."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from poolsmith.core.dtypes import Shape
from poolsmith.core.pool import Spec
from poolsmith.core.windows import ceil_div
from poolsmith.files import blocks

CHUNK_SIDES = {0: 1, 1: 2**18, 2: 512, 3: 64}
"""By the number of axes of space."""
_LARGE_BLOCK_BYTES = 64 * 2**20


class Grid(NamedTuple):
    block: Shape
    """What a task reads. It holds whole chunks of the input, and gives whole ones of level 1."""
    chunk: Shape

    @classmethod
    def plan(
        cls, spec: Spec, factors: Mapping[int, int], stored: Shape, fastest_first: Sequence[int]
    ) -> "Grid":
        """For an input in chunks of the shape `stored`, and level 1's factor along each axis."""
        halved = [axis for axis in factors if spec.shape[axis] > 1]
        sides = dict.fromkeys(halved, CHUNK_SIDES[len(halved)])
        while True:
            axes = [
                _along(n, stored[a], sides.get(a), factors.get(a, 1))
                for a, n in enumerate(spec.shape)
            ]
            block, chunk = zip(*axes, strict=True)
            if math.prod(block) * spec.dtype.itemsize <= _LARGE_BLOCK_BYTES:
                break
            # The input's chunks are long and thin, as whole planes are. The output's follow suit.
            thin = [
                a for a in halved if sides[a] > 1 and block[a] > math.lcm(stored[a], factors[a])
            ]
            if not thin:
                break
            sides[max(thin, key=lambda a: block[a] / stored[a])] //= 2
            for axis in halved:
                if stored[axis] >= 4 * sides[axis]:
                    sides[axis] = sides[axis] * 3 // 2
        most = blocks.BLOCK_BYTES // spec.dtype.itemsize
        block = blocks.grown(block, spec.shape, fastest_first, most)
        blocks.require_few_enough(spec.shape, block)
        return cls(block, chunk)


def _along(length: int, stored: int, side: int | None, factor: int) -> tuple[int, int]:
    """A block's length and a chunk's, along one axis. `side` is wanted for one of space."""
    if side is None:
        return min(stored, length), 1
    unit = math.lcm(stored, factor)
    block = ceil_div(factor * side, unit) * unit
    if block >= length:
        return length, side
    half = block // factor
    counts = range(1, half // side + 2)
    near = [half // n for n in counts if half % n == 0]
    return block, min(near, key=lambda chunk: abs(math.log(chunk / side)))
