"""The prover: it grades a graph against an operation, and shares no code with the rules."""

from collections.abc import Sequence

from poolsmith.core.errors import PoolingError
from poolsmith.core.operations import Gradient, Operation, Unpool, require_plain_windows
from poolsmith.core.pool import Pool, Spec
from poolsmith.core.reductions import Max, Mean, Norm
from poolsmith.rewrite.grade import Grade
from poolsmith.rewrite.graph import Graph
from poolsmith.rewrite.prover.pools import prove_pool
from poolsmith.rewrite.prover.products import BOUND, UndecidedError
from poolsmith.rewrite.prover.scatters import prove_scatter
from poolsmith.rewrite.steps import PoolStep

__all__ = ["BOUND", "prove"]


def prove(operation: Operation, graph: Graph) -> Grade:
    """Grade the graph for every input at once, by following cells and weights: none is run."""
    made = tuple(graph.specs[value] for value in graph.outputs)
    if (graph.inputs, made) != (operation.inputs, operation.outputs):
        given, wanted = _told(graph.inputs, made), _told(operation.inputs, operation.outputs)
        return Grade("wrong", reason=f"it maps {given}, not {wanted}")
    try:
        _require_known(operation, graph)
        if isinstance(operation, Pool):
            return prove_pool(operation, graph)
        if isinstance(operation, Unpool | Gradient):
            return prove_scatter(operation, graph)
        raise UndecidedError(f"it does not know {type(operation).__name__}")
    except UndecidedError as error:
        return Grade("unproven", reason=str(error))


def _require_known(operation: Operation, graph: Graph) -> None:
    try:
        require_plain_windows(operation, "the prover")
    except PoolingError as error:
        raise UndecidedError(str(error)) from error
    steps = [step.reduction for step in graph.steps if isinstance(step, PoolStep)]
    for reduction in [operation.reduction, *steps] if isinstance(operation, Pool) else steps:
        if type(reduction) not in (Max, Mean, Norm):
            raise UndecidedError(str(reduction.refused_by("the prover")))


def _told(inputs: Sequence[Spec], outputs: Sequence[Spec]) -> str:
    sides = (", ".join(f"{dtype}{list(shape)}" for shape, dtype in s) for s in (inputs, outputs))
    return " to ".join(sides)
