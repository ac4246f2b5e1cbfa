"""Seeded random pools through every ONNX target, judged by the reference and ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper

import poolsmith as ps
from poolsmith.models import legalize
from tests.models.onnx.onnx_tools import normal, ort
from tests.models.onnx.test_networks import TARGETS


def random_pool(rng, opset):
    """An operator, its attributes and an input's shape."""
    op = str(rng.choice(["MaxPool", "AveragePool"]))
    rank = rng.choice([1, 2, 2, 3])
    kernel = rng.integers(1, 11 if rank < 3 else 4, rank)
    shape = (2, 2, *(kernel + rng.integers(0, 40 // rank**2, rank)).tolist())
    if rng.random() < 0.2:
        return f"Global{op}", {}, shape
    attributes = {
        "kernel_shape": kernel.tolist(),
        "strides": rng.choice([1, 2, 3, 17], rank).tolist(),
    }
    if rng.random() < 0.3:
        attributes["auto_pad"] = str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))
    else:
        attributes["pads"] = rng.integers(np.tile(kernel, 2)).tolist()
    if opset >= 10:
        attributes["ceil_mode"] = int(rng.integers(2))
    if opset >= 19 and "auto_pad" in attributes:
        room = np.array(shape[2:]) > 2 * kernel
        attributes["dilations"] = np.where(room, rng.integers(1, 3, rank), 1).tolist()
    if op == "AveragePool":
        attributes["count_include_pad"] = int(rng.integers(2))
    return op, attributes, shape


def model_of(pools, opset):
    nodes, inputs, outputs = [], [], []
    for n, (op, attributes, shape) in enumerate(pools):
        nodes.append(helper.make_node(op, [f"x{n}"], [f"y{n}"], **attributes))
        inputs.append(helper.make_tensor_value_info(f"x{n}", 1, shape))
        outputs.append(helper.make_tensor_value_info(f"y{n}", 1, [None] * len(shape)))
    graph, imports = (
        helper.make_graph(nodes, "g", inputs, outputs),
        [helper.make_opsetid("", opset)],
    )
    return helper.make_model(graph, opset_imports=imports, ir_version=3 if opset < 10 else 10)


@pytest.mark.parametrize("opset", [7, 11, 22])
@pytest.mark.parametrize("target", TARGETS)
def test_the_values_stay_and_a_second_pass_changes_nothing(target, opset, tmp_path):
    rng = np.random.default_rng([TARGETS.index(target), opset])
    pools = [random_pool(rng, opset) for _ in range(8)]
    pools.append(("GlobalAveragePool", {}, (1, 2, 2, 96)))
    path, once, twice = (tmp_path / f"{name}.onnx" for name in ("in", "once", "twice"))
    onnx.save(model_of(pools, opset), path)

    report = legalize(
        path, target, once, reading=("spec", "onnxruntime")[TARGETS.index(target) % 2]
    )

    left = [node for node in report["nodes"] if node["reason"]]
    # These three cannot regroup a volume's axes, so some of its pools have no rewrite.
    ranks = {5} if target in ("rk3566", "rk3568", "rv1106") else set()
    assert {len(node["shape"]) for node in left} <= ranks, left
    onnx.checker.check_model(once, full_check=True)
    again = legalize(once, target, twice)["nodes"]
    assert sum(node["status"] != "legal" for node in again) == len(left)
    assert twice.read_bytes() == once.read_bytes()
    # A node that was left as it was may be one that ONNX Runtime refuses.
    done = {n: node for n, node in enumerate(report["nodes"]) if node not in left}
    names = [[f"{letter}{n}" for n in done] for letter in "xy"]
    onnx.utils.extract_model(once, twice, *names, infer_shapes=False)
    inputs = [normal(*pools[n][2]) for n in done]
    for node, x, got in zip(done.values(), inputs, ort(twice, *inputs), strict=True):
        want = ps.parse(node["operator"]).reference(x)
        np.testing.assert_allclose(got, want, 1e-5, 1e-6, err_msg=str(node), strict=True)
