"""Chip files, saved programs and the `tile` command."""

import io
import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import poolsmith as ps
from poolsmith import npu
from poolsmith.npu.chip import chip_names, load_chip
from poolsmith.npu.verify import seeded_inputs
from poolsmith.report import tiling_plot
from tests.npu.support import TINY, tile

CHIP = "version = 1\nlanes = 4\nlane_bytes = 4096\n"


def test_the_family():
    chips = {name: load_chip(name) for name in chip_names()}
    assert {name: (chip.lanes, chip.limits.stride) for name, chip in chips.items()} == {
        "cv180x": (2, 31),
        "cv181x": (8, 31),
        "cv182x": (8, 31),
        "cv183x": (32, 15),
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_users_chip_is_named_after_its_file(tmp_path, encoding):
    (path := tmp_path / "mine.toml").write_text(CHIP, encoding, newline="\r\n")
    chip = load_chip(path)
    assert (chip.name, chip.lanes, chip.limits.pad) == ("mine", 4, 15)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs version = 1; it has none"),
        (CHIP.replace("= 1", "= 2"), "needs version = 1; it has 2"),
        ("version = 1\nlanes = 4", "needs lane_bytes; it has lanes$"),
        (CHIP + "lanes = 5\n", "line 4"),
        (CHIP + "bank = 2", "did you mean banks"),
        (CHIP + "limits = 3", "limits=3: must be a table"),
        (CHIP + "[limits]\nstride = 0", "limits.stride=0: must be at least 1"),
        (CHIP + "[limits]\nshift = 64", "limits.shift=64: must be at most 47"),
        (CHIP + "[costs]\ndma_setup = '1'", "costs.dma_setup='1': must be an integer"),
        (CHIP + "unit_bytes = 24", "4096: must be a multiple of unit_bytes"),
        (CHIP.replace("4096", str(2**40)), "must be at most"),
        (CHIP + "# \udcff", "UTF-8"),
        (CHIP + "name = ''", "name='': must be one line of text"),
        (CHIP + 'name = "\\u001b[2J"', "without control characters"),
    ],
)
def test_a_bad_chip_file(tmp_path, text, message):
    (path := tmp_path / "bad.toml").write_text(text, errors="surrogateescape")
    with pytest.raises(ps.PoolingError, match=f"bad.toml: .*{message}"):
        load_chip(path)


def test_a_chip_may_be_named_in_any_script(tmp_path):
    name = "تراشه\u200cی من"  # Persian spelling needs the zero-width non-joiner
    (path := tmp_path / "mine.toml").write_text(f"{CHIP}name = '{name}'", "utf-8")
    assert load_chip(path).name == name


def test_missing_files(tmp_path):
    with pytest.raises(ps.PoolingError, match="cannot read the chip file"):
        load_chip(tmp_path / "absent.toml")
    with pytest.raises(ps.PoolingError, match="cannot read the program"):
        npu.load(tmp_path / "absent.json")


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
@pytest.mark.parametrize("text", ["cvitek.PoolMask(3)", "avg_pool(3)", "cvitek.UnPooling(2, 9, 9)"])
def test_a_saved_program_comes_back_whole(tmp_path, text, dtype):
    program = npu.compile(ps.parse(text), (1, 5, 20, 30), chip=TINY, dtype=dtype)
    program.save(path := tmp_path / "program.json")
    assert json.loads(path.read_text(), parse_constant=pytest.fail)["version"] == 3
    loaded, inputs = npu.load(path), seeded_inputs(program, 0)
    assert (loaded, str(loaded)) == (program, str(program))
    assert loaded.run(*inputs).tobytes() == program.run(*inputs).tobytes()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 3', '"version": 4', "needs version = 1 or 2 or 3; it has 4"),
        ("]}\n", "", "line"),
        ('"maxpool"', '"minpool"', r"commands\[2\].op 'minpool'"),
        ('"kernel": [2, 2]', '"kernel": [2]', r"commands\[2\].kernel=\[2\]: must have 2 entries"),
        ('"kernel": [2, 2], ', "", r"needs commands\[2\].kernel"),
        ('"shift": 0,', '"shift": null,', "must be an integer"),
        ('{"op": "wait"},', "", "no wait between them"),
    ],
)
def test_an_edited_program(tmp_path, old, new, message):
    program = npu.compile(ps.parse("max_pool(2)"), (1, 3, 4, 4))
    program.save(path := tmp_path / "program.json")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ps.PoolingError, match=message):
        npu.load(path).run(*seeded_inputs(program, 0))


