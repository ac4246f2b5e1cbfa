"""A graph as an ONNX model of its own."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from poolsmith.core import checks
from poolsmith.core.dtypes import Array
from poolsmith.core.errors import PoolingError, import_extra
from poolsmith.core.quant import Quant, Rounding
from poolsmith.rewrite.graph import Graph
from poolsmith.rewrite.onnx.nodes import emit_onnx
from poolsmith.rewrite.onnx.ops import TYPE_CODES, Ops
from poolsmith.rewrite.steps import Blend, PoolStep

if TYPE_CHECKING:
    from onnx import ModelProto


class _Writer:
    def __init__(self) -> None:
        self.onnx = import_extra("onnx", "onnx")
        self.nodes: list[Any] = []

    def node(
        self, op_type: str, inputs: Sequence[str], attributes: dict[str, Any], outputs: int
    ) -> Sequence[str]:
        name = f"{op_type}_{len(self.nodes)}"
        made = [f"{name}_{number}" for number in range(outputs)]
        self.nodes.append(self.onnx.helper.make_node(op_type, inputs, made, name, **attributes))
        return made

    def constant(self, value: Array) -> str:
        return self.node("Constant", [], {"value": self.onnx.numpy_helper.from_array(value)}, 1)[0]

    def rename(self, old: str, new: str) -> None:
        for node in self.nodes:
            for names in (node.input, node.output):
                names[:] = [new if name == old else name for name in names]


def to_model(graph: Graph, opset: int) -> "ModelProto":
    writer, dtype = _Writer(), graph.inputs[0].dtype
    helper, newest = writer.onnx.helper, writer.onnx.defs.onnx_opset_version()
    if checks.integer("opset", opset, 7) > newest:
        raise PoolingError(f"opset={opset}: the installed onnx knows opsets up to {newest}")
    ops, quant = Ops(writer, opset), _linear_quant(graph)
    inputs = [*graph.input_names[: len(graph.inputs)]]
    if quant:
        real = ops("DequantizeLinear", inputs[0], *ops.scales(quant[0], dtype))
        results = emit_onnx(graph, writer, [real], opset, quant)
        results[0] = ops("QuantizeLinear", results[0], *ops.scales(quant[1], dtype))
    else:
        results = emit_onnx(graph, writer, inputs, opset)
    outputs = ["y", "indices"][: len(results)]
    for old, new in zip(results, outputs, strict=True):
        writer.rename(old, new)

    def declared(name: str, value: int) -> Any:
        code = TYPE_CODES[graph.specs[value].dtype.name]
        return helper.make_tensor_value_info(name, code, graph.signatures[value])

    body = helper.make_graph(
        writer.nodes,
        "poolsmith",
        list(map(declared, inputs, range(len(inputs)))),
        list(map(declared, outputs, graph.outputs)),
        doc_string=str(graph.grade),
    )
    imports = [helper.make_opsetid("", opset)]
    version = helper.find_min_ir_version_for(imports)
    model: ModelProto = helper.make_model(
        body, opset_imports=imports, ir_version=version, producer_name="poolsmith"
    )
    return model


def _linear_quant(graph: Graph) -> tuple[Quant, Quant] | None:
    """The graph's scales, if QuantizeLinear rounds as each of its pools does."""
    pools = [step for step in graph.steps if isinstance(step, PoolStep)]
    if graph.quant is None or not pools:
        return None
    source, result = graph.quant
    linear = {Rounding.between(source, other, "even") for other in (source, result)}
    blends = [step for step in graph.steps if isinstance(step, Blend)]
    if any(step.rounding not in linear for step in blends):
        return None
    agrees = (
        pool.rounding in linear
        or (pool.reduction.selects and source == result and pool.rounding.keeps_codes)
        for pool in pools
    )
    return graph.quant if all(agrees) else None
