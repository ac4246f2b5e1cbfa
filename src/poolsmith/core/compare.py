"""Whether two pools are equal: decided on their window tables, in closed form."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from poolsmith.core.dtypes import Shape, finite_range, is_float
from poolsmith.core.pool import Pool, resized
from poolsmith.core.quant import Rounding, tie_goes_up
from poolsmith.core.reductions import Max, Norm
from poolsmith.core.windows import Proportional, Windows

Names: TypeAlias = tuple[str, str]

_TIES = {
    "even": "to even",
    "odd": "to odd",
    "away": "away from zero",
    "inward": "toward zero",
    "up": "up",
}
_INVERSES = {
    "float32": "times the divisor's reciprocal in float32",
    "fixed": "times the divisor's reciprocal in fixed point (a mean of two rounds down)",
}
_LOWEST_FLOAT32 = float(np.finfo("float32").min)


class Mismatch(NamedTuple):
    """A counterexample: an output cell, in the first pool's layout, and why it differs."""

    cell: Shape
    reason: str

    def __str__(self) -> str:
        return f"output cell {self.cell} {self.reason}"


class Difference(NamedTuple):
    """A way in which pools with equal windows and divisors may still disagree."""

    text: str
    integer: bool = False
    rounding: bool = False
    """Whether it lies in how an integer result is rounded."""


def mismatch(a: Pool, b: Pool, names: Names) -> Mismatch | None:
    """The first output that differs in its cells, its divisor or its formula.

    The pools have equal pooled lengths, in any two layouts.
    """
    suspects = [tuple(map(_first_with_cells, pool.windows)) for pool in (a, b)]
    for axis, (ours, theirs) in enumerate(zip(a.windows, b.windows, strict=True)):
        firsts = [first_differing(a, b, axis), *(run.start for run in ours.empty())]
        # Where another axis has only empty windows, nothing but the count can differ.
        firsts.append(min(ours.count, theirs.count))
        if a.empty_at_end is not None or b.empty_at_end is not None:
            at_end = [*ours.starting_at_end(), *theirs.starting_at_end()]
            firsts += [o for at in at_end for o in (at, at + 1)]
        if a.rounding.input_zero != b.rounding.input_zero:  # the last may count padding
            firsts += ours.occupied()[-1:]
        last = max(ours.count, theirs.count) - 1
        suspects += [
            resized(suspects[0], [axis], [o]) for o in firsts if o is not None and o <= last
        ]
    for at in sorted(suspects) if any(w.count for w in (*a.windows, *b.windows)) else ():
        if reason := _in_kind(a, b, names) or _at_cell(a, b, at, names) or _in_formula(a, b, names):
            return Mismatch(resized((0,) * len(a.shape), a.axes, at), reason)
    return None


def cell_mismatch(a: Pool, b: Pool, names: Names) -> Mismatch | None:
    """The first output that differs in its cells, whatever is computed from them."""
    a, b = (Pool(p.shape, p.dtype, p.axes, p.windows, Max(), empty=0) for p in (a, b))
    return mismatch(a, b, names)


def first_differing(a: Pool, b: Pool, axis: int) -> int | None:
    """The first output of a pooled axis with other cells, or a divisor out of proportion.

    Proportion is all that one axis can show, since another may hold the inverse factor.
    """
    ours, theirs = a.windows[axis], b.windows[axis]
    if ours == theirs and (a.divisor is None) == (b.divisor is None):
        return None
    anchor = _first_with_cells(ours)

    def share(pool: Pool, o: int) -> int:
        tabled = pool.divisor is None and pool.reduction.divides
        return pool.windows[axis].divisor(o) if tabled else 1

    def differs(o: int) -> bool:
        if (cells := ours.cells(o)) != theirs.cells(o):
            return True
        return bool(cells) and share(a, o) * share(b, anchor) != share(b, o) * share(a, anchor)

    found = [] if ours.count == theirs.count else [min(ours.count, theirs.count)]
    for run in _runs(ours, theirs):
        if found and run[0] >= min(found):
            break
        if differs(run[0]):
            found.append(run[0])
        elif differs(run[-1]):
            found.append(run[bisect_left(run, True, key=differs)])
    return min(found, default=None)


def _runs(a: Windows, b: Windows) -> Iterator[range]:
    """Runs of outputs along which two tables that start equal, once parted, stay parted.

    Between the outputs where a window's end crosses an edge, first cells, last cells and divisors
    are linear (for dilated windows, in each phase), or the floor of something linear.
    """
    count = min(a.count, b.count)
    cuts = {0, count}
    for windows in (a, b):
        for edge in (0, windows.size, *windows.counted):
            crossing = windows.readers(range(edge, edge))
            cuts |= {min(crossing.start, count), min(crossing.stop, count)}
    for start, stop in pairwise(sorted(cuts)):
        period = math.lcm(a.taps(start).step, b.taps(start).step)
        if isinstance(a, Proportional) and isinstance(b, Proportional):
            period = stop - start
        elif all(len(w.cells(start)) == w.divisor(start) == len(w.taps(start)) for w in (a, b)):
            period = 1
        for phase in range(start, min(start + period, stop)):
            yield range(phase, stop, period)


