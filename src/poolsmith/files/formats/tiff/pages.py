"""Which pages of a TIFF form its array, and any box of their cells. tifffile decodes them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile

from poolsmith.core.boxes import Box, subscript
from poolsmith.core.dtypes import Array, Shape
from poolsmith.core.errors import PoolingError
from poolsmith.core.windows import ceil_div
from poolsmith.files.arrays import cannot, require_in_sight
from poolsmith.files.formats.raw import RawCells

_PAGE_RANK = 5
"""tifffile sees each page as planes of samples, depth, rows, columns and interleaved samples."""
_LISTED_SERIES = 6


@contextmanager
def reading(name: Path) -> Iterator[None]:
    try:
        yield
    except PoolingError:
        raise
    except Exception as error:  # a damaged file can fail anywhere in a decoder
        raise cannot("read", name, error) from error


def images(tiff: Any) -> list[Any]:
    """The file's arrays, as tifffile's series: no thumbnails, masks or reduced copies."""
    _require_whole_page_list(tiff)
    found = [
        level
        for series in tiff.series
        # Among plain pages, tifffile takes any of half the size for a reduced copy.
        for level in (series.levels if series.kind == "generic" else [series])
        if not (level.keyframe.is_reduced or level.keyframe.is_subifd or level.keyframe.is_mask)
    ] or tiff.series[:1]
    loose = all(
        s.kind == "generic" or (s.kind == "shaped" and s.shape == s.keyframe.shape) for s in found
    )
    if len(found) > 1 and loose and len({(s.keyframe.shaped, s.dtype) for s in found}) == 1:
        # A stack that was written a page at a time.
        return [_stacked(found)]
    return found


def _stacked(found: Sequence[Any]) -> Any:
    """One series of all their pages, in the file's order."""
    if any(s.is_truncated or s.is_multifile or None in list(s) for s in found):
        raise ValueError("it does not list all its pages")
    pages = sorted((page for s in found for page in s), key=lambda page: page.index)
    first, several = pages[0].keyframe, len(pages) > 1
    shape, axes = (len(pages),) * several + first.shape, "I" * several + first.axes
    return tifffile.TiffPageSeries(pages, shape, found[0].dtype, axes, kind="generic")


def picked(found: Sequence[Any], number: int | None) -> Any:
    if not found:
        raise ValueError("it holds no image")
    if number in range(len(found)) or (number is None and len(found) == 1):
        return found[number or 0]
    listing = [
        f"{i} is {'x'.join(map(str, s.shape))} {s.dtype}"
        for i, s in enumerate(found[:_LISTED_SERIES])
    ]
    raise ValueError(
        f"its pages form {len(found)} separate image(s), so choose one with --series: "
        + ", ".join(listing)
    )


def _require_whole_page_list(tiff: Any) -> None:
    """Where the list breaks off, tifffile keeps the pages before the break."""
    if len(tiff.pages) and not tiff.is_scanimage:  # whose pages are counted, and not followed
        tiff.filehandle.seek(tiff.pages.next_page_offset)
        end_mark = bytes(tiff.tiff.offsetsize)
        if tiff.filehandle.read(len(end_mark)) != end_mark:
            raise ValueError("it is truncated or damaged, in its list of pages")


