"""TIFF files as arrays: every band, plane and type as stored."""

import logging
import math
import secrets
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import COMPRESSION

from poolsmith.api.dimensions import UNKNOWN
from poolsmith.files import declared
from poolsmith.files.arrays import Stored
from poolsmith.files.formats import raster_reading, shown, sidecars
from poolsmith.files.formats.raster_writing import GEO_TAGS
from poolsmith.files.formats.tiff import notes as tiff_notes
from poolsmith.files.formats.tiff import pages as tiff_pages
from poolsmith.files.meaning import Colour, Dimension, Meaning, TiffStyle, names_for

MAGICS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEGS = (COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.JPEG_LOSSY, COMPRESSION.ALT_JPEG)
_COLOURS = ("minisblack", "miniswhite", "rgb", "palette", "separated", "ycbcr", "cielab", "icclab")

# tifffile logs damage and reads on. Here it is refused, in one line.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def open_tiff(path: Path, number: int | None, bands_last: bool) -> Stored:
    with tiff_pages.reading(path), tifffile.TiffFile(path) as tiff:
        images = tiff_pages.images(tiff)
        series = tiff_pages.picked(images, number)
        part_of = (path, *_ome_files(tiff, path)) if len(images) > 1 or series.is_multifile else ()
        page, notes = series.keyframe, _description(tiff, series)
        has_place = any(code in page.tags for code in GEO_TAGS)
        has_more = has_place or bool(sidecars.beside(path)) or _has_mask(tiff, page)
        has_notes = tiff_notes.GDAL_NODATA in page.tags or tiff_notes.GDAL_METADATA in page.tags
        is_plane = math.prod(series.shape) == page.size
        is_named = series.kind in ("ome", "imagej") or "axes" in notes
        # GDAL sees one page, and nothing of its axes. A map's rows, columns and bands need no more.
        is_map = has_place and notes.get("axes") in ("YX", "YXS", "SYX")
        if is_plane and (is_map or ((has_more or has_notes) and not is_named)):
            return replace(
                raster_reading.open_raster(path, page.index, bands_last), part_of=part_of
            )
        pages = tiff_pages.Pages(path, series, 0)
        meaning = _meaning(tiff, series, number or 0, _codes(tiff, series, notes), notes)
        if has_place:  # the pages of a stack of maps are dates or bands, unless it says otherwise
            dimensions = [replace(d, code=d.code.replace(UNKNOWN, "Q")) for d in meaning.dimensions]
            meaning = replace(meaning, dimensions=tuple(dimensions))
        stored = Stored(tuple(series.shape), series.dtype, pages.read, meaning, pages.chunks)
        stored = declared.with_possible_missing(stored, path)
        fill = next(iter(stored.meaning.missing), 0)
        reader = tiff_pages.PageReader(path, path.resolve(), number, fill, secrets.token_hex(8))
        # tifffile stores any array as pages, so without axes they need not be pictures.
        stored = replace(stored, read=reader, picture=series.kind != "shaped" or "axes" in notes)
        if has_more:
            stored = raster_reading.with_sidecars(stored, path)
        picture = shown.of_tiff(stored, page)
        if picture and shown.is_only_a_picture(page):
            stored, picture = picture, None
        arrange = partial(_arranged, page, pages.sample_axis, bands_last)
        return replace(arrange(stored), shown=picture and arrange(picture), part_of=part_of)


def _ome_files(tiff: Any, path: Path) -> set[Path]:
    named = ElementTree.fromstring(tiff.ome_metadata).iter() if tiff.is_ome else ()
    return {path.parent / entry.attrib["FileName"] for entry in named if entry.get("FileName")}


def _has_mask(tiff: Any, page: Any) -> bool:
    return any(series.keyframe.is_mask for series in tiff.series if series.keyframe is not page)


def _arranged(page: Any, sample_axis: int | None, bands_last: bool, stored: Stored) -> Stored:
    """Upright, and with its bands last however they are stored."""
    # GDAL, which georeferencing is written for, takes no notice of the orientation.
    if not stored.meaning.place:
        stored = stored.upright(page.tags.valueof("Orientation"))
    if page.shaped[0] == 1 or sample_axis is None:
        return stored
    rank = len(stored.shape)
    style = replace(stored.meaning.tiff or TiffStyle(), planes_at=sample_axis - rank)
    stored = replace(stored, meaning=replace(stored.meaning, tiff=style))
    if bands_last and stored.meaning.codes[sample_axis] == "S":
        return stored.transposed([*range(sample_axis), *range(sample_axis + 1, rank), sample_axis])
    return stored


def _description(tiff: Any, series: Any) -> dict[str, Any]:
    if series.kind == "shaped":
        return dict(tiff.shaped_metadata[[s.keyframe for s in tiff.series].index(series.keyframe)])
    notes = dict(tiff.imagej_metadata or {})
    held = math.prod(series.shape) // series.keyframe.size
    if series.kind != "ome" and notes.get("images", 0) > held * series.keyframe.shaped[0]:
        raise ValueError(f"it is truncated: it describes {notes['images']} images, and has {held}")
    return notes


def _codes(tiff: Any, series: Any, notes: dict[str, Any]) -> str:
    codes = str(series.axes).upper()
    if series.kind == "generic" and (tiff.is_ome or tiff.is_imagej):
        return codes.replace("I", "Q")  # its description, which is unusable, may list channels
    if series.kind == "imagej" and "Z" not in codes:
        return codes.replace("I", "Z")  # as ImageJ takes a plain stack
    if series.kind == "shaped" and "axes" not in notes:
        codes = codes.replace("Q", UNKNOWN)
    return codes.replace("I", UNKNOWN)


def _meaning(tiff: Any, series: Any, number: int, codes: str, notes: dict[str, Any]) -> Meaning:
    page = series.keyframe
    colour, codec = _colour(page), getattr(page.compression, "name", "").lower()
    tile = (page.tilelength, page.tilewidth) if page.is_tiled else None
    meaning = Meaning(
        tuple(map(Dimension, codes, names_for(codes))),
        labels=colour.palette is not None and series.kind != "imagej",
        colour=colour,
        tiff=TiffStyle(compression=codec, predictor=int(page.predictor), tile=tile),
    )
    meaning = tiff_notes.with_resolution(meaning, page.tags, notes)
    if series.kind == "imagej":
        meaning = tiff_notes.with_imagej(meaning, notes)
    if series.kind == "ome":
        meaning = tiff_notes.with_ome(meaning, tiff.ome_metadata, number)
    return tiff_notes.with_gdal(meaning, page.tags)


def _colour(page: Any) -> Colour:
    photometric = getattr(page.photometric, "name", "").lower()
    if photometric == "ycbcr" and page.compression in _JPEGS and page.shaped[0] == 1:
        photometric = "rgb"  # as the decoder gives it
    palette = None
    if photometric == "palette" and page.colormap is not None:
        entries = 256 ** min(page.dtype.itemsize, 2)
        palette = np.pad(page.colormap, [(0, 0), (0, max(entries - page.colormap.shape[1], 0))])
    if photometric not in _COLOURS or (photometric == "palette" and palette is None):
        photometric = "minisblack"
    extras = tuple(map(int, page.extrasamples)) or None
    return Colour(photometric, page.samplesperpixel, extras, palette, page.iccprofile)
