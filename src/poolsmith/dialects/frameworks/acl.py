"""The Arm Compute Library's pooling layers. Attributes run innermost first."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from poolsmith.core import checks
from poolsmith.core.dtypes import DType, Shape, finite_range, is_float
from poolsmith.core.errors import PoolingError
from poolsmith.core.finish import finish
from poolsmith.core.pool import Numbering, Pool
from poolsmith.core.quant import Inverse, Rounding, Ties
from poolsmith.core.reductions import Max, Mean, Norm, Reduction
from poolsmith.core.windows import Sliding
from poolsmith.dialects import common
from poolsmith.dialects.common import Axis
from poolsmith.dialects.definition import Attributes, Call, Definition

_BUILT_TYPES = ("float32", "float16", "int8", "uint8")
_TYPES: dict[str, Reduction] = {"MAX": Max(), "AVG": Mean(), "L2": Norm(2.0)}
_VECTOR = 16  # bytes

_Kernel: TypeAlias = Literal["assembly", "vector", "square", "scalar"]
_MEANS: dict[_Kernel, tuple[Ties, Inverse]] = {
    "assembly": ("up", "fixed"),
    "vector": ("even", "float32"),
    "square": ("truncate", "float32"),
    "scalar": ("away", "float32"),
}
_MOST_TRIED = 64


def _mean(pool: Pool, ties: Ties, inverse: Inverse) -> Rounding:
    """Arm multiplies by a reciprocal. Most windows are small enough for a plain rule to say it."""
    if pool.dtype.itemsize > 1:  # the library has no such type
        return Rounding("away")
    constant = (windows.constant_divisor() for windows in pool.windows)
    pairs = zip(constant, pool.windows, strict=True)
    choices = [[n] if n else range(1, windows.longest + 1) for n, windows in pairs]
    exact = Rounding(ties, inverse=inverse)
    if math.prod(w.longest for w in pool.windows) <= _MOST_TRIED:
        divisors = set(map(math.prod, product(*choices)))
        for plain in (Rounding(ties), Rounding("away")):
            if all(_agree(plain, exact, pool.dtype, divisor) for divisor in divisors):
                return plain
    return exact


@cache
def _agree(a: Rounding, b: Rounding, dtype: DType, divisor: int) -> bool:
    """Whether two roundings give the same mean for every total of so many cells."""
    low, high = finite_range(dtype)
    totals = np.arange(low * divisor, high * divisor + 1, dtype=np.int64)
    ours, theirs = (Pool(totals.shape, dtype, (), (), Mean(), divisor, rounding=r) for r in (a, b))
    return np.array_equal(finish(ours, totals), finish(theirs, totals))


def _rescaling(call: Call, kernel: _Kernel) -> Rounding | None:
    """All but the scalar kernel scale the raw code, and add a whole number for the zero points."""
    source, result = call.input_quant, call.output_quant
    if source is None or result is None or source == result:
        return None
    how = call.rounding("even" if kernel == "square" else "away")
    if kernel == "scalar":
        return how
    with np.errstate(all="ignore"):
        moved = source.zero_point / (np.float32(result.scale) / np.float32(source.scale))
    offset = int(np.clip(np.nan_to_num(np.float32(moved)), -(2**29), 2**29))
    return replace(how, input_zero=0, output_zero=result.zero_point - offset)


@dataclass(frozen=True)
class Pooling3dLayer(Definition):
    """`pool_size` and `stride` are (w, h, d); `padding` is (left, right, top, bottom, ...)."""

    dialect: ClassVar[str] = "acl"
    name: ClassVar[str] = "Pooling3dLayer"
    channels_last: ClassVar[bool] = True
    rank: ClassVar[int] = 3
    pool_type: str
    pool_size: Any = None
    stride: Any = 1
    padding: Any = 0
    exclude_padding: bool = False
    is_global_pooling: bool = False
    round_type: str = "FLOOR"

    def __post_init__(self) -> None:
        checks.choice("pool_type", self.pool_type, _TYPES)
        checks.choice("round_type", self.round_type, ("FLOOR", "CEIL"))
        checks.flag("exclude_padding", self.exclude_padding)
        checks.flag("is_global_pooling", self.is_global_pooling)
        self._axes((checks.LONGEST,) * self.rank)

    @property
    def _is_channels_last(self) -> bool:
        return True

    def _axes(self, sizes: Shape) -> list[Axis]:
        # Without a size, as in the library's short constructor, the pool is global.
        whole = self.is_global_pooling or self.pool_size is None
        kernels = sizes[::-1] if whole else common.entries("pool_size", self.pool_size, self.rank)
        strides = common.entries("stride", self.stride, self.rank)
        pads = common.pad_pairs("padding", self.padding, self.rank)
        axes = list(map(Axis, kernels, strides, pads))[::-1]
        if self.rank == 3:
            common.require_pads_below_kernel("padding", axes)
        return axes

    def obstacle(self, call: Call) -> str | None:
        if call.dtype.name not in _BUILT_TYPES:
            return f"dtype {call.dtype}: the library pools only {', '.join(_BUILT_TYPES)}"
        return self._own_obstacle(call)

    def _own_obstacle(self, call: Call) -> str | None:
        if call.return_indices:
            return "the 3-D layer gives no indices"
        if not is_float(call.dtype) and self.pool_type == "L2":
            return f"dtype {call.dtype}: the library has L2 only for floats"
        if not is_float(call.dtype) and self.pool_type == "AVG" and not self.exclude_padding:
            return "a quantised 3-D average needs exclude_padding=True, even without padding"
        return None

    def caveats(self, call: Call) -> Iterator[str]:
        if not is_float(call.dtype):
            if call.input_quant != call.output_quant:
                yield (
                    "integer rescaling: Arm's 3-D layer truncates the zero point and settles ties "
                    "by a channel's place in a vector, so it can be a step from its reference"
                )
        elif self.pool_type == "MAX" and self._channels(call) >= _VECTOR // call.dtype.itemsize:
            yield "NaN: Arm's 3-D max propagates it in the channels that fill a vector"
        elif self.pool_type == "L2" and self._channels(call) >= _VECTOR // call.dtype.itemsize:
            yield "zeros: Arm's 3-D L2 is NaN for only zeros, or an infinity, in a full vector"
        if call.return_indices and is_float(call.dtype):
            yield "indices: Arm's reference gives 0 for a window of only NaN or -inf"

    def fault(self, call: Call) -> str | None:
        empty = common.first_empty(self._plain(call))
        if empty and call.input_quant != call.output_quant:
            return f"Arm's 3-D layer rescales the start value of a window of no cell ({empty})"
        return None

    def _channels(self, call: Call) -> int:
        return call.shape[-1 if self._is_channels_last else 1]

    def _counts_padding(self) -> bool:
        pads = common.entries("padding", self.padding, 2 * self.rank, minimum=0)
        return not self.exclude_padding and any(pads)

    def _plain(self, call: Call) -> Pool:
        """The pool as the library's own test reference has it."""
        last = self._is_channels_last
        places, sizes = common.spatial(self.name, call.shape, [self.rank], channels_last=last)
        windows = common.windows_over(
            self._axes(sizes),
            sizes,
            "ceil" if self.round_type == "CEIL" else "floor",
            "valid" if self.exclude_padding else "padded",
        )
        pool = Pool(
            call.shape,
            call.dtype,
            places,
            windows,
            Max("skip") if self.pool_type == "MAX" else _TYPES[self.pool_type],
            numbering=Numbering("sample", np.dtype("uint32")) if call.return_indices else None,
            rounding=call.rounding("away"),
            empty=call.least if self.pool_type == "MAX" else call.zero,
        )
        return pool if self.pool_type == "MAX" else common.dividing_by_zero(pool)

    def describe(self, call: Call) -> Pool:
        pool = self._plain(call)
        if self.pool_type != "AVG" or is_float(call.dtype):
            return pool
        if self._counts_padding():
            raise PoolingError(
                f"exclude_padding=False with dtype {call.dtype}: the library has no quantised "
                "3-D average that counts padding"
            )
        if call.input_quant != call.output_quant:
            return pool
        return replace(pool, rounding=_mean(pool, "even", "float32"), empty=0)

    @classmethod
    def spellings(cls, pool: Pool, axes: Sequence[Axis]) -> Iterator[Attributes]:
        kinds = [name for name, like in _TYPES.items() if type(like) is type(pool.reduction)]
        flags = product(kinds, ("FLOOR", "CEIL"), (False, True)) if cls.rank == len(axes) else ()
        for kind, round_type, exclude_padding in flags:
            yield {
                "pool_type": kind,
                "pool_size": [axis.kernel for axis in axes[::-1]],
                "stride": [axis.stride for axis in axes[::-1]],
                "padding": common.flat_pads(axes[::-1]),
                "exclude_padding": exclude_padding,
                "round_type": round_type,
            }


