"""Pools over boxes: the kernels against the reference, and what they refuse."""

import sys

import dask.array as da
import numpy as np
import pytest

import poolsmith as ps
from poolsmith import kernels, reference
from poolsmith.core.dtypes import element_type
from poolsmith.core.pool import Spec
from poolsmith.core.regions import Regions, RegionsGradient, Sampling
from poolsmith.kernels.cpu.runtime import launch, source
from poolsmith.kernels.gpu.plan import plan
from poolsmith.kernels.layout import Layout
from tests.kernels.cases import assert_matches_reference, pick, random_values, rearranged
from tests.kernels.cpu.test_guard_pages import fenced, in_a_process
from tests.vendors.boxes import random_boxes

ALIGN, POOL = ps.parse("torchvision.roi_align(2)"), ps.parse("torchvision.roi_pool(2)")
MAP, BOX = np.ones((2, 3, 6, 6), np.float32), [1, 0, 0, 4, 4]


def channels_last(x):
    return np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


def random_case(rng, seed):
    dtype = element_type(pick(rng, "float32", "float32", "float64", "float16", "bfloat16"))
    shape = pick(rng, 1, 3), pick(rng, 1, 3, 8, 21, 40), pick(rng, 1, 5, 12), pick(rng, 1, 9, 70)
    scale, points = pick(rng, 1.0, 0.3), (pick(rng, 0, 0, 1, 3), bool(rng.integers(2)))
    boxes = random_boxes(rng, pick(rng, 1, 20), shape, scale)
    sampling = (None, Sampling(*points), None, Sampling(*points), Sampling(*points, True))[seed % 5]
    bins, spec = (pick(rng, 1, 3, 7), pick(rng, 1, 4)), Spec(boxes.shape, boxes.dtype)
    indexed = sampling is None and rng.random() < 0.6
    regions = Regions("regions", shape, dtype, (spec,), bins, scale, sampling, indexed)
    inputs = [random_values(rng, shape, dtype), boxes]
    if seed % 5 in (2, 3):
        grad = random_values(rng, *regions.outputs[0])
        return RegionsGradient(regions), [*inputs, grad, *reference.run(regions, *inputs)[1:]]
    return regions, inputs


@pytest.mark.parametrize("seed", range(40))
def test_kernels_match_the_reference(seed, vary):
    vary(seed)
    rng = np.random.default_rng(seed)
    operation, inputs = random_case(rng, seed)

    def moved(x):
        return channels_last(x) if x.ndim == 4 and rng.random() < 0.4 else rearranged(rng, x)

    out = [moved(np.zeros(*spec)) for spec in operation.outputs] if seed % 2 else None
    assert_matches_reference(operation, list(map(moved, inputs)), exact=seed % 5 == 0, out=out)


def run_fenced(seeds):
    launch.KEPT_SCRATCH = 0
    for seed in seeds:
        operation, inputs = random_case(np.random.default_rng(seed), seed)
        for at_end in (False, True):
            launch.new_scratch = lambda n, at_end=at_end: fenced(np.full(n, 255, np.uint8), at_end)
            out = [fenced(np.zeros(*spec), at_end) for spec in operation.outputs]
            kernels.run(operation, *(fenced(array, at_end) for array in inputs), out=out)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_kernels_stay_inside(pytestconfig):
    statement = "from tests.kernels.cpu.test_regions import run_fenced; run_fenced(range(100, 115))"
    done = in_a_process(statement, pytestconfig.rootpath)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("op", [ALIGN, POOL])
def test_gradients_have_the_same_bits_for_any_threads_and_layout(op):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 72, 30, 30), np.float32)
    boxes, grad = random_boxes(rng, 300, x.shape), rng.standard_normal((300, 72, 2, 2), np.float32)
    results = set()
    for threads, arranged in ((1, np.asarray), (2, np.asarray), (5, channels_last)):
        with kernels.threading_as(threads):
            results.add(op.backward(arranged(grad), arranged(x), boxes).tobytes())
    assert len(results) == 1


