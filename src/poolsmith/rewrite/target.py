"""Targets: the limits that pools must keep, and the other steps that a rewrite may use."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from poolsmith.core import checks
from poolsmith.core.dtypes import is_float
from poolsmith.core.pool import Pool
from poolsmith.rewrite.graph import Graph
from poolsmith.rewrite.measures import MEASURES, Measure, Measured, PoolMeasures, Written
from poolsmith.rewrite.step_measures import STEP_MEASURES, StepMeasures
from poolsmith.rewrite.steps import OTHER_STEPS, permission

POOL = "pool"
STEP_COST = 4096
_QUANTISED = ("int8", "uint8", "int16")


def measures_of(step: str) -> Mapping[str, Measure[Any]]:
    return MEASURES if step == POOL else STEP_MEASURES


@dataclass(frozen=True)
class Condition:
    """A measure of a kind of step is from `least` to `most`, or is one of `allowed`."""

    measure: str
    most: int | None = None
    allowed: tuple[Measured, ...] = ()
    least: int | None = None
    step: str = POOL

    @property
    def definition(self) -> Measure[Any]:
        return measures_of(self.step)[self.measure]

    def accepts(self, value: Measured | None) -> bool:
        if self.allowed or not isinstance(value, int):
            return value in self.allowed
        return (self.least or 0) <= value and (self.most is None or value <= self.most)

    @property
    def bound(self) -> int | list[Measured]:
        return list(self.allowed) or (self.least or 0 if self.most is None else self.most)

    @property
    def wanted(self) -> str:
        if self.allowed:
            return " or ".join(map(self.definition.word, self.allowed))
        if self.least is None:
            return f"at most {self.most}"
        return f"at least {self.least}" if self.most is None else f"{self.least} to {self.most}"

    def __str__(self) -> str:
        return f"{self.definition.label} is {self.wanted}"


@dataclass(frozen=True)
class Limit:
    """`condition` must hold of every step for which all of `when` hold. Prints as its rule."""

    condition: Condition
    source: str
    when: tuple[Condition, ...] = ()
    confirmed: bool = True
    unless: tuple[Condition, ...] = ()
    """If there are any and all hold, the limit does not apply."""

    def applies(self, holds: Callable[[Condition], bool]) -> bool:
        return all(map(holds, self.when)) and not (self.unless and all(map(holds, self.unless)))

    @property
    def where(self) -> str:
        step = "" if self.condition.step == POOL else f" in a {self.condition.step} step"
        return f"{step} where {' and '.join(map(str, self.when))}" if self.when else step

    def __str__(self) -> str:
        unless = f", unless {' and '.join(map(str, self.unless))}" if self.unless else ""
        return f"{self.condition}{self.where}{unless}"


@dataclass(frozen=True)
class Violation:
    """A limit that a step breaks, and the step's value. Prints as one line."""

    limit: Limit
    value: Measured

    @property
    def message(self) -> str:
        condition, where = self.limit.condition, self.limit.where
        measure = condition.definition
        if isinstance(self.value, bool):
            return f"{measure.label} is {'not supported' if self.value else 'required'}{where}"
        value = measure.word(self.value)
        return f"{measure.label} is {value}, but must be {condition.wanted}{where}"

    def as_json(self) -> dict[str, Any]:
        return {
            "rule": self.limit.condition.measure,
            "value": self.value,
            "limit": self.limit.condition.bound,
            "source": self.limit.source,
            "confirmed": self.limit.confirmed,
            "message": self.message,
        }

    def __str__(self) -> str:
        return (
            f"{self.message} ({'' if self.limit.confirmed else 'unconfirmed; '}{self.limit.source})"
        )


@dataclass(frozen=True)
class Judge:
    """The vendor's compiler that can be asked about a target, and how to ask it."""

    compiler: str
    """`rknn`, `vela` or `qnn`."""
    platform: str
    """The compiler's own name for the chip."""
    dtype: str | None = None
    """What the compiler turns a float model into, if it takes one."""


@dataclass(frozen=True)
class Target:
    name: str
    description: str
    formats: tuple[str, ...]
    """The model formats that its tools take: of onnx, tflite and paddle."""
    steps: frozenset[str]
    """The kinds of step, besides pools, that it runs."""
    limits: tuple[Limit, ...]
    judge: Judge | None = None
    step_cost: int = STEP_COST
    """What launching a step costs, in cells read."""
    newest_opset: int | None = None
    """The newest ONNX opset that its tools load."""
    most_steps: int | None = None
    """The length past which a rewrite of a model's pool does more harm than good."""
    quantised: bool = False
    """Whether floats are measured as part of a quantised model."""
    assumed: str | None = None
    """The dtype as which floats are measured: they are yet to be quantised."""

    @property
    def limits_steps(self) -> bool:
        """Whether any limit is on a step other than a pool."""
        return any(limit.condition.step != POOL for limit in self.limits)

    def violations(self, measures: PoolMeasures | StepMeasures) -> Iterator[Violation]:
        step = POOL if isinstance(measures, PoolMeasures) else permission(measures.step)
        table, values = measures_of(step), dict[str, Measured | None]()
        if self.assumed and is_float(measures.dtype):
            values["dtype"] = self.assumed
        if self.quantised:
            values["quantised"] = True

        def value(condition: Condition) -> Measured | None:
            if condition.measure not in values:
                values[condition.measure] = table[condition.measure].of(measures)
            return values[condition.measure]

        for limit in self.limits:
            if limit.condition.step == step and limit.applies(lambda c: c.accepts(value(c))):
                found = value(limit.condition)
                if found is not None and not limit.condition.accepts(found):
                    yield Violation(limit, found)


def check(pool: Pool, target: Target, written: Written | None = None) -> tuple[Violation, ...]:
    """Every limit that the pool breaks. `written` is how a file spells it: ceil, auto_pad, pads."""
    return tuple(target.violations(PoolMeasures(pool, written or Written())))


def broken_by_steps(graph: Graph, target: Target) -> Iterator[Violation]:
    """The limits that a graph's steps other than pools break."""
    if not target.limits_steps:
        return
    for node in graph.nodes:
        if node.step.kind in OTHER_STEPS:
            yield from target.violations(StepMeasures(graph, node))


def assuming(target: Target, dtype: str) -> Target:
    """The target as a float model will meet it once it is quantised to `dtype`."""
    finite = Condition("infinite", allowed=(False,), step="pad")
    limit = Limit(finite, "calibration finds no scale for an infinite value")
    assumed = checks.choice("assumed dtype", dtype, _QUANTISED)
    return replace(target, limits=(*target.limits, limit), assumed=assumed)
