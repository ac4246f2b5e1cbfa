"""The Rockchip and Qualcomm targets, against the recorded verdicts of those vendors' compilers."""

import json
from dataclasses import replace

import onnx
import pytest

from poolsmith import rewrite
from poolsmith.models.formats import open_model
from poolsmith.models.options import Options
from tests.vendors.probe import VERDICTS, cure_rate, tally
from tests.vendors.quantisers import as_trained
from tests.vendors.seeded_pools import model_of, pools

((SEED, RECORDED),) = json.loads(VERDICTS.read_text()).items()
CASES = pools(int(SEED), len(RECORDED["float"]["rk3588"]["before"]))


@pytest.mark.parametrize("form", RECORDED)
def test_the_limits_agree_with_the_compilers(form, tmp_path):
    """Of the QDQ models, those that were probed as trained: calibrating the others is slow."""
    chosen, nodes = slice(1, None, 2) if form == "qdq" else slice(None), []
    for model in map(model_of, CASES[chosen]):
        onnx.save(as_trained(model) if form == "qdq" else model, tmp_path / "pool.onnx")
        nodes += open_model(tmp_path / "pool.onnx", Options()).pool_nodes
    for name, verdicts in RECORDED[form].items():
        target = replace(rewrite.load_target(name), quantised=form == "qdq")
        legal = [not rewrite.check(n.describe(n.shape), target, n.as_written()) for n in nodes]
        pairs = zip(legal, verdicts["before"][chosen], strict=True)
        assert sum(passed == (letter == "N") for passed, letter in pairs) >= 0.95 * len(nodes), name


@pytest.mark.parametrize("form", RECORDED)
def test_recorded_pools_were_cured_and_none_made_worse(form):
    for name, verdicts in RECORDED[form].items():
        before, after = verdicts["before"], verdicts["after"]
        assert tally([False] * len(before), before, after)["worse"] == 0, name
        assert cure_rate(CASES, before, after) >= 0.9, name
