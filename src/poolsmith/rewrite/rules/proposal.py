"""What rules are made of: a sketch of steps round smaller pools, which are lowered in turn."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from poolsmith import kernels
from poolsmith.core.dtypes import Array, Shape, is_float
from poolsmith.core.operations import Operation
from poolsmith.core.pool import Pool, Spec
from poolsmith.core.quant import Rounding
from poolsmith.core.reductions import Max, Mean
from poolsmith.core.windows import Sliding, Windows, sliding
from poolsmith.rewrite.graph import Builder, Graph
from poolsmith.rewrite.steps import Concat, Pad, Reshape, Scale, Slice, Step, Transpose

MOST_PIECES = 4096
SIDES = ("kernel", "kernel_height", "kernel_width")
STRIDES = ("stride", "stride_taken", "rknn_stride", "rknn_convolution")


@dataclass(frozen=True)
class Pending(Step):
    """A pool that is still to be lowered."""

    kind = "pending"
    pool: Pool
    keeps_kernel: bool = False
    """Whether its kernel is known to be legal, so that no plan will save any taps."""

    def specs(self, x: Spec, /, *others: Spec) -> tuple[Spec, ...]:
        assert x.shape == self.pool.shape
        return self.pool.outputs

    def run(self, x: Array, /, *others: Array) -> tuple[Array, ...]:
        return kernels.run(self.pool, x)


class BrokenLimits(NamedTuple):
    """Why a pool is not legal."""

    bounds: Mapping[str, int | None]
    """The measures whose limits it breaks, each with its maximum if it has one."""

    def include(self, *measures: str) -> bool:
        return any(measure in self.bounds for measure in measures)

    def most(self, *measures: str) -> int | None:
        """The tightest broken maximum among these measures."""
        return min(filter(None, map(self.bounds.get, measures)), default=None)

    def side(self) -> int | None:
        """The longest kernel side or stride that mends the broken limits on those."""
        area = self.most("kernel_area")
        sides = self.most(*SIDES, *STRIDES), area and math.isqrt(area)
        return min(filter(None, sides), default=None)


Rule: TypeAlias = Callable[[Pool, BrokenLimits], Iterator[Graph]]


class Sketch(Builder):
    """A builder that leaves out the steps that would change nothing. Value 0 is the input."""

    def __init__(self, operation: Operation) -> None:
        super().__init__(*operation.inputs)

    def shape(self, x: int) -> Shape:
        return self.specs[x].shape

    def pool(self, x: int, like: Pool, windows: Sequence[Windows]) -> tuple[int, ...]:
        """Pool `x` as `like` does, but with these windows."""
        shape, dtype = self.specs[x]
        pool = replace(like, shape=shape, dtype=dtype, windows=tuple(windows))
        return self.add_all(Pending(pool), x)

    def finished(self, x: int, like: Pool, windows: Sequence[Windows]) -> int:
        """`x` has been reduced in part: pool the rest, unless there is nothing left to do."""
        done = all(map(is_unpooled, windows)) and like.rounding.keeps_codes and not like.limits
        return x if done else self.pool(x, like, windows)[0]

    def slice(self, x: int, kept: Mapping[int, range]) -> int:
        cuts = []
        for axis, length in enumerate(self.shape(x)):
            run = kept.get(axis, range(length))
            step = run.step if len(run) > 1 else 1
            cuts.append((run.start, None if run[-1] + step >= length else run[-1] + 1, step))
        return x if set(cuts) == {(0, None, 1)} else self.add(Slice(tuple(cuts)), x)

    def pad(self, x: int, pads: Mapping[int, tuple[int, int]], value: float) -> int:
        pairs = tuple(pads.get(axis, (0, 0)) for axis in range(len(self.shape(x))))
        return self.add(Pad(pairs, value), x) if any(map(any, pairs)) else x

    def concat(self, parts: Sequence[int], axis: int) -> int:
        return self.add(Concat(axis), *parts) if len(parts) > 1 else parts[0]

    def merged(self, step: Step, parts: Sequence[int]) -> int:
        return self.add(step, *parts) if len(parts) > 1 else parts[0]

    def reshape(self, x: int, shape: Sequence[int]) -> int:
        return x if tuple(shape) == self.shape(x) else self.add(Reshape(tuple(shape)), x)

    def transpose(self, x: int, order: Sequence[int]) -> int:
        return x if list(order) == sorted(order) else self.add(Transpose(tuple(order)), x)

    def scale(self, x: int, factors: Mapping[int, Sequence[Fraction]], gain: Fraction) -> int:
        vectors = [tuple(factors.get(a, [Fraction(1)])) for a in range(len(self.shape(x)))]
        for axis, vector in enumerate(vectors):
            if vector and vector[1:] == vector[:-1]:
                gain, vectors[axis] = gain * vector[0], (Fraction(1),)
        longest = vectors.index(max(vectors, key=len))
        if gain != 1:
            vectors[longest] = tuple(gain * factor for factor in vectors[longest])
        return x if vectors[longest] == (Fraction(1),) else self.add(Scale(tuple(vectors)), x)

    def interleave(self, parts: Sequence[int], axis: int) -> int:
        """Equal parts as one, taking a position along `axis` from each in turn."""
        shape = self.shape(parts[0])
        if shape[axis] == 1 or len(parts) == 1:
            return self.concat(parts, axis)
        rows = (shape[0], math.prod(shape[1:axis]), shape[axis], math.prod(shape[axis + 1 :]))
        joined = self.concat([self.reshape(part, rows) for part in parts], 3)
        return self.reshape(joined, (*shape[:axis], shape[axis] * len(parts), *shape[axis + 1 :]))

    def clamp(self, x: int, pool: Pool) -> int:
        """Apply the pool's limits, which a max pool over single cells does."""
        if pool.limits is None:
            return x
        like = replace(pool, reduction=Max(), divisor=None, rounding=Rounding())
        return self.pool(x, like, [unpooled(w.count) for w in pool.windows])[0]


