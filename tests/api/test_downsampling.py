"""Minima, sums, modes, missing values and `axis`, held to NumPy and SciPy."""

import pickle
import subprocess
import sys
from functools import partial

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage
import scipy.stats
import torch
from numpy.lib.stride_tricks import sliding_window_view

import poolsmith as ps
from poolsmith.cli.main import main
from tests.kernels.cases import pick

X = np.random.default_rng(0).standard_normal((4, 6, 8)).astype("float32")
LABELS = (X * 2).astype("int16")


def windows(x, axes, kernel, stride, padding):
    """The cells of each window along a last axis, with padding masked."""
    pads = [(padding[axes.index(a)],) * 2 if a in axes else (0, 0) for a in range(x.ndim)]
    steps = tuple(
        slice(None, None, stride[axes.index(a)] if a in axes else 1) for a in range(x.ndim)
    )
    cells, inside = (
        sliding_window_view(np.pad(array, pads), kernel, axes)[steps]
        for array in (x, np.ones(x.shape, bool))
    )
    shape = (*cells.shape[: x.ndim], -1)
    return np.ma.masked_array(cells.reshape(shape), ~inside.reshape(shape))


def expected(name, cells, skipna=False, nodata=None, dtype=None, count_include_pad=True):
    if name == "mode":
        return scipy.stats.mode(cells.astype(float).filled(np.nan), -1, nan_policy="omit").mode
    padding, data = cells.mask, cells.data.astype(float)
    present = ~(padding | (np.isnan(data) & skipna) | (data == nodata))
    if name in ("min", "max"):
        y = getattr(np, name)(data, -1, where=present, initial=np.inf if name == "min" else -np.inf)
    else:
        counted = present | (padding & count_include_pad)
        y = data.sum(-1, where=present) / (np.maximum(counted.sum(-1), 1) if name == "avg" else 1)
    y = np.where(present.any(-1), y, np.nan if nodata is None else nodata)
    return y if np.dtype(dtype or cells.dtype).kind == "f" else np.rint(y)


