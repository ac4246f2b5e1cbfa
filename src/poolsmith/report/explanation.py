"""What `poolsmith explain` prints."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np
import rich.box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from poolsmith.core.borders import Border, Bordered
from poolsmith.core.compare import cells_text, divisor_at, rounding_text
from poolsmith.core.dtypes import is_float
from poolsmith.core.errors import PoolingError
from poolsmith.core.footprints import Footprint
from poolsmith.core.operations import (
    Fractional,
    Gradient,
    Mask,
    Operation,
    Unpool,
    require_plain_windows,
)
from poolsmith.core.pool import Numbering, Pool, Windowed
from poolsmith.core.reductions import (
    Max,
    Mean,
    MeanAs,
    Min,
    Missing,
    Mode,
    Norm,
    Quantile,
    Skipping,
    Sum,
)
from poolsmith.core.weights import Weighing, Weighted
from poolsmith.core.windows import Sliding, Windows
from poolsmith.dialects.definition import Call, Definition
from poolsmith.dialects.spelling import as_given
from poolsmith.dialects.survey import Finding, survey
from poolsmith.dialects.text import to_text

_MARKS = {
    "same": ("= same", "green"),
    "differs": ("! DIFFERS", "bold red"),
    "unconfirmed": ("? unconfirmed", "yellow"),
    "refused": ("x refused", "red"),
    "none": ("- none", "dim"),
}
_MOST_SHOWN = 9
_NAN_RULES = {
    "propagate": "; NaN propagates",
    "skip": "; NaN is skipped",
    "ignore": "; NaN is skipped, unless a window holds nothing else",
}


def pool_of(operation: Operation) -> Pool | None:
    """The pool whose windows the operation uses, if it has one. A border is seen as padding."""
    if isinstance(operation, Gradient | Mask):
        return operation.pool
    if isinstance(operation, Pool):
        return operation
    if not isinstance(operation, Bordered | Footprint | Weighing):
        return None
    inner = operation.inner if isinstance(operation, Bordered) else operation
    inner = inner.box if isinstance(inner, Footprint) else inner
    geometry = operation.shape, operation.dtype, operation.axes, operation.windows
    if isinstance(inner, Pool):
        return Pool(*geometry, inner.reduction, 1, rounding=inner.rounding, empty=0)
    return Pool(*geometry, Sum(inner.result), empty=0)


def listed(windows: Windows, most: int) -> list[int | None]:
    """The outputs to show: all, or those at both ends with None between."""
    if windows.count <= most:
        return list(range(windows.count))
    return [*range(most // 2), None, *range(windows.count - most // 2, windows.count)]


def axis_name(pool: Pool, index: int) -> str:
    rank = len(pool.axes)
    return f"axis {pool.axes[index]}" + (f" ({'DHW'[index - rank]})" if rank <= 3 else "")


def axis_summary(windows: Windows) -> str:
    cells = f"{windows.size} cells -> {windows.count}"
    if not isinstance(windows, Sliding):
        return f"{cells}; adaptive"
    kernel, stride, (before, after), dilation = as_given(windows)
    parts = [f"kernel {kernel}", f"stride {stride}", f"padding ({before}, {after})"]
    if dilation > 1:
        parts.append(f"dilation {dilation}")
    if windows.after > after:
        parts.append(f"overhang {windows.after - after}")
    if windows.after < 0:
        parts.append(f"last {-windows.after} unread")
    return f"{cells}; {', '.join(parts)}"


def has_divisors(pool: Pool) -> bool:
    return pool.reduction.divides and pool.divisor is None


def show(definition: Definition, call: Call, console: Console) -> None:
    operation = definition.outline(call)
    if pool_of(operation) is None:
        require_plain_windows(operation, "explain")
    console.print(Text(to_text(definition), "bold"), soft_wrap=True)
    for label, fact in _facts(definition, call, operation):
        console.print(Text.assemble((f"{label:<12}", "dim"), fact), soft_wrap=True)
    if pool := pool_of(operation):
        for index, windows in enumerate(pool.windows):
            heading = Text.assemble(
                (f"\n{axis_name(pool, index)}: ", "bold"), axis_summary(windows)
            )
            console.print(heading, soft_wrap=True)
            console.print(
                _window_table(
                    pool, windows, isinstance(operation, Bordered) and operation.borders[index]
                )
            )
    if isinstance(operation, Pool):
        console.print(Text("\nThe same attributes in each framework", "bold"))
        _show_survey(list(survey(definition, operation, call)), console)


def _facts(definition: Definition, call: Call, operation: Operation) -> Iterator[tuple[str, str]]:
    for label, specs in (("input", operation.inputs), ("output", operation.outputs)):
        yield label, ", ".join(f"{spec.dtype} {spec.shape}" for spec in specs)
    if isinstance(operation, Unpool):
        yield "indices", _numbering(operation.numbering)
    if isinstance(operation, Fractional):
        yield "windows", "start at pseudo-random cells, which differ from plane to plane"
    if isinstance(operation, Bordered | Footprint | Weighing):
        yield from _other_rules(operation)
    elif pool := pool_of(operation):
        yield from _rules(pool, rounds="rounding" not in definition.doubts(call))
    if isinstance(operation, Pool) and operation.reduction.selects:
        yield from _indices(definition, call)
    for doubt in definition.doubts(call).values():
        yield "unconfirmed", doubt
    if dispute := definition.dispute(call):
        yield "disputed", dispute
    if obstacle := definition.obstacle(call):
        yield "unbuildable", obstacle
    for caveat in definition.accidents(call):
        yield "not copied", caveat
    yield from definition.notes(call)


def _other_rules(operation: Windowed) -> Iterator[tuple[str, str]]:
    if isinstance(operation, Bordered):
        mode = operation.borders[0].mode
        yield (
            "border",
            f"the constant {operation.fill}" if mode == "constant" else f"numpy.pad's {mode!r}",
        )
        yield from _other_rules(operation.inner)
    elif isinstance(operation, Footprint):
        yield "footprint", f"{operation.mask.sum()} of each window's {operation.mask.size} taps"
        box = operation.box
        for label, fact in _rules(replace(box, divisor=box.divisor or 1), rounds=True):
            averages = label == "value" and has_divisors(box)
            yield label, "the mean of the taps that count" if averages else fact
    elif isinstance(operation, Pool):
        yield from _rules(operation, rounds=True)
    elif isinstance(operation, Weighted):
        yield "value", "the sum of the cells, each times the product of its axes' weights"
        for weights in operation.weights:
            shown = [f"{weight:g}" for weight in weights[:_MOST_SHOWN]]
            yield "weights", ", ".join(shown + ["..."] * (len(weights) > _MOST_SHOWN))
    else:
        yield "value", "the mean, in which a cell weighs by the share of it that is covered"


def _rules(pool: Pool, rounds: bool) -> Iterator[tuple[str, str]]:
    skipping = pool.reduction if isinstance(pool.reduction, Skipping) else None
    reduction = skipping.of if skipping else pool.reduction
    by = "the product of the axes' divisors" if pool.divisor is None else pool.divisor
    if isinstance(reduction, Max | Min):
        rule = _NAN_RULES[reduction.nan if isinstance(reduction, Max) else "propagate"]
        meets_nan = is_float(pool.dtype) and not (skipping and skipping.skips_nan)
        extreme = "the maximum" if isinstance(reduction, Max) else "the minimum"
        yield "value", extreme + (rule if meets_nan else "")
    elif isinstance(reduction, Mean | MeanAs):
        yield "value", f"the sum over {by}"
    elif isinstance(reduction, Mode):
        yield "value", "the most frequent cell; the smallest wins a tie, and padding never counts"
    elif isinstance(reduction, Norm):
        p, term = f"{reduction.p:g}", "|x|" if reduction.absolute else "x"
        gain = "" if reduction.gain == 1 else f"{reduction.gain:g} * "
        share = "" if by == 1 else f" / {by}"
        yield "value", f"({gain}sum({term}^{p}){share})^(1/{p})"
    elif isinstance(reduction, Quantile) and reduction.name == "quantile":
        yield "value", f"the quantile {reduction.q:g}, by NumPy's method {reduction.method!r}"
    else:
        yield "value", f"the {reduction.name}"
    if has_divisors(pool) and reduction.linear and 0 not in pool.output_shape:
        first, last = (0,) * len(pool.axes), tuple(w.count - 1 for w in pool.windows)
        ends = divisor_at(pool, first), divisor_at(pool, last)
        yield "divisor", "{} for the first output, {} for the last".format(*ends)
    if skipping:
        yield "missing", _left_out(pool, skipping.missing)
    fractions = pool.rounding.ratio != 1 or reduction.divides or is_float(pool.dtype)
    if rounds and fractions and not is_float(pool.result_type):
        yield "rounding", rounding_text(pool.rounding)
    if pool.limits:
        yield "clamped to", "[{:g}, {:g}]".format(*pool.bounds)
    if empty := math.prod(w.count for w in pool.windows) - math.prod(
        w.count - sum(map(len, w.empty())) for w in pool.windows
    ):
        yield "empty", f"{empty} windows a plane hold no input cell"


def _left_out(pool: Pool, missing: Missing) -> str:
    cells = " or ".join(["NaN"] * missing.nan + [str(missing.value)] * (missing.value is not None))
    divisor = ", and takes 1 from the divisor" if has_divisors(pool) else ""
    rule = f"a cell of {cells} is left out{divisor}; " if cells else ""
    left = f"under {missing.fewest} cells" if missing.fewest > 1 else "no other"
    return f"{rule}a window with {left} gives {'NaN' if missing.value is None else missing.blank}"


def _indices(definition: Definition, call: Call) -> Iterator[tuple[str, str]]:
    try:
        pool = pool_of(definition.outline(replace(call, return_indices=True)))
    except PoolingError as refusal:
        yield "indices", f"refused: {refusal}"
    else:
        if pool and pool.numbering:
            yield "indices", _numbering(pool.numbering)


def _numbering(numbering: Numbering) -> str:
    order = ", column by column" if numbering.column_major else ""
    return f"{numbering.dtype}, counted within the {numbering.scope}{order}"


def _grid(*headings: str) -> Table:
    grid = Table(box=rich.box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for heading in headings:
        grid.add_column(heading, overflow="fold")
    return grid


def _window_table(pool: Pool, windows: Windows, border: Border | Literal[False]) -> Table:
    columns = 3 + has_divisors(pool)
    grid = _grid(*("output", "covers", "reads", "divisor")[:columns])
    for o in listed(windows, 8):
        row = (
            ["..."]
            if o is None
            else [
                str(o),
                cells_text(windows.taps(o)),
                _mapped(border, windows.taps(o)) if border else cells_text(windows.cells(o)),
                str(windows.divisor(o)),
            ]
        )
        grid.add_row(*row[:columns])
    return grid


def _mapped(border: Border, taps: range) -> str:
    """The cell that each tap reads, as far as a line can show them."""
    cells = border.cells(np.array(taps[:_MOST_SHOWN]) + border.before).tolist()
    pairs = zip(taps, cells, strict=False)
    shown = ["cval" if border.mode == "constant" and tap != n else str(n) for tap, n in pairs]
    return ", ".join(shown + ["..."] * (len(taps) > _MOST_SHOWN))


def _show_survey(findings: list[Finding], console: Console) -> None:
    grid = _grid("dialect", "result", "output", "translates")
    notes = defaultdict(list)
    for finding in findings:
        size = "x".join(str(w.count) for w in finding.pool.windows) if finding.pool else "-"
        verdict, style = _MARKS[finding.verdict]
        if finding.verdict == "same" and finding.notes:
            verdict = "~ same windows"
        grid.add_row(
            finding.dialect, Text(verdict, style), size, "yes" if finding.translatable else "no"
        )
        for note in finding.notes:
            notes[note].append(finding.dialect)
    console.print(grid)
    if notes:
        console.print()
    for note, dialects in notes.items():
        console.print(Text.assemble((f"{', '.join(dialects)}: ", "bold"), note), soft_wrap=True)
