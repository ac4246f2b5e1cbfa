"""A file's axes as OME-Zarr's: time, channels, depth, rows and columns, in that order."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

from poolsmith.api.dimensions import UNKNOWN
from poolsmith.core.boxes import Box
from poolsmith.core.dtypes import Array
from poolsmith.files import readings, units
from poolsmith.files.arrays import BoxReader, Stored, cannot
from poolsmith.files.meaning import Dimension, Meaning
from poolsmith.files.readings import AxisRoles

_ORDER = "TCZYX"
_BY_RANK = {2: "YX", 3: "ZYX", 5: "TCZYX"}
_MOST_COLOURS = 4


def arranged(
    source: Stored, layout: str | None, path: Path, for_map: bool
) -> tuple[Stored, tuple[int, ...]]:
    """A view of the file, and its axes of space. A map has only rows and columns for those."""
    reading, notes = _reading(source, layout, path)
    codes = list(reading.codes)
    if not set("YX") <= set(codes):
        raise cannot("pool", path, f"a pyramid needs rows and columns, not {reading.layout}")
    # Axes that OME-Zarr has no name for take a free place. One of length 1 needs none.
    others = [axis for axis, code in enumerate(codes) if code not in _ORDER or code in codes[:axis]]
    for axis in sorted(others, key=lambda axis: codes[axis] != "S"):
        crowded = [a for a, code in enumerate(codes) if code in "TC" and source.shape[a] == 1]
        if source.shape[axis] > 1 and codes[axis] == "S" and "C" in [codes[a] for a in crowded]:
            codes[codes.index("C")] = UNKNOWN
        free = [code for code in ("C" if codes[axis] == "S" else "CT") if code not in codes]
        if source.shape[axis] > 1 and not free:
            reason = (
                f"OME-Zarr has one axis of time and one of channels, too few for {reading.codes}"
            )
            raise cannot("pool", path, f"{reason}: name the axes with --layout, or split the file")
        if source.shape[axis] > 1 and codes[axis] != "S" and not for_map:
            notes.append(
                f"{path}: its axis of {source.shape[axis]} is written as {free[0].lower()}"
            )
        codes[axis] = free[0] if source.shape[axis] > 1 else UNKNOWN
    for unit in dict.fromkeys(d.unit for d in source.meaning.dimensions if d.unit):
        if not (units.find(unit) or for_map):
            notes.append(f"{path}: its unit {unit!r} is not known, so the scales have none")
    order = sorted(range(len(codes)), key=lambda axis: _ORDER.find(codes[axis]))
    dimensions = [
        # A pixel's samples are still known as such, since one may be an alpha.
        replace(d, code="S" if (old, new) == ("S", "C") else new, name=new.lower())
        for d, old, new in zip(source.meaning.dimensions, reading.codes, codes, strict=True)
    ]
    named = tuple({"Name": band.name} if band.name else {} for band in source.meaning.bands)
    channels = source.meaning.channels or named
    meaning = replace(source.meaning, dimensions=tuple(dimensions), channels=channels)
    view = replace(source, meaning=meaning, notes=(*source.notes, *notes)).transposed(order)
    spare = codes.count(UNKNOWN)
    letters = "HW" if for_map else "DHW"
    space = tuple(i for i, axis in enumerate(order[spare:]) if reading.layout[axis] in letters)
    return _without_leading(view, spare), space


def _reading(source: Stored, layout: str | None, path: Path) -> tuple[AxisRoles, list[str]]:
    if layout is not None:
        return readings.named(source, layout, f"--layout {layout}"), []
    if inferred := readings.inferred(source):
        readings.require_one_depth(source)
        return inferred[0], []
    shape = source.shape
    may_be_colour = len(shape) == 3 and min(shape[0], shape[-1]) <= _MOST_COLOURS
    if len(shape) not in _BY_RANK or may_be_colour or set(source.meaning.codes) != {UNKNOWN}:
        reason = f"it does not say which axes of its shape {shape} are space"
        raise cannot("pool", path, f"{reason}: name them with --layout, such as ZYX, YXC or CZYX")
    codes = _BY_RANK[len(shape)]
    note = f"{path} does not name its axes, which are taken as {codes}; --layout names them"
    return AxisRoles.of(codes), [note] if len(shape) > 2 else []


def _without_leading(source: Stored, count: int) -> Stored:
    """A view without its first axes, which have length 1."""
    return replace(
        source,
        shape=source.shape[count:],
        read=partial(_read_without_leading, source.read, count),
        meaning=replace(source.meaning, dimensions=source.meaning.dimensions[count:]),
        chunks=source.chunks and source.chunks[count:],
        fastest_first=tuple(axis - count for axis in source.axes_by_speed if axis >= count),
    )


def _read_without_leading(read: BoxReader, count: int, box: Box) -> Array:
    return read((range(1),) * count + box).reshape([len(run) for run in box])


def placed(meaning: Meaning) -> Meaning:
    """With a step and an origin for every axis. A map's are those of its coordinates."""
    place = meaning.place

    def filled(dimension: Dimension) -> Dimension:
        if place and place.transform and dimension.code in "YX":
            along = place.transform[1::3] if dimension.code == "X" else place.transform[2::3]
            is_upright = place.is_upright
            origin, step = place.centres(dimension.code) if is_upright else (0, math.hypot(*along))
            dimension = replace(dimension, step=step, unit=place.unit, origin=origin)
        return replace(dimension, step=dimension.step or 1.0, origin=dimension.origin or 0.0)

    return replace(meaning, dimensions=tuple(map(filled, meaning.dimensions)))
