"""Arithmetic that LLVM would leave to a run-time library, written out so that none is needed."""

import math
from collections.abc import Sequence
from typing import Any

from poolsmith.core.quant import Inverse, Ties
from poolsmith.kernels.codegen.code import Code, State
from poolsmith.kernels.codegen.machine import Machine
from poolsmith.kernels.codegen.vector import (
    F16,
    F32,
    F64,
    I16,
    I32,
    I64,
    I128,
    U16,
    U32,
    U64,
    Kind,
    Operand,
    Value,
    clamp,
    constant,
    known,
    larger,
    select,
)

_F32_INFINITY = 0x7F80_0000
_U128 = Kind("u", 128)


def _converts_halves(machine: Machine) -> bool:
    return machine.is_arm or machine.has("f16c")


def from_float16(bits: Value, machine: Machine) -> Value:
    if _converts_halves(machine):
        return bits.bits_as(F16).cast(F32)
    wide = bits.cast(U32)
    magnitude = (wide & 0x7FFF) << 13
    finite = (magnitude.bits_as(F32) * 2.0**112).bits_as(U32)
    unsigned: Value = select(magnitude >= 0x7C00 << 13, magnitude | _F32_INFINITY, finite)
    return (unsigned | (wide & 0x8000) << 16).bits_as(F32)


def to_float16(value: Value, machine: Machine) -> Value:
    if _converts_halves(machine):
        return value.cast(F16).bits_as(U16)
    magnitude = abs(value).bits_as(U32)
    # Adding 0.5 lines a subnormal's digits up with the bottom of the word, rounding them.
    subnormal = (abs(value) + 0.5).bits_as(U32) - 0x3F00_0000
    normal = _drop_bits(magnitude - (112 << 23), 13)
    special = select(value.is_nan(), magnitude.like(0x7E00), 0x7C00)
    finite = select(magnitude < 113 << 23, subnormal, normal)
    unsigned: Value = select(magnitude < 143 << 23, finite, special)
    return (unsigned | (value.bits_as(U32) >> 16) & 0x8000).cast(U16)


def from_bfloat16(bits: Value) -> Value:
    return (bits.cast(U32) << 16).bits_as(F32)


def to_bfloat16(value: Value) -> Value:
    rounded: Value = select(value.is_nan(), 0x7FC0, _drop_bits(value.bits_as(U32), 16))
    return rounded.cast(U16)


def mirrored(bits: Value) -> Value:
    """A float's bits as a signed integer in the same order, and back again.

    NaNs lie at both ends; subtracting the count of the negative ones wraps them to the top.
    """
    return bits ^ (bits >> bits.kind.bits - 1) & (1 << bits.kind.bits - 1) - 1


def _drop_bits(word: Value, count: int) -> Value:
    """Shift right, rounding to nearest and ties to even."""
    return (word + ((1 << count - 1) - 1) + (word >> count & 1)) >> count


def _shifter(kind: Kind) -> float:
    """Adding this leaves a small float's nearest integer in the low bits of the sum."""
    return 1.5 * 2.0 ** (23 if kind == F32 else 52)


def round_to_integer(value: Value, ties: Ties, kind: Kind) -> Value:
    """The nearest integer to a float below 2**22 (float32) or 2**51 (float64)."""
    if ties == "truncate":
        return value.cast(kind)
    if ties == "away":
        # Exactly 0.5 would carry the float just below a tie over it.
        almost_half = 0.5 - 2.0 ** (-25 if value.kind == F32 else -54)
        return (value + value.like(almost_half).intrinsic("copysign", value)).cast(kind)
    shifter, word = value.like(_shifter(value.kind)), Kind("i", value.kind.bits)
    shifted = value + shifter
    if ties in ("odd", "inward"):
        even = shifted - shifter
        other = value + value - even
        moves = abs(value - even).equals(0.5)
        moves = moves if ties == "odd" else moves & (abs(other) < abs(even))
        shifted = select(moves, other + shifter, shifted)
    nearest = shifted.bits_as(word) - shifter.bits_as(word)
    if ties == "up":
        nearest += (value - (shifted - shifter)).equals(0.5).cast(word)
    return nearest.cast(kind)


