"""Minima, sums, modes and missing cells: the kernels agree with the reference, and stay inside."""

import sys

import numpy as np
import pytest

from poolsmith import kernels, reference
from poolsmith.core.operations import Totals
from poolsmith.kernels.cpu.direct import networks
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
def test_modes(seed, vary):
    vary(seed)
    rng = np.random.default_rng(seed)
    pool = random_mode_pool(rng)
    x = rearranged(rng, values_with_gaps(rng, pool))
    out = [rearranged(rng, np.ones(*pool.outputs[0]))] if seed % 3 == 0 else None
    assert_matches_reference(pool, [x], True, out)


@pytest.mark.parametrize("first", range(1, 12))
def test_a_network_merges_all_sorted_lists_of_zeros_and_ones(first):
    """It then merges all sorted lists."""
    for second in range(1, 12):
        ones = np.indices((first + 1, second + 1)).reshape(2, -1)
        lists = [
            np.arange(n)[::-1, None] < count for n, count in zip((first, second), ones, strict=True)
        ]
        places, kept = dict(enumerate(np.concatenate(lists))), range(first // 2, first + second)
        exchanges, order = networks._odd_even(first, second, kept)
        for x, y, low, high in exchanges:
            pairs = (low, places[x] & places[y]), (high, places[x] | places[y])
            places |= {place: cells for place, cells in pairs if place}
        wanted = np.sort(np.concatenate(lists), axis=0)[kept]
        np.testing.assert_array_equal([places[n] for n in order], wanted)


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
