"""No kernel touches a byte outside its input, output and scratch: a stray one ends the process."""

import ctypes
import mmap
import subprocess
import sys

import numpy as np
import pytest

from poolsmith import kernels, reference
from poolsmith.core.dtypes import is_float
from poolsmith.core.operations import Gradient
from poolsmith.core.pool import Pool
from poolsmith.core.reductions import Max, Mean, Norm
from poolsmith.core.windows import sliding
from poolsmith.kernels.cpu import tuning
from poolsmith.kernels.cpu.runtime import launch
from poolsmith.kernels.cpu.runtime.memory import address
from tests.kernels.cases import (
    TUNINGS,
    assert_matches_reference,
    is_exact,
    random_pool,
    random_values,
)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")


def fenced(array, at_end):
    """A copy that touches a forbidden page, at its end or its start."""
    page = mmap.PAGESIZE
    length = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, length + 2 * page), np.uint8)
    for offset in (0, page + length):
        fence = ctypes.c_void_p(address(memory) + offset)
        assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(page), 0) == 0
    start = page + (length - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def run_fenced(seeds):
    launch.KEPT_SCRATCH = 0
    for seed in seeds:
        print(seed, flush=True)
        launch.SPECIALISE = "always" if seed % 2 else "never"
        tuning.USUAL = TUNINGS[not seed % 3]
        rng = np.random.default_rng(5000 + seed)
        operation = pool = random_pool(rng)
        inputs = [random_values(rng, *pool.inputs[0])]
        if is_float(pool.dtype) and seed % 5 == 0:
            operation, inputs = Gradient(pool), [*inputs, *reference.run(pool, *inputs)]
        for at_end in (False, True):
            launch.new_scratch = lambda n, at_end=at_end: fenced(np.full(n, 255, np.uint8), at_end)
            arrays = [fenced(array, at_end) for array in inputs]
            out = [fenced(np.zeros(*spec), at_end) for spec in operation.outputs]
            kernels.run(operation, *arrays, out=out)


def run_far_padding():
    """Padding so long that some tiles hold few cells, or none."""
    launch.KEPT_SCRATCH = 0
    launch.new_scratch = lambda n: fenced(np.full(n, 255, np.uint8), False)
    for reduction, rows, columns in [
        (Mean(), sliding(6, 3, 1, (1, 1)), sliding(2500, 12, 1, (1032, 12))),
        (Max(), sliding(6, 2, 1, (1, 1)), sliding(2050, 3, 2, (2043, 3))),
        (Norm(2.5), sliding(6, 3, 2, (1, 11)), sliding(1026, 3, 1, (1023, 3))),
        (Norm(2.5), sliding(6, 3, 2, (1, 27)), sliding(2500, 3, 1, (1, 1))),
    ]:
        shape = (rows.size, columns.size)
        pool = Pool(shape, np.dtype("float32"), (0, 1), (rows, columns), reduction, empty=0)
        x = random_values(np.random.default_rng(0), shape, pool.dtype, special=False)
        assert_matches_reference(pool, [fenced(x, False)], is_exact(pool))


def in_a_process(statement, rootpath):
    script = f"from tests.kernels.cpu.test_guard_pages import *; {statement}"
    command = [sys.executable, "-c", script]
    return subprocess.run(command, cwd=rootpath, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("bits", [128, 256, 512])
def test_kernels_stay_inside(bits, monkeypatch, pytestconfig):
    monkeypatch.setenv("POOLSMITH_VECTOR_BITS", str(bits))
    done = in_a_process(f"run_fenced(range({bits}, {bits + 60}))", pytestconfig.rootpath)
    assert done.returncode == 0, (done.stdout.split()[-1:], done.stderr)


def test_tiles_of_padding_stay_inside(pytestconfig):
    done = in_a_process("run_far_padding()", pytestconfig.rootpath)
    assert done.returncode == 0, done.stderr


def test_the_fence_stops_a_stray_read(pytestconfig):
    stray = "x = fenced(np.zeros(9), True); print(ctypes.string_at(address(x) + x.nbytes, 1))"
    assert in_a_process(stray, pytestconfig.rootpath).returncode < 0