def test_the_listing():
    assert str(npu.compile(ps.parse("max_pool(2)"), (1, 3, 4, 6))).splitlines() == [
        "# max_pool(2) on cv183x",
        "# G0x00000000 x: int8[1, 3, 4, 6]",
        "# G0x00000050 y: int8[1, 3, 2, 3]",
        "# L0x0000 input[0]: 32 bytes a lane",
        "# L0x0020 output[0]: 16 bytes a lane",
        "    1 load    L0x0000 int8[1x3x4x6](0,32,6,1) <- G0x00000000(0,24,6)",
        "    2 wait",
        "    3 maxpool L0x0020 int8[1x3x2x3](0,16,3,1) <- L0x0000 int8[1x3x4x6](0,32,6,1) "
        "kernel=2x2 stride=2,2 pads=0,0,0,0",
        "    4 wait",
        "    5 store   G0x00000050(0,6,3) <- L0x0020 int8[1x3x2x3](0,16,3,1)",
        "    6 wait",
    ]


def test_tile_reports_draws_and_saves(tmp_path, capsys):
    picture, saved = tmp_path / "tiles.png", tmp_path / "program.json"
    options = ("--chip", TINY, "--json", "--listing", "--plot", picture, "-o", saved)
    assert tile("max_pool(3, 2, 1)", "--shape", "1,5,40,40", *options) == 0
    report, program = json.loads(capsys.readouterr().out), npu.load(saved)
    assert report["verified"] is True
    assert report["tiles"] == sum(command.op == "maxpool" for command in program.commands) > 1
    assert report["dma_bytes"] > report["minimum_dma_bytes"] == 5 * (40 * 40 + 20 * 20)
    assert 0 < report["peak_bytes_per_lane"] <= 1024
    with Image.open(picture) as image:
        assert len(image.getcolors(2**24)) > 10


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("max_pool(2)", (1, 5, 30, 20)),
        ("global_max_pool()", (1, 9, 24, 24)),  # single-buffered
        ("cvitek.PoolMax2D(2, 2, padding_t=60)", (1, 3, 20, 20)),  # the first tiles load nothing
    ],
)
def test_the_timeline_follows_each_tile_through_its_stages(text, shape):
    program = npu.compile(ps.parse(text), shape, chip=TINY)
    spans = {(span.stage, span.tile): span for span in tiling_plot._spans(program)}
    runs = itertools.product(*program.halos)
    for number, halo in enumerate(runs):
        stages = ["load"] * all(stop > start for start, stop in halo) + ["compute", "store"]
        times = [time for stage in stages for time in spans.pop((stage, number))[2:]]
        assert times == sorted(times)
    assert not spans
    assert times[-1] == program.cycles


def test_a_name_that_the_terminal_cannot_encode_is_escaped(tmp_path, monkeypatch):
    (path := tmp_path / "mine.toml").write_text(f"{CHIP}name = 'Zoë'", "utf-8")
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert tile("max_pool(2)", "--shape", "1,3,8,8", "--chip", path) == 0
    terminal.seek(0)
    assert terminal.readline() == "max_pool(2) on Zo\\xeb\n"


def test_tile_out_of_memory_gets_one_line(capsys, monkeypatch):
    monkeypatch.setattr("poolsmith.npu.verify.seeded_inputs", lambda *_: np.empty(2**62, np.int8))
    assert tile("max_pool(2)", "--shape", "1,3,8,8") == 2
    assert capsys.readouterr().err.startswith("poolsmith: out of memory: Unable to allocate")


def test_tile_states_an_averages_error(capsys):
    assert tile("avg_pool(3)", "--shape", "1,3,30,30", "--input-quant", "0.1,-3") == 0
    assert "1 step for any input" in capsys.readouterr().out


def test_tile_fails_a_program_that_breaks_its_word(capsys, monkeypatch):
    honest = npu.compile
    monkeypatch.setattr(npu, "compile", lambda *a, **k: replace(honest(*a, **k), max_error=0))
    assert tile("avg_pool(2)", "--shape", "1,3,30,30") == 1
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.parametrize(
    "option", [("--chip", "z80"), ("--dtype", "uint8"), ("--seed", "-1"), ("--plot", "tiles.doc")]
)
def test_tile_refuses_in_one_line(capsys, option):
    assert tile("max_pool(2)", "--shape", "1,3,8,8", *option) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)


def test_tile_keeps_its_chip_file(tmp_path, capsys):
    (chip := tmp_path / "chip.toml").write_bytes(TINY.read_bytes())
    assert tile("max_pool(2)", "--shape", "1,4,8,8", "--chip", chip, "-o", chip) == 2
    assert "it holds the chip" in capsys.readouterr().err
    assert chip.read_bytes() == TINY.read_bytes()


def test_a_chips_name_stays_text_in_its_plot(tmp_path):
    import matplotlib

    (chip := tmp_path / r"$\frac$ 5.toml").write_text("version = 1\nlanes = 4\nlane_bytes = 8192")
    options = "--chip", chip, "--plot", tmp_path / "tiles.svg"
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert tile("max_pool(2)", "--shape", "1,4,8,8", *options) == 0
    assert r"$\frac$ 5" in (tmp_path / "tiles.svg").read_text()
