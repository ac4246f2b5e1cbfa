"""A `pad_mode` gives the pool of `numpy.pad`'s array; `min_count` and causal padding."""

import dask.array as da
import numpy as np
import pytest

import poolsmith as ps
from poolsmith.core.dtypes import element_type, is_float
from tests.kernels.cases import SUPPORTED, assert_same, pick, random_values, rearranged
from tests.kernels.windows import PAD_MODES, by_numpy, geometry, padded


def seeded_call(rng):
    shape, where = geometry(rng, kernels=(1, 2, 3, 3, 4, 5, 7, 12, 40))
    x = random_values(rng, shape, pick(rng, *SUPPORTED[:-1], *SUPPORTED[:1] * 5))
    name, options = pick(
        rng,
        ("max_pool", {}),
        ("min_pool", {"nodata": 1}),
        ("avg_pool", {}),
        ("avg_pool", {"nodata": 1, "min_count": min(2, int(np.prod(where["kernel"])))}),
        ("sum_pool", {}),
        ("lp_pool", {"p": 2}),
    )
    return x, name, where, options | {"ceil_mode": False}


@pytest.mark.parametrize("seed", range(60))
def test_a_mode_is_the_pool_of_the_padded_array(seed, vary):
    vary(seed)
    rng, mode = np.random.default_rng(seed), PAD_MODES[seed // 6 % 4]
    x, name, where, options = seeded_call(rng)
    plain = ps.operator("array", name, **where | options | {"padding": 0})
    wanted = plain.reference(padded(x, where["padding"], where["axis"], mode))
    op = ps.operator("array", name, **where | options, pad_mode=mode)
    exact = name in ("max_pool", "min_pool") or (name != "lp_pool" and not is_float(x.dtype))
    assert_same(op.reference(x), wanted, exact, op)
    assert_same(op(rearranged(rng, x)), wanted, exact, op)


@pytest.mark.parametrize("seed", range(24))
def test_an_index_names_its_source_in_any_chunking(seed, vary):
    vary(seed)
    rng, mode = np.random.default_rng(100 + seed), PAD_MODES[seed // 6]
    shape, where = geometry(rng)
    x, axis = rng.integers(0, 9, shape).astype("float32"), where["axis"]
    wide = padded(x, where["padding"], axis, mode)
    values, places = ps.operator("array", "max_pool", **where | {"padding": 0}).reference(
        wide, return_indices=True
    )
    plane = [n if a in axis else 1 for a, n in enumerate(shape)]
    numbers = padded(np.arange(np.prod(plane)).reshape(plane), where["padding"], axis, mode)
    chunks = [int(rng.integers(max(n // 4, 1), n + 1)) for n in shape]
    for source in (x, da.from_array(x, chunks))[: 1 + (seed % 3 == 0)]:
        got = ps.max_pool(source, **where, pad_mode=mode, return_indices=True)
        np.testing.assert_array_equal(got[0], values)
        np.testing.assert_array_equal(got[1], numbers.ravel()[places])


@pytest.mark.parametrize("seed", range(200))
def test_any_chunking_gives_the_same(seed, monkeypatch):
    """The tiles run through the reference, since each would cost a compile."""
    monkeypatch.setattr(ps.kernels, "run", ps.reference.run)
    rng = np.random.default_rng(200 + seed)
    shape, where = geometry(rng)
    x, chunks = rng.integers(0, 99, shape), [int(rng.integers(n // 4 + 1, n + 2)) for n in shape]
    options = {"pad_mode": pick(rng, *PAD_MODES), "ceil_mode": seed % 3 == 0}
    op = ps.operator("array", "sum_pool", **where, **options)
    lazy = op(da.from_array(x, chunks)).compute(scheduler="sync")
    np.testing.assert_array_equal(lazy, op.reference(x))


def test_a_wrap_reads_only_the_chunks_at_both_ends():
    read = []
    x = da.arange(100, chunks=10).map_blocks(lambda b: read.append(b[0]) or b, meta=np.array(0))
    first = ps.sum_pool(x, 3, 1, 1, pad_mode="wrap").blocks[0].compute(scheduler="sync")
    assert first[:2].tolist() == [100, 3] and sorted(read) == [0, 10, 90]


@pytest.mark.parametrize("mode", PAD_MODES)
def test_the_overhang_of_ceil_mode_stays_absent(mode):
    x = np.array([1.0, 2, 4, 8, 16, 32])
    wide = np.pad(x, 1, mode)
    wanted = [wide[start : start + 3].mean() for start in range(0, 7, 2)]
    np.testing.assert_allclose(ps.avg_pool(x, 3, 2, 1, ceil_mode=True, pad_mode=mode), wanted)


@pytest.mark.parametrize("seed", range(12))
def test_gradients_are_pytorchs_of_the_padded_array(seed, vary):
    torch = pytest.importorskip("torch")
    vary(seed)
    rng, mode = np.random.default_rng(seed), PAD_MODES[seed % 4]
    name, x = ("max", "avg", "lp")[seed // 4], rng.random((2, 5, 9)) + 0.1
    leaf = torch.tensor(x, requires_grad=True)
    wide = leaf.ravel()[padded(np.arange(x.size).reshape(x.shape), [(2, 6), (1, 2)], [1, 2], mode)]
    p = [2] * (name == "lp")
    y = getattr(torch.nn.functional, f"{name}_pool2d")(wide, *p, 3, 2)
    y.backward(grad := torch.rand_like(y))
    op = ps.operator(
        "array", f"{name}_pool", *p, 3, 2, [(2, 6), (1, 2)], pad_mode=mode, axis=(1, 2)
    )
    np.testing.assert_allclose(op.backward(grad.numpy(), x), leaf.grad, atol=1e-12)
    if name == "max":
        indices = op(x, return_indices=True)[1]
        np.testing.assert_allclose(op.backward(grad.numpy(), x, indices=indices), leaf.grad)


@pytest.mark.parametrize("seed", range(30))
def test_min_count(seed, vary):
    vary(seed)
    rng = np.random.default_rng(300 + seed)
    shape, where = geometry(rng, kernels=(2, 3, 3, 4, 5, 7, 12, 40), dilations=(1,), far=False)
    name, reduce = pick(rng, ("max", np.max), ("min", np.min), ("sum", np.sum), ("avg", np.mean))
    x = rng.integers(1, 9, shape).astype(pick(rng, "float32", "float64", "int16"))
    options = {"nodata": -5} if x.dtype.kind == "i" else pick(rng, {"skipna": True}, {})
    x[rng.random(shape) < (0.3 if options else 0.01)] = options.get("nodata", np.nan)
    options |= {"min_count": int(rng.integers(2, np.prod(where["kernel"]) + 1))}
    options |= {"pad_mode": pick(rng, None, None, "reflect")}
    extra = {"avg": {"count_include_pad": False}, "max": {"return_indices": seed % 2 == 0}}
    op = ps.operator("array", f"{name}_pool", **where, **options, **extra.get(name, {}))
    for got in (op(x), op.reference(x), op(da.from_array(x, [-(-n // 2) for n in shape]))):
        got = np.asarray(got[0] if isinstance(got, tuple) else got)
        np.testing.assert_allclose(got, by_numpy(reduce, x, **where, **options), rtol=1e-6)


def test_causal_padding_is_all_before_and_never_counts():
    x = np.arange(1.0, 8)
    assert ps.avg_pool(x, 3, 1, "causal").tolist() == [1, 1.5, 2, 3, 4, 5, 6]
    assert ps.max_pool(x, 2, 3, "causal", dilation=2).tolist() == [1, 4, 7]
    assert ps.avg_pool(x, 2, 1, "causal", count_include_pad=True)[0] == 0.5
    assert np.isnan(ps.lp_pool(x, 2, 3, 1, "causal", min_count=3)).tolist() == [1, 1] + [0] * 5


@pytest.mark.parametrize(
    ("dtype", "pair", "nodata", "wanted"),
    [
        ("int16", (-1, 1), 0, 1),
        ("uint8", (3, 6), 4, 5),
        ("float32", (1, 3), 2, 2 + 2**-22),
        ("float16", (1.999, 2.002), 2, 2 + 2**-9),
    ],
)
def test_an_average_of_present_cells_steps_off_nodata(dtype, pair, nodata, wanted):
    op = ps.operator("array", "avg_pool", 2, nodata=nodata)
    x = np.array([*pair, nodata, nodata], dtype)
    assert op(x).tolist() == op.reference(x).tolist() == [wanted, nodata]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad_mode": "mirror"}, "unknown pad_mode 'mirror'.*edge, reflect, symmetric, wrap"),
        ({"min_count": 10}, "min_count=10: no window can reach it, since each has 9 cells"),
        ({"min_count": 0}, "min_count=0: must be at least 1"),
        ({"min_count": 2}, "min_count=2: dtype int64 has no NaN.*give nodata, or a float dtype"),
    ],
)
def test_refusals_name_the_rule(options, message):
    with pytest.raises(ps.PoolingError, match=message):
        ps.max_pool(np.zeros((5, 5), "int64"), 3, 1, 1, **options)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_half_types_gradient_adds_its_border_in_float32(dtype):
    op = ps.parse("avg_pool(8192, 1, 'causal', pad_mode='edge')")
    x = np.ones(8192, element_type(dtype))
    np.testing.assert_allclose(float(op.backward(x, x)[0]), 8193 / 2, 0.01)
