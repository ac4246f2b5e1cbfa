"""A proven graph, put in the place of one ONNX node."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from poolsmith.core.dtypes import Array
from poolsmith.models.site import Names, Site
from poolsmith.rewrite import Graph, emit_onnx

# Before this IR version every initializer is also an input, which would change the signature.
_FREE_INITIALIZERS = 4


class Splicer:
    def __init__(self, model: ir.Model, opset: int) -> None:
        self._model, self._opset = model, opset
        nodes = list(model.graph.all_nodes())
        values = [value for node in nodes for value in node.outputs]
        for graph in model.graphs():
            values += [*graph.inputs, *graph.initializers.values()]
        self._names = Names(item.name for item in (*nodes, *values) if item.name)

    def replace(self, old: ir.Node, graph: Graph, site: Site) -> None:
        """The outputs keep their names, and the last new node takes the old one's."""
        home, x = old.graph, old.inputs[0]
        assert home is not None and x is not None
        as_nodes = self._model.ir_version < _FREE_INITIALIZERS
        writer = _Writer(old.name or site.name, self._names, as_nodes)
        source, result = site.input_quant, site.output_quant
        quant = (source, result) if source and result else None
        outputs = emit_onnx(graph, writer, [x], self._opset, quant)
        outputs = [writer.node("Identity", [x], {}, 1)[0] if y is x else y for y in outputs]
        for value in writer.initializers:
            home.register_initializer(value)
        for node in writer.nodes:
            node.metadata_props.update(old.metadata_props)
        kept = old.outputs[: len(outputs)]
        for before, after in zip(kept, outputs, strict=True):
            after.doc_string = before.doc_string
            after.metadata_props.update(before.metadata_props)
            after.meta.update(before.meta)
        ir.convenience.replace_nodes_and_values(home, old, [old], writer.nodes, kept, outputs)
        last = writer.nodes[-1]
        last.name, last.doc_string = old.name or last.name, old.doc_string


class _Writer:
    def __init__(self, prefix: str, names: Names, constants_as_nodes: bool) -> None:
        self._prefix, self._names, self._constants_as_nodes = prefix, names, constants_as_nodes
        self._constants: dict[tuple[Any, ...], ir.Value] = {}
        self.nodes: list[ir.Node] = []
        self.initializers: list[ir.Value] = []

    def node(
        self, op_type: str, inputs: Sequence[ir.Value], attributes: dict[str, Any], outputs: int
    ) -> Sequence[ir.Value]:
        name = self._names.fresh(f"{self._prefix}/{op_type}")
        node = ir.node(op_type, inputs, attributes, num_outputs=outputs, name=name)
        for value in node.outputs:
            value.name = self._names.fresh(f"{name}_output")
        self.nodes.append(node)
        return node.outputs

    def constant(self, value: Array) -> ir.Value:
        key = (value.dtype, value.shape, value.tobytes())
        if key not in self._constants:
            self._constants[key] = self._new_constant(value)
        return self._constants[key]

    def _new_constant(self, array: Array) -> ir.Value:
        if self._constants_as_nodes:
            return self.node("Constant", [], {"value": ir.tensor(array)}, 1)[0]
        name = self._names.fresh(f"{self._prefix}/constant")
        self.initializers.append(ir.val(name, const_value=ir.tensor(array, name=name)))
        return self.initializers[-1]
