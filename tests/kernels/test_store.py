"""Kernels on disk: whatever is wrong there costs a compile, and nothing else."""

import os
import resource
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import poolsmith
from poolsmith.core.reductions import Max, Mean, Norm
from poolsmith.kernels import store
from poolsmith.kernels.keys import key_of
from tests.kernels.processes import script_output


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("POOLSMITH_CACHE_DIR", str(tmp_path / "cache" / "kernels"))
    return tmp_path / "cache" / "kernels"


def is_kept(data="a"):
    """Whether code that is stored now is found again."""
    assert store.compiled(data, lambda: b"first") == b"first"
    return store.compiled(data, lambda: b"second") == b"first"


def test_the_folder_and_its_entries_are_private(folder):
    before = os.umask(0)
    try:
        assert is_kept()
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600]


def test_the_default_folder_is_the_users_and_an_empty_name_is_none(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("POOLSMITH_CACHE_DIR", "")
    assert not is_kept() and not list(tmp_path.iterdir())
    monkeypatch.delenv("POOLSMITH_CACHE_DIR")
    assert is_kept()
    assert [path.parent.name for path in (tmp_path / "home").rglob("*.kernel")] == ["poolsmith"]


def replace_with(make):
    return lambda path: (path.unlink(), make(path))


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?"),
        lambda path: path.write_bytes(path.read_bytes() + b"\0"),
        lambda path: shutil.copy(path.with_name(f"{key_of('other')}.kernel"), path),
        lambda path: path.chmod(0o666),
        replace_with(os.mkfifo),
        replace_with(lambda path: path.symlink_to(path)),
    ],
)
def test_a_damaged_entry_is_compiled_again_and_mended(damage, folder):
    for data in ("a", "other"):
        store.compiled(data, lambda: b"stale")
    damage(folder / f"{key_of('a')}.kernel")
    assert is_kept()


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_folder_that_others_can_write_is_not_used(mode, folder):
    store.compiled("a", lambda: b"stale")
    folder.chmod(mode)
    assert not is_kept("a") and not is_kept("b")
    assert len(list(folder.iterdir())) == 1


def test_nor_is_another_users(folder, monkeypatch):
    store.compiled("a", lambda: b"stale")
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert not is_kept()


def test_a_folder_that_cannot_be_made(folder):
    folder.parent.write_text("a file")
    assert not is_kept()


def test_a_folder_in_place_of_an_entry(folder):
    folder.mkdir(0o700, parents=True)
    (folder / f"{key_of('a')}.kernel").mkdir(0o700)
    assert not is_kept() and len(list(folder.iterdir())) == 1


def test_a_write_that_runs_out_of_room_leaves_nothing(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        kept = is_kept()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not kept and not list(folder.iterdir())


def test_the_size_is_bounded_and_what_is_in_use_stays(folder, monkeypatch):
    monkeypatch.setattr(store, "MOST_BYTES", 1 << 20)
    monkeypatch.setattr(store, "_until_trim", 0)
    assert is_kept("favourite")
    (folder / "notes.kernel").write_text("the user's own")
    os.utime(folder / "notes.kernel", (0, 0))
    for number in range(100):
        store.compiled(number, lambda: bytes(30_000))
        os.utime(folder / f"{key_of(number)}.kernel", (number, number))
        assert sum(path.stat().st_size for path in folder.iterdir()) <= store.MOST_BYTES
    assert store.load(key_of("favourite")) and store.load(key_of(99))
    assert not store.load(key_of(0)) and (folder / "notes.kernel").exists()


def test_many_processes_at_once(folder):
    statuses = script_output("""
        import os
        from poolsmith.kernels import store
        store.MOST_BYTES = 200_000  # so that they also remove each other's entries
        for _ in range(6):
            if os.fork() == 0:
                codes = [bytes([n % 9]) * 30_000 for n in range(150)]
                os._exit(any(store.compiled(code[0], lambda: code) != code for code in codes))
        print(*(os.wait()[1] for _ in range(6)))
    """)
    assert statuses.split() == ["0"] * 6
    assert {path.suffix for path in folder.iterdir()} == {".kernel"}


def test_different_data_has_different_keys():
    dtypes = map(np.dtype, ("<f2", ">f2", "i2"))
    data = [1, 1.0, True, "1", (1,), ((1,),), 0.0, -0.0, Max(), Max("skip"), Mean(), Norm(2)]
    keys = [key_of(item) for item in (*data, *dtypes)]
    assert None not in keys and len(set(keys)) == len(keys)


def test_code_from_outside_the_generator_has_no_key():
    @dataclass(frozen=True)
    class Mine:
        pass

    assert [key_of((1, item)) for item in (Mine(), is_kept, lambda: 0, object())] == [None] * 4


def test_the_key_follows_the_generators_source(tmp_path):
    copy = shutil.copytree(Path(poolsmith.__file__).parent, tmp_path / "poolsmith")
    source = "from poolsmith.kernels.keys import key_of; print(key_of(1))"
    keys = [script_output(source, PYTHONPATH=str(tmp_path))]
    assert keys == [key_of(1)]
    for name in ("core/reductions.py", "kernels/cpu/separable/plan.py"):
        with (copy / name).open("a") as file:
            file.write("# changed\n")
        keys.append(script_output(source, PYTHONPATH=str(tmp_path)))
    assert len(set(keys)) == 3
