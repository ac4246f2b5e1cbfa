"""The pools of a TFLite model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from poolsmith.core.atomic import replacing
from poolsmith.core.errors import PoolingError
from poolsmith.models.checker import Checker
from poolsmith.models.options import Options
from poolsmith.models.pool_node import FOLDED_PAD, PoolNode, reading
from poolsmith.models.tflite import flatbuffer
from poolsmith.models.tflite.flatbuffer import text
from poolsmith.models.tflite.isolation import isolated, quantise
from poolsmith.models.tflite.pools import located_pools
from poolsmith.models.tflite.runtime import LiteRT, fix_shapes
from poolsmith.models.tflite.splice import TFLiteSplicer, drop_if_unread
from poolsmith.models.verdict import Growth, Verdict, applied, rewrites
from poolsmith.rewrite import Graph, Target, for_format

# These entries list tensors or operators by number, so new ones would make them wrong.
_NUMBERED_METADATA = ("OfflineMemoryAllocation", "model_control_dependencies")


class TFLiteFile:
    format, quantised = "tflite", False

    def __init__(self, path: Path, options: Options) -> None:
        self._path, self._assume = path, options.assume
        with reading(path, "TFLite"):
            self._data = path.read_bytes()
            self._model = flatbuffer.unpack(self._data)
            self._fixed = fix_shapes(self._model, self._data, options.shape)
            self._pools = list(located_pools(self._model))
        self.pool_nodes: Sequence[PoolNode] = [found.node for found in self._pools]

    def sources(self) -> list[Path]:
        return [self._path]

    def destinations(self, output: Path) -> list[Path]:
        return [output]

    def narrowed(self, target: Target) -> Target:
        return for_format(target, self.format)

    def remarks(self, target: Target) -> list[str]:
        return []

    def rehearse(self, pool_node: PoolNode, graph: Graph) -> Growth:
        for entry in self._model.metadata or ():
            if text(entry.name) in _NUMBERED_METADATA:
                raise PoolingError(
                    f"the model's {text(entry.name)} metadata would no longer fit it: "
                    "legalize the model before the tool that adds this"
                )
        if pool_node.written.minimum:
            raise PoolingError("a minimum is rewritten only in ONNX")
        found = next(found for found in self._pools if pool_node.kind in _kinds(found.node))
        if found.node.kind != pool_node.kind:
            graph = replace(graph, rules=(FOLDED_PAD,))
        before, after = (isolated(self._model, found, steps) for steps in (None, graph))
        added = len(flatbuffer.pack(after)) - len(flatbuffer.pack(before))
        return Growth(len(after.subgraphs[0].operators), max(added, 0))

    def isolated(self, number: int, graph: Graph | None, target: Target) -> bytes:
        alone = isolated(self._model, self._pools[number], graph)
        if self._assume:
            quantise(alone)
        return flatbuffer.pack(alone)

    def runtime(self) -> LiteRT:
        return LiteRT(self._model)

    def save(self, checker: Checker, output: Path) -> list[Verdict]:
        verdicts = list(map(checker.verdict, self.pool_nodes))
        graphs, splicer = rewrites(verdicts), TFLiteSplicer(self._model)
        for number, graph in graphs.items():
            found = self._pools[number]
            subgraph, op, node, _ = found.as_read_by(graph)
            found.op.inputs = op.inputs
            splicer.replace(subgraph, found.op, graph, node)
            if op is not found.op:
                drop_if_unread(subgraph, found.pad)
        with replacing(output) as partial:
            if graphs or self._fixed:
                partial.write_bytes(flatbuffer.pack(self._model))
                flatbuffer.copy_attachments(self._data, partial)
            else:
                partial.write_bytes(self._data)
        return applied(verdicts)


def _kinds(node: PoolNode) -> list[str]:
    return [each.kind for each in (node, node.folded) if each]