def _first_with_cells(windows: Windows) -> int:
    return next(iter(windows.occupied()), 0)


def divisor_at(pool: Pool, at: Shape) -> Fraction:
    """What the total of the window at these pooled coordinates is divided by."""
    tabled = math.prod(w.divisor(o) for w, o in zip(pool.windows, at, strict=True))
    gain = pool.reduction.gain if isinstance(pool.reduction, Norm) else 1
    return (pool.divisor or tabled) / Fraction(gain)


def cells_text(cells: range) -> str:
    if len(cells) < 2:
        return str(cells[0]) if cells else "none"
    return f"{cells[0]}..{cells[-1]}" + (f" step {cells.step}" if cells.step > 1 else "")


def _at_cell(a: Pool, b: Pool, at: Shape, names: Names) -> str | None:
    def each(ours: object, theirs: object) -> str:
        return f"{ours} in {names[0]}, {theirs} in {names[1]}"

    axes = list(zip(a.windows, b.windows, at, strict=True))
    if any(o >= min(ours.count, theirs.count) for ours, theirs, o in axes):
        sizes = ("x".join(str(w.count) for w in pool.windows) for pool in (a, b))
        equal = all(ours.count == theirs.count for ours, theirs, _ in axes)
        return None if equal else f"exists in only one: the output is {each(*sizes)}"
    if not any(all(w.cells(o) for w, o in zip(p.windows, at, strict=True)) for p in (a, b)):
        x, y = _of_empty(a, at), _of_empty(b, at)
        same = x == y or (math.isnan(x) and math.isnan(y))
        return None if same else f"holds no input cell, and is {each(f'{x:g}', f'{y:g}')}"
    for axis, (ours, theirs, o) in zip(a.axes, axes, strict=True):
        if ours.cells(o) != theirs.cells(o):
            read = each(cells_text(ours.cells(o)), cells_text(theirs.cells(o)))
            return f"reads other cells of axis {axis}: {read}"
    if a.reduction.divides and divisor_at(a, at) != divisor_at(b, at):
        return f"is divided by {each(divisor_at(a, at), divisor_at(b, at))}"
    zeros = a.rounding.input_zero, b.rounding.input_zero
    cells = math.prod(len(ours.cells(o)) for ours, _, o in axes)
    if a.reduction.is_average and zeros[0] != zeros[1] and divisor_at(a, at) != cells:
        return f"counts padding as the code {each(*zeros)}"
    return None


def _of_empty(pool: Pool, at: Shape) -> float:
    pairs = zip(pool.windows, at, strict=True)
    if pool.empty_at_end is not None and any(o in w.starting_at_end() for w, o in pairs):
        return pool.empty_at_end
    assert pool.empty is not None
    return pool.empty


def _in_kind(a: Pool, b: Pool, names: Names) -> str | None:
    ours, theirs = a.reduction, b.reduction
    if type(ours) is not type(theirs):
        return f"is the {ours.name} in {names[0]}, the {theirs.name} in {names[1]}"
    if ours != theirs:  # only these have parameters whose effect is known here
        ours.require("the comparison of its parameters", Max, Norm)
    return None


def _in_formula(a: Pool, b: Pool, names: Names) -> str | None:
    """What differs at every output alike."""
    if isinstance(ours := a.reduction, Norm) and isinstance(theirs := b.reduction, Norm):
        if ours.p != theirs.p:
            return f"has the exponent {ours.p:g} in {names[0]}, {theirs.p:g} in {names[1]}"
        signed = a.dtype.kind != "u" or a.rounding.input_zero
        if ours.absolute != theirs.absolute and ours.p % 2 and signed:
            return f"differs for a negative input: only {names[theirs.absolute]} takes abs(x)"
    shifts = [_shift(pool.rounding) for pool in (a, b)]
    zeros = {pool.rounding.overall.output_zero - pool.rounding.input_zero for pool in (a, b)}
    if len(zeros) > 1 and abs(shifts[0] - shifts[1]) >= 1:
        moves = f"{shifts[0]:g} in {names[0]}, {shifts[1]:g} in {names[1]}"
        return f"has its zero point moved by {moves}"
    if _clamp(a) != _clamp(b):
        spans = [f"[{low:g}, {high:g}]" for low, high in (a.bounds, b.bounds)]
        return f"is clamped to {spans[0]} in {names[0]}, {spans[1]} in {names[1]}"
    return None


def _shift(rounding: Rounding) -> float:
    """What is added to a code once it is scaled."""
    if then := rounding.then:
        return _shift(replace(rounding, then=None)) * then.ratio + _shift(then)
    return rounding.output_zero - rounding.input_zero * rounding.ratio


