"""What the vendors' own libraries gave for seeded cases. `make libraries` records them again.

A line of vectors/libraries/NAME.txt is the digest of the library's answer to the case of that seed.
"""

import importlib
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import poolsmith as ps
from poolsmith.cli.options import read_operator
from tests.vendors.libraries import judging
from tests.vendors.libraries.record import RECORDS

each_library = pytest.mark.parametrize("name", ["acl", "timvx", "miopen"])


def recorded(name):
    draw = importlib.import_module(f"tests.vendors.libraries.{name}").draw
    return draw, (RECORDS / f"{name}.txt").read_text().splitlines()


@each_library
def test_each_result_is_the_librarys_or_a_listed_difference(name):
    draw, lines = recorded(name)
    verdicts = {}
    for seed, line in enumerate(lines):
        case = draw(seed)
        verdicts[seed] = case.verdict(judging.matches(case.ours(), line), line)
    assert [f"{seed}: {draw(seed)}" for seed in verdicts if verdicts[seed] == "failed"] == []
    counts = Counter(verdicts.values())
    assert len(lines) == judging.CASES > 10 * counts["listed"]
    manual = (Path(__file__).parents[3] / "docs/dialects.md").read_text()
    row = " | ".join(f"{counts[verdict]:,}" for verdict in ("equal", "refused", "listed"))
    assert re.search(rf"^\| `{name}` \|.*\| {re.escape(row)} \|$", manual, re.MULTILINE), row


@each_library
def test_the_kernels_give_a_sample_of_them(name):
    draw, lines = recorded(name)
    for seed in range(0, len(lines), 101):
        case = draw(seed)
        assert judging.equal(case.ours(compiled=True), case.ours()), f"{seed}: {case}"


@pytest.mark.parametrize("answer", ["crashed", "hung", "refused", "00000000"])
def test_a_judge_without_the_answer_fails_the_case(answer):
    x = np.ones((1, 2, 2, 1), "f")
    case = judging.Case("acl", "PoolingLayer", {"pool_type": "MAX"}, (x,), {})
    assert case.verdict(judging.matches(case.ours(), answer), answer) == "failed"


def test_a_digest_shows_one_wrong_cell():
    y = judging.Draws(0).array((2, 3, 8, 8), "float32", 0)
    line = judging.digest((y,))
    assert judging.matches((y * np.float32(1 + 2**-23),), line)
    y[1, 2, 3, 4] += 0.01
    assert not judging.matches((y,), line)


ARM_MEANS = [
    ({"pool_size": [2, 2]}, [2, 3, -1, -2]),
    ({"pool_size": [2, 1]}, [1, 2, -2, -3]),
    ({"pool_size": [2, 3]}, [2, 3, -2, -3]),
    ({"pool_size": [2, 2], "data_layout": "NCHW"}, [1, 2, -1, -2]),
    ({"pool_size": [2, 1], "data_layout": "NCHW"}, [2, 3, -2, -3]),
]


@pytest.mark.parametrize(("attributes", "means"), ARM_MEANS)
def test_arms_ties_follow_its_kernel(attributes, means, engine):
    rows = np.array([[1, 2], [2, 3], [-1, -2], [-2, -3]], "int8")
    x = np.repeat(rows[:, None, None], attributes["pool_size"][1], 2)
    x = x if "data_layout" in attributes else np.moveaxis(x, 1, -1)
    op, quant = ps.operator("acl", "PoolingLayer", "AVG", **attributes), ps.Quant(0.5, 7)
    assert engine(op)(x, input_quant=quant).ravel().tolist() == means


@pytest.mark.parametrize(
    ("layout", "side", "scale"), [("NHWC", 3, 0.5), ("NCHW", 3, 0.3), ("NCHW", 14, 0.3)]
)
def test_arms_arithmetic_survives_a_lowering_and_its_export(layout, side, scale):
    runtime = pytest.importorskip("onnxruntime")
    op = ps.operator(
        "acl", "PoolingLayer", "AVG", side, 1, 1, exclude_padding=True, data_layout=layout
    )
    x = judging.Draws(side).array((1, 16, 16, 16), "int8")
    quants = {"input_quant": ps.Quant(0.5, 7), "output_quant": ps.Quant(scale, 7)}
    wanted = op.reference(x, **quants)
    graph = op.lower("portable", x.shape, dtype="int8", **quants)
    session = runtime.InferenceSession(graph.to_onnx().SerializeToString())
    for got in (op(x, **quants), graph(x), *session.run(None, {"x": x})):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.filterwarnings("ignore:the translation may differ")
