"""From an operation to a proven graph of steps that a target runs."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING

from poolsmith.core import checks
from poolsmith.core.dtypes import Shape
from poolsmith.core.errors import NoExactAnswerError, PoolingError
from poolsmith.core.operations import Gradient, Operation, Unpool, require_plain_windows
from poolsmith.core.pool import Numbering, Pool
from poolsmith.rewrite.dynamic import DynamicLengths
from poolsmith.rewrite.fusing import fused
from poolsmith.rewrite.graph import Graph
from poolsmith.rewrite.measures import Written
from poolsmith.rewrite.onnx.model import to_model
from poolsmith.rewrite.prover import BOUND, prove
from poolsmith.rewrite.rules import scatters
from poolsmith.rewrite.rules.proposal import rounds
from poolsmith.rewrite.search import MOST_SKETCHED, MOST_STEPS, RewritePlan, Search, flattened
from poolsmith.rewrite.steps import OTHER_STEPS, PadPairs, Step, permission
from poolsmith.rewrite.target import POOL, Target, Violation, broken_by_steps, check

if TYPE_CHECKING:
    from onnx import ModelProto


class Lowered(Graph):
    """A graph that `lower` has proven."""

    def to_onnx(self, opset: int = 21) -> "ModelProto":
        """The graph as a model of standard ONNX operators."""
        return to_model(self, opset)


class NeedsErrorAllowedError(NoExactAnswerError):
    """The best rewrite is off by more integer steps than were allowed. It is `graph`."""

    def __init__(self, message: str, graph: Graph) -> None:
        super().__init__(message)
        self.graph = graph


class NeedsSizeError(NoExactAnswerError):
    """A rewrite exists, but it depends on a size that is dynamic."""


class TooManyStepsError(NoExactAnswerError):
    """The shortest rewrite found has more steps than were allowed. It has `steps`."""

    def __init__(self, message: str, steps: int) -> None:
        super().__init__(message)
        self.steps = steps


def lower(
    operation: Operation,
    target: Target,
    *,
    allow_error: int = 0,
    max_steps: int | None = None,
    dynamic: Collection[int] = (),
    describe: Callable[[Shape], Operation] | None = None,
    written: Written | None = None,
) -> Lowered:
    """The cheapest graph of steps, all legal on the target, that the prover finds equal.

    It takes a Pool, an Unpool or the Gradient of a max pool; its inputs and outputs are the
    operation's. A pool that is legal once its pads are explicit comes back as one step. Narrow
    the target with `for_format` if the graph is bound for an ONNX or TFLite file.

    `dynamic` names the input's axes whose lengths are only stand-ins; the graph then holds for
    any length there. If a pooled axis is among them, `describe` must give the operation at
    other shapes.

    `written` is how a file spells a pool. If the cheapest graph has more than `max_steps` steps,
    the shortest is taken.

    Raises NoExactAnswerError with the reason, or one of its kinds: NeedsErrorAllowedError,
    NeedsSizeError and TooManyStepsError.
    """
    allow_error = checks.integer("allow_error", allow_error, 0)
    most = MOST_STEPS if max_steps is None else checks.integer("max_steps", max_steps, 1)
    if 0 in (*operation.inputs[0].shape, *operation.outputs[0].shape):
        raise PoolingError(f"shape={operation.inputs[0].shape}: there are no cells to lower for")
    require_plain_windows(operation, "targets and their rewrites")
    if not isinstance(operation, Pool | Unpool | Gradient):
        raise NoExactAnswerError(
            "only pools, unpooling by indices and a max pool's gradient can be lowered"
        )
    if isinstance(operation, Pool):
        # A rewrite is made of plain pools, whatever the file made of its own.
        plain = written and replace(written, as_reduction=False, in_rewrite=True)
        _refuse_lasting(check(operation, target, plain), target)
    graph, ahead = None, written.pad_ahead if written else None
    if dynamic:
        lengths = DynamicLengths(operation, frozenset(dynamic), describe)
        if found := _search(
            lengths.sample, target, most, lengths.admits, per_plane=True, pad_ahead=ahead
        ):
            graph = lengths.generalised(found, target)
        if graph is None and _search(operation, target, pad_ahead=ahead):
            axes = ", ".join(map(str, sorted(dynamic)))
            raise NeedsSizeError(f"the rewrite depends on a dynamic length (of axis {axes})")
    elif found := _search(operation, target, most, pad_ahead=ahead):
        graph = replace(found, grade=prove(operation, found))
    if graph is None:
        raise NoExactAnswerError(
            f"no rewrite fits {target.name}: {_obstacles(operation, target, written)}"
        )
    if max_steps is not None and len(graph.nodes) > max_steps:
        raise TooManyStepsError(
            f"the shortest rewrite found for {target.name} has {len(graph.nodes)} steps, but "
            f"only {max_steps} are allowed",
            len(graph.nodes),
        )
    if graph.grade.kind == "integer_steps" and not graph.grade.within(allow_error):
        raise NeedsErrorAllowedError(
            f"no exact rewrite fits {target.name}: the best is {graph.grade}, so it needs an "
            f"allowed error of {graph.grade.error}",
            graph,
        )
    if not graph.grade.within(allow_error):
        raise NoExactAnswerError(f"the rewrite found for {target.name} is {graph.grade}")
    return Lowered(**{field.name: getattr(graph, field.name) for field in fields(graph)})


def _refuse_lasting(violations: Sequence[Violation], target: Target) -> None:
    """Refuse a pool that breaks a limit which no rule mends, and say why none does."""
    lasting = [v for v in violations if v.limit.condition.definition.no_rule]
    if lasting:
        reasons = "; ".join(
            f"{v.message}, and {v.limit.condition.definition.no_rule}" for v in lasting
        )
        by_size = all(v.limit.condition.measure == "dynamic" for v in lasting)
        error = NeedsSizeError if by_size else NoExactAnswerError
        raise error(f"no rewrite fits {target.name}: {reasons}")


def _search(
    operation: Operation,
    target: Target,
    max_steps: int = MOST_STEPS,
    admits: Callable[[Step], bool] = lambda step: True,
    *,
    per_plane: bool = False,
    pad_ahead: PadPairs | None = None,
) -> Graph | None:
    """The cheapest graph; if that is too long, the first of the shorter ones that is not."""
    ways = [(True, False), (True, True)]
    if isinstance(operation, Pool) and rounds(operation):
        ways += [(False, False), (False, True)]
    graphs, plan, cut_short = [], None, False
    for exact, shortest in ways:
        if shortest and not plan:
            continue
        search = Search(target, admits, exact=exact, shortest=shortest)
        if plan := _plan(operation, target, search, pad_ahead, per_plane=per_plane):
            graph = fused(flattened(plan))
            # Leaving steps unmerged would not help: a compiler merges them too.
            if not any(broken_by_steps(graph, target)):
                graphs.append(graph)
                if len(graph.nodes) <= max_steps:
                    return graph
        cut_short |= search.cut_short
    if cut_short and not graphs:
        raise NoExactAnswerError(
            f"no rewrite for {target.name} was found within the search's bounds: "
            f"{MOST_STEPS} steps in a rewrite, and {MOST_SKETCHED} tried in all"
        )
    return min(graphs, key=lambda graph: len(graph.nodes), default=None)


def _plan(
    operation: Operation,
    target: Target,
    search: Search,
    pad_ahead: PadPairs | None,
    *,
    per_plane: bool,
) -> RewritePlan | None:
    match operation:
        case Pool():
            longest = max(*operation.shape, *operation.output_shape)
            if longest > BOUND and check(operation, target):
                raise NoExactAnswerError(
                    f"no rewrite for {target.name} could be proven: an axis has {longest} cells, "
                    f"and the prover's bound is {BOUND}"
                )
            return search.best(operation, pad_ahead)
        case Unpool():
            return search.complete("scatter", scatters.unpooling(operation))
    assert isinstance(operation, Gradient)
    sketch = scatters.max_gradient(operation, per_plane=per_plane)
    return search.complete("argmax and scatter", sketch)


def _obstacles(operation: Operation, target: Target, written: Written | None) -> str:
    """The limits that the operation breaks, and the steps that would mend that if it ran them."""
    pool = operation
    if isinstance(operation, Gradient):
        pool = replace(operation.pool, numbering=Numbering())
    broken = check(pool, target, written) if isinstance(pool, Pool) else ()
    reasons = [*dict.fromkeys(violation.message for violation in broken)]
    on_pools = tuple(limit for limit in target.limits if limit.condition.step == POOL)
    able = replace(target, steps=frozenset(OTHER_STEPS), limits=on_pools)
    if able != target and (graph := _search(operation, able)):
        needed = set(map(permission, graph.steps)) & (able.steps - target.steps)
        if needed:
            reasons.append(f"a rewrite needs steps that it lacks: {', '.join(sorted(needed))}")
        elif refused := next(broken_by_steps(graph, target), None):
            reasons.append(f"in a rewrite, {refused.message}")
    return "; ".join(reasons) or "its steps cannot say these windows and divisors"
