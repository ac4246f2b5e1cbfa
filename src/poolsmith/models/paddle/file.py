"""The pools of a Paddle model."""

import re
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import NoReturn

from poolsmith.core.dtypes import Array
from poolsmith.core.errors import PoolingError
from poolsmith.core.quant import Quant
from poolsmith.dialects.frameworks.paddle import PoolNd
from poolsmith.models.checker import Checker
from poolsmith.models.options import Options
from poolsmith.models.paddle import program as paddle_program
from poolsmith.models.paddle import rknpu, shapes
from poolsmith.models.paddle.program import Op, PaddleTensor
from poolsmith.models.pool_node import PoolNode, fixed_inputs, reading
from poolsmith.models.verdict import Verdict
from poolsmith.rewrite import Graph, Target, Written

_POOL = re.compile(r"(?P<lp>lp_)?(?P<max>max_)?(?P<name>pool[23]d)(_with_index)?")
_FAKE_QUANTISER = "fake_quantize_dequantize_moving_average_abs_max"
_LARGEST_CODE = 127


class PaddleFile:
    format, quantised = "paddle", False

    def __init__(self, path: Path, options: Options) -> None:
        self._path, self._weights_path = path, path.with_suffix(".pdiparams")
        is_json = path.suffix.lower() == ".json"
        with reading(path, "a Paddle program"):
            read = paddle_program.read_json if is_json else paddle_program.read_pdmodel
            self._program = program = read(path.read_bytes())
            inputs = {name: program.tensors[name].shape for name in program.inputs}
            fixed = fixed_inputs(options.shape, inputs)
            for name, lengths in fixed.items():
                program.tensors[name].shape = lengths
            if fixed:
                shapes.propagate(program, self._pool_node)
            self._ops = [op for op in program.ops if re.search("pool|^roi_align", op.kind)]
            self.pool_nodes: Sequence[PoolNode] = [
                self._quantised(self._pool_node(op), op) for op in self._ops
            ]

    def sources(self) -> list[Path]:
        return [path for path in (self._path, self._weights_path) if path.exists()]

    def destinations(self, output: Path) -> list[Path]:
        return [output]

    def narrowed(self, target: Target) -> Target:
        return target

    def remarks(self, target: Target) -> list[str]:
        return []

    def rehearse(self, pool_node: PoolNode, graph: Graph) -> None:
        """JSON can hold any step."""

    def isolated(self, number: int, graph: Graph | None, target: Target) -> bytes:
        raise PoolingError("--judge: no vendor's compiler can be asked about a Paddle model")

    def runtime(self) -> NoReturn:
        raise PoolingError(
            "--verify: a Paddle model's pools become RKNPU nodes, which nothing runs"
        )

    def save(self, checker: Checker, output: Path) -> list[Verdict]:
        pools = [
            rknpu.Placed(pool_node, op.inputs[0], op.outputs[0], self._tensor(op.outputs[0]).shape)
            for pool_node, op in zip(self.pool_nodes, self._ops, strict=True)
        ]
        return rknpu.save(pools, checker, self._path.name, output)

    def _tensor(self, name: str) -> PaddleTensor:
        return self._program.tensors.get(name, PaddleTensor())

    def _pool_node(self, op: Op) -> PoolNode:
        x, parts = self._tensor(op.inputs[0]), _POOL.fullmatch(op.kind)
        pool_node = PoolNode(
            op.outputs[0], op.scope, "paddle", op.kind, shape=x.shape, dtype=x.dtype
        )
        if parts is None or parts["lp"]:
            unreadable = f"poolsmith has no description of Paddle's {op.kind}"
            return replace(pool_node, unreadable=unreadable, unpools=op.kind.startswith("unpool"))
        given = {"ksize": op.attributes.get("kernel_size"), **op.attributes}
        attributes = {f.name: given[f.name] for f in fields(PoolNd) if f.name in given}
        if parts["max"]:
            attributes["pooling_type"] = "max"
        if attributes["ksize"] is None:
            return replace(pool_node, unreadable="its window is computed as the model runs")
        to_one_cell = attributes.get("adaptive") and set(attributes["ksize"]) == {1}
        return replace(
            pool_node,
            is_global=bool(attributes.get("global_pooling") or to_one_cell),
            operator=parts["name"],
            attributes=attributes,
            return_indices=any(self._readers(name) for name in op.outputs[1:]),
            written=Written(ceil=bool(attributes.get("ceil_mode"))),
        )

    def _readers(self, name: str) -> list[Op]:
        return [op for op in self._program.ops if name in op.inputs]

    def _quantised(self, pool_node: PoolNode, op: Op) -> PoolNode:
        """The int8 pool, if the model gives a range for both its input and its output."""
        x, y = op.inputs[0], op.outputs[0]
        maker = next((other for other in self._program.ops if x in other.outputs), None)
        ranges = [self._range(maker), self._range(op)]
        for reader in self._readers(y):
            if reader.kind in ("quantize_linear", _FAKE_QUANTISER):
                ranges[1] = self._range(reader)
        if ranges[0] is None or ranges[1] is None:
            return pool_node
        try:
            source, result = (Quant(limit / _LARGEST_CODE) for limit in (ranges[0], ranges[1]))
        except PoolingError as error:
            return replace(pool_node, unreadable=str(error))
        return replace(pool_node, dtype="int8", input_quant=source, output_quant=result)

    def _range(self, op: Op | None) -> float | None:
        """The magnitude that the code 127 stands for in the operator's output."""
        if op is None or op.attributes.get("bit_length", 8) != 8:
            return None
        if op.kind in ("quantize_linear", "dequantize_linear", _FAKE_QUANTISER):
            stored = self._scales.get(op.inputs[1])
            return float(stored[0]) if stored is not None and stored.size == 1 else None
        threshold = op.attributes.get("out_threshold")
        return threshold if isinstance(threshold, float) else None

    @cached_property
    def _scales(self) -> dict[str, Array]:
        wanted = {
            op.inputs[1] for op in self._program.ops if "quantize" in op.kind and op.inputs[1:]
        }
        if not self._weights_path.is_file():
            raise PoolingError(
                f"{self._path} is quantised, and its scales are in {self._weights_path}, "
                "which is missing"
            )
        with reading(self._weights_path, "Paddle weights"):
            return paddle_program.read_weights(self._weights_path, self._program, wanted)
