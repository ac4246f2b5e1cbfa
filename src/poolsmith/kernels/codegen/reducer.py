"""A reduction's algebra as generated code: lift a cell, merge partial results, finish a window."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import cycle
from typing import Any

import numpy as np

from poolsmith.core.reductions import LARGER, SUM, Maths, Mean, Merge
from poolsmith.kernels.codegen import halves, missing, numerics
from poolsmith.kernels.codegen.arithmetic import Arithmetic
from poolsmith.kernels.codegen.code import Code, State
from poolsmith.kernels.codegen.vector import (
    F16,
    F32,
    F64,
    I16,
    I32,
    I64,
    I128,
    Int,
    Kind,
    Operand,
    Predicate,
    Value,
    clamp,
    join,
    known,
    larger,
    select,
    smaller,
)

_FLOAT16_INFINITY, _FLOAT16_NANS = 0x7C00, 0x3FF
SUM_BLOCK = 64  # terms added in a row before a float sum moves on to a wider total


class Reducer:
    """A partial result is a tuple: the reduction's fields, then the winner's key if there are
    indices, or the tally if cells are left out.

    Without keys, a longer tuple is several partial results that are merged side by side.
    """

    def __init__(
        self,
        code: Code,
        arithmetic: Arithmetic,
        zeros: tuple[Int, Int] = (0, 0),
        ratio_bits: Int = 0,
    ) -> None:
        self.code, self.arithmetic = code, arithmetic
        self._input_zero, self._output_zero = zeros if arithmetic.rescales else (0, 0)
        self._ratio_bits = ratio_bits
        self.reduction = arithmetic.reduction
        self.kinds = arithmetic.kinds
        self._largest = self.reduction.merges[0] == LARGER
        self._better = larger if self._largest else smaller
        self._is_float = arithmetic.total.family == "f"
        self._nan_safe = arithmetic.selects_nan and arithmetic.nan_safe
        self._maths = Maths(numerics.power, select, numerics.add_product, self._merged)
        # NumPy has no 128-bit integer, which only a sum needs.
        dtype = np.dtype(f"{arithmetic.total.family}{min(arithmetic.total.size, 8)}")
        self._blanks = [merge.identity(dtype) for merge in self.reduction.plain.merges]
        # Otherwise half floats are compared as integers in the same order.
        self._keeps_halves = abs(arithmetic.nans) == _FLOAT16_NANS and code.machine.has_half_maximum
        if self._keeps_halves:
            self._blanks = [_FLOAT16_INFINITY | self._largest << 15]

    def identity(self, lanes: int) -> State:
        # Padding has a later key than any cell, so it loses even to -inf.
        last = 2 ** (self.arithmetic.key.bits - 2) if self.arithmetic.key else 0
        return self.as_values([*self._blanks, last], lanes)

    def as_values(self, fields: Sequence[Operand], lanes: int) -> State:
        pairs = zip(fields, self.kinds, strict=False)
        return tuple(self.code.value(field, kind, lanes) for field, kind in pairs)

    def lift(self, cell: Value) -> State:
        fields = self.as_values(self.lifted_fields(cell), cell.lanes)
        if self.reduction.missing:
            return missing.lift(self.arithmetic, cell, fields, self._blanks)
        key = self.arithmetic.key
        return (*fields, self.code.value(0, key, cell.lanes)) if key else fields

    def lifted_fields(self, cell: Value) -> tuple[Any, ...]:
        """The reduction's own fields for a cell that is present. Some may be plain numbers."""
        reduction = self.reduction.plain
        if self.arithmetic.ranks:
            return (cell.bits_as(self.arithmetic.total),)
        value = cell.cast(self.arithmetic.total)
        if self.arithmetic.nans and not self._keeps_halves:
            return (numerics.mirrored(value) - self.arithmetic.nans,)
        if reduction.selects:
            skips = self._is_float and reduction.skips_nan and not self.reduction.missing
            return (larger(value.like(self._blanks[0]), value) if skips else value,)
        if self.arithmetic.rescales:
            value -= self.code.value(self._input_zero, value.kind)
        return reduction.lift(value, self._maths)

    def at_tap(self, partial: State, tap: Int, key_shift: int) -> State:
        """The same partial result, seen from a window in which it starts at `tap`."""
        key = self.arithmetic.key
        if key is None:
            return partial
        return partial[0], partial[1] + (tap.cast(key) if isinstance(tap, Value) else tap) * (
            1 << key_shift
        )

    def merge(self, a: State, b: State, in_order: bool = False) -> State:
        """`in_order` promises that `a` holds a cell, and wins a tie."""
        if self.arithmetic.key is None:
            size = len(self.kinds)
            pairs = ((a[n : n + size], b[n : n + size]) for n in range(0, len(a), size))
            return sum((self.reduction.merge(*pair, self._maths) for pair in pairs), ())
        wins, tied = b[0] > a[0] if self._largest else b[0] < a[0], a[0]
        if not in_order or self.reduction.missing:
            earlier = b[0].equals(a[0]) & (b[1] < a[1])
            wins |= earlier
            if self._is_float:  # -0.0 ties with 0.0, and the value must be the index's own
                tied = select(earlier, b[0], a[0])
        if not self._nan_safe:
            return self._better(tied, b[0]), select(wins, b[1], a[1])
        wins |= b[0].is_nan() & (~a[0].is_nan() | (b[1] > a[1]))
        return select(wins, b[0], a[0]), select(wins, b[1], a[1])

    def _merged(self, how: Merge, a: Value, b: Value) -> Value:
        if how == SUM:
            return a + b
        if self._keeps_halves:
            half = a.bits_as(F16).intrinsic(
                "maximum" if how == LARGER else "minimum", b.bits_as(F16)
            )
            return half.bits_as(I16)
        # A maximum beside other fields always takes care: only a lone one is watched for NaN.
        careful = self._nan_safe if self.reduction.idempotent else a.kind.family == "f"
        if careful and self.code.machine.is_arm:
            return a.intrinsic("maximum" if how == LARGER else "minimum", b)
        best: Value = (larger if how == LARGER else smaller)(a, b)
        return select(b.is_nan(), b, best) if careful else best

    def merge_all(self, partials: Sequence[State], in_order: bool = False) -> State:
        return reduce(lambda a, b: self.merge(a, b, in_order), partials)

    def where(self, condition: Value, partial: State) -> State:
        """The partial result in some lanes, and the identity in the others."""
        blank = cycle(self.identity(partial[0].lanes))
        return tuple(select(condition, a, b) for a, b in zip(partial, blank, strict=False))

    def only_if(self, condition: Predicate, partial: State) -> State:
        """The partial result or the identity; for a sum, without a branch."""
        if not self.reduction.sums or not isinstance(condition, Value):
            lanes = partial[0].lanes
            return self.code.branch(condition, lambda: partial, lambda: self.identity(lanes))
        words = (field.bits_as(Kind("i", field.kind.bits)) for field in partial)
        masked = (word & -condition.cast(word.kind) for word in words)
        return tuple(map(Value.bits_as, masked, self.kinds))

    def over(
        self,
        begin: Int,
        end: Int,
        lanes: int,
        term: Callable[[Int], State],
        short: bool = False,
        unroll: int = 1,
        states: int = 1,
    ) -> State:
        """Merge `term(t)` for t from begin to end. A long float sum is added up in blocks.

        A term may be several `states`, one after the other.
        """
        code = self.code

        def run(start: Int, stop: Int, partial: State) -> State:
            return code.fold(
                start, stop, partial, lambda t, so_far: self.merge(so_far, term(t)), unroll=unroll
            )

        def totals_as(kind: Kind, state: State) -> State:
            return tuple(v if n % len(self.kinds) else v.cast(kind) for n, v in enumerate(state))

        partial = self.identity(lanes) * states
        if short or not (self.reduction.sums and self._is_float):
            return run(begin, end, partial)
        rest = begin + larger(end - begin - 1, 0) // SUM_BLOCK * SUM_BLOCK

        def add_block(start: Int, wide: State) -> State:
            return self.merge(wide, totals_as(F64, run(start, start + SUM_BLOCK, partial)))

        def blocks() -> State:
            zeros = (code.value(0, F64, lanes), *partial[1 : len(self.kinds)]) * states
            wide = code.fold(begin, rest, zeros, add_block, SUM_BLOCK)
            return totals_as(self.arithmetic.total, wide)

        return run(rest, end, code.branch(rest > begin, blocks, lambda: partial, likely=False))

    def divisor(self, counts: Sequence[Int]) -> State:
        """The product of the counts, in the form that `finish` takes; nothing if it is 1."""
        kind = self.arithmetic.quotient
        assert kind is not None
        factors = [self.code.value(count, kind) for count in counts if not known(count, 1)]
        if not factors:
            return ()
        product = reduce(Value.__mul__, factors)
        prepare = {I16: numerics.short_divisor, I32: numerics.long_divisor}.get(kind)
        return prepare(product) if prepare else (product,)

    def finish(self, partial: State, divisors: State, result: Kind) -> Value:
        """The value to store."""
        arithmetic = self.arithmetic
        if arithmetic.unfinished:
            return partial[0]
        if not self.reduction.missing:
            return self._finished(partial, divisors, result)
        if arithmetic.ranks:
            value = missing.unranked(arithmetic, partial[0], self._blanks[0], result)
            return missing.or_blank(arithmetic, partial, value) if arithmetic.tally else value
        divisors = missing.divisors_left(arithmetic, partial, divisors)
        value = self._finished(partial, divisors, result)
        return missing.or_blank(arithmetic, partial, value.cast(result))

    def _finished(self, partial: State, divisors: State, result: Kind) -> Value:
        total, *others = partial[: len(self._blanks)]
        quotient, bounds = self.arithmetic.quotient, self.arithmetic.bounds
        divisor = divisors[0] if divisors else None
        if self.arithmetic.nans and not self._keeps_halves:
            return numerics.mirrored(total + self.arithmetic.nans)
        if isinstance(self.reduction, halves.Halves):
            if divisor is None:
                return halves.saturated(total, others[0], self.reduction.signed)
            return self._mean_of_halves(total, others[0], divisor)
        if quotient in (I16, I32):
            value, ties = total, self.arithmetic.ties
            if divisors and quotient == I16:
                value = numerics.divide_short(total, divisors, ties)
            elif divisors:
                value = numerics.divide_long(total, divisors, ties)
            value += (
                self.code.value(self._output_zero, total.kind) if self.arithmetic.rescales else 0
            )
        elif quotient == I128:
            value = self._wide_mean(total, divisor)
        elif quotient is None:
            value = total
        else:
            value = self._real(total.cast(I32) if total.kind.bits < 32 else total, divisor, *others)
            if result.family != "f":
                return self._rounded(value, result)
        return value if bounds is None else clamp(value, *bounds)

    def _real(self, total: Value, divisor: "Value | None", *others: Value) -> Value:
        assert self.arithmetic.quotient is not None
        reduction, kind = self.reduction.plain, self.arithmetic.quotient
        value = (
            numerics.small_as_float(total)
            if self.arithmetic.is_small and (total.kind, kind) == (I64, F64)
            else total.cast(kind)
        )
        ratio: Value | float = 1
        if self.arithmetic.rescales and value.kind == F64:
            ratio = self.code.value(self._ratio_bits).bits_as(F64)
        if reduction.selects:  # a cell that was not lifted still has its zero point
            value -= self.code.value(self._input_zero, F64)
        if self.arithmetic.inverse and divisor is not None:
            return numerics.by_inverse(self.arithmetic.inverse, value, divisor)
        by = 1 if divisor is None else divisor
        if self._rounds_a_mean and divisor is not None and (odd := divisor.odd_number):
            return value * (1 / odd)  # nothing is so near a tie that the inverse's error counts
        real: Value = reduction.finish([value, *others], by, ratio, self._maths)
        return real

    @property
    def _rounds_a_mean(self) -> bool:
        """Of integers, whose total leaves its float two spare bits."""
        arithmetic = self.arithmetic
        plain = isinstance(self.reduction, Mean) and not (arithmetic.rescales or self._is_float)
        small = arithmetic.is_small or arithmetic.total == I16
        return plain and small and arithmetic.ties != "truncate"

    def _rounded(self, value: Value, result: Kind) -> Value:
        if self.arithmetic.bounds is None:
            return numerics.round_to_integer(
                value, self.arithmetic.ties, I32 if result.bits < 32 else I64
            )
        (low, high), ties = self.arithmetic.bounds, self.arithmetic.ties
        if self._is_float:
            value = select(value.is_nan(), 0, value)
        if result.bits == 64:
            return numerics.saturated(value, ties, result, low, high)
        word = I32 if result.bits < 32 else I64
        if value.kind != F32:
            reach = 2.0 ** max(result.bits + 1, 30)  # room for any output zero
            value = clamp(value, -reach, reach)
        rounded = numerics.round_to_integer(value, ties, word)
        if self.arithmetic.rescales:
            rounded += self.code.value(self._output_zero, word)
        if then := self.arithmetic.then:
            scaled = clamp((rounded - then.input_zero).cast(F64) * then.ratio, -(2.0**30), 2.0**30)
            rounded = numerics.round_to_integer(scaled, then.ties, word) + then.output_zero
        clamped: Value = clamp(rounded, low, high)
        return clamped

    def _mean_of_halves(self, wrapped: Value, upper: Value, divisor: Value) -> Value:
        ties, odd, large = self.arithmetic.ties, divisor.odd_number, halves.is_large(upper)

        def quotient(total: Value) -> Value:
            real = total * (1 / odd) if odd and ties != "truncate" else total / divisor
            return numerics.round_to_integer(real, ties, I64)

        def in_two_digits() -> State:
            first, rest = halves.long_division(wrapped, upper, divisor)
            return (first + quotient(rest),)

        def small() -> State:
            return (quotient(numerics.small_as_float(wrapped)),)

        return self.code.branch(large.any() if large.lanes > 1 else large, in_two_digits, small)[0]

    def _wide_mean(self, total: Value, divisor: "Value | None") -> Value:
        total = total.cast(I128)
        if divisor is not None:
            # An empty window has a divisor of 0, which must not trap; its result is replaced.
            divisor = select(divisor.equals(0), 1, divisor).spread(total.lanes)
            lanes = ((total.pick([i]), divisor.pick([i])) for i in range(total.lanes))
            total = join([self._wide_quotient(*lane) for lane in lanes])
        return total + self.code.value(self._output_zero, I128)

    def _wide_quotient(self, total: Value, divisor: Value) -> Value:
        if not self.arithmetic.reciprocal:
            return numerics.divide_wide(self.code, total, divisor, self.arithmetic.ties)
        # `quant.by_reciprocal`. A float's exponent is the bit length.
        count = divisor.cast(I64)
        length = larger(((count - 1).cast(F64).bits_as(I64) >> 52) - 1022, 0)
        multiplier, shift = (count.like(2**30 + 1) << length) // count, (length + 30).cast(I128)
        scaled: Value = (total * multiplier.cast(I128) + (total.like(1) << shift - 1)) >> shift
        return scaled
