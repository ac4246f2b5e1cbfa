"""poolsmith's own functions: PyTorch's meaning, without its needless refusals."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, get_args

from poolsmith.core import checks
from poolsmith.core.dtypes import Shape, element_type
from poolsmith.core.errors import PoolingError
from poolsmith.core.operations import Unpool
from poolsmith.core.pool import Numbering, Pool, Windowed
from poolsmith.core.reductions import (
    Max,
    Mean,
    MeanAs,
    Min,
    Mode,
    Norm,
    Quantile,
    QuantileMethod,
    Reduction,
    Sum,
    Variance,
)
from poolsmith.core.weights import Area, Weighted, exact_areas
from poolsmith.core.windows import DivisorRule, Windows, adaptive
from poolsmith.dialects.common import Axis
from poolsmith.dialects.definition import Attributes, Call
from poolsmith.dialects.native import Function, Kernelled, MaySkip, Padded, Typed, by_rising_axis


def _spelt(axes: Sequence[Axis], **rest: Any) -> Iterator[Attributes]:
    """Explicit pads can say any sliding windows, but an overhang that is not counted needs ceil."""
    pads, dilations = [axis.pads for axis in axes], [axis.dilation for axis in axes]
    for ceil_mode in (False, True):
        yield {
            "kernel": [axis.kernel for axis in axes],
            "stride": [axis.stride for axis in axes],
            "padding": pads if any(map(any, pads)) else 0,
            "dilation": dilations if max(dilations) > 1 else 1,
            "ceil_mode": ceil_mode,
            "layout": _layout_for(axes),
            **rest,
        }


def _layout_for(axes: Sequence[Axis]) -> str | None:
    return "NCW" if len(axes) == 1 else None


@dataclass(frozen=True)
class _Summing(Typed, MaySkip):
    def _mean(self, call: Call) -> Reduction:
        same = self.dtype is None or self.dtype == call.dtype.name
        return Mean() if same else MeanAs(element_type(self.dtype))


@dataclass(frozen=True)
class MaxPool(MaySkip, Kernelled):
    name: ClassVar[str] = "max_pool"
    return_indices: bool = field(default=False, kw_only=True)

    def describe(self, call: Call) -> Windowed:
        return self._pool(call, Max(), indices=checks.flag("return_indices", self.return_indices))

    @classmethod
    def spellings(cls, pool: Pool, axes: Sequence[Axis]) -> Iterator[Attributes]:
        if isinstance(pool.reduction, Max):
            yield from _spelt(axes, return_indices=pool.numbering is not None)


@dataclass(frozen=True)
class MinPool(MaySkip, Kernelled):
    name: ClassVar[str] = "min_pool"
    return_indices: bool = field(default=False, kw_only=True)

    def describe(self, call: Call) -> Windowed:
        return self._pool(call, Min(), indices=checks.flag("return_indices", self.return_indices))


@dataclass(frozen=True)
class SumPool(_Summing, Kernelled):
    name: ClassVar[str] = "sum_pool"

    def describe(self, call: Call) -> Windowed:
        return self._pool(call, Sum(None if self.dtype is None else element_type(self.dtype)))


@dataclass(frozen=True)
class _Ranking(MaySkip, Kernelled):
    def __post_init__(self) -> None:
        super().__post_init__()
        if set(checks.integers("dilation", self.dilation)) != {1}:
            raise PoolingError(f"dilation={self.dilation}: {self.name} takes no dilated windows")


@dataclass(frozen=True)
class ModePool(_Ranking):
    name: ClassVar[str] = "mode_pool"
    most_taps: ClassVar[float] = Mode.MOST_TAPS
    takes_footprints: ClassVar[bool] = False

    @property
    def usual_dtype(self) -> str:
        return "int64"

    def describe(self, call: Call) -> Windowed:
        return self._pool(call, Mode())


@dataclass(frozen=True)
class MedianPool(Typed, _Ranking):
    name: ClassVar[str] = "median_pool"
    most_taps: ClassVar[float] = Quantile.MOST_TAPS

    def describe(self, call: Call) -> Windowed:
        return self._pool(call, Quantile(dtype=self._given_type))


@dataclass(frozen=True)
class _Fraction:
    q: float


@dataclass(frozen=True)
class QuantilePool(MedianPool, _Fraction):
    name: ClassVar[str] = "quantile_pool"
    method: QuantileMethod = field(default="linear", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.choice("method", self.method, get_args(QuantileMethod))
        if not 0 <= checks.real("q", self.q) <= 1:
            raise PoolingError(f"q={self.q}: must be from 0 to 1")

    def describe(self, call: Call) -> Windowed:
        return self._pool(call, Quantile(float(self.q), self.method, self._given_type))


@dataclass(frozen=True)
class VarPool(Typed, MaySkip, Kernelled):
    name: ClassVar[str] = "var_pool"
    ddof: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("ddof", self.ddof, 0)

    def describe(self, call: Call) -> Windowed:
        return self._pool(call, Variance(self.ddof, isinstance(self, StdPool), self._given_type))


@dataclass(frozen=True)
class StdPool(VarPool):
    name: ClassVar[str] = "std_pool"


@dataclass(frozen=True)
class _Weights:
    weights: Any


@dataclass(frozen=True)
class WeightedPool(Typed, Padded, _Weights):
    name: ClassVar[str] = "weighted_pool"
    stride: Any = 1

    def __post_init__(self) -> None:
        for taps in self._each_axis:
            Weighted.require_taps(taps)
        super().__post_init__()

    @classmethod
    def as_literals(cls, attributes: Attributes) -> Attributes:
        if (rank := getattr(attributes["weights"], "ndim", 1)) > 1:
            raise PoolingError(
                f"weights is an array of {rank} axes, like a kernel that is not separable: "
                "give one sequence for all pooled axes, or a list with one for each"
            )
        return super().as_literals(attributes)

    @property
    def _is_nested(self) -> bool:
        return checks.is_sequence(self.weights) and any(map(checks.is_sequence, self.weights))

    @property
    def _each_axis(self) -> Any:
        return self.weights if self._is_nested else (self.weights,)

    @property
    def _lengths(self) -> Any:
        return tuple(map(len, self.weights)) if self._is_nested else len(self.weights)

    def describe(self, call: Call) -> Windowed:
        axes, result, given = self.axes(call.shape), self._number_type(call), self._each_axis
        if len(given) not in (1, len(axes)):
            raise PoolingError(
                f"weights has {len(given)} sequences, needs one or one for each of the "
                f"{len(axes)} pooled axes"
            )
        if call.input_quant is not None:
            raise PoolingError("weighted_pool is not offered by quantised pooling (input_quant)")
        if self.dtype is None and result.kind == "u" and min(map(min, given)) < 0:
            raise PoolingError(
                f"weights holds a negative number, but dtype {result} has none: "
                "give a dtype for the result, such as 'float32'"
            )
        weights = by_rising_axis(axes, given * (len(axes) // len(given)))
        self._require_taps(len(axes))
        fewest = missing.fewest if (missing := self._missing(call.dtype, result)) else 1

        def make(shape: Shape, axes: Any, windows: Any) -> Weighted:
            return Weighted(shape, call.dtype, axes, windows, result, weights, fewest)

        return self._with_border(call, axes, make)


@dataclass(frozen=True)
class AvgPool(_Summing, Kernelled):
    name: ClassVar[str] = "avg_pool"
    count_include_pad: bool | None = field(default=None, kw_only=True)
    divisor: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.count_include_pad is not None:
            checks.flag("count_include_pad", self.count_include_pad)
        if self.divisor is not None and not checks.integer(
            "divisor", self.divisor, -checks.LONGEST
        ):
            raise PoolingError("divisor=0: must not be zero")

    @property
    def _divisor_rule(self) -> DivisorRule:
        counts = self.count_include_pad
        if counts is None:  # as PyTorch has it for numbers, and TensorFlow and ONNX for "same"
            counts = not isinstance(self.padding, str)
        return "padded" if counts else "valid"

    def describe(self, call: Call) -> Windowed:
        return self._pool(call, self._mean(call), self.divisor)

    @classmethod
    def spellings(cls, pool: Pool, axes: Sequence[Axis]) -> Iterator[Attributes]:
        if isinstance(pool.reduction, Mean):
            yield from _spelt(axes, divisor=pool.divisor)
            yield from _spelt(axes, count_include_pad=False)


@dataclass(frozen=True)
class _Exponent:
    p: float


@dataclass(frozen=True)
class LpPool(Kernelled, _Exponent):  # the last base's fields come first: lp_pool(p, kernel)
    name: ClassVar[str] = "lp_pool"
    takes_footprints: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < checks.real("p", self.p) < math.inf:
            raise PoolingError(f"p={self.p}: must be positive and finite")

    def describe(self, call: Call) -> Windowed:
        return self._pool(call, Norm(float(self.p)), divisor=1)

    @classmethod
    def spellings(cls, pool: Pool, axes: Sequence[Axis]) -> Iterator[Attributes]:
        if isinstance(pool.reduction, Norm):
            yield from _spelt(axes, p=pool.reduction.p)


@dataclass(frozen=True)
class _Adaptive(Function):
    size: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        entries = self.size if checks.is_sequence(self.size) else (self.size,)
        checks.integers("size", [entry for entry in entries if entry is not None])

    @property
    def _lengths(self) -> Any:
        return self.size

    @property
    def adapts(self) -> bool:
        return True

    def _windows(self, sizes: Shape) -> Sequence[Windows]:
        wanted = self.size
        if checks.is_sequence(wanted) and len(wanted) == len(sizes):
            # As in PyTorch, None keeps an axis's length.
            wanted = [size if n is None else n for size, n in zip(sizes, wanted, strict=True)]
        return tuple(map(adaptive, sizes, checks.per_axis("size", wanted, len(sizes))))

    @classmethod
    def spellings(cls, pool: Pool, axes: Sequence[Axis]) -> Iterator[Attributes]:
        if isinstance(pool.reduction, Max if cls is AdaptiveMaxPool else Mean):
            yield {"size": [w.count for w in pool.windows], "layout": _layout_for(axes)}


@dataclass(frozen=True)
class AdaptiveMaxPool(MaySkip, _Adaptive):
    name: ClassVar[str] = "adaptive_max_pool"
    return_indices: bool = field(default=False, kw_only=True)

    def describe(self, call: Call) -> Windowed:
        return self._pool(call, Max(), indices=checks.flag("return_indices", self.return_indices))


@dataclass(frozen=True)
class AdaptiveAvgPool(_Summing, _Adaptive):
    name: ClassVar[str] = "adaptive_avg_pool"

    def describe(self, call: Call) -> Windowed:
        return self._pool(call, self._mean(call))


@dataclass(frozen=True)
class AreaPool(_Summing, _Adaptive):
    name: ClassVar[str] = "area_pool"

    def describe(self, call: Call) -> Windowed:
        result, mean = self._number_type(call), self._pool(call, self._mean(call))
        if all(w.size % w.count == 0 for w in mean.windows):
            return mean
        if call.input_quant is not None:
            raise PoolingError("area_pool is not offered by quantised pooling (input_quant)")
        windows = tuple(exact_areas(w.size, w.count) for w in mean.windows)
        missing = self._missing(call.dtype, result)
        return Area(call.shape, call.dtype, mean.axes, windows, result, missing)

    @classmethod
    def spellings(cls, pool: Pool, axes: Sequence[Axis]) -> Iterator[Attributes]:
        return iter(())


@dataclass(frozen=True)
class GlobalMaxPool(MaySkip):
    name: ClassVar[str] = "global_max_pool"

    def describe(self, call: Call) -> Windowed:
        return self._pool(call, Max())


@dataclass(frozen=True)
class GlobalAvgPool(_Summing):
    name: ClassVar[str] = "global_avg_pool"

    def describe(self, call: Call) -> Windowed:
        return self._pool(call, self._mean(call))


@dataclass(frozen=True)
class MaxUnpool(Function):
    name: ClassVar[str] = "max_unpool"
    input_names: ClassVar[tuple[str, ...]] = ("values", "indices")
    size: Any

    @property
    def _lengths(self) -> Any:
        return self.size

    def describe(self, call: Call) -> Unpool:
        axes = self.axes(call.shape)
        size = by_rising_axis(axes, checks.per_axis("size", self.size, len(axes)))
        numbering, fill = Numbering("plane", call.index_type()), call.unpool_fill()
        return Unpool(call.shape, call.dtype, tuple(sorted(axes)), size, numbering, fill=fill)


OPERATORS = (
    MaxPool,
    MinPool,
    SumPool,
    ModePool,
    MedianPool,
    QuantilePool,
    VarPool,
    StdPool,
    WeightedPool,
    AreaPool,
    AvgPool,
    LpPool,
    AdaptiveMaxPool,
    AdaptiveAvgPool,
    GlobalMaxPool,
    GlobalAvgPool,
    MaxUnpool,
)
