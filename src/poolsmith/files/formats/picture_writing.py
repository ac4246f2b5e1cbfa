"""Arrays as PNG and JPEG files. What a format cannot hold is refused, never converted."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image, PngImagePlugin

from poolsmith.core.boxes import whole_box
from poolsmith.core.dtypes import Array
from poolsmith.core.pool import Spec
from poolsmith.files.arrays import BoxWriter, cannot
from poolsmith.files.formats import raster_writing, sidecars
from poolsmith.files.formats.raw import Scratch, scratch_folder
from poolsmith.files.meaning import Colour, Meaning

_PNG_HEADER_BYTES = 33


def _jpeg(path: Path, pixels: Array, colour: Colour) -> None:
    if colour.photometric == "palette":
        pixels = (colour.palette.T >> 8).astype(np.uint8)[pixels[..., 0]]
    height, width, channels = pixels.shape
    mode = {1: "L", 3: "RGB", 4: "CMYK"}[channels]
    picture = Image.frombytes(mode, (width, height), pixels.tobytes())
    picture.save(path, "JPEG", quality=95, subsampling=0, icc_profile=colour.profile)


def _png(path: Path, pixels: Array, colour: Colour) -> None:
    if colour.photometric == "palette":
        picture = Image.frombytes("P", pixels.shape[1::-1], pixels.tobytes())
        picture.putpalette((colour.palette.T >> 8).astype(np.uint8).tobytes())
        clear = {} if colour.opacity is None else {"transparency": colour.opacity}
        picture.save(path, "PNG", icc_profile=colour.profile, **clear)
        return
    encoded = memoryview(imagecodecs.png_encode(pixels))
    with path.open("wb") as file:
        file.write(encoded[:_PNG_HEADER_BYTES])
        if colour.profile:  # which the encoder does not take
            PngImagePlugin.putchunk(file, b"iCCP", b"ICC\0\0", zlib.compress(colour.profile))
        file.write(encoded[_PNG_HEADER_BYTES:])


@dataclass(frozen=True)
class _Format:
    name: str
    encode: Callable[[Path, Array, Colour], None]
    """Takes rows, columns and channels."""
    dtypes: tuple[str, ...]
    channels: tuple[int, ...]
    longest_side: int
    cmyk: bool = False


_JPEG = _Format("JPEG", _jpeg, ("uint8",), (1, 3), 65500, cmyk=True)
_PNG = _Format("PNG", _png, ("uint8", "uint16"), (1, 2, 3, 4), 10**6)
FORMATS = {".png": _PNG, ".jpg": _JPEG, ".jpeg": _JPEG}


def _picture_axes(codes: str) -> list[int]:
    """Rows, columns, and channels if there are any."""
    return [codes.index(code) for code in ("YXS" if "S" in codes else "YXC") if code in codes]


def _objection(form: _Format, spec: Spec, meaning: Meaning) -> str | None:
    colour, axes = meaning.colour or Colour(), _picture_axes(meaning.codes)
    height, width, channels = [*(spec.shape[axis] for axis in axes), 1][:3]
    pictures = np.prod(np.delete(spec.shape, axes))
    dtype = "uint8" if spec.dtype.kind == "b" else spec.dtype.name
    if dtype not in form.dtypes:
        return f"{form.name} holds {', '.join(form.dtypes)}, and the result is {dtype}"
    held = ("minisblack", "rgb", *["separated"] * form.cmyk, *["palette"] * (dtype == "uint8"))
    if colour.photometric not in held:
        return f"{form.name} cannot hold {'CMYK' if colour.cmyk else colour.photometric}"
    if channels not in ((4,) if colour.cmyk else form.channels):
        counts = " or ".join(map(str, form.channels))
        alpha = ", one of them alpha" if channels in (2, 4) else ""
        return f"{form.name} holds {counts} channels, and the result has {channels}{alpha}"
    if channels in (2, 4) and colour.extras and colour.extras != (2,):
        return f"{form.name} would take the last band for an alpha that is not premultiplied"
    if pictures > 1:
        return f"{form.name} holds one picture, and the result has {pictures}"
    if max(height, width) > form.longest_side:
        return f"a result of shape {spec.shape} is too large for {form.name}"
    return None


def require_picture(path: Path, spec: Spec, meaning: Meaning) -> None:
    if not set("YX") <= set(meaning.codes) or 0 in spec.shape:
        reason = f"a result of shape {spec.shape} is not an image or a stack of images; use .npy"
        raise cannot("write", path, reason)


@contextmanager
def writing(path: Path, spec: Spec, meaning: Meaning) -> Iterator[BoxWriter]:
    form = FORMATS[path.suffix.lower()]
    require_picture(path, spec, meaning)
    if objection := _objection(form, spec, meaning):
        png = "" if _objection(_PNG, spec, meaning) else ".png or "
        raise cannot("write", path, f"{objection}; use {png}.tif or .npy")

    with sidecars.replacing(path) as partial, scratch_folder(partial) as folder:
        scratch = Scratch.create(path, folder / "cells", spec, meaning.masked)
        yield scratch.write
        axes = _picture_axes(meaning.codes)
        cells = np.moveaxis(scratch.read(whole_box(spec.shape)), axes, range(len(axes)))
        pixels = np.array(cells.reshape(*cells.shape[:2], -1), order="C")
        gaps = np.ma.getmaskarray(cells).reshape(pixels.shape) if meaning.masked else None
        del cells  # a mapped file cannot be removed on Windows
        pixels = pixels * np.uint8(255) if pixels.dtype == bool else pixels
        form.encode(partial, pixels, colour := meaning.colour or Colour())
        if meaning.place:
            raster_writing.write_sidecars(path, partial, meaning.place)
        if meaning.missing and form is _PNG:
            sidecars.write_missing(partial, pixels.shape[2], meaning.missing[0])
        elif meaning.missing:  # JPEG would blur that value away
            gaps = pixels == meaning.missing[0]
        if gaps is not None:
            is_expanded = form is _JPEG and colour.photometric == "palette"
            sidecars.write_mask(partial, np.repeat(~gaps, 3 if is_expanded else 1, 2))
