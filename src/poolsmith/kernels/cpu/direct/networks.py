"""Sorted lists of vectors, merged lane by lane: one generator of networks for every size.

Short lists are merged in registers by Batcher's odd-even network, less whatever the wanted ranks do
not need. Long ones are merged in memory by looped bitonic passes.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from poolsmith.core.windows import ceil_div
from poolsmith.kernels.codegen.code import Code
from poolsmith.kernels.codegen.vector import Int, Kind, Value, select

BLOCK = 16
"""The most vectors that a bitonic pass orders in registers. A list may be written up to one."""
_RADIX = 8
_Exchange: TypeAlias = tuple[int, int, int, int]
"""Two places to compare, and those of the smaller and the larger."""


class Wanted(NamedTuple):
    """Of `cells` in all, the ranks from `low` to `high`."""

    cells: int
    low: int
    high: int

    def among(self, seen: int) -> range:
        """The ranks among some of the cells that could still turn out to be wanted."""
        return range(max(self.low - (self.cells - seen), 0), min(self.high + 1, seen))


class Sorted(NamedTuple):
    """The ranks `Wanted.among` some cells: vectors in registers, or the address of the first."""

    cells: int
    where: "tuple[Value, ...] | Int"


class Merger:
    """Merges sorted lists. Its routines are shared by all the functions of a kernel."""

    def __init__(
        self, code: Code, wanted: Wanted, kind: Kind, lanes: int, longest_held: int
    ) -> None:
        self.wanted, self.size = wanted, kind.size * lanes
        self._code, self._kind, self._lanes, self._longest_held = code, kind, lanes, longest_held
        self.highest = highest(kind)
        self._block = min(code.machine.registers // 2, BLOCK)
        self._routine = cache(self._build)

    def length(self, cells: int) -> int:
        return len(self.wanted.among(cells))

    def load(self, code: Code, address: Int, place: Int = 0) -> Value:
        return code.load(address + place * self.size, self._kind, self._lanes)

    def held(self, code: Code, items: Sorted) -> tuple[Value, ...]:
        if isinstance(items.where, tuple):
            return items.where
        return tuple(self.load(code, items.where, n) for n in range(self.length(items.cells)))

    def stored(self, code: Code, items: Sorted, target: Int) -> Sorted:
        for place, vector in enumerate(self.held(code, items)):
            code.store(target + place * self.size, vector)
        return Sorted(items.cells, target)

    def in_registers(self, code: Code, lists: Sequence[Sorted]) -> Sorted:
        if len(lists) == 1:
            return lists[0]
        a, b = (
            self.in_registers(code, part)
            for part in (lists[: len(lists) // 2], lists[len(lists) // 2 :])
        )
        kept, places = self._kept(a, b), dict(enumerate((*self.held(code, a), *self.held(code, b))))
        exchanges, order = _odd_even(self.length(a.cells), self.length(b.cells), kept)
        for first, second, low, high in exchanges:
            x, y = places[first], places[second]
            swap = y < x
            places |= {n: select(swap, *pair) for n, pair in ((low, (y, x)), (high, (x, y))) if n}
        return Sorted(a.cells + b.cells, tuple(places[n] for n in order))

    def merged(self, code: Code, a: Sorted, b: Sorted, target: Int) -> Sorted:
        """Two lists in memory. `target` has room for both and a block."""
        first, second, kept = self.length(a.cells), self.length(b.cells), self._kept(a, b)
        if first + second <= self._longest_held * (2 if len(kept) <= 4 else 1):
            return self.stored(code, self.in_registers(code, [a, b]), target)
        assert not isinstance(a.where, tuple) and not isinstance(b.where, tuple)
        # The highest cells, falling and then rising: b from its top, meeting a from its top.
        #   b   9 7 4 .
        #   a   . 2 5 8     larger of each pair: 9 7 5 8
        count, size = first + second - kept.start, self.size
        ends = sorted({0, max(count - first, 0), min(second, count), count})
        for start, stop in pairwise(ends):
            falling = (b.where + (second - 1 - start) * size, -size)
            rising = (a.where + (first - count + start) * size, size)
            runs = (
                (falling if start < second else rising),
                (rising if start >= count - first else falling),
            )
            self._call(
                code, self._larger, (), target + start * size, *runs[0], *runs[1], stop - start
            )
        padded = ceil_div(count, self._block) * self._block
        for place in code.loop(count, padded):
            code.store(target + place * size, code.value(self.highest, self._kind, self._lanes))
        self._order(code, target, padded, len(kept))
        return Sorted(a.cells + b.cells, target)

    def merge_runs(
        self, code: Code, first: Int, runs: int, cells: int, target: Int, spare: Int
    ) -> Sorted:
        """Adjoining lists of `cells` each, as one. `spare` has room for `spare_vectors`."""
        if runs == 1:
            return Sorted(cells, first)
        self._call(code, self._runs, (runs, cells), first, target, spare)
        return Sorted(runs * cells, target)

    def _runs(self, code: Code, runs: int, cells: int) -> None:
        (first, target, spare), step = code.arguments, self.length(cells) * self.size
        if runs * self.length(cells) <= self._longest_held // 3:
            lists = [Sorted(cells, first + n * step) for n in range(runs)]
            self.stored(code, self.in_registers(code, lists), target)
            return
        most = 1 << (runs - 1).bit_length() - 1  # so that few sizes need a routine
        second, rest = (
            spare + n * step + more * BLOCK * self.size for n, more in ((most, 1), (runs, 2))
        )
        a = self.merge_runs(code, first, most, cells, spare, rest)
        b = self.merge_runs(code, first + most * step, runs - most, cells, second, rest)
        self.merged(code, a, b, target)

    def _kept(self, a: Sorted, b: Sorted) -> range:
        """The places in the merge of two lists that are still wanted."""
        among, dropped = self.wanted.among, sum(self.wanted.among(x.cells).start for x in (a, b))
        return range(
            among(a.cells + b.cells).start - dropped, among(a.cells + b.cells).stop - dropped
        )

    def _order(self, code: Code, address: Int, count: int, wanted: int) -> None:
        """Put the lowest of a bitonic list in order. Beyond its end, all is as if highest."""
        if count == self._block or (count.bit_count() == 1 and wanted > count // 2):
            self._call(code, self._cleaned, (count,), address)
            return
        half = 1 << (count - 1).bit_length() - 1
        self._call(code, self._exchanged, (), address, half * self.size, count - half)
        self._order(code, address, half, min(wanted, half))
        if wanted > half:
            self._order(code, address + half * self.size, count - half, wanted - half)

    def _cleaned(self, code: Code, count: int) -> None:
        (address,) = code.arguments
        held = count if count == self._block else min(count // self._block, _RADIX)
        apart = count // held
        for first in code.loop(0, apart):
            self._clean_held(code, [address + (first + n * apart) * self.size for n in range(held)])
        for part in code.loop(0, count, apart) if apart > 1 else ():
            self._call(code, self._cleaned, (apart,), address + part * self.size)

    def _exchanged(self, code: Code) -> None:
        address, distance, count = code.arguments
        for place in code.loop(address, address + count * self.size, self.size):
            self._clean_held(code, [place, place + distance])

    def _clean_held(self, code: Code, addresses: Sequence[Int]) -> None:
        vectors, gap = [self.load(code, address) for address in addresses], len(addresses)
        while gap := gap // 2:
            for n in (n for n in range(len(vectors)) if not n & gap):
                x, y = vectors[n], vectors[n + gap]
                swap = y < x
                vectors[n], vectors[n + gap] = select(swap, y, x), select(swap, x, y)
        for address, vector in zip(addresses, vectors, strict=True):
            code.store(address, vector)

    def _larger(self, code: Code) -> None:
        target, a, a_step, b, b_step, count = code.arguments

        def step(place: Int, sources: tuple[Value, ...]) -> tuple[Value, ...]:
            x, y = (self.load(code, source) for source in sources)
            code.store(place, select(y < x, x, y))
            return sources[0] + a_step, sources[1] + b_step

        code.fold(target, target + count * self.size, (a, b), step, self.size)

    def _call(
        self, code: Code, body: Callable[..., None], sizes: tuple[int, ...], *arguments: Int
    ) -> None:
        code.call(code.address_of(self._routine(body, sizes, len(arguments))), *arguments)

    def _build(self, body: Callable[..., None], sizes: tuple[int, ...], arguments: int) -> Code:
        routine = self._code.routine(arguments)
        body(routine, *sizes)
        routine.finish(0)
        return routine


def highest(kind: Kind) -> float:
    return math.inf if kind.family == "f" else (1 << kind.bits - (kind.family == "i")) - 1


def spare_vectors(length: int) -> int:
    """What `merge_runs` needs for lists of this length in all."""
    return 3 * length + 2 * BLOCK * (length.bit_length() + 1)


@lru_cache(256)
def _odd_even(first: int, second: int, kept: range) -> tuple[list[_Exchange], list[int]]:
    """The exchanges that merge two lists, and the places of the kept results. 0 is not needed."""
    exchanges: list[_Exchange] = []

    def exchanged(x: int, y: int) -> list[int]:
        fresh = first + second + 2 * len(exchanges)
        exchanges.append((x, y, fresh, fresh + 1))
        return [fresh, fresh + 1]

    def merge(a: list[int], b: list[int]) -> list[int]:
        if not a or not b:
            return a or b
        if len(a) == len(b) == 1:
            return exchanged(*a, *b)
        (lowest, *evens), odds = merge(a[::2], b[::2]), merge(a[1::2], b[1::2])
        middle = [place for pair in zip(odds, evens, strict=False) for place in exchanged(*pair)]
        return [lowest, *middle, *odds[len(evens) :], *evens[len(odds) :]]

    order = merge(list(range(first)), list(range(first, first + second)))[kept.start : kept.stop]
    needed, live = set(order), list[_Exchange]()
    for x, y, low, high in reversed(exchanges):
        if {low, high} & needed:
            live.append((x, y, low * (low in needed), high * (high in needed)))
            needed |= {x, y}
    return live[::-1], order
