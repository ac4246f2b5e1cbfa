"""What a file says about its cells, in no one format's terms, and how pooling changes that."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from poolsmith.api.dimensions import UNKNOWN
from poolsmith.api.sampling import Sampling
from poolsmith.core.dtypes import DType
from poolsmith.files.place import Place

_NOT_TEXT = re.compile(r"[^\t\n\r\x20-\x7e\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


@dataclass(frozen=True)
class Dimension:
    """One axis of a file."""

    code: str = UNKNOWN
    """As `api.dimensions` lists them. Any other letter is known not to be space."""
    name: str | None = None
    step: float | None = None
    unit: str | None = None
    origin: float | None = None
    """The centre of the first cell, in `unit`."""

    def sampled(self, sampling: Sampling) -> "Dimension":
        if self.step is None:
            return self
        origin = None if self.origin is None else self.origin + sampling.shift * self.step
        return replace(self, step=self.step * sampling.factor, origin=origin)


@dataclass(frozen=True)
class Colour:
    """What a pixel's samples mean, by the names of TIFF's tags."""

    photometric: str = "minisblack"
    samples: int = 1
    extras: tuple[int, ...] | None = None
    palette: Any = None
    profile: bytes | None = None
    opacity: bytes | None = None
    """Of a PNG's first palette entries."""

    @classmethod
    def usual(cls, samples: int) -> "Colour":
        """Grey or RGB, with or without alpha."""
        alpha = (2,) if samples in (2, 4) else None
        return cls("rgb" if samples in (3, 4) else "minisblack", samples, alpha)

    @property
    def cmyk(self) -> bool:
        return self.photometric == "separated"

    @property
    def has_alpha(self) -> bool:
        """Whether its last sample is an alpha by which the others are not yet multiplied."""
        return self.extras is not None and self.extras[-1:] == (2,)

    def has_palette_for(self, dtype: DType) -> bool:
        entries = None if self.palette is None else self.palette.shape[1]
        return (self.samples, dtype.kind, entries) == (1, "u", 256**dtype.itemsize)


class Band(NamedTuple):
    """Of a raster, in GDAL's terms."""

    name: str | None = None
    unit: str | None = None
    kind: str = "undefined"
    tags: Mapping[str, str] = {}


@dataclass(frozen=True)
class TiffStyle:
    """What a TIFF output takes over from a TIFF input."""

    flavour: Literal["plain", "imagej", "ome", "gdal"] = "plain"
    planes_at: int | None = None
    """If each sample has a plane of its own: their axis in the file, counted from the end."""
    imagej: Mapping[str, Any] = field(default_factory=dict)
    compression: str = "none"
    predictor: int = 1
    tile: tuple[int, int] | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    """GDAL's metadata."""


@dataclass(frozen=True)
class Meaning:
    dimensions: tuple[Dimension, ...]
    missing: tuple[float, ...] = ()
    """The values that mark a cell as missing. NaN comes last."""
    masked: bool = False
    """Whether its blocks are masked arrays, which hide more cells than those."""
    masked_by_band: bool = False
    """Whether each band has gaps of its own, which a GeoTIFF's one mask cannot say."""
    packing: tuple[tuple[float, float], ...] = ()
    """The scale and offset that turn stored numbers into values: for all bands, or for each."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Those of the CF conventions that describe the values, such as units."""
    channels: tuple[Mapping[str, str], ...] = ()
    """OME's attributes of each channel."""
    bands: tuple[Band, ...] = ()
    labels: bool = False
    colour: Colour | None = None
    place: Place | None = None
    tiff: TiffStyle | None = None

    @property
    def codes(self) -> str:
        return "".join(dimension.code for dimension in self.dimensions)

    @property
    def names(self) -> tuple[str | None, ...] | None:
        names = tuple(dimension.name for dimension in self.dimensions)
        return names if any(names) else None

    @property
    def is_raster(self) -> bool:
        return self.tiff is not None and self.tiff.flavour == "gdal"

    @property
    def alpha_axis(self) -> int | None:
        has_alpha = self.colour is not None and self.colour.has_alpha and "S" in self.codes
        return self.codes.index("S") if has_alpha else None

    def along(self, code: str) -> Dimension:
        return next((d for d in self.dimensions if d.code == code), Dimension(code))

    def sampled(self, samplings: Sequence[Sampling]) -> "Meaning":
        """Of the result, given a sampling for each axis."""
        by_code = dict(zip(self.codes, samplings, strict=True))
        place = self.place and self.place.sampled(*(by_code.get(c, Sampling()) for c in "XY"))
        dimensions = tuple(map(Dimension.sampled, self.dimensions, samplings))
        channels = () if by_code.get("C", Sampling()) != Sampling() else self.channels
        return replace(self, dimensions=dimensions, place=place, channels=channels)

    def without_places(self) -> "Meaning":
        dimensions = tuple(Dimension(d.code, d.name) for d in self.dimensions)
        return replace(self, dimensions=dimensions, place=None)

    def without_values(self, keep_missing: bool = False) -> "Meaning":
        """For numbers that have the cells' places, and are not in their units."""
        tiff = self.tiff and replace(self.tiff, imagej={})
        if not keep_missing:
            return Meaning(self.dimensions, place=self.place, tiff=tiff)
        bands = tuple(band._replace(unit=None) for band in self.bands)
        return replace(self, packing=(), attributes={}, bands=bands, tiff=tiff)

    def facts(self) -> list[str]:
        """What a format may be unable to hold, by the names that a note gives them."""
        return [fact for fact, is_stated in FACTS.items() if is_stated(self)]


FACTS: dict[str, Callable[[Meaning], object]] = {
    "cell sizes": lambda m: any(dimension.step for dimension in m.dimensions),
    "georeferencing": lambda m: m.place,
    "mask": lambda m: m.masked and not m.missing,
    "missing value": lambda m: m.missing,
    "packing": lambda m: len(m.packing) == 1,
    "packing by band": lambda m: len(m.packing) > 1,
    "units": lambda m: "units" in m.attributes,
    "channel names": lambda m: any("Name" in channel for channel in m.channels),
    "band names": lambda m: any(band.name for band in m.bands),
    "palette": lambda m: m.colour and m.colour.palette is not None,
    "white as zero": lambda m: m.colour and m.colour.photometric == "miniswhite",
}


def names_for(codes: str) -> list[str]:
    """Names for axes that have only codes. No two are the same."""
    letters = (codes if "C" in codes else codes.replace("S", "C")).lower().replace(UNKNOWN, "q")
    return [f"{letter}{letters[:i].count(letter) or ''}" for i, letter in enumerate(letters)]


def as_text(value: Any) -> Any:
    """With U+FFFD for whatever XML, JSON or UTF-8 cannot hold, in any string within it."""
    if isinstance(value, Mapping):
        return {as_text(key): as_text(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return list(map(as_text, value))
    return _NOT_TEXT.sub("\N{REPLACEMENT CHARACTER}", value) if isinstance(value, str) else value