@dataclass(frozen=True)
class PoolingLayer(Pooling3dLayer):
    name: ClassVar[str] = "PoolingLayer"
    rank: ClassVar[int] = 2
    data_layout: str = "NHWC"
    use_inf_as_limit: bool = True
    """If not, a maximum starts from the lowest finite value."""
    use_kernel_indices: bool = False
    """Whether an index counts within the window."""

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.choice("data_layout", self.data_layout, ("NHWC", "NCHW"))
        checks.flag("use_inf_as_limit", self.use_inf_as_limit)
        checks.flag("use_kernel_indices", self.use_kernel_indices)

    @property
    def _is_channels_last(self) -> bool:
        return self.data_layout == "NHWC"

    def _kernel(self, call: Call, pool: Pool) -> _Kernel:
        """Which of the library's kernels takes the call. They differ in NaN and in rounding."""
        height, width = (windows.longest for windows in pool.windows)
        if not self._is_channels_last:
            sides = (2, 3, 7) if call.dtype == "float32" else (2, 3)
            return "square" if height == width and width in sides else "scalar"
        plain = self.pool_type != "L2" and not call.return_indices
        unsigned = call.dtype == "uint8" and self._counts_padding()
        takes = call.input_quant == call.output_quant and not (unsigned or self._pads_only(pool))
        return "assembly" if plain and takes else "vector"

    def _pads_only(self, pool: Pool) -> bool:
        """The library's own test for a window that lies wholly in the padding."""
        axes = self._axes(tuple(windows.size for windows in pool.windows))
        spared = self.exclude_padding or self.is_global_pooling or self.pool_size is None
        return not spared and any(max(axis.pads) >= axis.kernel for axis in axes)

    def describe(self, call: Call) -> Pool:
        pool = self._plain(call)
        kernel = self._kernel(call, pool)
        if pool.numbering and self.use_kernel_indices:
            pool = replace(pool, numbering=Numbering("window", pool.numbering.dtype))
        if not is_float(call.dtype):
            return self._quantised(call, pool, kernel)
        if self.pool_type != "MAX":
            return pool
        if kernel != "scalar":
            pool = replace(pool, reduction=Max())
        if self.use_inf_as_limit or kernel == "assembly":
            return pool
        if self._only_pads_with_limit(pool) and not common.first_reaching(pool, [(0, 0)] * 2):
            return pool
        lowest = finite_range(call.dtype)[0]
        return replace(pool, limits=common.from_lowest_finite(call.dtype), empty=lowest)

    def _only_pads_with_limit(self, pool: Pool) -> bool:
        """The NCHW 2x2 maximum has no start value."""
        return not self._is_channels_last and all(w.longest == 2 for w in pool.windows)

    def _quantised(self, call: Call, pool: Pool, kernel: _Kernel) -> Pool:
        """Every kernel sums raw codes, so counted padding is the code 0."""
        if self.pool_type == "L2":
            raise PoolingError(f"dtype {call.dtype}: the 2-D layer has L2 only for floats")
        if self._pads_only(pool):
            common.require_pads_below_kernel(
                "padding", self._axes(tuple(w.size for w in pool.windows))
            )
        if self.pool_type == "AVG" and kernel == "vector" and self._counts_padding():
            raise PoolingError(
                f"exclude_padding=False with dtype {call.dtype}: in NHWC the library counts "
                "padding in a quantised average only for int8, with equal quantisations"
            )
        rescaling = _rescaling(call, kernel)
        if self.pool_type == "MAX":
            how, of_nothing = rescaling or Rounding(), call.least
        elif rescaling and kernel == "vector":
            how, of_nothing = rescaling, 0
        else:
            how, of_nothing = replace(_mean(pool, *_MEANS[kernel]), then=rescaling), 0
        single = Pool((1,), call.dtype, (), (), pool.reduction, rounding=how)
        empty = finish(single, np.array([of_nothing], np.int64)).item()
        return replace(pool, rounding=how, empty=empty)

    def caveats(self, call: Call) -> Iterator[str]:
        pool = self.describe(call)
        kernel, how = self._kernel(call, pool), pool.rounding.then or pool.rounding
        whole = how.ratio % 1 == 0 and (pool.rounding.then or self.pool_type == "MAX")
        if call.input_quant != call.output_quant and not whole:
            yield "integer rescaling: Arm's is in float32, and can be a step apart near a tie"
        if is_float(call.dtype) and self.pool_type == "MAX":
            if kernel == "vector" and self._channels(call) % (_VECTOR // call.dtype.itemsize):
                yield "NaN: here Arm's max can skip it in the channels that do not fill a vector"
            if pool.limits and self._only_pads_with_limit(pool):
                yield "infinity: Arm's NCHW 2x2 max keeps -inf in a window inside the input"
            if call.return_indices:
                yield "indices: Arm's can name any cell of a window with NaN, or of only -inf"

    def fault(self, call: Call) -> str | None:
        pool = self._plain(call)
        kernel, width = self._kernel(call, pool), pool.windows[1]
        assert isinstance(width, Sliding)
        if kernel == "square" and not is_float(call.dtype) and width.stride > 2:
            return "Arm's quantised NCHW 2x2 and 3x3 pools are wrong at a width stride over 2"
        if kernel == "assembly" and self.is_global_pooling and self.pool_size is not None:
            return "Arm's NHWC layer reads pool_size in spite of is_global_pooling: give only one"
        cut = common.first_reaching(pool, [(0, 0)] * 2)
        if call.return_indices and not self.use_kernel_indices and cut:
            return f"Arm's 2x2 max with indices is wrong where a window leaves the input ({cut})"
        empty = common.first_empty(pool)
        if empty and kernel == "assembly":
            return f"Arm's NHWC layer can crash on a window that holds no input cell ({empty})"
        padded = self._pads_only(pool) or not self.exclude_padding
        if empty and self.pool_type != "MAX" and not (is_float(call.dtype) and padded):
            return f"Arm divides by 0 or less for a window that holds no input cell ({empty})"
        return None

    def _own_obstacle(self, call: Call) -> str | None:
        if not call.return_indices:
            return None
        if not is_float(call.dtype):
            return f"dtype {call.dtype}: the library gives indices only for floats"
        two_by_two = self.pool_size in (2, (2, 2)) and not self.is_global_pooling
        if self.use_kernel_indices and not self._is_channels_last:
            return "use_kernel_indices=True needs data_layout='NHWC'"
        if not (two_by_two or self.use_kernel_indices):
            return "indices need pool_size=[2, 2], or use_kernel_indices=True"
        return None

    @classmethod
    def spellings(cls, pool: Pool, axes: Sequence[Axis]) -> Iterator[Attributes]:
        for in_window in (False, True) if pool.numbering else (False,):
            for attributes in super().spellings(pool, axes):
                yield {**attributes, "use_kernel_indices": in_window}


OPERATORS = (Pooling3dLayer, PoolingLayer)
