"""One pool of a model, or its rewrite, as a model of its own for a vendor's compiler."""

import math
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from poolsmith.core.dtypes import Array
from poolsmith.core.quant import Quant
from poolsmith.models.onnx.graphs import Found
from poolsmith.models.onnx.pools import QUANTISED
from poolsmith.models.onnx.splice import OnnxSplicer
from poolsmith.models.onnx.stand_ins import RUNTIME_DOMAIN
from poolsmith.models.pool_node import PoolNode
from poolsmith.rewrite import Graph
from poolsmith.rewrite.steps import PadPairs

_OUTER_CHANNELS = 8
_PADS_AS_INPUT = 11
_ANY_QUANT = Quant(0.05, 128)
_WEIGHT_SCALE = np.array(1 / 127, np.float32), np.array(0, np.int8)


def isolated(
    pool: PoolNode, node: ir.Node, graph: Graph | None, opset: int, *, quantised: bool
) -> onnx.ModelProto:
    """It lies between two 1x1 convolutions, since a compiler treats a model's edges apart.

    A Pad that makes its input comes along, since a compiler folds that in. A shared input gets
    a second reader. The convolutions are `quantised` if the model is, even round a float pool:
    a compiler takes another path for such a model, and some chips have no float convolution.
    """
    shape = [length or 1 for length in pool.shape or ()]
    described = pool.describe(tuple(shape), empty=0).output_shape
    result = [n for axis, n in enumerate(described) if axis not in pool.dropped_axes]
    chain, on_codes = _Chain(pool, len(shape), quantised), node.op_type in QUANTISED
    ahead = pool.written.pad_ahead or ((0, 0),) * len(shape[2:])
    unpadded = [length - sum(pair) for length, pair in zip(shape[2:], ahead, strict=True)]
    source = [shape[0], _OUTER_CHANNELS, *unpadded]
    chain.reshape(_as_planes(source), source)
    chain.requantise()
    chain.convolve(_OUTER_CHANNELS, shape[1])
    chain.quantise(pool.input_quant, to_codes=True, to_floats=not on_codes)
    chain.pad(ahead, opset)
    if any(map(any, ahead)) and not on_codes:
        chain.quantise(pool.input_quant, to_codes=True, to_floats=True)
    outputs = []
    if pool.written.shared_input:
        fork = chain.last
        chain.convolve(shape[1], _OUTER_CHANNELS)
        chain.requantise()
        outputs.append(chain.declared(chain.last, [shape[0], _OUTER_CHANNELS, *shape[2:]]))
        chain.last = fork
    place = len(chain.nodes)
    tensors = [None if v is None else ir.convenience.get_const_tensor(v) for v in node.inputs[1:]]
    alone = chain.add(node.op_type, *(None if t is None else t.numpy() for t in tensors))
    alone.domain = node.domain
    alone.attribute.extend(ir.serde.serialize_node(node).attribute)
    if pool.return_indices:
        alone.output.append("indices")
        outputs.append(helper.make_tensor_value_info("indices", onnx.TensorProto.INT64, result))
    chain.quantise(pool.output_quant, to_codes=not on_codes, to_floats=True)
    if not pool.written.drops_axes:  # only an output's shape must be made as the model has it
        chain.reshape(result, result := list(described))
        if pool.dropped_axes or not pool.output_quant:
            chain.requantise()
        chain.convolve(result[1], _OUTER_CHANNELS)
        chain.requantise()
        gathered = [result[0], _OUTER_CHANNELS, *result[2:]]
        chain.reshape(gathered, result := _as_planes(gathered))
    x = chain.declared("x", _as_planes(source))
    outputs.insert(0, chain.declared(chain.last, result))
    imports = [helper.make_opsetid("", opset)]
    model = helper.make_model(
        helper.make_graph(chain.nodes, "pool", [x], outputs, chain.constants),
        opset_imports=[*imports, helper.make_opsetid(RUNTIME_DOMAIN, 1)] if on_codes else imports,
        ir_version=max(helper.find_min_ir_version_for(imports), 4),
    )
    if graph is not None:
        found = Found(model.graph.node[place], model.graph)
        OnnxSplicer(model, opset).replace_all([(found, graph, pool)])
    return model


def _as_planes(shape: list[int]) -> list[int]:
    """An edge of another rank would itself be reshaped on the CPU."""
    batch, *outer, width = shape
    height = outer.pop() if len(outer) > 1 else 1
    return [batch, math.prod(outer), height, width]


class _Chain:
    """Nodes of which each reads the one before."""

    def __init__(self, pool: PoolNode, rank: int, quantised: bool) -> None:
        self._codes = np.dtype(pool.dtype if pool.input_quant else "uint8")
        self._floats, self._rank = np.dtype("float32" if pool.input_quant else pool.dtype), rank
        self._outer = pool.input_quant or (
            _ANY_QUANT if quantised and pool.dtype == "float32" else None
        )
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.last = "x"

    def add(self, kind: str, *operands: Array | None, **attributes: Any) -> onnx.NodeProto:
        inputs, self.last = [self.last], f"{kind}{len(self.nodes)}"
        for operand in operands:
            inputs.append("" if operand is None else f"constant{len(self.constants)}")
            if operand is not None:
                self.constants.append(numpy_helper.from_array(operand, inputs[-1]))
        self.nodes.append(helper.make_node(kind, inputs, [self.last], self.last, **attributes))
        return self.nodes[-1]

    def reshape(self, shape: list[int], into: list[int]) -> None:
        if shape != into:
            self.add("Reshape", np.array(into, np.int64))

    def pad(self, pairs: PadPairs, opset: int) -> None:
        sides = [pad for side in zip((0, 0), (0, 0), *pairs, strict=True) for pad in side]
        if any(sides) and opset < _PADS_AS_INPUT:
            self.add("Pad", pads=sides)
        elif any(sides):
            self.add("Pad", np.array(sides, np.int64))

    def convolve(self, channels: int, into: int) -> None:
        ones = [1] * (self._rank - 2)
        weights = np.random.default_rng(0).uniform(-1, 1, (into, channels, *ones))
        if not self._outer:
            self.add("Conv", weights.astype(self._floats), kernel_shape=ones)
            return
        x = self.last
        # The weights start a branch of their own.
        del self.add("DequantizeLinear", (weights * 127).astype(np.int8), *_WEIGHT_SCALE).input[0]
        self.add("Conv", kernel_shape=ones).input.insert(0, x)

    def requantise(self) -> None:
        self.quantise(self._outer, to_codes=True, to_floats=True)

    def quantise(self, quant: Quant | None, *, to_codes: bool, to_floats: bool) -> None:
        for kind, wanted in (("QuantizeLinear", to_codes), ("DequantizeLinear", to_floats)):
            if quant and wanted:
                self.add(kind, np.array(quant.scale, "f"), np.array(quant.zero_point, self._codes))

    def declared(self, name: str, shape: list[int]) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(self._floats), shape
        )
