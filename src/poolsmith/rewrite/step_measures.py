"""The quantities of a step other than a pool that a target can limit."""

import itertools
import math

from poolsmith.core.dtypes import DTYPE_NAMES, Shape, is_float
from poolsmith.rewrite.graph import Graph, Node
from poolsmith.rewrite.measures import FLAG, Measure
from poolsmith.rewrite.steps import Concat, Pad, Power, Slice

_WIDEST_BLOCK = 1024


class StepMeasures:
    """A node of a graph as a target sees it. Its channels are taken to come first."""

    def __init__(self, graph: Graph, node: Node) -> None:
        self._graph, self._node, self.step = graph, node, node.step
        self.inputs = [graph.specs[value] for value in node.inputs]
        self.output = graph.specs[node.outputs[0]]
        self.dtype = self.inputs[0].dtype
        self.shapes = [spec.shape for spec in (*self.inputs, self.output)]

    def joins(self) -> str | None:
        """What a concat joins. Compilers look for slices of one tensor, and replace them."""
        if not isinstance(self.step, Concat):
            return None
        sources, runs = set(), []
        for maker in map(self._graph.makers.get, self._node.inputs):
            if maker is None or not isinstance(maker.step, Slice):
                return "tensors"
            sources.add(maker.inputs[0])
            runs.append(maker.step.ranges(self._graph.specs[maker.inputs[0]].shape)[self.step.axis])
        if len(sources) > 1:
            return "tensors"
        pairs = itertools.pairwise(sorted(runs, key=lambda run: run.start))
        return "disjoint" if all(one[-1] < other[0] for one, other in pairs) else "overlapping"

    def infinite(self) -> bool:
        return isinstance(self.step, Pad) and not math.isfinite(self.step.value)

    def power(self) -> str | None:
        if not isinstance(self.step, Power):
            return None
        exponent = self.step.exponent
        return "whole" if exponent % 1 == 0 else "sqrt" if exponent == 0.5 else "other"

    def regroups(self) -> str:
        """What a change of shape mixes. A volume's depth counts among its channels."""
        fewer, more = sorted((self.inputs[0].shape, self.output.shape), key=len)
        source, result = map(_as_images, (self.inputs[0].shape, self.output.shape))
        if source == result or more == (1,) * (len(more) - len(fewer)) + fewer:
            return "nothing"
        if source[0] != result[0]:
            return "batch"
        if source[1] == result[1]:
            return "planes"
        return "into_channels" if source[1] < result[1] else "from_channels"

    def channel_alignment(self) -> int:
        return math.gcd(_WIDEST_BLOCK, *(_as_images(shape)[1] for shape in self.shapes))

    def plane_alignment(self) -> int:
        return math.gcd(_WIDEST_BLOCK, math.prod(_as_images(self.inputs[0].shape)[2:]))


def _longest(shape: Shape) -> int:
    """The batch does not count: samples are run one after another."""
    return max(shape[1:] or shape)


def _as_images(shape: Shape) -> Shape:
    """A batch, channels, a height and a width."""
    if len(shape) >= 4:
        return (shape[0], math.prod(shape[1:-2]), *shape[-2:])
    return (*shape[:-1], 1, 1, 1)[:3] + shape[-1:]


STEP_MEASURES: dict[str, Measure[StepMeasures]] = {
    "dtype": Measure("the dtype", lambda s: s.dtype.name, DTYPE_NAMES),
    "quantised": Measure("a quantised model", lambda s: not is_float(s.dtype), FLAG),
    "dimensions": Measure("the number of axes", lambda s: max(map(len, s.shapes))),
    "size": Measure("the longest axis", lambda s: max(map(_longest, s.shapes))),
    "output_size": Measure("the output's longest axis", lambda s: _longest(s.output.shape)),
    "width_lost": Measure(
        "the number of cells that the last axis loses",
        lambda s: max(s.inputs[0].shape[-1] - s.output.shape[-1], 0),
    ),
    "channel_alignment": Measure(
        "the power of two that divides the channels", StepMeasures.channel_alignment
    ),
    "plane_alignment": Measure(
        "the power of two that divides a plane's cells", StepMeasures.plane_alignment
    ),
    "inputs": Measure("the number of inputs", lambda s: len(s.inputs)),
    "joins": Measure(
        "what is joined",
        StepMeasures.joins,
        ("tensors", "disjoint", "overlapping"),
        ("separate tensors", "disjoint slices of one", "overlapping slices of one"),
    ),
    "infinite": Measure("an infinite constant", StepMeasures.infinite, FLAG),
    "power": Measure(
        "the power",
        StepMeasures.power,
        ("whole", "sqrt", "other"),
        ("a whole number", "a square root", "another fraction"),
    ),
    "regroups": Measure(
        "what is regrouped",
        StepMeasures.regroups,
        ("nothing", "planes", "into_channels", "from_channels", "batch"),
        (
            "nothing",
            "cells within planes",
            "cells into channels",
            "channels into cells",
            "the batch",
        ),
    ),
}
