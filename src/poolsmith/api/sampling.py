"""Where a result's cells lie among the input's."""

from collections.abc import Sequence
from typing import NamedTuple

from poolsmith.core.windows import Sliding, Windows


class Sampling(NamedTuple):
    """Along one axis, output `o` is centred on cell `shift + o * factor`."""

    factor: float = 1
    shift: float = 0

    @classmethod
    def by(cls, factor: float) -> "Sampling":
        """Larger cells, from the same edge."""
        return cls(factor, (factor - 1) / 2)

    @classmethod
    def of(cls, windows: Windows) -> "Sampling":
        if not isinstance(windows, Sliding):
            return cls.by(windows.size / windows.count)
        if windows.stride == 1 and windows.count == windows.size:
            return cls()  # a filter stays on its input's grid, whichever side it pads
        return cls(windows.stride, (windows.span - 1) / 2 - windows.before)

    @property
    def edge(self) -> float:
        """Where the first output begins, in cells from where the first cell does."""
        return self.shift + (1 - self.factor) / 2


def geotransform(old: Sequence[float], columns: Sampling, rows: Sampling) -> tuple[float, ...]:
    """GDAL's six numbers, for the result: a corner's x and its two steps, then the same of y."""
    return tuple(
        number
        for corner, across, down in (old[:3], old[3:])
        for number in (
            corner + across * columns.edge + down * rows.edge,
            across * columns.factor,
            down * rows.factor,
        )
    )
