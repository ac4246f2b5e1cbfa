"""Following a graph's steps: which cells reach each position, and what is done to them."""

import functools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from poolsmith.core.dtypes import Array, DType, is_float, working_float
from poolsmith.core.pool import Pool, Spec
from poolsmith.core.quant import Rounding
from poolsmith.core.reductions import Max, Norm, Reduction
from poolsmith.core.windows import Sliding, Windows, ceil_div
from poolsmith.rewrite import steps
from poolsmith.rewrite.prover.products import Reads, UndecidedError, bounded
from poolsmith.rewrite.prover.rows import Weight
from poolsmith.rewrite.prover.unions import Union, concatenated


class Act(NamedTuple):
    """Something done to values, besides moving them."""

    name: str
    detail: object = None


class Rounded(NamedTuple):
    """The detail of a rounding: how, and the most that its window's weights add up to."""

    how: Rounding
    gain: Fraction
    slack: Fraction = Fraction(1, 2)
    """The most that it moves a value whose scale it keeps."""


def _slack(divisor: int) -> Fraction:
    """A mean of an odd number of integers is never a tie."""
    return Fraction(divisor // 2, divisor)


class Constant(NamedTuple):
    value: str
    """As text, so that NaN equals itself."""
    untouched: bool = True


History = tuple[Act, ...]

SUM = Act("sum")


@dataclass(frozen=True)
class Trace:
    """A tensor in terms of the graph's input."""

    spec: Spec
    cells: Union
    """May still have an earlier shape: a reshape is followed only once something needs it."""
    constants: Mapping[Constant, Union] = field(default_factory=dict)
    histories: frozenset[History] = frozenset({()})
    """What was done, in order; a concatenation can join several."""

    @classmethod
    def of_input(cls, spec: Spec) -> "Trace":
        return cls(spec, Union.addresses(spec.shape))

    def settled(self) -> "Trace":
        return self.mapped(lambda union: union)

    def mapped(self, change: Callable[[Union], Union]) -> "Trace":
        cells = change(self.cells.reshaped(self.spec.shape))
        changed = ((k, change(u.reshaped(self.spec.shape))) for k, u in self.constants.items())
        constants = {constant: union for constant, union in changed if union.products}
        return Trace(Spec(cells.shape, self.spec.dtype), cells, constants, self.histories)

    def then(self, act: Act) -> "Trace":
        repeats = act.name in ("sum", "max", "clamp")
        histories = (h if repeats and h[-1:] == (act,) else (*h, act) for h in self.histories)
        touched: dict[Constant, Union] = {}
        for constant, union in self.constants.items():
            _add(touched, constant._replace(untouched=False), union)
        return replace(self, constants=touched, histories=frozenset(histories))

    def taken(self, positions: Sequence[range | Array]) -> "Trace":
        def take(union: Union) -> Union:
            for axis, kept in enumerate(positions):
                union = union.taken(axis, kept)
            return union

        return self.mapped(take)

    def filled(self, value: float, kept: Mapping[int, Array]) -> "Trace":
        """With a constant at every position that is not `kept` along all axes."""
        constants, shape = dict(self.constants), self.spec.shape
        inside = Union.addresses(shape, [0] * len(shape))
        for axis, mask in kept.items():
            if not mask.all():
                outside = inside.taken(axis, np.where(mask, -1, 0))
                _add(constants, Constant(_text(value, self.spec.dtype)), outside)
                inside = inside.taken(axis, np.where(mask, 0, -1))
        return replace(self, constants=constants)


def followed(step: steps.Step, inputs: Sequence[Trace], output: Spec, summing: bool) -> Trace:
    """The step's first output."""
    x, shape = inputs[0], inputs[0].spec.shape
    match step:
        case steps.Reshape():
            return replace(x, spec=Spec(output.shape, x.spec.dtype))
        case steps.Transpose(order):
            return x.mapped(lambda union: union.transposed(order))
        case steps.Slice(cuts):
            return x.taken([range(n)[slice(*cut)] for n, cut in zip(shape, cuts, strict=True)])
        case steps.Gather(axis, positions):
            return x.taken(
                [np.array(positions) if a == axis else range(n) for a, n in enumerate(shape)]
            )
        case steps.Pad(pads, value):
            bounded(max(output.shape))
            spans = [range(-b, n + a) for n, (b, a) in zip(shape, pads, strict=True)]
            inside = [np.pad(np.ones(n, bool), pair) for n, pair in zip(shape, pads, strict=True)]
            return x.taken(spans).filled(value, dict(enumerate(inside)))
        case steps.Concat(axis):
            return _concatenated([part.settled() for part in inputs], axis)
        case steps.Add() if summing and is_float(x.spec.dtype):
            return _merged([_without(part.settled(), 0) for part in inputs], SUM)
        case steps.Blend(weights, how) if summing and not is_float(x.spec.dtype):
            shares = (
                functools.partial(Union.times, weight=Fraction(w, sum(weights))) for w in weights
            )
            total = _merged(list(map(Trace.mapped, inputs, shares)), SUM)
            return total.then(Act("round", Rounded(how, Fraction(1), _slack(sum(weights)))))
        case steps.Maximum(reduction) if not summing:
            parts, lowest = [part.settled() for part in inputs], reduction.identity(x.spec.dtype)
            parts = parts if reduction.missing else [_without(part, lowest) for part in parts]
            return _merged(parts, _max_act(reduction, x.spec.dtype))
        case steps.PoolStep():
            return _step_pooled(x, step, summing)
        case steps.Scale(factors) if summing and is_float(x.spec.dtype):
            for axis, vector in enumerate(factors):
                if len(vector) == 1:
                    x = x.mapped(functools.partial(Union.times, weight=vector[0]))
                else:
                    own = [(range(o, o + 1), factor) for o, factor in enumerate(vector)]
                    x = _combined(x, axis, Reads.of(len(own), own.__getitem__), summing)
            zeros = {c: union for c, union in x.constants.items() if c == Constant("0.0")}
            x = _without(x, 0).then(SUM)  # a multiple of zero is still zero
            return replace(x, constants={**x.constants, **zeros})
        case steps.Power() if x.spec.dtype == working_float(x.spec.dtype):
            return _raised(x, step.p, step.absolute, step.root)
        case steps.Cast(dtype) if is_float(dtype) and is_float(x.spec.dtype):
            return replace(x, spec=output)
    raise UndecidedError(f"it cannot follow a {step.kind} step on {x.spec.dtype} here")


def of_pool(pool: Pool) -> Trace:
    """What the source computes."""
    divides = pool.reduction.divides and pool.divisor is None
    reads = {a: _source_reads(w, divides) for a, w in zip(pool.axes, pool.windows, strict=True)}
    x = _pooled(Trace.of_input(pool.inputs[0]), reads, pool.divisor, pool.reduction, pool.rounding)
    x = _clamped(x, pool.limits)
    if pool.empty is None:
        return x
    x = x.filled(pool.empty, {axis: read.lengths > 0 for axis, read in reads.items()})
    if pool.empty_at_end is None:
        return x
    others = [np.arange(length) for length in pool.output_shape]
    for axis, windows in zip(pool.axes, pool.windows, strict=True):
        others[axis][windows.starting_at_end()] = -1
    return x.taken(others).filled(
        pool.empty_at_end, {axis: others[axis] >= 0 for axis in pool.axes}
    )


def _source_reads(w: Windows, divides: bool) -> Reads:
    def read(output: int) -> tuple[range, Weight]:
        return w.cells(output), Fraction(1, max(w.divisor(output), 1)) if divides else 1

    if not isinstance(w, Sliding):
        return Reads.of(w.count, read)
    low, high = max(w.counted[0], 0), min(w.counted[1], w.size)
    first, last = ceil_div(low + w.before, w.stride), (high + w.before - w.span) // w.stride
    return Reads.of(w.count, read, range(max(first, 0), min(last + 1, w.count)))


def _step_reads(step: steps.PoolStep, n: int, size: int) -> Reads:
    """Worked out from the step's attributes alone, and not as the source's are."""
    (before, after), stride, dilation = step.pads[n], step.stride[n], step.dilation[n]
    span = (step.kernel[n] - 1) * dilation + 1
    starts = range(-before, size + after - span + 1, stride)
    divides = step.reduction.divides and isinstance(step.divisor, str)

    def read(output: int) -> tuple[range, Weight]:
        start = starts[output]
        cells = range(start if start >= 0 else start % dilation, min(start + span, size), dilation)
        divisor = step.kernel[n] if step.divisor == "kernel" else max(len(cells), 1)
        return cells, Fraction(1, divisor) if divides else 1

    inside = range(bisect_left(starts, 0), bisect_right(starts, size - span))
    return Reads.of(len(starts), read, inside)


def _step_pooled(x: Trace, step: steps.PoolStep, summing: bool) -> Trace:
    reads = {axis: _step_reads(step, n, x.spec.shape[axis]) for n, axis in enumerate(step.axes)}
    given = step.divisor if isinstance(step.divisor, int) else None
    if step.only_picks and _adds_nothing(step.reduction, x, summing):
        kept = [reads[a].starts if a in reads else range(n) for a, n in enumerate(x.spec.shape)]
        return _clamped(x.taken(kept), step.limits)
    if step.reduction.sums != summing:
        raise UndecidedError("it mixes maxima with sums")
    whole = given is None and not step.padded and step.reduction.linear
    slack = _slack(math.prod(step.kernel) if whole else 2)
    return _clamped(_pooled(x, reads, given, step.reduction, step.rounding, slack), step.limits)


def _adds_nothing(reduction: Reduction, x: Trace, summing: bool) -> bool:
    """Whether reducing single cells is a mere move: it has all been done to them before."""
    if isinstance(reduction, Max) and summing:
        return not reduction.skips_nan
    if not (isinstance(reduction, Max) or (summing and is_float(x.spec.dtype))):
        return False
    act = _max_act(reduction, x.spec.dtype) if isinstance(reduction, Max) else SUM
    return not x.constants and all(act in history for history in x.histories)


def _without(x: Trace, harmless: float) -> Trace:
    """Leave out a constant that changes no sum or maximum."""
    constant = Constant(_text(harmless, x.spec.dtype))
    return replace(x, constants={c: union for c, union in x.constants.items() if c != constant})


def _max_act(reduction: Max, dtype: DType) -> Act:
    return Act("max", reduction.nan if is_float(dtype) else None)


def _pooled(
    x: Trace,
    reads: Mapping[int, Reads],
    given: int | None,
    reduction: Reduction,
    how: Rounding,
    slack: Fraction = Fraction(1, 2),
) -> Trace:
    dtype, summing = x.spec.dtype, reduction.sums
    harmless = how.input_zero if summing else reduction.identity(dtype)
    if reduction.missing and is_float(dtype):
        harmless = reduction.missing.blank
    if not (isinstance(reduction, Norm) and reduction.p < 0):
        x = _without(x, harmless)
    if isinstance(reduction, Norm):
        x = _raised(x, reduction.p, reduction.absolute, root=False)
        x = x.mapped(functools.partial(Union.times, weight=Fraction(reduction.gain)))
    gain = Fraction(1, abs(given or 1))
    for axis, read in reads.items():
        x = _combined(x, axis, read, summing)
        gain *= read.gain()
    if isinstance(reduction, Max):
        x = x.then(_max_act(reduction, dtype))
        return x if how.keeps_codes else x.then(Act("rescale", how))
    x = x.mapped(functools.partial(Union.times, weight=Fraction(1, given or 1))).then(SUM)
    if isinstance(reduction, Norm):
        x = _raised(x, reduction.p, absolute=False, root=True)
    if is_float(dtype) and how.ratio == 1 and not how.input_zero:
        return x
    return x.then(Act("round", Rounded(how, gain, slack)))


def _combined(x: Trace, axis: int, reads: Reads, summing: bool) -> Trace:
    return x.mapped(lambda union: union.combined(axis, reads, summing=summing))


def _raised(x: Trace, p: float, absolute: bool, root: bool) -> Trace:
    absolute = absolute and (root or p % 2 != 0)
    return x if p == 1 and not absolute else x.then(Act("root" if root else "power", (p, absolute)))


def _clamped(x: Trace, limits: tuple[float, float] | None) -> Trace:
    return x if limits is None else x.then(Act("clamp", limits))


def _concatenated(parts: Sequence[Trace], axis: int) -> Trace:
    cells = concatenated([part.cells for part in parts], axis)
    constants = {
        constant: concatenated(
            [p.constants.get(constant, Union(p.spec.shape)) for p in parts], axis
        )
        for constant in {constant for part in parts for constant in part.constants}
    }
    histories = frozenset().union(*(part.histories for part in parts if part.cells.products))
    return Trace(Spec(cells.shape, parts[0].spec.dtype), cells, constants, histories)


def _merged(parts: Sequence[Trace], act: Act) -> Trace:
    """Position by position, the sum or the largest of the parts."""
    constants: dict[Constant, Union] = {}
    for part in parts:
        for constant, union in part.constants.items():
            _add(constants, constant, union)
    cells = functools.reduce(Union.plus, (part.cells for part in parts))
    histories = frozenset().union(*(part.histories for part in parts))
    return Trace(parts[0].spec, cells.gathered(summing=act == SUM), constants, histories).then(act)


def _add(constants: dict[Constant, Union], constant: Constant, union: Union) -> None:
    constants[constant] = constants[constant].plus(union) if constant in constants else union


def _text(value: float, dtype: DType) -> str:
    """The value as `dtype` stores it."""
    return repr(float(np.array(value).astype(dtype)) + 0.0 if is_float(dtype) else int(value))
