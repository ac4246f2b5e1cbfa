"""The search for the cheapest composition of rules whose steps are all legal."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from poolsmith.core.pool import Pool, Spec, resized
from poolsmith.core.windows import Sliding
from poolsmith.rewrite.fusing import fused
from poolsmith.rewrite.graph import Builder, Graph
from poolsmith.rewrite.measures import PoolMeasures, Written
from poolsmith.rewrite.rules import NAMES, rules_for
from poolsmith.rewrite.rules.layouts import has_batch_and_channels
from poolsmith.rewrite.rules.proposal import BrokenLimits, Pending, rounds, slidings
from poolsmith.rewrite.rules.sampling import strides_by_pools
from poolsmith.rewrite.steps import Blend, Pad, PadPairs, PoolStep, Reshape, Step, permission
from poolsmith.rewrite.target import STEP_COST, Target, Violation, broken_by_steps, check

MOST_STEPS = 20_000
THOROUGH = 500
"""Past this many pools, the search takes each further one's first plan, not its cheapest."""
MOST_SKETCHED = 60_000
"""Once its rules have proposed this many steps, the search looks at no further pool."""
_DEEPEST = 32
_GROWTH = 3
_PROHIBITIVE = 2**48


def step_cost(step: Step, output: Spec, launch: int = STEP_COST) -> int:
    """A launch, plus the cells read: every tap for a pool, none for a reshape."""
    if isinstance(step, Reshape):
        return launch
    reads = math.prod(step.kernel) if isinstance(step, PoolStep) else 1
    return launch + reads * math.prod(output.shape)


def spelled(pool: Pool) -> PoolStep | None:
    """The one step that says this pool, if there is one: ceil and SAME become explicit pads."""
    windows, measures = slidings(pool), PoolMeasures(pool, Written())
    if not windows or not has_batch_and_channels(pool):
        return None
    if any(w.before < 0 or w.after <= -w.stride or w.empty() for w in windows):
        return None
    divisor = measures.divisor()
    if divisor == "padded":
        return None
    given = pool.divisor
    if not pool.reduction.divides or (divisor != "constant" and measures.norm() is None):
        given = None
    return PoolStep(
        pool.axes,
        tuple(w.kernel for w in windows),
        tuple(w.stride for w in windows),
        measures.needed,
        tuple(w.dilation for w in windows),
        pool.reduction,
        given or ("kernel" if divisor == "kernel" else "valid"),
        pool.rounding,
        pool.limits,
        pool.numbering,
    )


class RewritePlan(NamedTuple):
    """A sketch, and the plans of the pools that it leaves pending."""

    rule: str | None
    sketch: Graph
    parts: tuple["RewritePlan", ...]
    roundings: int
    """The most integer averages on any path."""
    cost: int
    steps: int

    def rules(self) -> tuple[str, ...]:
        inner = (rule for part in self.parts for rule in part.rules())
        return tuple(dict.fromkeys(filter(None, (self.rule, *inner))))

    def write(self, builder: Builder, inputs: tuple[int, ...]) -> tuple[int, ...]:
        values, parts = list(inputs), iter(self.parts)
        for step, reads, _ in self.sketch.nodes:
            operands = tuple(values[value] for value in reads)
            if isinstance(step, Pending):
                values += next(parts).write(builder, operands)
            else:
                values += builder.add_all(step, *operands)
        return tuple(values[value] for value in self.sketch.outputs)


class _Task(NamedTuple):
    pool: Pool
    pad_ahead: PadPairs | None
    """What a Pad just before the pool adds, which a compiler may fold in."""


class _Proposal(NamedTuple):
    least_cost: int
    rule: str | None
    sketch: Graph


