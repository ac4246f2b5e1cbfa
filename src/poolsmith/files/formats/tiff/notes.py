"""What ImageJ and OME note in a TIFF, and GDAL's tags on a stack, as a `Meaning` and back."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree

from poolsmith.core.dtypes import Shape
from poolsmith.files import units
from poolsmith.files.meaning import Dimension, Meaning, TiffStyle, as_text

GDAL_METADATA, GDAL_NODATA = 42112, 42113
_RESOLUTION_UNITS = {2: "inch", 3: "centimeter", 4: "millimeter", 5: "micrometer"}
_IMAGEJ_UNITS = {"X": "unit", "Y": "yunit", "Z": "zunit", "T": "tunit"}
_IMAGEJ_STEPS = {"Z": "spacing", "T": "finterval"}
_IMAGEJ_KEPT = {"mode", "min", "max", "loop", "fps", "vunit", "Info", "LUTs", "Ranges", "cf"}
_IMAGEJ_KEPT |= {f"c{term}" for term in range(5)}  # of cf, the function that calibrates values
_OME_STEPS = {**{code: f"PhysicalSize{code}" for code in "ZYX"}, "T": "TimeIncrement"}


def _positive(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and 0 < value < math.inf else None


def with_resolution(meaning: Meaning, tags: Any, notes: Mapping[str, Any]) -> Meaning:
    """From the resolution tags, and from ImageJ's keys, which tifffile's users write too."""
    steps = {code: _positive(notes.get(key)) for code, key in _IMAGEJ_STEPS.items()}
    unit = notes.get("unit") or _RESOLUTION_UNITS.get(tags.valueof("ResolutionUnit", 2))
    for code in "YX":
        pixels, length = tags.valueof(f"{code}Resolution", (0, 0))[:2]
        steps[code] = length / pixels if pixels and length and (unit or pixels != length) else None
    if notes.get("unit"):  # ImageJ leaves out a spacing of 1
        steps["Z"] = steps["Z"] or 1.0

    def placed(dimension: Dimension) -> Dimension:
        code = dimension.code
        if not (step := steps.get(code)):
            return dimension
        default = "sec" if code == "T" else notes.get("unit") if code == "Z" else unit
        spelling = notes.get(_IMAGEJ_UNITS[code], default)
        # ImageJ's origin is in pixels, from the first one's corner.
        pixels = notes.get(f"{code.lower()}origin")
        origin = (0.5 - pixels) * step if isinstance(pixels, int | float) else None
        return replace(dimension, step=step, unit=spelling and str(spelling), origin=origin)

    return replace(meaning, dimensions=tuple(map(placed, meaning.dimensions)))


def resolution_options(meaning: Meaning, flavour: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The reverse: options for tifffile, and the keys of the description."""
    rows, columns = meaning.along("Y"), meaning.along("X")
    options: dict[str, Any] = {}
    notes: dict[str, Any] = {}
    tagged: str | None = None
    if rows.step and columns.step:
        steps, unit = [abs(columns.step), abs(rows.step)], units.find(columns.unit)
        if flavour == "ome" and unit and rows.unit == columns.unit:  # for readers without OME
            steps, tagged = [step * unit.size * 100 for step in steps], "centimeter"
        elif flavour == "plain" and columns.unit in _RESOLUTION_UNITS.values():
            tagged = columns.unit
        # A resolution is a ratio of 32-bit numbers.
        options["resolution"] = [min(1 / step, 2**32 - 1) for step in steps]
        options["resolutionunit"] = tagged or "none"
    for code, key in _IMAGEJ_UNITS.items():
        dimension = meaning.along(code)
        if not dimension.step:
            continue
        if code in _IMAGEJ_STEPS:
            notes[_IMAGEJ_STEPS[code]] = dimension.step
        if dimension.origin is not None:
            notes[f"{code.lower()}origin"] = 0.5 - dimension.origin / dimension.step
        if dimension.unit and not (tagged and code in "YX") and dimension.unit != notes.get("unit"):
            notes[key] = dimension.unit
    for key in notes.keys() & _IMAGEJ_UNITS.values():
        notes[key] = escaped(notes[key])
    return options, notes


def escaped(text: str) -> str:
    """ImageJ's own way with letters beyond ASCII."""
    return "".join(c if " " <= c <= "~" else f"\\u{ord(c):04X}" for c in text)


def with_imagej(meaning: Meaning, notes: Mapping[str, Any]) -> Meaning:
    kept = {key: value for key, value in notes.items() if key in _IMAGEJ_KEPT}
    linear = ((notes.get("c1", 1), notes.get("c0", 0)),) if notes.get("cf") == 0 else ()
    style = replace(meaning.tiff or TiffStyle(), flavour="imagej", imagej=kept)
    return replace(meaning, tiff=style, packing=linear)


