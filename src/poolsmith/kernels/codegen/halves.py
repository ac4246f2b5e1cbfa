"""Sums of 64-bit integers in 64-bit lanes: the sum that wraps, and that of the upper halves.

Together they give the 128-bit total. It is seldom needed, since most totals are small.
"""

from dataclasses import dataclass

from poolsmith.core.reductions import SUM, Maths, Numbers, Reduction
from poolsmith.kernels.codegen.vector import I128, U64, Value

MOST_CELLS = 2**18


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


def is_large(upper: Value) -> Value:
    """If not, the total is the sum that wraps, and is under 2**51."""
    return (upper + MOST_CELLS).cast(U64) >= 2 * MOST_CELLS


def total(wrapped: Value, upper: Value) -> Value:
    return (upper.cast(I128) << 32) + (wrapped - (upper << 32)).cast(I128)
