"""The pools of an ONNX model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from poolsmith.core.errors import PoolingError
from poolsmith.core.quant import Quant
from poolsmith.models import onnx_data, onnx_shapes
from poolsmith.models.onnx_splice import Splicer
from poolsmith.models.site import ShapeRequest, Site, fixed_inputs, reading
from poolsmith.models.verdict import Judge, Verdict, applied, rewrites
from poolsmith.rewrite import Graph, Written

OLDEST_OPSET = 7

_WINDOWED = ("MaxPool", "AveragePool", "LpPool")
_STANDARD = (*_WINDOWED, *(f"Global{name}" for name in _WINDOWED), "MaxUnpool")
_CODE_TYPES = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16)


class _Found(NamedTuple):
    node: ir.Node
    scope: tuple[str, ...]
    calls: tuple[ir.Function, ...]


class OnnxFile:
    format = "onnx"

    def __init__(self, path: Path, shape: ShapeRequest) -> None:
        self._path = path
        with reading(path, "ONNX"):
            self._proto = onnx.ModelProto.FromString(path.read_bytes())
            self._opset = _opset(self._proto, path)
            self._data_files = onnx_data.data_files(self._proto, path.parent)
            self._model = model = ir.from_proto(self._proto)
            ir.external_data.set_base_dir(model.graph, path.parent.absolute())
            inputs = {str(v.name): onnx_shapes.sizes_of(v) for v in onnx_shapes.real_inputs(model)}
            self._fixed = fixed_inputs(shape, inputs)
            # Inlining keeps the order of the pools, so both models list them alike.
            resolved = _pools(onnx_shapes.inferred(model, self._fixed))
            pairs = zip(_pools(model), resolved, strict=True)
            self.sites: Sequence[Site] = [_site(a, b.node, self._opset) for a, b in pairs]
        self.opset: int | None = self._opset

    def sources(self) -> list[Path]:
        return [self._path, *self._data_files]

    def destinations(self, output: Path) -> list[Path]:
        return [output, onnx_data.data_path(output)] if self._data_files else [output]

    def save(self, judge: Judge, output: Path) -> list[Verdict]:
        verdicts = list(map(judge.verdict, self.sites))
        graphs = rewrites(verdicts)
        proto = self._rewritten(graphs) if graphs or self._fixed else self._proto
        onnx_data.save(proto, self._path.parent, output)
        return applied(verdicts)

    def _rewritten(self, graphs: dict[int, Graph]) -> onnx.ModelProto:
        model, found = self._model, _pools(self._model)
        # A rewrite suits one caller's shapes, so it cannot stand in a shared function.
        holders = {function.identifier() for n in graphs for function in found[n].calls}
        if holders:
            InlinePass(lambda function: function.identifier() in holders)(model)
            found = _pools(model)
        splicer = Splicer(model, self._opset)
        for number, graph in graphs.items():
            splicer.replace(found[number].node, graph, self.sites[number])
        onnx_shapes.fix_inputs(model, self._fixed)
        onnx_shapes.correct_declared(model)
        proto = ir.to_proto(model)
        # onnx-ir has no place for these two.
        proto.graph.sparse_initializer.extend(self._proto.graph.sparse_initializer)
        proto.training_info.extend(self._proto.training_info)
        return proto


def _opset(proto: onnx.ModelProto, path: Path) -> int:
    versions = [entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")]
    if not proto.HasField("graph") or not proto.opset_import:
        raise ValueError("it has no graph or no opset")
    if versions and versions[0] < OLDEST_OPSET:
        raise PoolingError(
            f"{path} has opset {versions[0]}: the oldest that poolsmith reads is {OLDEST_OPSET}; "
            "raise it with onnx.version_converter"
        )
    # A model whose only nodes are calls may leave the opset to its functions.
    imports = (entry for function in proto.functions for entry in function.opset_import)
    return int([*versions, *(e.version for e in imports if not e.domain), OLDEST_OPSET][0])


def _pools(model: ir.Model) -> list[_Found]:
    """Every pooling node in running order, a function's once for each call."""

    def walk(graph: ir.Graph, scope: tuple[str, ...], calls: tuple[Any, ...]) -> Iterator[_Found]:
        for node in graph:
            if (function := model.functions.get(node.op_identifier())) is not None:
                yield from walk(function.graph, (*scope, _name(node)), (*calls, function))
            elif node.op_type in _STANDARD or (node.domain and node.op_type.endswith("Pool")):
                yield _Found(node, scope, calls)
            for attribute in node.attributes.values():
                if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
                    inner = (*scope, f"{_name(node)}.{attribute.name}")
                    yield from walk(attribute.as_graph(), inner, calls)

    return list(walk(model.graph, (), ()))


def _name(node: ir.Node) -> str:
    return node.name or next((value.name for value in node.outputs if value.name), node.op_type)


def _site(found: _Found, node: ir.Node, opset: int) -> Site:
    """`node` is the found one with its function's attributes and its shapes resolved."""
    x = node.inputs[0]
    assert x is not None
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    site = Site(
        _name(found.node),
        "/".join(found.scope),
        "onnx",
        node.op_type,
        {**attributes, "opset": opset},
        onnx_shapes.sizes_of(x),
        None if x.dtype is None else x.dtype.numpy().name,
        return_indices=len(node.outputs) > 1 and bool(node.outputs[1].name),
        written=_written(attributes),
        unpools=node.op_type == "MaxUnpool",
    )
    if node.domain:
        return replace(site, unreadable=f"it is an operator of {node.domain}, not of standard ONNX")
    if site.shape is None and "kernel_shape" in attributes:
        site = replace(site, shape=(None,) * (2 + len(attributes["kernel_shape"])))
    return _quantised(site, node)


def _written(attributes: dict[str, Any]) -> Written:
    automatic = attributes.get("auto_pad", "NOTSET") != "NOTSET"
    pads = () if automatic else attributes.get("pads", ())
    pairs = tuple(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=False))
    return Written(pairs or None, bool(attributes.get("ceil_mode")), automatic)


def _quantised(site: Site, node: ir.Node) -> Site:
    """A pool between DequantizeLinear and QuantizeLinear is the integer pool that they spell."""
    x, y = node.inputs[0], node.outputs[0]
    before = x.producer() if x is not None else None
    if before is None or len(y.uses()) != 1 or y.is_graph_output() or site.return_indices:
        return site
    (after,) = y.consumers()
    source, result = _quant(before, "DequantizeLinear"), _quant(after, "QuantizeLinear")
    if source is None or result is None or before.inputs[0] is None:
        return site
    dtype = before.inputs[0].dtype
    if dtype is None or dtype not in _CODE_TYPES or dtype != after.outputs[0].dtype:
        return site
    return replace(site, dtype=dtype.numpy().name, input_quant=source, output_quant=result)


def _quant(node: ir.Node, op_type: str) -> Quant | None:
    """The node's scale and zero point, if they are constants that serve the whole tensor."""
    if node.op_type != op_type or node.domain:
        return None
    tensors = [ir.convenience.get_const_tensor(v) for v in node.inputs[1:] if v is not None]
    scalars = [t for t in tensors if t is not None and t.size == 1]
    if not scalars or len(scalars) < len(tensors) or scalars[0].dtype != ir.DataType.FLOAT:
        return None
    try:
        return Quant(*(tensor.numpy().item() for tensor in scalars))
    except PoolingError:
        return None