def with_ome(meaning: Meaning, xml: str, number: int) -> Meaning:
    """`number` counts the images that have cells in the file."""
    described = ElementTree.fromstring(xml).iterfind("{*}Image/{*}Pixels")
    pixels = [p for p in described if p.find("{*}TiffData") is not None][number]
    planes = [plane.attrib for plane in pixels.iterfind("{*}Plane")]
    first = min(planes, key=lambda p: [int(p.get(f"The{c}", 0)) for c in "ZTC"], default={})

    def placed(dimension: Dimension) -> Dimension:
        key = _OME_STEPS.get(dimension.code, "")
        if not (step := _positive(float(pixels.get(key, 0)))):
            return dimension
        spelling = pixels.get(f"{key}Unit", "s" if dimension.code == "T" else "µm")
        position = f"Position{dimension.code}"
        unit, stage_unit = units.find(spelling), units.find(first.get(f"{position}Unit"))
        origin = None
        if position in first and unit and stage_unit:
            origin = float(first[position]) * (stage_unit.size / unit.size)
        return replace(dimension, step=step, unit=spelling, origin=origin)

    return replace(
        meaning,
        dimensions=tuple(map(placed, meaning.dimensions)),
        channels=tuple(dict(channel.attrib) for channel in pixels.iterfind("{*}Channel")),
        tiff=replace(meaning.tiff or TiffStyle(), flavour="ome"),
    )


def ome_notes(meaning: Meaning, codes: str, shape: Shape) -> dict[str, Any]:
    """As tifffile's `metadata`, for a file with these axes."""
    lengths = dict(zip(codes, shape, strict=True))
    notes: dict[str, Any] = {}
    if len(meaning.channels) == lengths.get("C", 1):
        notes["Channel"] = as_text(list(meaning.channels))
    paged = codes[: codes.index("Y")].replace("S", "")
    planes: list[dict[str, Any]] = [{} for _ in range(math.prod(lengths[c] for c in paged))]
    for code, key in _OME_STEPS.items():
        dimension = meaning.along(code)
        if not dimension.step:
            continue
        unit = units.find(dimension.unit)
        notes[key] = abs(dimension.step)
        if unit or code != "T":  # a size without a unit would be read as micrometres
            notes[f"{key}Unit"] = unit.symbol if unit else "reference frame"
        if unit and dimension.origin is not None and code != "T":
            run = math.prod(lengths[c] for c in paged.partition(code)[2])
            for number, plane in enumerate(planes):
                cell = number // run % lengths[code] if code in paged else 0
                plane[f"Position{code}"] = dimension.origin + cell * dimension.step
                plane[f"Position{code}Unit"] = unit.symbol
    return notes | ({"Plane": planes} if planes[0] else {})


def with_gdal(meaning: Meaning, tags: Any) -> Meaning:
    """GDAL itself reads only one page, so `gdal_tags` are read back here."""
    if text := tags.valueof(GDAL_NODATA):
        meaning = replace(meaning, missing=(_number(text),))
    try:
        root = ElementTree.fromstring(tags.valueof(GDAL_METADATA) or "<none/>")
    except ElementTree.ParseError as error:
        raise ValueError(f"its GDAL_METADATA is damaged ({error})") from error
    said = {(item.get("role"), int(item.get("sample", 0))): item.text for item in root}
    packing = tuple(
        (float(said.get(("scale", n)) or 1), float(said.get(("offset", n)) or 0))
        for n in range(meaning.colour.samples if meaning.colour else 1)
    )
    if set(packing) != {(1, 0)}:
        meaning = replace(meaning, packing=packing if len(set(packing)) > 1 else packing[:1])
    units = said.get(("unittype", 0))
    return replace(meaning, attributes={"units": units}) if units else meaning


def gdal_tags(meaning: Meaning, samples: int) -> Iterator[Any]:
    """As tifffile's `extratags`."""
    if meaning.missing:
        yield GDAL_NODATA, "s", 0, repr(meaning.missing[0]).removesuffix(".0"), False
    root = ElementTree.Element("GDALMetadata")
    is_imagejs = meaning.tiff is not None and "cf" in meaning.tiff.imagej
    for sample in range(samples):
        said = {"unittype": meaning.attributes.get("units")}
        if meaning.packing and not is_imagejs:
            said["scale"], said["offset"] = meaning.packing[sample % len(meaning.packing)]
        for role, value in said.items():
            if value is not None:
                item = {"name": role.upper(), "sample": str(sample), "role": role}
                ElementTree.SubElement(root, "Item", item).text = as_text(str(value))
    if len(root):
        yield GDAL_METADATA, "s", 0, ElementTree.tostring(root, "unicode").encode(), True


def _number(text: str) -> float:
    """Integers stay exact, and some writers put a comma for the point."""
    try:
        return int(text) if text.lstrip("+-").isdecimal() else float(text.replace(",", "."))
    except ValueError:
        raise ValueError(f"its GDAL_NODATA, {text!r}, is not a number") from None
