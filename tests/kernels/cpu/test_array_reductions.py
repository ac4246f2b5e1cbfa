"""Minima, sums, modes and missing cells: the kernels agree with the reference, and stay inside."""

import sys

import numpy as np
import pytest

from poolsmith import kernels, reference
from poolsmith.core.operations import Totals
from poolsmith.kernels.cpu.direct import mode
from poolsmith.kernels.cpu.runtime import launch
from tests.kernels.cases import (
    assert_matches_reference,
    is_exact,
    random_array_pool,
    random_mode_pool,
    rearranged,
    values_with_gaps,
)
from tests.kernels.cpu.test_guard_pages import fenced, in_a_process


@pytest.mark.parametrize("seed", range(50))
def test_minima_sums_and_missing_cells(seed, vary):
    vary(seed)
    rng = np.random.default_rng(seed)
    pool = random_array_pool(rng)
    x = rearranged(rng, values_with_gaps(rng, pool))
    assert_matches_reference(pool, [x], is_exact(pool))
    if seed % 3 == 0 and not pool.reduction.selects:
        for field, wanted in zip(
            *(run(Totals(pool), x) for run in (kernels.run, reference.run)), strict=True
        ):
            if field.dtype.kind != "f":
                np.testing.assert_array_equal(field, wanted, strict=True)


@pytest.mark.parametrize("seed", range(30))
def test_modes(seed, vary, monkeypatch):
    vary(seed)
    monkeypatch.setattr(mode, "_STAGED_BYTES", 1 if seed % 4 == 0 else mode._STAGED_BYTES)
    rng = np.random.default_rng(seed)
    pool = random_mode_pool(rng)
    x = rearranged(rng, values_with_gaps(rng, pool))
    out = [rearranged(rng, np.ones(*pool.outputs[0]))] if seed % 3 == 0 else None
    assert_matches_reference(pool, [x], True, out)


@pytest.mark.parametrize("count", range(1, 15))
def test_the_network_sorts_every_list_of_zeros_and_ones(count):
    """It then sorts every list."""
    lists = np.arange(2**count) >> np.arange(count)[:, None] & 1
    for pair in mode.sorting_network(count):
        lists[pair] = np.sort(lists[pair], axis=0)
    assert (np.diff(lists, axis=0) >= 0).all()


def run_fenced(seeds):
    launch.KEPT_SCRATCH = 0
    for seed in seeds:
        print(seed, flush=True)
        rng = np.random.default_rng(seed)
        pool = (random_mode_pool if seed % 3 else random_array_pool)(rng)
        x = values_with_gaps(rng, pool)
        for at_end in (False, True):
            launch.new_scratch = lambda n, at_end=at_end: fenced(np.full(n, 255, np.uint8), at_end)
            out = [fenced(np.zeros(*spec), at_end) for spec in pool.outputs]
            kernels.run(pool, fenced(x, at_end), out=out)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_kernels_stay_inside(pytestconfig):
    done = in_a_process(
        "from tests.kernels.cpu.test_array_reductions import *; run_fenced(range(30))",
        pytestconfig.rootpath,
    )
    assert done.returncode == 0, (done.stdout.split()[-1:], done.stderr)
