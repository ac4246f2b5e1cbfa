"""Where an array's elements lie, on any device."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from poolsmith.core.dtypes import DType, Shape, element_type
from poolsmith.core.operations import Operation, Totals


class Layout(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: DType

    @classmethod
    def of(cls, array: Any) -> "Layout":
        """Of a NumPy array, or of one on a GPU."""
        return cls(array.shape, array.strides, array.dtype)

    @classmethod
    def packed(cls, shape: Shape, dtype: DType, order: Sequence[int]) -> "Layout":
        """No gaps, with axes in `order` from the outermost."""
        strides, reach = [0] * len(shape), dtype.itemsize
        for axis in reversed(order):
            strides[axis] = reach
            reach *= shape[axis] or 1
        return cls(shape, tuple(strides), dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def order(self) -> list[int]:
        """The axes from outermost to innermost in memory."""
        axes = list(range(len(self.shape)))
        if self.is_packed(axes):
            return axes
        keys = [math.inf]
        for stride in self.strides:
            keys.append(abs(stride) or keys[-1])  # a broadcast axis stays beside its neighbour
        return sorted(axes, key=lambda axis: -keys[axis + 1])

    def sliced(self, slices: Sequence[slice]) -> "Layout":
        kept = [range(length)[part] for length, part in zip(self.shape, slices, strict=True)]
        strides = tuple(stride * run.step for stride, run in zip(self.strides, kept, strict=True))
        return Layout(tuple(map(len, kept)), strides, self.dtype)

    def is_packed(self, order: Sequence[int]) -> bool:
        shape, strides, dtype = self
        reach = dtype.itemsize
        for axis in reversed(order):
            if shape[axis] != 1 and strides[axis] != reach:
                return False
            reach *= shape[axis] or 1
        return True


def fresh_outputs(operation: Operation, first: Layout) -> list[Layout]:
    """Outputs with the first input's order of axes; values keep its byte order too."""
    order, outputs = first.order(), operation.outputs
    dtypes = [spec.dtype for spec in outputs]
    keeps_type = dtypes[0] == element_type(first.dtype) and not isinstance(operation, Totals)
    if keeps_type and not first.dtype.isnative:
        dtypes[0] = dtypes[0].newbyteorder()  # not `first.dtype`, whose metadata no cache key sees
    return [Layout.packed(s.shape, dtype, order) for s, dtype in zip(outputs, dtypes, strict=True)]


def require_shapes(operation: Operation, layouts: Sequence[Layout]) -> None:
    """Kernels trust these shapes, so a caller's slip must not reach one."""
    specs = (*operation.inputs, *operation.outputs)
    if [layout.shape for layout in layouts] != [spec.shape for spec in specs]:
        raise ValueError("the arrays do not have the operation's shapes")
