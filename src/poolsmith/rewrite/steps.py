"""The primitive steps of a rewritten graph. Each holds attributes only, never an input's size."""

import functools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar, Literal

import numpy as np

from poolsmith import kernels
from poolsmith.core.dtypes import Array, DType, Shape, working_float
from poolsmith.core.errors import PoolingError
from poolsmith.core.finish import along
from poolsmith.core.operations import Unpool
from poolsmith.core.pool import Numbering, Pool, Spec, resized
from poolsmith.core.quant import Rounding
from poolsmith.core.reductions import Max, Mean, Reduction
from poolsmith.core.windows import sliding

PadPairs = tuple[tuple[int, int], ...]

_BY_COUNT = ("valid", "kernel")


class Step(ABC):
    kind: ClassVar[str]
    """The step's name in target files."""

    def specs(self, x: Spec, /, *others: Spec) -> tuple[Spec, ...]:
        """The outputs' shapes and types."""
        return (x,)

    @abstractmethod
    def run(self, x: Array, /, *others: Array) -> tuple[Array, ...]:
        """The outputs."""


@dataclass(frozen=True)
class PoolStep(Step):
    """Sliding windows in floor mode with explicit pads, which are never negative.

    In a lowered graph the input is (N, C, ...) or (N, ..., C), as the source's was, and every
    other axis is in `axes`. There is a second output, the indices, if there is a `numbering`.
    """

    kind = "pool"
    axes: tuple[int, ...]
    kernel: Shape
    stride: Shape
    pads: PadPairs
    dilation: Shape
    reduction: Reduction
    divisor: Literal["valid", "kernel"] | int = "valid"
    """The cells inside the input, the whole kernel, or one given number."""
    rounding: Rounding = Rounding()  # noqa: RUF009 - frozen
    limits: tuple[float, float] | None = None
    numbering: Numbering | None = None

    @property
    def padded(self) -> bool:
        return any(map(any, self.pads))

    @property
    def only_picks(self) -> bool:
        """Whether each window is one cell, which it passes on unchanged but for its limits."""
        plain = self.reduction.selects or (self.reduction.linear and self.divisor in _BY_COUNT)
        return (
            math.prod(self.kernel) == 1 and plain and self.rounding.keeps_codes and not self.padded
        )

    def describe(self, x: Spec) -> Pool:
        """The core description of this step on an input."""
        axes = zip(self.axes, self.kernel, self.stride, self.pads, self.dilation, strict=True)
        rule: Literal["valid", "kernel"] = "kernel" if self.divisor == "kernel" else "valid"
        windows = tuple(sliding(x.shape[a], k, s, p, d, divisor=rule) for a, k, s, p, d in axes)
        given = self.divisor if isinstance(self.divisor, int) else None
        return Pool(
            *x,
            self.axes,
            windows,
            self.reduction,
            given,
            self.numbering,
            self.rounding,
            self.limits,
        )

    def specs(self, x: Spec, /, *others: Spec) -> tuple[Spec, ...]:
        return self.describe(x).outputs

    def run(self, x: Array, /, *others: Array) -> tuple[Array, ...]:
        return kernels.run(self.describe(Spec(x.shape, x.dtype)), x)


@dataclass(frozen=True)
class ChannelMean(PoolStep):
    """The mean of all of axis 1, as a 1x1 convolution: no cell has to move."""

    kind = "convolution"


@dataclass(frozen=True)
class Pad(Step):
    """`pads` has a (before, after) pair for every axis. For integers `value` is a code."""

    kind = "pad"
    pads: PadPairs
    value: float

    def specs(self, x: Spec, /, *others: Spec) -> tuple[Spec, ...]:
        shape = tuple(n + sum(pair) for n, pair in zip(x.shape, self.pads, strict=True))
        return (Spec(shape, x.dtype),)

    def run(self, x: Array, /, *others: Array) -> tuple[Array, ...]:
        ((shape, dtype),) = self.specs(Spec(x.shape, x.dtype))
        padded = np.full(shape, self.value, dtype)
        padded[tuple(slice(p, p + n) for (p, _), n in zip(self.pads, x.shape, strict=True))] = x
        return (padded,)


