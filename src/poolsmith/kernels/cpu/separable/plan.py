"""From a description and its arrays' layouts to a recipe and its sizes."""

import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from poolsmith.core.dtypes import Array, DType
from poolsmith.core.pool import Pool
from poolsmith.kernels.codegen.arithmetic import Arithmetic, WindowBounds, arithmetic_for
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.machine import Machine
from poolsmith.kernels.codegen.vector import F32, I128, Kind
from poolsmith.kernels.cpu.runtime.launch import Work
from poolsmith.kernels.cpu.separable import strategy
from poolsmith.kernels.cpu.separable.dimensions import Dim, dimensions, is_dense
from poolsmith.kernels.cpu.separable.recipe import (
    LOOKUP_COLUMNS,
    LOOKUP_SPARE,
    Form,
    KernelSizes,
    Recipe,
)
from poolsmith.kernels.cpu.separable.tiling import SLACK, STREAMS, WindowTiler
from poolsmith.kernels.cpu.separable.widths import fitted
from poolsmith.kernels.layout import Layout

MOST_SCRATCH = 2 << 20
_UNPOOLED = Form()
_HEAVY_OVERLAP = 6  # windows that read a cell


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
    weights: dict[int, Array] | None = None,
) -> KernelPlan:
    """`layouts` are the input's and the outputs'. `weights` multiply the input along an axis."""
    dims, pixel = dimensions(pool, layouts, weights is not None)
    forms, divisor = _forms(pool, dims)
    arithmetic = arithmetic_for(pool, _bounds(dims, forms), totals=totals)
    dense = is_dense(dims[-1], pixel.size, tuple([layout.dtype.itemsize for layout in layouts]))
    dtypes, weighted = tuple([layout.dtype for layout in layouts]), weights is not None
    elements, traits, size = _typed(arithmetic, dtypes, tuple(dense), pixel.size, weighted, machine)
    factors, starts, ones = _factors(dims, pixel.size, weights, arithmetic.total)
    extents = tuple(map(Dim.extent, dims, starts))

    stages = strategy.choose(dims, forms, traits)
    nbytes, caches = [layout.nbytes for layout in layouts], machine.caches
    large_planes = nbytes[0] > caches.last and len(dims) > 2 and dims[0].strides[0] >= strategy.PAGE
    interleaved = large_planes and [stage.method for stage in stages] == ["sweep"]
    tiling = WindowTiler(extents, forms, stages, pixel.size, size, caches, interleaved).tiling()
    # Heavily overlapping windows keep their scratch, since without it each costs its whole area.
    if tiling.capacity * size > MOST_SCRATCH and _overlap(dims) < _HEAVY_OVERLAP:
        stages = strategy.without_scratch(dims, forms, traits)
        tiling = WindowTiler(extents, forms, stages, pixel.size, size, caches).tiling()
    stages = fitted(stages, forms, extents[-1], tiling, traits, elements, machine)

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
        caches.prefetch_distance(nbytes[0]) // (STREAMS if interleaved else 1),
        int(interleaved),
    )
    keeps = len(stages) > 1 or stages[0].method in ("blocks", "scan", "slide")
    scratch = tiling.capacity * size if keeps else 0
    if stages[-1].method == "lookup":
        scratch += 4 * LOOKUP_COLUMNS * (tiling.tiles[-1] + LOOKUP_SPARE)
    work = Work(sizes, math.prod(tiling.counts), scratch, sum(nbytes))
    recipe = Recipe(forms, pixel.size, tuple(stages), arithmetic, elements, weighted)
    return KernelPlan(recipe, work, factors)


@lru_cache(256)
def _typed(
    arithmetic: Arithmetic,
    dtypes: tuple[DType, ...],
    dense: tuple[bool, ...],
    pixel: int,
    weighted: bool,
    machine: Machine,
) -> tuple[tuple[Element, ...], strategy.Traits, int]:
    """What does not change with the sizes: elements, traits and the bytes of a partial result."""
    if arithmetic.nans:
        dtypes = tuple(np.dtype(np.int16).newbyteorder(dtype.byteorder) for dtype in dtypes)
    elements = tuple(map(Element, dtypes, dense))
    lanes = max(machine.vector_bits // arithmetic.total.bits, 1)
    if I128 in (arithmetic.total, arithmetic.quotient):
        lanes = 1
    traits = strategy.Traits(
        pixel=pixel,
        lanes=lanes,
        registers=machine.registers,
        idempotent=arithmetic.reduction.idempotent,
        has_keys=arithmetic.key is not None,
        fields=len(arithmetic.kinds),
        costly_loads=not dense[0] or arithmetic.costly_lift,
        converts=bool(arithmetic.nans) or elements[0].size != arithmetic.total.size,
        weighted=weighted,
        dense_output=all(dense[1:]),
        result_size=elements[1].size,
        dear_shifts=machine.has_split_vectors and elements[0].size == arithmetic.total.size >= 4,
        widest_slide=5 if machine.has_split_vectors else 3,
    )
    return elements, traits, sum(kind.size for kind in arithmetic.kinds)


def _forms(pool: Pool, dims: Sequence[Dim]) -> tuple[tuple[Form, ...], int]:
    """Each dimension's form, and the part of the divisor that all windows share."""
    forms, divisor, shift = [_UNPOOLED] * len(dims), pool.divisor or 1, 0
    pooled = [number for number, dim in enumerate(dims) if dim.windows]
    # The last axis varies fastest in scan order, so it takes the lowest bits of the key.
    for number in sorted(pooled, key=lambda number: -dims[number].axis):
        dim, divides, bits = dims[number], False, 0
        fixed = strategy.fixed_windows(dim)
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
        forms[number] = Form(True, kernel, stride, dim.dilation, divides, unpadded, shift, bits)
        shift += bits
    return tuple(forms), divisor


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
    """All the weights, the row's repeated for each channel."""
    starts: list[int]
    ones: tuple[int, int] = (0, 0)
    """The elements of the row whose weight is 1."""


def _factors(
    dims: Sequence[Dim], pixel: int, weights: dict[int, Array] | None, kind: Kind
) -> _Factors:
    if weights is None:
        return _Factors(None, [0] * len(dims))
    tables = [weights[dim.axis] if dim.windows else np.empty(0) for dim in dims]
    row, ones = tables[-1].repeat(pixel), (0, 0)
    outer = [number for number, dim in enumerate(dims[:-1]) if dim.windows]
    if outer and row.size:
        # The row's usual weight moves to another dimension, so that most vectors need none.
        usual = row[row.size // 2]
        tables[outer[0]], row = tables[outer[0]] * usual, row / usual
        others = np.array([-1, *np.flatnonzero(row != 1), row.size])
        after = others.searchsorted(row.size // 2)
        ones = int(others[after - 1]) + 1, int(others[after])
    starts = np.cumsum([0, *map(len, tables[:-1])]).tolist()
    tables[-1:] = row, np.zeros(SLACK)  # for vectors that run over the row's end
    table = np.concatenate(tables).astype("float32" if kind == F32 else "float64")
    return _Factors(table, starts, ones)
