"""ONNX's pooling operators, as the operator text defines them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, ClassVar

from poolsmith.core import checks, compare
from poolsmith.core.dtypes import Array, Shape, element_type, held_by, is_float
from poolsmith.core.errors import PoolingError
from poolsmith.core.operations import Unpool
from poolsmith.core.pool import Numbering, Pool
from poolsmith.core.reductions import Max, Mean, Norm, Reduction
from poolsmith.core.regions import Regions, Sampling
from poolsmith.core.windows import DivisorRule, Sliding, Windows, ceil_div, whole
from poolsmith.dialects import regions
from poolsmith.dialects.common import Axis, entries, spatial, windows_over
from poolsmith.dialects.definition import Attributes, Call, Definition

READINGS = {"spec": "the ONNX text", "onnxruntime": "ONNX Runtime"}


@dataclass(frozen=True, kw_only=True)
class _Operator(Definition):
    dialect: ClassVar[str] = "onnx"
    since: ClassVar[dict[str, int]] = {}
    """The opsets that brought attributes in."""
    opset: int = 22

    def __post_init__(self) -> None:
        checks.integer("opset", self.opset)
        for name, value in self.attributes.items():
            neutral = name == "dilations" and set(checks.integers(name, value)) == {1}
            if self.opset < self.since.get(name, 1) and not neutral:
                raise PoolingError(
                    f"{self.name} has {name} from opset {self.since[name]}, but opset={self.opset}"
                )

    def _spatial(self, shape: Shape) -> tuple[tuple[int, ...], Shape]:
        return spatial(self.name, shape, [max(len(shape) - 2, 1)])

    def _pool(self, call: Call, windows: Sequence[Windows], how: Reduction, **rest: Any) -> Pool:
        axes, _ = self._spatial(call.shape)
        rounding = call.rounding("even")
        rest.setdefault("empty", call.empty)
        return Pool(call.shape, call.dtype, axes, tuple(windows), how, rounding=rounding, **rest)


@dataclass(frozen=True, kw_only=True)
class _Kernel(_Operator):
    kernel_shape: Any
    strides: Any = None
    pads: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not checks.integers("kernel_shape", self.kernel_shape):
            raise PoolingError("kernel_shape=[]: needs an entry for each pooled axis")
        if checks.is_sequence(self.kernel_shape):
            self._axes(len(self.kernel_shape))

    def _axes(self, rank: int) -> list[Axis]:
        sides = entries("pads", _or(self.pads, 0), 2 * rank, minimum=0)
        return list(
            map(
                Axis,
                entries("kernel_shape", self.kernel_shape, rank),
                entries("strides", _or(self.strides, 1), rank),
                zip(sides[:rank], sides[rank:], strict=True),
                entries("dilations", _or(getattr(self, "dilations", None), 1), rank),
            )
        )


def _or(value: Any, default: int) -> Any:
    return default if value in (None, ()) else value


def _padded_as_runtime(axis: Axis, size: int, *, lower: bool) -> Axis:
    """ONNX Runtime's SAME: it overlooks dilation, and lets the pads go below zero."""
    total = (ceil_div(size, axis.stride) - 1) * axis.stride + axis.kernel - size
    before = math.trunc(Fraction(total + 1 if lower else total, 2))
    return axis._replace(pads=(before, total - before))


def _exponent(p: Any) -> float:
    if not 0 < checks.real("p", p) < math.inf:
        raise PoolingError(f"p={p}: must be positive and finite")
    return float(p)


@dataclass(frozen=True, kw_only=True)
class _Windowed(_Kernel):
    dilations: Any = None
    auto_pad: str = "NOTSET"
    ceil_mode: int = 0
    reading: str = "spec"
    """Not ONNX's: whose meaning `auto_pad` has, where the text and ONNX Runtime part."""

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.choice("reading", self.reading, READINGS)
        checks.flag("ceil_mode", self.ceil_mode)
        checks.choice("auto_pad", self.auto_pad, ("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"))
        if self.auto_pad != "NOTSET" and any(checks.integers("pads", _or(self.pads, 0), 0)):
            raise PoolingError(f"pads={self.pads} and auto_pad={self.auto_pad!r}: give only one")

    def _windows(self, shape: Shape, divisor: DivisorRule = "valid") -> Sequence[Windows]:
        _, sizes = self._spatial(shape)
        axes = self._axes(len(sizes))
        if self.auto_pad.startswith("SAME"):
            lower = self.auto_pad == "SAME_LOWER"
            pad = Axis.padded_same if self.reading == "spec" else _padded_as_runtime
            axes = [pad(axis, size, lower=lower) for axis, size in zip(axes, sizes, strict=True)]
        ceil = self.ceil_mode and (self.auto_pad == "NOTSET" or self.reading != "spec")
        return windows_over(axes, sizes, "ceil_drop" if ceil else "floor", divisor)

    def dispute(self, call: Call) -> str | None:
        if self.auto_pad == "NOTSET":
            return None
        pools: list[Pool] = []
        for reading, reader in READINGS.items():
            try:
                pool = replace(self, reading=reading).describe(replace(call, empty=0))
            except PoolingError as refusal:
                return f"{reader} differs: {refusal}" if pools else None
            assert isinstance(pool, Pool)
            pools.append(pool)
        spec, runtime = pools
        mismatch = compare.mismatch(spec, runtime, (READINGS["spec"], READINGS["onnxruntime"]))
        return None if mismatch is None else str(mismatch)

    def caveats(self, call: Call) -> Iterator[str]:
        if self.reading == "spec" and self.dispute(call):
            yield "windows: ONNX Runtime departs from the text; reading='onnxruntime' follows it"

    @staticmethod
    def _spelt(axes: Sequence[Axis], ceil_mode: int, **rest: Any) -> Attributes:
        pads = [axis.pads[side] for side in (0, 1) for axis in axes]
        dilations = [axis.dilation for axis in axes]
        return {
            "kernel_shape": [axis.kernel for axis in axes],
            "strides": [axis.stride for axis in axes],
            "pads": pads if any(pads) else None,
            "dilations": dilations if max(dilations) > 1 else None,
            "ceil_mode": ceil_mode,
            **rest,
        }


