"""The rules. Each proposes graphs round smaller pools; none is trusted until it is proven."""

from poolsmith.core.pool import Pool
from poolsmith.rewrite.rules import arithmetic, borders, cascades, layouts, sampling
from poolsmith.rewrite.rules.proposal import Rule, Trouble

_GENERAL: dict[str, Rule] = {
    "trim": borders.trim,
    "explicit padding": borders.explicit_padding,
    "constant map": arithmetic.constant_map,
    "cascade": cascades.cascade,
    "per-axis split": cascades.per_axis,
    "weighted halves": cascades.weighted_halves,
    "subsample": sampling.subsample,
    "border regions": borders.border_regions,
    "adaptive as slices": borders.adaptive_as_slices,
    "phases": sampling.phases,
    "phases by reshape": sampling.phases_by_reshape,
    "as 2-D": layouts.as_two_axes,
    "stacked taps": layouts.stack_taps,
    "refold": layouts.refold,
    "transpose": layouts.transpose,
    "Lp as an average": arithmetic.lp_as_average,
}


def rules_for(pool: Pool, trouble: Trouble) -> dict[str, Rule]:
    """The rules to try, by name. Most take a usual layout and no empty window for granted."""
    if not layouts.has_batch_and_channels(pool):
        return {"batch and channels": layouts.batch_and_channels}
    if any(windows.empty() for windows in pool.windows):
        return {"empty windows": borders.empty_windows}
    if len(pool.axes) == 1 and trouble.about("rank"):
        return {"as 2-D": layouts.as_two_axes}
    return _GENERAL
