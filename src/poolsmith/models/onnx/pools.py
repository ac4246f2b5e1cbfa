"""Which ONNX nodes are pools, under whatever name, and what each one means."""

import math
from dataclasses import replace
from typing import Any

import onnx
import onnx_ir as ir

from poolsmith.models.onnx.constants import integers, quant_of
from poolsmith.models.onnx.graphs import Found, name_of
from poolsmith.models.onnx.pads import REQUANTISING, PadAhead, PadRemover, folded, pad_ahead
from poolsmith.models.onnx.stand_ins import RUNTIME_DOMAIN, WINDOWED
from poolsmith.models.pool_node import PoolNode, as_reduction, sizes
from poolsmith.rewrite import Written

QUANTISED = {"QLinearAveragePool": "AveragePool", "QLinearGlobalAveragePool": "GlobalAveragePool"}

_STANDARD = (*WINDOWED, *(f"Global{name}" for name in WINDOWED), "MaxUnpool")
_REDUCTIONS = {"ReduceMean": "avg", "ReduceMax": "max", "ReduceMin": "min"}
_CODE_TYPES = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16)
_NORMALISATIONS = ("BatchNormalization", "InstanceNormalization")
_MAKE_PLANES = ("Conv", "ConvTranspose", "QLinearConv", *_NORMALISATIONS, *_STANDARD)
_MOVE_AXES = ("Transpose", "Reshape", "MatMul", "Gemm", "Einsum", "Gather", "Flatten")
_TAKE_ANY_RANK = ("Gemm", "MatMul", "Reshape", "Unsqueeze", *_MAKE_PLANES)
_FURTHEST_CLUE = 24  # nodes, of which a quantiser adds two to each


def may_pool(node: onnx.NodeProto | ir.Node) -> bool:
    kind = node.op_type
    return "pool" in kind.lower() or kind in (*_REDUCTIONS, "RoiAlign", "ATen")


def pool_node_of(found: Found, node: ir.Node, opset: int, pads: PadRemover) -> PoolNode | None:
    """`node` is the found one with its function's attributes and its shapes resolved."""
    x = node.inputs[0] if node.inputs else None
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    ahead = pad_ahead(node)
    pool = PoolNode(
        name_of(found.node),
        "/".join(found.scope),
        "onnx",
        node.op_type,
        {**attributes, "opset": opset},
        None if x is None or x.shape is None else sizes(list(x.shape)),
        None if x is None or x.dtype is None else x.dtype.numpy().name,
        return_indices=any(y.uses() or y.is_graph_output() for y in node.outputs[1:]),
        written=_written(node, attributes, opset, ahead),
        unpools=node.op_type == "MaxUnpool",
        is_global="Global" in node.op_type,
    )
    meant = _meaning(pool, node)
    names = (found.node.name, found.node.doc_string, *found.node.input, *found.node.output)
    if meant and any(isinstance(name, bytes) for name in names):
        return replace(meant, unreadable="its names are not all UTF-8, which ONNX requires")
    if meant and ahead and pads.way(found) and (other := folded(meant, ahead)):
        return replace(meant, folded=other, after_infinity=ahead.value == -math.inf)
    return meant


def _meaning(pool: PoolNode, node: ir.Node) -> PoolNode | None:
    kind = node.op_type
    if pool.shape is None and "kernel_shape" in pool.attributes:
        pool = replace(pool, shape=(None,) * (2 + len(pool.attributes["kernel_shape"])))
    if kind in _REDUCTIONS:
        return None if node.domain else _reduction(pool, node)
    if kind == "ATen" and "pool" not in str(pool.attributes.get("operator")):
        return None
    if node.domain == RUNTIME_DOMAIN and kind in QUANTISED:
        return _on_codes(pool, node)
    if node.domain:
        return replace(pool, unreadable=f"it is an operator of {node.domain}, not of standard ONNX")
    if kind not in _STANDARD:
        return replace(pool, unreadable=f"poolsmith has no description of {kind}")
    return _quantised(pool, node)


def _reduction(pool: PoolNode, node: ir.Node) -> PoolNode | None:
    """The pool that a reduction is, if its axes are spatial or are the channels of planes."""
    axes = pool.attributes.get("axes") or integers(node.inputs[1:2])
    # Wider integers are sizes and ids; and an integer mean truncates, as no pool does.
    codes = node.op_type == "ReduceMax" and pool.dtype in ("int8", "uint8")
    if not axes or not (codes or "float" in (pool.dtype or "float")):
        return None
    if pool.shape is None:
        spatial = sorted(axes) in ([2, 3], [-2, -1])
        return replace(pool, unreadable="the shape of its input is not known") if spatial else None
    rank = len(pool.shape)
    if rank not in (3, 4, 5):
        return None
    chosen, planes = {axis % rank for axis in axes}, _holds_planes(node.inputs[0])
    # One axis, or the last of three, could as well be features: only a convolution's planes tell.
    first = chosen <= set(range(2, rank)) and (planes or len(chosen) == rank - 2 > 1)
    last = chosen == set(range(1, rank - 1)) and rank > 3 and not planes
    # A layer norm takes a mean of features, but nothing takes their maximum.
    across = chosen == {1} and (planes or (rank == 4 and node.op_type != "ReduceMean"))
    if not (first or last or across):
        return None
    keeps = bool(pool.attributes.get("keepdims", 1))
    kind = _REDUCTIONS[node.op_type]
    if not keeps and _leaves_as_it_is(node.outputs[0]):
        pool = replace(pool, written=replace(pool.written, drops_axes=True))
    if rank == 4 and len(chosen) == 1 and _is_shared(node.inputs[0]):
        pool = replace(pool, written=replace(pool.written, shared_input=True))
    return _quantised(as_reduction(pool, kind, chosen, keeps, channels_last=last), node)