def saturated(value: Value, ties: Ties, result: Kind, low: float, high: float) -> Value:
    """The nearest integer to any float but NaN, within these bounds, in a kind that holds them."""
    if result.bits == 64:
        # Floats from 2**52 up are whole numbers already, and `high` itself is not a float.
        large = clamp(value, float(low), math.nextafter(high, 0)).cast(result)
        small = round_to_integer(clamp(value, low, 2.0**51), ties, I64).cast(result)
        whole: Value = select(
            value >= float(high), high, select(abs(value) < 2.0**51, small, large)
        )
        return whole
    return round_to_integer(clamp(value, low, high), ties, I32 if result.bits < 32 else I64)


def add_product(a: Operand, b: Operand, c: Operand) -> Any:
    """`a + b * c`, fused where the processor can. Python's 0 and 1 cost nothing."""
    if known(b, 0) or known(c, 0):
        return a
    if known(a, 0):
        return b * c
    if not isinstance(c, Value) or (isinstance(b, Value) and b.lanes > c.lanes):
        b, c = c, b
    if known(b, 1) or not isinstance(c, Value):
        return a + b * c
    return c.intrinsic("fmuladd", b, a) if c.kind.family == "f" else a + b * c


SHORT_TOTALS = 2**13
"""`divide_short` takes totals smaller than this, and divisors from 1 up to it."""


def short_divisor(divisor: Value) -> State:
    """A 16-bit divisor, with what `divide_short` needs to know of it."""
    inverse = (divisor.cast(F32).like(2.0**14) / larger(divisor, 1).cast(F32) + 0.5).cast(I32)
    return divisor, inverse.cast(I16), divisor >> 1, ~divisor & 1


