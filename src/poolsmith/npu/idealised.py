"""The idealised chip of programs saved as version 1, which still run to the same results.

It has every instruction for every type, any constant, and IEEE's bfloat16.
"""

import numpy as np

from poolsmith.core.dtypes import Array
from poolsmith.npu import arithmetic
from poolsmith.npu.commands import ArithmeticCommand, Compute


def result(command: Compute, *operands: Array) -> Array:
    if command.target.dtype != "bfloat16":
        return arithmetic.integer_result(command, *operands)
    if isinstance(command, ArithmeticCommand):
        return _combined(command, *(operand.astype(np.float32) for operand in operands))
    (values,) = operands
    if command.op == "maxpool":
        return arithmetic.reduced(command, values.astype(np.float32), np.maximum, -np.inf)
    if command.op == "avgpool":
        sums = arithmetic.reduced(command, values.astype(np.float64), np.add, 0)
        return (sums * command.multiplier).astype(np.float32)
    return values


def _combined(command: ArithmeticCommand, a: Array, b: Array) -> Array:
    match command.op:
        case "mul":
            values = np.where(b == 0, 0, a * b)
        case "max":
            values = np.where(a > b, a, b)
        case "min":
            values = np.where(a < b, a, b)
        case _:
            values = arithmetic.UFUNCS[command.op](a, b)
    return np.asarray(np.fmax(values, 0) if command.relu else values)
