"""The numerical rules, at the values where they could break."""

from dataclasses import replace
from fractions import Fraction
from itertools import pairwise
from typing import get_args

import numpy as np
import pytest

import poolsmith as ps
from poolsmith.api.operator import describe
from poolsmith.core.dtypes import finite_range
from poolsmith.core.quant import Rounding, Ties
from poolsmith.kernels.codegen import numerics
from poolsmith.kernels.codegen.vector import F64, I64, I128, U64
from poolsmith.kernels.cpu.backward import elementwise
from tests.kernels.cases import BFLOAT16, INTEGERS, assert_matches_reference, pick


@pytest.mark.parametrize("dtype", [np.dtype("float16"), BFLOAT16])
@pytest.mark.parametrize("in_hardware", [True, False])
def test_half_conversions_of_every_value_and_midpoint(dtype, in_hardware, monkeypatch):
    if not in_hardware:
        monkeypatch.setattr(numerics, "_converts_halves", lambda _: False)

    def converted(array, to):
        out = np.empty(array.shape, to)
        elementwise.elementwise(lambda _, value: value, None, array, out=out)
        return out

    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = every.astype("float32")
        np.testing.assert_array_equal(converted(every, "float32"), wide)
        middles = np.append(wide[:-1] / 2 + wide[1:] / 2, np.float32([65520, 1e30, 3.4e38]))
        near = np.concatenate([np.nextafter(middles, to) for to in (-np.inf, middles, np.inf)])
        want = near.astype(dtype).astype("float32")
        np.testing.assert_array_equal(converted(near, dtype).astype("float32"), want)


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 2e-7), ("float64", 1e-12)])
@pytest.mark.parametrize("exponent", [2.5, -1.5, 1 / 3, 33.0, -40.0])
def test_power_is_pow(dtype, rtol, exponent):
    info = np.finfo(dtype)
    special = [0, 1, np.inf, np.nan, info.smallest_subnormal, info.tiny, info.max]
    spread = np.exp(np.random.default_rng(0).uniform(-80, 80, 500) / max(abs(exponent), 1))
    x = np.concatenate([special, spread]).astype(dtype)
    x = np.concatenate([x, -x])
    got = np.empty_like(x)
    elementwise.elementwise(lambda p, value: numerics.power(value, p), exponent, x, out=got)
    with np.errstate(all="ignore"):
        want = (x.astype(float) ** exponent).astype(dtype)
    np.testing.assert_allclose(got, want, rtol=rtol, atol=info.smallest_subnormal)


def test_a_wide_integer_becomes_the_nearest_float():
    def joined(_, high, low):
        high, low = high.bits_as(I64).cast(I128), low.bits_as(U64).cast(I128)
        return (high << 64 | low).cast(F64)

    ties = [(2**53 + odd << n) + off for n in range(74) for odd in (1, 3) for off in (-1, 0, 1)]
    numbers = [0, -(2**127), 2**127 - 1, *ties, *(-number for number in ties)]
    words = [np.array([n >> by & 2**64 - 1 for n in numbers], "u8").view("f8") for by in (64, 0)]
    got = np.empty(len(numbers))
    elementwise.elementwise(joined, None, *words, out=got)
    assert got.tolist() == list(map(float, numbers))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_means_are_exact_at_the_extremes(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = [high, high, high, high - 1, high - 2, high, low, low, low, low + 1, low + 2, low, high]
    means = [round(Fraction(a + b, 2)) for a, b in pairwise(x)]
    assert ps.avg_pool(np.array(x, dtype), 2, 1).tolist() == means
    sums = [min(max(a + b, low), high) for a, b in pairwise(x)]
    assert ps.avg_pool(np.array(x, dtype), 2, 1, divisor=1).tolist() == sums


@pytest.mark.parametrize("kernel", [3, 7, 31, 63])
@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e30])
def test_an_outlier_reaches_only_its_windows(kernel, poison):
    x = np.random.default_rng(0).standard_normal((150, 150)).astype("float32")
    spoiled = x.copy()
    spoiled[70, 80] = poison
    reached = np.zeros((151 - kernel,) * 2, bool)
    reached[71 - kernel : 71, 81 - kernel : 81] = True
    for pool in (ps.avg_pool, ps.max_pool):
        np.testing.assert_array_equal(pool(x, kernel, 1) != pool(spoiled, kernel, 1), reached)


