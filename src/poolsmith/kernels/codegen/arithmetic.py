"""The choice of types and formulas for a pool's reduction, on any device."""

import math
from typing import NamedTuple

import numpy as np

from poolsmith.core.dtypes import DType, finite_range, is_float, working_float
from poolsmith.core.pool import Pool
from poolsmith.core.quant import Inverse, Rounding, Ties
from poolsmith.core.reductions import JOINT, LARGER, SMALLER, SUM, Mean, Missing, Norm, Reduction
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.halves import MOST_TAPS, Halves
from poolsmith.kernels.codegen.numerics import SHORT_TOTALS, is_small_integer
from poolsmith.kernels.codegen.vector import F32, F64, I16, I32, I64, I128, Kind

_NAN_CODES = {"float16": 2**10 - 1, "bfloat16": 2**7 - 1}


class Tally(NamedTuple):
    """The count of a window's cells that are present."""

    kind: Kind
    divides: bool = False
    """Whether it decides the divisor."""
    missing_shift: int = 0
    """If padding counts in the divisor too: the bit from which missing cells are counted."""


class Arithmetic(NamedTuple):
    """What is computed for each window, and in which types."""

    reduction: Reduction
    total: Kind
    """The accumulator."""
    quotient: Kind | None = None
    """The type in which a total becomes a result; None stores it as it is."""
    key: Kind | None = None
    """For an argmax: the type of the key that orders a window's taps."""
    index_kind: Kind | None = None
    counts_taps: bool = False
    """Whether an index counts a window's taps, not the array's cells."""
    nan_safe: bool = True
    """If not, a maximum is right only without NaN, and the kernel reports when it meets one."""
    nans: int = 0
    """For half floats that are compared as integers: how many codes of each sign are NaN.
    Negative for a minimum."""
    rescales: bool = False
    ties: Ties = "even"
    reciprocal: bool = False
    inverse: Inverse | None = None
    then: Rounding | None = None
    bounds: tuple[float, float] | None = None
    tally: Tally | None = None
    """Where cells are left out, and those present must be counted."""
    avoided: tuple[float, float, float] | None = None
    """Results from the first to the second would be stored as missing, and become the third."""
    unfinished: bool = False
    """Whether the partial result is stored as it is."""
    is_small: bool = False
    """Whether a float as wide as the total holds it, with two bits to spare."""

    @property
    def kinds(self) -> tuple[Kind, ...]:
        """The fields of a partial result."""
        second = self.tally.kind if self.tally else self.key
        own = (self.total,) * len(self.reduction.plain.merges)
        return (*own, second) if second else own

    @property
    def ranks(self) -> bool:
        """Whether cells are compared as integers that put the missing ones last."""
        return self.reduction.selects and self.reduction.missing is not None and self.key is None

    @property
    def selects_nan(self) -> bool:
        """Whether a float NaN must beat every other cell."""
        reduction = self.reduction
        return reduction.idempotent and self.total.family == "f" and not reduction.skips_nan

    @property
    def costly_lift(self) -> bool:
        """Whether lifting a cell costs so much that each should be lifted only once."""
        return isinstance(norm := self.reduction.plain, Norm) and not is_small_integer(norm.p)


class WindowBounds(NamedTuple):
    """What a device's plan knows of the windows."""

    cells: int
    """No window holds more."""
    taps: int | None
    """A window's taps if they are built into the code, or None if they are read at run time."""
    key_bits: int = 0
    """What it takes to order the taps of one window."""


def require_offered(reduction: Reduction) -> None:
    """Refuse a reduction whose algebra the generated code cannot follow."""
    plain = reduction.plain
    extreme = plain.selects and plain.merges in ((LARGER,), (SMALLER,))
    known = plain.merges and set(plain.merges) <= {LARGER, SMALLER, SUM, JOINT}
    if not (extreme or (known and not plain.selects and not plain.skips_nan)):
        raise reduction.refused_by("the compiled kernels")


