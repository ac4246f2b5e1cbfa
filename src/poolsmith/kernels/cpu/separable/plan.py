"""From a description and its arrays' layouts to a recipe and its sizes."""

import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from poolsmith.core.borders import Border
from poolsmith.core.dtypes import Array, DType
from poolsmith.core.pool import Pool
from poolsmith.core.windows import Sliding
from poolsmith.kernels.codegen.arithmetic import Arithmetic, WindowBounds, arithmetic_for, in_halves
from poolsmith.kernels.codegen.elements import Element, mirror_of
from poolsmith.kernels.codegen.machine import Machine
from poolsmith.kernels.codegen.vector import F32, I128, Kind
from poolsmith.kernels.cpu.runtime.launch import Work
from poolsmith.kernels.cpu.separable import strategy
from poolsmith.kernels.cpu.separable.dimensions import Dim, dimensions, is_built_in, is_dense
from poolsmith.kernels.cpu.separable.recipe import Recipe
from poolsmith.kernels.cpu.separable.sizes import Form, KernelSizes
from poolsmith.kernels.cpu.separable.stage import SLACK, Traits
from poolsmith.kernels.cpu.separable.tiling import Tiler, fitted
from poolsmith.kernels.cpu.sources import Edge
from poolsmith.kernels.cpu.tuning import PAGE, Tuning, tuning_for
from poolsmith.kernels.layout import Layout

_UNPOOLED = Form()


class KernelPlan(NamedTuple):
    recipe: Recipe
    work: Work
    factors: Array | None


