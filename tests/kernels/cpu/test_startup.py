"""Who compiles, and when: a second process, the background thread, forks and exits."""

import gc
import threading

import numpy as np
import pytest
from llvmlite import binding

import poolsmith as ps
from poolsmith import kernels
from poolsmith.api.operator import describe
from poolsmith.core.cache import BoundedCache
from poolsmith.kernels.cpu.runtime import compiling, launch, loader
from poolsmith.kernels.cpu.runtime.background import background
from tests.kernels.processes import script_output

EVERY_KIND = """
    import hashlib, os, sys, numpy as np, poolsmith as ps
    from poolsmith.kernels.cpu.runtime import loader
    if os.environ["COMPILES"] == "no":
        loader.Machine.parse = None
    x = np.random.default_rng(0).standard_normal((1, 8, 120, 120), "float32")
    modules, small = set(sys.modules), x[:, :1, :9, :9]
    results = [ps.avg_pool(x, 3, 2), *ps.max_pool(small, 2, return_indices=True)]
    assert set(sys.modules) == modules
    results += [
        ps.max_unpool(*results[1:], (9, 9)),
        ps.mode_pool(small.astype("uint8"), 2),
        ps.sum_pool(small, 2, skipna=True),
        ps.parse("lp_pool(3, 2)").backward(results[1], small),
        ps.operator("torch", "fractional_max_pool2d", 2, 3, _random_samples=[[[0.5, 0.5]]])(small),
    ]
    print(hashlib.sha256(b"".join(map(np.ndarray.tobytes, results))).hexdigest())
"""


def test_a_second_process_compiles_nothing_whatever_its_threads(tmp_path):
    def run(compiles, threads):
        settings = {"POOLSMITH_CACHE_DIR": str(tmp_path), "POOLSMITH_NUM_THREADS": threads}
        return script_output(EVERY_KIND, COMPILES=compiles, **settings)

    assert run("yes", "1") == run("no", "3")


@pytest.fixture
def built(monkeypatch):
    """From empty caches: each variant that is built, and whether the calling thread built it."""
    log, build = [], compiling.build_module

    def logged(source, machine, work, variant, pause):
        log.append((variant, threading.current_thread() is threading.main_thread()))
        return build(source, machine, work, variant, pause)

    background.finish()
    monkeypatch.setenv("POOLSMITH_CACHE_DIR", "")
    monkeypatch.setattr(compiling, "kernels", BoundedCache(100))
    monkeypatch.setattr(compiling, "build_module", logged)
    monkeypatch.setattr(launch, "_HOT_SECONDS", 0)
    return log


def bound(text, side):
    x = np.random.default_rng(side).standard_normal((1, 4, side, side), "float32")
    run = kernels.prepare(describe(ps.parse(text), x.shape), [x])
    return x, lambda: run(x)[0].tobytes()


def until_specialised(call):
    """The distinct results of calls made until the background thread has come and gone."""
    results = {call() for _ in range(501)}
    while background.busy:
        results.add(call())
    return results | {call()}


def test_only_the_first_call_of_a_kind_compiles(built):
    thresholds = gc.get_threshold()
    assert len(until_specialised(bound("avg_pool(3, 2)", 100)[1])) == 1
    assert built == [("generic", True), ("specialised", True)]
    assert len(until_specialised(bound("avg_pool(3, 2)", 111)[1])) == 1
    assert built[2:] == [("specialised", False)]
    assert gc.get_threshold() == thresholds


def test_a_nan_in_a_running_program_finds_its_kernel_ready(built):
    x, call = bound("max_pool(2)", 100)
    until_specialised(call)
    built.clear()
    x[0, 0, 0, 0] = np.nan
    assert call() == ps.parse("max_pool(2)").reference(x).tobytes()
    assert not built


def test_a_first_call_does_not_wait_for_the_background_thread(built, monkeypatch):
    inside, done, run, waits = threading.Event(), threading.Event(), loader.Emission.run, []

    def held_up(emission):
        if not inside.is_set():
            inside.set()
            waits.append(done.wait(20))
        run(emission)

    _, call = bound("avg_pool(2)", 20)
    monkeypatch.setattr(loader.Emission, "run", held_up)
    for _ in range(501):
        call()
    assert inside.wait(20)
    bound("avg_pool(3)", 20)[1]()
    done.set()
    background.finish()
    assert waits == [True]


def ends_on_a_thread(job):
    thread = threading.Thread(target=job)
    thread.start()
    thread.join(20)
    return not thread.is_alive()


def test_llvm_emits_without_llvmlites_lock(built, monkeypatch):
    run, ended = loader.Emission.run, []

    def beside_the_lock(emission):
        with loader.llvm_lock:
            ended.append(ends_on_a_thread(lambda: run(emission)))

    monkeypatch.setattr(loader.Emission, "run", beside_the_lock)
    bound("avg_pool(2)", 20)
    assert ended == [True]


def test_a_first_calls_helper_may_free_llvms_objects(built, monkeypatch):
    """The collector runs on any thread, and freeing takes llvmlite's lock."""
    run, ended = loader.Emission.run, []

    def freeing(emission):
        ended.append(ends_on_a_thread(lambda: binding.create_context().close()))
        run(emission)

    monkeypatch.setattr(loader.Emission, "run", freeing)
    bound("avg_pool(2)", 200)
    assert ended == [True, True]


def test_a_compile_leaves_the_collector_little_to_do(built):
    gc.collect()
    gc.disable()
    try:
        bound("avg_pool(5, 1, 2)", 20)
        assert gc.collect() < 1000
    finally:
        gc.enable()


MANY_HOT_SIZES = """
    import os, signal, time, numpy as np, poolsmith as ps
    from poolsmith.kernels.cpu.runtime import launch
    from poolsmith.kernels.cpu.runtime.background import background
    launch._HOT_SECONDS = 0
    signal.alarm(100)
    def heat(side):
        x = np.ones((side, 64), "float32")
        return all(ps.avg_pool(x, 3).all() for _ in range(502))
    assert all(map(heat, range(20, 60))) and background.busy
"""


def test_a_process_ends_with_compiles_still_to_do(tmp_path):
    script_output(MANY_HOT_SIZES, POOLSMITH_CACHE_DIR=str(tmp_path))
    assert 2 < len(list(tmp_path.glob("*.kernel"))) == len(list(tmp_path.iterdir())) < 40


def test_forks_while_the_background_thread_compiles():
    forks = """
    for side in range(70, 73):
        time.sleep(0.02)
        if os.fork() == 0:
            signal.alarm(60)
            right = heat(side) and background.busy and ps.max_pool(np.arange(side), side) > 68
            raise SystemExit(0 if right else 1)
        print(os.wait()[1])
    """
    assert script_output(MANY_HOT_SIZES + forks, POOLSMITH_CACHE_DIR="").split() == ["0"] * 3
