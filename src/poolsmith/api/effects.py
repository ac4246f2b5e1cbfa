"""What an operator does to the meaning of cells: their units, range, packing and missing value."""

import math
from dataclasses import astuple, replace
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import numpy as np

from poolsmith.core import checks
from poolsmith.core.borders import Bordered
from poolsmith.core.dtypes import DType, Shape, finite_range, is_float
from poolsmith.core.footprints import Footprint
from poolsmith.core.reductions import Quantile
from poolsmith.core.weights import Area, Weighted
from poolsmith.core.windows import Proportional, Windows
from poolsmith.dialects.definition import Call, Definition

_NO_GAPS = {"nodata": None, "skipna": False, "min_count": None}
_EXACT_IN_FLOAT64 = 2**53 - 1
_ROUNDED_WEIGHTS = 1e-6


class Effect(Enum):
    MOVES = auto()
    """Each result is one of the cells, whatever their order: a mode, or an unpooling."""
    PICKS = auto()
    """The largest cell or the least."""
    RANK = auto()
    MEAN = auto()
    """Weights that add up to 1."""
    LINEAR = auto()
    """Any other weights: a sum, or an average that counts padding."""
    NORM = auto()
    DEVIATION = auto()
    VARIANCE = auto()

    @property
    def keeps_range(self) -> bool:
        return self in (Effect.MOVES, Effect.PICKS, Effect.RANK, Effect.MEAN)

    @property
    def is_spread(self) -> bool:
        return self in (Effect.DEVIATION, Effect.VARIANCE)

    def keeps_packing(self, scale: float, offset: float) -> bool:
        """Whether pooling the stored numbers and unpacking them is pooling the unpacked values."""
        if self.is_spread:
            return (scale, offset) == (1, 0)
        any_sign = self in (Effect.MOVES, Effect.MEAN, Effect.LINEAR)
        return (offset == 0 or self.keeps_range) and (scale > 0 or any_sign)

    def units(self, units: str) -> str:
        """As UDUNITS reads them."""
        if self is not Effect.VARIANCE or units in ("", "1"):
            return units
        return f"{units}^2" if units.isalpha() else f"({units})^2"


_BY_NAME = {
    "mode_pool": Effect.MOVES,
    "median_pool": Effect.RANK,
    "quantile_pool": Effect.RANK,
    "area_pool": Effect.MEAN,
    "sum_pool": Effect.LINEAR,
    "std_pool": Effect.DEVIATION,
    "var_pool": Effect.VARIANCE,
}
_AVERAGES = ("avg_pool", "adaptive_avg_pool", "global_avg_pool", "area_pool")


def effect_of(definition: Definition, operation: Any) -> Effect:
    if definition.native and definition.name in _BY_NAME:
        return _BY_NAME[definition.name]
    # A constant border is in the units of the stored numbers, as padding's zeros are.
    is_filled = isinstance(operation, Bordered) and operation.borders[0].mode == "constant"
    while isinstance(operation, Bordered | Footprint):
        operation = operation.inner if isinstance(operation, Bordered) else operation.box
    if isinstance(operation, Weighted):
        windows: Any = operation.windows
        overhangs = is_filled or any(w.before > 0 or w.after > 0 for w in windows)
        return Effect.MEAN if _are_shares(operation.weights) and not overhangs else Effect.LINEAR
    reduction = getattr(operation, "reduction", None)
    if reduction is None:
        return Effect.MOVES
    if is_filled:
        return Effect.LINEAR if reduction.linear else Effect.NORM
    if isinstance(reduction, Quantile):
        return Effect.RANK
    if not reduction.linear:
        return Effect.PICKS if reduction.selects else Effect.NORM
    counts_zeros = any(
        low < 0 or high > windows.size
        for windows in operation.windows
        for low, high in [windows.placeless().counted]
    )
    return Effect.LINEAR if counts_zeros or getattr(operation, "divisor", None) else Effect.MEAN


def averages(definition: Definition) -> bool:
    return definition.native and definition.name in _AVERAGES


def blends(definition: Definition) -> bool:
    """Whether it averages, with equal weights or with any that add up to 1."""
    if not refuses_gaps(definition):
        return averages(definition)
    weights = definition.attributes["weights"]
    return _are_shares(weights if listed_axes(definition) else [weights])


def _are_shares(axes: Any) -> bool:
    shares = math.prod(map(math.fsum, axes))
    return bool(min(map(min, axes)) >= 0 and abs(shares - 1) < _ROUNDED_WEIGHTS)


def may_give_any_value(definition: Definition) -> bool:
    """Whether a result could equal any missing value that suits the input."""
    return definition.native and definition.name in ("sum_pool", "std_pool", "var_pool")


def can_skip(definition: Definition) -> bool:
    return hasattr(definition, "nodata")


def refuses_gaps(definition: Definition) -> bool:
    """Whether even a NaN that is declared missing stands in its way."""
    return definition.native and definition.name == "weighted_pool"


def with_those(definition: Any, **attributes: Any) -> Any:
    """The definition, with those of the attributes that it has."""
    return replace(definition, **{k: v for k, v in attributes.items() if hasattr(definition, k)})


@lru_cache(64)
def outline(definition: Definition, shape: Shape, dtype: Any) -> Any:
    """The operation as if no cell were missing, for its windows and its result's type."""
    plain = with_those(definition, **_NO_GAPS) if definition.native else definition
    return plain.outline(Call.checked(shape, dtype))


class Covering(Proportional):
    """An exact area's windows, which hold only a share of the cells at their ends."""


def windows_by_axis(operation: Any) -> dict[int, Windows]:
    """Empty for an operation whose results have no windows, such as an unpooling."""
    if not hasattr(operation, "halo"):
        return {}
    tables = operation.windows
    if isinstance(operation, Area):
        tables = [Covering(*astuple(table)) for table in tables]
    return dict(zip(operation.axes, tables, strict=True))


def is_idle(windows: Windows) -> bool:
    return windows.longest == 1 and windows.count == windows.size


def listed_axes(definition: Definition) -> int | None:
    """How many axes its kernel, size or weights have an entry for. None if one serves all."""
    attributes = definition.attributes
    if "weights" in attributes:
        return len(attributes["weights"]) if checks.is_sequence(attributes["weights"][0]) else None
    lengths: Any = attributes.get("kernel", attributes.get("size"))
    if not checks.is_sequence(lengths):
        return None
    return int(np.ndim(lengths)) if is_footprint(lengths) else len(lengths)


def is_footprint(kernel: Any) -> bool:
    return bool(np.asarray(kernel).dtype == bool)


def unused_value(result: DType, reach: float = math.inf) -> float:
    """A missing value for results up to this size, which readers that go by floats still know."""
    if is_float(result):
        return math.nan
    low, high = finite_range(result)
    if reach < _EXACT_IN_FLOAT64:
        low, high = max(low, -_EXACT_IN_FLOAT64), min(high, _EXACT_IN_FLOAT64)
    return low or high


def spare_value(effect: Effect, dtype: DType, result: DType, nodata: float) -> float | None:
    """What the results may declare missing, where no cell was. None if they could have any."""
    if effect.keeps_range and dtype == result:
        return nodata
    return math.nan if is_float(result) else None


def blank_of(operation: Any) -> float:
    """The missing value of a sum's or a spread's results."""
    taps = math.prod(windows.longest for windows in operation.windows)
    return unused_value(operation.result_type, taps * max(map(abs, finite_range(operation.dtype))))
