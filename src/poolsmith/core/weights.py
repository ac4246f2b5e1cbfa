"""Sums in which each tap has a weight: the product of one for each axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from poolsmith.core import checks
from poolsmith.core.dtypes import Array, DType, Shape
from poolsmith.core.errors import PoolingError
from poolsmith.core.finish import along
from poolsmith.core.pool import Windowed
from poolsmith.core.reductions import Missing
from poolsmith.core.windows import Proportional, Sliding, Windows


class WeightTable(NamedTuple):
    """Along one axis: output o adds `counts[o]` cells from `starts[o]` on, `step` apart."""

    starts: Array
    counts: Array
    weights: Array
    """float64, a row for each output. Those beyond its count are never used."""
    step: int = 1


@dataclass(frozen=True)
class Weighing(Windowed):
    """Inputs: x. Output: each window's weighted sum over `divisor`, rounded once."""

    shape: Shape
    dtype: DType
    axes: tuple[int, ...]
    windows: tuple[Windows, ...]
    result: DType

    @property
    def result_type(self) -> DType:
        return self.result

    @property
    def divisor(self) -> int:
        return 1

    @property
    def missing(self) -> Missing | None:
        return None

    def table(self, index: int) -> WeightTable:
        """Of the pooled axis with this index. It may name padding, which is zeros."""
        raise NotImplementedError

    def tile(self, outputs: Sequence[range]) -> Self:
        pairs = zip(self.axes, self.windows, strict=True)
        windows = tuple(w.tile(outputs[axis]) for axis, w in pairs)
        return replace(self, shape=tuple(map(len, self.halo(outputs))), windows=windows)


@dataclass(frozen=True)
class Weighted(Weighing):
    """Sliding windows, each with the same weights."""

    weights: tuple[tuple[float, ...], ...]
    fewest: int = 1
    """A window with fewer cells gives NaN."""
    in_order: bool = False
    """Along one axis only: whether it is the float64 sum of `terms`, `truncated` for integers."""

    name = "a weighted window"
    MOST_TAPS = 2**17

    @classmethod
    def require_taps(cls, taps: Any) -> None:
        if not checks.is_sequence(taps) or not 0 < len(taps) <= cls.MOST_TAPS:
            raise PoolingError(
                f"weights must be a sequence of 1 to {cls.MOST_TAPS:,} numbers, for each axis"
            )
        if not all(math.isfinite(checks.real("a weight", weight)) for weight in taps):
            raise PoolingError("weights holds an infinity: each must be finite")

    def terms(self) -> tuple[int, tuple[int, ...]]:
        """SciPy's order, which decides whether a flat 255 stays so or is truncated to 254.

        First a sign: unless it is 0, the weights mirror each other, and each tap but the first is
        added to its mirror image times that before it is weighed. Then the taps.
        """
        weights, last = np.array(self.weights[0]), len(self.weights[0]) - 1
        for sign in () if last % 2 else (1, -1):
            if (abs(weights[::-1] - sign * weights)[: last // 2] <= np.finfo(float).eps).all():
                return sign, (last // 2, *range(last // 2))
        return 0, (last, *range(last))

    def blank_short_windows(self, result: Array) -> None:
        if self.fewest > 1:
            pairs = zip(self.axes, self.windows, strict=True)
            cells = math.prod(along(axis, result.ndim, w.divisors()) for axis, w in pairs)
            np.copyto(result, result.dtype.type(np.nan), where=cells < self.fewest)

    def table(self, index: int) -> WeightTable:
        w = self.windows[index]
        assert isinstance(w, Sliding)
        rows = np.broadcast_to(np.array(self.weights[index], float), (w.count, w.kernel))
        starts = np.arange(w.count) * w.stride - w.before
        return WeightTable(starts, np.full(w.count, w.kernel), rows, w.dilation)


@dataclass(frozen=True)
class Area(Weighing):
    """The mean over each window's exact extent: a cell weighs by how much of it is covered.

    The windows are `Proportional`. One is `pace` long where a cell is `scale` long:

    cells    |  0  |  1  |  2  |     pace 3, scale 2
    windows  |   0    |    1   |     weights 2 1, and 1 2
    """

    left_out: Missing | None = None
    """Such a cell's weight leaves the divisor too."""

    name = "an exact area"

    @property
    def divisor(self) -> int:
        return math.prod([w.pace for w in self.windows if isinstance(w, Proportional)])

    @property
    def missing(self) -> Missing | None:
        return self.left_out

    def table(self, index: int) -> WeightTable:
        w = self.windows[index]
        assert isinstance(w, Proportional)
        begins = np.arange(w.count)[:, None] * w.pace + w.start
        edges = (begins // w.scale + np.arange(w.longest + 1)) * w.scale
        covered = np.diff(np.clip(edges, begins, begins + w.pace))
        return WeightTable(begins[:, 0] // w.scale, (covered > 0).sum(1), covered.astype(float))


def exact_areas(size: int, count: int) -> Proportional:
    """`count` windows of one length that cover the axis, in the coarsest units that say so."""
    shared = int(np.gcd(size, count))
    pace, scale = size // shared, count // shared
    return Proportional(size, count, (0, size), pace, 0, pace + scale - 1, scale)
