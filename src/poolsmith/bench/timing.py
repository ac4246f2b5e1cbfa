"""Timing that treats every contestant alike."""

import gc
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from poolsmith.core.errors import PoolingError
from poolsmith.kernels.cpu.runtime.background import background

Timed: TypeAlias = Callable[[], object]

# The system books other threads' CPU time on its tick, so a look must outlast the slowest tick.
_IDLE_LOOK = 0.017 if sys.platform == "win32" else 0.011
_IDLE_PATIENCE = 10.0


@dataclass(frozen=True)
class Effort:
    """How long to measure. Times are in seconds."""

    rounds: int = 5
    turn: float = 0.016
    """Each contestant's share of one round."""
    warm_up: float = 0.07
    """Long enough for any contestant to compile, specialise and fill its memory pools."""


def race(contestants: Mapping[str, Timed], effort: Effort) -> dict[str, float]:
    """Each contestant's seconds per call in steady state: the median of its best round.

    They take turns, and the order rotates, so that drift and noise fall on all of them alike.
    """
    for call in contestants.values():
        wait_until_idle()
        # The first call stands apart, because a compile inside it could use up the warm-up.
        call()
        repeat(call, effort.warm_up)
        background.finish()
    names = list(contestants)
    best = dict.fromkeys(names, float("inf"))
    for round_ in range(effort.rounds):
        first = round_ % len(names)
        for name in names[first:] + names[:first]:
            wait_until_idle()
            call = contestants[name]
            repeat(call, effort.turn / 4)  # wakes its threads and brings its arrays into cache
            best[name] = min(best[name], statistics.median(repeat(call, effort.turn)))
    return best


def repeat(call: Timed, seconds: float) -> list[float]:
    """The time of each call, calling at least once and until `seconds` have passed."""
    clock = time.perf_counter
    collecting = gc.isenabled()
    gc.disable()
    try:
        times: list[float] = []
        deadline = clock() + seconds
        while True:
            start = clock()
            call()
            stop = clock()
            times.append(stop - start)
            if stop >= deadline:
                return times
    finally:
        if collecting:
            gc.enable()


def wait_until_idle(patience: float = _IDLE_PATIENCE) -> None:
    """Sleep until no other thread of this process is working."""
    deadline = time.perf_counter() + patience
    while time.perf_counter() < deadline:
        before = time.process_time() - time.thread_time()
        time.sleep(_IDLE_LOOK)
        if time.process_time() - time.thread_time() - before < _IDLE_LOOK / 20:
            return
    raise PoolingError(
        f"another thread of this process is still busy after {patience:g} s, so nothing can be "
        "timed fairly: if OMP_WAIT_POLICY is ACTIVE, unset it"
    )
