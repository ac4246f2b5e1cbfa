"""MEAN and REDUCE_MAX, run in LiteRT before and after."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from poolsmith.models import check, legalize
from tests.models.onnx.onnx_tools import statuses
from tests.models.tflite import tflite_tools as tools


def reduction(path, kind, shape, axes, keep, dtype, scale=0.05):
    case = tools.Case(kind, shape, *[(1,) * (len(shape) - 2)] * 2, dtype=dtype)
    model = tools.build([case])
    graph = model.subgraphs[0]
    (op,), y = graph.operators, graph.tensors[1]
    op.builtinOptionsType, op.builtinOptions = (
        schema.BuiltinOptions.ReducerOptions,
        schema.ReducerOptionsT(keep),
    )
    model.buffers.append(schema.BufferT(data=np.array(axes, "<i4").view("u1")))
    graph.tensors.append(schema.TensorT([len(axes)], schema.TensorType.INT32, 1, "axes"))
    op.inputs = [0, 2]
    y.shape = [1 if a in axes else n for a, n in enumerate(shape) if keep or a not in axes]
    if y.quantization:
        y.quantization.scale = [scale]
    return tools.write(model, path), tools.inputs_for([case], np.random.default_rng(0))


@pytest.mark.parametrize(
    ("shape", "axes", "keep"),
    [
        ((1, 12, 20, 40), [1, 2], True),
        ((2, 12, 20, 40), [1, 2], False),
        ((1, 5, 30, 8), [2], True),
        ((1, 36, 40), [1], False),
        ((1, 6, 5, 40), [3], True),
        ((2, 6, 5, 40), [3], False),
    ],
)
@pytest.mark.parametrize(
    ("kind", "dtype", "scale"),
    [
        ("MEAN", "float32", None),
        ("REDUCE_MAX", "int8", 0.05),
        ("MEAN", "int8", 0.05),
        ("MEAN", "int8", 0.02),
    ],
)
def test_a_reduction_over_spatial_axes_is_a_pool(
    kind, dtype, scale, shape, axes, keep, tmp_path, small
):
    path, inputs = reduction(tmp_path / "in.tflite", kind, shape, axes, keep, dtype, scale)
    report = legalize(path, small, out := tmp_path / "out.tflite", allow_error=9, verify=True)
    (node,) = report["nodes"]
    assert (node["status"], node["op"], report["ok"]) == ("rewritten", kind, True), report
    (before,), (after,) = tools.litert(path, inputs), tools.litert(out, inputs)
    assert before.shape == after.shape
    assert abs(before.astype(float) - after).max() <= node["rewrite"]["error"] + 1e-5
    if (kind, dtype) == ("MEAN", "int8"):  # its own rounding is not a pool's
        assert "--allow-error" in legalize(path, small, out)["nodes"][0]["reason"]


def test_a_mean_over_features_is_no_finding(tmp_path, small):
    path, _ = reduction(tmp_path / "in.tflite", "MEAN", (1, 81, 64), [2], True, "float32")
    assert statuses(check(path, small)) == []


@pytest.mark.parametrize(
    ("shape", "axes", "status"),
    [
        ((2, 398, 16), [1], "legal"),
        ((1, 8000, 8), [1], "rewritten"),
        ((1, 9, 9, 8), [3], "rewritten"),
    ],
)
def test_a_mean_is_legal_where_vela_runs_it(shape, axes, status, tmp_path):
    path, _ = reduction(tmp_path / "in.tflite", "MEAN", shape, axes, False, "int8")
    assert (tools.placed(path, "ethos-u55")["CPU"] == 0) == (status == "legal")
    report = legalize(path, "ethos-u55", out := tmp_path / "out.tflite", allow_error=1)
    assert statuses(report) == [status]
    assert tools.placed(out, "ethos-u55")["CPU"] == 0
