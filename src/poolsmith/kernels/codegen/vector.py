"""Typed scalars and vectors with Python's operators.

Plain Python integers mix freely with values and fold as code is built. A kernel written against
`Int` is therefore generic when its sizes are values, and specialised when they are numbers.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir


class Kind(NamedTuple):
    """An element type: "f" for floats, "i" for signed and "u" for unsigned integers."""

    family: str
    bits: int

    @property
    def size(self) -> int:
        return self.bits // 8


F16, F32, F64 = (Kind("f", bits) for bits in (16, 32, 64))
I16, I32, I64, I128 = (Kind("i", bits) for bits in (16, 32, 64, 128))
BOOL, U8, U16, U32, U64 = (Kind("u", bits) for bits in (1, 8, 16, 32, 64))

Int: TypeAlias = "int | Value"
Operand: TypeAlias = "float | Value"
Predicate: TypeAlias = "bool | Value"


def _held(lanes: int) -> int:
    """LLVM moves a vector between blocks lane by lane unless its length is a power of two."""
    return 1 << (lanes - 1).bit_length()


@cache
def llvm_type(kind: Kind, lanes: int = 1) -> ir.Type:
    floats = {16: ir.HalfType, 32: ir.FloatType, 64: ir.DoubleType}
    element = floats[kind.bits]() if kind.family == "f" else ir.IntType(kind.bits)
    return element if lanes == 1 else ir.VectorType(element, _held(lanes))


def _literal(kind: Kind, number: float) -> float:
    if kind.family != "f":
        half = 1 << (kind.bits - 1)
        return (int(number) + half) % (2 * half) - half
    if kind.bits == 32 and abs(number) >= 2.0**128 - 2.0**103:
        return number * float("inf")
    return float(struct.unpack("f", struct.pack("f", number))[0] if kind.bits == 32 else number)


@lru_cache(4096)
def _scalar(kind: Kind, number: float, _sign: float) -> ir.Constant:
    """llvmlite is slow to make and print a constant, so vectors share their elements."""
    return ir.Constant(llvm_type(kind), _literal(kind, number))


def constant(builder: ir.IRBuilder, kind: Kind, numbers: Sequence[float]) -> "Value":
    made = {n: _scalar(kind, n, math.copysign(1, n)) for n in set(numbers)}
    elements, lanes = [made[number] for number in numbers], len(numbers)
    if lanes == 1:
        return Value(builder, elements[0], kind)
    elements += elements[-1:] * (_held(lanes) - lanes)
    return Value(builder, ir.Constant(llvm_type(kind, lanes), elements), kind, lanes)


class Value:
    """`lanes` elements of one kind; a single lane is a scalar, and spreads when it meets more."""

    __slots__ = ("builder", "kind", "lanes", "node", "parts")

    def __init__(self, builder: ir.IRBuilder, node: ir.Value, kind: Kind, lanes: int = 1) -> None:
        self.builder, self.node, self.kind, self.lanes = builder, node, kind, lanes
        self.parts: tuple[Value, int] | None = None
        """For a word that is known to be some other value plus a number: those two."""

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth while code is built: use branch or select")

    def __add__(self, other: Operand) -> "Value":
        return self if self._is(other, 0) else self._summed(other, 1, "fadd", "add")

    def __sub__(self, other: Operand) -> "Value":
        return self if self._is(other, 0) else self._summed(other, -1, "fsub", "sub")

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __mul__(self, other: Operand) -> "Value":
        if isinstance(other, Value) and self.number is not None and other.number is not None:
            return self.like(self.number * other.number)
        if known(other, 1):
            return self
        if self.parts and isinstance(other, int):
            return self.parts[0]._binary(other, "", "mul")._plus(self.parts[1] * other)
        return self._binary(other, "fmul", "mul")

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> "Value":
        return self if known(other, 1) else self._binary(other, "fdiv", "")

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def __floordiv__(self, other: Int) -> "Value":
        """Rounds down, as Python does. The divisor is positive."""
        if isinstance(other, int) and other & (other - 1) == 0:
            return self >> (other.bit_length() - 1)
        if self.kind.bits == 128:
            # LLVM calls a library for 128 bits, but writes any wider division out itself.
            wider = self.kind._replace(bits=129)
            return (self.cast(wider) // self.like(other).cast(wider)).cast(self.kind)
        if self.kind.family == "u":
            return self._binary(other, "", "udiv")
        sign = self >> (self.kind.bits - 1)
        return (self ^ sign)._binary(other, "", "udiv") ^ sign

    def __rfloordiv__(self, other: int) -> "Value":
        return self.like(other) // self

    def __and__(self, other: Operand) -> "Value":
        return self._binary(other, "", "and_")

    def __or__(self, other: Operand) -> "Value":
        return self._binary(other, "", "or_")

    def __xor__(self, other: Operand) -> "Value":
        return self._binary(other, "", "xor")

    def __lshift__(self, other: Int) -> "Value":
        return self if self._is(other, 0) else self._binary(other, "", "shl")

    def __rshift__(self, other: Int) -> "Value":
        shift = "ashr" if self.kind.family == "i" else "lshr"
        return self if self._is(other, 0) else self._binary(other, "", shift)

    def __invert__(self) -> "Value":
        return self ^ -1

    def __neg__(self) -> "Value":
        return self._same(self.builder.fneg(self.node)) if self.kind.family == "f" else 0 - self

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs") if self.kind.family == "f" else select(self < 0, -self, self)

    def __lt__(self, other: Operand) -> "Value":
        return self.compare("<", other)

    def __le__(self, other: Operand) -> "Value":
        return self.compare("<=", other)

    def __gt__(self, other: Operand) -> "Value":
        return self.compare(">", other)

    def __ge__(self, other: Operand) -> "Value":
        return self.compare(">=", other)

    def equals(self, other: Operand) -> "Value":
        return self.compare("==", other)

    def is_nan(self) -> "Value":
        node = self.builder.fcmp_unordered("uno", self.node, self.node)
        return Value(self.builder, node, BOOL, self.lanes)

    def with_lanes(self, lanes: int) -> "Value":
        """The same register, with more or fewer of its spare lanes counted."""
        assert _held(lanes) == _held(self.lanes)
        return Value(self.builder, self.node, self.kind, lanes)

    def any(self) -> "Value":
        """Whether any lane of an integer vector is not zero. Its length is a power of two."""
        name = f"llvm.vector.reduce.or.{self.suffix}"
        node = call(self.builder, name, llvm_type(self.kind), [self.node])
        return ~Value(self.builder, node, self.kind).equals(0)

    def true_lanes(self) -> "Value":
        """How many lanes of a comparison hold. Its length is a power of two."""
        kind = Kind("u", self.lanes)
        mask = Value(self.builder, self.builder.bitcast(self.node, llvm_type(kind)), kind)
        return mask.cast(I64).intrinsic("ctpop")

    def compare(self, relation: str, other: Operand) -> "Value":
        a, b = self._paired(other)
        method = {"f": "fcmp_ordered", "i": "icmp_signed", "u": "icmp_unsigned"}[a.kind.family]
        return Value(a.builder, getattr(a.builder, method)(relation, a.node, b.node), BOOL, a.lanes)

    def like(self, other: Operand) -> "Value":
        """`other` as a value with at least these lanes; a number takes this kind."""
        if isinstance(other, Value):
            return other.spread(self.lanes)
        return constant(self.builder, self.kind, [other] * self.lanes)

    def spread(self, lanes: int) -> "Value":
        if self.lanes > 1 or lanes == 1:
            return self
        blank = ir.Constant(llvm_type(self.kind, lanes), ir.Undefined)
        first = self.builder.insert_element(blank, self.node, llvm_type(I32)(0))
        return Value(self.builder, first, self.kind, lanes).pick([0] * lanes)

    def pick(self, lanes: Sequence[int], second: "Value | None" = None) -> "Value":
        """The given lanes of this vector followed by `second`."""
        if list(lanes) == list(range(self.lanes)):
            return self
        if self.lanes == 1:
            return join([second if lane and second is not None else self for lane in lanes])
        if len(lanes) == 1:
            source = second if second is not None and lanes[0] >= self.lanes else self
            node = self.builder.extract_element(source.node, llvm_type(I32)(lanes[0] % self.lanes))
            return Value(self.builder, node, self.kind)
        other = ir.Constant(self.node.type, ir.Undefined) if second is None else second.node
        gap = _held(self.lanes) - self.lanes
        places = [lane + gap * (lane >= self.lanes) for lane in lanes]
        node = shuffle(self.builder, self.node, other, places, _held(len(lanes)))
        return Value(self.builder, node, self.kind, len(lanes))

    def cast(self, kind: Kind) -> "Value":
        """The same number in another kind; floats truncate, and integers wrap."""
        source, wider = self.kind, kind.bits > self.kind.bits
        if kind == source:
            return self
        if source.family == "f" and kind.family == "f":
            method = "fpext" if wider else "fptrunc"
        elif source.family == "f":
            if kind.bits > 64:
                raise TypeError("a float becomes a 128-bit integer only through a library")
            return self._converted("fptosi" if kind.family == "i" else "fptoui", kind)
        elif kind.family == "f" and source.bits > 64:
            return self._wide_as_float().cast(kind)
        elif kind.family == "f":
            return self._converted("sitofp" if source.family == "i" else "uitofp", kind)
        else:
            method = ("sext" if source.family == "i" else "zext") if wider else "trunc"
        return self._converted("bitcast" if kind.bits == source.bits else method, kind)

    def bits_as(self, kind: Kind) -> "Value":
        return self._converted("bitcast", kind)

    def intrinsic(self, name: str, *others: Operand) -> "Value":
        """An LLVM intrinsic whose operands and result all have this type."""
        nodes = [self.node, *(self.like(other).node for other in others)]
        return self._same(call(self.builder, f"llvm.{name}.{self.suffix}", self.node.type, nodes))

    @contextmanager
    def hoisting(self) -> Iterator[None]:
        """Code goes to the block that makes this value. LLVM takes no choice out of a loop."""
        with self.builder.goto_block(getattr(self.node, "parent", self.builder.block)):
            yield

    @property
    def number(self) -> int | None:
        """What an integer scalar holds, if that is known while code is built."""
        plain = isinstance(self.node, ir.Constant) and isinstance(self.node.constant, int)
        return self.node.constant if plain else None

    @property
    def odd_number(self) -> int | None:
        """What a scalar of any kind holds, if that is known to be odd while code is built."""
        held = self.node.constant if isinstance(self.node, ir.Constant) else None
        return int(held) if isinstance(held, int | float) and held % 2 == 1 else None

    @property
    def suffix(self) -> str:
        """This type, as the names of intrinsics spell it."""
        letter = "f" if self.kind.family == "f" else "i"
        return f"{f'v{_held(self.lanes)}' if self.lanes > 1 else ''}{letter}{self.kind.bits}"

    def _wide_as_float(self) -> "Value":
        """The nearest float64 to a 128-bit integer, for which LLVM would call a library."""
        # Two halves of 53 bits are exact, so their sum rounds once. Of a longer number's lowest
        # bits, rounding needs to know only whether any is set.
        fits = (self >> 106).equals(0) | (self >> 106).equals(-1)
        sticky = (~(self & (1 << 22) - 1).equals(0)).cast(self.kind)
        short = select(fits, self, self >> 22 | sticky)
        high, low = (half.cast(I64).cast(F64) for half in (short >> 53, short & (1 << 53) - 1))
        total = high * 2.0**53 + low
        nearest: Value = select(fits, total, total * 2.0**22)
        return nearest

    def _summed(self, other: Operand, sign: int, *methods: str) -> "Value":
        """Numbers are kept apart, so that the addresses of a loop are seen to share a few bases."""
        if self.kind != I64 or self.lanes > 1 or self.number is not None:
            return self._binary(other, *methods)
        base, number = self.parts or (self, 0)
        if isinstance(other, int):
            return base._plus(number + sign * other)
        if not isinstance(other, Value) or other.lanes > 1:
            return self._binary(other, *methods)
        second, more = other.parts or (other, 0)
        return base._binary(second, *methods)._plus(number + sign * more)

    def _plus(self, number: int) -> "Value":
        if not number:
            return self
        total = self._binary(number, "", "add")
        total.parts = (self, number) if abs(number) < 2**31 else None
        return total

    def _is(self, other: Operand, neutral: int) -> bool:
        return self.kind.family != "f" and known(other, neutral)

    def _same(self, node: ir.Value) -> "Value":
        return Value(self.builder, node, self.kind, self.lanes)

    def _paired(self, other: Operand) -> tuple["Value", "Value"]:
        second = self.like(other)
        return self.spread(second.lanes), second

    def _binary(self, other: Operand, for_floats: str, for_integers: str) -> "Value":
        a, b = self._paired(other)
        method = for_floats if a.kind.family == "f" else for_integers
        return a._same(getattr(a.builder, method)(a.node, b.node))

    def _converted(self, method: str, kind: Kind) -> "Value":
        node = getattr(self.builder, method)(self.node, llvm_type(kind, self.lanes))
        return Value(self.builder, node, kind, self.lanes)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, nodes: Sequence[ir.Value]) -> ir.Value:
    function = builder.module.globals.get(name)
    if function is None:
        signature = ir.FunctionType(result, [node.type for node in nodes])
        function = ir.Function(builder.module, signature, name)
    return builder.call(function, nodes)


def shuffle(
    builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: Sequence[int], length: int
) -> ir.Value:
    """The given lanes of two vectors; the last is repeated up to `length`."""
    return builder.shuffle_vector(
        first, second, _mask((*lanes, *[lanes[-1]] * (length - len(lanes))))
    )


@lru_cache(256)
def _mask(lanes: tuple[int, ...]) -> ir.Constant:
    return ir.Constant(
        ir.VectorType(llvm_type(I32), len(lanes)), [_scalar(I32, n, 1) for n in lanes]
    )


def known(value: Operand, number: Operand) -> bool:
    """Whether `value` is `number` already while code is built."""
    return not isinstance(value, Value) and value == number


def join(parts: Sequence[Value]) -> Value:
    """Vectors of one length, end to end."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if first.lanes == 1:
        node = ir.Constant(llvm_type(first.kind, len(parts)), ir.Undefined)
        for lane, part in enumerate(parts):
            node = first.builder.insert_element(node, part.node, llvm_type(I32)(lane))
        return Value(first.builder, node, first.kind, len(parts))
    padded = [*parts, first][: len(parts) + len(parts) % 2]
    pairs = [a.pick(range(2 * a.lanes), b) for a, b in zip(padded[::2], padded[1::2], strict=True)]
    return join(pairs).pick(range(first.lanes * len(parts)))


def select(condition: Predicate, yes: Operand, no: Operand) -> Any:
    """A value, or a plain number if the condition is known."""
    if not isinstance(condition, Value):
        return yes if condition else no
    if isinstance(yes, Value):
        a, b = yes.spread(condition.lanes)._paired(no)
    elif isinstance(no, Value):
        b, a = no.spread(condition.lanes)._paired(yes)
    else:
        a, b = (constant(condition.builder, I64, [n] * condition.lanes) for n in (yes, no))
    return a._same(a.builder.select(condition.node, a.node, b.node))


def larger(a: Operand, b: Operand) -> Any:
    """`b` if it is greater, else `a`: so a NaN in `a` stays. One instruction on x86."""
    return select(b > a, b, a)


def smaller(a: Operand, b: Operand) -> Any:
    return select(b < a, b, a)


def clamp(value: Operand, low: Operand, high: Operand) -> Any:
    return smaller(larger(value, low), high)


def every(*conditions: Predicate) -> Predicate:
    result: Predicate = True
    for condition in conditions:
        if isinstance(condition, Value):
            result = condition if result is True else condition & result
        elif not condition:
            return False
    return result
