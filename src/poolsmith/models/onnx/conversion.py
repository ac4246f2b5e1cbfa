"""A model at an older opset, by ONNX's own converter."""

import math
import re

import numpy as np
import onnx
from onnx import helper, numpy_helper, version_converter

from poolsmith.core.errors import NoExactAnswerError
from poolsmith.models.onnx.graphs import attributes_of, graphs, inlined, opset_of, taken_names
from poolsmith.models.pool_node import FreshNames

_GELU_SINCE = 20
# Each is an operator and its operands: x, a constant, or None for the result of the one before.
_GELUS: dict[bytes, list[tuple[str | float | None, ...]]] = {
    b"none": [("Div", "x", math.sqrt(2)), ("Erf", None)],
    b"tanh": [
        ("Mul", "x", "x"),
        ("Mul", "x", None),
        ("Mul", None, 0.044715),
        ("Add", "x", None),
        ("Mul", None, math.sqrt(2 / math.pi)),
        ("Tanh", None),
    ],
}
_GELU_END = [("Add", None, 1.0), ("Mul", "x", None), ("Mul", None, 0.5)]


def at_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """A copy. The converter knows no functions, so they are expanded."""
    model = inlined(model, {(f.domain, f.name, f.overload) for f in model.functions})
    if opset < _GELU_SINCE:
        _spell_gelus(model)
    try:
        converted = version_converter.convert_version(model, opset)
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as e:
        detail = re.sub(r".*failed: ", "", str(e).strip().partition("\n")[0])
        raise NoExactAnswerError(
            f"nothing was written, because the target's tools load opset {opset} at most, and ONNX "
            f"cannot convert {_in_the_way(model, opset, detail)} from opset {opset_of(model)} "
            f"({detail}). Export the model with opset_version={opset}"
        ) from e
    # The converter infers shapes, and would declare those that ONNX misreads in ceil mode.
    for field in ("input", "output", "value_info"):
        converted.graph.ClearField(field)
        getattr(converted.graph, field).extend(getattr(model.graph, field))
    oldest = helper.find_min_ir_version_for(converted.opset_import, ignore_unknown=True)
    converted.ir_version = min(model.ir_version, max(oldest, 4))
    return converted


def _in_the_way(model: onnx.ModelProto, opset: int, complaint: str) -> str:
    """The operators that the converter names, or else all that changed after `opset`."""
    kinds = {node.op_type for graph in graphs(model.graph) for node in graph.node}
    schemas = onnx.defs.get_all_schemas_with_history()
    changed = {s.name for s in schemas if opset < s.since_version <= (opset_of(model) or 0)} & kinds
    named = kinds.intersection(re.findall(r"\w+", complaint))
    return " or ".join(sorted(named or changed)) or "the model"


def _spell_gelus(model: onnx.ModelProto) -> None:
    """The converter has no way back for Gelu. Compilers know this older form, and fuse it."""
    if not any(node.op_type == "Gelu" for graph in graphs(model.graph) for node in graph.node):
        return
    names, typed = FreshNames(taken_names(model)), onnx.shape_inference.infer_shapes(model)
    values = (v for g in graphs(typed.graph) for v in (*g.input, *g.value_info, *g.output))
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    for graph in graphs(model.graph):
        for place in reversed(range(len(graph.node))):
            node = graph.node[place]
            if (node.domain, node.op_type) == ("", "Gelu") and types.get(node.input[0]):
                dtype = helper.tensor_dtype_to_np_dtype(types[node.input[0]])
                *others, last = _gelu(node, dtype, graph, names)
                node.CopyFrom(last)
                for other in reversed(others):
                    graph.node.insert(place, other)


def _gelu(
    node: onnx.NodeProto, dtype: np.dtype, graph: onnx.GraphProto, names: FreshNames
) -> list[onnx.NodeProto]:
    def operand(given: str | float | None) -> str:
        if isinstance(given, float):
            name = names.fresh(f"{node.output[0]}/constant")
            graph.initializer.append(numpy_helper.from_array(np.array(given, dtype), name))
            return name
        return str(node.input[0] if given else made[-1].output[0])

    made: list[onnx.NodeProto] = []
    for kind, *operands in (*_GELUS[attributes_of(node).get("approximate", b"none")], *_GELU_END):
        name = names.fresh(f"{node.output[0]}/{kind}")
        made.append(helper.make_node(str(kind), list(map(operand, operands)), [name], name))
    made[-1].output[0] = node.output[0]
    return made
