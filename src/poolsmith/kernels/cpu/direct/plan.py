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
from poolsmith.kernels.cpu.direct.ranks import Ranks
from poolsmith.kernels.cpu.direct.spreads import Spreads
from poolsmith.kernels.cpu.direct.staging import Staging
from poolsmith.kernels.cpu.direct.tile import Combiner
from poolsmith.kernels.cpu.runtime.host import host
from poolsmith.kernels.cpu.runtime.launch import Launch, Work
from poolsmith.kernels.cpu.tuning import tuning_for
from poolsmith.kernels.layout import Layout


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
        wide = row.stride > 1 and (row.stride > tuning.longest_network_stride or 2 * pixel > lanes)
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

    def in_place(self, combiner: Ranks | Spreads) -> "Arrangement":
        """The same without staging, if its windows are blocks that the combiner can take so."""
        staging, row = self.staging, self.axes[-1]
        windows = [axis.windows for axis in self.axes if isinstance(axis.windows, Sliding)]
        blocks = all(w.kernel == w.stride == w.span and w.before == 0 >= w.after for w in windows)
        bordered = any(axis.border for axis in self.axes)
        whole = staging.step == staging.lanes <= row.count * staging.pixel and staging.lanes > 1
        dense = (
            all(e.dense for e in elements_of(row, staging.pixel, self.layouts))
            and not staging.transposed
        )
        suits = blocks and whole and dense and not bordered and combiner.takes_rows(staging)
        return self._replace(staging=staging._replace(in_place=suits))

    def launch(self, combiner: Combiner, fill: Fill, cost: float, tables: int = 0) -> Launch:
        """`cost` is about the operations for each output."""
        staging = self.staging
        source, result = elements_of(self.axes[-1], staging.pixel, self.layouts)
        for times in _SHRINKINGS:
            kernel = DirectKernel(
                self._tiled(combiner, *times), combiner, source, result, fill, tables
            )
            scratch = (kernel.places.own + combiner.scratch_bytes(kernel.staging)) * (
                not staging.in_place
            )
            if scratch <= tuning_for(self.machine).most_staged:
                break
        staging, tiles = kernel.staging, [axis.count for axis in self.axes]
        rows, period = staging.rows, staging.period
        if staging.transposed:  # the shortest tiles that need no more vectors of them
            others, group = math.prod(tiles[:-1]), combiner.block(staging).rows
            vectors = ceil_div(others * ceil_div(tiles[-1], rows), staging.lanes)
            rows = ceil_div(tiles[-1], vectors * staging.lanes // others * group) * group
        tiles[staging.down] = ceil_div(tiles[staging.down], rows * period) * period
        if not staging.transposed:
            tiles[-1] = max(
                (tiles[-1] + (staging.columns - 1) * (not staging.in_place)) // staging.columns, 1
            )
        total = math.prod(tiles)
        sizes = DirectSizes(tuple(axis.extent() for axis in self.axes), tuple(tiles), total, rows)
        cells, outputs = (
            math.prod(lengths) * staging.pixel
            for lengths in zip(*((a.size, a.count) for a in self.axes), strict=True)
        )
        moved = cells * source.size + int(outputs * result.size * (1 + cost / 8))
        work = Work(
            sizes, ceil_div(total, staging.lanes) if staging.transposed else total, scratch, moved
        )
        return Launch(kernel, self.machine, work, specialise=False)

    def _tiled(self, combiner: Combiner, smaller: int, fewer_lanes: int) -> Staging:
        """No size of the arrays has a say, so that a new one never costs a compile."""
        tuning, staging = tuning_for(self.machine), self.staging
        whole_pixel = 1 if staging.transposed or staging.forms[-1].stride == 1 else staging.pixel
        staging = staging._replace(
            lanes=max(staging.lanes // fewer_lanes, 1 << (whole_pixel - 1).bit_length())
        )
        form, row, (group, abreast, long_row) = (
            staging.form,
            staging.forms[-1],
            combiner.block(staging),
        )
        vector = staging.lanes * sum(kind.size for kind in combiner.kinds)
        overlap = (form.span - 1) // form.stride
        if staging.transposed:
            least = tuning.staged_bytes // (vector * staging.pixel * form.stride * staging.slabs)
            rows = max(least, tuning.staged_overlaps * overlap // smaller, 1)
            return staging._replace(
                rows=group * max(rows // group, 1)
                if overlap > least
                else group * ceil_div(rows, group)
            )
        if staging.in_place:
            return staging._replace(rows=tuning.staged_rows, columns=tuning.shortest_row)
        rows = max(
            tuning.staged_rows // form.stride, tuning.staged_overlaps * overlap // smaller, 1
        )
        staging = staging._replace(rows=group * max(round(rows / group), 1))
        # The rows that a group of windows reads should stay in the level-1 cache.
        read = staging.slabs * ((group - 1) * form.stride + form.span)
        vectors = tuning.staged_bytes // (
            max(read, staging.rows * (overlap == 0)) * vector * row.stride
        )
        halo = ceil_div((row.span - 1) * staging.pixel, staging.lanes * row.stride)
        vectors = max(
            max(1 << vectors.bit_length() >> 1, 4, tuning.staged_overlaps * halo) // smaller, 1
        )
        vectors = ceil_div(max(vectors, long_row // staging.step // smaller), abreast) * abreast
        return staging._replace(columns=ceil_div(vectors * staging.step, staging.pixel))


_SHRINKINGS = [(1, 1), (2, 1), (4, 1), *((8, 1 << power) for power in range(7))]
"""For a huge window: how many times smaller a tile is made, and then a vector."""
