"""Where a tap reads: `core.borders` as code, for both the separable and the direct kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

from poolsmith.core.borders import Border, PadMode
from poolsmith.kernels.codegen.code import Code, State
from poolsmith.kernels.codegen.vector import Int, Value, clamp, larger, select, smaller

_SLOPES = {"reflect": -1, "symmetric": -1, "wrap": 1}  # of the cell read, along one side's border


class Edge(NamedTuple):
    """What the code knows of a border."""

    mode: PadMode
    far: bool
    """Whether it reaches beyond one reflection or wrap, so that mapping takes a division."""

    @classmethod
    def of(cls, border: Border) -> "Edge":
        reach = max(border.before, border.after) + (border.mode == "reflect")
        return cls(border.mode, border.period > 0 and reach > border.size)

    def cell(self, position: Any, size: Any) -> Any:
        """For positions that count from the first of `size` cells: numbers, scalars or vectors."""
        if self.mode in ("edge", "constant"):
            return clamp(position, 0, size - 1)
        repeated = self.mode == "symmetric"
        if self.far:
            period = size if self.mode == "wrap" else larger(2 * size - 2 * (not repeated), 1)
            position = position - position // period * period
        if self.mode == "wrap":
            position = select(position < 0, position + size, position)
            return select(position >= size, position - size, position)
        position = larger(position, -repeated - position)
        return smaller(position, 2 * size - 2 + repeated - position)


def each_vector(
    code: Code, start: Int, stop: Int, lanes: int, visit: Callable[[Int, int], None], unit: int = 1
) -> None:
    """`visit(place, lanes)` for vectors that cover a run, fewer lanes if it is short.

    One that starts at no multiple of a quarter of its length is followed by one that does, and the
    last may overlap the one before. The loop between them then has no test but its own.
    The run and each vector are whole `unit`s.
    """
    if unit > 1:
        units = max(lanes >> (unit - 1).bit_length(), 1)
        each_vector(
            code, start // unit, stop // unit, units, lambda a, n: visit(a * unit, n * unit)
        )
        return
    last, grain = stop - lanes, max(lanes // 4, 1)

    def stretch(state: State) -> tuple[Value, State]:
        (begin,) = state
        end = select((begin & grain - 1).equals(0), last, begin)
        for place in code.loop(begin, end + 1, lanes):
            visit(place, lanes)
        reached = begin + (end - begin & -lanes) + lanes
        return reached < stop, (smaller(reached & -grain, last),)

    def whole() -> None:
        code.repeat((code.value(start),), stretch)

    def short() -> None:
        each_vector(code, start, stop, max(lanes // 4, 1) if lanes > 8 else 1, visit)

    code.branch(stop - start >= lanes, whole, short if lanes > 1 else tuple, likely=True)


def each_piece(
    code: Code,
    edge: Edge | None,
    first: Int,
    length: Int,
    size: Int,
    pixel: int,
    lanes: int,
    copy: Callable[..., None],
    unit: int = 1,
    group: int = 1,
) -> None:
    """Cover `length` elements of a row from `first` on, which may lie beyond its `size` pixels.

    `copy(offset, element, lanes)` is to move that many lanes from an element of the row to an
    offset within the run. Without an edge, what lies beyond the row is passed over. A border is
    moved up to `group` pixels at a time: `copy` is then also given the lanes to pick.
    """
    stop = first + length
    low = clamp(0, first, stop)
    high = clamp(size * pixel, low, stop)

    each_vector(code, low - first, high - first, lanes, lambda at, n: copy(at, first + at, n), unit)
    if edge is None:
        return
    for side in code.loop(0, 2):
        start, end = (select(side > 0, *pair) for pair in ((high, first), (stop, low)))
        begin, whole = (start + (pixel - 1)) // pixel, end // pixel
        nearest, slope = edge.cell(begin, size), _SLOPES.get(edge.mode, 0) * pixel
        origin = nearest * pixel - begin * slope

        def move(position: Int, count: int, origin: Int = origin, slope: int = slope) -> None:
            element = edge.cell(position, size) * pixel if edge.far else origin + position * slope
            lowest = min(slope, 0) * (count - 1)
            picks = [n * slope + part - lowest for n in range(count) for part in range(pixel)]
            copy(position * pixel - first, element + lowest, max(picks) + 1, *[picks] * (count > 1))

        if group > 1 and not edge.far:
            each_vector(code, begin, whole, group, move)
        else:
            for position in code.loop(begin, whole):
                move(position, 1)
        if pixel == 1:
            continue
        head = smaller(begin * pixel, end) - start
        for number in code.loop(0, end - start - larger(whole - begin, 0) * pixel):
            element = select(number < head, start + number, whole * pixel + (number - head))
            position = element // pixel
            copy(element - first, element + (edge.cell(position, size) - position) * pixel, 1)
