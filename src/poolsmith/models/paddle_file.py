"""The pools of a Paddle model."""

import re
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path

from poolsmith.core.dtypes import Array
from poolsmith.core.errors import PoolingError
from poolsmith.core.quant import Quant
from poolsmith.dialects.paddle import PoolNd
from poolsmith.models import paddle_program, paddle_shapes, rknpu
from poolsmith.models.paddle_program import Op, Tensor
from poolsmith.models.site import ShapeRequest, Site, fixed_inputs, reading
from poolsmith.models.verdict import Judge, Verdict
from poolsmith.rewrite import Graph, Written

_POOL = re.compile(r"(?P<lp>lp_)?(?P<max>max_)?(?P<name>pool[23]d)(_with_index)?")
_FAKE_QUANTISER = "fake_quantize_dequantize_moving_average_abs_max"
_LARGEST_CODE = 127


class PaddleFile:
    format = "paddle"
    opset: int | None = None

    def __init__(self, path: Path, shape: ShapeRequest) -> None:
        self._path, self._weights_path = path, path.with_suffix(".pdiparams")
        is_json = path.suffix.lower() == ".json"
        with reading(path, "a Paddle program"):
            read = paddle_program.read_json if is_json else paddle_program.read_pdmodel
            self._program = program = read(path.read_bytes())
            inputs = {name: program.tensors[name].shape for name in program.inputs}
            fixed = fixed_inputs(shape, inputs)
            for name, lengths in fixed.items():
                program.tensors[name].shape = lengths
            if fixed:
                paddle_shapes.propagate(program, self._site)
            self._ops = [op for op in program.ops if re.search("pool[23]d|^unpool", op.kind)]
            self.sites: Sequence[Site] = [self._quantised(self._site(op), op) for op in self._ops]

    def sources(self) -> list[Path]:
        return [path for path in (self._path, self._weights_path) if path.exists()]

    def destinations(self, output: Path) -> list[Path]:
        return [output]

    def rehearse(self, site: Site, graph: Graph) -> None:
        """JSON can hold any step."""

    def save(self, judge: Judge, output: Path) -> list[Verdict]:
        pools = [
            rknpu.Placed(site, op.inputs[0], op.outputs[0], self._tensor(op.outputs[0]).shape)
            for site, op in zip(self.sites, self._ops, strict=True)
        ]
        return rknpu.save(pools, judge, self._path.name, output)

    def _tensor(self, name: str) -> Tensor:
        return self._program.tensors.get(name, Tensor())

    def _site(self, op: Op) -> Site:
        x, parts = self._tensor(op.inputs[0]), _POOL.fullmatch(op.kind)
        site = Site(op.outputs[0], op.scope, "paddle", op.kind, shape=x.shape, dtype=x.dtype)
        if parts is None or parts["lp"]:
            unreadable = f"poolsmith has no description of Paddle's {op.kind}"
            return replace(site, unreadable=unreadable, unpools=op.kind.startswith("unpool"))
        given = {"ksize": op.attributes.get("kernel_size"), **op.attributes}
        attributes = {f.name: given[f.name] for f in fields(PoolNd) if f.name in given}
        if parts["max"]:
            attributes["pooling_type"] = "max"
        if attributes["ksize"] is None:
            return replace(site, unreadable="its window is computed as the model runs")
        to_one_cell = attributes.get("adaptive") and set(attributes["ksize"]) == {1}
        return replace(
            site,
            is_global=bool(attributes.get("global_pooling") or to_one_cell),
            operator=parts["name"],
            attributes=attributes,
            return_indices=any(self._readers(name) for name in op.outputs[1:]),
            written=Written(ceil=bool(attributes.get("ceil_mode"))),
        )

    def _readers(self, name: str) -> list[Op]:
        return [op for op in self._program.ops if name in op.inputs]

    def _quantised(self, site: Site, op: Op) -> Site:
        """The int8 pool, if the model gives a range for both its input and its output."""
        x, y = op.inputs[0], op.outputs[0]
        maker = next((other for other in self._program.ops if x in other.outputs), None)
        ranges = [self._range(maker), self._range(op)]
        for reader in self._readers(y):
            if reader.kind in ("quantize_linear", _FAKE_QUANTISER):
                ranges[1] = self._range(reader)
        if ranges[0] is None or ranges[1] is None:
            return site
        try:
            source, result = (Quant(limit / _LARGEST_CODE) for limit in (ranges[0], ranges[1]))
        except PoolingError as error:
            return replace(site, unreadable=str(error))
        return replace(site, dtype="int8", input_quant=source, output_quant=result)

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
