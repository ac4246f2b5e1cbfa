"""--verify, --assume, --skip, --max-steps and --judge, and models in a download cache."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from poolsmith import PoolingError
from poolsmith.cli.main import main
from poolsmith.models import check, legalize
from poolsmith.models.formats import open_model
from poolsmith.models.judges import asking
from poolsmith.models.options import Options
from poolsmith.rewrite import load_target
from tests.models.onnx.onnx_tools import assert_same, normal, ort, save, statuses
from tests.models.tflite import tflite_tools as tools
from tests.models.tflite.tflite_tools import AVERAGE, MAX, Case
from tests.vendors.seeded_pools import Case as Pool
from tests.vendors.seeded_pools import model_of

NET = """g (float[N,2,24,24] x) => (float[N,2,24,24] y, float[N,2,1,1] z) {
    [spp] y = MaxPool<kernel_shape=[13,13], pads=[6,6,6,6]>(x)
    [head] z = GlobalAveragePool(x) }"""


@pytest.fixture
def net(tmp_path):
    return save(tmp_path, NET)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_skip_leaves_a_node_and_does_not_count_it(net, small, out):
    report = legalize(net, small, out, skip="spp")
    assert (statuses(report), report["ok"]) == (["skipped", "rewritten"], True)
    assert onnx.load(out, "protobuf").graph.node[0] == onnx.load(net).graph.node[0]
    assert check(net, small, skip=["spp", "head"])["ok"]
    with pytest.raises(PoolingError, match="unknown pool to skip 'sp'; did you mean spp"):
        check(net, small, skip="sp")


def test_growth_is_reported_and_capped(net, small, out):
    rewrites = [node["rewrite"] for node in legalize(net, small, out)["nodes"]]
    assert sum(r["operators"] for r in rewrites) == len(onnx.load(out, "protobuf").graph.node)
    assert 0 < out.stat().st_size - net.stat().st_size <= sum(r["bytes"] for r in rewrites)
    assert statuses(legalize(net, small, out, max_steps=2)) == ["rewritten"] * 2
    assert statuses(legalize(net, small, out, max_steps=1)) == ["illegal"] * 2


def test_verify_gives_each_outputs_largest_difference(net, small, out, tmp_path, capsys):
    np.save(data := tmp_path / "x.npy", x := 1000 * normal(3, 2, 24, 24))
    with pytest.raises(SystemExit) as exit:
        main(
            [
                "legalize",
                str(net),
                "--target",
                str(small),
                "-o",
                str(out),
                "--verify",
                "--data",
                str(data),
                "--json",
            ]
        )
    found = json.loads(capsys.readouterr().out)["verify"]
    y, z = found["outputs"]
    assert (exit.value.code, found["fault"], found["inputs"]) == (0, None, {"x": [3, 2, 24, 24]})
    assert (y["name"], y["largest_difference"]) == ("y", 0)
    assert 0 < z["largest_difference"] < 0.01
    assert z["largest_value"] == pytest.approx(abs(x.mean((2, 3))).max(), 1e-4)


def test_verify_catches_a_wrong_file(net, small, out, monkeypatch):
    from poolsmith.rewrite.onnx import nodes

    monkeypatch.setitem(nodes._OPERATORS, nodes.Max, "AveragePool")
    report = legalize(net, small, out, skip="head", verify=True)
    assert not report["ok"]
    assert "'y' differs" in report["verify"]["fault"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (np.zeros((1, 3, 24, 24)), r"shape 1,3,24,24, but the model takes float32 of shape \?,2"),
        ({"X": np.zeros(1)}, "did you mean x"),
        ("absent.npy", "No such file"),
        (__file__, "is not .npy or .npz"),
    ],
)
def test_bad_data_is_refused_before_anything_is_written(data, cause, net, small, out):
    with pytest.raises(PoolingError, match=cause):
        legalize(net, small, out, verify=True, data=data)
    assert not out.exists()


def test_weights_may_be_links_as_in_a_download_cache(tmp_path, small, out):
    twos = ",".join("2" * 81)
    text = f"""g (float[1,1,9,9] x) => (float[1,1,1,1] y) <float[1,1,9,9] w = {{{twos}}}> {{
        m = Mul(x, w) y = GlobalMaxPool(m) }}"""
    model = onnx.load(plain := save(tmp_path, text))
    model.graph.initializer[0].CopyFrom(
        onnx.numpy_helper.from_array(np.full((1, 1, 9, 9), 2, "f"), "w")
    )
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "1f"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    onnx.save(
        model,
        blobs / "aa.onnx",
        save_as_external_data=True,
        location="model.onnx_data",
        size_threshold=0,
    )
    (snapshot / "model.onnx").symlink_to("../../blobs/aa.onnx")
    (snapshot / "model.onnx_data").symlink_to((blobs / "model.onnx_data").rename(blobs / "bb"))
    assert legalize(snapshot / "model.onnx", small, out)["ok"]
    assert_same(plain, out, normal(1, 1, 9, 9))


STRIDED = Case(MAX, (1, 14, 14, 4), (5, 5), (4, 4), "SAME")


def test_assume_checks_a_float_model_as_it_will_be(tmp_path, out):
    cases = [
        Case(MAX, (1, 8, 8, 4), (2, 2), dtype="float32"),
        Case(**vars(STRIDED) | {"dtype": "float32"}),
    ]
    path = tools.write(tools.build(cases), tmp_path / "in.tflite")
    assert statuses(check(path, "ethos-u55")) == ["illegal"] * 2
    report = legalize(path, "ethos-u55", out, assume="int8", verify=True, judge=sys.executable)
    assert (statuses(report), report["ok"]) == (["legal", "rewritten"], True), report
    assert [r["outcome"] for r in report["nodes"][1]["judge"].values()] == ["cpu", "npu"]


def test_an_opset_past_the_targets_tools_is_noted_and_kept_from_the_judge(tmp_path):
    assert check(save(tmp_path, NET, 19), "rk3588")["notes"] == []
    path = save(tmp_path, NET, 20)
    report = check(path, "rk3588")
    assert not report["ok"]
    assert "load at most 19" in report["notes"][0]
    alone = open_model(path, Options()).isolated(0, None, load_target("rk3588"))
    assert onnx.load_from_string(alone).opset_import[0].version == 19


@pytest.mark.parametrize(
    ("opset", "pad"),
    [
        (10, "p = Pad<pads=[0,0,1,2,0,0,3,4]>(x)"),
        (17, "s = Constant<value_ints=[0,0,1,2,0,0,3,4]>() p = Pad(x, s)"),
    ],
)
def test_the_judge_sees_the_pad_that_a_compiler_folds_in(opset, pad, tmp_path):
    text = f"""g (float[1,8,20,20] x) => (float[1,8,16,18] y) {{
        {pad} y = AveragePool<kernel_shape=[9,9]>(p) }}"""
    model = open_model(save(tmp_path, text, opset), Options())
    alone = onnx.load_from_string(model.isolated(0, None, load_target("rk3588")))
    assert [node.op_type for node in alone.graph.node] == ["Conv", "Pad", "AveragePool", "Conv"]
    onnx.save(alone, tmp_path / "alone.onnx")
    assert ort(tmp_path / "alone.onnx", normal(1, 8, 20, 20))[0].shape == (1, 8, 16, 18)


def test_the_judges_verdict_wins(tmp_path, out):
    path = tools.write(
        tools.build([Case(AVERAGE, (1, 8, 8, 4), (4, 4)), STRIDED]), tmp_path / "in.tflite"
    )
    wrong = tmp_path / "wrong.toml"
    wrong.write_text(
        'version = 1\nextends = "ethos-u55"\nsource = "a test"\n'
        '[[limit]]\nmeasure = "kernel"\nmax = 3\nwhen = { reduction = "average" }\n'
        '[[limit]]\nmeasure = "stride_taken"\nmax = 9\nwhen = { padding = ["same", "explicit"] }\n'
        '[[limit]]\nmeasure = "stride_taken"\nmax = 9\n'
        "when = { in_rewrite = true, windows = { min = 5 } }\n"
    )
    assert [status == "legal" for status in statuses(check(path, wrong))] == [False, True]
    report = legalize(path, wrong, out, judge=sys.executable, allow_error=1)
    assert (statuses(report), report["ok"]) == (["legal", "illegal"], False)
    assert out.read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (None, "does not exist"),
        ("exit 0", "it said nothing"),
        (
            "echo no module named rknn >&2; kill -SEGV $$",
            "ended without an answer: no module named rknn",
        ),
        ('echo \'{"verdict": "fine"}\'; sleep 30', "cannot be read"),
        ("sleep 30", "gave no answer in 1 s"),
    ],
)
def test_a_judge_that_fails_is_never_a_pass(script, cause, tmp_path, out, monkeypatch):
    monkeypatch.setattr(asking, "SECONDS", 1 if "no answer" in cause else 20)
    monkeypatch.setattr(asking, "_GRACE", 0)
    path, python = tools.write(tools.build([STRIDED]), tmp_path / "in.tflite"), tmp_path / "python"
    if script:
        python.write_text(f"#!/bin/sh\n{script}\n")
        python.chmod(0o755)
    with pytest.raises(PoolingError, match=cause):
        legalize(path, "ethos-u55", out, judge=python)
    assert not out.exists()


@pytest.mark.parametrize("victim", ["x.npy", "small.toml", "in.onnx", "link"])
def test_no_input_is_overwritten(victim, net, small, tmp_path):
    np.save(data := tmp_path / "x.npy", normal(1, 2, 24, 24))
    (tmp_path / "link").symlink_to(data)
    before = (tmp_path / victim).read_bytes()
    with pytest.raises(PoolingError, match="which is kept"):
        legalize(net, small, tmp_path / victim, verify=True, data=data)
    assert (tmp_path / victim).read_bytes() == before


@pytest.mark.parametrize(
    ("kind", "last", "fault"),
    [
        ("seq(float[?,?,?,?])", "z = SequenceConstruct(y, y)", None),
        ("float[?,?,?,?]", "a = Abs(y) n = Neg(a) z = Log(n)", "'z' has no finite number"),
        ("string[?,?,?,?]", "z = Cast<to=8>(y)", "'z' has no finite number"),
    ],
)
def test_verify_needs_numbers_in_every_output(kind, last, fault, tmp_path, small, out):
    text = f"""g (float[1,2,12,12] x) => (float[1,2,4,4] y, {kind} z) {{
        y = MaxPool<kernel_shape=[9,9]>(x) {last} }}"""
    report = legalize(save(tmp_path, text), small, out, verify=True)
    assert report["ok"] == (fault is None)
    assert [output["compared"] for output in report["verify"]["outputs"]] == [
        32,
        0 if fault else 64,
    ]
    assert fault is None or fault in report["verify"]["fault"]


@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
def test_damaged_data_is_refused(name, net, small, out, tmp_path):
    write, data = np.save if name == "x.npy" else np.savez_compressed, tmp_path / name
    write(data, normal(1, 2, 24, 24))
    data.write_bytes(data.read_bytes()[:60] + b"\xff" * 30 + data.read_bytes()[90:])
    with pytest.raises(PoolingError, match="it is damaged"):
        legalize(net, small, out, verify=True, data=data)


@pytest.mark.parametrize("judge", ["./python", Path("python")])
def test_a_judge_in_the_current_folder_is_the_one_that_runs(judge, net, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("python").write_text("#!/bin/sh\necho 'this one ran' >&2\n")
    Path("python").chmod(0o700)
    with pytest.raises(PoolingError, match="this one ran"):
        check(net, "qnn-htp", judge=judge)


def test_weights_land_beside_the_file_that_the_output_links_to(tmp_path, small):
    model = model_of(Pool("MaxPool", [1, 8, 12, 12], {"kernel_shape": [9, 9]}))
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    (tmp_path / "models").mkdir()
    (link := tmp_path / "link.onnx").symlink_to("models/real.onnx")
    assert legalize(path, small, link, verify=True)["ok"]
    assert_same(path, tmp_path / "models/real.onnx", normal(1, 8, 12, 12))
