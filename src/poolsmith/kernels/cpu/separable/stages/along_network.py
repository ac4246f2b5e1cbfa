"""Windows that slide along the row while their partial results stay in registers.

Each step loads the next input vectors of a band of rows, passes them through the row's network
and writes a vector to each output row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple, Self

from poolsmith.core.windows import Sliding, ceil_div
from poolsmith.kernels.codegen.code import State
from poolsmith.kernels.codegen.ragged import first_lanes
from poolsmith.kernels.codegen.vector import Int, clamp, every, join, known, larger, smaller
from poolsmith.kernels.cpu.separable.dimensions import Dim
from poolsmith.kernels.cpu.separable.passes import Pass
from poolsmith.kernels.cpu.separable.rows import Input, Partials, Tile, regular_columns
from poolsmith.kernels.cpu.separable.sizes import Form
from poolsmith.kernels.cpu.separable.stage import Room, TileDraft, Traits
from poolsmith.kernels.cpu.separable.stages.band import Band, Banded, each_band
from poolsmith.kernels.cpu.separable.stages.network import Network, Term, network


@dataclass(frozen=True)
class AlongNetwork(Banded):
    reloads: int = 0
    """The taps that its first level loads one by one."""

    interleaves_planes: ClassVar[bool] = True

    @classmethod
    def suiting(
        cls, outer: Sequence[int], dims: Sequence[Dim], forms: Sequence[Form], traits: Traits
    ) -> Self | None:
        form, windows, tuning = forms[-1], dims[-1].windows, traits.tuning
        if not (form.kernel and traits.dense_output and isinstance(windows, Sliding)):
            return None
        longest = tuning.longest_network_stride >> (traits.pixel == 3)
        if form.stride > longest or windows.span > 16 * traits.lanes:
            return None
        if not 0 <= windows.before < windows.span:
            return None
        pixels = traits.lanes if traits.pixel == 3 else traits.pixels
        # Only a long window has enough merges to gain, and only a lone row is cheap to load again.
        alone = all(forms[n].kernel >= tuning.heavy_overlap * forms[n].stride for n in outer[-1:])
        plain = form.stride == form.dilation == traits.pixel == 1 and not traits.has_keys
        reloads = traits.dear_shifts and alone and plain and form.kernel >= pixels
        loaded = pixels // 2 if reloads else 0
        levels = network(form, windows.before, traits.idempotent, loaded)
        if levels.reach(pixels)[0][1] + 1 < form.stride:  # its first step would load padding
            return None
        vectors = ceil_div(pixels * traits.pixel, traits.lanes) * traits.fields
        carried = max(len(levels.carried(pixels)), 1) * vectors
        has_rival = form.stride == form.dilation == 1 and form.kernel >= tuning.shortest_scan
        # The other stages waste a quarter of their lanes on three channels, which is worth spills.
        room = traits.registers * 3 // 2 if traits.pixel == 3 else traits.registers
        if carried > (traits.registers - tuning.network_spare_registers + 1 if has_rival else room):
            return None
        if has_rival and carried > tuning.most_carried * vectors:
            return None
        tallest = (traits.registers - tuning.network_spare_registers) // (carried + vectors)
        stage = cls((len(dims) - 1,), pixels, before=windows.before, reloads=loaded)
        # A band that shares its rows reads them in order, which beats a pivot's fewer merges.
        if len(outer) == 1 and 2 * dims[-1].count >= 3 * pixels and not reloads:
            banded = stage.taking(outer, tallest, forms, traits, heavy=True)
            if banded.band > 1:
                return banded
        return stage.taking(outer, tallest, forms, traits)

    def fitted(self, room: Room, forms: Sequence[Form]) -> Self:
        return replace(self, narrow=True) if room.shortest < self.pixels else self

    def least_outputs(self, number: int, draft: TileDraft, least: int) -> int:
        if number in self.dims[-2:-1]:
            return self.whole_bands(least)
        if number == self.dims[-1]:
            # It reaches back beyond its tile, which must not take it across the start of the row.
            row = draft.extents[-1]
            least = max(16 * draft.overlap(number), 2 * (row.stop - row.start))
        return draft.worthwhile(number, least)

    @property
    def margin(self) -> int | None:
        return -self.before % self.pixels if self.reloads else None

    def prepare_columns(self, tile: Tile) -> None:
        tile.blank_margins()

    def emit(self, step: "Pass[AlongNetwork]") -> None:
        idempotent = step.tile.reducer.reduction.idempotent
        plan = network(step.tile.row.form, self.before, idempotent, self.reloads)
        steps = _count_steps(step, plan)
        few = step.tile.tuning.small_plane // steps.total if isinstance(steps.total, int) else 1
        each_band(step, step.outer, {}, lambda band: _Sweep(step, band, plan).emit(steps), few or 1)


class _Steps(NamedTuple):
    """Steps from `early` up to `whole` meet neither end of the row. All rows share them."""

    early: Int
    whole: Int
    total: Int


def _has_margins(step: Pass[AlongNetwork]) -> bool:
    return step.stage.margin is not None and isinstance(step.source, Partials)


def _count_steps(step: Pass[AlongNetwork], plan: Network) -> _Steps:
    row, pixels = step.tile.row, step.stage.pixels
    (first, length), stride = row.outputs, row.form.stride
    total = (length + (pixels - 1)) // pixels
    if _has_margins(step):
        return _Steps(0, length // pixels, total)
    _, newest = plan.reach(pixels)[0]
    stop, behind = row.cells.start + row.cells.length, 0
    if step.stage.reloads:
        behind = min(plan.levels[1][0].offset, 0)
    early: Int = -(behind // pixels)
    if _meets_border(step):
        size, before = row.extent.border
        stop, reach = smaller(stop, before + size), pixels * stride
        early = larger((before - behind - first * stride + (reach - 1)) // reach, 0)
    whole = clamp(
        ((stop - first * stride) // pixels - newest - 1) // stride + 1, 0, length // pixels
    )
    return _Steps(0 if known(early, 0) else smaller(early, whole), whole, total)


def _meets_border(step: Pass[AlongNetwork]) -> bool:
    return step.tile.row.form.edge is not None and isinstance(step.source, Input)


class _Moment(NamedTuple):
    """One step of a sweep."""

    number: Int
    guarded: bool
    """Whether its loads and stores may lie beyond either end."""
    held: dict[tuple[int, int], State]
    """The vectors known so far, by level and by number from this step's own."""


