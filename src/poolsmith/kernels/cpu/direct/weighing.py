"""Weighted sums, an axis at a time: slabs, then down the rows, then along them.

A block of output vectors is made together, so that one load feeds several multiply-adds.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from poolsmith.core.dtypes import Array, DType, is_float
from poolsmith.kernels.codegen.code import Code, State
from poolsmith.kernels.codegen.numerics import add_product
from poolsmith.kernels.codegen.vector import F32, F64, U16, Int, Kind, Value, join
from poolsmith.kernels.cpu.direct.results import as_result, truncated
from poolsmith.kernels.cpu.direct.staging import Block, Staging
from poolsmith.kernels.cpu.direct.tile import Origin, Tile

_SUMS = 12  # with a comb's weights and one cell, they fill sixteen registers
_TEETH = 3
_ABREAST = 4
_MOST_WRITTEN_OUT = 24
_MOST_IN_PLACE = 32  # rows of a window; with more, copying them is a small part of the work
_MOST_NARROW_TAPS = 4096  # that float32 adds in a row


def working_kind(dtype: DType, result: DType, terms: int) -> Kind:
    """float32 serves narrow floats, and bytes, whose rounding it decides but for near ties."""
    narrow = result.itemsize <= (4 if is_float(result) else 1)
    holds = dtype.itemsize <= (4 if is_float(dtype) else 2)
    return F32 if narrow and holds and terms <= _MOST_NARROW_TAPS else F64


class WeightedSums(NamedTuple):
    kind: Kind
    result: DType
    may_be_nan: bool = False
    shift: int = 0
    """Where the weights are whole multiples of 2**-shift, the sums are exact integers."""
    terms: tuple[int, tuple[int, ...]] | None = None
    """Those of `Weighted`, if it adds in order."""

    @classmethod
    def of(cls, weights: Sequence[Array], dtype: DType, result: DType) -> "WeightedSums":
        shifts = [_fraction_bits(axis) for axis in weights]
        if dtype == np.uint8 and not is_float(result) and min(map(np.min, weights)) >= 0:
            largest = 255.5 * math.prod(max(axis.sum(), 1) for axis in weights) * 2.0 ** sum(shifts)
            if largest < 2**16:
                return cls(U16, result, shift=sum(shifts))
        may_be_nan = is_float(dtype) or math.prod(max(abs(w).sum(), 1) for w in weights) > 2**64
        kind = working_kind(dtype, result, max(map(len, weights)))
        extreme = any(not 2**-40 < abs(w).max() < 2**40 for w in weights if w.any())
        return cls(F64 if extreme else kind, result, may_be_nan)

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
        passes = [_rounded_together(p) for p in passes] if self.kind == F32 else passes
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

    def block(self, staging: Staging) -> Block:
        if staging.transposed:
            return Block(_SUMS if staging.form.kernel > 1 else 1, 1)
        abreast = _ABREAST if staging.step == staging.lanes else 1
        shifts = staging.forms[-1].stride == 1
        if staging.form.kernel == 1:
            return Block(1, abreast, shifts=shifts)
        in_place = staging.slabs == 1 and staging.form.kernel <= _MOST_IN_PLACE
        reach = in_place * _down_abreast(staging) * staging.lanes
        return Block(_SUMS // _ABREAST, abreast, reach=reach, sweeps=True, shifts=shifts)

    def scratch_bytes(self, staging: Staging) -> int:
        rows = self.block(staging).rows * staging.forms[-1].stride
        return 0 if staging.transposed else rows * _band_pitch(staging) * self.kind.size

    def emit(self, tile: Tile) -> None:
        code, staging, lanes = tile.code, tile.staging, tile.lanes
        form, (rows, abreast, *_) = staging.form, self.block(staging)
        for row in code.loop(0, tile.height) if staging.slabs > 1 else ():
            self._add_slabs(tile, tile.planes[0] + row * (staging.pitch * self.kind.size))
        for first in code.loop(0, tile.rows, rows):
            along = len(staging.across) > 1 or tile.spacing > 1
            taps = (self._reduce_rows if along else self._down)(tile, first * form.stride)
            places = [n * taps.pitch + k * lanes for n in range(rows) for k in range(abreast)]
            for column in tile.columns():
                sums = self._sums(tile, column, places, taps)
                for n in range(rows):
                    tile.store_in_order(
                        first + n, column, self._finished(join(sums[n * abreast :][:abreast]))
                    )

    def _down(self, tile: Tile, top: Int) -> "_Taps":
        form, pitch = tile.staging.form, tile.staging.pitch
        return _Taps(
            tile.staging.slabs,
            range(0, form.span * pitch, form.dilation * pitch),
            form.stride * pitch,
            lambda column, tap, _: (tile.origin(0, top + tap * form.dilation, column), 0),
        )

    def _along(self, address: Int, first: int, offsets: Sequence[int], pitch: int) -> "_Taps":
        def origin(column: Int, _: Int, offset: Int) -> tuple[Origin, int]:
            fixed = offset if isinstance(offset, int) else 0
            return address + (column + (offset - fixed)) * self.kind.size, fixed

        return _Taps(first, offsets, pitch, origin)

    def _add_slabs(self, tile: Tile, row: Int) -> None:
        staging = tile.staging
        taps = self._along(row, 0, range(0, staging.slabs * staging.slab, staging.slab), 0)
        for column in tile.code.loop(0, tile.width, tile.lanes):
            tile.code.store(row + column * self.kind.size, *self._sums(tile, column, [0], taps))

    def _reduce_rows(self, tile: Tile, top: Int) -> "_Taps":
        """A block's sums down the rows, and the taps along those.

        A stride along the row splits it into phases, so that each tap is again a plain load.
        """
        code, staging, size, spacing = tile.code, tile.staging, self.kind.size, tile.spacing
        rows, down, pixel = self.block(staging).rows, self._down(tile, top), staging.pixel
        first, phase = staging.slabs + staging.form.kernel, _band_pitch(staging)
        if staging.form.kernel == 1 == spacing:
            row = tile.planes[0] + top * (staging.pitch * size)
            return self._along(row, first, staging.across, down.pitch)
        abreast = _down_abreast(staging)
        steps = abreast // spacing * staging.step
        for column in tile.steps(0, (tile.width + pixel * (spacing - 1)) // spacing, steps):
            places = [n * down.pitch + k * tile.lanes for n in range(rows) for k in range(abreast)]
            sums = self._sums(tile, column, places, down)
            for n, part in itertools.product(range(rows), range(spacing)):
                cells = join(sums[n * abreast :][:abreast])
                cells = (
                    cells
                    if spacing == 1
                    else tile.spacer.in_order(tile.spacer.picked(cells, part * pixel))
                )
                code.store(tile.own + ((n * spacing + part) * phase + column) * size, cells)
        cells_at = (divmod(tap // pixel, spacing) for tap in staging.across)
        offsets = [p * phase + n * pixel for n, p in cells_at]
        return self._along(tile.own, first, offsets, spacing * phase)

    def _sums(self, tile: Tile, column: Int, places: Sequence[int], taps: "_Taps") -> State:
        """For the vector of windows at each place. Taps that share loads are taken together."""
        code, kind = tile.code, self.kind
        if self.terms and len(taps.offsets) > 1:
            return self._sums_in_order(tile, column, places, taps, *self.terms)
        apart, combs = _combs(taps.offsets, places)

        def add(teeth: int, entry: Int, sums: State) -> State:
            tap = entry & 0xFFFF_FFFF
            (start, fixed), number = taps.origin(column, tap, entry >> 32), taps.first + tap
            weights = [
                code.load(tile.arrays[0] + (number + n * apart) * kind.size, kind).spread(
                    tile.lanes
                )
                for n in range(teeth)
            ]
            gap = taps.offsets[apart] - taps.offsets[0]
            totals = list[Any](sums or [0] * len(places))
            load = cache(lambda place: tile.load(start, fixed + place, kind))
            terms = [(p + n * gap, k, n) for k, p in enumerate(places) for n in range(teeth)]
            for place, k, n in sorted(terms):
                totals[k] = add_product(totals[k], load(place), weights[n])
            return tuple(totals)

        sums: State = ()
        for teeth, firsts in combs.items():
            table = [taps.offsets[tap] << 32 | tap for tap in firsts]
            if not sums:
                sums = add(teeth, table.pop(0), ())
            sums = tile.each(table, sums, partial(add, teeth), _MOST_WRITTEN_OUT // teeth)
        return sums

    def _sums_in_order(
        self,
        tile: Tile,
        column: Int,
        places: Sequence[int],
        taps: "_Taps",
        sign: int,
        order: Sequence[int],
    ) -> State:
        code, size, step = tile.code, self.kind.size, taps.offsets[1] - taps.offsets[0]

        def cells(tap: Int) -> list[Value]:
            start, fixed = taps.origin(column, tap, tap * step)
            return [tile.load(start, fixed + place, self.kind) for place in places]

        def weighed(tap: Int, terms: Iterable[Value]) -> State:
            weight = code.load(tile.arrays[0] + (taps.first + tap) * size, self.kind)
            return tuple(term * weight for term in terms)

        def add(tap: Int, sums: State) -> State:
            pair = Value.__add__ if sign > 0 else Value.__sub__
            terms = (
                map(pair, cells(tap), cells(len(taps.offsets) - 1 - tap)) if sign else cells(tap)
            )
            return tuple(map(Value.__add__, sums, weighed(tap, terms)))

        return code.fold(0, len(order) - 1, weighed(order[0], cells(order[0])), add)

    def _finished(self, total: Value) -> Value:
        if self.terms:
            return truncated(total, self.result)
        if self.shift:
            total = total + ((1 << self.shift - 1) - 1) + (total >> self.shift & 1) >> self.shift
        return as_result(total, self.result, self.may_be_nan)


def _rounded_together(weights: Array) -> Array:
    """Each as one of the two nearest float32, chosen to keep their sum: else results drift."""
    rounded, owed = weights.astype(np.float32), 0.0
    for tap in np.argsort(-abs(weights)):
        nearest = rounded[tap]
        if (lost := weights[tap] - nearest) != 0:
            other = np.nextafter(nearest, np.float32(math.copysign(math.inf, lost)))
            rounded[tap] = min(nearest, other, key=lambda n: abs(owed + weights[tap] - n))
            owed += weights[tap] - rounded[tap]
    return rounded


def _fraction_bits(weights: Array) -> int:
    """How many binary digits they have after the point; 16 stands for any more."""
    return next((bits for bits in range(16) if not (weights * 2**bits % 1).any()), 16)


class _Taps(NamedTuple):
    first: int
    """Their first weight's place in the table."""
    offsets: Sequence[int]
    pitch: int
    """From one row of windows to the next."""
    origin: Callable[[Int, Int, Int], tuple[Origin, int]]
    """From a column, and a tap's number and offset. It leaves over an offset that is known."""


def _down_abreast(staging: Staging) -> int:
    """The vectors of a row that one step down the rows reads."""
    return _ABREAST if staging.forms[-1].stride == 1 else staging.forms[-1].stride


def _band_pitch(staging: Staging) -> int:
    return (
        staging.width // staging.lanes // staging.forms[-1].stride + 2 * _ABREAST | 1
    ) * staging.lanes


def _combs(offsets: Sequence[int], places: Sequence[int]) -> tuple[int, dict[int, list[int]]]:
    """Taps that lie as far apart as two places do read the same vectors, and form a *comb*.

    The result: the taps from tooth to tooth; and for each count of teeth, the combs' first taps.
    """
    numbers = {offset - offsets[0]: tap for tap, offset in enumerate(offsets)}
    gaps = [place for place in places[1:] if place in numbers]
    gap = min(gaps, key=lambda g: -sum(p + g in places for p in places), default=0)
    apart, combs, taken = numbers[gap], dict[int, list[int]](), set[int]()
    for tap in (tap for tap in range(len(offsets)) if tap not in taken):
        teeth = range(tap, len(offsets), apart)[:_TEETH] if apart else [tap]
        taken.update(teeth)
        combs.setdefault(len(teeth), []).append(tap)
    return apart, combs
