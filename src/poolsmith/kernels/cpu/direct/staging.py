"""How a tile's cells lie in scratch memory, where every tap is a load at a fixed offset.

Usually lanes are neighbouring columns, and windows share work *down* the rows:

    row 0   a b c d e f        a tap is a shifted load: b c d e
    row 1   g h i j k l

Long windows along the row, and wide strides, are *transposed*. Each lane is then a tile of its own,
each cell is a whole vector, and the row is the axis down which windows share work:

    cell 0  a g m s
    cell 1  b h n t
"""

import math
from typing import NamedTuple

import numpy as np

from poolsmith.core.dtypes import Array
from poolsmith.core.windows import ceil_div
from poolsmith.kernels.cpu.direct.axes import Form

_SPARE_CELLS = 16


class Block(NamedTuple):
    """The outputs that a combiner makes together, whatever the size of the tile."""

    rows: int
    vectors: int = 1
    row: int = 0
    """The elements that a tile's row should have, even if the cache cannot hold its window."""
    reach: int = 0
    """The elements of a row that one step loads, if it gains by loading them in place."""
    sweeps: bool = False
    """Whether those steps cover the tile's cells, and not its outputs."""
    shifts: bool = False
    """Whether it waits for loads, and so has time to shift some taps out of others."""


class Staging(NamedTuple):
    """Offsets count elements. Along the outer axes a tile holds only the cells that taps meet."""

    forms: tuple[Form, ...]
    pixel: int
    lanes: int
    transposed: bool
    rows: int
    """A tile's outputs down the rows, or along the row if it is transposed."""
    columns: int
    """Its outputs along the row, if it is not. Along any other axis it has one."""
    in_place: bool = False
    """Whether taps load from the input itself, so that only cells near a border are staged."""
    inside: bool = False
    """Whether its windows are also blocks within the input, so that nothing is."""

    @property
    def overlaps(self) -> bool:
        return any(form.span > form.stride for form in self.forms)

    @property
    def down(self) -> int:
        """The axis along which windows share work."""
        return len(self.forms) - (1 if self.transposed else 2)

    @property
    def period(self) -> int:
        """A tile's rows are every so many outputs: those whose dilated windows share cells."""
        form = self.forms[self.down]
        return 1 if self.transposed else form.dilation // math.gcd(form.stride, form.dilation)

    @property
    def form(self) -> Form:
        """The windows down the staged rows."""
        form = self.forms[self.down]
        if self.transposed:
            return form
        return Form(form.kernel, form.stride * self.period // form.dilation)

    @property
    def height(self) -> int:
        return (self.rows - 1) * self.form.stride + self.form.span

    @property
    def step(self) -> int:
        """The outputs' elements in a vector. A stride keeps pixels whole."""
        strided = not self.transposed and self.forms[-1].stride > 1
        return self.lanes // self.pixel * self.pixel if strided else self.lanes

    @property
    def width(self) -> int:
        """The elements of a staged row that are used, in whole vectors."""
        if self.transposed:
            return self.pixel * self.lanes
        cells = (self.columns - 1) * self.forms[-1].stride + self.forms[-1].span
        return ceil_div(cells * self.pixel, self.lanes) * self.lanes

    @property
    def pitch(self) -> int:
        if self.transposed:
            return self.width
        # An odd count of vectors spreads the rows over the cache's sets.
        return (self.width // self.lanes + self.forms[-1].stride + 1 | 1) * self.lanes

    @property
    def slab(self) -> int:
        """From one tap to the next along the innermost of the other axes."""
        return (self.height + (_SPARE_CELLS if self.transposed else 1)) * self.pitch

    @property
    def slabs(self) -> int:
        return math.prod(form.kernel for form in self.forms[: self.down])

    @property
    def plane(self) -> int:
        """The elements of one field."""
        return self.slabs * self.slab + 2 * _SPARE_CELLS * self.lanes

    @property
    def across(self) -> range:
        """The offsets of the taps along a staged row."""
        form = Form() if self.transposed else self.forms[-1]
        return range(0, form.span * self.pixel, form.dilation * self.pixel)

    def patch(self) -> list[int]:
        """The offsets of a window's taps in its first row."""
        return [slab * self.slab + tap for slab in range(self.slabs) for tap in self.across]

    def arranged(self, mask: bytes | None) -> Array:
        """A mask in the axes' order, with an axis for its rows and one for their patch."""
        shape = self.slabs, self.form.kernel, len(self.across)
        kept = np.ones(shape, bool) if mask is None else np.frombuffer(mask, bool).reshape(shape)
        return kept.swapaxes(0, 1).reshape(self.form.kernel, -1)

    def taps(self, mask: bytes | None) -> list[int]:
        """The offsets of all a window's taps."""
        rows, places = np.nonzero(self.arranged(mask))
        offsets: list[int] = (
            rows * self.form.dilation * self.pitch + np.array(self.patch())[places]
        ).tolist()
        return offsets

    def chords(self, mask: bytes | None) -> list[tuple[int, int, int]]:
        """A window as runs down the rows: each one's offset in the first row, start and stop."""
        changes = np.diff(self.arranged(mask).T, axis=1, prepend=False, append=False)
        places, ends = np.nonzero(changes)
        offsets = np.array(self.patch())[places[::2]]
        return list(zip(offsets.tolist(), ends[::2].tolist(), ends[1::2].tolist(), strict=True))
