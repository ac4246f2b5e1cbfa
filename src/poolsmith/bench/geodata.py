"""Large maps and datasets, from file to file, beside GDAL and xarray."""

import math
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from poolsmith.bench import children
from poolsmith.bench.settings import Settings, WrongValuesError
from poolsmith.bench.tables import Column, Table
from poolsmith.core.dtypes import Array
from poolsmith.core.errors import import_extra

BYTES = 2**31
GRID = (720, 1440)
_TILE = 512
_CHECKED = 64
"""The side of the corner that is held to the peer's result."""

_GDAL = children.SCRIPT.format(
    imports="import rasterio.shutil",
    job="""rasterio.shutil.copy(
    *sys.argv[1:], driver="COG", compress="LZW", predictor="STANDARD", resampling="AVERAGE",
    bigtiff="IF_SAFER", num_threads=threads,
)""",
)
_XARRAY = children.SCRIPT.format(
    imports="import dask.array, netCDF4, xarray",
    job="""
dask.config.set(num_workers=threads)
data = xarray.open_dataset(sys.argv[1], chunks=dict(time=4))
data.coarsen(lat=2, lon=2).mean().to_netcdf(sys.argv[2])
""",
)


def run(settings: Settings) -> list[Table]:
    races: dict[str, Callable[[Path, int], dict[str, Any]]] = {
        "cog": partial(_optimised_geotiff, 0),
        "cog-odd": partial(_optimised_geotiff, 1),
        "netcdf": _coarsened,
    }
    rows = []
    for name in settings.track(settings.pick(list(races))):
        with tempfile.TemporaryDirectory(prefix="poolsmith-") as folder:
            rows.append({"name": name, **races[name](Path(folder), settings.threads)})
    columns = (
        Column("name", "job"),
        Column("peer", "peer"),
        Column("peer_seconds", "its time", "seconds"),
        Column("seconds", "poolsmith", "seconds"),
        Column("over_peer", "speed-up", "ratio"),
        Column("peak", "memory", "bytes"),
        Column("peer_peak", "the peer's memory", "bytes"),
    )
    notes = [
        "One run each. Memory is the process's peak resident size; times leave out the imports.",
        "cog: a tiled uint16 terrain with nodata, to a cloud-optimised GeoTIFF of averages, both "
        "with LZW and a predictor. Its side is a power of 2, and cog-odd's one less.",
        "netcdf: uncompressed float32 fields with NaN for land, to their 2x2 means. xarray's "
        "coarsen runs on Dask, four fields to a chunk.",
    ]
    return [Table("geodata", f"Files of {BYTES / 1e9:.1f} GB", columns, rows, notes=notes)]


def _raced(
    command: list[Any], imports: str, peer: str, script: str, source: Path, threads: int
) -> dict[str, Any]:
    """poolsmith writes `ours` beside the source, and the peer `theirs`."""
    children.settle(source)
    words = [*command, source, "-o", source.with_stem("ours")]
    ours = children.measured(children.command(imports), words, threads, f"poolsmith {command[0]}")
    children.settle(source.with_stem("ours"))
    theirs = children.measured(script, [source, source.with_stem("theirs")], threads, peer)
    ratio = {"peer": peer, "over_peer": theirs["seconds"] / ours["seconds"]}
    return ours | {f"peer_{key}": figure for key, figure in theirs.items()} | ratio


def _check(name: str, found: Array, wanted: Array, tolerance: float) -> None:
    if not np.allclose(found, wanted, rtol=0, atol=tolerance, equal_nan=True):
        raise WrongValuesError(f"poolsmith's result is wrong for {name}")


def _optimised_geotiff(short: int, folder: Path, threads: int) -> dict[str, Any]:
    rasterio, source = import_extra("rasterio", "geo"), folder / "terrain.tif"
    side, rng = math.isqrt(BYTES // 2) - short, np.random.default_rng(0)
    profile = {
        **{"width": side, "height": side, "count": 1, "dtype": "uint16", "nodata": 0},
        **{"crs": "EPSG:32633", "transform": rasterio.Affine.scale(30, -30)},
        **{"tiled": True, "blockxsize": _TILE, "blockysize": _TILE, "bigtiff": "IF_SAFER"},
        **{"compress": "lzw", "predictor": 2, "num_threads": threads},
    }
    hills = (900 * np.sin(np.arange(side) / 700)).astype(np.int16)
    with rasterio.open(source, "w", **profile) as file:
        for start in range(0, side, _TILE):
            heights = hills[start : start + _TILE, None] + hills + np.int16(1000)
            heights += rng.integers(0, 4, heights.shape, np.int16)
            window = (start, start + len(heights)), (0, side)
            file.write(heights.clip(0).view(np.uint16), 1, window=window)
    figures = _raced(["pyramid"], "rasterio.shutil", "GDAL", _GDAL, source, threads)
    corner = (0, _CHECKED), (0, _CHECKED)
    with (
        rasterio.open(source) as file,
        rasterio.open(source.with_stem("ours"), overview_level=0) as level,
    ):
        reach = ((0, _CHECKED * side / level.width),) * 2
        average = rasterio.enums.Resampling.average
        wanted = file.read(1, window=reach, out_shape=(_CHECKED,) * 2, resampling=average)
        _check("the first overview", level.read(1, window=corner), wanted * 1.0, 1)
    return figures


def _coarsened(folder: Path, threads: int) -> dict[str, Any]:
    netcdf, source = import_extra("netCDF4", "xarray"), folder / "fields.nc"
    rng, steps = np.random.default_rng(0), BYTES // (4 * math.prod(GRID))
    field = rng.normal(280, 10, GRID).astype(np.float32)
    field[np.add.outer(*(np.sin(np.arange(n) / 40) for n in GRID)) > 0.6] = np.nan
    with netcdf.Dataset(source, "w") as file:
        for name, length in zip(("time", "lat", "lon"), (steps, *GRID), strict=True):
            file.createDimension(name, length)
            file.createVariable(name, "f8", (name,))[:] = np.arange(length) / 4
        values = file.createVariable("sst", "f4", ("time", "lat", "lon"), fill_value=np.nan)
        for step in range(steps):
            values[step] = field + np.float32(step / steps)
    imports = "netCDF4, xarray"
    figures = _raced(["run", "avg_pool(2)"], imports, "xarray", _XARRAY, source, threads)
    with (
        netcdf.Dataset(source.with_stem("ours")) as ours,
        netcdf.Dataset(source.with_stem("theirs")) as theirs,
    ):
        found, wanted = (file["sst"][-1].filled(np.nan) for file in (ours, theirs))
        _check("the last field", found, wanted, 1e-3)
    return figures
