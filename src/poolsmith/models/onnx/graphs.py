"""Walks over an ONNX model's nested graphs and functions."""

from collections import Counter
from collections.abc import Collection, Iterator
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import onnx
import onnx_ir as ir
from onnx import helper
from onnx_ir.passes.common import InlinePass

from poolsmith.core.errors import PoolingError
from poolsmith.models.pool_node import DynamicShape

FunctionId: TypeAlias = tuple[str, str, str]


# What a model with functions may come to, once each call is expanded.
MOST_NODES, MOST_BYTES, DEEPEST_CALL = 50_000, 256 << 20, 64


class _Size(NamedTuple):
    nodes: int
    bytes: int
    slots: int
    """The places where a caller's graph or tensor is copied in."""

    def times(self, count: int) -> "_Size":
        return _Size(*(amount * count for amount in self))


class Found(NamedTuple):
    node: onnx.NodeProto
    home: onnx.GraphProto | onnx.FunctionProto
    scope: tuple[str, ...] = ()
    calls: tuple[FunctionId, ...] = ()
    """The functions through which it is reached."""


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """A graph and all of its subgraphs."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


def nodes(model: onnx.ModelProto) -> list[Found]:
    """Every node in running order, with a function's nodes in the place of each call."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}

    def walk(
        home: onnx.GraphProto | onnx.FunctionProto,
        scope: tuple[str, ...],
        calls: tuple[FunctionId, ...],
    ) -> Iterator[Found]:
        for node in home.node:
            called = node.domain, node.op_type, node.overload
            if called in functions:
                yield from walk(functions[called], (*scope, name_of(node)), (*calls, called))
                continue
            yield Found(node, home, scope, calls)
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    inner = (*scope, f"{name_of(node)}.{attribute.name}")
                    yield from walk(attribute.g, inner, calls)

    return list(walk(model.graph, (), ()))


def taken_names(model: onnx.ModelProto) -> Iterator[str]:
    for graph in graphs(model.graph):
        yield from (item.name for item in (*graph.input, *graph.initializer, *graph.value_info))
        yield from (sparse.values.name for sparse in graph.sparse_initializer)
        yield from (name for node in graph.node for name in (node.name, *node.output))


def refuse_bloat(model: onnx.ModelProto) -> None:
    """Refuse functions that would expand past the limits, without expanding them."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}

    @cache
    def of_call(called: FunctionId, depth: int) -> _Size:
        if depth > DEEPEST_CALL:
            raise PoolingError(
                f"the model's functions call each other more than {DEEPEST_CALL} deep"
            )
        return of_body(functions[called], depth)

    def of_body(home: onnx.GraphProto | onnx.FunctionProto, depth: int) -> _Size:
        count, size, slots = len(home.node), home.ByteSize(), 0
        for node in home.node:
            parts = [of_body(a.g, depth) for a in node.attribute if a.HasField("g")]
            bulky = (a for a in node.attribute if a.type in (a.GRAPH, a.TENSOR))
            parts += [_Size(0, a.t.ByteSize(), bool(a.ref_attr_name)) for a in bulky]
            if (called := (node.domain, node.op_type, node.overload)) in functions:
                body = of_call(called, depth + 1)
                parts = [body._replace(slots=0), *(part.times(body.slots) for part in parts)]
            count += sum(part.nodes for part in parts)
            size += sum(part.bytes for part in parts)
            slots += sum(part.slots for part in parts)
        return _Size(count, size, slots)

    if functions:
        expanded, stored = of_body(model.graph, 0), model.ByteSize()
        if (
            expanded.nodes > MOST_NODES + len(model.graph.node)
            or expanded.bytes > MOST_BYTES + 4 * stored
        ):
            raise PoolingError(
                f"the model's functions expand to {expanded.nodes:,} nodes and {expanded.bytes:,} "
                f"bytes: the limits are {MOST_NODES:,} nodes and about {MOST_BYTES >> 20} MB more"
            )


def sizes_of(value: onnx.ValueInfoProto) -> DynamicShape | None:
    if not value.type.tensor_type.HasField("shape"):
        return None
    dims = value.type.tensor_type.shape.dim
    return tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in dims
    )


def opset_of(model: onnx.ModelProto) -> int | None:
    """A model whose only nodes are calls may leave the standard opset to its functions."""
    imports = (entry for holder in (model, *model.functions) for entry in holder.opset_import)
    return next((entry.version for entry in imports if entry.domain in ("", "ai.onnx")), None)


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def set_shape(value: onnx.ValueInfoProto, shape: DynamicShape) -> None:
    value.type.tensor_type.shape.CopyFrom(helper.make_tensor_type_proto(0, shape).tensor_type.shape)


def name_of(node: onnx.NodeProto) -> str:
    name: str | bytes = node.name or next(filter(None, node.output), node.op_type)
    # Protobuf gives bytes for a string that is not UTF-8.
    return name.decode(errors="replace") if isinstance(name, bytes) else name


class _Namer:
    """Numbers the copies of a function's nodes and values.

    Left to itself the inliner tries every number from 2 for each copy, which takes quadratic time.
    """

    def __init__(self) -> None:
        self._stems: dict[ir.Node | ir.Value, str] = {}
        self._copies: Counter[tuple[type, str]] = Counter()

    def name_next_copy(self, function: ir.Function) -> None:
        for node in function.all_nodes():
            named: list[ir.Node | ir.Value] = [node, *(y for y in node.outputs if y.name)]
            for part in named:
                stem = self._stems.setdefault(part, part.name or "node")
                self._copies[type(part), stem] += 1
                number = self._copies[type(part), stem]
                part.name = stem if number == 1 else f"{stem}_{number}"


def inlined(model: onnx.ModelProto, functions: Collection[FunctionId]) -> onnx.ModelProto:
    """A copy with these functions' calls expanded. `nodes` lists the same nodes for both."""
    copy = onnx.ModelProto()
    if not functions:
        copy.CopyFrom(model)
        return copy
    expanded = ir.from_proto(model)
    namer = _Namer()

    def wanted(function: ir.Function) -> bool:
        if function.identifier() not in functions:
            return False
        namer.name_next_copy(function)
        return True

    InlinePass(wanted)(expanded)
    ir.serde.serialize_model_into(copy, expanded)
    # onnx-ir has no place for these two.
    copy.graph.sparse_initializer.extend(model.graph.sparse_initializer)
    copy.training_info.extend(model.training_info)
    return copy
