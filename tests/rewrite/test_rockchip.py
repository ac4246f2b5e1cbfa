"""The Rockchip targets, against the recorded verdicts of Rockchip's compiler."""

import json

import numpy as np
import onnx
import pytest

import poolsmith as ps
import poolsmith.models
from poolsmith import rewrite
from poolsmith.api.operator import describe
from tests.rewrite.cases import assert_as_graded, assert_legal, run_onnx, run_plainly
from tests.vendors.probe import CHIPS, VERDICTS, cure_rate, tally
from tests.vendors.seeded_pools import model_of, pools

RECORDED = json.loads(VERDICTS.read_text())


@pytest.fixture(scope="module", params=RECORDED)
def sample(request, tmp_path_factory):
    verdicts, folder = RECORDED[request.param], tmp_path_factory.mktemp("pools")
    cases = pools(int(request.param), len(verdicts["rk3588"]["before"]))
    paths = [folder / f"{n}.onnx" for n in range(len(cases))]
    for case, path in zip(cases, paths, strict=True):
        onnx.save(model_of(case), path)
    return paths, verdicts


@pytest.mark.parametrize("chip", CHIPS)
def test_check_agrees_with_the_compiler(chip, sample):
    paths, verdicts = sample
    legal = (poolsmith.models.check(path, chip)["nodes"][0]["status"] == "legal" for path in paths)
    pairs = zip(legal, verdicts[chip]["before"], strict=True)
    assert sum(passed == (letter == "N") for passed, letter in pairs) >= 0.95 * len(paths)


@pytest.mark.parametrize("chip", CHIPS)
def test_recorded_pools_were_cured_and_none_made_worse(chip):
    for seed, verdicts in RECORDED.items():
        before, after = verdicts[chip]["before"], verdicts[chip]["after"]
        assert tally([False] * len(before), before, after)["worse"] == 0
        assert cure_rate(pools(int(seed), len(before)), before, after) >= 0.9


@pytest.mark.parametrize(
    ("chip", "text", "shape"),
    [
        *((chip, "adaptive_avg_pool(2)", (1, 4, 38, 76)) for chip in CHIPS),
        *((chip, "adaptive_max_pool(2)", (1, 4, 44, 44)) for chip in CHIPS),
        ("rk3576", "max_pool(9, 1, layout='NCW')", (1, 2, 8000)),
        ("rk3576", "max_pool(7, 1, 1)", (1, 1, 20, 320)),
        ("rk3588", "avg_pool(11, layout='NCW')", (1, 8, 16000)),
        ("rk3588", "max_pool(2, layout='HW')", (10, 10)),
        ("rk3588", "max_pool(2, layout='CHW')", (3, 10, 10)),
    ],
)
def test_a_failing_pool_has_a_rewrite(chip, text, shape):
    op, x = ps.parse(text), np.random.default_rng(0).random(shape, "float32")
    graph = op.lower(chip, shape)
    assert len(graph.steps) > 1
    assert_legal(graph, rewrite.load_target(chip))
    assert_as_graded(graph.grade, run_plainly(graph, x), [op.reference(x)])


@pytest.mark.parametrize("text", ["max_pool(1, 2)", "max_pool(2, 4, 1)", "avg_pool(2, 4, 1)"])
def test_single_cells_are_picked_from_the_depth_first(text):
    """The other order crashes the compiler."""
    graph = ps.parse(text).lower("rk3576", (1, 32, 4, 14, 14))
    assert [step.kind for step in graph.steps if step.kind in ("gather", "pool")] == [
        "gather",
        "pool",
    ]


@pytest.mark.parametrize("text", ["max_pool(3, 2, 1)", "avg_pool(3, 1, 1)"])
def test_a_volume_is_pooled_in_onnx_with_its_depth_among_the_channels(text):
    op, x = ps.parse(text), np.random.default_rng(0).random((2, 3, 5, 7, 7), "float32")
    graph = op.lower("rv1106", x.shape)
    assert "depth by channels" in graph.rules
    assert_as_graded(graph.grade, run_onnx(graph.to_onnx(19), x), [op.reference(x)])


def test_a_dynamic_batch_is_no_long_axis():
    pool = describe(ps.parse("max_pool(11)"), (1, 16, 44, 44))
    graph = rewrite.lower(pool, rewrite.load_target("rk3588"), dynamic=[0])
    assert "slice" in {step.kind for step in graph.steps}


def test_a_signal_too_long_to_slice_is_refused():
    """Every slice of it would overflow a register, as the pool does."""
    with pytest.raises(ps.PoolingError, match="must be at most 8191 in a slice step"):
        ps.parse("max_pool(4, layout='NCW')").lower("rk3588", (1, 8, 22050))