def test_arms_counted_padding_is_not_translated_as_a_zero_point():
    op = ps.parse("torch.avg_pool2d(3, 1, 1)")
    op.translate("acl", (1, 2, 5, 5), dtype="int8", input_quant=ps.Quant(1.0))
    with pytest.raises(ps.PoolingError, match="counts padding as the code 21 in torch, 0 in acl"):
        op.translate("acl", (1, 2, 5, 5), dtype="int8", input_quant=ps.Quant(1.0, 21))


def test_a_translation_avoids_the_forms_that_a_library_gets_wrong():
    found = ps.parse("torch.max_pool2d_with_indices(2, padding=1)").translate("acl", (1, 4, 6, 6))
    assert "use_kernel_indices=True" in str(found)
    lopsided = ps.parse("max_pool(2, 2, [(1, 0), (1, 0)])")
    assert "pad=[1, 0, 1, 0]" in str(lopsided.translate("timvx", (1, 1, 5, 5)))
    assert "pad=[1, 1, 1, 1]" in str(lopsided.translate("timvx", (1, 1, 5, 5), dtype="uint8"))
    with pytest.raises(ps.PoolingError, match="integer L2 is wrong"):
        ps.parse("lp_pool(2, 1)").translate("timvx", (1, 1, 4, 4), dtype="int8")


def test_timvxs_l2_and_its_overhang_translate():
    assert "type='L2'" in str(
        ps.parse("acl.PoolingLayer('L2', 2)").translate("timvx", (1, 4, 4, 1))
    )
    overhanging = ps.parse("timvx.Pool1d(type='AVG', ksize=3, stride=2, round_type='CEILING')")
    assert "count_include_pad=1" in str(overhanging.translate("onnx", (1, 1, 6)))


@pytest.mark.parametrize(
    ("attributes", "means"),
    [
        ({}, [1, 2, 3, 5, 6]),
        ({"core": "VIPNANOQ_PID0X82"}, [2, 3, 3, 4, 5]),
        ({"stride": 3}, [2, 2, 3, 4, 6]),
    ],
)
def test_timvxs_ties_follow_its_core_and_its_stride(attributes, means, engine):
    x = np.repeat(np.uint8([[1, 2], [2, 3], [3, 3], [4, 5], [5, 6]]), 2, 1).reshape(5, 1, 2, 2)
    op = ps.operator("timvx", "Pool2d", **{"type": "AVG", "ksize": 2, "stride": 2} | attributes)
    assert engine(op)(x, input_quant=ps.Quant(0.5, 3)).ravel().tolist() == means


def test_timvxs_maximum_repeats_the_edge_for_a_window_of_no_cell(engine):
    op = ps.parse("timvx.Pool1d(type='MAX', ksize=2, stride=2, pad=[2, 2])")
    assert engine(op)(np.float32([[[1, 4, 3, 2]]])).ravel().tolist() == [1, 4, 3, 2]


def test_a_bfloat16_line_takes_its_type_from_the_warning_or_the_option():
    line = "./bin/MIOpenDriver ??? -M 0 --input 1x3x8x8,192x64x8x1 -y 4 -x 4 -m max -F 1 -t 1"
    warning = "Pooing cmd args logging is not implemented properly for bfloat16 data type."
    assert read_operator(f"{warning}\n{line}", None, None)[1:] == ((1, 3, 8, 8), "bfloat16")
    assert read_operator(line, None, "float32")[2] == "float32"
    with pytest.raises(ps.PoolingError, match="give --dtype"):
        read_operator(line, None, None)


@pytest.mark.parametrize(
    ("kernel", "named"), [([2, 5], True), ([14, 14], True), ([3, 4], False), ([7, 7], False)]
)
def test_timvxs_ties_are_named_where_the_simulator_tips_them(kernel, named):
    attributes = {"type": "AVG", "ksize": kernel, "stride": [1, 1]}
    options = dict.fromkeys(("input_quant", "output_quant"), ps.Quant(0.5))
    case = judging.Case("timvx", "Pool2d", attributes, (np.zeros((1, 1, 14, 14), "u1"),), options)
    assert [text[:12] for text in case.caveats()] == ["integer ties"] * named


@pytest.mark.parametrize(("side", "pad"), [(2, 0), (2, 1), (3, 0)])
def test_arms_2x2_maximum_has_no_start_value(side, pad):
    attributes = {"pool_type": "MAX", "pool_size": side, "padding": pad}
    attributes |= {"data_layout": "NCHW", "use_inf_as_limit": False}
    case = judging.Case(
        "acl", "PoolingLayer", attributes, (np.full((1, 1, 4, 4), -np.inf, "f"),), {}
    )
    assert (case.ours()[0] == (np.finfo("f").min if pad or side == 3 else -np.inf)).all()
    assert len(case.caveats()) == pad
