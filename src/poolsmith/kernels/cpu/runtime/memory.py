"""The addresses of NumPy arrays, and new arrays with a given layout."""

import ctypes
import math
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from numpy import empty, ndarray, uint8  # `np.` is a slow look-up: the module has a `__getattr__`

from poolsmith.core.dtypes import Array
from poolsmith.core.errors import PoolingError
from poolsmith.kernels.layout import Layout

# An ndarray's fields follow its object header. NumPy's ABI fixes that, and reading the data pointer
# there is ten times cheaper than `array.ctypes`.
DATA_OFFSET = object.__basicsize__
RANK_OFFSET, SHAPE_OFFSET, STRIDES_OFFSET, DTYPE_OFFSET = (DATA_OFFSET + n for n in (8, 16, 24, 40))
LINE = 64
_BYTE = empty(0, uint8).dtype
_PAGE = 4096
_WORTH_ALIGNING = 1 << 17  # it takes a microsecond
_MOST_RECYCLED = 4 << 20
_ROOMS_OF_A_SIZE = 3  # for each power of two: 24 MB in all

memory_at: Any = (ctypes.c_char * sys.maxsize).from_address
"""A buffer for an array that views another library's memory."""


def address(array: Array) -> int:
    return ctypes.c_size_t.from_address(id(array) + DATA_OFFSET).value


@cache
def _memory_bytes() -> float:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return 2**62


class OutOfMemoryError(PoolingError, MemoryError):
    """Callers may catch it as either."""


def _too_large(layout: Layout, is_output: bool) -> OutOfMemoryError:
    size = f"{layout.nbytes / 2**30:.3g} GiB"
    if is_output:
        return OutOfMemoryError(
            f"the output would have shape {layout.shape} and take {size}: too large to hold in "
            "memory; use less padding, a smaller size, or a memory map as out"
        )
    return OutOfMemoryError(
        f"out of memory: this pool needs {size} of working memory; use a smaller window, "
        "fewer threads, or a Dask array"
    )


def _unused(rooms: list[Array], references: int) -> Array | None:
    """A room that no array views. No variable may name one: a tracer would add a reference."""
    for number in range(len(rooms)):
        if sys.getrefcount(rooms[number]) == references:
            return rooms[number]
    return None


# What `_unused` counts for such a room depends on the version of Python.
_UNVIEWED = next(count for count in range(1, 9) if _unused([empty(1)], count) is not None)
_rooms: dict[int, list[Array]] = defaultdict(list)
_choosing = threading.Lock()  # never waited for, so one that a fork strands does no harm


def _room(nbytes: int) -> Array:
    """Memory that an earlier result has left, if possible.

    On new pages, the faults cost a few times more than a pool. Large arrays have few faults,
    because NumPy gives them huge pages.
    """
    if nbytes <= _MOST_RECYCLED and _choosing.acquire(False):
        try:
            size = 1 << (nbytes - 1).bit_length()
            rooms = _rooms[size]
            if (room := _unused(rooms, _UNVIEWED)) is not None:
                room.setflags(write=True)  # whoever froze a result may have frozen its base too
                return room
            if len(rooms) < _ROOMS_OF_A_SIZE:  # beyond that, a program is keeping its results
                rooms.append(room := empty(size + _PAGE, uint8))
                return room
        finally:
            _choosing.release()
    return empty(nbytes + _PAGE, uint8)


def _aligned(layout: Layout, nbytes: int, is_output: bool, beside: Array | None = None) -> Array:
    try:
        room = _room(nbytes)
    except MemoryError:
        raise _too_large(layout, is_output) from None
    # A little behind the input within a page: the processor holds back a load whose low address
    # bits match those of a recent store.
    wanted = 0 if beside is None else address(beside) // LINE * LINE - _PAGE // 8
    start = (wanted - address(room)) % _PAGE
    return ndarray(layout.shape, layout.dtype, room, start, layout.strides)


def new_scratch(size: int) -> Array:
    layout = Layout((size,), (1,), _BYTE)
    if size > _memory_bytes():
        raise _too_large(layout, is_output=False)
    return _aligned(layout, size, is_output=False)


def allocator(layout: Layout, is_output: bool = False) -> Callable[..., Array]:
    """A maker of new arrays with a packed layout. It may be given the array that will be read."""
    (shape, strides, dtype), nbytes = layout, layout.nbytes
    if nbytes > _memory_bytes() or math.prod(filter(None, shape)) >= 2**60:
        raise _too_large(layout, is_output)
    if nbytes >= _WORTH_ALIGNING and not dtype.hasobject:
        return partial(_aligned, layout, nbytes, is_output)
    if not nbytes or layout == Layout.packed(shape, dtype, range(len(shape))):
        return lambda beside=None: empty(shape, dtype)
    return lambda beside=None: ndarray(shape, dtype, None, 0, strides)