@dataclass(frozen=True, kw_only=True)
class MaxPool(_Windowed):
    name: ClassVar[str] = "MaxPool"
    since: ClassVar[dict[str, int]] = {"storage_order": 8, "dilations": 10, "ceil_mode": 10}
    storage_order: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.flag("storage_order", self.storage_order)

    def describe(self, call: Call) -> Pool:
        indexed = call.return_indices and self.opset >= 8
        numbering = Numbering("tensor", column_major=bool(self.storage_order)) if indexed else None
        return self._pool(call, self._windows(call.shape), Max(), numbering=numbering)

    def notes(self, call: Call) -> Iterator[tuple[str, str]]:
        if is_float(call.dtype):
            yield "left open", "NaN: ONNX does not say, and its runtimes mostly drop it"

    @classmethod
    def spellings(cls, pool: Pool, axes: Sequence[Axis]) -> Iterator[Attributes]:
        if isinstance(pool.reduction, Max):
            yield from (cls._spelt(axes, ceil) for ceil in (0, 1))


@dataclass(frozen=True, kw_only=True)
class AveragePool(_Windowed):
    name: ClassVar[str] = "AveragePool"
    since: ClassVar[dict[str, int]] = {"count_include_pad": 7, "ceil_mode": 10, "dilations": 19}
    count_include_pad: int = 0
    count_overhang: bool = False
    """Not ONNX's: it picks one of the two readings of ceil_mode with count_include_pad."""

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.flag("count_include_pad", self.count_include_pad)
        checks.flag("count_overhang", self.count_overhang)

    def _windows(self, shape: Shape, divisor: DivisorRule = "valid") -> Sequence[Windows]:
        windows = super()._windows(shape, divisor)
        for w in windows:
            if isinstance(w, Sliding) and w.asked and w.asked.after < min(w.after, 0):
                raise PoolingError(
                    "ONNX Runtime ends this average's last window at a negative pad, short of the "
                    "input's end, which poolsmith does not reproduce"
                )
        return windows

    def describe(self, call: Call) -> Pool:
        if not self.count_include_pad:
            return self._pool(call, self._windows(call.shape), Mean())
        windows = self._windows(call.shape, "kernel" if self.count_overhang else "padded")
        return self._pool(call, windows, Mean(), empty=call.zero)

    @classmethod
    def spellings(cls, pool: Pool, axes: Sequence[Axis]) -> Iterator[Attributes]:
        if isinstance(pool.reduction, Mean):
            for ceil in (0, 1):
                yield from (cls._spelt(axes, ceil, count_include_pad=flag) for flag in (0, 1))


@dataclass(frozen=True, kw_only=True)
class LpPool(_Windowed):
    name: ClassVar[str] = "LpPool"
    since: ClassVar[dict[str, int]] = {"ceil_mode": 18, "dilations": 18}
    p: float = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        _exponent(self.p)

    def describe(self, call: Call) -> Pool:
        windows = self._windows(call.shape)
        return self._pool(call, windows, Norm(float(self.p)), divisor=1, empty=call.zero)

    @classmethod
    def spellings(cls, pool: Pool, axes: Sequence[Axis]) -> Iterator[Attributes]:
        # Since opset 2 a model can store only a whole p.
        if isinstance(pool.reduction, Norm) and pool.reduction.p % 1 == 0:
            yield from (cls._spelt(axes, ceil, p=int(pool.reduction.p)) for ceil in (0, 1))


