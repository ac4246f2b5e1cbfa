"""The `timvx` target on the simulator: its lowerings, built from real operators, and its limits."""

import numpy as np
import pytest

import poolsmith as ps
from poolsmith.api.operator import describe
from poolsmith.core.pool import Spec
from poolsmith.rewrite import load_target
from poolsmith.rewrite.graph import Builder
from poolsmith.rewrite.steps import Pad, Slice
from poolsmith.rewrite.target import check as check_limits
from tests.vendors.libraries import judging, timvx

GRADIENTS = [
    "ksize=[3, 3], stride=[2, 2]",
    "ksize=[3, 2], stride=[1, 2], padding='SAME'",
    "ksize=[4, 5], stride=[2, 2], round_type='CEILING'",
    "ksize=[3, 3], stride=[2, 2], padding='SAME', layout='CWHN'",
]
POOLS = [
    "torch.max_pool2d(3, 2, dilation=2)",
    "torch.max_pool2d(3, 1, 1, dilation=2)",
    "torch.max_pool2d([2, 3], [1, 2], dilation=[3, 1], ceil_mode=True)",
    "onnx.AveragePool(kernel_shape=[2, 3], dilations=[2, 2], pads=[1, 1, 1, 1])",
    "torch.avg_pool2d(3, 2, 1, ceil_mode=True)",
    "torch.adaptive_avg_pool2d([4, 5])",
    "torch.adaptive_avg_pool2d(7)",
    "torch.adaptive_max_pool2d([5, 3])",
    "torch.lp_pool2d(2, 3, 2)",
    "onnx.LpPool(kernel_shape=[2, 2], p=3, pads=[0, 1, 1, 0])",
    "onnx.LpPool(kernel_shape=[3, 3], p=1)",
    "onnx.GlobalLpPool()",
    "tflite.L2_POOL_2D(filter_height=2, filter_width=3, stride_h=2, stride_w=2)",
    "max_pool(3, 2, 1, dilation=2, layout='NHWC')",
]
SHAPE = (2, 6, 10, 11)


@pytest.fixture(scope="module")
def library():
    return timvx.Library()


def check(library, op, *inputs):
    graph = op.lower("timvx", inputs[0].shape, dtype=inputs[0].dtype)
    got = library.lowered(graph, *inputs)
    assert not isinstance(got, str), f"{got}:\n{graph}"
    tolerance = 4e-3 if inputs[0].itemsize == 2 else 2e-5
    np.testing.assert_allclose(got[0], op.reference(*inputs), tolerance, tolerance, strict=True)


@pytest.mark.parametrize("attributes", GRADIENTS)
def test_a_lowered_gradient(library, attributes):
    draws = judging.Draws(0)
    pooled = ps.parse(f"timvx.MaxpoolWithArgmax2({attributes})").output_shape(SHAPE)
    inputs = (draws.array(shape, "float32", 0) for shape in (SHAPE, pooled))
    check(library, ps.parse(f"timvx.MaxpoolGrad({attributes})"), *inputs)


@pytest.mark.parametrize("text", POOLS)
def test_a_lowered_pool(library, text):
    check(library, ps.parse(text), judging.Draws(1).array(SHAPE, "float32", 0))


@pytest.mark.parametrize("text", POOLS)
def test_a_lowered_pool_of_float16(library, text):
    check(library, ps.parse(text), judging.Draws(1).array(SHAPE, "float16", 0))


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize(
    ("width", "kernel", "stride", "pad"),
    [(65535, 2, 4000, 0), (65536, 2, 4095, 0), (310, 300, 1, 0), (700, 2, 300, 0), (8, 21, 4, 20)],
)
def test_the_target_takes_just_what_the_simulator_gets_right(
    library, dtype, width, kernel, stride, pad
):
    attributes = {
        "type": "MAX",
        "ksize": [kernel, 1],
        "stride": [stride, 1],
        "pad": [pad, pad, 0, 0],
    }
    x = judging.Draws(2).array((1, 1, 1, width), dtype, 0)
    quants = dict.fromkeys(("input_quant", "output_quant"), ps.Quant(0.5, 3))
    case = judging.Case("timvx", "Pool2d", attributes, (x,), quants if dtype == "uint8" else {})
    broken = check_limits(describe(case.operator, x.shape, dtype), load_target("timvx"))
    assert judging.equal(case.ours(), library(case)) == (not broken)


@pytest.mark.parametrize(
    "step",
    [Pad(((0, 0), (0, 0), (1, 1), (1, 1)), 0), Slice(((0, None, 1),) * 3 + ((0, None, 2),))],
)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_steps_that_the_target_withholds_from_float16(library, step, dtype):
    x = judging.Draws(1).array(SHAPE, dtype, 0)
    builder = Builder(Spec(x.shape, x.dtype))
    (got,) = library.lowered(builder.graph(builder.add(step, 0)), x)
    assert np.array_equal(got, step.run(x)[0]) == (dtype == "float32")
