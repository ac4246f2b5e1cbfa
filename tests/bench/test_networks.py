from dataclasses import replace

import pytest
from torch import nn

from poolsmith.bench import architectures, networks
from poolsmith.bench.settings import WrongValuesError
from tests.bench.small import QUICK

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def small(monkeypatch):
    def make():
        return nn.Sequential(nn.Conv2d(1, 8, 1), nn.ReLU(), nn.MaxPool2d(2))

    monkeypatch.setitem(architectures.NETWORKS, "small", (make, (1, 1, 8, 8)))
    monkeypatch.setattr("poolsmith.torch._ops.worth.LEAVES_CALLS", False)


def run(*names):
    return {table.name: table.rows for table in networks.run(replace(QUICK, only=names))}


def test_parts_and_networks_are_picked_by_name(small):
    tables = run("training", "small", "memory")
    assert list(tables) == ["training", "training-channels-last", "memory"]
    (row,) = tables["training"]
    assert row["speedup"] == row["torch"] / row["poolsmith"]
    assert row["backend_speedup"] == row["torch"] / row["backend"]
    (saved,) = tables["memory"]
    x, full, pooled = 64 * 4, 8 * 64 * 4, 8 * 16
    assert saved["torch"] == x + full + pooled * 8
    assert saved["poolsmith"] == x + full + pooled
    assert saved["backend"] == x + pooled * 4 + pooled


def test_wrong_values_are_not_timed(small, monkeypatch):
    monkeypatch.setattr(networks, "accelerate", lambda model: model.append(nn.Sigmoid()))
    with pytest.raises(WrongValuesError, match="small: the results of route poolsmith"):
        run("inference", "small")
