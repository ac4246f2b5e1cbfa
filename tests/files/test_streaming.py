"""Zarr stores and .npy files in blocks, and what a failed run leaves behind."""

import resource
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import zarr
from PIL import Image

import poolsmith as ps
from poolsmith.api.operator import describe
from poolsmith.files import blocks
from poolsmith.files.formats import stores
from poolsmith.files.run import job
from tests.files.support import contents, noise

X = noise((21, 30, 26), "int16")
VOLUME = "--layout DHW"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that small files take the road of large ones."""
    monkeypatch.setattr(job, "STREAMING_BYTES", 100)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 4000)
    monkeypatch.setattr(blocks, "_SMALL_CHUNK_BYTES", 500)


def save(name, x=X, chunks=(8, 16, 12), **options):
    if name.endswith(".npy"):
        np.save(name, x)
    else:
        zarr.create_array(name, data=x, chunks=chunks, **options)


def load(name):
    return np.load(name) if name.endswith(".npy") else zarr.open_array(name, mode="r")[...]


@pytest.mark.parametrize("output", ["y.npy", "y.zarr"])
@pytest.mark.parametrize("source", ["x.npy", "fortran.npy", "x.zarr"])
@pytest.mark.parametrize(
    "operator", ["avg_pool(3, 2, 2", "adaptive_max_pool([9, 2, 11]", "global_avg_pool("]
)
def test_streamed_equals_in_memory(run, operator, source, output):
    save(source, X.astype(">i2", order="F") if source == "fortran.npy" else X)
    printed = run(f"{operator})", f"{source} {VOLUME} -o {output}")
    assert "100%" in printed.err
    wanted = ps.parse(f"{operator}{'' if operator[-1] == '(' else ','} layout='DHW')")(X)
    np.testing.assert_array_equal(load(output), wanted, strict=True)


@pytest.mark.parametrize("source", ["x.npy", "x.zarr"])
def test_another_dialect_streams_with_its_own_indices(run, source):
    save(source)
    operator = "tensorflow.max_pool_with_argmax(3, 2, 'SAME')"
    run(operator, f"{source} --layout CHW -o y.zarr --indices i.npy")
    wanted = ps.parse(operator)(X.transpose(1, 2, 0)[None])
    for name, array in zip(("y.zarr", "i.npy"), wanted, strict=True):
        np.testing.assert_array_equal(load(name), array[0].transpose(2, 0, 1), strict=True)


def test_images_to_and_from_stores(run):
    x = noise((40, 50, 3))
    Image.fromarray(x).save("x.png")
    run("max_pool(1)", "x.png -o x.zarr --chunks 16,16,3")
    run("max_pool(2)", "x.zarr --layout HWC -o y.png")
    np.testing.assert_array_equal(np.asarray(Image.open("y.png")), ps.max_pool(x, 2, layout="HWC"))


@pytest.mark.parametrize(
    ("stored", "option", "written"),
    [(2, "", 2), (3, "", 3), (2, "--zarr-format 3", 3), (3, "--zarr-format 2", 2)],
)
def test_the_format_and_the_axis_names_carry_over(run, stored, option, written):
    names = ("z", "y", "x")
    labels = {2: {"attributes": {"_ARRAY_DIMENSIONS": names}}, 3: {"dimension_names": names}}
    save("x.zarr", zarr_format=stored, **labels[stored])
    for _ in range(2):  # the second run replaces the first one's store
        run("max_pool(2)", f"x.zarr {VOLUME} -o y.zarr --chunks 5,4,7 {option}")
    y = zarr.open_array("y.zarr", mode="r")
    assert (y.metadata.zarr_format, y.chunks) == (written, (5, 4, 7))
    assert tuple(y.attrs.get("_ARRAY_DIMENSIONS") or y.metadata.dimension_names) == names
    np.testing.assert_array_equal(y[...], ps.max_pool(X, 2, layout="DHW"))
    assert sorted(path.name for path in Path().iterdir()) == ["x.zarr", "y.zarr"]


def test_a_sharded_store_with_missing_chunks_can_replace_itself(run):
    x = zarr.create_array(
        "x.zarr", shape=(32, 32), dtype="f4", chunks=(4, 4), shards=(16, 16), fill_value=7
    )
    x[:6] = 1
    wanted = ps.avg_pool(x[...], 4)
    run("avg_pool(4)", "x.zarr -o x.zarr")
    np.testing.assert_array_equal(load("x.zarr"), wanted)


def test_a_level_can_be_added_to_a_pyramid(run):
    zarr.open_group("p.zarr", mode="w", zarr_format=2).create_array("0", data=X)
    assert "name one of its arrays: p.zarr/0" in run.refused("max_pool(2)", "p.zarr -o y.npy")
    assert "Zarr group" in run.refused("max_pool(2)", f"p.zarr/0 {VOLUME} -o p.zarr")
    assert "has no members" in run.refused("max_pool(2)", f"p.zarr/0 {VOLUME} -o p.zarr/0/c")
    run("max_pool(2)", f"p.zarr/0 {VOLUME} -o p.zarr/1")
    level = zarr.open_group("p.zarr", mode="r")["1"][...]
    np.testing.assert_array_equal(level, ps.max_pool(X, 2, layout="DHW"))


def test_only_a_zarr_array_is_ever_replaced(run):
    save("x.zarr")
    save("noted.zarr")
    for name in ("noted.zarr/notes.txt", "photos.zarr/a.jpg", "fake.zarr/zarr.json", "file.zarr"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("{}")
        output = Path(name).parts[0]
        assert f"cannot write {output}" in run.refused(
            "max_pool(2)", f"x.zarr {VOLUME} -o {output}"
        )


@pytest.mark.parametrize("foreign", ["2024/notes.txt", "c/0/notes.txt", "2024", "c/0/0/.zattrs"])
def test_no_foreign_file_at_any_depth_is_deleted(run, foreign):
    save("x.npy")
    save("y.zarr")
    Path("y.zarr/c/.DS_Store").touch()
    run("max_pool(2)", f"x.npy {VOLUME} -o y.zarr")
    Path("y.zarr", foreign).parent.mkdir(exist_ok=True)
    Path("y.zarr", foreign).write_text("mine")
    assert f"holds {foreign}" in run.refused("max_pool(2)", f"x.npy {VOLUME} -o y.zarr")
    assert "inside the input" in run.refused("max_pool(2)", f"y.zarr {VOLUME} -o y.zarr/c/y.npy")


@pytest.mark.parametrize(
    ("options", "key"),
    [({"zarr_format": 2}, "1.0.2"), ({}, "c/1/0/2"), ({"compressors": None}, "c/1/0/2")],
)
def test_a_corrupt_chunk_is_named_and_the_old_output_stays(run, options, key):
    save("x.zarr", **options)
    save("y.zarr")
    chunk = Path("x.zarr", key)
    chunk.write_bytes(chunk.read_bytes()[:50])
    message = run.refused("max_pool(2)", f"x.zarr {VOLUME} -o y.zarr")
    assert f"cannot read x.zarr: chunk {key} is corrupt" in message


def test_stores_that_cannot_be_pooled(run):
    save("pickled.zarr", zarr_format=2, filters=[numcodecs.Pickle()])
    assert "pickled" in run.refused("max_pool(2)", f"pickled.zarr {VOLUME} -o y.npy")
    zarr.create_array("vast.zarr", shape=(10**6,) * 3, chunks=(64,) * 3, dtype="uint8")
    assert "pool it in parts" in run.refused("max_pool(2)", f"vast.zarr {VOLUME} -o y.zarr")
    save("x.zarr")
    assert "in blocks" in run.refused("max_unpool(99)", f"x.zarr x.zarr {VOLUME} -o y.npy")
    Path("x.zarr/zarr.json").write_text('{"shape": [')
    assert "metadata is damaged" in run.refused("max_pool(2)", f"x.zarr {VOLUME} -o y.npy")


@contextmanager
def files_limited_to(size):
    """Writes past this size fail, as they do on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("output", ["y.npy", "y.zarr"])
