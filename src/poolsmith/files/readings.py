"""What a file's axes are: as it names them, as its user does, or as they may be guessed."""

from dataclasses import replace
from string import ascii_uppercase
from typing import NamedTuple

from poolsmith.api.dimensions import UNKNOWN
from poolsmith.core.errors import PoolingError
from poolsmith.dialects.axes import check_layout, pooled_axes
from poolsmith.files.arrays import Stored
from poolsmith.files.meaning import Meaning, names_for

CODES = str.maketrans("DHWNB", "ZYXQQ")
_POOLED = {"Z": "D", "Y": "H", "X": "W"}


class AxisRoles(NamedTuple):
    codes: str
    """What each axis is, as in `Dimension.code`."""
    layout: str
    """A letter of its own for each axis. D, H and W are pooled."""

    @classmethod
    def of(cls, codes: str, pooled: str = "ZYX") -> "AxisRoles":
        """C and N are given out first, since other dialects know no other letters."""
        letters = {axis: _POOLED[code] for axis, code in enumerate(codes) if code in pooled}
        if "C" in codes or "S" in codes:
            letters[codes.index("C" if "C" in codes else "S")] = "C"
        for axis, code in enumerate(codes):
            taken = {*letters.values(), *"DHWZYX"}
            wishes = ("S" if code == "S" else "") + "NCTB" + ascii_uppercase
            letters.setdefault(axis, next((w for w in wishes if w not in taken), UNKNOWN))
        return cls(codes, "".join(letters[axis] for axis in range(len(codes))))


def canonical(layout: str) -> str:
    return layout.upper().translate(str.maketrans(_POOLED))


def is_tensors(layout: str) -> bool:
    """Whether it has only the frameworks' letters, and not those of files, such as TCZYX."""
    return set(layout) <= set("NCDHW")


def inferred(stored: Stored) -> list[AxisRoles]:
    """The likeliest first: with a depth, then as separate planes. Empty if nothing is space."""
    codes = stored.meaning.codes
    if not set(codes) & set("ZYX") or any(codes.count(code) > 1 for code in "ZYX"):
        return []
    known = codes.replace(UNKNOWN, "Q")
    depths = [a for a, code in enumerate(codes) if code == ("Z" if "Z" in codes else UNKNOWN)]
    deep = {axis: AxisRoles.of(f"{known[:axis]}Z{known[axis + 1 :]}") for axis in depths}
    flat = [AxisRoles.of(known, "YX")] if set(codes) & set("YX") else []
    thick = [reading for axis, reading in deep.items() if stored.shape[axis] > 1]
    return [*dict.fromkeys([*thick, *flat, *deep.values()])]


def require_one_depth(stored: Stored) -> None:
    codes, shape = stored.meaning.codes, stored.shape
    unnamed = [n for code, n in zip(codes, shape, strict=True) if code == UNKNOWN and n > 1]
    if len(unnamed) > 1 and "Z" not in codes:
        example = AxisRoles.of(codes.replace(UNKNOWN, "Q")).layout
        raise PoolingError(
            f"the file has shape {shape}, and does not say which of its axes of "
            f"{' and '.join(map(str, unnamed))} is depth, if any: name them with --layout, "
            f"such as {example} to pool each plane on its own"
        )


def named(stored: Stored, layout: str, option: str) -> AxisRoles:
    """The user's reading. `option` is where they gave it."""
    check_layout(layout)
    given, codes = layout.upper().translate(CODES), stored.meaning.codes
    if stored.picture and [c if c in "YX" else "" for c in given] != [
        c if c in "YX" else "" for c in codes
    ]:
        layouts = " or ".join(reading.layout for reading in inferred(stored))
        if layouts:
            raise PoolingError(
                f"{option} does not match the image: this image's layout is {layouts}"
            )
    pooled_axes(layout, stored.shape)
    # N and C say only that an axis is not pooled. The file may know better what it is.
    merged = "".join(
        own if (code == "Q" and own not in (*given, *"YX?")) or code + own == "CS" else code
        for code, own in zip(given, codes, strict=True)
    )
    return AxisRoles(merged, AxisRoles.of(given).layout)


def relabelled(meaning: Meaning, codes: str, layout: str | None) -> Meaning:
    """The file's meaning under a reading. A layout such as TCZYX gives names to an array."""
    spelt = layout is not None and not is_tensors(layout)
    names = meaning.names or (None,) * len(codes)
    if (meaning.tiff and not meaning.is_raster) or (spelt and not meaning.names):
        names = tuple(names_for(codes))
    dimensions = zip(meaning.dimensions, codes, names, strict=True)
    return replace(meaning, dimensions=tuple(replace(d, code=c, name=n) for d, c, n in dimensions))
