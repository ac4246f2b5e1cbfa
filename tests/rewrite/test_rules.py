"""Each rule on a pool that calls for it, and the search's choices between them."""

from dataclasses import replace

import numpy as np
import pytest

import poolsmith as ps
from poolsmith import rewrite
from poolsmith.api.operator import describe
from poolsmith.core.errors import NoExactAnswerError
from poolsmith.core.pool import Spec
from poolsmith.rewrite.measures import MEASURES
from poolsmith.rewrite.rules import NAMES
from poolsmith.rewrite.search import step_cost
from poolsmith.rewrite.target import STEP_COST
from tests.rewrite.cases import (
    SINGLE,
    STRICT,
    assert_as_graded,
    assert_legal,
    random_input,
    run_onnx,
    run_plainly,
    tflite_pool,
)

SAME, ROUNDED = "same bytes", "same up to float rounding"
OFF_BY_ONE = "off by at most 1 integer step"
IMAGE, NHWC, VOLUME = (1, 2, 8, 8), (1, 18, 18, 2), (2, 3, 5, 7, 7)
VALID_MEAN = "avg_pool(3, 1, 1, count_include_pad=False)"
EMPTY = "paddle.pool2d(pooling_type='avg', ksize=[1, 1], strides=[2, 2], ceil_mode=True)"

# rule, target, operator, shape, dtype, grade, and the most steps
CASES = [
    ("batch and channels", "portable", "max_pool(2)", (6, 8), "float32", SAME, 3),
    ("empty windows", "portable", EMPTY, (1, 2, 4, 4), "float32", ROUNDED, 2),
    ("Lp as an average", STRICT, "lp_pool(3, 2)", IMAGE, "float32", ROUNDED, 4),
    ("Lp as an average", STRICT, "lp_pool(2, 2)", IMAGE, "float16", ROUNDED, 6),
    ("trim", "tosa-8k", "max_pool(2)", (1, 2, 7, 7), "int8", SAME, 2),
    ("explicit padding", "tosa-8k", "avg_pool(3, 1, 1)", IMAGE, "int8", SAME, 2),
    ("explicit padding", "ethos-u55", tflite_pool("MAX", 5, 4), (1, 6, 6, 2), "int8", SAME, 2),
    ("channels as rows", "rk3588", "global_max_pool(axis=1)", (1, 10, 4, 16), "int8", SAME, 3),
    ("channels as rows", "ethos-u55", "global_avg_pool(axis=3)", NHWC, "int8", SAME, 3),
    ("channels by convolution", "rk3566", "global_avg_pool(axis=1)", IMAGE, "int8", SAME, 1),
    ("channels by halves", "rk3566", "global_max_pool(axis=1)", (1, 7, 4, 4), "float32", SAME, 9),
    ("constant map", STRICT, VALID_MEAN, IMAGE, "float32", ROUNDED, 2),
    ("constant map", "portable", "avg_pool(2, divisor=3)", IMAGE, "float32", ROUNDED, 2),
    ("subsample", STRICT, "max_pool(3, 9)", (1, 2, 30, 30), "float32", SAME, 2),
    ("subsample", "ethos-u55", tflite_pool("AVERAGE", 5, 4), NHWC, "int8", SAME, 2),
    (
        "border regions",
        "ethos-u85",
        tflite_pool("AVERAGE", 9, 1),
        (1, 12, 12, 2),
        "int8",
        SAME,
        171,
    ),
    (
        "border regions",
        "ethos-u85",
        tflite_pool("AVERAGE", (3, 11), 1),
        (1, 12, 12, 2),
        "int8",
        SAME,
        53,
    ),
    ("adaptive as slices", "portable", "adaptive_avg_pool((3, 2))", IMAGE, "int8", SAME, 7),
    ("window by window", STRICT, "max_pool((1, 3), (1, 101))", (1, 64, 64, 110), "int8", SAME, 5),
    ("in float32", "timvx", "max_pool(3, 2, dilation=2)", (1, 2, 9, 9), "float16", SAME, 4),
    ("phases", "timvx", "max_pool(3, 2, dilation=2)", (1, 2, 9, 9), "float32", SAME, 2),
    (
        "phases by reshape",
        "timvx",
        "max_pool((3, 1), 1, dilation=5)",
        (1, 2, 20, 4),
        "int8",
        SAME,
        3,
    ),
    ("as 2-D", "tosa-8k", "torch.max_pool1d(kernel_size=2)", (1, 2, 8), "float32", SAME, 3),
    ("per-axis split", STRICT, "max_pool(3, 2, 1)", (1, 2, 7, 7, 7), "float32", SAME, 5),
    ("stacked taps", STRICT, "avg_pool(2)", (1, 2, 4, 4, 4), "int8", SAME, 8),
    ("refold", "ethos-u55", "global_avg_pool(layout='NHWC')", (1, 300, 2, 1), "int8", SAME, 2),
    ("refold", "tosa-8k", "global_avg_pool()", (1, 1, 1, 9000), "int8", SAME, 2),
    ("windows as planes", STRICT, "avg_pool(8)", (1, 2, 16, 24), "int8", SAME, 12),
    (
        "windows as planes",
        STRICT,
        "avg_pool(11, 3, layout='NHWC')",
        (2, 17, 14, 2),
        "int8",
        SAME,
        13,
    ),
    (
        "transpose",
        "ethos-u55",
        "avg_pool((257, 2), 1, layout='NHWC')",
        (1, 260, 4, 1),
        "int8",
        SAME,
        3,
    ),
    ("cascade", STRICT, "max_pool(13, 1, 6)", (1, 2, 19, 19), "float32", SAME, 2),
    ("cascade", STRICT, "avg_pool(14)", (1, 2, 28, 28), "float32", ROUNDED, 2),
    ("weighted halves", STRICT, "avg_pool((11, 2), 1)", (1, 2, 20, 6), "float32", ROUNDED, 9),
    ("blended halves", "rv1106", "avg_pool(17, 1)", (1, 2, 40, 40), "int8", OFF_BY_ONE, 13),
    ("blended halves", "rv1106", "avg_pool((28, 19), 1)", (1, 2, 60, 40), "uint8", OFF_BY_ONE, 13),
    ("subsample", "rk3566", "avg_pool(3, 18)", (1, 8, 111, 111), "float32", ROUNDED, 2),
    ("picked cells", "rk3566", "max_pool((1, 11))", (1, 8, 4, 220), "float32", SAME, 7),
    ("picked cells", "rk3566", "max_pool((11, 1))", (1, 3, 66, 4), "float32", SAME, 8),
    ("tap by tap", "rk3566", "max_pool(3, 1, 2, dilation=2)", (1, 3, 9, 9), "float32", SAME, 20),
    ("tap by tap", "rk3566", "avg_pool((2, 1), 1, dilation=3)", IMAGE, "float32", ROUNDED, 4),
    ("depth by channels", "rv1106", "max_pool(3, 2, 1)", VOLUME, "float32", SAME, 7),
    ("depth by channels", "rk3566", VALID_MEAN, VOLUME, "float32", ROUNDED, 11),
    ("split axis", "rk3588", "max_pool((1, 4))", (1, 2, 1, 16000), "float32", SAME, 5),
    ("split batch", SINGLE, "max_pool(2, layout='NHWC')", (2, 64, 64, 8), "int8", SAME, 5),
    ("batch as channels", SINGLE, "max_pool(2)", (5, 2, 4, 4), "int8", SAME, 3),
    ("spare cell", SINGLE, "global_avg_pool()", IMAGE, "int8", SAME, 2),
]


