"""A kernel's source, and the IR that it becomes.

A source is a hashable description with an `emit` method. It and the machine decide the code.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from llvmlite import ir

from poolsmith.kernels.codegen.code import Code, State
from poolsmith.kernels.codegen.machine import Machine
from poolsmith.kernels.codegen.vector import Int, Value, smaller
from poolsmith.kernels.cpu.runtime import native

Variant: TypeAlias = Literal["generic", "specialised", "cancellable"]
"""Sizes are read at run time, or are constants; or they are read, and each loop can be stopped."""


class Frame(NamedTuple):
    """What a kernel's source works with."""

    code: Code
    arrays: list[Value]
    scratch: Value
    sizes: Any
    """The source's own tree of tuples, holding numbers if specialised and values if not."""
    tasks: Callable[[Callable[[Int], None]], None]
    """Runs a function on each task that falls to this thread."""
    report: Callable[[], None]
    """Makes the call return True, and may abandon its remaining tasks."""


class Source(Hashable, Protocol):
    @property
    def array_count(self) -> int: ...

    def emit(self, frame: Frame) -> None: ...


class Work(NamedTuple):
    """A kernel's sizes for one call, with what the launch must know of them."""

    sizes: Any
    tasks: int
    scratch_bytes: int
    bytes_moved: int
    """Stands for its cost, so a kernel that reads each cell very many times counts them all."""


def table_of(work: Work) -> list[int]:
    """The sizes in the order in which a generic kernel reads them."""
    return _flattened(work.sizes, [work.scratch_bytes])


def _flattened(tree: Any, leaves: list[int]) -> list[int]:
    for item in tree:
        if isinstance(item, tuple):
            _flattened(item, leaves)
        else:
            leaves.append(item)
    return leaves


def _bound(tree: Any, leaf: Callable[[], Value]) -> Any:
    items = [_bound(item, leaf) if isinstance(item, tuple) else leaf() for item in tree]
    return tree._make(items) if hasattr(tree, "_make") else tuple(items)


class _KernelCode(Code):
    """Calls `pause` at each access to memory. If given a flag, its loops return once it is set."""

    def __init__(self, module: ir.Module, machine: Machine, pause: Callable[[], None]) -> None:
        super().__init__(module, machine, "work", 1)
        self._pause = pause
        self.cancelled: Value | None = None

    def pointer(self, address: Int) -> ir.Value:
        self._pause()
        return super().pointer(address)

    def loop(self, *bounds: Any, **options: Any) -> Iterator[Int]:
        for index in super().loop(*bounds, **options):
            yield self._unless_cancelled(index)

    def fold(
        self,
        start: Int,
        stop: Int,
        state: State,
        body: Callable[[Int, State], State],
        *rest: Any,
        **options: Any,
    ) -> State:
        def turn(index: Int, state: State) -> State:
            return body(self._unless_cancelled(index), state)

        return super().fold(start, stop, state, turn, *rest, **options)

    def _unless_cancelled(self, index: Int) -> Int:
        if self.cancelled is not None and isinstance(index, Value):
            with self.builder.if_then((self.load_atomic(self.cancelled) > 0).node, likely=False):
                self.finish()
        return index


def build_module(
    source: Source, machine: Machine, work: Work, variant: Variant, pause: Callable[[], None]
) -> ir.Module:
    """The function `work(job)`, in which a thread claims chunks of tasks until none is left."""
    assert source.array_count <= native.MOST_ARRAYS
    module = ir.Module()
    code = _KernelCode(module, machine, pause)
    (job,) = code.arguments
    table, offsets = code.load(job + native.TABLE), iter(range(native.SIZES + 8, 1 << 20, 8))
    sizes = work.sizes
    if variant != "specialised":
        sizes = _bound(sizes, lambda: code.load(table + next(offsets)))
    if variant == "cancellable":
        code.cancelled = table + native.CANCELLED

    def tasks(body: Callable[[Int], None]) -> None:
        def claim(_: State) -> tuple[Value, State]:
            chunk, stop = code.load(job + native.CHUNK), code.load(job + native.STOP)
            first = code.atomic("add", code.load(job + native.COUNTER), chunk)
            last = smaller(first + chunk, stop)
            for task in code.loop(first, last):
                body(task)
            return code.load(job + native.STOP) > last, ()

        code.repeat((), claim)

    def report() -> None:
        code.store(job + native.STATUS, 1)
        code.atomic("xchg", code.load(job + native.COUNTER), code.load(job + native.STOP))

    arrays = [code.load(job + native.ARRAYS + 8 * number) for number in range(source.array_count)]
    source.emit(Frame(code, arrays, code.load(job + native.SCRATCH), sizes, tasks, report))
    code.finish()
    return module