@dataclass(frozen=True)
class Slice(Step):
    """`cuts` has (start, stop, stride) for every axis. A stop of None is the axis's end."""

    kind = "slice"
    cuts: tuple[tuple[int, int | None, int], ...]

    def ranges(self, shape: Shape) -> tuple[range, ...]:
        """The positions kept along each axis of an input."""
        return tuple(range(n)[slice(*cut)] for n, cut in zip(shape, self.cuts, strict=True))

    def specs(self, x: Spec, /, *others: Spec) -> tuple[Spec, ...]:
        return (Spec(tuple(map(len, self.ranges(x.shape))), x.dtype),)

    def run(self, x: Array, /, *others: Array) -> tuple[Array, ...]:
        return (x[tuple(slice(*cut) for cut in self.cuts)],)


@dataclass(frozen=True)
class Gather(Step):
    """These positions along one axis, in any order and with repeats."""

    kind = "gather"
    axis: int
    positions: tuple[int, ...]

    def specs(self, x: Spec, /, *others: Spec) -> tuple[Spec, ...]:
        if not all(0 <= position < x.shape[self.axis] for position in self.positions):
            raise PoolingError(f"a gather's positions are not all on axis {self.axis} of {x.shape}")
        return (Spec(resized(x.shape, [self.axis], [len(self.positions)]), x.dtype),)

    def run(self, x: Array, /, *others: Array) -> tuple[Array, ...]:
        return (x.take(self.positions, self.axis),)


@dataclass(frozen=True)
class Concat(Step):
    kind = "concat"
    axis: int

    def specs(self, x: Spec, /, *others: Spec) -> tuple[Spec, ...]:
        parts = (x, *others)
        length = sum(part.shape[self.axis] for part in parts)
        joined = {Spec(resized(shape, [self.axis], [length]), dtype) for shape, dtype in parts}
        if len(joined) > 1:
            shapes = ", ".join(str(part.shape) for part in parts)
            raise PoolingError(f"cannot concatenate {shapes} along axis {self.axis}")
        return tuple(joined)

    def run(self, x: Array, /, *others: Array) -> tuple[Array, ...]:
        return (np.concatenate((x, *others), self.axis),)


