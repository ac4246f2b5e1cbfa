"""What becomes of a window's cells. Each reduction states its algebra here, once.

A reader works from these facts, or lists the reductions that it knows with `require` or `pick`,
which refuse any other by name.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias, TypeVar, final

import numpy as np

from poolsmith.core.dtypes import Array, DType, finite_range, is_float
from poolsmith.core.errors import PoolingError

Numbers: TypeAlias = Any
"""A NumPy array or a kernel's vector: one formula serves both, through Python's operators."""

_Entry = TypeVar("_Entry")


class Maths(NamedTuple):
    """What a formula needs beside Python's operators, as its reader does it."""

    power: Callable[[Numbers, float], Numbers]
    where: Callable[[Numbers, Numbers, Numbers], Numbers]
    add_product: Callable[[Numbers, Numbers, Numbers], Numbers]
    """`a + b * c`, which may be rounded only once."""
    merged: Callable[["Merge", Numbers, Numbers], Numbers]


NUMPY = Maths(pow, np.where, lambda a, b, c: a + b * c, lambda how, a, b: how.ufunc(a, b))


class Merge(NamedTuple):
    """An associative and commutative way to make one partial result of two."""

    ufunc: Any
    """NumPy's, if the field can be merged alone."""
    identity: Callable[[DType], float]
    idempotent: bool
    """Whether a cell may be merged twice."""


def least(dtype: DType) -> float:
    """The value that no other is below: -inf, or the lowest integer."""
    return -math.inf if is_float(dtype) else finite_range(dtype)[0]


def greatest(dtype: DType) -> float:
    """The value that no other is above: inf, or the highest integer."""
    return math.inf if is_float(dtype) else finite_range(dtype)[1]


LARGER = Merge(np.maximum, least, idempotent=True)
SMALLER = Merge(np.minimum, greatest, idempotent=True)
SUM = Merge(np.add, lambda _: 0, idempotent=False)
JOINT = Merge(None, lambda _: 0, idempotent=False)
"""A field that starts as 0, and is merged along with the others by the reduction's `merge`."""


class Missing(NamedTuple):
    """The cells that are left out: NaN, those that equal a value, or both."""

    nan: bool
    value: float | None = None
    """As the input's type holds it."""
    as_result: float | None = None
    """As the result's type holds it, if that is another."""
    fewest: int = 1
    """A window with fewer present cells is missing too."""

    @property
    def blank(self) -> float:
        """The result of a window that has no other cells."""
        if self.value is None:
            return math.nan
        return self.value if self.as_result is None else self.as_result

    def beside(self, dtype: DType) -> float:
        """What an average that would equal `blank` is stored as: the next value, as in GDAL."""
        step = -1 if self.blank >= finite_range(dtype)[1] else 1
        if not is_float(dtype):
            return self.blank + step
        return float(np.nextafter(*np.array([self.blank, step * math.inf]).astype(dtype)))

    def among(self, cells: Array) -> Array:
        found = cells != cells if self.nan else np.zeros(cells.shape, bool)
        return np.asarray(found if self.value is None else found | (cells == self.value))


@dataclass(frozen=True)
class Reduction:
    """Lift each cell to a partial result, merge those in any order, and finish the window."""

    name: ClassVar[str]
    merges: ClassVar[tuple[Merge, ...]]
    """One for each field of a partial result; none if a window cannot be split by axis."""
    selects: ClassVar[bool] = False
    """Whether the result is one of the cells, which then has an index. Cells are not lifted."""
    divides: ClassVar[bool] = False
    """Whether a window's divisor counts. If not, `finish` is given 1."""
    linear: ClassVar[bool] = False
    """Whether the result is the plain sum over the divisor, so that integers can stay exact."""
    is_average: ClassVar[bool] = False
    """Whether the result stands for a typical cell, and so must not look like a missing one."""

    def lift(self, cells: Numbers, maths: Maths) -> tuple[Numbers, ...]:
        """Each field of the cells' partial results; one that they all share may be a number."""
        return (cells,)

    def merge(
        self, a: Sequence[Numbers], b: Sequence[Numbers], maths: Maths
    ) -> tuple[Numbers, ...]:
        """One partial result from two: by default, field by field."""
        return tuple(map(maths.merged, self.merges, a, b))

    def finish(
        self, fields: Sequence[Numbers], divisor: Numbers, scale: Numbers, maths: Maths
    ) -> Numbers:
        """The window's real value, times `scale`."""
        return fields[0] * scale / divisor

    def result_type(self, dtype: DType) -> DType:
        """The type of the results, for cells of this one."""
        return dtype

    @property
    def plain(self) -> "Reduction":
        """The same reduction, where no cell is missing."""
        return self

    @property
    def missing(self) -> Missing | None:
        """The cells that are left out, as `Skipping` describes."""
        return None

    @property
    def skips_nan(self) -> bool:
        """Whether a NaN counts as the identity."""
        return False

    @property
    def sums(self) -> bool:
        return set(self.merges) == {SUM}

    @property
    def is_joint(self) -> bool:
        return JOINT in self.merges

    @property
    def idempotent(self) -> bool:
        return bool(self.merges) and all(merge.idempotent for merge in self.merges)

    def identity(self, dtype: DType) -> float:
        """The first field of the partial result of no cells."""
        return self.merges[0].identity(dtype)

    def refused_by(self, reader: str) -> PoolingError:
        return PoolingError(f"the {self.name} reduction is not offered by {reader}")

    def require(self, reader: str, *known: type["Reduction"]) -> None:
        if type(self) not in known:
            raise self.refused_by(reader)

    def pick(self, reader: str, table: Mapping[type["Reduction"], _Entry]) -> _Entry:
        """This reduction's entry in a reader's table."""
        self.require(reader, *table)
        return table[type(self)]


