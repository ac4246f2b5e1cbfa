"""Where a system departs from the rest, poolsmith follows it or says that it does not."""

import numpy as np
import pytest
import torch

import poolsmith as ps
from poolsmith import reference
from poolsmith.api.operator import describe
from poolsmith.cli.main import main
from poolsmith.core.operations import Gradient
from poolsmith.core.quant import by_reciprocal

IMAGE, VOLUME = (1, 1, 8, 8), (1, 1, 4, 4, 4)


@pytest.mark.parametrize(
    ("source", "dialect", "shape", "said"),
    [
        (
            "torch.max_pool2d(2)",
            "tensorflow",
            IMAGE,
            "NaN: torch propagates it, tensorflow skips it",
        ),
        ("torch.max_pool2d(2)", "tensorflow", IMAGE, "lowest value: tensorflow gives"),
        ("torch.max_pool3d(2)", "tensorflow", VOLUME, "starts again"),
        ("torch.avg_pool3d(2)", "tensorflow", VOLUME, "leaves it out in some channels"),
        ("tensorflow.max_pool(2, 4, 'SAME')", "torch", (1, 4, 4, 4, 1), "centres"),
        ("tensorflow.pool([3, 3, 3], 'MAX', 1, 'SAME')", "torch", (1, 4, 4, 4, 1), "pads with"),
        ("torch.max_pool2d(2)", "paddle", IMAGE, "starts again"),
        ("paddle.pool2d('max', 2, 2)", "torch", IMAGE, "starts again"),
        (
            "acl.PoolingLayer('MAX', 4, 4, data_layout='NCHW')",
            "tosa",
            IMAGE,
            "gives NaN only in tosa",
        ),
        (
            "onnx.MaxPool(kernel_shape=[2, 2], dilations=[2, 2], auto_pad='SAME_UPPER')",
            "torch",
            IMAGE,
            "ONNX Runtime departs",
        ),
    ],
)
def test_a_translation_names_what_may_differ(source, dialect, shape, said):
    assert any(said in text for text in ps.parse(source).translate(dialect, shape).differences)


@pytest.mark.parametrize(
    ("text", "shape", "said"),
    [
        ("paddle.pool2d('max', 2)", "1,1,4,4", "not copied  NaN"),
        ("timvx.MaxpoolWithArgmax2(ksize=3, stride=2, pad=1)", "1,1,4,4", "unbuildable"),
        (
            "onnx.MaxPool(kernel_shape=[2], strides=[2], auto_pad='VALID', ceil_mode=1)",
            "1,1,5",
            "3 in ONNX Runtime",
        ),
        ("tensorflow.max_pool(3, 2, 'VALID')", "1,2,4,1", "(1, 0, 1, 1)"),
        ("tensorflow.max_pool([1, 1, 1, 2], [1, 1, 1, 2], 'SAME')", "1,2,2,4", "drops some"),
        ("paddle.pool2d('avg', 1, global_pooling=True, adaptive=True)", "1,1,4,4", "input's size"),
        ("torch.lp_pool1d(inf, 2)", "1,1,4", "Lp (p=inf)"),
    ],
)
def test_explain_says_so(text, shape, said, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["explain", text, "--shape", shape])
    assert said in capsys.readouterr().out


def test_paddles_float64_maximum_translates_and_names_its_lowest_value():
    found = ps.parse("torch.max_pool2d(2)").translate("paddle", IMAGE, dtype="float64")
    assert "lowest value: paddle gives -3.40282e+38 in place of -inf" in found.differences


def test_a_translation_is_one_that_the_library_can_build():
    average = ps.parse("torch.avg_pool3d(2)").translate("acl", VOLUME, dtype="int8")
    assert "exclude_padding=True" in str(average)
    argmax = ps.parse("tensorflow.max_pool_with_argmax(3, 2, 'SAME')")
    assert "padding='SAME'" in str(argmax.translate("timvx", (1, 9, 9, 1)))
    assert "use_kernel_indices=True" in str(argmax.translate("acl", (1, 8, 8, 1)))
    for text, dialect, options, cause in [
        ("torch.max_pool2d(2)", "acl", {"dtype": "float64"}, "pools only float32"),
        ("torch.max_pool2d(2)", "tosa", {"dtype": "uint8"}, "TOSA pools only"),
    ]:
        with pytest.raises(ps.PoolingError, match=cause):
            ps.parse(text).translate(dialect, IMAGE, **options)


def test_arms_2d_layer_takes_a_long_pad_only_for_floats(engine):
    op = ps.parse("acl.PoolingLayer('MAX', 1, padding=[1, 0, 0, 0], use_inf_as_limit=False)")
    assert engine(op)(np.ones((1, 1, 1, 1), "f")).ravel().tolist() == [np.finfo("f").min, 1]
    with pytest.raises(ps.PoolingError, match="smaller than the kernel"):
        op(np.ones((1, 1, 1, 1), "int8"))


def test_tosas_reciprocal_follows_each_windows_own_count(engine):
    x = np.resize(np.int16([32766, 32767]), (1, 133, 133, 1))
    y = engine(ps.parse("tosa.AVG_POOL2D(133, 1, [1, 0, 1, 0])"))(x)[0, ..., 0]
    spans = [slice(132), slice(133)]
    windows = [[x[0, rows, columns].astype(int) for columns in spans] for rows in spans]
    assert y.tolist() == [[by_reciprocal(w.sum(), w.size) for w in row] for row in windows]
    assert y.tolist() != [[int(w.mean() + 0.5) for w in row] for row in windows]


@pytest.mark.parametrize("p", [np.inf, -np.inf])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_pytorchs_infinite_norms(p, rank, engine):
    x = torch.randn(2, 3, *[6] * rank, generator=torch.Generator().manual_seed(rank))
    x.view(-1)[::11], x.view(-1)[5::17] = np.nan, -np.inf
    want = getattr(torch.nn.functional, f"lp_pool{rank}d")(x, p, 3, 2, True)
    op = ps.operator("torch", f"lp_pool{rank}d", p, 3, 2, True)
    np.testing.assert_array_equal(engine(ps.parse(str(op)))(x.numpy()), want)


@pytest.mark.parametrize("p", [np.inf, -np.inf])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_gradients_of_pytorchs_infinite_norms(p, dtype):
    rng = np.random.default_rng(0)
    x = rng.choice([-np.inf, -2, -1, 0, 1, 2, 3, -3, np.nan], (2, 3, 8, 9)).astype(dtype)
    leaf = torch.tensor(x, requires_grad=True)
    y = torch.nn.functional.lp_pool2d(leaf, p, (2, 3), 2, True)
    grad = rng.integers(-9, 9, y.shape).astype(dtype)
    y.backward(torch.tensor(grad))
    op = ps.operator("torch", "lp_pool2d", p, (2, 3), 2, True)
    np.testing.assert_array_equal(op.backward(grad, x), leaf.grad)
    (slow,) = reference.run(Gradient(describe(op, x.shape, dtype)), x, grad)
    np.testing.assert_array_equal(slow, leaf.grad)


@pytest.mark.parametrize("typed", ["acc_type='INT32'", "acc_type='FP16'", "input_zp=3"])
def test_a_shape_needs_no_dtype_where_the_attributes_imply_one(typed):
    assert ps.parse(f"tosa.AVG_POOL2D(2, 2, {typed})").output_shape((1, 4, 6, 1)) == (1, 2, 3, 1)
