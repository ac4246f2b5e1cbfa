"""From the layout of a file to the one that an operator takes, and back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from poolsmith.api import conventions, dimensions, effects, variables
from poolsmith.api.dimensions import UNKNOWN
from poolsmith.api.operator import Operator, definition_of
from poolsmith.api.sampling import Sampling
from poolsmith.core.boxes import Box
from poolsmith.core.errors import PoolingError
from poolsmith.core.operations import Gradient, Mask, Operation, Totals
from poolsmith.core.pool import Spec
from poolsmith.dialects.axes import listed, numbered, pooled_axes
from poolsmith.dialects.frameworks.ndimage import Filter
from poolsmith.files import readings
from poolsmith.files.arrays import BoxReader, Stored
from poolsmith.files.meaning import names_for
from poolsmith.files.readings import AxisRoles

_Entry = TypeVar("_Entry")


@dataclass(frozen=True)
class Fit:
    operator: Operator
    codes: str
    """What the file's axes are taken to be."""
    stored: str
    """The layout of the files, inputs and outputs alike."""
    taken: str
    """The layout that the operator gets."""
    operation: Any
    """As if no cell were missing."""

    def idle(self, axis: int) -> bool:
        """Whether the operation leaves this axis of the file alone."""
        taken = axis if self.stored == self.taken else self.taken.index(self.stored[axis])
        return taken not in _busy_axes(self.operation)

    def samplings(self, result: Sequence[int], source: Sequence[int]) -> list[Sampling] | None:
        """For each of the file's axes. None if the result's cells have no regular place."""
        if 0 in (*result, *source):
            return None
        if windows := effects.windows_by_axis(self.operation):
            tables = {axis: Sampling.of(table) for axis, table in windows.items()}
            taken = [tables.get(axis, Sampling()) for axis in range(len(self.taken))]
            return list(reordered(taken, self.taken, self.stored, Sampling()))
        pairs = list(zip(source, result, strict=True))
        if any(new > old and new % old for old, new in pairs):
            return None
        return [Sampling.by(old / new) for old, new in pairs]


def reordered(entries: Sequence[_Entry], have: str, want: str, new: _Entry) -> tuple[_Entry, ...]:
    """Entries for the axes of one layout, as entries for those of another."""
    if have == want:
        return tuple(entries)
    return tuple(entries[have.index(letter)] if letter in have else new for letter in want)


def rearranged(array: Any, have: str, want: str) -> Any:
    """A view of a NumPy or Dask array in another layout. Axes of length 1 come and go."""
    if have == want:
        return array
    kept = [letter for letter in have if letter in want]
    array = array[tuple(slice(None) if letter in want else 0 for letter in have)]
    array = array.transpose([kept.index(letter) for letter in want if letter in have])
    return array[tuple(slice(None) if letter in have else None for letter in want)]


def arranged(stored: Stored, fit: Fit) -> Stored:
    """The file's cells in the layout that the operator gets. Its meaning is left as it was."""
    have, want, rank = fit.stored, fit.taken, len(stored.shape)
    if have == want:
        return stored
    places = reordered([stored.axes_by_speed.index(a) for a in range(rank)], have, want, rank)
    return replace(
        stored,
        shape=reordered(stored.shape, have, want, 1),
        read=partial(_read_arranged, stored.read, have, want),
        chunks=stored.chunks and reordered(stored.chunks, have, want, 1),
        fastest_first=tuple(sorted(range(len(want)), key=places.__getitem__)),
    )


def _read_arranged(read: BoxReader, have: str, want: str, box: Box) -> Any:
    return rearranged(read(reordered(box, want, have, range(1))), have, want)


def for_classes(definition: Any, source: Stored, layout: str | None) -> Any:
    """The operator for a variable of CF's flags, which is pooled as it is in a dataset."""
    if not conventions.holds_classes(source.meaning.attributes) or not definition.native:
        return definition
    found = fit(Operator(definition), source, Spec(source.shape, source.dtype), layout)
    return variables.for_classes(definition_of(found.operator), found.operation.shape)


