"""How many threads a call uses, and the native workers that join the caller.

A launcher has the signature of OpenMP's `GOMP_parallel(work, job, threads, flags)`, so a host
such as PyTorch can lend its own team instead of competing with ours.
"""

import ctypes
import os
import threading
import timeit
from contextlib import AbstractContextManager
from functools import cache, partial

from poolsmith.core import checks
from poolsmith.core.errors import PoolingError
from poolsmith.kernels.cpu.runtime.cores import usable_cores
from poolsmith.kernels.cpu.runtime.cpython import c_function
from poolsmith.kernels.cpu.runtime.native import (
    MAILBOX_BYTES,
    MAILBOX_LOCK,
    MAILBOX_SPINS,
    MOST_THREADS,
    native,
)

_SPIN_SECONDS = 1.5e-4  # enough to bridge the gap between two calls
_TIMED_SPINS = 1000


class _Choice(threading.local):
    count = 0
    launcher: int | None = None


choice = _Choice()
_count = 0


def get_num_threads() -> int:
    """The most threads that a call uses.

    By default POOLSMITH_NUM_THREADS, or else the usable cores, within a container's CPU quota
    and OMP_NUM_THREADS.
    """
    if not _count:
        set_num_threads(_default_count())
    return _count


def set_num_threads(n: int) -> None:
    """Let each call use up to `n` threads. Results do not depend on it."""
    global _count
    count = checks.integer("the thread count n", n)
    if count > MOST_THREADS:
        raise PoolingError(f"the thread count n={count}: must be at most {MOST_THREADS}")
    _count = count


def _default_count() -> int:
    if text := os.environ.get("POOLSMITH_NUM_THREADS", "").strip():
        if not text.isdecimal() or not 1 <= int(text) <= MOST_THREADS:
            raise PoolingError(
                f"POOLSMITH_NUM_THREADS={text!r}: must be an integer from 1 to {MOST_THREADS}"
            )
        return int(text)
    # Dask, joblib and batch systems set this for their workers. It may list nested levels.
    allowed = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    most = int(allowed) if allowed.isdecimal() else 0
    return min(usable_cores(), most or MOST_THREADS, MOST_THREADS)


class threading_as(AbstractContextManager[None]):
    """Use `count` threads for this Python thread's calls, through `launcher` if one is given."""

    def __init__(self, count: int, launcher: int | None = None) -> None:
        self._wanted = count, launcher

    def __enter__(self) -> None:
        self._saved = choice.count, choice.launcher
        choice.count, choice.launcher = self._wanted

    def __exit__(self, *_: object) -> None:
        choice.count, choice.launcher = self._saved


@cache
def spins_before_sleep() -> int:
    """Measured, because a pause takes from under 1 ns to over 40, by the processor."""
    seconds = min(timeit.repeat(partial(native().spin, _TIMED_SPINS), number=1, repeat=3))
    return int(_SPIN_SECONDS * _TIMED_SPINS / max(seconds, 1e-7))


class _Team:
    """Workers live in native code, on Python's portable locks and threads, without the GIL."""

    def __init__(self) -> None:
        self._size = 1
        self._growing = threading.Lock()

    def forget_workers(self) -> None:
        """Start afresh, as a forked child must: it inherits no thread but the one that forked."""
        if self._size > 1:
            ctypes.memset(native().mailboxes, 0, self._size * MAILBOX_BYTES)
        self._size = 1
        self._growing = threading.Lock()

    def launcher(self, threads: int) -> int:
        if threads > self._size:
            with self._growing:
                while threads > self._size:
                    self._add_worker()
        return native().launcher

    def _add_worker(self) -> None:
        word, mailbox = ctypes.c_void_p, native().mailboxes + self._size * MAILBOX_BYTES
        lock = ctypes.CFUNCTYPE(word)(c_function("PyThread_allocate_lock"))()
        ctypes.CFUNCTYPE(None, word, word)(c_function("PyThread_acquire_lock"))(lock, 1)
        word.from_address(mailbox + MAILBOX_LOCK).value = lock
        word.from_address(mailbox + MAILBOX_SPINS).value = spins_before_sleep()
        # Counted first: after Ctrl-C between these steps, no mailbox may get a second worker. If
        # it gets none, as when the system refuses a thread, offers to it are simply withdrawn.
        self._size += 1
        start = ctypes.PYFUNCTYPE(None, word, word)(c_function("PyThread_start_new_thread"))
        start(native().serve, mailbox)


team = _Team()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=team.forget_workers)
