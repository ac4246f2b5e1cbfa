"""Which dimensions are space, by their names and their coordinates' attributes.

A dimension's code is tifffile's: Z, Y and X are space, T is time, C is channels, and S the samples
of a pixel. Q is known not to be space.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from poolsmith.api import effects
from poolsmith.core.dtypes import Shape
from poolsmith.core.errors import PoolingError
from poolsmith.dialects.axes import numbered

UNKNOWN = "?"
# The first of these whose names are there says which axes are space.
_SPACES = (
    {"z": "Z", "y": "Y", "x": "X"},
    {"z": "Z", "lat": "Y", "lon": "X"},
    {"z": "Z", "latitude": "Y", "longitude": "X"},
    {"z": "Z", "rlat": "Y", "rlon": "X"},
    {"z": "Z", "northing": "Y", "easting": "X"},
    {"south_north": "Y", "west_east": "X"},
    {"depth": "Z", "height": "Y", "width": "X"},
    {"d": "Z", "h": "Y", "w": "X"},
    {"plane": "Z", "row": "Y", "col": "X"},
    {"plane": "Z", "row": "Y", "column": "X"},
)
_OTHERS = {
    **dict.fromkeys(("t", "time", "frame"), "T"),
    **dict.fromkeys(("c", "ch", "channel", "channels"), "C"),
    **dict.fromkeys(("band", "bands", "rgb", "rgba"), "S"),
}
_MARKS = {
    "Y": {"y", "latitude", "grid_latitude", "projection_y_coordinate", "degrees_north"},
    "X": {"x", "longitude", "grid_longitude", "projection_x_coordinate", "degrees_east"},
    "T": {"t", "time"},
}


def codes_of(names: Sequence[Any], coordinates: Mapping[Any, Any] | None = None) -> str:
    """`coordinates` are xarray's, which may say what a name does not."""
    folded = [str(name).lower() for name in names]
    space = next((s for s in _SPACES if set(list(s)[-2:]) <= set(folded)), _SPACES[0])
    codes = [space.get(name) or _OTHERS.get(name) for name in folded]
    for axis, name in enumerate(names):
        if not codes[axis] and coordinates and name in coordinates:
            marks = _marks(coordinates[name])
            codes[axis] = next((c for c in _MARKS if _MARKS[c] & marks and c not in codes), None)
    if coordinates and not {"Y", "X"} & set(codes):
        for dim, code in zip(_curved_plane(coordinates), "YX", strict=False):
            codes = [code if name == dim else old for name, old in zip(names, codes, strict=True)]
    rest = "Q" if set(codes) & set("ZYX") else UNKNOWN
    if rest == "Q" and "c" in folded and "s" in folded:  # as a TIFF's samples are named
        codes[folded.index("s")] = "S"
    return "".join(code if code and code not in codes[:i] else rest for i, code in enumerate(codes))


def _marks(coordinate: Any) -> set[str]:
    return {str(coordinate.attrs.get(key)).lower() for key in ("axis", "standard_name", "units")}


def _curved_plane(coordinates: Mapping[Any, Any]) -> Sequence[Hashable]:
    """The two dimensions over which latitudes vary, as on an ocean model's grid."""
    planes = {c.dims for c in coordinates.values() if c.ndim == 2 and _marks(c) & _MARKS["Y"]}
    return planes.pop() if len(planes) == 1 else ()


def pooled_axes(definition: Any, names: Sequence[Hashable], codes: str, shape: Shape) -> Shape:
    """What one of poolsmith's own functions pools, in the order of its attributes' entries."""
    if definition.axis is not None:
        definition = replace(definition, axis=numbered(definition.axis, names))
    if definition.axis is not None or definition.layout is not None or len(shape) == 1:
        return tuple(definition.axes(shape))
    lists_all = effects.listed_axes(definition) == len(shape)
    space = tuple(axis for axis, code in enumerate(codes) if code in "ZYX")
    if space and not lists_all:
        plane = tuple(axis for axis in space if codes[axis] != "Z")
        if plane in (space, ()):
            return space
        thick = shape[codes.index("Z")] > 1 or effects.listed_axes(definition) == len(space)
        return space if thick and _fits(definition, space, shape) else plane
    listing = ", ".join(map(str, names))
    if not lists_all and len(shape) not in (2, 4, 5):
        raise PoolingError(f"none of the dimensions ({listing}) is space: name some in axis")
    axes = tuple(definition.axes(shape))
    windows = effects.windows_by_axis(effects.outline(definition, shape, definition.usual_dtype))
    # After a batch and channels, as in a spectrogram, time is an axis that networks pool.
    apart = "CS" if lists_all or (len(shape) > 3 and codes[:2] == UNKNOWN + "C") else "TCS"
    if any(codes[axis] in apart and not effects.is_idle(w) for axis, w in windows.items()):
        raise PoolingError(
            f"{definition.name} would mix the channels or times of the dimensions ({listing}): "
            "name those to pool in axis"
        )
    return axes


def _fits(definition: Any, axes: Shape, shape: Shape) -> bool:
    try:
        effects.outline(replace(definition, axis=axes), shape, definition.usual_dtype)
    except PoolingError:
        return False
    return True
