"""Ranks, spreads, footprints, weights and areas, against NumPy."""

from functools import partial

import numpy as np
import pytest
import scipy.stats

import poolsmith as ps
from poolsmith.core.dtypes import is_float
from tests.kernels.cases import FLOATS, SUPPORTED, assert_same, pick, random_values, rearranged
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
        gaps["min_count"] = pick(rng, None, int(rng.integers(1, taps + 1)))
    return x, where | gaps | {"pad_mode": mode}


def check(rng, name, x, arguments, exact=False, oracle=None):
    """The kernels give the reference's result, and that is NumPy's where float64 can tell."""
    op = ps.operator("array", name, **arguments)
    wanted = op.reference(x)
    assert_same(op(rearranged(rng, x)), wanted, exact, (op, x.shape, x.dtype))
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


def modes(seed):
    rng = np.random.default_rng(seed)
    x, arguments = windows_and_cells(rng, SUPPORTED[4:-1], dilations=(1,))
    x = np.where(x > 1, rng.choice(x.ravel()[:5], x.shape), x)
    check(rng, "mode_pool", x, arguments, True, lambda c, axis: scipy.stats.mode(c, axis).mode)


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
def test_seeded_calls(kind, seed, vary):
    vary(seed)
    kind(seed)
