"""What stands between an exported model and a vendor's compiler: opsets, Pads and channels."""

import numpy as np
import onnx
import pytest

from poolsmith import PoolingError
from poolsmith.models import check, legalize
from poolsmith.models.formats import open_model
from poolsmith.models.options import Options
from poolsmith.rewrite import load_target
from tests.models.onnx.onnx_tools import assert_same, normal, ort, save, statuses
from tests.vendors.quantisers import as_trained, by_onnxruntime
from tests.vendors.seeded_pools import Case, model_of

IMAGE = (1, 8, 14, 14)


def net(tmp_path, body, opset=17, shape=IMAGE):
    return save(tmp_path, f"g (float{list(shape)} x) => (float[?,?,?,?] y) {{ {body} }}", opset, 10)


def kinds(path):
    return [node.op_type for node in onnx.load(path).graph.node if node.op_type != "Constant"]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.onnx"


@pytest.mark.parametrize("opset", [20, 21, 22, 23])
@pytest.mark.parametrize(
    "body",
    [
        "y = MaxPool<kernel_shape=[2,2]>(x)",
        "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)",
        "a = Constant<value_ints=[2,3]>() y = ReduceMax(x, a)",
        "a = Constant<value_ints=[2,3]>() m = ReduceMean(x, a) y = HardSwish(m)",
        "g = Gelu(x) y = GlobalAveragePool(g)",
        'g = Gelu<approximate="tanh">(x) y = GlobalAveragePool(g)',
    ],
)
def test_a_new_opset_is_converted_to_one_that_the_target_loads(body, opset, tmp_path, out):
    path = net(tmp_path, body, opset)
    assert legalize(path, "rk3588", out, verify=True)["ok"]
    assert onnx.load(out).opset_import[0].version == 19
    assert_same(path, out, normal(*IMAGE))
    assert check(out, "rk3588")["ok"]


def test_an_operator_that_the_older_opset_lacks_is_named(tmp_path, out):
    body = "s = Constant<value_floats=[2.0]>() n = RMSNormalization(x, s) y = GlobalMaxPool(n)"
    with pytest.raises(PoolingError, match="cannot convert RMSNormalization from opset 23"):
        legalize(net(tmp_path, body, 23), "rk3588", out)
    assert not out.exists()


def padded(value, pool, pads=(0, 0, 1, 1)):
    top, left, bottom, right = pads
    return (
        f"p = Constant<value_ints={[0, 0, top, left, 0, 0, bottom, right]}>() "
        f"v = Constant<value = float {{{value}}}>() a = Pad(x, p, v) y = {pool}(a)"
    )


@pytest.mark.parametrize("target", ["portable", "rk3588", "qnn-htp", "cv183x"])
@pytest.mark.parametrize(
    ("value", "pool"),
    [
        ("-inf", "MaxPool<kernel_shape=[3,3], strides=[2,2]>"),
        ("-inf", "MaxPool<kernel_shape=[3,3], strides=[1,1], pads=[1,1,0,0]>"),
        ("0", "AveragePool<kernel_shape=[3,3], strides=[2,2]>"),
    ],
)
def test_a_pad_that_the_pool_can_say_is_folded_in(value, pool, target, tmp_path, out):
    path = net(tmp_path, padded(value, pool))
    assert legalize(path, target, out)["ok"]
    assert kinds(out) == [pool.partition("<")[0]]
    assert_same(path, out, normal(*IMAGE))


@pytest.mark.parametrize(
    ("value", "pool", "pads"),
    [
        ("0", "MaxPool<kernel_shape=[3,3]>", (0, 0, 1, 1)),
        ("1", "AveragePool<kernel_shape=[3,3]>", (0, 0, 1, 1)),
        ("0", "AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>", (0, 0, 1, 1)),
        ("0", "AveragePool<kernel_shape=[2,2]>", (0, 0, 2, 2)),
    ],
)
def test_any_other_pad_stays(value, pool, pads, tmp_path, out):
    path = net(tmp_path, padded(value, pool, pads))
    legalize(path, "portable", out)
    assert "Pad" in kinds(out)
    assert_same(path, out, normal(*IMAGE))


@pytest.mark.parametrize("form", [None, by_onnxruntime, as_trained])
@pytest.mark.parametrize("target", ["rk3588", "rk3566"])
@pytest.mark.parametrize("kind", ["ReduceMax", "ReduceMin", "ReduceMean"])
def test_a_reduction_over_the_channels_is_cured(kind, target, form, tmp_path, out):
    model = model_of(Case(kind, [1, 15, 7, 7], {"axes": [1]}))
    onnx.save(form(model) if form else model, path := tmp_path / "in.onnx")
    stays = bool(form) and (kind, target) == ("ReduceMean", "rk3566")  # the compiler takes it
    assert statuses(legalize(path, target, out)) == ["legal" if stays else "rewritten"]
    assert (kind in kinds(out)) == stays
    (before,), (after,) = (ort(each, normal(1, 8, 7, 7) / 4 + 0.5) for each in (path, out))
    np.testing.assert_allclose(after, before, atol=1e-5)
    assert check(out, target)["ok"]


@pytest.mark.parametrize("form", [by_onnxruntime, as_trained])
def test_a_quantised_model_has_limits_of_its_own(form, tmp_path, out):
    window = {"kernel_shape": [20, 20], "strides": [20, 20]}
    model, path = model_of(Case("AveragePool", [1, 16, 60, 60], window)), tmp_path / "in.onnx"
    onnx.save(model, path)
    assert check(path, "rk3588")["ok"]
    onnx.save(form(model), path)
    (node,) = legalize(path, "rk3588", out)["nodes"]
    assert node["status"] == "rewritten" or "--allow-error 1" in node["reason"]
    assert legalize(path, "rk3588", out, allow_error=1, verify=True)["ok"]
    assert check(out, "rk3588")["ok"]


