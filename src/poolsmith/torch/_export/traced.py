"""Reading and writing the graph of the TorchScript exporter (`dynamo=False`)."""

from collections.abc import Sequence
from typing import Any

import torch

from poolsmith.core.dtypes import Array


def known_lengths(value: Any, rank: int = 1) -> Sequence[int | None]:
    """What the TorchScript exporter knows of a shape: None for each axis that may vary."""
    known = value.type().varyingSizes() if isinstance(value.type(), torch.TensorType) else None
    return [None] * rank if known is None else known


def _measured(value: Any) -> tuple[Any, int] | None:
    """The tensor and the axis, if a traced value is `size(axis)`."""
    node = value.node()
    if node.kind() == "onnx::Squeeze":  # `size(-1)` is a slice to the end
        node = next(node.inputs()).node()
    if node.kind() not in ("onnx::Gather", "onnx::Slice"):
        return None
    source, index = (entry.node() for entry in list(node.inputs())[:2])
    if (source.kind(), index.kind()) != ("onnx::Shape", "onnx::Constant"):
        return None
    if index.t("value").numel() != 1:
        return None
    return source.input(), int(index.t("value"))


def is_constant(value: Any) -> bool:
    """Whether a traced value is computed from nothing but constants and fixed lengths."""
    kind, inputs = value.node().kind(), list(value.node().inputs())
    if measured := _measured(value):
        onward = known_lengths(measured[0])[measured[1] :]
        return bool(onward) and None not in onward[: None if kind == "onnx::Slice" else 1]
    return kind == "onnx::Constant" or (bool(inputs) and all(map(is_constant, inputs)))


def is_length(value: Any, x: Any, axis: int) -> bool:
    """Whether a value that in the example is the length of an axis of x, is so at every size."""
    if isinstance(value, int) or is_constant(value):
        return known_lengths(x, axis + 1)[axis] is not None
    if not (measured := _measured(value)):
        return False
    source, measured_axis = measured
    # Shape inference gives two axes one symbol only if it knows them to be equal.
    theirs, ours = source.type().symbolic_sizes(), x.type().symbolic_sizes()
    return bool(theirs and ours and theirs[measured_axis] == ours[axis])


class TracedWriter:
    def __init__(self, graph: Any) -> None:
        self._graph = graph

    def node(
        self, op_type: str, inputs: Sequence[Any], attributes: dict[str, Any], outputs: int
    ) -> Sequence[Any]:
        suffixes = {float: "f", str: "s"}
        typed = {f"{key}_{suffixes.get(type(v), 'i')}": v for key, v in attributes.items()}
        made = self._graph.op(op_type, *inputs, outputs=outputs, **typed)
        return made if outputs > 1 else [made]

    def constant(self, value: Array) -> Any:
        tensor = torch.tensor(value.tolist(), dtype=getattr(torch, value.dtype.name))
        return self._graph.op("Constant", value_t=tensor)
