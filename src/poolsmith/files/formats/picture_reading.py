"""PNG and JPEG files as arrays: upright, and at their full depth."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from poolsmith.core.boxes import subscript
from poolsmith.files.arrays import Stored, cannot
from poolsmith.files.formats import raster_reading, shown, sidecars
from poolsmith.files.meaning import Colour, Dimension, Meaning, names_for

# Pillow refuses at twice this; its own limit would turn away an ordinary scan or mosaic.
_MANY_PIXELS = 2**30

# libpng warns of flaws in colour profiles, which are never applied here.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())


def open_picture(path: Path, entries: bool) -> Stored:
    """`entries` asks for those of a palette, if it has one, in place of their colours."""
    try:
        with _tolerances(), Image.open(path, formats=("PNG", "JPEG")) as image:
            is_png = image.format == "PNG"
            if is_png and getattr(image, "is_animated", False):
                raise ValueError("it is an animation: save its frames as a TIFF or a .npy file")
            has_entries = entries and image.mode == "P"
            if is_png and not has_entries:  # Pillow keeps only 8 bits of its colour samples
                pixels = imagecodecs.png_decode(path.read_bytes())
            else:
                pixels = np.asarray(image)
            orientation = image.getexif().get(ExifTags.Base.Orientation)
            samples = np.atleast_3d(pixels).shape[2]
            colour = Colour("separated", 4) if image.mode == "CMYK" else Colour.usual(samples)
            colour = _palette(image) if has_entries else colour
            colour = replace(colour, profile=image.info.get("icc_profile") or None)
    except UnidentifiedImageError:
        reason = "it is not a .npy file, nor NetCDF, nor an image of a kind that can be read"
        raise cannot("read", path, reason) from None
    except Exception as error:  # a damaged file can fail anywhere in a decoder
        raise cannot("read", path, error) from error
    codes = "YXS"[: pixels.ndim]
    meaning = Meaning(tuple(map(Dimension, codes, names_for(codes))), colour=colour)
    stored = Stored(pixels.shape, pixels.dtype, lambda box: pixels[subscript(box)], meaning)
    stored = replace(
        stored, meaning=replace(meaning, labels=has_entries), loaded=True, picture=True
    )
    if sidecars.beside(path):  # GDAL, which they are written for, ignores the orientation
        stored = raster_reading.with_sidecars(stored, path)
    else:
        stored = stored.upright(orientation)
    return replace(stored, shown=shown.of_palette(stored))


def _palette(image: Image.Image) -> Colour:
    listed = np.reshape(image.getpalette() or [], (-1, 3))
    table = np.pad(listed.astype(np.uint16), [(0, 256 - len(listed)), (0, 0)])
    opacity = image.info.get("transparency")
    if isinstance(opacity, int):
        opacity = b"\xff" * opacity + b"\0"
    return Colour("palette", palette=table.T * 257, opacity=opacity)


@contextmanager
def _tolerances() -> Iterator[None]:
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, _MANY_PIXELS
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = limit
