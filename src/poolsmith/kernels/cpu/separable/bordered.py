"""Loads along a row with a border. Stages see one long row of positions, and know of no border."""

from functools import cached_property

import numpy as np

from poolsmith.kernels.codegen.code import Code, State
from poolsmith.kernels.codegen.elements import Element
from poolsmith.kernels.codegen.vector import Int, Kind, Value, every, join
from poolsmith.kernels.cpu.sources import Edge, each_piece

_COPIED_BYTES = 32


class BorderedRow:
    def __init__(
        self, code: Code, element: Element, edge: Edge, pixel: int, size: Int, before: Int
    ) -> None:
        self._code, self._element, self._edge, self._pixel = code, element, edge, pixel
        self._size, self._before = size, before
        self._rooms: dict[int, Value] = {}

    def load(
        self, row: Int, step: Int, position: Int, lanes: int, count: "Int | None", inside: bool
    ) -> Value:
        """`inside` promises that every lane is a cell of the row itself."""
        code, element, first = self._code, self._element, position - self._before * self._pixel
        length, elements = lanes if count is None else count, self._size * self._pixel
        inside = inside or every(first >= 0, first + length <= elements)  # type: ignore[assignment]

        def plain() -> State:
            return (element.load(code, row + first * step, lanes, step, count),)

        def mapped() -> State:
            known = isinstance(first, int) and isinstance(elements, int)
            if known and elements >= lanes and (element.dense or element.mirror):
                return (self._shuffled(row, first, lanes),)
            room = self._room(lanes)
            code.call(code.address_of(self._copier), room, row, step, first, length, self._size)
            return (element._replace(dense=True).load(code, room, lanes),)

        return code.branch(inside, plain, mapped, likely=True)[0]

    def _shuffled(self, row: Int, first: "Int", lanes: int) -> Value:
        """Where the sizes are known, so is each lane's cell."""
        assert isinstance(first, int) and isinstance(self._size, int)
        edge, pixel, size = self._edge._replace(far=True), self._pixel, self._size
        _, pixels, channels = self._element.mirror or (1, 1, 1)
        wanted = [
            edge.cell(e // pixel, size) * pixel * pixels + e % pixel * channels
            for e in range(first, first + lanes)
        ]
        stop = max(pixels, 0) * (size - 1) * pixel + max(channels, 0) * (pixel - 1) + 1
        starts, places = list[int](), {}
        for element in sorted(set(wanted)):
            if not starts or element >= starts[-1] + lanes:
                starts.append(min(element, stop - lanes))
            places[element] = (len(starts) - 1) * lanes + element - starts[-1]
        in_order = Element(self._element.dtype)
        loads = [in_order.load(self._code, row + s * in_order.size, lanes) for s in starts]
        return join(loads).pick([places[element] for element in wanted])

    def _room(self, lanes: int) -> Value:
        if lanes not in self._rooms:
            self._rooms[lanes] = self._code.stack(-(-lanes * self._element.size // 8))
            with self._code.builder.goto_entry_block():  # spare lanes must raise no alarm
                zeros = self._code.value(0, Kind("u", 8 * self._element.size), lanes)
                self._code.store(self._rooms[lanes], zeros)
        return self._rooms[lanes]

    @cached_property
    def _copier(self) -> Code:
        code, kind = self._code.routine(6), Kind("u", 8 * self._element.size)
        bits = self._element._replace(dtype=np.dtype(f"u{kind.size}"))
        target, row, step, first, length, size = code.arguments

        def copy(offset: Int, element: Int, lanes: int) -> None:
            cells = bits.load(code, row + bits.offset(element, step), lanes, step)
            code.store(target + offset * kind.size, cells)

        lanes = _COPIED_BYTES // kind.size if self._element.dense else 1
        each_piece(code, self._edge, first, length, size, self._pixel, lanes, copy)
        code.finish(0)
        return code
