"""A Paddle model's pools as RKNPU nodes, in JSON."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from poolsmith.core.atomic import replacing
from poolsmith.core.dtypes import Shape
from poolsmith.core.pool import Max
from poolsmith.core.quant import Quant
from poolsmith.dialects.definition import Call
from poolsmith.dialects.rknpu import RknpuPool
from poolsmith.models.site import Site, Sizes
from poolsmith.models.verdict import Judge, Verdict, stand_ins
from poolsmith.rewrite import Grade, Graph, Pooling, Scale, Step

VERSION = 1

_OPS = {"transpose": "PERMUTE", "scale": "MULTIPLY"}
_TO_FIRST, _TO_LAST = (0, 3, 1, 2), (0, 2, 3, 1)


class Placed(NamedTuple):
    """A pool and the tensors on either side of it."""

    site: Site
    input: str
    output: str
    output_shape: Sizes | None


def save(pools: Sequence[Placed], judge: Judge, model: str, output: Path) -> list[Verdict]:
    tensors: dict[str, dict[str, Any]] = {}
    verdicts, entries = [], []
    for pool in pools:
        verdict, nodes = _Writer(pool, tensors).convert(judge)
        verdicts.append(verdict)
        entries.append(
            {
                "name": pool.site.name,
                "input": pool.input,
                "output": pool.output,
                "status": verdict.status,
                "reason": verdict.reason,
                "nodes": nodes,
            }
        )
    document = {
        "format": "poolsmith-rknpu",
        "version": VERSION,
        "model": model,
        "tensors": tensors,
        "pools": entries,
    }
    with replacing(output) as partial:
        partial.write_text(json.dumps(document, indent=2, allow_nan=False) + "\n")
    return verdicts


def _attributes(
    is_max: bool, kernel: Shape, stride: Shape, pads: Sequence[Sequence[int]], ceil: bool = False
) -> dict[str, Any]:
    """From Paddle's (h, w) order to the (w, h) of Paddle-Lite's later driver."""
    return {
        "pool_type": "POOLING_MAX" if is_max else "POOLING_AVG",
        "ksize": list(kernel[::-1]),
        "stride": list(stride[::-1]),
        "pad": [side for pair in pads[::-1] for side in pair],
        "pad_type": "AUTO",
        "round_type": "ROUND_CEIL" if ceil else "ROUND_FLOOR",
        "global_pooling": False,
    }


def _explicit(given: Mapping[str, Any]) -> dict[str, Any] | None:
    """Paddle's attributes, if they state the window and the pads without the input's size."""
    algorithm = given.get("padding_algorithm")
    if algorithm == "SAME" or given.get("adaptive") or given.get("global_pooling"):
        return None
    sides = [0, 0] if algorithm == "VALID" else given.get("paddings", [0, 0])
    pads = [sides[:2], sides[2:]] if len(sides) == 4 else [[side] * 2 for side in sides]
    is_max, stride = given["pooling_type"] == "max", given.get("strides", [1, 1])
    return _attributes(is_max, given["ksize"], stride, pads, bool(given.get("ceil_mode")))


def _implied(site: Site) -> dict[str, Any] | None:
    """A global or SAME pool, left for the NPU to size. Where it can, the driver states numbers."""
    given = site.attributes
    is_max, pads = given["pooling_type"] == "max", [(0, 0)] * 2
    if site.is_global:
        return _attributes(is_max, (1, 1), (1, 1), pads) | {"global_pooling": True}
    if given.get("adaptive") or given.get("ceil_mode"):
        return None
    stride = given.get("strides", [1, 1])
    return _attributes(is_max, given["ksize"], stride, pads) | {"pad_type": "SAME"}


class _Writer:
    """The nodes of one pool. Its tensors go into a table that all pools share."""

    def __init__(self, pool: Placed, tensors: dict[str, dict[str, Any]]) -> None:
        self._pool, self._site, self._tensors = pool, pool.site, tensors
        self._channels_last = str(pool.site.attributes.get("data_format")).endswith("C")
        self._nodes: list[dict[str, Any]] = []
        self._made = 0
        self._declare(pool.input, pool.site.shape, pool.site.input_quant)
        self._declare(pool.output, pool.output_shape, pool.site.output_quant)

    def convert(self, judge: Judge) -> tuple[Verdict, list[dict[str, Any]]]:
        verdict = judge.verdict(self._site)
        if verdict.status == "legal" and (attributes := self._for_any_size(judge)) is not None:
            self._add_pool(attributes, self._pool.input, self._pool.output)
            return self._hedged(replace(verdict, status="converted")), self._nodes
        if verdict.status == "legal":
            verdict = judge.rewrite(verdict, stand_ins(self._site)[0])
        if verdict.status != "rewritable" or verdict.graph is None:
            return replace(verdict, status="cpu"), []
        self._add_graph(verdict.graph)
        if verdict.graph.dynamic >= {0, *self._site.describe(verdict.graph.inputs[0].shape).axes}:
            verdict = replace(verdict, status="converted")
        else:
            verdict = replace(verdict, status="rebuild_when_shape_changes")
        return self._hedged(verdict), self._nodes

    def _for_any_size(self, judge: Judge) -> dict[str, Any] | None:
        """The pool's own attributes as one POOL, if they are legal and sure at every size."""
        site = self._site
        free = replace(site, shape=(None,) * len(site.shape or ()))
        if judge.verdict(free).status != "legal":
            return None
        fixed = None not in (site.shape or ())[slice(1, 3) if self._channels_last else slice(2, 4)]
        attributes = _explicit(site.attributes) or (None if fixed else _implied(site))
        if attributes is None:
            return None
        for shape in (*stand_ins(site), *stand_ins(free)):
            call = Call.checked(_permuted(shape, _TO_FIRST) if self._channels_last else shape)
            if RknpuPool(**attributes).doubts(call):
                return None
        return attributes

    def _hedged(self, verdict: Verdict) -> Verdict:
        """The proof covers windows and divisors; how the chip rounds is not published."""
        site = self._site
        keeps_codes = site.input_quant == site.output_quant
        if site.dtype != "int8" or (site.attributes["pooling_type"] == "max" and keeps_codes):
            return verdict
        doubt = "RKNPU's integer rounding is unconfirmed"
        graph = verdict.graph and replace(verdict.graph, grade=Grade("unproven", reason=doubt))
        return replace(verdict, graph=graph, reason=f"the windows are equal, but {doubt}")

    def _add_graph(self, graph: Graph) -> None:
        names = {graph.outputs[0]: self._pool.output, 0: self._pool.input}
        for step, inputs, (value,) in graph.nodes:
            if value not in names:
                site = self._site
                quant = site.output_quant if value in graph.requantised else site.input_quant
                names[value] = self._fresh(graph.signatures[value], quant)
            if isinstance(step, Pooling):
                is_max = isinstance(step.reduction, Max)
                attributes = _attributes(is_max, step.kernel, step.stride, step.pads)
                self._add_pool(attributes, names[inputs[0]], names[value])
            else:
                op = _OPS.get(step.kind, step.kind.upper())
                self._add(op, [names[n] for n in inputs], names[value], _plain(step))
        if not graph.nodes:
            shape = [-1 if length is None else length for length in graph.signatures[0]]
            self._add("RESHAPE", [self._pool.input], self._pool.output, {"shape": shape})

    def _add_pool(self, attributes: dict[str, Any], x: str, y: str) -> None:
        if not self._channels_last:
            self._add("POOL", [x], y, attributes)
            return
        source, result = map(self._channels_first, (x, y))
        self._add("PERMUTE", [x], source, {"order": _TO_FIRST})
        self._add("POOL", [source], result, attributes)
        self._add("PERMUTE", [result], y, {"order": _TO_LAST})

    def _channels_first(self, name: str) -> str:
        tensor = self._tensors[name]
        quant = tensor["scale"] and Quant(tensor["scale"])
        return self._fresh(tensor["shape"] and _permuted(tensor["shape"], _TO_FIRST), quant)

    def _add(self, op: str, inputs: list[str], output: str, attributes: dict[str, Any]) -> None:
        node = {"op": op, "inputs": inputs, "outputs": [output], "attributes": attributes}
        self._nodes.append(node)

    def _fresh(self, shape: Sizes | None, quant: Quant | None) -> str:
        self._made += 1
        return self._declare(f"{self._pool.output}/{self._made}", shape, quant)

    def _declare(self, name: str, shape: Sizes | None, quant: Quant | None) -> str:
        """A float pool does not take the scale from a tensor that an int8 pool shares."""
        if quant is not None or name not in self._tensors:
            scale = quant and quant.scale
            self._tensors[name] = {"shape": shape, "dtype": self._site.dtype, "scale": scale}
        return name


def _permuted(shape: Sequence[Any], order: Shape) -> tuple[Any, ...]:
    return tuple(shape[axis] for axis in order)


def _plain(step: Step) -> dict[str, Any]:
    if isinstance(step, Scale):
        return {"factors": [list(map(float, vector)) for vector in step.factors]}
    attributes = asdict(step)  # type: ignore[call-overload]
    # JSON has no infinity, which is what a float max is padded with.
    return {key: str(v) if v in (math.inf, -math.inf) else v for key, v in attributes.items()}
