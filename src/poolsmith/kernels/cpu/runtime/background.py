"""A thread for compiles that no call should wait for. It lives only while it has work."""

import atexit
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from poolsmith.core.cache import BoundedCache

_MOST_WAITING = 64
# Left alone, Python would let this thread keep the GIL for 5 ms each time a call gave it up.
_SLICE_SECONDS = 2e-4
_REST_SECONDS = 5e-5
_BETWEEN_JOBS_SECONDS = 1e-3


class _Background:
    def __init__(self) -> None:
        self._jobs: BoundedCache[Callable[[], None], None] = BoundedCache(_MOST_WAITING)
        self._thread: threading.Thread | None = None
        self._working = threading.RLock()
        self._awaited = self._closed = False
        self._slice_end = 0.0

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def request(self, job: Callable[[], None]) -> None:
        """The latest request is served first, and the oldest may be lost: ask again if need be."""
        self._jobs.pop(job, None)
        self._jobs.add(job, None)
        if not self._closed and not self.busy:
            self._thread = threading.Thread(target=self._work, name="poolsmith", daemon=True)
            with suppress(RuntimeError):  # the system has no thread to spare
                self._thread.start()

    def pause(self) -> None:
        """A job calls this often while it runs Python, so that callers soon get the GIL back."""
        if time.perf_counter() > self._slice_end and not self._awaited:
            time.sleep(_REST_SECONDS)
            self._slice_end = time.perf_counter() + _SLICE_SECONDS

    def finish(self) -> None:
        """Return once all that was requested is done."""
        self.hold()
        try:
            while self._serve():
                pass
        finally:
            self.release()

    def hold(self) -> None:
        """Let the current job end, and start no other until `release`."""
        self._awaited = True
        self._working.acquire()

    def release(self) -> None:
        self._awaited = False
        self._working.release()

    def release_in_child(self) -> None:
        self._awaited, self._working = False, threading.RLock()

    def close(self) -> None:
        """LLVM must not be running while the process tears it down."""
        self._closed = True
        self.hold()
        self.release()

    def _work(self) -> None:
        while self._serve():
            time.sleep(_BETWEEN_JOBS_SECONDS)  # the lock is not fair to a thread that waits for it

    def _serve(self) -> bool:
        with self._working:
            if self._closed or not self._jobs:
                return False
            job, _ = self._jobs.popitem()
            job()
            return True


background = _Background()
atexit.register(background.close)
