"""The memory floor: the time to read so many bytes once and write so many once."""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from poolsmith.bench.timing import Timed, repeat, wait_until_idle
from poolsmith.bench.workload import aligned
from poolsmith.kernels.codegen.code import Code, State
from poolsmith.kernels.codegen.vector import I64, Int, Value, larger
from poolsmith.kernels.cpu.runtime.host import host
from poolsmith.kernels.cpu.runtime.loader import Loaded, object_code
from poolsmith.kernels.cpu.runtime.memory import LINE, address
from poolsmith.kernels.cpu.runtime.threads import team

_LINES_A_BLOCK = 4
_BLOCK = LINE * _LINES_A_BLOCK
# A call repeats its pass until each thread has moved this much, so that starting it does not count.
_BYTES_A_CALL = 8 << 20
_TRIALS, _TRIAL = 2, 0.003
_PREFETCH_BYTES = 1024
# The job that threads share, as byte offsets. Each share's source and target come last.
_NEXT, _SUM, _READS, _WRITES, _PASSES, _SHARES = range(0, 48, 8)


class Way(NamedTuple):
    """One way of streaming."""

    spread: bool
    """Read from several places at once, which keeps more requests to main memory in flight."""
    prefetch: bool
    bypass: bool
    """Store past the caches, so that the lines are not read first."""


WAYS = [Way(*flags) for flags in itertools.product((False, True), repeat=3)]


class Floor:
    """Each thread streams its own share. Nothing is allocated, and passes have no barrier.

    Which way of streaming is fastest depends on the cache that the arrays fit, so all are
    tried. Each call makes `passes` passes.
    """

    def __init__(self, read: int, written: int, threads: int) -> None:
        reads, writes = (max(1, size // (_BLOCK * threads)) for size in (read, written))
        self.sources = [aligned(np.ones(reads * _BLOCK, np.uint8)) for _ in range(threads)]
        self.targets = [aligned(np.zeros(writes * _BLOCK, np.uint8)) for _ in range(threads)]
        self.passes = -(-_BYTES_A_CALL // ((reads + writes) * _BLOCK))
        shares = itertools.chain(*zip(self.sources, self.targets, strict=True))
        self._job = np.array([0, 0, reads, writes, self.passes, *map(address, shares)], np.uint64)
        self._arguments = address(self._job), team.launcher(threads)

    def run(self, way: Way) -> int:
        """The sum of all 64-bit words read, modulo 2**64, as evidence of the reading."""
        return _compiled(way, len(self.sources))[0](*self._arguments) % 2**64

    def fastest(self) -> Timed:
        def trial(way: Way) -> float:
            self.run(way)  # undoes what the way before it did to the caches
            return min(repeat(partial(self.run, way), _TRIAL))

        wait_until_idle()
        return partial(self.run, min(WAYS * _TRIALS, key=trial))


@cache
def _compiled(way: Way, threads: int) -> tuple[Callable[..., int], Loaded]:
    module = ir.Module()
    worker, entry = Code(module, host(), "work", 1), Code(module, host(), "entry", 2, returns=True)
    _emit_work(worker, way, threads)
    job, launcher = entry.arguments
    for field in (_NEXT, _SUM):
        entry.store(job + field, 0)
    if threads > 1:
        entry.call(launcher, entry.address_of(worker), job, threads, 0)
    else:
        entry.call(entry.address_of(worker), job)
    entry.finish(entry.load(job + _SUM))
    loaded = Loaded(object_code(module, host()), host())
    return loaded.function("entry", ctypes.c_void_p, ctypes.c_void_p), loaded


def _emit_work(code: Code, way: Way, threads: int) -> None:
    """Claim shares until none is left, so that a thread that never comes loses no work."""
    (job,) = code.arguments

    def stream(share: Value) -> None:
        arrays = job + _SHARES + 16 * share
        fields = arrays, arrays + 8, job + _READS, job + _WRITES, job + _PASSES
        code.atomic("add", job + _SUM, _emit_stream(code, way, [code.load(f) for f in fields]))

    def claim(_: State) -> tuple[Value, State]:
        share = code.atomic("add", job + _NEXT, 1)
        code.branch(share < threads, lambda: stream(share))
        return share < threads, ()

    code.repeat((), claim)
    code.finish()


def _emit_stream(code: Code, way: Way, share: Sequence[Value]) -> Value:
    """Reads and writes of blocks are interleaved evenly, as a line is drawn on a grid."""
    source, target, reads, writes, passes = share
    steps, zero = larger(reads, writes), code.value(0)
    apart, advance = (reads * LINE, LINE) if way.spread else (LINE, _BLOCK)
    lanes = LINE // I64.size

    def read(place: Value, *totals: Value) -> State:
        lines = [place + apart * line for line in range(_LINES_A_BLOCK)]
        for line in lines if way.prefetch else ():
            code.prefetch(line + _PREFETCH_BYTES)
        loads = [code.load(line, I64, lanes) for line in lines]
        return place + advance, *(total + load for total, load in zip(totals, loads, strict=True))

    def write(place: Value) -> State:
        for line in range(_LINES_A_BLOCK):
            # Not zeros, which some processors store faster than real results.
            pattern, pointer = code.value(-1, I64, lanes), code.pointer(place + line * LINE)
            store = code.builder.store(pattern.node, pointer, align=LINE)
            if way.bypass:
                store.set_metadata("nontemporal", store.module.add_metadata([ir.IntType(32)(1)]))
        return (place + _BLOCK,)

    def when_due(move: Callable[..., State], count: Value, owed: Value, *state: Value) -> State:
        owed += count
        return code.branch(
            owed >= steps, lambda: (owed - steps, *move(*state)), lambda: (owed, *state)
        )

    def step(_: Int, state: State) -> State:
        return *when_due(write, writes, *state[:2]), *when_due(read, reads, *state[2:])

    def one_pass(_: Int, totals: State) -> State:
        return code.fold(0, steps, (zero, target, zero, source, *totals), step)[4:]

    totals = code.fold(0, passes, (zero.spread(lanes),) * _LINES_A_BLOCK, one_pass)
    return sum((total.pick([lane]) for total in totals for lane in range(lanes)), zero)
