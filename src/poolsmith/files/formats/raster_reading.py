"""Rasters as GDAL reads them, with their masks and sidecars. Needs the geo extra."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from poolsmith.core.boxes import Box
from poolsmith.core.dtypes import Array, DType, finite_range, held_by, is_float
from poolsmith.core.errors import PoolingError, import_extra
from poolsmith.files.arrays import BoxReader, Stored, cannot, require_in_sight
from poolsmith.files.formats import shown
from poolsmith.files.meaning import Band, Colour, Dimension, Meaning, TiffStyle
from poolsmith.files.place import Place

DRIVERS = {
    ".vrt": "VRT",
    ".jp2": "JP2OpenJPEG",
    ".img": "HFA",
    ".asc": "AAIGrid",
    ".hgt": "SRTMHGT",
    ".bil": "EHdr",
}
"""The rasters that are known by their suffix. A TIFF is known by its tags and its sidecars."""
_CACHE_BYTES = 64 * 2**20  # by default GDAL takes a twentieth of the machine's memory
_PHOTOMETRICS = {"red": "rgb", "cyan": "separated", "palette": "palette"}
_UNTRUE_TAGS = ("STATISTICS_", "NODATA_VALUES", "TIFFTAG_", "OVR_RESAMPLING_ALG")
_TRUE_TIFF_TAGS = ("TIFFTAG_COPYRIGHT", "TIFFTAG_ARTIST", "TIFFTAG_DATETIME")

logging.getLogger("rasterio").addHandler(logging.NullHandler())


@contextmanager
def gdal(verb: str, name: Path) -> Iterator[Any]:
    """rasterio, whose errors become refusals of the file."""
    rasterio = import_extra("rasterio", "geo")
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    warnings.filterwarnings("ignore", category=rasterio.errors.NodataShadowWarning)
    try:
        with rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES, GDAL_TIFF_INTERNAL_MASK=True):
            yield rasterio
    except (PoolingError, MemoryError):
        raise
    except Exception as error:  # each of GDAL's drivers has errors of its own
        raise cannot(verb, name, error.__cause__ or error) from error


@dataclass(frozen=True)
class _Reader:
    """Opens the file for each box, since one handle serves only one thread."""

    name: Path
    path: Path
    address: str
    driver: str | None
    masked: bool
    nodata: float | None
    """If GDAL must be asked which cells have it: a float's may be spelt with too few digits."""

    def __call__(self, box: Box) -> Array:
        require_in_sight("read", self.name, self.path)
        rows, columns, *bands = box
        indexes = [band + 1 for band in bands[0]] if bands else 1
        window = (rows.start, rows.stop), (columns.start, columns.stop)
        with (
            gdal("read", self.name) as rasterio,
            rasterio.open(self.address, driver=self.driver) as file,
        ):
            cells = file.read(indexes, window=window)
            if self.masked:
                cells = np.ma.MaskedArray(cells, _gaps(file, indexes, window))
            elif self.nodata is not None:
                np.copyto(cells, self.nodata, where=file.read_masks(indexes, window=window) == 0)
        return cells.transpose(1, 2, 0) if bands else cells  # type: ignore[no-any-return]


def with_sidecars(stored: Stored, path: Path) -> Stored:
    """A file that another library reads, with the place, mask and missing value that GDAL finds."""
    with gdal("read", path) as rasterio, rasterio.open(path.absolute()) as file:
        meaning = replace(stored.meaning, place=_place(file))
        lengths = dict(zip(meaning.codes, stored.shape, strict=True))
        if (lengths.get("Y"), lengths.get("X")) != file.shape:
            return stored
        # Its samples outnumber the bands if it had a palette, or a transparent colour.
        is_expanded = lengths.get("S", 1) > file.count
        nodata = None if is_expanded else _nodata(file, stored.dtype)
        if not meaning.missing and nodata is not None:
            meaning = replace(meaning, missing=(nodata,))
        has_become_alpha = is_expanded and meaning.alpha_axis is not None
        if not (has_become_alpha and rasterio.enums.MaskFlags.nodata in file.mask_flag_enums[0]):
            meaning = _with_masks(meaning, file)
        by_band = meaning.masked_by_band and lengths.get("S") == file.count
    if not meaning.masked:
        return replace(stored, meaning=meaning)
    read = partial(_read_masked, stored.read, path.absolute(), meaning.codes, by_band)
    return replace(stored, read=read, meaning=replace(meaning, masked_by_band=by_band))


