"""What a TFLite file keeps, and its dynamic sizes."""

import zipfile
from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from poolsmith import PoolingError
from poolsmith.models import check, legalize
from tests.models.onnx.onnx_tools import statuses
from tests.models.tflite import tflite_tools as tools
from tests.models.tflite.tflite_tools import AVERAGE, L2, MAX, Case

STRIDED = Case(MAX, (1, 18, 18, 2), (5, 5), (4, 4), "SAME")
LEGAL = Case(AVERAGE, (1, 6, 6, 2), (2, 2))


def assert_same(before, after, cases):
    inputs = tools.inputs_for(cases, np.random.default_rng(0))
    for want, got in zip(tools.litert(before, inputs), tools.litert(after, inputs), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


def plain(value):
    """A schema object as nested lists and dicts, which can be compared."""
    if isinstance(value, np.ndarray | list):
        return [plain(item) for item in value]
    return {k: plain(v) for k, v in vars(value).items()} if hasattr(value, "Pack") else value


def test_everything_but_the_illegal_pool_is_kept(tmp_path):
    model = tools.build([LEGAL, STRIDED])
    model.buffers += [schema.BufferT(np.arange(n, dtype="uint8")) for n in (5, 33, 7)]
    model.metadata = [schema.MetadataT("min_runtime_version", 1), schema.MetadataT("mine", 3)]
    inputs, outputs = (
        [schema.TensorMapT(f"{c}{n}", 2 * n + d) for n in (0, 1)]
        for c, d in (("in", 0), ("out", 1))
    )
    model.signatureDefs = [schema.SignatureDefT(inputs, outputs, "serve", 0)]
    before, after = tools.write(model, tmp_path / "in.tflite"), tmp_path / "out.tflite"
    with zipfile.ZipFile(before, "a") as attached:
        attached.writestr("labels.txt", "cat\ndog\n")
    original = before.read_bytes()

    assert statuses(legalize(before, "ethos-u55", after)) == ["legal", "rewritten"]

    assert before.read_bytes() == original
    old, new = plain(tools.read(before)), plain(tools.read(after))
    (old_graph,), (new_graph,) = old.pop("subgraphs"), new.pop("subgraphs")
    assert new_graph.pop("operators")[0] == old_graph.pop("operators")[0]
    for first, second, key in (
        (old, new, "buffers"),
        (old, new, "operatorCodes"),
        (old_graph, new_graph, "tensors"),
    ):
        kept = first.pop(key)
        assert second.pop(key)[: len(kept)] == kept
    assert (new, new_graph) == (old, old_graph)
    assert zipfile.ZipFile(after).read("labels.txt") == b"cat\ndog\n"
    signature = {"serve": {"inputs": ["in0", "in1"], "outputs": ["out0", "out1"]}}
    assert Interpreter(str(after)).get_signature_list() == signature
    data = np.frombuffer(after.read_bytes(), "uint8")
    stored = [b.data for b in schema.ModelT.InitFromPackedBuf(data).buffers if b.data is not None]
    assert {(buffer.ctypes.data - data.ctypes.data) % 16 for buffer in stored} == {0}


def test_weights_stored_after_the_flatbuffer_are_kept(tmp_path):
    model = tools.build([STRIDED])
    model.buffers.append(schema.BufferT(offset=4096, size=3))
    before, after = tools.write(model, tmp_path / "in.tflite"), tmp_path / "out.tflite"
    before.write_bytes(before.read_bytes().ljust(4096, b"\0") + b"abc")
    assert legalize(before, "ethos-u55", after)["summary"] == {"rewritten": 1}
    assert bytes(tools.read(after).buffers[1].data) == b"abc"


def test_a_pool_in_another_subgraph_is_rewritten(tmp_path):
    model = tools.build([STRIDED])
    model.subgraphs.append(tools.build([STRIDED]).subgraphs[0])
    model.subgraphs[1].name = "body"
    before, after = tools.write(model, tmp_path / "in.tflite"), tmp_path / "out.tflite"
    report = legalize(before, "ethos-u55", after)
    assert [(n["scope"], n["status"]) for n in report["nodes"]] == [
        ("", "rewritten"),
        ("body", "rewritten"),
    ]
    swapped = tools.read(after)
    swapped.subgraphs.reverse()
    assert_same(before, tools.write(swapped, after), [STRIDED])


def test_float_pools_are_rewritten_for_a_users_target(tmp_path):
    target = tmp_path / "mine.toml"
    target.write_text(
        'version = 1\nsource = "a test"\n'
        '[[limit]]\nmeasure = "padding"\nallow = "none"\n'
        '[[limit]]\nmeasure = "kernel"\nmax = 3\n'
        '[[limit]]\nmeasure = "reduction"\nallow = ["max", "average"]\n'
    )
    cases = [
        Case(kind, (2, 9, 8, 2), kernel, (2, 1), "SAME", activation, "float32")
        for kind in (MAX, AVERAGE, L2)
        for kernel, activation in (((3, 2), "RELU_N1_TO_1"), ((3, 3), "NONE"))
    ]
    cases.append(Case(MAX, (1, 9, 8, 2), (5, 6), dtype="float32"))
    before, after = tools.write(tools.build(cases), tmp_path / "in.tflite"), tmp_path / "out.tflite"
    assert legalize(before, target, after)["summary"] == {"rewritten": len(cases)}
    assert_same(before, after, cases)
    assert check(after, target)["ok"]


def test_a_dynamic_batch_stays_dynamic(tmp_path):
    cases = [replace(STRIDED, kind=kind, dynamic=(0,)) for kind in (MAX, AVERAGE)]
    cases.append(Case(AVERAGE, (1, 300, 2, 2), (300, 2), dynamic=(0,)))
    before, after = tools.write(tools.build(cases), tmp_path / "in.tflite"), tmp_path / "out.tflite"
    assert legalize(before, "ethos-u55", after)["summary"] == {"rewritten": 3}
    assert_same(before, after, [replace(case, shape=(3, *case.shape[1:])) for case in cases])


def test_a_rewrite_that_needs_a_dynamic_size_waits_for_shape(tmp_path):
    case = Case(AVERAGE, (1, 1, 1, 2), (9, 9), (2, 2), "SAME", dynamic=(0, 1, 2))
    before = tools.write(tools.build([case, replace(LEGAL, dynamic=(0,))]), tmp_path / "in.tflite")
    after = tmp_path / "out.tflite"

    report = legalize(before, "ethos-u55", after)
    assert statuses(report) == ["illegal", "legal"]
    assert "--shape" in report["nodes"][0]["reason"]
    assert after.read_bytes() == before.read_bytes()

    report = legalize(before, "ethos-u55", after, shape={"x0": (1, 11, 14, 2)})
    assert statuses(report) == ["rewritten", "legal"]
    assert [node["shape"] for node in report["nodes"]] == [[1, 11, 14, 2], [None, 6, 6, 2]]
    sized = [replace(case, shape=(1, 11, 14, 2)), replace(LEGAL, shape=(2, 6, 6, 2))]
    assert_same(before, after, sized)
    with pytest.raises(RuntimeError, match="resize"):
        assert_same(before, after, [replace(case, shape=(1, 12, 14, 2)), LEGAL])


def test_a_model_with_a_memory_plan_is_checked_but_left_alone(tmp_path):
    model = tools.build([STRIDED])
    model.metadata = [schema.MetadataT("OfflineMemoryAllocation", 0)]
    before = tools.write(model, tmp_path / "in.tflite")
    (node,) = legalize(before, "ethos-u55", tmp_path / "out.tflite")["nodes"]
    assert (node["status"], len(node["violations"])) == ("illegal", 1)
    assert "OfflineMemoryAllocation" in node["reason"]


def test_nodes_whose_meaning_is_in_doubt_are_findings(tmp_path):
    model = tools.build([STRIDED, LEGAL, LEGAL])
    graph = model.subgraphs[0]
    graph.tensors[1].quantization.scale = [0.1]
    graph.tensors[2].quantization.scale = [0.1, 0.2]
    model.operatorCodes.append(schema.OperatorCodeT(32, "MaxPoolingWithArgmax2D", 1, 32))
    graph.operators[2].opcodeIndex = 2
    report = check(tools.write(model, tmp_path / "in.tflite"), "ethos-u55")
    assert (report["ok"], report["summary"]) == (False, {"unknown": 3})
    for node, cause in zip(report["nodes"], ("equal", "per channel", "custom"), strict=True):
        assert cause in node["reason"]


def test_a_size_that_the_model_cannot_take_is_refused(tmp_path):
    model = tools.build([replace(LEGAL, dynamic=(1, 2))])
    with pytest.raises(PoolingError, match="does not fit the input 'x0', which is 1,\\?,\\?,2"):
        check(tools.write(model, tmp_path / "in.tflite"), "ethos-u55", shape=(1, 8, 8, 3))


@pytest.mark.parametrize(
    ("dtype", "value", "pads", "folds"),
    [
        ("float32", -np.inf, (1, 1), True),
        ("int8", -128, (1, 1), False),
        ("float32", 0, (1, 1), False),
        ("float32", -np.inf, (2, 0), False),
    ],
)
def test_a_pad_that_is_same_padding_is_folded_into_a_maximum(
    dtype, value, pads, folds, tmp_path, small
):
    model = tools.build([tools.Case(tools.MAX, (1, 11, 11, 4), (3, 3), (2, 2), dtype=dtype)])
    graph, case = model.subgraphs[0], tools.Case(tools.MAX, (1, 9, 9, 4), (1, 1), dtype=dtype)
    x, filler = (tools.build([case]).subgraphs[0].tensors[0] for _ in range(2))
    x.name, filler.name, filler.shape, filler.buffer = "input", "value", [1], 2
    graph.tensors += [x, schema.TensorT([4, 2], schema.TensorType.INT32, 1, "pads"), filler]
    constants = np.array([0, 0, *pads, *pads, 0, 0], "<i4"), np.array([value], dtype)
    model.buffers += [schema.BufferT(data=constant.view("u1")) for constant in constants]
    code = schema.BuiltinOperator.PADV2
    model.operatorCodes.append(schema.OperatorCodeT(code, None, 2, code))
    graph.operators.insert(0, schema.OperatorT(1, [2, 3, 4], [0]))
    graph.inputs = [2]
    path, out = tools.write(model, tmp_path / "in.tflite"), tmp_path / "out.tflite"
    assert legalize(path, small, out)["summary"] == {"rewritten" if folds else "legal": 1}
    assert len(tools.read(out).subgraphs[0].operators) == (1 if folds else 2)
    inputs = tools.inputs_for([case], np.random.default_rng(0))
    np.testing.assert_array_equal(tools.litert(out, inputs), tools.litert(path, inputs))
