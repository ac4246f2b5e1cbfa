"""AMD MIOpen's pooling descriptor."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, ClassVar

import numpy as np

from poolsmith.core import checks
from poolsmith.core.dtypes import finite_range, is_float
from poolsmith.core.errors import PoolingError
from poolsmith.core.pool import Numbering, Pool
from poolsmith.core.reductions import Max, Mean
from poolsmith.core.windows import Sliding, ceil_div, sliding
from poolsmith.dialects import common
from poolsmith.dialects.common import Axis
from poolsmith.dialects.definition import Attributes, Call, Definition, Workspace

_PADDING_MODES = ("default", "same", "valid")
_ALIGNMENTS = {"HIP": 1, "OpenCL": 256}


@dataclass(frozen=True)
class Pooling(Definition):
    dialect: ClassVar[str] = "miopen"
    name: ClassVar[str] = "Pooling"
    mode: str
    lens: Any
    pads: Any = 0
    strides: Any = 1
    padding_mode: str = "default"
    index_type: str = "uint8"
    index_mode: str | None = None
    layout: str | None = None

    def __post_init__(self) -> None:
        checks.choice("mode", self.mode, ("max", "average", "average_inclusive"))
        checks.choice("padding_mode", self.padding_mode, _PADDING_MODES)
        checks.choice("index_type", self.index_type, ("uint8", "uint16", "uint32", "uint64"))
        if self.index_mode is not None:
            checks.choice("index_mode", self.index_mode, ("mask", "image"))
        if self.layout is not None:
            checks.choice("layout", self.layout, ("NCHW", "NHWC", "NCDHW", "NDHWC"))
        self._axes(self._ranks[0])

    @property
    def _ranks(self) -> list[int]:
        if self.layout:
            return [len(self.layout) - 2]
        lists = [len(v) for v in (self.lens, self.pads, self.strides) if checks.is_sequence(v)]
        if lists and lists[0] not in (2, 3):
            raise PoolingError(
                f"lens={self.lens}, pads={self.pads}, strides={self.strides}: each needs 2 or 3 "
                "entries, as MIOpen pools in 2-D and 3-D"
            )
        return lists[:1] or [2, 3]

    @property
    def _transposes(self) -> bool:
        return self.layout in ("NHWC", "NDHWC")

    def _axes(self, rank: int) -> list[Axis]:
        pads = [(pad, pad) for pad in common.entries("pads", self.pads, rank, minimum=0)]
        kernels, strides = (common.entries(n, getattr(self, n), rank) for n in ("lens", "strides"))
        return list(map(Axis, kernels, strides, pads))

    def _windows(self, axis: Axis, size: int) -> Sliding:
        count = {
            "default": (size + sum(axis.pads) - axis.kernel) // axis.stride + 1,
            "same": ceil_div(size, axis.stride),
            "valid": ceil_div(size - axis.kernel + 1, axis.stride),
        }[self.padding_mode]
        inclusive = self.mode == "average_inclusive"
        return sliding(size, *axis, divisor="kernel" if inclusive else "valid", count=max(count, 1))

    def _numbering(self, windows: Sequence[Sliding]) -> Numbering:
        in_window = self.index_mode == "mask" if self.index_mode else len(windows) == 2
        numbering = Numbering("window" if in_window else "plane", np.dtype(self.index_type))
        cells = math.prod(w.kernel if in_window else w.size for w in windows)
        if (reserved := finite_range(numbering.dtype)[1]) <= cells and self.mode == "max":
            raise PoolingError(
                f"index_type={self.index_type!r} is too narrow for a {numbering.scope} of {cells} "
                f"cells: MIOpen reserves the largest value, {reserved}, which must be above that"
            )
        return numbering

    def describe(self, call: Call) -> Pool:
        last = self._transposes
        places, sizes = common.spatial(self.name, call.shape, self._ranks, channels_last=last)
        windows = tuple(map(self._windows, self._axes(len(sizes)), sizes))
        lowest, is_max = finite_range(call.dtype)[0], self.mode == "max"
        return Pool(
            call.shape,
            call.dtype,
            places,
            windows,
            Max("skip") if is_max else Mean(),
            numbering=self._numbering(windows) if call.return_indices else None,
            rounding=call.rounding("even"),
            limits=common.from_lowest_finite(call.dtype) if is_max else None,
            empty=lowest if is_max else call.zero,
        )

    def caveats(self, call: Call) -> Iterator[str]:
        if call.return_indices and is_float(call.dtype):
            yield "indices: MIOpen gives 0 for a window of only NaN or -inf"

    def fault(self, call: Call) -> str | None:
        pool = self.describe(call)
        for axis, windows in zip(self._axes(len(pool.axes)), pool.windows, strict=True):
            pads = {"default": sum(axis.pads), "valid": 0}.get(self.padding_mode, math.inf)
            if axis.kernel > windows.size + pads:
                return "MIOpen's output size can wrap around for a window longer than its axis"
        return None

    def notes(self, call: Call) -> Iterator[tuple[str, str]]:
        for backend, alignment in _ALIGNMENTS.items():
            size = self.workspace(call, alignment)
            yield "workspace", f"{backend}: {size} bytes reported, {size.sufficient} sufficient"

    def workspace(self, call: Call, alignment: int) -> Workspace:
        checks.integer("alignment", alignment)
        shape = self.describe(call).output_shape
        outputs = math.prod(shape)
        main = outputs * np.dtype(self.index_type).itemsize if self.mode == "max" else 0
        # MIOpen tells the layout from the output's strides, which one cell a sample leaves alike.
        if not self._transposes or math.prod(shape[1:]) == 1:
            return Workspace(main, main)
        y, x = outputs * call.dtype.itemsize, math.prod(call.shape) * call.dtype.itemsize

        def total(room_for_input: int) -> int:
            return sum(ceil_div(n, alignment) * alignment for n in (main, room_for_input)) + y

        return Workspace(total(2 * y), total(x))

    @classmethod
    def spellings(cls, pool: Pool, axes: Sequence[Axis]) -> Iterator[Attributes]:
        modes = {Max: ["max"], Mean: ["average", "average_inclusive"]}.get(type(pool.reduction), [])
        by_plane = pool.numbering and pool.numbering.scope != "window"
        for padding_mode, mode in product(_PADDING_MODES, modes if len(axes) in (2, 3) else []):
            yield {
                "mode": mode,
                "lens": [axis.kernel for axis in axes],
                "pads": [axis.pads[0] for axis in axes],
                "strides": [axis.stride for axis in axes],
                "padding_mode": padding_mode,
                **({"index_type": "uint64", "index_mode": "image"} if by_plane else {}),
            }


OPERATORS = (Pooling,)
