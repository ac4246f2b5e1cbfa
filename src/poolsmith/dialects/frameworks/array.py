"""poolsmith's own functions: PyTorch's meaning, without its needless refusals."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from poolsmith.core import checks
from poolsmith.core.dtypes import Shape, element_type, finite_range, held_by, is_float
from poolsmith.core.errors import PoolingError
from poolsmith.core.operations import Unpool
from poolsmith.core.pool import Numbering, Pool
from poolsmith.core.reductions import (
    Max,
    Mean,
    MeanAs,
    Min,
    Missing,
    Mode,
    Norm,
    Reduction,
    Skipping,
    Sum,
)
from poolsmith.core.windows import DivisorRule, Windows, adaptive, same_pads, sliding
from poolsmith.dialects.axes import check_axis, check_layout, given_axes, pooled_axes
from poolsmith.dialects.common import Axis
from poolsmith.dialects.definition import NATIVE, Attributes, Call, Definition

_Entry = TypeVar("_Entry")
_LARGEST_FLOAT32 = finite_range(element_type("float32"))[1]


def _pad_pairs(padding: Any) -> list[tuple[int, int]]:
    pairs = []
    for entry in padding if checks.is_sequence(padding) else (padding,):
        sides = checks.integers("padding", entry, minimum=0)
        if checks.is_sequence(entry) and len(sides) != 2:
            raise PoolingError(f"padding={padding!r}: an entry is an int or a (before, after) pair")
        pairs.append((sides[0], sides[-1]))
    return pairs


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
class _Function(Definition):
    dialect: ClassVar[str] = NATIVE
    native: ClassVar[bool] = True
    layout: str | None = field(default=None, kw_only=True)
    axis: Any = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.layout is not None:
            check_layout(self.layout)
        if self.axis is not None:
            check_axis(self.axis)
            if self.layout is not None:
                raise PoolingError("layout and axis both say which axes to pool: give one")

    @property
    def _lengths(self) -> Any:
        """The kernel or the output size."""
        return None

    def axes(self, shape: Shape) -> tuple[int, ...]:
        """The pooled axes, in the order in which the attributes list them."""
        if self.axis is not None:
            return given_axes(self.axis, shape)
        lengths = self._lengths
        if self.layout is None and checks.is_sequence(lengths) and len(lengths) == len(shape) > 0:
            return tuple(range(len(shape)))
        return pooled_axes(self.layout, shape)

    def _windows(self, sizes: Shape) -> tuple[Windows, ...]:
        """One window over each whole axis, unless a subclass has others."""
        return tuple(adaptive(size, 1) for size in sizes)

    def _pool(
        self, call: Call, reduction: Reduction, divisor: int | None = None, indices: bool = False
    ) -> Pool:
        if call.input_quant is not None:
            reduction.require("quantised pooling (input_quant)", Max, Min, Mean, Norm)
        axes = self.axes(call.shape)
        windows = self._windows(tuple(call.shape[axis] for axis in axes))
        return Pool(
            call.shape,
            call.dtype,
            tuple(sorted(axes)),
            _by_rising_axis(axes, windows),
            reduction,
            divisor,
            Numbering() if indices or call.return_indices else None,
            call.rounding("even"),
        )


def _by_rising_axis(axes: Sequence[int], entries: Sequence[_Entry]) -> tuple[_Entry, ...]:
    return tuple(entries[axes.index(axis)] for axis in sorted(axes))


@dataclass(frozen=True)
class _MaySkip(_Function):
    skipna: bool = field(default=False, kw_only=True)
    nodata: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.flag("skipna", self.skipna)
        if self.nodata is not None and not isinstance(self.nodata, bool):
            checks.real("nodata", self.nodata)

    @classmethod
    def as_literals(cls, attributes: Attributes) -> Attributes:
        nodata = attributes.get("nodata")
        if getattr(nodata, "shape", ()) != () or nodata == nodata:
            return attributes
        checks.flag("skipna", attributes.get("skipna", False))
        return attributes | {"skipna": True, "nodata": None}  # NaN, as raster files declare it

    @property
    def usual_dtype(self) -> str:
        return "float32" if abs(self.nodata or 0) <= _LARGEST_FLOAT32 else "float64"

    def _pool(
        self, call: Call, reduction: Reduction, divisor: int | None = None, indices: bool = False
    ) -> Pool:
        nan, result = bool(self.skipna) and is_float(call.dtype), reduction.result_type(call.dtype)
        if self.nodata is not None:
            values = (held_by(dtype, "nodata", self.nodata) for dtype in (call.dtype, result))
            reduction = Skipping(reduction, Missing(nan, *values))
        elif nan and is_float(result):
            reduction = Skipping(reduction, Missing(nan))
        elif nan:
            raise PoolingError(
                f"skipna=True: dtype {result} has no NaN for a window with no cell left: "
                "give nodata, or a float dtype"
            )
        return super()._pool(call, reduction, divisor, indices)


@dataclass(frozen=True)
class _Summing(_MaySkip):
    dtype: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dtype == "bool":
            raise PoolingError("dtype='bool' cannot hold a sum or an average: name a number")

    @classmethod
    def as_literals(cls, attributes: Attributes) -> Attributes:
        if (dtype := attributes.get("dtype")) is not None:
            attributes = attributes | {"dtype": element_type(dtype).name}
        return super().as_literals(attributes)

    @property
    def usual_dtype(self) -> str:
        """Floats could leave a NaN, which an integer result cannot keep."""
        whole = self.dtype is not None and not is_float(element_type(self.dtype))
        return "int64" if whole and self.skipna and self.nodata is None else super().usual_dtype

    def _mean(self, call: Call) -> Reduction:
        same = self.dtype is None or self.dtype == call.dtype.name
        return Mean() if same else MeanAs(element_type(self.dtype))


@dataclass(frozen=True)
class _Windowed(_Function):
    kernel: Any
    stride: Any = None
    padding: Any = 0
    dilation: Any = field(default=1, kw_only=True)
    ceil_mode: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integers("kernel", self.kernel)
        checks.integers("stride", self.kernel if self.stride is None else self.stride)
        checks.integers("dilation", self.dilation)
        checks.flag("ceil_mode", self.ceil_mode)
        if isinstance(self.padding, str):
            checks.choice("padding", self.padding, ("same", "valid"))
        else:
            _pad_pairs(self.padding)

    @property
    def _lengths(self) -> Any:
        return self.kernel

    @property
    def _divisor_rule(self) -> DivisorRule:
        return "valid"

    def _windows(self, sizes: Shape) -> tuple[Windows, ...]:
        rank = len(sizes)
        kernels = checks.per_axis("kernel", self.kernel, rank)
        strides = kernels if self.stride is None else checks.per_axis("stride", self.stride, rank)
        dilations = checks.per_axis("dilation", self.dilation, rank)
        if self.padding == "same":
            pads = list(map(same_pads, sizes, kernels, strides, dilations))
        else:
            pads = _pad_pairs(0 if self.padding == "valid" else self.padding)
        if len(pads) not in (1, rank):
            raise PoolingError(
                f"padding={self.padding!r}: has {len(pads)} entries, needs one or one for each "
                f"of the {rank} pooled axes"
            )
        axes = zip(sizes, kernels, strides, pads * (rank // len(pads)), dilations, strict=True)
        return tuple(
            sliding(
                *axis, rule="ceil_drop" if self.ceil_mode else "floor", divisor=self._divisor_rule
            )
            for axis in axes
        )


@dataclass(frozen=True)
class MaxPool(_MaySkip, _Windowed):
    name: ClassVar[str] = "max_pool"
    return_indices: bool = field(default=False, kw_only=True)

    def describe(self, call: Call) -> Pool:
        return self._pool(call, Max(), indices=checks.flag("return_indices", self.return_indices))

    @classmethod
    def spellings(cls, pool: Pool, axes: Sequence[Axis]) -> Iterator[Attributes]:
        if isinstance(pool.reduction, Max):
            yield from _spelt(axes, return_indices=pool.numbering is not None)


@dataclass(frozen=True)
class MinPool(_MaySkip, _Windowed):
    name: ClassVar[str] = "min_pool"
    return_indices: bool = field(default=False, kw_only=True)

    def describe(self, call: Call) -> Pool:
        return self._pool(call, Min(), indices=checks.flag("return_indices", self.return_indices))


@dataclass(frozen=True)
class SumPool(_Summing, _Windowed):
    name: ClassVar[str] = "sum_pool"

    def describe(self, call: Call) -> Pool:
        return self._pool(call, Sum(None if self.dtype is None else element_type(self.dtype)))


@dataclass(frozen=True)
class ModePool(_Windowed):
    name: ClassVar[str] = "mode_pool"

    def __post_init__(self) -> None:
        super().__post_init__()
        if set(checks.integers("dilation", self.dilation)) != {1}:
            raise Mode().refused_by("dilated windows")

    @property
    def usual_dtype(self) -> str:
        return "int64"

    def describe(self, call: Call) -> Pool:
        pool = self._pool(call, Mode())
        if (taps := math.prod(windows.longest for windows in pool.windows)) > Mode.MOST_TAPS:
            raise PoolingError(
                f"kernel={self.kernel} makes a window of {taps} cells: "
                f"mode_pool takes at most {Mode.MOST_TAPS}"
            )
        return pool


@dataclass(frozen=True)
class AvgPool(_Summing, _Windowed):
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

    def describe(self, call: Call) -> Pool:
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
class LpPool(_Windowed, _Exponent):  # the last base's fields come first: lp_pool(p, kernel)
    name: ClassVar[str] = "lp_pool"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < checks.real("p", self.p) < math.inf:
            raise PoolingError(f"p={self.p}: must be positive and finite")

    def describe(self, call: Call) -> Pool:
        return self._pool(call, Norm(float(self.p)), divisor=1)

    @classmethod
    def spellings(cls, pool: Pool, axes: Sequence[Axis]) -> Iterator[Attributes]:
        if isinstance(pool.reduction, Norm):
            yield from _spelt(axes, p=pool.reduction.p)


@dataclass(frozen=True)
class _Adaptive(_Function):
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

    def _windows(self, sizes: Shape) -> tuple[Windows, ...]:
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
class AdaptiveMaxPool(_MaySkip, _Adaptive):
    name: ClassVar[str] = "adaptive_max_pool"
    return_indices: bool = field(default=False, kw_only=True)

    def describe(self, call: Call) -> Pool:
        return self._pool(call, Max(), indices=checks.flag("return_indices", self.return_indices))


@dataclass(frozen=True)
class AdaptiveAvgPool(_Summing, _Adaptive):
    name: ClassVar[str] = "adaptive_avg_pool"

    def describe(self, call: Call) -> Pool:
        return self._pool(call, self._mean(call))


@dataclass(frozen=True)
class GlobalMaxPool(_MaySkip):
    name: ClassVar[str] = "global_max_pool"

    def describe(self, call: Call) -> Pool:
        return self._pool(call, Max())


@dataclass(frozen=True)
class GlobalAvgPool(_Summing):
    name: ClassVar[str] = "global_avg_pool"

    def describe(self, call: Call) -> Pool:
        return self._pool(call, self._mean(call))


@dataclass(frozen=True)
class MaxUnpool(_Function):
    name: ClassVar[str] = "max_unpool"
    input_names: ClassVar[tuple[str, ...]] = ("values", "indices")
    size: Any

    @property
    def _lengths(self) -> Any:
        return self.size

    def describe(self, call: Call) -> Unpool:
        axes = self.axes(call.shape)
        size = _by_rising_axis(axes, checks.per_axis("size", self.size, len(axes)))
        numbering, fill = Numbering("plane", call.index_type()), call.unpool_fill()
        return Unpool(call.shape, call.dtype, tuple(sorted(axes)), size, numbering, fill=fill)


OPERATORS = (
    MaxPool,
    MinPool,
    SumPool,
    ModePool,
    AvgPool,
    LpPool,
    AdaptiveMaxPool,
    AdaptiveAvgPool,
    GlobalMaxPool,
    GlobalAvgPool,
    MaxUnpool,
)
