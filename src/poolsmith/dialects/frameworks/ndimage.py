"""The filters of `scipy.ndimage`.

SciPy takes a box or a Gaussian one axis at a time, and stores each pass in the result's type. Where
that shows, in truncated integers, in weights that cancel or in a mode for each axis, a filter is
several operators.
"""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from poolsmith.core import checks
from poolsmith.core.borders import PadMode, bordered
from poolsmith.core.dtypes import Array, DType, Shape, held_by, is_float
from poolsmith.core.errors import PoolingError
from poolsmith.core.footprints import Footprint, with_footprint
from poolsmith.core.pool import Pool, Windowed
from poolsmith.core.quant import Rounding
from poolsmith.core.reductions import Max, Mean, Min, Quantile, Reduction
from poolsmith.core.weights import Weighted
from poolsmith.core.windows import Windows, sliding
from poolsmith.dialects.definition import Attributes, Call, Definition
from poolsmith.dialects.native import by_rising_axis

MODES: dict[str, PadMode] = {
    "reflect": "symmetric",
    "grid-mirror": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "grid-wrap": "wrap",
    "constant": "constant",
    "grid-constant": "constant",
}
_LEAST_SIGMA = 1e-15
_HIGHEST_ORDER = 64


_Fields: TypeAlias = tuple[Shape, DType, tuple[int, ...], tuple[Windows, ...]]
"""Those that every operation starts with."""


class _Reach(NamedTuple):
    """A filter along one axis."""

    axis: int
    taps: int
    origin: int
    mode: str
    weights: tuple[float, ...] = ()


