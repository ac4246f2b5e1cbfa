"""Weighted sums and exact areas against SciPy and OpenCV, and their gradients."""

import cv2
import numpy as np
import pytest
import scipy.ndimage

import poolsmith as ps
from poolsmith import ndimage
from tests.kernels.cases import pick
from tests.kernels.windows import PAD_MODES, geometry


@pytest.mark.parametrize("mode", [None, *PAD_MODES])
def test_weights_are_scipys_correlation(mode):
    rng, theirs = (
        np.random.default_rng(0),
        {None: "constant", "edge": "nearest", "reflect": "mirror", "symmetric": "reflect"},
    )
    wanted = x = rng.standard_normal((40, 90))
    weights = [rng.standard_normal(n) for n in (5, 31)]
    for axis, taps in enumerate(weights):
        wanted = scipy.ndimage.correlate1d(wanted, taps, axis, mode=theirs.get(mode, mode))
    np.testing.assert_allclose(
        ps.weighted_pool(x, weights, 1, "same", pad_mode=mode), wanted, atol=1e-12
    )


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_opencvs_pyramid_and_area(dtype):
    x = (np.random.default_rng(0).random((61, 95, 3)) * 255).astype(dtype)
    binomial, step = np.array([1, 4, 6, 4, 1]) / 16, 1 if dtype == "uint8" else 1e-3
    halved = ps.weighted_pool(x, binomial, 2, 2, pad_mode="reflect", layout="HWC")
    shrunk = ps.area_pool(x, (23, 40), layout="HWC")
    for found, wanted in (
        (halved, cv2.pyrDown(x)),
        (shrunk, cv2.resize(x, (40, 23), interpolation=cv2.INTER_AREA)),
    ):
        np.testing.assert_allclose(found.astype(float), wanted, 0, step)
        assert np.isclose(found, wanted).mean() > 0.99  # but for ties


@pytest.mark.parametrize("seed", range(12))
def test_a_gradient_is_the_transpose(seed, vary):
    vary(seed)
    rng = np.random.default_rng(seed)
    shape, where = geometry(rng)
    weights, mode = (
        [rng.standard_normal(n) for n in where.pop("kernel")],
        pick(rng, None, *PAD_MODES),
    )
    op = ps.operator("array", "weighted_pool", weights, **where, pad_mode=mode)
    if seed % 3 == 2:
        op = ps.operator(
            "array", "area_pool", [n + 2 for n in map(len, weights)], axis=where["axis"]
        )
    x, grad = rng.standard_normal(shape), rng.standard_normal(op.output_shape(shape))
    np.testing.assert_allclose(np.vdot(op.backward(grad, x), x), np.vdot(grad, op(x)), 1e-9)


@pytest.mark.parametrize(
    ("shape", "sigma", "dtype"), [((9, 12, 3), 1.5, "float32"), ((5, 6), 900, "float64")]
)
@pytest.mark.parametrize("mode", ["constant", "mirror"])
def test_volumes_and_vast_windows_go_an_axis_at_a_time(shape, sigma, dtype, mode):
    x = np.random.default_rng(0).random(shape).astype(dtype).T
    found, wanted = (
        module.gaussian_filter(x, sigma, mode=mode, cval=3) for module in (ndimage, scipy.ndimage)
    )
    np.testing.assert_allclose(found, wanted, 100 * np.finfo(dtype).eps)


def test_an_axis_at_a_time_rounds_once_and_counts_cells():
    x = np.random.default_rng(0).integers(0, 256, (9, 8, 7), np.uint8)
    weights = [[0.125] * 4, [0.5, 1], [0.25] * 3]
    for rest in ({"pad_mode": "wrap"}, {"min_count": 18, "dtype": "float32"}):
        op = ps.operator("array", "weighted_pool", weights, 2, 1, **rest)
        np.testing.assert_array_equal(op(x), op.reference(x))


@pytest.mark.parametrize("weight", [1e50, 1e-50])
def test_weights_beyond_float32(weight):
    x = np.full(2, weight**-0.6, np.float32)
    np.testing.assert_allclose(ps.weighted_pool(x, [weight] * 2), 2 * weight**0.4, 1e-6)
