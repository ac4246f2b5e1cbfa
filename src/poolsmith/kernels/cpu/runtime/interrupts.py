"""Long calls that answer Ctrl-C. Python handles a signal only when its main thread runs Python."""

import threading
import time
from collections.abc import Callable

from poolsmith.kernels.cpu.runtime.source import Work

ROUND_SECONDS = 0.05
ROUND_BYTES = 128 << 20  # however fast the last round was: this one's may have to come from a disk
LONG_TASK_BYTES = 512 << 20  # a task that moves more may take a second
_FIRST_ROUND_BYTES = 256 << 10
_MOST_GROWTH = 64


def in_rounds(run: Callable[[int, int], bool], work: Work, threads: int) -> bool:
    """`run(first, stop)` over all the tasks, until one reports, in rounds of a short time each."""
    task_bytes = work.bytes_moved // work.tasks + 1
    first, wanted = 0, float(_FIRST_ROUND_BYTES // task_bytes)
    while first < work.tasks:
        size = (int(min(wanted, ROUND_BYTES // task_bytes)) // threads + 1) * threads
        started = time.perf_counter()
        if run(first, min(first + size, work.tasks)):
            return True
        first += size
        wanted = size * min(ROUND_SECONDS / (time.perf_counter() - started + 1e-9), _MOST_GROWTH)
    return False


def aside(run: Callable[[], bool], cancel: Callable[[], None]) -> bool:
    """`run()` on another thread, for tasks that are too long for a round. This one only waits."""
    if threading.current_thread() is not threading.main_thread():
        return run()
    reports, ended = [], threading.Event()

    def run_and_tell() -> None:
        try:
            reports.append(run())
        finally:
            ended.set()

    thread = threading.Thread(target=run_and_tell, name="poolsmith")
    try:
        thread.start()
    except RuntimeError:  # the system has no thread to spare
        return run()
    except BaseException:
        cancel()
        raise
    try:
        while not ended.wait(ROUND_SECONDS):  # the signal may have woken some other thread
            pass
    finally:
        cancel()
        ended.wait()  # the arrays may be freed once this returns
    return reports[0]