def for_dataset(definition: Any, main: Any) -> Any:
    """Another dialect's operator, which goes by position, for a dataset with this variable."""
    codes = dimensions.codes_of(main.dims, main.coords)
    space = tuple(axis for axis, code in enumerate(codes) if code in "YX")
    if isinstance(definition, Filter):
        return _filtering(definition, space, main.ndim) if space else definition
    axes = _axes(effects.outline(definition, main.shape, definition.usual_dtype))
    if set(space) - set(axes) and any(codes[axis] in "TCS" for axis in axes):
        raise PoolingError(
            f"{definition.name} goes by position, and would mix the channels or times of "
            f"({', '.join(map(str, main.dims))}): use one of poolsmith's own functions"
        )
    return definition


def _filtering(definition: Any, space: tuple[int, ...], rank: int) -> Any:
    """SciPy's filter over those axes, unless it names its own or has an entry for every one."""
    given = definition.attributes
    lengths = {np.shape(given.get(key))[:1] for key in ("size", "sigma")}
    lists_all = (rank,) in lengths or np.ndim(given.get("footprint")) == rank
    if lists_all or getattr(definition, "axes", ()) is not None:
        return definition
    return replace(definition, axes=space)


def require_one_layout(operator: Operator, layout: str) -> None:
    own = own_layout(operator)
    if own and readings.canonical(own) != readings.canonical(layout):
        raise PoolingError(f"--layout {layout} contradicts the operator's layout={own!r}: give one")


def own_layout(operator: Operator) -> str | None:
    definition = definition_of(operator)
    return definition.attributes.get("layout") if definition.native else None


def fit(operator: Operator, source: Stored, spec: Spec, layout: str | None) -> Fit:
    """How to give the operator a file, whose axes the user may have named with `layout`."""
    definition: Any = definition_of(operator)
    own, inferred = own_layout(operator), readings.inferred(source)
    if layout is not None:
        reading = readings.named(source, layout, f"--layout {layout}")
        require_one_layout(operator, layout)
        inferred = [reading]
    if definition.native and definition.axis is not None:
        return _by_axis(operator, source, spec, inferred)
    if own and layout is None:
        for reading in inferred if source.zarr is None and readings.is_tensors(own) else ():
            if set(reading.layout) <= set(own):  # an image is arranged as the operator wants
                return _fitted(operator, spec, reading, own)
        inferred = [readings.named(source, own, f"layout={own!r}")]
    if not inferred:
        return _as_it_is(operator, source, spec, None)
    refusals = []
    for reading in inferred:
        if isinstance(definition, Filter):  # it takes any layout, and is told which axes
            try:
                over_space = _filtering(definition, _space_axes(reading.layout), len(spec.shape))
                return _unarranged(Operator(over_space), spec, reading)
            except PoolingError as refusal:
                refusals.append(refusal)
                continue
        for candidate, taken in _candidates(operator, reading.layout):
            try:
                found = _fitted(candidate, spec, reading, taken)
            except PoolingError as refusal:
                refusals.append(refusal)
                continue
            if _axes(found.operation) == _space_axes(taken):
                if not (layout or own) and "D" in taken and _mixes(found, "Z"):
                    readings.require_one_depth(source)
                return found
    if not (layout or own or isinstance(definition, Filter)) and (
        _lists_its_axes(operator, source) or not (definition.native or source.picture)
    ):
        return _as_it_is(operator, source, spec, inferred[0])
    raise (
        refusals[0] if refusals else PoolingError(f"{operator} does not pool {inferred[0].layout}")
    )


def _fitted(operator: Operator, spec: Spec, reading: AxisRoles, taken: str) -> Fit:
    if set(reading.layout) - set(taken):
        raise PoolingError(
            f"{operator} takes two axes beside those it pools, and the file's layout is "
            f"{reading.layout}: use max_pool or avg_pool, which take any number"
        )
    shape = reordered(spec.shape, reading.layout, taken, 1)
    operation = effects.outline(definition_of(operator), shape, spec.dtype)
    return Fit(operator, *reading, taken, operation)


