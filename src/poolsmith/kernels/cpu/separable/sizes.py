"""What a kernel knows of a pool: the forms that fix its code, and the sizes that it is given.

Dimensions are listed from outermost to innermost in memory. The last is the *row*, along which
vectors run. Where a pooled row has a few interleaved channels, they are its *pixel*.
"""

from typing import Generic, NamedTuple, TypeVar

from poolsmith.kernels.cpu.sources import Edge

N = TypeVar("N")


class Form(NamedTuple):
    """What the code knows of one dimension."""

    pooled: bool = False
    kernel: int = 0
    """0, like the stride, if the windows are known only at run time."""
    stride: int = 0
    dilation: int = 1
    divides: bool = False
    """Whether its windows' divisors vary."""
    unpadded: bool = False
    """Whether every tap of every window is a cell."""
    key_shift: int = 0
    key_bits: int = 0
    """Where an argmax keeps the winning tap along this dimension."""
    edge: Edge | None = None
    """If the dimension has a border, all other facts are those of the positions that it gives."""


class Extent(NamedTuple, Generic[N]):
    """One dimension's sizes. Window o is `(o * pace + start) // scale` up to the same with stop."""

    size: N
    count: N  # type: ignore[assignment]
    pace: N
    start: N
    stop: N
    scale: N
    counted: tuple[N, N]
    strides: tuple[N, ...]
    """In bytes, for each of the recipe's elements."""
    index_weight: N
    factors: N
    """Where this dimension's factors start."""
    border: tuple[N, ...] = ()
    """With an edge: how many cells the dimension has, and the positions before the first."""


class ScratchBuffer(NamedTuple, Generic[N]):
    """Partial results in scratch memory, in accumulators."""

    start: N
    length: N
    strides: tuple[N, ...]


class Tiling(NamedTuple, Generic[N]):
    tiles: tuple[N, ...]
    """Outputs in a tile, for each dimension."""
    counts: tuple[N, ...]
    buffers: tuple[ScratchBuffer[N], ...]
    """What each stage but the last writes."""
    spare: N
    """Where the last stage's copies of its source start."""
    kept: N
    """Where a stage keeps partial results for its own later steps."""
    capacity: N
    """Accumulators in all; the last stage's table follows them."""


class KernelSizes(NamedTuple, Generic[N]):
    extents: tuple[Extent[N], ...]
    tiling: Tiling[N]
    divisor: N
    """The product of the divisors that do not vary."""
    index_offset: N
    channel_weight: N
    input_zero: N
    output_zero: N
    ratio_bits: N
    row_taps: N
    """No window along the row holds more cells."""
    row_ones: tuple[N, N]
    """The elements of the row whose factors are 1."""
    ahead: N
    """Bytes from an input being read to the one to prefetch; 0 for none."""
    interleaved: N
    """1 if a tile's planes should take turns row by row, so that memory serves several at once."""
