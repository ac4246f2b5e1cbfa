"""Every release's interface still holds, and the files that it stored still open.

`python -m tests.released.test_released FOLDER` records the installed package as a release.
"""

import contextlib
import copy
import inspect
import io
import json
import pickle
import pickletools
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import poolsmith as ps
from poolsmith.cli.main import main

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/interface.json"))
MODULES = [
    "poolsmith",
    "poolsmith.models",
    "poolsmith.npu",
    "poolsmith.torch",
    "poolsmith.torch.functional",
    "poolsmith.torch.nn",
]
METHODS = [
    "__call__",
    "reference",
    "backward",
    "output_shape",
    "translate",
    "lower",
    "workspace_size",
]
PROGRAM_FIELDS = [
    "commands",
    "buffers",
    "tiles",
    "peak_bytes_per_lane",
    "dma_bytes",
    "minimum_dma_bytes",
    "cycles",
    "max_error",
]
# Defaults that were changed because users gain. The changelog gives each one's upgrade step.
CHANGED_DEFAULTS = {"poolsmith.avg_pool count_include_pad"}
X = (np.arange(2 * 4 * 11 * 13) * 37 % 251 - 125).reshape(2, 4, 11, 13)
NET = """<ir_version: 9, opset_import: ["" : 19]>
net (float[1,8,28,28] x) => (float[1,8,28,28] y) {
    y = AveragePool<kernel_shape=[5,5], pads=[2,2,2,2]>(x) }"""
WRITTEN = {
    "half.ome.tif": "avg_pool(2)",
    "half.zarr": "avg_pool(2)",
    "gaps.ome.tif": "min_pool(2,nodata=0)",
}
COMMANDS = [
    "run max_pool(2) x.npy -o y.npy --indices i.npy --layout NCHW",
    "run avg_pool(2) x.npy -o y.npy --input-quant 0.5,1 --output-quant 0.25",
    "explain onnx.GlobalMaxPool() --shape 1,1,5,5 --dtype int8",
    "translate torch.max_pool2d(2) --to tflite --shape 1,3,8,8",
    "targets --json",
    "legalize net.onnx --target portable -o out.onnx --shape x=1,8,28,28 --allow-error 0 --json",
    "tile max_pool(2) --shape 1,8,20,20 --chip cv181x --seed 1 --listing -o p.json",
    "compile max_pool(2) --shape 1,2,8,8 --dtype float32 --triple x86_64-linux-gnu "
    "--cpu x86-64-v3 --name f -o c --emit asm",
    "bench tiny --suite scaling --threads 1 --rounds 1 --json b.json",
    "run min_pool(2,nodata=0,axis=(2,3)) x.npy -o y.ome.tif --raw --layout ZCYX",
    "pyramid y.ome.tif -o y.zarr --levels 2 --method max --nodata 0 --series 0 --zarr-format 2",
    "legalize net.onnx --target rk3566 -o out.onnx --reading spec --max-steps 9 --verify --json",
    "tile max_pool(2) --shape 1,8,20,20 --chip cv181x -o p.cvimodel",
    "compile max_pool(2) --shape 1,2,8,8 --dtype float16 --triple nvptx64-nvidia-cuda --cpu sm_90 "
    "--indices --backward -o c",
]


def parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def interface():
    found = {
        f"operator.{name}": parameters(getattr(ps.parse("max_pool(2)"), name)) for name in METHODS
    }
    for module in map(import_module, MODULES):
        for name in module.__all__:
            thing = getattr(module, name)
            plain = inspect.isfunction(thing) or name == "Quant"
            found[f"{module.__name__}.{name}"] = parameters(thing) if plain else []
    return found


def keys(report):
    return sorted([*report, *(f"nodes.{key}" for key in report.get("nodes", [{}])[0])])


def cli(line):
    with contextlib.redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit) as ended:
        main(line.split())
    assert not ended.value.code, line
    return printed.getvalue()


def write_inputs():
    np.save("x.npy", X.astype("int8"))
    onnx.save(onnx.parser.parse_model(NET), "net.onnx")


