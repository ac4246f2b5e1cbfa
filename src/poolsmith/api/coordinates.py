"""The coordinates of pooled cells, their bounds, and the attributes that state their size."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from poolsmith import kernels
from poolsmith.api import intake
from poolsmith.api.effects import Covering
from poolsmith.api.sampling import Sampling, geotransform
from poolsmith.core.dtypes import Array, element_type, is_float
from poolsmith.core.pool import Pool, Windowed
from poolsmith.core.reductions import Max, Mean, Min, Missing, Reduction, Skipping
from poolsmith.core.weights import Area
from poolsmith.core.windows import Sliding, Windows

_NOT_A_TIME = Missing(nan=False, value=-(2**63))
_UNEVEN = 1e-3
"""The share of a step by which a grid, written with few digits, may stray and be regular."""
# Which of a quadrilateral's vertices lie on its far side, along rows and along columns.
_FAR_VERTICES = ((2, 3), (1, 2))
_SIZES = {
    **dict.fromkeys(("res", "resolution", "cellsize", "cell_size", "pixel_size"), "XY"),
    **dict.fromkeys(("spatial_resolution", "grid_resolution", "grid_spacing"), "XY"),
    **dict.fromkeys(("dx", "xres", "x_res", "lon_step", "longitude_step"), "X"),
    **dict.fromkeys(("dy", "yres", "y_res", "lat_step", "latitude_step"), "Y"),
    **dict.fromkeys(("geospatial_lon_resolution", "longitude_resolution"), "X"),
    **dict.fromkeys(("geospatial_lat_resolution", "latitude_resolution"), "Y"),
    "dz": "Z",
    "time_coverage_resolution": "T",
}
_LONGITUDES = {"lon", "lons", "longitude", "longitudes", "grid_longitude", "nav_lon", "xlong"}
_OWN_SIZES = ("res", "resolution", "step", "spacing")
_ONE_NUMBER = re.compile(r"(\s*)([-+]?\d*\.?\d+(?:[eE][-+]?\d+)?)(\D*)")


def step_of(labels: Array) -> float | None:
    """Of evenly spaced numbers or times. None for any others."""
    if labels.ndim != 1 or len(labels) < 2 or labels.dtype.kind not in "iufmM":
        return None
    offsets = (labels - labels[0]).astype(float) if labels.dtype.kind in "mM" else labels * 1.0
    step = (float(offsets[-1]) - float(offsets[0])) / (len(labels) - 1)
    noise = 2 * np.spacing(np.abs(labels).max()) if labels.dtype.kind == "f" else 0
    is_even = (np.abs(np.diff(offsets) - step) <= _UNEVEN * abs(step) + noise).all()
    return step if step and is_even else None


def ends(windows: Windows) -> tuple[Array, Array]:
    """Each window's first cell, and its last."""
    first, last = _taps(windows)
    return first.clip(0, windows.size - 1), last.clip(0, windows.size - 1)


def _taps(windows: Windows) -> tuple[Array, Array]:
    if isinstance(windows, Sliding):
        first = np.arange(windows.count) * windows.stride - windows.before
        return first, first + windows.span - 1
    spans = [(taps[0], taps[-1]) for taps in map(windows.taps, range(windows.count))]
    first, last = np.array(spans).T
    return first, last


def centres(labels: Array, windows: Windows, circular: bool = False) -> Array:
    """Each window's mean label. On a regular grid, one that the edge cuts short counts as whole."""
    if circular and (np.abs(np.diff(labels)) > 180).any() and np.ptp(labels) <= 360:
        west = -180 if labels.min() < 0 else 0
        turned = centres(np.unwrap(labels, period=360), windows)
        return np.where(
            (turned < west) | (turned > west + 360), (turned - west) % 360 + west, turned
        )
    if (step := step_of(labels)) is None:
        return np.asarray(averaged(labels, {0: windows}))
    factor, shift = Sampling.of(windows)
    if isinstance(windows, Covering):  # its means are not exact, so go by each first cell
        found = ends(windows)[0]
        means = labels[found] * 1.0 if labels.dtype.kind in "iu" else labels[found]
    else:
        means, found = (averaged(a, {0: windows}) for a in (labels, np.arange(len(labels))))
    moves = (shift + factor * np.arange(windows.count) - found).round(12) * step
    if labels.dtype.kind in "mM":
        return np.asarray(means + moves.round().astype(np.int64).view((means - means).dtype))
    return np.asarray((means + moves).astype(means.dtype))


def averaged(cells: Any, windows: Mapping[int, Windows], circular: bool = False) -> Any:
    """Over the windows along some of its axes. A Dask array stays lazy."""
    if cells.dtype.kind in "mM":
        means = _reduced(cells.astype(np.int64), windows, Skipping(Mean(), _NOT_A_TIME))
        return means.astype(cells.dtype)
    cells = cells if is_float(cells.dtype) else cells.astype(float)

    def reduced(values: Any, reduction: Reduction) -> Any:
        return _reduced(values, windows, Skipping(reduction, Missing(nan=True)))

    means = reduced(cells, Mean())
    if not circular:
        return means
    # A window whose longitudes lie half a turn apart holds the seam, where numbering restarts.
    least, most, angles = reduced(cells, Min()), reduced(cells, Max()), np.radians(cells)
    sines, cosines = (reduced(part(angles), Mean()) for part in (np.sin, np.cos))
    around = np.degrees(np.arctan2(sines, cosines))
    return np.where(most - least > 180, np.where(least < 0, around, around % 360), means)


