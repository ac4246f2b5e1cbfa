"""One node against one target: the limits that it breaks, and its rewrite."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, TypeAlias

from poolsmith.core.dtypes import Shape
from poolsmith.core.errors import PoolingError
from poolsmith.core.windows import Sliding
from poolsmith.dialects.text import to_text
from poolsmith.models.site import Site, show_sizes
from poolsmith.rewrite import (
    Graph,
    Limit,
    NeedsErrorAllowedError,
    NeedsSizeError,
    Target,
    Violation,
    check,
    lower,
)

Status: TypeAlias = Literal[
    "legal",
    "rewritable",
    "rewritten",
    "illegal",
    "unknown",
    "skipped",
    "converted",
    "rebuild_when_shape_changes",
    "cpu",
]
FINDINGS: tuple[Status, ...] = ("rewritable", "illegal", "unknown", "cpu")
NEEDS_SIZE = "the rewrite depends on a size that is dynamic: fix it with --shape"

# Stand-ins for a dynamic length: an ordinary one, and one that is past any target's limit.
# Both are prime, so that no adaptive size divides them by luck.
_ORDINARY, _HUGE = 67, 16777259
_MOST_PHASES = 256


@dataclass(frozen=True)
class Breach:
    violation: Violation
    at: Shape | None = None
    """For a limit that only some dynamic sizes break: a shape that does."""

    def as_json(self) -> dict[str, Any]:
        return {**self.violation.as_json(), "at_shape": self.at and list(self.at)}


@dataclass(frozen=True)
class Verdict:
    site: Site
    status: Status
    breaches: tuple[Breach, ...] = ()
    graph: Graph | None = None
    """The best rewrite. It is acceptable only if the status is `rewritable`."""
    reason: str | None = None

    def as_json(self) -> dict[str, Any]:
        site, graph = self.site, self.graph
        return {
            "name": site.name,
            "scope": site.scope,
            "op": site.operator,
            "operator": _text(site),
            "shape": None if site.shape is None else list(site.shape),
            "dtype": site.dtype,
            "input_quant": site.input_quant and asdict(site.input_quant),
            "output_quant": site.output_quant and asdict(site.output_quant),
            "status": self.status,
            "violations": [breach.as_json() for breach in self.breaches],
            "rewrite": graph
            and {
                "rules": list(graph.rules),
                "steps": dict(Counter(step.kind for step in graph.steps)),
                "grade": str(graph.grade),
                "error": graph.grade.error,
            },
            "reason": self.reason,
        }


class Judge:
    """Holds nodes to `target`, and rewrites them for `spelling`: what a file can say of it.

    `rehearse` refuses a rewrite that the file cannot hold, so that writing never fails on one.
    """

    def __init__(
        self,
        target: Target,
        spelling: Target,
        allow_error: int,
        rehearse: Callable[[Site, Graph], None],
    ) -> None:
        self._target, self._spelling, self._allow_error = target, spelling, allow_error
        self._rehearse = rehearse
        self._known: dict[str, Verdict] = {}

    def verdict(self, site: Site) -> Verdict:
        """Networks repeat their pools, so each kind is judged once."""
        key = repr(replace(site, name="", scope=""))
        if key not in self._known:
            self._known[key] = self._judge(site)
        return replace(self._known[key], site=site)

    def _judge(self, site: Site) -> Verdict:
        if site.unpools:
            return Verdict(site, "skipped", reason="targets state no limits for unpooling")
        if site.unreadable:
            return Verdict(site, "unknown", reason=site.unreadable)
        if site.shape is None or site.dtype is None:
            missing = "shape" if site.shape is None else "element type"
            return Verdict(site, "unknown", reason=f"the {missing} of its input is not known")
        try:
            shapes = stand_ins(site)
            found = [check(site.describe(shape), self._target, site.written) for shape in shapes]
        except PoolingError as error:
            return self._undefined(site, str(error))
        if not any(found):
            return Verdict(site, "legal")
        breaking = next(shape for shape, broken in zip(shapes, found, strict=True) if broken)
        return self.rewrite(Verdict(site, "illegal", _breaches(shapes, found)), breaking)

    def _undefined(self, site: Site, reason: str) -> Verdict:
        """A node with no defined result has no rewrite, but its windows may still break limits."""
        shape = tuple(_ORDINARY if length is None else length for length in site.shape or ())
        breaches: tuple[Breach, ...] = ()
        with suppress(PoolingError):
            pool = site.outline(shape)
            if any(windows.empty() for windows in pool.windows):
                at = None if shape == site.shape else shape
                breaches = tuple(Breach(v, at) for v in check(pool, self._target, site.written))
        return Verdict(site, "illegal" if breaches else "unknown", breaches, reason=reason)

    def rewrite(self, verdict: Verdict, shape: Shape) -> Verdict:
        """The verdict with the best rewrite, or the reason for none. `shape` is a stand-in."""
        site, verdict = verdict.site, replace(verdict, status="illegal")
        if _HUGE in shape and _HUGE not in (site.shape or ()):
            reason = "it is legal only up to some size: fix the dynamic sizes with --shape"
            return replace(verdict, status="unknown", reason=reason)
        try:
            graph = lower(
                site.describe(shape),
                self._spelling,
                allow_error=self._allow_error,
                dynamic=dynamic_axes(site),
                describe=site.describe,
            )
            self._rehearse(site, graph)
        except NeedsErrorAllowedError as error:
            grade = error.graph.grade
            reason = f"the best rewrite is {grade}: accept it with --allow-error {grade.error}"
            return replace(verdict, graph=error.graph, reason=reason)
        except NeedsSizeError:
            return replace(verdict, reason=f"{NEEDS_SIZE} (its input is {_sizes(site)})")
        except PoolingError as error:
            return replace(verdict, reason=str(error))
        return replace(verdict, status="rewritable", graph=graph)


def dynamic_axes(site: Site) -> list[int]:
    return [axis for axis, length in enumerate(site.shape or ()) if length is None]


def stand_ins(site: Site) -> list[Shape]:
    """The node's shape; for a dynamic pooled length, one per phase of the stride and a huge one.

    Limits see a length only through its remainder by the stride, or by growing with it.
    """
    assert site.shape is not None
    declared = site.shape
    probe = site.describe(tuple(_HUGE if length is None else length for length in declared))
    windows = {a: w for a, w in zip(probe.axes, probe.windows, strict=True) if declared[a] is None}
    sliding = [w for w in windows.values() if isinstance(w, Sliding) and w.span < _HUGE // 4096]
    first = max([_ORDINARY, *(4 * (w.span + w.stride) for w in sliding)])
    phases = min(max((w.stride for w in sliding), default=1), _MOST_PHASES)
    lengths = [*range(first, first + phases), _HUGE] if windows else [1]
    return [
        tuple((length if a in windows else 1) if n is None else n for a, n in enumerate(declared))
        for length in lengths
    ]


def _breaches(shapes: list[Shape], found: list[tuple[Violation, ...]]) -> tuple[Breach, ...]:
    breaches: dict[Limit, Breach] = {}
    for shape, violations in zip(shapes, found, strict=True):
        for violation in violations:
            always = all(violation in others for others in found)
            breaches.setdefault(violation.limit, Breach(violation, None if always else shape))
    return tuple(breaches.values())


def _sizes(site: Site) -> str:
    return show_sizes(site.shape or ())


def _text(site: Site) -> str | None:
    try:
        return None if site.unreadable or site.unpools else to_text(site.definition)
    except PoolingError:
        return None


def applied(verdicts: Sequence[Verdict]) -> list[Verdict]:
    """The verdicts once every acceptable rewrite is in the file."""
    return [replace(v, status="rewritten") if v.status == "rewritable" else v for v in verdicts]


def rewrites(verdicts: Sequence[Verdict]) -> dict[int, Graph]:
    """The acceptable rewrites, by the number of their site."""
    return {n: v.graph for n, v in enumerate(verdicts) if v.graph and v.status == "rewritable"}
