"""Translations are run beside their sources; refusals give a counterexample."""

import itertools
import random
import warnings

import numpy as np
import pytest

import poolsmith as ps
from poolsmith.api.operator import describe
from poolsmith.dialects.registry import TRANSLATED
from tests.dialects.frameworks.test_recorded import CASES, operator_of


def channel_axis(op, shape, dtype):
    return -1 if describe(op, shape, dtype).axes[0] == 1 else 1


def agrees(source, result, x, **quants):
    """Whether a translation gives the source's values, each in its own layout."""
    want = source.reference(x, **quants)
    ours = channel_axis(source, x.shape, x.dtype)
    theirs = channel_axis(result, result.input_shape, x.dtype)
    moved = np.moveaxis(x, ours, theirs)
    assert moved.shape == result.input_shape
    got = np.moveaxis(result.reference(moved), theirs, ours)
    return got.shape == want.shape and np.allclose(got, want, 1e-5, 1e-5, equal_nan=True)


@pytest.mark.parametrize("dialect", TRANSLATED)
def test_translations_agree_unless_they_say_otherwise(dialect):
    rng, translated = random.Random(dialect), 0
    pools = [c for c in CASES if len(c["outputs"] or ()) == 1 == len(c["inputs"])]
    # `agrees` moves the channels, so it cannot take a pool over them.
    pools = [
        c for c in pools if c["dialect"] != "tensorflow" or np.size(c["attrs"].get("ksize")) < 4
    ]
    for case in rng.sample([c for c in pools if np.prod(c["inputs"][0]["shape"]) < 999], 60):
        source, shape = operator_of(case), tuple(case["inputs"][0]["shape"])
        dtype = rng.choice(["float32", "int8"])
        zero = 0 if "paddle" in (dialect, case["dialect"]) else rng.choice([0, 7])
        quants = {"input_quant": ps.Quant(0.5, zero)} if dtype == "int8" else {}
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                result = source.translate(dialect, shape, dtype=dtype, **quants)
        except ps.PoolingError:
            continue
        translated += 1
        assert ps.parse(str(result)) == result
        stated = [text for text in result.differences if not text.startswith("windows: ONNX")]
        assert bool(caught) == (dtype == "int8" and bool(stated))
        x = np.random.default_rng(0).integers(-128, 128, shape).astype(dtype)
        assert caught or agrees(source, result, x, **quants), (source, result)
    assert translated >= 10


@pytest.mark.parametrize(
    ("source", "shape", "expected"),
    [
        (
            "torch.max_pool2d(3, 2, ceil_mode=True)",
            (1, 1, 6, 6),
            "tosa.MAX_POOL2D([3, 3], [2, 2], [0, 1, 0, 1])",
        ),
        (
            "torch.max_pool2d(3, 2, ceil_mode=True)",
            (1, 1, 6, 6),
            "tflite.MAX_POOL_2D(filter_height=3, filter_width=3, stride_h=2, stride_w=2)",
        ),
        (
            "torch.avg_pool2d(2, divisor_override=4)",
            (3, 4, 4),
            "onnx.AveragePool(kernel_shape=[2, 2], strides=[2, 2])",
        ),
        (
            "torch.adaptive_avg_pool1d(3)",
            (1, 1, 5),
            "onnx.AveragePool(kernel_shape=[3], strides=[2], pads=[1, 1])",
        ),
        (
            "torch.adaptive_max_pool2d(6)",
            (1, 1, 16, 16),
            "paddle.pool2d('max', [6, 6], adaptive=True)",
        ),
        (
            "tensorflow.max_pool(3, 2, 'SAME')",
            (1, 6, 6, 1),
            "torch.max_pool2d([3, 3], [2, 2], ceil_mode=True)",
        ),
        (
            "cvitek.PoolAvg2D(2, 2, 2, 2, 0, 1, 0, 1)",
            (1, 1, 5, 5),
            "torch.avg_pool2d([2, 2], [2, 2], ceil_mode=True, divisor_override=4)",
        ),
        (
            "cvitek.PoolMax2D(2, 2, 2, 2, do_relu=True)",
            (1, 1, 4, 4),
            "tflite.MAX_POOL_2D(filter_height=2, filter_width=2, stride_h=2, stride_w=2, "
            "padding='VALID', fused_activation_function='RELU')",
        ),
        (
            "paddle.pool2d('avg', global_pooling=True)",
            (1, 1, 7, 9),
            "rknpu.POOL(pool_type='POOLING_AVG', ksize=[9, 7], stride=[9, 7], pad=[0, 0, 0, 0], "
            "global_pooling=True)",
        ),
        (
            "torch.max_pool2d_with_indices(3, 2)",
            (1, 1, 7, 7),
            "timvx.MaxpoolWithArgmax2(ksize=[3, 3], stride=[2, 2], padding='VALID')",
        ),
        (
            "timvx.MaxpoolWithArgmax(ksize=2, stride=2)",
            (1, 1, 4, 4),
            "miopen.Pooling('max', [2, 2], [0, 0], [2, 2])",
        ),
        (
            "onnx.AveragePool(kernel_shape=[5], pads=[1, 1])",
            (1, 1, 5),
            "tensorflow.avg_pool([7], [2], 'SAME')",
        ),
        (
            "miopen.Pooling('average_inclusive', 5)",
            (1, 1, 3, 3),
            "cvitek.PoolAvg2D(5, 5, padding_b=2, padding_r=2)",
        ),
        ("onnx.LpPool(kernel_shape=[2])", (1, 1, 5), "torch.lp_pool1d(2, [2], [1])"),
        ("max_pool(3, 2, 1)", (10**9, 10**9), "tosa.MAX_POOL2D([3, 3], [2, 2], [1, 0, 1, 0])"),
    ],
)
def test_a_dialect_uses_whatever_it_offers(source, shape, expected):
    assert ps.parse(source).translate(expected.partition(".")[0], shape) == ps.parse(expected)


