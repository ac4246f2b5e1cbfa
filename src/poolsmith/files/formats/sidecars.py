"""The files that GDAL reads beside a picture: its mask, overviews, metadata and world file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import tifffile

from poolsmith.core import atomic
from poolsmith.core.dtypes import Array

_AFTER_NAME: tuple[str, ...] = (
    ".aux.xml",
    ".msk",
    ".ovr",
    ".msk.ovr",
    ".ovr.aux.xml",
    ".msk.aux.xml",
    ".aux",
)
_AFTER_NAME += (".vat.dbf", ".vat.cpg")
_GDAL_METADATA = 42112
_PICTURES = (".tif", ".tiff", ".png", ".jpg", ".jpeg", ".jp2", ".bmp", ".gif")


def world_file(path: Path) -> Path:
    return path.with_suffix(f".{path.suffix[1:2]}{path.suffix[-1:]}w".lower())


def write_missing(picture: Path, bands: int, value: float) -> None:
    """Adds it to the picture's metadata, which may hold its place already."""
    path = picture.with_name(f"{picture.name}.aux.xml")
    root = ElementTree.fromstring(path.read_bytes() if path.exists() else b"<PAMDataset/>")
    for number in range(1, bands + 1):
        band = ElementTree.SubElement(root, "PAMRasterBand", band=str(number))
        ElementTree.SubElement(band, "NoDataValue").text = repr(value)
    path.write_bytes(ElementTree.tostring(root))


def write_mask(picture: Path, valid: Array) -> None:
    """Of rows, columns and bands. The flag 2 says that one mask serves all the bands."""
    is_shared = bool((valid == valid[..., :1]).all())
    flags = "".join(
        f'<Item name="INTERNAL_MASK_FLAGS_{n + 1}">{2 * is_shared}</Item>'
        for n in range(valid.shape[2])
    )
    tifffile.imwrite(
        picture.with_name(f"{picture.name}.msk"),
        (valid[..., 0] if is_shared else valid).astype("uint8") * 255,
        photometric="minisblack",
        planarconfig=None if is_shared else "contig",
        compression="zlib",
        extratags=[(_GDAL_METADATA, "s", 0, f"<GDALMetadata>{flags}</GDALMetadata>", True)],
    )


def _names(path: Path) -> set[str]:
    """Some follow its whole name. Others follow its stem, which other pictures may share."""
    after_stem = (world_file(path).suffix, f"{path.suffix.lower()}w", ".wld", ".rpb", "_rpc.txt")
    ends = [(path.name, end) for end in _AFTER_NAME] + [(path.stem, end) for end in after_stem]
    return {start + spelt for start, end in ends for spelt in (end, end.upper())}


def beside(path: Path) -> list[Path]:
    return [found for name in sorted(_names(path)) if _is_file(found := path.with_name(name))]


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # the longer name is more than a file may have
        return False


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """As `atomic.replacing`. The new file's sidecars follow it, and the old one's are removed."""
    new: list[Path] = []
    try:
        with atomic.replacing(path) as partial:
            try:
                yield partial
            finally:
                new = beside(partial)
        others = [path.with_suffix(s) for suffix in _PICTURES for s in (suffix, suffix.upper())]
        others = [other for other in others if _is_file(other) and not other.samefile(path)]
        shared = {name for other in others for name in _names(other)}
        for old in beside(path):
            if old.name not in shared:
                old.unlink(missing_ok=True)
        for sidecar in new:
            name = sidecar.name.replace(partial.name, path.name).replace(partial.stem, path.stem)
            sidecar.replace(path.with_name(name))
    finally:
        for sidecar in new:
            sidecar.unlink(missing_ok=True)
