"""The core's windows, as code: the closed forms of `core.windows` on run-time integers."""

from typing import Any, NamedTuple

from poolsmith.kernels.codegen.vector import Int, Predicate, Value, clamp, every, larger, smaller
from poolsmith.kernels.cpu.separable.sizes import Extent, Form


class Run(NamedTuple):
    start: Int
    length: Int


class Window(NamedTuple):
    """Tap t lies at `origin + t * dilation`, and those from `begin` to `end` are cells."""

    origin: Int
    begin: Int
    end: Int
    skipped: Int
    """Taps of padding before the origin."""


class TileAxis:
    """One dimension, and the tile of it that is being computed."""

    def __init__(self, form: Form, extent: Extent[Int], outputs: Run) -> None:
        self.form, self.extent, self.outputs = form, extent, outputs
        self.reach = self.cells = outputs
        if form.pooled:
            start = self.start(outputs.start)
            stop = self.stop(outputs.start + (outputs.length - 1))
            first = clamp(start, 0, extent.size)
            self.reach = Run(start, stop - start)
            self.cells = Run(first, clamp(stop, first, extent.size) - first)

    def cell(self, position: Any) -> Any:
        """The cell that a position stands for; lane by lane, if it is a vector."""
        if self.form.edge is None:
            return position
        size, before = self.extent.border
        if not isinstance(position, Value):
            return self.form.edge.cell(position - before, size)
        with position.hoisting():
            size, before = (
                n.cast(position.kind) if isinstance(n, Value) else n for n in (size, before)
            )
            return self.form.edge.cell(position - before, size)

    def start(self, output: Int) -> Int:
        form, extent = self.form, self.extent
        if form.kernel:
            return output * form.stride + extent.start
        return (output * extent.pace + extent.start) // extent.scale

    def stop(self, output: Int) -> Int:
        form, extent = self.form, self.extent
        if form.kernel:
            return self.start(output) + ((form.kernel - 1) * form.dilation + 1)
        return (output * extent.pace + extent.stop) // extent.scale

    def is_inside(self, output: Int) -> Predicate:
        """Whether a window holds no padding."""
        size = self.extent.size
        # Where the sizes are known, a side without padding needs no test.
        return self.form.unpadded or every(
            (self.start(0) >= 0) is True or self.start(output) >= 0,
            (self.stop(self.extent.count - 1) <= size) is True or self.stop(output) <= size,
        )

    def is_counted(self, output: Int, outputs: int = 1) -> Predicate:
        """Whether every tap of these windows counts in their divisors."""
        low, high = self.extent.counted
        return every(self.start(output) >= low, self.stop(output + (outputs - 1)) <= high)

    def window(self, output: Int) -> Window:
        start = self.start(output)
        begin, end = self._taps_within(start, self.stop(output), 0, self.extent.size)
        if self.form.kernel:
            return Window(start, begin, end, 0)
        return Window(start + begin * self.form.dilation, 0, end - begin, begin)

    def divisor(self, output: Int) -> Int:
        return self.count_taps(self.start(output), self.stop(output), *self.extent.counted)

    def count_taps(self, start: Int, stop: Int, low: Int, high: Int) -> Int:
        begin, end = self._taps_within(start, stop, low, high)
        return end - begin

    def _taps_within(self, start: Int, stop: Int, low: Int, high: Int) -> tuple[Int, Int]:
        step = self.form.dilation
        begin = (larger(low - start, 0) + (step - 1)) // step
        return begin, larger((smaller(stop, high) - start + (step - 1)) // step, begin)