def arithmetic_for(pool: Pool, windows: WindowBounds, *, totals: bool = False) -> Arithmetic:
    """`totals` leaves each window's partial result unfinished."""
    require_offered(pool.reduction)
    if pool.reduction.selects:
        chosen = _selecting(pool, windows)
    elif pool.reduction.linear and not is_float(pool.dtype):
        chosen = _exact_sum(pool, windows)
    else:
        wide = max(working_float(pool.dtype).itemsize, working_float(pool.result_type).itemsize)
        total = F64 if wide == 8 or len(pool.reduction.plain.merges) > 1 else F32
        # A float32 is rounded to an integer only where it is known to be small.
        quotient = total if is_float(pool.result_type) else F64
        chosen = Arithmetic(pool.reduction, total, quotient, rescales=_rescales(pool))
    if pool.reduction.merges != pool.reduction.plain.merges:
        chosen = _tallied(pool, windows, chosen, totals)
    if totals:
        return chosen._replace(quotient=None, ties=pool.rounding.ties, unfinished=True)
    if pool.reduction.missing and pool.reduction.is_average:
        chosen = chosen._replace(avoided=avoided(pool.reduction.missing, pool.result_type))
    ties, bounds = pool.rounding.ties, _bounds(pool, chosen)
    if (ties, bounds) == (chosen.ties, chosen.bounds):  # the usual case, and `_replace` is slow
        return chosen
    return chosen._replace(ties=ties, bounds=bounds)


def avoided(missing: Missing, result: DType) -> tuple[float, float, float] | None:
    """As `Arithmetic` has it. A half float is computed wider, so a whole interval rounds to it."""
    if missing.value is None:
        return None
    blank, beside = missing.blank, missing.beside(result)
    if not (is_float(result) and result.itemsize == 2):
        return blank, blank, beside
    with np.errstate(all="ignore"):
        next_ones = np.nextafter(np.full(2, blank, result), np.array([-np.inf, np.inf], result))
    below, above = (float(n) if math.isfinite(n) else blank for n in next_ones)
    return (blank + below) / 2, (blank + above) / 2, beside


def _rescales(pool: Pool) -> bool:
    rounding = pool.rounding
    return (rounding.input_zero, rounding.ratio, rounding.output_zero) != (0, 1, 0)


def _selecting(pool: Pool, windows: WindowBounds) -> Arithmetic:
    reduction, numbering, kind = pool.reduction, pool.numbering, Element(pool.dtype).kind
    plain = not reduction.skips_nan and numbering is None and pool.limits is None
    if reduction.missing and numbering is None:
        return Arithmetic(reduction, Kind("i", kind.bits) if kind.family == "f" else kind)
    if plain and (nans := _NAN_CODES.get(pool.dtype.type.__name__)):
        return Arithmetic(reduction, I16, nans=nans if reduction.merges == (LARGER,) else -nans)
    rescales = not pool.rounding.keeps_codes
    chosen = Arithmetic(reduction, kind, F64 if rescales else None, rescales=rescales)
    if numbering is None:
        return chosen
    counts_taps = numbering.scope == "window"
    narrow = numbering.dtype.itemsize <= 4 or (
        math.prod(numbering.whole or pool.shape) < 2**31 and not counts_taps
    )
    return chosen._replace(
        total=kind if kind.bits >= 32 else I32,
        key=I32 if windows.key_bits + bool(reduction.missing) <= 30 else I64,
        index_kind=I32 if narrow else I64,
        counts_taps=counts_taps,
    )