@pytest.mark.parametrize(("rule", "target", "text", "shape", "dtype", "grade", "steps"), CASES)
def test_rule(rule, target, text, shape, dtype, grade, steps):
    op = ps.parse(text)
    graph = op.lower(target, shape, dtype=dtype, allow_error=1)
    assert rule in graph.rules
    assert str(graph.grade) == grade
    assert len(graph.nodes) <= steps
    assert_legal(graph, rewrite.load_target(target))
    x = random_input(np.random.default_rng(0), graph.inputs[0])
    assert_as_graded(graph.grade, [graph(x)], [op.reference(x)])


def test_every_rule_has_a_case():
    assert {case[0] for case in CASES} == set(NAMES.values())


@pytest.mark.parametrize(
    ("text", "pads"),
    [
        ("onnx.MaxPool(kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)", (0, 1)),
        ("onnx.MaxPool(kernel_shape=[3, 3], strides=[2, 2], auto_pad='SAME_LOWER')", (1, 0)),
    ],
)
def test_ceil_and_same_become_explicit_pads(text, pads):
    (step,) = ps.parse(text).lower("portable", (1, 1, 6, 6)).steps
    assert step.pads == (pads, pads)


def test_a_window_that_divides_by_zero_keeps_its_own_constant():
    op = ps.parse(EMPTY[:-1] + ", exclusive=False, paddings=[0, 4, 1, 1])")
    x = np.ones((1, 1, 4, 4), "float32")
    graph, wanted = op.lower("portable", x.shape), op.reference(x)
    assert np.isnan(wanted).any()
    np.testing.assert_array_equal(graph(x), wanted)
    assert rewrite.prove(replace(describe(op, x.shape), empty_at_end=None), graph).kind == "wrong"


