"""The sizes of this processor's caches, as each system tells them."""

import ctypes
import struct
import sys
from collections.abc import Sequence
from pathlib import Path

from poolsmith.kernels.codegen.machine import Caches

_LINUX_FOLDER = Path("/sys/devices/system/cpu/cpu0/cache")
# SYSTEM_LOGICAL_PROCESSOR_INFORMATION: the cores, what it is about, a level, a size and a type.
_WINDOWS_RECORD = struct.Struct("<QI4xB3xII4x")
_ABOUT_A_CACHE, _OF_INSTRUCTIONS = 2, 1


def detected_caches() -> Caches:
    """The default, where the system does not say."""
    read = {"darwin": _on_macos, "win32": _on_windows}.get(sys.platform, _on_linux)
    try:
        first, second, *outer = filter(None, read())
    except (OSError, ValueError):
        return Caches()
    return Caches(first, second, outer[-1] if outer else second)


def _on_linux() -> Sequence[int]:
    lines = [path.read_text() for path in sorted(_LINUX_FOLDER.glob("index*/size"))]
    data, _, *outer = (int(line.strip().removesuffix("K")) << 10 for line in lines)
    return data, *outer


def _on_macos() -> Sequence[int]:
    def number(name: str) -> int:
        return int.from_bytes(sysctl(f"hw.{name}"), "little")

    # On Apple's own chips the plain names are the small cores', and a cluster shares level 2.
    if shared := number("perflevel0.l2cachesize"):
        sharers = number("perflevel0.cpusperl2") or 1
        last = number("perflevel0.l3cachesize") or shared
        return number("perflevel0.l1dcachesize"), shared // sharers, last
    return number("l1dcachesize"), number("l2cachesize"), number("l3cachesize")


def sysctl(name: str) -> bytes:
    """One of macOS's facts about itself; empty if it has none of this name."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    ask = ctypes.CDLL(None).sysctlbyname
    failed = ask(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _on_windows() -> Sequence[int]:
    ask, size = vars(ctypes)["windll"].kernel32.GetLogicalProcessorInformation, ctypes.c_uint32()
    ask(None, ctypes.byref(size))
    records = ctypes.create_string_buffer(size.value)
    ask(records, ctypes.byref(size))
    levels = {
        level: nbytes
        for cores, about, level, nbytes, kind in _WINDOWS_RECORD.iter_unpack(records.raw)
        if cores & 1 and about == _ABOUT_A_CACHE and kind != _OF_INSTRUCTIONS
    }
    return [levels[level] for level in sorted(levels)]
