"""NumPy's .npy files, read and written a block at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

from numpy.lib import format as npy_format

from poolsmith.core.atomic import replacing
from poolsmith.core.pool import Spec
from poolsmith.files.arrays import BoxWriter, Stored, cannot
from poolsmith.files.formats.raw import RawCells, require_space
from poolsmith.files.meaning import Dimension, Meaning

MAGIC = npy_format.MAGIC_PREFIX


def open_npy(path: Path) -> Stored:
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise cannot("read", path, "it is not a .npy file (a pickle or a .npz is never opened)")
        file.seek(0)
        try:
            if npy_format.read_magic(file) == (1, 0):
                shape, column_major, dtype = npy_format.read_array_header_1_0(file)
            else:
                shape, column_major, dtype = npy_format.read_array_header_2_0(file)
        except (ValueError, TypeError, SyntaxError, TokenError, RecursionError) as error:
            raise cannot("read", path, f"its header is truncated or damaged ({error})") from error
        opened = RawCells(path, path.resolve(), shape, dtype, file.tell(), column_major)
    if dtype.hasobject:
        raise cannot("read", path, "it holds pickled Python objects, which are never loaded")
    meaning = Meaning((Dimension(),) * len(shape))
    order = tuple(range(len(shape))) if column_major else ()
    stored = Stored(shape, dtype, opened.read, meaning, fastest_first=order)
    if (held := path.stat().st_size - opened.offset) < stored.nbytes:
        raise cannot("read", path, f"it is truncated, with {held} of {stored.nbytes} bytes of data")
    return stored


def create(name: Path, path: Path, spec: Spec, column_major: bool = False) -> RawCells:
    """A file at `path` whose cells are still to be written."""
    require_space(name, path.parent, spec)
    descr = npy_format.dtype_to_descr(spec.dtype)
    with path.open("wb") as file:
        header = {"descr": descr, "fortran_order": column_major, "shape": spec.shape}
        npy_format.write_array_header_1_0(file, header)
        return RawCells(name, path, *spec, file.tell(), column_major)


@contextmanager
def writing(path: Path, spec: Spec, column_major: bool) -> Iterator[BoxWriter]:
    with replacing(path) as partial:
        yield create(path, partial, spec, column_major).write