def cost(graph):
    return sum(step_cost(step, graph.specs[made[0]]) for step, _, made in graph.nodes)


def test_the_cost_weighs_launches_against_wasted_windows():
    op = ps.parse(tflite_pool("AVERAGE", 5, 4))
    small, large = (op.lower("ethos-u55", (1, 18, 18, c), dtype="int8") for c in (2, 512))
    assert (small.rules, large.rules[0]) == (("subsample",), "border regions")
    assert cost(large) < cost(small.at(large.inputs[0].shape))
    assert cost(small) < STEP_COST * len(large.nodes)


def test_an_inexact_rewrite_needs_its_error_allowed():
    op, shape = ps.parse("global_avg_pool(layout='NHWC')"), (1, 300, 300, 1)
    with pytest.raises(rewrite.NeedsErrorAllowedError, match="off by at most 1 integer step"):
        op.lower("ethos-u55", shape, dtype="int8")
    graph = op.lower("ethos-u55", shape, dtype="int8", allow_error=1)
    assert (graph.grade.kind, graph.grade.error) == ("integer_steps", 1)


def test_an_allowed_error_is_not_spent_where_an_exact_rewrite_exists():
    graph = ps.parse("avg_pool(14)").lower(STRICT, (1, 2, 28, 28), dtype="int8", allow_error=5)
    assert graph.grade.kind == "same_bytes"


@pytest.mark.parametrize(
    ("target", "text", "shape"),
    [
        ("ethos-u85", "max_pool(300, layout='NHWC')", (1, 600, 600, 8)),
        ("tosa-8k", "max_pool((1, 8193), 1)", (1, 1, 1, 11000)),
        (STRICT, "max_pool((38, 45), (38, 2), (4, 22))", (1, 64, 334, 334)),
        ("cv183x", "max_pool(3, 17, 1)", (1, 512, 4000, 4000)),
        ("ethos-u55", "max_pool(3, 1, dilation=4, layout='NHWC')", (1, 1080, 1920, 32)),
        (STRICT, "avg_pool(16)", (4, 2048, 128, 128)),
        (STRICT, "adaptive_max_pool(6)", (1, 2, 200, 200)),
        ("ethos-u55", "max_pool(5, 4, 'same', layout='NHWC')", (1, 18, 10**5, 2)),
        ("portable", "max_pool((1, 3), (1, 2), ceil_mode=True)", (1, 1, 1, 10**9)),
    ],
)
def test_large_pools_are_proven(target, text, shape):
    graph = ps.parse(text).lower(target, shape, dtype="int8")
    assert graph.grade.kind == "same_bytes"
    assert_legal(graph, rewrite.load_target(target))


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        (VALID_MEAN, "border regions"),
        ("avg_pool(3, 1, 1, divisor=2)", "constant map"),
        ("onnx.LpPool(kernel_shape=[1, 1], pads=[0, 100000, 0, 3])", "empty windows"),
    ],
)
def test_a_long_axis_gets_no_long_constant(text, rule):
    graph = ps.parse(text).lower(STRICT, (1, 1, 1, 10**5))
    assert (rule in graph.rules, str(graph.grade)) == (True, ROUNDED)
    assert all(step.constant().size < 10 for step in graph.steps if step.kind == "scale")


def test_an_axis_past_the_provers_bound_is_refused_without_a_search():
    with pytest.raises(NoExactAnswerError, match="an axis has 1000000000 cells"):
        ps.parse(VALID_MEAN).lower(STRICT, (1, 1, 3, 10**9))


@pytest.mark.parametrize("bound", ["MOST_STEPS", "MOST_SKETCHED"])
def test_a_search_that_meets_a_bound_says_so(bound, monkeypatch):
    monkeypatch.setattr(f"poolsmith.rewrite.search.{bound}", 20)
    with pytest.raises(NoExactAnswerError, match="within the search's bounds"):
        ps.parse(tflite_pool("AVERAGE", 9, 1)).lower("ethos-u85", NHWC, dtype="int8")


