"""VeriSilicon's TIM-VX. Attributes run innermost first: (w, h, d), (left, right, top, bottom)."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np

from poolsmith.core import checks
from poolsmith.core.borders import Border, Bordered
from poolsmith.core.dtypes import Shape, is_float
from poolsmith.core.errors import PoolingError
from poolsmith.core.operations import Gradient, Operation, Unpool
from poolsmith.core.pool import Numbering, Pool, resized
from poolsmith.core.quant import Rounding, Ties
from poolsmith.core.reductions import Max, Mean, Norm, Reduction
from poolsmith.core.windows import Sliding, sliding
from poolsmith.dialects import common
from poolsmith.dialects.common import Axis, entries
from poolsmith.dialects.definition import Attributes, Call, Definition

_TYPES: dict[str, Reduction] = {
    "MAX": Max("skip"),
    "AVG": Mean(),
    "AVG_ANDROID": Mean(),
    "L2": Norm(2.0),
}
_BUILT_TYPES = ("float32", "float16", "int8", "uint8", "int16")
_LONGEST_AXIS = 65535
# Those of sides up to 4. At 10, 14, 20, 30, 196 and 256 cells, the simulator leaves the rule.
_AREAS_THAT_KEEP_TIES = (1, 2, 3, 4, 6, 8, 9, 12, 16)
# Where a tie goes in each core's convolution engine. The first is the simulator's own default.
_CORES: dict[str, Ties] = {
    "default": "away",
    "VIP8000NANOSI_PID0XB5": "away",
    "VIPNANOQ_PID0X82": "inward",
}


def _is_fixed_point(call: Call) -> bool:
    """Whether signed codes can be TIM-VX's dynamic fixed point. Others are asymmetric."""
    quants = filter(None, (call.input_quant, call.output_quant))
    powers = all(not quant.zero_point and math.frexp(quant.scale)[0] == 0.5 for quant in quants)
    return call.dtype.name in ("int8", "int16") and powers


def _with_edges(pool: Pool) -> Bordered:
    """A max whose padding repeats the edge, which shows only in a window of no input cell."""
    borders, windows = [], []
    for w in pool.windows:
        assert isinstance(w, Sliding)
        borders.append(Border("edge", w.size, w.before, w.before + w.size + max(w.after, 0)))
        windows.append(sliding(borders[-1].length, w.kernel, w.stride, count=w.count))
    shape = resized(pool.shape, pool.axes, [border.length for border in borders])
    return Bordered(replace(pool, shape=shape, windows=tuple(windows), empty=None), tuple(borders))


@dataclass(frozen=True, kw_only=True)
class _Operator(Definition):
    dialect: ClassVar[str] = "timvx"
    rank: ClassVar[int] = 2
    any_int16: ClassVar[bool] = False
    ksize: Any
    stride: Any
    layout: str = "WHCN"

    def __post_init__(self) -> None:
        pooled = "WHD"[: self.rank]
        checks.choice("layout", self.layout, ("WHCN", "CWHN", f"{pooled}CN", f"C{pooled}N"))

    def obstacle(self, call: Call) -> str | None:
        if call.dtype.name not in _BUILT_TYPES:
            return f"dtype {call.dtype}: the library pools only {', '.join(_BUILT_TYPES)}"
        if call.dtype == "int16" and not _is_fixed_point(call) and not self.any_int16:
            return f"{self.name} takes int16 only with zero point 0, and a power of two as scale"
        return None

    def fault(self, call: Call) -> str | None:
        if self.layout[0] == "C" and self.name != "Pool2d":
            return f"TIM-VX reads a layout only for Pool2d: its {self.name} is wrong, or crashes"
        if max(self._spatial(call.shape)[1]) > _LONGEST_AXIS:
            return f"TIM-VX's simulator is wrong on a pooled axis of over {_LONGEST_AXIS} cells"
        return None

    def _spatial(self, shape: Shape) -> tuple[tuple[int, ...], Shape]:
        return common.spatial(self.name, shape, [self.rank], channels_last=self.layout[0] == "C")

    def _require_two_by_two(self) -> None:
        for name in ("ksize", "stride"):
            if entries(name, getattr(self, name), 2) != (2, 2):
                raise PoolingError(f"{name}={getattr(self, name)}: {self.name} takes only [2, 2]")