@pytest.mark.parametrize(
    ("source", "shape", "dialect", "reason"),
    [
        (
            "torch.max_pool2d(3, 2, 1)",
            (1, 1, 8, 8),
            "tflite",
            r"\(0, 0, 0, 0\) reads .* 0..1 in torch",
        ),
        ("torch.avg_pool2d(3, 1, 1)", (1, 1, 8, 8), "tflite", "divided by 9 in torch, 4 in tflite"),
        ("torch.adaptive_avg_pool2d(6)", (1, 1, 16, 16), "onnx", r"cell \(0, 0, 0, \d\) reads"),
        (
            "torch.max_pool2d(2)",
            (1, 1, 4, 5),
            "tosa",
            r"\(0, 0, 0, 2\) exists in only one.*must divide",
        ),
        ("torch.lp_pool1d(3, 2)", (1, 1, 4), "onnx", "negative input"),
        (
            "torch.lp_pool1d(2, 2, ceil_mode=True)",
            (1, 1, 3),
            "onnx",
            r"\(0, 0, 1\) is divided by 1/2",
        ),
        ("torch.max_pool3d(2)", (1, 1, 4, 4, 4), "tflite", "no 3-D max pool"),
        (
            "paddle.pool2d('max', 2, 2, 1, ceil_mode=True)",
            (1, 1, 5, 5),
            "cvitek",
            "holds no input cell",
        ),
        ("cvitek.PoolMax2D(2, 2, do_relu=True)", (1, 1, 4, 4), "onnx", r"clamped to \[0, inf\]"),
        ("timvx.Pool1d(type='L2', ksize=2, stride=2)", (1, 1, 4), "onnx", "by 2 in timvx, 1 in"),
        (
            "paddle.pool2d('avg', 3, 2, ceil_mode=True)",
            (1, 1, 8, 9),
            "rknpu",
            r"divisor .* cell \(3, 0\) .* unconfirmed",
        ),
        (
            "torch.max_pool2d(3, 1, 1, dilation=1000000)",
            (1, 1, 10**9, 10**9),
            "paddle",
            r"\(0, 0, 0, 0\) reads other cells.* nearest is .*ksize=\[3, 3\]",
        ),
        ("cvitek.PoolMask(2)", (1, 1, 4, 4), "onnx", "only max, average and Lp"),
    ],
)
def test_refusals_say_where_and_why(source, shape, dialect, reason):
    with pytest.raises(ps.PoolingError, match=reason):
        ps.parse(source).translate(dialect, shape)


def test_differences_depend_on_the_dtype():
    shape, average = (1, 1, 6, 6), ps.parse("onnx.AveragePool(kernel_shape=[2, 2])")
    largest = ps.parse("torch.max_pool2d(2)")
    assert largest.translate("tflite", shape).differences == (
        "NaN: torch propagates it, tflite skips it",
    )
    with pytest.warns(UserWarning, match="ties go to even in onnx, away from zero in tflite"):
        assert len(average.translate("tflite", shape, dtype="int8").differences) == 1
    with pytest.warns(UserWarning, match="multiplier"):
        ps.parse("avg_pool(3)").translate("cvitek", shape, dtype="int8")
    assert not largest.translate("acl", shape, dtype="int8").differences
    assert not average.translate("tflite", shape).differences
    assert not ps.parse("avg_pool(3)").translate("tflite", shape, dtype="int8").differences
    (indices,) = ps.parse("torch.max_pool2d_with_indices(2)").translate("onnx", shape).differences
    assert "within the plane in torch, int64 within the tensor in onnx" in indices


