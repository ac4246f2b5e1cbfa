"""The quantities of a pool that a target can limit."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

from poolsmith.core.dtypes import DTYPE_NAMES, is_float
from poolsmith.core.pool import Pool
from poolsmith.core.reductions import Max, Mean, Norm
from poolsmith.core.windows import Sliding, same_pads
from poolsmith.rewrite.rknn import (
    convolution_strides,
    is_gather,
    loses_a_window,
    overruns,
    pad_reaches_kernel,
    stride_left,
)
from poolsmith.rewrite.steps import PadPairs

Measured: TypeAlias = int | str | bool
_Subject = TypeVar("_Subject")

_REDUCTIONS = {Max: "max", Mean: "average", Norm: "lp"}


@dataclass(frozen=True)
class Written:
    """How a file spells a pool, where its windows alone do not say."""

    pads: PadPairs | None = None
    """Explicit pads, per pooled axis. By default, the least that give the windows."""
    ceil: bool = False
    auto_pad: bool = False
    storage_order: bool = False
    """Whether the node itself numbers its indices column by column."""
    global_lp_opset: int | None = None
    """The model's opset, if the node is a GlobalLpPool."""
    as_reduction: bool = False
    """Whether the node is a mean or a maximum over axes, and no pooling operator."""
    across_channels: bool = False
    """Whether those axes are the channels."""
    minimum: bool = False
    """Whether it is a minimum over axes, measured as the maximum of the negated cells."""
    drops_axes: bool = False
    """Whether it leaves those axes out, and its result reaches an output of the model so."""
    shared_input: bool = False
    """Whether it is over one axis of four, and something else reads its input too."""
    dynamic: frozenset[int] = frozenset()
    """The input's axes whose lengths the file leaves open."""
    zero_points: tuple[int, ...] | None = (0,)
    """Those of its input and output; None if integers come without a scale."""
    excludes_padding: bool = False
    """Whether an average says that it counts only cells, which matters only if it has pads."""
    in_rewrite: bool = False
    """Whether it is a step of a rewrite, and in no file yet."""
    default_strides: bool = False
    """Whether a node with a kernel leaves its strides out."""
    pad_ahead: PadPairs | None = None
    """What a constant Pad that makes the input adds, per pooled axis."""


