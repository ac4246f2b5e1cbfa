"""The files that `run` writes: which adapter takes each, and what it can hold."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, auto
from itertools import permutations
from pathlib import Path
from typing import Any

from poolsmith.core import checks
from poolsmith.core.dtypes import Shape
from poolsmith.core.errors import PoolingError
from poolsmith.core.pool import Spec
from poolsmith.files import blocks, workers
from poolsmith.files.arrays import BoxWriter, Stored, cannot
from poolsmith.files.formats import datasets, npy, picture_writing, raster_writing, stores
from poolsmith.files.formats.tiff import writing as tiff
from poolsmith.files.meaning import FACTS, Meaning

_SUFFIXES = (".npy", *picture_writing.FORMATS, *tiff.SUFFIXES, *datasets.SUFFIXES, ".zarr")


class Kind(Enum):
    NPY = auto()
    PICTURE = auto()
    TIFF = auto()
    RASTER = auto()
    ARRAY = auto()
    DATASET = auto()


_HELD = {
    Kind.NPY: set(),
    Kind.PICTURE: {"georeferencing", "palette", "mask", "missing value"},
    Kind.TIFF: set(FACTS) - {"mask", "band names"},
    Kind.RASTER: set(FACTS),
    Kind.ARRAY: set(stores.HELD_FACTS),
    Kind.DATASET: {*stores.HELD_FACTS, "georeferencing", "band names"},
}


@dataclass(frozen=True)
class Output:
    path: Path
    zarr_format: int | None
    chunks: Shape | None

    @property
    def can_be_dataset(self) -> bool:
        if stores.names_a_store(self.path):
            return stores.group_format(self.path) is None
        return self.path.suffix.lower() in datasets.SUFFIXES

    def kind(self, source: Stored) -> Kind:
        suffix, meaning = self.path.suffix.lower(), source.meaning
        if stores.names_a_store(self.path):
            return Kind.DATASET if meaning.place and self.can_be_dataset else Kind.ARRAY
        if suffix in tiff.SUFFIXES:
            is_map = meaning.is_raster or ((meaning.place or meaning.masked) and not meaning.tiff)
            fits = raster_writing.holds(Spec(source.shape, source.dtype), meaning)
            return Kind.RASTER if is_map and fits and not tiff.names_ome(self.path) else Kind.TIFF
        if suffix in datasets.SUFFIXES:
            return Kind.DATASET
        return Kind.PICTURE if suffix in picture_writing.FORMATS else Kind.NPY

    def held(self, source: Stored) -> set[str]:
        """The facts that it can hold, by their names in `FACTS`."""
        held, place = _HELD[self.kind(source)], source.meaning.place
        if place and not place.transform and self.kind(source) is Kind.DATASET:
            return held - {"georeferencing"}
        return held | ({"cell sizes"} if place and "georeferencing" in held else set())

    def writing(
        self, result: Any, source: Stored, meaning: Meaning
    ) -> tuple[Any, AbstractContextManager[BoxWriter]]:
        """The result in blocks that suit the file, and the file."""
        path, spec, kind = self.path, Spec(result.shape, result.dtype), self.kind(source)
        if kind is Kind.NPY:
            column_major = source.fastest_first == tuple(range(result.ndim))
            return result, npy.writing(path, spec, column_major)
        plain = {Kind.PICTURE: picture_writing, Kind.TIFF: tiff, Kind.RASTER: raster_writing}
        if kind in plain:
            return result, plain[kind].writing(path, spec, meaning)
        wanted = self.chunks and checks.per_axis("--chunks", self.chunks, result.ndim)
        style = stores.style_for(path, source.zarr, self.zarr_format)
        if kind is Kind.DATASET:
            return result, datasets.writing(
                path, spec, meaning, style.version, wanted, workers.compute_here
            )
        is_lazy = hasattr(result, "rechunk")
        block = tuple(c[0] for c in result.chunks) if is_lazy else (1,) * result.ndim
        inherited = source.chunks if source.zarr else None
        chunk, shard, block = blocks.output_grid(spec, block, wanted, inherited, style.shards)
        if is_lazy:  # two tasks must never share a chunk or a shard
            result = result.rechunk(block, method="tasks")
        return result, stores.writing(path, spec, chunk, style._replace(shards=shard), meaning)


def checked(
    paths: Sequence[Path], inputs: Sequence[Path], zarr_format: int | None, chunks: Shape | None
) -> list[Output]:
    for path in paths:
        if not stores.names_a_store(path) and path.suffix.lower() not in _SUFFIXES:
            raise cannot("write", path, f"its name must end in one of {', '.join(_SUFFIXES)}")
    real = (Path(os.path.realpath(path)) for path in paths)
    if any(one.is_relative_to(other) for one, other in permutations(real, 2)):
        raise PoolingError(
            f"--indices {paths[1]}: must not be the same file as the output, "
            "and neither may lie inside the other"
        )
    stores.check_format(zarr_format)
    if (zarr_format or chunks) and not any(map(stores.names_a_store, paths)):
        raise PoolingError(f"--zarr-format and --chunks are for a .zarr output, not {paths[0]}")
    for path in paths:
        stores.group_format(path)
        for source in inputs:
            stores.refuse_inside(path, source)
    return [Output(path, zarr_format, chunks) for path in paths]
