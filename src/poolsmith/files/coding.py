"""Cells that must be pooled in another form than they are stored in: masked, or with an alpha."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from poolsmith.api import effects
from poolsmith.api.marking import Marking, clear_of, filled, narrowed
from poolsmith.core.boxes import Box, subscript
from poolsmith.core.dtypes import Array, DType, is_float
from poolsmith.files.arrays import BoxReader, Stored
from poolsmith.files.meaning import Meaning


@dataclass(frozen=True)
class Coding:
    """Stands between a file and a pool. This one leaves the cells as they are."""

    working: DType
    result: DType
    samples: int | None = None
    """The axis that ends in an alpha. A block must hold all of it."""

    def applied_to(self, definition: Any) -> Any:
        return definition

    def encoded(self, cells: Array) -> Array:
        return np.ma.getdata(cells)

    def decoded(self, values: Array) -> Array:
        return values

    def meaning_after(self, meaning: Meaning) -> Meaning:
        return replace(meaning, masked=False)

    def view(self, stored: Stored) -> Stored:
        """The file, as the pool reads it."""
        chunks = stored.chunks
        if chunks and self.samples is not None:
            chunks = tuple(
                stored.shape[a] if a == self.samples else n for a, n in enumerate(chunks)
            )
        read = partial(self._read, stored.read, stored.shape)
        return replace(stored, dtype=self.working, read=read, chunks=chunks)

    def _read(self, read: BoxReader, shape: tuple[int, ...], box: Box) -> Array:
        whole = tuple(range(shape[a]) if a == self.samples else run for a, run in enumerate(box))
        return self.encoded(read(whole))[subscript(box, whole)]

    def _gaps(self, cells: Array, missing: tuple[float, ...]) -> Array:
        gaps, cells = np.ma.getmaskarray(cells), np.ma.getdata(cells)
        for value in missing:
            gaps = gaps | (cells != cells if math.isnan(value) else cells == value)
        if self.samples is not None:
            gaps = gaps | (cells.take([-1], self.samples) == 0)
        return gaps


@dataclass(frozen=True, kw_only=True)
class Filling(Coding):
    """Every cell that is missing gets the one value that the operator leaves out."""

    missing: tuple[float, ...]

    def encoded(self, cells: Array) -> Array:
        blank = cells.dtype.type(self.missing[0])
        return np.where(self._gaps(cells, self.missing), blank, np.ma.getdata(cells))


@dataclass(frozen=True, kw_only=True)
class Masking(Coding):
    """For a file with no missing value, or with one that a result could have."""

    marking: Marking
    missing: tuple[float, ...]
    blank: float | None
    """The results' missing value. Without one they are masked, or transparent."""

    def applied_to(self, definition: Any) -> Any:
        return self.marking.applied_to(definition)

    def encoded(self, cells: Array) -> Array:
        return self.marking.marked(np.ma.getdata(cells), self._gaps(cells, self.missing))

    def decoded(self, values: Array) -> Array:
        values, gaps = self.marking.unmarked(values)
        if self.blank is not None:
            return filled(values, gaps, self.blank)
        return np.ma.MaskedArray(values, gaps) if self.samples is None else values

    def meaning_after(self, meaning: Meaning) -> Meaning:
        if self.blank is not None:
            return replace(meaning, missing=(self.blank,), masked=False)
        return replace(meaning, masked=self.samples is None)


@dataclass(frozen=True, kw_only=True)
class Weighing(Coding):
    """An average of colours, each weighed by its alpha."""

    def applied_to(self, definition: Any) -> Any:
        return replace(definition, dtype=None)

    def encoded(self, cells: Array) -> Array:
        weighed = np.ma.filled(cells, 0).astype(self.working)
        *colours, alpha = np.moveaxis(weighed, self.samples or 0, 0)
        for colour in colours:
            colour *= alpha
        return weighed

    def decoded(self, values: Array) -> Array:
        values = values.copy()
        *colours, alpha = np.moveaxis(values, self.samples or 0, 0)
        for colour in colours:
            np.divide(colour, alpha, out=colour, where=alpha != 0)
        return narrowed(values, self.result)


@dataclass(frozen=True, kw_only=True)
class Declaring(Coding):
    """For a file with no missing cells, whose results must not seem to have any."""

    blank: float | None

    def decoded(self, values: Array) -> Array:
        return values if self.blank is None else clear_of(self.blank, values)

    def meaning_after(self, meaning: Meaning) -> Meaning:
        return replace(meaning, missing=() if self.blank is None else (self.blank,), masked=False)


def chosen(
    definition: Any, operation: Any, meaning: Meaning, declares: bool, idle: Callable[[int], bool]
) -> Coding:
    """For one of poolsmith's own functions.

    `declares` says that the output can name a missing value, and `idle` that an axis is not pooled.
    """
    dtype, result = operation.dtype, operation.result_type
    alpha = None if meaning.masked_by_band else meaning.alpha_axis  # those masks include it
    if alpha is not None and not (idle(alpha) and dtype.name in ("uint8", "uint16")):
        alpha = None  # writers of other types mark any fourth band as an alpha
    values = [value for value in meaning.missing if not math.isnan(value)]
    if alpha is not None and effects.blends(definition) and not meaning.missing:
        return Weighing(np.dtype("float64"), result, alpha)
    if not effects.can_skip(definition):
        if not values:
            return Coding(dtype, result)
        effect = effects.effect_of(definition, operation)
        return Declaring(dtype, result, blank=effects.spare_value(effect, dtype, result, values[0]))
    # An alpha of 0 is a mask to GDAL, and wherever missing values keep it from being a weight.
    alpha = alpha if meaning.is_raster or meaning.missing else None
    hides = meaning.masked or alpha is not None
    marking = Marking.of(operation)
    masking = partial(
        Masking, marking.working, result, alpha, marking=marking, missing=meaning.missing
    )
    is_told_apart = declares or (is_float(result) and not is_float(dtype))  # NaN needs no declaring
    if values and is_told_apart and effects.may_give_any_value(definition):
        return masking(blank=effects.blank_of(operation))
    if hides and not meaning.missing:
        return masking(blank=None)
    if hides or len(values) > 1:
        return Filling(dtype, result, alpha, missing=meaning.missing)
    return Coding(dtype, result)
