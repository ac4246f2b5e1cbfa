"""The shared arithmetic of the reductions, in the types and instructions that suit a GPU."""

import math
from dataclasses import dataclass

import numpy as np

from poolsmith.core.pool import Pool
from poolsmith.core.quant import Rounding
from poolsmith.core.reductions import LARGER
from poolsmith.kernels.codegen.arithmetic import Arithmetic, WindowBounds, arithmetic_for
from poolsmith.kernels.codegen.code import Code, State
from poolsmith.kernels.codegen.reducer import Reducer
from poolsmith.kernels.codegen.vector import F32, F64, I16, I32, I128, Kind, Value, call, select
from poolsmith.kernels.gpu.machines import AMD, NVIDIA

READER = "the GPU kernels"

EXTREMES: dict[np.ufunc, str] = {np.maximum: "maximum", np.minimum: "minimum"}
"""LLVM's names for the merges that select between two floats, and keep a NaN."""
_POWER_COST = 16
_ROUGH_RECIPROCALS = {NVIDIA: "llvm.nvvm.rcp.approx.ftz.f", AMD: "llvm.amdgcn.rcp.f32"}


@dataclass(frozen=True)
class Algebra:
    """The plain data from which a kernel makes its reducer."""

    arithmetic: Arithmetic
    rounding: Rounding

    @property
    def kinds(self) -> tuple[Kind, ...]:
        """The fields of a partial result."""
        return self.arithmetic.kinds

    @property
    def merge_cost(self) -> int:
        """As `Mapping` has it."""
        words = sum(max(kind.bits // 32, 1) for kind in self.kinds) + bool(self.arithmetic.key)
        return words * (_POWER_COST if self.arithmetic.costly_lift else 1)

    def reducer(self, code: Code) -> Reducer:
        ratio_bits = int(np.float64(self.rounding.ratio).view(np.int64))
        zeros = self.rounding.input_zero, self.rounding.output_zero
        return _GpuReducer(code, self.arithmetic, zeros, ratio_bits)


def algebra_for(pool: Pool, last_key: int = 0) -> Algebra:
    """A thread's registers have 32 bits, so narrower types would only add conversions."""
    missing = pool.reduction.missing
    if len(pool.reduction.plain.merges) != 1 or (missing and missing.fewest > 1):
        raise pool.reduction.refused_by(READER)
    taps = math.prod(windows.longest for windows in pool.windows)
    chosen = arithmetic_for(pool, WindowBounds(taps, taps, last_key.bit_length()))
    if I128 in (*chosen.kinds, chosen.quotient):
        raise pool.reduction.refused_by(f"{READER} on {pool.dtype}, whose totals need 128 bits")
    if chosen.nans:
        chosen = chosen._replace(total=F32, nans=0)
    chosen = chosen._replace(is_small=False)  # a GPU converts any integer
    if chosen.quotient == I32:
        chosen = chosen._replace(quotient=F64, bounds=pool.bounds)
    if chosen.quotient == I16:  # without bounds no result can overflow, and LLVM drops this clamp
        chosen = chosen._replace(quotient=F32, bounds=chosen.bounds or (-(2**31), 2**31 - 1))
    if chosen.total.bits < 32 and not chosen.ranks:
        chosen = chosen._replace(total=I32)
    return Algebra(chosen, pool.rounding)


class _GpuReducer(Reducer):
    def merge(self, a: State, b: State, in_order: bool = False) -> State:
        arithmetic = self.arithmetic
        if self.reduction.idempotent and arithmetic.total.family == "f" and arithmetic.key is None:
            return (a[0].intrinsic(EXTREMES[self.reduction.merges[0].ufunc], b[0]),)
        if arithmetic.selects_nan and in_order and not self.reduction.missing:
            beats = b[0] > a[0] if self.reduction.merges == (LARGER,) else b[0] < a[0]
            wins = beats | b[0].is_nan()  # `b` is the later, and the last NaN wins
            return select(wins, b[0], a[0]), select(wins, b[1], a[1])
        return super().merge(a, b, in_order)

    def _real(self, total: Value, divisor: "Value | None", *others: Value) -> Value:
        if divisor is not None and self.reduction.linear and self.arithmetic.quotient == F32:
            return divided(self.code, total.cast(F32), divisor, finite=total.kind != F32)
        return super()._real(total, divisor, *others)


def divided(code: Code, total: Value, count: Value, finite: bool) -> Value:
    """The rounded quotient by a whole number; beyond 2**19, perhaps its neighbour.

    A GPU's own float32 division is a dozen instructions and a branch. Here cells that share a count
    share its rough reciprocal, and one step on the exact remainder mends the error (Markstein).
    """
    known = getattr(count.node, "constant", None)
    if total.kind != F32 or (known and abs(math.frexp(known)[0]) == 0.5):
        return total / count  # LLVM multiplies by a power of two's reciprocal
    if known:
        reciprocal = count.like(1 / known)
    else:
        name = _ROUGH_RECIPROCALS[code.machine.triple]
        reciprocal = Value(
            code.builder, call(code.builder, name, count.node.type, [count.node]), F32
        )
    rough = total * reciprocal
    mended = (-rough).intrinsic("fma", count, total).intrinsic("fma", reciprocal, rough)
    result: Value = mended if finite else select(mended.is_nan(), rough, mended)
    return result