@dataclass(frozen=True, kw_only=True)
class _Windowed(_Operator):
    padding: str = "AUTO"
    pad: Any = 0
    round_type: str = "FLOOR"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.choice("padding", self.padding, ("AUTO", "VALID", "SAME"))
        checks.choice("round_type", self.round_type, ("FLOOR", "CEILING"))
        if any(common.flat_pads(self._axes())) and self.padding != "AUTO":
            raise PoolingError(f"pad={self.pad} and padding={self.padding!r}: give only one")

    @property
    def _type(self) -> str:
        return "MAX"

    def _axes(self) -> list[Axis]:
        kernels, strides = (entries(n, getattr(self, n), self.rank) for n in ("ksize", "stride"))
        return list(map(Axis, kernels, strides, common.pad_pairs("pad", self.pad, self.rank)))[::-1]

    def _pool(self, call: Call) -> Pool:
        places, sizes = self._spatial(call.shape)
        windows = common.windows_over(
            common.resolved(self._axes(), sizes, self.padding),
            sizes,
            "ceil" if self.round_type == "CEILING" else "floor",
            "kernel" if self._type == "AVG" else "valid",
        )
        # The shaders add the zero point, and then round to even.
        rounding = call.rounding("odd" if call.zero % 2 else "even")
        # 0 / 0 is stored as the lowest unsigned code, which is what an asymmetric int8 is inside.
        undefined = math.nan if is_float(call.dtype) else 0 if _is_fixed_point(call) else call.least
        averaged = self._type == "AVG_ANDROID" or (self._type == "L2" and call.dtype == "float16")
        empty = call.least if self._type == "MAX" else undefined if averaged else call.zero
        reduction = _TYPES[self._type]
        return Pool(
            call.shape, call.dtype, places, windows, reduction, rounding=rounding, empty=empty
        )

    def describe(self, call: Call) -> Operation:
        pool = self._pool(call)
        return _with_edges(pool) if self._type == "MAX" and common.first_empty(pool) else pool

    def caveats(self, call: Call) -> Iterator[str]:
        if call.dtype == "float16":
            yield "NaN and infinities: TIM-VX can read them in float16 as large finite numbers"
        if is_float(call.dtype) and self._type == "MAX":
            yield "NaN: TIM-VX's max starts again after one, and gives one that ends a window"
        ratio = call.rounding("even").ratio
        if math.frexp(ratio)[0] != 0.5:
            yield "integer rescaling: TIM-VX's multiplier is inexact, so a step apart near a tie"

    def fault(self, call: Call) -> str | None:
        if found := super().fault(call):
            return found
        if is_float(call.dtype):
            return None
        if call.dtype == "int16" and not _is_fixed_point(call):
            return "TIM-VX can give zeros or crash on int16, unless that is dynamic fixed point"
        axes = self._axes()
        erratic = call.dtype == "int16" or all(axis.kernel == 1 for axis in axes)
        if self._type == "MAX" and erratic and (empty := common.first_empty(self._pool(call))):
            return f"TIM-VX's max may not repeat the edge for a window of no input cell ({empty})"
        lopsided = any(a.stride == 2 and a.pads == (a.kernel - 1, 0) != (0, 0) for a in axes)
        if self._type == "MAX" and lopsided:
            return "TIM-VX can use up all memory on an integer max of stride 2, padded only ahead"
        return None

    @classmethod
    def _spelt(cls, axes: Sequence[Axis], **rest: Any) -> Iterator[Attributes]:
        for round_type in ("FLOOR", "CEILING") if cls.rank == len(axes) else ():
            yield {
                "ksize": [axis.kernel for axis in axes[::-1]],
                "stride": [axis.stride for axis in axes[::-1]],
                "pad": common.flat_pads(axes[::-1]),
                "round_type": round_type,
                **rest,
            }


