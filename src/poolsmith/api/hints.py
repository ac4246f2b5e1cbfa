"""The types in the array functions' signatures."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, TypedDict

from poolsmith.core.dtypes import Array


class Shaped(Protocol):
    """An array of any library."""

    @property
    def shape(self) -> Any: ...


if TYPE_CHECKING:  # Python 3.11's own TypeVar takes no default
    from typing_extensions import TypeVar

    AnArray = TypeVar("AnArray", bound=Shaped, default=Array)
else:
    from typing import TypeVar

    AnArray = TypeVar("AnArray", bound=Shaped)

Input: TypeAlias = AnArray | Sequence[Any]
"""The result is the input's kind of array, or NumPy's for nested lists."""
PerAxis: TypeAlias = int | Sequence[int]
Axes: TypeAlias = int | str | Sequence[int | str]
"""Positions, or the names of a DataArray's dimensions."""
OutputSize: TypeAlias = int | Sequence[int | None]
Kernel: TypeAlias = int | Sequence[Any] | Array
"""Lengths, or a footprint of True and False."""
PadMode: TypeAlias = Literal["edge", "reflect", "symmetric", "wrap"]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]


class Options(TypedDict, total=False):
    """The keywords that overloads share."""

    skipna: bool
    nodata: float | None
    layout: str | None
    axis: Axes | None
    out: Any


class RankOptions(Options, total=False):
    ceil_mode: bool
    pad_mode: PadMode | None
    min_count: int | None


class WindowOptions(RankOptions, total=False):
    dilation: PerAxis


class AverageOptions(WindowOptions, total=False):
    count_include_pad: bool | None
    divisor: int | None
