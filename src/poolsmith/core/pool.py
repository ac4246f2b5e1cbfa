"""The description of one pooling of one array, free of any framework's name."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from poolsmith.core.boxes import Box
from poolsmith.core.dtypes import DType, Shape, finite_range, is_float
from poolsmith.core.errors import PoolingError
from poolsmith.core.quant import Rounding
from poolsmith.core.reductions import Max, Mode, Reduction
from poolsmith.core.windows import Windows


class Spec(NamedTuple):
    """An array's shape and type."""

    shape: Shape
    dtype: DType


_IGNORING_NAN = Max("ignore")

Scope: TypeAlias = Literal["window", "plane", "sample", "tensor"]


@dataclass(frozen=True)
class Numbering:
    """How an index names a cell: its place, in C order, within the scope.

    A window's places are its taps, padding included. A plane is the pooled axes; a sample is
    every axis but the first. `column_major` reverses the order of the pooled axes.
    """

    scope: Scope = "plane"
    dtype: DType = np.dtype("int64")  # noqa: RUF009 - dtypes are immutable
    column_major: bool = False
    whole: Shape | None = None
    """For a tile: the shape of the array in which indices count, and the tile's corner there."""
    corner: Shape | None = None

    def order(self, rank: int, axes: Sequence[int]) -> list[int]:
        """The axes that an index spans, slowest first."""
        spanned = {"sample": range(1, rank), "tensor": range(rank)}.get(self.scope, axes)
        flipped = dict(zip(axes, reversed(axes), strict=True)) if self.column_major else {}
        return [flipped.get(axis, axis) for axis in spanned]

    def weights(self, shape: Shape, axes: Sequence[int]) -> tuple[Shape, int]:
        """What a step along each axis of `shape` adds to an index, and how many indices exist."""
        weights, places = [0] * len(shape), 1
        for axis in reversed(self.order(len(shape), axes)):
            weights[axis] = places
            places *= shape[axis]
        return tuple(weights), places


def check_specs(names: Sequence[str], found: Sequence[Spec], wanted: Sequence[Spec]) -> None:
    for name, (shape, dtype), spec in zip(names, found, wanted, strict=True):
        if shape != spec.shape:
            raise PoolingError(f"{name} has shape {shape}: it must have shape {spec.shape}")
        if dtype != spec.dtype and dtype.name != spec.dtype.name:
            raise PoolingError(f"{name} has dtype {dtype}: it must have dtype {spec.dtype}")


def resized(shape: Shape, axes: Sequence[int], lengths: Sequence[int]) -> Shape:
    new = dict(zip(axes, lengths, strict=True))
    return tuple([new.get(axis, length) for axis, length in enumerate(shape)])


class Windowed:
    """An operation on one array whose outputs each read a window of it, so that it can be tiled.

    Each kind of window is a class of its own. A reader lists those that it knows, and so can never
    take a new one for a plain pool.
    """

    shape: Shape
    dtype: DType
    axes: tuple[int, ...]
    windows: tuple[Windows, ...]
    """Each axis's extent of taps."""

    @property
    def name(self) -> str:
        """What a refusal calls it."""
        raise NotImplementedError

    @property
    def result_type(self) -> DType:
        raise NotImplementedError

    @cached_property
    def output_shape(self) -> Shape:
        return resized(self.shape, self.axes, [windows.count for windows in self.windows])

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return (Spec(self.shape, self.dtype),)

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return (Spec(self.output_shape, self.result_type),)

    def runs(self, axis: int, outputs: range, apart: bool = True) -> tuple[range, ...]:
        """The cells that some outputs read along one axis: one run, unless they lie `apart`."""
        if axis not in self.axes:
            return (outputs,)
        return (self.windows[self.axes.index(axis)].halo(outputs),)

    def halo(self, outputs: Sequence[range]) -> Box:
        """The box of the input that a box of the output reads."""
        return tuple(self.runs(axis, run, False)[0] for axis, run in enumerate(outputs))

    def tile(self, outputs: Sequence[range]) -> "Windowed":
        """The operation that makes a box of the output from its halo."""
        raise NotImplementedError

    def refused_by(self, reader: str) -> PoolingError:
        return PoolingError(f"{self.name} is not offered by {reader}")


