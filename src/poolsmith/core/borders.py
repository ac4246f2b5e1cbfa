"""Padding that is made of cells. A border maps positions to cells, so nothing is ever copied."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, Self, TypeAlias

import numpy as np

from poolsmith.core.dtypes import Array, DType, Shape, working_float
from poolsmith.core.errors import PoolingError
from poolsmith.core.footprints import Footprint
from poolsmith.core.pool import Numbering, Pool, Spec, Windowed, resized
from poolsmith.core.weights import Weighted
from poolsmith.core.windows import Sliding, Windows

PadMode: TypeAlias = Literal["edge", "reflect", "symmetric", "wrap", "constant"]
PAD_MODES: tuple[PadMode, ...] = ("edge", "reflect", "symmetric", "wrap")
"""Those of `pad_mode`, which are `numpy.pad`'s."""


class Border(NamedTuple):
    """An axis of `size` cells, seen as `length` positions of which `before` come first.

    positions   0 1 2 | 3 4 5 6 | 7 8
    edge        a a a | a b c d | d d
    reflect     d c b | a b c d | c b
    symmetric   c b a | a b c d | d c
    wrap        b c d | a b c d | a b
    """

    mode: PadMode
    size: int
    before: int
    length: int

    @property
    def after(self) -> int:
        return self.length - self.before - self.size

    @property
    def period(self) -> int:
        """After how many positions the cells repeat; 0 if they never do."""
        periods = {"reflect": max(2 * self.size - 2, 1), "symmetric": 2 * self.size}
        return self.size if self.mode == "wrap" else periods.get(self.mode, 0)

    def cells(self, positions: Array) -> Array:
        """The cell at each position. For a constant, that is the nearest."""
        places = positions - self.before
        if not self.period:
            return np.asarray(np.clip(places, 0, self.size - 1))
        places %= self.period
        mirrored = self.period - places - (self.mode == "symmetric")
        return np.where(places < self.size, places, mirrored)

    def runs(self, positions: range) -> tuple[range, ...]:
        """The cells that these positions read, with each end of the axis that they pass.

        Joined, the runs are an axis whose own border gives the same cells.
        """
        start, stop, size = positions.start - self.before, positions.stop - self.before, self.size
        low, high = max(start, 0), min(stop, size)
        if self.mode == "wrap" and (start < 0 or stop > size):
            head, tail = (stop, start + size) if start < 0 else (stop - size, start)
            return (range(head), range(tail, size)) if 0 < head < tail < size else (range(size),)
        skipped = self.mode == "reflect"
        if start < 0:
            high = max(high, skipped - start if self.period else 1)
        if stop > size:
            low = min(low, 2 * size - skipped - stop if self.period else size - 1)
        return (range(max(low, 0), min(high, size)),)

    def tile(self, positions: range, runs: Sequence[range]) -> "Border":
        """The border that gives these positions from those runs, joined."""
        start, size = positions.start - self.before, sum(map(len, runs))
        dropped = runs[0].start if len(runs) == 1 or start < 0 else self.size - size
        return Border(self.mode, size, dropped - start, len(positions))


