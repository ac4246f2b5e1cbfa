"""The attributes that poolsmith's own functions share: axes, missing cells, padding and kernels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import numpy as np

from poolsmith.core import checks
from poolsmith.core.borders import PAD_MODES, bordered
from poolsmith.core.dtypes import Array, DType, Shape, element_type, finite_range, held_by, is_float
from poolsmith.core.errors import PoolingError
from poolsmith.core.footprints import Footprint, with_footprint
from poolsmith.core.pool import Numbering, Pool, Windowed
from poolsmith.core.reductions import Max, Mean, Min, Missing, Norm, Reduction, Skipping
from poolsmith.core.windows import DivisorRule, Sliding, Windows, adaptive, same_pads, sliding
from poolsmith.dialects.axes import check_axis, check_layout, given_axes, pooled_axes
from poolsmith.dialects.definition import NATIVE, Attributes, Call, Definition

_Entry = TypeVar("_Entry")
_LARGEST_FLOAT32 = finite_range(element_type("float32"))[1]


def by_rising_axis(axes: Sequence[int], entries: Sequence[_Entry]) -> tuple[_Entry, ...]:
    return tuple(entries[axes.index(axis)] for axis in sorted(axes))


@dataclass(frozen=True)
class Function(Definition):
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

    def _windows(self, sizes: Shape) -> Sequence[Windows]:
        """One window over each whole axis, unless a subclass has others."""
        return [adaptive(size, 1) for size in sizes]

    def _require_taps(self, rank: int) -> None:
        """Refuse windows of too few cells or too many."""

    def _left_out(self) -> Missing:
        """As the attributes give it."""
        return Missing(nan=False)

    def _missing(self, dtype: DType, result: DType) -> Missing | None:
        nan, nodata, _, fewest = self._left_out()
        nan = nan and is_float(dtype)
        if nodata is not None:
            value, as_result = (held_by(held, "nodata", nodata) for held in (dtype, result))
            return Missing(nan, value, as_result, fewest)
        if not (nan or fewest > 1):
            return None
        if not is_float(result):
            option = "skipna=True" if nan else f"min_count={fewest}"
            raise PoolingError(
                f"{option}: dtype {result} has no NaN for a window with too few cells left: "
                "give nodata, or a float dtype"
            )
        return Missing(nan, fewest=fewest)

    def _pool(
        self, call: Call, reduction: Reduction, divisor: int | None = None, indices: bool = False
    ) -> Windowed:
        axes = self.axes(call.shape)
        self._require_taps(len(axes))
        if missing := self._missing(call.dtype, reduction.result_type(call.dtype)):
            reduction = Skipping(reduction, missing)
        if call.input_quant is not None:
            reduction.require("quantised pooling (input_quant)", Max, Min, Mean, Norm)
        numbering = Numbering() if indices or call.return_indices else None
        rest = reduction, divisor, numbering, call.rounding("even")
        return self._over(call, axes, *rest)

    def _over(self, call: Call, axes: tuple[int, ...], *rest: Any) -> Windowed:
        """`rest` are the fields of a `Pool` after its windows."""
        windows = by_rising_axis(axes, self._windows(tuple(call.shape[axis] for axis in axes)))
        return Pool(call.shape, call.dtype, tuple(sorted(axes)), windows, *rest)


@dataclass(frozen=True)
class MaySkip(Function):
    skipna: bool = field(default=False, kw_only=True)
    nodata: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.flag("skipna", self.skipna)
        if self.nodata is not None and not isinstance(self.nodata, bool):
            checks.real("nodata", self.nodata)

    @classmethod
    def as_literals(cls, attributes: Attributes) -> Attributes:
        attributes = super().as_literals(attributes)
        nodata = attributes.get("nodata")
        if getattr(nodata, "shape", ()) != () or nodata == nodata:
            return attributes
        checks.flag("skipna", attributes.get("skipna", False))
        return attributes | {"skipna": True, "nodata": None}  # NaN, as raster files declare it

    @property
    def usual_dtype(self) -> str:
        return "float32" if abs(self.nodata or 0) <= _LARGEST_FLOAT32 else "float64"

    def _left_out(self) -> Missing:
        return super()._left_out()._replace(nan=bool(self.skipna), value=self.nodata)


@dataclass(frozen=True)
class Typed(Function):
    """Its result may have another type than its input."""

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
        left_out, given = self._left_out(), self._given_type
        whole = given is not None and not is_float(given)
        return "int64" if whole and left_out.nan and left_out.value is None else super().usual_dtype

    @property
    def _given_type(self) -> DType | None:
        return None if self.dtype is None else element_type(self.dtype)

    def _number_type(self, call: Call) -> DType:
        """The result's, where it lies between cells."""
        if self._given_type is None and call.dtype.kind == "b":
            raise PoolingError(f"dtype bool cannot hold what {self.name} gives: give it a dtype")
        return call.dtype if self._given_type is None else self._given_type


