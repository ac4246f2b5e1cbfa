"""What every kind of file looks like once it is open."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from rich.console import Console

from poolsmith.core.boxes import Box
from poolsmith.core.dtypes import Array, DType, Shape
from poolsmith.core.errors import PoolingError
from poolsmith.files.meaning import Meaning

BoxReader: TypeAlias = Callable[[Box], Array]
BoxWriter: TypeAlias = Callable[[Box, Array], None]
"""Puts a block into an unfinished file, from any thread or process."""

# For each EXIF orientation, which of the upright axes run backwards. From 5 on, the two swap first.
_BACKWARDS = {2: "X", 3: "YX", 4: "Y", 5: "", 6: "X", 7: "YX", 8: "Y"}


class ZarrStyle(NamedTuple):
    """What a Zarr output takes over from a Zarr input."""

    version: int
    key_encoding: dict[str, str] | None = None
    codec: dict[str, Any] | None = None
    """Its compression, as numcodecs configures it. Empty for none, and None for the default."""
    shards: Shape | None = None


@dataclass(frozen=True)
class Stored:
    """An array in a file. Unless it is `loaded`, no cell has been read yet."""

    shape: Shape
    dtype: DType
    read: BoxReader
    meaning: Meaning
    chunks: Shape | None = None
    """The least that can be read at a time. None if any box costs no more than its size."""
    fastest_first: tuple[int, ...] = ()
    """The axes as they lie in the file; empty for C order."""
    loaded: bool = False
    picture: bool = False
    """Whether its rows and columns are beyond doubt."""
    zarr: ZarrStyle | None = None
    shown: "Stored | None" = None
    """The picture that it stands for, if its numbers are not brightness at their type's range."""
    address: str | None = None
    """GDAL's name for a raster that has just these cells."""
    notes: tuple[str, ...] = ()
    """What its user should be told."""
    part_of: tuple[Path, ...] = ()
    """The files of a mosaic, or one that holds more than this array. No output may replace them."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def axes_by_speed(self) -> tuple[int, ...]:
        return self.fastest_first or tuple(reversed(range(len(self.shape))))

    def transposed(self, order: Sequence[int], backwards: Collection[int] = ()) -> "Stored":
        """A view with these axes, of which those at `backwards` are then reversed."""
        shape = tuple(self.shape[axis] for axis in order)
        dimensions = tuple(self.meaning.dimensions[axis] for axis in order)
        return replace(
            self,
            shape=shape,
            read=partial(_read_transposed, self.read, tuple(order), tuple(backwards), shape),
            meaning=replace(self.meaning, dimensions=dimensions),
            chunks=self.chunks and tuple(self.chunks[axis] for axis in order),
            fastest_first=tuple(order.index(axis) for axis in self.axes_by_speed),
        )

    def upright(self, orientation: int | None) -> "Stored":
        codes = self.meaning.codes
        if orientation not in _BACKWARDS or not set("YX") <= set(codes):
            return self
        rows, columns = codes.index("Y"), codes.index("X")
        swap = {rows: columns, columns: rows} if orientation > 4 else {}
        order = [swap.get(axis, axis) for axis in range(len(codes))]
        turned = self.transposed(order, [codes.index(code) for code in _BACKWARDS[orientation]])
        pairs = zip(turned.meaning.dimensions, self.meaning.dimensions, strict=True)
        dimensions = tuple(replace(new, code=old.code, name=old.name) for new, old in pairs)
        return replace(turned, meaning=replace(turned.meaning, dimensions=dimensions))


def _read_transposed(
    read: BoxReader, order: tuple[int, ...], backwards: tuple[int, ...], shape: Shape, box: Box
) -> Array:
    runs = [
        range(length - run.stop, length - run.start) if axis in backwards else run
        for axis, (run, length) in enumerate(zip(box, shape, strict=True))
    ]
    block = read(tuple(runs[order.index(axis)] for axis in range(len(order))))
    return np.flip(block.transpose(order), backwards)


def show_notes(console: Console, source: Stored, output: Path, kept: Collection[str]) -> None:
    """The notes on a run that succeeded: the input's own, and which of its facts were not kept."""
    lost = ", ".join(fact for fact in source.meaning.facts() if fact not in kept)
    say(console, *source.notes, *([f"{output} does not keep the input's {lost}"] if lost else []))


def say(console: Console, *notes: str) -> None:
    for note in notes:
        console.out(
            "poolsmith:", "".join(c if c.isprintable() else "?" for c in note), highlight=False
        )


def cannot(verb: str, path: Path, reason: object) -> PoolingError:
    """The refusal of a file, for a reason that is a text or an exception."""
    text = getattr(reason, "strerror", None) or str(reason) or type(reason).__name__
    return PoolingError(f"cannot {verb} {path}: {text}")


def refuse_replacing(output: Path, part_of: Collection[Path]) -> None:
    if output.is_file() and any(file.is_file() and output.samefile(file) for file in part_of):
        raise cannot("write", output, "the input is read from it, and more than that would be lost")


def require_in_sight(verb: str, path: Path, witness: Path) -> None:
    """A worker on another disk would otherwise read an empty store, or write one of its own."""
    if not witness.exists():
        reason = "it is gone, or a worker cannot see it: a cluster must share this file system"
        raise cannot(verb, path, reason)
