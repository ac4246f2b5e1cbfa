"""The metadata of a multiscale OME-Zarr image, which ngff-zarr writes. Needs the ome extra."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import poolsmith
from poolsmith.core.dtypes import DType, Shape
from poolsmith.core.errors import import_extra
from poolsmith.files import units
from poolsmith.files.formats import store_notes
from poolsmith.files.meaning import Meaning, as_text

_VERSIONS = {2: "0.4", 3: "0.5"}
_AXIS_TYPES = {"t": "time", "c": "channel"}
_COLOURS = ("FF0000", "00FF00", "0000FF", "FF00FF", "00FFFF", "FFFF00")
_VERSIONED = ("omero", "image-label", "plate", "well")
_KEYS = (*_VERSIONED, "multiscales", "labels", "series", "bioformats2raw.layout")


def is_ome(group: Any) -> bool:
    return any(key in group.attrs for key in ("ome", *_KEYS))


def notes_of(group: Any) -> dict[str, Any]:
    """A group's attributes, the same in every version. Of an image's levels, only its name."""
    notes: dict[str, Any] = group.attrs.asdict()
    notes |= {key: value for key, value in notes.pop("ome", {}).items() if key != "version"}
    images = store_notes.multiscales_of(group)
    notes.pop("multiscales", None)
    return notes | ({"name": images[0]["name"]} if images and "name" in images[0] else {})


def _in_version(notes: Mapping[str, Any], version: int) -> dict[str, Any]:
    """The reverse. Version 0.4 states itself in each part, and 0.5 once, with all parts inside."""
    ome = {key: value for key, value in notes.items() if key in _KEYS}
    for key in ome.keys() & set(_VERSIONED):
        part = {name: value for name, value in ome[key].items() if name != "version"}
        ome[key] = part | ({"version": _VERSIONS[2]} if version == 2 else {})
    others = {key: value for key, value in notes.items() if key not in _KEYS}
    if version == 3 and ome:
        ome = {"ome": {"version": _VERSIONS[3], **ome}}
    return dict(as_text(others | ome))


def create_group(folder: Path, notes: Mapping[str, Any], version: int) -> None:
    attributes = _in_version(notes, version)
    import_extra("zarr", "ome").create_group(folder, zarr_format=version, attributes=attributes)


def create_image(
    folder: Path, levels: Sequence[tuple[Shape, Meaning]], dtype: DType, version: int
) -> None:
    """The group, with an empty array for each level. Every axis has a name, step and origin."""
    ngff, da = import_extra("ngff_zarr", "ome"), import_extra("dask.array", "ome")
    images, datasets = [], []
    for number, (shape, meaning) in enumerate(levels):
        steps = {d.name: d.step for d in meaning.dimensions}
        origins = {d.name: d.origin for d in meaning.dimensions}
        images.append(ngff.NgffImage(da.empty(shape, dtype=dtype), list(steps), steps, origins))
        changes = [ngff.Scale([*steps.values()]), ngff.Translation([*origins.values()])]
        datasets.append(ngff.Dataset(str(number), changes))
    axes = [
        ngff.Axis(d.name, _AXIS_TYPES.get(str(d.name), "space"), unit.name if unit else None)
        for d in levels[0][1].dimensions
        for unit in [units.find(d.unit)]
    ]
    ngff.to_ome_zarr(
        folder,
        ngff.NgffMultiscales(images, ngff.Metadata(axes, datasets, None)),
        version=_VERSIONS[version],
        metadata_only=True,
        consolidate_metadata=False,
    )


def complete(
    folder: Path,
    method: str,
    meaning: Meaning,
    dtype: DType,
    ranges: Sequence[tuple[float, float]],
    notes: Mapping[str, Any],
) -> None:
    """Add the input's notes, what viewers show, and the method, which is not one of ngff-zarr's."""
    group, notes = import_extra("zarr", "ome").open_group(folder, mode="r+"), dict(notes)
    (image,) = store_notes.multiscales_of(group)
    origin = "level 0" if method == "mean" else "the level before"
    description = f"Each cell is the {method} of its own cells in {origin}."
    about = {"description": description, "method": "poolsmith", "version": poolsmith.__version__}
    name = notes.pop("name", image["name"])
    notes["multiscales"] = [image | {"name": name, "type": method, "metadata": about}]
    if meaning.labels and dtype.kind in "iu":
        notes.setdefault("image-label", _classes(meaning))
    if ranges:
        notes["omero"] = {"channels": [_shown(meaning, *each) for each in enumerate(ranges)]}
    if meaning.place and meaning.place.crs and meaning.place.is_upright:
        notes["proj:wkt2"] = meaning.place.crs
    group.attrs.put(_in_version(notes, group.metadata.zarr_format))


def _classes(meaning: Meaning) -> dict[str, Any]:
    """A palette's colours, and the names of CF's flags."""
    said: dict[str, Any] = {}
    if meaning.colour and meaning.colour.palette is not None:
        colours = enumerate((meaning.colour.palette.T >> 8).tolist())
        said["colors"] = [{"label-value": n, "rgba": [*rgb, 255]} for n, rgb in colours if any(rgb)]
    values = np.ravel(meaning.attributes.get("flag_values", [])).tolist()
    names = str(meaning.attributes.get("flag_meanings", "")).split()
    if len(values) == len(names) and all(isinstance(value, int) for value in values):
        pairs = zip(values, names, strict=True)
        said["properties"] = [{"label-value": value, "class": name} for value, name in pairs]
    return {key: entries for key, entries in said.items() if entries}


def _shown(meaning: Meaning, number: int, span: tuple[float, float]) -> dict[str, Any]:
    channel, (low, high) = meaning.channels[number], span
    colour = _COLOURS[number % len(_COLOURS)] if len(meaning.channels) > 1 else "FFFFFF"
    if channel.get("Color", "").removeprefix("-").isdecimal():
        colour = f"{int(channel['Color']) % 2**32 >> 8:06X}"
    window = {"min": low, "max": high, "start": low, "end": high}
    label = channel.get("Name", str(number))
    return {"label": label, "color": colour, "window": window, "active": True}
