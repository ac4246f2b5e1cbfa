"""Shapes, strides and views that change how a row is read, between forbidden pages."""

from dataclasses import replace

import numpy as np
import pytest

import poolsmith as ps
from poolsmith import reference
from poolsmith.api.operator import describe
from poolsmith.core.dtypes import is_float
from poolsmith.core.operations import Gradient
from poolsmith.core.pool import Numbering
from poolsmith.kernels.cpu.runtime import launch
from tests.kernels.cases import (
    assert_matches_reference,
    assert_same,
    pick,
    random_values,
)
from tests.kernels.cpu.test_direct import NUMBERS, check
from tests.kernels.cpu.test_guard_pages import fenced
from tests.kernels.windows import PAD_MODES, geometry


@pytest.fixture(autouse=True)
def fenced_scratch(monkeypatch):
    monkeypatch.setattr(launch, "KEPT_SCRATCH", -1)
    monkeypatch.setattr(launch, "new_scratch", lambda n: fenced(np.full(n + 64, 127, "u1"), True))


@pytest.mark.parametrize("seed", range(9))
def test_blocks_are_read_in_place(seed, vary, combiners):
    vary(seed)
    rng, kernel = np.random.default_rng(seed), ((2, 2), (4, 4), (3, 2))[seed // 3]
    dtype, name = (("float32", "median"), ("float32", "std"), ("uint16", "mode"))[
        (seed + seed // 3) % 3
    ]
    x = fenced(random_values(rng, (12, 300 + seed, 1 + seed % 2), np.dtype(dtype)), True)
    op = ps.operator("array", f"{name}_pool", kernel, axis=(0, 1))
    for cells in (np.nan_to_num(x, posinf=1, neginf=1), x):
        assert_same(op(cells), op.reference(cells), name == "mode", op)
    assert "in place" in combiners


def lone_windows(seed):
    """Some axes hold just one window, or a few."""
    rng = np.random.default_rng(seed)
    name, large = pick(rng, "median", "median", "mode", "var", "avg"), seed % 4 == 3
    kernel = rng.integers(26, 30, 2) if large else rng.integers(1, 5, pick(rng, 2, 2, 3))
    stride = np.ones_like(kernel) if large or rng.random() < 0.2 else kernel
    counts = [pick(rng, 1, 1, 2, 3) for _ in kernel]
    if not large:
        counts[pick(rng, -1, -1, -1, -2)] = rng.integers(100, 1200)
    shape = (*(np.array(counts) - 1) * stride + kernel, pick(rng, 1, 1, 3, 40))
    name, dtype = ("median", "u1") if large else (name, pick(rng, "u1", "u2", "i4"))
    op = ps.operator(
        "array", f"{name}_pool", kernel.tolist(), stride.tolist(), axis=list(range(len(kernel)))
    )
    return op, random_values(rng, shape, np.dtype(dtype))


@pytest.mark.parametrize("seed", range(24))
def test_outputs_smaller_than_a_block(seed, vary):
    vary(seed)
    op, x = lone_windows(seed)
    wanted = op.reference(x)
    found = op(fenced(x, True), out=fenced(np.zeros_like(wanted, order="C"), True))
    assert_same(found, wanted, not is_float(wanted.dtype), (op, x.shape, x.dtype))


@pytest.mark.parametrize("seed", range(3))
def test_one_row_of_blocks(seed, vary):
    vary(seed)
    x, room = np.tile(np.uint8([[1, 9], [3, 5]]), 1024), np.zeros((9, 1024), "u1")
    ps.median_pool(x, 2, out=room[:1])
    assert room.tolist() == [[4] * 1024] + [[0] * 1024] * 8


def long_rows(seed):
    """Sliding windows on rows that are long enough to be read in place."""
    rng, channels = np.random.default_rng(seed), (1, 3, 1, 2, 4)[seed % 5]
    kernel, stride = rng.integers(2, 12, 2), rng.integers(1, 3, 2).tolist()
    if seed % 2:
        dtype, name, stride = pick(rng, "u1", "u1", "i2", "u2"), pick(rng, "avg", "sum"), 1
        arguments = {"kernel": (kernel + 5).tolist()}
    else:
        dtype, name = pick(rng, "u1", "u2", "f2", "f4", "f8"), "weighted"
        arguments = {"weights": [rng.integers(1, 4, n) / pick(rng, 32, 33) for n in kernel]}
    x = random_values(rng, (20, rng.integers(2100, 9000) // channels, channels), np.dtype(dtype))
    padding = pick(rng, "same", "causal", 0, 1)
    where = {"stride": stride, "padding": padding, "pad_mode": pick(rng, None, *PAD_MODES)}
    return ps.operator("array", f"{name}_pool", **arguments, **where, axis=(0, 1)), x


@pytest.mark.parametrize("seed", range(24))
def test_long_rows_are_read_in_place(seed, vary, combiners):
    vary(seed)
    op, x = long_rows(seed)
    wanted = op.reference(x)
    for at_end in (False, True):
        assert_same(op(fenced(x, at_end)), wanted, "weighted" not in str(op), op)
    assert "in place" in combiners


def wide_strides(seed):
    rng = np.random.default_rng(seed)
    name = pick(rng, "max", "max", "avg", "avg", "sum", "min", "median", "var")
    rank, stride = (
        pick(rng, 1, 1, 2),
        int(rng.integers(5, pick(rng, 9, 9, 18, 50 - 32 * (seed % 2)))),
    )
    kernel = pick(rng, stride, stride, stride, int(rng.integers(1, 2 * stride)))
    length = stride * int(rng.integers(2, pick(rng, 12, 150))) + pick(rng, 0, rng.integers(stride))
    shape = pick(rng, 1, 2, 9), *[2 * stride + 1] * (rank - 1), length, pick(rng, 1, 1, 1, 2, 3, 4)
    x, arguments = random_values(rng, shape, pick(rng, *NUMBERS)), {}
    if rng.random() < 0.4:
        arguments = {"padding": "same", "pad_mode": pick(rng, None, *PAD_MODES)}
    arguments |= pick(rng, {}, {}, {}, {"nodata": 1}, {"ceil_mode": kernel >= stride})
    if arguments.get("padding"):
        arguments.pop("ceil_mode", None)
    where = {"kernel": kernel, "stride": stride, "axis": list(range(1, rank + 1))}
    check(rng, f"{name}_pool", x, where | arguments, name in ("max", "min"))


@pytest.mark.parametrize("seed", range(30))
def test_wide_strides(seed, vary):
    vary(seed)
    wide_strides(seed)


def mirrors(seed):
    rng = np.random.default_rng(seed)
    shape, where = geometry(rng, dilations=(1,), far=False)
    x, name = (
        random_values(rng, shape, pick(rng, *NUMBERS)),
        pick(rng, "max", "avg", "avg", "median"),
    )
    op = ps.operator("array", f"{name}_pool", **where, pad_mode=pick(rng, None, *PAD_MODES))
    op = pick(rng, op, op, op, ps.operator("array", "global_avg_pool", axis=where["axis"]))
    view = np.flip(fenced(x, seed % 2), pick(rng, -1, -2, (-2, -1), None))
    assert_same(op(view), op.reference(view), not is_float(x.dtype), (op, view.shape, view.strides))


@pytest.mark.parametrize("seed", range(18))
def test_reversed_views(seed, vary):
    vary(seed)
    mirrors(seed)


@pytest.mark.parametrize("seed", range(21))
def test_mirrored_pixels(seed, vary):
    vary(seed)
    rng = np.random.default_rng(seed)
    shape = rng.integers(9, 40), rng.integers(9, 400), pick(rng, 2, 3, 3, 4, 5, 16)
    mode = pick(rng, None, *PAD_MODES)
    where = {"stride": pick(rng, 1, 1, 2, 5), "padding": "same", "pad_mode": mode}
    name, first, rest = [
        ("area_pool", rng.integers(1, 50, 2).tolist(), {}),
        ("avg_pool", 9, where | {"stride": 1}),
        ("median_pool", 3, where),
        ("median_pool", [1, 21], where),
        ("var_pool", 4, where),
        ("max_pool", np.eye(3, dtype=bool) | np.eye(3, dtype=bool)[1], where),
        ("weighted_pool", [0.25, 0.5, 0.125], where),
    ][seed % 7]
    op = ps.operator("array", name, first, **rest, axis=(0, 1))
    x = random_values(rng, shape, np.dtype(pick(rng, "u1", "i2", "f4")))
    for at_end in (False, True):
        view = np.flip(fenced(x, at_end), pick(rng, 1, 2, (1, 2), None))
        assert_same(op(view), op.reference(view), False, (op, view.shape, view.strides))


@pytest.mark.parametrize("seed", range(30))
def test_every_stage_reads_mirrored_pixels(seed, vary):
    vary(seed)
    rng = np.random.default_rng(seed)
    channels = pick(rng, (), (2,), (3,), (3,), (4,), (7,))
    shape = rng.integers(1, 40), rng.integers(2, pick(rng, 20, 300)), *channels
    kernel = [pick(rng, 1, 2, 3, 3, 5, 8, 13), pick(rng, 1, 2, 3, 3, 5, 9, 40)]
    where = {"stride": pick(rng, 1, 1, 2, 3, kernel), "padding": "same", "axis": (0, 1)}
    where |= {"dilation": pick(rng, 1, 1, 1, 2), "pad_mode": pick(rng, "edge", *PAD_MODES)}
    if where["dilation"] == 1 and rng.random() < 0.5:
        del where["pad_mode"]
    name = pick(rng, "max", "max", "avg", "avg", "adaptive_max", "global_max")
    if "_" in name:
        op = ps.operator("array", f"{name}_pool", *[kernel] * (name[0] == "a"), axis=(0, 1))
    else:
        op = ps.operator("array", f"{name}_pool", kernel, **where)
    x = random_values(rng, shape, np.dtype(pick(rng, "u1", "i2", "f2", "f4", "f8")))
    x = x.astype(x.dtype.newbyteorder(pick(rng, "=", "=", "=", "S")))
    options = {"return_indices": name == "max" and rng.random() < 0.3}
    for at_end in (False, True):
        view = np.flip(fenced(x, at_end), pick(rng, 1, -1, (0, 1), None))
        results = [run(view, **options) for run in (op, op.reference)]
        for pair in zip(*results, strict=True) if options["return_indices"] else [results]:
            assert_same(*pair, not is_float(pair[0].dtype), (op, view.shape, view.strides))


@pytest.mark.parametrize("seed", range(30))
def test_gradients_with_channels_last(seed, vary):
    """Few channels share a vector with other pixels, and a scatter clears as it goes."""
    vary(seed)
    rng = np.random.default_rng(seed)
    rank, name = pick(rng, 1, 2, 2, 3), pick(rng, "max", "avg")
    kernel = rng.integers(1, pick(rng, 4, 4, 6, 10) if rank < 3 else 4, rank)
    shape = pick(rng, 1, 2), *rng.integers(kernel, 60 // rank), pick(rng, 1, 2, 3, 3, 4, 5, 8, 19)
    window = kernel.tolist(), pick(rng, 1, 2, 3, kernel.tolist()), pick(rng, 0, "same")
    rest = {"count_include_pad": rng.random() < 0.5} if name == "avg" else {}
    op = ps.operator("array", f"{name}_pool", *window, layout=f"N{'DHW'[-rank:]}C", **rest)
    pool = describe(op, shape, pick(rng, "float32", "float32", "float64", "float16"))
    if name == "max":
        scope, dtype = pick(rng, ("window", "uint8"), ("window", "int64"), ("plane", "int32"))
        pool = replace(pool, numbering=Numbering(scope, np.dtype(dtype)))
    x = random_values(rng, *pool.inputs[0], special=False)
    inputs = [x, *reference.run(pool, x)]
    for at_end in (False, True):
        arrays = [fenced(np.ascontiguousarray(array), at_end) for array in inputs]
        out = [fenced(np.full_like(x, np.nan), at_end)]
        assert_matches_reference(Gradient(pool), arrays, False, out)


@pytest.mark.parametrize("seed", range(12))
def test_gradients_of_a_signal_with_a_wide_stride(seed, vary):
    vary(seed)
    rng = np.random.default_rng(seed)
    stride = int(rng.integers(5, 9))
    kernel = pick(rng, stride, stride, int(rng.integers(2, 37)))
    shape = pick(rng, 1, 5), int(rng.integers(kernel, 900)), pick(rng, 1, 1, 3, 20)
    name, padding = pick(rng, "max_pool", "avg_pool"), pick(rng, 0, kernel // 2)
    op = ps.operator("array", name, kernel, stride, padding, axis=1)
    x = rng.standard_normal(shape).astype(pick(rng, "f4", "f8"))
    grad = rng.standard_normal(op.output_shape(shape)).astype(x.dtype)
    (wanted,) = reference.run(Gradient(describe(op, shape, x.dtype)), x, grad)
    found = op.backward(fenced(grad, True), x, out=fenced(np.zeros_like(x), True))
    np.testing.assert_allclose(found, wanted, 1e-5, 1e-6)


@pytest.mark.parametrize("seed", range(12))
def test_long_windows_over_a_few_vectors_of_channels(seed, vary, monkeypatch):
    """Once its size is known, a pixel's channels are merged in one pass, to the same bits."""
    vary(seed)
    rng, name = np.random.default_rng(seed), ("avg", "max", "avg")[seed % 3]
    dtype = np.dtype(("float32", "uint8", "float32", "float64")[seed % 4])
    shape = (1, *pick(rng, (9, 290), (140, 11), (30, 30)), pick(rng, 17, 24, 33, 40))
    x = random_values(rng, shape, dtype)
    skips = is_float(dtype) and seed % 3 == 2
    x = fenced(x if skips else np.nan_to_num(x, posinf=1, neginf=1), True)
    count, found = pick(rng, (1, 1), (2, 2)), []
    op = ps.operator("array", f"adaptive_{name}_pool", count, layout="NHWC", skipna=skips)
    for when in ("never", "always"):
        monkeypatch.setattr(launch, "SPECIALISE", when)
        found += assert_matches_reference(describe(op, shape, dtype), [x], name == "max")
    np.testing.assert_array_equal(*found)