class Search:
    """Depth first, remembering each pool's best plan: fewest roundings, then least cost.

    An `exact` search never lets one integer average read another. Cost then decides alone, so it
    looks within a budget that grows, and never follows a long way while a short one remains. A
    `shortest` search counts steps before cells.
    """

    def __init__(
        self, target: Target, admits: Callable[[Step], bool], *, exact: bool, shortest: bool = False
    ) -> None:
        self._target, self._admits, self._exact = target, admits, exact
        self._launch = _PROHIBITIVE if shortest else target.step_cost
        self._best: dict[_Task, RewritePlan | None] = {}
        self._sketches: dict[_Task, list[_Proposal]] = {}
        self._dearer_than: dict[_Task, float] = {}
        self._depth = self._sketched = self._over_budget = 0
        self.cut_short = False
        """Whether it met a bound on its size, so that a rewrite it did not find may yet exist."""

    def best(self, pool: Pool, pad_ahead: PadPairs | None = None) -> RewritePlan | None:
        least = max(self._launch + _floor(Pending(pool)), 1)
        budget = _GROWTH * least if self._exact else math.inf
        while True:
            before = self._over_budget
            plan = self._within(_Task(_normalised(pool), pad_ahead), budget)
            if plan or self._over_budget == before or budget == math.inf:
                return plan
            budget = math.inf if self._hurried else budget * _GROWTH

    def complete(self, rule: str, sketch: Graph) -> RewritePlan | None:
        """The sketch with a plan for each pending pool, if all of it is legal."""
        proposal = _Proposal(_least_cost(sketch, self._launch), rule, sketch)
        return self._completed(proposal, None, math.inf) if self._is_legal(sketch) else None

    @property
    def _hurried(self) -> bool:
        return len(self._sketches) > THOROUGH

    def _within(self, task: _Task, budget: float) -> RewritePlan | None:
        if task in self._best:
            return self._best[task]
        if budget <= self._dearer_than.get(task, 0):
            self._over_budget += 1
            return None
        self.cut_short |= self._sketched > MOST_SKETCHED
        if self._sketched > MOST_SKETCHED or self._depth == _DEEPEST:
            return None
        self._best[task], before = None, self._over_budget  # a rule that leads back leads nowhere
        self._depth += 1
        self._best[task] = plan = self._cheapest(task, budget)
        self._depth -= 1
        if plan:
            self._over_budget = before
        elif self._over_budget > before:
            del self._best[task]
            self._dearer_than[task] = budget
        return plan

    def _cheapest(self, task: _Task, budget: float) -> RewritePlan | None:
        if task not in self._sketches:
            self._sketches[task] = sorted(self._proposals(task), key=lambda found: found.least_cost)
        best, hurried = None, self._hurried
        for proposal in self._sketches[task]:
            limit = best.cost if best and best.roundings <= 1 else budget
            plan = self._completed(proposal, task.pad_ahead, limit)
            if plan and proposal.rule is None:
                return plan._replace(roundings=int(rounds(task.pool)))
            if plan and (not best or (plan.roundings, plan.cost) < (best.roundings, best.cost)):
                best = plan
            if best and hurried:
                break
        return best

    def _proposals(self, task: _Task) -> Iterator[_Proposal]:
        pool, sketches = task.pool, list[tuple[str | None, Graph]]()
        violations = check(pool, self._target, Written(in_rewrite=True, pad_ahead=task.pad_ahead))
        if not violations and (step := spelled(pool)):
            builder = Builder(*pool.inputs)
            sketches.append((None, builder.graph(*builder.add_all(step, 0))))
        elif not any(v.limit.condition.definition.no_rule for v in violations):
            broken = _broken_limits(pool, violations)
            rules = rules_for(pool, broken, exact=self._exact)
            sketches += [(NAMES[rule], sketch) for rule in rules for sketch in rule(pool, broken)]
            self._sketched += sum(len(sketch.nodes) for _, sketch in sketches)
        for name, sketch in sketches:
            if "subsample" not in self._target.steps:
                sketch = strides_by_pools(sketch, pool)
            if self._is_legal(sketch):
                yield _Proposal(_least_cost(sketch, self._launch), name, sketch)

    def _completed(
        self, proposal: _Proposal, pad_ahead: PadPairs | None, budget: float
    ) -> RewritePlan | None:
        cost, rule, sketch = proposal
        steps, parts, roundings = 0, [], [0] * len(sketch.inputs)
        for step, inputs, outputs in sketch.nodes:
            if cost >= budget or steps > MOST_STEPS:
                break
            added, count = int(isinstance(step, Blend)), 1
            if isinstance(step, Pending):
                least = self._launch + _floor(step)
                ahead = pad_ahead if inputs == (0,) else None
                if (maker := sketch.makers.get(inputs[0])) and isinstance(maker.step, Pad):
                    ahead = tuple(maker.step.pads[axis] for axis in step.pool.axes)
                task = _Task(_normalised(step.pool), ahead)
                left = budget - cost + least if self._exact else math.inf
                if (part := self._within(task, left)) is None:
                    return None
                parts.append(part)
                cost += part.cost - least
                added, count = part.roundings, part.steps
            steps += count
            roundings += [max(roundings[value] for value in inputs) + added] * len(outputs)
        self.cut_short |= steps > MOST_STEPS
        self._over_budget += cost >= budget
        if cost >= budget or steps > MOST_STEPS:
            return None
        return RewritePlan(rule, sketch, tuple(parts), max(roundings), cost, steps)

    def _is_legal(self, sketch: Graph) -> bool:
        runs = (isinstance(step, Pending) or self._runs(step) for step in sketch.steps)
        if not all(runs):
            return False
        # Limits on steps hold of what is written, and a slice of a slice is written as one.
        return not (self._target.limits_steps and any(broken_by_steps(fused(sketch), self._target)))

    def _runs(self, step: Step) -> bool:
        listed = step.kind == PoolStep.kind or permission(step) in self._target.steps
        return listed and self._admits(step)