@dataclass(frozen=True, kw_only=True)
class _Global(_Operator):
    def _over_all(self, call: Call, reduction: Reduction, **rest: Any) -> Pool:
        _, sizes = self._spatial(call.shape)
        return self._pool(call, list(map(whole, sizes)), reduction, **rest)


@dataclass(frozen=True, kw_only=True)
class GlobalMaxPool(_Global):
    name: ClassVar[str] = "GlobalMaxPool"

    def describe(self, call: Call) -> Pool:
        return self._over_all(call, Max())


@dataclass(frozen=True, kw_only=True)
class GlobalAveragePool(_Global):
    name: ClassVar[str] = "GlobalAveragePool"

    def describe(self, call: Call) -> Pool:
        return self._over_all(call, Mean())


@dataclass(frozen=True, kw_only=True)
class GlobalLpPool(_Global):
    name: ClassVar[str] = "GlobalLpPool"
    p: float = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        _exponent(self.p)

    def describe(self, call: Call) -> Pool:
        return self._over_all(call, Norm(float(self.p)), divisor=1)


@dataclass(frozen=True, kw_only=True)
class MaxUnpool(_Kernel):
    name: ClassVar[str] = "MaxUnpool"
    input_names: ClassVar[tuple[str, ...]] = ("X", "I")
    settles: ClassVar[bool] = True
    output_shape: Any = None
    """ONNX's optional third input, which a call may also pass as that."""

    def settled(self, inputs: Sequence[Array]) -> tuple[Definition, int]:
        if len(inputs) != 3:
            return self, len(inputs)
        if self.output_shape is not None:
            raise PoolingError("output_shape is given twice: as an attribute and as an input")
        return replace(self, output_shape=checks.shape_of(inputs[2], "output_shape")), 2

    def describe(self, call: Call) -> Unpool:
        axes, counts = self._spatial(call.shape)
        if self.output_shape is None:
            pairs = zip(counts, self._axes(len(axes)), strict=True)
            size = tuple((n - 1) * axis.stride + axis.kernel - sum(axis.pads) for n, axis in pairs)
        else:
            shape = checks.shape_of(self.output_shape, "output_shape")
            if len(shape) != len(call.shape) or shape[:2] != call.shape[:2]:
                raise PoolingError(
                    f"output_shape={list(shape)}: must have the rank, batch and channels "
                    f"of the input, {call.shape}"
                )
            size = shape[2:]
        size = checks.integers("the output's length", size)
        numbering = Numbering("tensor", call.index_type())
        return Unpool(call.shape, call.dtype, axes, size, numbering, fill=call.unpool_fill())


@dataclass(frozen=True, kw_only=True)
class _Boxed(_Operator):
    spatial_scale: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settings()

    def _settings(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def _scale(self) -> float:
        """As a model stores it, even for a float64 map."""
        return held_by(
            element_type("float32"), "spatial_scale", regions.spatial_scale(self.spatial_scale)
        )

    def describe(self, call: Call) -> Regions:
        return regions.over_boxes(self.name, call, *self._settings())


@dataclass(frozen=True, kw_only=True)
class RoiAlign(_Boxed):
    name: ClassVar[str] = "RoiAlign"
    input_names: ClassVar[tuple[str, ...]] = ("X", "rois", "batch_indices")
    box_names: ClassVar[tuple[str, ...]] = input_names[1:]
    since: ClassVar[dict[str, int]] = {"coordinate_transformation_mode": 16}
    mode: str = "avg"
    output_height: int = 1
    output_width: int = 1
    sampling_ratio: int = 0
    coordinate_transformation_mode: str | None = None
    """By default "half_pixel", and before opset 16 "output_half_pixel"."""

    def _settings(self) -> tuple[Any, ...]:
        rules, given = ("output_half_pixel", "half_pixel"), self.coordinate_transformation_mode
        rule = rules[self.opset >= 16] if given is None else given
        sampling = Sampling(
            regions.sampling_ratio(self.sampling_ratio, 0),
            checks.choice("coordinate_transformation_mode", rule, rules) == "half_pixel",
            checks.choice("mode", self.mode, ("avg", "max")) == "max",
        )
        bins = [checks.integer(n, getattr(self, n)) for n in ("output_height", "output_width")]
        return tuple(bins), self._scale(), sampling


@dataclass(frozen=True, kw_only=True)
class MaxRoiPool(_Boxed):
    name: ClassVar[str] = "MaxRoiPool"
    input_names: ClassVar[tuple[str, ...]] = ("X", "rois")
    box_names: ClassVar[tuple[str, ...]] = input_names[1:]
    pooled_shape: Any

    def _settings(self) -> tuple[Any, ...]:
        return entries("pooled_shape", self.pooled_shape, 2), self._scale()


OPERATORS = (
    MaxPool,
    AveragePool,
    LpPool,
    GlobalMaxPool,
    GlobalAveragePool,
    GlobalLpPool,
    MaxUnpool,
    RoiAlign,
    MaxRoiPool,
)
