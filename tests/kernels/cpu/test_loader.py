"""Code that calls what is not there is refused, before it can jump to address 0."""

import pytest
from llvmlite import binding

import poolsmith as ps
from poolsmith.kernels.codegen.machine import Machine
from poolsmith.kernels.cpu.runtime import native
from poolsmith.kernels.cpu.runtime.host import host
from poolsmith.kernels.cpu.runtime.loader import Loaded, object_code
from poolsmith.kernels.cpu.runtime.objects import require_resolved, undefined_symbols

WINDOWS = "x86_64-pc-windows-msvc-elf"  # llvmlite adds the format there, as its JIT links no COFF
CONVERSION = "define double @f(i128 %x) { %y = sitofp i128 %x to double  ret double %y }"
CALL = "declare i64 @{0}(i64) define i64 @f() {{ %y = call i64 @{0}(i64 -7)  ret i64 %y }}"


def emitted(text, triple):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    module = binding.parse_assembly(text)
    module.triple = triple
    return binding.Target.from_triple(triple).create_target_machine().emit_object(module)


@pytest.mark.parametrize(
    "triple", ["x86_64-linux-gnu", "aarch64-linux-gnu", "arm64-apple-macos", "x86_64-apple-macos"]
)
def test_a_library_call_that_llvm_adds_is_found(triple):
    assert undefined_symbols(emitted("define void @f() { ret void }", triple)) == []
    with pytest.raises(ps.PoolingError, match="calls __floattidf, which nothing provides"):
        require_resolved(emitted(CONVERSION, triple))


@pytest.mark.parametrize("triple", ["x86_64-pc-windows-msvc", "aarch64-w64-windows-gnu"])
@pytest.mark.parametrize("name", ["short", "eight_ch", "longer_than_eight"])
def test_a_call_from_a_windows_object_is_found(triple, name):
    assert undefined_symbols(emitted(CALL.format(name), triple)) == [name]


def test_loading_takes_only_what_this_process_has():
    def load(name):
        return Loaded(emitted(CALL.format(name), host().triple), host())

    present = load("llabs")
    assert present.function("f")() == 7
    with pytest.raises(ps.PoolingError, match="calls no_such_function"):
        load("no_such_function")


@pytest.mark.parametrize(
    "triple", ["aarch64-linux-gnu", "arm64-apple-macos", "x86_64-linux-gnu", WINDOWS]
)
def test_the_shared_code_needs_only_what_it_is_given(triple):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = Machine(triple, "", "", 128)
    needed = undefined_symbols(object_code(native._module(machine), machine))
    assert sorted(needed) == sorted(native._IMPORTS)
