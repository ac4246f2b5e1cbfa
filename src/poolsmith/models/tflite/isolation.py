"""One pool of a model, or its rewrite, as a model of its own."""

from copy import copy
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from poolsmith.models.tflite.pools import Located
from poolsmith.models.tflite.splice import TFLiteSplicer
from poolsmith.rewrite import Graph

_ASSUMED_SCALE = 1 / 16


def isolated(model: Any, found: Located, graph: Graph | None) -> Any:
    subgraph, old, node, _ = found.as_read_by(graph) if graph else found
    tensors = [copy(subgraph.tensors[number]) for number in (*old.inputs, *old.outputs)]
    buffers = [schema.BufferT(), *(model.buffers[t.buffer] for t in tensors[1:-1])]
    for number, tensor in enumerate(tensors):
        tensor.buffer = number % len(buffers)
    op, last = copy(old), len(tensors) - 1
    op.opcodeIndex, op.inputs, op.outputs, op.debugMetadataIndex = 0, list(range(last)), [last], -1
    main = schema.SubGraphT(tensors, [0], [last], [op], "main")
    alone = schema.ModelT(
        model.version, [model.operatorCodes[old.opcodeIndex]], [main], "", buffers
    )
    if graph is not None:
        TFLiteSplicer(alone).replace(main, op, graph, node)
    return alone


def quantise(alone: Any) -> None:
    """Make every float tensor int8, at one scale. A compiler's placement needs no better."""
    for tensor in alone.subgraphs[0].tensors:
        if tensor.type != schema.TensorType.FLOAT32:
            continue
        tensor.type = schema.TensorType.INT8
        tensor.quantization = schema.QuantizationParametersT(scale=[_ASSUMED_SCALE], zeroPoint=[0])
        if tensor.buffer:
            values = np.frombuffer(bytes(alone.buffers[tensor.buffer].data), "<f4")
            codes = np.clip(values / _ASSUMED_SCALE, -128, 127).astype(np.int8)
            tensor.buffer = len(alone.buffers)
            alone.buffers.append(schema.BufferT(data=codes.view(np.uint8)))
