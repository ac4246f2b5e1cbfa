"""The kernels agree with the reference, over random descriptions, arrays and schedules."""

from dataclasses import replace

import numpy as np
import pytest

from poolsmith import kernels, reference
from poolsmith.core.operations import Fractional, Gradient, Mask, Totals, Unmask, Unpool
from poolsmith.core.pool import Numbering, Pool
from poolsmith.core.reductions import Max, Mean
from poolsmith.core.windows import adaptive, fractional, sliding
from poolsmith.kernels.cpu.runtime import launch
from tests.kernels.cases import (
    FLOATS,
    SUPPORTED,
    assert_matches_reference,
    is_exact,
    pick,
    random_pool,
    random_values,
    rearranged,
)


def values_for(rng, spec, special=True):
    return rearranged(rng, random_values(rng, *spec, special))


def maybe_out(rng, operation):
    prefilled = [rearranged(rng, np.ones(*spec)) for spec in operation.outputs]
    return prefilled if rng.random() < 0.3 else None


# The last two seeds give one-tap windows: with indices inside them, and with padding.
@pytest.mark.parametrize("seed", [*range(300), 3992, 5223])
def test_pools(seed, vary):
    vary(seed)
    rng = np.random.default_rng(seed)
    pool = random_pool(rng)
    x = values_for(rng, pool.inputs[0])
    assert_matches_reference(pool, [x], is_exact(pool), maybe_out(rng, pool))


@pytest.mark.parametrize("seed", range(30))
def test_global_pools_of_many_channels(seed, vary):
    """Hot sizes fold several planes together, and widen their vectors along the channels."""
    rng = np.random.default_rng(seed)
    sizes, channels = rng.integers(1, 14, 2).tolist(), pick(rng, 7, 8, 37, 1100, 2100)
    shape, axes = pick(rng, ((2, channels, *sizes), (2, 3)), ((2, *sizes, channels), (1, 2)))
    windows = tuple(adaptive(size, 1) for size in sizes)
    pool = replace(random_pool(rng), shape=shape, axes=axes, windows=windows, numbering=None)
    x = random_values(rng, *pool.inputs[0])
    vary(seed)
    assert_matches_reference(pool, [x], is_exact(pool))
    results = set()
    for when in ("always", "never"):
        launch.SPECIALISE = when  # `vary` restores it
        (result,) = kernels.prepare(pool, [x])(x)
        results.add(np.nan_to_num(result.astype(float)).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("seed", range(60))
def test_gradients(seed, vary):
    vary(seed)
    rng = np.random.default_rng(seed)
    pool = random_pool(rng, FLOATS)
    x, grad = (values_for(rng, spec, False) for spec in (*pool.inputs, pool.outputs[0]))
    inputs = [x, grad, *reference.run(pool, x)[1:]]
    assert_matches_reference(Gradient(pool), inputs, False, maybe_out(rng, Gradient(pool)))


@pytest.mark.parametrize("seed", range(20))
def test_totals(seed, vary):
    vary(seed)
    rng = np.random.default_rng(seed)
    pool = replace(random_pool(rng, SUPPORTED[:-1]), reduction=Mean(), numbering=None)
    x = values_for(rng, pool.inputs[0], False)
    (got,), (want,) = (module.run(Totals(pool), x) for module in (kernels, reference))
    assert got.dtype == want.dtype
    if want.dtype == float:
        np.testing.assert_allclose(got, want, atol=1e-3)
    else:
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("seed", range(60))
def test_unpooling_with_any_valid_indices(seed, vary):
    vary(seed)
    rng = np.random.default_rng(seed)
    axes = pick(rng, (2, 3), (1, 2), (3,), (1, 2, 3))
    shape = tuple(rng.integers(1, 7, 4).tolist())
    size, frame = (tuple(rng.integers(1, 14, len(axes)).tolist()) for _ in range(2))
    scope = pick(rng, "plane", "plane", "sample", "tensor", "window")
    windows = tuple(
        sliding(n, 3, 2, (1, 0), count=shape[a]) for a, n in zip(axes, size, strict=True)
    )
    adds = rng.random() < 0.3
    unpool = Unpool(
        shape,
        pick(rng, *(FLOATS if adds else SUPPORTED)),
        axes,
        size,
        Numbering(scope, np.dtype(pick(rng, "int64", "int32", "uint32")), rng.random() < 0.2),
        windows,
        pick(rng, None, None, frame),
        adds,
        0 if adds else pick(rng, 0, 1),
    )
    _, places = unpool.numbering.weights(unpool.numbered_shape, axes)
    indices = rearranged(rng, rng.integers(0, places, shape).astype(unpool.numbering.dtype))
    inputs = [values_for(rng, unpool.inputs[0]), indices]
    assert_matches_reference(unpool, inputs, not adds, maybe_out(rng, unpool))


@pytest.mark.parametrize("seed", range(12))
def test_masks(seed, vary):
    vary(seed)
    rng = np.random.default_rng(seed)
    dtype, scale = np.dtype(pick(rng, "float32", "int8")), int(rng.integers(1, 5))
    shape = (2, 3, *rng.integers(scale, 40, 2).tolist())
    windows = tuple(sliding(size, scale, scale, rule="ceil") for size in shape[2:])
    mask = Mask(Pool(shape, dtype, (2, 3), windows, Max()))
    assert_matches_reference(mask, [values_for(rng, mask.inputs[0])], True)
    unmask = Unmask(mask.pool.output_shape, dtype, (2, 3), (scale, scale), shape[2:])
    assert_matches_reference(unmask, [values_for(rng, spec) for spec in unmask.inputs], True)


@pytest.mark.parametrize("seed", range(8))
def test_fractional(seed, vary):
    vary(seed)
    rng = np.random.default_rng(seed)
    shape = (2, 3, *rng.integers(8, 14, pick(rng, 2, 3)).tolist())
    windows = tuple(fractional(n, pick(rng, 2, 4), 4, rng.random(6)) for n in shape[2:])
    axes = tuple(range(2, len(shape)))
    operation = Fractional(shape, pick(rng, *FLOATS), axes, windows, indexed=seed < 6)
    assert_matches_reference(operation, [values_for(rng, operation.inputs[0])], True)


@pytest.mark.parametrize("seed", range(40))
def test_bits_depend_on_neither_threads_nor_heat(seed, vary, monkeypatch):
    vary(2 * seed)
    rng = np.random.default_rng(1000 + seed)
    pool = random_pool(rng, FLOATS[:1])
    pool = replace(pool, reduction=Mean(), numbering=None) if seed % 4 else pool
    operation = Gradient(replace(pool, numbering=None)) if seed % 3 == 0 else pool
    inputs = [rng.standard_normal(shape).astype(dtype) for shape, dtype in operation.inputs]
    seen = set()
    for when, threads in (("never", 1), ("never", 3), ("always", 1), ("always", 2)):
        monkeypatch.setattr(launch, "SPECIALISE", when)
        kernels.set_num_threads(threads)
        seen.add(kernels.prepare(operation, inputs)(*inputs)[0].tobytes())
    assert len(seen) == 1
