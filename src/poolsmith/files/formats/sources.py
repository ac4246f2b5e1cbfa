"""Opening an input. Which adapter reads it is decided once, from the file itself."""

from pathlib import Path

from poolsmith.core import checks
from poolsmith.core.dtypes import element_type
from poolsmith.core.errors import PoolingError
from poolsmith.core.pool import Spec
from poolsmith.dialects.axes import POOLED_LETTERS
from poolsmith.files.arrays import Stored, cannot
from poolsmith.files.formats import datasets, npy, raster_reading, stores
from poolsmith.files.formats.picture_reading import open_picture
from poolsmith.files.formats.tiff import reading as tiff


def _start(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(len(npy.MAGIC))


def open_source(
    path: Path, series: int | None = None, layout: str | None = None, entries: bool = False
) -> Stored:
    """A `layout` that ends in a pooled axis takes a file's planes of samples where they are.

    `entries` asks for a PNG's palette entries, in place of their colours.
    """
    start, suffix = _start(path), path.suffix.lower()
    bands_last = not layout or layout[-1].upper() not in POOLED_LETTERS
    if start.startswith(tiff.MAGICS) and suffix != ".npy":
        return tiff.open_tiff(path, series, bands_last)
    address = datasets.address_of(path)
    if not (address or path.is_file() or path.is_dir()):
        raise cannot("read", path, "it is not a plain file" if path.exists() else "no such file")
    if series:
        raise PoolingError(f"--series {series}: only a TIFF holds several images, and not {path}")
    if address:
        return datasets.open_variable(address)
    if path.is_dir():
        return stores.open_store(path)
    if start == npy.MAGIC or suffix == ".npy":
        return npy.open_npy(path)
    if suffix in raster_reading.DRIVERS:
        return raster_reading.open_raster(path, bands_last=bands_last)
    return open_picture(path, entries)


def spec_of(path: Path, stored: Stored) -> Spec:
    try:
        return Spec(checks.shape_of(stored.shape), element_type(stored.dtype))
    except PoolingError as error:
        raise cannot("pool", path, error) from error
