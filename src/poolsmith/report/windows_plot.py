"""An operator's windows, drawn over its input."""

import os
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from poolsmith.core.compare import cells_text, divisor_at
from poolsmith.core.errors import PoolingError
from poolsmith.core.operations import require_plain_windows
from poolsmith.core.pool import Pool
from poolsmith.core.reductions import Mean
from poolsmith.core.windows import Windows
from poolsmith.dialects.definition import Call, Definition
from poolsmith.dialects.spelling import as_given
from poolsmith.dialects.text import to_text
from poolsmith.report.explanation import axis_name, axis_summary, has_divisors, listed, pool_of
from poolsmith.report.figures import drawing, literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GROUNDS = {
    "input": "#ffffff",
    "never read": "#fbf1b8",
    "padding": "#dcdcdc",
    "overhang": "#f8d3bc",
}
_COLOURS = ("#2b6cb0", "#2f855a", "#805ad5", "#c53030")
_INK, _LINES = "#333333", "#b8b8b8"
_ENDS, _GAP = range(6, 13), 2  # a long axis keeps so many cells at each end, and a gap between
_ROWS = 9


class _Ruler:
    """Where an axis's positions are drawn. The middle of a long axis is squeezed into a gap."""

    def __init__(self, windows: Windows) -> None:
        self.windows = windows
        last = windows.count - 1
        self.padded = windows.size + as_given(windows).pads[1]
        self.start = min(windows.taps(0).start, 0)
        self.stop = max(windows.taps(last)[-1] + 1, self.padded)
        self.cut = self.stop - self.start > 2 * _ENDS[-1] + _GAP
        # The room that the first and last one, two and three windows need.
        rooms = [
            max(windows.taps(o)[-1] + 1 - self.start, self.stop - windows.taps(last - o).start)
            for o in range(min(3, windows.count))
        ]
        fitting = [room for room in rooms if room <= _ENDS[-1]]
        self.end = max([_ENDS[0], *fitting])
        self.length = 2 * self.end + _GAP if self.cut else self.stop - self.start
        self.outputs = listed(windows, 2 * max(len(fitting), 1) if self.cut else _ROWS)

    def __call__(self, position: int) -> float:
        if not self.cut or position <= self.start + self.end:
            return position - self.start
        if position >= self.stop - self.end:
            return self.length - (self.stop - position)
        # The margin shows that a window goes on into the gap.
        share = (position - self.start - self.end) / (self.stop - self.start - 2 * self.end)
        return self.end + _GAP * (0.3 + 0.4 * share)

    @property
    def positions(self) -> list[int]:
        """Those drawn as whole cells."""
        if self.cut:
            return [
                *range(self.start, self.start + self.end),
                *range(self.stop - self.end, self.stop),
            ]
        return list(range(self.start, self.stop))

    def ground(self, position: int) -> int:
        """The position's place in `_GROUNDS`."""
        if not 0 <= position < self.windows.size:
            return 2 if position < self.padded else 3
        readers = self.windows.readers(range(position, position + 1))
        return 0 if any(position in self.windows.cells(o) for o in readers) else 1

    def ticks(self) -> tuple[list[float], list[str]]:
        inside = [p for p in self.positions if 0 <= p < self.windows.size]
        # Longer numbers need more room.
        inside = inside[:: len(str(self.windows.size - 1)) // 2 + 1 if self.length > 16 else 1]
        if self.windows.size > 1000:
            inside = [0, self.windows.size - 1]
        labels = {self(p) + 0.5: str(p) for p in inside}
        if self.cut:
            labels[self.length / 2] = "\N{MIDLINE HORIZONTAL ELLIPSIS}"
        return list(labels), list(labels.values())

    def span(self, output: int) -> tuple[float, float]:
        taps = self.windows.taps(output)
        return self(taps[0]), self(taps[-1] + 1)

    def centres(self) -> list[float]:
        """Those of the windows that lie wholly in the drawn cells."""
        drawn = self.positions
        near = listed(self.windows, 2 * self.length)
        ends = ((o, self.windows.taps(o)) for o in near if o is not None)
        return [sum(self.span(o)) / 2 for o, taps in ends if taps[0] in drawn and taps[-1] in drawn]

    def read(self, output: int) -> list[tuple[float, float]]:
        """The stretches that a window reads."""
        cells = self.windows.cells(output)
        if cells and cells.step == 1:
            return [(self(cells[0]), self(cells[-1] + 1))]
        return [(self(p), self(p + 1)) for p in self.positions if p in cells]


def draw(definition: Definition, call: Call, path: str | os.PathLike[str]) -> None:
    require_plain_windows(operation := definition.outline(call), "--plot")
    pool = pool_of(operation)
    if pool is None or not all(windows.count for windows in pool.windows):
        raise PoolingError(f"--plot: {to_text(definition)} has no table of windows to draw")
    rulers = list(map(_Ruler, pool.windows))
    rows = [len(ruler.outputs) + 3 for ruler in rulers]
    planar = len(rulers) > 1
    height = max(0.27 * sum(rows) + 1.2, 5.6 if planar else 0)
    with drawing(path, (12.5 if planar else 9, height)) as figure:
        mosaic: list[Any] = [["plane"] * planar + [str(index)] for index in range(len(rulers))]
        widths = (1, 1.25) if planar else None
        panels = figure.subplot_mosaic(mosaic, height_ratios=rows, width_ratios=widths)
        title = f"{to_text(definition)}\n{call.shape} \N{RIGHTWARDS ARROW} {pool.output_shape}"
        figure.suptitle(literal(title), wrap=True, fontsize=11)
        figure.set_layout_engine("constrained", wspace=0.05, hspace=0.05, w_pad=0.1)
        for index, ruler in enumerate(rulers):
            _axis(panels[str(index)], pool, index, ruler)
        if planar:
            _plane(panels["plane"], pool, *rulers[-2:])
        first = panels["0"]
        used = sorted({ruler.ground(p) for ruler in rulers for p in ruler.positions})
        for name in (list(_GROUNDS)[ground] for ground in used):
            first.fill([], [], facecolor=_GROUNDS[name], edgecolor=_LINES, label=name)
        first.fill([], [], facecolor=(_COLOURS[0], 0.4), edgecolor=_COLOURS[0], label="cells read")
        figure.legend(loc="outside lower center", ncols=6, frameon=False)


def _box(axes: "Axes", x: tuple[float, float], y: tuple[float, float], **style: Any) -> None:
    axes.fill([x[0], x[1], x[1], x[0]], [y[0], y[0], y[1], y[1]], **style)


def _cell(axes: "Axes", x: float, y: tuple[float, float], ground: int) -> None:
    colour = list(_GROUNDS.values())[ground]
    _box(axes, (x, x + 1), y, facecolor=colour, edgecolor=_LINES, linewidth=0.6, clip_on=False)


def _bare(axes: "Axes") -> None:
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0, labelsize=8, labelcolor=_INK)


