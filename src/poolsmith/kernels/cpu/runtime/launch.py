"""From a kernel's source and a set of sizes to a call, shared out among threads.

A source is compiled once with its sizes read at run time. Sizes that keep coming back are *hot*:
they get a kernel of their own, compiled in the background, which gives the same bits. The sizes of
the first call get theirs at once.
"""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from poolsmith.core.dtypes import Array
from poolsmith.kernels.codegen.machine import Machine
from poolsmith.kernels.cpu.runtime import interrupts, threads
from poolsmith.kernels.cpu.runtime.background import background
from poolsmith.kernels.cpu.runtime.compiling import Kernel, Request
from poolsmith.kernels.cpu.runtime.memory import LINE, new_scratch
from poolsmith.kernels.cpu.runtime.native import CANCELLED, KERNEL, SIZES, UNTIMED, Shortcut, native
from poolsmith.kernels.cpu.runtime.source import Frame, Source, Work, table_of
from poolsmith.kernels.layout import Layout

__all__ = ["Frame", "Launch", "RetryingLaunch", "Source", "Work"]

SPECIALISE: Literal["never", "when hot", "always"] = "when hot"
BYTES_PER_THREAD = 160 << 10  # a smaller share is done before a worker has joined in
KEPT_SCRATCH = 8 << 20
_LEAST_SCRATCH = 64 << 10
_TINY_BYTES = 16 << 10  # such a call is over sooner than the GIL could change hands
_SMALL_BYTES = 64 << 10  # a generic kernel costs such a call a microsecond or two

# A launch times one of its calls each time this much has moved, within these counts of calls.
_REVIEW_BYTES = 16 << 20
_REVIEW_CALLS = (6, 500)
# Its sizes are hot if they took this share of the time since the last review, or this long in all.
_HOT_SHARE = 0.1
_HOT_SECONDS = 0.05
_SAFE_CALLS = 32  # after a report, calls that go straight to the safe kernel


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.memory = new_scratch(_LEAST_SCRATCH)

    def holding(self, size: int) -> Array:
        if size > KEPT_SCRATCH:
            return new_scratch(size)
        if size > self.memory.size:
            self.memory = new_scratch(size)
        return self.memory


_scratch = _Scratch()


