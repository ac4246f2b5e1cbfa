"""The operations that are built on a pool's windows, beside the pool itself."""

import math
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from poolsmith.core.borders import Bordered
from poolsmith.core.dtypes import DType, Shape, is_float
from poolsmith.core.errors import PoolingError
from poolsmith.core.pool import Numbering, Pool, Spec, Windowed, resized
from poolsmith.core.reductions import Magnitude, Max, Mean, Norm
from poolsmith.core.regions import Regions, RegionsGradient
from poolsmith.core.weights import Weighing
from poolsmith.core.windows import PerPlane, Sliding, adaptive


@dataclass(frozen=True)
class Unpool:
    """Inputs: values and indices, of one shape. Output: each value at its index.

    An index outside its scope is refused. In window scope, one that names padding is dropped.
    """

    shape: Shape
    dtype: DType
    axes: tuple[int, ...]
    size: Shape
    """The lengths of the output's pooled axes."""
    numbering: Numbering
    windows: tuple[Sliding, ...] = ()
    """For window scope: the windows over `size`."""
    frame: Shape | None = None
    """The lengths in which indices count, if not `size`; the far ends are cropped or filled."""
    add: bool = False
    """Whether values with one index are summed. Otherwise the last in scan order wins."""
    fill: int = 0

    @property
    def output_shape(self) -> Shape:
        return resized(self.shape, self.axes, self.size)

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return Spec(self.shape, self.dtype), Spec(self.shape, self.numbering.dtype)

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return (Spec(self.output_shape, self.dtype),)

    @property
    def numbered_shape(self) -> Shape:
        """The shape whose places the indices name."""
        if self.numbering.scope == "window":
            return resized(self.shape, self.axes, [windows.longest for windows in self.windows])
        return resized(self.shape, self.axes, self.frame or self.size)

    def out_of_range(self, lowest: int, highest: int) -> PoolingError | None:
        """The refusal of indices with these extremes, if they deserve one."""
        _, places = self.numbering.weights(self.numbered_shape, self.axes)
        if lowest >= 0 and highest < places:
            return None
        return PoolingError(
            f"indices holds {lowest if lowest < 0 else highest}, out of range: an index within "
            f"this {self.numbering.scope} is from 0 to {places - 1}"
        )


@dataclass(frozen=True)
class Gradient:
    """Inputs: x, the gradient of the pool's output, and its indices if it has a numbering.

    Output: the gradient with respect to x. Clamped outputs and empty windows pass none back.
    """

    pool: Pool

    def __post_init__(self) -> None:
        self.pool.reduction.require("gradients", Max, Mean, Norm, Magnitude)
        if not is_float(self.pool.dtype):
            raise PoolingError(f"dtype {self.pool.dtype} has no gradient: use a float type")

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return *self.pool.inputs, *self.pool.outputs

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return self.pool.inputs

    def routing(self) -> Unpool:
        """For a max pool with a numbering: the unpooling that carries the gradient back."""
        pool = self.pool
        assert pool.numbering is not None
        size = tuple(windows.size for windows in pool.windows)
        windows = tuple(windows for windows in pool.windows if isinstance(windows, Sliding))
        return Unpool(
            pool.output_shape, pool.dtype, pool.axes, size, pool.numbering, windows, add=True
        )


@dataclass(frozen=True)
class Adjoint:
    """As `Gradient`, for windows with weights or a border."""

    forward: Weighing | Bordered

    def __post_init__(self) -> None:
        forward = self.forward
        if isinstance(forward, Bordered):
            gradient_of(forward.inner)
        elif (
            forward.missing or forward.result != forward.dtype or getattr(forward, "fewest", 1) > 1
        ):
            raise PoolingError(
                f"{forward.name} with missing cells or another dtype has no gradient"
            )
        elif not is_float(forward.dtype):
            raise PoolingError(f"dtype {forward.dtype} has no gradient: use a float type")

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return *self.forward.inputs, *self.forward.outputs

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return self.forward.inputs

    def routing(self) -> Unpool | None:
        """For a maximum with indices, which name cells whatever the border: as `Gradient`'s."""
        forward = self.forward
        if not isinstance(forward, Bordered) or forward.numbering is None:
            return None
        size, numbering = tuple(b.size for b in forward.borders), Numbering()
        return Unpool(forward.output_shape, forward.dtype, forward.axes, size, numbering, add=True)


