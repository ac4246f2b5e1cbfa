"""Large volumes: beside Dask and scikit-image in memory, and from file to file."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import poolsmith as ps
from poolsmith.bench import children
from poolsmith.bench.settings import Settings, WrongValuesError
from poolsmith.bench.tables import Column, Table
from poolsmith.bench.timing import Timed, race
from poolsmith.core.dtypes import Array
from poolsmith.core.errors import import_extra
from poolsmith.core.pool import Spec
from poolsmith.files.arrays import ZarrStyle
from poolsmith.files.formats import npy, stores
from poolsmith.files.meaning import Dimension, Meaning
from poolsmith.files.pyramid.chunks import BLOSC

MEMORY_SHAPE = (256, 256, 512)
SIDES = (464, 1000)
"""Of float32 cubes: 0.4 GB and 4 GB."""
CHUNK = 128
_MOST_ROUNDS = 3

_IN_MEMORY = {
    f"{name}-{dtype}": (pool, reduce, dtype)
    for name, pool, reduce in (("max", ps.max_pool, np.max), ("mean", ps.avg_pool, np.mean))
    for dtype in ("float32", "uint16")
}
_STREAMED = {
    "npy-2x2x2": (".npy", "max_pool(2, layout='DHW')"),
    "npy-3x3x3": (".npy", "avg_pool(3, stride=2, layout='DHW')"),
    "zarr-2x2x2": (".zarr", "max_pool(2, layout='DHW')"),
    "zarr-3x3x3": (".zarr", "avg_pool(3, stride=2, layout='DHW')"),
}

_PYRAMIDS = {"pyramid": "uint16", "pyramid-float32": "float32"}
PYRAMID_BYTES = 4 * 10**9
_PYRAMID_LEVELS = 5

_RUN = children.command("zarr")
_PYRAMID = children.command("zarr, ngff_zarr")
_NGFF_PYRAMID = children.SCRIPT.format(
    imports="import dask, numpy, zarr, ngff_zarr as ngff",
    job=f"""
