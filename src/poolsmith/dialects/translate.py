"""An operator of another dialect with provably equal windows and divisors.

Dialects only propose attributes. Each proposal is described as any operator is, and kept only if
`core.compare` finds no output that differs.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from poolsmith.core import checks, compare
from poolsmith.core.compare import Difference, Mismatch, Names
from poolsmith.core.dtypes import Shape
from poolsmith.core.errors import NoExactAnswerError, PoolingError
from poolsmith.core.pool import Pool, Windowed, resized
from poolsmith.core.reductions import Norm
from poolsmith.core.windows import whole
from poolsmith.dialects.common import Axis
from poolsmith.dialects.definition import Call, Definition
from poolsmith.dialects.registry import TRANSLATED
from poolsmith.dialects.spelling import Attempt, alternatives, as_given, attempts
from poolsmith.dialects.text import to_text


class Translated(NamedTuple):
    definition: Definition
    input_shape: Shape
    differences: list[Difference]


def translate(source: Definition, dialect: str, call: Call) -> Translated:
    checks.choice("dialect", dialect, TRANSLATED)
    pool = source.outline(call)
    if dialect == source.dialect:
        return Translated(source, call.shape, [])
    failure = f"no {dialect} operator equals {to_text(source)} at shape {call.shape}"
    if isinstance(pool, Windowed) and not isinstance(pool, Pool):
        raise NoExactAnswerError(f"{failure}: {pool.refused_by('translation')}")
    if not isinstance(pool, Pool):
        raise NoExactAnswerError(f"{failure}: only max, average and Lp pools are translated")
    own = Attempt(source, pool, source.doubts(call), source.accidents(call))
    if doubt := own.doubts.get("values"):
        raise NoExactAnswerError(f"{failure}, provably: {doubt} is unconfirmed")
    names = source.dialect, dialect
    near = []
    for attempt in _proposals(dialect, pool, call):
        if (reason := objection(own, attempt, names)) is None:
            shape = attempt.pool.shape
            return Translated(attempt.definition, shape, remaining(own, attempt, names))
        if not attempt.definition.adapts:  # adaptive operators make misleading suggestions
            near.append((attempt, reason))
    raise NoExactAnswerError(f"{failure}: {_why_not(pool, call, near, names)}")


def objection(source: Attempt, target: Attempt, names: Names) -> Mismatch | str | None:
    """A counterexample, or else a doubt that bars a proof. Neither rests on what is unconfirmed."""
    if doubt := source.doubts.get("values") or target.doubts.get("values"):
        return compare.cell_mismatch(source.pool, target.pool, names) or f"{doubt} is unconfirmed"
    return compare.mismatch(source.pool, target.pool, names)


def remaining(source: Attempt, target: Attempt, names: Names) -> list[Difference]:
    """What may differ between operators whose windows and divisors are equal."""
    found = compare.differences(source.pool, target.pool, names)
    if doubt := source.doubts.get("rounding") or target.doubts.get("rounding"):
        found = [d for d in found if not d.rounding]
        found.append(Difference(f"{doubt}, which is unconfirmed", integer=True))
    caveats = (*source.caveats, *target.caveats)
    return found + [Difference(text, text.startswith("integer")) for text in caveats]


def _proposals(dialect: str, pool: Pool, call: Call) -> Iterator[Attempt]:
    """Whole operators worth comparing, those nearest to the given attributes first."""
    given = [as_given(windows) for windows in pool.windows]
    yield from (a for a in attempts(dialect, pool, call, given) if isinstance(a, Attempt))
    per_axis = [_best_for_axis(dialect, pool, call, axis) for axis in range(len(given))]
    for way in sorted(per_axis[0]):
        for axes in product(*(best[way] for best in per_axis)):
            attempt = list(attempts(dialect, pool, call, axes))[way]
            if isinstance(attempt, Attempt):
                yield attempt


def _best_for_axis(dialect: str, pool: Pool, call: Call, axis: int) -> dict[int, list[Axis]]:
    """For each of the dialect's ways, the attributes that suit one axis, or else the nearest.

    Flags are shared by all axes but the rest is not, so each axis is tried with the others of
    length 1.
    """
    windows = [w if a == axis else whole(1) for a, w in enumerate(pool.windows)]
    shape = resized(pool.shape, pool.axes, [w.size for w in windows])
    alone = replace(pool, shape=shape, windows=tuple(windows))
    suited: dict[int, dict[int, Axis]] = defaultdict(dict)
    nearest: dict[int, tuple[tuple[float, bool], Axis]] = {}
    for form in alternatives(pool.windows[axis]):
        axes = [form if a == axis else Axis() for a in range(len(windows))]
        for way, attempt in enumerate(attempts(dialect, alone, call, axes)):
            if isinstance(attempt, PoolingError):
                continue
            theirs = attempt.pool.windows[axis]
            differing = compare.first_differing(alone, attempt.pool, axis)
            if differing is None and "values" not in attempt.doubts:
                suited[way].setdefault(theirs.divisor(0), form)
            agreed = math.inf if differing is None else differing
            merit = agreed, theirs.count == windows[axis].count
            if way not in nearest or merit > nearest[way][0]:
                nearest[way] = merit, form
    best = {way: list(suited[way].values()) or [form] for way, (_, form) in nearest.items()}
    return defaultdict(list, best)


def _why_not(
    pool: Pool, call: Call, near: list[tuple[Attempt, Mismatch | str]], names: Names
) -> str:
    literal = list(attempts(names[1], pool, call, [as_given(w) for w in pool.windows]))
    if not literal:
        return f"{names[1]} has no {kind_of(pool)}"
    taken = any(isinstance(a, Attempt) and not a.definition.adapts for a in literal)
    refusal = "" if taken else f"{names[1]} refuses these attributes: {literal[0]}"
    if not near:
        return refusal

    def merit(pair: tuple[Attempt, Mismatch | str]) -> tuple[bool, bool, Shape, bool]:
        theirs, reason = pair[0].pool, pair[1]
        counts = [w.count for w in theirs.windows] == [w.count for w in pool.windows]
        alike = compare.cell_mismatch(pool, theirs, names) is None
        return (
            isinstance(reason, str),
            alike,
            () if isinstance(reason, str) else reason.cell,
            counts,
        )

    attempt, reason = max(near, key=merit)
    nearest = f"{reason}. The nearest is {to_text(attempt.definition)}"
    return f"{nearest}; {refusal}" if refusal else nearest


def kind_of(pool: Pool) -> str:
    exponent = f" with p={pool.reduction.p:g}" if isinstance(pool.reduction, Norm) else ""
    return f"{len(pool.axes)}-D {pool.reduction.name} pool{exponent}"
