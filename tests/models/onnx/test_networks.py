"""The nine real networks that ship with onnx."""

import numpy as np
import onnx
import pytest
from onnx import helper

from poolsmith.models import check, legalize
from poolsmith.rewrite import load_target, target_names
from tests.models.onnx.onnx_tools import LIGHT, normal, ort

NETWORKS = sorted(LIGHT.glob("*.onnx"))
TARGETS = [name for name in target_names() if "onnx" in load_target(name).formats]


def test_there_are_nine_networks_and_thirteen_targets():
    assert (len(NETWORKS), len(TARGETS)) == (9, 13)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("path", NETWORKS, ids=lambda path: path.stem)
def test_every_pool_becomes_legal_and_a_second_pass_changes_nothing(path, target, tmp_path):
    once, twice = tmp_path / "once.onnx", tmp_path / "twice.onnx"
    pools = [node for node in onnx.load(path).graph.node if node.op_type.endswith("Pool")]
    found = check(path, target)["summary"]
    assert found.get("legal", 0) + found.get("rewritable", 0) == len(pools) > 0

    report = legalize(path, target, once)
    assert report["ok"]
    assert report["summary"].get("rewritten") == found.get("rewritable")
    if "rewritten" in report["summary"]:
        onnx.checker.check_model(once, full_check=True)
        assert set(legalize(once, target, twice)["summary"]) == {"legal"}
        assert twice.read_bytes() == once.read_bytes()
    else:
        assert once.read_bytes() == path.read_bytes()


def test_inceptions_seven_padded_averages_become_legal_for_rk3588(tmp_path):
    path, out = LIGHT / "light_inception_v2.onnx", tmp_path / "out.onnx"
    nodes = [n for n in legalize(path, "rk3588", out)["nodes"] if n["status"] != "legal"]
    assert [(node["op"], node["status"]) for node in nodes] == [("AveragePool", "rewritten")] * 7
    rules = {violation["rule"] for node in nodes for violation in node["violations"]}
    assert rules == {"divisor"}
    assert check(out, "rk3588")["ok"]

    # The weights are all alike, so the network's own output would hide a wrong pool.
    names = {node["name"] for node in nodes}
    watched = [node.output[0] for node in onnx.load(path).graph.node if node.name in names]
    results = []
    for source in (path, out):
        model = onnx.load(source)
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, watched))
        onnx.save(model, tmp_path / "watched.onnx")
        results.append(ort(tmp_path / "watched.onnx", normal(1, 3, 224, 224) + 2)[1:])
    for want, got in zip(*results, strict=True):
        assert np.isfinite(want).all()
        assert want.std() > 0
        np.testing.assert_allclose(got, want, rtol=1e-4)
