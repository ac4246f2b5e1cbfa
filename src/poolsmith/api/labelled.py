"""The DataArrays and Datasets of xarray: which dimensions to pool, and each variable's part."""

import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from poolsmith.api import conventions, coordinates, dimensions, effects, intake, variables
from poolsmith.api.carriers import Runner
from poolsmith.api.sampling import Sampling
from poolsmith.core import checks
from poolsmith.core.errors import PoolingError
from poolsmith.core.windows import Windows
from poolsmith.dialects.registry import define

_BOUNDS = ("bounds", "climatology")
_POSITIONS = ("latitude", "longitude", "degrees_north", "degrees_east")
_PER_AXIS = ("kernel", "stride", "padding", "dilation", "size")


def pooled(run: Runner, definition: Any, x: Any, *others: Any) -> list[Any]:
    xr = sys.modules["xarray"]
    if isinstance(x, xr.Dataset):
        if others or run.options["return_indices"] or definition.attributes.get("return_indices"):
            raise PoolingError("x is a Dataset, which has no indices: pass one of its variables")
        return [_dataset(run, definition, x)]
    grid = _Grid(definition, x)
    arrays = [_in_order(other, x.dims) for other in others]
    values, *indices = grid.values(run, x.name, x.variable, arrays, among=False)
    labels = grid.labels(x, x.coords.variables)
    result = xr.DataArray(values, labels)
    result.name, result.encoding = x.name, values.encoding
    return [result, *(xr.DataArray(array, labels).rename(None) for array in indices)]


def gridded(dataset: Any) -> list[Hashable]:
    """The variables that hold values and not positions, those with the most dimensions first."""
    bounds = _bounds_of(dataset.variables)
    names = [
        name
        for name, variable in dataset.data_vars.items()
        if name not in bounds and variable.ndim and not _is_position(name, variable.attrs)
    ]

    def rank(name: Hashable) -> tuple[int, int]:
        codes = dimensions.codes_of(dataset[name].dims, dataset.coords)
        return sum(code in "YX" for code in codes), len(codes)

    return sorted(names, key=rank, reverse=True)


def _is_position(name: Hashable, attributes: Mapping[Any, Any]) -> bool:
    marks = {str(attributes.get(key)) for key in ("units", "standard_name")}
    return bool(marks & set(_POSITIONS)) or coordinates.is_longitude(name, attributes)


def _dataset(run: Runner, definition: Any, x: Any) -> Any:
    names = gridded(x)
    if not names:
        raise PoolingError("the Dataset has no variable with dimensions to pool")
    grid = _Grid(definition, x[names[0]], x.sizes)
    pooled = {
        name: grid.values(run, name, x.variables[name], [], among=True)[0]
        for name in names
        if set(x.variables[name].dims) & set(grid.dims)
    }
    new = pooled | grid.placed(x.variables, [name for name in x.data_vars if name not in pooled])
    in_order = {name: new[name] for name in x.data_vars if name in new}
    result = sys.modules["xarray"].Dataset(
        in_order, grid.labels(x, x.variables), grid.resized(x.attrs)
    )
    result.encoding = {k: v for k, v in x.encoding.items() if k == "unlimited_dims"}
    return result


def _bounds_of(among: Mapping[Any, Any]) -> dict[Hashable, Hashable]:
    """For each variable that holds bounds, the coordinate whose they are."""
    return {
        notes[key]: name
        for name, variable in among.items()
        for notes in (variable.attrs, variable.encoding)
        for key in _BOUNDS
        if isinstance(notes.get(key), str) and notes[key] in among
    }


def _in_order(array: Any, dims: Sequence[Hashable]) -> Any:
    if not intake.is_instance(array, "xarray", "DataArray"):
        return array
    if set(array.dims) != set(dims):
        raise PoolingError(f"indices has the dimensions {array.dims}: it must have {dims}")
    return array.transpose(*dims).data


