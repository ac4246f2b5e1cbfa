"""Seeded pools of the sizes that networks use, each as an ONNX model between two convolutions."""

import math
import random
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

_SIDES = (7, 8, 10, 13, 14, 16, 19, 20, 26, 28, 32, 38, 40, 52, 56, 60, 64, 80, 112, 128, 160, 224,
          320)  # fmt: skip
_LENGTHS = (49, 64, 100, 128, 250, 256, 400, 512, 1000, 1024, 1500, 3000, 4096, 8000, 16000)
_CHANNELS = (3, 4, 8, 8, 16, 16, 24, 32, 32, 48, 64, 64, 96, 128, 256, 512, 1024)
_MOST_CELLS = 2**20
_OPERATORS = {
    "MaxPool": 38, "AveragePool": 42, "LpPool": 3, "GlobalAveragePool": 6, "GlobalMaxPool": 5,
    "ReduceMean": 3, "ReduceMax": 3,
}  # fmt: skip


class Case(NamedTuple):
    operator: str
    shape: list[int]
    attributes: dict


def pools(seed, count):
    """Half have the everyday kernels and strides; the others are as large as pyramids have them."""
    rng = random.Random(seed)
    return [_pool(rng) for _ in range(count)]


def _pool(rng):
    (operator,) = rng.choices(list(_OPERATORS), list(_OPERATORS.values()))
    (rank,) = rng.choices((1, 2, 3), (10, 85, 5))
    shape = _shape(rng, rank)
    if operator.startswith("Global"):
        return Case(operator, shape, {})
    if operator.startswith("Reduce"):
        axes = rng.choice([[2], [3], [2, 3], [2, 3]]) if rank == 2 else list(range(2, rank + 2))
        return Case(operator, shape, {"axes": axes})
    large = rank < 3 and rng.random() < 0.5
    dilation = rng.choice((2, 3)) if operator == "MaxPool" and rng.random() < 0.08 else 1
    windows = [_window(rng, (size - 1) // dilation + 1, large) for size in shape[2:]]
    if rng.random() < 0.75:
        windows = [min(windows)] * rank
    kernels, strides = map(list, zip(*windows, strict=True))
    attributes = {"kernel_shape": kernels, "strides": strides}
    padding = rng.random()
    if padding < 0.35:
        attributes["pads"] = [kernel // 2 for kernel in kernels] * 2
    elif padding < 0.45:
        attributes["pads"] = [rng.randrange(kernel // 2 + 1) for kernel in kernels * 2]
    elif padding < 0.5 and dilation == 1 and all(k >= s for k, s in windows):
        attributes["auto_pad"] = "SAME_UPPER"
    if dilation > 1:
        attributes["dilations"] = [dilation] * rank
    if operator == "AveragePool":
        attributes["count_include_pad"] = int(rng.random() < 0.6)
    if (
        "auto_pad" not in attributes
        and rng.random() < 0.15
        and _ceil_is_clear(shape, attributes)
        and operator != "LpPool"
    ):
        attributes["ceil_mode"] = 1
    return Case(operator, shape, attributes)


def _shape(rng, rank):
    if rank == 1:
        sizes = [rng.choice(_LENGTHS)]
    elif rank == 2:
        sizes = [rng.choice(_SIDES) if rng.random() < 0.7 else rng.randint(5, 200) for _ in "HW"]
        sizes = sizes if rng.random() < 0.35 else sizes[:1] * 2
    else:
        sizes = [rng.choice((4, 8, 16)), *[rng.choice((7, 14, 16, 28, 56))] * 2]
    batch = 1 if rng.random() < 0.95 else rng.choice((2, 4))
    fitting = [n for n in _CHANNELS if n <= 8 or batch * n * math.prod(sizes) <= _MOST_CELLS]
    return [batch, rng.choice(fitting), *sizes]


def _window(rng, size, large):
    if not large:
        kernel = min(rng.choice((1, 2, 2, 3, 3, 3, 4, 5, 5, 6, 7)), size)
        return kernel, rng.choice((1, 2, 2, 3, 4, kernel))
    pyramid = max(size // rng.choice((1, 2, 3, 4, 6, 8)), 1)
    kernel = min(rng.choice((rng.randint(2, 17), rng.randint(8, 48), min(pyramid, 128))), size)
    return kernel, rng.choice((1, 2, kernel, kernel, max(kernel // 2, 1), rng.randint(1, 20)))


def _ceil_is_clear(shape, attributes):
    """Runtimes differ on a last window that starts past the input."""
    rank = len(shape) - 2
    pads = attributes.get("pads", [0] * 2 * rank)
    for n, size in enumerate(shape[2:]):
        span = (attributes["kernel_shape"][n] - 1) * attributes.get("dilations", [1] * rank)[n] + 1
        stride = attributes["strides"][n]
        if math.ceil((size + pads[n] + pads[n + rank] - span) / stride) * stride >= size + pads[n]:
            return False
    return True


def model_of(case):
    node = helper.make_node(case.operator, ["x"], ["y"], "pool", **case.attributes)
    channels = 1 if 1 in case.attributes.get("axes", ()) else case.shape[1]
    return between_convolutions([node], case.shape, channels)


def between_convolutions(nodes, shape, result_channels, constants=()):
    """The nodes take x to y. The model's own edges are 4-D: others may need the CPU themselves."""
    batch, channels, *sizes = shape
    weights = np.random.default_rng(0).random((8, channels, *[1] * len(sizes)), np.float32) - 0.5
    values = {"spread": weights.swapaxes(0, 1).copy(), "gather": weights[:, :result_channels]}
    source, result, edge = "input", "output", [batch, 8, *sizes]
    first, last = [], []
    if len(sizes) != 2:
        source, result = "source", "result"
        values["source_shape"] = np.array(edge)
        values["result_shape"] = np.array([0, 0, 1, -1] if len(sizes) == 1 else [0, -1, 1, 1])
        edge = [batch, 8, 1, *sizes] if len(sizes) == 1 else [batch, 8 * sizes[0], *sizes[1:]]
        first = [helper.make_node("Reshape", ["input", "source_shape"], [source], "enter")]
        last = [helper.make_node("Reshape", [result, "result_shape"], ["output"], "leave")]
    graph = helper.make_graph(
        [
            *first,
            helper.make_node("Conv", [source, "spread"], ["x"], "before"),
            *nodes,
            helper.make_node("Conv", ["y", "gather"], [result], "after"),
            *last,
        ],
        "probe",
        [helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, edge)],
        [helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, None)],
        [*(numpy_helper.from_array(value, name) for name, value in values.items()), *constants],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    model = onnx.shape_inference.infer_shapes(model, strict_mode=True)
    if len(sizes) == 3:
        (made,) = (value for value in model.graph.value_info if value.name == result)
        *_, height, width = (length.dim_value for length in made.type.tensor_type.shape.dim)
        (stored,) = (t for t in model.graph.initializer if t.name == "result_shape")
        stored.CopyFrom(numpy_helper.from_array(np.array([0, -1, height, width]), stored.name))
        model.graph.output[0].type.tensor_type.ClearField("shape")
        model = onnx.shape_inference.infer_shapes(model, strict_mode=True)
    return model
