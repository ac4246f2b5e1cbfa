"""A file's missing cells and packing, and what they ask of the operator."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from poolsmith.api import conventions, effects
from poolsmith.api.effects import Effect
from poolsmith.api.marking import wider
from poolsmith.core.boxes import Box
from poolsmith.core.dtypes import Array, DType, finite_range, held_by
from poolsmith.core.errors import PoolingError
from poolsmith.files import blocks
from poolsmith.files.arrays import BoxReader, Stored, cannot
from poolsmith.files.meaning import Meaning

_RAW = "give --raw to pool the stored numbers as they are"


def with_possible_missing(stored: Stored, path: Path) -> Stored:
    """The file, with its missing values as its type holds them, and without those it cannot."""
    held, notes = {}, list(stored.notes)
    for value in stored.meaning.missing:
        try:
            exact = held_by(stored.dtype, "missing", value)
            held[repr(exact)] = exact
        except PoolingError:
            notes.append(f"{path} declares {value} missing, which no {stored.dtype} cell can be")
    missing = tuple(sorted(held.values(), key=math.isnan))
    return replace(stored, meaning=replace(stored.meaning, missing=missing), notes=tuple(notes))


def mask_as_missing(stored: Stored) -> Stored:
    """For a format without masks: the file in a type that has a value to spare, if it needs one."""
    if stored.meaning.missing:
        dtype, blank = stored.dtype, stored.meaning.missing[0]
    else:
        dtype = wider(stored.dtype)
        blank = effects.unused_value(dtype, max(map(abs, finite_range(stored.dtype))))
    missing = stored.meaning.missing or (blank,)
    meaning = replace(stored.meaning, missing=missing, masked=False, masked_by_band=False)
    read = partial(_read_filled, stored.read, dtype, blank)
    return replace(stored, dtype=dtype, read=read, meaning=meaning)


def mask_as_alpha(stored: Stored) -> Stored:
    """A file with an alpha, whose masked pixels are read as transparent."""
    return replace(stored, read=partial(_read_filled, stored.read, stored.dtype, 0))


def _read_filled(read: BoxReader, dtype: DType, blank: float, box: Box) -> Array:
    return np.ma.filled(read(box).astype(dtype), blank)


def skipping_missing(definition: Any, stored: Stored, path: Path) -> tuple[Any, Stored]:
    """The operator that leaves the file's missing cells out, and the file with a note of that."""
    values = [value for value in stored.meaning.missing if not math.isnan(value)]
    nan = [value for value in stored.meaning.missing if math.isnan(value)]
    notes = []
    if definition.nodata is not None:
        given = held_by(stored.dtype, "nodata", definition.nodata)
        notes = [
            f"nodata={given} overrules {v}, which {path} declares" for v in values if v != given
        ]
        values, nan = ([], [given]) if math.isnan(given) else ([given], nan)
    if values or nan:
        nodata, skipna = next(iter(values), None), definition.skipna or bool(nan)
        definition = replace(definition, nodata=nodata, skipna=skipna)
    meaning = replace(stored.meaning, missing=(*values, *nan))
    result = replace(stored, meaning=meaning, notes=(*stored.notes, *notes))
    return definition, _noted(result, path, "are left out") if stored.meaning.missing else result


def refusing_missing(name: str, definition: Any, pool: Any, stored: Stored, path: Path) -> Stored:
    """For an operator that cannot leave cells out. The file is read to see whether it must."""
    strict = effects.refuses_gaps(definition)
    values = [value for value in stored.meaning.missing if strict or not math.isnan(value)]
    reduction = getattr(pool, "reduction", None)
    choose = reduction.merges[0].ufunc if reduction and reduction.selects else None
    is_masked = stored.meaning.masked or (
        stored.meaning.is_raster and stored.meaning.alpha_axis is not None and not choose
    )
    if (values or is_masked) and _would_spoil(stored, values, choose):
        what = f"declares {_listed(values, 'and')} missing" if values else "has a mask"
        remedy = f"use one of poolsmith's own averages, extremes, ranks or sums, or {_RAW}"
        raise cannot("pool", path, f"it {what}, and {name} cannot leave cells out: {remedy}")
    nan = len(values) < len(stored.meaning.missing)
    fate = f"are not left out by {name}" if nan else "none of them displaces a value"
    return _noted(stored, path, fate)


def _noted(stored: Stored, path: Path, fate: str) -> Stored:
    if not stored.meaning.missing:
        return stored
    listed = _listed(stored.meaning.missing, "or")
    note = f"{path}: cells of {listed} are missing (nodata), and {fate}"
    return replace(stored, notes=(*stored.notes, note))


def _listed(values: Sequence[float], word: str) -> str:
    return f" {word} ".join(f"{value}".removesuffix(".0") for value in values)


def _would_spoil(stored: Stored, values: Sequence[float], choose: np.ufunc | None) -> bool:
    """Whether a cell is missing and, for a maximum or a minimum, another would lose to it."""
    alpha = stored.meaning.alpha_axis if stored.meaning.is_raster and not choose else None
    held, wins = False, choose is None
    for box in blocks.covering(stored):
        block = stored.read(box)
        cells = np.ma.getdata(block)
        missing = conventions.Declared(tuple(values)).among(cells)
        if (np.ma.getmaskarray(block) & ~missing).any():
            return True
        if alpha is not None and box[alpha].stop == stored.shape[alpha]:
            held = held or not cells.take(-1, alpha).all()
        held = held or bool(missing.any())
        if choose and not wins:
            wins = any(((choose(cells, value) == value) & ~missing).any() for value in values)
        if held and wins:
            return True
    return False


def after(effect: Effect, name: str, meaning: Meaning, path: Path, raw: bool) -> Meaning:
    """What the results' numbers mean. A pool that the packing would misread is refused."""
    packing = meaning.packing
    if effect.is_spread:  # which no offset changes
        power = 2 if effect is Effect.VARIANCE else 1
        packing = tuple((abs(scale) ** power, 0.0) for scale, _ in packing)
    elif untrue := [pair for pair in packing if not effect.keeps_packing(*pair)]:
        if not raw:
            padding = " (try count_include_pad=False)" if "avg" in name.lower() else ""
            raise cannot(
                "pool",
                path,
                f"its values are packed with scale {untrue[0][0]} and offset {untrue[0][1]}, which "
                f"would not hold for this {name}{padding}: unpack them first, or {_RAW}",
            )
        return meaning.without_values(keep_missing=True)
    bands = tuple(
        band._replace(unit=band.unit and effect.units(band.unit)) for band in meaning.bands
    )
    tiff = meaning.tiff
    if tiff and effect.is_spread:
        tiff = replace(tiff, imagej={})
    attributes = conventions.after(effect, meaning.attributes)
    return replace(meaning, packing=packing, attributes=attributes, bands=bands, tiff=tiff)
