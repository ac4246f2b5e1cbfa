"""What surrounds a kernel in a call: shortcuts, reused memory, float modes and Ctrl-C."""

import copy
import ctypes
import pickle
import platform
import sys
from collections import defaultdict

import numpy as np
import pytest

import poolsmith as ps
from poolsmith import kernels
from poolsmith.bench.startup import interrupt_delay
from poolsmith.kernels.cpu.runtime import interrupts, memory
from poolsmith.kernels.cpu.runtime.memory import address
from poolsmith.kernels.keys import key_of
from tests.kernels.cases import assert_matches_reference, is_exact, random_pool, random_values
from tests.kernels.processes import script_output


def test_a_shortcut_serves_only_the_call_that_it_was_made_for():
    op, x = ps.parse("max_pool(2)"), np.random.default_rng(0).standard_normal((6, 6), "float32")
    with_nan = np.where(x > 1, np.nan, x)
    others = x.T, x[:4], x[:, :4], x.view("int32"), x.view(">f4"), x[0], x[None, None], with_nan
    for other in others:
        for array in (x, x, other, other):
            np.testing.assert_array_equal(op(array), op.reference(array))
    for indices in (False, False, True, True, False):
        got, wanted = (run(x, return_indices=indices) for run in (op, op.reference))
        np.testing.assert_array_equal(got, wanted)
    for twin in (pickle.loads(pickle.dumps(op)), copy.deepcopy(op)):
        np.testing.assert_array_equal(twin(x), op(x))


def test_a_call_that_could_be_shared_takes_its_shortcut_with_the_threads_of_the_moment():
    op, x = ps.parse("max_pool(3, 1, 1)"), np.ones((1, 64, 40, 40), "float32")
    launched = {}
    for count in (1, 2):
        called = launched[count] = []
        with kernels.threading_as(count):
            op(x), op(x)
            sys.setprofile(lambda frame, *_, called=called: called.append(frame.f_code.co_qualname))
            for _ in range(3):
                op(x)
            sys.setprofile(None)
    assert "_Team.launcher" in launched[2]
    assert "Launch.__call__" not in launched[1] + launched[2]
    for count, channel in ((1, 9), (2, 9), (2, 60), (40, 60)):
        with kernels.threading_as(count):
            clean = [op(x) for _ in range(40)][-1]
            x[0, channel, 9, 9] = np.nan
            assert [np.isnan(op(x)).sum() for _ in range(3)] == [9] * 3
            x[0, channel, 9, 9] = 1
        assert (clean == 1).all()


def test_a_shortcut_runs_no_python_but_the_allocation_and_leaks_nothing():
    op, x, called = ps.parse("avg_pool(2)"), np.ones((4, 4), "float32"), []
    for _ in range(5):
        op(x)
    references, blocks = sys.getrefcount(x), sys.getallocatedblocks()
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    y = op(x)
    sys.setprofile(None)
    assert called == ["__call__", "<lambda>"]
    for _ in range(400):
        op(x)
    assert (sys.getrefcount(x), sys.getrefcount(y)) == (references, 2)
    assert sys.getallocatedblocks() - blocks < 200


def test_a_results_memory_is_reused_only_once_nothing_views_it(monkeypatch):
    monkeypatch.setattr(memory, "_rooms", defaultdict(list))

    def pooled(value):
        return ps.max_pool(np.full((520, 520), value, "float32"), 2)

    held = [pooled(0), pooled(1)[3:, ::2], memoryview(pooled(2)), *map(pooled, range(3, 9))]
    assert all((np.asarray(y) == value).all() for value, y in enumerate(held))
    assert held[-1].base.nbytes < 1.1 * held[-1].nbytes
    rooms = {address(held[0].base)}
    held.clear()
    spacers = [np.ones(530_000, "uint8") for _ in range(9)]  # they would take what had been freed
    assert address(pooled(0).base) in rooms - set(map(address, spacers))
    pooled(0).base.flags.writeable = False
    assert pooled(0).flags.writeable


def test_workers_flush_denormals_as_the_caller_does():
    """On our own team, then on PyTorch's, whose threads must be left as they were."""
    report = script_output("""
        import numpy as np, torch, poolsmith as ps
        from poolsmith import kernels
        from poolsmith.torch._ops.launch import _launcher
        x = np.full((1, 64, 256, 256), 1e-40, "float32")
        tensor = torch.from_numpy(x)
        torch.set_num_threads(2)
        tensor * 1
        for launcher in (None, _launcher):
            for flush in (True, False, True):
                if torch.set_flush_denormal(flush):
                    with kernels.threading_as(2, launcher):
                        bits = [ps.avg_pool(x, 2).view("u4") for _ in range(5)]
                    assert (np.stack(bits) == 0).mean() == flush
        torch.set_flush_denormal(False)
        print((tensor * 1).view(torch.int32).all().item())
    """)
    assert report == "True"


def test_workers_round_as_the_caller_does():
    library, results, keys = ctypes.CDLL(None), set(), set()
    modes = {"x86_64": range(0, 0x1000, 0x400)}.get(platform.machine(), range(0, 1 << 24, 1 << 22))
    x = np.random.default_rng(0).standard_normal((1, 64, 128, 128), "float32")
    with kernels.threading_as(3):
        ps.avg_pool(x, 2)
    for mode in modes:
        assert library.fesetround(mode) == 0
        try:
            keys.add(key_of(1))
            for threads in (1, *[3] * 5):
                with kernels.threading_as(threads):
                    results.add((mode, ps.avg_pool(x, 2).tobytes()))
        finally:
            library.fesetround(0)
    assert len(results) == len({bits for _, bits in results}) == len(keys) == 4


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("text", ["avg_pool(1000)", "global_max_pool()"])
def test_ctrl_c_ends_a_call_that_would_take_hours(text, threads):
    """One has very many tasks, and the other a single one."""
    answer = script_output(f"""
        from {interrupt_delay.__module__} import interrupt_delay, np, ps
        interrupt_delay({text!r}, [10**6, 4 * 10**6], {threads}, after=0.05)
        print(ps.max_pool(np.ones((999, 999), "float32"), 3).sum())
    """)
    assert answer == "110889.0"


@pytest.mark.parametrize("seed", range(7000, 7012))
def test_long_calls_give_the_same_results(seed, vary, monkeypatch):
    vary(seed)
    monkeypatch.setattr(interrupts, "LONG_TASK_BYTES" if seed % 4 < 2 else "ROUND_BYTES", 0)
    rng = np.random.default_rng(seed)
    pool = random_pool(rng)
    assert_matches_reference(pool, [random_values(rng, *pool.inputs[0])], is_exact(pool))
