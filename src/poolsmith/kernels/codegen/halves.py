"""Sums of 64-bit integers in 64-bit lanes: the sum that wraps, and that of the upper halves.

Together they give the 128-bit total. It is seldom needed, since most totals are small.
"""

from dataclasses import dataclass

from poolsmith.core.reductions import SUM, Maths, Numbers, Reduction
from poolsmith.kernels.codegen.numerics import round_to_integer, small_as_float
from poolsmith.kernels.codegen.vector import I64, U64, Value, select

MOST_TAPS = 2**17


@dataclass(frozen=True)
class Halves(Reduction):
    name = "sum"
    merges = (SUM, SUM)
    linear = True

    signed: bool
    of: Reduction

    @property
    def divides(self) -> bool:  # type: ignore[override]
        return self.of.divides

    def lift(self, cells: Numbers, maths: Maths) -> tuple[Numbers, ...]:
        return cells, (cells if self.signed else cells.cast(U64)) >> 32


def saturated(wrapped: Value, upper: Value, signed: bool) -> Value:
    """The total, or the nearest that 64 bits hold."""
    high, _ = _words(wrapped, upper)
    if not signed:
        return select(high >> 32 > 0, -1, wrapped)  # type: ignore[no-any-return]
    bounded: Value = select(high >= 2**31, 2**63 - 1, select(high < -(2**31), -(2**63), wrapped))
    return bounded


def is_large(upper: Value) -> Value:
    """If not, the total is the sum that wraps, and is under 2**51."""
    return (upper + MOST_TAPS).cast(U64) >= 2 * MOST_TAPS


def long_division(wrapped: Value, upper: Value, divisor: Value) -> tuple[Value, Value]:
    """A multiple of 2**32 in the quotient, and what is left of the total, as a float.

    That is under 2**51 and has the total's sign, so its own quotient rounds as the whole does.
    """
    high, low = map(small_as_float, _words(wrapped, upper))
    digit = round_to_integer(high / divisor, "even", I64)
    digit = select(high < 0, digit + 2, digit - 1)
    return digit << 32, (high - small_as_float(digit) * divisor) * 2.0**32 + low


def _words(wrapped: Value, upper: Value) -> tuple[Value, Value]:
    """The total's bits from 32 on, and those below."""
    return upper + (wrapped - (upper << 32) >> 32), wrapped & 2**32 - 1
