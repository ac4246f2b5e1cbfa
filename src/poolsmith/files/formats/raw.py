"""Cells that lie one after another in a file, as in a .npy file or an uncompressed TIFF."""

import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Literal

import numpy as np

from poolsmith.core.boxes import Box, subscript
from poolsmith.core.dtypes import Array, DType, Shape
from poolsmith.core.pool import Spec
from poolsmith.core.windows import ceil_div
from poolsmith.files.arrays import cannot, require_in_sight


@dataclass(frozen=True)
class RawCells:
    name: Path
    """What messages call it."""
    path: Path
    shape: Shape
    dtype: DType
    offset: int
    column_major: bool = False

    @property
    def steps(self) -> list[int]:
        """The bytes from one cell to the next along each axis, slowest first."""
        shape = self.shape[::-1] if self.column_major else self.shape
        return [math.prod(shape[a + 1 :]) * self.dtype.itemsize for a in range(len(shape))]

    def read(self, box: Box) -> Array:
        """A view with a mapping of its own, so that its pages leave memory when it does."""
        require_in_sight("read", self.name, self.path)
        try:
            order: Literal["C", "F"] = "F" if self.column_major else "C"
            mapped = np.memmap(self.path, self.dtype, "r", self.offset, self.shape, order)
        except (OSError, ValueError) as error:
            raise cannot("read", self.name, error) from error
        return np.asarray(mapped)[subscript(box)]

    def write(self, box: Box, block: Array) -> None:
        """By plain writes: on a full disk they fail, where a mapping would kill the process."""
        require_in_sight("write", self.name, self.path)
        shape, block, steps = self.shape, np.ma.getdata(block), self.steps
        if self.column_major:
            shape, box, block = shape[::-1], box[::-1], block.T
        # Runs of the file begin at the last axis that the block does not span.
        last = max((a for a, run in enumerate(box) if len(run) < shape[a]), default=0)
        corner = self.offset + sum(run.start * s for run, s in zip(box, steps, strict=True))
        starts = np.tensordot(steps[:last], np.indices(block.shape[:last]), 1).ravel() + corner
        runs = np.ascontiguousarray(block).reshape(len(starts), -1).view(np.uint8)
        try:
            with self.path.open("r+b") as file:
                for start, run in zip(starts.astype(np.int64).tolist(), runs, strict=True):
                    file.seek(start)
                    file.write(run.data)
        except OSError as error:
            raise cannot("write", self.name, error) from error


@dataclass(frozen=True)
class Scratch:
    """Where blocks collect, from any worker, for a format that must be encoded in one go."""

    cells: RawCells
    valid: RawCells | None
    """For masked blocks: 255 where a cell is present, as in GDAL's masks."""

    @classmethod
    def create(cls, name: Path, path: Path, spec: Spec, masked: bool = False) -> "Scratch":
        def empty(path: Path, dtype: DType) -> RawCells:
            require_space(name, path.parent, Spec(spec.shape, dtype))
            with path.open("wb") as file:
                file.truncate(math.prod(spec.shape) * dtype.itemsize)
            return RawCells(name, path, spec.shape, dtype, 0)

        valid = empty(path.with_suffix(".valid"), np.dtype("uint8")) if masked else None
        return cls(empty(path, spec.dtype.newbyteorder("=")), valid)

    def read(self, box: Box) -> Array:
        cells = self.cells.read(box)
        return np.ma.MaskedArray(cells, self.valid.read(box) == 0) if self.valid else cells

    def write(self, box: Box, block: Array) -> None:
        self.cells.write(box, block.astype(self.cells.dtype, copy=False))
        if self.valid:
            self.valid.write(box, ~np.ma.getmaskarray(block) * np.uint8(255))


@dataclass(frozen=True)
class TiledScratch:
    """Each tile lies in one piece, so a block that is a tile takes one write and not one a row."""

    tiles: RawCells
    """A row for each tile. One at a far edge is smaller, and leaves the rest of its row unused."""
    shape: Shape
    tile: Shape

    @classmethod
    def create(cls, name: Path, path: Path, spec: Spec, tile: Shape) -> "TiledScratch":
        rows = math.prod(map(ceil_div, spec.shape, tile)), math.prod(tile)
        return cls(Scratch.create(name, path, Spec(rows, spec.dtype)).cells, spec.shape, tile)

    def read(self, box: Box) -> Array:
        block = np.empty([len(run) for run in box], self.tiles.dtype)
        for cells, within, part in self._under(box):
            block[part] = cells.read(within)
        return block

    def write(self, box: Box, block: Array) -> None:
        for cells, within, part in self._under(box):
            cells.write(within, block[part].astype(cells.dtype, copy=False))

    def _under(self, box: Box) -> Iterator[tuple[RawCells, Box, tuple[slice, ...]]]:
        """Each tile that the box meets, and their common cells: within it, and within the box."""
        counts = tuple(map(ceil_div, self.shape, self.tile))
        spans = [
            range(r.start // n, ceil_div(r.stop, n)) for r, n in zip(box, self.tile, strict=True)
        ]
        for index in product(*spans):
            axes = zip(index, self.tile, self.shape, strict=True)
            held = tuple(range(length)[i * n :][:n] for i, n, length in axes)
            pairs = list(zip(box, held, strict=True))
            both = tuple(range(max(r.start, h.start), min(r.stop, h.stop)) for r, h in pairs)
            within = tuple(range(s.start, s.stop) for s in subscript(both, held))
            offset = int(np.ravel_multi_index(index, counts)) * self.tiles.steps[0]
            cells = replace(self.tiles, shape=tuple(map(len, held)), offset=offset)
            yield cells, within, subscript(both, box)


@contextmanager
def scratch_folder(beside: Path) -> Iterator[Path]:
    """On the output's file system, which workers share and which has room for it."""
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=beside.parent) as folder:
        Path(folder).chmod(beside.parent.stat().st_mode)  # workers may be other users
        yield Path(folder)


def require_space(name: Path, folder: Path, spec: Spec) -> None:
    needed = math.prod(spec.shape) * spec.dtype.itemsize
    if needed > (free := shutil.disk_usage(folder).free):
        raise cannot("write", name, f"no space: it needs {needed:,} bytes, and {free:,} are free")
