from dataclasses import replace

import pytest

from poolsmith.bench import scaling, suites
from poolsmith.bench.charts import save_chart
from poolsmith.bench.cold import from_cold
from poolsmith.bench.settings import WrongValuesError
from poolsmith.kernels.cpu.runtime.cores import usable_cores
from tests.bench.small import QUICK, SMALL


@pytest.mark.parametrize("library", ["poolsmith", "torch"])
def test_a_fresh_process_times_and_checks_its_calls(library):
    times = from_cold(library, [SMALL["resnet-stem"], SMALL["poolformer-nhwc"]], 1)
    assert times.keys() == {"import", "calls"} and min(times.values()) > 0


def test_a_failure_in_the_fresh_process_is_reported():
    with pytest.raises(WrongValuesError, match=r"poolsmith failed in a fresh process.*kernel=0"):
        from_cold("poolsmith", [replace(SMALL["resnet-stem"], kernel=0)], 1)


def test_every_part_fills_its_columns(monkeypatch, tmp_path):
    jobs = []

    def cold(library, layers, threads):
        jobs.append(layers)
        return {"import": 1.0, "calls": 2.0 if library == "torch" else 0.5}

    monkeypatch.setattr(scaling, "from_cold", cold)
    monkeypatch.setattr(scaling, "_SAMPLE", ["yolo-sppf"])
    monkeypatch.setattr(scaling, "_OPERATORS", 2)
    monkeypatch.setattr(scaling, "_ENDLESS", {"global_avg_pool()": (10**6, 10**6)})
    monkeypatch.setattr(scaling, "_WINDOWS", (3, 5))
    monkeypatch.setattr(scaling, "read_layers", lambda _: {"yolo-sppf": SMALL["yolo-sppf"]})
    monkeypatch.setattr(scaling.peers, "installed", dict)
    tables = {table.name: table for table in suites.run("scaling", QUICK).tables}
    assert list(tables) == list(scaling._PARTS)
    for name, table in tables.items():
        assert table.rows or (name == "threads" and usable_cores() == 1)
        assert all(column.key in row for row in table.rows for column in table.columns)
    assert {len({layer.size for layer in job}) for job in jobs} == {1, 200}
    assert {row["speedup"] for row in tables["new-sizes"].rows} == {4}
    save_chart(list(tables.values()), ["footer"], tmp_path / "chart.svg")
    assert all(
        table.title in (tmp_path / "chart.svg").read_text()
        for table in tables.values()
        if table.rows
    )