def _axis(axes: "Axes", pool: Pool, index: int, ruler: _Ruler) -> None:
    """One axis's cells as columns, and its windows as rows."""
    windows, outputs = ruler.windows, ruler.outputs
    for position in ruler.positions:
        _cell(axes, ruler(position), (0, len(outputs)), ruler.ground(position))
    for row, o in enumerate(outputs):
        if o is None:
            continue
        y, colour = (row + 0.2, row + 0.8), _COLOURS[0]
        for stretch in ruler.read(o):
            _box(axes, stretch, y, facecolor=(colour, 0.4), linewidth=0)
        _box(axes, ruler.span(o), y, fill=False, edgecolor=colour, linewidth=1.2, clip_on=False)
    notes = ["" if o is None else _row_note(pool, windows, o) for o in outputs]
    middles = np.arange(len(outputs)) + 0.5
    axes.set_yticks(middles, ["\N{VERTICAL ELLIPSIS}" if o is None else str(o) for o in outputs])
    beside = axes.secondary_yaxis("right")
    beside.set_yticks(middles, notes)
    beside.spines[:].set_visible(False)
    beside.tick_params(length=0, labelsize=9, pad=6)
    axes.set_xticks(*ruler.ticks())
    axes.set(xlim=(0, ruler.length), ylim=(len(outputs), 0))
    axes.set_ylabel("output", fontsize=9)
    summary = axis_summary(windows).replace("->", "\N{RIGHTWARDS ARROW}")
    axes.set_title(f"{axis_name(pool, index)}: {summary}", loc="left", fontsize=9)
    _bare(axes)


def _row_note(pool: Pool, windows: Windows, output: int) -> str:
    divisor = f"\N{DIVISION SIGN}{windows.divisor(output)}, " if has_divisors(pool) else ""
    return f"{divisor}reads {cells_text(windows.cells(output))}"


def _plane(axes: "Axes", pool: Pool, rows: _Ruler, columns: _Ruler) -> None:
    """The last two axes together, with the windows at the corners."""
    for y, x in product(rows.positions, columns.positions):
        _cell(axes, columns(x), (rows(y), rows(y + 1)), max(rows.ground(y), columns.ground(x)))
    corners = product(*(sorted({0, ruler.windows.count - 1}) for ruler in (rows, columns)))
    for number, (i, j) in enumerate(corners):
        colour, inset = _COLOURS[number], 0.04 + 0.03 * number
        for y_read, x_read in product(rows.read(i), columns.read(j)):
            _box(axes, x_read, y_read, facecolor=(colour, 0.3), linewidth=0)
        (top, bottom), (left, right) = rows.span(i), columns.span(j)
        frame = (left + inset, right - inset), (top + inset, bottom - inset)
        label = _corner_label(pool, i, j)
        _box(axes, *frame, fill=False, edgecolor=colour, linewidth=1.8)
        axes.annotate(
            label,
            (frame[0][bool(j)], rows.length if i else 0),
            xytext=(0, -16 if i else 4),
            textcoords="offset points",
            ha="right" if j else "left",
            va="top" if i else "bottom",
            color=colour,
            fontsize=9,
        )
    centres = np.meshgrid(columns.centres(), rows.centres())
    axes.scatter(*centres, s=9, color=_INK, linewidths=0, zorder=3, label="a window's centre")
    axes.set_xticks(*columns.ticks())
    axes.set_yticks(*rows.ticks())
    axes.set(xlim=(0, columns.length), ylim=(rows.length, 0), aspect="equal")
    axes.set_ylabel(axis_name(pool, len(pool.axes) - 2), fontsize=9)
    axes.set_xlabel(axis_name(pool, len(pool.axes) - 1), fontsize=9, labelpad=14)
    which = "" if len(pool.axes) == 2 else ", on the last two axes"
    axes.set_title(f"The corner windows{which}", fontsize=9, pad=20)
    _bare(axes)


def _corner_label(pool: Pool, i: int, j: int) -> str:
    at = (*(0,) * (len(pool.axes) - 2), i, j)
    divided = isinstance(pool.reduction, Mean) or has_divisors(pool)
    return f"output {list(at)}" + (f" \N{DIVISION SIGN}{divisor_at(pool, at)}" if divided else "")