@pytest.mark.parametrize(
    ("target", "text", "options", "reason"),
    [
        ("ethos-u55", "max_pool(2)", {}, "the dtype is float32"),
        ("cv183x", "lp_pool(2, 2)", {}, "the reduction is lp.*steps that it lacks: power"),
        ("rv1106", "lp_pool(2, 2)", {}, "the power is a square root.* in a power step"),
        ("tosa-8k", "max_pool(2)", {"dtype": "float64"}, "the dtype is float64"),
        ("rk3588", "max_pool(2)", {"return_indices": True}, "indices is not supported"),
    ],
)
def test_a_refusal_gives_its_reason(target, text, options, reason):
    with pytest.raises(NoExactAnswerError, match=f"no rewrite fits {target}: .*{reason}"):
        ps.parse(text).lower(target, (1, 2, 8, 8), **options)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"allow_error": -1}, "allow_error"),
        ({"allow_error": 0.5}, "allow_error"),
        ({"shape": (1, 0, 8, 8)}, "no cells"),
        ({"target": "ethos"}, "ethos-u55"),
        ({"target": 3}, "a target's name"),
    ],
)
def test_bad_arguments(arguments, reason):
    with pytest.raises(ps.PoolingError, match=reason):
        ps.parse("max_pool(2)").lower(**{"target": "portable", "shape": (1, 1, 8, 8), **arguments})


def test_a_graph_refuses_inputs_that_it_was_not_lowered_for():
    graph = ps.parse("max_pool(2)").lower("portable", (1, 1, 4, 4))
    x = np.zeros((1, 1, 4, 4), "float32")
    for inputs in ([x[..., 1:]], [x.astype("int8")], [x, x], []):
        with pytest.raises(ps.PoolingError, match="the graph"):
            graph(*inputs)


def test_a_result_is_never_a_view_of_the_input():
    x = np.zeros((1, 1, 4, 4), "float32")
    builder = rewrite.Builder(Spec(x.shape, x.dtype))
    assert not np.shares_memory(x, builder.graph(builder.add(rewrite.Reshape((16,)), 0))(x))


def test_the_shortest_rewrite_is_taken_where_the_cheapest_has_too_many_steps():
    pool = describe(ps.parse(tflite_pool("AVERAGE", 5, 4)), (1, 18, 18, 512), "int8")
    target = rewrite.load_target("ethos-u55")
    assert len(rewrite.lower(pool, target).nodes) > 2
    assert len(rewrite.lower(pool, target, max_steps=2).nodes) == 2
    with pytest.raises(rewrite.TooManyStepsError, match="has 2 steps"):
        rewrite.lower(pool, target, max_steps=1)


def test_a_model_that_is_yet_to_be_quantised_is_padded_with_no_infinity():
    pool = describe(ps.parse(tflite_pool("MAX", 5, 4)), NHWC, "float32")
    graph = rewrite.lower(pool, rewrite.assuming(rewrite.load_target("ethos-u55"), "int8"))
    assert "pad" not in {step.kind for step in graph.steps}


def test_no_pad_is_left_where_a_compiler_would_fold_it_past_a_limit():
    graph = ps.parse("avg_pool(33, 1, 16)").lower("cv181x", (1, 1, 40, 40), dtype="int8")
    padded = {made[0] for step, _, made in graph.nodes if step.kind == "pad"}
    assert padded
    assert not any(step.kind == "pool" and x in padded for step, (x, *_), _ in graph.nodes)