def gradient_of(operation: Windowed, with_indices: bool = True) -> Gradient | Adjoint:
    """Unless `with_indices`, it finds a maximum's indices itself."""
    if not with_indices:
        operation = without_indices(operation)
    if isinstance(operation, Pool):
        return Gradient(operation)
    if isinstance(operation, Weighing | Bordered):
        return Adjoint(operation)
    raise operation.refused_by("gradients")


def without_indices(operation: Windowed) -> Windowed:
    if isinstance(operation, Bordered) and isinstance(operation.inner, Pool):
        return replace(operation, inner=replace(operation.inner, numbering=None))
    return replace(operation, numbering=None) if isinstance(operation, Pool) else operation


@dataclass(frozen=True)
class Mask:
    """Input: x. Output: 1 at each window's maximum, else 0, over the windows' whole extent.

    The pool is a max pool whose windows start at 0 and abut.
    """

    pool: Pool

    def __post_init__(self) -> None:
        self.pool.reduction.require("masks", Max)

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return self.pool.inputs

    @property
    def outputs(self) -> tuple[Spec, ...]:
        extent = [windows.count * windows.longest for windows in self.pool.windows]
        return (Spec(resized(self.pool.shape, self.pool.axes, extent), self.pool.dtype),)


@dataclass(frozen=True)
class Unmask:
    """Inputs: values and a mask. Output: each value spread over its window, times the mask.

    The result is 0 wherever the mask is, is cropped to `size`, and saturates for integers.
    """

    shape: Shape
    dtype: DType
    axes: tuple[int, ...]
    kernel: Shape
    size: Shape

    @property
    def inputs(self) -> tuple[Spec, ...]:
        extent = [self.shape[axis] * k for axis, k in zip(self.axes, self.kernel, strict=True)]
        return Spec(self.shape, self.dtype), Spec(
            resized(self.shape, self.axes, extent), self.dtype
        )

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return (Spec(resized(self.shape, self.axes, self.size), self.dtype),)


@dataclass(frozen=True)
class Totals:
    """Input: x. Outputs: each field of each window's partial result, unrounded.

    The totals of a window's pieces merge, and `core.finish` turns them into the result.
    """

    pool: Pool

    def __post_init__(self) -> None:
        reduction = self.pool.reduction
        # A selected cell is its own partial result, and what cannot be split has none.
        if reduction.selects or not reduction.merges:
            raise reduction.refused_by("pooling in totals, one axis at a time")

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return self.pool.inputs

    @property
    def outputs(self) -> tuple[Spec, ...]:
        """float64, int64, or Python integers where int64 could overflow."""
        pool = self.pool
        types: list[type] = [np.float64] * len(pool.reduction.merges)
        if pool.reduction.linear and not is_float(pool.dtype):
            cells = math.prod(windows.longest for windows in pool.windows)
            types[0] = np.int64 if cells << (8 * pool.dtype.itemsize) < 2**62 else object
        if pool.reduction.missing:
            types[-1] = np.int64  # the count of the cells that are present
        return tuple(Spec(pool.output_shape, np.dtype(kind)) for kind in types)


@dataclass(frozen=True)
class Fractional:
    """Input: x. Outputs: the maxima of windows that differ by plane, and int64 plane indices."""

    shape: Shape
    dtype: DType
    axes: tuple[int, ...]
    windows: tuple[PerPlane, ...]
    indexed: bool = True
    """False leaves the indices out."""

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return (Spec(self.shape, self.dtype),)

    @property
    def outputs(self) -> tuple[Spec, ...]:
        shape = resized(self.shape, self.axes, [windows.count for windows in self.windows])
        values = Spec(shape, self.dtype)
        return (values, Spec(shape, np.dtype("int64"))) if self.indexed else (values,)

    def stand_in(self) -> Pool:
        """A pool with these shapes and indices, which is all that a gradient by indices reads."""
        windows = tuple(adaptive(w.size, w.count) for w in self.windows)
        return Pool(self.shape, self.dtype, self.axes, windows, Max(), numbering=Numbering())


_Boxed: TypeAlias = Regions | RegionsGradient
Operation: TypeAlias = (
    Windowed | Unpool | Gradient | Adjoint | Mask | Unmask | Totals | Fractional | _Boxed
)


def require_plain_windows(operation: Operation, reader: str) -> None:
    """Refuse by name any window but a `Pool`'s, for a reader that knows no other."""
    forward = operation.forward if isinstance(operation, Adjoint | RegionsGradient) else operation
    if isinstance(forward, Windowed | Regions) and not isinstance(forward, Pool):
        raise forward.refused_by(reader)
