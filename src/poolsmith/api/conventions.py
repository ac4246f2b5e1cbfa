"""What the CF conventions' attributes say of a variable's cells, in Python and in files alike."""

import base64
import math
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from poolsmith.api.effects import Effect
from poolsmith.core.dtypes import Array, DType, finite_range, held_by, is_float
from poolsmith.core.errors import PoolingError

MISSING = ("_FillValue", "missing_value")
PACKING = ("scale_factor", "add_offset")
RANGES = ("valid_range", "valid_min", "valid_max")
FLAGS = ("flag_values", "flag_masks", "flag_meanings")


def numbers(value: Any) -> Iterator[float]:
    """In Zarr, xarray writes a float as base64, and others write "NaN" or "-9999"."""
    if isinstance(value, str):
        yield struct.unpack("<d", base64.b64decode(value))[0] if "=" in value else float(value)
    elif np.ndim(value):
        for entry in value:
            yield from numbers(entry)
    elif value is not None:
        number = np.asarray(value).item()
        yield number if isinstance(number, int) else float(number)


def packing_of(attributes: Mapping[Any, Any]) -> tuple[float, float]:
    (scale,), (offset,) = map(numbers, map(attributes.get, PACKING, (1, 0)))
    return scale, offset


def cell_type(dtype: DType, attributes: Mapping[Any, Any]) -> DType:
    """Classic netCDF has only signed integers, and marks those that stand for unsigned ones."""
    unsigned = dtype.kind == "i" and str(attributes.get("_Unsigned")).lower() == "true"
    return np.dtype(dtype.str.replace("i", "u")) if unsigned else dtype


def holds_classes(attributes: Mapping[Any, Any]) -> bool:
    return any(key in attributes for key in FLAGS)


def with_flags(variable: Any) -> Any:
    """Of xarray's. The members of a netCDF enum are classes, which CF's flags say in any format."""
    members = (getattr(variable.encoding.get("dtype"), "metadata", None) or {}).get("enum")
    if not members or holds_classes(variable.attrs):
        return variable
    variable, values = variable.copy(deep=False), [*members.values()]
    variable.attrs["flag_values"] = np.array(values, variable.encoding["dtype"].str)
    variable.attrs["flag_meanings"] = " ".join(name.replace(" ", "_") for name in members)
    return variable


def after(effect: Effect, attributes: Mapping[Any, Any]) -> dict[Any, Any]:
    """Those that are still true of the results."""
    untrue = {"actual_range", *(() if effect.keeps_range else RANGES)}
    untrue |= set(() if effect in (Effect.MOVES, Effect.PICKS) else FLAGS)
    kept = {
        key: value
        for key, value in attributes.items()
        if key not in untrue and not str(key).startswith("STATISTICS_")
    }
    if isinstance(kept.get("units"), str):
        kept["units"] = effect.units(kept["units"])
    return kept


class Declared(NamedTuple):
    """The cells that are missing: those with one of these values, and those out of range."""

    values: tuple[float, ...] = ()
    low: float = -math.inf
    high: float = math.inf

    @classmethod
    def of(cls, attributes: Mapping[Any, Any], dtype: DType) -> "Declared":
        """`dtype` is the `cell_type`. A value that it cannot hold is no cell's."""
        wraps = dtype.kind == "u" and "_Unsigned" in attributes

        def read(key: str) -> list[float]:
            found = numbers(attributes.get(key))
            return [n % 256**dtype.itemsize if wraps and n < 0 else n for n in found]

        low, high = read("valid_range") or (
            next(iter(read("valid_min")), -math.inf),
            next(iter(read("valid_max")), math.inf),
        )
        scale, offset = packing_of(attributes)
        limits = [attributes[key] for key in RANGES if key in attributes]
        if dtype.kind in "iu" and limits and np.asarray(limits[0]).dtype.kind == "f":
            # Limits in the type of the unpacked values are in their units too.
            low, high = sorted(round((n - offset) / scale, 2) for n in (low, high))
        values = {}
        for value in (value for key in MISSING for value in read(key)):
            with suppress(PoolingError):
                values[repr(held_by(dtype, "missing", value))] = held_by(dtype, "missing", value)
        if not is_float(dtype):
            lowest, highest = finite_range(dtype)
            low, high = (low if low > lowest else -math.inf), (high if high < highest else math.inf)
        return cls(tuple(sorted(values.values(), key=math.isnan)), low, high)

    @property
    def has_range(self) -> bool:
        return math.isfinite(self.low) or math.isfinite(self.high)

    @property
    def is_one_value(self) -> bool:
        """Whether `nodata` and `skipna` can say it."""
        return not self.has_range and sum(not math.isnan(value) for value in self.values) < 2

    def nodata(self, dtype: DType) -> float | None:
        """One value to stand for them all."""
        if self.values or not self.has_range:
            return next(iter(self.values), None)
        return math.nan if is_float(dtype) else finite_range(dtype)[math.isfinite(self.high)]

    def among(self, cells: Array) -> Array:
        gaps = np.zeros(cells.shape, bool)
        if self.has_range:
            gaps |= (cells < self.low) | (cells > self.high)
        for value in self.values:
            gaps |= cells != cells if math.isnan(value) else cells == value
        return gaps