class _Sweep:
    """One band of rows, from one end of the tile to the other."""

    def __init__(self, step: Pass[AlongNetwork], band: Band, plan: Network) -> None:
        tile = step.tile
        self._step, self._band, self._code, self._reducer = step, band, tile.code, tile.reducer
        self._axis, self._pixels = tile.row, step.stage.pixels
        self._lanes = self._pixels * tile.pixel
        self._network, self._reloads = plan, step.stage.reloads > 0
        self._first = tile.row.outputs.start
        self._carried = self._network.carried(self._pixels)
        self._rows = band.outputs()
        whole = step.outer if band.inner else ()
        self._writers = [step.sink.writer(row, whole) for row in self._rows]

    def emit(self, steps: _Steps) -> None:
        code, form, tuning = self._code, self._axis.form, self._step.tile.tuning
        guarded, plain = partial(self._step_on, True), partial(self._step_on, False)
        unroll = tuning.most_loads // (
            self._band.loads * form.stride * max(self._step.stage.reloads, 1)
        )
        if (
            form.unpadded
            and form.kernel == form.stride
            and not (self._carried or self._step.stage.narrow or _meets_border(self._step))
        ):
            # Windows abut, so the last step can go back over some, and nothing needs a guard.
            for output in code.cover(*self._axis.outputs, self._pixels, unroll):
                self._first = output
                plain(0, ())
            return
        state = self._handed_over(_Moment(0, True, {}), 0)
        state = code.fold(0, steps.early, state, guarded, unroll=tuning.few_taps)
        state = code.fold(steps.early, steps.whole, state, plain, unroll=unroll)
        code.fold(steps.whole, steps.total, state, guarded, unroll=tuning.few_windows + 1)

    def _step_on(self, guarded: bool, index: Int, state: State) -> State:
        fields = len(state) // max(len(self._carried), 1)
        held = {v: state[n * fields : (n + 1) * fields] for n, v in enumerate(self._carried)}
        moment = _Moment(index, guarded, held)
        results = self._vector(moment, len(self._network.levels) - 1, 0)
        self._write(moment, results)
        return self._handed_over(moment, 1)

    def _handed_over(self, moment: _Moment, steps: int) -> State:
        """What the step that comes `steps` later starts from."""
        wanted = [(level, v + steps * self._network.rate(level)) for level, v in self._carried]
        return tuple(field for vector in wanted for field in self._vector(moment, *vector))

    def _vector(self, moment: _Moment, level: int, number: int) -> State:
        if (level, number) not in moment.held:
            place = moment.number * self._network.rate(level) + number
            if self._is_unused(level, place):
                vector = self._blank()
            elif level == 0:
                vector = self._load(place, moment.guarded)
            else:
                terms = self._network.levels[level]
                vector = self._reducer.merge_all([self._term(moment, t, number) for t in terms])
            moment.held[level, number] = vector
        return moment.held[level, number]

    def _is_unused(self, level: int, place: Int) -> bool:
        if not isinstance(place, int):
            return False
        first, last = self._network.reach()[level]
        last_output = self._axis.outputs.length - 1
        beyond = place * self._pixels > last_output * self._network.rate(level) + last
        return beyond is True or (place + 1) * self._pixels <= first

    def _term(self, moment: _Moment, term: Term, number: int) -> State:
        pixels, width = self._pixels, self._lanes // self._pixels
        if self._reloads and term.level == 0 and (_has_margins(self._step) or not moment.guarded):
            cell = self._first + (moment.number + number) * pixels + term.offset
            prefetches = term == self._network.levels[1][0]
            return self._band.read(
                {}, cell, self._lanes, prefetches=prefetches, inside=not moment.guarded
            )
        places = [(number * pixels + lane) * term.step + term.offset for lane in range(pixels)]
        first, last = places[0] // pixels, places[-1] // pixels
        vectors = [self._vector(moment, term.level, n) for n in range(first, last + 1)]
        lanes = [(p - first * pixels) * width + part for p in places for part in range(width)]
        picked = tuple(
            fields[0].pick(lanes, fields[1]) if len(fields) == 2 else join(fields).pick(lanes)
            for fields in zip(*vectors, strict=True)
        )
        return self._reducer.at_tap(picked, term.tap, self._axis.form.key_shift)

    def _load(self, place: Int, guarded: bool) -> State:
        """A vector of the input, counted from the tile's first output."""
        code, axis, pixels, pixel = self._code, self._axis, self._pixels, self._step.tile.pixel
        cell = self._first * axis.form.stride + place * pixels
        left = axis.cells.start + axis.cells.length - cell

        def whole() -> State:
            return self._band.read({}, cell * pixel, self._lanes, inside=not guarded)

        def cut_short() -> State:
            count = smaller(left, pixels) * pixel
            cells = self._band.read({}, cell * pixel, self._lanes, count)
            return self._reducer.where(first_lanes(code, count, self._lanes), cells)

        if not guarded:
            return whole()
        # Where lanes can be masked, that serves a whole vector too, in less code.
        masks = code.machine.masks_loads(8 * self._step.tile.recipe.elements[0].size)
        is_whole = pixels == 1 or ((isinstance(left, int) or not masks) and left >= pixels)
        return code.branch(
            every(left > 0, cell + pixels > axis.cells.start),
            lambda: code.branch(is_whole, whole, cut_short),
            self._blank,
        )

    def _write(self, moment: _Moment, results: State) -> None:
        tile, pixels, (first, length) = self._step.tile, self._pixels, self._axis.outputs
        output, fields = self._first + moment.number * pixels, len(self._reducer.kinds)
        count = smaller(first + length - output, pixels) * tile.pixel if moment.guarded else None
        columns = regular_columns(tile, output, pixels)
        for number, write in reversed(list(enumerate(self._writers))):
            result = results[number * fields : (number + 1) * fields]
            write(output * tile.pixel, result, columns, count)

    def _blank(self) -> State:
        return self._reducer.identity(self._lanes) * len(self._rows)
