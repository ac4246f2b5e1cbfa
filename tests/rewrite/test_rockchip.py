"""Rewrites for the Rockchip targets."""

import numpy as np
import pytest

import poolsmith as ps
from poolsmith import rewrite
from poolsmith.api.operator import describe
from tests.rewrite.cases import assert_as_graded, assert_legal, run_onnx, run_plainly
from tests.vendors.probe import CHIPS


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
