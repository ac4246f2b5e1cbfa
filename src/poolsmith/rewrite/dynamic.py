"""Whether a rewrite holds at every length of the axes that are dynamic.

Steps hold no lengths, so they can be tried at others. Once an axis is longer than the windows
reach, one more period of its strides only repeats an interior window on both sides. So a proof
at each length up to that reach and two periods more is a proof at all lengths.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from poolsmith.core.dtypes import Shape
from poolsmith.core.errors import PoolingError
from poolsmith.core.operations import Gradient, Operation, Unpool
from poolsmith.core.pool import Pool, resized
from poolsmith.core.windows import Sliding
from poolsmith.rewrite import steps
from poolsmith.rewrite.graph import Graph
from poolsmith.rewrite.measures import Written
from poolsmith.rewrite.prover import prove
from poolsmith.rewrite.target import Target, broken_by_steps, check

_LONG = 2**20
_MOST_LENGTHS = 2048


class DynamicLengths:
    def __init__(
        self,
        operation: Operation,
        axes: frozenset[int],
        describe: Callable[[Shape], Operation] | None,
    ) -> None:
        self._operation, self._axes, self._describe = operation, axes, describe
        shape = operation.inputs[0].shape
        if not axes <= set(range(len(shape))):
            raise PoolingError(f"dynamic={sorted(axes)}: must name axes of the shape {shape}")
        self._pooled = axes & set(_core(operation).axes)
        self._sampled = shape
        for axis in sorted(axes):
            self._sampled = resized(self._sampled, [axis], [self._telling_length(axis)])
        self.sample = self._at(self._sampled) or operation
        """The operation at lengths whose rewrite has the best chance to hold at all."""

    def admits(self, step: steps.Step) -> bool:
        """False for a step that plainly fixes a dynamic length."""
        match step:
            case steps.Reshape() | steps.Transpose():
                return self._axes == {0}
            case steps.Concat(axis):
                return axis not in self._pooled
            case steps.Slice(cuts):
                return all(cuts[axis][1] is None for axis in self._pooled)
            case steps.Scale(factors):
                return all(len(factors[axis]) == 1 for axis in self._pooled)
        return True

    def generalised(self, graph: Graph, target: Target) -> Graph | None:
        """The sample's graph, graded and at the operation's own shape, if it holds at all."""
        graph = replace(
            graph, nodes=tuple(node._replace(step=_freed(node.step)) for node in graph.nodes)
        )
        worst = prove(self.sample, graph)
        if worst.kind in ("wrong", "unproven"):
            return replace(graph, grade=worst)
        try:
            for operation in self._trials():
                resized_graph = graph.at(*(spec.shape for spec in operation.inputs))
                grade = prove(operation, resized_graph)
                if grade.kind in ("wrong", "unproven") or not _is_legal(resized_graph, target):
                    return None
                worst = max(worst, grade, key=lambda g: (g.error, g.kind != "same_bytes"))
            graph = replace(graph, dynamic=self._axes, grade=worst)
            if not _is_legal(graph.stretched(_LONG * self._period()), target):
                return None
        except PoolingError:  # the steps do not fit some length that the source takes
            return None
        return graph.at(*(spec.shape for spec in self._operation.inputs))

    def _trials(self) -> Iterator[Operation]:
        for axis in self._axes:
            lengths = range(1, 4)
            if axis in self._pooled:
                lengths = range(1, self._sampled[axis] + 2 * self._period())
                if self._describe is None or len(lengths) > _MOST_LENGTHS:
                    raise PoolingError("the lengths cannot all be tried")
            shapes = (resized(self._sampled, [axis], [length]) for length in lengths)
            yield from filter(None, map(self._at, shapes))

    def _period(self) -> int:
        """After this many more cells, on any dynamic axis, every step's windows repeat."""
        return math.lcm(
            *(w.stride for axis in self._pooled if (w := self._windows(self.sample, axis)))
        )

    def _telling_length(self, axis: int) -> int:
        """A length with interior windows, at which the last one overhangs the most."""
        w = self._windows(self._operation, axis)
        if w is None:
            # Lengths of 1 would let a reshape lose the axis.
            return max(self._sampled[axis], 2)
        start = w.span + abs(w.before) + 2 * w.stride

        def overhang(length: int) -> float:
            other = self._at(resized(self._sampled, [axis], [length]))
            windows = other and self._windows(other, axis)
            return windows.after if windows else -math.inf

        return max(range(start, start + min(w.stride, _MOST_LENGTHS)), key=overhang)

    def _at(self, shape: Shape) -> Operation | None:
        """None where the source itself refuses the shape."""
        with suppress(PoolingError):
            if self._pooled:
                return self._describe(shape) if self._describe else None
            core = replace(_core(self._operation), shape=shape)
            if isinstance(self._operation, Gradient) and isinstance(core, Pool):
                return Gradient(core)
            return core
        return None

    @staticmethod
    def _windows(operation: Operation, axis: int) -> Sliding | None:
        core = _core(operation)
        windows = dict(zip(core.axes, core.windows, strict=False)).get(axis)
        return windows if isinstance(windows, Sliding) else None


def _core(operation: Operation) -> Pool | Unpool:
    core = operation.pool if isinstance(operation, Gradient) else operation
    assert isinstance(core, Pool | Unpool)
    return core


def _freed(step: steps.Step) -> steps.Step:
    """A reshape is admitted only where the batch alone is dynamic, and keeps that outermost."""
    return steps.Reshape((-1, *step.shape[1:])) if isinstance(step, steps.Reshape) else step


def _is_legal(graph: Graph, target: Target) -> bool:
    return not any(broken_by_steps(graph, target)) and not any(
        check(step.describe(graph.specs[inputs[0]]), target, Written(step.pads))
        for step, inputs, _ in graph.nodes
        if isinstance(step, steps.PoolStep) and step.kind == steps.PoolStep.kind
    )
