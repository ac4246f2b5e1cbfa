"""The symbols that an object file needs from elsewhere.

LLVM turns some operations into calls to a run-time library, such as `__floattidf`, and llvmlite
binds one that it cannot find to address 0. So code is checked before it is loaded or handed out.
"""

import struct
from collections.abc import Callable, Iterator

from poolsmith.core.errors import PoolingError

_ELF, _MACH_O = b"\x7fELF\x02\x01", b"\xcf\xfa\xed\xfe"  # both 64-bit and little-endian
_SYMBOL_TABLE = 2  # as ELF's type of section, and as Mach-O's load command
_UNDEFINED_EXTERNAL = 1
_COFF = (b"\x64\x86", b"\x64\xaa")  # it has no magic, and starts with x86-64's or Arm's number
_COFF_EXTERNAL = 2
# Position-independent ELF, which the JIT uses on Windows, names a table that every linker makes.
_MADE_BY_LINKER = "_GLOBAL_OFFSET_TABLE_"


def require_resolved(code: bytes, provided: Callable[[str], object] = lambda _: False) -> None:
    """Refuse an object that needs a symbol which is not `provided`."""
    if missing := [name for name in undefined_symbols(code) if not provided(name)]:
        raise PoolingError(
            f"the generated code calls {', '.join(missing)}, which nothing provides, so it would "
            "crash: this is a bug in poolsmith; another dtype may avoid it"
        )


def undefined_symbols(code: bytes) -> list[str]:
    if code.startswith(_ELF):
        return [name for name in _undefined_in_elf(code) if name != _MADE_BY_LINKER]
    if code.startswith(_MACH_O):
        return list(_undefined_in_mach_o(code))
    if code.startswith(_COFF):
        return list(_undefined_in_coff(code))
    raise PoolingError("machine code must be a 64-bit, little-endian ELF, Mach-O or COFF object")


def _undefined_in_elf(code: bytes) -> Iterator[str]:
    first, size, count = struct.unpack_from("<Q10xHH", code, 40)
    sections = [struct.unpack_from("<4xI16xQQI", code, first + n * size) for n in range(count)]
    for kind, start, length, linked in sections:
        if kind == _SYMBOL_TABLE:
            names = sections[linked][1]
            for name, section in struct.iter_unpack("<I2xH16x", code[start : start + length]):
                if name and not section:
                    yield _text_at(code, names + name)


def _undefined_in_mach_o(code: bytes) -> Iterator[str]:
    (commands,), place = struct.unpack_from("<I", code, 16), 32
    for _ in range(commands):
        kind, length = struct.unpack_from("<II", code, place)
        if kind == _SYMBOL_TABLE:
            start, count, names = struct.unpack_from("<III", code, place + 8)
            for name, flags in struct.iter_unpack("<IB11x", code[start : start + 16 * count]):
                if flags == _UNDEFINED_EXTERNAL:
                    yield _text_at(code, names + name).removeprefix("_")
        place += length


def _undefined_in_coff(code: bytes) -> Iterator[str]:
    place, count = struct.unpack_from("<II", code, 8)
    long_names = place + 18 * count
    while place < long_names:
        name, section, storage, more_records = struct.unpack_from("<8s4xh2xBB", code, place)
        if storage == _COFF_EXTERNAL and not section:
            offset = long_names + int.from_bytes(name[4:], "little")
            yield name.rstrip(b"\0").decode() if name[0] else _text_at(code, offset)
        place += 18 * (1 + more_records)


def _text_at(code: bytes, start: int) -> str:
    return code[start : code.index(0, start)].decode()
