"""The picture that a file shows, where its numbers are not simply grey or RGB."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np

from poolsmith.core.boxes import Box, subscript
from poolsmith.core.dtypes import Array
from poolsmith.files.arrays import BoxReader, Stored
from poolsmith.files.formats.tiff.pages import reading
from poolsmith.files.meaning import Colour, Dimension


def is_only_a_picture(page: Any) -> bool:
    """Subsampled colour forms no array, and a palette with alpha cannot be written again."""
    return bool(page.is_subsampled or (page.colormap is not None and page.samplesperpixel > 1))


def of_palette(stored: Stored) -> Stored | None:
    colour = stored.meaning.colour
    if colour is None or colour.palette is None or colour.photometric != "palette":
        return None
    table = (colour.palette.T >> 8).astype(np.uint8)
    if colour.opacity is not None:
        opacity = np.frombuffer(colour.opacity.ljust(len(table), b"\xff"), np.uint8)
        table = np.column_stack([table, opacity[: len(table)]])
    read = partial(_read_colours, stored.read, table, colour.samples, stored.meaning.missing)
    return _as(stored, read, table.dtype, colour.samples - 1 + table.shape[1])


def of_tiff(stored: Stored, page: Any) -> Stored | None:
    colour, bits = stored.meaning.colour, page.bitspersample
    if colour is None or stored.dtype.kind not in "bu" or not isinstance(bits, int) or bits > 16:
        return None
    interleaved = stored.meaning.codes.endswith("S")
    if colour.photometric == "ycbcr" and bits == 8 and stored.shape == page.shape and interleaved:
        read = partial(_read_rgb, Path(page.parent.filehandle.path), page.index)
        return replace(_as(stored, read, np.dtype("uint8"), 3), chunks=stored.shape)
    if colour.photometric == "palette" and (colour.samples == 1 or (interleaved and bits == 8)):
        return of_palette(stored)
    white = colour.photometric == "miniswhite"
    if colour.samples > 1 or not (white or bits < 8):
        return None
    dtype = np.dtype("uint8" if bits <= 8 else "uint16")
    greys = np.linspace(0, np.iinfo(dtype).max, 2**bits).round().astype(dtype)
    read = partial(
        _read_greys, stored.read, greys[::-1] if white else greys, stored.meaning.missing
    )
    return _as(stored, read, dtype, 1)


def _as(stored: Stored, read: BoxReader, dtype: Any, samples: int) -> Stored:
    """The file, with this many samples of grey or RGB in place of its own."""
    meaning = stored.meaning
    assert meaning.colour is not None
    rank = len(stored.shape) - (meaning.colour.samples > 1)
    lengths = (samples,) if samples > 1 else ()
    return replace(
        stored,
        shape=stored.shape[:rank] + lengths,
        dtype=dtype,
        read=read,
        meaning=replace(
            meaning,
            dimensions=meaning.dimensions[:rank] + (Dimension("S", "s"),) * len(lengths),
            missing=(),
            masked=meaning.masked or bool(meaning.missing),
            bands=(),
            labels=False,
            colour=replace(Colour.usual(samples), profile=meaning.colour.profile),
        ),
        chunks=stored.chunks and stored.chunks[:rank] + lengths,
        fastest_first=(),
        address=None,
    )


def _read_greys(read: BoxReader, greys: Array, missing: tuple[float, ...], box: Box) -> Array:
    cells = read(box)
    return _hidden(greys.take(cells), cells, missing)


def _read_colours(
    read: BoxReader, palette: Array, samples: int, missing: tuple[float, ...], box: Box
) -> Array:
    cells = read((*box[:-1], range(samples))) if samples > 1 else read(box[:-1])[..., None]
    numbers = np.ma.getdata(cells)
    colours = palette.take(numbers[..., 0], axis=0)
    pixels = np.concatenate([colours, numbers[..., 1:].astype(np.uint8)], axis=-1)
    return _hidden(pixels[..., box[-1].start : box[-1].stop], cells[..., :1], missing)


def _hidden(pixels: Array, cells: Array, missing: tuple[float, ...]) -> Array:
    """A missing cell shows no colour."""
    if not (missing or np.ma.isMaskedArray(cells)):
        return pixels
    gaps = np.ma.getmaskarray(cells) | np.isin(np.ma.getdata(cells), missing)
    return np.ma.MaskedArray(pixels, np.broadcast_to(gaps, pixels.shape))


def _read_rgb(path: Path, page: int, box: Box) -> Array:
    """libtiff converts the colours, and gives them an alpha that the box leaves out."""
    with reading(path):
        pixels = imagecodecs.tiff_decode(path.read_bytes(), index=page, asrgb=True)
    return np.asarray(pixels[subscript(box)])
