"""Rules that trade a divisor or a norm for arithmetic on floats."""

import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from poolsmith.core.dtypes import is_float, working_float
from poolsmith.core.pool import Pool
from poolsmith.core.reductions import Mean, Norm
from poolsmith.core.windows import Sliding
from poolsmith.rewrite.graph import Graph
from poolsmith.rewrite.rules.proposal import BrokenLimits, Pending, Sketch, is_padded, slidings
from poolsmith.rewrite.steps import Cast, Power

# A map is stored in the model, a factor for each output; border regions suit longer axes.
_LONGEST_MAP = 2**14


def constant_map(pool: Pool, broken: BrokenLimits) -> Iterator[Graph]:
    """Average with another divisor, and multiply by the ratio of the two."""
    windows = slidings(pool)
    if not (windows and isinstance(pool.reduction, Mean) and is_float(pool.dtype)):
        return
    choices = [[replace(w, counted=(-w.before, w.size + w.after)) for w in windows]]
    if broken.include("divisor", "padding") and any(map(is_padded, windows)):
        choices.append([replace(w, counted=(0, w.size)) for w in windows])
    for others in choices:
        pairs = zip(pool.axes, windows, others, strict=True)
        factors = {axis: _ratios(w, other, pool.divisor is None) for axis, w, other in pairs}
        if not all(factors.values()):
            continue
        sketch = Sketch(pool)
        (mean,) = sketch.pool(0, replace(pool, divisor=None, limits=None), others)
        scaled = sketch.scale(mean, factors, Fraction(1, pool.divisor or 1))
        if scaled != mean or pool.divisor is not None:
            yield sketch.graph(sketch.clamp(scaled, pool))


def _ratios(w: Sliding, other: Sliding, divides: bool) -> list[Fraction]:
    """Each output's factor; one, if they are all alike; none, if there are too many."""
    alike = other.constant_divisor() and (w.constant_divisor() or not divides)
    count = 1 if alike else w.count
    if count > _LONGEST_MAP:
        return []
    return [Fraction(other.divisor(o), w.divisor(o) if divides else 1) for o in range(count)]


def lp_as_average(pool: Pool, broken: BrokenLimits) -> Iterator[Graph]:
    """Raise to the power p, average, undo the division, and take the root."""
    norm = pool.reduction
    if not (isinstance(norm, Norm) and is_float(pool.dtype) and math.isfinite(norm.p)):
        return
    sketch, wide = Sketch(pool), working_float(pool.dtype)
    x = 0 if wide == pool.dtype else sketch.add(Cast(wide), 0)
    x = sketch.add(Power(norm.p, norm.absolute), x)
    (x,) = sketch.pool(x, replace(pool, reduction=Mean(), limits=None), pool.windows)
    x = sketch.add(Power(norm.p, root=True), sketch.scale(x, {}, Fraction(norm.gain)))
    x = x if wide == pool.dtype else sketch.add(Cast(pool.dtype), x)
    yield sketch.graph(sketch.clamp(x, pool))


def in_float32(pool: Pool, broken: BrokenLimits) -> Iterator[Graph]:
    """Widen a half type, for a target that withholds some steps from it."""
    sketch, wide = Sketch(pool), working_float(pool.dtype)
    if is_float(pool.dtype) and wide != pool.dtype and not broken.include("dtype"):
        x = sketch.add(Cast(wide), 0)
        y, *indices = sketch.add_all(Pending(replace(pool, dtype=wide)), x)
        yield sketch.graph(sketch.add(Cast(pool.dtype), y), *indices)