def _with_masks(meaning: Meaning, file: Any) -> Meaning:
    """An alpha band is read as a band. Any other mask says more than one value could."""
    flags = [{flag.name for flag in band} for band in file.mask_flag_enums]
    hiding = [band for band in flags if not band & {"all_valid", "alpha"}]
    masked = any(band != {"nodata"} or not meaning.missing for band in hiding)
    return replace(meaning, masked=masked, masked_by_band=masked and not _shares_a_mask(file))


def _shares_a_mask(file: Any) -> bool:
    shared = ("per_dataset" in [flag.name for flag in band] for band in file.mask_flag_enums)
    return file.count == 1 or all(shared)


def _gaps(file: Any, bands: int | list[int], window: Any) -> Array:
    """Of a masked file. Where each band has its own, they take in the transparent pixels."""
    gaps: Array = file.read_masks(bands, window=window) == 0
    has_alpha = file.colorinterp[-1].name == "alpha" and file.dtypes[-1] in ("uint8", "uint16")
    if has_alpha and not _shares_a_mask(file):
        gaps |= file.read(file.count, window=window) == 0
    return gaps


def _read_masked(read: BoxReader, path: Path, codes: str, by_band: bool, box: Box) -> Array:
    cells, runs = read(box), dict(zip(codes, box, strict=True))
    bands = [band + 1 for band in runs["S"]] if by_band else [1]
    with gdal("read", path) as rasterio, rasterio.open(path) as file:
        gaps = _gaps(file, bands, tuple((runs[c].start, runs[c].stop) for c in "YX"))
    lengths = dict(zip("SYX", gaps.shape, strict=True))
    gaps = gaps.transpose(np.argsort([codes.find(code) for code in "SYX"]))
    gaps = gaps.reshape([lengths.get(code, 1) for code in codes])
    return np.ma.MaskedArray(cells, np.broadcast_to(gaps, cells.shape))


def open_raster(path: Path, page: int = 0, bands_last: bool = True) -> Stored:
    driver = DRIVERS.get(path.suffix.lower(), "GTiff")
    address = f"GTIFF_DIR:{page + 1}:{path.absolute()}" if page else str(path.absolute())
    with gdal("read", path) as rasterio, rasterio.open(address, driver=driver) as file:
        if len(set(file.dtypes)) != 1 or file.dtypes[0].startswith("complex"):
            raise ValueError(f"its bands are {', '.join(file.dtypes)}: they need one real type")
        dtype, bands = np.dtype(file.dtypes[0]), (file.count,) * (file.count > 1)
        nodata = _nodata(file, dtype)
        missing = () if nodata is None else (nodata,)
        meaning = _with_masks(replace(_meaning(file), missing=missing), file)
        masked = meaning.masked
        is_vague = nodata is not None and is_float(dtype) and not math.isnan(nodata)
        reader = _Reader(
            path, path.absolute(), address, driver, masked, nodata if is_vague else None
        )
        chunk = (*file.block_shapes[0], *bands)
        stored = Stored((*file.shape, *bands), dtype, reader, meaning, chunk, picture=True)
        if driver == "VRT":
            stored = replace(stored, part_of=_mosaic(rasterio, path))
    stored = replace(
        stored, fastest_first=(1, 0, 2) if bands else (), address=None if masked else address
    )
    stored = replace(stored, shown=shown.of_palette(stored))
    return stored if bands_last or not bands else stored.transposed([2, 0, 1])


def _mosaic(rasterio: Any, path: Path) -> tuple[Path, ...]:
    """A VRT's files, and those of each VRT among them."""
    found = [path.resolve()]
    for part in found:
        if part.suffix.lower() == ".vrt" and part.is_file():
            with rasterio.open(part, driver="VRT") as file:
                found += {Path(name).resolve() for name in file.files} - set(found)
    return tuple(found)


