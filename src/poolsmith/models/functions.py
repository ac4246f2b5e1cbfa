"""`check` and `legalize`."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from poolsmith.core import checks
from poolsmith.core.errors import PoolingError, unknown
from poolsmith.core.inputs import keep_inputs
from poolsmith.models.checker import Checker
from poolsmith.models.formats import open_model
from poolsmith.models.judges.rulings import judge_pools, program
from poolsmith.models.model_file import ModelFile
from poolsmith.models.options import Options, node_names
from poolsmith.models.pool_node import ShapeRequest
from poolsmith.models.verdict import Verdict
from poolsmith.models.verification import Verification
from poolsmith.rewrite import PoolStep, Target, assuming, load_target, target_names

REPORT_VERSION = 1

_PathLike: TypeAlias = str | os.PathLike[str]


def check(
    path: _PathLike,
    target: _PathLike,
    *,
    shape: ShapeRequest = None,
    reading: str | None = None,
    assume: str | None = None,
    skip: str | Iterable[str] = (),
    judge: _PathLike | None = None,
) -> dict[str, Any]:
    """`check("net.onnx", "rk3588")["nodes"]`: each pool, the limits it breaks and its rewrite.

    `target` is a name or a TOML file. `shape` fixes dynamic sizes: one input's shape, or a
    mapping from inputs' names to shapes. `reading`, "onnxruntime" or "spec", settles the nodes
    that those two read differently. `assume="int8"` takes float pools as they will be once
    quantised. `skip` names nodes to leave. `judge` is the Python of an environment that has the
    vendor's compiler, whose verdict wins. The report is what `poolsmith check --json` prints.
    """
    options = Options(shape, reading, assume, node_names(skip))
    chip, source = load_target(target), _path("path", path)
    model = open_model(source, options)
    checker = _checker(model, chip, options, judge)
    report = _report(source, model, chip, options, list(map(checker.verdict, model.pool_nodes)))
    return report | {"ok": report["ok"] and not model.remarks(chip)}


def legalize(
    path: _PathLike,
    target: _PathLike,
    output: _PathLike,
    *,
    shape: ShapeRequest = None,
    allow_error: int = 0,
    reading: str | None = None,
    assume: str | None = None,
    skip: str | Iterable[str] = (),
    judge: _PathLike | None = None,
    max_steps: int | None = None,
    verify: bool = False,
    data: Any = None,
) -> dict[str, Any]:
    """`legalize("net.tflite", "ethos-u55", "out.tflite")`: write the model with legal pools.

    A node with no acceptable rewrite stays as it was, and the report's "ok" is then False.
    `allow_error` accepts rewrites that are off by at most that many integer steps, and
    `max_steps` refuses those of more operators. `verify` runs the model before and after, on
    seeded inputs or on `data`: an array, a mapping of them, or a .npy or .npz file. The other
    keywords are those of `check`. A Paddle model's pools are written as RKNPU nodes, in JSON.
    """
    options = Options(shape, reading, assume, node_names(skip), allow_error, max_steps)
    if not checks.flag("verify", verify) and data is not None:
        raise PoolingError("--data gives the inputs for --verify: add --verify")
    chip, source, destination = load_target(target), _path("path", path), _path("output", output)
    model = open_model(source, options)
    if model.format not in chip.formats:
        raise PoolingError(_wrong_format(model, chip))
    inputs = dict.fromkeys(model.sources(), "the input model")
    named = {"the target": None if target in target_names() else target, "the data": data}
    for role, given in {**named, "the judge": judge and program(judge)}.items():
        if isinstance(given, str | os.PathLike):
            inputs[Path(given)] = role
    keep_inputs(model.destinations(destination), inputs)
    verification = Verification(model.runtime(), source, data) if verify else None
    verdicts = model.save(_checker(model, chip, options, judge), destination)
    report = _report(source, model, chip, options, verdicts, output=str(destination))
    if verification:
        same_bytes = all(map(_keeps_bytes, verdicts)) and not model.remarks(chip)
        report["verify"] = verification.report(destination.resolve(), same_bytes=same_bytes)
        report["ok"] &= report["verify"]["fault"] is None
        if reading == "spec" and any(verdict.disputed for verdict in verdicts):
            report["notes"].append(
                "--verify runs the original as ONNX Runtime reads it, so what follows a node "
                "rewritten with --reading spec is bound to differ"
            )
    return report


def _path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise PoolingError(f"{name}: must be the path of a file, not {type(value).__name__}")
    return Path(value)


def _wrong_format(model: ModelFile, target: Target) -> str:
    return (
        f"{target.name} takes {' or '.join(target.formats)} models, and this one is "
        f"{model.format}: convert it before you legalize it"
    )


def _checker(
    model: ModelFile, target: Target, options: Options, judge: _PathLike | None
) -> Checker:
    names = {name for node in model.pool_nodes for name in (node.name, node.path)}
    for name in set(options.skip) - names:
        raise unknown("pool to skip", name, sorted(names))
    limits = assuming(target, options.assume) if options.assume else target
    limits = replace(limits, quantised=model.quantised or bool(options.assume))
    if model.format not in target.formats:
        if judge is not None:
            raise PoolingError(f"--judge: {_wrong_format(model, target)}")
        return Checker(limits, limits, options, lambda node, graph: None)
    checker = Checker(limits, model.narrowed(limits), options, model.rehearse)
    if judge is not None:
        judge_pools(program(judge), target, model, checker, options.assume)
    return checker


def _keeps_bytes(verdict: Verdict) -> bool:
    node, graph = verdict.pool_node, verdict.graph
    if verdict.status != "rewritten" or graph is None:
        return True
    # A quantised grade is of exact integers, which a runtime that works in floats may miss.
    sums = any(step.reduction.sums for step in graph.steps if isinstance(step, PoolStep))
    return graph.grade.kind == "same_bytes" and not sums and node.input_quant == node.output_quant


def _notes(
    model: ModelFile, target: Target, options: Options, verdicts: Sequence[Verdict]
) -> Iterator[str]:
    if model.format not in target.formats:
        yield _wrong_format(model, target)
    yield from model.remarks(target)
    if options.assume:
        yield f"float pools are checked as they will be once quantised to {options.assume}"
    if options.shape is not None and any(verdict.needs_shape for verdict in verdicts):
        yield (
            "some sizes are still dynamic with --shape: they follow another input, the data, or an "
            "operator whose shapes poolsmith cannot work out. Export the model with fixed sizes"
        )
    graphs = [verdict.graph for verdict in verdicts if verdict.graph]
    if any(graph.grade.kind == "float_rounding" and len(graph.steps) > 1 for graph in graphs):
        yield (
            "if the model is quantised later, each step of a float rewrite is rounded again, so "
            "it loses more accuracy than the one pool would"
        )


def _report(
    path: Path,
    model: ModelFile,
    target: Target,
    options: Options,
    verdicts: Sequence[Verdict],
    **more: Any,
) -> dict[str, Any]:
    return {
        "version": REPORT_VERSION,
        "model": str(path),
        "format": model.format,
        "target": target.name,
        "ok": not any(verdict.is_finding for verdict in verdicts),
        "summary": dict(Counter(verdict.status for verdict in verdicts)),
        **more,
        "notes": list(_notes(model, target, options, verdicts)),
        "nodes": [verdict.as_json() for verdict in verdicts],
    }
