"""Model files, as far as they can be checked without the vendor's libraries."""

import hashlib
import struct
from dataclasses import replace

import pytest

import poolsmith as ps
from poolsmith import npu
from poolsmith.npu.chip import chip_names, load_chip
from poolsmith.npu.commands import Global, Wait
from poolsmith.npu.cvitek.encoder import command_buffers
from poolsmith.npu.cvitek.fields import DMA, ENCODINGS
from tests.npu.support import TINY, tile

POOL, SHAPE = ps.parse("max_pool(2)"), (1, 3, 8, 8)


@pytest.mark.parametrize("chip", chip_names())
def test_tile_and_save_write_one_model(tmp_path, chip):
    assert tile(POOL, "--shape", "1,3,8,8", "--chip", chip, "-o", tmp_path / "a.cvimodel") == 0
    npu.compile(POOL, SHAPE, chip=chip).save(tmp_path / "b.CVIMODEL")
    data = (tmp_path / "a.cvimodel").read_bytes()
    assert data == (tmp_path / "b.CVIMODEL").read_bytes()
    magic, size, digest, name = struct.unpack_from("<8sI2x16s16s", data)
    assert (magic, name.rstrip(b"\0").decode()) == (b"CviModel", chip)
    assert digest == hashlib.md5(data[48:]).digest()
    assert len(data) == 48 + size + 72 + 120 + 72


@pytest.mark.parametrize("layout", [DMA, *(e.compute for e in ENCODINGS.values())])
def test_fields_lie_apart_within_their_descriptor(layout):
    bits = [
        bit for first, width in set(layout.fields.values()) for bit in range(first, first + width)
    ]
    assert len(set(bits)) == len(bits)
    assert max(bits) < 8 * layout.size


def test_each_buffer_numbers_its_commands_afresh():
    program = npu.compile(POOL, SHAPE)
    twice = (*program.commands, Wait("yield"), *program.commands)
    first, second = command_buffers(twice, (*program.inputs, program.output), ENCODINGS["cv183x"])
    assert first == second


def test_a_users_chip_has_no_encoding(tmp_path, capsys):
    (path := tmp_path / "pool.cvimodel").write_bytes(b"old")
    assert tile(POOL, "--shape", "1,3,8,8", "--chip", TINY, "-o", path) == 2
    assert "tiny is a chip file of your own, which has no encoding" in capsys.readouterr().err
    with pytest.raises(ps.PoolingError, match="no encoding"):
        npu.compile(POOL, SHAPE, chip=replace(load_chip("cv181x"), lanes=4)).save(path)
    assert path.read_bytes() == b"old"


def test_an_empty_array_makes_no_model(tmp_path):
    with pytest.raises(ps.PoolingError, match="x has 0 bytes"):
        npu.compile(POOL, (0, 3, 8, 8)).save(tmp_path / "pool.cvimodel")


def test_an_edited_program_is_checked_before_it_is_written(tmp_path):
    program = npu.compile(POOL, SHAPE)
    load, wait, pool, *rest = program.commands
    straddling = replace(rest[1], memory=Global(184, rest[1].memory.strides))
    edits = {
        r"command 3 \(maxpool\): .*stride is 16": (
            load,
            wait,
            replace(pool, stride=(16, 2)),
            *rest,
        ),
        "within one of its arrays": (*program.commands, straddling),
        "no wait between them": (load, pool, *rest),
    }
    for message, commands in edits.items():
        with pytest.raises(ps.PoolingError, match=message):
            replace(program, commands=commands).save(tmp_path / "pool.cvimodel")
    assert not list(tmp_path.iterdir())


def test_a_model_does_not_load_again(tmp_path):
    npu.compile(POOL, SHAPE).save(path := tmp_path / "pool.cvimodel")
    with pytest.raises(ps.PoolingError, match="only JSON loads again"):
        npu.load(path)


@pytest.mark.parametrize("scale", [1e-40, 1e40])
def test_a_scale_past_float32_is_refused(tmp_path, scale):
    program = npu.compile(ps.parse("max_pool(2)"), (4, 4), input_quant=ps.Quant(scale))
    with pytest.raises(ps.PoolingError, match="x's scale"):
        program.save(tmp_path / "pool.cvimodel")


def test_a_model_that_cannot_exist_is_refused_before_it_is_simulated(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("poolsmith.npu.verify.verified", None)
    assert tile(POOL, "--shape", "1,3,8,8", "--chip", TINY, "-o", tmp_path / "pool.cvimodel") == 2
    assert "no encoding" in capsys.readouterr().err
