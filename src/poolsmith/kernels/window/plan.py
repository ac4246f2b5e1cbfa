"""From a description and its arrays' layouts to a recipe and its sizes."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from poolsmith.core.dtypes import Array, finite_range, is_float, working_float
from poolsmith.core.pool import Max, Norm, Pool
from poolsmith.kernels.arrays import Layout
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.machine import Machine
from poolsmith.kernels.codegen.numerics import SHORT_TOTALS, is_small_integer
from poolsmith.kernels.codegen.vector import F32, F64, I16, I32, I64, I128, Kind
from poolsmith.kernels.launch import Work
from poolsmith.kernels.window import strategy
from poolsmith.kernels.window.dimensions import Dim, dimensions, is_dense
from poolsmith.kernels.window.recipe import (
    LOOKUP_COLUMNS,
    LOOKUP_SPARE,
    Arithmetic,
    Form,
    Recipe,
    Sizes,
)
from poolsmith.kernels.window.tiling import SLACK, Tiler
from poolsmith.kernels.window.widths import fitted

MOST_SCRATCH = 2 << 20
_NAN_CODES = {"float16": 2**10 - 1, "bfloat16": 2**7 - 1}
_PREFETCH_BYTES = 4096


class Plan(NamedTuple):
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
) -> Plan:
    """`layouts` are the input's and the outputs'. `weights` multiply the input along an axis."""
    dims, pixel = dimensions(pool, layouts, weights is not None)
    forms, divisor = _forms(pool, dims)
    arithmetic = _arithmetic(pool, dims, forms, totals)
    dense = is_dense(dims[-1], pixel.size, tuple(layout.dtype.itemsize for layout in layouts))
    dtypes = [layout.dtype for layout in layouts]
    if arithmetic.nans:
        dtypes = [np.dtype(np.int16).newbyteorder(dtype.byteorder) for dtype in dtypes]
    elements = tuple(map(Element, dtypes, dense))
    factors, starts = _factors(dims, pixel.size, weights, arithmetic.total)
    extents = tuple(map(Dim.extent, dims, starts))

    norm = pool.reduction
    costly = not dense[0] or (isinstance(norm, Norm) and not is_small_integer(norm.p))
    lanes = max(machine.vector_bits // arithmetic.total.bits, 1)
    if I128 in (arithmetic.total, arithmetic.quotient):
        lanes = 1
    traits = strategy.Traits(
        pixel=pixel.size,
        lanes=lanes,
        registers=machine.registers,
        is_max=isinstance(pool.reduction, Max),
        has_keys=arithmetic.key is not None,
        costly_loads=costly,
        dense_output=all(dense[1:]),
    )
    size = arithmetic.total.size + (arithmetic.key.size if arithmetic.key else 0)
    stages = strategy.choose(dims, forms, traits)
    tiling = Tiler(extents, forms, stages, pixel.size, size).tiling()
    # Heavily overlapping windows keep their scratch, since without it each costs its whole area.
    overlap = math.prod(max(dim.cells * dim.count // dim.size, 1) for dim in dims)
    if tiling.capacity * size > MOST_SCRATCH and overlap < 64:
        stages = strategy.without_scratch(dims, forms, traits)
        tiling = Tiler(extents, forms, stages, pixel.size, size).tiling()
    stages = fitted(stages, extents[-1], tiling, traits, elements, machine)

    rounding = pool.rounding
    sizes = Sizes(
        extents,
        tiling,
        divisor,
        pool.index_weights()[1] if pool.numbering else 0,
        pixel.weight,
        rounding.input_zero,
        rounding.output_zero,
        struct.unpack("q", struct.pack("d", rounding.ratio))[0],
        dims[-1].cells,
        _PREFETCH_BYTES if layouts[0].nbytes > machine.unaided_bytes else 0,
    )
    table = 4 * LOOKUP_COLUMNS * (tiling.tiles[-1] + LOOKUP_SPARE) * (stages[-1].method == "lookup")
    scratch = (tiling.capacity * size + table) * (len(stages) > 1 or stages[0].method == "blocks")
    work = Work(sizes, math.prod(tiling.counts), scratch, sum(a.nbytes for a in layouts))
    recipe = Recipe(forms, pixel.size, tuple(stages), arithmetic, elements, weights is not None)
    return Plan(recipe, work, factors)


def _forms(pool: Pool, dims: Sequence[Dim]) -> tuple[tuple[Form, ...], int]:
    """Each dimension's form, and the part of the divisor that all windows share."""
    forms, divisor, shift = [Form()] * len(dims), pool.divisor or 1, 0
    pooled = [number for number, dim in enumerate(dims) if dim.windows]
    # The last axis varies fastest in scan order, so it takes the lowest bits of the key.
    for number in sorted(pooled, key=lambda number: -dims[number].axis):
        dim, divides, bits = dims[number], False, 0
        fixed = strategy.fixed_windows(dim)
        if pool.divisor is None and not isinstance(pool.reduction, Max):
            # Adaptive windows share a divisor only at some sizes, which must not cost a compile.
            steady = fixed is not None or dim.count == 1
            shared = dim.windows.constant_divisor() if dim.windows and steady else None
            divides = shared is None or divisor * shared >= 2**62
            divisor *= 1 if divides else shared or 1
        if pool.numbering:
            spare = 30 // len(pooled)
            bits = (fixed.kernel - 1).bit_length() if fixed else max(dim.cells.bit_length(), spare)
        kernel, stride = (fixed.kernel, fixed.stride) if fixed else (0, 0)
        forms[number] = Form(True, kernel, stride, dim.dilation, divides, shift, bits)
        shift += bits
    return tuple(forms), divisor


