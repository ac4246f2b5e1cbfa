"""A raster's place on the Earth, in GDAL's terms, and that of its pooled pixels."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from poolsmith.api.sampling import Sampling, geotransform


@dataclass(frozen=True)
class Place:
    crs: str | None = None
    """As well-known text."""
    transform: tuple[float, ...] | None = None
    points: tuple[tuple[float, ...], ...] = ()
    """Control points: a row and a column, from the raster's corner, and their x, y and z."""
    model: Mapping[str, str] = field(default_factory=dict)
    """A satellite's RPC model."""
    unit: str | None = None

    @property
    def is_upright(self) -> bool:
        """Whether its rows and columns each have coordinates of their own."""
        return self.transform is not None and self.transform[2] == self.transform[4] == 0

    def centres(self, code: str) -> tuple[float, float]:
        """Of an upright raster, along X or Y: the first pixel's centre, and the step."""
        assert self.transform is not None
        corner, step = self.transform[:2] if code == "X" else self.transform[3::2]
        return corner + step / 2, step

    def sampled(self, columns: Sampling, rows: Sampling) -> "Place":
        points = tuple(
            ((row - rows.edge) / rows.factor, (column - columns.edge) / columns.factor, *where)
            for row, column, *where in self.points
        )
        model = dict(self.model)
        for name, (factor, shift) in (("LINE", rows), ("SAMP", columns)) if model else ():
            # It counts from the first pixel's centre, and a unit may follow each number.
            offset, scale = (float(model[f"{name}_{key}"].split()[0]) for key in ("OFF", "SCALE"))
            model[f"{name}_OFF"] = repr((offset - shift) / factor)
            model[f"{name}_SCALE"] = repr(scale / factor)
        transform = self.transform and geotransform(self.transform, columns, rows)
        return replace(self, transform=transform, points=points, model=model)
