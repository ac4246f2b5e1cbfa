"""Arrays as TIFF files. tifffile lays the file out, and blocks are written into it."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from poolsmith.api.dimensions import UNKNOWN
from poolsmith.core.boxes import Box, whole_box
from poolsmith.core.dtypes import Array, DType, Shape, is_bfloat16
from poolsmith.core.pool import Spec
from poolsmith.files import blocks
from poolsmith.files.arrays import BoxWriter, cannot
from poolsmith.files.formats import picture_writing, raster_writing, sidecars
from poolsmith.files.formats.raw import RawCells, Scratch, require_space, scratch_folder
from poolsmith.files.formats.tiff import notes as tiff_notes
from poolsmith.files.meaning import Colour, Meaning, TiffStyle

SUFFIXES = (".tif", ".tiff")
_STRIP_BYTES = 2**18
_PAGE_OVERHEAD_BYTES = 2**10
_MOST_CLASSIC_BYTES = 2**32 - 2**25
_LOSSLESS = ("lzw", "zstd", "lzma", "packbits")
_PICTURE_TYPES = ("uint8", "uint16")
_IMAGEJ_TYPES = (*_PICTURE_TYPES, "int16", "float32")
_OME_TYPES = (*_IMAGEJ_TYPES, "int8", "int32", "uint32", "float64", "bool")


@dataclass(frozen=True)
class _Target:
    cells: RawCells
    order: tuple[int, ...]

    def write(self, box: Box, block: Array) -> None:
        block = block * np.uint8(255) if block.dtype != self.cells.dtype == np.uint8 else block
        self.cells.write(tuple(box[axis] for axis in self.order), block.transpose(self.order))


@contextmanager
def writing(path: Path, spec: Spec, meaning: Meaning) -> Iterator[BoxWriter]:
    picture_writing.require_picture(path, spec, meaning)
    if is_bfloat16(spec.dtype):
        raise cannot("write", path, "TIFF cannot hold bfloat16; use .npy")
    order = _order(meaning)
    shape = tuple(spec.shape[axis] for axis in order)
    bilevel = spec.dtype == bool and meaning.tiff is not None
    dtype = np.dtype("uint8") if spec.dtype == bool and not bilevel else spec.dtype
    options = _options(path, Spec(shape, dtype), [meaning.codes[axis] for axis in order], meaning)
    encoding = _encoding(meaning.tiff or TiffStyle(), dtype, options)
    with sidecars.replacing(path) as partial:
        if not (encoding or bilevel):  # eight bits share a byte, so their blocks are not apart
            require_space(path, partial.parent, spec)
            offset, _ = _write(path, partial, options | {"returnoffset": True})
            yield _Target(RawCells(path, partial, shape, dtype, offset), order).write
            return
        with scratch_folder(partial) as folder:
            cells = Scratch.create(path, folder / "cells", Spec(shape, dtype)).cells
            yield _Target(cells, order).write
            pieces = _pieces(replace(cells, shape=options["shape"]), options, encoding.get("tile"))
            _write(path, partial, options | encoding | {"data": pieces})


def _encoding(style: TiffStyle, dtype: DType, options: dict[str, Any]) -> dict[str, Any]:
    """The input's tiles, and its compression if that loses nothing."""
    if options["truncate"]:  # ImageJ finds the pages of a large stack by their size
        return {}
    flat = not (options["imagej"] or options.get("volumetric"))  # ImageJ reads no tiles
    encoding: dict[str, Any] = {"tile": style.tile} if style.tile and flat else {}
    if style.compression != "none":
        encoding["compression"] = style.compression if style.compression in _LOSSLESS else "zlib"
        takes_one = dtype.kind == "f" or (dtype.kind in "iu" and dtype.itemsize < 8)
        encoding["predictor"] = style.predictor > 1 and takes_one
    return encoding


def _pieces(cells: RawCells, options: dict[str, Any], tile: tuple[int, int] | None) -> Any:
    """Tiles or pages in the file's order, each mapped on its own so that memory holds few."""
    if options.get("volumetric") or cells.dtype == bool:
        return cells.read(whole_box(cells.shape))
    codes = options["metadata"]["axes"]
    is_planar = options.get("planarconfig") == "separate"
    if tile and codes.rstrip("SC").endswith("YX"):
        rows = codes.rindex("Y")
        piece = (*[1] * rows, *tile, *cells.shape[rows + 2 :])
        return (
            np.array(cells.read(box)).reshape([len(run) for run in box[rows:]])
            for box in blocks.boxes(cells.shape, piece)
        )
    if tile or not codes.rstrip("SC").endswith("YX"):
        return cells.read(whole_box(cells.shape))
    first = codes.rindex("Y") - is_planar
    piece = (*[1] * first, *cells.shape[first:])
    return (np.array(cells.read(box)) for box in blocks.boxes(cells.shape, piece))


def names_ome(path: Path) -> bool:
    return path.name.lower().endswith(tuple(f".ome{suffix}" for suffix in SUFFIXES))


def _write(name: Path, path: Path, options: dict[str, Any]) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return tifffile.imwrite(path, **options)
    except (ValueError, tifffile.OmeXmlError) as error:
        raise cannot("write", name, error) from error


