"""Compiled code kept on disk between processes, for any device.

The store is only ever a short cut: whatever goes wrong with it costs a compile, and nothing else.
"""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

from poolsmith.kernels.keys import key_of
from poolsmith.kernels.trust import is_private

MOST_BYTES = 128 << 20
_TRIMS = 16  # the folder is trimmed whenever this share of its limit has been written
_BLOCK = 4096  # the least that a file takes
_CHECKSUM_BYTES = 32
_OURS = re.compile(r"[0-9a-f]{64}\.kernel(\.[0-9a-f]{12})?")

# Without blocking, in case something other than a file has taken an entry's name.
if sys.platform == "win32":
    _OPENING = os.O_BINARY
else:
    _OPENING = os.O_NOFOLLOW | os.O_NONBLOCK

_until_trim = 0


class _Folder(NamedTuple):
    """Held open, so that the folder that was checked is the one that is used.

    Names are relative to the descriptor. Windows has none, so there `path` is the whole path.
    """

    descriptor: int | None
    path: Path = Path()

    def opened(self, name: str, flags: int) -> AbstractContextManager[int]:
        return _closing(os.open(self.path / name, flags | _OPENING, 0o600, dir_fd=self.descriptor))

    def remove(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(self.path / name, dir_fd=self.descriptor)


def compiled(data: object, build: Callable[[], bytes]) -> bytes:
    """What `build` returned for this `data` in any process, or else what it returns now.

    `data` must say all that the code depends on, as `key_of` describes.
    """
    key = key_of(data)
    if (code := load(key)) is None:
        save(key, code := build())
    return code


def load(key: str | None) -> bytes | None:
    """The code stored under `key`, if it is whole and nobody else could have written it."""
    if key is None:
        return None
    with suppress(OSError), _opened_folder(create=False) as parent:
        name = f"{key}.kernel"
        with parent.opened(name, os.O_RDONLY) as entry:
            status = os.fstat(entry)
            if not is_private(parent.path / name, status) or not 0 < status.st_size <= MOST_BYTES:
                return None
            content = os.read(entry, status.st_size)
            code = content[_CHECKSUM_BYTES:]
            if content[:_CHECKSUM_BYTES] == _checksum(key, code):
                with suppress(OSError):  # trimming removes what has gone unused for longest
                    os.utime(parent.path / name, dir_fd=parent.descriptor)
                return code
    return None


def save(key: str | None, code: bytes) -> None:
    """Store `code` if that is possible. Readers see all of it or none."""
    global _until_trim
    if key is None:
        return
    name = f"{key}.kernel"
    partial = f"{name}.{os.urandom(6).hex()}"
    with suppress(OSError), _opened_folder(create=True) as parent:
        try:
            with parent.opened(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as entry:
                content = memoryview(_checksum(key, code) + code)
                while content:
                    content = content[os.write(entry, content) :]
            at, path = parent
            os.replace(path / partial, path / name, src_dir_fd=at, dst_dir_fd=at)
        finally:
            parent.remove(partial)
        _until_trim -= _taken(len(code) + _CHECKSUM_BYTES)
        if _until_trim < 0:
            _until_trim = MOST_BYTES // _TRIMS
            _trim(parent, MOST_BYTES - _until_trim)


def folder() -> Path | None:
    """Where kernels are kept: POOLSMITH_CACHE_DIR, or by default the user's cache folder."""
    chosen = os.environ.get("POOLSMITH_CACHE_DIR")
    try:
        if chosen is None:
            default = platformdirs.user_cache_path("poolsmith", appauthor=False)
            return default if default.is_absolute() else None
        return Path(chosen).expanduser() if chosen else None
    except RuntimeError:  # the user has no home
        return None


@contextmanager
def _opened_folder(*, create: bool) -> Iterator[_Folder]:
    if (path := folder()) is None:
        raise FileNotFoundError
    if create:
        path.mkdir(0o700, parents=True, exist_ok=True)
    if sys.platform == "win32":
        yield _checked(_Folder(None, path), path.stat())
    else:
        with _closing(os.open(path, os.O_RDONLY | os.O_DIRECTORY)) as descriptor:
            yield _checked(_Folder(descriptor), os.fstat(descriptor))


def _checked(parent: _Folder, status: os.stat_result) -> _Folder:
    if not is_private(parent.path, status):
        raise PermissionError
    return parent


@contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _taken(size: int) -> int:
    return (size // _BLOCK + 1) * _BLOCK


def _trim(parent: _Folder, most_bytes: int) -> None:
    """Remove the entries used least recently. Files that are not the store's are left alone."""
    entries, (at, path) = [], parent
    names = os.listdir(path if at is None else at)  # noqa: PTH208 - a Path takes no descriptor
    for name in filter(_OURS.fullmatch, names):
        with suppress(OSError):  # another process may be trimming too
            status = os.stat(path / name, dir_fd=at, follow_symlinks=False)
            entries.append((status.st_mtime_ns, _taken(status.st_size), name))
    kept = 0
    for _, size, name in sorted(entries, reverse=True):
        kept += size
        if kept > most_bytes:
            parent.remove(name)
