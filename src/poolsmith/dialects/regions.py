"""What the dialects' operators over boxes share."""

import math
from typing import Any

from poolsmith.core import checks
from poolsmith.core.errors import NoExactAnswerError, PoolingError
from poolsmith.core.regions import MOST_SAMPLES, Regions, Sampling
from poolsmith.dialects.definition import Call


def spatial_scale(value: Any) -> float:
    if not 0 < checks.real("spatial_scale", value) < math.inf:
        raise PoolingError(f"spatial_scale={value}: must be positive and finite")
    return float(value)


def sampling_ratio(value: Any, minimum: int) -> int:
    if checks.integer("sampling_ratio", value, minimum) > MOST_SAMPLES:
        raise PoolingError(f"sampling_ratio={value}: must be at most {MOST_SAMPLES:,}")
    return max(int(value), 0)


def over_boxes(
    name: str, call: Call, bins: tuple[int, ...], scale: float, sampling: Sampling | None = None
) -> Regions:
    if not call.others:
        raise NoExactAnswerError(
            f"{name} takes its windows from the boxes of each call, so a shape alone does not "
            "describe it: it runs only on arrays, on a CPU"
        )
    indexed = call.return_indices and sampling is None
    return Regions(name, call.shape, call.dtype, call.others, bins, scale, sampling, indexed)
