"""From a combiner and its arrays' layouts to a staging, and a launch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from poolsmith.core.borders import Bordered
from poolsmith.core.pool import Windowed
from poolsmith.core.windows import Sliding, ceil_div
from poolsmith.kernels.codegen.machine import Machine
from poolsmith.kernels.codegen.vector import Kind
from poolsmith.kernels.cpu.direct.axes import Axis, axes_of, elements_of
from poolsmith.kernels.cpu.direct.kernel import DirectKernel, DirectSizes, Fill
from poolsmith.kernels.cpu.direct.staging import Staging
from poolsmith.kernels.cpu.direct.tile import Combiner
from poolsmith.kernels.cpu.runtime.host import host
from poolsmith.kernels.cpu.runtime.launch import Launch, Work
from poolsmith.kernels.cpu.separable.stage import power_of_two
from poolsmith.kernels.cpu.tuning import tuning_for
from poolsmith.kernels.layout import Layout

LONGEST_UPRIGHT = 12  # of a lone row's overlap: beyond it, sharing work repays a transposition
_SHRINKINGS = [(1, 1), (2, 1), (4, 1), *((8, 1 << power) for power in range(7))]
"""For a huge window: how many times smaller a tile is made, and then a vector."""


class Arrangement(NamedTuple):
    """What is settled before a combiner is chosen. Its staging has a tile of one window."""

    axes: list[Axis]
    staging: Staging
    layouts: Sequence[Layout]
    machine: Machine

    @classmethod
    def of(
        cls, operation: Windowed, layouts: Sequence[Layout], kind: Kind, longest_upright: float
    ) -> "Arrangement":
        """A lone row whose windows overlap by more than `longest_upright` cells is transposed."""
        machine = host()
        lanes, tuning = max(machine.vector_bits // kind.bits, 1), tuning_for(machine)
        axes, pixel = axes_of(operation, layouts, lanes, tuning.chains * lanes)
        *outer, row = forms = tuple(axis.form() for axis in axes)
        overlap = row.span > row.stride
        longest = tuning.longest_upright_stride if overlap else tuning.longest_upright_block
        wide = row.stride > 1 and (row.stride > longest or 2 * pixel > lanes)
        alone = (
            all(form.kernel == 1 for form in outer) and row.kernel - row.stride >= longest_upright
        )
        return cls(axes, Staging(forms, pixel, lanes, wide or alone, 1, 1), layouts, machine)

    def over(self, tile: Windowed) -> "Arrangement":
        """The same for a tile of the operation, which has all of each axis that is not pooled."""
        inner, borders = (tile.inner, tile.borders) if isinstance(tile, Bordered) else (tile, ())
        axes = [
            axis
            if (n := axis.number) is None
            else axis._replace(
                size=tile.shape[tile.axes[n]],
                windows=inner.windows[n],
                border=axis.border and borders[n],
            )
            for axis in self.axes
        ]
        return self._replace(axes=axes)

    def launch(self, combiner: Combiner, fill: Fill, cost: float, tables: int = 0) -> Launch:
        """`cost` is about the operations for each output."""
        source, result = elements_of(self.axes[-1], self.staging.pixel, self.layouts)
        for times in _SHRINKINGS:
            staging = self._tiled(combiner, *times)
            kernel = DirectKernel(staging, combiner, source, result, fill, tables)
            scratch = 0 if staging.inside else kernel.places.own + combiner.scratch_bytes(staging)
            if scratch <= tuning_for(self.machine).most_staged:
                break
        sizes = self._sizes(staging, combiner.block(staging).rows)
        cells = math.prod(axis.size for axis in self.axes) * staging.pixel
        outputs = math.prod(axis.count for axis in self.axes) * staging.pixel
        moved = cells * source.size + int(outputs * result.size * (1 + cost / 8))
        tasks = ceil_div(sizes.total, staging.lanes) if staging.transposed else sizes.total
        return Launch(kernel, self.machine, Work(sizes, tasks, scratch, moved), specialise=False)

    def _sizes(self, staging: Staging, group: int) -> DirectSizes:
        tiles, rows, period = [axis.count for axis in self.axes], staging.rows, staging.period
        if staging.transposed:  # the shortest tiles that need no more vectors of them
            others = math.prod(tiles[:-1])
            vectors = ceil_div(others * ceil_div(tiles[-1], rows), staging.lanes)
            rows = ceil_div(tiles[-1], vectors * staging.lanes // others * group) * group
        else:
            tiles[-1] = ceil_div(tiles[-1], staging.columns)
        tiles[staging.down] = ceil_div(tiles[staging.down], rows * period) * period
        extents = tuple(axis.extent() for axis in self.axes)
        return DirectSizes(extents, tuple(tiles), math.prod(tiles), rows)

    def _tiled(self, combiner: Combiner, smaller: int, fewer_lanes: int) -> Staging:
        """Sizes only say whether rows are short, so that a new one seldom costs a compile."""
        tuning, staging = tuning_for(self.machine), self.staging
        whole_pixel = 1 if staging.transposed or staging.forms[-1].stride == 1 else staging.pixel
        lanes = max(staging.lanes // fewer_lanes, 1 << (whole_pixel - 1).bit_length())
        staging = self._placed(staging._replace(lanes=lanes), combiner)
        if staging.inside:
            return staging._replace(rows=tuning.staged_rows, columns=tuning.shortest_row)
        form, row, block = staging.form, staging.forms[-1], combiner.block(staging)
        cached = tuning.staged_bytes // (lanes * sum(kind.size for kind in combiner.kinds))
        overlap = (form.span - 1) // form.stride
        least = max(tuning.staged_overlaps * overlap // smaller, 1)
        if staging.transposed:
            fitting = cached // (staging.pixel * form.stride * staging.slabs)
            rows = max(fitting, least)
            groups = max(rows // block.rows, 1) if overlap > fitting else ceil_div(rows, block.rows)
            return staging._replace(rows=groups * block.rows)
        rows = max(tuning.staged_rows // (1 if staging.in_place else form.stride), least)
        rows = block.rows * max(round(rows / block.rows), 1)
        # The rows that a block of windows reads should stay in the level-1 cache.
        read = staging.slabs * ((block.rows - 1) * form.stride + form.span)
        fitting = cached // (max(read, rows * (overlap == 0)) * row.stride)
        halo = ceil_div((row.span - 1) * staging.pixel, lanes * row.stride)
        wanted = power_of_two(fitting), 4, tuning.staged_overlaps * halo, block.row // staging.step
        streamed = staging.in_place * tuning.row_in_place // (staging.step * row.stride)
        vectors = ceil_div(max(max(*wanted, streamed) // smaller, 1), block.vectors) * block.vectors
        return staging._replace(rows=rows, columns=ceil_div(vectors * staging.step, staging.pixel))

    def _placed(self, staging: Staging, combiner: Combiner) -> Staging:
        """In place, if the combiner gains by that, and rows are long enough to repay their ends."""
        row, block = self.axes[-1], combiner.block(staging)
        source, result = elements_of(row, staging.pixel, self.layouts)
        if not (source.dense and block.reach):
            return staging
        windows = [axis.windows for axis in self.axes if isinstance(axis.windows, Sliding)]
        blocks = all(w.kernel == w.stride == w.span and w.before == 0 >= w.after for w in windows)
        bordered = any(axis.border for axis in self.axes)
        fills = result.dense and staging.lanes <= row.count * staging.pixel
        inside = blocks and fills and block.rows == 1 and not (bordered or block.sweeps)
        long = row.size * staging.pixel >= tuning_for(self.machine).least_in_place * block.reach
        return staging._replace(in_place=inside or long, inside=inside)


def fill_of(operation: Windowed) -> float | None:
    """The value of its border, if that is a constant."""
    if isinstance(operation, Bordered) and operation.borders[0].mode == "constant":
        return operation.fill
    return None
