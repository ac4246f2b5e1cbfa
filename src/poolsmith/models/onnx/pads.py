"""A constant Pad ahead of an ONNX pool, and the pool that has those pads as its own."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from poolsmith.core.errors import PoolingError
from poolsmith.core.reductions import least
from poolsmith.models.onnx.constants import constant, integers, quant_of
from poolsmith.models.onnx.graphs import Found, graphs
from poolsmith.models.pool_node import FreshNames, PoolNode
from poolsmith.rewrite.steps import PadPairs

REQUANTISING = ("DequantizeLinear", "QuantizeLinear")


class PadAhead(NamedTuple):
    pairs: PadPairs
    """For every axis."""
    value: float | None
    """What the pool reads there. None if that is not known, or if the Pad cannot be left out."""
    floor: float
    """No cell is below this."""


def pad_ahead(node: ir.Node) -> PadAhead | None:
    """The constant Pad that makes a node's input, perhaps through a quantiser's pair of nodes."""
    x, between = node.inputs[0] if node.inputs else None, []
    for kind in REQUANTISING:
        if x is not None and (maker := _made_by(x, kind)):
            between.append(maker)
            x = maker.inputs[0]
    pad = None if x is None else _made_by(x, "Pad")
    if pad is None or (pairs := _pairs(pad)) is None:
        return None
    stated = constant(pad.inputs[2:3]) if any(pad.inputs[2:3]) else np.zeros(1)
    alone = all(len(n.outputs[0].uses()) == 1 > n.outputs[0].is_graph_output() for n in between)
    if stated is None or stated.size != 1 or not alone or len(between) == 1:
        return PadAhead(pairs, None, -np.inf)
    value, source = pad.attributes.get_float("value", float(stated[0])), pad.inputs[0]
    assert source is not None
    floor = least(source.dtype.numpy()) if source.dtype else -np.inf
    floor = 0 if _made_by(source, "Relu") else floor
    if between:
        scales, codes = {quant_of(n.inputs[1:]) for n in between}, between[1].outputs[0].dtype
        if (quant := scales.pop()) is None or scales or codes is None:
            return PadAhead(pairs, None, floor)
        floor = max(floor, (least(codes.numpy()) - quant.zero_point) * quant.scale)
    return PadAhead(pairs, value, floor)


def _made_by(x: ir.Value, kind: str) -> ir.Node | None:
    maker = x.producer()
    return maker if maker and (maker.domain, maker.op_type) == ("", kind) else None


def _pairs(pad: ir.Node) -> PadPairs | None:
    sides = pad.attributes.get_ints("pads") or integers(pad.inputs[1:2])
    if not sides or pad.attributes.get_string("mode", "constant") != "constant":
        return None
    pairs = tuple(zip(sides[: len(sides) // 2], sides[len(sides) // 2 :], strict=False))
    if not any(pad.inputs[3:]):
        return pairs
    axes, rank = integers(pad.inputs[3:4]), len(pad.outputs[0].shape or ())
    if axes is None or not rank:
        return None
    given = {axis % rank: pair for axis, pair in zip(axes, pairs, strict=False)}
    return tuple(given.get(axis, (0, 0)) for axis in range(rank))


def folded(pool: PoolNode, ahead: PadAhead) -> PoolNode | None:
    """The pool of the Pad's own input that gives the same results, if there is one."""
    given, (outer, inner) = pool.attributes, (ahead.pairs[:2], ahead.pairs[2:])
    kernel = given.get("kernel_shape", ())
    if ahead.value is None or pool.shape is None or pool.return_indices or pool.stored_as:
        return None
    if pool.unreadable or pool.unpools or not len(kernel) == len(inner) == len(pool.shape) - 2:
        return None
    if any(map(any, outer)) or min(map(min, inner), default=-1) < 0:
        return None
    if given.get("auto_pad", "NOTSET") not in ("NOTSET", None if pool.written.ceil else "VALID"):
        return None
    own = pool.written.pads or ((0, 0),) * len(inner)
    if not (ahead.value <= ahead.floor if pool.operator == "MaxPool" else ahead.value == 0):
        return None
    if pool.written.excludes_padding and any(map(any, own)):
        return None
    pairs = tuple((a + c, b + d) for (a, b), (c, d) in zip(own, inner, strict=False))
    attributes = {name: value for name, value in given.items() if name != "auto_pad"}
    attributes["pads"] = [pair[end] for end in (0, 1) for pair in pairs]
    if pool.operator == "AveragePool":
        attributes["count_include_pad"] = 1
    lengths = zip(pool.shape, ahead.pairs, strict=True)
    written = replace(
        pool.written, pads=pairs, auto_pad=False, excludes_padding=False, pad_ahead=None
    )
    shape = tuple(n and n - sum(pair) for n, pair in lengths)
    other = replace(pool, name="", scope="", attributes=attributes, shape=shape, written=written)
    fits = all(max(pair) < side for pair, side in zip(pairs, kernel, strict=False))
    return other if fits and (not written.ceil or _keeps_windows(pool, other)) else None


def _keeps_windows(pool: PoolNode, other: PoolNode) -> bool:
    """Ceil mode drops a last window that starts in a pool's own padding."""
    shapes = [tuple(n or 1 for n in node.shape or ()) for node in (pool, other)]
    try:
        same = pool.describe(shapes[0]).output_shape == other.describe(shapes[1]).output_shape
    except PoolingError:
        return False
    return same and max(pool.dynamic_axes, default=0) < 2


class PadRemover:
    """Follows the same way in the file's own nodes, where a Pad may be out of reach."""

    def __init__(self) -> None:
        self._makers: dict[int, dict[str, onnx.NodeProto]] = {}

    def way(self, found: Found) -> list[onnx.NodeProto]:
        """The nodes from the pool back to its Pad; none if they are not all in one body."""
        if id(found.home) not in self._makers:
            self._makers[id(found.home)] = {y: n for n in found.home.node for y in n.output}
        way = [found.node]
        for kind in (*REQUANTISING, "Pad"):
            maker = self._makers[id(found.home)].get(way[-1].input[0])
            way += [maker] if maker is not None and maker.op_type == kind else []
        return way if way[-1].op_type == "Pad" else []

    def bypass(self, pools: Iterable[Found], names: FreshNames) -> set[str]:
        """Make the pools read what their Pads read. Returns the tensors that lost a reader."""
        loose = set()
        for *readers, pad in list(map(self.way, pools)):
            loose.add(pad.output[0])
            readers[-1].input[0] = pad.input[0]
            for reader, maker in pairwise(readers):
                loose.add(maker.output[0])  # its shape changes, so it gets another name
                reader.input[0] = maker.output[0] = names.fresh(maker.output[0])
        return loose


def drop_unread(model: onnx.ModelProto, loose: set[str]) -> None:
    """Remove those of these tensors that nothing reads, and then what only they needed."""
    everything = list(graphs(model.graph))
    reads = Counter(name for graph in everything for node in graph.node for name in node.input)
    reads.update(value.name for graph in everything for value in (*graph.input, *graph.output))
    for graph in reversed(everything):
        for number in reversed(range(len(graph.node))):
            node = graph.node[number]
            if loose.intersection(node.output) and not any(reads[y] for y in node.output):
                reads.subtract(node.input)
                loose.update(node.input, node.output)
                del graph.node[number]
        for entries in (graph.initializer, graph.value_info):
            for number in reversed(range(len(entries))):
                if entries[number].name in loose and not reads[entries[number].name]:
                    del entries[number]
