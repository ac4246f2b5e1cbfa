"""ONNX Runtime, for `legalize --verify`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from poolsmith.core.dtypes import Array, DType
from poolsmith.core.errors import PoolingError, import_extra
from poolsmith.models.onnx.shapes import input_sizes
from poolsmith.models.pool_node import DynamicShape


class OnnxRuntime:
    name = "ONNX Runtime"

    def __init__(self, model: onnx.ModelProto) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        self._library = import_extra("onnxruntime", "onnx")
        types = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
        inputs = {}
        for name, shape in input_sizes(model).items():
            if shape is None or not types[name]:
                raise PoolingError(f"cannot verify: the input {name!r} has no shape; give --shape")
            inputs[name] = shape, helper.tensor_dtype_to_np_dtype(types[name])
        self.inputs: Mapping[str, tuple[DynamicShape, DType]] = inputs

    def run(self, path: Path, inputs: Mapping[str, Array]) -> dict[str, Any]:
        options = self._library.SessionOptions()
        options.log_severity_level = 4  # what it logs, it also raises
        # Otherwise its own fusions would differ between the two models too.
        options.graph_optimization_level = self._library.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = self._library.InferenceSession(path, options, ["CPUExecutionProvider"])
        outputs = zip(session.get_outputs(), session.run(None, dict(inputs)), strict=True)
        return {value.name: y for value, y in outputs}
