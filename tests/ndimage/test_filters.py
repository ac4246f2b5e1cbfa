"""Seeded calls of `poolsmith.ndimage`, against SciPy's."""

import inspect

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage

import poolsmith as ps
from poolsmith import ndimage
from poolsmith.dialects.frameworks.ndimage import MODES
from tests.kernels.cases import pick

DTYPES = ("uint8", "uint8", "int16", "uint16", "int32", "int64", "float32", "float64")


def seeded_call(rng, name):
    rank = pick(rng, 1, 2, 2, 3)
    x = rng.uniform(-100, 150, rng.integers(6, 400 // rank**3 + 7, rank))
    x[(slice(5),) * rank] = 127  # where truncation falls on a knife's edge
    x, takes = (
        x.astype(int).astype(pick(rng, *DTYPES)),
        inspect.signature(getattr(ndimage, name)).parameters,
    )
    axes = rng.permutation(rank)[: 1 if "axis" in takes else rng.integers(1, rank + 1)].tolist()
    sizes, modes = rng.integers(1, 6, len(axes)), [pick(rng, *MODES) for _ in axes]
    footprint = rng.random(sizes) < 0.7
    footprint.flat[0] = True
    each = (lambda values: values[0]) if "axis" in takes else list
    offered = {
        "size": each(sizes.tolist()),
        "origin": pick(rng, 0, 0, -1) * (int(sizes.min()) > 1),
        "mode": each(modes) if "footprint" not in takes and rng.random() < 0.3 else modes[0],
        "cval": pick(rng, 0, 7, 7, 2.5),
        "output": pick(rng, None, None, None, np.float32, np.int32),
        "axes": axes,
        "axis": axes[0],
        "rank": int(rng.integers(-footprint.sum(), footprint.sum())),
        "percentile": pick(rng, 0, 100, 30, -20, 99.9),
        "sigma": each((sizes / 2).tolist()),
        "order": pick(rng, 0, 0, 0, 1),
        "weights": pick(
            rng, rng.random(sizes[0]), np.hanning(sizes[0] + 2)[1:-1] / 3, np.arange(sizes[0]) - 1.0
        ),
    }
    if "footprint" in takes and rng.random() < 0.5:
        offered |= {"size": None, "footprint": footprint}
    if (
        "footprint" in takes and rank == 1
    ):  # where SciPy's ranks have accidents, one of which crashes
        offered["footprint"] = np.ones_like(footprint)
        offered |= {"size": None, "cval": 7, "output": None}
    return x, {key: value for key, value in offered.items() if key in takes}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", ndimage.__all__)
def test_seeded_calls(name, seed):
    x, arguments = seeded_call(np.random.default_rng([seed, ndimage.__all__.index(name)]), name)
    found, wanted = (getattr(module, name)(x, **arguments) for module in (ndimage, scipy.ndimage))
    assert found.dtype == wanted.dtype
    tolerance = {"float32": 1e-6, "float64": 1e-13}.get(wanted.dtype.name, 0) * abs(x).max()
    np.testing.assert_allclose(found, wanted, 0, tolerance, err_msg=str((x.dtype, arguments)))


@pytest.mark.parametrize("name", ndimage.__all__)
def test_the_signatures_are_scipys(name):
    ours, theirs = (
        inspect.signature(getattr(m, name)).parameters for m in (ndimage, scipy.ndimage)
    )
    assert [(n, p.kind, p.default) for n, p in ours.items()] == [
        (n, p.kind, p.default) for n, p in theirs.items()
    ]


def test_flat_bytes_are_truncated_as_scipy_does():
    x, fell = np.arange(256, dtype=np.uint8).repeat(40 * 3).reshape(-1, 3), False
    for sigma in (0.8, 1, 1.5, 3):
        wanted = scipy.ndimage.gaussian_filter(x, sigma)
        np.testing.assert_array_equal(ndimage.gaussian_filter(x, sigma), wanted)
        fell |= (wanted[20::40, 1] < np.arange(256)).any()
    assert fell


def test_a_nan_reaches_only_its_own_windows():
    x = np.arange(9.0)
    x[2] = np.nan
    for name in ("uniform_filter", "maximum_filter", "median_filter"):
        assert np.flatnonzero(np.isnan(getattr(ndimage, name)(x, 3))).tolist() == [1, 2, 3]
    edges = ndimage.minimum_filter(np.ones(4), 3, mode="constant", cval=np.nan)
    np.testing.assert_array_equal(edges, [np.nan, 1, 1, np.nan])


def test_a_filter_is_an_operator_too():
    x = np.random.default_rng(0).integers(0, 256, (30, 40), np.uint8)
    for text in (
        "median_filter(4, origin=-1)",
        "uniform_filter([1, 5])",
        "correlate1d([1, 0, -1], 0)",
    ):
        op = ps.parse(f"ndimage.{text}")
        np.testing.assert_array_equal(op(x), op.reference(x))
        np.testing.assert_array_equal(op(x), op(da.from_array(x, 16)).compute())
    with pytest.raises(ps.PoolingError, match=r"2 operators.*poolsmith.ndimage.uniform_filter"):
        ps.parse("ndimage.uniform_filter(3)")(x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ndimage.median_filter(np.ma.masked_equal(x, 1), 3), "masked cells"),
        (lambda x: ndimage.median_filter(x, 1000), "at most 131072"),
        (lambda x: ndimage.uniform_filter(x, np.inf), "too large"),
        (lambda x: ndimage.gaussian_filter(x, 1e12), "radius must be under"),
        (lambda x: ndimage.maximum_filter(x, 3, mode="edge"), "unknown mode 'edge'"),
        (lambda x: ndimage.maximum_filter(x, 3, origin=2), "from -1 to 1"),
    ],
)
def test_refusals_suit_either_handler(call, message):
    with pytest.raises(RuntimeError, match=message) as caught:
        call(np.ones((4, 4)))
    assert isinstance(caught.value, ps.PoolingError)


@pytest.mark.parametrize("kind", [list, np.array])
def test_weights_may_be_booleans(kind):
    x, weights = np.arange(9.0), kind([True, False, True])
    assert np.array_equal(ndimage.correlate1d(x, weights), scipy.ndimage.correlate1d(x, weights))


@pytest.mark.parametrize("axes", [(2, 0, 1), (2, 0)])
@pytest.mark.parametrize("name", ["median_filter", "maximum_filter"])
def test_origins_along_axes_out_of_order(name, axes):
    x, sizes = np.random.default_rng(0).random((5, 6, 7)), (3, 4, 3)[: len(axes)]
    holed = np.arange(np.prod(sizes)).reshape(sizes) > 0
    for window in ({"size": sizes}, {"footprint": holed}):
        given = {"origin": (1, 0, -1)[: len(axes)], "axes": axes, **window}
        found, wanted = (getattr(module, name)(x, **given) for module in (ndimage, scipy.ndimage))
        np.testing.assert_array_equal(found, wanted)