# The limit on each measure that a rule mends, and a pool that breaks it.
MENDED = {
    "reduction": ('allow = "average"', "lp_pool(2, 2)"),
    "norm": ('allow = "rms"', "lp_pool(2, 2)"),
    "p": ("max = 2", "lp_pool(3, 2)"),
    "rank": ("max = 2", "max_pool(2, axis=(1, 2, 3))"),
    "batch": ("max = 1", "max_pool(2)"),
    "size": ("max = 5", "global_avg_pool()"),
    "kernel": ("max = 3", "avg_pool(7, 1)"),
    "kernel_height": ("max = 3", "max_pool(7)"),
    "kernel_width": ("max = 3", "max_pool(7)"),
    "kernel_area": ("max = 9", "avg_pool(6)"),
    "stride": ("max = 2", "max_pool(3)"),
    "stride_taken": ("max = 2", "max_pool(3)"),
    "dilation": ("max = 1", "max_pool(2, dilation=3)"),
    "pad": ("max = 1", "max_pool(5, 1, 2)"),
    "folded_pad": ("max = 1", "avg_pool(5, 1, 2)"),
    "padding": ('allow = "none"', "max_pool(3, 1, 1)"),
    "pad_reaches_kernel": ("allow = false", "max_pool(2, 1, 2, dilation=3)"),
    "remainder": ("max = 0", "max_pool(3)"),
    "divisor": ('allow = "kernel"', VALID_MEAN),
    "adaptive": ("allow = false", "adaptive_max_pool(3)"),
    "global": ("allow = false", "global_max_pool()"),
    "rknn_stride": ("max = 7", "max_pool(2, 9)"),
    "rknn_convolution": ("max = 7", "max_pool(2, 16)"),
    "rknn_pad": ("allow = false", "max_pool(10, ceil_mode=True)"),
    "rknn_gather": ("allow = false", "max_pool(1, (1, 2))"),
    "rknn_overrun": ("allow = false", "max_pool(7, 1)"),
}
# These describe how a file spells a pool, and a rewrite spells it afresh.
RESPELLED = {
    "ceil", "overhang", "rknn_ceil", "auto_pad", "excluded_padding", "default_strides", "pad_ahead",
    "as_reduction", "storage_order", "global_lp_opset", "in_rewrite", "across_channels", "minimum",
    "thinnest", "plane", "plane_alignment", "shared_input",
}  # fmt: skip


def test_every_measure_has_a_rule_or_a_reason():
    reasons = {name for name, measure in MEASURES.items() if measure.no_rule}
    assert sorted([*MENDED, *RESPELLED, *reasons]) == sorted(MEASURES)


@pytest.mark.parametrize("measure", MENDED)
def test_a_limit_is_mended(measure, tmp_path):
    bound, text = MENDED[measure]
    path = tmp_path / "one.toml"
    path.write_text(f'version = 1\nsource = "x"\n[[limit]]\nmeasure = "{measure}"\n{bound}')
    op, target = ps.parse(text), rewrite.load_target(path)
    x = np.random.default_rng(0).random((2, 2, 11, 112), "float32")
    assert rewrite.check(describe(op, x.shape), target)
    graph = op.lower(path, x.shape)
    assert_legal(graph, target)
    assert_as_graded(graph.grade, run_plainly(graph, x), [op.reference(x)])


@pytest.mark.parametrize("target", [STRICT, "rk3588"])
def test_a_maximum_that_ignores_nan_keeps_doing_so(target):
    text = "tosa.MAX_POOL2D(kernel=[11, 11], stride=[11, 11], pad=[5, 6, 5, 6], nan_mode='IGNORE')"
    op, x = ps.parse(text), np.random.default_rng(0).random((1, 33, 33, 8), "float32")
    x[0, :17, :17] = x[0, ::2, ::3] = np.nan
    wanted = op.reference(x)
    assert np.isnan(wanted[0, :2, :2]).all()
    assert not np.isnan(wanted[0, 2:]).any()
    graph = op.lower(target, x.shape)
    np.testing.assert_array_equal(run_plainly(graph, x)[0], wanted)


def test_onnx_cannot_spell_an_average_by_a_rounded_reciprocal():
    op = ps.parse("tosa.AVG_POOL2D(kernel=[255, 255], stride=[1, 1], pad=[0, 0, 0, 0])")
    graph = op.lower("tosa-8k", (1, 255, 255, 1), dtype="int16")
    with pytest.raises(ps.PoolingError, match="rounded reciprocal"):
        graph.to_onnx()


SCALES = {"input_quant": ps.Quant(0.25, 7), "output_quant": ps.Quant(0.125, -2)}


@pytest.mark.parametrize(
    ("text", "shape", "dtype", "scales"),
    [
        ("global_avg_pool(axis=1)", (2, 6, 5, 7), "float32", {}),
        ("global_avg_pool(axis=1)", (2, 6, 5, 7), "uint8", {}),
        ("global_avg_pool(axis=1)", (2, 7, 5, 7), "int8", SCALES),
        ("avg_pool(17, 1)", (1, 2, 40, 40), "int8", {}),
        ("avg_pool(17, 1)", (1, 2, 40, 40), "int8", SCALES),
    ],
)
def test_onnx_runtime_runs_convolutions_and_blends(text, shape, dtype, scales):
    op = ps.parse(text)
    graph = op.lower("rv1106", shape, dtype=dtype, allow_error=3, **scales)
    assert {"convolution", "blend"} & {step.kind for step in graph.steps}
    x = random_input(np.random.default_rng(0), graph.inputs[0])
    assert_as_graded(graph.grade, run_onnx(graph.to_onnx(), x), [op.reference(x, **scales)])
