"""Each operation as a program of GPU kernels."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from poolsmith.core.dtypes import DType, element_type, working_float
from poolsmith.core.errors import PoolingError
from poolsmith.core.operations import (
    Fractional,
    Gradient,
    Mask,
    Operation,
    Totals,
    Unmask,
    Unpool,
    require_plain_windows,
)
from poolsmith.core.pool import Numbering, Pool
from poolsmith.core.quant import Rounding
from poolsmith.core.reductions import Max, Mean, Norm, Reduction
from poolsmith.core.windows import Proportional
from poolsmith.kernels.codegen import formulas
from poolsmith.kernels.codegen.arithmetic import Arithmetic
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.vector import Value, select
from poolsmith.kernels.gpu.dimensions import cell_by_cell, dimensions_of, element_strides
from poolsmith.kernels.gpu.endings import Results, Unfinished, WithFormula
from poolsmith.kernels.gpu.gather import Ending, Gather, SourceReader
from poolsmith.kernels.gpu.mapping import Mapping
from poolsmith.kernels.gpu.packed import packed
from poolsmith.kernels.gpu.passes import add_gather
from poolsmith.kernels.gpu.program import Draft, Launches, Operand
from poolsmith.kernels.gpu.readings import InputCells, Routes, Shares
from poolsmith.kernels.gpu.reducer import READER, Algebra, algebra_for
from poolsmith.kernels.gpu.scatter import Claim, Claimed, Clear
from poolsmith.kernels.gpu.tile import decoded, encoded
from poolsmith.kernels.layout import Layout

_NOT_OFFERED: dict[type, str] = {
    Fractional: "fractional pooling",
    Totals: "pooling in totals",
    Unpool: "unpooling that adds",
}


def plan(operation: Operation, layouts: Sequence[Layout], aligned: bool = True) -> Launches:
    """`layouts` are the inputs' and then the outputs'. `aligned` is as `Draft` takes it."""
    require_plain_windows(operation, READER)
    for layout in layouts:
        if layout.dtype != element_type(layout.dtype):
            raise PoolingError(f"dtype {layout.dtype} is byte-swapped: {READER} need it native")
        if any(stride % layout.dtype.itemsize for stride in layout.strides):
            raise PoolingError(f"strides {layout.strides} split elements: {READER} need them whole")
    draft = Draft(layouts, aligned)
    match operation:
        case Pool():
            _pool(draft, operation, draft.operands[0], draft.operands[1:])
        case Gradient():
            _gradient(draft, operation.pool, *draft.operands)
        case Unpool() if not operation.add:
            _unpool(draft, operation, *draft.operands)
        case Mask():
            _mask(draft, operation.pool, *draft.operands)
        case Unmask():
            _unmask(draft, operation, *draft.operands)
        case _:
            raise PoolingError(f"{_NOT_OFFERED[type(operation)]} is not offered by {READER}")
    return draft.program()


def _padding(pool: Pool) -> float | None:
    """A cell that changes no result."""
    reduction = pool.reduction
    if reduction.missing or not (reduction.selects or reduction.linear):
        return None
    return reduction.identity(pool.dtype) if reduction.selects else pool.rounding.input_zero


def _pool(
    draft: Draft, pool: Pool, x: Operand, targets: Sequence[Operand], ending: Ending | None = None
) -> None:
    dimensions = dimensions_of(pool, [x.layout], [target.layout for target in targets])
    algebra = algebra_for(pool, last_key=sum(d.key_step * d.windows.longest for d in dimensions))
    mapping = Mapping(dimensions, (x.buffer,), tuple(target.buffer for target in targets))
    padding = _padding(pool)
    gather = Gather(mapping, algebra, InputCells(padding), ending or Results(pool, padding))
    add_gather(draft, gather if ending or not mapping.threads else packed(pool, gather))


def _backwards(
    draft: Draft,
    pool: Pool,
    sources: Sequence[Operand],
    targets: Sequence[Operand],
    reading: SourceReader,
    ending: Ending,
) -> None:
    """Sums over the transposed windows, from arrays of the output's shape."""
    if not targets[0].layout.nbytes:
        return
    forwards = dimensions_of(pool, [t.layout for t in targets], [s.layout for s in sources])
    mapping = Mapping(
        tuple(dimension.backwards() for dimension in forwards),
        tuple(source.buffer for source in sources),
        tuple(target.buffer for target in targets),
    )
    pairwise = isinstance(reading, Routes) or any(d.skipping for d in mapping.dimensions)
    add_gather(draft, Gather(mapping, _sums(pool.dtype), reading, ending), pairwise)


def _sums(dtype: DType) -> Algebra:
    return Algebra(Arithmetic(Mean(), Element(working_float(dtype)).kind), Rounding())


