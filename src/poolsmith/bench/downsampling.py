"""Minima, means with gaps and modes, beside the libraries that are usual for each; and
the cost of a large Dask graph."""

import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import poolsmith as ps
from poolsmith.bench.jobs import COLUMNS, Job, measured
from poolsmith.bench.settings import Settings
from poolsmith.bench.tables import Column, Table
from poolsmith.core.dtypes import Array
from poolsmith.core.errors import import_extra

IMAGE = (2048, 2048)
FIELD = (8, 720, 1440)
VOLUME = (256, 256, 128)
CHUNKS_A_SIDE = 47


def _erosion(dtype: str, kernel: int, threads: int) -> Job:
    cv2 = import_extra("cv2", "bench")
    cv2.setNumThreads(threads)
    x = np.random.default_rng(0).integers(0, 256, IMAGE).astype(dtype)
    ours = partial(ps.min_pool, x, kernel, 1, "same")
    theirs = partial(cv2.erode, x, np.ones((kernel, kernel), np.uint8))
    return Job(ours, {"cv2.erode": theirs}, (x.nbytes, x.nbytes), agree=np.array_equal)


def _mean_with_gaps(dtype: str, kernel: int, threads: int) -> Job:
    rng, dims = np.random.default_rng(0), ("time", "lat", "lon")
    values = rng.random(FIELD).astype(dtype)
    values[rng.random(FIELD) < 0.2] = np.nan
    coordinates = {dim: np.arange(length) / 4 for dim, length in zip(dims, FIELD, strict=True)}
    x = import_extra("xarray", "bench").DataArray(values, coordinates, dims)
    return Job(
        partial(ps.avg_pool, x, kernel, axis=dims[1:], skipna=True),
        {"xarray coarsen": lambda: x.coarsen(lat=kernel, lon=kernel).mean()},
        (x.nbytes, x.nbytes // kernel**2),
        agree=partial(np.allclose, rtol=1e-5, equal_nan=True),
    )


def _mode(dtype: str, side: int, threads: int) -> Job:
    """Labels in cubes of `side` cells, in the column-major order that tinybrain needs."""
    downsample = import_extra("tinybrain", "bench").downsample_segmentation
    grid = np.random.default_rng(0).integers(1, 6, [n // side + 1 for n in VOLUME]).astype(dtype)
    x = np.asfortranarray(grid[np.ix_(*(np.arange(n) // side for n in VOLUME))])

    def votes(labels: Array) -> Array:
        cells = (x[i::2, j::2, k::2] for i, j, k in np.ndindex(2, 2, 2))
        return np.asarray(sum(cell == labels for cell in cells))

    return Job(
        partial(ps.mode_pool, x, (2, 2, 2)),
        {"tinybrain": lambda: downsample(x, (2, 2, 2))[0]},
        (x.nbytes, x.nbytes // 8),
        agree=lambda ours, theirs: np.array_equal(votes(ours), votes(theirs)),  # ties may differ
    )


_CONTESTS: dict[str, Callable[[int], Job]] = {
    **{
        f"min-{k}x{k}-{t}": partial(_erosion, t, k)
        for t in ("uint8", "float32")
        for k in (3, 7, 15)
    },
    "nanmean-2x2-float32": partial(_mean_with_gaps, "float32", 2),
    "nanmean-4x4-float32": partial(_mean_with_gaps, "float32", 4),
    "nanmean-2x2-float64": partial(_mean_with_gaps, "float64", 2),
    **{
        f"mode-{name}-{dtype}": partial(_mode, dtype, side)
        for dtype in ("uint8", "uint32", "uint64")
        for name, side in (("regions", 21), ("noise", 1))
    },
}


_GRAPHS: dict[str, Callable[[Any], Any]] = {
    "graph-2x2x2": lambda x: ps.avg_pool(x, (2, 2, 2)),
    "graph-3x3x3-overlapping": lambda x: ps.max_pool(x, (3, 3, 3), 1, 1),
    "graph-global": lambda x: ps.global_avg_pool(x, layout="DHW"),
}


def run(settings: Settings) -> list[Table]:
    names = settings.pick([*_CONTESTS, *_GRAPHS])
    contests, graphs = ([n for n in names if n in known] for known in (_CONTESTS, _GRAPHS))
    parts = (_against_peers, contests), (_graphs, graphs)
    return [measure(picked, settings) for measure, picked in parts if picked]


def _graphs(names: list[str], settings: Settings) -> Table:
    x = import_extra("dask.array", "dask").zeros((32 * CHUNKS_A_SIDE,) * 3, chunks=32)
    rows = []
    for name in settings.track(names):
        start = time.perf_counter()
        tasks = len(_GRAPHS[name](x).dask)
        seconds = time.perf_counter() - start
        tracemalloc.start()  # which is slow, so the graph is built again
        _GRAPHS[name](x)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        rows.append({"name": name, "tasks": tasks, "seconds": seconds, "peak": peak})
    columns = (
        Column("name", "pool"),
        Column("tasks", "tasks", "number"),
        Column("seconds", "time", "seconds"),
        Column("peak", "memory", "bytes"),
    )
    title = f"Building the Dask graph for {x.npartitions:,} chunks"
    return Table("graphs", title, columns, rows, notes=["Memory is the peak that Python traces."])


def _against_peers(names: list[str], settings: Settings) -> Table:
    rows = [measured(n, _CONTESTS[n](settings.threads), settings) for n in settings.track(names)]
    image, field, volume = ("x".join(map(str, shape)) for shape in (IMAGE, FIELD, VOLUME))
    notes = [
        f"Minima keep the size of a {image} image.",
        f"Means take a {field} DataArray, a fifth of it NaN, and give one with its coordinates.",
        f"Modes are 2x2x2, of {volume} labels: in regions 21 cells wide, or five at random.",
        "xarray and tinybrain always use one thread.",
    ]
    return Table("downsampling", "Minima, missing values and labels", COLUMNS, rows, notes=notes)
