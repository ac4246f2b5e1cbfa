"""A proven graph, put in the place of one TFLite operator."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from poolsmith.core.dtypes import Array
from poolsmith.core.errors import PoolingError
from poolsmith.core.reductions import Max, Mean, Norm
from poolsmith.models.pool_node import FreshNames, PoolNode
from poolsmith.models.tflite.flatbuffer import builtin_code, text
from poolsmith.rewrite import (
    Concat,
    Graph,
    Node,
    Pad,
    PoolStep,
    Power,
    Reshape,
    Scale,
    Slice,
    Transpose,
)

_POOLS = {Max: "MAX_POOL_2D", Mean: "AVERAGE_POOL_2D", Norm: "L2_POOL_2D"}
# The first version of each operator that takes int8 and int16. Every other type has version 1.
_VERSIONS = {
    "MAX_POOL_2D": {"int8": 2, "int16": 3},
    "AVERAGE_POOL_2D": {"int8": 2, "int16": 3},
    "PAD": {"int8": 2, "int16": 3},
    "PADV2": {"int8": 2, "int16": 3},
    "STRIDED_SLICE": {"int8": 2, "int16": 4},
    "CONCATENATION": {"int8": 2, "int16": 3},
    "TRANSPOSE": {"int8": 2, "int16": 5},
}


class TFLiteSplicer:
    """Adds tensors, buffers and operator codes at the end, so that no old number moves."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.names = FreshNames(text(t.name) for g in model.subgraphs for t in g.tensors or ())
        self._buffers: dict[bytes, int] = {}

    def replace(self, subgraph: Any, old: Any, graph: Graph, node: PoolNode) -> None:
        place = subgraph.operators.index(old)
        subgraph.operators[place : place + 1] = _Writer(self, subgraph, old, graph).operators(node)

    def buffer(self, data: bytes) -> int:
        """Buffer 0 is the empty one, by the schema's rule."""
        self.model.buffers = self.model.buffers or [schema.BufferT()]
        if data and data not in self._buffers:
            self._buffers[data] = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(data=np.frombuffer(data, np.uint8)))
        return self._buffers.get(data, 0)

    def opcode(self, kind: str, dtype: str) -> int:
        codes, code = self.model.operatorCodes, getattr(schema.BuiltinOperator, kind)
        version = _VERSIONS.get(kind, {}).get(dtype, 1)
        for number, known in enumerate(codes):
            if (builtin_code(known), known.version) == (code, version):
                return number
        codes.append(schema.OperatorCodeT(min(code, 127), version=version, builtinCode=code))
        return len(codes) - 1


def drop_if_unread(subgraph: Any, op: Any) -> None:
    """Its tensors stay, so that no number moves."""
    readers = (*(other.inputs for other in subgraph.operators), subgraph.outputs)
    if not any(op.outputs[0] in numbers for numbers in readers if numbers is not None):
        subgraph.operators.remove(op)


