"""The memory floor: the time to read so many bytes once and write so many once."""

import ctypes
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from poolsmith.bench.timing import Call, repeat, wait_until_idle
from poolsmith.bench.workload import aligned

_LINE = 64
_LINES_A_BLOCK = 4
_BLOCK = _LINE * _LINES_A_BLOCK
# A call repeats its pass until it has moved this much, so that starting it does not count.
_BYTES_A_CALL = 4 << 20
_BYTES_A_WAKING = 128 << 20
_TRIALS, _TRIAL = 3, 0.004


class Floor:
    """Each thread streams its own share. There is no arithmetic, allocation or barrier.

    Which way of streaming is fastest depends on the cache that the arrays fit, so `ways` has
    them all. Each call makes `passes` passes.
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

    @property
    def ways(self) -> dict[str, Call]:
        return {
            f"{streams} read streams, {'streaming' if bypass else 'cached'} stores": partial(
                self._run, _stream(streams, bypass)
            )
            for streams, bypass in itertools.product((1, _LINES_A_BLOCK), (False, True))
        }

    def fastest(self) -> Call:
        wait_until_idle()
        trials = [
            # The first call of a trial only undoes what the way before it did to the caches.
            (min(repeat(call, 0) + repeat(call, _TRIAL)), name)
            for name, call in [*self.ways.items()] * _TRIALS
        ]
        return self.ways[min(trials)[1]]

    def _run(self, stream: Callable[..., int]) -> int:
        """The sum of all 64-bit words read, modulo 2**64, as evidence of the reading."""
        others = [self._helpers.submit(stream, *share) for share in self._shares[1:]]
        return (stream(*self._shares[0]) + sum(other.result() for other in others)) % 2**64


@cache
def _stream(streams: int, bypass: bool) -> Callable[..., int]:
    i64, i8, ptr = ir.IntType(64), ir.IntType(8), ir.PointerType()
    line = ir.VectorType(i64, 8)
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(i64, [ptr, ptr, i64, i64, i64]), "stream")
    source, target, reads, writes, passes = function.args
    b = ir.IRBuilder(function.append_basic_block())

    def variable(value: Any) -> Any:
        with b.goto_entry_block():
            slot = b.alloca(value.type)
        b.store(value, slot)
        return slot

    def loop(count: Any, body: Callable[[], None]) -> None:
        counter, top, end = variable(i64(0)), b.append_basic_block(), b.append_basic_block()
        b.branch(top)
        b.position_at_end(top)
        body()
        b.store(b.add(b.load(counter), i64(1)), counter)
        b.cbranch(b.icmp_signed("<", b.load(counter), count), top, end)
        b.position_at_end(end)

    totals = [variable(line(None)) for _ in range(_LINES_A_BLOCK)]
    steps = b.select(b.icmp_signed(">", reads, writes), reads, writes)

    def one_pass() -> None:
        state = [(variable(i64(0)), variable(i64(0))) for _ in range(2)]

        def step() -> None:
            for (credit, done), count in zip(state, (reads, writes), strict=True):
                b.store(b.add(b.load(credit), count), credit)
                with b.if_then(b.icmp_signed(">=", b.load(credit), steps)):
                    b.store(b.sub(b.load(credit), steps), credit)
                    block = b.load(done)
                    b.store(b.add(block, i64(1)), done)
                    for j, total in enumerate(totals):
                        index = b.add(b.mul(block, i64(_LINES_A_BLOCK)), i64(j))
                        if count is reads:
                            if streams > 1:
                                index = b.add(block, b.mul(reads, i64(j)))
                            at = b.gep(source, [b.mul(index, i64(_LINE))], source_etype=i8)
                            b.store(b.add(b.load(total), b.load(at, align=64, typ=line)), total)
                        else:
                            at = b.gep(target, [b.mul(index, i64(_LINE))], source_etype=i8)
                            store = b.store(line([-2] * 8), at, align=64)
                            if bypass:
                                hint = module.add_metadata([ir.IntType(32)(1)])
                                store.set_metadata("nontemporal", hint)

        loop(steps, step)

    loop(passes, one_pass)
    result = i64(0)
    for total in totals:
        for lane in range(8):
            result = b.add(result, b.extract_element(b.load(total), i64(lane)))
    b.ret(result)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), jit=True
    )
    parsed = llvm.parse_assembly(str(module))
    passes_ = llvm.create_new_module_pass_manager()
    passes_.add_sroa_pass()
    passes_.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    engine = llvm.create_mcjit_compiler(parsed, machine)
    native = ctypes.CFUNCTYPE(*[ctypes.c_uint64] * 6)(engine.get_function_address("stream"))
    native.engine = engine  # type: ignore[attr-defined]
    return native