def _reduced(cells: Any, windows: Mapping[int, Windows], reduction: Reduction) -> Any:
    axes = tuple(sorted(windows))
    # A coordinate has no padding to count, whatever the values do.
    tables = tuple(replace(windows[axis], counted=(0, windows[axis].size)) for axis in axes)
    dtype = element_type(cells.dtype)
    pool: Windowed = Pool(cells.shape, dtype, axes, tables, reduction, empty=0)
    if reduction.is_average and isinstance(tables[0], Covering):
        pool = Area(cells.shape, dtype, axes, tables, dtype, reduction.missing)
    if not intake.is_dask_array(cells):
        return kernels.run(pool, np.asarray(cells, pool.dtype))[0]
    from poolsmith.api import lazy

    return lazy.run(pool, cells)[0]


def intervals(bounds: Array, labels: Array, windows: Windows) -> Array:
    """Each window's two bounds. They follow a regular grid past its edge, as `centres` does."""
    first, last = ends(windows)
    # A falling coordinate may list each cell's bounds either way round.
    rises, ordered = labels[-1] >= labels[0], bounds[0, 1] >= bounds[0, 0]
    abuts = len(bounds) > 1 and bounds[0, 1] == bounds[1, 0]
    near = 0 if abuts or rises == ordered else 1
    found = np.stack([bounds[first, near], bounds[last, 1 - near]], 1)
    found = found.astype(float) if found.dtype.kind in "iu" else found
    step: Any = step_of(labels)
    if step is None and isinstance(windows, Covering):  # each end cuts a cell of its own width
        step = (bounds[:, 1 - near] - bounds[:, near]).astype(float)[np.stack([first, last], 1)]
    if step is not None:
        factor, shift = Sampling.of(windows)
        middles = shift + factor * np.arange(windows.count)
        reach = ((windows.span if isinstance(windows, Sliding) else factor) - 1) / 2
        moves = np.stack([middles - reach - first, middles + reach - last], 1).round(9) * step
        if bounds.dtype.kind in "mM":
            found = found + moves.round().astype(np.int64).view((labels - labels).dtype)
        else:
            found = (found + moves).astype(found.dtype)
    return found[:, ::-1] if near else found


def corners(bounds: Any, windows: Mapping[int, Windows]) -> Any:
    """Of a curved grid, whose cells list four vertices in CF's order."""
    vertices = []
    for vertex in range(4):
        cells = bounds[..., vertex]
        for axis, table in windows.items():
            is_far = vertex in _FAR_VERTICES[axis - (cells.ndim - 2)]
            cells = np.take(cells, ends(table)[is_far], axis)
        vertices.append(cells)
    return np.stack(vertices, -1)


def is_longitude(name: Hashable, attributes: Mapping[Any, Any]) -> bool:
    units = str(attributes.get("units", "degrees")).lower()
    named = {str(name).lower(), str(attributes.get("standard_name"))}
    is_east = re.fullmatch(r"degrees?_?e(ast)?", units)
    return bool(is_east or (named & _LONGITUDES and "deg" in units))


def resized(
    attributes: Mapping[Any, Any], by_code: Mapping[str, Sampling], own: Sampling | None = None
) -> dict[Any, Any]:
    """With each stated cell size grown, or left out if it cannot be. `own` is a coordinate's."""
    columns, rows = (by_code.get(code, Sampling()) for code in "XY")
    kept = dict(attributes)
    for key, value in attributes.items():
        name = str(key).lower()
        if own and name in _OWN_SIZES:
            kept[key] = _grown(value, [own.factor])
        elif name in _SIZES:
            kept[key] = _grown(value, [by_code.get(c, Sampling()).factor for c in _SIZES[name]])
        elif columns == rows == Sampling():
            continue
        elif name == "geotransform":
            old = value.replace(",", " ").split() if isinstance(value, str) else value
            new = geotransform([float(number) for number in old], columns, rows)
            kept[key] = " ".join(map(repr, new)) if isinstance(value, str) else new
        elif name == "transform" and not isinstance(value, str) and np.size(value) in (6, 9):
            a, b, c, d, e, f, *rest = map(float, value)  # in the order of rasterio's Affine
            c, a, b, f, d, e = geotransform((c, a, b, f, d, e), columns, rows)
            new = (a, b, c, d, e, f, *rest)
            kept[key] = type(value)(*new) if hasattr(value, "to_gdal") else new
        if kept[key] is None and value is not None:
            del kept[key]
    return kept


def _grown(size: Any, factors: list[float]) -> Any:
    if set(factors) == {1}:
        return size
    if isinstance(size, str):
        found = _ONE_NUMBER.fullmatch(size)
        if not found or len(set(factors)) > 1:
            return None
        return f"{found[1]}{float(found[2]) * factors[0]:.12g}{found[3]}"
    if np.asarray(size).dtype.kind not in "iuf":
        return None
    if np.size(size) == len(factors) > 1:
        grown = np.multiply(size, factors)
        return type(size)(grown.tolist()) if type(size) in (tuple, list) else grown
    return size * factors[0] if np.ndim(size) == 0 and len(set(factors)) == 1 else None
