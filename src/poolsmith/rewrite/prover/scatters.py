"""The proof of an unpooling, and of a max pool's gradient."""

import math
from collections.abc import Sequence
from dataclasses import replace

from poolsmith.core.operations import Gradient, Unpool
from poolsmith.core.pool import Numbering, Pool
from poolsmith.core.reductions import Max
from poolsmith.rewrite.grade import Grade
from poolsmith.rewrite.graph import Graph, Node
from poolsmith.rewrite.prover.pools import misnumbered
from poolsmith.rewrite.prover.products import UndecidedError
from poolsmith.rewrite.prover.trace import Trace, of_pool
from poolsmith.rewrite.prover.unions import Union, first_difference
from poolsmith.rewrite.prover.walk import MOVES, follow
from poolsmith.rewrite.steps import PoolStep, Scatter, Transpose


def prove_scatter(operation: Unpool | Gradient, graph: Graph) -> Grade:
    """Each value must meet its own index, in the row that the index counts in."""
    if isinstance(operation, Gradient):
        operation, graph = _untransposed(operation, graph)
    scatters = [node for node in graph.nodes if isinstance(node.step, Scatter)]
    if len(scatters) != 1 or not isinstance(step := scatters[0].step, Scatter):
        raise UndecidedError("it needs exactly one scatter")
    _, (values, indices), (scattered,) = scatters[0]
    first, second = map(Trace.of_input, graph.inputs[:2])
    if isinstance(operation, Unpool):
        unpool = operation
        wanted = first, second
        found = _moved(graph, 0, values), _moved(graph, 1, indices)
    else:
        argmax, kept = _argmax(operation.pool, graph)
        if fault := misnumbered(argmax, graph, indices):
            return fault
        unpool = Gradient(argmax).routing()
        wanted = second.taken(kept), of_pool(argmax)
        found = _moved(graph, 1, values), follow(graph, {0: first})[indices]
    if unpool.numbering.scope == "window" or unpool.numbered_shape != unpool.output_shape:
        raise UndecidedError("the indices do not count in the output's own size")
    shape = unpool.output_shape
    spanned = unpool.numbering.order(len(shape), unpool.axes)
    apart = [axis for axis in range(len(shape)) if axis not in spanned]
    if (step.add, step.fill) != (unpool.add, unpool.fill):
        return Grade("wrong", reason="it treats repeated or absent indices otherwise")
    if step.length != math.prod(shape[axis] for axis in spanned):
        return Grade("wrong", reason=f"it scatters into rows of {step.length} cells")
    for name, right, given in zip(("values", "indices"), wanted, found, strict=True):
        alike = right.histories == given.histories and not given.constants
        if not (alike and _same_order(right.cells, [*apart, *sorted(spanned)], given.cells)):
            return Grade("wrong", reason=f"it scatters other {name}, or in another order")
    order = [*apart, *spanned]
    rows = Union.addresses(tuple(shape[axis] for axis in order))
    back = [order.index(axis) for axis in range(len(order))]
    if not _same_order(rows, back, _moved(graph, scattered, graph.outputs[0], rows).cells):
        return Grade("wrong", reason="it moves the scattered values")
    return Grade("float_rounding" if step.add else "same_bytes")


def _untransposed(gradient: Gradient, graph: Graph) -> tuple[Gradient, Graph]:
    """What is left to prove of a graph that moves both inputs alike, and its output back."""
    if len(graph.nodes) < 4 or not isinstance(move := graph.nodes[0].step, Transpose):
        return gradient, graph
    first, second, *middle, last = graph.nodes
    pool, back = gradient.pool, tuple(map(move.order.index, range(len(move.order))))
    axes = tuple(back[axis] for axis in pool.axes)
    if (
        (first, second) != (Node(move, (0,), (2,)), Node(move, (1,), (3,)))
        or (last.step, last.outputs) != (Transpose(back), graph.outputs)
        or min(value for node in (*middle, last) for value in node.inputs) < 2
        or list(axes) != sorted(axes)
    ):
        return gradient, graph

    def earlier(values: Sequence[int]) -> tuple[int, ...]:
        return tuple(value - 2 for value in values)

    nodes = tuple(Node(step, earlier(inputs), earlier(outputs)) for step, inputs, outputs in middle)
    moved = replace(pool, shape=graph.specs[2].shape, axes=axes)
    return Gradient(moved), Graph(graph.specs[2:4], nodes, earlier(last.inputs))


def _argmax(pool: Pool, graph: Graph) -> tuple[Pool, list[range]]:
    """The pool's windows that hold cells, numbered in the graph's scope; and which they are."""
    numberings = [s.numbering for s in graph.steps if isinstance(s, PoolStep) and s.numbering]
    if not isinstance(pool.reduction, Max) or pool.limits or pool.numbering or not numberings:
        raise UndecidedError("it proves only a plain max pool's gradient, through an argmax")
    kept, windows = [range(n) for n in pool.output_shape], []
    for axis, w in zip(pool.axes, pool.windows, strict=True):
        kept[axis] = w.readers(range(w.size))
        windows.append(w.tile(kept[axis], range(w.size)))
    if any(w.empty() for w in windows):
        raise UndecidedError("a window in the middle holds no cell")
    numbering = Numbering(numberings[0].scope, numberings[0].dtype)
    return replace(pool, windows=tuple(windows), numbering=numbering), kept


def _moved(graph: Graph, source: int, value: int, cells: Union | None = None) -> Trace:
    spec = graph.specs[source]
    start = Trace.of_input(spec) if cells is None else Trace(spec, cells)
    traces = follow(graph, {source: start}, only=MOVES)
    if value not in traces:
        raise UndecidedError("more than a move lies next to the scatter")
    return traces[value]


def _same_order(wanted: Union, order: Sequence[int], found: Union) -> bool:
    """Whether `found`, read in C order, is `wanted` with its axes in this order."""
    wanted = wanted.transposed(order)
    if math.prod(wanted.shape) != math.prod(found.shape):
        return False
    return first_difference(wanted, found.reshaped(wanted.shape), summing=False) is None
