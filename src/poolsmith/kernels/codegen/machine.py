"""The processor that code is made for, and LLVM's back end for it."""

import ctypes
import os
from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding, ir

from poolsmith.core.errors import PoolingError

_WIDTHS = ("128", "256", "512")


class Machine(NamedTuple):
    triple: str
    cpu: str
    features: str
    vector_bits: int
    aligned: bool = False
    """Whether every array is aligned to its elements, as C promises and NumPy does not."""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def registers(self) -> int:
        """Vector registers."""
        return 16 if self.is_x86 and not self.has("avx512bw") else 32

    @property
    def masks_stores(self) -> bool:
        return self.has("avx512bw")  # AVX2 has masked stores too, but AMD's are very slow

    @property
    def unaided_bytes(self) -> int:
        """The largest input that is read as fast without prefetch instructions."""
        # Zen 4 streams from its level-3 cache about a tenth faster when it is left alone.
        return 8 << 20 if self.cpu == "znver4" else 1 << 20

    def masks_loads(self, bits: int) -> bool:
        return self.has("avx512bw") or (self.has("avx2") and bits >= 32)

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    def back_end(self, **options: Any) -> binding.TargetMachine:
        target = binding.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, opt=2, **options)

    def parse(self, module: ir.Module) -> binding.ModuleRef:
        module.triple = self.triple
        # A context of its own lets a kernel's constants and types be freed with it.
        parsed = binding.parse_assembly(str(module), binding.create_context())
        parsed.verify()
        return parsed


def native_bits(features: str) -> int:
    return 512 if "+avx512bw" in features else 256 if "+avx2" in features else 128


@cache
def _detected() -> Machine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot read them on every system; the CPU's name then serves
        features = ""
    cpu = binding.get_host_cpu_name()
    return Machine(binding.get_process_triple(), cpu, features, native_bits(features))


def host() -> Machine:
    """This machine, with its own vector width unless POOLSMITH_VECTOR_BITS forces another."""
    forced = os.environ.get("POOLSMITH_VECTOR_BITS")
    if not forced:
        return _detected()
    if forced not in _WIDTHS:
        raise PoolingError(f"POOLSMITH_VECTOR_BITS={forced!r}: must be 128, 256 or 512")
    return _detected()._replace(vector_bits=int(forced))


class Loaded:
    """A module as machine code in this process, freed with this object."""

    def __init__(self, module: ir.Module, machine: Machine) -> None:
        self._engine = binding.create_mcjit_compiler(machine.parse(module), machine.back_end())
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))

    def function(self, name: str, *arguments: Any) -> Any:
        """A callable that returns a 64-bit integer, and releases the GIL while it runs."""
        return ctypes.CFUNCTYPE(ctypes.c_int64, *arguments)(self.address(name))


if hasattr(os, "register_at_fork"):
    # A child forked in the middle of another thread's compile would inherit LLVM's lock, held.
    _llvm_lock = binding.ffi.lib._lock
    os.register_at_fork(
        before=_llvm_lock.__enter__,
        after_in_parent=lambda: _llvm_lock.__exit__(None, None, None),
        after_in_child=lambda: _llvm_lock.__exit__(None, None, None),
    )