def observed(release):
    """What the release's files give when they are opened now."""
    op, model = ps.parse("max_pool(3, 2, 1)"), torch.load(release / "model.pt", weights_only=False)
    program, graph = (
        ps.npu.load(release / "program.json"),
        op.lower(release / "target.toml", X.shape),
    )
    for name in PROGRAM_FIELDS:
        getattr(program, name)
    for name in ("grade", "rules", "steps"):
        getattr(graph, name)
    onnx.checker.check_model(graph.to_onnx(opset=21))
    operators = pickle.loads((release / "operators.pkl").read_bytes())
    arrays = {
        "program": program.run(X.astype("int8")),
        "chip": ps.npu.compile(op, X.shape, chip=release / "chip.toml").run(X.astype("int8")),
        "target": graph(X.astype("f")),
        "model": model(torch.tensor(X, dtype=torch.float32)).detach().numpy(),
        **{f"operator {n}": operator(X.astype("f")) for n, operator in enumerate(operators)},
    }
    for path in sorted(release.glob("written/*")):
        level = path / "1" if path.name == "pyramid.zarr" else path
        cli(f"run max_pool(1) {level} -o opened.npy")
        arrays[path.name] = np.load("opened.npy")
    reports = {
        "check": keys(ps.models.check("net.onnx", release / "target.toml")),
        "tile": keys(json.loads(cli("tile max_pool(2) --shape 1,8,20,20 --json"))),
    }
    return arrays, reports


def record(release):
    """The release's folder must already hold a target.toml and chip.toml."""
    ps.npu.compile(ps.parse("avg_pool(3, 2, 'same')"), X.shape, chip="cv181x").save(
        release / "program.json"
    )
    layers = [torch.nn.MaxPool2d(2), torch.nn.AvgPool2d(3, 1, 1), torch.nn.AdaptiveMaxPool2d(3)]
    for_gpu = torch.nn.Sequential(torch.nn.MaxPool2d(2, 1), torch.nn.AdaptiveAvgPool2d(2))
    model = torch.nn.Sequential(
        ps.torch.accelerate(torch.nn.Sequential(*layers)),
        ps.torch.accelerate(for_gpu, gpu=True),
        ps.torch.exportable(torch.nn.Sequential(torch.nn.AvgPool2d(2, 1, 1))),
    )
    torch.save(model, release / "model.pt")
    texts = [
        "max_pool(3, 2)",
        "torch.avg_pool2d(3, 2, 1)",
        "onnx.LpPool(kernel_shape=[2, 2])",
        "miopen.Pooling('max', 2)",
        "min_pool(2, nodata=12)",
        "sum_pool(3, axis=1, dtype='float64')",
        "avg_pool(2, skipna=True, layout='TCYX')",
        "avg_pool(3, 1, 'same')",
    ]
    translation = ps.parse("torch.avg_pool2d(3, 2, 1)").translate("onnx", X.shape)
    (release / "operators.pkl").write_bytes(pickle.dumps([*map(ps.parse, texts), translation]))
    (written := release / "written").mkdir(exist_ok=True)
    for name, text in WRITTEN.items():
        cli(f"run {text} x.npy --layout CZYX -o {written / name}")
    cli(f"pyramid x.npy --layout CZYX --levels 2 -o {written / 'pyramid.zarr'}")
    arrays, reports = observed(release)
    np.savez_compressed(release / "results.npz", **arrays)
    lines = ",\n".join(
        f" {json.dumps(name)}: {json.dumps(value)}" for name, value in interface().items()
    )
    (release / "interface.json").write_text(f"{{\n{lines}\n}}\n")
    (release / "reports.json").write_text(json.dumps(reports) + "\n")


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs()


def test_the_command_lines_are_kept(inputs):
    for line in COMMANDS:
        cli(line)
    assert np.load("y.npy").shape == (2, 4, 5, 6)


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_the_interface_is_kept(release):
    now = interface()
    for name, before in json.loads((release / "interface.json").read_text()).items():
        assert name in now, f"{name} is gone"
        after = {p[0]: (place, p) for place, p in enumerate(now[name])}
        for place, (parameter, kind, default) in enumerate(before):
            assert parameter in after, f"{name} lost {parameter}"
            moved, (_, _, new_default) = after.pop(parameter)
            assert kind == "KEYWORD_ONLY" or moved == place, f"{name} moved {parameter}"
            kept = default in (None, new_default) or f"{name} {parameter}" in CHANGED_DEFAULTS
            assert kept, f"{name} changed the default of {parameter}"
        for _, (parameter, kind, default) in after.values():
            assert default or kind.startswith("VAR") or not before, f"{name} now needs {parameter}"


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_stored_files_give_the_same_results(release, inputs):
    arrays, reports = observed(release)
    for name, want in np.load(release / "results.npz").items():
        np.testing.assert_allclose(arrays[name], want, rtol=1e-5, atol=1e-4, err_msg=name)
    for name, before in json.loads((release / "reports.json").read_text()).items():
        assert set(before) <= set(reports[name]), (
            f"the {name} report lost {set(before) - set(reports[name])}"
        )