def test_a_translation_keeps_its_scales():
    source, x = ps.parse("torch.max_pool2d(2)"), np.full((1, 1, 2, 2), 40, np.int8)
    for scale in (2, 4):
        quants = {"input_quant": ps.Quant(1), "output_quant": ps.Quant(scale)}
        result = source.translate("onnx", x.shape, dtype="int8", **quants)
        assert result(x).item() == result.reference(x).item() == 40 // scale
        assert result.lower("portable", x.shape, dtype="int8")(x).item() == 40 // scale
    assert ps.parse(str(result))(x).item() == result(x, input_quant=ps.Quant(1)).item() == 40


PADDLE_CASES = [
    {"ksize": [3, 2], "strides": [2, 1], "paddings": [1, 0]},
    {"ksize": [3, 2], "strides": [1, 2], "paddings": [2, 0, 1, 1]},
    {"ksize": [3, 4], "strides": [2, 3], "padding_algorithm": "SAME"},
    {"ksize": [3, 4], "paddings": [1, 1], "padding_algorithm": "VALID"},
    {"ksize": [1, 1], "paddings": [1, 1], "global_pooling": True},
    {"ksize": [2, 3], "adaptive": True},
    {"ksize": [3, 2], "strides": [2, 2], "ceil_mode": True},
]


@pytest.mark.parametrize("attributes", PADDLE_CASES, ids=str)
def test_paddle_to_rknpu(attributes):
    x = np.random.default_rng(0).integers(-127, 128, (1, 2, 8, 9))
    largest = ps.operator("paddle", "pool2d", "max", **attributes)
    assert agrees(largest, largest.translate("rknpu", x.shape), x.astype(np.float32))
    quant = ps.Quant(0.25)
    with pytest.warns(UserWarning, match="-127 in place of -128"):
        result = largest.translate("rknpu", x.shape, dtype="int8", input_quant=quant)
    assert result.input_quant == result.output_quant == quant
    assert agrees(largest, result, x.astype(np.int8), input_quant=quant)


def test_paddle_to_rknpu_has_none_of_the_bridges_faults():
    def translated(**attributes):
        return str(ps.operator("paddle", "pool2d", **attributes).translate("rknpu", (1, 1, 8, 9)))

    order = translated(pooling_type="max", ksize=[4, 3], strides=[1, 2], paddings=[3, 0, 1, 2])
    assert "ksize=[3, 4], stride=[2, 1], pad=[1, 2, 3, 0]" in order
    assert "ksize=[3, 4], stride=[3, 4]" in translated(
        pooling_type="avg", ksize=[2, 3], adaptive=True
    )
    assert "ROUND_CEIL" in translated(pooling_type="max", ksize=3, strides=2, ceil_mode=True)
    for exclusive in (True, False):
        with pytest.raises(ps.PoolingError, match=r"divisor .* unconfirmed"):
            translated(pooling_type="avg", ksize=3, paddings=1, exclusive=exclusive)


def one_axis(text, size):
    """A 1-D operator's windows and divisors, or None if it is refused."""
    try:
        pool = describe(ps.parse(text), (1, 1, size))
    except ps.PoolingError:
        return None
    (w,) = pool.windows
    return tuple((w.cells(o), "avg" in text.lower() and w.divisor(o)) for o in range(w.count))


@pytest.mark.parametrize("size", [2, 3, 5, 6])
def test_no_translation_is_missed(size):
    """Whatever a search through all of PyTorch's attributes can say, the translator finds."""
    everything = itertools.product(range(1, 14), range(1, 7), range(7), (False, True))
    sayable = {
        one_axis(f"torch.max_pool1d({k}, {s}, {p}, 1, {c})", size) for k, s, p, c in everything
    }
    for k, s, before, after in itertools.product(range(1, 6), range(1, 4), range(3), range(3)):
        text = f"onnx.MaxPool(kernel_shape=[{k}], strides=[{s}], pads=[{before}, {after}])"
        if (table := one_axis(text, size)) and table in sayable:
            assert one_axis(str(ps.parse(text).translate("torch", (1, 1, size))), size) == table
