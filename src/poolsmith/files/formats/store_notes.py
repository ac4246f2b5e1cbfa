"""What xarray and OME-Zarr note in a Zarr store, as a `Meaning` and back."""

import base64
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from poolsmith.api import conventions
from poolsmith.api.conventions import Declared, numbers
from poolsmith.api.dimensions import codes_of
from poolsmith.core.boxes import Box
from poolsmith.core.dtypes import Array, DType, is_float
from poolsmith.core.errors import import_extra
from poolsmith.files import declared
from poolsmith.files.arrays import BoxReader, Stored, ZarrStyle
from poolsmith.files.meaning import Dimension, Meaning, as_text

_V2_NAMES = "_ARRAY_DIMENSIONS"
_FILL = "_FillValue"
_OF_VALUES = (
    *("units", "long_name", "standard_name", "description", "comment", "calendar"),
    *conventions.MISSING,
    *conventions.FLAGS,
    *conventions.RANGES,
)
_UNDERSTOOD = (*_OF_VALUES, *conventions.PACKING, _V2_NAMES, "_Unsigned", "grid_mapping")
_OME_TYPES = {"time": "T", "channel": "C"}
_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
_LOSSLESS = ("blosc", "zstd", "gzip", "zlib", "lz4", "lzma", "bz2")


def multiscales_of(group: Any) -> list[Any]:
    """Of an OME-Zarr image. Empty for any other group."""
    return list(_ome(group).get("multiscales", ()))


def _ome(group: Any) -> Any:
    return group.attrs.get("ome", group.attrs)


def names_of(array: Any) -> Sequence[str | None] | None:
    is_old = array.metadata.zarr_format == 2
    names = array.attrs.get(_V2_NAMES) if is_old else array.metadata.dimension_names
    return names if isinstance(names, list | tuple) and len(names) == array.ndim else None


def with_notes(stored: Stored, path: Path, array: Any, image: tuple[Any, str] | None) -> Stored:
    """`image` is the OME-Zarr group that the array is a level of, and its path there."""
    attributes = array.attrs.asdict()
    # xarray keeps its _FillValue there. OME-Zarr's writers name axes too, and mean a plain fill.
    if array.metadata.zarr_format == 2 and _V2_NAMES in attributes and not image:
        fills = [*numbers(array.metadata.fill_value), *numbers(attributes.get(_FILL))]
        attributes |= {_FILL: fills} if fills else {}
    stored = with_conventions(stored, path, attributes, names_of(array) or (None,) * array.ndim)
    return replace(stored, meaning=_as_level(stored.meaning, *image)) if image else stored


def with_conventions(
    stored: Stored, path: Path, attributes: Mapping[Any, Any], names: Sequence[Any]
) -> Stored:
    """The cells of a Zarr array or of a NetCDF variable, as CF's attributes describe them."""
    dtype = conventions.cell_type(stored.dtype, attributes)
    gaps = Declared.of(attributes, dtype) if dtype.kind in "biuf" else Declared()
    listed = [n for key in conventions.MISSING for n in numbers(attributes.get(key))]
    missing = gaps.values or ((gaps.nodata(dtype),) if gaps.has_range else listed)
    packing = conventions.packing_of(attributes)
    kept = {key: np.asarray(attributes[key]).tolist() for key in _OF_VALUES if key in attributes}
    if dtype != stored.dtype:  # they are spelt as signed numbers
        kept = {key: value for key, value in kept.items() if key not in conventions.RANGES}
    meaning = Meaning(
        tuple(map(Dimension, codes_of(names), names)),
        missing=tuple(value for value in missing if value is not None),
        masked=not gaps.is_one_value,
        packing=(packing,) if packing != (1, 0) else (),
        attributes=kept,
        labels=conventions.holds_classes(attributes),
    )
    untrue = ", ".join(key for key in attributes if key not in _UNDERSTOOD)
    notes = (f"{path}: these attributes are not copied: {untrue}",) if untrue else ()
    read = partial(_read_as, stored.read, dtype, None if gaps.is_one_value else gaps)
    stored = replace(stored, dtype=dtype, read=read, meaning=meaning, notes=notes)
    return declared.with_possible_missing(stored, path)


def _read_as(read: BoxReader, dtype: DType, gaps: Declared | None, box: Box) -> Array:
    cells = read(box).astype(dtype, copy=False)
    return cells if gaps is None else np.ma.MaskedArray(cells, gaps.among(cells))


