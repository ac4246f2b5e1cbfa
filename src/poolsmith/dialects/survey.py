"""What one operator's attributes give in every dialect."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from poolsmith.core import compare
from poolsmith.core.errors import NoExactAnswerError
from poolsmith.core.pool import Pool
from poolsmith.core.reductions import Mean
from poolsmith.core.windows import Sliding
from poolsmith.dialects.definition import NATIVE, Call, Definition
from poolsmith.dialects.registry import TRANSLATED
from poolsmith.dialects.spelling import Attempt, as_given, attempts
from poolsmith.dialects.translate import kind_of, objection, remaining, translate


class Finding(NamedTuple):
    dialect: str
    verdict: Literal["same", "differs", "unconfirmed", "refused", "none"]
    pool: Pool | None
    """What the attributes mean there."""
    notes: list[str]
    translatable: bool = False


def survey(source: Definition, pool: Pool, call: Call) -> Iterator[Finding]:
    own = Attempt(source, pool, source.doubts(call))
    for dialect in TRANSLATED:
        if dialect not in (source.dialect, NATIVE):
            try:
                translatable = bool(translate(source, dialect, call))
            except NoExactAnswerError:
                translatable = False
            yield _finding(own, dialect, call)._replace(translatable=translatable)


def _finding(own: Attempt, dialect: str, call: Call) -> Finding:
    pool, names = own.pool, (own.definition.dialect, "the other")
    tried = list(attempts(dialect, pool, call, [as_given(windows) for windows in pool.windows]))
    if not tried:
        return Finding(dialect, "none", None, [f"no {kind_of(pool)}"])
    # An adaptive pool is never refused, so it would hide the refusal of a window's attributes.
    slides = all(isinstance(windows, Sliding) for windows in pool.windows)
    taken = [
        attempt
        for attempt in tried
        if isinstance(attempt, Attempt) and not (slides and attempt.definition.adapts)
    ]
    if not taken:
        return Finding(dialect, "refused", None, [str(tried[0])])
    attempt = min(taken, key=lambda a: _distance(pool, a.pool))
    reason = objection(own, attempt, names)
    if isinstance(reason, str):
        return Finding(dialect, "unconfirmed", attempt.pool, [reason])
    if reason:
        lost = " or ".join(_lost(pool, attempt.pool))
        note = f"cannot take {lost}, so {reason}" if lost else str(reason)
        return Finding(dialect, "differs", attempt.pool, [note])
    notes = [difference.text for difference in remaining(own, attempt, names)]
    return Finding(dialect, "same", attempt.pool, notes)


def _distance(ours: Pool, theirs: Pool) -> tuple[int, bool]:
    return len(_lost(ours, theirs)), compare.mismatch(ours, theirs, ("", "")) is not None


def _lost(ours: Pool, theirs: Pool) -> list[str]:
    """The attributes of our pool that theirs was not given."""
    wanted, given = _features(ours), _features(theirs)
    if "adaptive windows" in wanted:
        return [] if "adaptive windows" in given else ["adaptive windows"]
    return [name for name, value in wanted.items() if value != given.get(name)]


def _features(pool: Pool) -> dict[str, object]:
    asked = [w.asked for w in pool.windows if isinstance(w, Sliding) and w.asked]
    if len(asked) < len(pool.windows):
        return {"adaptive windows": True}
    axes = [as_given(windows) for windows in pool.windows]
    features: dict[str, object] = {
        "dilation": [axis.dilation for axis in axes],
        "these pads": [axis.pads for axis in axes],
        "ceil mode": any(a.rule != "floor" for a in asked),
    }
    if isinstance(pool.reduction, Mean):
        counts_pads = any(a.divisor != "valid" for a in asked)
        features["this divisor rule"] = pool.divisor or counts_pads
    return features
