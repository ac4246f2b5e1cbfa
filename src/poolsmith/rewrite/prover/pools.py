"""The proof of a pool: its values, and its indices."""

from poolsmith.core.dtypes import is_float, working_float
from poolsmith.core.pool import Pool
from poolsmith.core.windows import Sliding
from poolsmith.rewrite.grade import Grade
from poolsmith.rewrite.graph import Graph
from poolsmith.rewrite.prover.overflow import require_no_overflow
from poolsmith.rewrite.prover.products import UndecidedError
from poolsmith.rewrite.prover.trace import Trace, of_pool
from poolsmith.rewrite.prover.unions import Union, first_difference
from poolsmith.rewrite.prover.verdict import graded
from poolsmith.rewrite.prover.walk import MOVES, follow, origins
from poolsmith.rewrite.steps import Cast, PoolStep, Reshape, Slice, Step


def prove_pool(pool: Pool, graph: Graph) -> Grade:
    summing = pool.reduction.sums
    if _is_restated(pool, graph):
        # Even so, each runtime adds floats in an order of its own.
        return Grade("float_rounding" if summing and is_float(pool.dtype) else "same_bytes")
    casts = {step.dtype for step in graph.steps if isinstance(step, Cast)}
    if casts and not (is_float(pool.dtype) and casts <= {pool.dtype, working_float(pool.dtype)}):
        raise UndecidedError("it changes the precision")
    if origins(graph, graph.outputs[0], Step) != {0}:
        raise UndecidedError("its values are made from indices")
    wanted = of_pool(pool)
    traces = follow(graph, {0: Trace.of_input(graph.inputs[0])}, summing=summing)
    grade = graded(pool, wanted, traces[graph.outputs[0]])
    if grade.kind == "float_rounding":
        require_no_overflow(graph, traces)
    if pool.numbering is None or not grade.exact:
        return grade
    indices = graph.outputs[1]
    return misnumbered(pool, graph, indices) or graded(pool, wanted, traces[indices])


def _is_restated(pool: Pool, graph: Graph) -> bool:
    """Whether one step has the source's own attributes: decided in closed form, at any size."""
    if len(graph.nodes) != 1 or not isinstance(step := graph.steps[0], PoolStep):
        return False
    if graph.outputs != graph.nodes[0].outputs or any(w.empty() for w in pool.windows):
        return False
    for name in ("axes", "reduction", "rounding", "limits", "numbering"):
        if getattr(step, name) != getattr(pool, name):
            return False
    divides = pool.reduction.divides
    if divides and pool.divisor != (step.divisor if isinstance(step.divisor, int) else None):
        return False
    for n, w in enumerate(pool.windows):
        geometry = (step.kernel[n], step.stride[n], step.pads[n][0], step.dilation[n])
        if not isinstance(w, Sliding) or (w.kernel, w.stride, w.before, w.dilation) != geometry:
            return False
        first, end = -w.before, w.size + w.after
        low, high = (first, end) if step.divisor == "kernel" else (0, w.size)
        counted = max(w.counted[0], first), min(w.counted[1], end)
        if divides and pool.divisor is None and counted != (max(low, first), min(high, end)):
            return False
    return True


def misnumbered(pool: Pool, graph: Graph, indices: int) -> Grade | None:
    """Each index must come from an argmax that scans and numbers its cells as the source does."""
    assert pool.numbering is not None
    makers = {node.outputs[1]: node for node in graph.nodes if len(node.outputs) > 1}
    labels = Trace(pool.inputs[0], Union.addresses(pool.shape, *pool.index_weights()))
    traces = follow(graph, {0: labels}, only=(Slice, Reshape))
    for value in origins(graph, indices, MOVES):
        if value not in makers or not isinstance(step := makers[value].step, PoolStep):
            raise UndecidedError("its indices do not come straight from an argmax")
        (x,) = makers[value].inputs
        if x not in traces:
            raise UndecidedError("an argmax may scan its cells in another order")
        numbering, shape = step.numbering, graph.specs[x].shape
        if numbering is None or "window" in (numbering.scope, pool.numbering.scope):
            raise UndecidedError("its indices count within a window that has changed")
        weights, _ = numbering.weights(numbering.whole or shape, step.axes)
        offset = sum(w * c for w, c in zip(weights, numbering.corner or (), strict=False))
        own = Union.addresses(shape, weights, offset)
        right = traces[x].settled().cells
        if (cell := first_difference(right, own, summing=False)) is not None:
            (wanted,), (given,) = (side.row(cell, summing=False).cells for side in (right, own))
            return Grade(
                "wrong", reason=f"it gives the index {given} to the cell numbered {wanted}"
            )
    return None