def test_new_boxes_compile_nothing_and_plan_nothing(monkeypatch):
    rng, x = np.random.default_rng(0), np.ones((1, 16, 40, 40), np.float32)
    ALIGN(x, random_boxes(rng, 3, x.shape))
    monkeypatch.setattr(source._KernelCode, "__init__", None)
    for count in (1, 500):
        ALIGN(x, random_boxes(rng, count, x.shape))
    monkeypatch.setattr(kernels, "prepare", None)
    for _ in range(20):
        boxes = random_boxes(rng, 3, x.shape)
        np.testing.assert_allclose(ALIGN(x, boxes), ALIGN.reference(x, boxes), atol=1e-5)


@pytest.mark.parametrize("op", [ALIGN, POOL])
def test_no_boxes(op):
    y = op(MAP, np.zeros((0, 5)))
    assert y.shape == (0, 3, 2, 2)
    np.testing.assert_array_equal(op.backward(y, MAP, np.zeros((0, 5))), 0 * MAP)


def test_an_infinity_beside_a_point_stays_out_of_it():
    x = np.array([[[[1, np.inf], [np.nan, np.inf]]]])
    assert ps.parse("torchvision.roi_align(1, 1, 1, True)")(x, [[0, 0, 0, 1, 1]]).item() == 1


@pytest.mark.parametrize(
    ("box", "message"),
    [
        ([0, 0, np.nan, 4, 4], "box 1 has .*nan.*corners must be numbers"),
        ([0, 0, 0, np.inf, 4], "corners must be numbers"),
        ([0, -1e30, 0, 4, 4], "within 1,073,741,824 cells"),
        *(([n, 0, 0, 4, 4], "box 1 has .*from 0 to 1") for n in (2, -1, 0.5, np.nan, 1e30)),
    ],
)
@pytest.mark.parametrize("op", [ALIGN, POOL])
def test_bad_boxes(op, box, message):
    boxes, out = np.array([BOX, box]), np.full((2, 3, 2, 2), 7, np.float32)
    for call in (op, op.reference):
        with pytest.raises(ps.PoolingError, match=message):
            call(MAP, boxes, out=out)
    with pytest.raises(ps.PoolingError, match=message):
        op.backward(out, MAP, boxes)
    assert (out == 7).all()


def test_other_refusals():
    onnx, grad = ps.parse("onnx.RoiAlign(mode='max')"), np.ones((1, 3, 2, 2), np.float32)
    wrong = np.full(grad.shape, 36, np.int32)
    for call, message in [
        (lambda: ALIGN(MAP, [[0, 0, 0, 4, 1e6]]), "at most 16,384 samples"),
        (lambda: ps.parse("torchvision.roi_align(2, 1, 20000)"), "at most 16,384"),
        (lambda: ps.parse("torchvision.roi_pool(2, 0)"), "spatial_scale=0"),
        (lambda: ALIGN(MAP, [BOX[1:]]), r"a row of \(batch index"),
        (lambda: ALIGN(MAP[0], [BOX]), "batch, channels, height, width"),
        (lambda: ALIGN(MAP.astype(int), [BOX]), "needs a float type"),
        (lambda: ALIGN(MAP, [BOX], return_indices=True), "no indices"),
        (lambda: ALIGN.backward(grad, MAP), "x, boxes, grad"),
        (lambda: onnx(MAP, [BOX[1:]], [0, 1]), "1 integers, one for each box"),
        (lambda: onnx.backward(grad, MAP, [BOX[1:]], [0]), "only where it averages"),
        (lambda: POOL.backward(grad, MAP, [BOX], indices=wrong), "holds 36, out of range"),
        (lambda: POOL.backward(grad, MAP, [BOX], indices=-wrong), "holds -36, out of range"),
        (lambda: ALIGN(da.from_array(MAP), [BOX]), "roi_align is not offered by Dask"),
        (lambda: ALIGN.translate("onnx", MAP.shape), "roi_align takes its windows from the boxes"),
        (lambda: onnx.lower("rk3588", MAP.shape), "RoiAlign takes its windows from the boxes"),
    ]:
        with pytest.raises(ps.PoolingError, match=message):
            call()


def test_no_boxes_may_have_an_empty_list_of_images():
    assert ps.parse("onnx.RoiAlign()")(MAP, np.empty((0, 4)), []).shape == (0, 3, 1, 1)


def test_the_gpu_refuses_by_name():
    for seed in (0, 3):
        operation, inputs = random_case(np.random.default_rng(seed), seed)
        with pytest.raises(ps.PoolingError, match="regions is not offered by"):
            plan(operation, list(map(Layout.of, inputs)))
