"""Ranks, spreads, footprints, weights and areas, against NumPy."""

from functools import partial

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import poolsmith as ps
from poolsmith import kernels
from poolsmith.api.operator import describe
from poolsmith.core.dtypes import finite_range, is_float
from poolsmith.kernels.cpu import forward
from poolsmith.kernels.cpu.direct import reductions
from poolsmith.kernels.cpu.direct.histograms import Histograms
from poolsmith.kernels.cpu.direct.running import RunningSums
from poolsmith.kernels.cpu.runtime import launch
from tests.kernels.cases import (
    FLOATS,
    SUPPORTED,
    assert_same,
    pick,
    random_values,
    rearranged,
)
from tests.kernels.cpu.test_guard_pages import fenced
from tests.kernels.windows import PAD_MODES, by_numpy, geometry

NUMBERS = (*SUPPORTED[:-1], *FLOATS[:1] * 4, np.dtype("uint8"))
METHODS = ("linear", "linear", "lower", "higher", "nearest", "midpoint")


def windows_and_cells(rng, dtypes=NUMBERS, footprint=False, **limits):
    """Where windows lie, which cells are left out, and an array that has some."""
    mode = pick(rng, None, None, *PAD_MODES)
    shape, where = geometry(rng, far=mode is not None, **limits)
    x, taps = random_values(rng, shape, pick(rng, *dtypes)), np.prod(where["kernel"])
    if footprint:
        mask = rng.random(where["kernel"]) < pick(rng, 0.3, 0.8)
        mask.flat[rng.integers(taps)] = True
        where["kernel"], taps = mask, mask.sum()
    gaps = pick(
        rng, {}, {}, {"nodata": 1}, {"skipna": True} if is_float(x.dtype) else {"nodata": 0}
    )
    if not gaps and not mode and (footprint or "dilation" in where):
        gaps = {"nodata": 1}  # a window may hold no cell
    if gaps:
        x[rng.random(shape) < pick(rng, 0, 0.1, 0.5, 0.95)] = gaps.get("nodata", np.nan)
        gaps["min_count"] = pick(rng, None, int(taps), int(rng.integers(1, taps + 1)))
    return x, where | gaps | {"pad_mode": mode}


def check(rng, name, x, arguments, exact=False, oracle=None):
    """The kernels give the reference's result, and that is NumPy's where float64 can tell."""
    op = ps.operator("array", name, **arguments)
    wanted = op.reference(x)
    if (cells := rearranged(rng, x)) is x:
        at_end = rng.random() < 0.7
        found = op(fenced(x, at_end), out=fenced(np.zeros_like(wanted, order="C"), at_end))
    else:
        found = op(cells)
    assert_same(found, wanted, exact, (op, x.shape, x.dtype))
    if oracle and (is_float(x.dtype) or x.dtype.itemsize < 8):
        theirs = by_numpy(oracle, x, **arguments | {"dtype": wanted.dtype})
        stepped = (theirs == arguments.get("nodata")) & (wanted != arguments.get("nodata"))
        theirs = np.where(stepped, wanted, theirs).astype(wanted.dtype)
        assert_same(wanted, theirs, not is_float(wanted.dtype), (op, x.shape, x.dtype))


def finite_quantile(cells, q, method, axis):
    """NumPy's turns a cell beside an infinity into NaN, so infinities stand in as huge numbers."""
    found = np.quantile(np.clip(cells, -1e300, 1e300), q, axis, method=method)
    low, high = (np.quantile(cells, q, axis, method=side) for side in ("lower", "higher"))
    between = method in ("linear", "midpoint")
    found = np.where(abs(found) > 1e200, np.inf * found, found)
    return np.where(between & (low == -np.inf) & (high == np.inf), np.nan, found)


def ranks(seed):
    rng = np.random.default_rng(seed)
    kernels = (1, 2, 3, 3, 4, 5, 7, 12, 20)
    x, arguments = windows_and_cells(rng, footprint=seed % 5 == 4, kernels=kernels, dilations=(1,))
    if seed % 2:
        dtype = pick(rng, None, None, None, "float32", "float64")
        return check(
            rng,
            "median_pool",
            x,
            arguments | {"dtype": dtype},
            dtype is None and not is_float(x.dtype),
            np.median,
        )
    which = {"q": pick(rng, 0, 1, 0.5, 0.25, 0.9, rng.random()), "method": pick(rng, *METHODS)}
    exact = which["method"] != "linear" and not is_float(x.dtype)
    return check(
        rng, "quantile_pool", x, arguments | which, exact, partial(finite_quantile, **which)
    )