@dataclass(frozen=True)
class Reshape(Step):
    """The first length is -1, meaning what is left, in a graph whose batch is dynamic."""

    kind = "reshape"
    shape: Shape

    def specs(self, x: Spec, /, *others: Spec) -> tuple[Spec, ...]:
        cells, (first, *rest) = math.prod(x.shape), self.shape
        shape = (cells // max(math.prod(rest), 1) if first == -1 else first, *rest)
        if math.prod(shape) != cells:
            raise PoolingError(f"cannot reshape {x.shape} to {self.shape}")
        return (Spec(shape, x.dtype),)

    def run(self, x: Array, /, *others: Array) -> tuple[Array, ...]:
        return (x.reshape(self.shape),)


@dataclass(frozen=True)
class Transpose(Step):
    kind = "transpose"
    order: tuple[int, ...]

    def specs(self, x: Spec, /, *others: Spec) -> tuple[Spec, ...]:
        return (Spec(tuple(x.shape[axis] for axis in self.order), x.dtype),)

    def run(self, x: Array, /, *others: Array) -> tuple[Array, ...]:
        return (x.transpose(self.order),)


@dataclass(frozen=True)
class Scale(Step):
    """Floats times a constant map: the product of a vector per axis, of its length or of 1."""

    kind = "scale"
    factors: tuple[tuple[Fraction, ...], ...]

    def constant(self) -> Array:
        """The map in float64, with the input's rank, ready to broadcast."""
        rank = len(self.factors)
        vectors = (along(a, rank, np.array(f, float)) for a, f in enumerate(self.factors))
        return np.asarray(math.prod(vectors))

    def specs(self, x: Spec, /, *others: Spec) -> tuple[Spec, ...]:
        if any(len(f) not in (1, n) for f, n in zip(self.factors, x.shape, strict=True)):
            raise PoolingError(f"a map of shape {self.constant().shape} cannot scale {x.shape}")
        return (x,)

    def run(self, x: Array, /, *others: Array) -> tuple[Array, ...]:
        return ((x * self.constant().astype(working_float(x.dtype))).astype(x.dtype),)


class _CellByCell(Step):
    def specs(self, x: Spec, /, *others: Spec) -> tuple[Spec, ...]:
        if set(others) != {x}:
            shapes = ", ".join(str(part.shape) for part in (x, *others))
            raise PoolingError(f"{self.kind} takes two or more inputs of one shape, not {shapes}")
        return (x,)


@dataclass(frozen=True)
class Add(_CellByCell):
    """Floats: the sum of its inputs, from the first to the last."""

    kind = "add"

    def run(self, x: Array, /, *others: Array) -> tuple[Array, ...]:
        return (functools.reduce(np.add, others, x),)


@dataclass(frozen=True)
class Blend(_CellByCell):
    """Integers: the weighted mean of two inputs, rounded once."""

    kind = "blend"
    weights: tuple[int, int]
    rounding: Rounding

    def run(self, x: Array, /, *others: Array) -> tuple[Array, ...]:
        cells = np.repeat(np.stack((x, *others), -1), self.weights, -1)
        whole = sliding(cells.shape[-1], cells.shape[-1])
        mean = Pool(cells.shape, x.dtype, (x.ndim,), (whole,), Mean(), rounding=self.rounding)
        return (kernels.run(mean, cells)[0][..., 0],)


@dataclass(frozen=True)
class Maximum(_CellByCell):
    """The largest of its inputs, with the reduction's treatment of NaN."""

    kind = "maximum"
    reduction: Max

    def run(self, x: Array, /, *others: Array) -> tuple[Array, ...]:
        if not self.reduction.skips_nan:
            return (functools.reduce(np.maximum, others, x),)
        start = x if self.reduction.missing else np.full_like(x, self.reduction.identity(x.dtype))
        return (functools.reduce(np.fmax, (x, *others), start),)


@dataclass(frozen=True)
class Power(Step):
    """Floats: `x ** p`, of `|x|` if `absolute`; with `root`, `x ** (1 / p)`."""

    kind = "power"
    p: float
    absolute: bool = False
    root: bool = False

    @property
    def exponent(self) -> float:
        return 1 / self.p if self.root else self.p

    def run(self, x: Array, /, *others: Array) -> tuple[Array, ...]:
        return (((abs(x) if self.absolute else x) ** self.exponent).astype(x.dtype),)


@dataclass(frozen=True)
class Cast(Step):
    """From one float type to another: powers of a half type are taken in float32."""

    kind = "cast"
    dtype: DType

    def specs(self, x: Spec, /, *others: Spec) -> tuple[Spec, ...]:
        return (Spec(x.shape, self.dtype),)

    def run(self, x: Array, /, *others: Array) -> tuple[Array, ...]:
        return (x.astype(self.dtype),)


@dataclass(frozen=True)
class Scatter(Step):
    """Inputs: values and indices. Each value goes to its index along a last axis of `length`."""

    kind = "scatter"
    length: int
    add: bool = False
    """Whether values with one index are summed. Otherwise the last wins."""
    fill: int = 0

    def specs(self, x: Spec, /, *others: Spec) -> tuple[Spec, ...]:
        return (Spec((*x.shape[:-1], self.length), x.dtype),)

    def run(self, x: Array, /, *others: Array) -> tuple[Array, ...]:
        (indices,) = others
        last, numbering = (x.ndim - 1,), Numbering(dtype=indices.dtype)
        unpool = Unpool(
            x.shape, x.dtype, last, (self.length,), numbering, add=self.add, fill=self.fill
        )
        return kernels.run(unpool, x, indices)


_OTHERS = (Pad, Slice, Concat, Reshape, Transpose, Scale, Power, Cast, Scatter)
USUAL_STEPS = (*(step.kind for step in _OTHERS), "subsample")
"""Those of a target whose file does not list its own."""
OTHER_STEPS = (*USUAL_STEPS, Add.kind, Blend.kind, Maximum.kind, Gather.kind, ChannelMean.kind)


def permission(step: Step) -> str:
    """What a target must list to run the step: a slice with a stride is a `subsample`."""
    strided = isinstance(step, Slice) and any(stride > 1 for *_, stride in step.cuts)
    return "subsample" if strided else step.kind