def _is_shared(value: ir.Value | None) -> bool:
    """Whether it has a second reader. Some quantisers give each reader a pair of its own."""
    while value is not None and len(value.uses()) == 1 and not value.is_graph_output():
        maker = value.producer()
        value = maker.inputs[0] if maker and maker.op_type in REQUANTISING else None
    return value is not None


def _leaves_as_it_is(value: ir.Value) -> bool:
    """Whether a tensor's shape reaches an output. Elsewhere, compilers merge a Squeeze away."""
    values = {value}
    for _ in range(_FURTHEST_CLUE):
        if any(v.is_graph_output() for v in values):
            return True
        readers = {n for v in values for n in v.consumers() if n.op_type not in _TAKE_ANY_RANK}
        values = {y for reader in readers for y in reader.outputs}
    return False


def _holds_planes(value: ir.Value | None) -> bool:
    """Whether a tensor comes from an operator on (N, C, ...) with its axes where they were."""
    values = {value}
    for _ in range(_FURTHEST_CLUE):
        makers = {maker for v in values if v is not None and (maker := v.producer())}
        if any(maker.op_type in _MAKE_PLANES for maker in makers):
            return True
        values = {v for maker in makers if _keeps_channels(maker) for v in maker.inputs}
    return False


def _keeps_channels(node: ir.Node) -> bool:
    """A reshape does if it only merges or splits the axes after them, as `flatten(2)` does."""
    if node.op_type != "Reshape" or not (x := node.inputs[0]):
        return node.op_type not in _MOVE_AXES
    source, result = (sizes(list(v.shape or ()))[:2] for v in (x, node.outputs[0]))
    return source == result and len(source) == 2 and source[1] is not None


def _on_codes(pool: PoolNode, node: ir.Node) -> PoolNode:
    """One of ONNX Runtime's own pools, which take their scales as inputs."""
    source, result = quant_of(node.inputs[1:3]), quant_of(node.inputs[3:5])
    if source is None or result is None:
        return replace(pool, unreadable="its scales and zero points are not single constants")
    attributes = {name: v for name, v in pool.attributes.items() if name != "opset"}
    channels_last = bool(attributes.pop("channels_last", 0))
    if not pool.is_global:
        attributes |= {"reading": "onnxruntime", "count_overhang": True}
    return replace(
        pool,
        operator=QUANTISED[node.op_type],
        stored_as=node.op_type,
        attributes=attributes,
        input_quant=source,
        output_quant=result,
        channels_last=channels_last,
    )


def _written(
    node: ir.Node, attributes: dict[str, Any], opset: int, ahead: PadAhead | None
) -> Written:
    automatic = attributes.get("auto_pad", "NOTSET") != "NOTSET"
    pads = () if automatic else attributes.get("pads", ())
    pairs = tuple(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=False))
    return Written(
        pairs or None,
        ceil=bool(attributes.get("ceil_mode")),
        auto_pad=automatic,
        storage_order=bool(attributes.get("storage_order")),
        global_lp_opset=opset if node.op_type == "GlobalLpPool" else None,
        default_strides="kernel_shape" in attributes and "strides" not in attributes,
        excludes_padding=node.op_type.endswith("AveragePool")
        and not attributes.get("count_include_pad"),
        pad_ahead=ahead and ahead.pairs[2:],
    )


def _quantised(pool: PoolNode, node: ir.Node) -> PoolNode:
    """A pool between DequantizeLinear and QuantizeLinear is the integer pool that they spell."""
    x, y = node.inputs[0], node.outputs[0]
    before = x.producer() if x is not None else None
    if before is None or len(y.uses()) != 1 or y.is_graph_output() or pool.return_indices:
        return pool
    (after,) = y.consumers()
    kinds = [(end.domain, end.op_type) for end in (before, after)]
    if kinds != [("", "DequantizeLinear"), ("", "QuantizeLinear")]:
        return pool
    source, result = quant_of(before.inputs[1:]), quant_of(after.inputs[1:])
    if source is None or result is None or before.inputs[0] is None:
        return pool
    dtype = before.inputs[0].dtype
    if dtype is None or dtype not in _CODE_TYPES or dtype != after.outputs[0].dtype:
        return pool
    return replace(pool, dtype=dtype.numpy().name, input_quant=source, output_quant=result)
