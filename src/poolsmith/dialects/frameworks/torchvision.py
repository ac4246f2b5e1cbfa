"""The pools of `torchvision.ops`, with boxes as rows of (batch index, x1, y1, x2, y2)."""

from dataclasses import dataclass
from typing import Any, ClassVar

from poolsmith.core import checks
from poolsmith.core.regions import Regions, Sampling
from poolsmith.dialects import regions
from poolsmith.dialects.definition import Call, Definition


@dataclass(frozen=True)
class RoiPool(Definition):
    dialect: ClassVar[str] = "torchvision"
    name: ClassVar[str] = "roi_pool"
    input_names: ClassVar[tuple[str, ...]] = ("input", "boxes")
    box_names: ClassVar[tuple[str, ...]] = input_names[1:]
    output_size: Any
    spatial_scale: float = 1.0

    def __post_init__(self) -> None:
        self._settings()

    def _settings(self) -> tuple[Any, ...]:
        bins = checks.per_axis("output_size", self.output_size, 2)
        return bins, regions.spatial_scale(self.spatial_scale)

    def describe(self, call: Call) -> Regions:
        return regions.over_boxes(self.name, call, *self._settings())


@dataclass(frozen=True)
class RoiAlign(RoiPool):
    name: ClassVar[str] = "roi_align"
    sampling_ratio: int = -1
    aligned: bool = False

    def _settings(self) -> tuple[Any, ...]:
        ratio = regions.sampling_ratio(self.sampling_ratio, -checks.LONGEST)
        return *super()._settings(), Sampling(ratio, checks.flag("aligned", self.aligned))


OPERATORS = (RoiAlign, RoiPool)