def plan(
    pool: Pool,
    layouts: Sequence[Layout],
    machine: Machine,
    *,
    totals: bool = False,
    scales: dict[int, Array] | None = None,
    borders: Sequence[Border] = (),
) -> KernelPlan:
    """`layouts` are the input's and the outputs'. `scales` multiply the input along an axis.

    With `borders`, the pool's shape is that of the positions that they give.
    """
    tuning = tuning_for(machine)
    dims, pixel = dimensions(pool, layouts, scales is not None, tuning, borders)
    forms, divisor = _forms(pool, dims, tuning)
    bounds = _bounds(dims, forms)
    arithmetic = in_halves(pool, arithmetic_for(pool, bounds, totals=totals))
    dense = is_dense(dims[-1], pixel.size, tuple([layout.dtype.itemsize for layout in layouts]))
    mirror = dims[-1].size > 1 and mirror_of(
        layouts[0].dtype.itemsize, dims[-1].strides[0], pixel.size, pixel.strides[0]
    )
    dense[0] &= not mirror
    dtypes, scaled = tuple([layout.dtype for layout in layouts]), scales is not None
    elements, traits, size = _typed(
        arithmetic, dtypes, tuple(dense), mirror or None, pixel.size, scaled, machine, tuning
    )
    factors, starts, ones = _factors(dims, pixel.size, scales, arithmetic.total)
    extents = tuple(map(Dim.extent, dims, starts))

    stages = strategy.choose(dims, forms, traits)
    nbytes, caches = [layout.nbytes for layout in layouts], machine.caches
    large_planes = nbytes[0] > caches.last and len(dims) > 2 and dims[0].strides[0] >= PAGE
    interleaved = large_planes and len(stages) == 1 and stages[0].interleaves_planes
    tiling = Tiler(extents, forms, stages, traits, size, interleaved).tiling()
    # Heavily overlapping windows keep their scratch, since without it each costs its whole area.
    if tiling.capacity * size > tuning.most_scratch and _overlap(dims) < tuning.heavy_overlap:
        stages = strategy.without_scratch(dims, forms, traits)
        tiling = Tiler(extents, forms, stages, traits, size).tiling()
    stages = fitted(stages, forms, extents[-1], tiling.tiles[-1], traits, elements, machine)

    # Several streams at once must each ask for less, or they crowd the cache's first level.
    crowded = interleaved or (
        caches.second < nbytes[0] <= caches.last
        and stages[0].streams(dims, forms) >= tuning.streams
    )
    rounding = pool.rounding
    sizes = KernelSizes(
        extents,
        tiling,
        divisor,
        pool.index_weights()[1] if pool.numbering else 0,
        pixel.weight,
        rounding.input_zero,
        rounding.output_zero,
        struct.unpack("q", struct.pack("d", rounding.ratio))[0],
        dims[-1].cells,
        ones,
        _onwards(dims, caches.prefetch_distance(nbytes[0]) // (tuning.streams if crowded else 1)),
        int(interleaved),
    )
    scratch = tiling.capacity * size + stages[-1].table_bytes(tiling.tiles[-1])
    work = Work(sizes, math.prod(tiling.counts), scratch, sum(nbytes))
    recipe = Recipe(forms, pixel.size, tuple(stages), arithmetic, elements, scaled)
    return KernelPlan(recipe, work, factors)


@lru_cache(256)
def _typed(
    arithmetic: Arithmetic,
    dtypes: tuple[DType, ...],
    dense: tuple[bool, ...],
    mirror: tuple[int, int, int] | None,
    pixel: int,
    scaled: bool,
    machine: Machine,
    tuning: Tuning,
) -> tuple[tuple[Element, ...], Traits, int]:
    """What does not change with the sizes: elements, traits and the bytes of a partial result."""
    if arithmetic.nans:
        dtypes = tuple(np.dtype(np.int16).newbyteorder(dtype.byteorder) for dtype in dtypes)
    elements = (Element(dtypes[0], dense[0], mirror), *map(Element, dtypes[1:], dense[1:]))
    lanes = max(machine.vector_bits // arithmetic.total.bits, 1)
    if I128 in (arithmetic.total, arithmetic.quotient):
        lanes = 1
    widest_ring = (
        tuning.widest_ring
        if pixel == 1 or arithmetic.total.size < 4
        else tuning.widest_ring_of_pixels
    )
    if (elements[0].size, arithmetic.total.size) == (1, 2):
        widest_ring = tuning.widest_ring_of_bytes
    traits = Traits(
        tuning=tuning,
        pixel=pixel,
        lanes=lanes,
        registers=machine.registers,
        idempotent=arithmetic.reduction.idempotent,
        has_keys=arithmetic.key is not None,
        fields=len(arithmetic.kinds),
        costly_loads=not (dense[0] or mirror) or arithmetic.costly_lift,
        mirrored=mirror is not None,
        converts=bool(arithmetic.nans) or elements[0].size != arithmetic.total.size,
        scaled=scaled,
        dense_output=all(dense[1:]),
        result_size=elements[1].size,
        dear_shifts=tuning.reloads_beat_shifts and elements[0].size == arithmetic.total.size >= 4,
        widest_ring=widest_ring,
    )
    return elements, traits, sum(kind.size for kind in arithmetic.kinds)


def _forms(pool: Pool, dims: Sequence[Dim], tuning: Tuning) -> tuple[tuple[Form, ...], int]:
    """Each dimension's form, and the part of the divisor that all windows share."""
    forms, divisor, shift = [_UNPOOLED] * len(dims), pool.divisor or 1, 0
    pooled = [number for number, dim in enumerate(dims) if dim.windows]
    # The last axis varies fastest in scan order, so it takes the lowest bits of the key.
    for number in sorted(pooled, key=lambda number: -dims[number].axis):
        dim, divides, bits = dims[number], False, 0
        fixed = _fixed_windows(dim, tuning)
        if pool.divisor is None and pool.reduction.divides:
            # Adaptive windows share a divisor only at some sizes, which must not cost a compile.
            steady = fixed is not None or dim.count == 1
            shared = dim.windows.constant_divisor() if dim.windows and steady else None
            divides = shared is None or divisor * shared >= 2**62
            divisor *= 1 if divides else shared or 1
        if pool.numbering:
            spare = 30 // len(pooled)
            bits = (fixed.kernel - 1).bit_length() if fixed else max(dim.cells.bit_length(), spare)
        kernel, stride = (fixed.kernel, fixed.stride) if fixed else (0, 0)
        unpadded = fixed is not None and fixed.before == 0 and fixed.after <= 0
        edge = dim.border and Edge.of(dim.border)
        forms[number] = Form(
            True, kernel, stride, dim.dilation, divides, unpadded, shift, bits, edge
        )
        shift += bits
    return tuple(forms), divisor


def _fixed_windows(dim: Dim, tuning: Tuning) -> Sliding | None:
    """The dimension's windows, if their kernel and stride are built into the code."""
    windows = dim.windows
    if not isinstance(windows, Sliding) or windows.span >= 2**24 or windows.stride >= 2**16:
        return None
    dwarfs = windows.span > max(4 * dim.size, tuning.most_taps)
    return windows if is_built_in(windows, tuning) and not dwarfs else None


def _onwards(dims: Sequence[Dim], distance: int) -> int:
    """Negative where the cells that far on in the order of reading lie earlier in memory."""
    reaching = (dim.strides[0] for dim in dims[::-1] if abs(dim.strides[0]) * dim.size > distance)
    return -distance if next(reaching, 0) < 0 else distance


def _overlap(dims: Sequence[Dim]) -> int:
    return math.prod(max(dim.cells * dim.count // dim.size, 1) for dim in dims)


def _bounds(dims: Sequence[Dim], forms: Sequence[Form]) -> WindowBounds:
    cells, taps, key_bits = 1, 1, 0
    for dim, form in zip(dims, forms, strict=True):
        if form.pooled:
            cells, taps, key_bits = cells * dim.cells, taps * form.kernel, key_bits + form.key_bits
    return WindowBounds(cells, taps or None, key_bits)


class _Factors(NamedTuple):
    table: Array | None
    """All the factors, the row's repeated for each channel."""
    starts: list[int]
    ones: tuple[int, int] = (0, 0)
    """The elements of the row whose factor is 1."""


def _factors(
    dims: Sequence[Dim], pixel: int, scales: dict[int, Array] | None, kind: Kind
) -> _Factors:
    if scales is None:
        return _Factors(None, [0] * len(dims))
    tables = [scales[dim.axis] if dim.windows else np.empty(0) for dim in dims]
    row, ones = tables[-1].repeat(pixel), (0, 0)
    outer = [number for number, dim in enumerate(dims[:-1]) if dim.windows]
    if outer and row.size:
        # The row's usual factor moves to another dimension, so that most vectors need none.
        usual = row[row.size // 2]
        tables[outer[0]], row = tables[outer[0]] * usual, row / usual
        others = np.array([-1, *np.flatnonzero(row != 1), row.size])
        after = others.searchsorted(row.size // 2)
        ones = int(others[after - 1]) + 1, int(others[after])
    starts = np.cumsum([0, *map(len, tables[:-1])]).tolist()
    tables[-1:] = row, np.zeros(SLACK)  # for vectors that run over the row's end
    table = np.concatenate(tables).astype("float32" if kind == F32 else "float64")
    return _Factors(table, starts, ones)
