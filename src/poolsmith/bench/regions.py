"""Pools over boxes, on the finest level of a detector's feature pyramid, and a whole detector."""

import copy
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import poolsmith as ps
from poolsmith.bench.settings import Settings, WrongValuesError
from poolsmith.bench.tables import Column, Table
from poolsmith.bench.timing import Timed, race, repeat
from poolsmith.bench.workload import aligned
from poolsmith.core.dtypes import Array

MAP = (1, 256, 200, 304)
IMAGE = (800, 1216)
_SCALE, _RATIO = 0.25, 2
_SIDES = (16, 160)  # in pixels: torchvision gives this level the boxes of less than 112 squared
_CHECKED_BOXES = 3
# Each job's operator, boxes, bins, and whether it is the gradient.
JOBS = {
    "align": ("roi_align", 1000, 7, False),
    "align-masks": ("roi_align", 100, 14, False),
    "align-gradient": ("roi_align", 1000, 7, True),
    "pool": ("roi_pool", 1000, 7, False),
    "pool-gradient": ("roi_pool", 1000, 7, True),
}
_PEERS = {"torchvision": "torchvision", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
_DETECTOR = "mask-rcnn"


def run(settings: Settings) -> list[Table]:
    picked = settings.pick([*JOBS, _DETECTOR])
    rows = [_row(name, settings) for name in settings.track([n for n in picked if n in JOBS])]
    columns = [Column("name", "job")]
    columns += [Column(layout, f"channels {layout}", "seconds") for layout in ("first", "last")]
    columns += [Column("out", "last, into out", "seconds")]
    columns += [Column(f"over_{peer}", f"over {title}", "ratio") for peer, title in _PEERS.items()]
    notes = [
        "Speed-ups are of channels first. OpenVINO is timed by its profile behind a convolution, "
        "channels last and with its output at hand, so it is compared with the call into out. "
        "A dash marks a peer that is absent, or lacks the job."
    ]
    title = f"Boxes on a float32 map of {'x'.join(map(str, MAP))}"
    tables = [Table("regions", title, columns, rows, notes=notes)] if rows else []
    if _DETECTOR in picked and importlib.util.find_spec("torchvision"):
        tables.append(_detector(settings))
    return tables


def _row(name: str, settings: Settings) -> dict[str, Any]:
    kind, count, bins, backward = JOBS[name]
    rng = np.random.default_rng(0)
    x, sides = aligned(rng.standard_normal(MAP, np.float32)), rng.uniform(*_SIDES, (count, 2))
    corners = rng.random((count, 2)) * (IMAGE[::-1] - sides)
    boxes = np.column_stack([np.zeros(count), corners, corners + sides]).astype(np.float32)
    attributes = (bins, _SCALE, _RATIO)[: 2 + (kind == "roi_align")]
    op, few = ps.operator("torchvision", kind, *attributes), boxes[:_CHECKED_BOXES]
    if not np.allclose(op(x, few), op.reference(x, few), atol=1e-5):
        raise WrongValuesError(f"{name}: poolsmith's result differs from its reference")
    last = aligned(np.ascontiguousarray(x.transpose(0, 2, 3, 1))).transpose(0, 3, 1, 2)
    calls = {"first": _ours(op, x, boxes, backward), "last": _ours(op, last, boxes, backward)}
    if not backward:
        calls["out"] = partial(op, last, boxes, out=op(last, boxes))
    installed = [peer for peer in _PEERS if importlib.util.find_spec(peer)]
    profile: list[float] = []
    if "torchvision" in installed:
        calls["torchvision"] = _torchvision(kind, x, boxes, attributes, backward, settings.threads)
    if "onnxruntime" in installed and not backward:
        calls["onnxruntime"] = _onnx_runtime(kind, x, boxes, bins, settings.threads)
    if "openvino" in installed and not backward:
        calls["openvino"] = _openvino(kind, x, boxes, bins, settings.threads, profile)
    wanted = calls["first"]()
    for contestant, call in calls.items():
        if not np.allclose(call(), wanted, atol=1e-3):  # type: ignore[arg-type]
            raise WrongValuesError(f"{name}: poolsmith's result differs from {contestant}'s")
    times = race(calls, settings.effort) | ({"openvino": min(profile)} if profile else {})
    ours = {
        peer: times["out" if peer == "openvino" else "first"] for peer in _PEERS if peer in times
    }
    leads = {f"over_{peer}": times[peer] / ours[peer] for peer in ours}
    return {"name": name, **times, **leads}


def _ours(op: ps.Operator, x: Array, boxes: Array, backward: bool) -> Timed:
    if not backward:
        return partial(op, x, boxes)
    y, indices = op(x, boxes, return_indices=True) if "pool" in str(op) else (op(x, boxes), None)
    return partial(op.backward, y, x, boxes, indices=indices)


def _torchvision(
    kind: str, x: Array, boxes: Array, attributes: Sequence[Any], backward: bool, threads: int
) -> Timed:
    torch, ops = map(importlib.import_module, ("torch", "torchvision.ops"))
    torch.set_num_threads(threads)
    leaf = torch.from_numpy(x).requires_grad_(backward)
    forward = partial(getattr(ops, kind), leaf, torch.from_numpy(boxes), *attributes)
    if not backward:
        return lambda: forward().numpy()
    y = forward()
    return lambda: torch.autograd.grad(y, leaf, y, retain_graph=True)[0].numpy()


def _onnx_runtime(kind: str, x: Array, boxes: Array, bins: int, threads: int) -> Timed:
    if kind == "roi_pool":
        given: dict[str, Any] = {"pooled_shape": [bins, bins], "spatial_scale": _SCALE}
        return onnx_runtime_call("MaxRoiPool", (x, boxes), 16, threads, **given)
    given = {"output_height": bins, "output_width": bins, "sampling_ratio": _RATIO}
    inputs = x, boxes[:, 1:].copy(), boxes[:, 0].astype(np.int64)
    return onnx_runtime_call("RoiAlign", inputs, 10, threads, spatial_scale=_SCALE, **given)


def onnx_runtime_call(
    name: str, inputs: Sequence[Array], opset: int, threads: int = 1, **attributes: Any
) -> Callable[[], Array]:
    import onnxruntime
    from onnx import helper

    feeds = {f"x{number}": array for number, array in enumerate(inputs)}
    declared = [
        helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for key, a in feeds.items()
    ]
    node = helper.make_node(name, list(feeds), ["y"], **attributes)
    graph = helper.make_graph([node], name, declared, [helper.make_empty_tensor_value_info("y")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, feeds)[0]


def _openvino(
    kind: str, x: Array, boxes: Array, bins: int, threads: int, profile: list[float]
) -> Timed:
    """Alone, it would pool channels first, many times slower than in a network."""
    import openvino
    from openvino import opset14 as ops

    given = ops.parameter(x.shape, x.dtype)
    identity = np.eye(x.shape[1], dtype=x.dtype)[..., None, None]
    convolved = ops.convolution(given, identity, [1, 1], [0, 0], [0, 0], [1, 1])
    if kind == "roi_pool":
        y = ops.roi_pooling(convolved, boxes, [bins, bins], _SCALE, "max")
    else:
        corners, images = boxes[:, 1:].copy(), boxes[:, 0].astype(np.int32)
        y = ops.roi_align(convolved, corners, images, bins, bins, _RATIO, _SCALE, "avg")
    hints = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERF_COUNT": True,
    }
    model = openvino.Core().compile_model(openvino.Model([y], [given]), "CPU", hints)
    request = model.create_infer_request()

    def call() -> Any:
        result = request.infer([x], share_inputs=True, share_outputs=True)[0]
        nodes = [node for node in request.profiling_info if node.node_type.startswith("ROI")]
        profile.append(sum(node.real_time.total_seconds() for node in nodes))
        return result

    return call


def _detector(settings: Settings) -> Table:
    torch, models = map(importlib.import_module, ("torch", "torchvision.models.detection"))
    torch.set_num_threads(settings.threads)
    torch.manual_seed(0)
    # Without a threshold, random weights keep as many boxes as a busy scene does.
    model = models.maskrcnn_resnet50_fpn(weights_backbone=None, box_score_thresh=0).eval()
    images = [torch.rand(3, *IMAGE)]
    ours = importlib.import_module("poolsmith.torch").accelerate(copy.deepcopy(model))
    calls = {"torch": partial(model, images), "poolsmith": partial(ours, images)}
    with torch.inference_mode():
        (wanted,), (found,) = (call() for call in calls.values())
        if not all(torch.allclose(found[key], wanted[key], 1e-3, 1e-3) for key in wanted):
            raise WrongValuesError(f"{_DETECTOR}: the detections are not torchvision's")
        # A call takes seconds, so each turn is one call, and the check was the warm-up.
        turns = [
            [repeat(call, 0)[0] for call in calls.values()] for _ in range(settings.effort.rounds)
        ]
    times = dict(zip(calls, np.min(turns, 0).tolist(), strict=True))
    row = {"name": _DETECTOR, **times, "speedup": times["torch"] / times["poolsmith"]}
    columns = [Column("name", "network"), Column("torch", "torchvision", "seconds")]
    columns += [
        Column("poolsmith", "accelerated", "seconds"),
        Column("speedup", "speed-up", "ratio"),
    ]
    note = f"Random weights, {len(wanted['boxes'])} detections, the same from both."
    return Table(
        "detector", f"Inference on {IMAGE[0]}x{IMAGE[1]} pixels", columns, [row], notes=[note]
    )