CONVOLVED = "w = Constant<value = float[2,2,1,1] {1,2,3,4}>() c = Conv(x, w)"
GATE = f"{CONVOLVED} m = ReduceMean<axes=[3]>(c) y = Mul(c, m)"
PLANES = (1, 2, 14, 14)


def quantised(path):
    onnx.save(by_onnxruntime(onnx.load(path)), path)
    return path


def as_judged(path):
    """Its first pool, as the compiler is shown it, once that is known to run."""
    alone = path.with_name("alone.onnx")
    alone.write_bytes(open_model(path, Options()).isolated(0, None, load_target("rk3588")))
    ort(alone, normal(1, 8, 14, 14))
    return onnx.load(alone).graph


@pytest.mark.parametrize("form", [lambda path: path, quantised])
def test_a_mean_over_the_width_of_a_shared_tensor_becomes_a_pool(form, tmp_path, out):
    """As in coordinate attention. The RK3588's compiler reshapes that mean on the CPU."""
    path = form(net(tmp_path, GATE, shape=PLANES))
    assert check(path, "rk3576")["ok"] and len(as_judged(path).output) == 2
    assert legalize(path, "rk3588", out, verify=True)["ok"]
    assert "AveragePool" in kinds(out) and "ReduceMean" not in kinds(out)
    alone = form(net(tmp_path, f"{CONVOLVED} y = ReduceMean<axes=[3]>(c)", shape=PLANES))
    assert check(alone, "rk3588")["ok"]


@pytest.mark.parametrize("pool", ["MaxPool<kernel_shape=[2,2]>", "ReduceMax<axes=[2,3]>"])
def test_the_judge_sees_no_float_convolution_in_a_quantised_model(pool, tmp_path):
    """The RV1106 has none."""
    body = f"{CONVOLVED} p = {pool}(c) y = Conv(p, w)"
    graph = as_judged(quantised(net(tmp_path, body, shape=PLANES)))
    makers = {node.output[0]: node.op_type for node in graph.node}
    operands = [name for node in graph.node if node.op_type == "Conv" for name in node.input]
    assert [makers.get(name) for name in operands] == ["DequantizeLinear"] * 4


@pytest.mark.parametrize(("reader", "rank"), [("Relu(m)", 2), ("Gemm<transB=1>(m, m)", 4)])
def test_the_judge_sees_a_vector_only_if_it_is_an_output(reader, rank, tmp_path):
    body = f"m = ReduceMean<axes=[2,3], keepdims=0>(x) y = {reader}"
    path = save(tmp_path, f"g (float{list(IMAGE)} x) => (float[?,?] y) {{ {body} }}", 17)
    assert len(as_judged(path).output[0].type.tensor_type.shape.dim) == rank


@pytest.mark.parametrize(("axis", "status"), [(1, "rewritable"), (3, "legal")])
def test_a_judge_that_takes_a_mean_over_channels_alone_does_not_undo_its_cure(
    axis, status, tmp_path
):
    """In a real CBAM block, the reshape after that mean is on the CPU."""
    judge = tmp_path / "judge"
    answer = '{"verdict": "npu", "cpu": [], "errors": [], "layers": []}'
    judge.write_text(f"#!/bin/sh\nwhile read -r model; do echo '{answer}'; done\n")
    judge.chmod(0o700)
    path = net(tmp_path, GATE.replace("[3]", f"[{axis}]"), shape=PLANES)
    assert check(path, "rk3588")["summary"] == {"rewritable": 1}
    assert check(path, "rk3588", judge=judge)["summary"] == {status: 1}


def padded_model(rng):
    """A Pad in any spelling, perhaps quantised, and then a pool."""
    sides, own = rng.integers(0, 3, 4).tolist(), [int(rng.integers(2))] * 4
    operator, value = [("MaxPool", -1000), ("AveragePool", 0), ("MaxPool", 0)][rng.integers(3)]
    if rng.random() < 0.5:
        pad = f"s = Constant<value_ints={sides}>() a = Constant<value_ints=[-1, 2]>()"
        pad += " p = Pad(x, s, v, a)"
    else:
        pad = f"s = Constant<value_ints={[0, 0, *sides[:2], 0, 0, *sides[2:]]}>() p = Pad(x, s, v)"
    last = "p"
    if rng.random() < 0.7:
        pad, last = f"{pad} q = QuantizeLinear(p, step, z) d = DequantizeLinear(q, step, z)", "d"
    counts = f", count_include_pad={rng.integers(2)}" * (operator == "AveragePool")
    return f"""g (float[1,8,13,14] x) => (float[1,8,h,w] y)
        <float v = {{{value}}}, float step = {{0.04}}, int8 z = {{{rng.choice([-128, 60])}}}> {{
        {pad} y = {operator}<kernel_shape=[4,4], strides=[2,2], pads={own},
            ceil_mode={rng.integers(2)}{counts}>({last}) }}"""


def test_seeded_pads_keep_their_values(tmp_path, out):
    left = []
    for seed in range(40):
        path = save(tmp_path, padded_model(np.random.default_rng(seed)))
        out.unlink(missing_ok=True)
        legalize(path, "portable", out)
        assert_same(path, out, normal(1, 8, 13, 14))
        left.append({node.op_type for node in onnx.load(out).graph.node})
    assert any("QuantizeLinear" in kinds and "Pad" not in kinds for kinds in left)
