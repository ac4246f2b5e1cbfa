"""An NCHW array as vectors of channels: where it lies, or copied to scratch a block at a time."""

from collections.abc import Iterator
from typing import NamedTuple

from poolsmith.core.dtypes import DType, is_float, working_float
from poolsmith.kernels.codegen import transposes
from poolsmith.kernels.codegen.code import Code
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.vector import Int, Value, smaller
from poolsmith.kernels.cpu.runtime.memory import LINE
from poolsmith.kernels.layout import Layout

_RUN = 1024  # cells of a vector's channels that are copied in one go: a page of each
_AHEAD = 24  # cells: the processor does not prefetch a block out of all the channels


class Form(NamedTuple):
    """What the code knows of an array."""

    element: Element
    """Its lanes are channels."""
    transposes: bool
    """Whether cells are neighbours in memory instead, so that blocks of them can be turned."""


class Place(NamedTuple):
    """An array's strides. For a copy, its plane is `runs` runs of `length` cells each."""

    image: Int
    channel: Int
    row: Int
    column: Int
    runs: Int
    length: Int


def described(layout: Layout, lanes: int) -> tuple[Form, Place]:
    (_, _, height, width), (image, channel, row, column), dtype = layout
    column = row if width == 1 else column
    runs, length = (1, height * width) if row == width * column else (height, width)
    element = Element(dtype, dense=channel == dtype.itemsize or lanes == 1)
    plain = dtype.isnative and column == dtype.itemsize and length >= lanes
    form = Form(element, plain and not element.dense)
    return form, Place(image, channel, row, column, runs, length)


class Planes(NamedTuple):
    """A block of channels of one image."""

    code: Code
    form: Form
    place: Place
    address: Value
    lanes: int
    vectors: int

    @property
    def cell_bytes(self) -> int:
        return self.form.element.size * self.lanes * self.vectors

    def load(self, offset: Int, vector: Int) -> Value:
        step = self.place.channel
        return self.form.element.load(self.code, self._at(offset, vector), self.lanes, step)

    def store(self, offset: Int, vector: Int, value: Value) -> None:
        self.form.element.store(self.code, self._at(offset, vector), value, self.place.channel)

    def singly(self, row: Int, column: Int) -> Iterator[Value]:
        """A cell's channels, one by one."""
        address, element = self.address + self.offset(row, column), self.form.element
        for _ in range(self.lanes * self.vectors):
            yield element.load(self.code, address)
            address += element.size if element.dense else self.place.channel

    def prefetch(self, offset: Int) -> None:
        for line in range(0, self.cell_bytes, LINE):
            self.code.prefetch(self.address + offset + line)

    def offset(self, row: Int, column: Int) -> Int:
        return row * self.place.row + column * self.place.column

    def packed(self, address: Value, width: Int) -> "Planes":
        """Room for this block, with the channels innermost, and halves as float32."""
        dtype = self.form.element.dtype
        element = Element(working_type(dtype))
        cell = element.size * self.lanes * self.vectors
        place = self.place._replace(channel=element.size, row=width * cell, column=cell)
        return self._replace(form=Form(element, False), place=place, address=address)

    def copy(self, packed: "Planes", *, inwards: bool) -> None:
        """To its `packed` room, or back from there."""
        code, place, lanes = self.code, self.place, self.lanes
        cells = transposes.block_cells(packed.form.element.kind, lanes)
        along, cells = self.form.element._replace(dense=True), cells if self.form.transposes else 1

        def move(here: Int, there: Int, vector: Int) -> None:
            spots = [there + cell * packed.place.column for cell in range(cells)]
            runs = [self._at(here, vector) + lane * place.channel for lane in range(lanes)]
            if not self.form.transposes:
                if inwards:
                    packed.store(there, vector, self.load(here, vector))
                else:
                    self.store(here, vector, packed.load(there, vector))
            elif inwards:
                block = transposes.as_lanes([along.load(code, run, cells) for run in runs])
                for spot, value in zip(spots, block, strict=True):
                    packed.store(spot, vector, value)
            else:
                block = transposes.as_runs([packed.load(spot, vector) for spot in spots])
                for run, value in zip(runs, block, strict=True):
                    along.store(code, run, value)

        chunk = _RUN if self.form.transposes else 1
        for run in code.loop(0, place.runs):
            for first in code.loop(0, place.length, chunk):
                if self.form.element.dense:
                    self.prefetch(self.offset(run, first + _AHEAD))
                for vector in code.loop(0, self.vectors, unroll=0 if chunk > 1 else self.vectors):
                    stop = smaller(_RUN, place.length - first) if chunk > 1 else 1
                    for step in code.loop(0, stop, cells):
                        cell = smaller(first + step, place.length - cells)
                        there = (run * place.length + cell) * packed.place.column
                        move(self.offset(run, cell), there, vector)

    def _at(self, offset: Int, vector: Int) -> Value:
        element = self.form.element
        step = element.size if element.dense else self.place.channel
        return self.address + offset + vector * self.lanes * step


def working_type(dtype: DType) -> DType:
    return working_float(dtype) if is_float(dtype) else dtype.newbyteorder("=")