@final
@dataclass(frozen=True)
class Max(Reduction):
    """The first maximum in scan order. A NaN wins (the last one), or counts as -inf.

    "ignore" is "skip", but for a window of nothing else, which gives NaN.
    """

    name = "max"
    merges = (LARGER,)
    selects = True

    nan: Literal["propagate", "skip", "ignore"] = "propagate"

    @property
    def skips_nan(self) -> bool:
        return self.nan != "propagate"

    @property
    def missing(self) -> Missing | None:
        return Missing(nan=True) if self.nan == "ignore" else None


@final
@dataclass(frozen=True)
class Min(Reduction):
    """The first minimum in scan order. A NaN wins (the last one)."""

    name = "min"
    merges = (SMALLER,)
    selects = True


@final
@dataclass(frozen=True)
class Sum(Reduction):
    """The sum of the cells, in a given type or else in that of NumPy's sum."""

    name = "sum"
    merges = (SUM,)
    linear = True

    dtype: DType | None = None

    def result_type(self, dtype: DType) -> DType:
        if self.dtype is not None:
            return self.dtype
        return dtype if is_float(dtype) else np.dtype("uint64" if dtype.kind == "u" else "int64")


@final
@dataclass(frozen=True)
class Mean(Reduction):
    """The sum of the cells, over the divisor."""

    name = "average"
    merges = (SUM,)
    divides = linear = is_average = True


@final
@dataclass(frozen=True)
class MeanAs(Reduction):
    """The mean, in another type than the cells'."""

    name = "average with dtype"
    merges = (SUM,)
    divides = linear = is_average = True

    dtype: DType

    def result_type(self, dtype: DType) -> DType:
        return self.dtype


@final
@dataclass(frozen=True)
class Norm(Reduction):
    """`(gain * sum(x ** p) / divisor) ** (1 / p)`; the plain norm has `Pool.divisor` 1."""

    name = "Lp"
    merges = (SUM,)
    divides = True

    p: float
    absolute: bool = True
    gain: float = 1.0

    def lift(self, cells: Numbers, maths: Maths) -> tuple[Numbers, ...]:
        keeps_sign = self.p % 2 != 0
        return (maths.power(abs(cells) if self.absolute and keeps_sign else cells, self.p),)

    def finish(
        self, fields: Sequence[Numbers], divisor: Numbers, scale: Numbers, maths: Maths
    ) -> Numbers:
        return maths.power(fields[0] / divisor * self.gain, 1 / self.p) * scale


@final
@dataclass(frozen=True)
class Magnitude(Reduction):
    """The largest `abs(x)`, or the least: the norm as p goes to inf, or to -inf."""

    name = "Lp (p=inf)"

    largest: bool = True

    @property
    def merges(self) -> tuple[Merge, ...]:  # type: ignore[override]
        return (LARGER,) if self.largest else (SMALLER,)

    def lift(self, cells: Numbers, maths: Maths) -> tuple[Numbers, ...]:
        return (abs(cells),)


@final
@dataclass(frozen=True)
class Mode(Reduction):
    """The most frequent cell; the smallest wins a tie. Parts of a window do not determine it."""

    name = "mode"
    merges = ()

    MOST_TAPS: ClassVar[int] = 4096


QuantileMethod: TypeAlias = Literal["linear", "lower", "higher", "nearest", "midpoint"]