def _order(meaning: Meaning) -> tuple[int, ...]:
    """The result's axes as the file has them: a TIFF input's order, or else pages of pictures."""
    codes, order = meaning.codes, list(range(len(meaning.codes)))
    if meaning.tiff:
        if meaning.tiff.planes_at and codes.endswith("S"):
            order.insert(len(codes) + meaning.tiff.planes_at, order.pop())
        return tuple(order)
    if meaning.names and codes.endswith("YX"):
        return tuple(order)
    last = "ZYXS" if "S" in codes else "ZYXC" if not meaning.names or codes[-1] == "C" else "YX"
    return tuple(sorted(order, key=lambda axis: last.find(codes[axis])))


def _options(path: Path, spec: Spec, letters: list[str], meaning: Meaning) -> dict[str, Any]:
    axes = list(zip(letters, spec.shape, strict=True))
    if not meaning.names:  # a tensor's batch of one, or its only channel, is no axis of a picture
        axes = [(code, length) for code, length in axes if length > 1 or code in "YX"]
    codes = "".join(code for code, _ in axes).replace(UNKNOWN, "Q")
    shape = tuple(length for _, length in axes)
    if not meaning.names and "S" not in codes and codes.endswith("C"):
        codes = codes.replace("C", "S")
    style = meaning.tiff or TiffStyle()
    samples, storage = _storage(codes, shape, style)
    flavour = _flavour(path, codes, spec.dtype, meaning, storage)
    options, notes = tiff_notes.resolution_options(meaning, flavour)
    if flavour == "ome":
        notes = tiff_notes.ome_notes(meaning, codes, shape)
    if flavour == "imagej":
        notes |= style.imagej
        notes |= {"vunit": tiff_notes.escaped(str(notes["vunit"]))} if "vunit" in notes else {}
    colour = _colour(meaning, samples, spec.dtype)
    tags = [*tiff_notes.gdal_tags(meaning, samples)]
    tags += raster_writing.geo_tags(path, meaning.place) if meaning.place else ()
    lengths, size = dict(axes), math.prod(shape) * spec.dtype.itemsize
    pages = math.prod(shape) // (lengths["Y"] * lengths["X"] * samples)
    large = size + pages * _PAGE_OVERHEAD_BYTES > _MOST_CLASSIC_BYTES
    return {
        **options,
        **storage,
        "shape": shape,
        "dtype": spec.dtype,
        "photometric": colour.photometric,
        "extrasamples": colour.extras if samples > 1 else (),
        "colormap": colour.palette,
        "iccprofile": colour.profile,
        "imagej": flavour == "imagej",
        "ome": flavour == "ome",
        "metadata": {"axes": codes, **notes},
        "extratags": tags,
        "rowsperstrip": max(_STRIP_BYTES // (lengths["X"] * samples * spec.dtype.itemsize), 1),
        # ImageJ reads no BigTIFF: it lists only the first page of a large stack.
        "bigtiff": large and (flavour != "imagej" or pages == 1),
        "truncate": large and flavour == "imagej",
    }


def _storage(codes: str, shape: Shape, style: TiffStyle) -> tuple[int, dict[str, Any]]:
    """How many samples a pixel has, and how they are stored."""
    if codes.endswith(("YXS", "YXC")) and shape[-1] > 1:
        return shape[-1], {"planarconfig": "contig"}
    at = style.planes_at or -3
    in_planes = len(codes) >= -at and codes[at] in ("SC" if style.planes_at else "S")
    if in_planes and codes.endswith("YX") and shape[at] > 1:
        return shape[at], {"planarconfig": "separate", "volumetric": at == -4}
    # This keeps tifffile from taking a width of 1 for a number of samples.
    return 1, {"planarconfig": "contig"} if codes.endswith("YX") else {}


def _flavour(path: Path, codes: str, dtype: DType, meaning: Meaning, storage: Any) -> str:
    """The input's, if that can hold the result. A plain file notes its axes as tifffile does."""
    fits_ome = dtype.name in _OME_TYPES and codes.endswith(("YX", "YXS", "YXC"))
    fits_ome &= len(set(codes)) == len(codes) and set(codes) <= set("TZCYXSAPRHEQ")
    fits_ome &= not storage.get("volumetric")
    if names_ome(path):
        if not fits_ome:
            raise cannot("write", path, f"OME-TIFF cannot hold {dtype} with axes {codes}; use .tif")
        return "ome"
    flavour = meaning.tiff.flavour if meaning.tiff and not meaning.is_raster else "plain"
    in_order = codes == "".join(code for code in "TZCYXS" if code in codes)
    rgb_fits = "S" not in codes or (dtype == np.uint8 and _has_rgb(meaning))
    if flavour == "imagej" and in_order and rgb_fits and dtype.name in _IMAGEJ_TYPES:
        return flavour
    placed = any(d.step for d in meaning.dimensions) and not (meaning.tiff or meaning.place)
    return "ome" if fits_ome and (flavour != "plain" or placed) else "plain"


def _has_rgb(meaning: Meaning) -> bool:
    return meaning.colour is not None and meaning.colour.photometric == "rgb"


def _colour(meaning: Meaning, samples: int, dtype: DType) -> Colour:
    colour = meaning.colour
    if colour is None or colour.samples != samples:
        # The last of a store's two or four channels is a measurement, and no alpha.
        names = meaning.names or ()
        is_picture = not names or (samples == 3 and "band" not in names)
        return Colour.usual(samples) if is_picture and dtype.name in _PICTURE_TYPES else Colour()
    if colour.palette is None:
        return colour
    if not colour.has_palette_for(dtype):
        return replace(colour, photometric="minisblack", palette=None)
    return replace(colour, photometric="palette")