def _as_level(meaning: Meaning, group: Any, path: str) -> Meaning:
    rank = len(meaning.dimensions)
    image, level = next(
        (image, level)
        for image in multiscales_of(group)
        for level in image["datasets"]
        if level["path"] == path
    )
    key = "coordinateTransformations"
    changes = [*(level.get(key) or ()), *(image.get(key) or ())]
    # Early versions list only the axes' names, or always have these five.
    listed = image.get("axes", "tczyx"[-rank:])
    if systems := image.get("coordinateSystems"):  # from 0.6, a level leads into one of several
        (change,) = level[key]
        target = (
            change["output"]["name"] if isinstance(change["output"], Mapping) else change["output"]
        )
        listed = {system["name"]: system["axes"] for system in systems}[target]
        changes = change.get("transformations", [change])
    axes = [axis if isinstance(axis, Mapping) else {"name": axis} for axis in listed]
    space = [axis["name"] for axis in axes if axis.get("type") == "space"]
    codes = list(codes_of([axis["name"] for axis in axes]))
    if space and not set(codes) >= set("YX"):
        by_name = dict(zip(reversed(space), "XYZ", strict=False))
        codes = [by_name.get(axis["name"], "Q") for axis in axes]
    steps, origins = np.ones(rank), np.zeros(rank)
    for change in changes:
        steps = steps * change.get("scale", 1)
        origins = origins * change.get("scale", 1) + change.get("translation", 0)
    dimensions = []
    for axis, code, step, origin in zip(axes, codes, steps.tolist(), origins.tolist(), strict=True):
        dimension = Dimension(_OME_TYPES.get(axis.get("type", ""), code), axis["name"])
        if dimension.code in "TZYX" and (step != 1 or origin or axis.get("unit")):
            dimension = replace(dimension, step=step, unit=axis.get("unit"), origin=origin)
        dimensions.append(dimension)
    shown = (_ome(group).get("omero") or {}).get("channels", ())
    return replace(
        meaning,
        dimensions=tuple(dimensions),
        channels=tuple(map(_channel, shown)),
        labels=meaning.labels or "image-label" in _ome(group),
    )


def _channel(shown: Mapping[str, Any]) -> dict[str, str]:
    """In OME-TIFF's terms, where a colour is RGBA in a signed integer."""
    channel = {"Name": str(shown["label"])} if shown.get("label") else {}
    if colour := shown.get("color"):
        rgba = bytes.fromhex(f"{colour.removeprefix('#')[:6]}ff")
        channel["Color"] = str(int.from_bytes(rgba, signed=True))
    return channel


def codec_of(compressors: Sequence[Any]) -> dict[str, Any] | None:
    """As `ZarrStyle.codec`, from those of either format."""
    for codec in compressors or ():
        if hasattr(codec, "get_config"):
            config = codec.get_config()
        else:
            said = codec.to_dict()
            config = {
                "id": said["name"].removeprefix("numcodecs."),
                **said.get("configuration", {}),
            }
        if config.get("shuffle") in _SHUFFLES:
            config["shuffle"] = _SHUFFLES.index(config["shuffle"])
        if config["id"] != "crc32c":
            config.pop("typesize", None)
            return dict(config) if config["id"] in _LOSSLESS else None
    return {}


def in_reach(style: ZarrStyle) -> ZarrStyle:
    """With a codec that its format has."""
    if style.version == 3 and style.codec and style.codec["id"] not in _LOSSLESS[:3]:
        return style._replace(codec={"id": "zstd", "level": 0, "checksum": False})
    return style


def compressors(style: ZarrStyle) -> Any:
    """The reverse, for the style's format."""
    style = in_reach(style)
    if not style.codec:
        return "auto" if style.codec is None else None
    if style.version == 2:
        return (import_extra("numcodecs", "dask").get_codec(style.codec),)
    config = dict(style.codec)
    name = config.pop("id")
    if name == "blosc":
        config["shuffle"] = _SHUFFLES[abs(config["shuffle"])]
    codecs = import_extra("zarr.codecs", "dask")
    return (getattr(codecs, f"{name.title()}Codec")(**config),)


def attributes_of(meaning: Meaning) -> dict[str, Any]:
    """CF's."""
    packing = zip(conventions.PACKING, *meaning.packing[:1], strict=False)
    return dict(as_text(meaning.attributes), **dict(packing if len(meaning.packing) == 1 else ()))


def array_options(meaning: Meaning, dtype: DType, version: int) -> dict[str, Any]:
    """For `zarr.create_array`."""
    attributes, names = attributes_of(meaning), meaning.names
    options: dict[str, Any] = {"attributes": attributes}
    if not np.isin([*numbers(attributes.get("missing_value"))], meaning.missing).all():
        del attributes["missing_value"]  # the user named another, or _FillValue now says it
    if meaning.missing:
        value = options["fill_value"] = meaning.missing[0]
        encoded = base64.b64encode(struct.pack("<d", value)).decode()
        spelt = attributes.get(_FILL)
        if not is_float(dtype):
            attributes[_FILL] = int(value)
        elif version == 2:
            attributes[_FILL] = float(value) if math.isfinite(value) else str(value)
        elif isinstance(spelt, int | float) and spelt == value and not names:
            attributes[_FILL] = float(value)
        else:
            attributes[_FILL] = encoded  # which alone xarray reads
    else:
        attributes.pop(_FILL, None)
    if version == 3:
        return options | {"dimension_names": names}
    if names:
        attributes[_V2_NAMES] = names
        if not meaning.missing:  # xarray would take a fill value of 0 to mark missing cells
            options |= {"fill_value": None, "config": {"write_empty_chunks": True}}
    return options