def test_a_write_that_fails_midway_leaves_the_old_output(run, output):
    save("x.npy")
    save(output)
    with files_limited_to(1500):
        message = run.refused("max_pool(1)", f"x.npy {VOLUME} -o {output}")
    assert f"cannot write {output}: File too large" in message


def test_a_result_larger_than_the_disk_is_refused_at_once(run):
    save("x.npy", X[:4, :4, :4])
    message = run.refused("adaptive_max_pool(1000000)", f"x.npy {VOLUME} -o y.npy")
    assert "no space" in message


@pytest.fixture
def foreground():
    """A shell's background job inherits an ignored SIGINT, and one under nohup, SIGHUP."""
    interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
    hangup = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGHUP, hangup)


@pytest.mark.usefixtures("foreground")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_run_leaves_the_old_output(run, monkeypatch, stop):
    save("x.zarr")
    save("y.zarr")
    read, first = stores.Store.read, threading.Lock()

    def interrupting(store, box):
        if box[0].start and first.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, stop)
        return read(store, box)

    monkeypatch.setattr(stores.Store, "read", interrupting)
    assert "interrupted" in run.refused("max_pool(2)", f"x.zarr {VOLUME} -o y.zarr", status=130)


def test_a_killed_run_leaves_nothing_that_opens_as_a_store(run):
    save("x.zarr")
    save("y.zarr")
    before = contents(Path("y.zarr"))
    script = (
        "import os; from poolsmith.files.formats.stores import Store; write = Store.write;"
        "Store.write = lambda *args: (write(*args), os._exit(9));"
        "from poolsmith.cli.main import main; main()"
    )
    arguments = ["run", "max_pool(2)", "x.zarr", *VOLUME.split(), "-o", "y.zarr"]
    assert subprocess.run([sys.executable, "-c", script, *arguments]).returncode == 9
    assert contents(Path("y.zarr")) == before
    (partial,) = Path().glob(".partial-*")
    assert (partial / "c").is_dir()
    with pytest.raises(FileNotFoundError):
        zarr.open(partial, mode="r")


@pytest.mark.parametrize("chunk", [(1, 1, 1), (64, 64, 64), (1, 512, 512), (100, 100, 100)])
@pytest.mark.parametrize("text", ["max_pool(2", "avg_pool(3, 1, 1", "max_pool(3, return_indices=1"])
def test_blocks_hold_whole_chunks_and_do_not_grow_with_the_volume(monkeypatch, text, chunk):
    monkeypatch.undo()
    for side in (10**3, 10**5):
        pool = describe(ps.parse(f"{text}, layout='DHW')"), (side,) * 3)
        block = blocks.input_block(pool, chunk, [2, 1, 0])
        assert blocks.BLOCK_BYTES / 4 < 4 * np.prod(block) <= blocks.BLOCK_BYTES
        assert all(b % c == 0 or b == side for b, c in zip(block, chunk, strict=True))
