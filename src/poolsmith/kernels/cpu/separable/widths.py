"""Vectors that fit the rows which they must cover."""

from collections.abc import Sequence

from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.machine import Machine
from poolsmith.kernels.cpu.separable.recipe import Extent, Form, Stage, Tiling
from poolsmith.kernels.cpu.separable.strategy import Traits, power_of_two
from poolsmith.kernels.cpu.separable.tiling import LEAST_SHARE, WIDEST, widest_cover

_STRIDED_LANES = 4


def fitted(
    stages: Sequence[Stage],
    forms: Sequence[Form],
    row: Extent[int],
    tiling: Tiling[int],
    traits: Traits,
    elements: Sequence[Element],
    machine: Machine,
) -> list[Stage]:
    """The stages with vectors no longer than their shortest run, unless lanes can be masked."""
    tile, last = tiling.tiles[-1], stages[-1]
    if len(stages) == 1 and last.method in ("sweep", "slide") and forms[-1].pooled:
        short = last.method == "sweep" and _shortest_outputs(row, tile) < last.pixels
        return [last._replace(narrow=True) if short else last]
    outputs = cells = _shortest_outputs(row, tile)
    if forms[-1].pooled:
        outputs, cells = _shortest_runs(row, tile)
    # A masked vector would spill into the padding beside a row of partial results.
    may_mask = tile >= row.count and not stages[-1].reads_margins
    result = []
    for stage in stages:
        along_row = len(tiling.tiles) - 1 in stage.dims
        limit = outputs if along_row else cells * traits.pixel
        reads, writes = stage is stages[0], stage is stages[-1]
        dense = all(e.dense for e in (*elements[: int(reads)], *(elements[1:] if writes else ())))
        if stage.method == "fold":
            limit = stage.pixels
        masks = may_mask and dense and stage.method in ("across", "lookup")
        masks = masks and 1 < limit < stage.pixels
        if not dense:
            limit = min(limit, _STRIDED_LANES)
        if stage.method in ("sweep", "slide", "scan") and along_row:
            pixels = stage.pixels
            stage = stage._replace(narrow=stage.method == "sweep" and outputs < pixels)
        elif stage.method == "slide" and min(stage.pixels, limit) > traits.lanes:
            pixels = widest_cover(tile * traits.pixel, traits.lanes, min(stage.pixels, limit))
        elif masks and _has_masks(machine, elements[0], reads, writes):
            pixels = min(max(power_of_two(2 * limit - 1), 8), stage.pixels)
            stage = stage._replace(narrow=limit < pixels)
        else:
            pixels = min(stage.pixels, power_of_two(limit))
        looped = stage.method == "across" and not all(forms[n].kernel for n in stage.dims)
        if (looped or stage.method == "blocks") and dense and traits.fields == 1:
            stage = stage._replace(wide=min(WIDEST * pixels, max(power_of_two(limit), pixels)))
        result.append(stage if pixels == stage.pixels else stage._replace(pixels=pixels))
    return result


def _shortest_outputs(row: Extent[int], tile: int) -> int:
    return max(tile // LEAST_SHARE, 1) if tile < row.count else row.count


def _shortest_runs(row: Extent[int], tile: int) -> tuple[int, int]:
    """No tile has fewer outputs along the row, or fewer cells."""
    outputs, cells = _shortest_outputs(row, tile), row.size
    # A tile's halo is shortest at one end of the row or the other.
    if tile < row.count:
        cells = min(cells, ((outputs - 1) * row.pace + row.stop - row.start) // row.scale)
    for first in (0, row.count - outputs):
        start = max((first * row.pace + row.start) // row.scale, 0)
        stop = min(((first + outputs - 1) * row.pace + row.stop) // row.scale, row.size)
        cells = min(cells, max(stop - start, 0))
    return outputs, cells


def _has_masks(machine: Machine, source: Element, reads: bool, writes: bool) -> bool:
    """Scratch memory needs none: its rows are padded."""
    loads = not reads or machine.masks_loads(8 * source.size)
    return loads and (not writes or machine.masks_stores)
