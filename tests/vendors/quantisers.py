"""Float models as QDQ models, in the two forms that users have."""

import logging
import os
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def by_onnxruntime(model, activations="QInt8"):
    """ONNX Runtime's own quantiser, on one seeded sample."""
    from onnxruntime import quantization

    (x,) = model.graph.input
    shape = [length.dim_value for length in x.type.tensor_type.shape.dim]
    samples = iter([{x.name: np.random.default_rng(0).random(shape, np.float32) - 0.3}])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(samples, None)

    logging.disable(logging.WARNING)  # its advice to pre-process each model
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, result = Path(folder, "float.onnx"), Path(folder, "qdq.onnx")
            onnx.save(model, source)
            kind = quantization.QuantType[activations]
            quantization.quantize_static(source, result, Reader(), activation_type=kind)
            return onnx.load(result)
    finally:
        logging.disable(logging.NOTSET)


def as_trained(model):
    """The nodes that PyTorch exports for its fake quantisers, placed as in FX mode.

    Activations are uint8, weights stay floats ahead of their own pair, and only a convolution
    changes the scale.
    """
    result, scales = onnx.ModelProto(), {}
    result.CopyFrom(model)
    graph = result.graph
    graph.ClearField("node")

    def faked(source, name, scale, zero):
        operands = [f"{name}_scale", f"{name}_zero"]
        for operand, value in zip(operands, (np.float32(scale), zero), strict=True):
            tensor = numpy_helper.from_array(np.array(value))
            graph.node.append(helper.make_node("Constant", [], [operand], value=tensor))
        codes = f"{name}_codes"
        graph.node.append(helper.make_node("QuantizeLinear", [source, *operands], [codes]))
        graph.node.append(helper.make_node("DequantizeLinear", [codes, *operands], [name]))
        scales[name] = scale
        return name

    x = graph.input[0].name
    renamed = {x: faked(x, f"{x}_faked", 0.02, np.uint8(128))}
    for node in model.graph.node:
        made = graph.node.add()
        made.CopyFrom(node)
        made.input[0] = renamed.get(node.input[0], node.input[0])
        scale, made.output[0] = scales[made.input[0]], f"{node.output[0]}_float"
        if node.op_type == "Conv":
            graph.node.pop()
            made.input[1] = faked(node.input[1], f"{node.input[1]}_faked", 0.004, np.int8(0))
            graph.node.append(made)
            scale *= 1.5
        faked(made.output[0], node.output[0], scale, np.uint8(128))
    return result