def most_frequent(cells):
    labels, counts = np.unique(cells, return_counts=True)
    return labels[counts.argmax()]


def modes(seed):
    rng = np.random.default_rng(seed)
    x, arguments = windows_and_cells(rng, SUPPORTED[4:-1], dilations=(1,))
    x = np.where(x > 1, rng.choice(x.ravel()[:5], x.shape), x)
    check(
        rng,
        "mode_pool",
        x,
        arguments,
        True,
        lambda c, axis: np.apply_along_axis(most_frequent, axis, c),
    )


def spreads(seed):
    rng = np.random.default_rng(seed)
    x, arguments = windows_and_cells(
        rng, footprint=seed % 5 == 4, kernels=(1, 2, 3, 3, 4, 5, 7, 12, 20, 55)
    )
    name, ddof = pick(rng, "var", "std"), pick(rng, 0, 0, 1)
    check(
        rng,
        f"{name}_pool",
        x,
        arguments | {"ddof": ddof},
        False,
        partial(getattr(np, name), ddof=ddof),
    )


def footprints(seed):
    rng = np.random.default_rng(seed)
    x, arguments = windows_and_cells(rng, footprint=True, kernels=(1, 2, 3, 3, 4, 5, 7, 12, 30))
    name, oracle = pick(rng, ("max", np.max), ("min", np.min), ("sum", np.sum), ("avg", np.mean))
    if name == "avg":
        arguments |= pick(
            rng, {"count_include_pad": False}, {}, {"ceil_mode": True}, {"divisor": 3}
        )
        oracle = oracle if "count_include_pad" in arguments else None
    check(
        rng, f"{name}_pool", x, arguments, name in ("max", "min") or not is_float(x.dtype), oracle
    )


def weights(seed):
    rng = np.random.default_rng(seed)
    shape, where = geometry(rng, kernels=(1, 2, 3, 3, 4, 5, 7, 12, 35))
    x, kernel = random_values(rng, shape, pick(rng, *NUMBERS)), where.pop("kernel")
    each = pick(rng, rng.random, lambda n: rng.integers(0, 3, n) / 4)
    taps, mode = [each(n) / pick(rng, 1, 2) for n in kernel], pick(rng, None, *PAD_MODES)
    arguments = where | {
        "weights": taps,
        "pad_mode": mode,
        "dtype": pick(rng, None, None, "float32"),
    }
    check(rng, "weighted_pool", x, arguments)


def areas(seed):
    rng = np.random.default_rng(seed)
    shape, where = geometry(rng)
    x = random_values(rng, shape, pick(rng, *NUMBERS))
    gaps = pick(rng, {}, {}, {"nodata": 1}, {"skipna": True})
    size = [
        int(rng.integers(1, pick(rng, 5, shape[axis], 2 * shape[axis]) + 1))
        for axis in where["axis"]
    ]
    check(rng, "area_pool", x, {"size": size, "axis": where["axis"]} | gaps)


@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        (kind, seed)
        for kind, count in {
            ranks: 30,
            modes: 9,
            spreads: 18,
            footprints: 18,
            weights: 18,
            areas: 12,
        }.items()
        for seed in range(count)
    ],
)
def test_seeded_calls(kind, seed, vary, monkeypatch):
    if seed % 4 < 2:  # take even a small array's edges apart
        monkeypatch.setattr(forward, "_LEAST_CUT", 0)
        monkeypatch.setattr(reductions, "_LEAST_SPLIT", 0)
    monkeypatch.setattr(launch, "KEPT_SCRATCH", -1)
    monkeypatch.setattr(launch, "new_scratch", lambda n: fenced(np.full(n + 64, 255, "u1"), True))
    vary(seed)
    kind(seed)


