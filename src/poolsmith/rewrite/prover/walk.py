"""Walks through a graph, forwards and back."""

from collections.abc import Mapping
from typing import TypeAlias

from poolsmith.rewrite.graph import Graph
from poolsmith.rewrite.prover.trace import Trace, followed
from poolsmith.rewrite.steps import Concat, Reshape, Slice, Step, Transpose

_Kinds: TypeAlias = type[Step] | tuple[type[Step], ...]

MOVES = (Slice, Reshape, Transpose, Concat)


def follow(
    graph: Graph, known: Mapping[int, Trace], *, summing: bool = False, only: _Kinds = Step
) -> dict[int, Trace]:
    """The traces of the values that `only` these steps make from the known ones.

    An index is traced as the maximum that it names.
    """
    traces = dict(known)
    for step, inputs, outputs in graph.nodes:
        if isinstance(step, only) and all(value in traces for value in inputs):
            operands = [traces[value] for value in inputs]
            trace = followed(step, operands, graph.specs[outputs[0]], summing)
            traces.update(dict.fromkeys(outputs, trace))
    return traces


def origins(graph: Graph, value: int, through: _Kinds) -> set[int]:
    """The values that `value` is made from, going back through these steps and no index."""
    sources = {value}
    for step, inputs, outputs in reversed(graph.nodes):
        if outputs[0] in sources and isinstance(step, through):
            sources.remove(outputs[0])
            sources.update(inputs)
    return sources
