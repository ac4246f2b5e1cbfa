"""Pools over boxes. The boxes are an input, so one description serves any that come."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from poolsmith.core.dtypes import Array, DType, Shape, is_float, working_float
from poolsmith.core.errors import PoolingError
from poolsmith.core.pool import Spec

MOST_SAMPLES = 2**14
"""Of one bin, along one axis."""
FARTHEST = 2**30
"""Of a corner from the map's origin, in cells."""
INDEX_TYPE = np.dtype("int32")
FLOOR = float(np.finfo(np.float32).min)
"""A cell must exceed this to be the maximum of a bin of whole cells, so no NaN is."""


class Sampling(NamedTuple):
    """A grid of points in each bin, each interpolated from the four cells round it.

    A point more than one cell beyond the outermost centres counts as zero.
    """

    ratio: int
    """Points along each axis of a bin. 0 takes one for each cell that the bin spans."""
    aligned: bool
    """Whether centres lie at half cells. Otherwise at whole ones, and a box spans at least one."""
    maximum: bool = False
    """In place of the points' mean: the largest of all their weighted cells."""


@dataclass(frozen=True)
class Regions:
    """Inputs: a batch of maps, NCHW, and boxes. Output: each box cut into bins, each bin pooled.

    A box is a row (image, x1, y1, x2, y2), or its image is in a third input. Without a `sampling`
    it is rounded to whole cells, and a bin gives their maximum, or 0 if it has none.
    """

    name: str
    shape: Shape
    dtype: DType
    boxes: tuple[Spec, ...]
    bins: Shape
    scale: float
    """From the boxes' unit to cells."""
    sampling: Sampling | None
    indexed: bool = False
    """Whether each maximum's index in its plane is an output too: -1 where no cell gave one."""

    def __post_init__(self) -> None:
        if len(self.shape) != 4 or 0 in self.shape[2:]:
            raise PoolingError(
                f"x has shape {self.shape}: {self.name} needs (batch, channels, height, width), "
                "with at least one cell"
            )
        if not is_float(self.dtype):
            raise PoolingError(f"x has dtype {self.dtype}: {self.name} needs a float type")
        if self.indexed and math.prod(self.shape[2:]) > np.iinfo(INDEX_TYPE).max:
            raise PoolingError(f"x has shape {self.shape}: {INDEX_TYPE} cannot number its planes")
        (shape, _), *images = self.boxes
        if shape[1:] != (5 - len(images),):
            row = "x1, y1, x2, y2" if images else "batch index, x1, y1, x2, y2"
            raise PoolingError(f"the boxes have shape {shape}: each needs a row of ({row})")
        whole = images and (images[0].dtype.kind in "iu" or not shape[0])  # [] is float64
        if images and (images[0].shape != shape[:1] or not whole):
            raise PoolingError(
                f"the batch indices are {images[0].dtype} of shape {images[0].shape}: "
                f"they must be {shape[0]} integers, one for each box"
            )

    @property
    def count(self) -> int:
        return self.boxes[0].shape[0]

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return Spec(self.shape, self.dtype), *self.boxes

    @property
    def outputs(self) -> tuple[Spec, ...]:
        values = Spec((self.count, self.shape[1], *self.bins), self.dtype)
        return (values, Spec(values.shape, INDEX_TYPE)) if self.indexed else (values,)

    def placed(self, *boxes: Array) -> tuple[Array, Array]:
        """Each box's image, and its (top, left, height, width) in cells. Bad boxes are refused.

        The arithmetic is in the map's own precision, since rounding decides which cells are read.
        """
        images, corners = (boxes[1] if len(boxes) > 1 else boxes[0][:, 0]), boxes[0][:, -4:]
        real = working_float(self.dtype)
        with np.errstate(all="ignore"):
            places = np.multiply(corners[:, [1, 0, 3, 2]], self.scale, dtype=real, order="C")
            numbers = images.astype(np.int64)
        rule = f"its corners must be numbers, within {FARTHEST:,} cells of the map"
        _require(abs(places) <= FARTHEST, corners, rule)
        known = (numbers == images) & (numbers.view(np.uint64) < self.shape[0])
        _require(known, images, f"a batch index must be whole, from 0 to {self.shape[0] - 1}")
        starts, lengths = places[:, :2], places[:, 2:]
        if self.sampling is None:
            places[...] = np.trunc(places.astype(float) + np.copysign(0.5, places))
            np.maximum(lengths - starts + 1, 1, out=lengths)
            return numbers, places
        if self.sampling.aligned:
            places -= 0.5
        lengths -= starts
        if not self.sampling.aligned:
            np.maximum(lengths, 1, out=lengths)
        if not self.sampling.ratio:
            rule = f"a bin may take at most {MOST_SAMPLES:,} samples along an axis"
            _require(lengths <= np.multiply(self.bins, MOST_SAMPLES), corners, rule)
        return numbers, places

    def refused_by(self, reader: str) -> PoolingError:
        return PoolingError(f"{self.name} is not offered by {reader}")


def _require(holds: Array, values: Array, rule: str) -> None:
    if not holds.all():
        box = np.argwhere(~holds)[0, 0]
        raise PoolingError(f"box {box} has {values[box].tolist()}: {rule}")


@dataclass(frozen=True)
class RegionsGradient:
    """Inputs: x, the boxes, and a gradient for the values, with any indices. Output: x's."""

    forward: Regions

    def __post_init__(self) -> None:
        if self.forward.sampling and self.forward.sampling.maximum:
            raise PoolingError(f"{self.forward.name} has a gradient only where it averages")

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return *self.forward.inputs, *self.forward.outputs

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return self.forward.inputs[:1]

    def check_indices(self, indices: Array) -> None:
        cells = math.prod(self.forward.shape[2:])
        if indices.size and not -1 <= indices.min() <= indices.max() < cells:
            wrong = indices.min() if indices.min() < -1 else indices.max()
            raise PoolingError(f"indices holds {wrong}, out of range: from -1 to {cells - 1}")