def _candidates(operator: Operator, stored: str) -> Iterator[tuple[Operator, str]]:
    definition: Any = definition_of(operator)
    if definition.native:
        yield Operator(replace(definition, layout=None, axis=_space_axes(stored))), stored
        return
    # An attribute may overrule the dialect's default, so both orders are offered.
    pooled = "".join(letter for letter in "DHW" if letter in stored)
    orders = [f"NC{pooled}", f"N{pooled}C"]
    for taken in reversed(orders) if definition.channels_last else orders:
        yield operator, taken


def _by_axis(operator: Operator, source: Stored, spec: Spec, known: list[AxisRoles]) -> Fit:
    """The operator says what to pool, by numbers or by the file's own names."""
    definition: Any = definition_of(operator)
    if any(isinstance(entry, str) for entry in listed(definition.axis)):
        names = source.meaning.names
        if known and not (source.zarr or (source.meaning.place and names)):
            names = tuple(names_for(known[0].codes))
        if names:
            operator = Operator(replace(definition, axis=numbered(definition.axis, names)))
    return _unarranged(operator, spec, known[0] if known else None)


def _as_it_is(operator: Operator, source: Stored, spec: Spec, reading: AxisRoles | None) -> Fit:
    """The operator's own default says what to pool, as long as the file's names allow it."""
    by_default = definition_of(operator).native and not _lists_its_axes(operator, source)
    if by_default:
        try:
            pooled_axes(None, spec.shape)
        except PoolingError as error:
            raise PoolingError(f"{error}; name the file's axes with --layout") from error
    found = _unarranged(operator, spec, reading)
    # After a batch and channels, as in a spectrogram, time is an axis that networks pool.
    is_tensor = len(spec.shape) > 3 and source.meaning.codes[:2] == UNKNOWN + "C"
    apart = "TCS" if by_default and not is_tensor else "CS"
    if len(spec.shape) > 1 and _mixes(replace(found, codes=source.meaning.codes), apart):
        names = ", ".join(map(str, source.meaning.names or ()))
        raise PoolingError(
            f"{operator} would mix the channels or times of a file whose axes are ({names}): "
            "say what to pool with --layout, or with axis"
        )
    return found


def _unarranged(operator: Operator, spec: Spec, reading: AxisRoles | None) -> Fit:
    operation = effects.outline(definition_of(operator), *spec)
    if reading is None:
        layout = _letters(len(spec.shape), _axes(operation))
        reading = AxisRoles(layout.translate(readings.CODES), layout)
    return Fit(operator, *reading, reading.layout, operation)


def _lists_its_axes(operator: Operator, source: Stored) -> bool:
    """Whether it has a length for every axis."""
    definition, rank = definition_of(operator), len(source.shape)
    return definition.native and rank > 1 and effects.listed_axes(definition) == rank


def _mixes(found: Fit, codes: str) -> bool:
    """Whether the operation does anything along an axis with one of these codes."""
    taken = reordered(found.codes, found.stored, found.taken, UNKNOWN)
    return any(taken[axis] in codes for axis in _busy_axes(found.operation))


def _busy_axes(operation: Operation) -> list[int]:
    windows = effects.windows_by_axis(operation)
    return [a for a in _axes(operation) if a not in windows or not effects.is_idle(windows[a])]


def _space_axes(layout: str) -> tuple[int, ...]:
    return tuple(axis for axis, letter in enumerate(layout) if letter in "DHW")


def _axes(operation: Any) -> tuple[int, ...]:
    return (operation.pool if isinstance(operation, Gradient | Mask | Totals) else operation).axes


def _letters(rank: int, axes: tuple[int, ...]) -> str:
    """The layout of an array that an operator takes as it is. Axes with no letter get a ?."""
    pooled = list("DHW"[-len(axes) :].rjust(len(axes), "?"))
    others = list("NC"[2 - (rank - len(axes)) :].rjust(rank - len(axes), "?"))
    return "".join((pooled if axis in axes else others).pop(0) for axis in range(rank))
