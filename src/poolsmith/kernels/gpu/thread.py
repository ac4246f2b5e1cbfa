"""The code of one GPU thread: its number, global memory, atomics and shuffles."""

from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from poolsmith.core.dtypes import DType
from poolsmith.kernels.codegen.code import Code
from poolsmith.kernels.codegen.machine import Machine
from poolsmith.kernels.codegen.vector import (
    I32,
    I64,
    U32,
    U64,
    Int,
    Kind,
    Value,
    call,
    llvm_type,
)
from poolsmith.kernels.gpu.machines import AMD, NVIDIA

BLOCK_THREADS = 128
WARP_THREADS = 32

_GLOBAL_POINTER = ir.PointerType(addrspace=1)
_CONVENTIONS = {NVIDIA: "ptx_kernel", AMD: "amdgpu_kernel"}
_BLOCK_AND_THREAD = {
    NVIDIA: ("llvm.nvvm.read.ptx.sreg.ctaid.x", "llvm.nvvm.read.ptx.sreg.tid.x"),
    AMD: ("llvm.amdgcn.workgroup.id.x", "llvm.amdgcn.workitem.id.x"),
}
_BLOCK_SIZE_ATTRIBUTES = {
    NVIDIA: f'"nvvm.maxntid"="{BLOCK_THREADS}"',
    AMD: f'"amdgpu-flat-work-group-size"="{BLOCK_THREADS},{BLOCK_THREADS}"',
}


class GlobalArray(NamedTuple):
    """An array in global memory, `start` bytes into one of the kernel's arguments."""

    argument: int
    dtype: DType
    alignment: int
    start: int = 0


class Address(NamedTuple):
    """A thread's own pointer, and bytes from it that are known as the code is built."""

    pointer: ir.Value
    displacement: int = 0

    def plus(self, displacement: int) -> "Address":
        return Address(self.pointer, self.displacement + displacement)


class _AnyAttributes(ir.values.FunctionAttributes):  # type: ignore[misc]
    """llvmlite lists only the attributes that every target has."""

    _known = frozenset({"nounwind", *_BLOCK_SIZE_ATTRIBUTES.values()})


class Thread(Code):
    """A kernel being built. Its arguments are pointers to global memory."""

    def __init__(
        self, module: ir.Module, machine: Machine, name: str, arguments: int, wide: bool
    ) -> None:
        signature = ir.FunctionType(ir.VoidType(), [_GLOBAL_POINTER] * arguments)
        self.machine = machine
        self.function = ir.Function(module, signature, name)
        self.function.calling_convention = _CONVENTIONS[machine.triple]
        attributes = ("nounwind", _BLOCK_SIZE_ATTRIBUTES[machine.triple])
        self.function.attributes = _AnyAttributes(attributes)
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.position_kind = I64 if wide else I32
        """Of every coordinate and offset."""

    def number(self) -> Value:
        """This thread's place in the whole grid."""
        block, thread = (
            Value(self.builder, call(self.builder, name, llvm_type(U32), []), U32)
            for name in _BLOCK_AND_THREAD[self.machine.triple]
        )
        return block.cast(self.position_kind) * BLOCK_THREADS + thread.cast(self.position_kind)

    def address(self, buffer: GlobalArray, element: Int) -> Address:
        argument = self.function.args[buffer.argument]
        if isinstance(element, int):
            return Address(argument, buffer.start + element * buffer.dtype.itemsize)
        offset = element.cast(I64) * buffer.dtype.itemsize
        return Address(self._moved(argument, offset.node), buffer.start)

    def read(self, address: Address, kind: Kind, lanes: int = 1) -> Value:
        """One access, aligned to its size, of memory that this kernel does not write."""
        held = llvm_type(kind, lanes)
        node = self.builder.load(self._pointer(address), typ=held, align=kind.size * lanes)
        node.set_metadata("invariant.load", self.builder.module.add_metadata([]))
        return Value(self.builder, node, kind, lanes)

    def write(self, address: Address, value: Value) -> None:
        """One access, aligned to its size."""
        self.builder.store(value.node, self._pointer(address), align=value.kind.size * value.lanes)

    def raise_to(self, address: Address, value: Value) -> None:
        """An atomic unsigned maximum, whose result does not depend on the threads' order."""
        node = self.builder.atomic_rmw("umax", self._pointer(address), value.node, "monotonic")
        if self.machine.triple == AMD:  # or it becomes a loop of compare-and-swap
            node.set_metadata("amdgpu.no.fine.grained.memory", self.builder.module.add_metadata([]))

    def exchange(self, value: Value, distance: int) -> Value:
        """`value` as the lane `distance` away holds it, by xor. The whole warp must take part."""
        bits = value.bits_as(Kind("u", value.kind.bits))
        if bits.kind == U64:
            low, high = (self.exchange(half.cast(U32), distance) for half in (bits, bits >> 32))
            return (low.cast(U64) | high.cast(U64) << 32).bits_as(value.kind)
        if bits.kind != U32:
            return self.exchange(bits.cast(U32), distance).cast(bits.kind).bits_as(value.kind)
        word = llvm_type(U32)
        if self.machine.triple == NVIDIA:
            name, nodes = "llvm.nvvm.shfl.sync.bfly.i32", [word(-1), bits.node, word(distance)]
            nodes.append(word(WARP_THREADS - 1))
        else:  # the pattern's fields are a mask to xor the lane with, and one to and it with
            name, nodes = "llvm.amdgcn.ds.swizzle", [bits.node, word(distance << 10 | 0x1F)]
        return Value(self.builder, call(self.builder, name, word, nodes), U32).bits_as(value.kind)

    def _pointer(self, address: Address) -> ir.Value:
        return self._moved(address.pointer, llvm_type(I64)(address.displacement))

    def _moved(self, pointer: ir.Value, offset: ir.Value) -> ir.Value:
        return self.builder.gep(pointer, [offset], source_etype=ir.IntType(8))


def digits(number: Int, lengths: Sequence[int]) -> list[Int]:
    """The place, slowest axis first, of a number that is not negative.

    The slowest axis takes whatever is left, and an axis of length 1 is known to be at 0.
    """
    places: list[Int] = [0] * len(lengths)
    varying = [axis for axis, length in enumerate(lengths) if length > 1]
    for axis in reversed(varying[1:]):
        rest = quotient(number, lengths[axis])
        places[axis], number = number - rest * lengths[axis], rest
    if varying:
        places[varying[0]] = number
    return places


def quotient(number: Int, divisor: int) -> Int:
    """For a number that is not negative, which spares the fix for rounding down."""
    if isinstance(number, int):
        return number // divisor
    return (number.cast(Kind("u", number.kind.bits)) // divisor).cast(number.kind)


def dot(positions: Sequence[Int], steps: Sequence[int]) -> Int:
    return sum((p * step for p, step in zip(positions, steps, strict=True) if step), 0)