class _Grid:
    """An operator's windows along named dimensions, as the main variable settles them."""

    def __init__(self, definition: Any, main: Any, sizes: Mapping[Any, int] | None = None) -> None:
        self._definition, self._main = definition, main.dims
        lengths = dict(main.sizes)
        if definition.native and isinstance(definition.axis, str | tuple):
            named = [definition.axis] if isinstance(definition.axis, str) else definition.axis
            if all(isinstance(entry, str) for entry in named):  # other variables may have them
                lengths |= sizes or {}
        names, shape = tuple(lengths), tuple(lengths.values())
        codes = dimensions.codes_of(names, main.coords)
        if definition.native:
            axes = dimensions.pooled_axes(definition, names, codes, shape)
            definition = replace(definition, layout=None, axis=axes)
        operation = effects.outline(definition, shape, definition.usual_dtype)
        if not definition.native:
            pool = getattr(operation, "pool", operation)
            axes = pool.axes
        self.dims = [names[axis] for axis in axes]
        tables = {names[a]: w for a, w in effects.windows_by_axis(operation).items()}
        self._unplaced = set(() if tables else self.dims)
        self._windows = {
            dim: w
            for dim, w in tables.items()
            if w.count != w.size or Sampling.of(w) != Sampling()  # else the labels stay
        }
        self._by_code = {codes[names.index(d)]: Sampling.of(w) for d, w in self._windows.items()}

    def values(
        self, run: Runner, name: Hashable, variable: Any, others: list[Any], among: bool
    ) -> list[Any]:
        definition = self._along(name, variable.dims)
        values, *indices = variables.pooled(run, definition, name, variable, others, among)
        values.attrs = self.resized(values.attrs)
        return [values, *indices]

    def labels(self, old: Any, among: Mapping[Any, Any]) -> Any:
        """The coordinates of a DataArray or a Dataset, put together without xarray's alignment."""
        xr, moved = sys.modules["xarray"], {*self._windows, *self._unplaced}
        coords, indexes = old.coords, old.xindexes
        new = self.placed(among, coords)
        stale = {name for name, v in coords.variables.items() if moved & set(v.dims)}
        fresh = xr.Coordinates({name: new[name] for name in new if name in stale})
        kept = {
            name: index
            for name, index in indexes.items()
            if not stale & set(indexes.get_all_coords(name))
        }
        return xr.Coordinates(new | dict(fresh.variables), kept | dict(fresh.xindexes))

    def placed(self, among: Mapping[Any, Any], names: Iterable[Hashable]) -> dict[Hashable, Any]:
        """Those variables, which hold no values to pool, as they now must be."""
        bounds = _bounds_of(among)
        return {
            name: self._positions(name, among[name], among.get(bounds.get(name)))
            for name in names
            if not self._unplaced & set(among[name].dims)  # an unpooling's cells have no labels
        }

    def resized(self, attributes: Mapping[Any, Any]) -> dict[Any, Any]:
        return coordinates.resized(attributes, self._by_code)

    def _along(self, name: Hashable, dims: Sequence[Hashable]) -> Any:
        """The operator for a variable, which may have only some of the pooled dimensions."""
        definition = self._definition
        if not definition.native:
            if dims != self._main:
                raise PoolingError(
                    f"{definition.name} goes by position, and the variable {name!r} has other "
                    f"dimensions than {self._main}: use one of poolsmith's own functions"
                )
            return definition
        held = [place for place, dim in enumerate(self.dims) if dim in dims]
        changes: dict[str, Any] = {"axis": tuple(dims.index(self.dims[p]) for p in held)}
        for key, value in definition.attributes.items() if len(held) < len(self.dims) else ():
            if key == "kernel" and effects.is_footprint(value):
                others = tuple(set(range(len(self.dims))) - set(held))
                changes[key] = np.any(value, others)
            elif _is_per_axis(key, value) and len(value) == len(self.dims):
                changes[key] = tuple(value[place] for place in held)
        return define(
            "array", definition.name, (), definition.attributes | changes | {"layout": None}
        )

    def _positions(self, name: Hashable, variable: Any, parent: Any) -> Any:
        """A coordinate, or the bounds of `parent`, which is one."""
        windows = {a: self._windows[d] for a, d in enumerate(variable.dims) if d in self._windows}
        if not windows:
            kept = variable.copy(deep=False)
            kept.attrs = kept.attrs if kept.ndim else self.resized(kept.attrs)
            return kept
        if np.dtype(variable.dtype.type).kind in "iuf":
            variable = variables.decoded(variable)
        own = Sampling.of(windows[0]) if variable.ndim == 1 else None
        stale = ("actual_range", *conventions.RANGES)
        attributes = {k: v for k, v in variable.attrs.items() if k not in stale}
        # Means may not fit the old type, nor the old unit of time.
        kept_keys = (*_BOUNDS, "calendar", "grid_mapping")
        encoding = {key: value for key, value in variable.encoding.items() if key in kept_keys}
        return sys.modules["xarray"].Variable(
            variable.dims,
            _moved(name, variable, parent, windows),
            coordinates.resized(attributes, self._by_code, own),
            encoding,
        )


def _is_per_axis(key: str, value: Any) -> bool:
    if not checks.is_sequence(value):
        return False
    return key in _PER_AXIS or (key == "weights" and checks.is_sequence(value[0]))


def _at_once(function: Any, arrays: list[Any], shape: tuple[int, ...]) -> Any:
    """A function of whole coordinates, which stays lazy if the first one is."""
    first = arrays[0]
    if not intake.is_dask_array(first):
        return function(*map(np.asarray, arrays))
    dtype = np.dtype(float) if first.dtype.kind in "iub" else first.dtype
    task = sys.modules["dask"].delayed(function)(*arrays)
    return sys.modules["dask.array"].from_delayed(task, shape, dtype)


def _moved(name: Hashable, variable: Any, parent: Any, windows: dict[int, Windows]) -> Any:
    dtype, epoch = variable.dtype, None
    if dtype.kind == "O" and intake.is_instance(variable.values.flat[0], "cftime", "datetime"):
        epoch = variable.values.flat[0]
    elif not (isinstance(dtype, np.dtype) and dtype.kind in "iubfmM"):
        raise PoolingError(
            f"the coordinate {name!r} has dtype {dtype}, which cannot be averaged: "
            f"pool x.drop_vars({name!r})"
        )

    def cells(of: Any) -> Any:
        return of.data if epoch is None else (of.values - epoch).astype("m8[us]")

    circular = dtype.kind in "iuf" and coordinates.is_longitude(name, variable.attrs)
    if parent is None and variable.ndim == 1:
        centres = partial(coordinates.centres, windows=windows[0], circular=circular)
        moved = _at_once(centres, [cells(variable)], (windows[0].count,))
    elif parent is None:
        moved = coordinates.averaged(cells(variable), windows, circular)
    elif parent.ndim == 1 and variable.shape == (*parent.shape, 2):
        intervals = partial(coordinates.intervals, windows=windows[0])
        moved = _at_once(intervals, [cells(variable), cells(parent)], (windows[0].count, 2))
    elif parent.ndim == 2 and variable.shape == (*parent.shape, 4):
        moved = coordinates.corners(variable.data, windows)
    else:
        raise PoolingError(
            f"the bounds {name!r} are those of neither intervals nor quadrilaterals: "
            f"pool x.drop_vars({name!r})"
        )
    return moved if epoch is None else epoch + moved.astype(object)
