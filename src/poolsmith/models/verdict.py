"""What became of one node: the limits that it breaks, and its rewrite."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from poolsmith.core.dtypes import Shape
from poolsmith.core.errors import PoolingError
from poolsmith.dialects.text import to_text
from poolsmith.models.pool_node import PoolNode
from poolsmith.rewrite import (
    Graph,
    Violation,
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


class Growth(NamedTuple):
    """What a rewrite puts in the file, in the place of one operator."""

    operators: int
    bytes: int


class Ruling(NamedTuple):
    """What a vendor's compiler made of a model of one pool."""

    outcome: Literal["npu", "cpu", "failed", "unanswered"]
    detail: str = ""


@dataclass(frozen=True)
class Breach:
    violation: Violation
    at: Shape | None = None
    """For a limit that only some dynamic sizes break: a shape that does."""

    def as_json(self) -> dict[str, Any]:
        return {**self.violation.as_json(), "at_shape": self.at and list(self.at)}


@dataclass(frozen=True)
class Verdict:
    pool_node: PoolNode
    status: Status
    breaches: tuple[Breach, ...] = ()
    graph: Graph | None = None
    """The best rewrite. A legal node has one only to fold a Pad in."""
    reason: str | None = None
    needs_shape: bool = False
    """Whether fixing the dynamic sizes might mend it."""
    disputed: bool = False
    """Whether runtimes read the node differently, so that it cannot stay even if it is legal."""
    growth: Growth | None = None
    rulings: tuple[Ruling, ...] = ()
    """The judge's, of the node and then of its rewrite."""

    @property
    def accepted(self) -> Graph | None:
        """The rewrite that `legalize` applies."""
        return self.graph if self.status in ("rewritable", "legal") else None

    @property
    def is_finding(self) -> bool:
        """Whether the node, as it now stands, is not known to run on the NPU."""
        if self.status == "rewritten" and self.rulings:
            return self.rulings[-1].outcome != "npu"
        return self.status in FINDINGS

    def as_json(self) -> dict[str, Any]:
        pool_node, graph = self.pool_node, self.graph
        return {
            "name": pool_node.name,
            "scope": pool_node.scope,
            "op": pool_node.stored_as or pool_node.operator,
            "operator": _text(pool_node),
            "shape": None if pool_node.shape is None else list(pool_node.shape),
            "dtype": pool_node.dtype,
            "input_quant": pool_node.input_quant and asdict(pool_node.input_quant),
            "output_quant": pool_node.output_quant and asdict(pool_node.output_quant),
            "status": self.status,
            "violations": [breach.as_json() for breach in self.breaches],
            "rewrite": graph
            and {
                "rules": list(graph.rules),
                "steps": dict(Counter(step.kind for step in graph.steps)),
                "grade": str(graph.grade),
                "error": graph.grade.error,
                "operators": self.growth and self.growth.operators,
                "bytes": self.growth and self.growth.bytes,
            },
            "reason": self.reason,
            "judge": {
                when: ruling._asdict()
                for when, ruling in zip(("before", "after"), self.rulings, strict=False)
            }
            or None,
        }


def _text(pool_node: PoolNode) -> str | None:
    try:
        untold = pool_node.unreadable or pool_node.unpools or pool_node.written.minimum
        return None if untold else to_text(pool_node.definition)
    except PoolingError:
        return None


def applied(verdicts: Sequence[Verdict]) -> list[Verdict]:
    """The verdicts once every acceptable rewrite is in the file."""
    return [replace(v, status="rewritten") if v.accepted else v for v in verdicts]


def rewrites(verdicts: Sequence[Verdict]) -> dict[int, Graph]:
    """The acceptable rewrites, by the number of their node."""
    return {n: v.accepted for n, v in enumerate(verdicts) if v.accepted}
