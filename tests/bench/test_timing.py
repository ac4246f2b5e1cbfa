import gc
import itertools
import threading
import time
from contextlib import contextmanager

import pytest

from poolsmith import PoolingError
from poolsmith.bench import timing
from poolsmith.bench.timing import Effort, race, repeat, wait_until_idle


@pytest.fixture
def clock(monkeypatch):
    """A clock that only the contestants advance, with a log in which idle waits show."""

    class Clock:
        now = 0.0

        def __init__(self):
            self.log = []

        def contestant(self, name, costs):
            def call():
                self.log.append(name)
                self.now += next(costs)

            return call

    fake = Clock()
    monkeypatch.setattr(timing.time, "perf_counter", lambda: fake.now)
    monkeypatch.setattr(timing, "wait_until_idle", lambda: fake.log.append("|"))
    return fake


def test_turns_rotate_with_an_idle_wait_before_each(clock):
    race({name: clock.contestant(name, itertools.repeat(1)) for name in "abc"}, Effort(3, 4, 4))
    turns = [set(turn) for turn in "".join(clock.log).split("|")[1:]]
    assert turns == [{name} for name in "abc" + "abc" + "bca" + "cab"]


def test_a_compile_neither_counts_nor_uses_up_the_warm_up(clock):
    costs = itertools.chain([500], [4] * 5, [300], itertools.repeat(2))
    assert race({"a": clock.contestant("a", costs)}, Effort(1, 8, 21)) == {"a": 2}


def test_one_lucky_call_is_not_the_result(clock):
    costs = itertools.cycle([3, 3, 3, 1, 3, 50])
    assert race({"a": clock.contestant("a", costs)}, Effort(4, 150, 0)) == {"a": 3}


def test_the_collector_pauses_and_comes_back_even_after_a_failure():
    seen = []
    repeat(lambda: seen.append(gc.isenabled()), 0)
    with pytest.raises(ZeroDivisionError):
        repeat(lambda: 1 / 0, 0)
    assert seen == [False] and gc.isenabled()


@contextmanager
def spinning_thread():
    stop = threading.Event()

    def spin():
        while not stop.is_set():
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_the_wait_lasts_as_long_as_other_threads_work(monkeypatch):
    work = iter([0, 1, 1, 2, 2, 2])
    monkeypatch.setattr(time, "process_time", lambda: next(work))
    monkeypatch.setattr(time, "thread_time", lambda: 0)
    wait_until_idle()
    assert list(work) == []


def test_a_thread_that_never_rests_is_reported(monkeypatch):
    monkeypatch.setattr(timing, "_IDLE_LOOK", 0.2)  # so that a busy machine still runs the thread
    with spinning_thread(), pytest.raises(PoolingError, match="still busy"):
        wait_until_idle(patience=0.1)
