"""The quantities of astropy and pint, which keep their units."""

from typing import Any

from poolsmith.api import effects, intake
from poolsmith.api.carriers import Runner
from poolsmith.api.effects import Effect
from poolsmith.core.errors import PoolingError


def pooled(run: Runner, definition: Any, x: Any, *others: Any) -> list[Any]:
    is_pint = intake.is_instance(x, "pint", "Quantity")
    cells, unit = (x.magnitude, x.units) if is_pint else (x.value, x.unit)
    values, *indices = run(definition, cells, *others)
    effect = effects.effect_of(definition, effects.outline(definition, x.shape, cells.dtype))
    if not effect.keeps_range:
        # Degrees Celsius and magnitudes have differences, in another unit, and no sums.
        one = type(x)(1.0, unit)
        step = one - one
        step = step.units if is_pint else step.unit
        if step != unit and not effect.is_spread:
            raise PoolingError(f"x is in {unit}, which {definition.name} cannot add up: convert it")
        unit = step**2 if effect is Effect.VARIANCE else step
    return [type(x)(values, unit) if is_pint else values << unit, *indices]
