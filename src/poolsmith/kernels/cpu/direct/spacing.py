"""Windows with a stride along a row: picking one tap of each from a run of cells.

Strides of 2 and 4 split the vectors in halves without moving a lane out of its block of 16 bytes,
which is far cheaper. The windows' lanes are then out of order, until their results are put back:

    cells   a0 a1 b0 b1 | c0 c1 d0 d1     e0 e1 f0 f1 | g0 g1 h0 h1
    tap 0   a0 b0 e0 f0 | c0 d0 g0 h0
"""

from poolsmith.kernels.codegen.transposes import block_cells
from poolsmith.kernels.codegen.vector import Kind, Value
from poolsmith.kernels.cpu.direct.staging import Staging


class Spacing:
    def __init__(self, staging: Staging, kind: Kind) -> None:
        self._staging, lanes, pixel = staging, staging.lanes, staging.pixel
        self.pixels = 1 if staging.transposed else staging.forms[-1].stride
        """From one lane's window to the next."""
        block, self._halves = block_cells(kind, lanes), list[list[int]]()
        if self.pixels in (2, 4) and block % (self.pixels * pixel) == 0:
            starts = [start + vector for start in range(0, lanes, block) for vector in (0, lanes)]
            both = [start + lane for start in starts for lane in range(block)]
            self._halves = [[lane for lane in both if lane // pixel % 2 == odd] for odd in (0, 1)]

    def loads(self, offset: int) -> range:
        """The vectors for a tap. Taps less than one spacing apart share them."""
        lanes, pixel = self._staging.lanes, self._staging.pixel
        phase = offset % lanes % (self.pixels * pixel) // pixel * pixel
        needed = self.pixels * lanes if self._halves else self._places(phase)[-1] + 1
        return range(offset - phase, offset - phase + needed, lanes)

    @property
    def reach(self) -> int:
        """The elements of a row that a vector of windows loads; 0 if it has lanes to spare."""
        staging = self._staging
        ends = (self.loads(offset)[-1] + staging.lanes for offset in staging.across)
        return max(ends) * (staging.step == staging.lanes)

    def picked(self, cells: Value, phase: int) -> Value:
        """Each window's tap at this element of its stride."""
        lanes = self._staging.lanes
        if not self._halves:
            places = self._places(phase)
            return cells.pick(places + places[-1:] * (lanes - len(places)))
        tap = phase // self._staging.pixel
        vectors = [cells.pick(range(n, n + lanes)) for n in range(0, cells.lanes, lanes)]
        while len(vectors) > 1:
            picks, tap = self._halves[tap & 1], tap >> 1
            vectors = [a.pick(picks, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
        return vectors[0]

    def in_order(self, windows: Value) -> Value:
        if not self._halves:
            return windows
        lanes = self._staging.lanes
        cells = list(range(self.pixels * lanes))
        while len(cells) > lanes:
            cells = [cells[n + k] for n in range(0, len(cells), 2 * lanes) for k in self._halves[0]]
        return windows.pick(sorted(range(lanes), key=cells.__getitem__))

    def _places(self, phase: int) -> list[int]:
        pixel, lanes = self._staging.pixel, range(self._staging.step)
        return [n // pixel * pixel * self.pixels + n % pixel + phase for n in lanes]
