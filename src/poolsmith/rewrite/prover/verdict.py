"""Comparing two traces: first their cells and weights, then what was done to them."""

import math
from fractions import Fraction

import numpy as np

from poolsmith.core.dtypes import Shape, finite_range, is_float
from poolsmith.core.pool import Pool
from poolsmith.rewrite.grade import Counterexample, Grade
from poolsmith.rewrite.prover.products import UndecidedError
from poolsmith.rewrite.prover.rows import Weight
from poolsmith.rewrite.prover.trace import SUM, History, Rounded, Trace
from poolsmith.rewrite.prover.unions import Union, first_difference


def graded(pool: Pool, wanted: Trace, found: Trace) -> Grade:
    """`wanted` is the pool's own trace."""
    if found.spec != wanted.spec:
        shape, dtype = found.spec
        reason = f"it gives {dtype} of shape {shape}, not {pool.dtype} of {wanted.spec.shape}"
        return Grade("wrong", reason=reason)
    found = found.settled()
    if grade := _wrong_cells(pool, wanted, found) or _wrong_constants(pool, wanted, found):
        return grade
    (history,) = wanted.histories
    errors = [_error(history, other) for other in found.histories if found.cells.products]
    if any(errors):
        return Grade("integer_steps", max(errors))
    return Grade("float_rounding" if is_float(pool.dtype) and SUM in history else "same_bytes")


def _wrong_cells(pool: Pool, wanted: Trace, found: Trace) -> Grade | None:
    summing = pool.reduction.sums
    output = first_difference(wanted.cells, found.cells, summing=summing)
    if output is None:
        return None
    right, given = (t.cells.row(output, summing=summing).weights() for t in (wanted, found))
    differing = sorted(c for c in right.keys() | given.keys() if right.get(c) != given.get(c))
    if not differing:
        raise UndecidedError("its windows overlap in a way that cannot be told axis by axis")
    cell = differing[0]
    if summing:
        fault = (
            f"weighs input {_place(cell, pool)} by {given.get(cell, 0)}, not {right.get(cell, 0)}"
        )
    else:
        fault = f"{'reads' if cell in given else 'misses'} input {_place(cell, pool)}"
    return Grade("wrong", 0, f"output {output} {fault}", _witness(pool, output, right, given))


def _witness(
    pool: Pool, output: Shape, right: dict[int, Weight], given: dict[int, Weight]
) -> Counterexample:
    """High values on the cells that one side weighs more, and low ones elsewhere."""
    gaps = {c: given.get(c, 0) - right.get(c, 0) for c in right.keys() | given.keys()}
    sign = 1 if sum(gaps.values()) >= 0 else -1
    cells = tuple(_place(cell, pool) for cell in sorted(gaps) if sign * gaps[cell] > 0)
    low, high = (0, 1) if is_float(pool.dtype) else finite_range(pool.dtype)
    low = pool.rounding.input_zero if pool.reduction.sums else low
    return Counterexample(output, pool.inputs[0], low, cells, high)


def _wrong_constants(pool: Pool, wanted: Trace, found: Trace) -> Grade | None:
    summing, nothing = pool.reduction.sums, Union(wanted.spec.shape)
    for constant in sorted(wanted.constants.keys() | found.constants.keys()):
        sides = (trace.constants.get(constant, nothing) for trace in (wanted, found))
        if (output := first_difference(*sides, summing=summing)) is not None:
            background = (
                pool.rounding.input_zero if summing else pool.reduction.identity(pool.dtype)
            )
            verb = "should be" if constant in wanted.constants else "takes in"
            reason = f"output {output} {verb} the constant {constant.value}"
            return Grade("wrong", 0, reason, Counterexample(output, pool.inputs[0], background))
    return None


def _error(wanted: History, found: History) -> int:
    """How many integer steps apart the same weighted cells can end up."""
    if found == wanted:
        return 0
    stages = [act.detail for act in found if isinstance(act.detail, Rounded)]
    names, ending = [act.name for act in found], wanted[2:]
    averages = ["sum", "round"] * len(stages)
    if len(wanted) > 1 and isinstance(source := wanted[1].detail, Rounded) and stages:
        *early, last = stages
        zero, ratio = source.how.input_zero, source.how.ratio
        # An early stage that keeps the scale and stays between its inputs cannot saturate.
        gentle = all(s.how.keeps_codes and s.how.input_zero == zero and s.gain <= 1 for s in early)
        scales = (last.how.input_zero, last.how.ratio, last.how.output_zero)
        alike = scales == (zero, ratio, source.how.output_zero)
        if (
            (source.how.is_nearest or (not early and last.how == source.how))
            and gentle
            and alike
            and names[: len(averages)] == averages
            and found[len(averages) :] == ending
        ):
            if not early and last.how == source.how:
                return 0
            return math.floor(sum(s.slack for s in early) * last.gain * Fraction(ratio)) + 1
    raise UndecidedError(f"it does {_told(found)} where the source does {_told(wanted)}")


def _told(history: History) -> str:
    acts = (a.name if a.detail is None else f"{a.name} {a.detail}" for a in history)
    return ", ".join(acts) or "nothing"


def _place(cell: int, pool: Pool) -> Shape:
    return tuple(map(int, np.unravel_index(cell, pool.shape)))
