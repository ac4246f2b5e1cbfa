"""The rules. Each proposes graphs round smaller pools; none is trusted until it is proven."""

from poolsmith.core.pool import Pool
from poolsmith.rewrite.rules import (
    arithmetic,
    borders,
    cascades,
    channels,
    layouts,
    pieces,
    sampling,
    taps,
)
from poolsmith.rewrite.rules.proposal import BrokenLimits, Rule, rounds

__all__ = ["NAMES", "rules_for"]

_FIRST: dict[Rule, str] = {
    layouts.batch_and_channels: "batch and channels",
    channels.as_rows: "channels as rows",
    channels.as_convolution: "channels by convolution",
    channels.by_halves: "channels by halves",
    borders.empty_windows: "empty windows",
    arithmetic.lp_as_average: "Lp as an average",
    arithmetic.in_float32: "in float32",
}
_GENERAL: dict[Rule, str] = {
    borders.trim: "trim",
    borders.explicit_padding: "explicit padding",
    arithmetic.constant_map: "constant map",
    sampling.subsample: "subsample",
    sampling.pick_cells: "picked cells",
    borders.border_regions: "border regions",
    borders.adaptive_as_slices: "adaptive as slices",
    borders.window_by_window: "window by window",
    sampling.phases: "phases",
    sampling.phases_by_reshape: "phases by reshape",
    layouts.as_two_axes: "as 2-D",
    layouts.stack_taps: "stacked taps",
    layouts.refold: "refold",
    layouts.windows_as_planes: "windows as planes",
    layouts.transpose: "transpose",
    pieces.split_axis: "split axis",
    pieces.split_batch: "split batch",
    pieces.batch_as_channels: "batch as channels",
    pieces.spare_cell: "spare cell",
}
_STAGED: dict[Rule, str] = {
    cascades.cascade: "cascade",
    cascades.per_axis: "per-axis split",
    cascades.weighted_halves: "weighted halves",
    cascades.blended_halves: "blended halves",
    taps.tap_by_tap: "tap by tap",
    taps.depth_by_channels: "depth by channels",
}
_ON_CHANNELS: list[Rule] = [
    channels.as_rows,
    channels.as_convolution,
    channels.by_halves,
    layouts.batch_and_channels,
]
NAMES = _FIRST | _GENERAL | _STAGED


def rules_for(pool: Pool, broken: BrokenLimits, *, exact: bool) -> list[Rule]:
    """The rules to try. Most take a usual layout and no empty window for granted."""
    if not layouts.has_batch_and_channels(pool):
        return [layouts.batch_and_channels] if not channels.are_pooled(pool) else _ON_CHANNELS
    if any(windows.empty() for windows in pool.windows):
        return [borders.empty_windows, arithmetic.in_float32]
    if broken.include("reduction", "norm", "p"):
        return [arithmetic.lp_as_average, *[layouts.as_two_axes] * (len(pool.axes) == 1)]
    if len(pool.axes) == 1 and broken.include("rank"):
        return [layouts.as_two_axes]
    staged = () if exact and rounds(pool) else _STAGED
    return [*_GENERAL, *staged, arithmetic.lp_as_average, arithmetic.in_float32]
