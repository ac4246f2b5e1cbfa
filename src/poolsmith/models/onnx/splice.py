"""A proven graph, put in the place of one ONNX node."""

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper, numpy_helper

from poolsmith.core.dtypes import Array
from poolsmith.models.onnx.graphs import Found, taken_names
from poolsmith.models.onnx.pads import PadRemover, drop_unread
from poolsmith.models.onnx.pools import QUANTISED
from poolsmith.models.pool_node import FOLDED_PAD, FreshNames, PoolNode
from poolsmith.models.verdict import Growth
from poolsmith.rewrite import Graph, emit_onnx
from poolsmith.rewrite.onnx.ops import Ops

# Before this IR version every initializer is also an input, which would change the signature.
_FREE_INITIALIZERS = 4


class OnnxSplicer:
    """Edits the protocol buffer itself, so that every other byte of the model stays."""

    def __init__(self, model: onnx.ModelProto, opset: int) -> None:
        self._opset, self._constants_as_nodes = opset, model.ir_version < _FREE_INITIALIZERS
        self._model, self._names = model, FreshNames(taken_names(model))

    def replace_all(self, rewrites: Sequence[tuple[Found, Graph, PoolNode]]) -> None:
        """Each graph's list of nodes is sorted once, since inserting into it costs its length."""
        folding = (found for found, graph, _ in rewrites if FOLDED_PAD in graph.rules)
        loose = PadRemover().bypass(folding, self._names)
        homes: dict[int, tuple[onnx.GraphProto, dict[tuple[str, ...], float]]] = {}
        for (old, home, *_), graph, pool_node in rewrites:
            assert isinstance(home, onnx.GraphProto)
            if id(home) not in homes:
                homes[id(home)] = home, {tuple(n.output): i for i, n in enumerate(home.node)}
            places = homes[id(home)][1]
            place = places[tuple(old.output)]
            *others, last = self._written(old, home, graph, pool_node.rewritten_as(graph))
            old.CopyFrom(last)
            home.node.extend(others)
            places.update({tuple(node.output): place - 0.5 for node in others})
            places[tuple(last.output)] = place
        for home, places in homes.values():
            home.node.sort(key=lambda node, places=places: places[tuple(node.output)])
        if loose:
            drop_unread(self._model, loose)

    def _written(
        self, old: onnx.NodeProto, home: onnx.GraphProto, graph: Graph, pool_node: PoolNode
    ) -> list[onnx.NodeProto]:
        """The outputs keep their names, and the last new node takes the old one's."""
        writer = _Writer(pool_node.name, self._names, self._constants_as_nodes)
        outputs = _emit(graph, pool_node, writer, old.input[0], self._opset)
        for made, wanted in zip(outputs, old.output, strict=False):
            writer.rename(made, wanted)
        for node in writer.nodes:
            node.metadata_props.extend(old.metadata_props)
        for field in filter(old.HasField, ("name", "doc_string")):
            setattr(writer.nodes[-1], field, getattr(old, field))
        home.initializer.extend(writer.initializers)
        return writer.nodes


def rehearse(graph: Graph, pool_node: PoolNode, opset: int) -> Growth:
    """Write the graph nowhere, to learn whether the opset can spell it and what that takes."""
    writer = _Writer(pool_node.name, FreshNames(()), constants_as_nodes=False)
    _emit(graph, pool_node, writer, "x", opset)
    size = onnx.GraphProto(node=writer.nodes, initializer=writer.initializers).ByteSize()
    return Growth(max(len(writer.nodes), 1), size)


def _emit(graph: Graph, pool_node: PoolNode, writer: "_Writer", x: str, opset: int) -> list[str]:
    (source, result), ops = pool_node.quants, Ops(writer, opset)
    quant = (source, result) if source and result else None
    # These take and give codes themselves, with no nodes beside them to convert.
    own_scales, dtype = quant if pool_node.stored_as in QUANTISED else None, graph.inputs[0].dtype
    if own_scales:
        x = ops("DequantizeLinear", x, *ops.scales(own_scales[0], dtype))
    if negates := pool_node.written.minimum:
        x = ops.requantised(ops("Neg", x), quant[0], dtype) if quant else ops("Neg", x)
    y, *indices = emit_onnx(graph, writer, [x], opset, quant)
    if negates:
        y = ops("Neg", ops.requantised(y, quant[1], dtype) if quant else y)
    if axes := list(pool_node.dropped_axes):
        last = pool_node.output_quant
        y = ops.requantised(y, last, dtype) if quant and last else y
        y = ops("Squeeze", y, ops.constant(axes)) if opset >= 13 else ops("Squeeze", y, axes=axes)
    if own_scales:
        y = ops("QuantizeLinear", y, *ops.scales(own_scales[1], dtype))
    return [y, *indices]


class _Writer:
    def __init__(self, prefix: str, names: FreshNames, constants_as_nodes: bool) -> None:
        self._prefix, self._names, self._constants_as_nodes = prefix, names, constants_as_nodes
        self._constants: dict[tuple[Any, ...], str] = {}
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def node(
        self, op_type: str, inputs: Sequence[str], attributes: dict[str, Any], outputs: int
    ) -> Sequence[str]:
        name = self._names.fresh(f"{self._prefix}/{op_type}")
        made = [self._names.fresh(f"{name}_output") for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, made, name, **attributes))
        return made

    def constant(self, value: Array) -> str:
        key = (value.dtype, value.shape, value.tobytes())
        if key not in self._constants:
            self._constants[key] = self._new_constant(numpy_helper.from_array(value))
        return self._constants[key]

    def rename(self, made: str, wanted: str) -> None:
        if not any(made in node.output for node in self.nodes):
            (made,) = self.node("Identity", [made], {}, 1)
        for names in (names for node in self.nodes for names in (node.input, node.output)):
            names[:] = [wanted if name == made else name for name in names]

    def _new_constant(self, tensor: onnx.TensorProto) -> str:
        if self._constants_as_nodes:
            return self.node("Constant", [], {"value": tensor}, 1)[0]
        tensor.name = name = self._names.fresh(f"{self._prefix}/constant")
        self.initializers.append(tensor)
        return name