@pytest.mark.parametrize("seed", range(40))
def test_any_axes_of_any_rank_in_memory_and_in_chunks(seed):
    rng = np.random.default_rng(seed)
    name, rank = ("min", "max", "sum", "avg", "mode")[seed % 5], pick(rng, 1, 2, 3, 3, 4, 6)
    shape = rng.integers(3, {1: 200, 2: 30, 3: 10}.get(rank, 5), rank)
    axes = rng.permutation(rank)[: rng.integers(1, 5)].tolist()
    kernel, stride = rng.integers(1, 4, (2, len(axes))).tolist()
    padding = [pick(rng, 0, k // 2) for k in kernel]
    dtype = np.dtype(pick(rng, "uint8", "int16", "uint64", *["f4", "f8"] * 2 * (name != "mode")))
    x, options = rng.integers(0, pick(rng, 3, 50), shape).astype(dtype), {}
    if name != "mode":
        options = {"skipna": pick(rng, True, True, False), "nodata": pick(rng, None, 1)}
    if name == "avg":
        options |= {
            "dtype": pick(rng, None, "float32"),
            "count_include_pad": pick(rng, True, False),
        }
    if dtype.kind == "f":
        x[rng.random(shape) < pick(rng, 0.05, 0.7)] = np.nan
    want = expected(name, windows(x, axes, kernel, stride, padding), **options)
    result = np.dtype(options.get("dtype") or (x.sum().dtype if name == "sum" else dtype))
    axis = [pick(rng, a, a - rank) for a in axes]
    for array in (x, da.from_array(x, (shape // 2 + 1).tolist())):
        got = getattr(ps, f"{name}_pool")(array, kernel, stride, padding, axis=axis, **options)
        assert (type(got), got.dtype) == (type(array), result)
        np.testing.assert_allclose(np.asarray(got), want, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["uint8", "float32", "bool"])
def test_a_minimum_is_scipys_filter(dtype):
    x = (np.random.default_rng(1).random((40, 70)) * 99).astype("uint8").astype(dtype)
    want = scipy.ndimage.minimum_filter(x, (7, 3), mode="nearest")
    np.testing.assert_array_equal(ps.min_pool(x, (7, 3), 1, "same"), want, strict=True)


def test_a_minimums_indices_are_those_of_pytorchs_maximum_of_the_negative():
    x = np.where(X > 1.5, np.nan, LABELS).astype("float32")
    values, indices = ps.min_pool(x, 3, 2, 1, layout="CHW", return_indices=True)
    negative, want = torch.nn.functional.max_pool2d(
        torch.from_numpy(-x), 3, 2, 1, return_indices=True
    )
    np.testing.assert_array_equal(values, -negative)
    np.testing.assert_array_equal(indices, want)


def test_a_missing_cell_loses_even_to_the_worst_value():
    nan, inf = np.nan, np.inf
    x = np.array([nan, -inf, nan, nan, 7, -inf, 7, nan])
    values, indices = ps.max_pool(x, 2, skipna=True, nodata=7, return_indices=True)
    assert (values.tolist(), indices.tolist()) == ([-inf, 7, -inf, 7], [1, 2, 5, 6])
    np.testing.assert_array_equal(ps.max_pool(x, 2, skipna=True), [-inf, nan, 7, 7])
    np.testing.assert_array_equal(ps.max_pool(x, 2, nodata=7), [nan, nan, -inf, nan])
    assert ps.min_pool(np.uint8([9, 255, 9, 9, 0, 9]), 2, nodata=9).tolist() == [255, 9, 0]


@pytest.mark.parametrize(("name", "worst"), [("max_pool", -np.inf), ("min_pool", np.inf)])
def test_a_window_of_missing_cells_names_its_first(name, worst):
    op = ps.operator("array", name, 2, skipna=True, nodata=worst, return_indices=True)
    x = np.array([np.nan, worst, worst, np.nan])
    for values, indices in (op(x), op.reference(x), da.compute(*op(da.from_array(x, 1)))):
        assert (values.tolist(), indices.tolist()) == ([worst, worst], [0, 2])


def test_nodata_is_what_the_array_would_store():
    x = np.float32([-9999.9, 1, 2, 4])
    assert ps.avg_pool(x, 2, nodata=-9999.9).tolist() == [1, 3]
    assert ps.avg_pool(np.float32([np.nan, 1]), 2, nodata=float("nan")).tolist() == [1]
    assert ps.avg_pool(x, 1, nodata=-9999.9, dtype="float64")[0] == -9999.9
    large = np.uint64([2**64 - 1, 2**64 - 2])
    assert ps.max_pool(large, 2, nodata=np.uint64(2**64 - 1)).tolist() == [2**64 - 2]


@pytest.mark.parametrize("scalar", [np.array, np.float64, partial(torch.tensor, dtype=float)])
def test_values_of_nodata_that_print_alike_are_told_apart(scalar):
    x = np.array([1 + 1e-10, 1 + 2e-10])
    assert [ps.sum_pool(x, 2, nodata=scalar(cell))[0] for cell in x] == [x[1], x[0]]


@pytest.mark.parametrize("nan", [float("nan"), np.float32("nan"), np.array(np.nan)], ids=repr)
def test_nan_as_nodata_means_skipna(nan):
    op = ps.operator("array", "avg_pool", 2, nodata=nan, dtype=float)
    assert op == ps.parse("avg_pool(2, nodata=nan, dtype='f8')")
    assert str(op) == "avg_pool(2, skipna=True, dtype='float64')"
    assert ps.max_pool([np.nan, 1], 2, nodata=nan).tolist() == [1]


@pytest.mark.parametrize(
    "text",
    [
        "sum_pool(2)",
        "sum_pool(3, 1, 1, nodata=True)",
        "avg_pool(3, 2, dtype='float32')",
        "global_avg_pool(dtype='float64')",
        "max_pool(2, nodata=True)",
        "mode_pool(3)",
    ],
)
def test_any_byte_but_zero_is_true(text):
    """Pillow gives a one-bit image as booleans whose bytes are 0 and 255."""
    codes = np.random.default_rng(0).choice(np.uint8([0, 0, 0, 1, 2, 255]), (9, 70))
    op = ps.parse(text)
    np.testing.assert_allclose(op(codes.view(bool)), op.reference(codes != 0), strict=True)


def test_whole_and_adaptive_windows_leave_cells_out():
    x = np.random.default_rng(2).random((3, 300, 500))
    x[x < 0.3] = np.nan
    got = ps.global_avg_pool(x.astype("float32"), axis=(1, 2), skipna=True, dtype=np.float64)
    np.testing.assert_allclose(got, np.nanmean(x, (1, 2), keepdims=True), rtol=1e-7)
    got = ps.adaptive_max_pool(x, 1, axis=1, skipna=True)
    np.testing.assert_array_equal(got, np.nanmax(x, 1, keepdims=True))


def test_result_types():
    mask = np.array([True, False, True, True])
    for dtype in (np.float32, "f4", np.dtype("float32"), torch.float32):
        np.testing.assert_array_equal(
            ps.avg_pool(mask, 2, dtype=dtype), np.float32([0.5, 1]), strict=True
        )
    np.testing.assert_array_equal(ps.sum_pool(mask, 2), np.int64([1, 2]), strict=True)
    assert ps.sum_pool(np.uint8([200, 200]), 2, dtype="uint8").tolist() == [255]
    assert ps.sum_pool(np.int64([2**62] * 2 + [2**62, 1]), 2).tolist() == [2**63 - 1, 2**62 + 1]
    assert ps.avg_pool(np.float32([1, 2, 2, 3, 300, 300]), 2, dtype="uint8").tolist() == [2, 2, 255]
    assert ps.sum_pool(torch.ones(4, dtype=torch.int8), 2).dtype == torch.int64


@pytest.mark.parametrize("dtype", ["int16", "int32", "uint32", "int64"])
def test_large_floats_become_integers(dtype):
    x = np.float32([2**22 + 1, -(2**23) - 1, 3e9, 1e30, -np.inf, np.nan])
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    want = [min(max(n, low), high) for n in (2**22 + 1, -(2**23) - 1, 3 * 10**9, high, low, 0)]
    op = ps.parse(f"avg_pool(1, dtype={dtype!r})")
    assert op(x).tolist() == op.reference(x).tolist() == want


def test_ten_axes_at_once():
    x = np.random.default_rng(4).integers(0, 99, (3,) * 10, "uint8")
    cells = sliding_window_view(x, (2,) * 10)
    np.testing.assert_array_equal(ps.sum_pool(x, (2,) * 10, 1), cells.sum(tuple(range(10, 20))))


def test_the_largest_window_of_a_mode():
    x = np.random.default_rng(3).integers(0, 300, (16, 16, 48), "uint16")
    want = scipy.stats.mode(x.reshape(256, 3, 16), (0, 2)).mode
    assert ps.mode_pool(x, (16, 16, 16)).ravel().tolist() == want.tolist()


def test_ways_to_say_the_axes_agree():
    want = X.reshape(2, 2, 6, 1, 2, 4).max((1, 3, 5))
    for got in (
        ps.max_pool(X, (2, 1, 4)),
        ps.max_pool(X, (4, 2), axis=(-1, 0)),
        ps.max_pool(X, (2, 4), layout="YCX"),
        ps.max_pool(X[None, None], (2, 1, 4), layout="TCZYX")[0, 0],
        ps.max_pool(X[None], (2, 1, 4), layout="tzyx")[0],
        ps.adaptive_max_pool(X, (2, None, 2)),
    ):
        np.testing.assert_array_equal(got, want, strict=True)


def test_unpooling_and_gradients_follow_axis():
    values, indices = ps.max_pool(X, (4, 2), axis=(2, 0), return_indices=True)
    kept = ps.max_unpool(values, indices, (8, 4), axis=(2, 0))
    np.testing.assert_array_equal(kept, np.where(values.repeat(2, 0).repeat(4, 2) == X, X, 0))
    grad = ps.parse("max_pool([4, 2], axis=[2, 0])").backward(values, X)
    np.testing.assert_array_equal(grad, kept)


@pytest.mark.parametrize(
    "text",
    [
        "min_pool(2, axis=[0, -1], nodata=0)",
        "sum_pool([2, 2, 2], skipna=True, dtype='int32')",
        "mode_pool(2, layout='ZYX')",
        "global_avg_pool(axis=1, nodata=-1, dtype='float32')",
    ],
)
def test_as_text(text):
    op = ps.parse(text)
    assert ps.parse(str(op)) == op == pickle.loads(pickle.dumps(op))
    np.testing.assert_allclose(op(LABELS), op.reference(LABELS), rtol=1e-6, strict=True)
    assert op.output_shape(LABELS.shape) == op(LABELS).shape


@pytest.mark.parametrize(
    "text", ["max_pool(2, nodata=-1.7976931348623157e308)", "sum_pool(2, skipna=True, dtype='i4')"]
)
def test_a_shape_needs_no_dtype(text):
    assert ps.parse(text).output_shape((6,)) == (3,)


@pytest.mark.parametrize(
    ("text", "said", "unsaid"),
    [
        ("mode_pool(2)", "the smallest wins a tie", "rounding"),
        ("sum_pool(2, dtype='int8')", "ties to even", "missing"),
        ("min_pool(2, nodata=3)", "the minimum; NaN propagates", "takes 1"),
        ("max_pool(2, skipna=True)", "a window with no other gives NaN", "propagates"),
        ("avg_pool(2, nodata=-1)", "-1.0 is left out, and takes 1 from the divisor", "rounding"),
    ],
)
def test_explain_gives_the_rules(text, said, unsaid, capsys):
    with pytest.raises(SystemExit):
        main(["explain", text, "--shape", "4"])
    rules, *_ = capsys.readouterr().out.split("\n\n")
    assert said in rules
    assert unsaid not in rules


def test_jax_bfloat16():
    """In a process of its own, since JAX's threads would outlive the test."""
    script = """
import jax.numpy as jnp, numpy as np, poolsmith as ps
x = jnp.array([[1, 5, 2, 0], [3, 4, 0.5, 8]], jnp.bfloat16)
y = ps.max_pool(x, 2)
assert (type(y), y.dtype, y.tolist()) == (np.ndarray, x.dtype, [[5, 8]])
assert ps.avg_pool(x, 2, dtype=jnp.float32).tolist() == [[3.25, 2.625]]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ps.max_pool(X, 2, axis=3), r"axis=3 is out of range for shape \(4, 6, 8\)"),
        (lambda: ps.max_pool(X, 2, axis=(2, -1)), "twice"),
        (lambda: ps.max_pool(X, 2, axis=()), "must name an axis"),
        (lambda: ps.max_pool(X, 2, axis=1.0), "axis=1.0: must be an integer"),
        (lambda: ps.max_pool(X, 2, axis=0, layout="DHW"), "give one"),
        (lambda: ps.max_pool(X, (2, 2, 2), axis=(0, 1)), "has 3 entries"),
        (lambda: ps.max_pool(X[None, None, None], 2), "say which to pool with axis"),
        (lambda: ps.max_pool(X, 2, layout="TCN"), "there must be one"),
        (lambda: ps.mode_pool(X[0], 2), "integer dtype, not float32"),
        (lambda: ps.mode_pool(np.zeros(5000, int), 4097), "at most 4096"),
        (lambda: ps.parse("mode_pool(2, dilation=2)"), "mode_pool takes no dilated windows"),
        (lambda: ps.avg_pool(np.uint8([1, 2]), 2, nodata=-9999), "nodata=-9999 .* uint8"),
        (lambda: ps.avg_pool(LABELS[0], 2, nodata=0.5), "nodata=0.5 .* int16"),
        (lambda: ps.avg_pool(X[0], 2, nodata=-1e300), "nodata=-1e.300 .* float32"),
        (lambda: ps.avg_pool(X[0], 2, nodata=-9999, dtype="uint8"), "nodata=-9999.* uint8"),
        (lambda: ps.avg_pool(X[0], 2, nodata="none"), "nodata='none': must be a number"),
        (lambda: ps.avg_pool(X[0], 2, skipna=True, dtype="int8"), "int8 has no NaN"),
        (lambda: ps.avg_pool(X[0], 2, skipna="yes"), "must be True or False"),
        (lambda: ps.avg_pool(X[0], 2, skipna="no", nodata=np.nan), "must be True or False"),
        (lambda: ps.parse("lp_pool(nan, 2)"), "p=nan: must not be NaN"),
        (lambda: ps.avg_pool(X[0], 2, dtype=bool), "'bool' cannot hold"),
        (lambda: ps.sum_pool(X[0], 2, dtype=complex), "not supported"),
        (lambda: ps.sum_pool(LABELS[0], 2, out=LABELS[0, :3, :4].copy()), "must have dtype int64"),
        (lambda: ps.parse("sum_pool(2)")(LABELS[0], input_quant=ps.Quant(1)), "sum .*input_quant"),
        (lambda: ps.parse("min_pool(1)").backward(X[0], X[0]), "min reduction .* gradients"),
        (lambda: ps.parse("avg_pool(2, skipna=True)").lower("portable", (1, 1, 4, 4)), "skipna"),
        (lambda: ps.parse("avg_pool(2, nodata=0)").translate("onnx", (1, 1, 4, 4)), "nodata"),
        (lambda: ps.parse("avg_pool(2, dtype='f8')").translate("torch", (1, 1, 4, 4)), "dtype"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ps.PoolingError, match=message):
        call()
