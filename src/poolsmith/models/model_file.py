"""What every format's reader offers."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from poolsmith.core.dtypes import Array, DType
from poolsmith.models.checker import Checker
from poolsmith.models.pool_node import DynamicShape, PoolNode
from poolsmith.models.verdict import Growth, Verdict
from poolsmith.rewrite import Graph, Target


class Runtime(Protocol):
    """A format's usual runtime. It raises whatever that raises."""

    name: str
    inputs: Mapping[str, tuple[DynamicShape, DType]]

    def run(self, path: Path, inputs: Mapping[str, Array]) -> dict[str, Any]:
        """The outputs of the model, or of a rewritten copy, by name: arrays, or lists of them."""


class ModelFile(Protocol):
    """Made from a path and the `Options`."""

    format: str
    pool_nodes: Sequence[PoolNode]
    quantised: bool
    """Whether it marks tensors to be quantised, so that a compiler may quantise the others too."""

    def sources(self) -> Collection[Path]:
        """Every file that the model is stored in."""

    def destinations(self, output: Path) -> Collection[Path]:
        """Every file that `save` writes."""

    def narrowed(self, target: Target) -> Target:
        """The target, less the pools and steps that this file cannot spell."""

    def remarks(self, target: Target) -> Sequence[str]:
        """What keeps the target's tools from the file as a whole, whatever its pools.

        `save` mends it.
        """

    def rehearse(self, pool_node: PoolNode, graph: Graph) -> Growth | None:
        """Raise a PoolingError if this file cannot hold the graph in the node's place."""

    def save(self, checker: Checker, output: Path) -> list[Verdict]:
        """Write the model with the checker's rewrites, and say what became of each node."""

    def isolated(self, number: int, graph: Graph | None, target: Target) -> bytes:
        """A model of one node alone, or of its rewrite, for a vendor's compiler to judge."""

    def runtime(self) -> Runtime: ...