def _clamp(pool: Pool) -> tuple[float, float]:
    """The bounds, less those that only stand in for -inf, or drop a signed type's lowest code."""
    lowest = finite_range(pool.dtype)[0] + (pool.dtype.kind == "i")
    return max(pool.bounds[0], lowest, _LOWEST_FLOAT32), pool.bounds[1]


def differences(a: Pool, b: Pool, names: Names) -> list[Difference]:
    """What may differ between pools that have no `mismatch`."""
    found = []
    ours, theirs = a.reduction, b.reduction
    if is_float(a.dtype) and ours.skips_nan != theirs.skips_nan:
        skips, keeps = names if ours.skips_nan else names[::-1]
        found.append(Difference(f"NaN: {keeps} propagates it, {skips} skips it"))
    elif is_float(a.dtype) and ours.missing != theirs.missing:
        keeps = names[theirs.missing is not None]
        found.append(Difference(f"NaN: a window of nothing else gives NaN only in {keeps}"))
    if a.bounds != b.bounds:
        low, high = sorted((a.bounds[0], b.bounds[0]))
        raises = names[b.bounds[0] == high]
        text = f"lowest value: {raises} gives {high:g} in place of {low:g}"
        found.append(Difference(text, not is_float(a.dtype)))
    if not is_float(a.dtype) and (rounding := _rounding_difference(a, b, names)):
        found.append(Difference(f"integer rounding: {rounding}", integer=True, rounding=True))
    if a.numbering and (indices := _index_difference(a, b, names)):
        found.append(Difference(f"indices: {indices}"))
    return found


def _rounding_difference(a: Pool, b: Pool, names: Names) -> str | None:
    ours, theirs = a.rounding, b.rounding
    if ours != theirs and not (ours.is_nearest and theirs.is_nearest):
        return f"{rounding_text(ours)} in {names[0]}; {rounding_text(theirs)} in {names[1]}"
    if ours.ratio != theirs.ratio:
        return (
            f"results are scaled by {ours.ratio:.6g} in {names[0]}, {theirs.ratio:.6g} in "
            f"{names[1]}, as a fixed-point multiplier is inexact"
        )
    if apart := abs(_shift(ours) - _shift(theirs)):
        return f"the zero points lie {apart:.2g} of a step apart, as one is rounded when rescaled"
    if ours.reciprocal != theirs.reciprocal:
        return f"{names[theirs.reciprocal]} multiplies by a reciprocal: a step apart near a tie"
    if ours == theirs or (ours.ratio % 1 == 0 and not _has_halves(a)):
        return None
    if ours.ratio == 1:
        low, high = map(int, finite_range(a.dtype))
        edges = (low + 1, high - 1, ours.input_zero, theirs.input_zero)
        floors = {code for edge in edges for code in (edge - 1, edge) if low <= code < high}
        if all(_tie_goes_up(ours, code) == _tie_goes_up(theirs, code) for code in floors):
            return None
    rules = [
        _TIES[r.ties] + (f" about the zero point {r.input_zero}" if r.input_zero else "")
        for r in (ours, theirs)
    ]
    return f"ties go {rules[0]} in {names[0]}, {rules[1]} in {names[1]}: a step apart"


def rounding_text(rounding: Rounding) -> str:
    if rounding.reciprocal:
        return "by a multiplier and a shift"
    parts = [_INVERSES[rounding.inverse]] if rounding.inverse else []
    parts.append("truncated" if rounding.ties == "truncate" else f"ties {_TIES[rounding.ties]}")
    if rounding.ratio != 1:
        parts.append(f"after scaling by {rounding.ratio:.6g}")
    if rounding.then:
        parts.append(f"then {rounding_text(rounding.then)}")
    return ", ".join(parts)


def _tie_goes_up(rounding: Rounding, floor: int) -> bool:
    return bool(tie_goes_up(rounding.ties, floor - rounding.input_zero))


def _has_halves(pool: Pool) -> bool:
    """Whether an integer pool's exact result may lie halfway between two codes."""
    reduction = pool.reduction
    if reduction.selects or (reduction.linear and not reduction.divides):
        return False
    if not reduction.linear:
        return True
    if pool.divisor is not None:
        return pool.divisor % 2 == 0
    return any(
        isinstance(w, Proportional)
        or any(w.divisor(o) % 2 == 0 for run in _runs(w, w) for o in run[:2] if w.cells(o))
        for w in pool.windows
    )


def _index_difference(a: Pool, b: Pool, names: Names) -> str | None:
    if a.numbering is None or b.numbering is None:
        return f"{names[1]} has none"
    if a.numbering == b.numbering and a.index_weights()[0] == b.index_weights()[0]:
        return None
    if a.numbering == b.numbering and a.numbering.scope == "plane":
        return None
    ours, theirs = (f"{n.dtype} within the {n.scope}" for n in (a.numbering, b.numbering))
    return f"{ours} in {names[0]}, {theirs} in {names[1]}, each in its own layout"