@dataclass(frozen=True)
class Filter(Definition):
    dialect: ClassVar[str] = "ndimage"
    is_linear: ClassVar[bool] = False
    mode: Any = field(default="reflect", kw_only=True)
    cval: Any = field(default=0.0, kw_only=True)
    """A number, or "nan", which text can hold."""

    def __post_init__(self) -> None:
        for mode in self.mode if checks.is_sequence(self.mode) else (self.mode,):
            checks.choice("mode", mode, MODES)
        if self.cval != "nan" and not isinstance(self.cval, bool):
            checks.real("cval", self.cval)

    @classmethod
    def as_literals(cls, attributes: Attributes) -> Attributes:
        cval = attributes.get("cval")
        is_nan = isinstance(cval, numbers.Real) and math.isnan(cval)
        return attributes | {"cval": "nan"} if is_nan else attributes

    def passes(self, rank: int, dtype: DType) -> Sequence["Filter"]:
        """Operators that give this filter's result in turn, if each stores this dtype."""
        reaches = self._reaches(rank)
        modes = {MODES[reach.mode] for reach in reaches}
        cancels = any(weight < 0 for reach in reaches for weight in reach.weights)
        rounds = self.is_linear and (cancels or not is_float(dtype))
        apart = len(reaches) > 1 and (len(modes) > 1 or rounds)
        return [self._along(reach) for reach in reaches] if apart else [self]

    def holds_border(self, rank: int, dtype: DType) -> bool:
        """Whether cells of this dtype can stand for `cval`, where that is read."""
        try:
            self._fill(rank, dtype)
        except PoolingError:
            return False
        return True

    def describe(self, call: Call) -> Windowed:
        rank = len(call.shape)
        if call.input_quant is not None:
            raise PoolingError(f"{self.name} is not offered by quantised pooling (input_quant)")
        if (passes := len(self.passes(rank, call.dtype))) > 1:
            raise PoolingError(
                f"here {self.name} is {passes} operators, one for each axis, since each is "
                f"rounded or has its own mode: call poolsmith.ndimage.{self.name}"
            )
        reaches = self._reaches(rank) or [_Reach(0, 1, 0, "reflect", (1.0,))]
        if not rank:
            raise PoolingError(f"{self.name} needs an array with at least one axis")
        windows = []
        for axis, taps, origin, *_ in reaches:
            if not 0 <= (before := checks.integer("size", taps) // 2 + origin) < taps:
                raise PoolingError(
                    f"origin={origin}: for a window of {taps} cells it must be from "
                    f"{-(taps // 2)} to {(taps - 1) // 2}"
                )
            windows.append(sliding(call.shape[axis], taps, 1, (before, taps - 1 - before)))
        axes = [reach.axis for reach in reaches]

        def make(shape: Shape, rising: Any, windows: Any) -> Pool | Footprint | Weighted:
            return self._operation(reaches, (shape, call.dtype, rising, windows))

        mode, fill = MODES[reaches[0].mode], self._fill(rank, call.dtype)
        return bordered(
            make, call.shape, tuple(sorted(axes)), by_rising_axis(axes, windows), mode, fill
        )

    def _has_constant(self, rank: int) -> bool:
        return any(MODES[reach.mode] == "constant" for reach in self._reaches(rank))

    def _fill(self, rank: int, dtype: DType) -> float:
        return (
            held_by(dtype, "cval", float(self.cval) if self.cval == "nan" else self.cval)
            if self._has_constant(rank)
            else 0
        )

    def _reaches(self, rank: int) -> list[_Reach]:
        """Along each axis that it filters, in SciPy's order."""
        raise NotImplementedError

    def _along(self, reach: _Reach) -> "Filter":
        raise NotImplementedError

    def _operation(self, reaches: Sequence[_Reach], fields: _Fields) -> Pool | Footprint | Weighted:
        raise NotImplementedError


def _axes(axes: Any, rank: int) -> list[int]:
    given = range(rank) if axes is None else axes if checks.is_sequence(axes) else (axes,)
    if any(not -rank <= checks.integer("axis", axis, -checks.LONGEST) < rank for axis in given):
        raise PoolingError(f"axis {axes} is out of range for an array of {rank} axes")
    if len({axis % rank for axis in given}) < len(given):
        raise PoolingError(f"axes={axes} names an axis twice")
    return [axis % rank for axis in given]


def _each(name: str, value: Any, axes: Sequence[int]) -> Sequence[Any]:
    if not checks.is_sequence(value):
        return [value] * len(axes)
    if len(value) != len(axes):
        raise PoolingError(
            f"{name}={value!r}: has {len(value)} entries, but {len(axes)} axes are filtered"
        )
    return list(value)


@dataclass(frozen=True)
class _Box(Filter):
    size: Any = None
    origin: Any = field(default=0, kw_only=True)

    @property
    def _given_axes(self) -> Any:
        return getattr(self, "axes", None)

    def _sizes(self, axes: Sequence[int]) -> Sequence[Any]:
        if self.size is None:
            raise PoolingError(f"{self.name} needs a size or a footprint")
        # SciPy takes a whole float for a box, and leaves alone an axis whose size is under 2.
        sizes = _each("size", self.size, axes)
        return [int(min(max(checks.real("size", size), 1), 2 * checks.LONGEST)) for size in sizes]

    @property
    def _is_separable(self) -> bool:
        return True

    def _reaches(self, rank: int) -> list[_Reach]:
        axes = _axes(self._given_axes, rank)
        if len(axes) == rank and not self._is_separable:
            axes.sort()  # SciPy then takes the origins in the array's order
        origins = [
            checks.integer("origin", n, -checks.LONGEST) for n in _each("origin", self.origin, axes)
        ]
        reaches = map(_Reach, axes, self._sizes(axes), origins, _each("mode", self.mode, axes))
        return [reach for reach in reaches if reach.taps > 1 or self._keeps_single_taps]

    @property
    def _keeps_single_taps(self) -> bool:
        return False

    def _along(self, reach: _Reach) -> Filter:
        changes: dict[str, Any] = {"axes": reach.axis}
        return replace(self, size=reach.taps, origin=reach.origin, mode=reach.mode, **changes)


@dataclass(frozen=True)
class UniformFilter(_Box):
    name: ClassVar[str] = "uniform_filter"
    is_linear: ClassVar[bool] = True
    size: Any = 3
    axes: Any = field(default=None, kw_only=True)

    def _operation(self, reaches: Sequence[_Reach], fields: _Fields) -> Pool:
        rounding = Rounding("even" if is_float(fields[1]) else "truncate")
        return Pool(*fields, Mean(), rounding=rounding)


@dataclass(frozen=True)
class _Shaped(_Box):
    """Its window may be a footprint."""

    footprint: Any = None
    axes: Any = field(default=None, kw_only=True)

    @classmethod
    def as_literals(cls, attributes: Attributes) -> Attributes:
        if attributes.get("footprint") is not None:
            mask = np.asarray(attributes["footprint"], bool)
            Footprint.require_size(mask.size)
            if not mask.any():
                raise PoolingError("the footprint is empty, and must have a cell that is True")
            shape: Attributes = {"size": mask.shape, "footprint": None}
            attributes = attributes | (shape if mask.all() else {"size": None, "footprint": mask})
        return super().as_literals(attributes)

    @property
    def _mask(self) -> Array | None:
        return None if self.footprint is None else np.array(self.footprint, bool)

    @property
    def _keeps_single_taps(self) -> bool:
        return self.footprint is not None

    @property
    def _is_separable(self) -> bool:
        return self.footprint is None and isinstance(self, MaximumFilter | MinimumFilter)

    def _sizes(self, axes: Sequence[int]) -> Sequence[Any]:
        mask = self._mask
        if self._is_separable:
            return super()._sizes(axes)
        if checks.is_sequence(self.mode):
            raise PoolingError(
                f"mode={self.mode}: this window is not taken axis by axis, so it needs one mode"
            )
        if mask is not None and mask.ndim != len(axes):
            raise PoolingError(f"the footprint has {mask.ndim} axes, but {len(axes)} are filtered")
        # Such a window's axes lie in the array's order, whatever the order of `axes`.
        sizes = super()._sizes(axes) if mask is None else mask.shape
        return [sizes[sorted(axes).index(axis)] for axis in axes]

    def _reduction(self, cells: int) -> Reduction:
        raise NotImplementedError

    def _operation(self, reaches: Sequence[_Reach], fields: _Fields) -> Pool | Footprint:
        mask = self._mask
        cells = math.prod(reach.taps for reach in reaches) if mask is None else int(mask.sum())
        return with_footprint(Pool(*fields, self._reduction(cells)), mask)


@dataclass(frozen=True)
class MaximumFilter(_Shaped):
    name: ClassVar[str] = "maximum_filter"

    def _reduction(self, cells: int) -> Reduction:
        return Max()


@dataclass(frozen=True)
class MinimumFilter(_Shaped):
    name: ClassVar[str] = "minimum_filter"

    def _reduction(self, cells: int) -> Reduction:
        return Min()


@dataclass(frozen=True)
class MedianFilter(_Shaped):
    name: ClassVar[str] = "median_filter"

    def _sizes(self, axes: Sequence[int]) -> Sequence[Any]:
        if self.size is not None:
            checks.integers("size", self.size)
        return super()._sizes(axes)

    def _rank(self, cells: int) -> int:
        return cells // 2

    def _reduction(self, cells: int) -> Reduction:
        if not -cells <= (rank := self._rank(cells)) < cells:
            raise PoolingError(f"rank={rank}: a window of {cells} cells has no such rank")
        if cells > Quantile.MOST_TAPS:
            raise PoolingError(
                f"a window of {cells} cells: {self.name} takes at most {Quantile.MOST_TAPS}"
            )
        ends: dict[int, Reduction] = {0: Min(), cells - 1: Max()}
        return ends.get(rank % cells) or Quantile(rank % cells / (cells - 1), "nearest")


@dataclass(frozen=True)
class _Rank:
    rank: int


@dataclass(frozen=True)
class RankFilter(MedianFilter, _Rank):  # the last base's fields come first
    name: ClassVar[str] = "rank_filter"

    def _rank(self, cells: int) -> int:
        return checks.integer("rank", self.rank, -checks.LONGEST)


@dataclass(frozen=True)
class _Percentile:
    percentile: float


@dataclass(frozen=True)
class PercentileFilter(MedianFilter, _Percentile):
    name: ClassVar[str] = "percentile_filter"

    def _rank(self, cells: int) -> int:
        if not -100 <= (share := checks.real("percentile", self.percentile)) <= 100:
            raise PoolingError(f"percentile={self.percentile}: must be from -100 to 100")
        return min(int(cells * (share + 100 * (share < 0)) / 100), cells - 1)


@dataclass(frozen=True)
class _Weighing(Filter):
    is_linear: ClassVar[bool] = True

    def _along(self, reach: _Reach) -> Filter:
        return Correlate1d(
            reach.weights, reach.axis, origin=reach.origin, mode=reach.mode, cval=self.cval
        )

    def _operation(self, reaches: Sequence[_Reach], fields: _Fields) -> Weighted:
        shape, dtype, axes, windows = fields
        if dtype.kind == "b":
            raise PoolingError(f"dtype bool cannot hold what {self.name} gives: convert it first")
        weights = by_rising_axis([reach.axis for reach in reaches], [r.weights for r in reaches])
        return Weighted(shape, dtype, axes, windows, dtype, weights, in_order=len(axes) == 1)


@dataclass(frozen=True)
class Correlate1d(_Weighing):
    name: ClassVar[str] = "correlate1d"
    weights: Any
    axis: int = -1
    origin: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.choice("mode", self.mode, MODES)
        Weighted.require_taps(self.weights)

    @classmethod
    def as_literals(cls, attributes: Attributes) -> Attributes:
        if checks.is_sequence(weights := attributes["weights"]) or np.ndim(weights):
            numeric = [float(w) if isinstance(w, bool | np.bool_) else w for w in weights]
            attributes = attributes | {"weights": numeric}
        return super().as_literals(attributes)

    def _reaches(self, rank: int) -> list[_Reach]:
        (axis,) = _axes(checks.integer("axis", self.axis, -checks.LONGEST), rank)
        origin = checks.integer("origin", self.origin, -checks.LONGEST)
        weights = tuple(map(float, self.weights))
        return [_Reach(axis, len(weights), origin, self.mode, weights)]


@dataclass(frozen=True)
class GaussianFilter(_Weighing):
    name: ClassVar[str] = "gaussian_filter"
    sigma: Any
    order: Any = 0
    truncate: float = field(default=4.0, kw_only=True)
    radius: Any = field(default=None, kw_only=True)
    axes: Any = field(default=None, kw_only=True)

    def _reaches(self, rank: int) -> list[_Reach]:
        axes, reaches = _axes(self.axes, rank), []
        each = [
            _each(name, getattr(self, name), axes) for name in ("sigma", "order", "radius", "mode")
        ]
        for axis, sigma, order, radius, mode in zip(axes, *each, strict=True):
            if checks.real("sigma", sigma) > _LEAST_SIGMA:
                reach = min(checks.real("truncate", self.truncate) * sigma + 0.5, checks.LONGEST)
                weights = _gaussian(float(sigma), order, int(reach) if radius is None else radius)
                reaches.append(_Reach(axis, len(weights), 0, mode, weights))
        return reaches


def _gaussian(sigma: float, order: int, radius: int) -> tuple[float, ...]:
    """A derivative of the bell, reversed for a correlation, is Hermite's polynomial times it."""
    if 2 * checks.integer("radius", radius, 0) >= Weighted.MOST_TAPS:
        raise PoolingError(f"sigma={sigma}: a radius must be under {Weighted.MOST_TAPS // 2:,}")
    if checks.integer("order", order, 0) > _HIGHEST_ORDER:
        raise PoolingError(f"order={order}: must be at most {_HIGHEST_ORDER}")
    places = np.arange(-radius, radius + 1)
    bell = np.exp(-0.5 / (sigma * sigma) * places**2)
    slope = np.polynomial.HermiteE.basis(order)(places / sigma) / sigma**order
    return tuple((slope * (bell / bell.sum())).tolist())


OPERATORS = (
    MaximumFilter,
    MinimumFilter,
    UniformFilter,
    MedianFilter,
    RankFilter,
    PercentileFilter,
    GaussianFilter,
    Correlate1d,
)