dask.config.set(num_workers=threads)
image = ngff.to_ngff_image(numpy.load(sys.argv[1], mmap_mode="r"), dims=list("zyx"))
factors = [2**level for level in range(1, {_PYRAMID_LEVELS})]
levels = ngff.to_multiscales(image, factors, ngff.Methods.DASK_BIN_SHRINK, cache=False)
codec = zarr.codecs.BloscCodec(**{BLOSC}, shuffle="shuffle")
ngff.to_ome_zarr(sys.argv[2], levels, compressors=[codec])
""",
)


def run(settings: Settings) -> list[Table]:
    names = settings.pick([*_IN_MEMORY, *_STREAMED, *_PYRAMIDS])
    parts = (_in_memory, _IN_MEMORY), (_streamed, _STREAMED), (_pyramids, _PYRAMIDS)
    chosen = [(measure, [name for name in names if name in known]) for measure, known in parts]
    return [measure(picked, settings) for measure, picked in chosen if picked]


def _in_memory(names: list[str], settings: Settings) -> Table:
    rows = [{"name": n, **_race(*_IN_MEMORY[n], settings)} for n in settings.track(names)]
    columns = (
        Column("name", "2x2x2"),
        Column("on_dask", "on Dask", "seconds"),
        Column("coarsen", "coarsen", "seconds"),
        Column("over_coarsen", "speed-up", "ratio"),
        Column("on_numpy", "on NumPy", "seconds"),
        Column("block_reduce", "block_reduce", "seconds"),
        Column("over_block_reduce", "speed-up", "ratio"),
    )
    notes = [
        f"poolsmith and dask.array.coarsen compute from the same chunks of {CHUNK} cells a side.",
        "skimage.measure.block_reduce always uses one thread. Both peers give a mean of integers "
        "as float64; poolsmith rounds it to the input's type.",
    ]
    title = f"A {'x'.join(map(str, MEMORY_SHAPE))} volume that is already in memory"
    return Table("in-memory", title, columns, rows, notes=notes)


def _race(
    pool: Callable[..., Any], reduce: Callable[..., Any], dtype: str, settings: Settings
) -> dict[str, float]:
    da = import_extra("dask.array", "dask")
    x = np.random.default_rng(0).integers(0, 4096, MEMORY_SHAPE, np.uint16).astype(dtype)
    chunked = da.from_array(x, CHUNK).map_blocks(np.ascontiguousarray).persist()
    threads = {"scheduler": "threads", "num_workers": settings.threads}
    calls: dict[str, Timed] = {
        "on_dask": lambda: pool(chunked, 2, layout="DHW").compute(**threads),
        "coarsen": lambda: da.coarsen(reduce, chunked, {0: 2, 1: 2, 2: 2}).compute(**threads),
        "on_numpy": partial(pool, x, 2, layout="DHW"),
    }
    if find_spec("skimage"):
        block_reduce = import_extra("skimage.measure", "bench").block_reduce
        calls["block_reduce"] = partial(block_reduce, x, 2, reduce)
    wanted = np.asarray(calls["coarsen"]())
    for name in ("on_dask", "on_numpy"):
        _check(name, np.asarray(calls[name]()), wanted if x.dtype.kind == "f" else wanted.round())
    times = race(calls, replace(settings.effort, rounds=min(settings.effort.rounds, _MOST_ROUNDS)))
    pairs = {"coarsen": "on_dask", "block_reduce": "on_numpy"}
    return times | {f"over_{p}": times[p] / times[ours] for p, ours in pairs.items() if p in times}


def _check(name: str, found: Array, wanted: Array) -> None:
    if found.shape != wanted.shape or not np.allclose(found, wanted, rtol=1e-6, atol=0):
        raise WrongValuesError(f"poolsmith's result is wrong for {name}")


@lru_cache(maxsize=1)
def _noise(side: int) -> Array:
    return np.random.default_rng(0).integers(0, 4096, 16 * side**2, np.uint16)


@dataclass(frozen=True)
class _Volume:
    """A cube in a file."""

    suffix: str
    side: int
    dtype: str = "float32"

    def __str__(self) -> str:
        return f"{np.dtype(self.dtype).itemsize * self.side**3 / 1e9:.1f} GB {self.suffix}"

    def cells(self, depths: range, rows: range) -> Array:
        """Twelve bits of noise, as from a camera. No codec finds a slice's like in another."""
        noise, side = _noise(self.side), self.side
        starts = np.random.default_rng(1).integers(0, len(noise) - side**2, side)
        slices = (noise[starts[z] :][: side**2].reshape(side, side) for z in depths)
        return np.array([cells[rows.start : rows.stop] for cells in slices], self.dtype)

    def write(self, path: Path) -> None:
        spec = Spec((self.side,) * 3, np.dtype(self.dtype))
        runs = [range(self.side)[start : start + CHUNK] for start in range(0, self.side, CHUNK)]
        boxes = [(depths, rows, range(self.side)) for depths in runs for rows in runs]
        if self.suffix == ".npy":
            writing = npy.writing(path, spec, column_major=False)
        else:
            writing = stores.writing(
                path, spec, (CHUNK,) * 3, ZarrStyle(3), Meaning((Dimension(),) * 3)
            )
        with writing as write:
            for box in boxes:
                write(box, self.cells(*box[:2]))


