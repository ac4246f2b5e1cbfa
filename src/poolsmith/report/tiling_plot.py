"""A program drawn: its tiles, a lane's memory, and the modelled timeline."""

import itertools
import math
import os
from typing import TYPE_CHECKING

from poolsmith.npu import cost
from poolsmith.npu.program import Program
from poolsmith.report.figures import drawing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LOAD, _COMPUTE, _STORE, _MASK = "#3b7dbf", "#e08a2e", "#3f9e6b", "#8a6bbf"
_BUFFERS = {"input": _LOAD, "mask": _MASK, "output": _STORE, "scratch": _COMPUTE}
_LONGEST_SIDE = 48  # tiles drawn along an axis
_WAITS_SHOWN = 16


def draw(program: Program, path: str | os.PathLike[str]) -> None:
    with drawing(path, (12, 6)) as figure:
        panels = figure.subplot_mosaic("TM;TL", width_ratios=(2, 3))
        figure.suptitle(f"{program.operator} on {program.chip.name}", wrap=True, parse_math=False)
        if program.tiles:
            _tiles(panels["T"], program)
            _memory(panels["M"], program)
            _timeline(panels["L"], program)


def _tiles(axes: "Axes", program: Program) -> None:
    *outer, rows, columns = program.halos
    cut = "; the first are shown" if max(len(rows), len(columns)) > _LONGEST_SIDE else ""
    axes.set_title(
        f"Input tiles: {len(rows)} x {len(columns)} in a plane{cut}\n"
        f"{program.tiles:,} in all, with {math.prod(map(len, outer)):,} along the other axes"
    )
    rows, columns = rows[:_LONGEST_SIDE], columns[:_LONGEST_SIDE]
    for (top, bottom), (left, right) in itertools.product(rows, columns):
        box = ([left, right, right, left], [top, top, bottom, bottom])
        axes.fill(*box, facecolor=(_LOAD, 0.25), edgecolor=_LOAD, linewidth=0.8)
    axes.set(xlim=(0, max(columns[-1][1], 1)), ylim=(max(rows[-1][1], 1), 0))
    axes.set(xlabel="column (darker cells are halos, loaded again)", ylabel="row")
    axes.locator_params(integer=True)


def _memory(axes: "Axes", program: Program) -> None:
    chip, buffers = program.chip, program.buffers
    colours = [_BUFFERS[buffer.name.partition("[")[0]] for buffer in buffers]
    names, sizes = [f"{b.name}  {b.size:,}" for b in buffers], [b.size for b in buffers]
    axes.barh(names, sizes, left=[buffer.address for buffer in buffers], color=colours)
    banks = min(chip.banks, 8)
    axes.set_xticks([chip.lane_bytes * bank // banks for bank in range(banks + 1)])
    axes.grid(axis="x", color="0.85")
    axes.set(axisbelow=True, xlim=(0, chip.lane_bytes), xlabel="address in every lane")
    axes.invert_yaxis()
    axes.set_title(f"Local memory: {program.peak_bytes_per_lane:,} of {chip.lane_bytes:,} bytes")


def _timeline(axes: "Axes", program: Program) -> None:
    waits = [i for i, command in enumerate(program.commands) if command.op == "wait"]
    shown = program.commands[: waits[:_WAITS_SHOWN][-1]]
    events = list(cost.timeline(shown, program.chip))
    for name, row, colour in (("load", 1, _LOAD), ("compute", 0, _COMPUTE), ("store", 1, _STORE)):
        spans = [
            (start, stop - start)
            for command, start, stop in events
            if name == (command.op if command.op in ("load", "store") else "compute")
        ]
        edge = 0.5 if len(spans) < 8 * _WAITS_SHOWN else 0
        axes.broken_barh(spans, (row - 0.35, 0.7), fc=colour, ec="white", lw=edge, label=name)
    end = max(event.stop for event in events)
    axes.set_yticks([0, 1], ["compute", "DMA"])
    axes.set(xlim=(0, end), ylim=(-0.5, 1.9), xlabel="cycles by the cost model, not measured")
    axes.legend(loc="upper right", ncols=3, frameon=False)
    part = f"the first {end:,} of " if end < program.cycles else ""
    axes.set_title(f"Timeline: {part}{program.cycles:,} cycles")
