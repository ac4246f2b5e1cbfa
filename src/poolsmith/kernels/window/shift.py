"""Regular windows along the row: each tap is the same load, shifted."""

from collections.abc import Sequence
from functools import cache, partial

from poolsmith.kernels.codegen.code import State
from poolsmith.kernels.codegen.vector import I32, Int, Value, clamp, every, join
from poolsmith.kernels.window.across import Pass
from poolsmith.kernels.window.recipe import RADIX
from poolsmith.kernels.window.rows import Columns, Partials, Reader, Tile, Writer

_MOST_LOADS = 48  # written out for one row
_HALF_VECTOR = 128  # x86 shuffles are cheapest within this many bits


def shift(step: Pass) -> None:
    tile, (start, length) = step.tile, step.runs[-1]
    rungs = _climb(step) if step.stage.rungs else []
    taps = _taps(tile.row.form.kernel, step.stage.rungs, overlap=tile.reducer.is_max)

    def slide(at: Sequence[Int], write: Writer, read: Reader, rows: int) -> None:
        readers = [read, *(rung.reader(at) for rung in rungs)]
        loads = rows * len(taps) * tile.row.form.stride
        for output in tile.code.cover(
            start, length, step.stage.pixels, _MOST_LOADS // (loads or 99)
        ):
            windows = _Windows(tile, step.stage.pixels, output, readers, taps)
            write(output * tile.pixel, windows.reduced(), Columns(windows.divisor, windows.place))

    for at in step.rows():
        step.with_rows(at, partial(slide, at, step.sink.writer(at)))


def _taps(kernel: int, rungs: int, overlap: bool) -> list[tuple[int, int]]:
    """A window as (rung, first tap) pairs; rung r holds partial results of RADIX**r taps."""
    if overlap:
        width = RADIX**rungs
        return [(rungs, min(tap, kernel - width)) for tap in range(0, kernel, width)]
    taps, done = [], 0
    for rung in reversed(range(rungs + 1)):
        while done + RADIX**rung <= kernel:
            taps.append((rung, done))
            done += RADIX**rung
    return taps


def _climb(step: Pass) -> list[Partials]:
    """Build each rung from the one below, over the tile's rows as if they were one."""
    tile, below = step.tile, step.source
    assert isinstance(below, Partials)
    reducer, form, tiling = tile.reducer, tile.row.form, tile.sizes.tiling
    lanes = tile.code.machine.vector_bits // reducer.kinds[0].bits
    spacing = (tiling.suffixes - tiling.spare) // step.stage.rungs
    length = step.runs[0].length * below.buffer.strides[0]
    rungs = []
    for rung in range(step.stage.rungs):
        buffer = below.buffer._replace(start=tiling.spare + spacing * rung)
        taps = range(0, RADIX ** (rung + 1), RADIX**rung)
        length -= taps[-1] * form.dilation * tile.pixel
        for place in tile.code.loop(0, length, lanes):
            first = below.buffer.start + place
            parts = [tile.load(first + tap * form.dilation * tile.pixel, lanes) for tap in taps]
            keyed = [reducer.at_tap(p, t, form.key_shift) for p, t in zip(parts, taps, strict=True)]
            tile.store(buffer.start + place, reducer.merge_all(keyed))
        below = Partials(tile, buffer, below.corner)
        rungs.append(below)
    return rungs


class _Windows:
    """One vector of neighbouring windows. No load reaches beyond their last cell."""

    def __init__(
        self,
        tile: Tile,
        pixels: int,
        output: Int,
        readers: Sequence[Reader],
        taps: Sequence[tuple[int, int]],
    ) -> None:
        self._tile, self._form, self._pixels, self._taps = tile, tile.row.form, pixels, taps
        self._output, self._start = output, tile.row.start(output)
        first = self._start * tile.pixel
        self._read = cache(
            lambda rung, cell: readers[rung](first + cell * tile.pixel, pixels * tile.pixel)
        )

    def reduced(self) -> State:
        form, pixels, pixel = self._form, self._pixels, self._tile.pixel
        if form.stride == 2 and pixel == 1 and pixels > 1 and form.kernel > 1:
            if not any(rung for rung, _ in self._taps):
                return self._pairs()
        # Reduce at every position, then keep those at which a window starts.
        span = (pixels - 1) * form.stride + 1
        starts = [min(cell, span - pixels) for cell in range(0, span, pixels)]
        chunks = [
            self._merged([self._read(rung, cell + tap * form.dilation) for rung, tap in self._taps])
            for cell in starts
        ]
        kept = []
        for cell in range(0, span, form.stride):
            chunk = cell // pixels
            first = (chunk * pixels + cell - starts[chunk]) * pixel
            kept += range(first, first + pixel)
        return tuple(join(fields).pick(kept) for fields in zip(*chunks, strict=True))

    def divisor(self) -> Value:
        tile, form = self._tile, self._form
        code, reducer = tile.code, tile.reducer
        span = (form.kernel - 1) * form.dilation + 1
        reach = (self._pixels - 1) * form.stride + span
        low, high = (bound - self._start for bound in tile.row.extent.counted)

        def clipped() -> State:
            starts = code.vector(self._offsets(), I32)
            near = (code.value(clamp(bound, 0, reach), I32) for bound in (low, high))
            return (reducer.as_divisor(tile.row.count_taps(starts, starts + span, *near)),)

        whole = reducer.as_divisor(form.kernel).spread(self._pixels * tile.pixel)
        return code.branch(every(low <= 0, high >= reach), lambda: (whole,), clipped, True)[0]

    def place(self) -> Value:
        code, arithmetic = self._tile.code, self._tile.recipe.arithmetic
        assert arithmetic.index is not None
        if arithmetic.counts_taps:
            return code.value(0, arithmetic.index)
        offsets = code.vector(self._offsets(), arithmetic.index)
        return offsets + code.value(self._start, arithmetic.index)

    def _offsets(self) -> list[int]:
        pixel = self._tile.pixel
        return [lane // pixel * self._form.stride for lane in range(self._pixels * pixel)]

    def _merged(self, parts: Sequence[State]) -> State:
        reducer, taps = self._tile.reducer, (tap for _, tap in self._taps)
        keyed = zip(parts, taps, strict=True)
        return reducer.merge_all([reducer.at_tap(p, t, self._form.key_shift) for p, t in keyed])

    def _pairs(self) -> State:
        """Stride 2: split even cells from odd, which halves the merges. Order is mended last."""
        lanes = self._pixels
        group = lanes
        if self._tile.code.machine.is_x86:
            group = min(max(_HALF_VECTOR // self._tile.reducer.kinds[0].bits, 2), lanes)
        evens = [
            side + block + lane
            for block in range(0, lanes, group)
            for side in (0, lanes)
            for lane in range(0, group, 2)
        ]
        parts = []
        for _, tap in self._taps:
            cell = tap * self._form.dilation
            odd = min(cell, 1)
            fields = zip(self._read(0, cell - odd), self._read(0, cell - odd + lanes), strict=True)
            parts.append(tuple(a.pick([lane + odd for lane in evens], b) for a, b in fields))
        order = [evens.index(2 * lane) for lane in range(lanes)]
        return tuple(field.pick(order) for field in self._merged(parts))