@final
@dataclass(frozen=True)
class Quantile(Reduction):
    """NumPy's, but that a cell beside an infinity is still itself. A NaN gives NaN."""

    merges = ()
    is_average = True
    MOST_TAPS: ClassVar[int] = 2**17

    q: float = 0.5
    method: QuantileMethod = "linear"
    dtype: DType | None = None

    @property
    def name(self) -> str:  # type: ignore[override]
        return "median" if (self.q, self.method) == (0.5, "linear") else "quantile"

    def result_type(self, dtype: DType) -> DType:
        return dtype if self.dtype is None else self.dtype

    def place(self, count: int) -> tuple[int, float]:
        """Among so many cells in order: a rank, and how far the result lies towards the next."""
        exact = (int(count) - 1) * self.q
        rank = {"higher": math.ceil(exact), "nearest": round(exact)}.get(self.method, int(exact))
        shares = {"linear": exact - rank, "midpoint": 0.5 * (exact > rank)}
        return rank, shares.get(self.method, 0.0)


@final
@dataclass(frozen=True)
class Variance(Reduction):
    """NumPy's variance, or its root. It is NaN for no more cells than `ddof`.

    A partial result is one of its own cells, the *anchor*; its count; and the sums of its cells
    less the anchor, and of their squares. So nothing large ever cancels, and a constant gives 0.
    """

    merges = (JOINT,) * 4

    ddof: int = 0
    root: bool = False
    dtype: DType | None = None

    @property
    def name(self) -> str:  # type: ignore[override]
        return "standard deviation" if self.root else "variance"

    def result_type(self, dtype: DType) -> DType:
        own = dtype if is_float(dtype) else np.dtype("float64")
        return own if self.dtype is None else self.dtype

    def lift(self, cells: Numbers, maths: Maths) -> tuple[Numbers, ...]:
        return cells, 1, 0, 0

    def merge(
        self, a: Sequence[Numbers], b: Sequence[Numbers], maths: Maths
    ) -> tuple[Numbers, ...]:
        (anchor, count, total, squares), (other, more, rest, others), add = a, b, maths.add_product
        anchor = maths.where(count > 0, anchor, other)
        shift = other - anchor
        moved = add(rest, more, shift)
        squares = add(add(squares, 1, others), shift, add(rest, 1, moved))
        return anchor, count + more, add(total, 1, moved), squares

    def finish(
        self, fields: Sequence[Numbers], divisor: Numbers, scale: Numbers, maths: Maths
    ) -> Numbers:
        anchor, count, total, squares = fields
        # The anchor less itself is NaN for a lone infinity, as NumPy has it.
        spread = maths.add_product(squares + (anchor - anchor), total * (-1 / count), total)
        free = maths.where(count > self.ddof, count - self.ddof, math.nan)
        variance = maths.where(spread < 0, 0, spread) * (1 / free)
        return maths.power(variance, 0.5) if self.root else variance


@final
@dataclass(frozen=True)
class Skipping(Reduction):
    """Another reduction, of only the cells that are not missing.

    A partial result gains a last field, which counts the cells that are present, and each missing
    cell takes one from the tables' divisor. A window with too few gives `Missing.blank`. In a
    selection a missing cell loses to any other, so one that needs only one cell needs no count;
    where all are missing, the index is the first's.
    """

    of: Reduction
    left_out: Missing

    def __post_init__(self) -> None:
        if self.of.missing or self.of.skips_nan:
            raise self.of.refused_by("skipna and nodata")

    @property
    def name(self) -> str:  # type: ignore[override]
        nan, value, _, fewest = self.left_out
        given = {"skipna": nan, "nodata": value is not None, "min_count": fewest > 1}
        return f"{self.of.name} ({', '.join(option for option in given if given[option])})"

    @property
    def plain(self) -> Reduction:
        return self.of

    @property
    def is_average(self) -> bool:  # type: ignore[override]
        return self.of.is_average

    def merge(
        self, a: Sequence[Numbers], b: Sequence[Numbers], maths: Maths
    ) -> tuple[Numbers, ...]:
        own = len(self.of.merges)
        counts = [maths.merged(SUM, *pair) for pair in zip(a[own:], b[own:], strict=True)]
        return *self.of.merge(a[:own], b[:own], maths), *counts

    @property
    def merges(self) -> tuple[Merge, ...]:  # type: ignore[override]
        counts = self.of.merges and (self.left_out.fewest > 1 or not self.selects)
        return (*self.of.merges, SUM) if counts else self.of.merges

    @property
    def selects(self) -> bool:  # type: ignore[override]
        return self.of.selects

    @property
    def divides(self) -> bool:  # type: ignore[override]
        return self.of.divides

    @property
    def linear(self) -> bool:  # type: ignore[override]
        return self.of.linear

    def result_type(self, dtype: DType) -> DType:
        return self.of.result_type(dtype)

    @property
    def missing(self) -> Missing:
        return self.left_out

    @property
    def skips_nan(self) -> bool:
        return self.left_out.nan
