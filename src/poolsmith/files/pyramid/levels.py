"""The levels of a pyramid: by how much each axis shrinks, and the pool that makes each."""

import math
from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from poolsmith.api.sampling import Sampling
from poolsmith.core import checks
from poolsmith.core.dtypes import Shape
from poolsmith.core.errors import PoolingError
from poolsmith.core.windows import ceil_div
from poolsmith.dialects.registry import define
from poolsmith.files import units
from poolsmith.files.meaning import Meaning
from poolsmith.files.pyramid.grid import CHUNK_SIDES

METHODS = {"mean": "avg_pool", "max": "max_pool", "mode": "mode_pool", "median": "median_pool"}


class Level(NamedTuple):
    shape: Shape
    factors: Shape
    """From level 0, along each axis."""
    meaning: Meaning


def read_factors(text: str) -> dict[str, int]:
    """By the axes' codes, from `z=1,y=2,x=2`."""
    pairs = [part.partition("=")[::2] for part in text.upper().replace(" ", "").split(",")]
    factors = {
        code: int(n) for code, n in pairs if code in [*"ZYX"] and n.isdecimal() and len(n) < 9
    }
    if len(factors) < len(pairs) or 0 in factors.values():
        raise PoolingError(
            f"--factors {text!r}: give z, y or x one whole number from 1, as in z=1,y=2,x=2"
        )
    return factors


def planned(
    shape: Shape,
    meaning: Meaning,
    space: Sequence[int],
    given: Mapping[str, int],
    count: int | None,
    depth_is_known: bool = True,
) -> list[Level]:
    """`space` lists the axes that may shrink."""
    codes = {meaning.codes[axis]: axis for axis in space}
    if absent := [code.lower() for code in given if code not in codes and given[code] > 1]:
        raise PoolingError(f"--factors: the input has no axis {absent[0]} of space")
    shrinking = [axis for code, axis in codes.items() if given.get(code) != 1]
    if not shrinking:
        raise PoolingError("--factors: every factor is 1, so no level would be smaller")
    levels = [Level(shape, (1,) * len(shape), meaning)]
    while any(levels[-1].shape[axis] > 1 for axis in shrinking):
        last = levels[-1]
        step = dict.fromkeys(codes, 2)
        if "Z" in codes:
            has_plane = any(last.shape[axis] > 1 for axis in shrinking if axis != codes["Z"])
            waits = has_plane and depth_is_known and _is_coarse(last.meaning)
            step["Z"] = 1 if waits else 2
        step |= given
        step |= {"Z": 1} if "Z" in codes and last.shape[codes["Z"]] == 1 else {}
        levels.append(after(last, step))
    if count is None:
        side = CHUNK_SIDES[len(space)]
        small = [max(level.shape[axis] for axis in shrinking) <= side for level in levels]
        return levels[: max(small.index(True) + 1, 2)]
    if checks.integer("--levels", count) > len(levels):
        raise PoolingError(
            f"--levels {count}: shape {shape} has at most {len(levels)}, level 0 included"
        )
    return levels[:count]


def after(level: Level, step: Mapping[str, int]) -> Level:
    """The next level, for a factor by each axis's code."""
    factors = [step.get(code, 1) for code in level.meaning.codes]
    return Level(
        tuple(map(ceil_div, level.shape, factors)),
        tuple(map(math.prod, zip(level.factors, factors, strict=True))),
        level.meaning.sampled([Sampling.by(factor) for factor in factors]),
    )


def step_between(above: Level, below: Level) -> Shape:
    return tuple(new // old for old, new in zip(above.factors, below.factors, strict=True))


def _is_coarse(meaning: Meaning) -> bool:
    """Whether a cell is at least twice as deep as it is wide."""
    axes = [meaning.along(code) for code in "ZYX"]
    found = [units.find(axis.unit) for axis in axes]
    scales = [unit.size for unit in found if unit] if all(found) else repeat(1.0)
    depth, *sides = (abs(axis.step or 1) * s for axis, s in zip(axes, scales, strict=False))
    return depth >= 2 * max(sides) * (1 - 1e-9)


def pool_of(template: Any, shape: Shape, factors: Shape) -> Any:
    """The template's reduction over blocks of these sides. An odd edge is a smaller block."""
    sides = [min(factors[axis], shape[axis]) for axis in template.axis]
    padding = [(0, -shape[axis] % side) for axis, side in zip(template.axis, sides, strict=True)]
    return define(
        "array", template.name, (), template.attributes | {"kernel": sides, "padding": padding}
    )


def template_of(method: str, space: Sequence[int]) -> Any:
    uncounted = {"count_include_pad": False} if method == "mean" else {}
    return define("array", METHODS[method], (1,), {"axis": space, **uncounted})
