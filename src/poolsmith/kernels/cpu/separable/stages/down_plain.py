"""Any windows down the rows: each one's rows are merged, lane by lane."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from poolsmith.core.windows import ceil_div
from poolsmith.kernels.codegen.vector import Int
from poolsmith.kernels.cpu.separable.dimensions import Dim
from poolsmith.kernels.cpu.separable.passes import Pass
from poolsmith.kernels.cpu.separable.rows import RowReader, RowWriter
from poolsmith.kernels.cpu.separable.sizes import Form
from poolsmith.kernels.cpu.separable.stage import Room, Stage
from poolsmith.kernels.cpu.tuning import Tuning


@dataclass(frozen=True)
class DownPlain(Stage):
    """With no dimension to reduce, it copies."""

    flat: bool = False
    """Whether a tile's rows adjoin, where it reads them and where it writes them."""

    def joined_by(
        self, number: int, dims: Sequence[Dim], forms: Sequence[Form], tuning: Tuning
    ) -> Self | None:
        """With one more dimension, if that takes no more loads than a stage of its own."""
        last, others = dims[number], math.prod(dims[n].cells for n in self.dims)
        if all(forms[n].kernel for n in (*self.dims, number)):
            apart = (others + tuning.store_cost) * forms[number].stride + last.cells
            joins = others * last.cells <= min(apart + 1, tuning.most_taps)
        else:
            joins = last.cells * last.count <= 3 * last.size
        return replace(self, dims=(*self.dims, number)) if joins else None

    def fitted(self, room: Room, forms: Sequence[Form]) -> Self:
        if room.mirrored:
            return self.in_whole_pixels(room)
        stage = self.masked_or_narrowed(room)
        return stage if all(forms[n].kernel for n in self.dims) else stage.with_chains(room)

    @property
    def packs_rows(self) -> bool:
        return self.flat

    def emit(self, step: "Pass[DownPlain]") -> None:
        _merge_rows(step)


def _merge_rows(step: Pass[DownPlain]) -> None:
    start, length = (bound * step.tile.pixel for bound in step.runs[-1])
    steps: dict[int, int | None] = {}
    if step.stage.flat:
        start, length = 0, step.runs[-2].length * step.tile.row.extent.size * step.tile.pixel
        steps[len(step.runs) - 2] = None
    elif _fits_registers(step, length):
        _whole_rows(step, list(step.tile.code.cover(start, length, step.stage.pixels, unroll=99)))
        return
    for at in step.rows(steps):
        write = step.sink.writer(at)

        def combine(read: RowReader, taps: int, write: RowWriter = write) -> None:
            lanes = step.stage.pixels if taps else step.widened(length)
            for position, count in step.cover(
                start, length, lanes, step.tile.tuning.most_loads // (taps or 99)
            ):
                write(position, read(position, lanes, count), None, count)

        step.with_rows(at, combine)


def _fits_registers(step: Pass[DownPlain], length: Int) -> bool:
    """Whether a row is known to be a few vectors, under windows that are read in a loop."""
    tile, lanes = step.tile, step.stage.pixels
    if not isinstance(length, int) or step.stage.narrow or not step.outer:
        return False
    machine = tile.code.machine
    vectors = ceil_div(length, lanes) * len(tile.reducer.kinds)
    in_loops = not all(tile.axes[number].form.kernel for number in step.outer)
    plain = in_loops and tile.recipe.arithmetic.key is None
    return plain and vectors <= machine.registers - tile.tuning.spare_registers


def _whole_rows(step: Pass[DownPlain], starts: Sequence[Int]) -> None:
    """One pass down each window, in memory order."""
    fields = len(step.tile.reducer.kinds)
    for at in step.rows():
        write, row = step.sink.writer(at), step.merger(at, True)(starts, step.stage.pixels, None)
        for first, start in zip(range(0, len(row), fields), starts, strict=True):
            write(start, row[first : first + fields])