def _streamed(names: list[str], settings: Settings) -> Table:
    rows: dict[str, dict[str, Any]] = {name: {"name": name} for name in names}
    suffixes = dict.fromkeys(_STREAMED[name][0] for name in names)
    for volume in settings.track([_Volume(s, side) for s in suffixes for side in SIDES]):
        size = "small" if volume.side == SIDES[0] else "large"
        with tempfile.TemporaryDirectory(prefix="poolsmith-", ignore_cleanup_errors=True) as folder:
            source = Path(folder, f"volume{volume.suffix}")
            volume.write(source)
            for name in (name for name in names if _STREAMED[name][0] == volume.suffix):
                figures = _measured(_STREAMED[name][1], volume, source, settings.threads)
                rows[name] |= {f"{size}_{key}": value for key, value in figures.items()}
    for row in rows.values():
        row["growth"] = row["large_seconds"] / row["small_seconds"]
    small, large = (f"{4 * side**3 / 1e9:.1f} GB" for side in SIDES)
    columns = (
        Column("name", "file and window"),
        Column("small_seconds", small, "seconds"),
        Column("large_seconds", large, "seconds"),
        Column("growth", "growth", "ratio"),
        Column("small_peak", f"memory, {small}", "bytes"),
        Column("large_peak", f"memory, {large}", "bytes"),
    )
    notes = [
        "One run each, to a file of the same kind: 2x2x2 is a maximum, 3x3x3 a mean at stride 2.",
        "Memory is the whole process's peak resident size. Times leave out the imports, and the "
        "input was just written, so it comes from the system's cache if that has room.",
        f"Zarr chunks have {CHUNK} cells a side and are compressed with Zstandard.",
    ]
    title = "poolsmith run on float32 cubes"
    return Table("streamed", title, columns, list(rows.values()), notes=notes)


def _measured(operator: str, volume: _Volume, source: Path, threads: int) -> dict[str, float]:
    output = source.with_stem("pooled")
    figures = children.measured(
        _RUN, ["run", operator, source, "-o", output], threads, f"{operator} on {volume}"
    )
    _check_beam(operator, volume, output)
    return figures


def _check_beam(operator: str, volume: _Volume, output: Path) -> None:
    """A beam through every slice, across a seam between chunks, against the plain reference."""
    first = min(CHUNK, volume.side // 4 * 2) - 4
    beam = volume.cells(range(volume.side), range(first, first + 9))
    wanted = ps.parse(operator).reference(beam)
    stored = stores.open_store(output) if output.is_dir() else npy.open_npy(output)
    depth, rows, width = wanted.shape
    box = range(depth), range(first // 2, first // 2 + rows), range(width)
    _check(f"{operator} on {volume}", stored.read(box), wanted)


def _pyramids(names: list[str], settings: Settings) -> Table:
    import_extra("ngff_zarr", "ome")
    rows = [
        {"name": n, **_pyramid_race(_PYRAMIDS[n], settings.threads)} for n in settings.track(names)
    ]
    columns = (
        Column("name", "volume"),
        Column("seconds", "poolsmith", "seconds"),
        Column("ngff_seconds", "ngff-zarr", "seconds"),
        Column("over_ngff", "speed-up", "ratio"),
        Column("peak", "memory", "bytes"),
        Column("ngff_peak", "ngff-zarr's memory", "bytes"),
    )
    notes = [
        f"One run each, from a .npy cube of 12-bit noise (uint16 unless named) to "
        f"{_PYRAMID_LEVELS} levels of means. Both use Blosc's LZ4, and their own default chunks.",
        "ngff-zarr uses DASK_BIN_SHRINK, without its cache. Its memory includes the pages of the "
        "mapped input, which the system may take back. Times leave out the imports.",
    ]
    title = f"poolsmith pyramid on {PYRAMID_BYTES / 1e9:.1f} GB"
    return Table("pyramids", title, columns, rows, notes=notes)


def _pyramid_race(dtype: str, threads: int) -> dict[str, float]:
    volume = _Volume(".npy", round((PYRAMID_BYTES / np.dtype(dtype).itemsize) ** (1 / 3)), dtype)
    with tempfile.TemporaryDirectory(prefix="poolsmith-", ignore_cleanup_errors=True) as folder:
        source, output = Path(folder, "volume.npy"), Path(folder, "pyramid.zarr")
        volume.write(source)
        children.settle(source)
        words = ["pyramid", source, "-o", output, "--levels", _PYRAMID_LEVELS]
        ours = children.measured(_PYRAMID, words, threads, f"the pyramid of {volume}")
        _check_beam("avg_pool(2, layout='DHW')", volume, output / "1")
        shutil.rmtree(output)
        theirs = children.measured(_NGFF_PYRAMID, [source, output], threads, "ngff-zarr's pyramid")
    ratio = {"over_ngff": theirs["seconds"] / ours["seconds"]}
    return ours | {f"ngff_{key}": figure for key, figure in theirs.items()} | ratio
