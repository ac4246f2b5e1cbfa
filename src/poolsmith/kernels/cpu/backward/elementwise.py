"""Formulas applied cell by cell, for the gradients and masks that need one."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from poolsmith.core.dtypes import Array
from poolsmith.core.windows import ceil_div
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.vector import Int, Value, smaller
from poolsmith.kernels.cpu.runtime.host import host
from poolsmith.kernels.cpu.runtime.launch import Frame, Launch, Work
from poolsmith.kernels.cpu.runtime.memory import allocator
from poolsmith.kernels.layout import Layout

_TASK_CELLS = 1 << 14


class _Elementwise(NamedTuple):
    formula: Callable[..., Value]
    constants: Hashable
    elements: tuple[Element, ...]

    @property
    def array_count(self) -> int:
        return len(self.elements)

    def emit(self, frame: Frame) -> None:
        code, (cells,) = frame.code, frame.sizes
        *inputs, (result, output) = zip(self.elements, frame.arrays, strict=True)
        lanes = code.machine.vector_bits // result.kind.bits

        def apply(start: Int, stop: Int, width: int) -> None:
            for cell in code.loop(start, stop, width):
                values = [e.load(code, array + cell * e.size, width) for e, array in inputs]
                result.store(
                    code, output + cell * result.size, self.formula(self.constants, *values)
                )

        def run(task: Int) -> None:
            start = task * _TASK_CELLS
            stop = smaller(start + _TASK_CELLS, cells)
            apply(start, stop // lanes * lanes, lanes)
            apply(stop // lanes * lanes, stop, 1)

        frame.tasks(run)


def elementwise(
    formula: Callable[..., Value], constants: Hashable, *inputs: Array, out: Array
) -> None:
    """`out = formula(constants, *inputs)`, for arrays of one shape. `out` may be an input."""
    if not out.size:
        return
    order = Layout.of(out).order()

    def packed(array: Array, copy: bool) -> Array:
        if Layout.of(array).is_packed(order):
            return array
        fresh = allocator(Layout.packed(array.shape, array.dtype, order))()
        if copy:
            fresh[...] = array
        return fresh

    arrays = [*(packed(array, copy=True) for array in inputs), packed(out, copy=False)]
    source = _Elementwise(formula, constants, tuple(Element(array.dtype) for array in arrays))
    moved = sum(array.nbytes for array in arrays)
    Launch(source, host(), Work((out.size,), ceil_div(out.size, _TASK_CELLS), 0, moved))(*arrays)
    if arrays[-1] is not out:
        out[...] = arrays[-1]


def convert(source: Array, out: Array) -> None:
    elementwise(_unchanged, None, source, out=out)


def _unchanged(_: None, value: Value) -> Value:
    return value
