"""Weighted sums, an axis at a time: slabs, then down the rows, then along them.

Several output rows are made together, so that one load feeds a multiply-add for each.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import NamedTuple

import numpy as np

from poolsmith.core.dtypes import Array, DType, is_float
from poolsmith.kernels.codegen.code import Code, State
from poolsmith.kernels.codegen.numerics import add_product
from poolsmith.kernels.codegen.vector import F32, F64, U16, Int, Kind, Value, smaller
from poolsmith.kernels.cpu.direct.results import as_result
from poolsmith.kernels.cpu.direct.staging import Staging
from poolsmith.kernels.cpu.direct.tile import Tile

_MOST_WRITTEN_OUT = 25
_MOST_NARROW_TAPS = 4096  # that float32 adds in a row


def working_kind(dtype: DType, result: DType, terms: int) -> Kind:
    """float32 serves narrow floats, and bytes, whose rounding it decides but for near ties."""
    narrow = result.itemsize <= (4 if is_float(result) else 1)
    holds = dtype.itemsize <= (4 if is_float(dtype) else 2)
    return F32 if narrow and holds and terms <= _MOST_NARROW_TAPS else F64


class WeightedSums(NamedTuple):
    kind: Kind
    result: DType
    shift: int = 0
    """Where the weights are whole multiples of 2**-shift, the sums are exact integers."""

    @classmethod
    def of(cls, weights: Sequence[Array], dtype: DType, result: DType) -> "WeightedSums":
        shifts = [_fraction_bits(axis) for axis in weights]
        if dtype == np.uint8 and not is_float(result) and min(map(np.min, weights)) >= 0:
            largest = 255.5 * math.prod(max(axis.sum(), 1) for axis in weights) * 2.0 ** sum(shifts)
            if largest < 2**16:
                return cls(U16, result, sum(shifts))
        return cls(working_kind(dtype, result, max(map(len, weights))), result)

    def table(self, staging: Staging, weights: Sequence[Array], lone: Sequence[Array]) -> Array:
        """The slabs' weights, the rows' and the columns', from each axis's and some `lone` ones."""
        if self.kind == U16:
            weights, lone = ([w * 2 ** _fraction_bits(w) for w in ws] for ws in (weights, lone))
        slabs = reduce(np.multiply.outer, weights[: staging.down], np.ones(1)).ravel()
        passes = [slabs, *weights[staging.down :], np.ones(1)][:3]
        # A pass of one tap is left out, and its weight joins those of one that is made.
        made = max((2, 0, 1), key=lambda n: (n == 1 or len(passes[n]) > 1) + (len(passes[n]) > 1))
        factor = math.prod(p[0] for p in (*lone, *passes) if len(p) == 1)
        passes = [p if len(p) > 1 else np.ones(1) for p in passes]
        passes[made] = passes[made] * factor
        return np.concatenate(passes).astype(f"{self.kind.family}{self.kind.size}")

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return (self.kind,)

    def staged(self, code: Code, cell: Value) -> State:
        return (cell.cast(self.kind),)

    def absent(self, code: Code, lanes: int) -> State:
        return (code.value(0, self.kind, lanes),)

    def is_unfit(self, cell: Value) -> None:
        return None

    def group(self, staging: Staging) -> int:
        return 1 if staging.form.kernel == 1 else 8 if staging.lanes * self.kind.bits == 512 else 6

    def scratch_bytes(self, staging: Staging) -> int:
        return (self.group(staging) + 2) * staging.pitch * self.kind.size

    def emit(self, tile: Tile) -> None:
        code = tile.code
        staging = tile.staging
        size = self.kind.size
        group = self.group(tile.staging)
        width, pitch, rows = smaller(tile.width, staging.width), staging.pitch * size, range(group)
        across = staging.slabs + staging.form.kernel
        for row in code.loop(0, tile.height) if staging.slabs > 1 else ():
            for column in code.loop(0, width, tile.lanes):
                place = tile.planes[0] + row * pitch + column * size
                code.store(place, self._over_slabs(tile, place))
        for first in code.loop(0, tile.rows, group):
            top = tile.planes[0] + first * (staging.form.stride * pitch)
            band: Int = top
            if staging.form.kernel > 1 and (len(staging.across) > 1 or tile.spacing > 1):
                band = tile.own
                for column in code.loop(0, width, tile.lanes):
                    for row, total in enumerate(self._down(tile, top + column * size)):
                        code.store(band + row * pitch + column * size, total)
            for column in tile.columns():
                origin = band + column * (tile.spacing * size)

                def taps(tap: Int, origin: Int = origin) -> list[Value]:
                    return [
                        tile.tap(code, origin + row * pitch, tap * staging.across.step, self.kind)
                        for row in rows
                    ]

                if len(staging.across) > 1:
                    sums = self._sums(tile, across, len(staging.across), taps)
                elif staging.form.kernel == 1:
                    sums = self._sums(tile, staging.slabs, 1, taps)
                else:
                    sums = tuple(taps(0)) if band is not top else self._down(tile, origin)
                for row, total in enumerate(sums):
                    tile.store(first + row, column, self._finished(total))

    def _over_slabs(self, tile: Tile, place: Int) -> Value:
        slabs, step = tile.staging.slabs, tile.staging.slab * self.kind.size
        return self._sums(tile, 0, slabs, lambda tap: [self._load(tile, place + tap * step)])[0]

    def _load(self, tile: Tile, address: Int) -> Value:
        return tile.code.load(address, self.kind, tile.lanes)

    def _weight(self, tile: Tile, number: Int) -> Value:
        return tile.code.load(tile.arrays[0] + number * self.kind.size, self.kind).spread(
            tile.lanes
        )

    def _sums(
        self, tile: Tile, first: int, taps: int, cells: Callable[[Int], Sequence[Value]]
    ) -> State:
        """Of `cells(tap)` times each weight from the table's `first` on."""

        def add(tap: Int, sums: State) -> State:
            weight = self._weight(tile, first + tap)
            return tuple(
                add_product(total, cell, weight)
                for total, cell in zip(sums, cells(tap), strict=True)
            )

        weight = self._weight(tile, first)
        return tile.code.fold(
            1, taps, tuple(cell * weight for cell in cells(0)), add, unroll=_MOST_WRITTEN_OUT
        )

    def _down(self, tile: Tile, origin: Int) -> State:
        staging, group = tile.staging, self.group(tile.staging)
        form, pitch = staging.form, staging.pitch * self.kind.size
        row = cache(lambda number: self._load(tile, origin + number * pitch))
        if form.kernel <= _MOST_WRITTEN_OUT or form.stride > 1 or form.dilation > 1:
            return self._sums(
                tile,
                staging.slabs,
                form.kernel,
                lambda tap: [row(n * form.stride + tap * form.dilation) for n in range(group)],
            )

        def add(start: Int, state: State, taps: int = group) -> State:
            """The rows that the next tap needs again stay in registers."""
            sums, cells = state[:group], state[group:]
            for tap in range(taps):
                cells = (*cells, row(start + (tap + group - 1)))
                weight = self._weight(tile, start + (staging.slabs + tap))
                sums, cells = tuple(map(add_product, sums, cells, [weight] * group)), cells[1:]
            return *sums, *cells

        zeros, whole = self.absent(tile.code, tile.lanes) * group, form.kernel // group * group
        state = tile.code.fold(0, whole, (*zeros, *map(row, range(group - 1))), add, group)
        return add(whole, state, form.kernel - whole)[:group]

    def _finished(self, total: Value) -> Value:
        if self.shift:
            total = total + ((1 << self.shift - 1) - 1) + (total >> self.shift & 1) >> self.shift
        return as_result(total, self.result)


def _fraction_bits(weights: Array) -> int:
    """How many binary digits they have after the point; 16 stands for any more."""
    return next((bits for bits in range(16) if not (weights * 2**bits % 1).any()), 16)
