from poolsmith.bench import regions, suites
from poolsmith.bench.settings import Settings
from poolsmith.bench.timing import Effort


def test_the_peers_agree_and_are_timed(monkeypatch):
    monkeypatch.setattr(regions, "MAP", (1, 8, 50, 60))
    monkeypatch.setattr(regions, "IMAGE", (200, 240))
    settings = Settings(only=["align-masks", "pool*"], effort=Effort(1, 0, 0))
    masks, pool, gradient = suites.run("regions", settings).tables[0].rows
    assert all(row[key] > 0 for row in (masks, pool) for key in ("onnxruntime", "over_openvino"))
    assert gradient["last"] > 0