def test_a_pickled_translation_keeps_its_scales():
    stored = pickle.loads((HERE / "20f16f5" / "translation.pkl").read_bytes())
    x, scales = (
        X.astype("int8"),
        {"input_quant": ps.Quant(0.5, 3), "output_quant": ps.Quant(0.25, -1)},
    )
    for translation in (stored, pickle.loads(pickle.dumps(stored))):
        np.testing.assert_array_equal(translation(x), ps.parse("max_pool(3, 2)")(x, **scales))


def test_an_average_stored_with_the_old_default_still_counts_its_padding():
    counting = ps.parse("avg_pool(3, 1, 'same', count_include_pad=True)")
    assert pickle.loads((HERE / "a7170cc" / "operators.pkl").read_bytes())[7] == counting
    assert ps.parse(ps.npu.load(HERE / "a7170cc" / "program.json").operator) == ps.parse(
        "avg_pool(3, 2, 'same', count_include_pad=True)"
    )


def test_one_stored_today_keeps_todays_default(tmp_path):
    op = ps.parse("avg_pool(3, 2, 'same')")
    ps.npu.compile(op, X.shape).save(tmp_path / "p.json")
    assert (
        pickle.loads(pickle.dumps(op)) == op == ps.parse(ps.npu.load(tmp_path / "p.json").operator)
    )


def names_in(thing):
    """poolsmith's names in a pickle. The oldest protocols spell each in one instruction."""
    steps = pickletools.genops(pickle.dumps(thing, protocol=2))
    names = {name.replace(" ", ".") for step, name, _ in steps if step.name == "GLOBAL"}
    return {name for name in names if name.startswith("poolsmith")}


def test_new_pickles_hold_only_public_names():
    op, quant = ps.parse("max_pool(2)"), ps.Quant(0.5)
    translation = op.translate("onnx", X.shape, dtype="int8", input_quant=quant)
    assert names_in([op, translation, quant]) == {"poolsmith.Operator", "poolsmith.Quant"}


class Named(torch.nn.MaxPool2d):
    pass


def test_new_pickles_of_modules_do_too():
    model = torch.nn.Sequential(
        ps.torch.accelerate(Named(2)),
        ps.torch.accelerate(torch.nn.AvgPool2d(2), gpu=True),
        ps.torch.exportable(ps.torch.accelerate(torch.nn.MaxPool2d(2))),
    )
    public = "accelerate", "exportable", "nn.AvgPool2d", "nn.MaxPool2d"
    assert names_in(model) == {f"poolsmith.torch.{name}" for name in public}
    x = torch.tensor(X, dtype=torch.float32)
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert (
            list(map(type, twin)) == list(map(type, model)) == [type(copy.copy(m)) for m in model]
        )
        assert torch.equal(twin(x), model(x))


@pytest.mark.parametrize("gpu", ["", "I01\n"])
def test_an_old_pickle_of_an_accelerated_subclass_opens(gpu):
    text = f"cpoolsmith.torch._accelerate\n_new_accelerated\n(c{__name__}\nNamed\n{gpu}tR."
    assert type(pickle.loads(text.encode())) is type(ps.torch.accelerate(Named(2), gpu=bool(gpu)))


def test_a_pickle_from_a_later_release_is_refused():
    later = ps.parse("max_pool(2)").__getstate__() | {"version": 99}
    with pytest.raises(ps.PoolingError, match=r"version 99.*upgrade"):
        object.__new__(ps.Operator).__setstate__(later)


if __name__ == "__main__":
    destination = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_inputs()
        record(destination)
