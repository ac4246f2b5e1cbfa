"""Operations as machine code: description -> plan -> LLVM IR -> a callable."""

from collections.abc import Hashable, Sequence

import numpy as np

from poolsmith.core.cache import BoundedCache
from poolsmith.core.dtypes import Array
from poolsmith.core.operations import Fractional, Operation
from poolsmith.kernels.cpu import runner as cpu_runner
from poolsmith.kernels.cpu.forward import require_kernel
from poolsmith.kernels.cpu.runner import Runner
from poolsmith.kernels.cpu.runtime.threads import get_num_threads, set_num_threads, threading_as
from poolsmith.kernels.layout import Layout

__all__ = [
    "Runner",
    "get_num_threads",
    "prepare",
    "require_kernel",
    "run",
    "set_num_threads",
    "threading_as",
]

_runners: BoundedCache[Hashable, Runner] = BoundedCache(256)


def prepare(
    operation: Operation,
    inputs: Sequence[Array],
    out: Sequence[Array] | None = None,
    *,
    fresh: bool = False,
) -> Runner:
    """A function `(*inputs, *out) -> outputs` for arrays with these shapes, types and strides.

    This is the one place where a device is chosen: it is the one that holds the arrays. They are
    all NumPy arrays, or all `gpu.arrays.DeviceArray`s.

    The function checks nothing about its arrays: key any cache of it on all three and the device.
    `fresh` says that a refusal may leave `out` half written, which saves a pass over any indices.
    """
    if all(isinstance(array, np.ndarray) for array in (*inputs, *(out or ()))):
        return cpu_runner.prepare(operation, inputs, out, fresh=fresh)
    from poolsmith.kernels.gpu import runner as gpu_runner

    return gpu_runner.prepare(operation, inputs, out)


def run(
    operation: Operation, *inputs: Array, out: Sequence[Array] | None = None
) -> tuple[Array, ...]:
    """The operation's outputs. New outputs are laid out in memory like the first input."""
    arrays = (*inputs, *(out or ()))
    if isinstance(operation, Fractional):  # its windows are drawn anew for each call
        return prepare(operation, inputs, out)(*arrays)
    key = (operation, *map(Layout.of, arrays))
    runner = _runners.get(key) or _runners.add(key, prepare(operation, inputs, out))
    return runner(*arrays)
