"""The Series and DataFrames of pandas, which are pooled along their rows."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np

from poolsmith.api import coordinates, effects, masked
from poolsmith.api.carriers import Runner
from poolsmith.api.sampling import Sampling
from poolsmith.core.errors import PoolingError
from poolsmith.core.windows import Windows
from poolsmith.dialects.axes import listed


def pooled(run: Runner, definition: Any, x: Any, *others: Any) -> list[Any]:
    pd = sys.modules["pandas"]
    if definition.native:
        definition = replace(definition, layout=None, axis=_axes(definition, x))
    dtypes = [x.dtype] if x.ndim == 1 else x.dtypes.tolist()
    by_column = x.ndim == 2 and definition.native and definition.axis == (0,)
    by_column = by_column and (len(set(dtypes)) > 1 or _is_nullable(dtypes))
    others = tuple(o.to_numpy() if isinstance(o, pd.Series | pd.DataFrame) else o for o in others)
    if by_column:
        columns = [
            pooled(run, definition, x.iloc[:, n], *(other[:, n] for other in others))
            for n in range(x.shape[1])
        ]
        parts = zip(*columns, strict=True)
        results = [pd.concat(part, axis=1).set_axis(x.columns, axis=1) for part in parts]
    else:
        results = _whole(run, definition, x, dtypes, others)
    results[0].attrs = x.attrs
    return results


def _axes(definition: Any, x: Any) -> tuple[int, ...]:
    if definition.axis is not None:
        names = {x.index.name: 0, "index": 0, "rows": 0, "columns": 1}
        definition = replace(definition, axis=[names.get(a, a) for a in listed(definition.axis)])
    elif definition.layout is None and effects.listed_axes(definition) != x.ndim:
        return (0,)
    return tuple(definition.axes(x.shape))


def _is_nullable(dtypes: list[Any]) -> bool:
    return not all(isinstance(dtype, np.dtype) for dtype in dtypes)


def _whole(
    run: Runner, definition: Any, x: Any, dtypes: list[Any], others: tuple[Any, ...]
) -> list[Any]:
    pd = sys.modules["pandas"]
    for name, dtype in zip([x.name] if x.ndim == 1 else x.columns, dtypes, strict=True):
        if dtype.kind not in "biuf" or (x.ndim == 2 and not isinstance(dtype, np.dtype)):
            raise PoolingError(
                f"the column {name!r} has dtype {dtype}, which cannot be pooled here: "
                "drop it, or make it the index"
            )
    if _is_nullable(dtypes):
        cells = x.to_numpy(getattr(x.dtype, "numpy_dtype", float), na_value=0)
        results, gaps = masked.without(run, definition, cells, x.isna().to_numpy(), *others)
        arrays = [pd.array(result) for result in results]
        for array in arrays:
            array[gaps] = pd.NA
    else:
        cells = x.to_numpy()
        arrays = list(run(definition, cells, *others))
    windows = effects.windows_by_axis(effects.outline(definition, cells.shape, cells.dtype))
    labels = [
        _labels(old, windows[axis]) if axis in windows else old if len(old) == length else None
        for axis, (old, length) in enumerate(zip(x.axes, arrays[0].shape, strict=True))
    ]
    if x.ndim == 1:
        return [pd.Series(array, *labels, name=x.name, copy=False) for array in arrays]
    return [pd.DataFrame(array, *labels, copy=False) for array in arrays]


def _labels(index: Any, windows: Windows) -> Any:
    """The middle of each window; or its first label, where labels have no mean."""
    pd = sys.modules["pandas"]
    if Sampling.of(windows) == Sampling() and windows.count == windows.size:
        return index
    if getattr(index, "tz", None) is not None:
        return _labels(index.tz_convert(None), windows).tz_localize("UTC").tz_convert(index.tz)
    if isinstance(index.dtype, np.dtype) and index.dtype.kind in "iufmM":
        return pd.Index(coordinates.centres(index.to_numpy(), windows), name=index.name)
    return index[coordinates.ends(windows)[0]]