class Launch:
    """A kernel bound to its sizes. Call it with its arrays; True means that it reported.

    `specialise=False` is for a kernel whose inner loops do not depend on its sizes.
    """

    def __init__(
        self, source: Source, machine: Machine, work: Work, *, specialise: bool = True
    ) -> None:
        work = work._replace(scratch_bytes=-(-work.scratch_bytes // LINE) * LINE)
        self._source, self._machine, self._work = source, machine, work
        self._run = native().run
        self._table = np.array([0] * (SIZES // 8) + table_of(work), np.int64)
        self._words = self._table.data  # quicker to index
        self._most_threads = min(work.tasks, work.bytes_moved // BYTES_PER_THREAD)
        self._long_tasks = work.bytes_moved > interrupts.LONG_TASK_BYTES * work.tasks
        fewest, most = _REVIEW_CALLS
        self._period = min(max(_REVIEW_BYTES // (work.bytes_moved + 1), fewest), most)
        self._unreviewed = 0
        self._kernels: list[Kernel] = []  # a replaced one may still be running
        self._settled = True
        self._use(self._first_kernel(specialise))
        self._reviewed_at, self._seconds = time.perf_counter(), 0.0

    def __call__(self, *arrays: Array) -> bool:
        if (untimed := self._words[UNTIMED // 8]) <= 0:
            return self._call_timed(arrays)
        self._words[UNTIMED // 8] = untimed - 1
        count, launcher = self._team(threads.choice.launcher) if self._most_threads > 1 else (1, 0)
        scratch = _scratch.holding(count * self._work.scratch_bytes)
        return self._run(self._table, scratch, count, launcher, 0, self._work.tasks, arrays)

    @property
    def may_share(self) -> bool:
        """Whether the thread count matters to it."""
        return self._most_threads > 1

    def shortcut(
        self, source: Layout, new_outputs: Callable[[Array], object], alone: bool
    ) -> Shortcut | None:
        """A whole call in machine code, for a kernel with one input: see `Native`."""
        shared = self._most_threads > 1
        if self._long_tasks or (shared and self._work.scratch_bytes > _LEAST_SCRATCH):
            return None
        shape, strides, dtype = source
        tiny = self._work.bytes_moved < _TINY_BYTES
        terms = np.array(
            [self._work.tasks, tiny, alone, id(dtype), len(shape), *shape, *strides], np.int64
        )
        call = partial(native().shortcut, (self, dtype), self._table, terms, new_outputs)
        if not shared:
            return partial(call, 1, 0)
        return lambda x: call(*self._team(threads.choice.launcher), x)

    def _team(self, lent: int | None) -> tuple[int, int]:
        """How many threads work, and their launcher."""
        if self._most_threads < 2:
            return 1, 0
        count = threads.choice.count or threads.get_num_threads()
        if lent:  # it comes whole: GNU OpenMP ends the threads that a launch leaves out
            return count, lent
        count = min(count, self._most_threads)
        return count, threads.team.launcher(count)

    def _call_timed(self, arrays: tuple[Array, ...]) -> bool:
        """A call that may be long. If it is not, the next few are spared this care."""
        if self._long_tasks:
            return self._call_aside(arrays)
        work, (count, launcher) = self._work, self._team(threads.choice.launcher)
        scratch = _scratch.holding(count * work.scratch_bytes)
        run = partial(self._run, self._table, scratch, count, launcher)
        started = time.perf_counter()
        reported = interrupts.in_rounds(lambda first, stop: run(first, stop, arrays), work, count)
        seconds = time.perf_counter() - started
        if not self._settled:
            self._review(seconds)
        brief = seconds * count < interrupts.ROUND_SECONDS and not reported
        if brief and work.bytes_moved < interrupts.ROUND_BYTES:
            self._words[UNTIMED // 8] = (_REVIEW_CALLS[1] if self._settled else self._period) - 1
        self._unreviewed += 1 + self._words[UNTIMED // 8]
        return reported

    def _call_aside(self, arrays: tuple[Array, ...]) -> bool:
        table, (count, launcher) = self._table.copy(), self._team(lent=None)
        scratch = new_scratch(count * self._work.scratch_bytes)
        run = partial(self._run, table, scratch, count, launcher, 0, self._work.tasks, arrays)
        return interrupts.aside(run, cancel=partial(table.put, CANCELLED // 8, 1))

    def _review(self, call_seconds: float) -> None:
        if self._unreviewed >= self._period:
            now, spent = time.perf_counter(), call_seconds * self._unreviewed
            self._seconds += spent
            if spent > _HOT_SHARE * (now - self._reviewed_at) or self._seconds > _HOT_SECONDS:
                background.request(self._specialise)
            self._reviewed_at, self._unreviewed = now, 0

    def _first_kernel(self, specialise: bool) -> Kernel:
        request = partial(Request, self._source, self._machine, self._work)
        if self._long_tasks:
            return request("cancellable").now()
        generic, specialised = request("generic"), request("specialised")
        if SPECIALISE != "when hot" or not specialise:
            return (specialised if SPECIALISE == "always" and specialise else generic).now()
        if kernel := specialised.in_memory():
            return kernel
        # Looking on disk would be a large part of what a new size costs, unless a load is due.
        if not (found := generic.in_memory()):
            if kernel := specialised.on_disk():
                return kernel
            # A call that must wait for a compile anyway gets its own kernel for little more.
            found = generic.now(specialised if self._work.bytes_moved > _SMALL_BYTES else None)
            if kernel := specialised.in_memory():
                return kernel
        self._settled = False
        return found

    def _specialise(self) -> None:
        self._settled = True
        self._use(Request(self._source, self._machine, self._work, "specialised").in_background())

    def _use(self, kernel: Kernel) -> None:
        self._kernels.append(kernel)
        self._words[KERNEL // 8] = kernel.start


class RetryingLaunch(Launch):
    """Runs a fast kernel, and a safe one instead if that reports, as on meeting a NaN.

    Where the processor's flag for that is not kept, only the safe one runs.
    """

    def __init__(self, fast: Source, safe: Source, machine: Machine, work: Work) -> None:
        super().__init__(fast if native().flags_nan else safe, machine, work)
        self._safe_source = safe
        self._settled = SPECIALISE != "when hot"
        self._safe: Launch | None = None
        self._safe_calls_left = 0

    def __call__(self, *arrays: Array) -> bool:
        if self._safe_calls_left > 0:
            self._safe_calls_left -= 1
        elif Launch.__call__(self, *arrays):
            self._safe_calls_left = _SAFE_CALLS
        else:
            return False
        self._safe = self._safe or Launch(self._safe_source, self._machine, self._work)
        return self._safe(*arrays)

    def _specialise(self) -> None:
        super()._specialise()
        # Made ready now, so that the first NaN does not stall a running program.
        Request(self._safe_source, self._machine, self._work, "generic").in_background()
