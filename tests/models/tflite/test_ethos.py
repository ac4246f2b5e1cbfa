"""Arm's compiler judges placement, and LiteRT's reference kernels judge the bytes."""

import numpy as np
import pytest

from poolsmith.models import check, legalize
from tests.models.tflite import tflite_tools as tools
from tests.models.tflite.tflite_tools import ACCELERATORS, AVERAGE, L2, MAX, Case


def at_the_limits():
    """Pairs of pools: one at a limit, one just past it. Some limits hold for one chip or kind."""
    for kind in (MAX, AVERAGE):
        for height in (256, 257):
            yield Case(kind, (1, 260, 2, 1), (height, 1))
            yield Case(kind, (1, 2, 260, 1), (1, height))
            yield Case(kind, (1, 256, 258, 1), (256, height))
        for stride in (3, 4):
            for strides in ((stride, 1), (1, stride)):
                yield Case(kind, (1, 13, 13, 1), (5, 5), strides, "SAME")
                yield Case(kind, (1, 13, 13, 1), (5, 5), strides, "VALID")
            yield Case(kind, (1, 12, 12, 1), (stride, stride), (stride, stride), "SAME")
        for length in (4, 5):
            yield Case(kind, (1, length, 13, 1), (5, 5), (4, 1), "SAME")
        for side in (8, 9):
            yield Case(kind, (1, 12, 12, 1), (side, 1), padding="SAME")
            yield Case(kind, (1, 12, 12, 1), (1, side), padding="SAME")
            yield Case(kind, (1, 12, 12, 1), (side, side))
            yield Case(kind, (1, 18, 18, 1), (side, side), (side, side), "SAME")
        for dtype in ("uint8", "int16", "float32"):
            yield Case(kind, (2, 6, 6, 1), (2, 2), dtype=dtype, zero_point=0)
    yield Case(L2, (1, 6, 6, 1), (2, 2), dtype="float32")


@pytest.mark.parametrize("target", ACCELERATORS)
def test_check_agrees_with_vela_at_each_limit_and_one_past_it(target, tmp_path):
    cases = list(at_the_limits())
    path = tools.write(tools.build(cases), tmp_path / "limits.tflite")
    on_cpu = tools.left_on_cpu(path, target)
    nodes = check(path, target)["nodes"]
    assert {cases[int(name[1:])] for name in on_cpu} == {
        case for case, node in zip(cases, nodes, strict=True) if node["status"] != "legal"
    }
    broken = {violation["rule"] for node in nodes for violation in node["violations"]}
    strided = set() if target == "ethos-u85" else {"stride_taken"}
    assert broken == {"kernel_height", "kernel_area", "kernel", "dtype", "reduction", *strided}


KNOWN = [
    Case(MAX, (1, 18, 18, 4), (5, 5), (4, 4), "SAME"),
    Case(AVERAGE, (1, 18, 18, 4), (5, 5), (4, 4), "SAME"),
    Case(AVERAGE, (1, 12, 12, 2), (9, 9), padding="SAME"),
    Case(MAX, (1, 300, 300, 1), (300, 300)),
    Case(AVERAGE, (1, 300, 2, 4), (300, 2)),
    Case(MAX, (1, 270, 4, 2), (260, 3), (2, 1), "SAME", "RELU6"),
    Case(MAX, (1, 18, 18, 2), (5, 5), (4, 4), "SAME", dynamic=(0,)),
]


@pytest.mark.parametrize(("target", "seed"), [("ethos-u55", 1), ("ethos-u85", 2)])
def test_pools_that_fell_back_reach_the_npu_with_the_same_bytes(target, seed, tmp_path):
    rng = np.random.default_rng(seed)
    cases = [*KNOWN, *(tools.random_case(rng) for _ in range(20))]
    cases += [tools.random_case(rng, dtype) for dtype in ("uint8", "int16") * 2]
    before, after = tools.write(tools.build(cases), tmp_path / "in.tflite"), tmp_path / "out.tflite"
    fell_back = tools.left_on_cpu(before, target)
    assert len(fell_back) >= 12

    report = legalize(before, target, after)

    assert {n["name"] for n in report["nodes"] if n["status"] == "rewritten"} == fell_back
    assert {n["rewrite"]["grade"] for n in report["nodes"] if n["rewrite"]} == {"same bytes"}
    assert tools.left_on_cpu(after, target) == set()
    inputs = tools.inputs_for(cases, rng)
    results = zip(cases, tools.litert(before, inputs), tools.litert(after, inputs), strict=True)
    for case, want, got in results:
        np.testing.assert_array_equal(got, want, str(case), strict=True)
    assert set(legalize(after, target, tmp_path / "again.tflite")["summary"]) == {"legal"}
    assert (tmp_path / "again.tflite").read_bytes() == after.read_bytes()


def test_an_inexact_rewrite_is_applied_only_when_allowed(tmp_path):
    cases = [Case(AVERAGE, (1, 300, 300, 8), (300, 300))]
    before, after = tools.write(tools.build(cases), tmp_path / "in.tflite"), tmp_path / "out.tflite"

    refused = legalize(before, "ethos-u55", after)
    (node,) = refused["nodes"]
    assert (refused["ok"], node["status"], node["rewrite"]["error"]) == (False, "illegal", 1)
    assert "--allow-error 1" in node["reason"]
    assert after.read_bytes() == before.read_bytes()

    allowed = legalize(before, "ethos-u55", after, allow_error=1)
    assert allowed["ok"]
    assert allowed["nodes"][0]["rewrite"]["grade"] == "off by at most 1 integer step"
    assert tools.left_on_cpu(after, "ethos-u55") == set()
    inputs = tools.inputs_for(cases, np.random.default_rng(0))
    (want,), (got,) = tools.litert(before, inputs), tools.litert(after, inputs)
    assert abs(got.astype(int) - want).max() <= 1


@pytest.mark.parametrize(("kind", "kernel", "stride"), [(MAX, 5, 4), (MAX, 7, 5), (AVERAGE, 5, 4)])
def test_no_rewrite_keeps_a_stride_that_vela_unrolls(kind, kernel, stride, tmp_path):
    case = Case(kind, (1, 96, 96, 8), (kernel,) * 2, (stride,) * 2, "SAME")
    before, after = (
        tools.write(tools.build([case]), tmp_path / "in.tflite"),
        tmp_path / "out.tflite",
    )
    assert legalize(before, "ethos-u55", after, verify=True)["ok"]
    placed = tools.placed(after, "ethos-u55")
    assert placed["CPU"] == 0 < placed["NPU"] < 50
