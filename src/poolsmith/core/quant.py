"""Quantisation parameters, and how a pooled value becomes an integer again."""

import math
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from poolsmith.core import checks
from poolsmith.core.dtypes import Array, DType, finite_range
from poolsmith.core.errors import PoolingError

Ties: TypeAlias = Literal["even", "odd", "away", "inward", "up", "truncate"]
Inverse: TypeAlias = Literal["float32", "fixed"]


@dataclass(frozen=True)
class Quant:
    """`Quant(0.05, -3)` says that code q stands for `0.05 * (q + 3)`."""

    scale: float
    zero_point: int = 0

    def __post_init__(self) -> None:
        scale = checks.real("scale", self.scale)
        if not (scale > 0 and math.isfinite(scale)):
            raise PoolingError(f"scale={scale}: must be positive and finite")
        zero_point = checks.integer("zero_point", self.zero_point, -checks.LONGEST)
        object.__setattr__(self, "scale", scale)
        object.__setattr__(self, "zero_point", zero_point)


@dataclass(frozen=True)
class Rounding:
    """An integer result is `round(pool(x - input_zero) * ratio) + output_zero`, saturated.

    With a ratio of 1 a maximum or a mean is exact. Otherwise a mean is the float64 value of
    `total * ratio / divisor`. Ties go to the even or the odd integer, away from zero, toward it
    ("inward"), or up. With "truncate", every fraction is dropped.
    """

    ties: Ties = "even"
    input_zero: int = 0
    ratio: float = 1.0
    output_zero: int = 0
    reciprocal: bool = False
    """Whether a mean is `by_reciprocal`, where that can leave the exact quotient."""
    inverse: Inverse | None = None
    """A mean is the total times the float32 nearest to `1 / divisor`, as `by_inverse` has it."""
    then: "Rounding | None" = None
    """A second rounding, which takes the codes of this one as its input."""

    def __post_init__(self) -> None:
        if not (self.ratio > 0 and math.isfinite(self.ratio)):
            raise PoolingError(
                f"the input scale over the output scale is {self.ratio}: "
                "must be positive and finite"
            )

    @classmethod
    def between(cls, source: Quant | None, result: Quant | None, ties: Ties) -> "Rounding":
        if source is None or result is None:
            return cls(ties)
        return cls(ties, source.zero_point, source.scale / result.scale, result.zero_point)

    @property
    def is_plain(self) -> bool:
        """Whether it only rounds the exact result."""
        return self == Rounding(self.ties)

    @property
    def keeps_codes(self) -> bool:
        """Whether a value that needs no rounding keeps its code."""
        return self.ratio == 1 and self.input_zero == self.output_zero and self.then is None

    @property
    def is_nearest(self) -> bool:
        """Whether every result is within half a step of the real value."""
        return self.ties != "truncate" and self.inverse is None and self.then is None

    @property
    def overall(self) -> "Rounding":
        """The single rounding that comes nearest to this one and its `then`."""
        if (then := self.then) is None:
            return self
        offset = round((self.output_zero - then.input_zero) * then.ratio) + then.output_zero
        return Rounding(then.ties, self.input_zero, self.ratio * then.ratio, offset)


def tie_goes_up(ties: Ties, floor: Any) -> Any:
    """Whether `floor + 0.5` is rounded up, for an integer or an array of them."""
    if ties in ("even", "odd"):
        return floor % 2 == (ties == "even")
    return ties == "up" or (floor >= 0) == (ties == "away")


def by_inverse(inverse: Inverse, total: Array, divisor: Array) -> Array:
    """What is rounded in place of a quotient: a "float32" product, or else the exact one.

    "fixed" point drops the product's fraction before a rounding shift, and halving needs no shift.
    """
    product = total * (1 / divisor.astype(np.float32)).astype(float)
    if inverse == "float32":
        return np.asarray(product.astype(np.float32), float)
    return np.asarray(product - 0.25 * (divisor == 2))


RECIPROCAL_IS_EXACT = 2**29
"""For smaller totals `by_reciprocal` is the exact quotient, with ties away from zero."""


def by_reciprocal(total: int, count: int) -> int:
    """A quotient without a divider: by a 31-bit multiplier a little over `1 / count`."""
    length = (int(count) - 1).bit_length()
    multiplier, shift = ((2**30 + 1) << length) // int(count), 30 + length
    return (int(total) * multiplier + (1 << shift - 1)) >> shift


def check_quant(name: str, quant: object, dtype: DType) -> None:
    if not isinstance(quant, Quant):
        raise PoolingError(f"{name}={quant!r}: must be a poolsmith.Quant")
    if dtype.kind not in "iu" or dtype.itemsize > 2:
        raise PoolingError(f"{name} needs an 8- or 16-bit integer input, not {dtype}")
    low, high = finite_range(dtype)
    if not low <= quant.zero_point <= high:
        raise PoolingError(
            f"{name}: zero_point={quant.zero_point} is outside {dtype}'s range, {low} to {high}"
        )