@pytest.mark.parametrize("layout", ["HW", "HWC"])
def test_long_float_sums_do_not_drift(layout):
    shape = (3000, 3000) if layout == "HW" else (1000, 1000, 9)
    mean = ps.global_avg_pool(np.full(shape, 0.1, "float32"), layout=layout)
    np.testing.assert_allclose(mean, 0.1, rtol=2e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@pytest.mark.parametrize("width", [2, 3, 5, 9, 17, 40])
def test_a_nan_is_noticed_in_every_position(dtype, width):
    for cell in np.ndindex(2, width):
        # A new plan each time, since one that has met a NaN keeps to the safe kernel for a while.
        x = np.zeros((1 + cell[0] * width + cell[1], 1, 2, width), dtype)
        x[(-1, 0, *cell)] = np.nan
        assert np.isnan(ps.max_pool(x, 2, 1)[-1]).any()
        assert ps.max_pool(x, 2, 1, return_indices=True)[1][-1].max() >= cell[0] * width + cell[1]
        assert np.isnan(ps.global_max_pool(x)[-1]).all()


@pytest.mark.parametrize("text", ["max_pool(3, 2, 1)", "max_pool(11, 1)", "adaptive_max_pool(2)"])
def test_a_maximum_has_the_sign_of_the_zero_at_its_index(text):
    x = np.random.default_rng(0).choice(np.float32([0.0, -0.0, -1, -1, -1]), (37, 41))
    values, indices = ps.parse(text)(x, return_indices=True)
    assert values.tobytes() == x.ravel()[indices].tobytes()


@pytest.mark.parametrize(
    ("dtype", "kernel"), [("uint16", 63), ("int16", 127), ("int32", 1001), ("int64", 7)]
)
def test_the_inverse_of_an_odd_count_rounds_as_a_division(dtype, kernel, vary):
    """The largest totals that take it, on either side of each tie."""
    vary(5)
    most = min(np.iinfo(dtype).max, 2**48) - 1
    bases = np.concatenate([most - np.arange(500), np.arange(500) - most * (dtype[0] == "i")])
    for ones in (kernel // 2, kernel // 2 + 1):
        x = (bases[:, None] + (np.arange(kernel) < ones)).astype(dtype)
        means = ps.avg_pool(np.concatenate([x.T, x.T]), kernel, 1, axis=0)
        np.testing.assert_array_equal(means, np.tile(bases + (2 * ones > kernel), (kernel + 1, 1)))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_large_64_bit_totals_round_and_saturate_exactly(dtype, seed, vary):
    vary(seed)
    rng, (low, high) = np.random.default_rng(seed), finite_range(np.dtype(dtype))
    taps, ties = pick(rng, 2, 3, 4, 10, 1000, 2**17), get_args(Ties)[seed % 6]
    edges = [low, high - 1, 0, *(n // taps for n in (low, high)), -(2**32), 2**32 - 1, 2**51, -1]
    edges += (rng.integers(low, high, 23, dtype) >> rng.integers(0, 40, 23, dtype)).tolist()
    x = np.tile(np.array([max(n, low) for n in edges], dtype), (taps, 1))
    x[: taps // 2 + pick(rng, 0, 0, 1)] += 1
    for text in (f"avg_pool({taps}, axis=0)", f"sum_pool({taps}, axis=0)"):
        pool = replace(describe(ps.parse(text), x.shape, dtype), rounding=Rounding(ties))
        assert_matches_reference(pool, [x], True)
