"""The machines that code can be built for ahead of time."""

import re

from llvmlite import binding

from poolsmith.core.errors import PoolingError, unknown
from poolsmith.kernels.codegen.machine import Machine, native_bits
from poolsmith.kernels.cpu.runtime.host import host

_AVX2 = "+avx2,+f16c"
_AVX512 = f"{_AVX2},+avx512bw"
_ARM_HALVES = "+neon,+fullfp16"
_RV64GC = "+m,+a,+f,+d,+c"

# LLVM ends the process on a CPU that it does not know, so only these reach it. The first of each
# family is the default; the features are those that the generator asks about.
_CPUS = {
    "x86_64": {
        **dict.fromkeys(
            ("x86-64", "x86-64-v2", "nehalem", "silvermont", "goldmont", "tremont"), ""
        ),
        **dict.fromkeys(("sandybridge", "ivybridge", "btver2"), ""),
        **dict.fromkeys(("x86-64-v3", "haswell", "broadwell", "skylake", "alderlake"), _AVX2),
        **dict.fromkeys(("gracemont", "znver1", "znver2", "znver3"), _AVX2),
        **dict.fromkeys(("x86-64-v4", "skylake-avx512", "cascadelake", "icelake-server"), _AVX512),
        **dict.fromkeys(("tigerlake", "sapphirerapids", "znver4", "znver5"), _AVX512),
    },
    "aarch64": {
        **dict.fromkeys(("generic", *(f"cortex-a{n}" for n in (35, 53, 57, 72, 73))), "+neon"),
        **dict.fromkeys((f"cortex-a{n}" for n in (55, 75, 76, 77, 78)), _ARM_HALVES),
        **dict.fromkeys(("neoverse-n1", "neoverse-v1", "apple-m1"), _ARM_HALVES),
    },
    "riscv64": {
        **dict.fromkeys(("generic-rv64", "sifive-u74"), _RV64GC),
        "rv64gcv": f"{_RV64GC},+v",
        "rv64gcv_zvl256b": f"{_RV64GC},+v,+zvl256b",
    },
}
_INSTRUCTION_SETS = dict.fromkeys(("rv64gcv", "rv64gcv_zvl256b"), "generic-rv64")
"""Names that LLVM knows only as features, and the CPU that carries those."""
_TRIPLE = re.compile(
    rf"({'|'.join(_CPUS)}|arm64)-(?:(?:unknown|pc|none|conda|w64|apple)-)?([a-z-]+?)[\d.]*"
)
# What follows the family in LLVM's triple, for each way to name a system.
_SYSTEMS = {
    **{name: f"unknown-{name}" for name in ("linux", "linux-gnu", "linux-musl", "linux-android")},
    "elf": "unknown-none-elf",
    **dict.fromkeys(("windows", "windows-msvc"), "pc-windows-msvc"),
    **dict.fromkeys(("windows-gnu", "mingw"), "w64-windows-gnu"),
    **dict.fromkeys(("macos", "macosx", "darwin"), "apple-macosx11.0"),
}


def cross_machine(triple: str | None, cpu: str | None) -> Machine:
    """The machine for a triple, by default this one's, and a CPU, by default the baseline."""
    triple = host().triple if triple is None else triple
    family, system = _parts(triple)
    cpus = _CPUS[family]
    if cpu == "native" and _family(host().triple) == family:
        name, features = host().cpu, host().features
    elif (name := next(iter(cpus)) if cpu is None else cpu) in cpus:
        name, features = _INSTRUCTION_SETS.get(name, name), cpus[name]
    else:
        raise unknown(f"{family} cpu", cpu, cpus)
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return Machine(f"{family}-{system}", name, features, native_bits(features), aligned=True)


def _parts(triple: str) -> tuple[str, str]:
    parts = _TRIPLE.fullmatch(triple)
    family, system = _family(triple), parts and _SYSTEMS.get(parts[2])
    if not system or (family == "riscv64" and not system.startswith("unknown")):
        raise PoolingError(
            f"unknown triple {triple!r}: use x86_64, aarch64 or riscv64, and then -linux-gnu, "
            "-linux-musl, -linux-android or -none-elf; or for the first two -windows-msvc, "
            "-windows-gnu or -apple-macos"
        )
    return family, system


def _family(triple: str) -> str:
    return triple.partition("-")[0].replace("arm64", "aarch64")
