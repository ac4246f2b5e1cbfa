"""How many threads a call uses, and the native workers that join the caller.

A launcher has the signature of OpenMP's `GOMP_parallel(work, job, threads, flags)`, so a host
such as PyTorch can lend its own team instead of competing with ours.
"""

import ctypes
import os
import threading
from contextlib import AbstractContextManager

from poolsmith.core import checks
from poolsmith.core.errors import PoolingError
from poolsmith.kernels.cpu.runtime.cpython import c_function
from poolsmith.kernels.cpu.runtime.native import MAILBOX_BYTES, MAILBOX_LOCK, MOST_THREADS, native


class _Choice(threading.local):
    count = 0
    launcher: int | None = None


choice = _Choice()
_count = 0


def get_num_threads() -> int:
    """The most threads that a call uses: by default POOLSMITH_NUM_THREADS, or the usable cores."""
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
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, MOST_THREADS)


class threading_as(AbstractContextManager[None]):
    """Use `count` threads for this Python thread's calls, through `launcher` if one is given."""

    def __init__(self, count: int, launcher: int | None = None) -> None:
        self._wanted = count, launcher

    def __enter__(self) -> None:
        self._saved = choice.count, choice.launcher
        choice.count, choice.launcher = self._wanted

    def __exit__(self, *_: object) -> None:
        choice.count, choice.launcher = self._saved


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
        # Counted first: after Ctrl-C between these steps, no mailbox may get a second worker. If
        # it gets none, as when the system refuses a thread, offers to it are simply withdrawn.
        self._size += 1
        start = ctypes.PYFUNCTYPE(None, word, word)(c_function("PyThread_start_new_thread"))
        start(native().serve, mailbox)


team = _Team()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=team.forget_workers)
