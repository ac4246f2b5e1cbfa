"""Rasters as GDAL writes them. Needs the geo extra.

Blocks collect in plain files that any worker can reach. A VRT describes those to GDAL, which
copies it to a GeoTIFF.
"""

import importlib
import io
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ElementTree, SubElement

import numpy as np
import tifffile

from poolsmith import kernels
from poolsmith.core.dtypes import DType
from poolsmith.core.pool import Spec
from poolsmith.files.arrays import BoxWriter, cannot
from poolsmith.files.formats import sidecars
from poolsmith.files.formats.raster_reading import gdal
from poolsmith.files.formats.raw import RawCells, Scratch, scratch_folder
from poolsmith.files.meaning import Band, Colour, Meaning, TiffStyle, as_text
from poolsmith.files.place import Place

GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
TILE_SIDE = 512
_TYPES = {"uint8": "Byte", "bool": "Byte", "float32": "Float32", "float64": "Float64"}
_TYPES |= {f"{u.lower()}int{n}": f"{u}Int{n}" for u in ("", "U") for n in (16, 32, 64)}
_TYPES |= {"int8": "Int8"}
_LOSSLESS = ("none", "lzw", "deflate", "zstd", "lzma", "lerc", "lerc_deflate", "lerc_zstd")
_PREDICTING = ("lzw", "deflate", "zstd")
_KINDS = {"rgb": ("red", "green", "blue"), "separated": ("cyan", "magenta", "yellow", "black")}


def holds(spec: Spec, meaning: Meaning) -> bool:
    """Whether it has rows, columns and bands, and no more."""
    others = [n for n, code in zip(spec.shape, meaning.codes, strict=True) if code not in "YX"]
    has_plane = set("YX") <= set(meaning.codes) and 0 not in spec.shape
    return has_plane and sum(n > 1 for n in others) < 2 and spec.dtype.name in _TYPES


@contextmanager
def writing(path: Path, spec: Spec, meaning: Meaning) -> Iterator[BoxWriter]:
    with writing_levels(path, [spec], meaning, optimised=False) as (scratch,):
        yield scratch.write


@contextmanager
def writing_levels(
    path: Path,
    specs: Sequence[Spec],
    meaning: Meaning,
    optimised: bool = True,
    address: str | None = None,
) -> Iterator[list[Scratch]]:
    """For each level, where to put its blocks. Only a cloud-optimised file has several.

    Given an `address`, level 0 is copied from that raster, and needs no blocks.
    """
    if not holds(specs[0], meaning):
        what = f"{specs[0].dtype} of shape {specs[0].shape} ({meaning.codes})"
        raise cannot("write", path, f"a GeoTIFF cannot hold {what}; use .zarr")
    with gdal("write", path):  # without it, fail before the work
        importlib.import_module("rasterio.shutil")
    with sidecars.replacing(path) as partial, scratch_folder(partial) as folder:
        levels = [
            Scratch.create(path, folder / str(number), spec, meaning.masked)
            for number, spec in enumerate(specs)
        ]
        yield levels
        with gdal("write", path) as rasterio:
            top, *_ = [
                _virtual(levels[n:], meaning, None if n else address) for n in range(len(levels))
            ]
            with rasterio.open(top, "r+") as file:
                _describe(rasterio, file, meaning, specs[0].dtype)
            options = _options(meaning.tiff or TiffStyle(compression=""), specs[0].dtype, optimised)
            if meaning.colour and meaning.colour.extras and not optimised:
                options |= {"alpha": "premultiplied"} if meaning.colour.extras[-1] == 1 else {}
            rasterio.shutil.copy(top, partial, **options)


