"""A window kernel as plain data: the recipe fixes the code, and the sizes arrive at run time.

Dimensions are listed from outermost to innermost in memory. The last is the *row*, along which
vectors run. Where a pooled row has a few interleaved channels, they are its *pixel*.
"""

from typing import Generic, Literal, NamedTuple, TypeAlias, TypeVar

from poolsmith.kernels.codegen.arithmetic import Arithmetic
from poolsmith.kernels.codegen.elements import Element

N = TypeVar("N")

Method: TypeAlias = Literal["across", "blocks", "scan", "slide", "sweep", "shift", "fold", "lookup"]
"""How a stage reduces.

- across: whole rows are combined, lane by lane. With no dimension to reduce, it copies.
- blocks: the same for long windows that overlap, at a constant cost (van Herk).
- scan: that method along the row, with prefixes and suffixes made within vectors.
- slide: short windows slide from row to row, and keep the rows that they share.
- sweep: windows slide along the row in registers, while the other dimensions are combined.
- shift: regular windows along the row, as shifted loads; long ones use levels of partials.
- fold: each window along the row is loaded as vectors and folded to one pixel.
- lookup: short irregular windows along the row, through a table of where each starts.
"""

RADIX = 4
"""Each level of the shift method combines this many partial results of the level below."""
LARGEST_FOLD_GROUP = 8
"""Rows whose vectors the fold method folds together."""
SHORT_ROW = 8
"""Vectors in a row so short that its plane stays cached while a slide takes it by columns."""
LOOKUP_COLUMNS = 4
"""32-bit words for each output in the table of the lookup method."""
LOOKUP_SPARE = 16
"""Entries after those, for the lanes beyond a narrow row."""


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


class Stage(NamedTuple):
    method: Method
    dims: tuple[int, ...]
    """The dimensions that it reduces."""
    pixels: int
    """Pixels in a vector; elements, for a slide and wherever the row is not reduced."""
    levels: int = 0
    reloads: int = 0
    """For a sweep: the taps that its first level loads one by one."""
    period: int = 1
    """For blocks or a scan: every so many windows share their cells."""
    before: int = 0
    """For a sweep or a slide: the padding ahead of the row's first cell."""
    after: int = 0
    """For a slide: the padding behind the row's last cell."""
    band: int = 1
    """For a sweep or a slide: the output rows that are computed together."""
    grouped: bool = False
    """For a fold: whether each row is one short window, and neighbouring rows' results adjoin."""
    flat: bool = False
    """For an across: whether a tile's rows adjoin, where it reads them and where it writes them."""
    wide: int = 0
    """Lanes that no tile's row is shorter than, for a loop that gains from several chains."""
    narrow: bool = False
    """Whether the whole row is shorter than one vector."""

    @property
    def reads_margins(self) -> bool:
        """Whether the rows of scratch memory that it reads must lie between their padding."""
        return self.method == "shift" or self.reloads > 0

    @property
    def lead(self) -> int:
        """Unused places ahead of that padding, which put the row's cells in whole vectors."""
        return -self.before % self.pixels


class Recipe(NamedTuple):
    forms: tuple[Form, ...]
    pixel: int
    stages: tuple[Stage, ...]
    arithmetic: Arithmetic
    elements: tuple[Element, ...]
    """Of the input, the output and any indices."""
    weighted: bool
    """Whether a last array holds a factor for each input position along each dimension."""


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
    """Where this dimension's weights start."""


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
    """Where the shift method's levels start."""
    kept: N
    """Where a stage keeps partial results for its own later steps."""
    capacity: N
    """Accumulators in all; the lookup table follows them."""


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
    """The elements of the row whose weights are 1."""
    ahead: N
    """Bytes from an input being read to the one to prefetch; 0 for none."""
    interleaved: N
    """1 if a tile's planes should take turns row by row, so that memory serves several at once."""
