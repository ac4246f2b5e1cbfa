"""Nothing about the process or its host may change an answer."""

import sys

import pytest

from poolsmith.kernels.codegen.machine import Caches
from poolsmith.kernels.cpu.runtime import caches, cores, native, threads
from tests.kernels.processes import script_output


def test_results_have_their_own_memory_under_a_tracer():
    script = """
        import sys, numpy as np

        def tracer(frame, event, argument):
            if frame.f_code.co_filename.endswith("memory.py"):
                frame.f_locals
                return tracer

        sys.settrace(tracer)
        from poolsmith import max_pool
        for tracing in (None, tracer):
            sys.settrace(tracing)
            results = [max_pool(np.full((512, 512), n, "f"), 2) for n in range(3)]
            print(*(int(result.max()) for result in results))
    """
    assert script_output(script).splitlines() == ["0 1 2"] * 2


def test_a_lack_of_memory_names_what_needed_it():
    script = """
        import resource, numpy as np, poolsmith as ps
        resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
        x = np.broadcast_to(np.float32(1), 10**9 + 10**6)
        for kernel, stride in ((10**9, 1000), (2, 1)):
            try:
                ps.avg_pool(x, kernel, stride)
            except MemoryError as error:
                print(isinstance(error, ps.PoolingError), error)
    """
    scratch, output = script_output(script, OPENBLAS_NUM_THREADS="1").splitlines()
    assert scratch.startswith("True out of memory") and "working memory" in scratch
    assert output.startswith("True the output would have shape")


def test_a_real_x86_keeps_its_fast_kernel():
    assert native.native().flags_nan == native.DETECTED.is_x86


@pytest.mark.parametrize(
    ("memberships", "files", "wanted"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "800000 100000"}, 2),
        ("0::/not/mounted", {"cpu.max": "5000 100000"}, 1),
        ("2:cpuset:/\n1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "9"}, 64),
        (
            "1:cpu,cpuacct:/docker/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            4,
        ),
    ],
)
def test_the_default_threads_follow_a_cpu_quota(memberships, files, wanted, tmp_path, monkeypatch):
    for name, text in {"memberships": memberships, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cores, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(cores, "_GROUPS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    assert cores.usable_cores() == wanted


@pytest.mark.parametrize(
    ("ours", "openmp", "wanted"),
    [("", "3", 3), ("", "2,4", 2), ("", "99", 8), ("", "0", 8), ("", "all", 8), ("5", "1", 5)],
)
def test_and_omp_num_threads(ours, openmp, wanted, monkeypatch):
    monkeypatch.setattr(threads, "usable_cores", lambda: 8)
    monkeypatch.setattr(threads, "_count", 0)
    monkeypatch.setenv("POOLSMITH_NUM_THREADS", ours)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    assert threads.get_num_threads() == wanted


APPLE = {"l1dcachesize": 128 << 10, "l2cachesize": 12 << 20, "cpusperl2": 4}
INTEL = {"l1dcachesize": 32 << 10, "l2cachesize": 256 << 10, "l3cachesize": 9 << 20}


@pytest.mark.parametrize(
    ("prefix", "facts", "wanted"),
    [
        ("hw.perflevel0.", APPLE, Caches(128 << 10, 3 << 20, 12 << 20)),
        ("hw.", INTEL, Caches(32 << 10, 256 << 10, 9 << 20)),
        ("hw.", {}, Caches()),
    ],
)
def test_a_macs_caches_come_from_sysctl(prefix, facts, wanted, monkeypatch):
    answers = {prefix + name: value.to_bytes(8, "little") for name, value in facts.items()}
    monkeypatch.setattr(caches, "sysctl", lambda name: answers.get(name, b""))
    monkeypatch.setattr(sys, "platform", "darwin")
    assert caches.detected_caches() == wanted
