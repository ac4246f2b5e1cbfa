"""Windows that slide along one dimension while their partial results stay in registers.

Each step loads the next input vectors of a band of rows, passes them through the dimension's
network and writes a vector to each output row. Along the row a vector holds neighbouring pixels;
along any other dimension it holds a piece of the row at one position.
"""

from functools import partial

from poolsmith.kernels.codegen.code import State
from poolsmith.kernels.codegen.ragged import first_lanes
from poolsmith.kernels.codegen.vector import Int, clamp, every, join, known, smaller
from poolsmith.kernels.window.across import Pass
from poolsmith.kernels.window.band import Band
from poolsmith.kernels.window.network import Term, network
from poolsmith.kernels.window.rows import regular_columns

_MOST_LOADS = 48  # written out for one row
_LONGEST_TAIL = 9


def sweep(step: Pass) -> None:
    tile, (*across, swept) = step.tile, step.stage.dims
    along_row = swept == len(tile.axes) - 1
    leaps = {} if along_row else {swept: None}
    for at in step.rows(leaps | dict.fromkeys(across[-1:], step.stage.band)):
        band = Band(step, across, at)
        if along_row:
            _Sweep(step, band, None, step.stage.pixels * tile.pixel).emit()
            continue
        start, length = (bound * tile.pixel for bound in step.runs[-1])
        for position in tile.code.cover(start, length, step.stage.pixels):
            _Sweep(step, band, position, step.stage.pixels).emit()


class _Sweep:
    def __init__(self, step: Pass, band: Band, column: "Int | None", lanes: int) -> None:
        """`column` is where the vectors lie in the row, unless the sweep runs along the row."""
        self._step, self._band, self._column, self._lanes = step, band, column, lanes
        self._code, self._reducer = step.tile.code, step.tile.reducer
        self._number = step.stage.dims[-1]
        self._axis = step.tile.axes[self._number]
        self._pixels = step.stage.pixels if column is None else 1
        self._network = network(self._axis.form, step.stage.before, self._reducer.is_max)
        self._carried = self._network.carried(self._pixels)
        self._reach = self._network.reach()
        self._rows = band.outputs()
        self._writers = [step.sink.writer(row) for row in self._rows] if column is None else []

    def emit(self) -> None:
        code, axis, pixels = self._code, self._axis, self._pixels
        (first, length), stride = axis.outputs, axis.form.stride
        ahead = self._network.reach(pixels)[0][1] + 1
        loadable = (axis.cells.start + axis.cells.length - first * stride) // pixels
        whole = clamp((loadable - ahead) // stride + 1, 0, length // pixels)
        loads = self._band.loads * stride
        state = _Turn(self, 0, {}, True).hand_over(0)
        state = code.fold(0, whole, state, partial(self._turn, False), unroll=_MOST_LOADS // loads)
        steps = (length + (pixels - 1)) // pixels
        code.fold(whole, steps, state, partial(self._turn, True), unroll=_LONGEST_TAIL)

    def _turn(self, ragged: bool, index: Int, state: State) -> State:
        fields = len(state) // max(len(self._carried), 1)
        held = {v: state[n * fields : (n + 1) * fields] for n, v in enumerate(self._carried)}
        turn = _Turn(self, index, held, ragged)
        self._write(index, turn.vector(len(self._network.levels) - 1, 0), ragged)
        return turn.hand_over(1)

    def _write(self, index: Int, results: State, ragged: bool) -> None:
        tile, pixels, (first, length) = self._step.tile, self._pixels, self._axis.outputs
        output, fields = first + index * pixels, len(self._reducer.kinds)
        for number, row in reversed(list(enumerate(self._rows))):
            result = results[number * fields : (number + 1) * fields]
            if self._column is not None:
                at = [*row[: self._number], output, *row[self._number + 1 :]]
                self._step.sink.writer(at)(self._column, result)
                continue
            count = smaller(length - index * pixels, pixels) * tile.pixel if ragged else None
            columns = regular_columns(tile, output, pixels)
            self._writers[number](output * tile.pixel, result, columns, count)

    def load(self, vector: Int, ragged: bool, behind: bool) -> State:
        """A vector of the input, counted from the tile's first output."""
        tile, axis, pixels = self._step.tile, self._axis, self._pixels
        cell = axis.outputs.start * axis.form.stride + vector * pixels
        left = axis.cells.start + axis.cells.length - cell

        def read() -> State:
            if self._column is not None:
                return self._band.read({self._number: cell}, self._column, self._lanes)
            count = smaller(left, pixels) * tile.pixel
            if not ragged or pixels == 1 or known(count, self._lanes):
                return self._band.read({}, cell * tile.pixel, self._lanes)
            cells = self._band.read({}, cell * tile.pixel, self._lanes, count)
            return self._reducer.where(first_lanes(self._code, count, self._lanes), cells)

        inside = not ragged or every(left > 0, not behind or cell + pixels > axis.cells.start)
        return self._code.branch(inside, read, self.blank)

    def blank(self) -> State:
        return self._reducer.identity(self._lanes) * len(self._rows)


class _Turn:
    """The vectors of the network that one step knows, computed as they are asked for."""

    def __init__(
        self, sweep: _Sweep, index: Int, held: dict[tuple[int, int], State], ragged: bool
    ) -> None:
        self._sweep, self._index, self._held, self._ragged = sweep, index, held, ragged

    def hand_over(self, steps: int) -> State:
        sweep = self._sweep
        wanted = [(level, v + steps * sweep._network.rate(level)) for level, v in sweep._carried]
        return tuple(field for level, vector in wanted for field in self.vector(level, vector))

    def vector(self, level: int, number: int) -> State:
        if (level, number) not in self._held:
            self._held[level, number] = self._computed(level, number)
        return self._held[level, number]

    def _computed(self, level: int, number: int) -> State:
        sweep = self._sweep
        rate, pixels, (first, last) = sweep._network.rate(level), sweep._pixels, sweep._reach[level]
        absolute, length = self._index * rate + number, sweep._axis.outputs.length
        if isinstance(absolute, int):
            beyond = isinstance(length, int) and absolute * pixels > (length - 1) * rate + last
            if beyond or (absolute + 1) * pixels <= first:
                return sweep.blank()
        if level == 0:
            return sweep.load(absolute, self._ragged, number < 0)
        terms = sweep._network.levels[level]
        return sweep._reducer.merge_all([self._shifted(term, number) for term in terms])

    def _shifted(self, term: Term, number: int) -> State:
        sweep, pixels = self._sweep, self._sweep._pixels
        places = [(number * pixels + lane) * term.step + term.offset for lane in range(pixels)]
        first, last = places[0] // pixels, places[-1] // pixels
        vectors = [self.vector(term.level, vector) for vector in range(first, last + 1)]
        width = sweep._lanes // pixels
        lanes = [(p - first * pixels) * width + part for p in places for part in range(width)]
        picked = tuple(
            fields[0].pick(lanes, fields[1]) if len(fields) == 2 else join(fields).pick(lanes)
            for fields in zip(*vectors, strict=True)
        )
        return sweep._reducer.at_tap(picked, term.tap, sweep._axis.form.key_shift)
