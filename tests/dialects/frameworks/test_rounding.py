"""Each dialect's integer average, on every sum that a small window can have."""

import numpy as np
import pytest

import poolsmith as ps
from poolsmith.dialects.frameworks.cvitek import multiplier_and_shift

WINDOWS = [(1, 2), (1, 3), (2, 2), (2, 3), (3, 3), (4, 4)]
AVERAGES = {
    "onnx": "AveragePool(kernel_shape=[{h}, {w}])",
    "torch": "avg_pool2d([{h}, {w}])",
    "timvx": "Pool2d(type='AVG', ksize=[{w}, {h}], stride=1)",
    "paddle": "pool2d('avg', [{h}, {w}])",
    "cvitek": "PoolAvg2D({h}, {w})",
    "acl": "PoolingLayer('AVG', [{w}, {h}])",
    "tosa": "AVG_POOL2D([{h}, {w}], 1)",
    "tflite": "AVERAGE_POOL_2D(filter_height={h}, filter_width={w}, stride_h={h}, stride_w={w})",
}


def every_sum(dialect, window, dtype, engine, source, result):
    """All the sums, and what the dialect makes of a window that has each."""
    (h, w), codes = window, np.iinfo(dtype)
    sums = np.arange(codes.min * h * w, codes.max * h * w + 1)
    x = ((sums[:, None] + np.arange(h * w)) // (h * w)).astype(dtype).reshape(1, -1, h, w)
    assert np.array_equal(x.sum((0, 2, 3), dtype=int), sums)
    if dialect in ("acl", "tosa", "tflite"):
        x = np.ascontiguousarray(x.transpose(0, 2, 3, 1))
    op = ps.parse(f"{dialect}.{AVERAGES[dialect].format(h=h, w=w)}")
    return sums, engine(op)(x, input_quant=source, output_quant=result).ravel()


def away(numerator, denominator):
    return np.sign(numerator) * ((2 * abs(numerator) + denominator) // (2 * denominator))


def even(numerator, denominator):
    up = (2 * numerator + denominator) // (2 * denominator)
    return up - ((2 * numerator % (2 * denominator) == denominator) & (up % 2 == 1))


@pytest.mark.parametrize(
    ("dialect", "dtype", "rounded", "zeros", "scales"),
    [
        ("onnx", "int8", even, (3, -4), (1, 1)),
        ("onnx", "uint8", even, (128, 7), (3, 4)),
        ("onnx", "int16", even, (0, 0), (1, 2)),
        ("torch", "uint8", even, (5, 5), (1, 1)),
        ("timvx", "uint8", away, (127, 100), (2, 1)),
        ("acl", "int8", away, (0, 20), (1, 2)),
        ("tosa", "int8", away, (11, -3), (1, 1)),
        ("tosa", "int16", away, (0, 0), (1, 1)),
        ("paddle", "int8", away, (0, 0), (1, 1)),
        ("paddle", "int8", away, (0, 0), (3, 2)),
    ],
)
def test_rounding_after_the_zero_point(dialect, dtype, rounded, zeros, scales, engine):
    codes = np.iinfo(dtype)
    for window in WINDOWS[: 3 if dtype == "int16" else None]:
        area = window[0] * window[1]
        sums, got = every_sum(dialect, window, dtype, engine, *map(ps.Quant, scales, zeros))
        want = rounded((sums - area * zeros[0]) * scales[0], area * scales[1]) + zeros[1]
        np.testing.assert_array_equal(got, want.clip(codes.min + (dialect == "paddle"), codes.max))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_tflite_rounds_the_raw_codes(dtype, engine):
    for window in WINDOWS:
        sums, got = every_sum("tflite", window, dtype, engine, ps.Quant(0.1, 40), None)
        np.testing.assert_array_equal(got, away(sums, window[0] * window[1]))


def test_cvitek_multipliers():
    found = [multiplier_and_shift(1 / area) for area in (4, 9, 49)]
    assert found == [(64, 8), (113, 10), (83, 12)]


@pytest.mark.parametrize("scale", [1, 0.37, 2.5])
def test_cvitek_multiplies_and_shifts(scale, engine):
    for window in [*WINDOWS, (7, 7)]:
        multiplier, shift = multiplier_and_shift(scale / (window[0] * window[1]))
        sums, got = every_sum("cvitek", window, "int8", engine, ps.Quant(scale), ps.Quant(1))
        want = (sums * multiplier + (1 << shift - 1)) >> shift
        np.testing.assert_array_equal(got, want.clip(-128, 127))
