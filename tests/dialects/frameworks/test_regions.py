"""Pools over boxes, against ONNX Runtime and against what torchvision gave."""

import json
from pathlib import Path

import numpy as np
import pytest

import poolsmith as ps
from tests.vendors.boxes import random_boxes

_LINES = (Path(__file__).parent / "vectors" / "regions" / "torchvision.jsonl").read_text()
RECORDED = [json.loads(line) for line in _LINES.splitlines()]


def arrays_of(case):
    return [np.array(case[key], case["dtype"]) for key in ("x", "boxes", "y", "grad", "dx")]


def assert_close(got, want):
    tolerance = 1e-5 if want.dtype == "float32" else 1e-12
    np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True)


def assert_as_torchvision(case):
    op = ps.operator("torchvision", case["name"], **case["attributes"])
    x, boxes, y, grad, dx = arrays_of(case)
    assert_close(op(x, boxes), y)
    assert_close(op.reference(x, boxes), y)
    assert_close(op.backward(grad, x, boxes), dx)


@pytest.mark.parametrize("number", range(len(RECORDED)))
def test_torchvision(number):
    assert_as_torchvision(RECORDED[number])


@pytest.mark.parametrize("seed", range(60))
def test_onnx_runtime(seed, engine):
    from poolsmith.bench.regions import onnx_runtime_call

    rng = np.random.default_rng(seed)
    x = rng.standard_normal((2, 3, *rng.integers(1, 30, 2)), np.float32)
    given = {"spatial_scale": float(rng.choice([1, 0.25, 0.3]))}
    height, width = rng.integers(1, 8, 2).tolist()
    if seed % 3:
        given |= {"output_height": height, "output_width": width, "mode": ("avg", "max")[seed % 2]}
        given |= {"sampling_ratio": int(rng.integers(0, 3)), "opset": (10, 16, 16)[seed % 5 % 3]}
        if given["opset"] == 16 and seed % 3 == 1:
            given["coordinate_transformation_mode"] = "output_half_pixel"
    else:
        given |= {"pooled_shape": [height, width], "opset": 16}
    # An inverted box gives ONNX Runtime a grid of negative size, which it refuses.
    sized = given["opset"] == 16 and given.get("sampling_ratio") == 0 and seed % 3 == 2
    boxes = random_boxes(rng, 40, x.shape, given["spatial_scale"], inverted=not sized)
    inputs = (x, boxes[:, 1:].copy(), boxes[:, 0].astype(np.int64)) if seed % 3 else (x, boxes)
    name = "RoiAlign" if seed % 3 else "MaxRoiPool"
    want = onnx_runtime_call(name, inputs, **given)()
    assert_close(engine(ps.operator("onnx", name, **given))(*inputs), want)
