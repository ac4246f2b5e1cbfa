"""The benchmark of maps and datasets, shrunk until it takes seconds."""

from poolsmith.bench import geodata, suites
from poolsmith.bench.settings import Settings


def test_every_column_is_measured(monkeypatch):
    monkeypatch.setattr(geodata, "BYTES", 2**21)
    monkeypatch.setattr(geodata, "GRID", (200, 400))
    (table,) = suites.run("geodata", Settings(only=("cog-odd", "netcdf"))).tables
    assert [row["peer"] for row in table.rows] == ["GDAL", "xarray"]
    assert all(row[column.key] > 0 for row in table.rows for column in table.columns[2:])
