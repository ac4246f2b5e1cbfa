"""Gradients over whole planes, and by the taps of adaptive windows."""

import itertools

import numpy as np
import pytest

from poolsmith import kernels, reference
from poolsmith.core.dtypes import element_type
from poolsmith.core.operations import Gradient
from poolsmith.core.pool import Numbering, Pool
from poolsmith.core.reductions import Max, Mean
from poolsmith.core.windows import adaptive
from tests.kernels.cases import assert_matches_reference, pick, random_values, rearranged

ORDERS = [(0, 1, 2, 3), (0, 2, 3, 1), (2, 3, 0, 1), (0, 2, 1, 3)]


def pool_of(rng, counts, reduction, **rest):
    shape = pick(rng, 1, 3), pick(rng, 1, 3, 21), pick(rng, 1, 7), pick(rng, 2, 13)
    dtype = element_type(pick(rng, "float32", "float64", "float16"))
    return Pool(shape, dtype, (2, 3), tuple(map(adaptive, shape[2:], counts)), reduction, **rest)


@pytest.mark.parametrize(("seed", "order"), list(enumerate(ORDERS * 3)))
def test_whole_planes(seed, order, vary):
    vary(seed)
    rng = np.random.default_rng(seed)
    gradient = Gradient(pool_of(rng, (1, 1), Mean()))
    x, grad = (random_values(rng, *spec) for spec in gradient.inputs)
    x = np.ascontiguousarray(x.transpose(order)).transpose(np.argsort(order))
    assert_matches_reference(gradient, [x, rearranged(rng, grad)], exact=False)


@pytest.mark.parametrize(("seed", "counts"), list(enumerate(itertools.product((1, 3), (2, 5, 20)))))
def test_taps_of_adaptive_windows(seed, counts, vary):
    vary(seed)
    rng = np.random.default_rng(seed)
    pool = pool_of(rng, counts, Max(), numbering=Numbering("window", np.dtype("uint8")))
    x, grad = rng.normal(size=pool.shape), rng.integers(-3, 4, pool.output_shape)
    x, grad = rearranged(rng, x.astype(pool.dtype)), grad.astype(pool.dtype)
    (found,) = kernels.run(Gradient(pool), x, grad, kernels.run(pool, x)[1])
    plain = Pool(pool.shape, pool.dtype, pool.axes, pool.windows, Max())
    np.testing.assert_array_equal(found, reference.run(Gradient(plain), x, grad)[0])