@dataclass(frozen=True)
class Bordered(Windowed):
    """Inputs: x. Outputs: those of `inner`, which pools x with its borders and no other padding.

    An index names the cell that a position maps to, counted within `inner.numbering.whole`.
    """

    inner: Pool | Footprint | Weighted
    borders: tuple[Border, ...]
    """One for each pooled axis, all of one mode."""
    fill: float = 0
    """The value of a constant border."""

    @property
    def name(self) -> str:
        return f"pad_mode={self.borders[0].mode!r}"

    @cached_property
    def shape(self) -> Shape:  # type: ignore[override]
        return resized(self.inner.shape, self.axes, [border.size for border in self.borders])

    @cached_property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.inner.dtype

    @cached_property
    def axes(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.inner.axes

    @cached_property
    def windows(self) -> tuple[Windows, ...]:  # type: ignore[override]
        """Where the taps lie, as if the border were padding."""
        return tuple(
            replace(w, size=b.size, counted=(0, b.size), before=w.before + b.before, asked=None)
            for w, b in zip(self.inner.windows, self.borders, strict=True)
            if isinstance(w, Sliding)
        )

    @property
    def result_type(self) -> DType:
        return self.inner.result_type

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return self.inner.outputs

    @property
    def numbering(self) -> Numbering | None:
        return self.inner.numbering if isinstance(self.inner, Pool) else None

    def runs(self, axis: int, outputs: range, apart: bool = True) -> tuple[range, ...]:
        if axis not in self.axes:
            return (outputs,)
        index = self.axes.index(axis)
        runs = self.borders[index].runs(self.inner.windows[index].halo(outputs))
        # An index cannot count across a gap.
        return runs if apart and not self.numbering else (range(runs[0].start, runs[-1].stop),)

    def tile(self, outputs: Sequence[range], *, apart: bool = False) -> Self:
        """With `apart`, its input is the `runs` joined, which spares a wrap the cells between."""
        runs = [self.runs(axis, run, apart) for axis, run in enumerate(outputs)]
        inner, positions = self.inner.tile(outputs), self.inner.halo(outputs)
        if isinstance(inner, Pool) and (numbering := self.numbering):
            corner = numbering.corner or (0,) * len(runs)
            moved = tuple(place + held[0].start for place, held in zip(corner, runs, strict=True))
            inner = replace(inner, numbering=replace(numbering, corner=moved))
        pairs = zip(self.axes, self.borders, strict=True)
        borders = tuple(border.tile(positions[axis], runs[axis]) for axis, border in pairs)
        return replace(self, inner=inner, borders=borders)

    def padded(self, x: Array) -> Array:
        """The array that `inner` pools, as a copy."""
        for axis, border in zip(self.axes, self.borders, strict=True):
            x = x.take(border.cells(np.arange(border.length)), axis)
            if border.mode == "constant":
                along = x.swapaxes(0, axis)
                along[: max(border.before, 0)] = along[max(border.before + border.size, 0) :] = (
                    self.fill
                )
        return x

    def folded(self, padded: Array) -> Array:
        """The transpose of `padded`: each cell gets the sum over its positions, in a wide float."""
        for axis, border in zip(self.axes, self.borders, strict=True):
            along, positions = padded.swapaxes(0, axis), np.arange(border.length)
            own = range(max(border.before, 0), min(border.before + border.size, border.length))
            sums = np.zeros_like(
                along, working_float(along.dtype), shape=(border.size, *along.shape[1:])
            )
            sums[own.start - border.before : own.stop - border.before] = along[own.start : own.stop]
            if border.mode != "constant":
                others = np.delete(positions, slice(own.start, own.stop))
                np.add.at(sums, border.cells(others), along[others].astype(sums.dtype))
            padded = sums.swapaxes(0, axis)
        return padded


def bordered(
    make: Callable[[Shape, tuple[int, ...], tuple[Sliding, ...]], Pool | Footprint | Weighted],
    shape: Shape,
    axes: tuple[int, ...],
    windows: tuple[Sliding, ...],
    mode: PadMode | None,
    fill: float = 0,
) -> Windowed:
    """The operation that `make` gives, with a border where these windows were asked for padding."""
    if mode is None:
        return make(shape, axes, windows)
    borders, unpadded = [], []
    for w in windows:
        if w.asked is None or not w.size:
            raise PoolingError(f"pad_mode={mode!r} needs cells to repeat, but shape is {shape}")
        length = w.before + w.size + min(w.asked.after, max(w.after, 0))
        borders.append(Border(mode, w.size, w.before, length))
        unpadded.append(replace(w, size=length, counted=(0, length), before=0, asked=None))
    if all(border.length == border.size for border in borders):
        return make(shape, axes, tuple(replace(w, counted=(0, w.size)) for w in windows))
    inner = make(resized(shape, axes, [b.length for b in borders]), axes, tuple(unpadded))
    if isinstance(inner, Pool) and inner.numbering:
        inner = replace(inner, numbering=replace(inner.numbering, whole=shape))
    return Bordered(inner, tuple(borders), fill)
