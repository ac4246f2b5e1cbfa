"""Which thread does what: plain data, chosen by an estimate of instructions and cache traffic."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from poolsmith.core.windows import Proportional, ceil_div
from poolsmith.kernels.gpu.dimensions import GridAxis, dilation_of
from poolsmith.kernels.gpu.machines import VECTOR_BYTES
from poolsmith.kernels.gpu.thread import BLOCK_THREADS, WARP_THREADS, GlobalArray

BUSY_THREADS = 1 << 16
"""About as many as it takes to hide the latency of a large GPU's memory."""
UNROLLED_TURNS = 16

# What one thread may hold at once. More would make the code long, and its registers spill.
_MOST_CELLS = 320
_MOST_TARGETS = 64
_MOST_PAIRED_CELLS = 64
_MOST_PAIRS = 512
_TILE_PERIODS = (1, 2, 3, 4, 5, 7, 8, 16)
_LINE_BYTES = 128
_LANES = (1, 2, 4, 8, 16, 32)

# Costs, in instructions.
_THREAD_COST = 40
_TURN_COST = 12
_PAIR_COST = 3
_ACCESS_COST = 3
_LINE_COST = 2
_LAUNCH_COST = 1000


class Mapping(NamedTuple):
    """Each thread makes a tile of the targets, from a loop over chunks of their windows.

    The turns of that loop are dealt out among `lanes` neighbouring threads, which merge their
    results by shuffles, and among `pieces`, whose results another kernel merges.
    """

    dimensions: tuple[GridAxis, ...]
    """Slowest first. If there are several pieces, the first counts them."""
    sources: tuple[GlobalArray, ...]
    targets: tuple[GlobalArray, ...]
    lanes: int = 1
    pieces: int = 1
    merge_cost: int = 1
    """How many times the registers and code of a plain float32 sum each cell takes."""

    @property
    def threads(self) -> int:
        return math.prod(d.tiles for d in self.dimensions) * self.lanes

    @property
    def turns(self) -> int:
        """Of all the threads that share a tile."""
        return math.prod(d.turns for d in self.dimensions)

    @property
    def thread_turns(self) -> int:
        return ceil_div(self.turns, self.lanes * self.pieces)

    @property
    def cells(self) -> int:
        """That a thread reads in one turn."""
        return math.prod(len(d.offsets) for d in self.dimensions)

    @property
    def turns_in_flight(self) -> int:
        """How many turns are written out together, so that their loads overlap."""
        room = max(_MOST_CELLS // (self.merge_cost * max(self.cells, 1)), 1)
        return self.thread_turns if self.thread_turns <= min(room, UNROLLED_TURNS) else min(room, 4)

    @property
    def wide(self) -> bool:
        """Whether some coordinate or offset, even of a tap that is never read, needs 64 bits."""
        reaches = [self.threads + BLOCK_THREADS, 2 * self.turns + self.lanes * self.pieces]
        source_reach = target_reach = 0
        spare_turns = self.lanes * self.pieces * UNROLLED_TURNS
        for d in self.dimensions:
            windows, targets = d.windows, d.tiles * d.tile
            cells = abs(windows.taps(0).start) + max(abs(windows.taps(targets).stop), windows.size)
            cells += (d.chunk or 0) * dilation_of(windows) * spare_turns
            source_reach += cells * max(1, *map(abs, d.source_strides))
            target_reach += targets * max(1, *map(abs, d.target_strides))
            for table in (windows, d.pooled):
                if isinstance(table, Proportional):
                    reaches.append((table.count + d.tile) * table.pace + abs(table.start))
                    reaches.append((table.count + d.tile) * table.pace + abs(table.stop))
                elif table is not None:
                    reaches += map(abs, (table.taps(0).start, table.taps(table.count).stop))
            if d.pooled is not None:
                reaches += (2 * abs(end) for end in d.pooled.counted)
        return max(source_reach, target_reach, *reaches) >= 2**31

    def source_width(self, number: int) -> int:
        """How many elements along the last dimension one access may take."""
        strides = [d.source_strides[number] for d in self.dimensions]
        return _width(self.sources[number], strides, self.dimensions[-1].source_grain)

    def target_width(self, number: int) -> int:
        strides = [d.target_strides[number] for d in self.dimensions]
        return _width(self.targets[number], strides, self.dimensions[-1].target_grain)


def _width(buffer: GlobalArray, strides: Sequence[int], grain: int) -> int:
    if strides[-1] != 1:
        return 1
    return math.gcd(buffer.alignment // buffer.dtype.itemsize, grain, *strides[:-1])


def choose(plain: Mapping, pairwise: bool) -> Mapping:
    """`pairwise` says that no target shares any work with another, beyond its loads."""
    found = candidates(plain)
    if pairwise:
        found = (m for m in found if m.cells <= _MOST_PAIRED_CELLS and _pairs(m) <= _MOST_PAIRS)
    best = min(found, key=lambda mapping: _cost(mapping, pairwise))
    return best._replace(merge_cost=best.merge_cost * _PAIR_COST) if pairwise else best


def _pairs(mapping: Mapping) -> int:
    """Of a target and a source that it reads, in one turn."""
    return math.prod(sum(map(len, d.taps)) for d in mapping.dimensions)


def candidates(plain: Mapping) -> Iterator[Mapping]:
    """Tiles of whole windows, and then loops over chunks of them."""
    *outer, inner = plain.dimensions
    tilings = [_tilings(d) if d.pooled or d.windows.longest > 1 else [d] for d in outer]
    tilings.append(_tilings(inner))
    if outer and not outer[0].pooled and any(d.period[0] > 4 for d in plain.dimensions):
        # Irregular windows are costly to find, and are the same in every plane.
        tilings[0].append(replace(outer[0], tile=min(outer[0].windows.count, 8)))
    most_cells = _MOST_CELLS // plain.merge_cost
    for dimensions in itertools.product(*tilings):
        if math.prod(d.tile for d in dimensions) <= max(_MOST_TARGETS // plain.merge_cost, 1):
            tiled = plain._replace(dimensions=dimensions)
            if tiled.cells <= most_cells:
                yield tiled
    vector = VECTOR_BYTES // plain.sources[0].dtype.itemsize
    chunkings = [_chunkings(d, (1, UNROLLED_TURNS)) or [d] for d in outer]
    chunkings.append(_chunkings(inner, (1, 2, vector, UNROLLED_TURNS)) or tilings[-1])
    for dimensions in itertools.product(*chunkings):
        looped = plain._replace(dimensions=dimensions)
        if looped.turns > 1 and looped.cells <= most_cells // 4:
            yield from (looped._replace(lanes=n) for n in _LANES if n <= looped.turns)


def _tilings(dimension: GridAxis) -> list[GridAxis]:
    count, period = dimension.windows.count, dimension.period[0]
    tiles = sorted({1, count, *(period * n for n in _TILE_PERIODS)})
    tilings = [replace(dimension, tile=tile) for tile in tiles if tile <= min(count, _MOST_TARGETS)]
    return [d for d in tilings if max(map(len, d.taps)) <= _MOST_CELLS]


def _chunkings(dimension: GridAxis, limits: Sequence[int]) -> list[GridAxis]:
    longest = dimension.windows.longest
    if longest <= 1:
        return []
    chunks = {ceil_div(longest, ceil_div(longest, limit)) for limit in limits}
    return [replace(dimension, chunk=chunk) for chunk in sorted(chunks)]


def _cost(mapping: Mapping, pairwise: bool) -> float:
    """The instructions of all threads. Too few threads take as long as enough would."""
    dimensions = mapping.dimensions
    targets, cells = math.prod(d.tile for d in dimensions), mapping.cells
    merges = _PAIR_COST * _pairs(mapping) if pairwise else _merges(dimensions)
    turn = (
        (cells + merges) * mapping.merge_cost
        + _load_cost(mapping)
        + _TURN_COST * (mapping.turns > 1)
    )
    pieces = pieces_for(mapping)
    shuffles = 2 * targets * (mapping.lanes.bit_length() - 1)
    thread = ceil_div(mapping.thread_turns, pieces) * turn
    irregular = sum(not d.periodic and d.period[0] > 1 for d in dimensions)
    thread += _THREAD_COST * (1 + irregular) + shuffles + _store_cost(mapping)
    # Registers that a thread holds leave room for fewer threads.
    crowding = 1 + (targets + cells / 4) * min(mapping.merge_cost, 3) / 128
    cost = thread * crowding * max(mapping.threads * pieces, BUSY_THREADS)
    if pieces > 1:  # another kernel merges them, at best with a warp for each target
        warps = max(mapping.threads // mapping.lanes * targets, BUSY_THREADS // WARP_THREADS)
        cost += _LAUNCH_COST * BUSY_THREADS + _TURN_COST * pieces * warps
    return cost


def _merges(dimensions: Sequence[GridAxis]) -> int:
    """Axis by axis from the innermost; overlapping windows share prefixes and suffixes."""
    merges, made = 0, 1
    for d in reversed(dimensions):
        apart = sum(len(taps) - 1 for taps in d.taps if taps)
        merges = merges * len(d.offsets) + made * min(apart, 2 * len(d.offsets) + d.tile)
        made *= d.tile
    return merges


def _load_cost(mapping: Mapping) -> int:
    *outer, inner = mapping.dimensions
    rows = math.prod(len(d.offsets) for d in outer)
    looped = [d for d in mapping.dimensions if d.turns > 1]
    cost = 0
    for number, buffer in enumerate(mapping.sources):
        width = mapping.source_width(number)
        steps = [(d.tiles, d.pace * d.source_strides[number]) for d in mapping.dimensions]
        steps += [(mapping.lanes, (d.chunk or 0) * d.source_strides[number]) for d in looped[-1:]]
        accesses = rows * len({offset // width for offset in inner.offsets})
        cost += accesses * (_ACCESS_COST + _LINE_COST * _lines(buffer, width, steps))
    return cost


def _store_cost(mapping: Mapping) -> int:
    targets, cost = math.prod(d.tile for d in mapping.dimensions), 0
    for number, buffer in enumerate(mapping.targets):
        width = mapping.target_width(number)
        steps = [(d.tiles, d.tile * d.target_strides[number]) for d in mapping.dimensions]
        lines = _lines(buffer, width, [*steps, (mapping.lanes, 0)])
        # Stores pass through the first-level cache, so a scattered one costs more than a load.
        cost += targets + targets // width * (_ACCESS_COST + 2 * _LINE_COST * lines)
    return cost


def _lines(buffer: GlobalArray, width: int, steps: Sequence[tuple[int, int]]) -> int:
    """The cache lines that one access by a warp touches.

    `steps` has, for each digit of the thread's number, its count and what it adds in elements.
    """
    within, left = [], WARP_THREADS
    for count, step in reversed(steps):
        within.append((abs(step) * buffer.dtype.itemsize, min(count, left)))
        left = ceil_div(left, count)
    runs, span = 1, width * buffer.dtype.itemsize
    for step, count in sorted(within):
        if step <= max(span, _LINE_BYTES):
            span += (count - 1) * step
        else:
            runs *= count
    return runs * ceil_div(span, _LINE_BYTES)


def pieces_for(mapping: Mapping) -> int:
    """Among how many pieces to deal a long loop: to fill the GPU, and to keep float sums short."""
    turns = mapping.thread_turns
    wanted = max(ceil_div(4 * BUSY_THREADS, mapping.threads), ceil_div(turns, 256))
    return min(wanted, turns // UNROLLED_TURNS) if turns > 4 * UNROLLED_TURNS else 1