def _arithmetic(pool: Pool, dims: Sequence[Dim], forms: Sequence[Form], totals: bool) -> Arithmetic:
    reduction, rounding, kind = pool.reduction, pool.rounding, Element(pool.dtype).kind
    rescales = (rounding.input_zero, rounding.ratio, rounding.output_zero) != (0, 1, 0)
    plain_max = reduction == Max("propagate") and pool.numbering is None and pool.limits is None
    if plain_max and pool.dtype.itemsize == 2 and is_float(pool.dtype):
        return Arithmetic(reduction, I16, nans=_NAN_CODES[pool.dtype.name])
    key = index = None
    quotient: Kind | None
    if isinstance(reduction, Max):
        rescales = not rounding.keeps_codes
        total, quotient = kind, F64 if rescales else None
        if pool.numbering:
            total = kind if kind.bits >= 32 else I32
            key = I32 if sum(form.key_bits for form in forms) <= 30 else I64
            places = math.prod(pool.numbering.whole or pool.shape)
            index = I32 if places < 2**31 and pool.numbering.scope != "window" else I64
    elif is_float(pool.dtype) or isinstance(reduction, Norm):
        total = quotient = Element(working_float(pool.dtype)).kind
    else:
        low, high = finite_range(pool.dtype)
        cells = math.prod(dim.cells for dim in dims)
        reach = cells * max(high - rounding.input_zero, rounding.input_zero - low)
        # Narrow totals only for fixed windows, or the type would change with the input's size.
        fixed = all(form.kernel for form in forms if form.pooled)
        total = next(k for k in (I16, I32, I64, I128)[not fixed :] if reach < 2 ** (k.bits - 1))
        # A float's quotient is exact while the total leaves it two spare bits.
        exact = F32 if reach < 2**22 and fixed else F64 if reach < 2**51 else I128
        quotient = exact if rounding.ratio == 1 else F64
        kernels = math.prod(form.kernel for form in forms if form.pooled)
        if rounding.ratio == 1 and fixed and pool.divisor is None and kind.bits == 8:
            quotient = I16 if max(reach, kernels * 128) < SHORT_TOTALS else quotient
    clamps = pool.limits is not None or (quotient is not None and not is_float(pool.dtype))
    if quotient == I16 and not rescales and pool.limits is None:
        clamps = not all(w.counted[0] <= 0 and w.counted[1] >= w.size for w in pool.windows)
    return Arithmetic(
        reduction,
        total,
        None if totals else quotient,
        key,
        index,
        counts_taps=pool.numbering is not None and pool.numbering.scope == "window",
        rescales=rescales,
        ties=rounding.ties,
        bounds=pool.bounds if clamps and not totals else None,
    )


def _factors(
    dims: Sequence[Dim], pixel: int, weights: dict[int, Array] | None, kind: Kind
) -> tuple[Array | None, list[int]]:
    """All the weights in one array, the row's repeated for each channel, and where each starts."""
    if weights is None:
        return None, [0] * len(dims)
    tables = [weights[dim.axis] if dim.windows else np.empty(0) for dim in dims]
    tables[-1] = tables[-1].repeat(pixel)
    starts = np.cumsum([0, *map(len, tables[:-1])]).tolist()
    tables.append(np.zeros(SLACK))  # for vectors that run over the row's end
    return np.concatenate(tables).astype("float32" if kind == F32 else "float64"), starts
