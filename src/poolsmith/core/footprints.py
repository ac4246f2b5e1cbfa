"""Windows of any shape: a box of taps, of which a mask keeps some."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from poolsmith.core.dtypes import Array, DType, Shape
from poolsmith.core.errors import PoolingError
from poolsmith.core.pool import Pool, Windowed
from poolsmith.core.quant import Rounding
from poolsmith.core.windows import Sliding, Windows, ceil_div

_MOST_CELLS = 2**17


@dataclass(frozen=True)
class Footprint(Windowed):
    """Inputs: x. Output: the reduction of `box`, over only the taps that the mask keeps."""

    box: Pool
    """Its windows slide, and it has no indices."""
    kept: bytes
    """The mask, in C order over the pooled axes."""

    name = "a footprint"

    @staticmethod
    def require_size(cells: int) -> None:
        if cells > _MOST_CELLS:
            raise PoolingError(f"the footprint has {cells:,} cells: the limit is {_MOST_CELLS:,}")

    def __post_init__(self) -> None:
        if self.box.numbering:
            raise self.refused_by("return_indices=True")
        if self.box.rounding != Rounding():
            raise self.refused_by("quantised pooling (input_quant)")
        if (
            0 not in self.shape
            and not self.box.reduction.missing
            and (empty := self._first_empty())
        ):
            raise PoolingError(
                f"the footprint of window {empty} holds none of the input's cells: "
                "every window needs one, so use less padding, or a pad_mode"
            )

    @cached_property
    def shape(self) -> Shape:  # type: ignore[override]
        return self.box.shape

    @cached_property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.box.dtype

    @cached_property
    def axes(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.box.axes

    @cached_property
    def windows(self) -> tuple[Windows, ...]:  # type: ignore[override]
        return self.box.windows

    @property
    def result_type(self) -> DType:
        return self.box.result_type

    @property
    def mask(self) -> Array:
        return np.frombuffer(self.kept, bool).reshape([w.longest for w in self.windows])

    def tile(self, outputs: Sequence[range]) -> Self:
        return replace(self, box=self.box.tile(outputs))

    def _first_empty(self) -> tuple[int, ...]:
        """Only windows that overhang can be empty, and each axis has few of those."""
        counts, numbers = self.mask.astype(np.int64), []
        for index, w in enumerate(self.windows):
            assert isinstance(w, Sliding)
            near = ceil_div(w.span, w.stride) + 1
            outputs = sorted({*range(w.count)[:near], *range(w.count)[-near:]})
            starts = np.array(outputs) * w.stride - w.before
            begin, end = (np.clip(-((starts - e) // w.dilation), 0, w.kernel) for e in (0, w.size))
            sums = np.insert(counts.cumsum(index), 0, 0, index)
            counts = sums.take(end, index) - sums.take(begin, index)
            numbers.append(outputs)
        first = np.argwhere(counts == 0)[:1].ravel()
        return tuple(outputs[n] for outputs, n in zip(numbers, first, strict=False))


def with_footprint(box: Pool, mask: Array | None) -> Pool | Footprint:
    return box if mask is None or mask.all() else Footprint(box, mask.tobytes())
