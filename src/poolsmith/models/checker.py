"""One node against one target's limits, and the search for its rewrite."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from poolsmith.core.dtypes import Shape
from poolsmith.core.errors import PoolingError
from poolsmith.core.windows import Sliding
from poolsmith.models.options import Options
from poolsmith.models.pool_node import FIXED_POINT_ERROR, FOLDED_PAD, PoolNode, show_sizes
from poolsmith.models.verdict import Breach, Growth, Verdict
from poolsmith.rewrite import (
    Grade,
    Graph,
    Limit,
    NeedsErrorAllowedError,
    NeedsSizeError,
    Pad,
    Target,
    Violation,
    check,
    lower,
)

# Stand-ins for a dynamic length: an ordinary one, and one that is past any target's limit.
# Both are prime, so that no adaptive size divides them by luck.
_ORDINARY, _HUGE = 67, 16777259
_MOST_PHASES = 256


class Checker:
    """Holds nodes to `target`, and rewrites them for `spelling`: what a file can say of it.

    `rehearse` refuses a rewrite that the file cannot hold, so that writing never fails on one.
    """

    def __init__(
        self,
        target: Target,
        spelling: Target,
        options: Options,
        rehearse: Callable[[PoolNode, Graph], Growth | None],
    ) -> None:
        self.target, self._spelling, self._options = target, spelling, options
        self._rehearse = rehearse
        self._known: dict[str, Verdict] = {}

    def skips(self, node: PoolNode) -> bool:
        return node.name in self._options.skip or node.path in self._options.skip

    def verdict(self, node: PoolNode) -> Verdict:
        """Networks repeat their pools, so each kind is checked once."""
        if self.skips(node):
            return Verdict(node, "skipped", reason="left as it is, by --skip")
        if node.kind not in self._known:
            self._known[node.kind] = self._with_pad_folded(self._checked(node))
        known = self._known[node.kind]
        return replace(known, pool_node=replace(known.pool_node, name=node.name, scope=node.scope))

    def overrule(self, node: PoolNode, verdict: Verdict) -> None:
        """Replace the verdict of every node of this one's kind."""
        self._known[node.kind] = verdict

    def _with_pad_folded(self, verdict: Verdict) -> Verdict:
        """A Pad ahead goes if the pool can then be one step, or if it does harm where it is."""
        node = verdict.pool_node
        if node.folded is None or verdict.status == "unknown":
            return verdict
        other = self._checked(node.folded)
        if other.status == "legal":
            other = self.rewrite(other, stand_ins(node.folded)[0])
        if other.status != "rewritable" or other.graph is None:
            return verdict
        steps, harms = other.graph.steps, verdict.status != "legal" or node.after_infinity
        if len(steps) > 1 and (not harms or any(isinstance(step, Pad) for step in steps)):
            return verdict
        return replace(
            verdict,
            status="rewritable" if harms else "legal",
            graph=replace(other.graph, rules=(FOLDED_PAD, *other.graph.rules)),
            growth=other.growth,
            reason="a Pad of -inf ahead of it ruins calibration" if node.after_infinity else None,
            needs_shape=False,
        )

    def _checked(self, node: PoolNode) -> Verdict:
        if node.unpools:
            return Verdict(node, "skipped", reason="targets state no limits for unpooling")
        if node.unreadable:
            return Verdict(node, "unknown", reason=node.unreadable)
        if node.shape is None or node.dtype is None:
            missing = "shape" if node.shape is None else "element type"
            return Verdict(node, "unknown", reason=f"the {missing} of its input is not known")
        try:
            shapes, reading = stand_ins(node), self._options.reading
            dispute = _dispute(node, shapes)
            if dispute and reading:
                node = replace(node, attributes={**node.attributes, "reading": reading})
            found = [
                check(node.describe(shape), self.target, node.as_written()) for shape in shapes
            ]
        except PoolingError as error:
            return self._undefined(node, str(error))
        verdict = Verdict(node, "legal", _breaches(shapes, found), disputed=bool(dispute))
        if dispute and not reading:
            advice = "say which is meant, with --reading onnxruntime or --reading spec"
            return replace(verdict, status="unknown", reason=f"{dispute}: {advice}")
        if not (dispute or any(found)):
            return verdict
        breaking = (shape for shape, broken in zip(shapes, found, strict=True) if broken)
        return self.rewrite(verdict, next(breaking, shapes[0]))

    def _undefined(self, node: PoolNode, reason: str) -> Verdict:
        """A node with no defined result has no rewrite, but its windows may still break limits."""
        shape = tuple(_ORDINARY if length is None else length for length in node.shape or ())
        breaches: tuple[Breach, ...] = ()
        with suppress(PoolingError):
            pool = node.describe(shape, empty=0)
            if any(windows.empty() for windows in pool.windows):
                at = None if shape == node.shape else shape
                breaches = tuple(Breach(v, at) for v in check(pool, self.target, node.as_written()))
        return Verdict(node, "illegal" if breaches else "unknown", breaches, reason=reason)

    def rewrite(self, verdict: Verdict, shape: Shape) -> Verdict:
        """The verdict with the best rewrite, or the reason for none. `shape` is a stand-in."""
        node, verdict = verdict.pool_node, replace(verdict, status="illegal")
        if _HUGE in shape and _HUGE not in (node.shape or ()):
            reason = "it is legal only up to some size: fix the dynamic sizes with --shape"
            return replace(verdict, status="unknown", reason=reason, needs_shape=True)
        try:
            graph = self._lowered(node, shape)
            verdict = replace(verdict, graph=graph, growth=self._rehearse(node, graph))
        except NeedsSizeError:
            reason = (
                "the rewrite depends on a size that is dynamic: fix it with --shape "
                f"(its input is {show_sizes(node.shape or ())})"
            )
            return replace(verdict, reason=reason, needs_shape=True)
        except PoolingError as error:
            return replace(verdict, reason=str(error))
        if refusal := self._refusal(graph, verdict.growth):
            return replace(verdict, reason=refusal)
        return replace(verdict, status="rewritable")

    def _lowered(self, node: PoolNode, shape: Shape) -> Graph:
        """The best rewrite, graded against the node, whether or not its error is allowed."""
        if node.written.minimum and "scale" not in self._spelling.steps:
            raise PoolingError("a minimum is rewritten between negations, and needs the step scale")
        try:
            graph: Graph = lower(
                node.describe(shape),
                self._spelling,
                allow_error=self._options.allow_error,
                dynamic=node.dynamic_axes,
                describe=node.describe,
                max_steps=self._options.max_steps or self.target.most_steps,
                written=node.as_written(),
            )
        except NeedsErrorAllowedError as error:
            graph = error.graph
        if not node.rounds_apart:
            return graph
        error_steps = graph.grade.error + 0.5
        source, result = node.input_quant, node.output_quant
        if source and result and source != result:  # the rewrite rescales in a step of its own
            error_steps = error_steps * source.scale / result.scale + FIXED_POINT_ERROR
        steps = max(math.floor(error_steps + FIXED_POINT_ERROR), 1)
        return replace(graph, grade=Grade("integer_steps", steps))

    def _refusal(self, graph: Graph, growth: Growth | None) -> str | None:
        grade, most = graph.grade, self._options.max_steps
        if not grade.within(self._options.allow_error):
            return f"the best rewrite is {grade}: accept it with --allow-error {grade.error}"
        if growth and most and growth.operators > most:
            return f"the best rewrite takes {growth.operators} operators, over --max-steps {most}"
        return None


def _dispute(node: PoolNode, shapes: list[Shape]) -> str | None:
    """How runtimes differ on the node, unless the file itself settles that."""
    if "reading" in node.attributes:
        return None
    definition = node.definition
    for shape in shapes:
        if dispute := definition.dispute(node.call(shape)):
            where = "" if shape == node.shape else f" at some sizes, such as {show_sizes(shape)}"
            return f"runtimes read it differently{where}; {dispute}"
    return None


def stand_ins(node: PoolNode) -> list[Shape]:
    """The node's shape; for a dynamic pooled length, one per phase of the stride and a huge one.

    Limits see a length only through its remainder by the stride, or by growing with it.
    """
    assert node.shape is not None
    declared = node.shape
    probe = node.describe(tuple(_HUGE if length is None else length for length in declared))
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