def _virtual(levels: Sequence[Scratch], meaning: Meaning, address: str | None) -> Path:
    """A VRT of the first level, with those of the others as its overviews."""
    cells, valid = levels[0].cells, levels[0].valid
    lengths = dict(zip(meaning.codes, cells.shape, strict=True))
    root = Element("VRTDataset", rasterXSize=str(lengths["X"]), rasterYSize=str(lengths["Y"]))
    for number in range(int(np.prod(cells.shape)) // (lengths["Y"] * lengths["X"])):
        if address:
            band = SubElement(root, "VRTRasterBand", dataType=_TYPES[cells.dtype.name])
            _source(band, "SimpleSource", address, str(number + 1))
        else:
            band = _band(root, cells, meaning.codes, number)
        if meaning.missing:  # as text, which keeps every digit of a 64-bit integer
            SubElement(band, "NoDataValue").text = repr(meaning.missing[0])
        for level in levels[1:]:
            _source(band, "Overview", f"{level.cells.path.name}.vrt", str(number + 1))
    if valid:
        mask = _band(SubElement(root, "MaskBand"), valid, meaning.codes, 0)
        for level in levels[1:]:
            _source(mask, "Overview", f"{level.cells.path.name}.vrt", "mask,1")
    path = cells.path.with_suffix(".vrt")
    ElementTree(root).write(path, "utf-8")
    return path


def _band(parent: Element, cells: RawCells, codes: str, number: int) -> Element:
    kind = {"dataType": _TYPES[cells.dtype.name], "subClass": "VRTRawRasterBand"}
    band = SubElement(parent, "VRTRasterBand", kind)
    SubElement(band, "SourceFilename", relativeToVRT="1").text = cells.path.name
    axes = zip(codes, cells.steps, cells.shape, strict=True)
    across = max((step for code, step, n in axes if code not in "YX" and n > 1), default=0)
    steps = dict(zip(codes, cells.steps, strict=True))
    offsets = {"Image": number * across, "Pixel": steps["X"], "Line": steps["Y"]}
    for name, offset in offsets.items():
        SubElement(band, f"{name}Offset").text = str(offset)
    return band


def _source(band: Element, kind: str, name: str, number: str) -> None:
    source = SubElement(band, kind)
    SubElement(source, "SourceFilename", relativeToVRT=str(int(kind == "Overview"))).text = name
    SubElement(source, "SourceBand").text = number


def _describe(rasterio: Any, file: Any, meaning: Meaning, dtype: DType) -> None:
    _put(rasterio, file, meaning.place or Place())
    file.update_tags(**(meaning.tiff.tags if meaning.tiff else {}))
    colour = meaning.colour if meaning.colour and meaning.colour.samples == file.count else Colour()
    kinds = [*_KINDS.get(colour.photometric, ("gray",)), *["undefined"] * file.count][: file.count]
    kinds[-1] = "alpha" if colour.has_alpha else kinds[-1]
    usual = [Band(unit=meaning.attributes.get("units"), kind=kind) for kind in kinds]
    bands = meaning.bands if len(meaning.bands) == file.count else usual
    for number, band in enumerate(bands, 1):
        file.set_band_description(number, as_text(band.name or ""))
        file.set_band_unit(number, as_text(band.unit or ""))
        file.update_tags(number, **band.tags)
    named = [band.kind.replace("palette", "gray") for band in bands]
    file.colorinterp = [rasterio.enums.ColorInterp[kind] for kind in named]
    if colour.has_palette_for(dtype):
        entries = (colour.palette.T >> 8).tolist()
        file.write_colormap(1, {n: (*entry, 255) for n, entry in enumerate(entries)})
    if meaning.packing:
        packing = meaning.packing * (file.count if len(meaning.packing) == 1 else 1)
        file.scales, file.offsets = zip(*packing, strict=True)


def _put(rasterio: Any, file: Any, place: Place) -> None:
    crs = rasterio.CRS.from_wkt(place.crs) if place.crs else rasterio.CRS()
    if place.transform:
        file.transform = rasterio.Affine.from_gdal(*place.transform)
    if place.points and not place.transform:
        file.gcps = [rasterio.control.GroundControlPoint(*point) for point in place.points], crs
    elif crs:
        file.crs = crs
    if place.model:
        file.update_tags(ns="RPC", **place.model)


def _options(style: TiffStyle, dtype: DType, optimised: bool) -> dict[str, Any]:
    lossless = _LOSSLESS if optimised else (*_LOSSLESS, "packbits")
    compression = style.compression if style.compression in lossless else "deflate"
    if compression.startswith("lerc") and dtype.name in ("int64", "uint64"):
        compression = "deflate"
    options: dict[str, Any] = {"compress": compression.upper(), "bigtiff": "IF_SAFER"}
    options["num_threads"] = kernels.get_num_threads()
    if style.predictor > 1 and compression in _PREDICTING:
        floats = style.predictor == 3 and dtype.kind == "f"
        names = ("STANDARD", "FLOATING_POINT") if optimised else (2, 3)
        options["predictor"] = names[floats]
    if optimised:
        is_square = style.tile and style.tile[0] == style.tile[1] >= 128
        side = style.tile[0] if style.tile and is_square else TILE_SIDE
        return options | {"driver": "COG", "blocksize": side, "overviews": "FORCE_USE_EXISTING"}
    if style.tile:
        options |= {"tiled": True, "blockysize": style.tile[0], "blockxsize": style.tile[1]}
    return options | {"driver": "GTiff", "interleave": "band" if style.planes_at else "pixel"}


@contextmanager
def _one_pixel(name: Path, place: Place) -> Iterator[Any]:
    """A GeoTIFF in memory, from which another file can take GDAL's spelling of a place."""
    with gdal("write", name) as rasterio, rasterio.MemoryFile() as memory:
        with memory.open(driver="GTiff", width=1, height=1, count=1, dtype="uint8") as file:
            _put(rasterio, file, place)
        yield memory


def geo_tags(name: Path, place: Place) -> list[Any]:
    """As tifffile's `extratags`, for a stack that GDAL could not write."""
    with (
        _one_pixel(name, place) as memory,
        tifffile.TiffFile(io.BytesIO(memory.read())) as tiff,
    ):
        return [tag.astuple() for tag in tiff.pages.first.tags if tag.code in GEO_TAGS]


def write_sidecars(name: Path, picture: Path, place: Place) -> None:
    """A PNG's or a JPEG's world file, and the file in which GDAL keeps its coordinate system."""
    with _one_pixel(name, place) as memory, scratch_folder(picture) as folder:
        importlib.import_module("rasterio.shutil").copy(
            memory.name, folder / "a.png", driver="PNG", worldfile=True
        )
        for made, wanted in [
            ("a.wld", sidecars.world_file(picture)),
            ("a.png.aux.xml", picture.with_name(f"{picture.name}.aux.xml")),
        ]:
            if (folder / made).exists():
                shutil.move(folder / made, wanted)
