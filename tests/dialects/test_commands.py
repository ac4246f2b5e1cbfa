"""`poolsmith explain` and `poolsmith translate`."""

import re

import pytest
from PIL import Image

import poolsmith as ps
from poolsmith.cli.main import main

DRIVER = "./bin/MIOpenDriver poolfp16 --input 2x3x8x8,NHWC -y 2 -x 2 -v 2 -u 2"


@pytest.fixture
def run(capsys):
    """Runs a command that must end with `status`, and returns all that it printed."""

    def run(*args, status=0):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, args)))
        printed = capsys.readouterr()
        assert ended.value.code == status, printed.err
        return printed.err if status else printed.out

    return run


def survey(printed):
    """Each dialect's mark, output size and whether a translation exists."""
    rows = re.findall(r"^ (\w+) +([-=~!?x]) [a-zA-Z ]+? +([\dx-]+) +(yes|no) *$", printed, re.M)
    return {dialect: tuple(rest) for dialect, *rest in rows}


def test_explain_shows_windows_divisors_and_differences(run):
    printed = run("explain", "torch.avg_pool2d(2, 2, 1, ceil_mode=True)", "--shape", "1,1,5,5")
    assert "float32 (1, 1, 3, 3)" in printed
    assert "axis 3 (W): 5 cells -> 3; kernel 2, stride 2, padding (1, 1)" in printed
    assert re.search(r"^ 0 +-1\.\.0 +0 +2 *$", printed, re.M)
    found = survey(printed)
    assert len(found) == 10
    assert found["onnx"] == ("=", "3x3", "yes")
    assert found["paddle"] == ("!", "4x4", "yes")
    assert found["tosa"] == ("x", "-", "no")


def test_explain_calls_nothing_equal_to_an_unconfirmed_result(run):
    average = "rknpu.POOL(pool_type='POOLING_AVG', ksize=3, pad=1)"
    found = survey(run("explain", average, "--shape", "1,1,5,5"))
    assert set(found.values()) == {("?", "5x5", "no")}


def test_a_driver_line_supplies_the_shape_and_type(run):
    printed = run("explain", DRIVER)
    assert "float16 (2, 4, 4, 3)" in printed
    assert "HIP: 672 bytes reported, 1056 sufficient" in printed
    printed = run("translate", DRIVER, "--to", "torch")
    assert ps.parse(printed) == ps.parse("torch.max_pool2d([2, 2], [2, 2])")
    assert "# takes shape 2,3,8,8\n# may differ in NaN" in printed


@pytest.mark.parametrize(
    ("operator", "shape"),
    [
        ("torch.adaptive_avg_pool1d(100000)", "1,1,4"),
        ("max_pool(3, 2, 1, dilation=2)", "1000000000,1000000000"),
        ("cvitek.PoolMask(2)", "1,1,5,5"),
        ("acl.Pooling3dLayer('L2', 2, 3, 1, round_type='CEIL')", "1,4,4,40,1"),
    ],
)
def test_the_picture_is_drawn(run, tmp_path, operator, shape):
    run("explain", operator, "--shape", shape, "--plot", tmp_path / "windows.png")
    with Image.open(tmp_path / "windows.png") as picture:
        colours = {colour for _, colour in picture.convert("RGB").getcolors(2**24)}
    assert (0x2B, 0x6C, 0xB0) in colours  # a window's frame


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        ("translate max_pool(3,2,1) --to tflite --shape 8,8", 1, "output cell (0, 0) reads"),
        ("translate max_pool(2) --to onx --shape 8,8", 2, "did you mean onnx"),
        ("translate max_pool(2) --to onnx --shape 8,8 --input-quant 0", 2, "positive and finite"),
        ("explain max_pool(2)", 2, "--shape is needed"),
        ("explain max_pool(2) --shape 8,-8", 2, "must be lengths"),
        ("explain max_pool(2) --shape 8,8 --plot windows.txt", 2, "valid: .png"),
        ("explain max_unpool(4) --shape 2,2 --plot windows.png", 2, "no table of windows"),
    ],
)
def test_refusals(run, tmp_path, monkeypatch, args, status, message):
    monkeypatch.chdir(tmp_path)
    assert message in run(*args.split(), status=status)
    assert not list(tmp_path.iterdir())
