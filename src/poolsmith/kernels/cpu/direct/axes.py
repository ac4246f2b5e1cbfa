"""An operation's axes as the direct kernel loops over them: outermost first, then the *row*."""

from collections.abc import Sequence
from typing import Generic, NamedTuple

from poolsmith.core.borders import Border, Bordered
from poolsmith.core.dtypes import Shape
from poolsmith.core.pool import Windowed
from poolsmith.core.windows import Sliding, Windows
from poolsmith.kernels.codegen.elements import Element, mirror_of
from poolsmith.kernels.cpu.separable.sizes import N
from poolsmith.kernels.cpu.sources import Edge
from poolsmith.kernels.layout import Layout

_MOST_MIRRORED = 16  # channels


class Axis(NamedTuple):
    number: int | None
    """Among the operation's pooled axes."""
    size: int
    strides: Shape
    """In bytes, for the input and each output."""
    windows: Windows | None = None
    """None where each output reads its own cell. With a border, they lie over its positions."""
    border: Border | None = None
    mirror: tuple[int, int, int] | None = None
    """As `Element` has it, for a row of pixels."""

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.size if self.windows is None else self.windows.count

    def form(self) -> "Form":
        w, border = self.windows, self.border
        if not isinstance(w, Sliding):
            return Form()
        edge = Edge.of(border) if border and border.mode != "constant" else None
        # A lone window's stride means nothing, and must not decide how the row is read.
        return Form(w.kernel, w.stride if w.count > 1 else 1, w.dilation, edge)

    def extent(self) -> "Extent[int]":
        w, border, cells = self.windows, self.border, (0, self.size)
        if not isinstance(w, Sliding):
            return Extent(self.size, self.size, 0, cells, cells, self.strides)
        if border is None:
            return Extent(self.size, w.count, -w.before, cells, w.counted, self.strides)
        given = -border.before, border.length - border.before
        held = cells if border.mode == "constant" else given
        return Extent(self.size, w.count, -w.before - border.before, held, given, self.strides)


class Form(NamedTuple):
    """What the code knows of an axis."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    edge: Edge | None = None

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1


class Extent(NamedTuple, Generic[N]):
    """An axis's sizes. Positions count from its first cell."""

    size: N
    count: N  # type: ignore[assignment]
    start: N
    """Where the first window starts."""
    held: tuple[N, N]
    """The positions that stand for a cell."""
    filled: tuple[N, N]
    """Those, and the ones around them that hold a constant. The rest are absent."""
    strides: tuple[N, ...]


def axes_of(
    operation: Windowed, layouts: Sequence[Layout], lanes: int, most_channels: int
) -> tuple[list[Axis], int]:
    """At least two axes, the pooled ones last; and the row's *pixel*, its interleaved channels.

    Channels that would fill a vector badly are taken into the row, or else moved outwards.
    """
    borders = operation.borders if isinstance(operation, Bordered) else ()
    inner = operation.inner if isinstance(operation, Bordered) else operation
    source = layouts[0]
    sizes, axes = tuple(layout.dtype.itemsize for layout in layouts), list[Axis]()
    for place in order_of(layouts):
        axis = Axis(None, source.shape[place], tuple(layout.strides[place] for layout in layouts))
        if place in operation.axes:
            number = operation.axes.index(place)
            border = borders[number] if borders else None
            border = border if border and (border.before or border.after) else None
            if border or not _is_identity(inner.windows[number]):
                axis = Axis(number, axis.size, axis.strides, inner.windows[number], border)
        if axis.windows is None and axis.size == 1:
            continue
        if axes and axes[-1].windows is axis.windows is None and _nests(axes[-1], axis):
            axis = axis._replace(size=axes.pop().size * axis.size)
        axes.append(axis)
    single, pixel = Axis(None, 1, sizes), 1
    if len(axes) > 1 and axes[-1].windows is None and axes[-2].windows is not None:
        row, channels = axes[-2:]
        strided = row.count < row.size // 2 + 2
        few = channels.size <= (lanes // 2 if strided else most_channels)
        mirror = mirror_of(sizes[0], row.strides[0], channels.size, channels.strides[0])
        if mirror and channels.size <= _MOST_MIRRORED:  # as if the cells lay in order
            row = row._replace(strides=(abs(row.strides[0]), *row.strides[1:]))
            channels = channels._replace(strides=(abs(channels.strides[0]), *channels.strides[1:]))
        if few and channels.strides == sizes and _nests(row, channels):
            pixel = axes.pop().size
            axes[-1] = axes[-1]._replace(mirror=mirror)
    if pixel == 1 and len(axes) > 1 and axes[-1].windows is None and axes[-1].size < lanes // 2:
        axes.insert(0, axes.pop())
    *outer, row = axes or [single]
    return [*sorted(outer or [single], key=lambda axis: axis.windows is not None), row], pixel


def order_of(layouts: Sequence[Layout]) -> list[int]:
    """The input's axes from the outermost in memory; the output's, if the input is broadcast."""
    return layouts[0 in layouts[0].strides].order()


def elements_of(row: Axis, pixel: int, layouts: Sequence[Layout]) -> tuple[Element, Element]:
    """The input's and the output's, along the row."""
    (source, cells), (result, outputs) = (
        (layout.dtype, s) for layout, s in zip(layouts, row.strides, strict=True)
    )
    mirror = mirror_of(source.itemsize, cells) if pixel == 1 else row.mirror
    return (
        Element(source, cells == pixel * source.itemsize and not mirror, mirror),
        Element(result, outputs == pixel * result.itemsize),
    )


def _is_identity(w: Windows) -> bool:
    return (
        w.count == w.size
        and w.taps(0) == range(1)
        and w.taps(w.size - 1) == range(w.size - 1, w.size)
    )


def _nests(outer: Axis, inner: Axis) -> bool:
    """Whether each step of the one lies just behind all those of the other."""
    return all(a == b * inner.size for a, b in zip(outer.strides, inner.strides, strict=True))
