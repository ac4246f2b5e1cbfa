"""The wide and windows suites, shrunk until they take a moment."""

from dataclasses import replace

import numpy as np
import pytest

import poolsmith as ps
from poolsmith.bench import draws, wide, windows
from poolsmith.bench.jobs import Job, measured
from poolsmith.bench.settings import WrongValuesError
from tests.bench.small import QUICK


def test_a_seed_draws_its_own_jobs_of_every_kind():
    first, again, other = (list(draws.drawn(seed, wide.JOBS)) for seed in (5, 5, 6))
    assert first == again and len({*map(str, first)} & {*map(str, other)}) < 5
    cells = [np.prod(draw.shape) for draw in first]
    assert min(cells) < 1000 and max(cells) > 8e6
    assert len({draw.way for draw in first}) == 11


def test_one_job_of_each_way_is_checked_and_timed(monkeypatch):
    monkeypatch.setattr(draws, "_MOST_CELLS", 3000)
    slow = ("backend", "train-backend")  # torch.compile takes seconds
    names = {d.way: str(d) for d in draws.drawn(0, wide.JOBS) if d.way not in slow}
    every, _, worst = wide.run(replace(QUICK, only=list(names.values())))
    assert {row["way"] for row in every.rows} == set(names)
    assert [row["speedup"] for row in worst.rows] == sorted(
        r["speedup"] for r in every.rows if "speedup" in r
    )


def test_windows_have_peers_that_agree(monkeypatch):
    for name, shape in {"IMAGE": (40, 50), "SQUARE": (16, 16), "SIGNAL": (300,)}.items():
        monkeypatch.setattr(windows, name, shape)
    names = ["median-3-uint8", "moving-median-5", "blocks-var-2", "disk-3", "binomial-uint8"]
    (table,) = windows.run(replace(QUICK, only=names))
    assert [(row["name"], row["differing"]) for row in table.rows] == [(n, []) for n in names]


def test_wrong_values_are_not_timed():
    x, op = np.random.default_rng(0).random((30, 30)), ps.parse("median_pool(3)")
    with pytest.raises(WrongValuesError):
        measured("ours", Job.of(op, x, {}, lambda: ps.avg_pool(x, 3)), QUICK)
    row = measured("theirs", Job.of(op, x, {"mean": lambda: ps.avg_pool(x, 3)}), QUICK)
    assert row["differing"] == ["mean"] and "speedup" not in row