class Pages:
    """One series, seen as the axes that number its pages and then the axes of a page."""

    def __init__(self, name: Path, series: Any, fill: float) -> None:
        self._name, self._fill, self._shape = name, fill, tuple(series.shape)
        first = series.keyframe
        if first.dtype is None or 0 in (*series.shape, *first.shaped):
            raise ValueError("it has no cells, or their type is unknown")
        if series.transform is not None:
            raise ValueError(f"{series.kind} files, whose values are coded, are not supported")
        self._dtype, self._page_shape = series.dtype, first.shaped
        self._places = _places(self._shape, first.shaped)
        self._raw: RawCells | None = None
        self._pages: list[Any] = []
        if series.dataoffset:  # a sparse file with no cells stored has 0
            self._raw = self._mapped(first, self._shape, series.dataoffset)
            _require_held(first, [series.dataoffset], [series.nbytes])
            return
        self._pages = list(series.pages)
        needed = math.prod(self._shape) // first.size
        if (held := sum(page is not None for page in self._pages)) != needed:
            raise ValueError(f"it describes {needed} pages, and {held} can be found")
        for page in self._pages:
            _require_held(page, page.dataoffsets, page.databytecounts)
            page.keyframe.init_decode()  # now, while the file is open

    @property
    def chunks(self) -> Shape | None:
        if self._raw or self._pages[0].keyframe.is_final:
            return None
        segment = _segment_shape(self._pages[0].keyframe)
        return tuple(1 if place is None else segment[place] for place in self._places)

    @property
    def sample_axis(self) -> int | None:
        return next((a for a, place in enumerate(self._places) if place in (0, 4)), None)

    def read(self, box: Box) -> Array:
        if self._raw:
            return self._raw.read(box)
        runs = dict(zip(self._places, box, strict=True))
        within = tuple(runs.get(place, range(1)) for place in range(_PAGE_RANK))
        outer = [axis for axis, place in enumerate(self._places) if place is None]
        numbers = np.arange(len(self._pages)).reshape([self._shape[axis] for axis in outer])
        wanted = numbers[subscript([box[axis] for axis in outer])].ravel()
        cells = np.empty((len(wanted), *map(len, within)), self._dtype)
        for number, into in zip(wanted, cells, strict=True):
            self._read_page(self._pages[number], within, into)
        return cells.reshape([len(run) for run in box])

    def _mapped(self, page: Any, shape: Shape, offset: int) -> RawCells:
        dtype = self._dtype.newbyteorder(page.parent.byteorder)
        return RawCells(self._name, Path(page.parent.filehandle.path), shape, dtype, offset)

    def _read_page(self, page: Any, box: Box, into: Array) -> None:
        first = page.keyframe
        if first.is_final and all(page.dataoffsets):
            into[...] = self._mapped(page, self._page_shape, page.dataoffsets[0]).read(box)
            return
        segment = _segment_shape(first)
        grid = tuple(map(ceil_div, self._page_shape, segment))
        spans = [
            range(run.start // n, ceil_div(run.stop, n))
            for run, n in zip(box, segment, strict=True)
        ]
        with Path(page.parent.filehandle.path).open("rb") as file:
            for index in product(*spans):
                number = int(np.ravel_multi_index(index, grid))
                held = tuple(range(i * n, (i + 1) * n) for i, n in zip(index, segment, strict=True))
                both = [
                    range(max(a.start, b.start), min(a.stop, b.stop))
                    for a, b in zip(held, box, strict=True)
                ]
                offset, length = page.dataoffsets[number], page.databytecounts[number]
                if not (offset and length):  # a sparse file leaves out what is empty
                    into[subscript(both, box)] = self._fill
                    continue
                file.seek(offset)
                cells = _decoded(page, file.read(length), number)
                into[subscript(both, box)] = cells[None][subscript(both, held)]


def _decoded(page: Any, encoded: bytes, number: int) -> Any:
    """A tile or a strip, as depth, rows, columns and samples."""
    first = page.keyframe
    if first.compression == tifffile.COMPRESSION.LERC and first.dtype.kind == "f":
        # LERC keeps NaN in masks, which tifffile passes over.
        cells, valid = imagecodecs.lerc_decode(encoded, masks=True)
        if valid is not None and valid.ndim == 3:  # each band has its own, and lies apart
            return np.moveaxis(np.where(valid, cells, np.nan), 0, -1)[None]
        if valid is not None:
            return np.where(valid[..., None], np.atleast_3d(cells), np.nan)[None]
    tables = {"jpegtables": page.jpegtables, "jpegheader": first.jpegheader}
    return first.decode(encoded, number, **tables)[0]


def _places(shape: Shape, page_shape: Shape) -> list[int | None]:
    """For each axis of a series, which of a page's it is. None for the others."""
    unmatched = [place for place, length in enumerate(page_shape) if length > 1]
    places: list[int | None] = []
    for length in reversed(shape):
        places.insert(0, unmatched.pop() if unmatched and length > 1 else None)
    matched = [(n, page_shape[p]) for n, p in zip(shape, places, strict=True) if p is not None]
    if unmatched or any(length != in_page for length, in_page in matched):
        raise ValueError(f"its description gives the shape {shape}, which its pages do not have")
    return places


def _segment_shape(page: Any) -> Shape:
    """Of a tile or a strip."""
    _, _, _, width, samples = page.shaped
    if page.is_tiled:
        return 1, page.tiledepth, page.tilelength, page.tilewidth, samples
    return 1, 1, page.rowsperstrip, width, samples


def _require_held(page: Any, offsets: Sequence[int], lengths: Sequence[int]) -> None:
    size = page.parent.filehandle.size
    if any(start + n > size for start, n in zip(offsets, lengths, strict=False)):
        raise ValueError(f"it is truncated: its cells go on past its {size:,} bytes")


@dataclass(frozen=True)
class PageReader:
    """Small enough to send with every task. Each process finds the pages once."""

    name: Path
    path: Path
    series: int | None
    fill: float
    token: str
    """New for each run, since the file may have changed since a worker last saw it."""

    def __call__(self, box: Box) -> Array:
        require_in_sight("read", self.name, self.path)
        with reading(self.name):
            return _pages_of(self).read(box)


@lru_cache(maxsize=4)
def _pages_of(reader: PageReader) -> Pages:
    with tifffile.TiffFile(reader.path) as tiff:
        series = picked(images(tiff), reader.series)
        return Pages(reader.name, series, reader.fill)
