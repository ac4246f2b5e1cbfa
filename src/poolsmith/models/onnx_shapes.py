"""The shapes that an ONNX model's tensors have at run time."""

from collections.abc import Iterator, Mapping

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from poolsmith.core.dtypes import Shape
from poolsmith.models.site import Sizes, compatible, sizes

_LARGEST_SHAPE_TENSOR = 1024


def sizes_of(value: ir.Value) -> Sizes | None:
    return None if value.shape is None else sizes(list(value.shape))


def real_inputs(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if not value.is_initializer()]


def fix_inputs(model: ir.Model, fixed: Mapping[str, Shape]) -> None:
    for value in real_inputs(model):
        if value.name in fixed:
            value.shape = ir.Shape(fixed[value.name])


def computed_values(model: ir.Model) -> Iterator[ir.Value]:
    return (value for node in model.graph.all_nodes() for value in node.outputs)


def inferred(model: ir.Model, fixed: Mapping[str, Shape], *, as_checker: bool = False) -> ir.Model:
    """A copy without functions or large weights, with every shape that can be known.

    A declared shape is often stale, so it is believed only where inference has nothing to say.
    """
    copy = model.clone()
    InlinePass()(copy)
    fix_inputs(copy, fixed)
    _drop_weights(copy)
    for node in () if as_checker else copy.graph.all_nodes():
        _round_as_runtimes_do(node)
    declared = [value.shape for value in computed_values(copy)]
    for value in computed_values(copy):
        value.shape = None
    result = _infer(copy)
    static = all(v.shape is not None and v.shape.is_static() for v in real_inputs(copy))
    restored = False
    for value, shape in zip(computed_values(result), declared, strict=True):
        known = sizes_of(value)
        if shape is not None and (
            known is None or (static and None in known and compatible(known, sizes(list(shape))))
        ):
            value.shape, restored = shape, True
    return _infer(result) if restored else result


def correct_declared(model: ir.Model) -> None:
    """Mend declared shapes that counted a window which no runtime makes, now that it is gone."""
    stale = _contradicted(model, inferred(model, {}))
    if stale:
        # Where a node in ceil mode remains, ONNX's checker still expects the old shape.
        for value in stale.keys() & _contradicted(model, inferred(model, {}, as_checker=True)):
            value.shape = stale[value]


def _contradicted(model: ir.Model, truth: ir.Model) -> dict[ir.Value, ir.Shape]:
    def key(value: ir.Value) -> tuple[str | None, str | None]:
        return value.graph.name if value.graph is not None else None, value.name

    shapes = {key(value): value.shape for value in computed_values(truth)}
    found = {}
    for value in computed_values(model):
        declared, shape = sizes_of(value), shapes.get(key(value))
        if declared and shape is not None and not compatible(declared, sizes(list(shape))):
            found[value] = shape
    return found


def _infer(model: ir.Model) -> ir.Model:
    return ir.from_proto(onnx.shape_inference.infer_shapes(ir.to_proto(model), data_prop=True))


def _drop_weights(model: ir.Model) -> None:
    """Make large initializers inputs, and load the small external ones, which may be shapes."""
    graph = model.graph
    for value in list(graph.initializers.values()):
        tensor = value.const_value
        assert tensor is not None and value.name is not None
        if tensor.nbytes > _LARGEST_SHAPE_TENSOR:
            del graph.initializers[value.name]
            value.const_value, value.shape, value.dtype = None, tensor.shape, tensor.dtype
            if not value.is_graph_input():
                graph.inputs.append(value)
        elif isinstance(tensor, ir.ExternalTensor):
            value.const_value = ir.tensor(tensor.numpy().copy(), name=value.name)


def _round_as_runtimes_do(node: ir.Node) -> None:
    """Restate `ceil_mode` as end padding: before opset 22, inference counts a window too many."""
    attributes = node.attributes
    if node.domain or not node.op_type.endswith("Pool") or not attributes.get_int("ceil_mode"):
        return
    del attributes["ceil_mode"]
    if attributes.get_string("auto_pad", "NOTSET") != "NOTSET":
        return
    kernel = attributes.get_ints("kernel_shape", ())
    rank = len(kernel)
    pads = list(attributes.get_ints("pads", [0] * 2 * rank))
    strides = attributes.get_ints("strides", [1] * rank)
    dilations = attributes.get_ints("dilations", [1] * rank)
    ends = []
    for end, k, stride, dilation in zip(pads[rank:], kernel, strides, dilations, strict=False):
        reach = (k - 1) * dilation
        ends.append(min(end + stride - 1, reach) if end <= reach else end - 1)
    attributes["pads"] = ir.AttrInt64s("pads", pads[:rank] + ends)
