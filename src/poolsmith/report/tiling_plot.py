"""A program drawn: its tiles, a lane's memory, and the modelled timeline."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from poolsmith.npu import cost
from poolsmith.npu.commands import Pair, Transfer, Wait
from poolsmith.npu.program import Program
from poolsmith.report.figures import drawing, literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STAGES = {"load": "#3b7dbf", "compute": "#e08a2e", "store": "#3f9e6b"}
_BUFFERS = {"input": "#3b7dbf", "mask": "#8a6bbf", "output": "#3f9e6b", "scratch": "#e08a2e"}
_CHEQUERS, _HALO, _QUIET = ("#d5e5f5", "#b4d0ec"), "#c8443c", "0.35"
_LONGEST_SIDE = 32  # tiles drawn along an axis
_LONGEST_NUMBERED_SIDE = 16
_TILES_TIMED = 12
_MOST_BANKS = 8  # marked on the address axis


class _Span(NamedTuple):
    """When one tile is loaded, computed or stored."""

    stage: str
    tile: int
    start: int
    stop: int


def draw(program: Program, path: str | os.PathLike[str]) -> None:
    with drawing(path, (13, 6.5)) as figure:
        figure.get_layout_engine().set(h_pad=0.12, w_pad=0.15)  # type: ignore[union-attr, call-arg]
        panels = figure.subplot_mosaic("TM;TL", width_ratios=(2, 3))
        x = program.inputs[0]
        title = f"{program.operator} of {x.dtype} {'x'.join(map(str, x.shape))}"
        figure.suptitle(literal(f"{title} on {program.chip.name}"), size=14, wrap=True)
        if program.tiles:
            _tiles(panels["T"], program)
            _memory(panels["M"], program)
            _timeline(panels["L"], program)


def _heading(axes: "Axes", title: str, detail: str) -> None:
    axes.set_title(title, loc="left", weight="bold", pad=22)
    axes.annotate(detail, (0, 1), (0, 7), "axes fraction", "offset points", color=_QUIET)


def _tiles(axes: "Axes", program: Program) -> None:
    *outer, rows, columns = program.halos
    across, repeats = len(columns), math.prod(map(len, outer))
    detail = f"{len(rows):,} x {across:,} in a {'band' if program.bands > 1 else 'plane'}"
    detail += f", for each of {repeats:,} groups" * (repeats > 1)
    detail += "; the first are drawn" * (max(len(rows), across) > _LONGEST_SIDE)
    _heading(axes, f"Input tiles: {program.tiles:,}", detail)
    rows, columns = rows[:_LONGEST_SIDE], columns[:_LONGEST_SIDE]
    numbered = max(len(rows), len(columns)) <= _LONGEST_NUMBERED_SIDE
    for (i, (top, bottom)), (j, (left, right)) in itertools.product(
        enumerate(rows), enumerate(columns)
    ):
        axes.fill_between((left, right), top, bottom, color=_CHEQUERS[(i + j) % 2], lw=0)
        if numbered and bottom > top and right > left:
            middle = (left + right) / 2, (top + bottom) / 2
            axes.text(*middle, str(i * across + j), ha="center", va="center")
    halos = [
        band(*cells, color=_HALO, alpha=0.5, lw=0.5)
        for band, runs in ((axes.axhspan, rows), (axes.axvspan, columns))
        for cells in _overlaps(runs)
    ]
    if halos:
        axes.legend(halos[:1], ["halo, loaded again"], loc="lower right")
    axes.set(xlim=(0, max(columns[-1][1], 1)), ylim=(max(rows[-1][1], 1), 0))
    axes.set(xlabel="column", ylabel="row")
    axes.locator_params(integer=True)


def _overlaps(runs: Sequence[Pair]) -> list[Pair]:
    return [(start, stop) for (_, stop), (start, _) in itertools.pairwise(runs) if start < stop]


def _memory(axes: "Axes", program: Program) -> None:
    chip, buffers = program.chip, program.buffers
    used = f"{program.peak_bytes_per_lane:,} of {chip.lane_bytes:,} bytes"
    buffering = "double" if program.double_buffered else "single"
    _heading(axes, "Local memory", f"{used} in each of {chip.lanes} lanes, {buffering}-buffered")
    colours = [_BUFFERS[buffer.name.partition("[")[0]] for buffer in buffers]
    names, sizes = [f"{b.name}  {b.size:,}" for b in buffers], [b.size for b in buffers]
    axes.barh(names, sizes, left=[b.address for b in buffers], color=colours, ec=colours)
    if 1 < chip.banks <= _MOST_BANKS:
        axes.set_xticks(range(0, chip.lane_bytes + 1, chip.lane_bytes // chip.banks))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(axis="x", color="0.85")
    axes.set(axisbelow=True, xlim=(0, chip.lane_bytes), xlabel="address")
    axes.invert_yaxis()


def _timeline(axes: "Axes", program: Program) -> None:
    spans, busy = list(_spans(program)), Counter[bool]()
    for span in spans:
        busy[span.stage == "compute"] += span.stop - span.start
    shares = (f"{busy[computing] / program.cycles:.0%}" for computing in (False, True))
    detail = "DMA is busy for {} of them, and compute for {}".format(*shares)
    if program.tiles > _TILES_TIMED:
        detail += f"; the first {_TILES_TIMED} tiles are drawn"
    _heading(axes, f"Timeline: {program.cycles:,} cycles", detail)
    spans = [span for span in spans if span.tile < _TILES_TIMED]
    end = spans[-1].stop
    for stage, tile, start, stop in spans:
        row, roomy = list(_STAGES).index(stage), stop - start > end / 45
        colour = _STAGES[stage]
        axes.barh(row, stop - start, 0.6, start, color=colour, ec="white" if roomy else colour)
        # A bar too short to hold its tile's number has it overhead.
        y, ink = (row, "white") if roomy else (row - 0.43, _QUIET)
        axes.text((start + stop) / 2, y, str(tile), ha="center", va="center", color=ink, size=9)
    axes.set_yticks(range(3), ["DMA load", "compute", "DMA store"])
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlim=(0, end * 1.01), ylim=(2.5, -0.65))
    axes.set_xlabel("cycles by the cost model, not measured; numbers are tiles")


def _spans(program: Program) -> Iterator[_Span]:
    """Between two waits each stage works on one tile, and loads are for the next to compute."""
    events, done = cost.timeline(program.commands, program.chip), Counter[str]()
    for waiting, commands in itertools.groupby(program.commands, lambda c: isinstance(c, Wait)):
        times: dict[str, Pair] = {}
        for command, start, stop in itertools.islice(events, 0 if waiting else len([*commands])):
            stage: str = command.op if isinstance(command, Transfer) else "compute"
            times[stage] = times.get(stage, (start,))[0], stop
        done.update(times.keys())
        for stage, (start, stop) in sorted(times.items(), key=lambda item: item[1][1]):
            tile = done["compute"] if stage == "load" else done[stage] - 1
            yield _Span(stage, tile, start, stop)