def divide_short(total: Value, prepared: State, ties: Ties) -> Value:
    """The nearest integer to a quotient, in 16-bit lanes throughout."""
    divisor, inverse, *_ = prepared
    if divisor.number is not None and divisor.number < 128 and divisor.number % 2:
        # Nothing ties. The lift makes every total positive, and changes no quotient's low byte.
        lift = -(-SHORT_TOTALS // (256 * divisor.number)) * 256
        raised = (total + (lift * divisor.number + divisor.number // 2)).cast(U16)
        return (raised // divisor.number).cast(I16) - lift
    if divisor.number is not None and divisor.number.bit_count() == 1:
        shift = divisor.number.bit_length() - 1
        down = {"even": ~(total >> shift) & 1, "away": total >> 15 & 1, "up": total.like(0)}[ties]
        return (total + divisor.number // 2 - down) >> shift
    # The estimate is the floor of a value within 1/4 of the quotient: the answer, or one less.
    estimate = ((total << 2).cast(I32) * inverse.spread(total.lanes).cast(I32) >> 16).cast(I16)
    return _corrected(estimate, total, prepared, ties)


def long_divisor(divisor: Value) -> State:
    """As `short_divisor`, for `divide_long`."""
    return divisor, 1 / larger(divisor, 1).cast(F32), divisor >> 1, ~divisor & 1


def divide_long(total: Value, prepared: State, ties: Ties) -> Value:
    """The nearest integer to a quotient under 2**17, in 32-bit lanes throughout."""
    real = total.cast(F32)
    estimate = round_to_integer(real.intrinsic("fmuladd", prepared[1], -0.25), "even", I32)
    return _corrected(estimate, total, prepared, ties)


def _corrected(estimate: Value, total: Value, prepared: State, ties: Ties) -> Value:
    """From the nearest integer to a quotient, or one less."""
    divisor, _, half, can_tie = prepared
    tie_goes_up = {"even": estimate, "away": ~(total >> total.kind.bits - 1), "up": total.like(1)}[
        ties
    ]
    too_low = total - estimate * divisor + (tie_goes_up & can_tie) > half
    return estimate + too_low.cast(total.kind)


def small_as_float(total: Value) -> Value:
    """For 64-bit lanes under 2**51, which few processors can convert."""
    shifter = constant(total.builder, F64, [_shifter(F64)] * total.lanes)
    return (total + shifter.bits_as(I64)).bits_as(F64) - shifter


def by_inverse(inverse: Inverse, total: Value, divisor: Value) -> Value:
    """`quant.by_inverse`, of float64 lanes."""
    single = divisor.cast(F32)
    product: Value = total * (single.like(1) / single).cast(F64)
    if inverse == "float32":
        return product.cast(F32).cast(F64)
    lowered: Value = product - select(divisor.equals(2), divisor.like(0.25), 0)
    return lowered


def divide_wide(code: Code, total: Value, divisor: Value, ties: Ties) -> Value:
    """The nearest integer to the quotient of two 128-bit scalars."""
    negative = (total ^ divisor) < 0
    top, bottom = abs(total).cast(_U128), abs(divisor).cast(_U128)

    def in_one_word() -> State:
        return ((top.cast(U64) // bottom.cast(U64)).cast(_U128),)

    short = ((top | bottom) >> 64).equals(0)
    (quotient,) = code.branch(short, in_one_word, lambda: (top // bottom,))
    twice_rest = (top - quotient * bottom << 1) * (ties != "truncate")
    outward = twice_rest.equals(bottom)
    if ties in ("even", "odd"):
        outward &= (quotient & 1).equals(int(ties == "even"))
    elif ties != "away":
        outward &= ~negative if ties == "up" else ~outward
    magnitude = (quotient + ((twice_rest > bottom) | outward).cast(_U128)).cast(I128)
    result: Value = select(negative, -magnitude, magnitude)
    return result


def power(x: Value, exponent: float) -> Value:
    """`x ** exponent`, with C's answers for zeros, infinities and negative bases."""
    if exponent == 0.5:
        return x.intrinsic("sqrt")
    if is_small_integer(exponent):
        product = _integer_power(x, abs(int(exponent)))
        return product if exponent >= 0 else x.like(1) / product
    magnitude, precise = abs(x), x.kind == F64
    result = _exp2(_log2(magnitude.cast(F64), precise) * exponent, precise).cast(x.kind)
    at_zero, at_infinity = (0, math.inf) if exponent > 0 else (math.inf, 0)
    if not exponent.is_integer():
        result = select(x < 0, math.nan, result)
    result = select(magnitude.equals(math.inf), at_infinity, select(x.equals(0), at_zero, result))
    if exponent % 2 == 1:
        result = result.intrinsic("copysign", x)
    settled: Value = select(x.is_nan(), x, result)
    return settled


def is_small_integer(exponent: float) -> bool:
    return float(exponent).is_integer() and abs(exponent) <= 16


def _integer_power(x: Value, exponent: int) -> Value:
    if exponent < 2:
        return x if exponent else x.like(1)
    half = _integer_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _log2(x: Value, precise: bool) -> Value:
    subnormal = x < 2.0**-1022
    bits = select(subnormal, x * 2.0**54, x).bits_as(U64)
    # Split x into m * 2**e with m between sqrt(1/2) and sqrt(2), where the series is short.
    root_half, one = 0x3FE6_A09E_667F_3BCD, 0x3FF0 << 48
    biased = (bits + (one - root_half)) >> 52
    mantissa = (bits - (biased << 52) + one).bits_as(F64)
    exponent = (biased | 0x4330 << 48).bits_as(F64) - (2.0**52 + 1023)
    s = (mantissa - 1) / (mantissa + 1)
    series = [2 / math.log(2) / (2 * n + 1) for n in range(11 if precise else 6)]
    result: Value = select(subnormal, exponent - 54, exponent) + s * _polynomial(s * s, series)
    return result


def _exp2(y: Value, precise: bool) -> Value:
    y = clamp(y, -1100.0, 1100.0)
    whole = (y + _shifter(F64)) - _shifter(F64)
    series = [math.log(2) ** n / math.factorial(n) for n in range(14 if precise else 9)]
    # Two factors, so that each is a normal number even when the result is not.
    biased = (round_to_integer(y, "even", I64) + 2046).cast(U64)
    first, second = ((part << 52).bits_as(F64) for part in (biased >> 1, biased - (biased >> 1)))
    return _polynomial(y - whole, series) * first * second
