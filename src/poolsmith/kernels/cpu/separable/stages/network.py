"""A sliding window as a network of shifts and merges, in which neighbours share partial results.

Level 0 is the input. Every other level has one position for each output, and merges a few
terms. A stride splits the input into phases; then runs of taps double from level to level, so
a window of k taps costs about log k merges. The last level is the result.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from poolsmith.kernels.cpu.separable.sizes import Form


class Term(NamedTuple):
    """Position x takes position `x * step + offset` of an earlier level."""

    level: int
    offset: int
    step: int = 1
    tap: int = 0
    """Where it starts within the run of taps that it is merged into."""


class Network:
    def __init__(self, form: Form, before: int, overlap: bool, loaded: int = 0) -> None:
        """`overlap` says that a tap may be merged twice, as in a maximum.

        If `loaded` is half a vector, each of the input's terms is to be loaded where it lies,
        and all but one of the others move by whole vectors. Stride and dilation must be 1.
        """
        self._form, self._before, self._overlap, self._loaded = form, before, overlap, loaded
        # Taps this far apart lie in the same phase.
        self._period = form.stride // math.gcd(form.stride, form.dilation)
        self._reach: dict[int, list[tuple[int, int]]] = {}
        self._carried: dict[int, list[tuple[int, int]]] = {}
        self.levels: list[tuple[Term, ...]] = [()]
        if loaded:
            self._add_aligned_levels(loaded)
        elif form.kernel > 1:
            self.levels.append(self._halves(0, form.kernel))
        else:
            self.levels.append((self._run(0, 1),))

    def rate(self, level: int) -> int:
        """Positions for each output."""
        return 1 if level else self._form.stride

    def reach(self, pixels: int = 1) -> list[tuple[int, int]]:
        """For each level, the first and last vector of `pixels` that output vector 0 needs."""
        if pixels not in self._reach:
            self._reach[pixels] = self._needs(pixels, steady=False)
        return self._reach[pixels]

    def carried(self, pixels: int) -> list[tuple[int, int]]:
        """The (level, vector) pairs that output vector 0 can take over from those before it."""
        if pixels not in self._carried:
            self._carried[pixels] = [
                (level, vector)
                for level, (first, last) in enumerate(self._needs(pixels, steady=True))
                for vector in range(first, last - self.rate(level) + 1)
                if level or not self._loaded
            ]
        return self._carried[pixels]

    def _needs(self, pixels: int, steady: bool) -> list[tuple[int, int]]:
        """In a steady sweep, only the last vector of each level is still to be computed."""
        needs = {len(self.levels) - 1: (0, 0)}
        for level in reversed(range(1, len(self.levels))):
            first, last = needs[level]
            for term in self.levels[level]:
                low = ((last if steady else first) * pixels * term.step + term.offset) // pixels
                high = (((last + 1) * pixels - 1) * term.step + term.offset) // pixels
                known = needs.get(term.level, (low, high))
                needs[term.level] = min(low, known[0]), max(high, known[1])
        return [needs[level] for level in range(len(self.levels))]

    def _add_aligned_levels(self, half: int) -> None:
        """The window is some whole vectors of taps, then perhaps half of one, then single taps."""
        (halves, single), start = divmod(self._form.kernel, half), -self._before
        vectors, odd = divmod(halves, 2)
        end = start + halves * half
        self.levels.append(tuple(Term(0, cell) for cell in range(end - half, end)))
        self.levels.append((Term(1, -half * (1 + odd)), Term(1, -half * odd)))
        runs: list[Term] = []
        for power in range(vectors.bit_length()):
            if power:
                self.levels.append((Term(power + 1, -half << power), Term(power + 1, 0)))
            if vectors >> power & 1:
                runs.insert(0, Term(power + 2, -2 * half * (vectors % (1 << power))))
        singles = [Term(0, cell) for cell in range(end, end + single)]
        self.levels.append((*runs, *[Term(1, 0)] * odd, *singles))

    def _run(self, first: int, taps: int) -> Term:
        """A level's position x ends at the input's position x, so no level looks ahead."""
        cell = (first + taps - 1) * self._form.dilation - self._before
        shift, phase = divmod(cell, self._form.stride)
        terms: tuple[Term, ...] = (Term(0, phase, self._form.stride),)
        if taps > 1:
            halves = self._halves(first, taps)
            terms = tuple(t._replace(offset=t.offset - shift, tap=t.tap - first) for t in halves)
        elif self._form.stride == 1:
            return Term(0, shift, tap=first)
        if terms not in self.levels:
            self.levels.append(terms)
        return Term(self.levels.index(terms), shift, tap=first)

    def _halves(self, first: int, taps: int) -> tuple[Term, ...]:
        periods = (taps - 1) // self._period
        half = self._period << periods.bit_length() - 1 if periods else taps - 1
        rest = taps - half
        if self._overlap and rest > 1 and rest % self._period == 0:
            rest = half
        return self._run(first, half), self._run(first + taps - rest, rest)


network = lru_cache(256)(Network)
