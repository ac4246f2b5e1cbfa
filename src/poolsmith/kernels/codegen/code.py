"""Control flow and memory for one function. Addresses are plain 64-bit integers."""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from llvmlite import ir

from poolsmith.kernels.codegen.machine import Machine
from poolsmith.kernels.codegen.vector import (
    BOOL,
    I32,
    I64,
    Int,
    Kind,
    Operand,
    Predicate,
    Value,
    call,
    constant,
    llvm_type,
    shuffle,
    smaller,
)

State: TypeAlias = tuple[Value, ...]

_POINTER = ir.PointerType()


class Code:
    """A function being built. Its arguments are 64-bit integers, and it returns one or nothing."""

    def __init__(
        self, module: ir.Module, machine: Machine, name: str, arguments: int, returns: bool = False
    ) -> None:
        word = llvm_type(I64)
        signature = ir.FunctionType(word if returns else ir.VoidType(), [word] * arguments)
        self.machine = machine
        self.function = ir.Function(module, signature, name)
        self.function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.arguments = [Value(self.builder, node, I64) for node in self.function.args]

    def routine(self, arguments: int) -> "Code":
        """Another function of the same module, for `call`. It returns an integer."""
        module = self.function.module
        other = Code(module, self.machine, module.get_unique_name("routine"), arguments, True)
        other.function.linkage = "internal"
        return other

    def finish(self, result: "Int | None" = None) -> None:
        if result is None:
            self.builder.ret_void()
        else:
            self.builder.ret(self.value(result).node)

    def value(self, operand: Operand, kind: Kind = I64, lanes: int = 1) -> Value:
        if isinstance(operand, Value):
            return operand.cast(kind).spread(lanes)
        return constant(self.builder, kind, [operand] * lanes)

    def vector(self, numbers: Sequence[float], kind: Kind) -> Value:
        return constant(self.builder, kind, numbers)

    def loop(self, start: Int, stop: Int, step: Int = 1, unroll: int = 1) -> Iterator[Int]:
        """`for i in code.loop(...)`; written out if it is known to run at most `unroll` times."""
        if (steps := _known_steps(start, stop, step, unroll)) is not None:
            yield from steps
            return
        counted = _Loop(self, start, stop, step, ())
        yield counted.index
        counted.close(())

    def fold(
        self,
        start: Int,
        stop: Int,
        state: State,
        body: Callable[[Int, State], State],
        step: Int = 1,
        unroll: int = 1,
    ) -> State:
        """A loop that carries `state` from one turn to the next."""
        if (steps := _known_steps(start, stop, step, unroll)) is not None:
            for index in steps:
                state = body(index, state)
            return state
        counted = _Loop(self, start, stop, step, state)
        return counted.close(body(counted.index, counted.state))

    def loop_in_runs(
        self,
        start: Int,
        stop: Int,
        step: int,
        end_of_run: Callable[[Value], Int],
        state: list[Value],
    ) -> Iterator[Int]:
        """A loop that runs at least once. At each run's first index, it asks where that ends.

        `state` is carried from turn to turn: the body reads the list, and replaces its items.
        """
        before, head, after = self.builder.block, self._block(), self._block()
        self.builder.branch(head)
        self.builder.position_at_end(head)
        carried = self._phis([((self.value(start), *state), before)])
        run = _Loop(self, carried[0], smaller(end_of_run(carried[0]), stop), step, carried)
        state[:] = run.state[1:]
        yield run.index
        reached = run.close((run.index + step, *state))
        for phi, value in zip(carried, reached, strict=True):
            phi.node.add_incoming(value.node, self.builder.block)
        self.builder.cbranch((reached[0] < stop).node, head, after)
        self.builder.position_at_end(after)

    def cover(self, start: Int, length: Int, lanes: int, unroll: int = 1) -> Iterator[Int]:
        """Starts of vectors that cover a run of at least `lanes`. The last may overlap."""
        whole = lanes == 1 or (isinstance(length, int) and length % lanes == 0)
        last = length - lanes
        for offset in self.loop(0, length, lanes, unroll):
            yield start + (offset if whole else smaller(offset, last))

    def repeat(self, state: State, body: Callable[[State], tuple[Predicate, State]]) -> State:
        """Run `body`, and again for as long as the condition that it returns holds."""
        before, head, after = self.builder.block, self._block(), self._block()
        self.builder.branch(head)
        self.builder.position_at_end(head)
        carried = self._phis([(state, before)])
        again, state = body(carried)
        for phi, value in zip(carried, state, strict=True):
            phi.node.add_incoming(value.node, self.builder.block)
        self.builder.cbranch(self.value(again, BOOL).node, head, after)
        self.builder.position_at_end(after)
        return state

    def branch(
        self,
        condition: Predicate,
        then: Callable[[], Any],
        otherwise: Callable[[], Any] = tuple,
        likely: bool | None = None,
    ) -> State:
        """Run one of two functions, which each return a state; any other result is dropped."""
        if not isinstance(condition, Value):
            return _state((then if condition else otherwise)())
        blocks, after = (self._block(), self._block()), self._block()
        jump = self.builder.cbranch(condition.node, *blocks)
        if likely is not None:
            jump.set_weights([50, 1] if likely else [1, 50])
        arrivals = []
        for block, arm in zip(blocks, (then, otherwise), strict=True):
            self.builder.position_at_end(block)
            arrivals.append((_state(arm()), self.builder.block))
            self.builder.branch(after)
        self.builder.position_at_end(after)
        return self._phis(arrivals)

    def load(self, address: Int, kind: Kind = I64, lanes: int = 1) -> Value:
        held = llvm_type(kind, lanes)
        if self._masks(kind, lanes):
            return self.load_masked(address, kind, self._own_lanes(lanes))
        exact = ir.VectorType(held.element, lanes) if lanes > 1 else held
        node = self.builder.load(self.pointer(address), typ=exact, align=self._alignment(kind))
        if exact != held:
            node = shuffle(self.builder, node, node, range(lanes), held.count)
        return Value(self.builder, node, kind, lanes)

    def store(self, address: Int, value: Int) -> None:
        stored = value if isinstance(value, Value) else self.value(value)
        node, lanes = stored.node, stored.lanes
        if self._masks(stored.kind, lanes):
            self.store_masked(address, stored, self._own_lanes(lanes))
            return
        if lanes > 1 and lanes != node.type.count:
            node = shuffle(self.builder, node, node, range(lanes), lanes)
        self.builder.store(node, self.pointer(address), align=self._alignment(stored.kind))

    def load_masked(self, address: Int, kind: Kind, mask: Value) -> Value:
        """The other lanes hold zeros."""
        zeros = self.value(0, kind, mask.lanes)
        nodes = [self.pointer(address), llvm_type(I32)(1), mask.node, zeros.node]
        node = call(self.builder, f"llvm.masked.load.{zeros.suffix}.p0", zeros.node.type, nodes)
        return Value(self.builder, node, kind, mask.lanes)

    def store_masked(self, address: Int, value: Value, mask: Value) -> None:
        nodes = value.node, self.pointer(address), llvm_type(I32)(1), mask.node
        self.intrinsic(f"llvm.masked.store.{value.suffix}.p0", *nodes)

    def _masks(self, kind: Kind, lanes: int) -> bool:
        """Whether one masked access can stand for the pieces of a vector with an odd length."""
        machine, odd = self.machine, lanes & lanes - 1 > 0
        return odd and machine.has("avx512bw") and 128 < lanes * kind.bits < machine.vector_bits

    def _own_lanes(self, lanes: int) -> Value:
        held = llvm_type(BOOL, lanes)
        return Value(self.builder, held([n < lanes for n in range(held.count)]), BOOL, lanes)

    def prefetch(self, address: Int, level: int = 1) -> None:
        """Ask for a cache line. It is only a hint, so any address is safe."""
        read_keep_data = [llvm_type(I32)(flag) for flag in (0, 4 - level, 1)]
        self.intrinsic("llvm.prefetch.p0", self.pointer(address), *read_keep_data)

    def hidden(self, constant: Value) -> Value:
        """The same, which LLVM cannot fold into its uses since another block makes it."""
        with self.builder.goto_entry_block():
            node = self.builder.select(self.value(1, BOOL).node, constant.node, constant.node)
        return Value(self.builder, node, constant.kind, constant.lanes)

    def stack(self, words: int) -> Value:
        """The address of room on the stack."""
        with self.builder.goto_entry_block():
            room = self.builder.ptrtoint(self.builder.alloca(llvm_type(I64), words), llvm_type(I64))
        return Value(self.builder, room, I64)

    def table(self, numbers: Sequence[int]) -> Value:
        """The address of constant 64-bit words. As bytes, a long list prints quickly."""
        module, data = self.function.module, bytearray(struct.pack(f"<{len(numbers)}q", *numbers))
        held = ir.ArrayType(ir.IntType(8), len(data))
        table = ir.GlobalVariable(module, held, module.get_unique_name("table"))
        table.initializer, table.global_constant = ir.Constant(held, data), True
        table.linkage, table.align = "internal", 8
        return Value(self.builder, self.builder.ptrtoint(table, llvm_type(I64)), I64)

    def atomic(self, operation: str, address: Int, operand: Int) -> Value:
        """Atomically "add", "or" or "xchg" a word; the result is what it held before."""
        pointer, node = self._typed_pointer(address), self.value(operand).node
        return Value(
            self.builder, self.builder.atomic_rmw(operation, pointer, node, "seq_cst"), I64
        )

    def load_atomic(self, address: Int) -> Value:
        node = self.builder.load_atomic(self.pointer(address), "acquire", 8, typ=llvm_type(I64))
        return Value(self.builder, node, I64)

    def swap_if(self, address: Int, expected: int, new: int) -> Value:
        """Atomically replace a word that holds `expected`; the result says whether it did."""
        old, fresh = self.value(expected).node, self.value(new).node
        pair = self.builder.cmpxchg(self._typed_pointer(address), old, fresh, "seq_cst")
        return Value(self.builder, self.builder.extract_value(pair, 1), BOOL)

    def address_of(self, other: "Code") -> Value:
        return Value(self.builder, self.builder.ptrtoint(other.function, llvm_type(I64)), I64)

    def call(self, address: Int, *arguments: Int) -> Value:
        """Call a C function on pointers or integers. If it returns nothing, ignore the result."""
        nodes = [self.value(argument).node for argument in arguments]
        signature = ir.FunctionType(llvm_type(I64), [node.type for node in nodes])
        function = self.builder.inttoptr(self.value(address).node, signature.as_pointer())
        return Value(self.builder, self.builder.call(function, nodes), I64)

    def intrinsic(self, name: str, *nodes: ir.Value) -> None:
        call(self.builder, name, ir.VoidType(), nodes)

    def pointer(self, address: Int) -> ir.Value:
        """Given whole addresses, LLVM may keep a counter on the stack for each one of a loop."""
        base, offset = (word := self.value(address)).parts or (word, 0)
        pointer = self.builder.inttoptr(base.node, _POINTER)
        if not offset:
            return pointer
        return self.builder.gep(pointer, [llvm_type(I64)(offset)], source_etype=ir.IntType(8))

    def _typed_pointer(self, address: Int) -> ir.Value:
        return self.builder.inttoptr(self.value(address).node, llvm_type(I64).as_pointer())

    def _alignment(self, kind: Kind) -> int:
        return min(kind.size, 8) if self.machine.aligned else 1

    def _block(self) -> ir.Block:
        return self.function.append_basic_block()

    def _phis(self, arrivals: Sequence[tuple[State, ir.Block]]) -> State:
        merged = []
        for values in zip(*(state for state, _ in arrivals), strict=True):
            phi = self.builder.phi(values[0].node.type)
            for value, (_, block) in zip(values, arrivals, strict=True):
                phi.add_incoming(value.node, block)
            merged.append(Value(self.builder, phi, values[0].kind, values[0].lanes))
        return tuple(merged)


