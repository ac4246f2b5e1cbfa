"""The pools of an ONNX model."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir

from poolsmith.core.errors import PoolingError
from poolsmith.dialects.frameworks.onnx import READINGS
from poolsmith.models.checker import Checker
from poolsmith.models.onnx import data, shapes, splice
from poolsmith.models.onnx.conversion import at_opset
from poolsmith.models.onnx.graphs import Found, inlined, nodes, opset_of, refuse_bloat
from poolsmith.models.onnx.guard import refuse_harm
from poolsmith.models.onnx.isolation import isolated
from poolsmith.models.onnx.pads import PadRemover
from poolsmith.models.onnx.pools import may_pool, pool_node_of
from poolsmith.models.onnx.runtime import OnnxRuntime
from poolsmith.models.onnx.stand_ins import stand_in
from poolsmith.models.options import Options
from poolsmith.models.pool_node import PoolNode, fixed_inputs, reading
from poolsmith.models.verdict import Growth, Verdict, applied, rewrites
from poolsmith.rewrite import Graph, Target, for_opset

OLDEST_OPSET = 7

# With no handler, Python prints onnx-ir's warnings, and the model's names in them, as they are.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


class OnnxFile:
    format = "onnx"

    def __init__(self, path: Path, options: Options) -> None:
        self._path = path
        with reading(path, "ONNX"):
            self._model = model = onnx.ModelProto.FromString(path.read_bytes())
            self._opset = _opset(model, path)
            refuse_bloat(model)
            self._data_files = data.data_files(model, path)
            shapes.fix_inputs(model, fixed_inputs(options.shape, shapes.input_sizes(model)))
            self._found = _candidates(model)
            self.quantised = any(found.node.op_type == "QuantizeLinear" for found in nodes(model))
            self._readings = [options.reading] if options.reading else self._distinct_readings()
            views = [self._read_as(name) for name in self._readings]
            pools = [_agreed(*(pool for pool, _ in same)) for same in zip(*views, strict=True)]
        self._numbers = [number for number, pool in enumerate(pools) if pool]
        """Of each pool, among the candidates."""
        self._resolved = [views[0][number][1] for number in self._numbers]
        self.pool_nodes: Sequence[PoolNode] = [pool for pool in pools if pool]

    def _distinct_readings(self) -> list[str]:
        """Both, unless they give every node the same shape."""
        differ = any(
            found.calls or stand_in(found.node, "spec") != stand_in(found.node, "onnxruntime")
            for found in self._found
        )
        return list(READINGS) if differ else ["spec"]

    def _read_as(self, name: str) -> list[tuple[PoolNode | None, ir.Node]]:
        if not self._found:
            return []
        resolved = ir.from_proto(shapes.inferred(self._model, self._path, name)).graph.all_nodes()
        pairs = zip(self._found, filter(may_pool, resolved), strict=True)
        pads = PadRemover()
        return [(pool_node_of(found, node, self._opset, pads), node) for found, node in pairs]

    def sources(self) -> list[Path]:
        return [self._path, *self._data_files]

    def destinations(self, output: Path) -> list[Path]:
        return [output, data.data_path(output)] if self._data_files else [output]

    def narrowed(self, target: Target) -> Target:
        return for_opset(target, self._opset_for(target))

    def _opset_for(self, target: Target) -> int:
        return min(self._opset, target.newest_opset or self._opset)

    def remarks(self, target: Target) -> list[str]:
        if (newest := self._opset_for(target)) == self._opset:
            return []
        return [
            f"the model has opset {self._opset}, but the tools for {target.name} load at most "
            f"{newest}, to which legalize converts it"
        ]

    def rehearse(self, pool_node: PoolNode, graph: Graph) -> Growth:
        return splice.rehearse(graph, pool_node, self._opset)

    def isolated(self, number: int, graph: Graph | None, target: Target) -> bytes:
        pool, node = self.pool_nodes[number], self._resolved[number]
        model = isolated(pool, node, graph, self._opset, quantised=self.quantised)
        return bytes(self._loadable(model, target).SerializeToString())

    def _loadable(self, model: onnx.ModelProto, target: Target) -> onnx.ModelProto:
        opset = self._opset_for(target)
        return model if opset == self._opset else at_opset(model, opset)

    def runtime(self) -> OnnxRuntime:
        return OnnxRuntime(self._model)

    def save(self, checker: Checker, output: Path) -> list[Verdict]:
        verdicts, model = list(map(checker.verdict, self.pool_nodes)), self._model
        if graphs := rewrites(verdicts):
            # A rewrite suits one caller's shapes, so it cannot stand in a shared function.
            calls = {call for n in graphs for call in self._found[self._numbers[n]].calls}
            model = inlined(model, calls)
            found = _candidates(model)
            splice.OnnxSplicer(model, self._opset).replace_all(
                [
                    (found[self._numbers[n]], graph, self.pool_nodes[n])
                    for n, graph in graphs.items()
                ]
            )
            written = [self.pool_nodes[number].written for number in graphs]
            if any(w.ceil or w.auto_pad for w in written):
                shapes.correct_declared(model, self._path, self._readings[-1])
        if (model := self._loadable(model, checker.target)) is not self._model:
            refuse_harm(self._model, model, self._path, self._readings)
        data.save(model, self._path, output)
        return applied(verdicts)


def _opset(model: onnx.ModelProto, path: Path) -> int:
    if not model.HasField("graph") or not model.opset_import:
        raise ValueError("it has no graph or no opset")
    opset = opset_of(model)
    if opset is not None and opset < OLDEST_OPSET:
        raise PoolingError(
            f"{path} has opset {opset}: the oldest that poolsmith reads is {OLDEST_OPSET}; "
            "raise it with onnx.version_converter"
        )
    return opset or OLDEST_OPSET


def _candidates(model: onnx.ModelProto) -> list[Found]:
    return [found for found in nodes(model) if may_pool(found.node)]


def _agreed(pool: PoolNode | None, other: PoolNode | None = None) -> PoolNode | None:
    """A length that depends on how an earlier node is read is as good as dynamic."""
    if pool is None or other is None or pool.shape == other.shape:
        return pool
    if pool.shape is None or other.shape is None or len(pool.shape) != len(other.shape):
        return replace(pool, shape=None)
    pairs = zip(pool.shape, other.shape, strict=True)
    return replace(pool, shape=tuple(a if a == b else None for a, b in pairs))