class PoolMeasures:
    """A pool as a target sees it."""

    def __init__(self, pool: Pool, written: Written) -> None:
        pool.reduction.require("targets and their rewrites", *_REDUCTIONS)
        self.pool, self.written, self.dtype = pool, written, pool.dtype
        self.sliding = [w for w in pool.windows if isinstance(w, Sliding)]
        self.kernel = [windows.longest for windows in pool.windows]
        self.needed = tuple((max(w.before, 0), max(w.after, 0)) for w in self.sliding)
        self.pads = written.pads or self.needed
        self.padded = any(map(any, self.needed))

    def channels(self) -> int:
        shape, axes = self.pool.shape, self.pool.axes
        return math.prod(shape[axis] for axis in range(1, len(shape)) if axis not in axes)

    def thinnest(self) -> int:
        kept = (n for axis, n in enumerate(self.pool.shape) if axis and axis not in self.pool.axes)
        return min(kept, default=1)

    def channels_last(self) -> bool | None:
        """None unless the pooled axes are all but a batch and channels."""
        rank = len(self.pool.shape)
        usual = {tuple(range(2, rank)): False, tuple(range(1, rank - 1)): True}
        return None if self.written.as_reduction else usual.get(self.pool.axes)

    def flat_alignment(self) -> int | None:
        if not self.written.drops_axes:
            return None
        is_vector = self.is_global() and not self.written.across_channels
        return math.gcd(1024, self.channels()) if is_vector else 1

    def plane(self) -> int | None:
        return self.channels() if self.written.across_channels else None

    def padding(self) -> str:
        if not self.padded:
            return "none"
        same = tuple(same_pads(w.size, w.kernel, w.stride, w.dilation) for w in self.sliding)
        return "same" if self.needed == same else "explicit"

    def divisor(self) -> str | None:
        """None where the question does not arise: every convention gives this divisor."""
        pool, reduction = self.pool, self.pool.reduction
        if not reduction.divides:
            return None
        if pool.divisor is not None:
            if isinstance(reduction, Norm) and pool.divisor == 1:
                return None
            if pool.divisor != math.prod(self.kernel) or len(self.sliding) < len(self.kernel):
                return "constant"
            return "kernel" if self.padded else None
        # A divisor can fall short only in the windows at either end.
        ends = [(w, o) for w in self.sliding for o in (0, w.count - 1)]
        if all(w.divisor(o) == w.kernel for w, o in ends):
            return "kernel" if self.padded else None
        return "valid" if all(map(_counts_cells_only, self.sliding)) else "padded"

    def norm(self) -> str | None:
        norm = self.pool.reduction
        if not isinstance(norm, Norm):
            return None
        if norm.gain == 1 and (norm.absolute or norm.p % 2 == 0):
            if self.pool.divisor == 1 and norm.p == int(norm.p):
                return "plain"
            if self.pool.divisor is None and norm.p == 2:
                return "rms"
        return "other"

    def pad_reaches_kernel(self) -> bool:
        return any(max(pair) >= w.kernel for pair, w in zip(self.pads, self.sliding, strict=False))

    def remainder(self) -> int:
        pairs = zip(self.pads, self.sliding, strict=False)
        return max(((w.size + sum(pair) - w.span) % w.stride for pair, w in pairs), default=0)

    def folded_pad(self) -> int:
        ahead = self.written.pad_ahead or ((0, 0),) * len(self.pads)
        sides = zip(itertools.chain(*self.pads), itertools.chain(*ahead), strict=False)
        return max(map(sum, sides), default=0)

    def overhangs(self) -> list[int]:
        """How far ceil mode's last window passes the written pads, along each axis."""
        stated = self.written.pads or ((0, 0),) * len(self.needed)
        ceil = self.written.ceil and not self.written.auto_pad
        pairs = zip(self.needed, stated, strict=False)
        return [max(need[1] - pair[1], 0) if ceil else 0 for need, pair in pairs]

    def excluded_padding(self) -> bool:
        pads = (*self.needed, *self.pads, *(self.written.pad_ahead or ()))
        return self.written.excludes_padding and any(map(any, pads))

    def rknn_stride(self) -> int | None:
        if len(self.sliding) < len(self.kernel) or self.is_global():
            return None
        if self.pool.reduction.divides and any(self.overhangs()):
            return None  # it stays a pool
        may_fold = not (self.padded or any(map(any, self.pads)) or self.written.in_rewrite)
        return stride_left(self.pool, self.sliding, may_fold=may_fold)

    def rknn_convolution(self) -> int | None:
        if self.rknn_stride() is None:
            return None
        return max(convolution_strides(self.pool, self.sliding), default=1)

    def rknn_ceil(self) -> bool:
        overhangs = self.overhangs()
        return (
            self.pool.reduction.selects
            and any(overhangs)
            and loses_a_window(self.sliding, overhangs)
        )

    def of_chain(self, fails: Callable[[list[Sliding]], bool]) -> bool:
        """What holds of a maximum that Rockchip's compiler may turn into a chain of pools."""
        chained = self.pool.reduction.selects and not self.is_global()
        return chained and bool(self.sliding) and fails(self.sliding)

    def dynamic(self) -> str:
        return (
            "other" if self.written.dynamic - {0} else "batch" if self.written.dynamic else "none"
        )

    def unscaled(self) -> bool:
        return self.written.zero_points is None and not is_float(self.dtype)

    def is_global(self) -> bool:
        whole = all(w.count == 1 and len(w.cells(0)) == w.size for w in self.pool.windows)
        return whole and not self.padded


def _counts_cells_only(w: Sliding) -> bool:
    low, high = w.counted
    return (low >= 0 or w.before <= 0) and (high <= w.size or w.after <= 0)


