"""The memory floor: the time to read so many bytes once and write so many once."""

import ctypes
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from poolsmith.bench.timing import Call, repeat, wait_until_idle
from poolsmith.bench.workload import aligned
from poolsmith.kernels.arrays import LINE
from poolsmith.kernels.codegen.code import Code, State
from poolsmith.kernels.codegen.machine import Loaded, host
from poolsmith.kernels.codegen.vector import I64, Int, Value, larger

_LINES_A_BLOCK = 4
_BLOCK = LINE * _LINES_A_BLOCK
# A call repeats its pass until it has moved this much, so that starting it does not count.
_BYTES_A_CALL = 4 << 20
_BYTES_A_WAKING = 128 << 20
_TRIALS, _TRIAL = 2, 0.003
_PREFETCH_BYTES = 1024


class Way(NamedTuple):
    """One way of streaming."""

    spread: bool
    """Read from several places at once, which keeps more requests to main memory in flight."""
    prefetch: bool
    bypass: bool
    """Store past the caches, so that the lines are not read first."""


WAYS = [Way(*flags) for flags in itertools.product((False, True), repeat=3)]


class Floor:
    """Each thread streams its own share. There is no arithmetic, allocation or barrier.

    Which way of streaming is fastest depends on the cache that the arrays fit, so all are
    tried. Each call makes `passes` passes.
    """

    def __init__(self, read: int, written: int, threads: int) -> None:
        reads, writes = (max(1, size // (_BLOCK * threads)) for size in (read, written))
        self.sources = [aligned(np.ones(reads * _BLOCK, np.uint8)) for _ in range(threads)]
        self.targets = [aligned(np.zeros(writes * _BLOCK, np.uint8)) for _ in range(threads)]
        wanted = _BYTES_A_CALL if threads == 1 else _BYTES_A_WAKING
        self.passes = -(-wanted // ((reads + writes) * _BLOCK))
        self._shares = [
            (source.ctypes.data, target.ctypes.data, reads, writes, self.passes)
            for source, target in zip(self.sources, self.targets, strict=True)
        ]
        self._helpers = ThreadPoolExecutor(max(1, threads - 1))

    def run(self, way: Way) -> int:
        """The sum of all 64-bit words read, modulo 2**64, as evidence of the reading."""
        stream = _compiled(way)[0]
        others = [self._helpers.submit(stream, *share) for share in self._shares[1:]]
        return (stream(*self._shares[0]) + sum(other.result() for other in others)) % 2**64

    def fastest(self) -> Call:
        def trial(way: Way) -> float:
            self.run(way)  # undoes what the way before it did to the caches
            return min(repeat(partial(self.run, way), _TRIAL))

        wait_until_idle()
        return partial(self.run, min(WAYS * _TRIALS, key=trial))


@cache
def _compiled(way: Way) -> tuple[Callable[..., int], Loaded]:
    module = ir.Module()
    _emit(Code(module, host(), "stream", 5, returns=True), way)
    loaded = Loaded(module, host())
    return loaded.function("stream", *[ctypes.c_int64] * 5), loaded


def _emit(code: Code, way: Way) -> None:
    """Reads and writes of blocks are interleaved evenly, as a line is drawn on a grid."""
    source, target, reads, writes, passes = code.arguments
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
    code.finish(sum((total.pick([lane]) for total in totals for lane in range(lanes)), zero))