def _exact_sum(pool: Pool, windows: WindowBounds) -> Arithmetic:
    rounding, (low, high) = pool.rounding, finite_range(pool.dtype)
    reach = windows.cells * max(high - rounding.input_zero, rounding.input_zero - low)
    # Narrow types only for fixed windows, or the type would change with the input's size.
    fixed = windows.taps is not None
    widths = (I16, I32, I64, I128) if fixed else (I32, I64, I128)
    total = next(kind for kind in widths if reach < 2 ** (kind.bits - 1))
    short = windows.taps is not None and max(reach, windows.taps * 128) < SHORT_TOTALS
    plain = pool.result_type == pool.dtype and not pool.reduction.missing
    plain &= rounding.ties in ("even", "away", "up")
    if rounding.reciprocal:
        return Arithmetic(pool.reduction, total, I128, rescales=_rescales(pool), reciprocal=True)
    if rounding.inverse or rounding.then:
        chosen = Arithmetic(pool.reduction, total, F64, rescales=_rescales(pool))
        return chosen._replace(inverse=rounding.inverse, then=rounding.then)
    quotient: Kind | None
    if rounding.ratio != 1:
        quotient = F64
    elif is_float(pool.result_type):
        quotient = F32 if fixed and reach < 2**24 and pool.result_type.itemsize < 8 else F64
    elif not (pool.reduction.divides or _rescales(pool)):
        quotient = None
    elif short and plain and pool.divisor is None and pool.dtype.itemsize == 1:
        quotient = I16
    # A float's quotient is exact while the total leaves it two spare bits.
    elif fixed and reach < 2**22:
        quotient = F32
    elif fixed and plain and total == I32 and pool.divisor is None and _is_between(pool):
        quotient = I32
    else:
        quotient = F64 if reach < 2**51 else I128
    is_small = reach < {I32: 2**22, I64: 2**51}.get(total, 0)
    return Arithmetic(pool.reduction, total, quotient, rescales=_rescales(pool), is_small=is_small)


def in_halves(pool: Pool, chosen: Arithmetic) -> Arithmetic:
    """The same sum or mean of 64-bit integers in vectors, if nothing else is asked of it."""
    plain = pool.result_type == pool.dtype and pool.divisor is None and pool.limits is None
    wide = chosen.total == I128 and pool.dtype.itemsize == 8
    if not (wide and plain and pool.rounding.is_plain) or chosen.tally or chosen.unfinished:
        return chosen
    if math.prod(w.longest for w in pool.windows) > MOST_TAPS or not _is_between(pool):
        return chosen
    halves = Halves(pool.dtype.kind == "i", pool.reduction)
    return Arithmetic(halves, I64, chosen.quotient and F64, ties=chosen.ties)


def _tallied(pool: Pool, windows: WindowBounds, chosen: Arithmetic, totals: bool) -> Arithmetic:
    divides = pool.reduction.divides and pool.divisor is None and not totals
    padded = divides and any(w.counted[0] < 0 or w.counted[1] > w.size for w in pool.windows)
    bits = windows.cells.bit_length() * (1 + padded) + 2
    # As wide as the total, so that one comparison masks both.
    kind = next(k for k in (I16, I32, I64, I128) if k.bits >= max(bits, min(chosen.total.bits, 64)))
    if padded and chosen.quotient == F32 and windows.cells >= 2**24:
        chosen = chosen._replace(quotient=F64)  # the missing cells must be subtracted exactly
    return chosen._replace(tally=Tally(kind, divides, kind.bits // 2 if padded else 0))


def _bounds(pool: Pool, chosen: Arithmetic) -> tuple[float, float] | None:
    """What results are clamped to, unless they cannot leave it."""
    if is_float(pool.result_type) or (pool.reduction.selects and chosen.quotient is None):
        return None if pool.limits is None else pool.bounds
    if chosen.quotient is None:  # an integer total, which is stored as it is
        (low, high), half = pool.bounds, 2 ** (chosen.total.bits - 1)
        return max(low, -half), min(high, half - 1)
    reduction, stays = pool.reduction, pool.limits is None and not (chosen.rescales or chosen.then)
    plain = isinstance(reduction, Mean) and pool.divisor is None and chosen.quotient != I128
    return None if plain and stays and _is_between(pool) else pool.bounds


def _is_between(pool: Pool) -> bool:
    """A mean whose divisor counts every cell lies between its cells."""
    return all(w.counted[0] <= 0 and w.counted[1] >= w.size for w in pool.windows)
