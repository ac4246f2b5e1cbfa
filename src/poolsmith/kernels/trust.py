"""Whether anyone but this user could have written a file. Stored kernels are machine code."""

import ctypes
import os
import stat
import struct
import sys
from functools import cache
from pathlib import Path

import platformdirs

_OWNER_AND_ACCESS_LIST = 1 | 4
_DENIES = 1  # the type of an entry in the list
_ONLY_INHERITED = 8  # its flag
# To write or append, to delete it or a child, to change its list or owner, and the generic rights.
_WRITES = 0x2 | 0x4 | 0x40 | 0x1_0000 | 0x4_0000 | 0x8_0000 | 0x1000_0000 | 0x4000_0000
# The system, administrators, and "whoever owns it", who is checked apart.
_ALWAYS_TRUSTED = frozenset({(5, 18), (5, 32, 544), (3, 4)})

_Account = tuple[int, ...]


def is_private(path: Path, status: os.stat_result) -> bool:
    """On Windows: whether its writers could all write to the user's own cache folder anyway."""
    if sys.platform == "win32":
        return _writers(path) <= _own_writers()
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@cache
def _own_writers() -> frozenset[_Account]:
    return _ALWAYS_TRUSTED | _writers(platformdirs.user_cache_path())


def _writers(path: Path) -> set[_Account]:
    """The owner, and those whom the access list lets write, from a security descriptor."""
    ask, size = vars(ctypes)["windll"].advapi32.GetFileSecurityW, ctypes.c_uint32()
    ask(str(path), _OWNER_AND_ACCESS_LIST, None, 0, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    if not ask(str(path), _OWNER_AND_ACCESS_LIST, buffer, size, ctypes.byref(size)):
        raise PermissionError
    descriptor = buffer.raw
    owner, access_list = struct.unpack_from("<4xI8xI", descriptor)
    if not owner or not access_list:  # a file system without permissions
        raise PermissionError
    writers, entry = {_account(descriptor, owner)}, access_list + 8
    for _ in range(*struct.unpack_from("<4xH", descriptor, access_list)):
        kind, flags, length, rights = struct.unpack_from("<BBHI", descriptor, entry)
        if kind != _DENIES and rights & _WRITES and not flags & _ONLY_INHERITED:
            writers.add(_account(descriptor, entry + 8))
        entry += length
    return writers


def _account(descriptor: bytes, start: int) -> _Account:
    """The numbers of a security identifier: S-1-5-18 is (5, 18)."""
    authority = int.from_bytes(descriptor[start + 2 : start + 8], "big")
    return authority, *struct.unpack_from(f"<{descriptor[start + 1]}I", descriptor, start + 8)