@dataclass(frozen=True)
class Measure(Generic[_Subject]):
    label: str
    of: Callable[[_Subject], Measured | None]
    choices: tuple[Measured, ...] = ()
    """Its values, unless it is a number."""
    words: tuple[str, ...] = ()
    """How to say each choice, where a target file's name for it would read badly."""
    no_rule: str = ""
    """Why no rewrite can change it, if none can."""

    def word(self, value: Measured) -> str:
        if isinstance(value, bool):
            return "used" if value else "not used"
        return self.words[self.choices.index(value)] if self.words else str(value)


FLAG = (False, True)
_DIVISORS = {
    "valid": "the count of cells inside the input",
    "kernel": "the kernel's area",
    "padded": "the count of cells and pads, without ceil mode's overhang",
    "constant": "a given number",
}

MEASURES: dict[str, Measure[PoolMeasures]] = {
    "reduction": Measure(
        "the reduction", lambda s: _REDUCTIONS[type(s.pool.reduction)], (*_REDUCTIONS.values(),)
    ),
    "norm": Measure("the kind of norm", PoolMeasures.norm, ("plain", "rms", "other")),
    "p": Measure(
        "the norm's exponent",
        lambda s: math.ceil(s.pool.reduction.p) if isinstance(s.pool.reduction, Norm) else None,
    ),
    "dtype": Measure(
        "the dtype",
        lambda s: s.dtype.name,
        DTYPE_NAMES,
        no_rule="another dtype gives other results",
    ),
    "quantised": Measure(
        "a quantised model",
        lambda s: not is_float(s.dtype),
        FLAG,
        no_rule="no rule changes a model's types",
    ),
    "unscaled": Measure(
        "an integer tensor without a scale",
        PoolMeasures.unscaled,
        FLAG,
        no_rule="only quantising the model gives it one",
    ),
    "zero_point": Measure(
        "the zero point's magnitude",
        lambda s: max(map(abs, s.written.zero_points or (0,))),
        no_rule="only quantising the model again changes it",
    ),
    "dynamic": Measure(
        "the dynamic length",
        PoolMeasures.dynamic,
        ("none", "batch", "other"),
        ("none", "the batch", "another than the batch"),
        no_rule="only a fixed shape mends it",
    ),
    "rank": Measure("the number of pooled axes", lambda s: len(s.kernel)),
    "batch": Measure("the batch size", lambda s: s.pool.shape[0]),
    "channels": Measure(
        "the number of channels", PoolMeasures.channels, no_rule="no rule splits the channels"
    ),
    "area": Measure(
        "a plane's area",
        lambda s: math.prod(w.size for w in s.pool.windows),
        no_rule="planes are split only for a limit on `size`",
    ),
    "size": Measure("the longest pooled axis", lambda s: max(w.size for w in s.pool.windows)),
    "thinnest": Measure("the shortest axis that is not pooled", PoolMeasures.thinnest),
    "windows": Measure(
        "the number of windows",
        lambda s: math.prod(w.count for w in s.pool.windows),
        no_rule="each window is an output",
    ),
    "kernel": Measure("the kernel's longest side", lambda s: max(s.kernel)),
    "kernel_height": Measure("the kernel's height", lambda s: [1, *s.kernel][-2]),
    "kernel_width": Measure("the kernel's width", lambda s: s.kernel[-1]),
    "kernel_area": Measure("the kernel's area", lambda s: math.prod(s.kernel)),
    "stride": Measure("the stride", lambda s: max((w.stride for w in s.sliding), default=1)),
    "stride_taken": Measure(
        "the stride between windows",
        lambda s: max((w.stride for w in s.sliding if w.count > 1), default=1),
    ),
    "rknn_stride": Measure(
        "the part of the stride that Rockchip's compiler cannot split", PoolMeasures.rknn_stride
    ),
    "rknn_convolution": Measure(
        "the stride that Rockchip's compiler gives a convolution", PoolMeasures.rknn_convolution
    ),
    "rknn_overrun": Measure(
        "a width that corrupts Rockchip's compiler", lambda s: s.of_chain(overruns), FLAG
    ),
    "rknn_ceil": Measure(
        "a last window that Rockchip's compiler loses", PoolMeasures.rknn_ceil, FLAG
    ),
    "rknn_pad": Measure(
        "a pad that Rockchip's compiler cannot spread",
        lambda s: s.of_chain(pad_reaches_kernel),
        FLAG,
    ),
    "rknn_gather": Measure(
        "a maximum that Rockchip's compiler makes a Gather", lambda s: s.of_chain(is_gather), FLAG
    ),
    "dilation": Measure("the dilation", lambda s: max((w.dilation for w in s.sliding), default=1)),
    "pad": Measure("the largest pad", lambda s: max(map(max, s.pads), default=0)),
    "pad_ahead": Measure(
        "the padding from a Pad node before it",
        lambda s: max(map(max, s.written.pad_ahead or ()), default=0),
    ),
    "folded_pad": Measure("the largest pad, with a Pad ahead of it", PoolMeasures.folded_pad),
    "padding": Measure(
        "the padding",
        PoolMeasures.padding,
        ("none", "same", "explicit"),
        ("absent", "SAME", "explicit"),
    ),
    "pad_reaches_kernel": Measure(
        "a pad as large as the kernel", PoolMeasures.pad_reaches_kernel, FLAG
    ),
    "remainder": Measure("the number of cells that the stride leaves over", PoolMeasures.remainder),
    "divisor": Measure("the divisor", PoolMeasures.divisor, (*_DIVISORS,), (*_DIVISORS.values(),)),
    "ceil": Measure("ceil mode", lambda s: s.written.ceil, FLAG),
    "overhang": Measure(
        "a window past the pads, from ceil mode", lambda s: any(s.overhangs()), FLAG
    ),
    "excluded_padding": Measure(
        "count_include_pad=0 with pads or an overhang", PoolMeasures.excluded_padding, FLAG
    ),
    "auto_pad": Measure("auto_pad", lambda s: s.written.auto_pad, FLAG),
    "default_strides": Measure(
        "leaving out the strides", lambda s: s.written.default_strides, FLAG
    ),
    "as_reduction": Measure(
        "writing a pool as a Reduce operator", lambda s: s.written.as_reduction, FLAG
    ),
    "across_channels": Measure("pooling the channels", lambda s: s.written.across_channels, FLAG),
    "plane": Measure("the area of the planes that are merged", PoolMeasures.plane),
    "plane_alignment": Measure(
        "the power of two that divides the area of the planes that are merged",
        lambda s: (area := s.plane()) and math.gcd(1024, area),
    ),
    "minimum": Measure("a minimum", lambda s: s.written.minimum, FLAG),
    "shared_input": Measure("a shared input", lambda s: s.written.shared_input, FLAG),
    "channels_last": Measure(
        "having the channels last",
        PoolMeasures.channels_last,
        FLAG,
        no_rule="only a transpose moves them",
    ),
    "flat_alignment": Measure(
        "the power of two that divides an output vector's length",
        PoolMeasures.flat_alignment,
        no_rule="a rewrite would end in a reshape that the NPU does not run: keep the pooled axes",
    ),
    "in_rewrite": Measure("a rewrite", lambda s: s.written.in_rewrite, FLAG),
    "storage_order": Measure("storage_order=1", lambda s: s.written.storage_order, FLAG),
    "global_lp_opset": Measure("the opset of GlobalLpPool", lambda s: s.written.global_lp_opset),
    "adaptive": Measure(
        "adaptive pooling with uneven windows", lambda s: len(s.sliding) < len(s.kernel), FLAG
    ),
    "global": Measure("global pooling", PoolMeasures.is_global, FLAG),
    "indices": Measure(
        "an output of indices",
        lambda s: s.pool.numbering is not None,
        FLAG,
        no_rule="only an argmax finds them",
    ),
}
