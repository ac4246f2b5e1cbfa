"""Windows of the kinds that each stage is chosen for, which few random descriptions reach."""

import sys
from dataclasses import replace

import numpy as np
import pytest

import poolsmith as ps
from poolsmith import reference
from poolsmith.api.operator import describe
from poolsmith.core.operations import Gradient
from poolsmith.core.pool import Numbering, Pool
from poolsmith.core.reductions import Max, Mean
from poolsmith.core.windows import sliding
from poolsmith.kernels.codegen.machine import Caches
from poolsmith.kernels.cpu import tuning
from poolsmith.kernels.cpu.runtime import launch
from poolsmith.kernels.cpu.runtime.host import host
from poolsmith.kernels.cpu.separable import pooling
from poolsmith.kernels.cpu.separable.plan import plan
from poolsmith.kernels.layout import Layout
from tests.kernels.cases import (
    FLOATS,
    TUNINGS,
    assert_matches_reference,
    is_exact,
    pick,
    random_array_pool,
    random_pool,
    random_values,
    rearranged,
    values_with_gaps,
)
from tests.kernels.cpu.test_guard_pages import fenced, in_a_process


def windows_of(rng, size, kernel, stride, dilation=1):
    span = (kernel - 1) * dilation + 1
    pads = pick(rng, (0, 0), (span // 2,) * 2, (span - 1, 0), rng.integers(0, span + 2, 2).tolist())
    size = max(size, span - sum(pads))
    rule, divisor = pick(rng, "floor", "ceil"), pick(rng, "valid", "valid", "padded", "kernel")
    return sliding(size, kernel, stride, tuple(pads), dilation, rule=rule, divisor=divisor)


def short_windows(rng):
    rank, kernel = pick(rng, 2, 2, 2, 3), pick(rng, 2, 3, 3, 3, 4, 5, 7)
    sizes = [*rng.integers(2, 12, rank - 1).tolist(), int(rng.integers(8, pick(rng, 40, 40, 400)))]
    stride = pick(rng, 1, 1, 1, 2, 2, 3)
    return [windows_of(rng, n, pick(rng, kernel, kernel, 3), stride) for n in sizes]


def gathered_windows(rng):
    rank = pick(rng, 1, 2, 2, 2, 3)
    sizes = rng.integers(1, {1: 5000, 2: pick(rng, 12, 90), 3: 14}[rank], rank).tolist()
    shapes = [pick(rng, (2, 2), (3, 2), (3, 2), (3, 1), (3, 3), (2, 3), (4, 2)) for _ in sizes]
    return [
        sliding(size + kernel, kernel, stride, tuple(rng.integers(0, kernel, 2).tolist()))
        for size, (kernel, stride) in zip(sizes, shapes, strict=True)
    ]


def abutting_windows(rng):
    kernels = [pick(rng, 1, 2, 2, 2, 3) for _ in range(pick(rng, 1, 2, 2, 3))]
    return [sliding(k * int(rng.integers(1, 70 // len(kernels))), k, k) for k in kernels]


def long_windows(rng):
    kernel = int(rng.integers(6, pick(rng, 20, 70, 300, 1500)))
    stride, dilation = pick(rng, 1, 1, 1, 2, 7, 9, 40), pick(rng, 1, 1, 1, 1, 2, 6)
    size = int(rng.integers(1, pick(rng, kernel // 3, 3 * kernel * dilation, 1500) + 1))
    long, short = windows_of(rng, size, kernel, stride, dilation), windows_of(rng, 9, 3, 2)
    return pick(rng, [long], [long], [long], [long, short], [short, long])


def pool_over(rng, windows, *dtypes):
    """Any reduction, type and numbering, over these windows."""
    pool = random_pool(rng, *dtypes) if dtypes or rng.random() < 0.7 else random_array_pool(rng)
    sizes, channels = [w.size for w in windows], pick(rng, 1, 1, 2, 3, 5, 19, 40)
    first = pick(rng, 1, 2)
    shape = (1, *sizes, channels) if first == 1 else (1, min(channels, 3), *sizes)
    axes = tuple(range(first, first + len(sizes)))
    return replace(pool, shape=shape, axes=axes, windows=tuple(windows))


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("make", [short_windows, long_windows])
def test_pools(make, seed, vary):
    vary(seed)
    rng = np.random.default_rng(seed)
    pool = pool_over(rng, make(rng))
    x = rearranged(rng, values_with_gaps(rng, pool))
    assert_matches_reference(pool, [x], is_exact(pool))


def gradient_over(rng, windows):
    """The operation, its inputs, and whether the reference adds in the same order."""
    pool = pool_over(rng, windows, FLOATS)
    numbering = pick(rng, Numbering("window", np.dtype("int16")), Numbering(), None)
    routed = replace(pool, reduction=Max(), numbering=numbering, divisor=None, limits=None)
    pool = routed if rng.random() < 0.6 else replace(pool, reduction=Mean(), numbering=None)
    x, grad = (random_values(rng, *spec, False) for spec in (*pool.inputs, pool.outputs[0]))
    return Gradient(pool), [x, grad, *reference.run(pool, x)[1:]], pool is routed


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("make", [gathered_windows, abutting_windows, long_windows])
def test_gradients(make, seed, vary):
    vary(seed)
    rng = np.random.default_rng(seed)
    assert_matches_reference(*gradient_over(rng, make(rng)))


@pytest.mark.parametrize("seed", range(8))
def test_a_gradient_in_another_order_than_the_input(seed, vary):
    vary(seed)
    rng = np.random.default_rng(seed)
    gradient, (x, grad, *indices), exact = gradient_over(rng, abutting_windows(rng))
    for other in (np.asfortranarray(grad), np.broadcast_to(grad.flat[0], grad.shape)):
        assert_matches_reference(gradient, [x, other, *indices], exact)


def run_cold_and_hot(seeds):
    """Between forbidden pages, so it needs a process of its own."""
    launch.KEPT_SCRATCH = 0
    for seed in seeds:
        print(seed, flush=True)
        rng, seen = np.random.default_rng(7000 + seed), set()
        tuning.USUAL = TUNINGS[not seed % 3]
        if seed % 4 == 0:
            make = pick(rng, gathered_windows, abutting_windows, long_windows)
            operation, inputs, exact = gradient_over(rng, make(rng))
        else:
            windows = pick(rng, short_windows, long_windows, short_windows, abutting_windows)(rng)
            operation = pool_over(rng, windows, *[FLOATS[:2]] * (seed % 2))
            inputs, exact = [values_with_gaps(rng, operation)], is_exact(operation)
        for launch.SPECIALISE, end in zip(("never", "always"), rng.permutation(2), strict=True):
            launch.new_scratch = lambda n, end=end: fenced(np.full(n, 255, np.uint8), end)
            out = [fenced(np.ones(*spec), end) for spec in operation.outputs]
            assert_matches_reference(operation, [fenced(a, end) for a in inputs], exact, out)
            seen.add(b"".join(np.where(a != a, 0, a).astype(a.dtype).tobytes() for a in out))
        assert len(seen) == 1, operation


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_stages_stay_inside_and_give_the_same_bits_cold_or_hot(pytestconfig):
    statement = "from tests.kernels.cpu.test_strategies import *; run_cold_and_hot(range(36))"
    done = in_a_process(statement, pytestconfig.rootpath)
    assert done.returncode == 0, (done.stdout.split()[-1:], done.stderr)


@pytest.mark.parametrize("seed", range(4))
def test_planes_beyond_the_caches_take_turns(seed, vary, monkeypatch):
    vary(seed)
    monkeypatch.setattr(pooling, "host", lambda: host()._replace(caches=Caches(4096, 4096, 4096)))
    rng, windows = np.random.default_rng(seed), (sliding(45, 3, 2, (1, 1)),) * 2
    pool = Pool((2, 3, 45, 45), np.dtype("float32"), (2, 3), windows, pick(rng, Max(), Mean()))
    assert_matches_reference(pool, [random_values(rng, *pool.inputs[0])], is_exact(pool))


def test_planes_beyond_the_caches_need_no_generic_kernel_of_their_own():
    plans = []
    for batch in (1, 100_000):
        pool = describe(ps.parse("max_pool(3, 2, 1)"), (batch, 8, 112, 112))
        layouts = [Layout.packed(*spec, range(4)) for spec in (*pool.inputs, *pool.outputs)]
        plans.append(plan(pool, layouts, host()))
    assert [each.work.sizes.interleaved for each in plans] == [0, 1]
    assert plans[0].recipe == plans[1].recipe


@pytest.mark.parametrize("seed", [1, 3, 5])
def test_long_windows_across_rows_that_are_a_page_apart(seed, vary):
    vary(seed)
    rng, windows = np.random.default_rng(seed), (sliding(40, 9, 1, (4, 4)), sliding(1024, 9))
    pool = Pool((40, 1024), np.dtype("float32"), (0, 1), windows, Max() if seed > 1 else Mean())
    assert_matches_reference(pool, [random_values(rng, *pool.inputs[0])], is_exact(pool))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("stray", [0, 19, 20 * 18 - 1, -1, 20 * 18, 2**32 + 42])
def test_an_index_outside_its_window_is_followed_or_refused(layout, stray):
    x = np.random.default_rng(0).standard_normal((1, 20, 18, 18), np.float32)
    x = x if layout == "NHWC" else np.ascontiguousarray(x.transpose(0, 3, 1, 2))
    values, indices = ps.max_pool(x, 2, return_indices=True, layout=layout)
    indices[0, 1, 1, 3] = stray
    unpool = ps.operator("array", "max_unpool", (20, 18), layout=layout)
    if 0 <= stray < 20 * 18:
        np.testing.assert_array_equal(unpool(values, indices), unpool.reference(values, indices))
    else:
        with pytest.raises(ps.PoolingError, match="out of range"):
            unpool(values, indices)


@pytest.mark.parametrize("shape", [(300_000,), (300_000, 9)])
def test_long_moving_sums_do_not_drift(shape):
    means = ps.avg_pool(np.full(shape, 0.1, "float32"), 100_000, 1, axis=0)
    np.testing.assert_allclose(means, 0.1, rtol=2e-6)