@dataclass(frozen=True)
class Pool(Windowed):
    """Inputs: x. Outputs: the pooled values, and their indices if there is a `numbering`.

    An N-d window is the product of its axes' windows, and its divisor the product of theirs.
    """

    shape: Shape
    dtype: DType
    axes: tuple[int, ...]
    """The pooled axes, in rising order."""
    windows: tuple[Windows, ...]
    reduction: Reduction
    divisor: int | None = None
    """One divisor for every window, in place of the tables'."""
    numbering: Numbering | None = None
    rounding: Rounding = Rounding()  # noqa: RUF009 - frozen
    limits: tuple[float, float] | None = None
    """Results are clamped to these (codes, for integers); NaN passes."""
    empty: float | None = None
    """The result (a code, for integers; index 0) of a window without cells. None refuses it."""
    empty_at_end: float | None = None
    """In place of `empty`, for a window that starts just where an axis's counted taps end."""

    def __post_init__(self) -> None:
        if not isinstance(self.reduction, Reduction):
            raise PoolingError(f"{self.reduction!r} states no algebra: it must be a Reduction")
        if not is_float(self.dtype) and self.reduction == _IGNORING_NAN:
            object.__setattr__(self, "reduction", Max())  # integers have no NaN to give
        if self.result_type.kind == "b" and self.reduction.plain.sums:
            raise PoolingError(
                "dtype bool can only be max-pooled or min-pooled as it is: convert it to a number "
                "first, or give avg_pool a dtype such as 'float32'"
            )
        if isinstance(self.reduction.plain, Mode) and is_float(self.dtype):
            raise PoolingError(
                f"a mode counts equal labels, so it needs an integer dtype, not {self.dtype}"
            )
        if self.empty is None:
            self._refuse_empty_windows()
        if self.numbering is not None:
            self._check_numbering(self.numbering)

    @property
    def name(self) -> str:
        return f"the {self.reduction.name} reduction"

    @property
    def result_type(self) -> DType:
        return self.reduction.result_type(self.dtype)

    @property
    def outputs(self) -> tuple[Spec, ...]:
        values = Spec(self.output_shape, self.result_type)
        if self.numbering is None:
            return (values,)
        return values, Spec(self.output_shape, self.numbering.dtype)

    @property
    def bounds(self) -> tuple[float, float]:
        """The interval that results are clamped to, an integer type's range included."""
        low, high = self.limits or (-math.inf, math.inf)
        if is_float(self.result_type):
            return low, high
        lowest, highest = finite_range(self.result_type)
        return int(max(low, lowest)), int(min(high, highest))

    def index_weights(self) -> tuple[Shape, int]:
        """Weights per axis and an offset: an index is `offset + sum(weight * coordinate)`.

        In window scope the coordinate is the tap's number.
        """
        assert self.numbering is not None
        weights, _ = self.numbering.weights(self._numbered_shape(self.numbering), self.axes)
        corner = self.numbering.corner or (0,) * len(weights)
        return weights, sum(w * c for w, c in zip(weights, corner, strict=True))

    def tile(self, outputs: Sequence[range], cells: Sequence[range] | None = None) -> "Pool":
        """The pool that makes a box of the output from a box of the input, by default its halo.

        Divisors and indices stay those of the whole. Given less than the halo, windows are cut.
        """
        cut = cells is not None
        cells = self.halo(outputs) if cells is None else cells
        numbering = self.numbering
        if numbering is not None and numbering.scope != "window":
            corner = numbering.corner or (0,) * len(cells)
            numbering = replace(
                numbering,
                whole=numbering.whole or self.shape,
                corner=tuple(c + r.start for c, r in zip(corner, cells, strict=True)),
            )
        pairs = zip(self.axes, self.windows, strict=True)
        return replace(
            self,
            shape=tuple(map(len, cells)),
            windows=tuple(windows.tile(outputs[axis], cells[axis]) for axis, windows in pairs),
            numbering=numbering,
            empty=0 if cut and self.empty is None else self.empty,
        )

    def _numbered_shape(self, numbering: Numbering) -> Shape:
        if numbering.scope == "window":
            return resized(self.shape, self.axes, [windows.longest for windows in self.windows])
        return numbering.whole or self.shape

    def _refuse_empty_windows(self) -> None:
        for axis, windows in zip(self.axes, self.windows, strict=True):
            for run in windows.empty():
                taps = windows.taps(run.start)
                raise PoolingError(
                    f"window {run.start} of axis {axis} covers positions {taps.start} to "
                    f"{taps.stop - 1} and holds none of the {windows.size} input cells: "
                    "every window needs one, so use less padding or dilation"
                )

    def _check_numbering(self, numbering: Numbering) -> None:
        if not self.reduction.selects:
            raise PoolingError("return_indices=True: only a max pool has indices, or a min pool")
        _, places = numbering.weights(self._numbered_shape(numbering), self.axes)
        if places - 1 > finite_range(numbering.dtype)[1]:
            raise PoolingError(
                f"index type {numbering.dtype} is too narrow for a {numbering.scope} "
                f"of {places} cells"
            )