def _nodata(file: Any, dtype: DType) -> float | None:
    """The value that all the bands share, if a cell can hold it exactly."""
    if len(set(map(repr, file.nodatavals))) == 1 and file.nodata is not None:
        value = file.nodata
        if dtype.kind in "iu" and abs(value) > 2**53:  # rasterio has rounded it to a float
            return next((end for end in finite_range(dtype) if float(end) == value), None)
        with suppress(PoolingError):
            return held_by(dtype, "nodata", value)
    return None


def _place(file: Any) -> Place | None:
    points, crs = file.gcps
    crs = crs if crs and points and file.transform.is_identity else file.crs or crs
    place = Place(
        crs.to_wkt(version="WKT2_2019") if crs else None,
        None if file.transform.is_identity else file.transform.to_gdal(),
        tuple((p.row, p.col, p.x, p.y, p.z) for p in points),
        file.tags(ns="RPC"),
        crs.linear_units if crs and crs.is_projected else None,
    )
    return None if place == Place() else place


def _true_tags(tags: dict[str, str]) -> dict[str, str]:
    return {k: v for k, v in tags.items() if k in _TRUE_TIFF_TAGS or not k.startswith(_UNTRUE_TAGS)}


def _meaning(file: Any) -> Meaning:
    kinds = [kind.name for kind in file.colorinterp]
    colour = _colour(file, kinds)
    bands = tuple(
        Band(file.descriptions[n], file.units[n], kinds[n], _true_tags(file.tags(n + 1)))
        for n in range(file.count)
    )
    packing = tuple(zip(file.scales, file.offsets, strict=True))
    if len(set(packing)) == 1:
        packing = () if packing[0] == (1, 0) else packing[:1]
    units = set(file.units)
    structure = file.tags(ns="IMAGE_STRUCTURE")
    style = TiffStyle(
        "gdal",
        planes_at=-3 if structure.get("INTERLEAVE") == "BAND" else None,
        compression=structure.get("COMPRESSION", "none" if file.driver == "GTiff" else "").lower(),
        predictor=int(structure.get("PREDICTOR", 1)),
        tile=file.block_shapes[0] if _is_tiled(file) else None,
        tags=_true_tags(file.tags()),
    )
    return Meaning(
        tuple(map(Dimension, "YXS"[: 2 + (file.count > 1)], ("y", "x", "band"))),
        packing=packing,
        attributes={"units": bands[0].unit} if len(units) == 1 and bands[0].unit else {},
        bands=bands,
        labels=colour.palette is not None or bands[0].tags.get("LAYER_TYPE") == "thematic",
        colour=colour,
        place=_place(file),
        tiff=style,
    )


def _is_tiled(file: Any) -> bool:
    rows, columns = file.block_shapes[0]
    return bool(rows % 16 == columns % 16 == 0 and (columns != file.width or rows == columns))


def _colour(file: Any, kinds: list[str]) -> Colour:
    photometric, palette = _PHOTOMETRICS.get(kinds[0], "minisblack"), None
    if file.count == 1 and file.dtypes[0] in ("uint8", "uint16"):
        with suppress(ValueError):  # it has none
            table = np.zeros((256 ** np.dtype(file.dtypes[0]).itemsize, 4), np.uint16)
            entries = file.colormap(1)
            table[list(entries)] = list(entries.values())
            photometric, palette = "palette", table[:, :3].T * 257
    if palette is None and (photometric == "palette" or file.count < 3):
        photometric = "minisblack"
    count = file.count - {"rgb": 3, "separated": 4}.get(photometric, 1)
    extras = tuple(2 if kind == "alpha" else 0 for kind in kinds[file.count - count :])
    if file.tags(file.count, ns="IMAGE_STRUCTURE").get("ALPHA") == "PREMULTIPLIED":
        extras = (*extras[:-1], 1)
    return Colour(photometric, file.count, extras or None, palette)
