"""The sweep's cases on this machine, and their kernels built for Windows, with no need of Wine."""

import re
import sys

from poolsmith.api import operator
from poolsmith.kernels.cpu.ahead.function import CFunction
from poolsmith.kernels.cpu.ahead.triples import cross_machine
from poolsmith.kernels.cpu.runtime import compiling, host, launch
from poolsmith.kernels.cpu.runtime.loader import object_code
from poolsmith.kernels.cpu.runtime.objects import undefined_symbols
from poolsmith.kernels.cpu.runtime.source import Source, build_module
from tests.platforms import sweep

WINDOWS = "x86_64-pc-windows-msvc-elf"  # llvmlite adds the format there, as its JIT links no COFF


def kinds_of_kernel():
    modules = [m for name, m in sys.modules.items() if name.startswith("poolsmith.kernels.cpu.")]
    classes = {kind for m in modules for kind in vars(m).values() if isinstance(kind, type)}
    return {kind for kind in classes if {"emit", "array_count"} <= {*dir(kind)}} - {Source}


def test_every_kind_of_kernel_links_on_windows(monkeypatch):
    requests, find = {}, compiling.Request.now

    def noting(self, *others):
        source, _, work, variant = self._arguments
        requests[source, variant] = work
        return find(self, *others)

    monkeypatch.setattr(compiling.Request, "now", noting)
    for name in ("SPECIALISE", "BYTES_PER_THREAD"):  # restored even if a case fails
        monkeypatch.setattr(launch, name, getattr(launch, name))
    operator._runners.clear()
    sweep.run_cases()
    sweep.check_regions()
    assert {type(source) for source, _ in requests} == kinds_of_kernel(), "add to sweep.CASES"

    cpu = "native" if host.DETECTED.is_x86 else "x86-64-v3"
    machine = cross_machine("x86_64-linux-gnu", cpu)._replace(triple=WINDOWS, aligned=False)
    for (source, variant), work in requests.items():
        code = object_code(build_module(source, machine, work, variant, lambda: None), machine)
        assert set(undefined_symbols(code)) <= {"__chkstk"}, source  # which ntdll provides


def test_float16_maxima_take_arms_own_instruction():
    pool = operator.describe(operator.parse("max_pool(2)"), (64, 64), "float16")
    for cpu, has_one in (("neoverse-n1", True), ("cortex-a53", False)):
        code = CFunction(pool, cross_machine("aarch64-linux-gnu", cpu), "pool").assembly()
        assert bool(re.search(r"fmax\s+v\d+\.8h", code)) == has_one
