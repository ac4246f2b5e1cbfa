"""Which TFLite operators are pools, under whatever name, and what each one means."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from poolsmith.core.dtypes import Array
from poolsmith.core.errors import PoolingError
from poolsmith.core.quant import Quant
from poolsmith.core.windows import same_pads
from poolsmith.models.pool_node import DynamicShape, PoolNode, as_reduction, sizes
from poolsmith.models.tflite.flatbuffer import builtin_code, names, text
from poolsmith.rewrite import Graph

_OPERATORS = names(schema.BuiltinOperator)
_TYPES = names(schema.TensorType)
_PADDINGS = names(schema.Padding)
_ACTIVATIONS = names(schema.ActivationFunctionType)
_POOLS = ("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
_REDUCTIONS = {"MEAN": "avg", "REDUCE_MAX": "max", "REDUCE_MIN": "min"}
# A layer norm takes a mean from its input, and then the mean of the squares.
_CENTRE, _SQUARE = ("SUB", "SQUARED_DIFFERENCE"), ("SQUARED_DIFFERENCE", "SQUARE", "POW")


class Located(NamedTuple):
    subgraph: Any
    op: Any
    node: PoolNode
    pad: Any = None
    """The Pad ahead, if the node can be `folded`."""

    def as_read_by(self, graph: Graph) -> "Located":
        """With the input that one of its rewrites takes."""
        if (node := self.node.rewritten_as(graph)) is self.node:
            return self
        op = copy(self.op)
        op.inputs = [self.pad.inputs[0]]
        return Located(self.subgraph, op, node)


def located_pools(model: Any) -> Iterator[Located]:
    for index, subgraph in enumerate(model.subgraphs):
        scope = (text(subgraph.name) or f"subgraph {index}") if index else ""
        makers = {int(op.outputs[0]): op for op in _padders(model, subgraph)}
        for op in subgraph.operators or ():
            code = model.operatorCodes[op.opcodeIndex]
            kind = text(code.customCode) or _OPERATORS.get(builtin_code(code), "")
            if kind == "STABLEHLO_COMPOSITE":
                kind = text(op.builtinOptions2.name)
            if "pool" in kind.lower() or kind.endswith("REDUCE_WINDOW") or kind in _REDUCTIONS:
                x, y = subgraph.tensors[op.inputs[0]], subgraph.tensors[op.outputs[0]]
                name = text(y.name) or f"tensor {op.outputs[0]}"
                node = PoolNode(
                    name, scope, "tflite", kind, {}, sizes_of(x) or None, _TYPES[x.type].lower()
                )
                if meant := _meaning(model, Located(subgraph, op, node)):
                    found = Located(subgraph, op, _quantised(meant, x, y))
                    pad = makers.get(int(op.inputs[0]))
                    yield _with_pad(model, found, pad) if pad and kind == "MAX_POOL_2D" else found


def _padders(model: Any, subgraph: Any) -> Iterator[Any]:
    for op in subgraph.operators or ():
        if builtin_code(model.operatorCodes[op.opcodeIndex]) == schema.BuiltinOperator.PADV2:
            yield op


def _with_pad(model: Any, found: Located, pad: Any) -> Located:
    """A maximum can say the Pad ahead of it if that is SAME padding with -inf.

    A Pad of codes stays: it is past calibration, and rewrites for the Ethos-U write such Pads.
    """
    node, given = found.node, found.node.attributes
    x, *operands = (found.subgraph.tensors[number] for number in pad.inputs)
    pairs, value = (*(_constant(model, tensor) for tensor in operands), None)[:2]
    shape = sizes_of(x)
    if pairs is None or value is None or len(shape) != 4 or None in shape[1:3]:
        return found
    windows = (
        (given["filter_height"], given["stride_h"]),
        (given["filter_width"], given["stride_w"]),
    )
    if node.unreadable or given["padding"] != "VALID" or min(map(min, windows)) < 1:
        return found
    same = [same_pads(n or 0, *w, 1) for n, w in zip(shape[1:3], windows, strict=True)]
    other = replace(node, name="", scope="", attributes={**given, "padding": "SAME"}, shape=shape)
    if pairs.tolist() != [0, 0, *same[0], *same[1], 0, 0] or value.tolist() != [-np.inf]:
        return found
    return found._replace(node=replace(node, folded=other, after_infinity=True), pad=pad)


def _constant(model: Any, tensor: Any) -> Array | None:
    if (stored := model.buffers[tensor.buffer].data) is None:
        return None
    return np.frombuffer(bytes(stored), np.dtype(_TYPES[tensor.type].lower()).newbyteorder("<"))


def _meaning(model: Any, found: Located) -> PoolNode | None:
    node, options = found.node, found.op.builtinOptions
    if node.operator in _REDUCTIONS:
        return _reduction(model, found)
    if node.operator not in _POOLS:
        unreadable = "it is a custom operator, whose meaning is not in the file"
        if node.operator in _OPERATORS.values():
            unreadable = f"poolsmith has no description of {node.operator}"
        return replace(node, unreadable=unreadable, unpools="unpool" in node.operator.lower())
    attributes = {
        "padding": _PADDINGS[options.padding],
        "filter_height": options.filterHeight,
        "filter_width": options.filterWidth,
        "stride_h": options.strideH,
        "stride_w": options.strideW,
        "fused_activation_function": _ACTIVATIONS[options.fusedActivationFunction],
    }
    return replace(node, attributes=attributes)


def _reduction(model: Any, found: Located) -> PoolNode | None:
    """The pool that a reduction is, if its axes are spatial or are the channels of planes."""
    subgraph, op, node, _ = found
    stored, rank = _constant(model, subgraph.tensors[op.inputs[1]]), len(node.shape or ())
    # Wider integers are sizes and ids.
    if stored is None or rank not in (3, 4, 5) or node.dtype in ("int32", "int64", "bool"):
        return None
    axes = {int(axis) % rank for axis in stored}
    across = axes == {3} and rank == 4 and not _normalises(model, found)
    if not (across or (axes and axes <= set(range(1, rank - 1)))):
        return None
    keeps = bool(op.builtinOptions and op.builtinOptions.keepDims)
    pool = as_reduction(node, _REDUCTIONS[node.operator], axes, keeps, channels_last=True)
    return replace(pool, rounds_apart=node.operator == "MEAN" and "int" in str(node.dtype))


def _normalises(model: Any, found: Located) -> bool:
    x, y = found.op.inputs[0], found.op.outputs[0]
    for op in found.subgraph.operators if found.node.operator == "MEAN" else ():
        if x in op.outputs or y in op.inputs:
            kind = _OPERATORS.get(builtin_code(model.operatorCodes[op.opcodeIndex]))
            squares = kind in _SQUARE or (kind == "MUL" and len(set(op.inputs)) == 1)
            if kind in _CENTRE if y in op.inputs else squares:
                return True
    return False


def _quantised(node: PoolNode, x: Any, y: Any) -> PoolNode:
    if node.unreadable:
        return node
    try:
        return replace(node, input_quant=_quant(x), output_quant=_quant(y))
    except PoolingError as error:
        return replace(node, unreadable=str(error))


def sizes_of(tensor: Any) -> DynamicShape:
    signed = tensor.shapeSignature is not None and len(tensor.shapeSignature)
    lengths = tensor.shapeSignature if signed else tensor.shape
    return () if lengths is None else sizes([int(length) for length in lengths])


def _quant(tensor: Any) -> Quant | None:
    given = tensor.quantization
    if "INT" not in _TYPES[tensor.type] or given is None or given.scale is None:
        return None
    if len(given.scale) > 1:
        raise PoolingError(f"tensor {text(tensor.name)!r} has a scale per channel: pools take one")
    zero_points = () if given.zeroPoint is None else given.zeroPoint[:1]
    return Quant(given.scale[0], *zero_points) if len(given.scale) else None
