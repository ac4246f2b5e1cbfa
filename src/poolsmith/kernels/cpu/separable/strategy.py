"""The choice of stages for a pool: which dimensions are reduced together, and how."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from poolsmith.core.windows import Sliding, ceil_div
from poolsmith.kernels.cpu.separable.dimensions import Dim
from poolsmith.kernels.cpu.separable.recipe import LARGEST_FOLD_GROUP, RADIX, SHORT_ROW, Form, Stage
from poolsmith.kernels.cpu.separable.stages.network import network

PAGE = 4096
_MOST_TAPS = 32  # taps written out in one loop body
_LONGEST_SHIFT_STRIDE = 8
_LONGEST_SWEEP_STRIDE = 4
_LONGEST_SLIDE = 7
_MOST_BAND_TAPS = 9
_TALLEST_BAND = 4
_SHORTEST_BLOCK = 6
_MOST_TOP_TAPS = 7
_SHORTEST_FOLD = 8
_LONGEST_GROUPED = 32  # vectors in a window; beyond that its folding hardly counts
_SHORTEST_SCAN = 32
_LONGEST_SHIFT = 128
_SPARE_REGISTERS = 6
_STORE_COST = 2  # of a partial result, in loads


class Traits(NamedTuple):
    """What the choice depends on, beside the dimensions."""

    pixel: int
    lanes: int
    """Accumulators in a vector."""
    registers: int
    idempotent: bool
    has_keys: bool
    fields: int
    """Of a partial result."""
    costly_loads: bool
    """Whether an input should be loaded only once: it is strided, or raised to a power."""
    converts: bool
    """Whether a cell must be converted before it can be merged."""
    weighted: bool
    dense_output: bool
    result_size: int
    dear_shifts: bool
    """Whether loading a vector again, a few lanes on, is cheaper than shifting it."""
    widest_slide: int
    """Taps along the row. With more, the merges that a sweep shares outweigh its shifts."""


def fixed_windows(dim: Dim) -> Sliding | None:
    """The dimension's windows, if their kernel and stride should be built into the code.

    Those that probably came from the input's size (global, adaptive) are not, or each new size
    would cost a compile.
    """
    windows = dim.windows
    if not isinstance(windows, Sliding) or windows.span >= 2**24 or windows.stride >= 2**16:
        return None
    if windows.kernel == windows.stride > 4 or windows.span > max(4 * dim.size, _MOST_TAPS):
        return None
    return windows if windows.count > 1 else None


def choose(dims: Sequence[Dim], forms: Sequence[Form], traits: Traits) -> list[Stage]:
    """The stages, whose vectors are as yet at their widest."""
    row = len(dims) - 1
    outer = [number for number in range(row) if forms[number].pooled]
    if moving := _with_slide(outer, dims, forms, traits) or _with_sweep(outer, dims, forms, traits):
        return [Stage("across", (), traits.lanes), *moving] if traits.costly_loads else moving
    stages, copy = _outer_stages(outer, dims, forms, traits), Stage("across", (), traits.lanes)
    if not forms[row].pooled:
        return [copy, *stages] if traits.costly_loads and stages else stages or [copy]
    last = _row_stage(row, dims[row], forms[row], traits)
    if last.method == "fold" and _folds_in_groups(dims, forms, last.pixels, traits):
        last = last._replace(grouped=True)
    if traits.costly_loads and (stages or last.method != "fold"):
        return [copy, *stages, last]
    windows = dims[row].windows
    padded = isinstance(windows, Sliding) and (windows.before > 0 or windows.after > 0)
    if last.method == "lookup" or (last.method == "shift" and (padded or last.levels)):
        return [*(stages or [copy]), last]
    return [*stages, last]


def without_scratch(dims: Sequence[Dim], forms: Sequence[Form], traits: Traits) -> list[Stage]:
    """One stage that reduces every dimension, for windows too large to keep partial results of."""
    pooled = tuple(number for number, form in enumerate(forms) if form.pooled)
    if not forms[-1].pooled:
        return [Stage("across", pooled, traits.lanes)]
    return [Stage("fold", pooled, _fold_pixels(dims[-1], traits))]


def _with_slide(
    outer: Sequence[int], dims: Sequence[Dim], forms: Sequence[Form], traits: Traits
) -> list[Stage]:
    """Stages that end in a slide along the innermost pooled dimension but the row, if it suits."""
    if not outer or not traits.dense_output:
        return []
    *others, number = outer
    if not _can_slide(dims[number], forms[number]) or forms[number].stride >= forms[number].kernel:
        return []
    if not forms[-1].pooled:
        stage = Stage("slide", (number,), traits.lanes * (1 if traits.has_keys else 2))
        # Rows a whole number of pages apart share a set of the cache, which holds only a few.
        crowded = bool(others) and dims[others[-1]].strides[0] % PAGE == 0
        return _banded(stage, others, 2 if crowded else _TALLEST_BAND, dims, forms, traits)
    row, windows = dims[-1], dims[-1].windows
    if not (isinstance(windows, Sliding) and _loads_shifted(row, windows, forms[-1], traits)):
        return []
    reduced = number, len(dims) - 1
    stage = Stage("slide", reduced, traits.lanes, before=windows.before, after=windows.after)
    stages = _outer_stages(others, dims, forms, traits)
    adjoin = number == len(dims) - 2 and dims[number].strides[0] == row.size * row.strides[0]
    as_stored = not (traits.costly_loads or traits.weighted)
    short = row.size * traits.pixel <= SHORT_ROW * traits.lanes  # so it is never cut
    if short and adjoin and as_stored and [s.method for s in stages] == ["across"]:
        stages = [stages[0]._replace(flat=True)]
    return [*stages, stage]


def _loads_shifted(row: Dim, windows: Sliding, form: Form, traits: Traits) -> bool:
    """Whether a slide can reduce the row as it reads it, with a load for each tap."""
    if not _can_slide(row, form) or form.stride > 1 or form.kernel > traits.widest_slide:
        return False
    if traits.has_keys and traits.pixel > 1:
        return False
    # Only the first and the last vector may meet padding, and each only at its own end.
    pads = windows.before, windows.after
    fits = min(pads) >= 0 and sum(pads) < form.kernel and sum(pads) * traits.pixel <= traits.lanes
    return fits and (windows.count - max(pads)) * traits.pixel >= traits.lanes


def _can_slide(dim: Dim, form: Form) -> bool:
    """Whether the windows are short and undilated, and each holds cells and counts them all."""
    windows = dim.windows
    if not (isinstance(windows, Sliding) and 0 < form.kernel <= _LONGEST_SLIDE):
        return False
    low, high = windows.counted
    holds_cells = 0 <= windows.before < form.kernel and windows.after < form.kernel
    return holds_cells and form.dilation == 1 and low <= 0 and high >= windows.size


def _with_sweep(
    outer: Sequence[int], dims: Sequence[Dim], forms: Sequence[Form], traits: Traits
) -> list[Stage]:
    """Stages that end in a sweep along the row, if that suits it."""
    form, windows, pixels = forms[-1], dims[-1].windows, _pixels(traits)
    if not (form.kernel and traits.dense_output and isinstance(windows, Sliding)):
        return []
    if (
        form.stride > _LONGEST_SWEEP_STRIDE
        or not 0 <= windows.before < windows.span <= 16 * traits.lanes
    ):
        return []
    if traits.pixel == 3:
        pixels = traits.lanes
    # Only a long window has enough merges to gain, and only a lone row is cheap to load again.
    alone = all(forms[n].kernel >= _SHORTEST_BLOCK * forms[n].stride for n in outer[-1:])
    plain = form.stride == form.dilation == traits.pixel == 1 and not traits.has_keys
    reloads = traits.dear_shifts and alone and plain and form.kernel >= pixels
    loaded = pixels // 2 if reloads else 0
    levels = network(form, windows.before, traits.idempotent, loaded)
    if levels.reach(pixels)[0][1] + 1 < form.stride:  # its first step would load padding
        return []
    vectors = ceil_div(pixels * traits.pixel, traits.lanes) * traits.fields
    carried = max(len(levels.carried(pixels)), 1) * vectors
    scans = form.stride == form.dilation == 1 and form.kernel >= _SHORTEST_SCAN
    if carried > traits.registers - scans * (_SPARE_REGISTERS - 1):
        return []
    room = (traits.registers - _SPARE_REGISTERS) // (carried + vectors)
    stage = Stage("sweep", (len(dims) - 1,), pixels, reloads=loaded, before=windows.before)
    return _banded(stage, outer, room, dims, forms, traits)


def _banded(
    stage: Stage,
    outer: Sequence[int],
    tallest: int,
    dims: Sequence[Dim],
    forms: Sequence[Form],
    traits: Traits,
) -> list[Stage]:
    """The stage with the short windows of some outer dimensions, after stages for the others."""
    others, fused, taps = list(outer), list[int](), 1
    while others and 0 < (form := forms[others[-1]]).kernel * taps <= _MOST_BAND_TAPS:
        if form.kernel >= _SHORTEST_BLOCK * form.stride:
            break
        fused, taps = [others.pop(), *fused], taps * form.kernel
    band = 1
    if fused and not traits.has_keys and forms[fused[-1]].dilation == 1:
        last = forms[fused[-1]]
        # Windows that share only some of their rows gain little, unless a row costs much.
        dear = traits.converts or len(fused) > 1
        sharing = ceil_div(last.kernel, last.stride) if dear else last.kernel // last.stride
        band = power_of_two(min(sharing, tallest, _TALLEST_BAND))
    stage = stage._replace(dims=(*fused, *stage.dims), band=band)
    return [*_outer_stages(others, dims, forms, traits), stage]


def _outer_stages(
    outer: Sequence[int], dims: Sequence[Dim], forms: Sequence[Form], traits: Traits
) -> list[Stage]:
    stages: list[Stage] = []
    for number in outer:
        joined = (*stages[-1].dims, number) if stages else ()
        if _overlap(dims[number]) >= _SHORTEST_BLOCK and dims[number].count > 3:
            stages.append(Stage("blocks", (number,), traits.lanes, period=_period(dims[number])))
        elif joined and stages[-1].method == "across" and _fuses(joined, dims, forms):
            stages[-1] = stages[-1]._replace(dims=joined)
        else:
            stages.append(Stage("across", (number,), traits.lanes))
    return stages


def _overlap(dim: Dim) -> int:
    """How many sliding windows share a cell, away from the ends."""
    if not isinstance(dim.windows, Sliding):
        return 0
    return dim.windows.kernel * math.gcd(dim.windows.stride, dim.dilation) // dim.windows.stride


def _period(dim: Dim) -> int:
    assert isinstance(dim.windows, Sliding)
    return dim.dilation // math.gcd(dim.windows.stride, dim.dilation)


def _fuses(numbers: Sequence[int], dims: Sequence[Dim], forms: Sequence[Form]) -> bool:
    """Whether reducing the last of these with the others takes no more loads than after them."""
    last = dims[numbers[-1]]
    others = math.prod(dims[number].cells for number in numbers[:-1])
    if not all(forms[number].kernel for number in numbers):
        return last.cells * last.count <= 3 * last.size
    apart = (others + _STORE_COST) * forms[numbers[-1]].stride + last.cells
    return others * last.cells <= min(apart + 1, _MOST_TAPS)


def _fold_pixels(dim: Dim, traits: Traits) -> int:
    if dim.dilation > 1:
        return 1
    return min(_pixels(traits), power_of_two(dim.cells))


def _folds_in_groups(
    dims: Sequence[Dim], forms: Sequence[Form], pixels: int, traits: Traits
) -> bool:
    *_, rows, row = dims
    if row.count > 1 or rows.count < LARGEST_FOLD_GROUP or any(f.divides for f in forms):
        return False
    assert row.windows is not None
    plain = traits.pixel == traits.fields == 1 and rows.windows is None
    adjoin = rows.strides[1:] == (traits.result_size,)
    return plain and adjoin and 1 < pixels <= len(row.windows.cells(0)) <= _LONGEST_GROUPED * pixels


def _pixels(traits: Traits) -> int:
    """The fewest pixels that make whole vectors, or nearly."""
    if traits.pixel == 3:
        return max(traits.lanes // 2, 1)
    return power_of_two(traits.lanes // traits.pixel)


def _row_stage(row: int, dim: Dim, form: Form, traits: Traits) -> Stage:
    kernel, stride = form.kernel, form.stride
    scans = _overlap(dim) >= _SHORTEST_BLOCK and dim.count > 3 and dim.cells >= _SHORTEST_SCAN
    # A dilated scan takes a cell at a time, which a shift's levels beat at any length.
    shifts = not scans or form.dilation > 1 or (stride > 1 and kernel < _LONGEST_SHIFT)
    regular = 0 < stride <= _LONGEST_SHIFT_STRIDE and (dim.count > 3 or kernel < _SHORTEST_FOLD)
    if shifts and regular:
        levels = 0
        if kernel > 9 and kernel > 2 * stride:
            while kernel // RADIX**levels > _MOST_TOP_TAPS:
                levels += 1
        if kernel // RADIX**levels * stride <= _MOST_TAPS:
            return Stage("shift", (row,), _pixels(traits), levels)
    if scans:
        pixels = _pixels(traits) if form.dilation == 1 else 1
        return Stage("scan", (row,), pixels, period=_period(dim))
    sparse = dim.size > 2 * _SHORTEST_FOLD * dim.count
    if sparse or dim.count == 1 or (dim.cells >= _SHORTEST_FOLD and form.dilation == 1):
        return Stage("fold", (row,), _fold_pixels(dim, traits))
    return Stage("lookup", (row,), min(_pixels(traits), 16 if traits.pixel == 1 else 8))


def power_of_two(limit: int) -> int:
    """The largest that is at most `limit`, but at least 1."""
    return 1 << max(limit.bit_length() - 1, 0)