@dataclass(frozen=True)
class Padded(Function):
    """Its windows slide."""

    most_taps: ClassVar[float] = math.inf
    stride: Any = None
    padding: Any = 0
    dilation: Any = field(default=1, kw_only=True)
    ceil_mode: bool = field(default=False, kw_only=True)
    pad_mode: str | None = field(default=None, kw_only=True)
    min_count: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integers("kernel", self._lengths)
        checks.integers("stride", 1 if self.stride is None else self.stride)
        checks.integers("dilation", self.dilation)
        checks.flag("ceil_mode", self.ceil_mode)
        if isinstance(self.padding, str):
            checks.choice("padding", self.padding, ("same", "valid", "causal"))
        else:
            _pad_pairs(self.padding)
        if self.pad_mode is not None:
            checks.choice("pad_mode", self.pad_mode, PAD_MODES)
        if self.min_count is not None:
            checks.integer("min_count", self.min_count)

    @property
    def _divisor_rule(self) -> DivisorRule:
        return "valid"

    def _left_out(self) -> Missing:
        return super()._left_out()._replace(fewest=self.min_count or 1)

    def _windows(self, sizes: Shape) -> list[Sliding]:
        rank = len(sizes)
        kernels = checks.per_axis("kernel", self._lengths, rank)
        strides = kernels if self.stride is None else checks.per_axis("stride", self.stride, rank)
        dilations = checks.per_axis("dilation", self.dilation, rank)
        if self.padding == "same":
            pads = list(map(same_pads, sizes, kernels, strides, dilations))
        elif self.padding == "causal":
            pads = [((k - 1) * dilation, 0) for k, dilation in zip(kernels, dilations, strict=True)]
        else:
            pads = _pad_pairs(0 if self.padding == "valid" else self.padding)
        if len(pads) not in (1, rank):
            raise PoolingError(
                f"padding={self.padding!r}: has {len(pads)} entries, needs one or one for each "
                f"of the {rank} pooled axes"
            )
        axes = zip(sizes, kernels, strides, pads * (rank // len(pads)), dilations, strict=True)
        return [
            sliding(
                *axis, rule="ceil_drop" if self.ceil_mode else "floor", divisor=self._divisor_rule
            )
            for axis in axes
        ]

    def _taps(self, rank: int) -> int:
        return math.prod(checks.per_axis("kernel", self._lengths, rank))

    def _require_taps(self, rank: int) -> None:
        taps = self._taps(rank)
        if self.min_count is not None and self.min_count > taps:
            raise PoolingError(
                f"min_count={self.min_count}: no window can reach it, since each has {taps} cells"
            )
        if taps > self.most_taps:
            raise PoolingError(
                f"kernel={self._lengths} makes a window of {taps} cells: "
                f"{self.name} takes at most {self.most_taps}"
            )

    def _with_border(self, call: Call, axes: tuple[int, ...], make: Any) -> Windowed:
        """`make(shape, axes, windows)` gives the operation on an array that needs no border."""
        windows = by_rising_axis(axes, self._windows(tuple(call.shape[axis] for axis in axes)))
        mode = checks.choice("pad_mode", self.pad_mode, PAD_MODES) if self.pad_mode else None
        return bordered(make, call.shape, tuple(sorted(axes)), windows, mode)


def _pad_pairs(padding: Any) -> list[tuple[int, int]]:
    pairs = []
    for entry in padding if checks.is_sequence(padding) else (padding,):
        sides = checks.integers("padding", entry, minimum=0)
        if checks.is_sequence(entry) and len(sides) != 2:
            raise PoolingError(f"padding={padding!r}: an entry is an int or a (before, after) pair")
        pairs.append((sides[0], sides[-1]))
    return pairs


@dataclass(frozen=True)
class _Kernel:
    kernel: Any


@dataclass(frozen=True)
class Kernelled(Padded, _Kernel):  # the last base's fields come first
    """Its kernel is lengths, or a footprint: nested tuples of True and False."""

    takes_footprints: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if (mask := self._mask()) is not None and not self.takes_footprints:
            raise PoolingError(f"a footprint is not offered by {self.name}: give it lengths")
        if mask is not None and not mask.any():
            raise PoolingError("kernel: the footprint is empty, and must have a cell that is True")
        super().__post_init__()

    @classmethod
    def as_literals(cls, attributes: Attributes) -> Attributes:
        Footprint.require_size(math.prod(getattr(attributes["kernel"], "shape", ())))
        return super().as_literals(attributes)

    def _mask(self) -> Array | None:
        first = self.kernel
        while type(first) is tuple and first:
            first = first[0]
        if first is self.kernel or (type(first) is not bool and first is self.kernel[0]):
            return None
        if "_footprint" not in vars(self):
            vars(self)["_footprint"] = _as_footprint(self.kernel)
        mask: Array = vars(self)["_footprint"]
        return mask

    @property
    def _lengths(self) -> Any:
        return self.kernel if (mask := self._mask()) is None else mask.shape

    def _taps(self, rank: int) -> int:
        if (mask := self._mask()) is None:
            return super()._taps(rank)
        if mask.ndim != rank:
            raise PoolingError(f"kernel: the footprint has {mask.ndim} axes, but {rank} are pooled")
        return int(mask.sum())

    def _over(self, call: Call, axes: tuple[int, ...], *rest: Any) -> Windowed:
        if (mask := self._mask()) is not None:
            mask = mask.transpose(np.argsort(axes))

        def make(shape: Shape, *geometry: Any) -> Pool | Footprint:
            return with_footprint(Pool(shape, call.dtype, *geometry, *rest), mask)

        return self._with_border(call, axes, make)


def _as_footprint(kernel: tuple[Any, ...]) -> Array:
    try:
        mask = np.array(kernel)
    except ValueError:
        raise PoolingError("kernel: a footprint's rows must all have one length") from None
    if mask.size and mask.dtype != bool:
        raise PoolingError(
            f"kernel has {mask.ndim} axes of dtype {mask.dtype}: it must be lengths, or a "
            "footprint of True and False, such as footprint.astype(bool)"
        )
    Footprint.require_size(mask.size)
    return mask