@pytest.mark.parametrize("seed", range(6))
def test_large_windows_of_bytes_are_counted(seed, vary, combiners):
    vary(3 * seed)
    rng, dtype = np.random.default_rng(seed), ("uint8", "int8")[seed % 2]
    ramp = np.linspace(0, 300, 70 * (1 + seed % 3)).reshape(70, -1)
    x = (rng.integers(0, (256, 9)[seed < 3], (30, *ramp.shape)) + ramp).astype(int).astype(dtype)
    where = {
        "kernel": [13, 13 + seed],
        "stride": [1, 1],
        "padding": [(4, 4), (6, 2)],
        "axis": [0, 1],
    }
    which = {"q": (0.5, 0.3, 1)[seed % 3], "method": ("linear", "nearest")[seed > 3]}
    rest = ({"pad_mode": "reflect"}, {}, {"nodata": 3})[seed // 2]
    op = ps.operator("array", "quantile_pool", **where, **which, **rest)
    np.testing.assert_array_equal(
        op(x), by_numpy(partial(np.quantile, **which), x, **where, **rest)
    )
    assert Histograms in combiners


def boxes(seed):
    rng = np.random.default_rng(seed)
    kernel, mode = (
        rng.integers(7, pick(rng, 17, 17, 60), 2).tolist(),
        pick(rng, None, None, *PAD_MODES),
    )
    shape, dtype = (
        (*rng.integers(64, 200, 2), pick(rng, 1, 1, 2)),
        pick(rng, "u1", "u1", "i1", "u2", "i2", "i4", "u4"),
    )
    x = random_values(rng, shape, np.dtype(dtype))
    x[: shape[0] // 2] = pick(rng, *finite_range(x.dtype), 0)
    name, rest = pick(
        rng,
        ("sum", {}),
        ("avg", {}),
        ("avg", {}),
        ("avg", {"dtype": "float32"}),
        ("avg", {"divisor": 6}),
    )
    where = {
        "kernel": kernel,
        "stride": 1,
        "padding": pick(rng, "same", "causal", 0, 3),
        "axis": (0, 1),
    }
    getattr(ps, f"{name}_pool")(x, **where, **rest, pad_mode=mode)  # as it lies
    check(rng, f"{name}_pool", x, where | rest | {"pad_mode": mode}, "dtype" not in rest)


@pytest.mark.parametrize("seed", range(15))
def test_boxes_of_integers_take_running_sums(seed, vary, combiners):
    vary(seed)
    boxes(seed)
    assert RunningSums in combiners


@pytest.mark.parametrize("seed", range(12))
def test_running_sums_of_64_bit_integers_give_way_only_to_large_cells(seed, vary, monkeypatch):
    vary(seed)
    rng, gave_way, bind = np.random.default_rng(seed), [], forward.bind_windows
    monkeypatch.setattr(
        forward, "bind_windows", lambda *a, **k: gave_way.append(1) or bind(*a, **k)
    )
    dtype, mode = np.dtype(pick(rng, "i8", "u8")), pick(rng, None, *PAD_MODES)
    shape = rng.integers(20, 60), rng.integers(20, pick(rng, 60, 900)), pick(rng, 1, 2)
    name, kernel = pick(rng, "sum_pool", "avg_pool"), rng.integers(7, 16, 2).tolist()
    op = ps.operator("array", name, kernel, 1, "same", pad_mode=mode, axis=(0, 1))
    x = rng.integers(-(2**41) if dtype.kind == "i" else 0, 2**41, shape, dtype)
    np.testing.assert_array_equal(op(x), op.reference(x))
    gave_way.clear()
    for place in (0, -1, rng.integers(x.size)):
        large, fresh = x.copy(), kernels.prepare(describe(op, shape, dtype), [x])
        fresh(x)
        assert not gave_way
        large.flat[place] = pick(rng, 2**62 + 1, *filter(None, finite_range(dtype)))
        np.testing.assert_array_equal(fresh(large)[0], op.reference(large))
        assert gave_way.pop()


@pytest.mark.parametrize("kernel", [(1, 12), (3, 4)])
@pytest.mark.parametrize(("name", "oracle"), [("avg", np.mean), ("median", np.median)])
def test_windows_that_overhang_too_far_for_min_count(name, oracle, kernel):
    x = np.random.default_rng(0).random((70, 300))
    where = {
        "kernel": kernel,
        "stride": [1, 2],
        "padding": [(kernel[0] - 1, 0), (3, 3)],
        "axis": [0, 1],
    }
    for rest in ({"min_count": 12}, {"min_count": 10}, {"min_count": 12, "skipna": True}):
        found = getattr(ps, f"{name}_pool")(
            x, **where, **rest, **{"count_include_pad": False} if name == "avg" else {}
        )
        np.testing.assert_allclose(found, by_numpy(oracle, x, **where, **rest))


def test_a_large_box_keeps_its_zero_point():
    x = np.random.default_rng(0).integers(-128, 128, (40, 70), np.int8)
    op, quant = ps.parse("avg_pool(8, 1, 3)"), ps.Quant(0.5, 37)
    np.testing.assert_array_equal(op(x, input_quant=quant), op.reference(x, input_quant=quant))


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
@pytest.mark.parametrize("text", ["avg_pool(2)", "avg_pool(3, 1, 'same')", "sum_pool(9, 1)"])
def test_small_64_bit_totals_beside_large_ones(text, dtype):
    rng, op = np.random.default_rng(0), ps.parse(text)
    x = (
        rng.integers(*finite_range(np.dtype(dtype)), (64, 80), dtype)
        >> np.arange(64, dtype=dtype)[:, None]
    )
    np.testing.assert_array_equal(op(x), op.reference(x))


@pytest.mark.parametrize(("shape", "kernel"), [((103, 120), (101, 101)), ((100_040,), (100_000,))])
def test_huge_windows_keep_their_scratch_small(shape, kernel, combiners):
    x = np.random.default_rng(0).standard_normal(shape)
    wanted = np.median(sliding_window_view(x, kernel), range(x.ndim, 2 * x.ndim))
    np.testing.assert_allclose(ps.median_pool(x, kernel, 1), wanted, 1e-15)
    assert combiners


@pytest.mark.parametrize(
    "kernel", [(1, 5), (1, 301), (4, 4), (7, 7), (15, 31), (31, 31), (40, 3), (2, 60)]
)
def test_a_float32_variance_far_from_zero(kernel):
    rng = np.random.default_rng(0)
    x = rng.normal(1e4, 1, (100, 400)).astype("float32")
    x[rng.random(x.shape) < 0.5 / np.prod(kernel)] = x[61, :200] = x[:, 300] = 1e8
    wanted = sliding_window_view(x.astype(float), kernel)[:, ::3].var((2, 3))
    np.testing.assert_allclose(ps.var_pool(x, kernel, 1)[:, ::3], wanted, 1e-5)
    assert not ps.var_pool(np.full_like(x, 12345.678), kernel, 1).any()


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
@pytest.mark.parametrize("method", ["linear", "higher"])
def test_quantiles_of_64_bit_integers_with_gaps(dtype, method):
    rng = np.random.default_rng(0)
    x = rng.integers(*finite_range(np.dtype(dtype)), (32, 80), dtype)
    x >>= 2 * np.arange(32, dtype=dtype)[:, None]
    op = ps.operator("array", "quantile_pool", 0.3, 3, 1, "same", method=method, nodata=0)
    error = abs(op(x).astype(object) - op.reference(x).astype(object))
    # The way between two cells is a float64, which may also tip a near tie.
    largest = ps.max_pool(abs(x.astype(float)), 3, 1, "same")
    assert (error <= (method == "linear") * (1 + 1e-15 * largest)).all()


@pytest.mark.parametrize(("name", "radius"), [("var", 5), ("sum", 20), ("avg", 20)])
def test_large_disks_of_floats(name, radius):
    x = np.random.default_rng(0).normal(100, 1, (50, 90)).astype("float32")
    reach = np.arange(-radius, radius + 1) ** 2
    disk = reach[:, None] + reach <= radius**2
    cells = sliding_window_view(x.astype(float), disk.shape)[..., disk]
    wanted = getattr(np, name.replace("avg", "mean"))(cells, -1)
    np.testing.assert_allclose(getattr(ps, f"{name}_pool")(x, disk, 1), wanted, 1e-5)


def test_indices_with_a_least_count():
    x = np.float32([[1, np.nan, 3, 2, np.nan, np.nan, 4, 5]])
    values, indices = ps.max_pool(x, [1, 2], skipna=True, min_count=2, return_indices=True)
    np.testing.assert_array_equal(values, [[np.nan, 3, np.nan, 5]])
    assert indices[0, 1::2].tolist() == [2, 7]
