"""The array functions: PyTorch's meaning, on every kind of array."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional

import poolsmith as ps
from tests.kernels.cases import pick, random_values

X = np.random.default_rng(0).standard_normal((2, 3, 9, 20)).astype("float32")


def random_call(rng):
    """The same pool as (our name, our attributes, PyTorch's function of a tensor), and a shape."""
    rank = pick(rng, 1, 2, 2, 3)
    kernel, stride = (rng.integers(1, 5, rank).tolist() for _ in range(2))
    padding = [int(rng.integers(0, k // 2 + 1)) for k in kernel]
    shape = (2, pick(rng, 1, 3), *rng.integers(8, {1: 99, 2: 30, 3: 12}[rank], rank).tolist())
    window = {"kernel": kernel, "stride": stride, "ceil_mode": pick(rng, False, True)}
    size = {"size": rng.integers(1, 14, rank).tolist()}
    name, attributes = pick(
        rng,
        ("max_pool", window | {"padding": padding, "dilation": pick(rng, 1, 2)}),
        ("avg_pool", window | {"padding": padding, "count_include_pad": pick(rng, False, True)}),
        ("avg_pool", window | ({"divisor": 5} if rank > 1 else {})),
        ("lp_pool", window | {"p": pick(rng, 1, 2, 2.5), "ceil_mode": False}),
        ("adaptive_max_pool", size),
        ("adaptive_avg_pool", size),
    )
    if "max" in name:
        attributes |= {"return_indices": True}
    if name == "lp_pool" and rank == 1:
        attributes |= {"kernel": kernel[0]}
    renamed = {"kernel": "kernel_size", "size": "output_size", "p": "norm_type"}
    renamed["divisor"] = "divisor_override"
    theirs = {renamed.get(key, key): value for key, value in attributes.items()}
    function = getattr(functional, f"{name}{rank}d")
    return (
        name,
        attributes | {"layout": "NC" + "DHW"[-rank:]},
        lambda x: function(x.abs() if name == "lp_pool" else x, **theirs),
        shape,
    )


@pytest.mark.parametrize("seed", range(300))
def test_the_reference_means_what_pytorch_does(seed):
    rng = np.random.default_rng(seed)
    name, attributes, theirs, shape = random_call(rng)
    op = ps.operator("array", name, **attributes)
    x = random_values(rng, shape, np.dtype("float64"))
    results = [op.reference(x)] + ([getattr(ps, name)(x, **attributes)] if seed < 40 else [])
    want = theirs(torch.from_numpy(x))
    for got in results:
        if isinstance(got, tuple):
            np.testing.assert_array_equal(got[0], want[0])
            np.testing.assert_array_equal(got[1], want[1])
        else:
            np.testing.assert_allclose(got, want, rtol=1e-10, atol=1e-12)

    tensor = torch.tensor(rng.standard_normal(shape), requires_grad=True)
    y = theirs(tensor)[0] if "max" in name else theirs(tensor)
    grad = rng.standard_normal(tuple(y.shape))
    y.backward(torch.from_numpy(grad))
    if seed < 40:
        got = op.backward(grad, tensor.detach().numpy())
        np.testing.assert_allclose(got, tensor.grad, rtol=1e-9, atol=1e-12)


def test_padding_forms():
    x = np.array([1.0, 5, 2, 4, 3])
    assert ps.max_pool(x, 2, 2, "same").tolist() == [5, 4, 3]
    assert ps.max_pool(x, 2, 2, "valid").tolist() == [5, 4]
    assert ps.max_pool(x, 2, 2, [(1, 0)]).tolist() == [1, 5, 4]
    assert ps.avg_pool(x, [3], 3, 2, count_include_pad=False).tolist() == [1, 11 / 3, 3]


def test_a_giant_window_over_a_small_array():
    assert ps.max_pool(np.arange(5), 10**9, 1, 5 * 10**8).tolist() == [4] * 6


def test_unpooling_lets_the_last_index_win():
    assert ps.max_unpool([1, 2, 3], [2, 0, 2], 4).tolist() == [2, 0, 3, 0]


@pytest.mark.parametrize(
    "variant",
    [
        lambda x: x.astype(">f4"),
        lambda x: np.frombuffer(b"\0" + x.tobytes(), "float32", offset=1).reshape(x.shape),
        lambda x: x[..., ::-1].copy()[..., ::-1],
        lambda x: np.asfortranarray(x),
        lambda x: x.tolist(),
    ],
    ids=["big-endian", "unaligned and read-only", "reversed", "column-major", "list"],
)
def test_awkward_arrays(variant):
    result = ps.max_pool(variant(X), 3, 2, 1)
    assert result.dtype == np.asarray(variant(X)).dtype
    np.testing.assert_array_equal(result, functional.max_pool2d(torch.from_numpy(X), 3, 2, 1))


def test_memory_maps_in_and_out(tmp_path):
    np.save(tmp_path / "x.npy", X)
    out = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", "float32", (2, 3, 4, 10))
    assert ps.max_pool(np.load(tmp_path / "x.npy", mmap_mode="r"), 2, out=out) is out
    np.testing.assert_array_equal(out, ps.max_pool(X, 2))


def test_dlpack():
    class Foreign:
        __dlpack__, __dlpack_device__ = X.__dlpack__, X.__dlpack_device__

    np.testing.assert_array_equal(ps.max_pool(Foreign(), 2), ps.max_pool(X, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_tensors_keep_their_type_and_memory_format(dtype):
    x = torch.from_numpy(X).to(dtype).contiguous(memory_format=torch.channels_last)
    y = ps.max_pool(x, 2)
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert y.dtype == dtype
    assert torch.equal(y, functional.max_pool2d(x, 2))


@pytest.mark.parametrize("shape", [(0, 3, 8, 8), (2, 0, 8, 8)])
def test_empty_batches(shape):
    values, indices = ps.max_pool(np.zeros(shape), 2, return_indices=True)
    assert values.shape == indices.shape == (*shape[:2], 4, 4)
    assert ps.max_unpool(values, indices, 8).shape == shape


def test_operators_print_parse_and_pickle():
    op = ps.operator("array", "max_pool", kernel=3, stride=2)
    assert str(op) == "max_pool(3, stride=2)"
    assert ps.parse(str(op)) == op == pickle.loads(pickle.dumps(op))


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ps.max_pool(X, 0), "kernel=0: must be at least 1"),
        (lambda: ps.max_pool(X, 2, -1), "stride=-1: must be at least 1"),
        (lambda: (ps.max_pool(X, 2), ps.max_pool(X, 2.0)), "kernel=2.0: must be an integer"),
        (lambda: (ps.max_pool(X, (2, 1)), ps.max_pool(X, (2, True))), "must be an integer"),
        (lambda: ps.max_pool(X, (2, 2, 2)), "has 3 entries"),
        (lambda: ps.max_pool(X, 10), "kernel=10 does not fit an axis of 9"),
        (lambda: ps.max_pool(X, 2, padding=-1), "padding=-1"),
        (lambda: ps.max_pool(X, 2, padding="full"), "unknown padding 'full'"),
        (lambda: ps.avg_pool(X, 2, padding=10**12), "holds none of the 9 input cells"),
        (lambda: ps.max_pool(X, 10**7, 1, 10**7 - 1), "too large"),
        (lambda: ps.adaptive_avg_pool(X, 10**8), "too large"),
        (lambda: ps.max_pool(X, 2, padding=10**30), "too large"),
        (lambda: ps.max_pool(X[0], 2), "'HWC'.*'DHW'.*'NCW'"),
        (lambda: ps.max_pool(X, 2, layout="HWC"), "names 3 axes"),
        (lambda: ps.max_pool(X, 2, layout="NCHY"), "layout='NCHY'"),
        (lambda: ps.max_pool(X.astype(complex), 2), "complex128 is not supported"),
        (lambda: ps.avg_pool(X > 0, 2), "bool can only be max-pooled.*give avg_pool a dtype"),
        (lambda: ps.avg_pool(X, 2, divisor=0), "divisor=0"),
        (lambda: ps.lp_pool(X, 0, 2), "p=0"),
        (lambda: ps.max_pool([[1, 2], [3]], 1), "cannot be read as an array"),
        (lambda: ps.max_pool(torch.ones(4, requires_grad=True), 2), "poolsmith.torch"),
        (lambda: ps.max_pool(torch.ones(4, device="meta"), 2), "must be on the CPU"),
        (lambda: ps.max_pool(X, 1, out=X), "out overlaps"),
        (lambda: ps.max_pool(X, 2, out=np.empty(3, "float32")), r"out has shape \(3,\)"),
        (lambda: ps.max_pool(X, 1, out=np.empty(X.shape)), "out has dtype float64"),
        (lambda: ps.max_pool(X, 1, out=read_only(X.copy())), "read-only"),
        (lambda: ps.max_pool(X, 1, return_indices=True, out=X.copy()), "a pair"),
        (lambda: ps.max_pool(X, 1, out=[0]), "must be an array"),
        (lambda: (ps.max_pool(X, 1), ps.max_pool(X, 1, out=())), "out has type tuple"),
        (lambda: ps.max_pool(X, 1, out=X.astype(complex)), "out has dtype complex128"),
        (lambda: ps.lp_pool(X, 10**400, 2), "p .*too large"),
        (lambda: ps.parse("max_pool(2)").lower("portable", (4,), dtype="f4,("), "not supported"),
        (lambda: ps.max_unpool([1.0], [4], 4), "indices holds 4, out of range"),
        (lambda: ps.max_unpool([1.0], [-1], 4), "indices holds -1"),
        (lambda: ps.max_unpool([1.0], [0.0], 4), "integer type"),
        (lambda: ps.max_unpool([1.0], [0, 1], 4), "indices has shape"),
        (lambda: ps.parse("avg_pool(2)").backward(X, X), "grad has shape"),
        (lambda: ps.parse("max_pool(__import__('os'))"), "not a literal"),
        (lambda: ps.Quant(0.0), "positive and finite"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ps.PoolingError, match=message):
        call()


def test_a_refused_index_leaves_out_as_it_was():
    out = np.full(4, 7.0)
    with pytest.raises(ps.PoolingError):
        ps.max_unpool([1.0, 2.0], [0, 9], 4, out=out)
    assert out.tolist() == [7] * 4


def test_bfloat16_needs_no_earlier_import():
    script = """
import sys, poolsmith as ps
assert ps.max_pool([1.0, 2.0], 2).tolist() == [2] and "ml_dtypes" not in sys.modules
assert ps.parse("avg_pool(2)").lower("portable", (1, 1, 4, 4), dtype="bfloat16").grade
"""
    subprocess.run([sys.executable, "-c", script], check=True)
