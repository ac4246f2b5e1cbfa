"""Writes that leave the old file whole unless they succeed."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from poolsmith.core.errors import PoolingError


def check_writable(destination: str | os.PathLike[str]) -> Path:
    """The real path of `destination`. Long jobs ask first, so that they do not fail at the end."""
    path = Path(os.path.realpath(destination))
    if path.exists() and not path.is_file():
        raise PoolingError(f"cannot write {destination}: it exists and is not a plain file")
    if not path.parent.is_dir():
        raise PoolingError(f"cannot write {destination}: the folder {path.parent} does not exist")
    return path


@contextmanager
def replacing(destination: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path beside `destination`, with its suffix; on success, rename it into place."""
    path = check_writable(destination)
    partial = path.with_name(f".partial-{secrets.token_hex(6)}{Path(destination).suffix}")
    try:
        yield partial
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    except OSError as error:
        raise PoolingError(f"cannot write {destination}: {error.strerror or error}") from error
    finally:
        partial.unlink(missing_ok=True)
