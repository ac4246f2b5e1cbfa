"""A graph's steps as standard ONNX operators, at any opset from 7, for any graph builder."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

from poolsmith.core.dtypes import Array
from poolsmith.core.quant import Quant
from poolsmith.rewrite.graph import Graph

V = TypeVar("V")


class OnnxWriter(Protocol[V]):
    """Where the nodes go. V is the writer's own handle on a tensor."""

    def node(
        self, op_type: str, inputs: Sequence[V], attributes: dict[str, Any], outputs: int
    ) -> Sequence[V]:
        """Append a node of the default domain. Attributes are ints, floats, strings or int lists."""

    def constant(self, value: Array) -> V:
        """A constant tensor. Before opset 9 it is always of a float type."""


def emit_onnx(
    graph: Graph,
    writer: OnnxWriter[V],
    inputs: Sequence[V],
    opset: int,
    quant: tuple[Quant, Quant] | None = None,
) -> list[V]:
    """Write the graph's nodes, and return its outputs. Lower it `for_format(target, "onnx", opset)`.

    For a pool between DequantizeLinear and QuantizeLinear, lower the integer pool and give the
    two nodes' scales as `quant`. The input and the output are then the float32 tensors next to
    the pool: both nodes stay, and a pair of them is written after every step but the last.
    """
    raise NotImplementedError
