"""torchvision itself as the judge. `make torchvision` runs this in an environment of its own."""

import copy
import io

import numpy as np
import pytest
import torch
import torchvision
from torch.testing import assert_close
from torchvision import ops

import poolsmith.torch as pt
from tests.dialects.frameworks.test_regions import RECORDED, assert_as_torchvision
from tests.torch.conftest import launched  # noqa: F401
from tests.vendors.boxes import random_boxes
from tests.vendors.record_torchvision import cases

X = torch.randn(2, 10, 20, 24, generator=torch.Generator().manual_seed(0))
ALIGN = ops.RoIAlign(3, 1.0, -1, True)
BOXES = torch.from_numpy(random_boxes(np.random.default_rng(0), 30, X.shape, inverted=False))


def _reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


ROUTES = {
    "accelerate": pt.accelerate,
    "reloaded": lambda model: _reloaded(pt.accelerate(model)),
    "accelerated": lambda model: pt.accelerated()(model.forward),
    "backend": lambda model: torch.compile(model, backend="poolsmith"),
    "both": lambda model: torch.compile(pt.accelerate(model), backend="poolsmith"),
}


def test_seeded_cases_and_the_recording():
    for number, case in enumerate(cases(600)):
        assert_as_torchvision(case)
        if number < len(RECORDED):
            np.testing.assert_allclose(case["y"], RECORDED[number]["y"], atol=1e-5)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("model", "autocast"), [(ALIGN, False), (ALIGN, True), (ops.RoIPool((2, 3), 0.5), False)]
)
def test_each_route_takes_the_modules(route, autocast, model, request):
    def step(function):
        x = X.to(torch.bfloat16 if autocast else X.dtype, memory_format=torch.channels_last)
        with torch.autocast("cpu", enabled=autocast):
            y = function(x.requires_grad_(), BOXES)
        return y, y.stride(), torch.autograd.grad(y, x, y)

    torch.compiler.reset()
    launches = request.getfixturevalue("launched")
    assert_close(
        step(ROUTES[route](copy.deepcopy(model))),
        step(model),
        rtol=2e-2 if autocast else 1e-5,
        atol=1e-5,
    )
    assert len(launches) == 2


@pytest.fixture(scope="module")
def detector():
    torch.manual_seed(0)
    sizes = {"min_size": 128, "max_size": 128, "rpn_post_nms_top_n_test": 50}
    build = torchvision.models.detection.maskrcnn_resnet50_fpn
    return build(
        weights_backbone=None, box_score_thresh=0, box_detections_per_img=5, **sizes
    ).eval()


@pytest.mark.parametrize("route", ["accelerate", "accelerated", "backend"])
def test_a_detector_finds_the_same(route, detector):
    images, ours = [torch.rand(3, 128, 128)], ROUTES[route](copy.deepcopy(detector))
    with torch.no_grad():
        assert_close(ours(images), detector(images), rtol=1e-3, atol=1e-3)
        with torch.profiler.profile() as profile:
            ours(images)
    assert {e.name for e in profile.events() if "::roi_" in e.name} == {"poolsmith::roi_align"}


@pytest.mark.filterwarnings("ignore")
def test_captured_models_need_only_torchvision(detector):
    scripted = torch.jit.script(pt.accelerate(copy.deepcopy(detector)))
    assert "torchvision::roi_align" in str(scripted.inlined_graph)
    for strict in (False, True):
        program = torch.export.export(pt.accelerate(ops.RoIPool(2, 1.0)), (X, BOXES), strict=strict)
        assert not [node for node in program.graph.nodes if "poolsmith" in str(node.target)]
