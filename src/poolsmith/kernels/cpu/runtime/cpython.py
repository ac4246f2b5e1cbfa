"""Generated code that calls CPython's stable C interface, and that CPython calls."""

import ctypes
import struct
import sys
from collections.abc import Callable
from typing import Any

from poolsmith.kernels.cpu.runtime.loader import Loaded

_FASTCALL = 0x80
_NAME = ctypes.create_string_buffer(b"kernel")
_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_char_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def c_function(name: str) -> int:
    """The address of one of CPython's functions, or of the C library's."""
    apart = sys.platform == "win32" and not name.startswith("Py")
    library = ctypes.cdll.ucrtbase if apart else ctypes.pythonapi
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


def builtin(loaded: Loaded, name: str) -> Callable[..., Any]:
    """`PyObject *name(self, PyObject **arguments, count)` as a Python function.

    It is several times cheaper to call than one from ctypes, and keeps its code alive.
    """
    definition = struct.pack("PPiP", ctypes.addressof(_NAME), loaded.address(name), _FASTCALL, 0)
    function: Callable[..., Any] = _new_function(definition, (definition, loaded), None)
    return function
