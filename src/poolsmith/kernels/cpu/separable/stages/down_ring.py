"""Short windows that overlap down the rows, taken so that memory is read and written in order.

Each step reads the rows that no earlier window held, merges them with those kept from the steps
before, and writes whole output rows. What is kept stays in registers if it is known to fit. If not,
short rows are taken a column at a time, and long ones keep a ring in scratch memory. All three
merge in the same order. A pooled row is reduced as it is read, by shifted loads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from poolsmith.core.windows import Sliding, ceil_div
from poolsmith.kernels.codegen.code import State
from poolsmith.kernels.codegen.vector import I32, Int, clamp, every, select, smaller
from poolsmith.kernels.cpu.separable.dimensions import Dim
from poolsmith.kernels.cpu.separable.passes import Pass
from poolsmith.kernels.cpu.separable.rows import Columns, Input, RowWriter, columns_at
from poolsmith.kernels.cpu.separable.sizes import Form
from poolsmith.kernels.cpu.separable.stage import (
    LEAST_SHARE,
    Room,
    TileDraft,
    Traits,
    power_of_two,
    widest_cover,
)
from poolsmith.kernels.cpu.separable.stages.band import Band, Banded, each_band
from poolsmith.kernels.cpu.tuning import PAGE, Tuning

_Edge: TypeAlias = Literal["first", "last"]
_Keeping: TypeAlias = Literal["rows", "column", "ring"]
"""Where shared rows wait: in registers, whole or one column at a time, or in scratch memory."""


@dataclass(frozen=True)
class DownRing(Banded):
    after: int = 0
    """The padding, or the border, behind the row's last cell."""

    @classmethod
    def suiting(
        cls, outer: Sequence[int], dims: Sequence[Dim], forms: Sequence[Form], traits: Traits
    ) -> Self | None:
        """One that moves down the innermost pooled dimension but the row."""
        if not outer or not traits.dense_output:
            return None
        (*others, number), tuning = outer, traits.tuning
        form, row = forms[number], dims[-1]
        if not _is_short(dims[number], form, tuning) or form.stride >= form.kernel:
            return None
        if not forms[-1].pooled:
            stage = cls((number,), traits.lanes * (1 if traits.has_keys else 2))
            # Rows a whole number of pages apart share a set of the cache, which holds only a few.
            crowded = bool(others) and dims[others[-1]].strides[0] % PAGE == 0
            stage = stage.taking(others, 2 if crowded else tuning.tallest_band, forms, traits)
            return stage._fitting_registers(form, row, traits)
        windows = row.windows
        if not (isinstance(windows, Sliding) and _loads_shifted(row, windows, forms[-1], traits)):
            return None
        reduced, ends = (number, len(dims) - 1), row.border or windows
        return cls(reduced, traits.lanes, before=ends.before, after=ends.after)

    def _fitting_registers(self, form: Form, row: Dim, traits: Traits) -> Self:
        """With half the band, if the rows that wait then need no ring in scratch memory."""
        vectors = ceil_div(row.size, traits.lanes) * traits.fields
        waiting = vectors * ceil_div(form.kernel - form.stride, form.stride) * self.band
        room = traits.registers - traits.tuning.spare_registers
        halves = self.band > 1 and room < waiting <= 2 * room
        return replace(self, band=self.band // 2) if halves else self

    def reads_flat(self, dims: Sequence[Dim], traits: Traits) -> bool:
        """Whether a stage before it may take a plane's rows as one."""
        rows, row = dims[-2:]
        adjoin = self.dims == (len(dims) - 2, len(dims) - 1) and (
            rows.strides[0] == row.size * row.strides[0]
        )
        short = row.size * traits.pixel <= traits.tuning.short_row * traits.lanes  # so never cut
        plain = not (traits.costly_loads or traits.mirrored or traits.scaled)
        return short and adjoin and plain and not (rows.border or row.border)

    def fitted(self, room: Room, forms: Sequence[Form]) -> Self:
        lanes, most = room.traits.lanes, min(self.pixels, room.lanes)
        if forms[-1].pooled:
            return self
        if room.may_mask and room.shortest == room.tile < lanes:  # a table's columns, all at once
            return self.with_pixels(room.shortest)
        return self.with_pixels(
            widest_cover(room.tile, lanes, most) if most > lanes else power_of_two(most)
        )

    def least_outputs(self, number: int, draft: TileDraft, least: int) -> int:
        moving = self._moving(draft.forms)
        if number in moving[-2:-1]:
            return self.whole_bands(least)
        if number == moving[-1] and len(draft.stages) == 1:
            rows = draft.tuning.tile_cells // draft.outputs[-1]
            return max(16 * draft.overlap(number), rows, 1)
        if number == len(draft.forms) - 1:
            least = max(least, LEAST_SHARE * self.pixels)
        return draft.worthwhile(number, least)

    def ring_rows(self, forms: Sequence[Form]) -> int:
        form = forms[self._moving(forms)[-1]]
        return (form.kernel - form.stride) * self.band

    def kept(self, draft: TileDraft) -> int:
        return self.ring_rows(draft.forms) * (draft.outputs[-1] * draft.pixel + self.pixels)

    def emit(self, step: "Pass[DownRing]") -> None:
        *across, number = step.outer
        each_band(step, across, {number: None}, lambda band: _Descent(step, band).emit())

    def _moving(self, forms: Sequence[Form]) -> tuple[int, ...]:
        """Its dimensions, up to the one down which it moves."""
        return self.dims[:-1] if forms[-1].pooled else self.dims


def _loads_shifted(row: Dim, windows: Sliding, form: Form, traits: Traits) -> bool:
    """Whether the row can be reduced as it is read, with a load for each tap."""
    if not _is_short(row, form, traits.tuning) or (traits.has_keys and traits.pixel > 1):
        return False
    if traits.mirrored and traits.lanes % traits.pixel:
        return False
    if form.stride > 1 or form.kernel > traits.widest_ring or (form.edge and not form.unpadded):
        return False
    # Only the first and the last vector may meet padding, and each only at its own end.
    pads = (row.border or windows).before, (row.border or windows).after
    fits = min(pads) >= 0 and sum(pads) < form.kernel and sum(pads) * traits.pixel <= traits.lanes
    return fits and (windows.count - max(pads)) * traits.pixel >= traits.lanes


def _is_short(dim: Dim, form: Form, tuning: Tuning) -> bool:
    """Whether the windows are short and undilated, and each holds cells and counts them all."""
    windows = dim.windows
    if not (isinstance(windows, Sliding) and 0 < form.kernel <= tuning.longest_ring):
        return False
    low, high = windows.counted
    holds_cells = 0 <= windows.before < form.kernel and windows.after < form.kernel
    return holds_cells and form.dilation == 1 and low <= 0 and high >= windows.size


class _Vector(NamedTuple):
    """One of those that cover the row."""

    offset: Int
    """Its number, times its lanes."""
    position: Int
    edge: _Edge | None = None
    """Which of the row's ends its windows overhang."""


_Cover: TypeAlias = Callable[[Callable[[_Vector], None]], None]


class _Descent:
    """One band of rows, from one end of the tile to the other."""

    def __init__(self, step: Pass[DownRing], band: Band) -> None:
        tile = step.tile
        self._step, self._band, self._code, self._reducer = step, band, tile.code, tile.reducer
        self._number, self._lanes = step.outer[-1], step.stage.pixels
        self._axis, self._rows = tile.axes[self._number], band.outputs()
        self._start, self._length = (bound * tile.pixel for bound in step.runs[-1])
        self._kept = self._axis.form.kernel - self._axis.form.stride
        self._open = ceil_div(self._kept, self._axis.form.stride)
        pads: dict[_Edge, int] = {"first": step.stage.before, "last": step.stage.after}
        self._edges = {edge: self._edge_columns(edge) for edge, pad in pads.items() if pad}
        self._keeping: _Keeping = "ring"
        self._blank = self._reducer.identity(self._lanes) * len(self._rows)

    def emit(self) -> None:
        tile = self._step.tile
        if self._fits_registers():
            self._emit("rows")
            return
        length = tile.row.extent.size * tile.pixel
        short = tile.row.form.pooled and length <= tile.tuning.short_row * self._lanes
        self._code.branch(short, partial(self._emit, "column"), partial(self._emit, "ring"))

    def _emit(self, keeping: _Keeping) -> None:
        self._keeping = keeping
        if keeping == "column":
            self._each_vector(lambda vector: self._steps(lambda visit: visit(vector)))
        else:
            self._steps(self._each_vector)

    def _steps(self, each_vector: _Cover) -> None:
        code, axis = self._code, self._axis
        (first, length), stride = axis.outputs, axis.form.stride
        guarded, plain = (partial(self._step_on, each_vector, g) for g in (True, False))
        state, known = self._first_state(), isinstance(axis.extent.size, int)
        if self._keeping == "ring" and not known:  # a first call must compile fast
            code.fold(-self._open, length, state, guarded)
            return
        # Steps between the borders meet no padding, and their divisor is known.
        begin = clamp((stride - 1 - axis.start(0)) // stride - first, 0, length)
        end = clamp((axis.extent.size - axis.stop(0)) // stride + 1 - first, begin, length)
        if self._keeping == "ring":

            def either(index: Int, slots: State) -> State:
                arms = partial(plain, index, slots), partial(guarded, index, slots)
                return code.branch(every(index >= begin, index < end), *arms, likely=True)

            code.fold(-self._open, length, state, either)
            return
        state = code.fold(
            -self._open, begin, state, guarded, unroll=self._step.tile.tuning.few_windows
        )
        state = code.fold(begin, end, state, plain)
        code.fold(end, length, state, guarded, unroll=self._step.tile.tuning.few_windows)

    def _fits_registers(self) -> bool:
        machine, length = self._code.machine, self._length
        if not (isinstance(self._start, int) and isinstance(length, int)):
            return False
        bits = sum(kind.bits for kind in self._reducer.kinds) * self._lanes
        vectors = ceil_div(length, self._lanes) * ceil_div(bits, machine.vector_bits)
        return (
            vectors * self._open * len(self._rows)
            <= machine.registers - self._step.tile.tuning.spare_registers
        )

    def _first_state(self) -> State:
        """For each vector its unfinished windows, or else the places of the ring's rows."""
        if self._keeping == "column":
            return self._blank * self._open
        if self._keeping == "rows":
            assert isinstance(self._length, int)
            return self._blank * self._open * ceil_div(self._length, self._lanes)
        tile, lanes = self._step.tile, self._lanes
        tiling = tile.sizes.tiling
        slot = (tiling.tiles[-1] * tile.pixel + (lanes - 1)) // lanes * lanes * len(self._rows)
        return tuple(self._code.value(tiling.kept + slot * n) for n in range(self._kept))

    def _step_on(self, each_vector: _Cover, guarded: bool, index: Int, state: State) -> State:
        form, output = self._axis.form, self._axis.outputs.start + index
        start, width = self._axis.start(output), len(self._blank)
        due = not guarded or index >= 0
        writers = [] if due is False else self._writers(output, guarded)
        held: list[State] = []
        cells = {tap: start + tap for tap in range(self._kept, form.kernel)}

        def read(vector: _Vector) -> dict[int, State]:
            return {tap: self._read(cell, vector, guarded) for tap, cell in cells.items()}

        def in_registers(vector: _Vector) -> None:
            fresh, first, windows = read(vector), len(held) * width, []
            for window in range(self._open + 1):
                so_far = [state[first + window * width :][:width]] if window < self._open else []
                skipped = window * form.stride
                rows = {tap - skipped: row for tap, row in fresh.items() if tap >= skipped}
                windows.append(self._merged(so_far, rows, start + skipped, guarded))
                if window == 0:
                    self._code.branch(due, partial(self._write, writers, vector, windows.pop()))
            held.extend(windows)

        def in_ring(vector: _Vector) -> None:
            def write() -> None:
                kept = {tap: self._from_ring(slot, vector) for tap, slot in enumerate(state)}
                self._write(writers, vector, self._merged([], kept | fresh, start, guarded))

            fresh = read(vector)
            self._code.branch(due, write, likely=True)
            for slot, rows in zip(state, [*fresh.values()][-self._kept :], strict=False):
                self._to_ring(slot, vector, rows)

        if self._keeping == "ring":
            each_vector(in_ring)
            return state[form.stride :] + state[: form.stride]
        each_vector(in_registers)
        return sum(held, ())

    def _each_vector(self, visit: Callable[[_Vector], None]) -> None:
        code, tile, lanes = self._code, self._step.tile, self._lanes
        start, length, stop = self._start, self._length, self._start + self._length
        opens = "first" in self._edges and start <= 0
        ends = "last" in self._edges and stop >= tile.row.extent.count * tile.pixel
        latest = stop - lanes - select(ends, self._step.stage.after * tile.pixel, 0)
        exact = not self._edges and isinstance(length, int) and length % lanes == 0
        unroll = code.machine.registers if self._keeping == "rows" else 1
        code.branch(opens, lambda: visit(_Vector(0, 0, "first")))
        middle = select(opens, lanes, 0), select(ends, length - lanes, length)
        for offset in code.loop(*middle, lanes, unroll):
            visit(_Vector(offset, start + offset if exact else smaller(start + offset, latest)))
        last = (length - 1) // lanes * lanes
        code.branch(ends, lambda: visit(_Vector(last, stop - lanes, "last")))

    def _ring_places(self, slot: Int, vector: _Vector) -> list[Int]:
        first = slot + vector.offset * len(self._rows)
        return [first + row * self._lanes for row in range(len(self._rows))]

    def _from_ring(self, slot: Int, vector: _Vector) -> State:
        places = self._ring_places(slot, vector)
        return sum((self._step.tile.load(place, self._lanes) for place in places), ())

    def _to_ring(self, slot: Int, vector: _Vector, rows: State) -> None:
        for place, row in zip(self._ring_places(slot, vector), self._split(rows), strict=True):
            self._step.tile.store(place, row)

    def _split(self, rows: State) -> list[State]:
        fields = len(self._reducer.kinds)
        return [rows[first : first + fields] for first in range(0, len(rows), fields)]

    def _nearest(self, cell: Int) -> Int:
        first, length = self._axis.cells
        nearest: Int = clamp(cell, first, first + (length - 1))
        return nearest

    def _read(self, cell: Int, vector: _Vector, guarded: bool) -> State:
        """The band's rows at one position of the sliding dimension."""
        if not guarded:
            return self._along_row(cell, vector)
        # The nearest cell is in the window anyway, and a maximum may see a cell twice.
        if self._reducer.reduction.idempotent:
            return self._along_row(self._nearest(cell), vector)
        first, length = self._axis.cells
        inside = every(cell >= first, cell < first + length)
        return self._code.branch(
            inside, lambda: self._along_row(cell, vector), lambda: self._blank, likely=True
        )

    def _along_row(self, cell: Int, vector: _Vector) -> State:
        tile, stage, moved = self._step.tile, self._step.stage, {self._number: cell}
        form, loaded = tile.row.form, dict[int, State]()

        def load(shift: int) -> State:
            if shift not in loaded:
                position = vector.position + shift * tile.pixel
                loaded[shift] = self._band.read(
                    moved, position, self._lanes, None, not loaded, vector.edge is None
                )
            return loaded[shift]

        if not form.pooled:
            return load(0)
        before, after = (0, 0) if form.edge else (stage.before, stage.after)
        low = before if vector.edge == "first" else 0
        high = form.kernel - 1 - (after if vector.edge == "last" else 0)
        terms = []
        for tap in range(form.kernel):
            inner = clamp(tap, low, high)
            terms.append(self._shifted(load(inner - before), tap, inner))
        return self._reducer.merge_all(terms, self._is_in_order(self._step.outer[:-1], -1))

    def _shifted(self, loaded: State, tap: int, inner: int) -> State:
        """The cells at `tap`, from those at the nearest tap, `inner`, which holds no padding."""
        reducer, lanes, pixel = self._reducer, self._lanes, self._step.tile.pixel
        key, shift = reducer.arithmetic.key, self._step.tile.row.form.key_shift
        if tap == inner:
            return reducer.at_tap(loaded, tap, shift)
        wanted = [lane + (tap - inner) * pixel for lane in range(lanes)]
        if not reducer.reduction.idempotent:
            picks = [n if 0 <= n < lanes else lanes + lane for lane, n in enumerate(wanted)]
            return tuple(a.pick(picks, b) for a, b in zip(loaded, self._blank, strict=True))
        picks = [clamp(n, n % pixel, lanes - 1 - (lanes - 1 - n) % pixel) for n in wanted]
        cells = tuple(field.pick(picks) for field in loaded)
        if key is None:
            return cells
        taps = [inner + (n - lane) // pixel for lane, n in enumerate(picks)]
        return reducer.at_tap(cells, self._code.vector(taps, key), shift)

    def _is_in_order(self, earlier: Sequence[int], number: int) -> bool:
        """Whether a dimension's taps decide ties before those of the ones already reduced."""
        forms = self._step.tile.recipe.forms
        ahead = all(forms[n].key_shift < forms[number].key_shift for n in earlier)
        return ahead and isinstance(self._step.source, Input)

    def _merged(
        self, so_far: Sequence[State], rows: dict[int, State], start: Int, guarded: bool
    ) -> State:
        """A window's partial result, after the rows at more of its taps. Always from the left."""
        reducer, terms = self._reducer, list(so_far)
        for tap, row in rows.items():
            moved = guarded and reducer.arithmetic.key is not None
            place = self._nearest(start + tap) - start if moved else tap
            terms.append(reducer.at_tap(row, place, self._axis.form.key_shift))
        others = [number for number in self._step.stage.dims if number != self._number]
        return reducer.merge_all(terms, self._is_in_order(others, self._number))

    def _writers(self, output: Int, guarded: bool) -> list[RowWriter]:
        number = self._number
        whole = self._step.outer[:-1] * self._band.inner + [number] * (not guarded)
        rows = [[*row[:number], output, *row[number + 1 :]] for row in self._rows]
        return [self._step.sink.writer(at, whole) for at in rows]

    def _edge_columns(self, edge: _Edge) -> Columns:
        tile, lanes = self._step.tile, self._lanes
        pixels = ceil_div(lanes, tile.pixel)
        output: Int = 0
        skipped = 0
        if edge == "last":
            output, skipped = tile.row.extent.count - pixels, pixels * tile.pixel - lanes
        numbers = [(skipped + lane) // tile.pixel for lane in range(lanes)]
        columns, divisor = columns_at(tile, output, numbers), self._code.value(1)
        if tile.row.form.divides and isinstance(tile.row.extent.size, int):
            counts: list[Any] = [tile.row.divisor(output + number) for number in numbers]
            divisor = self._code.vector(counts, I32)
        elif tile.row.form.divides:
            divisor = self._code.value(columns.divisor(), I32)
        return Columns(lambda: divisor, columns.place)

    def _write(self, writers: Sequence[RowWriter], vector: _Vector, rows: State) -> None:
        tile, columns = self._step.tile, None
        if vector.edge is not None:
            columns = self._edges[vector.edge]
        elif tile.row.form.pooled:
            columns = columns_at(tile, vector.position, range(self._lanes))
            columns = columns._replace(whole=lambda: True)
        for write, row in reversed(list(zip(writers, self._split(rows), strict=True))):
            write(vector.position, row, columns)
