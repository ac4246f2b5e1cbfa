"""Weighted sums and exact areas against SciPy and OpenCV, and their gradients."""

import cv2
import numpy as np
import pytest
import scipy.ndimage

import poolsmith as ps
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
