"""From IR to an object file, and from an object file to code in this process."""

import ctypes
import os
from typing import Any

from llvmlite import binding, ir

from poolsmith.kernels.codegen.machine import Machine
from poolsmith.kernels.cpu.runtime.objects import require_resolved

_llvm = binding.ffi.lib
llvm_lock = _llvm._lock
"""llvmlite holds this during each of its calls."""


def object_code(module: ir.Module, machine: Machine) -> bytes:
    return bytes(machine.back_end().emit_object(machine.parse(module)))


class Emission:
    """The same in three steps, of which the long one, `run`, holds no lock and needs none.

    llvmlite's lock guards LLVM's shared context; this module and this back end share nothing.
    The process must not fork during `run`.
    """

    def __init__(self, parsed: binding.ModuleRef, machine: Machine) -> None:
        self._parsed, self._back_end = parsed, machine.back_end()
        self._error, self._buffer = binding.ffi.OutputString(), None

    def run(self) -> None:
        emit = _llvm.LLVMPY_TargetMachineEmitToMemory._cfn
        self._buffer = emit(self._back_end, self._parsed, True, self._error)

    def code(self) -> bytes:
        if not (buffer := self._buffer):
            raise RuntimeError(str(self._error))
        start, size = _llvm.LLVMPY_GetBufferStart(buffer), _llvm.LLVMPY_GetBufferSize(buffer)
        code, self._buffer = ctypes.string_at(start, size), None
        _llvm.LLVMPY_DisposeMemoryBuffer(buffer)
        return code


class Loaded:
    """An object file's code in this process, freed with this object."""

    def __init__(self, code: bytes, machine: Machine) -> None:
        # An engine is made from a module and a back end, but this one only links. Left with its
        # empty module it would compile that, which takes longer than all the rest.
        empty = binding.parse_assembly("", binding.create_context())
        back_end = binding.Target.from_triple(machine.triple).create_target_machine()
        self._engine = binding.create_mcjit_compiler(empty, back_end)
        self._engine.remove_module(empty)
        require_resolved(code, binding.address_of_symbol)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self._engine.get_global_value_address(name))

    def function(self, name: str, *arguments: Any) -> Any:
        """A callable that returns a 64-bit integer, and releases the GIL while it runs."""
        return ctypes.CFUNCTYPE(ctypes.c_int64, *arguments)(self.address(name))


if hasattr(os, "register_at_fork"):
    # A child forked in the middle of another thread's compile would inherit the lock, held.
    def _release() -> None:
        llvm_lock.__exit__(None, None, None)

    os.register_at_fork(
        before=llvm_lock.__enter__, after_in_parent=_release, after_in_child=_release
    )