def _normalised(pool: Pool) -> Pool:
    """A single tap has no dilation."""
    windows = (
        replace(w, dilation=1) if isinstance(w, Sliding) and w.kernel == 1 else w
        for w in pool.windows
    )
    return replace(pool, windows=tuple(windows))


def _broken_limits(pool: Pool, violations: Sequence[Violation]) -> BrokenLimits:
    """The broken limits, the tightest of each measure; and what no step can say on any target."""
    conditions = sorted((v.limit.condition for v in violations), key=lambda c: -(c.most or 0))
    bounds = {condition.measure: condition.most for condition in conditions}
    for violation in violations:
        for condition in violation.limit.when:
            if condition.measure in ("pad", "padding"):
                bounds.setdefault("padding", None)
    if (size := bounds.get("size")) and any(w.span > size for w in slidings(pool)):
        # However its axis is cut, such a window does not fit.
        bounds["kernel"] = min(size, bounds.get("kernel") or size)
    if PoolMeasures(pool, Written()).divisor() == "padded":
        bounds.setdefault("divisor", None)
    if not slidings(pool):
        bounds.setdefault("adaptive", None)
    return BrokenLimits(bounds)


def _least_cost(sketch: Graph, launch: int) -> int:
    return sum(
        launch + _floor(step)
        if isinstance(step, Pending)
        else step_cost(step, sketch.specs[made[0]], launch)
        for step, _, made in sketch.nodes
    )


def _floor(step: Pending) -> int:
    """What a plan for the pool must cost besides a launch: a look at each cell or at each tap."""
    pool = step.pool
    reads = [w.count * w.longest for w in pool.windows]
    if not step.keeps_kernel:
        reads = list(map(min, reads, (len(w.halo(range(w.count))) for w in pool.windows)))
    return math.prod(resized(pool.shape, pool.axes, reads))


def flattened(plan: RewritePlan) -> Graph:
    builder = Builder(*plan.sketch.inputs)
    outputs = plan.write(builder, tuple(range(len(plan.sketch.inputs))))
    return replace(builder.graph(*outputs), rules=plan.rules())
