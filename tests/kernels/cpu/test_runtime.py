"""Caches, memory, threads and forks."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import poolsmith as ps
from poolsmith.api.operator import describe
from poolsmith.core.cache import BoundedCache
from poolsmith.kernels.cpu.runtime import compiling, launch
from poolsmith.kernels.cpu.runtime.background import background
from poolsmith.kernels.cpu.runtime.host import host
from poolsmith.kernels.cpu.separable.plan import plan
from poolsmith.kernels.layout import Layout
from tests.kernels.processes import script_output


def test_import_compiles_nothing_and_loads_no_extra():
    loaded = script_output("""
        import sys, poolsmith
        extras = {"torch", "onnx", "dask", "matplotlib", "ai_edge_litert", "typer", "ml_dtypes"}
        compiled = poolsmith.kernels.cpu.runtime.compiling.kernels
        print(sorted(extras & set(sys.modules)), len(compiled))
    """)
    assert loaded == "[] 0"


@pytest.mark.parametrize(
    ("text", "most"),
    [
        ("max_pool(3, 2, 1)", 1),
        ("avg_pool(2)", 1),
        ("avg_pool(3, 1, 1, count_include_pad=False)", 1),
        ("global_avg_pool()", 1),
        ("adaptive_avg_pool(7)", 4),
    ],
)
def test_a_new_size_costs_no_compile(text, most, monkeypatch):
    background.finish()  # or what earlier tests asked for would be counted
    monkeypatch.setattr(compiling, "kernels", BoundedCache(100))
    monkeypatch.setattr(launch, "SPECIALISE", "never")
    op, rng = ps.parse(text), np.random.default_rng(0)
    for height, width in rng.integers(64, 400, (60, 2)):
        op(np.zeros((1 + height % 2, 3, height, width), "float32"))
    assert 1 <= len(compiling.kernels) <= most


def test_evicted_kernels_keep_working(monkeypatch):
    background.finish()  # or what earlier tests asked for would be counted
    monkeypatch.setattr(compiling, "kernels", BoundedCache(2))
    x = np.arange(77.0)
    for kernel in (2, 3, 4, 2, 3, 4):
        np.testing.assert_array_equal(ps.max_pool(x, kernel, 1), x[kernel - 1 :])
    assert len(compiling.kernels) == 2


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("max_pool(3, 2, 1)", (100_000, 100_000)),
        ("avg_pool(63, 1, 31)", (100_000, 100_000)),
        ("avg_pool(101, 1)", (10**10,)),
        ("global_avg_pool()", (10**10,)),
        ("adaptive_avg_pool(2)", (4, 10**9)),
        ("adaptive_max_pool(3, return_indices=True)", (1, 1, 3001, 3001, 3001)),
        ("max_pool(7, 1, 3)", (1, 1, 3000, 3000, 3000)),
        ("avg_pool(9, 1, layout='HWC')", (3000, 3000, 3000)),
        ("adaptive_avg_pool(7, layout='HWC')", (30_000, 30_000, 64)),
        ("adaptive_avg_pool(1_000_000_000)", (333_333_337,)),
    ],
)
def test_scratch_stays_small_however_large_the_input(text, shape):
    pool = describe(ps.parse(text), shape)
    layouts = [Layout.packed(*spec, range(len(shape))) for spec in (*pool.inputs, *pool.outputs)]
    assert plan(pool, layouts, host()).work.scratch_bytes <= 2 << 20


def test_more_than_two_to_the_31_cells():
    x = np.zeros((46_400, 46_400), np.uint8)  # untouched pages cost no memory
    x[-1, -1], x[-3, 5] = 9, 7
    values, indices = ps.max_pool(x, 400, return_indices=True)
    assert (values[-1, -1], values[-1, 0], values.sum()) == (9, 7, 16)
    assert (indices[-1, -1], indices[-1, 0]) == (x.size - 1, x.size - 3 * 46_400 + 5)
    assert ps.avg_pool(x.ravel(), x.size, divisor=1).tolist() == [16]
    assert ps.max_pool(x, 8)[-1, -1] == 9


def test_many_python_threads_at_once():
    def check(seed):
        x = np.random.default_rng(seed).standard_normal((1, 8, 100 + seed % 3, 160), "float32")
        op = ps.parse(("max_pool(3, 2, 1)", "avg_pool(5, 1)")[seed % 2])
        first = op(x)
        np.testing.assert_allclose(first, op.reference(x), atol=1e-5)
        return all((op(x) == first).all() for _ in range(60))

    with ThreadPoolExecutor(8) as executor:
        assert all(executor.map(check, range(16)))


def test_the_gil_is_released():
    x = np.zeros((8000, 8000), np.uint8)
    op = ps.parse("max_pool(99, 1)")  # long enough for the system to give the other thread a core
    ticks, calling = [], threading.Event()
    op(x[:100])
    out = op(x)
    op(x, out=out)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # so that the other thread runs only if the call lets it
    other = threading.Thread(target=lambda: (calling.wait(), ticks.append(1)))
    try:
        other.start()
        calling.set()
        for _ in range(3):
            op(x, out=out)
        assert ticks
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_sleep_when_idle_and_are_replaced_after_a_fork():
    report = script_output(
        """
        import os, pathlib, time, numpy as np, poolsmith as ps
        def tasks():
            stats = pathlib.Path("/proc/self/task").glob("*/stat")
            return [path.read_text().split()[2] for path in stats]
        x = np.random.default_rng(0).standard_normal((4, 16, 128, 128), "float32")
        before, want = len(tasks()), ps.max_pool(x, 3)
        for _ in range(200):
            time.sleep(0.05)
            if tasks().count("R") == 1:
                break
        print(len(tasks()) - before, tasks().count("R"), flush=True)
        if os.fork() == 0:
            same = (ps.max_pool(x, 3) == want).all() and ps.avg_pool(x, 2).shape[-1] == 64
            print(same, len(tasks()), flush=True)
            os._exit(0)
        os.wait()
        """,
        POOLSMITH_NUM_THREADS="3",
    )
    assert report.splitlines() == ["2 1", "True 3"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_compiles():
    statuses = script_output("""
        import os, signal, threading, time, numpy as np, poolsmith as ps
        x = np.arange(400.0).reshape(20, 20)
        ps.max_pool(x, 2)
        compiling = threading.Thread(target=lambda: [ps.avg_pool(x, k, 1) for k in range(2, 10)])
        compiling.start()
        for _ in range(5):
            time.sleep(0.03)
            if os.fork() == 0:
                signal.alarm(60)
                os._exit(int(ps.max_pool(x, 3, 1)[0, 0]))
            print(os.waitstatus_to_exitcode(os.wait()[1]), end=" ", flush=True)
    """)
    assert statuses.split() == ["42"] * 5


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", 10**6])
def test_bad_thread_counts(count):
    with pytest.raises(ps.PoolingError, match="thread count"):
        ps.set_num_threads(count)


def test_a_bad_thread_variable_is_named():
    source = """
        import poolsmith as ps
        try:
            ps.get_num_threads()
        except ps.PoolingError as error:
            print(error)
    """
    assert "POOLSMITH_NUM_THREADS='many'" in script_output(source, POOLSMITH_NUM_THREADS="many")
