"""What a stage is, and what it is told when it chooses its form, its tile and its widths.

A stage reduces some of a tile's dimensions: *down* the rows, lane by lane, or *along* the row.
"""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

from poolsmith.core.windows import ceil_div
from poolsmith.kernels.cpu.separable.dimensions import Dim
from poolsmith.kernels.cpu.separable.sizes import Extent, Form
from poolsmith.kernels.cpu.tuning import PAGE, Tuning

SLACK = 256
"""Accumulators after each buffer, for vectors that run over its end."""
LEAST_SHARE = 8
"""Where a row is cut, even its last tile has one in this many of a whole tile's outputs."""


class Traits(NamedTuple):
    """What the choice of stages depends on, beside the dimensions."""

    tuning: Tuning
    pixel: int
    lanes: int
    """Accumulators in a vector."""
    registers: int
    idempotent: bool
    has_keys: bool
    fields: int
    """Of a partial result."""
    costly_loads: bool
    """Whether an input should be loaded only once: it is strided, or raised to a power."""
    mirrored: bool
    """Whether the input's rows hold neighbours in another order."""
    converts: bool
    """Whether a cell must be converted before it can be merged."""
    scaled: bool
    """Whether each cell is multiplied by a factor."""
    dense_output: bool
    result_size: int
    dear_shifts: bool
    widest_ring: int

    @property
    def pixels(self) -> int:
        """The fewest pixels that make whole vectors, or nearly."""
        if self.pixel == 3:
            return max(self.lanes // 2, 1)
        return power_of_two(self.lanes // self.pixel)


class TileDraft(NamedTuple):
    """A tile whose lengths are being chosen."""

    tuning: Tuning
    extents: Sequence[Extent[int]]
    forms: Sequence[Form]
    stages: Sequence["Stage"]
    pixel: int
    outputs: list[int]
    """Along each dimension, so far."""

    def overlap(self, number: int) -> int:
        """The outputs' worth of cells that neighbouring tiles share."""
        extent = self.extents[number]
        return max((extent.stop - extent.start - 1) // extent.pace, 0)

    def worthwhile(self, number: int, least: int) -> int:
        """At least `least` outputs; along the row, whole steps that are long enough to stream."""
        if number < len(self.outputs) - 1:
            return least
        stages, has_ring = self.stages, self.stages[-1].ring_rows(self.forms) > 0
        widest = max(stage.widest_step(self.tuning) for stage in stages)
        # A ring holds several rows, and each further stage multiplies those of the one before.
        share = self.pixel * (4 if has_ring or len(stages) > 2 else 1)
        if not self.forms[-1].pooled and (len(stages) > 1 or has_ring):
            share = 16  # channels multiply the partial results of every pooled dimension
        return ceil_div(max(least, self.tuning.shortest_row // share, 2 * widest), widest) * widest


class Room(NamedTuple):
    """The runs that a stage's vectors must cover."""

    traits: Traits
    shortest: int
    """No run is shorter: in pixels if the stage reduces the row, and else in elements."""
    tile: int
    """The elements in a whole tile's row."""
    dense: bool
    may_mask: bool
    """Whether a vector may be longer than its run."""
    mirrored: bool = False
    """Whether it reads neighbours in another order, which takes vectors of whole pixels."""

    @property
    def lanes(self) -> int:
        """The most that a vector may have, without a mask."""
        whole = self.dense or self.mirrored
        return self.shortest if whole else min(self.shortest, self.traits.tuning.strided_lanes)


@dataclass(frozen=True)
class Stage:
    dims: tuple[int, ...]
    """The dimensions that it reduces."""
    pixels: int
    """Pixels in a vector; elements, wherever each lane is a window of its own."""
    _: KW_ONLY
    narrow: bool = False
    """Whether the whole row is shorter than one vector."""
    wide: int = 0
    """Lanes that no tile's row is shorter than, for a loop that gains from several chains."""

    interleaves_planes: ClassVar[bool] = False
    """Whether it gains by taking a tile's planes in turns, row by row."""

    def emit(self, step: Any) -> None:
        """The code of one `Pass`."""
        raise NotImplementedError

    def prepare_columns(self, tile: Any) -> None:
        """For the last of several stages: code for the scratch that tiles of one column share."""

    def needs_scratch_source(self, row: Dim) -> bool:
        """Whether it cannot read the input itself."""
        return False

    def streams(self, dims: Sequence[Dim], forms: Sequence[Form]) -> int:
        """How many rows it reads at once that lie far apart."""
        far = (n for n in self.dims if forms[n].kernel and abs(dims[n].strides[0]) > PAGE // 2)
        return math.prod(dims[n].cells for n in far)

    def reads_whole_pixels(self, traits: Traits) -> bool:
        """Whether each of its loads starts and ends with a pixel, as a mirrored row needs."""
        return True

    def fitted(self, room: Room, forms: Sequence[Form]) -> Self:
        """The same stage, with vectors no longer than its shortest run."""
        return self.with_pixels(min(self.pixels, power_of_two(room.lanes)))

    def with_pixels(self, pixels: int) -> Self:
        return self if pixels == self.pixels else replace(self, pixels=pixels)

    def in_whole_pixels(self, room: Room) -> Self:
        pixel = room.traits.pixel
        most = self.pixels if pixel == 3 else room.traits.tuning.chains * self.pixels // pixel
        return self.with_pixels(pixel * power_of_two(min(room.shortest // pixel, most)))

    def masked_or_narrowed(self, room: Room) -> Self:
        if not (room.may_mask and 1 < room.shortest < self.pixels):
            return self.with_pixels(min(self.pixels, power_of_two(room.lanes)))
        pixels = min(max(power_of_two(2 * room.shortest - 1), 8), self.pixels)
        return replace(self, pixels=pixels, narrow=room.shortest < pixels)

    def with_chains(self, room: Room) -> Self:
        if not room.dense or room.traits.fields > 1:
            return self
        most = room.traits.tuning.chains * self.pixels
        return replace(self, wide=min(most, max(power_of_two(room.lanes), self.pixels)))

    def least_outputs(self, number: int, draft: TileDraft, least: int) -> int:
        """The fewest that are worth a tile along one of its dimensions. Tiles are multiples."""
        return draft.worthwhile(number, least)

    def widest_step(self, tuning: Tuning) -> int:
        return self.pixels * tuning.chains

    def kept(self, draft: TileDraft) -> int:
        """The accumulators that it keeps for its own later steps, from `Tiling.kept` on."""
        return 0

    def ring_rows(self, forms: Sequence[Form]) -> int:
        """How many of those are whole rows, which limits the length of a tile's row."""
        return 0

    def table_bytes(self, outputs: int) -> int:
        """What it needs after all the accumulators, for a tile's row of this length."""
        return 0

    @property
    def source_copies(self) -> int:
        """Further buffers of its source's size, from `Tiling.spare` on."""
        return 0

    @property
    def margin(self) -> int | None:
        """If the rows that it reads from scratch must lie between their padding: the unused
        places ahead of that, which put the rows' cells in whole vectors."""
        return None

    @property
    def packs_rows(self) -> bool:
        """Whether the rows that it writes to scratch must adjoin."""
        return False

    @property
    def vector_dims(self) -> int:
        """How many of the last dimensions its results' vectors may run along."""
        return 1


def power_of_two(limit: int) -> int:
    """The largest that is at most `limit`, but at least 1."""
    return 1 << max(limit.bit_length() - 1, 0)


def widest_cover(length: int, lanes: int, most: int) -> int:
    """The best multiple of `lanes` to cover a row with. The last step repeats some work."""
    widths = range(lanes, max(most, lanes) + 1, lanes)
    return min(widths, key=lambda width: ceil_div(length, width) * (2 * width + lanes))


def spaced(length: int) -> int:
    return ceil_div(length, SLACK) * SLACK + SLACK
