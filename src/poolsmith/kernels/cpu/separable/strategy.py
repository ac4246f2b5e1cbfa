"""The order in which stages are offered a pool's dimensions. Each says itself what suits it."""

from collections.abc import Sequence
from dataclasses import replace

from poolsmith.kernels.cpu.separable.dimensions import Dim
from poolsmith.kernels.cpu.separable.sizes import Form
from poolsmith.kernels.cpu.separable.stage import Stage, Traits
from poolsmith.kernels.cpu.separable.stages.along_fold import AlongFold
from poolsmith.kernels.cpu.separable.stages.along_levels import AlongLevels
from poolsmith.kernels.cpu.separable.stages.along_network import AlongNetwork
from poolsmith.kernels.cpu.separable.stages.along_pivot import AlongPivot
from poolsmith.kernels.cpu.separable.stages.along_table import AlongTable
from poolsmith.kernels.cpu.separable.stages.down_pivot import DownPivot
from poolsmith.kernels.cpu.separable.stages.down_plain import DownPlain
from poolsmith.kernels.cpu.separable.stages.down_ring import DownRing


def choose(dims: Sequence[Dim], forms: Sequence[Form], traits: Traits) -> list[Stage]:
    """The stages, whose vectors are as yet at their widest."""
    outer = [number for number, form in enumerate(forms[:-1]) if form.pooled]
    copy = DownPlain((), traits.lanes)
    last = (
        DownRing.suiting(outer, dims, forms, traits)
        or AlongNetwork.suiting(outer, dims, forms, traits)
        or _along(dims, forms, traits)
    )
    stages = _down([n for n in outer if not last or n not in last.dims], dims, forms, traits)
    if last is None:
        return [copy, *stages] if traits.costly_loads or not stages else stages
    if isinstance(last, DownRing) and last.reads_flat(dims, traits) and len(stages) == 1:
        stages = [replace(s, flat=True) if isinstance(s, DownPlain) else s for s in stages]
    loads_once = isinstance(last, AlongFold) and not stages
    splits_pixels = traits.mirrored and not (stages or [last])[0].reads_whole_pixels(traits)
    needs_scratch = last.needs_scratch_source(dims[-1]) and not stages
    if (traits.costly_loads and not loads_once) or splits_pixels or needs_scratch:
        return [copy, *stages, last]
    return [*stages, last]


def without_scratch(dims: Sequence[Dim], forms: Sequence[Form], traits: Traits) -> list[Stage]:
    """One stage that reduces every dimension, for windows too large to keep partial results of."""
    pooled = tuple(number for number, form in enumerate(forms) if form.pooled)
    if not forms[-1].pooled:
        return [DownPlain(pooled, traits.lanes)]
    return [AlongFold.over(pooled, dims[-1], traits)]


def _down(
    numbers: Sequence[int], dims: Sequence[Dim], forms: Sequence[Form], traits: Traits
) -> list[Stage]:
    stages: list[Stage] = []
    for number in numbers:
        before = stages[-1] if stages else None
        if pivoted := DownPivot.suiting(number, dims[number], traits):
            stages.append(pivoted)
        elif isinstance(before, DownPlain) and (
            joined := before.joined_by(number, dims, forms, traits.tuning)
        ):
            stages[-1] = joined
        else:
            stages.append(DownPlain((number,), traits.lanes))
    return stages


def _along(dims: Sequence[Dim], forms: Sequence[Form], traits: Traits) -> Stage | None:
    row, dim, form = len(dims) - 1, dims[-1], forms[-1]
    if not form.pooled:
        return None
    pivoted = AlongPivot.suiting(row, dim, form, traits)
    return (
        AlongLevels.suiting(row, dim, form, traits, pivoted is not None)
        or pivoted
        or AlongFold.suiting(dims, forms, traits)
        or AlongTable.over(row, traits)
    )
