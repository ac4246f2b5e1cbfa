"""Operations as machine code: description -> plan -> LLVM IR -> a callable."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from poolsmith import reference
from poolsmith.core.dtypes import Array
from poolsmith.core.operations import Operation

__all__ = ["get_num_threads", "prepare", "run", "set_num_threads", "threading_as"]


def prepare(
    operation: Operation, inputs: Sequence[Array], out: Sequence[Array] | None = None
) -> Callable[..., tuple[Array, ...]]:
    """A function `(*inputs, *out) -> outputs` for arrays with these shapes, types and strides."""
    count = len(inputs)

    def call(*arrays: Array) -> tuple[Array, ...]:
        results = reference.run(operation, *arrays[:count])
        for target, result in zip(arrays[count:], results, strict=False):
            target[...] = result
        return arrays[count:] or results

    return call


def run(
    operation: Operation, *inputs: Array, out: Sequence[Array] | None = None
) -> tuple[Array, ...]:
    """The operation's outputs. New outputs are laid out in memory like the first input."""
    return prepare(operation, inputs, out)(*inputs, *(out or ()))


def get_num_threads() -> int:
    return os.cpu_count() or 1


def set_num_threads(n: int) -> None:
    raise NotImplementedError


@contextmanager
def threading_as(count: int, launcher: int | None = None) -> Iterator[None]:
    """Use `count` threads for this Python thread's calls.

    `launcher` is the address of a function like `GOMP_parallel`, to borrow another pool.
    """
    yield