class _Writer:
    """The operators of one graph."""

    def __init__(self, splicer: TFLiteSplicer, subgraph: Any, old: Any, graph: Graph) -> None:
        self._splicer, self._tensors, self._old, self._graph = splicer, subgraph.tensors, old, graph
        self._x, self._y = (self._tensors[numbers[0]] for numbers in (old.inputs, old.outputs))
        self._dtype, self._result_like = graph.inputs[0].dtype, self._y
        self._numbers = {0: int(old.inputs[0])}
        self._written: list[Any] = []

    def operators(self, pool: PoolNode) -> list[Any]:
        (last,), y = self._graph.outputs, int(self._old.outputs[0])
        rescales = pool.rounds_apart and pool.input_quant != pool.output_quant
        reshapes = bool(pool.dropped_axes) or not self._graph.nodes
        if rescales:
            self._result_like = self._x
        if not (rescales or reshapes):
            self._numbers[last] = y
        for node in self._graph.nodes:
            self._write(node)
        result = self._numbers[last]
        if rescales:
            self._result_like = self._y
            source, result = result, self._activation(last, "rescaled") if reshapes else y
            self._add("QUANTIZE", [source], result)
        if reshapes:
            lengths = enumerate(self._graph.signatures[last])
            shape = [-1 if n is None else n for axis, n in lengths if axis not in pool.dropped_axes]
            if shape.count(-1) > 1:
                self._add("SQUEEZE", [result], y, schema.SqueezeOptionsT(list(pool.dropped_axes)))
            else:
                self._add("RESHAPE", [result, self._indices(shape)], y)
        return self._written

    def _write(self, node: Node) -> None:
        step, inputs = node.step, [self._numbers[value] for value in node.inputs]
        (value,) = node.outputs
        if value not in self._numbers:
            self._numbers[value] = self._activation(value, step.kind)
        y, shape = self._numbers[value], self._graph.specs[node.inputs[0]].shape
        match step:
            case PoolStep():
                self._add(
                    step.reduction.pick("TFLite", _POOLS), inputs, y, self._pool_options(step)
                )
            case Pad():
                self._pad(step, inputs[0], y)
            case Slice():
                starts, stops, strides = zip(*step.cuts, strict=True)
                ends = [n if stop is None else stop for n, stop in zip(shape, stops, strict=True)]
                signature = self._graph.signatures[node.inputs[0]]
                # The mask keeps a slice open-ended along an axis of dynamic length.
                open_ended = [a for a, n in enumerate(signature) if n is None is stops[a]]
                options = schema.StridedSliceOptionsT(endMask=sum(1 << a for a in open_ended))
                bounds = map(self._indices, (starts, ends, strides))
                self._add("STRIDED_SLICE", [*inputs, *bounds], y, options)
            case Concat():
                self._add("CONCATENATION", inputs, y, schema.ConcatenationOptionsT(step.axis))
            case Reshape():
                options = schema.ReshapeOptionsT(list(step.shape))
                self._add("RESHAPE", [*inputs, self._indices(step.shape)], y, options)
            case Transpose():
                operands = [*inputs, self._indices(step.order)]
                self._add("TRANSPOSE", operands, y, schema.TransposeOptionsT())
            case Scale():
                factors = self._constant(step.constant().astype(self._dtype))
                self._add("MUL", [*inputs, factors], y, schema.MulOptionsT())
            case Power():
                if step.absolute:
                    magnitude = self._activation(node.inputs[0], "abs")
                    self._add("ABS", inputs, magnitude, schema.AbsOptionsT())
                    inputs = [magnitude]
                exponent = self._constant(np.array(step.exponent, self._dtype))
                self._add("POW", [*inputs, exponent], y, schema.PowOptionsT())
            case _:
                raise AssertionError(f"TFLite has no {step.kind} step")

    def _pool_options(self, step: PoolStep) -> Any:
        """A step's only limits are those of the old operator's fused activation."""
        activation = 0 if step.limits is None else self._old.builtinOptions.fusedActivationFunction
        return schema.Pool2DOptionsT(
            padding=schema.Padding.SAME if step.padded else schema.Padding.VALID,
            strideH=step.stride[0],
            strideW=step.stride[1],
            filterHeight=step.kernel[0],
            filterWidth=step.kernel[1],
            fusedActivationFunction=activation,
        )

    def _pad(self, step: Pad, x: int, y: int) -> None:
        value = self._constant(np.array([step.value], self._dtype))
        self._tensors[value].quantization = copy.copy(self._tensors[x].quantization)
        self._add("PADV2", [x, self._indices(step.pads), value], y, schema.PadV2OptionsT())

    def _add(self, kind: str, inputs: Sequence[int], output: int, options: Any = None) -> None:
        op = schema.OperatorT(self._splicer.opcode(kind, self._dtype.name), inputs, [output])
        if options is not None:
            op.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1])
            op.builtinOptions = options
        op.debugMetadataIndex = self._old.debugMetadataIndex
        self._written.append(op)

    def _activation(self, value: int, label: str) -> int:
        like = self._result_like if value in self._graph.requantised else self._x
        signature = self._graph.signatures[value]
        tensor = self._tensor(label, self._stored_shape(value), like.type, b"")
        tensor.quantization = copy.copy(like.quantization)
        if None in signature:
            tensor.shapeSignature = [-1 if length is None else length for length in signature]
        return len(self._tensors) - 1

    def _stored_shape(self, value: int) -> Sequence[int]:
        """Beside a dynamic length a file stores a default, which is what compilers read."""
        try:
            return self._graph.at(tuple(map(int, self._x.shape))).specs[value].shape
        except PoolingError:
            return [1 if length is None else length for length in self._graph.signatures[value]]

    def _indices(self, values: Sequence[Any]) -> int:
        return self._constant(np.array(values, np.int32))

    def _constant(self, array: Array) -> int:
        kind = getattr(schema.TensorType, array.dtype.name.upper())
        data = array.astype(array.dtype.newbyteorder("<")).tobytes()
        self._tensor("constant", array.shape, kind, data)
        return len(self._tensors) - 1

    def _tensor(self, label: str, shape: Sequence[int], kind: int, data: bytes) -> Any:
        name = self._splicer.names.fresh(f"{text(self._y.name)}/{label}")
        buffer = self._splicer.buffer(data)
        self._tensors.append(schema.TensorT(list(shape), kind, buffer, name, hasRank=True))
        return self._tensors[-1]