def _gradient(draft: Draft, pool: Pool, x: Operand, grad: Operand, *others: Operand) -> None:
    pool.reduction.require(f"gradients in {READER}", Max, Mean, Norm)
    *indices, result = others
    ending: Ending = Unfinished()
    if pool.reduction.selects:
        if not indices:
            pool, found = _find_indices(draft, pool, x)
            indices = [found]
        # A selected cell is its window's value, so the cell itself says whether that was clamped.
        if pool.limits is not None:
            ending = WithFormula(ending, _unless_cell_clamped, (pool.reduction, pool.limits))
        targets = [result] if pool.limits is None else [result, x]
        _backwards(draft, pool, [*indices, grad], targets, Routes(pool), ending)
        return
    if pool.limits is not None or not pool.reduction.linear:
        shares = draft.scratch(pool.output_shape, working_float(pool.dtype), x.layout.order())
        free = replace(pool, limits=None)
        sharing = WithFormula(
            Results(free, None), _share, (pool.reduction, pool.limits, pool.dtype)
        )
        _pool(draft, free, x, [shares, grad], sharing)
        grad = shares
    targets = [result]
    if isinstance(pool.reduction, Norm):
        ending, targets = WithFormula(ending, formulas.times_slope, pool.reduction), [result, x]
    _backwards(draft, pool, [grad], targets, Shares(pool.divisor), ending)


def _find_indices(draft: Draft, pool: Pool, x: Operand) -> tuple[Pool, Operand]:
    """Into scratch, as the numbers of taps: for most windows, one byte each."""
    last_tap = math.prod(windows.longest for windows in pool.windows) - 1
    pool = replace(pool, numbering=Numbering("window", np.min_scalar_type(last_tap)))
    indices = draft.scratch(*pool.outputs[1], x.layout.order())
    _pool(draft, pool, x, [indices], Results(pool, _padding(pool), with_values=False))
    return pool, indices


def _unless_cell_clamped(
    constants: tuple[Reduction, tuple[float, float]], grad: Value, x: Value
) -> Value:
    reduction, limits = constants
    if reduction.skips_nan:
        x = select(x.is_nan(), reduction.identity(np.dtype(float)), x)
    return formulas.unless_clamped(limits, grad, x)


def _share(
    constants: tuple[Reduction, tuple[float, float] | None, DType], y: Value, grad: Value
) -> Value:
    reduction, limits, dtype = constants
    if limits is not None:
        grad = formulas.unless_clamped(limits, grad, decoded(dtype, encoded(dtype, y)))
    return formulas.norm_share(reduction, grad, y) if isinstance(reduction, Norm) else grad


def _unpool(draft: Draft, unpool: Unpool, values: Operand, indices: Operand, out: Operand) -> None:
    if not out.layout.nbytes:
        return
    rank = len(unpool.shape)

    def strides(operand: Operand) -> tuple[int, ...]:
        return tuple(element_strides([operand.layout], axis)[0] for axis in range(rank))

    refusal = draft.scratch((), np.dtype("uint64"), ())
    claim = np.dtype("uint32" if math.prod(unpool.shape) < 2**31 else "uint64")
    claims = draft.scratch(out.layout.shape, claim, out.layout.order())
    draft.add(Clear(refusal.buffer, draft.scratch_bytes))
    order = tuple(indices.layout.order())
    draft.add(
        Claim(
            unpool,
            indices.buffer,
            strides(indices),
            order,
            claims.buffer,
            strides(claims),
            refusal.buffer,
        )
    )
    draft.checked_after = len(draft.kernels)
    # Values are moved as bits, so that a NaN keeps its payload.
    bits = out.buffer._replace(dtype=np.dtype(f"u{unpool.dtype.itemsize}"))
    mapping = Mapping(cell_by_cell(claims.layout, out.layout), (claims.buffer,), (bits,))
    reading = Claimed(unpool, values.buffer, strides(values))
    add_gather(draft, Gather(mapping, _sums(unpool.dtype), reading, Unfinished()))


def _mask(draft: Draft, pool: Pool, x: Operand, out: Operand) -> None:
    pool, indices = _find_indices(draft, pool, x)
    extent = tuple(replace(w, size=w.count * w.longest) for w in pool.windows)
    pool = replace(pool, shape=out.layout.shape, windows=extent)
    _backwards(draft, pool, [indices], [out], Routes(pool), Unfinished())


def _unmask(draft: Draft, unmask: Unmask, values: Operand, mask: Operand, out: Operand) -> None:
    lengths = zip(unmask.axes, unmask.kernel, unmask.size, strict=True)
    # Output o reads the one cell o // k.
    windows = tuple(Proportional(unmask.shape[a], n, (0, 0), 1, 0, k, k) for a, k, n in lengths)
    repeat = Pool(unmask.shape, unmask.dtype, unmask.axes, windows, Max())
    cropped = Operand(mask.buffer, mask.layout.sliced([slice(n) for n in out.layout.shape]))
    ending = WithFormula(Unfinished(), formulas.masked, unmask.dtype)
    _pool(draft, repeat, values, [out, cropped], ending)