@dataclass(frozen=True, kw_only=True)
class PoolNd(_Windowed):
    """With `input_size` it is global, and with `output_size` too it is TIM-VX's adaptive pool."""

    type: str
    ksize: Any = None
    stride: Any = None
    input_size: Any = None
    output_size: Any = None
    core: str = "default"
    """The simulator's `VSIMULATOR_CONFIG`."""
    any_int16: ClassVar[bool] = True

    def __post_init__(self) -> None:
        checks.choice("type", self.type, _TYPES)
        checks.choice("core", self.core, _CORES)
        classic = (self.ksize, self.stride)
        if self.input_size is None:
            complete = None not in classic and self.output_size is None
        else:
            complete = classic == (None, None) and self.pad == 0 and self.padding != "SAME"
        if not complete:
            raise PoolingError(
                f"{self.name} needs either ksize and stride, or input_size (with output_size "
                "for an adaptive pool) and no padding"
            )
        super().__post_init__()

    @property
    def _type(self) -> str:
        return self.type

    def _axes(self) -> list[Axis]:
        if self.input_size is None:
            return super()._axes()
        sizes = entries("input_size", self.input_size, self.rank)
        wanted = 1 if self.output_size is None else self.output_size
        pairs = list(zip(sizes, entries("output_size", wanted, self.rank), strict=True))
        if any(count > size for size, count in pairs):
            raise PoolingError(f"output_size={wanted}: must not exceed input_size={sizes}")
        return [Axis(size - (n - 1) * (size // n), size // n) for size, n in pairs[::-1]]

    def _unit(self, call: Call, pool: Pool) -> Literal["shader", "engine", "border"]:
        """What computes an average: each rounds in its own way."""
        if self.type == "AVG_ANDROID" and common.first_reaching(pool, [(0, 0)] * self.rank):
            return "border"
        strides = {axis.stride for axis in self._axes()} | ({1} if self.rank == 1 else set())
        asymmetric = call.dtype.itemsize == 1 and not _is_fixed_point(call)
        return "engine" if asymmetric and strides in ({1}, {2}) else "shader"

    def _pool(self, call: Call) -> Pool:
        pool = super()._pool(call)
        if is_float(call.dtype) or not isinstance(pool.reduction, Mean):
            return pool
        unit = self._unit(call, pool)
        if unit == "border" and _is_fixed_point(call):
            # It adds 0.5 and truncates. That is one more half step, from whole half steps.
            halves = Rounding("truncate", 0, 2 * pool.rounding.ratio, 1)
            return replace(pool, rounding=replace(halves, then=Rounding("truncate", 0, 0.5)))
        rules: dict[str, Ties] = {"engine": _CORES[self.core], "border": "up"}
        return replace(pool, rounding=call.rounding(rules.get(unit, pool.rounding.ties)))

    def caveats(self, call: Call) -> Iterator[str]:
        yield from super().caveats(call)
        pool = self._pool(call)
        if not isinstance(pool.reduction, Mean):
            return
        area = math.prod(windows.longest for windows in pool.windows)
        uneven = area.bit_count() > 1 or self._unit(call, pool) == "border"
        if _is_fixed_point(call) and uneven:
            yield "integer scale: TIM-VX's reciprocal is coarse: a step in 8 bits, 0.5% in 16"
        elif not is_float(call.dtype) and area not in _AREAS_THAT_KEEP_TIES:
            rescales = call.input_quant != call.output_quant
            if area % 2 == 0 or rescales or self._unit(call, pool) == "border":
                yield f"integer ties: TIM-VX can tip them either way in a window of {area} cells"
        if call.dtype == "float16":
            rows, columns = pool.windows[0], self._axes()[-1]
            if self.type == "AVG" and rows.taps(0).start < 0 and columns.stride == 2:
                yield "float16: TIM-VX can misplace the cells of an AVG of stride 2 that it pads"
            if area > 64:
                yield "float16: TIM-VX can average other cells in a window of over 64, such as 7x10"

    def fault(self, call: Call) -> str | None:
        if self.type == "L2" and not is_float(call.dtype):
            zero = call.input_quant.zero_point if call.input_quant else 0
            if _is_fixed_point(call) or zero - call.least >= 128:
                return "TIM-VX's integer L2 is wrong unless the zero point is in the lower half"
        erratic = self.type == "L2" and call.dtype != "float32"
        if erratic and (empty := common.first_empty(self._pool(call))):
            return f"TIM-VX's L2 is erratic, and can crash, for a window of no input cell ({empty})"
        return super().fault(call)

    @classmethod
    def spellings(cls, pool: Pool, axes: Sequence[Axis]) -> Iterator[Attributes]:
        for name, reduction in _TYPES.items():
            if isinstance(pool.reduction, reduction.__class__):
                yield from cls._spelt(axes, type=name)


@dataclass(frozen=True, kw_only=True)
class MaxPool3d(_Windowed):
    name: ClassVar[str] = "MaxPool3d"
    rank: ClassVar[int] = 3
    any_int16: ClassVar[bool] = True

    @classmethod
    def spellings(cls, pool: Pool, axes: Sequence[Axis]) -> Iterator[Attributes]:
        if isinstance(pool.reduction, Max):
            yield from cls._spelt(axes)


@dataclass(frozen=True, kw_only=True)
class _Argmax(_Windowed):
    """These take a type of padding, and no pads."""

    def obstacle(self, call: Call) -> str | None:
        if any(common.flat_pads(self._axes())):
            return f"pad={self.pad}: {self.name} takes only padding='VALID' or 'SAME'"
        return super().obstacle(call)

    def caveats(self, call: Call) -> Iterator[str]:
        if is_float(call.dtype):
            yield "NaN: TIM-VX's argmax can keep one, or lose the cells before it; -inf is -3.4e38"
        if call.input_quant != call.output_quant:
            yield "integer rescaling: TIM-VX's argmax can truncate, so a step apart"

    def fault(self, call: Call) -> str | None:
        if empty := common.first_empty(self._pool(call)):
            return f"TIM-VX's index is of another cell for a window of no input cell ({empty})"
        return super().fault(call)

    @classmethod
    def _spelt(cls, axes: Sequence[Axis], **rest: Any) -> Iterator[Attributes]:
        for padding in ("VALID", "SAME"):
            yield from super()._spelt(axes, pad=0, padding=padding)


@dataclass(frozen=True, kw_only=True)
class MaxpoolWithArgmax(_Argmax):
    name: ClassVar[str] = "MaxpoolWithArgmax"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_two_by_two()

    def fault(self, call: Call) -> str | None:
        if _is_fixed_point(call) and call.input_quant != call.output_quant:
            return "TIM-VX's MaxpoolWithArgmax can give zeros where it rescales signed codes"
        return super().fault(call)

    def describe(self, call: Call) -> Pool:
        return replace(self._pool(call), numbering=Numbering("window", np.dtype("uint8")))

    @classmethod
    def spellings(cls, pool: Pool, axes: Sequence[Axis]) -> Iterator[Attributes]:
        if pool.numbering and pool.numbering.scope == "window":
            yield from cls._spelt(axes)


@dataclass(frozen=True, kw_only=True)
class MaxpoolWithArgmax2(_Argmax):
    name: ClassVar[str] = "MaxpoolWithArgmax2"

    def describe(self, call: Call) -> Pool:
        return replace(self._pool(call), numbering=Numbering("tensor", np.dtype("int32")))

    @classmethod
    def spellings(cls, pool: Pool, axes: Sequence[Axis]) -> Iterator[Attributes]:
        if pool.numbering:
            yield from cls._spelt(axes)


@dataclass(frozen=True, kw_only=True)
class MaxpoolGrad(_Argmax):
    name: ClassVar[str] = "MaxpoolGrad"
    input_names: ClassVar[tuple[str, ...]] = ("x", "dy")

    def describe(self, call: Call) -> Gradient:
        if not is_float(call.dtype):
            raise PoolingError(
                f"dtype {call.dtype}: TIM-VX's quantised gradient, which it warns is not "
                "validated, and which can crash, is not copied: use a float type"
            )
        return Gradient(self._pool(call))

    def caveats(self, call: Call) -> Iterator[str]:
        yield from super().caveats(call)
        yield "infinity: TIM-VX's whole gradient is NaN if the first maximum is infinite"


@dataclass(frozen=True, kw_only=True)
class MaxUnpool2d(_Operator):
    name: ClassVar[str] = "MaxUnpool2d"
    input_names: ClassVar[tuple[str, ...]] = ("x", "indices")
    output_size: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_two_by_two()

    def describe(self, call: Call) -> Unpool:
        axes, counts = self._spatial(call.shape)
        size = full = tuple(2 * count for count in counts)
        if self.output_size is not None:
            size = entries("output_size", self.output_size, 2)[::-1]
        if any(length > most for length, most in zip(size, full, strict=True)):
            raise PoolingError(
                f"output_size={list(size[::-1])}: can only crop the unpooled {list(full[::-1])}"
            )
        windows = tuple(sliding(n, 2, 2, count=c) for n, c in zip(size, counts, strict=True))
        numbering = Numbering("window", call.index_type() if call.others else np.dtype("uint8"))
        return Unpool(
            call.shape, call.dtype, axes, size, numbering, windows, fill=call.unpool_fill()
        )


# A translation takes the first that fits, so those with indices lead.
OPERATORS = (
    MaxpoolWithArgmax,
    MaxpoolWithArgmax2,
    common.variant(PoolNd, "Pool1d", rank=1),
    common.variant(PoolNd, "Pool2d", rank=2),
    MaxPool3d,
    MaxUnpool2d,
    MaxpoolGrad,
)
