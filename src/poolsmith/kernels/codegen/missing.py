"""Leaving missing cells out, as generated code: `core.reductions.Skipping` for a `Reducer`.

The cells that are present are counted in a tally. A selection with indices gives a missing cell a
late key instead. One without compares ranks, the worst of which is "missing".
"""

from collections.abc import Sequence

from poolsmith.core.reductions import SMALLER, Missing
from poolsmith.kernels.codegen.arithmetic import Arithmetic
from poolsmith.kernels.codegen.code import State
from poolsmith.kernels.codegen.numerics import mirrored
from poolsmith.kernels.codegen.vector import BOOL, F64, I64, Kind, Value, constant, select

_BITS_OF_2_TO_52 = 0x4330 << 48


def lift(arithmetic: Arithmetic, cell: Value, fields: State, blanks: Sequence[float]) -> State:
    """The partial result, from the `fields` that the cell would give if it were present."""
    absent, tally = is_absent(_missing(arithmetic), cell), arithmetic.tally
    if arithmetic.ranks:
        fields = (_rank(arithmetic, cell, blanks[0]),)
    fields = tuple(select(absent, *pair) for pair in zip(blanks, fields, strict=True))
    if len(arithmetic.kinds) == len(fields):
        return fields
    kind = arithmetic.kinds[-1]
    if tally is None:
        if_present, if_absent = 0, _late_key(kind)
    elif tally.missing_shift:
        if_present, if_absent = 1, 1 << tally.missing_shift
    else:
        return *fields, (~absent).cast(kind)
    return *fields, select(absent, if_absent, constant(cell.builder, kind, [if_present]))


def unranked(arithmetic: Arithmetic, rank: Value, worst: float, result: Kind) -> Value:
    """The cell that has this rank."""
    blank = _missing(arithmetic).blank
    if result.family == "f":
        cell = mirrored(rank).bits_as(result)
    elif arithmetic.reduction.merges[0] == SMALLER:
        cell = select(rank >= blank, rank + 1, rank)
    else:
        cell = select(rank <= blank, rank - 1, rank)
    chosen: Value = select(rank.equals(worst), blank, cell)
    return chosen


def divisors_left(arithmetic: Arithmetic, partial: State, divisors: State) -> State:
    """The tables' divisor, less the missing cells."""
    tally, kind = arithmetic.tally, arithmetic.quotient
    if tally is None or kind is None or not tally.divides:
        return divisors
    count = partial[-1] >> tally.missing_shift
    if count.kind.bits >= 64 and kind.family == "f":
        # Few processors convert 64-bit lanes, but a count fits the mantissa of 2**52.
        count = (count.cast(I64) | _BITS_OF_2_TO_52).bits_as(F64) - 2.0**52
    count = count.cast(kind)
    if tally.missing_shift:
        return ((divisors[0] if divisors else 1) - count,)
    return (count,)


def or_blank(arithmetic: Arithmetic, partial: State, value: Value) -> Value:
    """The value, but for windows with too few cells."""
    missing = _missing(arithmetic)
    if (tally := arithmetic.tally) is None:
        too_few = partial[1] >= _late_key(partial[1].kind)
    else:
        too_few = (
            partial[-1] & (1 << tally.missing_shift) - 1 if tally.missing_shift else partial[-1]
        ) < missing.fewest
    chosen: Value = select(
        missing.fewest > 0 and too_few, missing.blank, avoiding(arithmetic.avoided, value)
    )
    return chosen


def avoiding(avoided: tuple[float, float, float] | None, value: Value) -> Value:
    if avoided is None:
        return value
    low, high, instead = avoided
    hit = value.equals(low) if low == high else (value >= low) & (value <= high)
    chosen: Value = select(hit, instead, value)
    return chosen


def _missing(arithmetic: Arithmetic) -> Missing:
    assert arithmetic.reduction.missing is not None
    return arithmetic.reduction.missing


def is_absent(missing: Missing, cell: Value) -> Value:
    if missing.value is None:
        return cell.is_nan() if missing.nan else constant(cell.builder, BOOL, [0] * cell.lanes)
    return cell.equals(missing.value) | cell.is_nan() if missing.nan else cell.equals(missing.value)


def _late_key(kind: Kind) -> int:
    """After the key of any cell that is present, and before that of padding."""
    return 1 << kind.bits - 3


def _rank(arithmetic: Arithmetic, cell: Value, worst: float) -> Value:
    """An integer in the cells' order that is never the `worst`, and is the best for a NaN."""
    missing, rank = _missing(arithmetic), cell
    if cell.kind.family == "f":  # both ends of the order are NaNs
        rank = mirrored(cell.bits_as(arithmetic.total))
        rank = rank if missing.nan else select(cell.is_nan(), ~int(worst), rank)
    # The integers beyond the missing value each move one step, into the place that it leaves.
    elif arithmetic.reduction.merges[0] == SMALLER:
        rank = select(cell > missing.blank, cell - 1, cell)
    else:
        rank = select(cell < missing.blank, cell + 1, cell)
    return rank
