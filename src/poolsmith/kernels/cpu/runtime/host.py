"""The processor that Python runs on."""

import ctypes
import os
import sys

from llvmlite import binding

from poolsmith.core.errors import PoolingError
from poolsmith.kernels.codegen.machine import Machine, native_bits
from poolsmith.kernels.cpu.runtime.caches import detected_caches

_WIDTHS = ("128", "256", "512")
_HARDWARE_CAPABILITIES, _VECTORS_OF_HALVES = 16, 1 << 10  # Linux's AT_HWCAP, and HWCAP_ASIMDHP


def _detect() -> Machine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot read them on every system; the CPU's name then serves
        features = ""
    cpu = binding.get_host_cpu_name()
    triple = binding.get_process_triple()
    machine = Machine(triple, cpu, features, native_bits(features), caches=detected_caches())
    if machine.is_arm and _computes_in_halves():
        return machine._replace(features=f"{features},+fullfp16".lstrip(","))
    return machine


def _computes_in_halves() -> bool:
    """LLVM leaves this out of an Arm's features. macOS runs on no Arm without it."""
    if sys.platform == "linux":
        capabilities = ctypes.CDLL(None).getauxval(ctypes.c_ulong(_HARDWARE_CAPABILITIES))
        return bool(capabilities & _VECTORS_OF_HALVES)
    return sys.platform == "darwin"


DETECTED = _detect()  # at import: it would be a quarter of a first call


def host() -> Machine:
    """This machine, with its own vector width unless POOLSMITH_VECTOR_BITS forces another."""
    forced = os.environ.get("POOLSMITH_VECTOR_BITS")
    if not forced:
        return DETECTED
    if forced not in _WIDTHS:
        raise PoolingError(f"POOLSMITH_VECTOR_BITS={forced!r}: must be 128, 256 or 512")
    return DETECTED._replace(vector_bits=int(forced))