def _state(result: object) -> State:
    return result if isinstance(result, tuple) else ()


def _known_steps(start: Int, stop: Int, step: Int, most: int) -> range | None:
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
        steps = range(start, stop, step)
        return steps if len(steps) <= most else None
    return None


class _Loop:
    """A counted loop, tested at the bottom, with a guard unless it is known to run."""

    def __init__(self, code: Code, start: Int, stop: Int, step: Int, state: State) -> None:
        self._code, self._stop, self._step = code, stop, step
        self._head, self._after = code._block(), code._block()
        builder, enters = code.builder, start < stop
        self._skipped = [(state, builder.block)] if isinstance(enters, Value) else []
        arrival = ((code.value(start), *state), builder.block)
        if isinstance(enters, Value):
            builder.cbranch(enters.node, self._head, self._after)
        else:
            builder.branch(self._head)
        builder.position_at_end(self._head)
        self._phis = code._phis([arrival])
        self.index, self.state = self._phis[0], self._phis[1:]

    def close(self, state: State) -> State:
        builder, following = self._code.builder, self.index + self._step
        again, last = following < self._stop, builder.block
        for phi, value in zip(self._phis, (following, *state), strict=True):
            phi.node.add_incoming(value.node, last)
        builder.cbranch(again.node, self._head, self._after)
        builder.position_at_end(self._after)
        return self._code._phis([*self._skipped, (state, last)])