def unpooled(size: int) -> Sliding:
    return sliding(size, 1)


def is_unpooled(w: Windows) -> bool:
    return (
        isinstance(w, Sliding) and (w.kernel, w.before, w.count) == (1, 0, w.size) and not w.after
    )


def is_padded(w: Sliding) -> bool:
    return w.before > 0 or w.after > 0


def slidings(pool: Pool) -> list[Sliding]:
    """The pool's windows if they all slide, else none."""
    windows = [w for w in pool.windows if isinstance(w, Sliding)]
    return windows if len(windows) == len(pool.windows) else []


def is_tight(w: Sliding) -> bool:
    """Whether the windows start at the first cell, end at the last, and are not dilated."""
    return (w.before, w.after, w.dilation) == (0, 0, 1)


def splits(pool: Pool) -> bool:
    """Whether the pool may run as a pool of pools."""
    plain_mean = isinstance(pool.reduction, Mean) and pool.divisor is None
    return pool.numbering is None and (plain_mean or pool.reduction.selects)


def rounds(pool: Pool) -> bool:
    """Whether the pool rounds a sum to an integer, which an exact rewrite does only once."""
    return not is_float(pool.dtype) and pool.reduction.sums


def first_stage(pool: Pool) -> Pool:
    """The pool without what must happen once, at the end: rescaling and clamping."""
    zero, ties = pool.rounding.input_zero, pool.rounding.ties
    return replace(pool, limits=None, rounding=Rounding(ties, zero, 1.0, zero))


def neutral(pool: Pool) -> float:
    """The value that changes no window's maximum or total."""
    reduction = pool.reduction
    if reduction.missing and is_float(pool.dtype):
        return reduction.missing.blank
    return pool.rounding.input_zero if reduction.sums else reduction.identity(pool.dtype)


def divisors_of(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})
